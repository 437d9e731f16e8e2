"""Checks that a front end runs on fields before it builds a node from them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from tidegate.planner.logical import LogicalEdge, list_upstream_nodes
from tidegate.planner.type_inference import infer_field_type
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field


def validate_fields(fields: Iterable[Field], edges: Sequence[LogicalEdge]) -> None:
    """Reject unknown columns, and expressions whose result would depend on batch boundaries."""
    for field in fields:
        for edge in edges:
            if field.columnar and edge.properties.schema is not None:
                for column in (
                    [field.spec] if isinstance(field.spec, str) else sorted(field.get_required_columns() or ())
                ):
                    _validate_column(column, edge)
                infer_field_type(field, edge.properties.schema)  # Raises on a type error.
            if isinstance(field.spec, pl.Expr):
                _validate_elementwise(field.spec, edge.properties.schema)


def _validate_column(column: str, edge: LogicalEdge) -> None:
    if not _may_have_column(edge.properties.schema, column):
        _resolve_source_column(column, edge)
    if (schema := edge.properties.schema) is not None and not _may_have_column(schema, column):
        close_matches = difflib.get_close_matches(column, list(_flatten_schema(schema)), n=1)
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise PlanError(f"There is no column {column!r}.{hint} The columns are: {', '.join(schema)}.")


def _may_have_column(schema: pl.Schema | None, path: str) -> bool:
    """A column of the type Null is not known yet, so it may have any nested field."""
    if schema is None or path in schema:
        return True
    return schema.get(path.partition(".")[0]) == pl.Null or path in _flatten_schema(schema)


def _flatten_schema(columns: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the type of each column and of each nested field, by dotted path."""
    data_types = {prefix + name: data_type for name, data_type in columns.items()}
    for path, data_type in list(data_types.items()):
        if isinstance(data_type, pl.Struct):
            data_types |= _flatten_schema(data_type.to_schema(), f"{path}.")
    return data_types


def _resolve_source_column(column: str, edge: LogicalEdge) -> None:
    """Ask the sources upstream of `edge` for `column`, which may be a name variant or absent from their sample."""
    upstream_nodes = list_upstream_nodes([edge.node])
    sources = (node.external_source for node in reversed(upstream_nodes))
    if any(source and source.schema() and source.resolve_column(column) for source in sources):
        for node in upstream_nodes:
            node.refresh_properties()


def _validate_elementwise(expression: pl.Expr, schema: pl.Schema | None) -> None:
    try:
        is_elementwise = expression.meta.is_literal(allow_aliasing=True) or (
            expression.meta.is_row_separable(schema=schema) and expression.meta.is_length_preserving(schema=schema)
        )
    except pl.exceptions.PolarsError:
        return  # Undecidable without the column types.
    if not is_elementwise and (expression.meta.root_names() or not expression.meta.is_row_separable(schema=schema)):
        raise PlanError(
            f"The expression {expression} reads other rows, so its result would depend on the size of batches. "
            "Use a window or a keyed step for that. To parse dates, give the format."
        )
