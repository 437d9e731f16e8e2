"""Builds the nodes of OVER clauses: rolling aggregates, top-N and deduplication."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tidegate.planner.logical import LogicalNode
from tidegate.planner.nodes import temporal
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.lowering import Edges, NodeBuilder, build_key_fields, cast_results, count_rows
from tidegate.planner.sql.relations import (
    Over,
    Ranked,
)
from tidegate.runtime.fields import Field
from tidegate.runtime.temporal.specs import Frame, Lag, SortKey
from tidegate.runtime.windows.aggregates import Max, Sum

_PEER_COLUMN = "first peer"


def lower_over(builder: NodeBuilder, over: Over) -> Edges:
    aggregates = {name: call.aggregate for name, call in over.calls.items()}
    edges = _lower_frame(builder, over, over.time_column, Frame(over.unit, over.size), aggregates)
    return builder.add_projection(edges, cast_results(over, over.calls), "with_columns")


def _shuffle_by_time(
    builder: NodeBuilder, relation: Over | Ranked, time_column: str | None
) -> tuple[Edges, tuple[Field, ...]]:
    edges, keys = builder.build_relation(relation.input), build_key_fields(relation.input, relation.keys)
    if time_column is not None:
        edges = builder.align_timestamps(edges, relation.input, time_column)
    return builder.add_shuffle(
        builder.select_columns(edges, builder.list_input_columns(relation, relation.input)), keys
    ), keys


def _lower_frame(
    builder: NodeBuilder, relation: Over | Ranked, time_column: str, frame: Frame, aggregates: Mapping[str, Any]
) -> Edges:
    if frame.unit == "range" and relation.input.get_role_kind(time_column) == "processing":
        if frame.size is not None:
            raise SqlError("A RANGE frame with an interval needs event time. Use ROWS, or declare a WATERMARK.")
        frame = Frame("rows", None)
    edges, keys = _shuffle_by_time(builder, relation, time_column)
    return builder.add_node(temporal.OverAggregate(inputs=edges, keys=keys, frame=frame, aggregates=aggregates))


def _lower_running_rank(builder: NodeBuilder, ranked: Ranked, time_column: str) -> Edges:
    """Rows with equal times are peers. RANK is the number of the first peer, and DENSE_RANK counts those."""
    aggregates = count_rows(ranked.column)
    if ranked.ranking == "row_number":
        return _lower_frame(builder, ranked, time_column, Frame("rows", None), aggregates)
    edges = _lower_frame(
        builder, ranked, time_column, Frame("rows", None), aggregates | {_PEER_COLUMN: Lag(time_column)}
    )
    is_first_peer = pl.col(_PEER_COLUMN).ne_missing(pl.col(time_column))
    number = pl.when(is_first_peer).then(pl.col(ranked.column) if ranked.ranking == "rank" else pl.lit(1, pl.Int64))
    columns = {name: pl.col(name) for name in builder.list_input_columns(ranked, ranked.input)}
    keys = build_key_fields(ranked.input, ranked.keys)
    edges = builder.add_shuffle(builder.add_projection(edges, columns | {_PEER_COLUMN: number}), keys)
    aggregates = {ranked.column: (Max if ranked.ranking == "rank" else Sum)(_PEER_COLUMN)}
    return builder.add_node(
        temporal.OverAggregate(inputs=edges, keys=keys, frame=Frame("range", None), aggregates=aggregates)
    )


def lower_ranking(builder: NodeBuilder, ranked: Ranked) -> Edges:
    needs_rank = ranked.column in builder.get_required_columns(ranked)
    strategy, time_column = ranked.strategy, ranked.time_column
    if ranked.limit is None and not needs_rank:
        return builder.build_relation(ranked.input)
    if strategy == "running count":
        return _lower_running_rank(builder, ranked, str(time_column))
    if ranked.limit is None and strategy != "window":
        raise SqlError("A ranking needs a limit. Put it in a subquery, and filter that with WHERE rank_number <= n.")
    edges, keys = _shuffle_by_time(builder, ranked, time_column if strategy in ("first", "last") else None)
    node: LogicalNode
    if strategy == "first" or strategy == "last":
        uses_event_time = ranked.input.get_role_kind(time_column) == "event"
        node = temporal.Deduplicate(inputs=edges, keys=keys, keep=strategy, uses_event_time=uses_event_time)
    else:
        node = temporal.TopN(
            inputs=edges,
            keys=keys,
            n=ranked.limit or 2**31 - 1,
            order_by=tuple(SortKey(Field(column), *options) for column, *options in ranked.order_by),
            ranking=ranked.ranking,
            rank_column=ranked.column if needs_rank and ranked.limit != 1 else None,
            is_per_timestamp=strategy == "window",
        )
    if needs_rank and ranked.limit == 1:
        return builder.add_projection(builder.add_node(node), {ranked.column: pl.lit(1, pl.Int64)}, "with_columns")
    return builder.add_node(node)
