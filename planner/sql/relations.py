"""A bound query is a graph of relations. It exists so that filters move and columns are pruned before nodes are built.

Column names are part of the saved state, so they derive from canonical text and never from the query's formatting.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

import polars as pl

from tidegate.planner.digests import compute_digest
from tidegate.planner.logical import LogicalEdge, define_node
from tidegate.planner.sql.values import Value, build_column
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.assigners import WindowAssigner

type Schema = Mapping[str, pl.DataType]

WINDOW_COLUMNS = "window_start", "window_end", "window_time"


class TimeRole(NamedTuple):
    """Marks a time attribute. A row with a window's bounds has the timestamp `window_end` minus 1 ms."""

    kind: Literal["event", "processing", "window_start", "window_end"]
    lag_ms: int = 0  # How far an event-time column can be behind the row's timestamp, as it is after an interval join.


@define_node
class Relation:
    inputs: tuple[Relation, ...] = ()
    offset: int | None = None  # The position in the SQL text, for errors.

    @property
    def input(self) -> Relation:
        return self.inputs[0]

    @cached_property
    def schema(self) -> Schema:
        return self.input.schema

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        return self.input.time_roles

    @cached_property
    def is_append(self) -> bool:
        return all(relation.is_append for relation in self.inputs)

    @cached_property
    def digest(self) -> str:
        """It is equal for relations that compute the same, which are then built once."""
        values = [getattr(self, field.name) for field in fields(self) if field.name not in ("inputs", "offset")]
        return compute_digest([type(self).__name__, values, [relation.digest for relation in self.inputs]])

    def list_read_columns(self, required: set[str]) -> set[str]:
        """Return the input columns that are needed to produce the `required` output columns."""
        return required

    def get_column(self, name: str) -> Value:
        return build_column(name, self.schema[name])

    def get_columns(self) -> dict[str, Value]:
        return {name: self.get_column(name) for name in self.schema}

    def get_role_kind(self, column: str | None) -> str | None:
        return role.kind if (role := self.time_roles.get(column or "")) else None

    def has_window_bounds(self, columns: Iterable[str | None]) -> bool:
        return self.is_append and {"window_start", "window_end"} <= set(map(self.get_role_kind, columns))


def collect_value_columns(values: Iterable[Value]) -> set[str]:
    return {column for value in values for column in value.columns}


@define_node
class Table(Relation):
    """A stream. Its `columns` have SQL's types, which can differ from the stream's."""

    name: str
    edges: tuple[LogicalEdge, ...]
    columns: Schema
    time_column: str | None
    timestamp_column: str | None = None  # A column for the records' timestamps, which `*` omits.
    is_open: bool = False  # The schema is unknown, and `columns` has every name that the query mentions.
    primary_key: tuple[str, ...] = ()  # Declared for a stream that only gains rows, which are then versions.

    @cached_property
    def schema(self) -> Schema:
        return self.columns

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        return {name: TimeRole("event") for name in (self.time_column, self.timestamp_column) if name}

    @cached_property
    def is_append(self) -> bool:
        return all(edge.properties.changelog_mode == "append" for edge in self.edges)

    @cached_property
    def digest(self) -> str:
        return compute_digest([self.name, [id(edge.node) for edge in self.edges]])


@define_node
class Constants(Relation):
    rows: pl.DataFrame

    @cached_property
    def schema(self) -> Schema:
        return self.rows.schema

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        return {}

    @cached_property
    def digest(self) -> str:
        return compute_digest([self.rows.schema, self.rows.rows()])


@define_node
class Select(Relation):
    outputs: Mapping[str, Value]
    is_extensible: bool = False  # `add_columns` made it, and can put further columns in it.

    @cached_property
    def schema(self) -> Schema:
        return {name: value.dtype for name, value in self.outputs.items()}

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        roles = {
            name: TimeRole("processing")
            if value.operator == "PROCTIME"
            else self.input.time_roles.get(value.column or "")
            for name, value in self.outputs.items()
        }
        return {name: role for name, role in roles.items() if role}

    def list_read_columns(self, required: set[str]) -> set[str]:
        return collect_value_columns(self.outputs[name] for name in required)


def add_columns(relation: Relation, values: Iterable[Value]) -> tuple[Relation, list[str]]:
    """Return `relation` with a column for each of `values`, and the names of those columns."""
    outputs, names, computed = relation.get_columns(), [], dict[str, Value]()
    if isinstance(relation, Select) and relation.is_extensible:
        computed = {name: value for name, value in relation.outputs.items() if name not in relation.input.schema}
    for value in values:
        name = value.text if value.column is None else value.column
        while value.column is None and name in outputs and computed.get(name, outputs[name]).text != value.text:
            name += "'"
        outputs.setdefault(name, value)
        names.append(name)
    if not (added := {name: value for name, value in outputs.items() if name not in relation.schema}):
        return relation, names
    if computed and isinstance(relation, Select) and computed.keys().isdisjoint(collect_value_columns(added.values())):
        return replace(relation, outputs={**relation.outputs, **added}), names
    return Select(inputs=(relation,), outputs=outputs, is_extensible=True), names


@define_node
class Where(Relation):
    conditions: tuple[Value, ...]

    def list_read_columns(self, required: set[str]) -> set[str]:
        return required | collect_value_columns(self.conditions)


@define_node
class UnionAll(Relation):
    """Its inputs have the same schema."""

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        roles = self.input.time_roles.items()
        return {name: role for name, role in roles if all(other.time_roles.get(name) == role for other in self.inputs)}


@define_node
class Unnest(Relation):
    """Emits a row for each element of the array columns `columns`, which have equal lengths."""

    columns: tuple[str, ...]

    @cached_property
    def schema(self) -> Schema:
        return {**self.input.schema, **{name: self.input.schema[name].inner for name in self.columns}}  # type: ignore[attr-defined]

    def list_read_columns(self, required: set[str]) -> set[str]:
        return required | set(self.columns)


@dataclass(frozen=True)
class WindowDefinition:
    assigner: WindowAssigner
    time_column: str
    bound_type: pl.DataType
    partition_columns: tuple[str, ...] = ()  # Of a session window.

    @property
    def roles(self) -> Mapping[str, TimeRole]:
        if self.assigner.clock != "event":
            return {"window_time": TimeRole("processing")}
        return dict(zip(WINDOW_COLUMNS, (TimeRole("window_start"), TimeRole("window_end"), TimeRole("event"))))


@define_node
class Windowed(Relation):
    """A window table function: each row once for each of its windows, with the `WINDOW_COLUMNS`."""

    window: WindowDefinition

    @cached_property
    def schema(self) -> Schema:
        return {**self.input.schema, **dict.fromkeys(WINDOW_COLUMNS, self.window.bound_type)}

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        return self.window.roles

    def list_read_columns(self, required: set[str]) -> set[str]:
        return required - set(WINDOW_COLUMNS) | {self.window.time_column, *self.window.partition_columns}


def find_event_time(relation: Relation) -> Value | None:
    """Return the column that has each row's own event time, and not that of its window."""
    source = relation
    while isinstance(source, Where) or (isinstance(source, Select) and source.is_extensible):
        source = source.input
    if isinstance(source, Windowed):
        source = source.input
    names = [name for name, role in source.time_roles.items() if role.kind == "event"]
    return relation.get_column(names[0]) if names else None


class AggregateCall(NamedTuple):
    """A built-in aggregate, or `Lag`, of an input column."""

    aggregate: Aggregate
    dtype: pl.DataType

    @property
    def columns(self) -> set[str]:
        return {str(self.aggregate.field)} if self.aggregate.field else set()


@define_node
class Grouped(Relation):
    """One row for each group. With a `window` it is for each window too, and has the `WINDOW_COLUMNS`."""

    keys: tuple[str, ...]
    calls: Mapping[str, AggregateCall]
    window: WindowDefinition | None = None

    @cached_property
    def is_per_timestamp(self) -> bool:
        """Whether `keys` has the bounds of an earlier window, so that a group's rows have the same timestamp."""
        return self.window is None and self.input.has_window_bounds(self.keys)

    @cached_property
    def schema(self) -> Schema:
        bounds = dict.fromkeys(WINDOW_COLUMNS, self.window.bound_type) if self.window else {}
        results = {name: call.dtype for name, call in self.calls.items()}
        return {key: self.input.schema[key] for key in self.keys} | bounds | results

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        if self.is_per_timestamp:
            return {name: role for name, role in self.input.time_roles.items() if name in self.keys}
        return self.window.roles if self.window else {}

    @cached_property
    def is_append(self) -> bool:
        return self.is_per_timestamp or self.window is not None or (not self.calls and self.input.is_append)

    def list_read_columns(self, required: set[str]) -> set[str]:
        columns = set(self.keys).union(*(call.columns for call in self.calls.values()))
        return columns | {self.window.time_column} if self.window and self.window.assigner.clock == "event" else columns


@define_node
class Over(Relation):
    """Adds the `calls` over each row's frame."""

    keys: tuple[str, ...]
    time_column: str
    unit: Literal["range", "rows"]
    size: int | None  # In milliseconds or rows, including the current one. None is unbounded.
    calls: Mapping[str, AggregateCall]

    @cached_property
    def schema(self) -> Schema:
        return {**self.input.schema, **{name: call.dtype for name, call in self.calls.items()}}

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        return get_reassigned_roles(self.input, self.time_column)

    def list_read_columns(self, required: set[str]) -> set[str]:
        columns = required - self.calls.keys() | {*self.keys}
        columns |= {self.time_column} if self.input.get_role_kind(self.time_column) == "event" else set()
        return columns.union(*(call.columns for call in self.calls.values()))


def get_reassigned_roles(relation: Relation, time_column: str) -> Mapping[str, TimeRole]:
    """Return the roles of `relation` once its rows' timestamps are those of `time_column`."""
    role = relation.time_roles[time_column]
    if role.kind == "processing":
        return {name: other for name, other in relation.time_roles.items() if other == role}
    return {time_column: TimeRole("event")} if role.lag_ms else relation.time_roles


class Ordering(NamedTuple):
    column: str
    is_descending: bool
    has_nulls_last: bool


@define_node
class Ranked(Relation):
    """Adds each row's rank as `column`. A filter on it sets `limit`, and then only the rows up to that are kept."""

    keys: tuple[str, ...]
    order_by: tuple[Ordering, ...]
    ranking: Literal["row_number", "rank", "dense_rank"]
    column: str
    limit: int | None = None

    @cached_property
    def time_column(self) -> str | None:
        """The time attribute by which rows are numbered, if that is the only order."""
        if len(self.order_by) != 1 or not self.input.is_append:
            return None
        kind = self.input.get_role_kind(column := self.order_by[0].column)
        if self.ranking == "row_number":
            return column if kind in ("event", "processing") else None
        return column if kind == "event" and self.limit is None else None

    @cached_property
    def strategy(self) -> Literal["window", "first", "last", "running count", "top"]:
        if self.input.has_window_bounds(self.keys):
            return "window"
        if self.time_column is None:
            return "top"
        if self.order_by[0].is_descending:
            return "last" if self.limit == 1 else "top"
        return {1: "first", None: "running count"}.get(self.limit, "top")  # type: ignore[return-value]

    @cached_property
    def schema(self) -> Schema:
        return {**self.input.schema, self.column: pl.Int64()}

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        if self.strategy == "window":
            return self.input.time_roles
        return get_reassigned_roles(self.input, self.time_column) if self.time_column and self.is_append else {}

    @cached_property
    def is_append(self) -> bool:
        return self.strategy in ("window", "first", "running count")

    def list_read_columns(self, required: set[str]) -> set[str]:
        return required - {self.column} | {*self.keys, *(ordering.column for ordering in self.order_by)}
