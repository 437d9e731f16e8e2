"""The rewrites that changelogs need for correct results. Unlike optimizer rules, they are not optional."""

from dataclasses import replace

from tidegate.planner.logical import LogicalEdge, LogicalNode, LogicalPlan, list_upstream_nodes
from tidegate.planner.nodes.stateless import KeyBy
from tidegate.planner.nodes.tables import Join, NetChanges, ReplaceFirings
from tidegate.planner.nodes.temporal import TimeJoin
from tidegate.planner.nodes.windows import WindowAggregate
from tidegate.runtime.fields import Field


def prepare_changelogs(plan: LogicalPlan) -> LogicalPlan:
    return _declare_expected_columns(_add_weights_to_corrections(plan))


def _add_weights_to_corrections(plan: LogicalPlan) -> LogicalPlan:
    """Give the nodes that apply deletions their own branch, so that other consumers still see only the firings.

    The branch starts directly after the window, because a filter could drop a correction and keep what it replaces.
    """
    weighted_nodes: dict[LogicalNode, LogicalNode] = {}

    def add_weights(edge: LogicalEdge) -> LogicalEdge:
        if not edge.properties.has_corrections:
            return edge
        if (node := edge.node) not in weighted_nodes:
            if isinstance(node, WindowAggregate):
                key_by = KeyBy(inputs=(LogicalEdge(node),), keys=tuple(map(Field, node.spec.key_names)))
                shuffle = LogicalEdge(key_by, routing="hash")
                weighted_nodes[node] = ReplaceFirings(inputs=(shuffle,), keys=key_by.keys, spec=node.spec)
            elif node.changelog_support == "forwards":
                inputs = tuple(map(add_weights, node.inputs))
                weighted_nodes[node] = replace(node, inputs=inputs, name="", has_explicit_name=False)
        return replace(edge, node=weighted_nodes.get(node, node))

    def rewrite_node(node: LogicalNode) -> LogicalNode:
        if not (node.inputs and (node.applies_corrections or node.input_properties.has_weights)):
            return node
        inputs = tuple(map(add_weights, node.inputs))
        return node if inputs == node.inputs else node.copy_with(inputs=inputs)

    return plan.rewrite_nodes(rewrite_node)


def _declare_expected_columns(plan: LogicalPlan) -> LogicalPlan:
    """An outer join can emit rows before it has seen the other input's columns. Later steps must find those null."""
    read_columns: dict[str, frozenset[str]] = dict.fromkeys((node.name for node in plan.nodes), frozenset())
    for node in reversed(plan.nodes):
        passed_columns = read_columns[node.name] if node.changelog_support == "forwards" else frozenset()
        for edge in node.inputs:
            read_columns[edge.node.name] |= node.get_required_columns(passed_columns) or frozenset()

    def has_unknown_padding(node: LogicalNode) -> bool:
        return isinstance(node, Join | TimeJoin) and any(
            node.layout.pads_input(index) and node.side_properties[1 - index].schema is None for index in (0, 1)
        )

    def rewrite_node(node: LogicalNode) -> LogicalNode:
        if isinstance(node, Join | TimeJoin) and any(map(has_unknown_padding, list_upstream_nodes([node]))):
            names = tuple(sorted(name for name in read_columns[node.name] if "." not in name))
            if isinstance(node, TimeJoin):
                return node.copy_with(expected_columns=names)
            return node.copy_with(layout=replace(node.layout, expected_columns=names))
        return node

    return plan.rewrite_nodes(rewrite_node)


def find_aligned_nodes(plan: LogicalPlan) -> set[str]:
    """Return the names of the nodes before a keyed sink. A barrier that overtook their input would split an update."""
    return {node.name for node in list_upstream_nodes(node for node in plan.nodes if isinstance(node, NetChanges))}
