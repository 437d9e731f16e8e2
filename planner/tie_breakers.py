"""Has timestamp steps assign the tie-breakers that later steps need. Other jobs do not pay for them."""

from dataclasses import replace

from tidegate.planner.logical import LogicalNode, LogicalPlan, list_upstream_nodes
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.nodes.stateful import PythonProcess
from tidegate.planner.nodes.tables import GroupAggregate
from tidegate.planner.nodes.temporal import ColumnarIntervalJoin, TemporalNode
from tidegate.planner.nodes.windows import WindowAggregate, WindowNode


def enable_tie_breakers(plan: LogicalPlan) -> LogicalPlan:
    names_with_nanos, names_with_sequence_numbers = (
        {node.name for node in list_upstream_nodes(filter(predicate, plan.nodes))}
        for predicate in (_needs_nanos, _needs_sequence_numbers)
    )

    def configure_node(node: LogicalNode) -> LogicalNode:
        if not isinstance(node, AssignTime):
            return node
        strategy = replace(
            node.strategy,
            assigns_nanos=node.name in names_with_nanos,
            assigns_sequence_numbers=node.name in names_with_sequence_numbers,
        )
        return node.copy_with(strategy=strategy)

    return plan.rewrite_nodes(configure_node)


def _needs_nanos(node: LogicalNode) -> bool:
    if isinstance(node, TemporalNode):
        return node.orders_by_event_time or (isinstance(node, ColumnarIntervalJoin) and not node.window)
    if isinstance(node, WindowAggregate | GroupAggregate):
        return any(aggregate.requires_event_time for aggregate in node.aggregates.values())
    return isinstance(node, PythonProcess) and node.spec.in_order


def _needs_sequence_numbers(node: LogicalNode) -> bool:
    if isinstance(node, TemporalNode):
        return node.orders_by_event_time
    if isinstance(node, WindowNode):
        return node.is_order_sensitive
    return isinstance(node, PythonProcess) and node.spec.in_order
