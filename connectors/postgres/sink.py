"""Exactly-once output to a PostgreSQL table."""

import re
from collections.abc import Sequence
from typing import Any

from tidegate.connectors.postgres.config import PostgresSinkConfig
from tidegate.runtime.absent_fields import SparseSink
from tidegate.runtime.env import Env
from tidegate.runtime.errors import PlanError
from tidegate.runtime.sink import Sink, WriteContext, Writer
from tidegate.state.optional_dependencies import require_module

_PASSWORD = re.compile(r":[^:/@]*(?=@)|password\s*=\s*('[^']*'|[^\s&]*)")


class PostgresSink(Sink[Any], SparseSink):
    """Appends records to an existing table or, with `key`, upserts them and applies a changelog's deletions.

    `table` is "name", "schema.name" or ("schema", "name"). `url` is a libpq connection string. Parameters that it omits
    are read from the worker's `PG...` environment variables. With `skip_nulls`, a null field counts as absent.
    """

    def __init__(
        self,
        table: str | tuple[str, str],
        *,
        url: str | Env,
        password: str | Env | None = None,
        key: str | Sequence[str] = (),
        skip_nulls: bool = False,
    ) -> None:
        require_module("psycopg", "postgres")
        table_name = tuple(table.split(".")) if isinstance(table, str) else table
        if not (isinstance(table_name, tuple) and len(table_name) in (1, 2) and all(table_name)) or "://" in table:
            raise PlanError(
                'The first argument of PostgresSink is a table: "name" or "schema.name". Pass url= by name.'
            )
        key_columns = [key] if isinstance(key, str) else key
        if not (isinstance(key_columns, Sequence) and all(isinstance(name, str) for name in key_columns)):
            raise PlanError(f"The key of a PostgresSink must be a column name or a list of names, not {key!r}.")
        self._config = PostgresSinkConfig(table_name, key_columns, skip_nulls, url, password)
        self.is_order_sensitive = self.accepts_absent_column = bool(key_columns)
        self.changelog_key = key_columns or None

    def open(self, context: WriteContext) -> Writer:
        require_module("psycopg", "postgres")
        from tidegate.connectors.postgres.writer import PostgresWriter

        return PostgresWriter(self._config, context)

    def identify_destination(self) -> str:
        """The password is omitted, because it may be rotated. So is the default schema."""
        return f"{self.describe().replace('(public.', '(')} at {_PASSWORD.sub('', str(self._config.url))}"

    def describe(self) -> str:
        return f"PostgresSink({'.'.join(self._config.table)})"
