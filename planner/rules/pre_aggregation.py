"""Aggregates records before the shuffle to an aggregate, so that partial aggregates cross it in their place."""

from dataclasses import replace

from tidegate.planner.logical import LogicalEdge, LogicalNode, LogicalPlan
from tidegate.planner.nodes.tables import GroupAggregate, LocalAggregate
from tidegate.planner.nodes.windows import PreAggregate, WindowAggregate
from tidegate.runtime.windows.function_aggregate import UserAggregate


def insert_pre_aggregation(plan: LogicalPlan) -> LogicalPlan:
    return plan.rewrite_nodes(_split_aggregate)


def _split_aggregate(node: LogicalNode) -> LogicalNode:
    match node:
        case WindowAggregate(inputs=[edge], is_vectorizable=True) if node.spec.assigner.clock == "event":
            local_edge = replace(edge, routing="forward")
            pre_aggregate = PreAggregate(inputs=(local_edge,), spec=node.spec, aggregates=node.aggregates)
            return node.copy_with(inputs=(LogicalEdge(pre_aggregate, routing="hash"),))
        case GroupAggregate(inputs=[edge]) if _has_built_in_aggregates(node):
            local_edge = replace(edge, routing="forward")
            local_aggregate = LocalAggregate(inputs=(local_edge,), key_count=len(node.keys), aggregates=node.aggregates)
            return node.copy_with(inputs=(LogicalEdge(local_aggregate, routing="hash"),))
    return node


def _has_built_in_aggregates(node: GroupAggregate) -> bool:
    return not any(isinstance(aggregate, UserAggregate) for aggregate in node.aggregates.values())
