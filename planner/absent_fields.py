"""Carries the names of absent fields from a source to a sink that must not write them as null."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from tidegate.planner.logical import LogicalNode, LogicalPlan
from tidegate.planner.nodes.connectors import LookupJoin, Scan, Sink
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.nodes.stateful import Distinct
from tidegate.planner.nodes.stateless import Filter, KeyBy, Project, PythonFlatMap, PythonMap
from tidegate.runtime.absent_fields import ABSENT_COLUMN, SparseFunction, SparseSink, SparseSource
from tidegate.runtime.fields import Field

# A selector, because a frame has the column only if a field is absent.
_ABSENT_FIELD = Field(pl.selectors.by_name(ABSENT_COLUMN, require_all=False).as_expr())


def track_absent_fields(plan: LogicalPlan) -> LogicalPlan:
    sinks = [
        node
        for node in plan.nodes
        if isinstance(node, Sink) and isinstance(node.sink, SparseSink) and node.sink.accepts_absent_column
    ]
    if not sinks:
        return plan
    consumers = plan.find_consumers()
    tracked_names = set[str]()
    for node in (node for sink in sinks for node in reversed(list(_iter_exclusive_inputs(sink, consumers)))):
        is_sparse_source = isinstance(node, Scan) and isinstance(node.source, SparseSource)
        if is_sparse_source or any(edge.node.name in tracked_names for edge in node.inputs):
            tracked_names.add(node.name)

    def add_absent_column(node: LogicalNode) -> LogicalNode:
        match node:
            case Scan(source=SparseSource() as source) if node.name in tracked_names:
                return node.copy_with(source=source.copy_with_absent_column())
            case Project(projection=projection) if node.name in tracked_names and projection.method == "select":
                fields = (*projection.aliased_fields, (None, _ABSENT_FIELD))
                return node.copy_with(projection=replace(projection, aliased_fields=fields))
            case PythonMap() | PythonFlatMap() if node.name in tracked_names:
                return node.copy_with(function=SparseFunction(node.function, node.method))
            case Filter(predicate=Field(spec=function)) if node.name in tracked_names and callable(function):
                return node.copy_with(predicate=Field(SparseFunction(function, "filter")))
        return node

    return replace(plan.rewrite_nodes(add_absent_column), compiled_steps=plan.compiled_steps - tracked_names)


def _iter_exclusive_inputs(sink: Sink, consumers: Mapping[LogicalNode, list[LogicalNode]]) -> Iterator[LogicalNode]:
    """Yield the nodes whose rows reach only `sink`, through steps that forward a column that they do not name."""
    stack: list[LogicalNode] = [sink]
    while stack:
        for node in (edge.node for edge in stack.pop().inputs):
            if len(consumers[node]) == 1 and _forwards_absent_column(node):
                yield node
                stack.append(node)


def _forwards_absent_column(node: LogicalNode) -> bool:
    if isinstance(node, Project):  # A wildcard would apply its expression to the column too.
        return all(field.get_required_columns() is not None for field in node.projection.fields)
    if isinstance(node, KeyBy):  # A function could use the whole row as its key.
        return all(key.columnar for key in node.keys)
    return isinstance(node, Scan | AssignTime | Filter | LookupJoin | Distinct | PythonMap | PythonFlatMap)
