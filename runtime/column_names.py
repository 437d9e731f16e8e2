"""Matches column names that differ only in letter case, spaces and underscores."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from tidegate.runtime.errors import DataError


@lru_cache(65_536)
def normalize_column_name(column: str) -> str:
    """Return `column` case-folded, without spaces or underscores."""
    return "".join(column.replace("_", " ").casefold().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return `name` if it is in `columns`, else the only column that is a variant of it, else None.

    >>> find_column("user_id", ["User ID"]), find_column("ab", ["Ab", "aB"])
    ('User ID', None)
    """
    if name in columns:
        return name
    matches = [column for column in columns if normalize_column_name(column) == normalize_column_name(name)]
    return matches[0] if len(matches) == 1 else None


def resolve_column_names(names: Sequence[str], known_names: Iterable[str]) -> list[str]:
    """Replace each of `names` by the known name of which it is a variant, if the match is unique.

    >>> resolve_column_names(["PRICE", "a", "A", "new"], ["price", "A"])
    ['price', 'a', 'A', 'new']
    """
    present, canonical_names = set(names), list(known_names)
    missing = [name for name in canonical_names if name not in present]
    if not missing:
        return list(names)
    unknown_names = present.difference(canonical_names)
    counts = Counter(map(normalize_column_name, [*missing, *unknown_names]))
    by_normalized_name = {
        normalize_column_name(name): name for name in missing if counts[normalize_column_name(name)] == 2
    }
    return [
        by_normalized_name.get(normalize_column_name(name), name) if name in unknown_names else name for name in names
    ]


def check_columns_compatible(file: str, names: Sequence[str], known_names: Sequence[str]) -> None:
    """Reject a file that both lacks known columns and has unknown ones. A subset or a superset is accepted."""
    missing, extra = (
        [name for name in known_names if name not in names],
        [name for name in names if name not in known_names],
    )
    if missing and extra:
        raise DataError(
            f"{file} has the columns {extra} where other files of its source have {missing}. "
            "Use the same column names, or select the files with a glob such as *.csv."
        )
