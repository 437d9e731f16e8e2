"""Settings that are resolved from environment variables on the worker, and masking of their values."""

import os
from dataclasses import dataclass
from typing import TextIO
from urllib.parse import quote

from tidegate.runtime.errors import TidegateError
from tidegate.state.passwords import mask_passwords

_secrets_to_mask: list[str] = []  # Longest first, as one may contain another.


@dataclass(frozen=True)
class Env:
    """The value of an environment variable on the worker, such as a password. Only its name is in the plan."""

    name: str

    def get(self) -> str:
        """Return the value, and mask it in this process's later error messages and log output."""
        if self.name not in os.environ:
            raise TidegateError(
                f"The environment variable {self.name} is not set on the worker. "
                "Set it where the task manager starts (or the script, for `python job.py`)."
            )
        if (value := os.environ[self.name]) and value not in _secrets_to_mask:
            variants = {value, repr(value)[1:-1], quote(value, safe="", errors="surrogateescape")}
            _secrets_to_mask[:] = sorted({*_secrets_to_mask, *variants}, key=len, reverse=True)
        return value


def resolve_setting[T](setting: T | Env) -> T | str:
    return setting.get() if isinstance(setting, Env) else setting


def mask_secrets(text: str) -> str:
    """Replace every value that came from an `Env`, and every recognizable password, by asterisks."""
    for secret in _secrets_to_mask:
        text = text.replace(secret, "***")
    return mask_passwords(text)


def mask_stream(stream: TextIO) -> None:
    """Mask secrets written to `stream`. Patches it in place, so that existing logging handlers are covered."""
    write = stream.write

    def write_masked(text: str) -> int:
        write(mask_secrets(text))
        return len(text)

    stream.write = write_masked  # type: ignore[method-assign]
