"""Finds the columns of a stream whose schema is unknown, so that a join can name its output before it sees a row."""

from collections.abc import Sequence

import polars as pl

from tidegate.connectors.memory import ListSource
from tidegate.planner.logical import LogicalEdge, LogicalNode
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.nodes.stateless import Filter, KeyBy, Project
from tidegate.planner.nodes.tables import Join, TableNode, Upsert
from tidegate.planner.nodes.windows import WindowAggregate
from tidegate.runtime.job_graph import MAIN_OUTPUT


def infer_known_columns(edges: Sequence[LogicalEdge]) -> dict[str, pl.DataType]:
    """Return the columns that the records are known to have. The type Null means unknown."""
    columns: dict[str, pl.DataType] = {}
    for edge in edges:
        if edge.properties.schema is not None:
            columns |= edge.properties.schema
        elif edge.output_tag == MAIN_OUTPUT:
            columns = dict.fromkeys(_list_column_names(edge.node), pl.Null()) | columns
    return columns


def _list_column_names(node: LogicalNode) -> list[str]:
    match node:
        case Scan(source=ListSource() as source):
            return source.list_field_names()
        case Filter() | KeyBy() | AssignTime() | Upsert():
            return list(infer_known_columns(node.inputs))
        case Project(projection=projection):
            input_names = list(infer_known_columns(node.inputs))
            expressions = projection.build_expressions(input_names)
            names = filter(None, (each.meta.output_name(raise_if_undetermined=False) for each in expressions))
            return [*(() if projection.method == "select" else input_names), *names]
        case WindowAggregate():
            return node.spec.list_result_columns(list(node.aggregates))
        case Join(layout=layout):
            return layout.derive_schema(layout.left_schema, layout.right_schema).names()
        case TableNode():
            return node.list_known_columns()
    return []
