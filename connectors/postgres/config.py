"""The validated configuration of the PostgreSQL sink."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tidegate.runtime.env import Env


@dataclass(frozen=True)
class PostgresSinkConfig:
    table: tuple[str, ...]  # The table name, optionally preceded by its schema.
    key: Sequence[str]
    skip_nulls: bool
    url: str | Env = field(repr=False)  # May contain a password.
    password: str | Env | None = field(repr=False)
