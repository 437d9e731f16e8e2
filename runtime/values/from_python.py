"""Converts Python values to Series. Polars' own inference truncates, rounds, drops fields and substitutes nulls."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import polars as pl

from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION
from tidegate.runtime.values.nanoseconds import get_nanoseconds
from tidegate.runtime.values.nested import build_lists, build_maps, build_structs
from tidegate.runtime.values.records import has_named_fields, record_to_dict, to_columns
from tidegate.runtime.values.scalars import NANOSECOND_TYPES, SCALAR_TYPES, normalize_value

_DTYPE_BY_TYPE: dict[type, Any] = {float: pl.Float64, str: pl.String, bool: pl.Boolean, bytes: pl.Binary, date: pl.Date}
_SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)
_BUILT_IN_TYPES = SCALAR_TYPES | {dict, *_SEQUENCE_TYPES}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_DURATION = timedelta(microseconds=2**63 - 1)
_MAX_NESTING_DEPTH = 64


def to_series(name: str, values: Sequence[Any], dtype: Any = None) -> pl.Series:
    """Return `values` as a Series of type `dtype`, which by default is inferred from all of them.

    A dict is a struct if its keys are strings, and a map otherwise. Polars has no type for a UUID or an enum member, so
    they become their canonical text and their value. A series of only None has the type Null.

    >>> to_series("n", [1, 2**64]).dtype, to_series("n", [{1: "a"}]).dtype, to_series("n", [1], pl.UInt8).dtype
    (Int128, Map(Int64, String), UInt8)
    """
    series = _build_series(name, values, dtype, 0)
    return series if dtype is None else cast_series(series, dtype)


def _build_series(path: str, values: Sequence[Any], dtype_hint: Any, depth: int) -> pl.Series:
    value_types = set(map(type, values))
    if not value_types <= _BUILT_IN_TYPES:
        values = list(map(normalize_value, values))
        value_types = set(map(type, values))
    value_types.discard(type(None))
    if not value_types:
        return pl.Series(path, values, pl.Null)
    if depth > _MAX_NESTING_DEPTH:
        raise ConversionError(f"The column {path.partition('.')[0]!r} is nested more than {_MAX_NESTING_DEPTH} levels.")
    if value_types <= SCALAR_TYPES:
        with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
            if (series := _build_scalars(path, values, value_types)) is not None:
                return series
    elif all(map(has_named_fields, value_types)):
        return _build_mappings(path, values, dtype_hint, depth + 1)
    elif all(issubclass(value_type, _SEQUENCE_TYPES) for value_type in value_types):
        items = list(chain.from_iterable(filter(None, values)))
        return build_lists(
            _build_series(path, items, getattr(dtype_hint, "inner", None), depth + 1), _get_lengths(values)
        )
    raise ConversionError(
        f"The field {path!r} cannot be converted to one column type: it holds {_describe_values(values)}. "
        "Convert it to one type (number, string, date, list or dict) in a map, and round a Decimal to 38 digits."
    )


def _build_scalars(name: str, values: Sequence[Any], value_types: set[type]) -> pl.Series | None:
    """Return None, or raise Polars' exception, if no type represents all `values`."""
    if value_types == {int}:
        for dtype in (pl.Int64, pl.Int128):
            with suppress(TypeError, OverflowError):
                return pl.Series(name, values, dtype)
        return pl.Series(name, values, pl.UInt128)
    if value_types == {int, float}:
        is_exact = all(float(value) == value for value in values if type(value) is int)
        return pl.Series(name, [None if v is None else float(v) for v in values], pl.Float64) if is_exact else None
    if value_types in ({UUID}, {UUID, str}):
        return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
    if value_types <= {int, Decimal}:
        return _build_decimals(name, [Decimal(value) if type(value) is int else value for value in values])
    base_type, *other_types = {NANOSECOND_TYPES.get(value_type, value_type) for value_type in value_types}
    if other_types:
        return None
    if base_type in _DTYPE_BY_TYPE:
        return pl.Series(name, values, _DTYPE_BY_TYPE[base_type])
    series = _build_temporals(name, values, base_type)
    return series if series is None or value_types == {base_type} else _add_nanoseconds(series, values)


def _build_decimals(name: str, values: list[Decimal | None]) -> pl.Series | None:
    numbers = [value for value in values if value is not None]
    if not all(map(Decimal.is_finite, numbers)):
        return None
    integer_digits = max(0, 1 + max(map(Decimal.adjusted, filter(None, numbers)), default=-1))
    scale = max(0, -min(int(number.as_tuple().exponent) for number in numbers))
    if integer_digits + scale <= MAX_DECIMAL_PRECISION:
        return pl.Series(name, values, pl.Decimal(MAX_DECIMAL_PRECISION, scale))
    if integer_digits > MAX_DECIMAL_PRECISION:
        return None
    # The values still fit if the excess digits are trailing zeros.
    scale = MAX_DECIMAL_PRECISION - integer_digits
    texts = pl.Series(name, [None if value is None else f"{value:.{scale}f}" for value in values], pl.String)
    series = texts.cast(pl.Decimal(MAX_DECIMAL_PRECISION, scale))
    return series if series.to_list() == values else None


def _build_temporals(name: str, values: Sequence[Any], base_type: type) -> pl.Series | None:
    """Return `values` at microsecond precision."""
    present = [value for value in values if value is not None]
    if base_type is timedelta:
        return pl.Series(name, values, pl.Duration("us")) if max(map(abs, present)) <= _MAX_DURATION else None
    zones = {id(value.tzinfo): value.tzinfo for value in present}.values()  # Some tzinfo classes are unhashable.
    if not any(zones):
        return pl.Series(name, values, pl.Time if base_type is time else pl.Datetime("us"))
    if base_type is time or not all(zones):
        return None
    zone_name, *other_zone_names = {getattr(zone, "key", None) or getattr(zone, "zone", None) for zone in zones}
    elapsed = pl.Series(name, [value and datetime.__sub__(value, _EPOCH) for value in values], pl.Duration("us"))
    return elapsed.to_physical().cast(pl.Datetime("us", "UTC" if other_zone_names else zone_name or "UTC"))


def _add_nanoseconds(series: pl.Series, values: Sequence[Any]) -> pl.Series:
    dtype: Any = series.dtype
    physical = series.to_physical().cast(pl.Int128)
    if dtype != pl.Time:
        physical *= pl.Series([1000], dtype=pl.Int128)
        dtype = pl.Datetime("ns", dtype.time_zone) if dtype == pl.Datetime else pl.Duration("ns")
    return (physical + pl.Series(list(map(get_nanoseconds, values)))).cast(pl.Int64).cast(dtype)


def _build_mappings(path: str, values: Sequence[Any], dtype_hint: Any, depth: int) -> pl.Series:
    mappings = [value if value is None or type(value) is dict else record_to_dict(value) for value in values]
    keys = list(chain.from_iterable(filter(None, mappings)))
    if isinstance(dtype_hint, pl.Map) or not all(issubclass(key_type, str) for key_type in set(map(type, keys))):
        items = list(chain.from_iterable(mapping.values() for mapping in mappings if mapping))
        key_series = _build_series(f"{path}.key", keys, None, depth).alias("key")
        if key_series.has_nulls() or key_series.dtype.is_nested():
            raise ConversionError(f"The field {path!r} has a dict with a key that is None or nested. Use scalar keys.")
        value_series = _build_series(f"{path}.value", items, getattr(dtype_hint, "value", None), depth).alias("value")
        return build_maps(pl.DataFrame([key_series, value_series]).to_struct(path), _get_lengths(mappings))
    hints: Mapping[str, Any] = dtype_hint.to_schema() if isinstance(dtype_hint, pl.Struct) else {}
    fields = [
        _build_series(f"{path}.{name}", column, hints.get(name), depth).alias(name)
        for name, column in to_columns([mapping or {} for mapping in mappings]).items()
    ]
    return build_structs(path, fields, pl.Series([mapping is not None for mapping in mappings]))


def _get_lengths(containers: Sequence[Any]) -> pl.Series:
    return pl.Series([None if container is None else len(container) for container in containers], dtype=pl.Int64)


def _describe_values(values: Sequence[Any]) -> str:
    """Return examples that show the conflict: the shortest and the longest value of each type."""
    texts_by_type: dict[tuple[type, bool], list[str]] = {}
    for value in values:
        if value is not None:
            is_zoned = bool(getattr(value, "tzinfo", None))
            texts_by_type.setdefault((type(value), is_zoned), []).append(truncate_repr(value))
    examples = (select(texts, key=len) for texts in texts_by_type.values() for select in (min, max))
    return " and ".join(dict.fromkeys(examples))
