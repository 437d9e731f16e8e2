"""Computes equal steps over the same input once. Their consumers then have the same input, and can be shared in turn.

Only stateless expression steps are shared. Sources, time assignment and keyed steps store state under their own names,
and a Python function can have side effects. A step that heads a chain is kept because chain numbers are stored, and
one with an explicit name because the user expects it in the job's status.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tidegate.planner.expressions import is_pure_and_total, serialize_field
from tidegate.planner.logical import LogicalEdge, LogicalNode, LogicalPlan
from tidegate.planner.nodes.stateless import Filter, KeyBy, Project
from tidegate.runtime.fields import Field


def share_equal_subplans(plan: LogicalPlan) -> LogicalPlan:
    siblings = defaultdict[tuple[type, LogicalEdge], list[LogicalNode]](list)  # By node type and input.

    def reuse_equal_sibling(node: LogicalNode) -> LogicalNode:
        if node.has_explicit_name or [edge.routing for edge in node.inputs] != ["forward"]:
            return node
        candidates = siblings[type(node), node.inputs[0]]
        if candidates and (computation := _identify_computation(node)):
            for candidate in candidates:
                if _identify_computation(candidate) == computation:
                    return candidate
        candidates.append(node)
        return node

    return plan.rewrite_nodes(reuse_equal_sibling)


def _identify_computation(node: LogicalNode) -> Hashable | None:
    """Return a value that is equal for nodes of one type that compute the same, or None if `node` cannot be shared."""
    fields: Sequence[Field]
    options: Hashable = None
    match node:
        case Filter():
            fields = [node.predicate]
        case KeyBy():
            fields = node.keys
        case Project(projection=projection):
            fields = projection.fields
            options = projection.method, tuple(alias for alias, _ in projection.aliased_fields)
        case _:
            return None
    # Two steps that raise on a record produce two dead letters.
    if not all(is_pure_and_total(field, node.input_properties) for field in fields):
        return None
    return options, tuple(map(serialize_field, fields))
