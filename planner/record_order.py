"""Preserves the order of records on their way to a step whose result depends on it."""

from dataclasses import replace

from tidegate.planner.logical import LogicalNode, LogicalPlan, list_upstream_nodes
from tidegate.planner.nodes.connectors import Sink
from tidegate.planner.nodes.tables import Upsert
from tidegate.planner.nodes.windows import WindowNode


def _is_order_sensitive(node: LogicalNode) -> bool:
    """In a changelog, the deletion of a row must not overtake its insertion."""
    if isinstance(node, Upsert) or any(edge.properties.has_weights for edge in node.inputs):
        return True
    return isinstance(node, Sink) and node.sink.is_order_sensitive


def preserve_sink_order(plan: LogicalPlan) -> LogicalPlan:
    """Remove each `rebalance` upstream of such a step, because it lets a later record overtake an earlier one.

    A window orders its results by event time, so the search stops there.
    """
    sinks = list(filter(_is_order_sensitive, plan.nodes))
    windows = {node for node in plan.nodes if isinstance(node, WindowNode)}
    ordered_names = {node.name for node in list_upstream_nodes(sinks, excluded=windows)}

    def remove_rebalance(node: LogicalNode) -> LogicalNode:
        inputs = tuple(replace(e, routing="forward") if e.routing == "rebalance" else e for e in node.inputs)
        return node.copy_with(inputs=inputs) if node.name in ordered_names and inputs != node.inputs else node

    return plan.rewrite_nodes(remove_rebalance) if sinks else plan
