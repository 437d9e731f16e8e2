"""Tells each tabular source which columns the job reads."""

from tidegate.planner.logical import ColumnSet, LogicalNode, LogicalPlan
from tidegate.planner.nodes.connectors import Scan
from tidegate.runtime.job_graph import MAIN_OUTPUT


def prune_columns(plan: LogicalPlan) -> LogicalPlan:
    if plan.dead_letter_errors:
        return plan  # Any step can reject a record, and a dead letter holds all of the record's columns.
    required_columns = _find_required_columns(plan)

    def prune_scan(node: LogicalNode) -> LogicalNode:
        if isinstance(node, Scan) and node.source.tabular and (columns := required_columns[node.name]) is not None:
            return node.copy_with(columns=tuple(sorted(columns)))
        return node

    return plan.rewrite_nodes(prune_scan)


def _find_required_columns(plan: LogicalPlan) -> dict[str, ColumnSet]:
    """Return the columns that consumers read from each node's main output, by node name."""
    required_columns: dict[str, ColumnSet] = {node.name: frozenset() for node in plan.nodes}
    for node in reversed(plan.nodes):
        if node.name in plan.compiled_steps:
            from tidegate.planner.function_columns import find_function_columns  # Only a job with functions loads it.

            input_columns = find_function_columns(node, required_columns[node.name])
        else:
            input_columns = node.get_required_columns(required_columns[node.name])
        for edge in node.inputs:
            # A side output adds no requirement: possibly late records are read again unpruned.
            if edge.output_tag == MAIN_OUTPUT and (other_columns := required_columns[edge.node.name]) is not None:
                required_columns[edge.node.name] = None if input_columns is None else other_columns | input_columns
    return required_columns
