"""The columnar nodes that order the records of a key: rolling frames, top-N, deduplication and time-based joins.

None prunes columns, because their state holds whole records, which an edited job may read more columns of.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import polars as pl

from tidegate.planner.column_names import infer_known_columns
from tidegate.planner.expressions import format_field
from tidegate.planner.logical import define_node
from tidegate.planner.nodes.tables import TableNode, infer_result_type, list_key_names
from tidegate.planner.properties import StreamProperties, TimeAttribute, build_table_properties, merge_properties
from tidegate.planner.signatures import describe_field
from tidegate.planner.type_inference import infer_field_type, infer_schema
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.durations import format_duration
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.join_layout import JoinLayout, JoinType
from tidegate.runtime.temporal.specs import WINDOW_COLUMNS, Frame, Lag, Ranking, SortKey
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.signatures import StateSignature


@define_node
class TemporalNode(TableNode):
    @property
    def has_bounded_state(self) -> bool:
        """Whether the watermark removes all of its state."""
        return False

    @property
    def orders_by_event_time(self) -> bool:
        """Whether its result depends on the order of records with equal timestamps."""
        return False

    def list_known_columns(self) -> list[str]:
        return list(infer_known_columns(self.inputs))


@define_node
class OverAggregate(TemporalNode):
    """Adds to each record the `aggregates` of its `frame`, in event-time order or, without event time, on arrival."""

    operation: ClassVar[str] = "rolling"

    frame: Frame
    aggregates: Mapping[str, Aggregate | Lag]

    @property
    def has_bounded_state(self) -> bool:
        return self.frame.is_time_bounded and not any(isinstance(each, Lag) for each in self.aggregates.values())

    @property
    def orders_by_event_time(self) -> bool:
        return self.input_properties.has_event_time

    def list_known_columns(self) -> list[str]:
        return [*super().list_known_columns(), *self.aggregates]

    def format_arguments(self) -> list[str]:
        return [str(self.frame), *(f"{name}={aggregate!r}" for name, aggregate in self.aggregates.items())]

    def describe_state(self) -> StateSignature:
        """The aggregates are a list, so that any edit is refused: a new aggregate would lack the earlier records."""
        results = [
            [name, type(aggregate).__name__, describe_field(aggregate.field), *aggregate.list_options()]
            for name, aggregate in sorted(self.aggregates.items())
        ]
        return {"kind": "rolling", "frame": str(self.frame), "results": results, "order": _describe_order(self)}

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        if (schema := properties.schema) is not None:
            dtypes = {name: _infer_rolling_type(aggregate, schema) for name, aggregate in self.aggregates.items()}
            schema = pl.Schema({**schema, **dtypes})
        return StreamProperties(schema, True, properties.time_attribute)


def _infer_rolling_type(aggregate: Aggregate | Lag, schema: pl.Schema) -> pl.DataType:
    if not isinstance(aggregate, Lag):
        return infer_result_type(aggregate, schema)
    if (dtype := infer_field_type(aggregate.field, schema)) == pl.Null:
        return dtype
    result = infer_schema(lambda frame: aggregate.append_default(frame["Lag"]).to_frame(), pl.Schema({"Lag": dtype}))
    return result["Lag"] if result else pl.Null()


@define_node
class TopN(TemporalNode):
    """Keeps the rows of each key whose rank in `order_by` is at most `n`."""

    operation: ClassVar[str] = "top"

    n: int
    order_by: tuple[SortKey, ...]
    ranking: Ranking = "row_number"
    rank_column: str | None = None
    # Ranks the rows of each key and timestamp, and appends them once the watermark passes that timestamp.
    is_per_timestamp: bool = False
    window: WindowSpec | None = None  # With `is_per_timestamp`: first copies each row to its windows.

    @property
    def changelog_support(self) -> Literal["rejects", "applies"]:  # type: ignore[override]
        return "rejects" if self.is_per_timestamp else "applies"

    @property
    def has_bounded_state(self) -> bool:
        return self.is_per_timestamp

    def list_known_columns(self) -> list[str]:
        return [*_add_window_columns(infer_known_columns(self.inputs), self.window), *filter(None, [self.rank_column])]

    def format_arguments(self) -> list[str]:
        sort_keys = (format_field(key.field) + " descending" * key.descending for key in self.order_by)
        return [str(self.n), *sort_keys, *([str(self.window)] if self.window else [])]

    def describe_state(self) -> StateSignature:
        return {
            "kind": "top n",
            "n": self.n,
            "order_by": [[describe_field(key.field), key.descending, key.nulls_last] for key in self.order_by],
            "ranking": self.ranking,
            "rank column": self.rank_column,
            "window": str(self.window or "timestamp") if self.is_per_timestamp else None,
            "input": "append" if self.input_properties.changelog_mode == "append" else "changelog",
        }

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        ranks = {self.rank_column: pl.Int64()} if self.rank_column else {}
        schema = properties.schema and pl.Schema({**_add_window_columns(properties.schema, self.window), **ranks})
        if self.is_per_timestamp:
            return StreamProperties(schema, True, TimeAttribute() if self.window else properties.time_attribute)
        key_names = list_key_names(self.keys)
        if key_names is not None and self.ranking == "row_number" and (self.n == 1 or self.rank_column):
            return build_table_properties(schema, key_names if self.n == 1 else [*key_names, *ranks])
        return build_table_properties(schema, properties.unique_key)


@define_node
class Deduplicate(TemporalNode):
    """Keeps the first or the last row of each key. The first rows are appended, and the last rows are a changelog."""

    operation: ClassVar[str] = "deduplicate"

    keep: Literal["first", "last"]
    uses_event_time: bool  # Otherwise rows are in arrival order.

    @property
    def orders_by_event_time(self) -> bool:
        return self.uses_event_time

    def format_arguments(self) -> list[str]:
        return [self.keep, _describe_order(self)]

    def describe_state(self) -> StateSignature:
        return {"kind": "deduplicate", "keep": self.keep, "order": _describe_order(self)}

    def derive_properties(self) -> StreamProperties:
        properties, key_names = self.input_properties, list_key_names(self.keys)
        if self.keep == "last":
            return build_table_properties(properties.schema, key_names)
        unique_key = key_names if self.state_ttl_ms is None else None
        return StreamProperties(properties.schema, True, properties.time_attribute, unique_key=unique_key)


@define_node
class TimeJoin(TemporalNode):
    """The base of the joins that compare event times."""

    how: JoinType
    condition: pl.Expr | None = None  # Over the output columns. A pair for which it is not true does not match.
    shared_columns: tuple[str, ...] = ()  # Equal on both sides of a pair, and emitted once.
    suffix: str = "_right"  # For any other right column that has the name of a left one.
    window: WindowSpec | None = None  # First copies each row to its windows.
    expected_columns: tuple[str, ...] = ()  # See `JoinLayout`.

    @cached_property
    def side_properties(self) -> list[StreamProperties]:
        return [merge_properties([e.properties for e in self.inputs if e.input_index == index]) for index in (0, 1)]

    @property
    def layout(self) -> JoinLayout:
        left, right = (
            _add_window_columns(infer_known_columns([e for e in self.inputs if e.input_index == index]), self.window)
            for index in (0, 1)
        )
        merged_columns = self.shared_columns + WINDOW_COLUMNS * bool(self.window)
        return JoinLayout(self.how, merged_columns, self.suffix, left, right, self.expected_columns)

    def list_known_columns(self) -> list[str]:
        layout = self.layout
        return layout.derive_schema(layout.left_schema, layout.right_schema).names()

    def format_arguments(self) -> list[str]:
        return [self.how, *([] if self.condition is None else [str(self.condition)])]

    def describe_state(self) -> StateSignature:
        return {"how": self.how, "condition": None if self.condition is None else describe_field(Field(self.condition))}

    def derive_properties(self) -> StreamProperties:
        layout, (left, right) = self.layout, self.side_properties
        is_known = left.schema is not None and (right.schema is not None or not layout.has_pairs)
        schema = layout.derive_schema(layout.left_schema, layout.right_schema) if is_known else None
        return StreamProperties(schema, True, TimeAttribute())


@define_node
class ColumnarIntervalJoin(TimeJoin):
    """Pairs the rows with equal keys and `lower_ms <= right time - left time <= upper_ms`.

    A pair has the later of its times, and so does a semi join's row for its earliest pair. An unmatched row has the end
    of its interval, or its own time if that is later.
    """

    lower_ms: int
    upper_ms: int

    @property
    def default_name(self) -> str:
        return self.build_name("window join" if self.window else "interval join")

    @property
    def has_bounded_state(self) -> bool:
        return True

    def format_arguments(self) -> list[str]:
        return [*super().format_arguments(), self._format_interval()]

    def describe_state(self) -> StateSignature:
        return {"kind": "interval join on columns", "interval": self._format_interval(), **super().describe_state()}

    def _format_interval(self) -> str:
        return str(self.window or f"between {format_duration(self.lower_ms)} and {format_duration(self.upper_ms)}")


@define_node
class AsOfJoin(TimeJoin):
    """Pairs each left row with the latest right row of its key at or before its event time."""

    operation: ClassVar[str] = "join_asof"

    deleted: Field | None = None  # True for a right row that deletes its key.

    @property
    def orders_by_event_time(self) -> bool:
        return True

    def describe_state(self) -> StateSignature:
        return {"kind": "as-of join"}

    def derive_properties(self) -> StreamProperties:
        return replace(super().derive_properties(), time_attribute=self.side_properties[0].time_attribute)


def _add_window_columns(schema: Mapping[str, Any], window: WindowSpec | None) -> dict[str, pl.DataType]:
    """The type of the window bounds is known only at run time. A source's markers of changes are not emitted."""
    columns = {name: dtype for name, dtype in schema.items() if not name.startswith(INTERNAL_PREFIX)}
    return columns | dict.fromkeys(WINDOW_COLUMNS * bool(window), pl.Null())


def _describe_order(node: TemporalNode) -> str:
    return "event time" if node.orders_by_event_time else "arrival order"
