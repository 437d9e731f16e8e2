"""Describes each stateful step of a plan to the job manager, which matches saved state to it."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from tidegate.planner.digests import compute_node_digest
from tidegate.planner.expressions import collect_columns
from tidegate.planner.logical import ColumnSet, LogicalNode, LogicalPlan
from tidegate.planner.nodes.stateless import KeyBy
from tidegate.planner.nodes.tables import LocalAggregate
from tidegate.planner.nodes.windows import PreAggregate, WindowAggregate
from tidegate.planner.signatures import describe_field
from tidegate.state.manifest import StateDescription

_MAX_NEIGHBORS = 16  # In each direction.


def describe_stateful_steps(plan: LogicalPlan) -> dict[str, StateDescription]:
    consumers, get_digest = plan.find_consumers(), cache(partial(compute_node_digest, includes_variables=True))
    descriptions = {}
    for node in plan.nodes:
        is_keyed = any(edge.routing == "hash" for edge in node.inputs)
        if (signature := node.describe_state()) is None:
            if is_keyed:
                raise NotImplementedError(f"{type(node).__name__} has a keyed input, so it needs describe_state().")
            continue
        if is_keyed:
            signature = {"kind": signature["kind"], "key": _describe_keys(node)} | signature
        neighbors = [
            *_list_nearest(node, lambda other: (edge.node for edge in other.inputs)),
            *_list_nearest(node, consumers.__getitem__),
        ]
        digests = [] if node.has_explicit_name else sorted(set(map(get_digest, neighbors)))
        descriptions[node.name] = StateDescription(signature, digests)
        if is_keyed and len({edge.input_index for edge in node.inputs}) == 1:
            fields = _find_read_fields(node, plan)
            names = sorted((node.input_properties.schema or ()) if fields is None else fields)
            descriptions[node.name] = StateDescription(signature, digests, names, reads_any_field=fields is None)
    return descriptions


def _find_read_fields(node: LogicalNode, plan: LogicalPlan) -> ColumnSet:
    if isinstance(node, WindowAggregate):
        return collect_columns(node.accumulator.fields)  # A record's key is stored beside it.
    if node.name in plan.compiled_steps:
        from tidegate.planner.function_columns import find_function_columns  # Only a job with functions loads it.

        return find_function_columns(node, None)
    return node.get_required_columns(None)


def _describe_keys(node: LogicalNode) -> list[Any]:
    """Return the key fields of each input. The members of a union share one entry, if their keys are equal."""
    keys: list[Any] = []
    for edge in sorted(node.inputs, key=lambda edge: edge.input_index):
        producer = edge.node.inputs[0].node if isinstance(edge.node, PreAggregate | LocalAggregate) else edge.node
        if edge.routing == "hash" and isinstance(producer, KeyBy):
            keys.append((edge.input_index, list(map(describe_field, producer.keys))))
    return [fields for index, (input_index, fields) in enumerate(keys) if (input_index, fields) not in keys[:index]]


def _list_nearest(
    start: LogicalNode, get_adjacent: Callable[[LogicalNode], Iterable[LogicalNode]]
) -> list[LogicalNode]:
    found, queue = {start: None}, deque([start])
    while queue and len(found) < _MAX_NEIGHBORS:
        new_nodes = [node for node in get_adjacent(queue.popleft()) if node not in found]
        found |= dict.fromkeys(new_nodes)
        queue += new_nodes
    return list(found)[:_MAX_NEIGHBORS]
