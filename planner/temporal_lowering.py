"""The part of lowering that chooses the operators of the temporal nodes."""

from functools import partial
from typing import Any

from tidegate.planner.nodes import temporal
from tidegate.planner.physical import PhysicalOperator
from tidegate.planner.table_lowering import describe_retention
from tidegate.runtime.temporal.asof_join import AsOfJoinOperator
from tidegate.runtime.temporal.deduplication import FirstRowOperator, LastRowOperator
from tidegate.runtime.temporal.interval_join import ColumnarIntervalJoinOperator
from tidegate.runtime.temporal.ranking import Ranker
from tidegate.runtime.temporal.rolling import RollingOperator
from tidegate.runtime.temporal.top_n import AppendTopNOperator, ChangelogTopNOperator, WindowTopNOperator


def choose_temporal_operator(node: temporal.TemporalNode) -> PhysicalOperator:
    retention = [] if node.has_bounded_state else [describe_retention(node.state_ttl_ms)]
    definition = ", ".join([*node.format_arguments(), *retention])
    factory = partial(_build_factory(node), key_count=len(node.keys))
    return PhysicalOperator(factory, definition=definition, is_columnar=True)


def _build_factory(node: temporal.TemporalNode) -> partial[Any]:
    ttl_ms = node.state_ttl_ms
    match node:
        case temporal.OverAggregate():
            return partial(
                RollingOperator,
                frame=node.frame,
                aggregates=node.aggregates,
                uses_event_time=node.orders_by_event_time,
                state_ttl_ms=ttl_ms,
            )
        case temporal.TopN():
            ranker = Ranker(node.n, node.order_by, node.ranking, node.rank_column)
            if node.is_per_timestamp:
                return partial(WindowTopNOperator, ranker=ranker, window=node.window)
            is_append = node.input_properties.changelog_mode == "append"
            return partial(
                AppendTopNOperator if is_append else ChangelogTopNOperator, ranker=ranker, state_ttl_ms=ttl_ms
            )
        case temporal.Deduplicate():
            operator_class = FirstRowOperator if node.keep == "first" else LastRowOperator
            return partial(operator_class, uses_event_time=node.uses_event_time, state_ttl_ms=ttl_ms)
        case temporal.ColumnarIntervalJoin():
            return partial(
                ColumnarIntervalJoinOperator,
                layout=node.layout,
                condition=node.condition,
                bounds_ms=(node.lower_ms, node.upper_ms),
                window=node.window,
            )
        case temporal.AsOfJoin():
            return partial(
                AsOfJoinOperator,
                layout=node.layout,
                condition=node.condition,
                deleted=node.deleted,
                state_ttl_ms=ttl_ms,
            )
    raise NotImplementedError(f"_build_factory has no case for {type(node).__name__}.")
