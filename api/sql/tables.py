"""A table that a script declares: how it is read as a relation, and how a query's rows are written to it."""

from dataclasses import replace
from datetime import timedelta
from operator import itemgetter
from typing import Any

import polars as pl
from sqlglot import exp

from tidegate.api.job import Job
from tidegate.api.sql.connectors import Connector
from tidegate.api.sql.formats import DELETION_COLUMN, convert_for_text_format, unpack_events
from tidegate.api.sql.options import Options
from tidegate.api.stream import Stream
from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors, suggest_name
from tidegate.planner.sql.relations import Relation, Select, Table
from tidegate.planner.sql.scope import Environment, Scope, ScopeColumn
from tidegate.planner.sql.statements import ColumnDefinition, CreateTable, Insert
from tidegate.planner.sql.syntax import get_path, strip_parentheses
from tidegate.planner.sql.types import TIMESTAMP_LTZ, UNKNOWN, find_common_type, format_type
from tidegate.planner.sql.values import Function, Value, build_column, build_constant, substitute_columns
from tidegate.runtime.scalar_calls import raise_where

_KAFKA_METADATA = {
    "timestamp": TIMESTAMP_LTZ,
    "topic": pl.String(),
    "partition": pl.Int32(),
    "offset": pl.Int64(),
    "headers": pl.Map(pl.String, pl.Binary),
}


def _get_declared_type(column: ColumnDefinition) -> pl.DataType:
    assert column.declared_type is not None
    return column.declared_type.meta["dtype"]  # type: ignore[no-any-return]


def describe_columns(rows: Relation) -> list[ColumnDefinition]:
    """Return the columns of a table that is created as the query `rows`."""
    columns = []
    for name, dtype in rows.schema.items():
        (declared_type := exp.Var(this=format_type(dtype))).meta["dtype"] = dtype
        columns.append(ColumnDefinition(exp.Identifier(this=name), declared_type))
    return columns


class DeclaredTable:
    def __init__(self, definition: CreateTable) -> None:
        self.definition, self.name = definition, definition.name.name
        physical = {
            c.name.name: _get_declared_type(c) for c in definition.columns if c.declared_type and not c.metadata_key
        }
        for name in *definition.primary_key, *definition.partition_columns:
            _check_column(name, list(physical))
        self._options = Options(definition.options, get_offset(definition.name))
        key, partitions = (
            [name.name for name in names] for names in (definition.primary_key, definition.partition_columns)
        )
        with locate_errors(definition.name):
            self.connector = Connector(self._options, physical, key, partitions)
        self._stored_types, self._values = dict(physical), dict[str, Value]()
        self._bind_columns()
        self._max_delay_ms = self._bind_watermark(*definition.watermark) if definition.watermark else None

    def _bind_columns(self) -> None:
        for column in self.definition.columns:
            if key := column.metadata_key:
                if key not in (available := _KAFKA_METADATA if self.connector.is_kafka else {}):
                    raise SqlError(
                        f"The connector has no metadata {key!r}.{suggest_name(key, available, 'keys')}", column.name
                    )
                self._stored_types[f"kafka_{key}"] = available[key]
                with locate_errors(column.name):
                    self._values[column.name.name] = cast_value(
                        build_column(f"kafka_{key}", available[key]), _get_declared_type(column)
                    )
            elif column.expression is None:
                self._values[column.name.name] = build_column(column.name.name, _get_declared_type(column))
        scope = Scope(Relation(), tuple(ScopeColumn(None, name, value) for name, value in self._values.items()))
        self._binder = Binder(scope, Environment({}))
        self._values = {
            c.name.name: self._binder.bind(c.expression) if c.expression else self._values[c.name.name]
            for c in self.definition.columns
        }

    def _bind_watermark(self, column: exp.Expr, expression: exp.Expr) -> int:
        _check_column(column, list(self._values))
        if not isinstance((time := self._values[column.name]).dtype, pl.Datetime) or time.is_volatile:
            raise SqlError(
                "A WATERMARK needs a TIMESTAMP or TIMESTAMP_LTZ column that is computed from the row.", column
            )
        expression, delay = strip_parentheses(expression), timedelta()
        if isinstance(expression, exp.Sub):
            expression, delay = expression.this, self._binder.bind(expression.expression).constant
        if get_path(expression) != [column.name] or not isinstance(delay, timedelta) or delay < timedelta():
            raise SqlError(f"Write the watermark like {column.name} - INTERVAL '5' SECOND.", expression)
        return delay // timedelta(milliseconds=1)

    def read_relation(self, job: Job, idle_timeout: str | None) -> Relation:
        connector, stored_types, values = self.connector, dict(self._stored_types), dict(self._values)
        metadata = [column.metadata_key for column in self.definition.columns if column.metadata_key]
        source = connector.create_source(metadata)
        if connector.name == "filesystem" and connector.format in ("parquet", "avro"):
            self._check_file_columns(list(source.schema() or connector.columns))
        time_column, time_options = None, dict[str, Any]()
        if watermark := self.definition.watermark:
            time_column = watermark[0].name
            idle_timeout = self._options.get_duration("scan.watermark.idle-timeout") or idle_timeout
            time_options = {"time": time_column, "max_delay": f"{self._max_delay_ms}ms", "idle_after": idle_timeout}
        stream: Stream[Any]
        value_columns = connector.columns.keys() - (connector.message_key if connector.reads_message_key else ())
        has_change_events = connector.name == "filesystem" and connector.format == "debezium-json"
        if (
            connector.format != "raw"
            and not has_change_events
            and (time_column is None or time_column in value_columns)
        ):
            stream = self._add_key_columns(job.read(source, **time_options))
        else:
            stream = self._add_key_columns(job.read(source))
            if connector.format == "raw":
                (name,) = connector.columns
                stream = stream.map(lambda value: {name: value}).select(name)
            elif has_change_events:
                names, key = list(connector.columns), connector.primary_key
                stream = unpack_events(stream, names, key, has_envelope=connector.has_envelope)
            if time_column is not None:
                casts = {n: cast_value(build_column(n, UNKNOWN), dtype) for n, dtype in stored_types.items()}
                time = substitute_columns(values[time_column], casts)
                stream = stream.with_columns(time.expression.alias(time_column)).assign_time(**time_options)
                stored_types[time_column], values[time_column] = time.dtype, build_column(time_column, time.dtype)
        if connector.name == "upsert-kafka" or has_change_events:
            deletion_column = DELETION_COLUMN if has_change_events else "kafka_tombstone"
            stream = stream.upsert(connector.primary_key, deleted=deletion_column)
        is_versioned = not stream._properties.has_weights
        table = Table(
            name=self.name,
            edges=stream._edges,
            columns=stored_types,
            time_column=time_column if is_versioned else None,
            primary_key=tuple(connector.primary_key) * is_versioned,
        )
        return Select(inputs=(table,), outputs=values)

    def _check_file_columns(self, names: list[str]) -> None:
        for column in self.definition.columns:
            if (name := column.name.name) in self.connector.columns and name not in names:
                raise SqlError(f"The files have no column {name!r}.{suggest_name(name, names, 'columns')}", column.name)

    def _add_key_columns(self, messages: Stream[Any]) -> Stream[Any]:
        if not self.connector.reads_message_key:
            return messages
        names, key = self.connector.message_key, pl.col("kafka_key")
        if self._options.get("key.format") == "raw":
            text = build_column("kafka_key", pl.String())
            return messages.with_columns(cast_value(text, self._stored_types[names[0]]).expression.alias(names[0]))
        return messages.with_columns(**{name: key.struct.field(name).cast(self._stored_types[name]) for name in names})

    def conform_rows(self, relation: Relation, insert: Insert) -> Relation:
        """Return `relation`, the result of the query of `insert`, with this table's columns."""
        writable = {c.name.name: c for c in self.definition.columns if c.declared_type and not c.is_virtual}
        for name, _ in insert.partition:
            _check_column(name, self.connector.partition_columns)
        binder = Binder(Scope(Relation(), ()), Environment({}))
        values = {name.name: binder.bind(constant) for name, constant in insert.partition}
        targets = [name for name in writable if name not in values]
        for name in insert.columns:
            _check_column(name, targets)
        targets = list(dict.fromkeys(name.name for name in insert.columns)) or targets
        if len(targets) != len(relation.schema):
            raise SqlError(f"The query has {len(relation.schema)} columns, but must have these: {', '.join(targets)}.")
        values |= zip(targets, relation.get_columns().values())
        outputs = {}
        for target, column in writable.items():
            value, dtype = values.get(target) or build_constant(None), _get_declared_type(column)
            try:
                find_common_type([value.dtype, dtype])
            except SqlError:
                types = f"{format_type(dtype)}, but {value.text} is {format_type(value.dtype)}"
                raise SqlError(f"The column {target!r} is {types}. CAST it, or reorder the columns.") from None
            outputs[target] = cast_value(value, dtype)
            if column.is_required or target in self.connector.primary_key:
                outputs[target] = replace(_REQUIRE_VALUE, result_type=dtype)(outputs[target], build_constant(target))
        return Select(inputs=(relation,), outputs=outputs)

    def write_stream(self, stream: Stream[Any]) -> None:
        connector = self.connector
        sink = connector.create_sink(
            {c.metadata_key: c.name.name for c in self.definition.columns if c.metadata_key and not c.is_virtual}
        )
        if connector.format in ("csv", "json"):
            options = {"has_sql_timestamps": connector.has_sql_timestamps, "has_numbers": connector.format == "json"}
            values = {n: convert_for_text_format(pl.col(n), dtype, **options) for n, dtype in connector.columns.items()}
            if changed := [value.alias(name) for name, value in values.items() if value is not None]:
                stream = stream.with_columns(*changed)
        if stream._properties.changelog_mode != "append":
            if connector.name == "print":
                stream = stream.to_changelog()
            elif connector.name in ("filesystem", "kafka") or (connector.name == "jdbc" and not connector.primary_key):
                raise SqlError(
                    f"The query updates and deletes rows, but {self.name!r} can only append. Aggregate by a window, "
                    "or write to a 'jdbc' or 'upsert-kafka' table with a PRIMARY KEY."
                )
        (stream.map(itemgetter(0)) if connector.format == "raw" else stream).write(sink)


def _check_column(name: exp.Expr, columns: list[str]) -> None:
    if name.name not in columns:
        raise SqlError(f"There is no such column to use here.{suggest_name(name.name, columns, 'columns')}", name)


def _build_null_check(value: Value, name: Value) -> pl.Expr:
    return raise_where(
        value.expression.is_null(), name.expression, "The column {!r} must not be NULL.", value.expression
    )


_REQUIRE_VALUE = Function("NOT NULL", _build_null_check, can_raise=True)
