"""Polars types: traversal, and the common type of two types."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import polars as pl

from tidegate.runtime.errors import ConversionError

MAX_DECIMAL_PRECISION = 38

_SIGNED_DTYPES: list[pl.DataType] = [pl.Int8(), pl.Int16(), pl.Int32(), pl.Int64(), pl.Int128()]
_UNSIGNED_DTYPES: list[pl.DataType] = [pl.UInt8(), pl.UInt16(), pl.UInt32(), pl.UInt64(), pl.UInt128()]
_TIME_UNITS = ["ms", "us", "ns"]


def is_string_dtype(dtype: Any) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def iter_leaf_dtypes(dtype: Any) -> Iterator[pl.DataType]:
    """Yield the non-nested types that `dtype` contains."""
    match dtype:
        case pl.Struct():
            for field in dtype.fields:
                yield from iter_leaf_dtypes(field.dtype)
        case pl.List() | pl.Array():
            yield from iter_leaf_dtypes(dtype.inner)
        case pl.Map():
            yield from iter_leaf_dtypes(dtype.key)
            yield from iter_leaf_dtypes(dtype.value)
        case _:
            yield dtype() if isinstance(dtype, type) else dtype


def unify_dtypes(left: Any, right: Any) -> pl.DataType | None:
    """Return the type for a column with values of both types, or None if their values are not comparable.

    Some values may not fit it, such as 2**53 + 1 in Float64. `cast_series` detects those.

    >>> unify_dtypes(pl.UInt8, pl.Int8), unify_dtypes(pl.List(pl.Null), pl.List(pl.Date))
    (Int16, List(Date))
    """
    dtypes: list[pl.DataType] = [dtype() if isinstance(dtype, type) else dtype for dtype in (left, right)]
    first, second = dtypes
    if first == second:
        return first
    return _unify_ordered_dtypes(first, second) or _unify_ordered_dtypes(second, first)


def _unify_ordered_dtypes(left: pl.DataType, right: pl.DataType) -> pl.DataType | None:
    match left, right:
        case _, pl.Null():
            return left
        case _ if left.is_integer() and right.is_integer():
            return _unify_integer_dtypes(left, right)
        case _ if left.is_float() and (right.is_float() or right.is_integer()):
            return pl.Float64()
        case pl.Decimal(), pl.Decimal():
            return pl.Decimal(MAX_DECIMAL_PRECISION, max(left.scale, right.scale))
        case pl.Decimal(), _ if right.is_integer():
            return pl.Decimal(MAX_DECIMAL_PRECISION, left.scale)
        case _ if is_string_dtype(left) and is_string_dtype(right):
            return pl.String()
        case pl.Datetime(), pl.Datetime() if bool(left.time_zone) == bool(right.time_zone):
            time_zone = left.time_zone if left.time_zone == right.time_zone else "UTC"
            return pl.Datetime(max(left.time_unit, right.time_unit, key=_TIME_UNITS.index), time_zone)
        case pl.Duration(), pl.Duration():
            return pl.Duration(max(left.time_unit, right.time_unit, key=_TIME_UNITS.index))
        case pl.List() | pl.Array(), pl.List() | pl.Array():
            inner = unify_dtypes(left.inner, right.inner)
            return inner and pl.List(inner)
        case pl.Map(), pl.Map():
            key, value = unify_dtypes(left.key, right.key), unify_dtypes(left.value, right.value)
            return key and value and pl.Map(key, value)
        case pl.Map(), pl.Struct(fields=[]):  # An empty dict is inferred as a struct.
            return left
        case pl.Struct(), pl.Struct():
            try:
                return pl.Struct(unify_schemas([left.to_schema(), right.to_schema()]))
            except ConversionError:
                return None
    return None


def _unify_integer_dtypes(left: pl.DataType, right: pl.DataType) -> pl.DataType:
    if left in _UNSIGNED_DTYPES and right in _UNSIGNED_DTYPES:
        return max(left, right, key=_UNSIGNED_DTYPES.index)
    rank = max(
        _SIGNED_DTYPES.index(dtype) if dtype in _SIGNED_DTYPES else _UNSIGNED_DTYPES.index(dtype) + 1
        for dtype in (left, right)
    )
    return _SIGNED_DTYPES[min(rank, len(_SIGNED_DTYPES) - 1)]


def are_comparable(left: Any, right: Any) -> bool:
    """Return whether a value of type `left` can equal a value of type `right`."""
    return (left.is_numeric() and right.is_numeric()) or unify_dtypes(left, right) is not None


def unify_schemas(schemas: Iterable[Mapping[str, Any]]) -> pl.Schema:
    """Return every column of `schemas`, in order of first occurrence, with its common type."""
    dtypes: dict[str, pl.DataType] = {}
    for schema in schemas:
        for name, dtype in schema.items():
            if (common_dtype := unify_dtypes(dtypes.get(name, dtype), dtype)) is None:
                raise ConversionError(
                    f"The column {name!r} has values of the types {dtypes[name]} and {dtype}. "
                    "Cast them to one type first."
                )
            dtypes[name] = common_dtype
    return pl.Schema(dtypes)
