"""Exact casts between Polars types. Polars' own casts round, truncate, and reinterpret one kind of value as another."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.values.dtypes import is_string_dtype, iter_leaf_dtypes, unify_dtypes, unify_schemas
from tidegate.runtime.values.nested import (
    build_lists,
    build_maps,
    build_structs,
    flatten_lists,
    get_struct_fields,
    map_leaves,
)
from tidegate.runtime.values.to_python import series_to_list


def create_null_series(name: str, dtype: Any, length: int) -> pl.Series:
    return pl.Series(name, dtype=pl.Null).clear(length).cast(dtype)


def strip_extensions(series: pl.Series) -> pl.Series:
    """Replace each extension type in `series` by its storage type. Many Polars operations panic on one."""
    if not any(isinstance(leaf, pl.BaseExtension) for leaf in iter_leaf_dtypes(series.dtype)):
        return series
    return map_leaves(series, lambda leaf: leaf.ext.storage() if isinstance(leaf.dtype, pl.BaseExtension) else leaf)


def cast_series(series: pl.Series, dtype: Any) -> pl.Series:
    """Return `series` with the type `dtype`, or raise `ConversionError` if any value would change. Parses no text.

    >>> cast_series(pl.Series("n", [1.0, None]), pl.Int8).to_list()
    [1, None]
    """
    return _cast_series(series, dtype() if isinstance(dtype, type) else dtype, series.name)


def _cast_series(series: pl.Series, dtype: Any, path: str) -> pl.Series:
    if series.dtype == dtype:
        return series
    if series.null_count() == len(series):
        return create_null_series(series.name, dtype, len(series))
    is_changed = series.is_not_null()
    match series.dtype, dtype:
        case pl.BaseExtension(), _:
            return _cast_series(series.ext.storage(), dtype, path)
        case pl.Struct(), pl.Struct():
            fields = _cast_columns(get_struct_fields(series), dtype.to_schema(), len(series), f"{path}.")
            return build_structs(series.name, fields, series.is_not_null())
        case pl.Struct(fields=[]), pl.Map():
            return pl.Series(series.name, series.to_list(), dtype)
        case pl.Map(), pl.Map():
            entries, lengths = flatten_lists(series)
            return build_maps(_cast_series(entries, pl.Struct({"key": dtype.key, "value": dtype.value}), path), lengths)
        case pl.List() | pl.Array(), pl.List() | pl.Array():
            items, lengths = flatten_lists(series)
            if isinstance(dtype, pl.List) or not (is_changed := lengths != dtype.size).any():
                return build_lists(_cast_series(items, dtype.inner, path), lengths).cast(dtype)
        case source, _ if _is_same_kind(source, dtype):
            result = series.cast(dtype, strict=False)
            if not (is_changed := result.cast(source, strict=False).ne_missing(series)).any():
                return result
        case source, pl.String() if source.is_numeric() or source in (pl.Boolean, pl.Date):
            return series.cast(dtype)
    [value] = series_to_list(series.filter(is_changed).head(1))
    raise ConversionError(
        f"The column {path!r} has the value {truncate_repr(value)}, which the type {dtype} cannot represent exactly. "
        "Convert the value in an earlier step, or use a type that represents it."
    )


def cast_or_null(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast to a comparable `dtype`, with null for each value that it cannot represent. For probing a join's keys."""
    if series.dtype == dtype:
        return series
    result = series.cast(dtype, strict=False)
    is_exact = result.cast(series.dtype, strict=False).eq_missing(series) & series.is_not_null()
    return result.zip_with(is_exact, create_null_series(series.name, dtype, len(series)))


def _is_same_kind(source: pl.DataType, target: pl.DataType) -> bool:
    """Return whether a cast between these non-nested types preserves meaning, so that a round trip verifies it."""
    if source == pl.Date:
        return isinstance(target, pl.Datetime) and not target.time_zone
    are_numeric = source.is_numeric() and target.is_numeric()
    return are_numeric or (is_string_dtype(source) and is_string_dtype(target)) or bool(unify_dtypes(source, target))


def _cast_columns(columns: list[pl.Series], schema: Mapping[str, Any], length: int, prefix: str) -> list[pl.Series]:
    by_name = {column.name: column for column in columns}
    for name, column in by_name.items():
        if name not in schema and column.null_count() < length:
            raise ConversionError(
                f"The column {prefix + name!r} is not in the schema, which has: {', '.join(schema)}. "
                "Declare its type, or drop it in an earlier step."
            )
    return [
        _cast_series(by_name[name], dtype() if isinstance(dtype, type) else dtype, prefix + name)
        if name in by_name
        else create_null_series(name, dtype, length)
        for name, dtype in schema.items()
    ]


def cast_frame(frame: pl.DataFrame, schema: Mapping[str, Any]) -> pl.DataFrame:
    """Return `frame` with exactly the columns of `schema`. Missing columns are null, and extra ones must be null."""
    return pl.DataFrame(_cast_columns(frame.get_columns(), schema, frame.height, "") or None, height=frame.height)


def concat_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames` in their common schema. Columns built from Python objects may differ between batches."""
    if len(frames) == 1:
        return frames[0]
    columns, dtypes = frames[0].columns, frames[0].dtypes
    if any(frame.columns != columns or frame.dtypes != dtypes for frame in frames[1:]):
        try:
            schema = unify_schemas(frame.schema for frame in frames)
        except ConversionError:  # A column without values does not constrain the type.
            schema = unify_schemas(
                {column.name: column.dtype if column.count() else pl.Null for column in frame} for frame in frames
            )
        frames = [cast_frame(frame, schema) for frame in frames]
    result = frames[0].clone()
    for frame in frames[1:]:
        result.vstack(frame, in_place=True)  # Unlike `pl.concat`, this runs no query.
    return result
