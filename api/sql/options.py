"""The options of a script: those of SET, and those of a table's WITH clause."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.statements import Option
from tidegate.runtime.env import Env

_DURATION_UNITS = {
    "(ms|millis?|milliseconds?)?": 1,
    "s|secs?|seconds?": 1000,
    "m|mins?|minutes?": 60_000,
    "h|hours?": 3_600_000,
    "d|days?": 86_400_000,
}
# Flink's options that have no counterpart, and why.
_UNNEEDED_OPTIONS = {
    r"table\.exec\.mini-batch\..*|table\.optimizer\..*|sink\.buffer-flush\..*": "Batches are sized automatically",
    r"sink\.partition-commit\..*|partition\.time-extractor\..*": "Files are committed by checkpoints",
    r"sink\.rolling-policy\.check-interval": "The rolling policy is checked at each checkpoint",
    r"(sink|scan)\.parallelism": "All steps have the job's parallelism",
}


class Options:
    """`offset` is the position to report for a missing option. If a key repeats, its last value applies."""

    def __init__(self, options: Iterable[Option], offset: int | None = None) -> None:
        self._options, self._offset = {option.key: option for option in options}, offset

    def check_keys(self, patterns: Collection[str], owner: str) -> None:
        for key, option in self._options.items():
            if not any(fnmatchcase(key, pattern) for pattern in patterns):
                for regex, reason in _UNNEEDED_OPTIONS.items():
                    if re.fullmatch(regex, key):
                        raise SqlError(f"{reason}, so {key!r} is not supported. Remove it.", option.offset)
                raise SqlError(f"{owner} has no option {key!r}.{suggest_name(key, patterns, 'options')}", option.offset)

    def build_error(self, key: str, message: str) -> SqlError:
        return SqlError(message, self._options[key].offset if key in self._options else self._offset)

    def get(self, key: str) -> str | None:
        return self._options[key].value if key in self._options else None

    def get_required(self, key: str) -> str:
        if (value := self.get(key)) is None:
            raise self.build_error(key, f"This table needs the option {key!r} in its WITH clause.")
        return value

    def get_choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """Without a `default`, the option is required. The result is in lower case."""
        value = (self.get_required(key) if default is None else self.get(key) or default).lower()
        if value not in choices:
            raise self.build_error(key, f"{key!r} cannot be {value!r}.{suggest_name(value, choices, 'values')}")
        return value

    def get_flag(self, key: str) -> bool:
        return self.get_choice(key, ("true", "false"), "false") == "true"

    def get_integer(self, key: str) -> int:
        if not re.fullmatch("[0-9]{1,18}", value := self.get_required(key)):
            raise self.build_error(key, f"{key!r} must be an integer that is not negative, not {value!r}.")
        return int(value)

    def get_duration_ms(self, key: str) -> int | None:
        if (value := self.get(key)) is None:
            return None
        for units, size in _DURATION_UNITS.items():
            if match := re.fullmatch(rf"\s*([0-9]{{1,12}})\s*(?:{units})\s*", value, re.IGNORECASE):
                return int(match[1]) * size
        raise self.build_error(key, f"{key!r} must be a duration such as '10 s' or '5 min', not {value!r}.")

    def get_duration(self, key: str) -> str | None:
        """As in Flink, a duration of zero is the same as none."""
        duration_ms = self.get_duration_ms(key)
        return f"{duration_ms}ms" if duration_ms else None

    def get_byte_count(self, key: str) -> int:
        if not (match := re.fullmatch(r"\s*([0-9]{1,12})\s*([kmg]?)b?\s*", (value := self.get_required(key)).lower())):
            raise self.build_error(key, f"{key!r} must be a size such as '128MB', not {value!r}.")
        return int(match[1]) << 10 * ["", "k", "m", "g"].index(match[2])

    def get_names(self, key: str) -> list[str]:
        return [name.strip() for name in (self.get(key) or "").split(";") if name.strip()]

    def get_secret(self, key: str) -> str | Env:
        """The value `${NAME}` stands for that environment variable of the worker."""
        match = re.fullmatch(r"\$\{(\w+)\}", value := self.get_required(key))
        return Env(match[1]) if match else value

    def list_suffixes(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self._options if key.startswith(prefix)]
