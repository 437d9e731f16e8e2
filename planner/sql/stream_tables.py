"""Describes a stream as a table: its columns, their SQL types, and its time attribute."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args, get_type_hints

import polars as pl

from tidegate.connectors.memory import ListSource
from tidegate.planner.logical import LogicalEdge, list_upstream_nodes
from tidegate.planner.nodes import stateless
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.nodes.stateful import Distinct
from tidegate.planner.nodes.tables import Upsert
from tidegate.planner.properties import merge_properties
from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.relations import Table
from tidegate.planner.sql.types import TIMESTAMP, UNKNOWN, is_unknown, normalize_type
from tidegate.planner.sql.values import build_column
from tidegate.planner.type_inference import infer_schema
from tidegate.runtime.errors import ConversionError, PlanError
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.values.declared import resolve_dtype
from tidegate.runtime.values.dtypes import unify_schemas

_TIMESTAMP_COLUMN = "rowtime"
_NAIVE_TYPES = pl.Datetime("ms"), pl.Datetime("us"), pl.Datetime("ns")


def build_table(name: str, edges: tuple[LogicalEdge, ...], mentioned_names: Iterable[str] = ()) -> Table:
    """If the stream's schema is unknown, each of `mentioned_names` is a possible column."""
    schema = _infer_union_schema(edges)
    time_attribute = merge_properties([edge.properties for edge in edges]).time_attribute
    if schema is None:
        columns: dict[str, pl.DataType] = {name: UNKNOWN for name in mentioned_names if name != _TIMESTAMP_COLUMN}
    else:
        columns = {column: normalize_type(dtype) for column, dtype in schema.items()}
    time_column = timestamp_column = None
    if time_attribute and not time_attribute.is_end_of_time:
        time_column = time_attribute.column if time_attribute.column in columns else None
        nodes = list_upstream_nodes(edge.node for edge in edges)
        if columns.get(time_column or "") in _NAIVE_TYPES and any(
            isinstance(n, AssignTime) and n.strategy.tz for n in nodes
        ):
            time_column = None  # It has local times, which are not the records' timestamps.
        if _TIMESTAMP_COLUMN not in columns:
            timestamp_column, columns[_TIMESTAMP_COLUMN] = _TIMESTAMP_COLUMN, TIMESTAMP
    return Table(
        name=name,
        edges=edges,
        columns=columns,
        time_column=time_column,
        timestamp_column=timestamp_column,
        is_open=schema is None,
    )


def read_table_column(name: str, dtype: pl.DataType, edges: tuple[LogicalEdge, ...]) -> pl.Expr:
    """Return the column `name` of a stream, with the type `dtype` that its table has for it."""
    if is_unknown(dtype):
        return pl.col(name)
    if not all(edge.properties.is_tabular for edge in edges):  # A batch of dicts can lack an optional field.
        return pl.coalesce(pl.selectors.by_name(name, require_all=False).as_expr(), pl.lit(None)).cast(dtype)
    actual_type, *others = {(edge.properties.schema or pl.Schema()).get(name) for edge in edges}
    if actual_type == dtype and not others:
        return pl.col(name)
    if actual_type is None or others or normalize_type(actual_type) != actual_type:
        return pl.col(name).cast(dtype)
    return cast_value(build_column(name, actual_type), dtype).expression


def _infer_union_schema(edges: Iterable[LogicalEdge]) -> pl.Schema | None:
    schemas = list(map(_infer_schema, edges))
    return unify_schemas(filter(None, schemas)) if all(schemas) else None


def _infer_schema(edge: LogicalEdge) -> pl.Schema | None:
    """Unlike the stream's properties, this covers Python objects: those in a list, or of an annotated function."""
    if edge.properties.schema or edge.output_tag != MAIN_OUTPUT:
        return edge.properties.schema
    match node := edge.node:
        case Scan(source=ListSource() as source):
            return source.infer_schema()
        case stateless.Filter() | stateless.KeyBy() | AssignTime() | Distinct() | Upsert():
            return _infer_union_schema(node.inputs)
        case stateless.Project() if input_schema := _infer_union_schema(node.inputs):
            return infer_schema(node.projection, input_schema)
        case stateless.PythonFunctionNode():
            with suppress(KeyError, NameError, TypeError, IndexError, PlanError, ConversionError):
                record_type: Any = get_type_hints(node.function)["return"]
                record_type = get_args(record_type)[0] if isinstance(node, stateless.PythonFlatMap) else record_type
                if isinstance(dtype := resolve_dtype("record", record_type), pl.Struct):
                    return pl.Schema(dtype.to_schema())
    return None
