"""Builds the nodes of GROUP BY and of the window table functions."""

import polars as pl

from tidegate.planner.logical import LogicalNode, list_upstream_nodes
from tidegate.planner.nodes import stateless, tables
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.nodes.timestamp_columns import ExposeTime, ReassignTime
from tidegate.planner.nodes.windows import WindowAggregate
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.lowering import Edges, NodeBuilder, build_key_fields, cast_column, cast_results, count_rows
from tidegate.planner.sql.nested_keys import decode_key
from tidegate.planner.sql.relations import (
    WINDOW_COLUMNS,
    Grouped,
    Relation,
    WindowDefinition,
    Windowed,
)
from tidegate.planner.sql.types import TIMESTAMP
from tidegate.runtime.windows import assigners
from tidegate.runtime.windows.aggregates import List
from tidegate.runtime.windows.spec import WindowSpec

_TIMESTAMP_COLUMN = "timestamp of row"
_ROWS_COLUMN = "rows of session"


def _prepare_window_input(builder: NodeBuilder, relation: Relation, window: WindowDefinition) -> Edges:
    edges = builder.align_timestamps(builder.build_relation(relation.input), relation.input, window.time_column)
    if window.assigner.clock != "event":
        return edges
    if isinstance(relation.input.schema[window.time_column], pl.Datetime) and _has_only_datetime_sources(edges):
        return edges
    # The bounds would be numbers, like a source's time column. A TIMESTAMP column makes them timestamps.
    edges = builder.add_node(ExposeTime(inputs=edges, column=_TIMESTAMP_COLUMN))
    return builder.add_node(ReassignTime(inputs=edges, column=_TIMESTAMP_COLUMN))


def lower_window_table(builder: NodeBuilder, relation: Windowed) -> Edges:
    window, assigner = relation.window, relation.window.assigner
    if not isinstance(assigner, assigners.Sliding):
        return _lower_session_table(builder, relation)
    has_timestamps = isinstance(relation.input.schema[window.time_column], pl.Datetime)
    time = pl.col(window.time_column if has_timestamps else _TIMESTAMP_COLUMN).dt.epoch("ms")
    edges, end = _prepare_window_input(builder, relation, window), pl.col("window_end")
    is_cumulative = isinstance(assigner, assigners.Cumulative)
    period = assigner.size if is_cumulative else assigner.every
    latest_start = time - (time - assigner.offset) % period
    if assigner.size == assigner.every:
        edges = builder.add_projection(edges, {"window_end": latest_start + assigner.size}, "with_columns")
    else:
        ends = pl.int_ranges(latest_start + assigner.size, time, -assigner.every)
        edges = builder.add_projection(edges, {"window_end": ends}, "with_columns")
        edges = builder.add_node(stateless.Explode(inputs=edges, columns=("window_end",)))
    start = latest_start if is_cumulative else end - assigner.size
    bounds = zip(WINDOW_COLUMNS, (start, end, end - 1))
    edges = builder.add_projection(
        edges, {name: ms.cast(TIMESTAMP).cast(window.bound_type) for name, ms in bounds}, "with_columns"
    )
    if assigner.clock != "event":
        return edges
    return builder.add_node(ReassignTime(inputs=edges, column="window_time"))


def _lower_session_table(builder: NodeBuilder, relation: Windowed) -> Edges:
    """A row's session is known only when it ends, so each session collects its rows and then emits them."""
    window, keys = relation.window, build_key_fields(relation.input, relation.window.partition_columns)
    names = builder.list_input_columns(relation, relation.input)
    columns = {name: pl.col(name) for name in window.partition_columns} | {_ROWS_COLUMN: pl.struct(names)}
    edges = builder.add_shuffle(builder.add_projection(_prepare_window_input(builder, relation, window), columns), keys)
    spec = WindowSpec(window.assigner, window.partition_columns)
    aggregates = {_ROWS_COLUMN: List(_ROWS_COLUMN)}
    edges = builder.add_node(WindowAggregate(inputs=edges, keys=keys, spec=spec, aggregates=aggregates))
    rows = pl.col(_ROWS_COLUMN)
    edges = builder.add_projection(edges, _build_bounds(window) | {_ROWS_COLUMN: rows})
    edges = builder.add_node(stateless.Explode(inputs=edges, columns=(_ROWS_COLUMN,)))
    return builder.add_projection(edges, {name: rows.struct.field(name) for name in names}, "with_columns")


def lower_grouping(builder: NodeBuilder, grouped: Grouped) -> Edges:
    window, keys = grouped.window, build_key_fields(grouped.input, grouped.keys)
    edges = _prepare_window_input(builder, grouped, window) if window else builder.build_relation(grouped.input)
    needs_order = any(call.aggregate.requires_event_time for call in grouped.calls.values())
    if needs_order and not all(edge.properties.has_event_time for edge in edges):
        arrival_times = {_TIMESTAMP_COLUMN: call_function("ARRIVAL TIME").expression}
        edges = builder.add_projection(edges, arrival_times, "with_columns")
        edges = builder.add_node(ReassignTime(inputs=edges, column=_TIMESTAMP_COLUMN))
    columns = set(grouped.keys).union(*(call.columns for call in grouped.calls.values()))
    edges = builder.add_shuffle(builder.select_columns(edges, sorted(columns)), keys)
    aggregates = {name: call.aggregate for name, call in grouped.calls.items()}
    outputs, names = cast_results(grouped, grouped.calls), grouped.keys
    node: LogicalNode
    if window or grouped.is_per_timestamp:
        names = tuple(f"key {key}" if key in WINDOW_COLUMNS else key for key in grouped.keys)
        spec = WindowSpec(window.assigner if window else assigners.Tumbling("1ms"), names)
        node = WindowAggregate(inputs=edges, keys=keys, spec=spec, aggregates=aggregates or count_rows())
    else:
        node = tables.GroupAggregate(inputs=edges, keys=keys, key_names=grouped.keys, aggregates=aggregates)
    for key, name in zip(grouped.keys, names):
        dtype = grouped.schema[key]
        outputs[key] = decode_key(pl.col(name), dtype) if dtype.is_nested() else cast_column(name, dtype)
    if window:
        outputs |= _build_bounds(window)
    return builder.add_projection(
        builder.add_node(node), {name: outputs[name] for name in builder.get_required_columns(grouped)}
    )


def _build_bounds(window: WindowDefinition) -> dict[str, pl.Expr]:
    """Return the `WINDOW_COLUMNS` of a window operator's result."""
    start, end = (pl.col(name).cast(TIMESTAMP) for name in WINDOW_COLUMNS[:2])
    bounds = start, end, end - pl.duration(milliseconds=1, time_unit="ms")
    return {name: bound.cast(window.bound_type) for name, bound in zip(WINDOW_COLUMNS, bounds)}


def _has_only_datetime_sources(edges: Edges) -> bool:
    nodes = list_upstream_nodes(edge.node for edge in edges)
    properties = (node.properties for node in nodes if isinstance(node, AssignTime))
    return all(
        each.schema and each.time_attribute and each.schema.get(each.time_attribute.column or "") == pl.Datetime
        for each in properties
    )
