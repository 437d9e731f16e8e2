"""Commits to PostgreSQL exactly once, without prepared transactions.

Pending rows are stored in the checkpoint. Each writer has a unique id, and gives each transaction a sequence number.
A commit loads the rows and updates the writer's sequence number in the table `tidegate_commits`, in one database
transaction. A repeated commit finds the sequence number already recorded, and does nothing.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import polars as pl
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Identifier

from tidegate.connectors.postgres.changes import (
    Change,
    EncodedRows,
    concat_rows,
    drop_absent_fields,
    drop_null_fields,
    encode_rows,
    to_changes,
)
from tidegate.connectors.postgres.config import PostgresSinkConfig
from tidegate.connectors.postgres.table import Table
from tidegate.runtime.env import resolve_setting
from tidegate.runtime.errors import ConversionError, DataError, Outage, TidegateError
from tidegate.runtime.rows import Records
from tidegate.runtime.sink import WriteContext, Writer

type Transaction = tuple[str, int, list[Change]]  # Writer id, sequence number, and changes in their order.

_BLOCK_BYTES = 4 << 20
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 60_000,
}
_PERMANENT_CONNECT_ERRORS = r"authentication failed|no password supplied|pg_hba\.conf|(role|database) .* does not exist"
# Transient SQLSTATE classes: connection, read-only standby, deadlock, resources, lock, shutdown, I/O.
_TRANSIENT_SQLSTATES = ("08", "25", "40", "53", "55P03", "57", "58")
_CONFIGURE_TRANSACTION_SQL = """
SELECT set_config('application_name', %s, true), set_config('TimeZone', 'UTC', true),
    set_config('lock_timeout', '30s', true),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
"""
_TERMINATE_BACKENDS_SQL = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = %s AND usename = session_user AND pid <> pg_backend_pid()
"""
_CREATE_COMMITS_TABLE_SQL = """
CREATE TABLE IF NOT EXISTS {} (
    writer text PRIMARY KEY, job text NOT NULL, number bigint NOT NULL, committed_at timestamptz NOT NULL DEFAULT now())
"""
_CHECK_PRIVILEGES_SQL = """
SELECT current_user, bool_and(has_table_privilege(%s, name)) FROM unnest('{SELECT,INSERT,UPDATE}'::text[]) AS name
"""
_LOCK_SEQUENCE_NUMBER_SQL = """
INSERT INTO {} (writer, job, number) VALUES (%s, %s, 0)
ON CONFLICT (writer) DO UPDATE SET committed_at = now() RETURNING number
"""


class PostgresWriter(Writer):
    def __init__(self, config: PostgresSinkConfig, context: WriteContext) -> None:
        self._table_display_name = ".".join(config.table)
        self._context, self._skip_nulls = context, config.skip_nulls
        self._key_fields = config.key
        self._writer_id = f"tidegate {uuid4().hex}"
        self._sequence_number = 0
        self._unvalidated_batches: list[tuple[Records, EncodedRows]] = []
        self._unvalidated_bytes = 0
        self._changes: list[Change] = []
        self._connection = _open_connection(config)
        try:
            with self._begin_transaction(self._writer_id):
                self._table = Table(self._connection, config.table, config.key)
                self._commits_table = Identifier(self._table.schema, "tidegate_commits")
                self._ensure_commits_table()
        except BaseException:
            self._connection.close()
            raise

    def write(self, records: Records) -> None:
        for batch in self._context.encode_or_reject(lambda part: (part, self._encode_rows(part)), records):
            self._unvalidated_batches.append(batch)
            self._unvalidated_bytes += sum(map(len, batch[1].csv_by_columns.values()))
        if self._unvalidated_bytes >= _BLOCK_BYTES:
            self._validate_batches()

    def delete(self, rows: pl.DataFrame) -> None:
        def encode_keys(keys: Records) -> EncodedRows:
            return self._validate_rows(encode_rows(keys, lambda _: self._table.key, self._table.types))

        self._validate_batches()
        if len(keys := rows.select(self._key_fields).drop_nulls()):  # A row with a null key was never written.
            for encoded in self._context.encode_or_reject(encode_keys, keys):
                self._changes += [("delete", block) for block in encoded.csv_by_columns.items()]

    def _encode_rows(self, records: Records) -> EncodedRows:
        records = drop_absent_fields(records)
        records = drop_null_fields(records) if self._skip_nulls else records
        return encode_rows(records, self._table.resolve_columns, self._table.types)

    def _validate_batches(self) -> None:
        """Reject the rows that the server rejects. Once a row is in a checkpoint, no job change can remove it."""
        batches, self._unvalidated_batches, self._unvalidated_bytes = self._unvalidated_batches, [], 0
        try:
            rows = self._validate_rows(concat_rows(rows for _, rows in batches))
        except ConversionError:
            rows = concat_rows(
                valid_rows
                for records, _ in batches
                for valid_rows in self._context.encode_or_reject(
                    lambda part: self._validate_rows(self._encode_rows(part)), records
                )
            )
        self._changes += to_changes(rows)

    def _validate_rows(self, rows: EncodedRows) -> EncodedRows:
        for block in rows.csv_by_columns.items():
            with self._begin_transaction(self._writer_id):
                error = self._table.find_invalid_row(block)
            if error:
                raise ConversionError(self._describe_rejection(error))
        return rows

    def prepare(self, checkpoint: int, close: bool) -> Transaction | None:
        self._validate_batches()
        changes, self._changes = self._changes, []
        if not changes:
            return None
        self._sequence_number += 1
        return self._writer_id, self._sequence_number, changes

    def commit(self, transaction: Transaction) -> None:
        writer_id, sequence_number, changes = transaction
        with self._begin_transaction(writer_id):
            if writer_id != self._writer_id:  # A worker suspended during its commit would hold locks indefinitely.
                self._connection.execute(_TERMINATE_BACKENDS_SQL, [writer_id])
            [(committed,)] = self._connection.execute(
                SQL(_LOCK_SEQUENCE_NUMBER_SQL).format(self._commits_table), [writer_id, self._context.job]
            )
            if committed >= sequence_number:
                return
            if committed < sequence_number - 1:
                raise DataError(
                    f"The table {self._table_display_name} has lost rows that this job committed, "
                    "as after a restore from a backup. "
                    "Run the job again with --fresh. Or, to continue without them, run: INSERT INTO "
                    f"{self._commits_table.as_string()} VALUES ('{writer_id}', '', {sequence_number - 1}) "
                    "ON CONFLICT (writer) DO UPDATE SET number = excluded.number"
                )
            for change in changes:
                self._table.apply_change(change)
            update_statement = SQL("UPDATE {} SET number = %s WHERE writer = %s").format(self._commits_table)
            self._connection.execute(update_statement, [sequence_number, writer_id])

    def close(self, finished: bool) -> None:
        self._connection.close()

    def _ensure_commits_table(self) -> None:
        # Even with IF NOT EXISTS, CREATE requires the privilege, and can fail if another CREATE runs concurrently.
        if self._connection.execute("SELECT to_regclass(%s)", [self._commits_table.as_string()]).fetchone() == (None,):
            self._connection.execute("SELECT pg_advisory_xact_lock(hashtext('tidegate_commits'))")
            self._connection.execute(SQL(_CREATE_COMMITS_TABLE_SQL).format(self._commits_table))
        [(role, has_privileges)] = self._connection.execute(_CHECK_PRIVILEGES_SQL, [self._commits_table.as_string()])
        if not has_privileges:
            raise DataError(
                f"The role {role} cannot record its commits. As the owner of that table, run: "
                f"GRANT SELECT, INSERT, UPDATE ON {self._commits_table.as_string()} TO {Identifier(role).as_string()}"
            )

    def _describe_error(self, error: psycopg.Error) -> str:
        """Return the server's message, with the table's name in place of a temporary table's."""
        message = re.sub(r"\nCONTEXT: +SQL statement .*", "", str(error).strip(), flags=re.DOTALL)
        return re.sub(r"tidegate_[0-9a-f]{32}_\d+", lambda _: self._table_display_name, message)

    def _describe_rejection(self, error: psycopg.Error) -> str:
        return (
            f"PostgreSQL rejected a write to {self._table_display_name}: {self._describe_error(error)}\n"
            "Fix the table or the job, and resume the job."
        )

    @contextmanager
    def _begin_transaction(self, writer_id: str) -> Iterator[None]:
        try:
            with self._connection.transaction():
                self._connection.execute(_CONFIGURE_TRANSACTION_SQL, [writer_id])
                yield
        except psycopg.Error as error:
            if (
                error.sqlstate.startswith(_TRANSIENT_SQLSTATES)
                if error.sqlstate
                else isinstance(error, psycopg.OperationalError)
            ):
                raise Outage(
                    f"PostgreSQL is temporarily unable to write to {self._table_display_name}: "
                    f"{self._describe_error(error)}"
                ) from None
            raise DataError(self._describe_rejection(error)) from None


def _open_connection(config: PostgresSinkConfig) -> psycopg.Connection[Any]:
    options: dict[str, Any] = (
        _CONNECTION_DEFAULTS | _parse_connection_string(resolve_setting(config.url)) | {"client_encoding": "utf8"}
    )
    if config.password is not None:
        options["password"] = resolve_setting(config.password)
    try:
        # Disable prepared statements, because connection poolers do not preserve them.
        connection = psycopg.connect(**options, autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        error_class = TidegateError if re.search(_PERMANENT_CONNECT_ERRORS, str(error)) else Outage
        raise error_class(f"Cannot connect to PostgreSQL: {str(error).strip()}") from None
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return connection


def _parse_connection_string(url: str) -> dict[str, Any]:
    """Parse a connection string. libpq's errors quote `url` and could expose the password, so they are replaced."""
    try:
        options = conninfo_to_dict(url)
        if "@" not in str(options.get("host", ""))[1:] and re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
            return options
    except psycopg.Error:
        pass
    raise TidegateError(
        'The url of a PostgresSink must have the form "postgresql://user@host:5432/database" or "host=... dbname=...". '
        'Pass a password with special characters separately, as in password=tg.Env("NAME").'
    )
