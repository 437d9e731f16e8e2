"""Converts the values of a time field to epoch milliseconds."""

import numbers
import re
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.time.datetime_parsing import convert_local_to_utc, parse_datetimes
from tidegate.runtime.time_representation import TimeRepresentation, TimeUnit
from tidegate.runtime.values.from_python import to_series

type ParsedTimestamps = tuple[pl.Series, TimeRepresentation | None]

_PER_MILLISECOND = {"ms": 1, "us": 1000, "ns": 1_000_000}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_SAMPLE_SIZE = 9
_SUBMILLISECOND_DIGITS = r"(?::[0-9]{2}|[0-9]{6})[.,][0-9]{3}([0-9]{1,6})"


def is_timestamp_compatible(dtype: pl.DataType) -> bool:
    """Return whether a column of this type can be a time field."""
    return dtype.is_numeric() or dtype in (pl.Datetime, pl.Date, pl.String, pl.Categorical, pl.Enum, pl.Null)


def to_millis(
    values: pl.Series | list[Any], *, unit: TimeUnit | None, tz: str | None, format: str | None
) -> ParsedTimestamps:
    """Return Int64 milliseconds (null where a value is missing or invalid), and the representation of `values`.

    >>> millis, representation = to_millis([1.5, "2", None, "never"], unit="s", tz=None, format=None)
    >>> millis.to_list(), representation
    ([1500, 2000, None, None], 's')
    """
    if isinstance(values, list):
        millis, representation = _convert_objects(values, unit, tz, format)
    else:
        millis, representation = _convert_column(values, unit, tz, format)
    return millis, representation if millis.null_count() < len(millis) else None


def extract_nanos(values: pl.Series | list[Any], *, unit: TimeUnit, format: str | None) -> pl.Series:
    """Return for each value the nanoseconds that `to_millis` truncates, as Int64 without nulls.

    >>> extract_nanos(["2026-03-04T10:00:00.1234567Z", "1.0005", None], unit="s", format=None).to_list()
    [456700, 500000, 0]
    """
    if isinstance(values, list):
        try:
            values = to_series("", values)
        except ConversionError:  # Mixed types. Their text has the same digits.
            values = pl.Series(list(map(str, values)))
    if isinstance(dtype := values.dtype, pl.Datetime):
        values, unit, format = values.to_physical(), dtype.time_unit, None
    if not is_timestamp_compatible(values.dtype):
        nanos = _create_null_series(len(values))
    elif format is not None:
        nanos = parse_datetimes(values.cast(pl.String), None, format)[0] % 1000 * 1000
    elif values.dtype.is_integer():
        divisor = _PER_MILLISECOND.get(unit, 1)
        nanos = values.cast(pl.Int64, strict=False) % divisor * (1_000_000 // divisor)
    elif values.dtype.is_float():
        nanos = (_scale_to_millis(values, unit) % 1 * 1000).round().cast(pl.Int64, strict=False) * 1000
    else:
        texts = values.cast(pl.String).str.strip_chars()
        nanos = texts.str.extract(_SUBMILLISECOND_DIGITS).str.pad_end(6, "0").cast(pl.Int64)
        if (floats := texts.cast(pl.Float64, strict=False)).null_count() < len(floats):
            integers = texts.cast(pl.Int64, strict=False)
            for parsed in (floats, integers):
                nanos = extract_nanos(parsed, unit=unit, format=None).zip_with(parsed.is_not_null(), nanos)
    return nanos.fill_null(0)


def _convert_column(values: pl.Series, unit: TimeUnit | None, tz: str | None, format: str | None) -> ParsedTimestamps:
    dtype = values.dtype
    if dtype.is_numeric() and format is None:
        return _convert_numbers(values, unit), unit or "ms"
    if dtype == pl.Date:
        return _convert_column(values.cast(pl.Datetime("ms")), unit, tz, format)
    if isinstance(dtype, pl.Datetime):
        millis = values.to_physical() // _PER_MILLISECOND[dtype.time_unit]
        if dtype.time_zone is None and tz is not None:
            return convert_local_to_utc(millis * 1000, tz) // 1000, "utc"
        return millis, "utc" if dtype.time_zone else "naive"
    if not is_timestamp_compatible(dtype):
        return _create_null_series(len(values)), None
    return _convert_strings(values.cast(pl.String), unit, tz, format)


def _convert_strings(texts: pl.Series, unit: TimeUnit | None, tz: str | None, format: str | None) -> ParsedTimestamps:
    millis, representation = _create_null_series(len(texts)), unit or "ms"
    if format is None:
        trimmed = texts.str.strip_chars()
        floats = trimmed.cast(pl.Float64, strict=False)
        if floats.null_count() < len(floats):
            integers = trimmed.cast(pl.Int64, strict=False)  # Float64 lacks the precision for nanoseconds.
            millis = _convert_numbers(floats, unit)
            millis = _convert_numbers(integers, representation).fill_null(millis)
            texts = texts.set(floats.is_not_null(), None)
    if texts.null_count() == len(texts):
        return millis, representation
    micros, has_zone = parse_datetimes(texts, tz, format)
    if micros.null_count() >= millis.null_count():
        return millis.fill_null(micros // 1000), representation
    return (micros // 1000).fill_null(millis), "utc" if has_zone or tz else "naive"


def _convert_numbers(values: pl.Series, unit: TimeUnit | None) -> pl.Series:
    if unit is None:
        _reject_other_units(values)
    divisor = _PER_MILLISECOND.get(unit or "ms", 1)
    if values.dtype.is_integer():
        values = values if values.dtype == pl.Int64 else values.cast(pl.Int64, strict=False)
        if unit == "s":
            return values.set(((values > 2**53) | (values < -(2**53))).fill_null(False), None) * 1000
        return values if divisor == 1 else values // divisor
    if values.dtype.is_decimal():
        values = values.cast(pl.String)  # Casting through a string rounds correctly.
    return _scale_to_millis(values, unit or "ms").floor().cast(pl.Int64, strict=False)


def _scale_to_millis(values: pl.Series, unit: TimeUnit) -> pl.Series:
    """As a float, 1.001 s is slightly less than 1001 ms, so the result is rounded to microseconds."""
    return (values.cast(pl.Float64) * (1000 if unit == "s" else 1) / _PER_MILLISECOND.get(unit, 1)).round(3)


def _reject_other_units(values: pl.Series) -> None:
    """Raise `DataError` if most of a sample of `values` appears to be in one unit other than milliseconds."""
    present = values.drop_nulls() if values.has_nulls() else values
    sample = [present[index] for index in range(0, len(present), len(present) // _SAMPLE_SIZE + 1)]
    suggestions = [_suggest_unit(value, values.name) for value in sample]
    for suggestion, count in Counter(suggestions).items():
        if suggestion and count * 2 > len(sample):
            example = sample[suggestions.index(suggestion)]
            raise DataError(
                f"The time {example} looks like {suggestion}. "
                'If the numbers really are milliseconds, pass time_unit="ms".'
            )


def _suggest_unit(value: float, field_name: str) -> str | None:
    # Serial dates for 2000 to 2049. Integers in this range are also common in tests, so `field_name` decides.
    if 36_526 <= value < 54_789 and (value % 1 or re.search("(?i)date|day", field_name)):
        return "a spreadsheet's count of days: format the column as dates there, and save the file again"
    if re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\.0)?", str(value)):
        return 'a date: pass time_format="%Y%m%d"'
    if 10**8 < abs(value) < 10**10:
        return 'seconds since 1970: pass time_unit="s"'
    if 10**14 <= abs(value) < 10**17:
        return 'microseconds since 1970: pass time_unit="us"'
    if 10**17 <= abs(value) < 9 * 10**18:
        return 'nanoseconds since 1970: pass time_unit="ns"'
    if re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d[0-5]\d(\.0)?", str(value)):
        return 'a date and time: pass time_format="%Y%m%d%H%M%S"'
    return None


def _convert_objects(values: list[Any], unit: TimeUnit | None, tz: str | None, format: str | None) -> ParsedTimestamps:
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) > 1:
        indices_by_type: dict[type, list[int]] = defaultdict(list)
        for index, value in enumerate(values):
            indices_by_type[type(value)].append(index)
        millis, representation = _create_null_series(len(values)), None
        for indices in sorted(indices_by_type.values(), key=len):
            group_millis, group_representation = to_millis(
                [values[index] for index in indices], unit=unit, tz=tz, format=format
            )
            millis, representation = millis.scatter(indices, group_millis), group_representation or representation
        return millis, representation
    value_type = value_types.pop() if value_types else bool
    if issubclass(value_type, datetime):
        return _convert_datetimes(values, tz)
    if value_type is np.datetime64:
        return _convert_column(pl.Series(np.array(values, "datetime64[us]")), unit, tz, format)
    if value_type is Decimal:
        values, value_type = [None if value is None else str(value) for value in values], str
    dtypes = {bool: None, numbers.Integral: pl.Int64, numbers.Real: pl.Float64, str: pl.String, date: pl.Date}
    dtype = next((dtype for base, dtype in dtypes.items() if issubclass(value_type, base)), None)
    if dtype is None:
        return _create_null_series(len(values)), None
    return _convert_column(pl.Series(values, dtype=dtype, strict=False), unit, tz, format)


def _convert_datetimes(values: list[datetime | None], tz: str | None) -> ParsedTimestamps:
    zone = ZoneInfo(tz) if tz else UTC
    instants = [value if value == value else None for value in values]  # pandas' NaT is a datetime.
    millis = [m and ((m if m.tzinfo else m.replace(tzinfo=zone)) - _EPOCH) // _MILLISECOND for m in instants]
    has_zone = tz is not None or any(instant and instant.tzinfo for instant in instants)
    return pl.Series(millis, dtype=pl.Int64), "utc" if has_zone else "naive"


def _create_null_series(length: int) -> pl.Series:
    return pl.Series(dtype=pl.Int64).clear(length)
