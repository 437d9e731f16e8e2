"""Formats both plans, for `tidegate explain` and for the tests of the rules."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from tidegate.planner.logical import LogicalEdge, LogicalNode, LogicalPlan
from tidegate.planner.physical import PhysicalPlan
from tidegate.planner.properties import StreamProperties
from tidegate.runtime.job_graph import MAIN_OUTPUT, Edge

_ROUTING_DESCRIPTIONS = {
    "hash": "shuffled by key",
    "rebalance": "spread evenly",
    "broadcast": "broadcast to every worker",
    "forward": "within each worker",
}


def format_logical_plan(plan: LogicalPlan, *, show_properties: bool = False) -> Iterator[str]:
    """Yield a line for each node. It omits a forward edge from the previous node, and unchanged properties."""
    previous_node: LogicalNode | None = None
    for node in plan.nodes:
        follows_previous = previous_node is not None and node.inputs == (LogicalEdge(previous_node),)
        inputs = "" if follows_previous or not node.inputs else f" <- {', '.join(map(_format_input, node.inputs))}"
        yield f"{node.name}: {node!r}{inputs}"
        input_properties = node.input_properties if node.inputs else None
        if show_properties and node.properties != input_properties:
            yield f"    {_format_properties(node.properties, input_properties)}"
        previous_node = node


def _format_input(edge: LogicalEdge) -> str:
    output = _format_output(edge.node.name, edge.output_tag)
    return output if edge.routing == "forward" else f"{edge.routing}({output})"


def _format_output(step_name: str, output_tag: str) -> str:
    if output_tag == MAIN_OUTPUT:
        return repr(step_name)
    return f"the {output_tag.removeprefix('side ')!r} output of {step_name!r}"


def _format_properties(properties: StreamProperties, input_properties: StreamProperties | None) -> str:
    """Return the schema, time attribute, changelog mode and unique key as one line."""
    if properties.schema and input_properties and properties.schema == input_properties.schema:
        parts = ["same columns"]
    elif (column_types := _format_column_types(properties)) is not None:
        parts = [", ".join(f"{name} {data_type or '?'}" for name, data_type in column_types.items())]
    else:
        parts = ["columns known at run time" if properties.is_tabular else "Python objects"]
    if attribute := properties.time_attribute:
        parts.append(f"event time from {attribute.column}" if attribute.column else "event time")
    parts.append(properties.changelog_mode)
    if properties.unique_key is not None:
        parts.append(f"unique key ({', '.join(properties.unique_key)})")
    return "; ".join(parts)


def _format_column_types(properties: StreamProperties) -> dict[str, str | None] | None:
    """A type that is unknown until run time is None."""
    if properties.schema is None:
        return None
    return {name: None if dtype == pl.Null else str(dtype) for name, dtype in properties.schema.items()}


def convert_node_to_json(node: LogicalNode) -> dict[str, Any]:
    properties = node.properties
    return {
        "name": node.name,
        "type": type(node).__name__,
        "arguments": node.format_arguments(),
        "inputs": [edge.node.name for edge in node.inputs],
        "schema": _format_column_types(properties),
        "tabular": properties.is_tabular,
        "time_attribute": properties.time_attribute,
        "changelog_mode": properties.changelog_mode,
        "unique_key": properties.unique_key,
    }


def format_physical_plan(plan: PhysicalPlan, compilation: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yield the lines of each chain. A window has a choice of operators, so its line is followed by the chosen one."""
    for chain_number, chain in enumerate(plan.chains, 1):
        yield ""
        yield f"Chain {chain_number}"
        for edge in chain.head.inputs:
            yield f"  {_format_origin(edge)}, {_ROUTING_DESCRIPTIONS[edge.routing]}"
        for previous_step, step in zip((None, *chain.steps), chain.steps):
            notes = [step.definition] if step.definition else []
            if previous_step and (step.inputs[0].source, step.inputs[0].port) != (previous_step.name, MAIN_OUTPUT):
                notes.insert(0, _format_origin(step.inputs[0]))
            yield f"  {'columns' if step.columnar else 'Python':9}{step.name}{''.join(f'  [{n}]' for n in notes)}"
            if step.kind == "window":
                yield f"{'':13}operator: {' in '.join(plan.operators[step.name].class_names)}"
            if compilation and step.name in compilation:
                yield f"{'':13}{compilation[step.name]}"


def _format_origin(edge: Edge) -> str:
    return f"from {_format_output(edge.source, edge.port)}"
