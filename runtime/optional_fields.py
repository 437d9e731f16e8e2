"""A field that every record of a batch lacks is null, as it would be if another record of the batch had it.

A field that no record has had may be misspelled, so it fails the job at the next snapshot.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import polars as pl

from tidegate.runtime.context import OperatorContext
from tidegate.runtime.values.casts import cast_frame

type FieldPath = tuple[str, ...]


def record_seen_fields(frame: pl.DataFrame, context: OperatorContext) -> None:
    for name in set(_iter_field_names(dict(zip(frame.columns, frame.dtypes)))) - context.seen_fields:
        context.seen_fields.add(name)
        context.subtask_context.missing_field_errors.pop((context.step, name), None)


def add_absent_fields(frame: pl.DataFrame, expressions: Iterable[pl.Expr], context: OperatorContext) -> pl.DataFrame:
    """Return `frame` with a null column or struct field for each one that `expressions` read and it lacks."""
    schema: dict[str, Any] = dict(frame.schema)
    for expression in expressions:
        for path in _iter_read_paths(expression):
            if "." not in path[0]:  # Otherwise it is a path whose parent is absent, and its output name would differ.
                schema = _add_path(schema, path)
    for name in set(_iter_field_names(schema)) - context.seen_fields:
        context.subtask_context.missing_field_errors[context.step, name] = (
            f"Step {context.step!r} reads the field {name!r}, which no record has had. "
            f"The fields are: {', '.join(sorted(context.seen_fields))}. "
            "If it is optional, set it to None in each record, or declare it in the source's types=."
        )
    return frame if schema == frame.schema else cast_frame(frame, schema)


def _iter_field_names(schema: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, dtype in schema.items():
        yield prefix + name
        if isinstance(dtype, pl.Struct):
            yield from _iter_field_names(dtype.to_schema(), f"{prefix}{name}.")


def _iter_read_paths(expression: pl.Expr) -> Iterator[FieldPath]:
    if path := _find_path(expression):
        yield path
    else:
        for operand in expression.meta.pop():
            yield from _iter_read_paths(operand)


def _find_path(expression: pl.Expr) -> FieldPath | None:
    """Return the path of a column or of a struct field in one, and None for any other expression."""
    name = expression.meta.output_name(raise_if_undetermined=False)
    if name is None or expression.meta.is_column():
        return None if name is None else (name,)
    match expression.meta.pop():
        case [parent] if expression.meta.eq(parent.struct.field(name)) and (path := _find_path(parent)):
            return *path, name
    return None


def _add_path(schema: Mapping[str, Any], path: FieldPath) -> dict[str, Any]:
    dtype = schema.get(path[0], pl.Null())
    if len(path) > 1 and isinstance(dtype, pl.Struct):
        dtype = pl.Struct(_add_path(dtype.to_schema(), path[1:]))
    return {**schema, path[0]: dtype}
