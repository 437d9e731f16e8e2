"""Converts Series to Python values."""

from itertools import islice
from typing import Any

import polars as pl

from tidegate.runtime.values.dtypes import iter_leaf_dtypes
from tidegate.runtime.values.nanoseconds import attach_nanoseconds
from tidegate.runtime.values.nested import flatten_lists, get_struct_fields

_NATIVE_DTYPES = frozenset({pl.Int64, pl.Float64, pl.String, pl.Boolean, pl.Int32, pl.Date})


def series_to_list(series: pl.Series) -> list[Any]:
    """Return the values of `series`. Unlike `Series.to_list`, this preserves nanoseconds."""
    dtype = series.dtype
    if type(dtype) in _NATIVE_DTYPES or not any(map(_has_nanoseconds, iter_leaf_dtypes(dtype))):
        return series.to_list()
    if isinstance(dtype, pl.Struct):
        names, rows = series.struct.fields, zip(*map(series_to_list, get_struct_fields(series)))
        return [dict(zip(names, row)) if is_valid else None for row, is_valid in zip(rows, series.is_not_null())]
    if isinstance(dtype, pl.List | pl.Array | pl.Map):
        flattened, lengths = flatten_lists(series)
        items = iter(series_to_list(flattened))
        if isinstance(dtype, pl.Map):
            items = ((entry["key"], entry["value"]) for entry in items)
        container_type = dict if isinstance(dtype, pl.Map) else list
        return [None if length is None else container_type(islice(items, length)) for length in lengths]
    nanoseconds = series.to_physical() % 1000
    if not nanoseconds.sum():
        return series.to_list()
    truncated = (series.to_physical() - nanoseconds).cast(dtype)
    return list(map(attach_nanoseconds, truncated.to_list(), nanoseconds.to_list()))


def _has_nanoseconds(dtype: pl.DataType) -> bool:
    return getattr(dtype, "time_unit", None) == "ns" or dtype == pl.Time
