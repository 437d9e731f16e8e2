"""Exact sums, and the rule that aggregates treat NaN as null."""

import decimal
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION
from tidegate.runtime.values.scalars import is_scalar, normalize_value

_EXACT_CONTEXT = decimal.Context(prec=decimal.MAX_PREC)  # The default context rounds to 28 digits.
_TYPES_WITH_NAN = float, Decimal, np.floating, np.datetime64, np.timedelta64, datetime  # pandas' NaT is a datetime.
_ADDEND_TYPES = frozenset({int, float, Decimal, timedelta, type(None)})


def add_exactly(left: Any, right: Any) -> Any:
    """
    >>> add_exactly(Decimal(10**20), Decimal("1E-10"))
    Decimal('100000000000000000000.0000000001')
    """
    total = left + right
    return _EXACT_CONTEXT.add(left, right) if type(total) is Decimal else total


def replace_nans(values: list[Any]) -> list[Any]:
    """Return `values` with None for each NaN."""
    value_types = set(map(type, values))
    if not any(issubclass(value_type, _TYPES_WITH_NAN) for value_type in value_types):
        return values
    if value_types == {float}:
        return [value if value == value else None for value in values]
    return [None if isinstance(value, _TYPES_WITH_NAN) and value != value else value for value in values]


def normalize_addends(values: list[Any]) -> list[Any]:
    """Convert booleans and NumPy scalars, whose sums would wrap or be booleans, to Python's numbers."""
    if _ADDEND_TYPES.issuperset(map(type, values)):
        return values
    normalized = (normalize_value(value) if is_scalar(value) else value for value in values)
    return [int(value) if type(value) is bool else value for value in normalized]


def widen_addends(values: pl.Series) -> pl.Series:
    """Return integers, booleans or decimals in the type in which they are summed."""
    if isinstance(values.dtype, pl.Decimal):
        return values.cast(pl.Decimal(MAX_DECIMAL_PRECISION, values.dtype.scale))
    if values.dtype in (pl.UInt64, pl.Int128, pl.UInt128):
        return cast_series(values, pl.Int128)
    return values.cast(pl.Int64)


def get_sum_limit(dtype: pl.DataType) -> int | None:
    """Return the bound on the magnitude of the physical values of `dtype`, or None if its sums cannot overflow."""
    limit_by_type = {pl.Int64: 2**63, pl.Duration: 2**63, pl.Int128: 2**127, pl.Decimal: 10**MAX_DECIMAL_PRECISION}
    return limit_by_type.get(type(dtype))


def may_sum_overflow(values: pl.Series) -> bool:
    physical: Any = values.to_physical()
    limit = get_sum_limit(values.dtype)
    return limit is not None and max(physical.max() or 0, -(physical.min() or 0)) * len(values) >= limit


def has_sum_overflowed(sums: pl.Series, float_sums: pl.Series) -> bool:
    """Compare `sums` with the sums of the same physical values as floats, which are inexact but do not wrap."""
    limit, physical = get_sum_limit(sums.dtype), sums.to_physical()
    assert limit is not None
    has_wrapped = ((physical.cast(pl.Float64) - float_sums).abs() > limit / 2).any()
    extremes: list[Any] = [physical.min() or 0, physical.max() or 0]
    return has_wrapped or max(map(abs, extremes)) >= limit
