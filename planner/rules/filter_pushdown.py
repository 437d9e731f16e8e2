"""Moves a filter ahead of a step that adds columns, so that the step computes them for fewer records.

A filter passes only `with_columns` and a left lookup. It never passes time assignment, whose watermark depends on
the records that the filter drops, a Python function, or a step that drops records. It does not pass `select`
either, because filtering the wider input can cost more than it saves.
"""

from dataclasses import replace

from tidegate.planner.expressions import is_pure_and_total
from tidegate.planner.logical import LogicalEdge, LogicalNode, LogicalPlan
from tidegate.planner.nodes.connectors import LookupJoin
from tidegate.planner.nodes.stateless import Filter, Project


def push_down_filters(plan: LogicalPlan) -> LogicalPlan:
    while filters_by_input := _find_movable_filters(plan):
        plan = _swap_filters_with_inputs(plan, filters_by_input)
    return plan


def _find_movable_filters(plan: LogicalPlan) -> dict[str, Filter]:
    """Return each filter that can move one step upstream, by the name of the node that it would pass."""
    filters_by_input = {}
    for node, consumers in plan.find_consumers().items():
        match consumers:
            case [Filter() as consumer] if consumer.inputs == (LogicalEdge(node),) and _can_swap(node, consumer):
                filters_by_input[node.name] = consumer
    return filters_by_input


def _can_swap(node: LogicalNode, consumer: Filter) -> bool:
    if (columns := consumer.predicate.get_required_columns()) is None:
        return False
    match node:
        case Project(projection=projection) if projection.method == "with_columns":
            # An expression that can raise must still see every record, or its errors and dead letters would vanish.
            is_transparent = all(map(node.preserves_column, columns)) and all(
                is_pure_and_total(field, node.input_properties) for field in projection.fields
            )
        case LookupJoin(how="left"):
            is_transparent = True  # A table column never replaces an input column.
        case _:
            return False
    return is_transparent and is_pure_and_total(consumer.predicate, node.input_properties)


def _swap_filters_with_inputs(plan: LogicalPlan, filters_by_input: dict[str, Filter]) -> LogicalPlan:
    moved_names = {moved_filter.name for moved_filter in filters_by_input.values()}

    def swap_nodes(node: LogicalNode) -> LogicalNode:
        if moved_filter := filters_by_input.get(node.name):
            return node.copy_with(inputs=(LogicalEdge(replace(moved_filter, inputs=node.inputs)),))
        return node.inputs[0].node if node.name in moved_names else node

    return plan.rewrite_nodes(swap_nodes)
