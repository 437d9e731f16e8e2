"""The table that a sink writes to, and the statements that load it. Each method runs inside a transaction."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import psycopg
from psycopg.errors import InvalidColumnReference
from psycopg.sql import SQL, Composable, Composed, Identifier, Literal

from tidegate.connectors.postgres.changes import Block, Change, Columns, Run
from tidegate.runtime.column_names import normalize_column_name
from tidegate.runtime.errors import ConversionError, DataError

_FIND_TABLE_SQL = """
SELECT c.oid, n.nspname, c.relname, c.relkind = 'v', row_security_active(c.oid),
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal),
    EXISTS (SELECT FROM pg_constraint
        WHERE conrelid = c.oid AND (confrelid = c.oid OR contype = 'c' AND cardinality(conkey) > 1))
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = coalesce(to_regclass(%(name)s), to_regclass(lower(%(name)s)))
"""
_LIST_COLUMNS_SQL = """
SELECT attname, coalesce(base.typname, t.typname), attnotnull AND NOT atthasdef AND attidentity = '',
    EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND (indisunique OR indisexclusion)
        AND (attnum = ANY (indkey) OR indexprs IS NOT NULL OR indpred IS NOT NULL))
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type base ON base.oid = t.typbasetype
WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""
_LIST_DEFERRABLE_KEYS_SQL = """
SELECT conname, ARRAY (SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey))
FROM pg_constraint WHERE conrelid = %s AND contype IN ('p', 'u') AND condeferrable
"""
# One statement for each row, without a round trip for each. Every block has a cursor and a record variable.
_ROW_LOOP_SQL = """
#variable_conflict use_column
DECLARE tidegate_run int[]; {declarations}
BEGIN
    {open_cursors}
    FOREACH tidegate_run SLICE 1 IN ARRAY {runs}::int[] LOOP CASE tidegate_run[1] {branches} END CASE; END LOOP;
    {close_cursors}
END
"""
_ROW_BRANCH_SQL = """
WHEN {index} THEN FOR tidegate_index IN 1..tidegate_run[2] LOOP
    FETCH {cursor} INTO {record};
    EXIT WHEN NOT FOUND;
    IF {record}.tidegate_is_needed THEN {insert}; END IF;
END LOOP;
"""
_MAX_RUN_LENGTH = 2**31 - 1


class Table:
    def __init__(self, connection: psycopg.Connection[Any], name: tuple[str, ...], key: Sequence[str]) -> None:
        self._connection = connection
        self._display_name = ".".join(name)
        table_row = connection.execute(_FIND_TABLE_SQL, {"name": Identifier(*name).as_string(connection)}).fetchone()
        if not table_row:
            raise DataError(
                f"The database {connection.info.dbname} has no table {self._display_name}. Create it first."
            )
        oid, self.schema, relation, self._is_view, has_row_security, self._has_triggers, has_dependencies = table_row
        self._has_dependencies = has_dependencies  # A constraint relates two columns of a row, or two rows.
        self._supports_copy = not (self._is_view or has_row_security)
        self._name = Identifier(self.schema, relation)
        columns = connection.execute(_LIST_COLUMNS_SQL, [oid]).fetchall()
        self.types: dict[str, str] = {column: type_name for column, type_name, _, _ in columns}
        self.key = tuple(map(self._resolve_column, key))
        # A trigger may set a column, so if the table has triggers, only the server can detect a missing value.
        self._required_columns = {
            *self.key,
            *(column for column, _, is_required, _ in columns if is_required and not self._has_triggers),
        }
        self._unique_columns = {column for column, _, _, is_unique in columns if is_unique}.difference(self.key)
        self._temporary_table_prefix = f"tidegate_{uuid4().hex}"
        self._temporary_table_numbers: dict[tuple[str, ...], int] = {}
        if self.key:
            self._check_key(oid)
        else:  # Fails without the privilege, and for a view that is not updatable.
            self._execute_statement("EXPLAIN INSERT INTO {table} DEFAULT VALUES")

    def resolve_columns(self, fields: Sequence[str]) -> Columns:
        """Return the target column of each of `fields`."""
        columns = tuple(map(self._resolve_column, fields))
        if missing := sorted(self._required_columns.difference(columns)):
            raise ConversionError(
                f"The table {self._display_name} needs a value for {', '.join(missing)}, "
                f"but a record has only the fields {fields}. Add the field, or give the column a default."
            )
        if not columns or len(set(columns)) < len(columns):
            raise ConversionError(
                f"The fields of a record for {self._display_name} must map to distinct columns, not {fields}."
            )
        return columns

    def find_invalid_row(self, block: Block) -> psycopg.Error | None:
        """Copy the rows to a temporary table, and return the server's error if it rejects one."""
        temporary_table = self._ensure_temporary_table(block[0])
        try:
            with self._connection.transaction():  # A savepoint, so that a failure does not drop the temporary table.
                self._copy_rows(temporary_table, block)
        except (psycopg.DataError, psycopg.IntegrityError) as error:
            return error
        return None

    def apply_change(self, change: Change) -> None:
        """Apply the rows with the same result as one statement for each, in their order."""
        if len(change) == 3:
            self._apply_each_row(change[1], change[2])
        elif change[0] == "delete":
            self._delete_rows(change[1])
        elif not self.key and self._supports_copy:
            self._copy_rows(self._name, change)
        elif self.key and self._needs_every_version([change]):
            self._apply_each_row([change], [(0, _MAX_RUN_LENGTH)])
        else:
            self._insert_block(change)

    def _delete_rows(self, keys: Block) -> None:
        self._copy_rows(temporary_table := self._ensure_temporary_table(keys[0]), keys)
        self._execute_statement(
            "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {temporary}); TRUNCATE {temporary}",
            temporary=temporary_table,
        )

    def _needs_every_version(self, blocks: list[Block]) -> bool:
        """Return whether skipping a row that a later one overwrites could violate a constraint or miss a trigger."""
        writes_unique_column = any(self._unique_columns.intersection(columns) for columns, _ in blocks)
        has_dependent_rows = self._has_dependencies and len(blocks) > 1
        return bool(self._has_triggers or self._is_view or writes_unique_column or has_dependent_rows)

    def _insert_block(self, block: Block) -> None:
        self._copy_rows(temporary_table := self._ensure_temporary_table(block[0]), block)
        rows = self._format_statement(
            "(SELECT DISTINCT ON ({key}) * FROM {temporary} ORDER BY {key}, tidegate_row DESC) AS latest"
            if self.key
            else "{temporary}",
            temporary=temporary_table,
        )
        query = SQL("SELECT {} FROM {} ORDER BY tidegate_row").format(_join_identifiers(block[0]), rows)
        self._connection.execute(self._build_insert(block[0], query) + SQL("; TRUNCATE ") + temporary_table)

    def _apply_each_row(self, blocks: list[Block], runs: list[Run]) -> None:
        # Overwritten rows are skipped if possible: updating one row N times in a transaction takes O(N²) time.
        is_needed = self._format_statement(
            "tidegate_row = max(tidegate_row) OVER (PARTITION BY {key})"
            if self.key and not self._needs_every_version(blocks)
            else "true"
        )
        statements: dict[str, list[Composable]] = defaultdict(list)
        temporary_tables = [self._ensure_temporary_table(columns) for columns, _ in blocks]
        for index, (block, temporary_table) in enumerate(zip(blocks, temporary_tables)):
            self._copy_rows(temporary_table, block)
            cursor, record = f"tidegate_cursor_{index}", f"tidegate_record_{index}"
            values = SQL("VALUES ({})").format(SQL(", ").join(Identifier(record, column) for column in block[0]))
            parts = {
                "index": Literal(index),
                "cursor": Identifier(cursor),
                "record": Identifier(record),
                "insert": self._build_insert(block[0], values),
                "query": SQL("SELECT *, {} AS tidegate_is_needed FROM {}").format(is_needed, temporary_table),
            }
            for section, template in {
                "declarations": "{cursor} NO SCROLL CURSOR FOR {query} ORDER BY tidegate_row; {record} record;",
                "open_cursors": "OPEN {cursor};",
                "branches": _ROW_BRANCH_SQL,
                "close_cursors": "CLOSE {cursor};",
            }.items():
                statements[section].append(SQL(template).format(**parts))
        body = SQL(_ROW_LOOP_SQL).format(
            runs="{" + ",".join(f"{{{index},{row_count}}}" for index, row_count in runs) + "}",
            **{section: SQL(" ").join(parts) for section, parts in statements.items()},
        )
        self._connection.execute(
            SQL("DO {}; TRUNCATE {}").format(body.as_string(self._connection), SQL(", ").join(temporary_tables))
        )

    def _build_insert(self, columns: Columns, rows: Composable) -> Composed:
        updates = [SQL("{0} = excluded.{0}").format(Identifier(c)) for c in columns if c not in self.key]
        return self._format_statement(
            "INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE {rows}"
            + (" ON CONFLICT ({key}) DO {action}" if self.key else ""),
            columns=_join_identifiers(columns),
            rows=rows,
            action=SQL("UPDATE SET ") + SQL(", ").join(updates) if updates else SQL("NOTHING"),
        )

    def _resolve_column(self, field: str) -> str:
        if field in self.types:
            return field
        matches = [column for column in self.types if normalize_column_name(column) == normalize_column_name(field)]
        if len(matches) == 1:
            return matches[0]
        if (position := re.fullmatch(r"column_(\d+)", field)) and int(position[1]) < len(self.types):
            return list(self.types)[int(position[1])]
        raise ConversionError(
            f"The table {self._display_name} has no column {field!r} to write to. It has: {', '.join(self.types)}. "
            "Add the column, or rename or drop the field with select or map."
        )

    def _check_key(self, oid: int) -> None:
        for constraint, columns in self._connection.execute(_LIST_DEFERRABLE_KEYS_SQL, [oid]):
            if set(columns) == set(self.key):  # EXPLAIN does not detect this.
                raise DataError(
                    f"PostgreSQL cannot upsert by {', '.join(self.key)}, because the constraint {constraint} of "
                    f"{self._display_name} is DEFERRABLE. Drop the constraint, and add it again as NOT DEFERRABLE."
                )
        try:
            self._execute_statement(
                "EXPLAIN INSERT INTO {table} ({key}) OVERRIDING SYSTEM VALUE SELECT {key} FROM {table} "
                "ON CONFLICT ({key}) DO NOTHING"
            )
        except InvalidColumnReference:
            raise DataError(
                f"To upsert by {', '.join(self.key)}, the table {self._display_name} needs a primary key "
                f"or unique index on exactly those columns: CREATE UNIQUE INDEX ON {self._name.as_string()} "
                f"({_join_identifiers(self.key).as_string()})"
            ) from None

    def _ensure_temporary_table(self, columns: tuple[str, ...]) -> Identifier:
        """Return an empty temporary table with `columns`, their constraints and a row number column.

        Its existence is checked on each call, because a connection pooler may run this transaction in another session.
        """
        number = self._temporary_table_numbers.setdefault(columns, len(self._temporary_table_numbers))
        temporary_table = Identifier("pg_temp", f"{self._temporary_table_prefix}_{number}")
        if self._connection.execute("SELECT to_regclass(%s)", [temporary_table.as_string()]).fetchone() == (None,):
            changes = [SQL("DROP {} CASCADE").format(Identifier(c)) for c in self.types if c not in columns]
            if self._has_triggers:
                changes += [SQL("ALTER {} DROP NOT NULL").format(Identifier(column)) for column in columns]
            # Nulls never conflict, so a null key would add a row each time.
            changes += [SQL("ALTER {} SET NOT NULL").format(Identifier(column)) for column in self.key]
            self._execute_statement(
                "CREATE TEMP TABLE {temporary} (LIKE {table} INCLUDING GENERATED {checks}) ON COMMIT DELETE ROWS; "
                "ALTER TABLE {temporary} {changes}",
                temporary=temporary_table,
                checks=SQL("" if self._has_triggers else "INCLUDING CONSTRAINTS"),
                changes=SQL(", ").join([*changes, SQL("ADD tidegate_row bigint GENERATED ALWAYS AS IDENTITY")]),
            )
        return temporary_table

    def _copy_rows(self, table: Identifier, block: Block) -> None:
        columns, csv = block
        statement = SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(table, _join_identifiers(columns))
        with self._connection.cursor() as cursor, cursor.copy(statement) as copy:
            copy.write(csv)

    def _format_statement(self, statement: str, **parts: Composable) -> Composed:
        return SQL(statement).format(table=self._name, key=_join_identifiers(self.key), **parts)

    def _execute_statement(self, statement: str, **parts: Composable) -> None:
        self._connection.execute(self._format_statement(statement, **parts))


def _join_identifiers(columns: Sequence[str]) -> Composable:
    return SQL(", ").join(map(Identifier, columns))
