"""State signatures: plain data that says what a step's state means. docs/formats.md lists their entries."""

from typing import Any, NamedTuple

type StateSignature = dict[str, Any]


class SignatureChange(NamedTuple):
    conflicts: list[str]  # Why the saved state cannot be used. Empty if it can.
    migrations: list[str]  # What a restore changes in it.


def compare_signatures(saved: StateSignature, current: StateSignature) -> SignatureChange:
    """Compare the entries that both signatures have. `aggregates` and `states` may also gain members.

    >>> compare_signatures({"key": ["user"], "window": None}, {"key": ["shop"]}).conflicts
    ['Its key has changed.']
    """
    conflicts, migrations = [], []
    for entry in (entry for entry in current if entry in saved):
        old, new = saved[entry], current[entry]
        if entry == "aggregates":
            sources = match_aggregates(old, new)
            for name in (name for name, source in sources.items() if source is None):
                if name in old and name not in sources.values():
                    conflicts.append(f"Its aggregate {name!r} has changed. Under a new name, it would start empty.")
                migrations.append(f"adds {name!r}, which is null for open windows")
            migrations += [f"removes {name!r}" for name in old if name not in sources.values()]
        elif entry == "states":
            conflicts += [
                f"Its state {name!r} has another type." if name in new else f"It no longer declares the state {name!r}."
                for name in old
                if old[name] != new.get(name)
            ]
        elif not _is_equivalent(old, new):
            conflicts.append(f"Its {entry} has changed.")
    return SignatureChange(conflicts, migrations)


def match_aggregates(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, str | None]:
    """Return, for each current aggregate, the name of a saved one with the same accumulator, or None."""

    def find_source(name: str, aggregate: dict[str, Any]) -> str | None:
        # Different functions can have one name, such as `lambda`, so across aggregate names their code must be equal.
        code = aggregate.get("code")
        for old in filter(saved.__contains__, (name, *saved)):
            is_taken = code and old != name and current.get(old, {}).get("code") == code
            if saved[old].get("code") == code and not is_taken and _is_equivalent(saved[old], aggregate):
                return old
        return name if name in saved and _is_equivalent(saved[name] | {"code": code}, aggregate) else None

    return {name: find_source(name, aggregate) for name, aggregate in current.items()}


def _is_equivalent(saved: Any, current: Any) -> bool:
    """An entry that only one side has is ignored, because the other side's release did not record it."""
    if isinstance(saved, dict) and isinstance(current, dict):
        return all(_is_equivalent(saved[entry], current[entry]) for entry in saved.keys() & current.keys())
    if isinstance(saved, list) and isinstance(current, list):
        return len(saved) == len(current) and all(map(_is_equivalent, saved, current))
    return bool(saved == current)


def format_signature(value: Any) -> str:
    """Return a signature, or a part of one, on one line.

    >>> format_signature({"key": ["user"], "window": {"size": "1m", "tz": None}})
    '{key: [user], window: {size: 1m}}'
    """
    if isinstance(value, dict):
        entries = (f"{name}: {format_signature(part)}" for name, part in value.items() if part not in (None, {}, []))
        return f"{{{', '.join(entries)}}}"
    return f"[{', '.join(map(format_signature, value))}]" if isinstance(value, list) else str(value)
