"""Encodes columns as CSV for `COPY`. The server parses each value as its column's type."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from io import BytesIO
from typing import Any
from uuid import UUID

import polars as pl

from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.json_values import encode_json
from tidegate.runtime.values.casts import cast_series, strip_extensions
from tidegate.runtime.values.dtypes import is_string_dtype
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.nanoseconds import get_nanoseconds
from tidegate.runtime.values.scalars import normalize_value
from tidegate.runtime.values.to_python import series_to_list

type Values = pl.Series | Sequence[Any]

_INTEGER_TYPES = {"int2", "int4", "int8"}
_JSON_TYPES = {"json", "jsonb"}
_VECTORIZED_TYPES = ({float}, {str}, {bool}, {bytes}, {date}, {int})
_UTC_OFFSET_PATTERN = r"\d:\d\d(:\d\d(\.\d+)?)? ?[+-]\d\d?(:?\d\d){0,2}$"


def encode_csv(columns: Mapping[str, Values], types: Mapping[str, str]) -> bytes:
    """Encode `columns`, or raise `ConversionError`. `types` maps each column to its `pg_type` name."""
    frame = pl.DataFrame([_encode_column(name, values, types[name]).alias(name) for name, values in columns.items()])
    frame.write_csv(text := BytesIO(), include_header=False, quote_style="non_numeric")
    if b"\0" in (csv := text.getvalue()):
        name = next(c.name for c in frame if c.dtype == pl.String and c.str.contains("\0", literal=True).any())
        raise ConversionError(
            f"The column {name!r} has a NUL character (0x00), which PostgreSQL cannot store in text. "
            "Remove it in an earlier step, or write bytes to a bytea column."
        )
    return csv


def _encode_column(name: str, values: Values, target_type: str) -> pl.Series:
    if not isinstance(values, pl.Series) and set(map(type, values)) - {type(None)} in _VECTORIZED_TYPES:
        with suppress(ConversionError):  # An integer of over 128 bits, which `numeric` accepts.
            values = to_series(name, values)
    if isinstance(values, pl.Series):
        series = strip_extensions(values)
        if (encoded := _encode_series(series, target_type)) is not None:
            return encoded
        values = series_to_list(series)
    try:
        return to_series(name, [format_value(value, target_type) for value in values], pl.String)
    except (ConversionError, ValueError, OverflowError) as error:
        raise ConversionError(f"The column {name!r} of type {target_type} cannot be written: {error}") from None


def _encode_series(series: pl.Series, target_type: str) -> pl.Series | None:
    """Return a series whose CSV form is equivalent to `format_value`, or None if there is no vectorized conversion."""
    match dtype := series.dtype:
        case _ if is_string_dtype(dtype):
            text = series.cast(pl.String)
            return None if target_type == "timestamp" and text.str.contains(_UTC_OFFSET_PATTERN).any() else text
        case _ if target_type in _JSON_TYPES or target_type.startswith("_"):
            return None
        case pl.Binary():
            return "\\x" + series.bin.encode("hex")
        case pl.Duration():
            return cast_series(series, pl.Duration("us")).to_physical().cast(pl.String) + " microseconds"
        case pl.Datetime(time_zone=time_zone) if target_type in ("timestamp", "timestamptz"):
            return cast_series(series, pl.Datetime("us", time_zone and "UTC"))
        case _ if dtype.is_numeric() and not dtype.is_integer() and target_type in _INTEGER_TYPES:
            return cast_series(series, pl.Int64)
        case _ if dtype.is_float() and target_type == "float8":
            return series.cast(pl.Float64)
    return series if dtype.is_numeric() or dtype in (pl.Boolean, pl.Date, pl.Null) else None


def format_value(value: Any, target_type: str) -> str | None:
    r"""Return the input text of `value` for `target_type`. A string for a JSON or array type is formatted already.

    >>> print(format_value([1e16, None], "_int8"), format_value("2026-01-01T12:00+02:00", "timestamp"))
    {"10000000000000000",NULL} 2026-01-01T10:00:00+00:00
    """
    match value := normalize_value(value):
        case str() if target_type == "timestamp" and re.search(_UTC_OFFSET_PATTERN, value):
            return format_value(datetime.fromisoformat(value), target_type)
        case None | str():
            return value
        case _ if target_type in _JSON_TYPES:
            return encode_json(value).decode()
        case list() | tuple() | set() | frozenset() | deque() if target_type.startswith("_"):
            return "{" + ",".join(_format_array_element(element, target_type) for element in value) + "}"
        case bool():
            return "true" if value else "false"
        case float() | Decimal() if target_type in _INTEGER_TYPES and abs(float(value)) < 1e19 and value == int(value):
            return str(int(value))
        case int() | float() | Decimal() | UUID():
            return str(value)
        case bytes():
            return "\\x" + value.hex()
        case datetime() | time() | timedelta() if get_nanoseconds(value):
            raise ConversionError(f"{truncate_repr(value)} has nanoseconds. Round it to microseconds first.")
        case datetime() if target_type == "date" and value.time() != time():
            raise ConversionError(f"{truncate_repr(value)} has a time of day. Convert it to a date first.")
        case datetime() if target_type == "timestamp" and value.tzinfo:  # The server would ignore the UTC offset.
            return value.astimezone(UTC).isoformat()
        case time() if target_type == "time" and value.utcoffset():
            raise ConversionError(f"{truncate_repr(value)} has a UTC offset. Remove it, or use a timetz column.")
        case datetime() if target_type in ("time", "timetz"):
            raise ConversionError(f"{truncate_repr(value)} has a date. Convert it to a time first.")
        case date() | time():
            return value.isoformat()
        case timedelta():
            return f"{value // timedelta(microseconds=1)} microseconds"
        case _ if type(value).__module__ == "ipaddress":
            return str(value)
    return encode_json(value).decode()


def _format_array_element(element: Any, array_type: str) -> str:
    if isinstance(element := normalize_value(element), list | tuple) and array_type[1:] not in _JSON_TYPES:
        return str(format_value(element, array_type))
    text = format_value(element, array_type[1:])
    return "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
