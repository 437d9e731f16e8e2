"""Gives columns that hold only None the types that expressions need. Such a column has no type of its own."""

from collections.abc import Iterable
from itertools import islice, product
from typing import Any

import polars as pl

from tidegate.runtime.values.dtypes import iter_leaf_dtypes, unify_dtypes

_CANDIDATE_DTYPES = (
    *(pl.String(), pl.Int64(), pl.Float64(), pl.Boolean(), pl.Datetime(), pl.Datetime(time_zone="UTC")),
    *(pl.Duration(), pl.Binary(), pl.List(pl.Null)),
)
_MAX_COMBINATIONS = 200


def assign_null_column_types(frame: pl.DataFrame, expressions: Iterable[pl.Expr]) -> pl.DataFrame:
    """Cast the untyped columns of `frame`, and the untyped parts of nested ones, so that `expressions` are valid.

    >>> assign_null_column_types(pl.DataFrame({"a": [None]}), [pl.col("a").str.len_chars()]).dtypes
    [String]
    """
    untyped_names = {name for name, dtype in frame.schema.items() if pl.Null() in iter_leaf_dtypes(dtype)}
    schema = dict(frame.schema)

    def is_valid(expression: pl.Expr, dtypes: dict[str, Any]) -> bool:
        try:
            pl.DataFrame(schema=schema | dtypes).select(expression)
        except pl.exceptions.PolarsError:
            return False
        return True

    def assign_types(expression: pl.Expr) -> None:
        if not (names := sorted(untyped_names.intersection(expression.meta.root_names()))) or is_valid(expression, {}):
            return
        for operand in expression.meta.pop():
            assign_types(operand)
        # The output of `struct.field` is named after the field.
        struct_dtype = pl.Struct({expression.meta.output_name(raise_if_undetermined=False) or "": pl.Null})
        candidates = (
            [
                schema[name],
                *(_replace_null_leaves(schema[name], dtype) for dtype in (*_CANDIDATE_DTYPES, struct_dtype)),
                *filter(None, [None if frame[name].count() else unify_dtypes(schema[name], struct_dtype)]),
            ]
            for name in names
        )
        assignments = (dict(zip(names, dtypes)) for dtypes in islice(product(*candidates), _MAX_COMBINATIONS))
        schema.update(next((dtypes for dtypes in assignments if is_valid(expression, dtypes)), {}))

    for expression in expressions:
        assign_types(expression)
    return frame.cast({name: schema[name] for name in untyped_names})


def erase_null_column_types(frame: pl.DataFrame) -> pl.DataFrame:
    """Give the type Null to each column without a value, so that an assigned type cannot conflict later."""
    return frame.with_columns(pl.lit(None).alias(column.name) for column in frame if not column.count())


def _replace_null_leaves(dtype: Any, replacement: pl.DataType) -> Any:
    match dtype:
        case pl.List():
            return pl.List(_replace_null_leaves(dtype.inner, replacement))
        case pl.Struct():
            return pl.Struct({field.name: _replace_null_leaves(field.dtype, replacement) for field in dtype.fields})
    return replacement if dtype == pl.Null else dtype
