"""Converts the columns of change events from Debezium's encodings to their own types."""

import base64
import hashlib
import json
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

import polars as pl

from tidegate.connectors.formats.avro.schema import TEMPORAL_TYPES
from tidegate.connectors.formats.text_conversion import convert_declared_values, set_null
from tidegate.runtime.errors import truncate_repr
from tidegate.runtime.values.decimals import scale_integers
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION
from tidegate.runtime.values.nested import build_lists, flatten_lists
from tidegate.runtime.values.to_python import series_to_list

_PLACEHOLDER = "__debezium_unavailable_value"
_PLACEHOLDER_TEXTS = [
    _PLACEHOLDER,
    base64.b64encode(_PLACEHOLDER.encode()).decode(),  # bytea
    json.dumps({_PLACEHOLDER: _PLACEHOLDER}, separators=(",", ":")),  # hstore
    str(UUID(bytes=hashlib.md5(_PLACEHOLDER.encode(), usedforsecurity=False).digest(), version=3)),  # uuid[]
]
_DECIMAL_NAME, _VARIABLE_DECIMAL_NAME = "org.apache.kafka.connect.data.Decimal", "io.debezium.data.VariableScaleDecimal"
_VARIABLE_DECIMAL_DTYPE = pl.Decimal(MAX_DECIMAL_PRECISION, 18)


class Encoding(NamedTuple):
    """A column of the type `dtype`, or a list of those. A time is a count of `tick_nanos`, or ISO 8601 text."""

    dtype: Any
    tick_nanos: int = 1
    scale: int | None = None  # Of a decimal's unscaled integer in Base64, if the schema says that it is one.
    is_decoded: bool = False  # Whether the format has already decoded a decimal, to a number or its text.


_ENCODING_BY_NAME = {
    f"{package}.{name}": encoding
    for package in ("io.debezium.time", "org.apache.kafka.connect.data")
    for name, encoding in {
        "Date": Encoding(pl.Date()),
        "Time": Encoding(pl.Time(), 10**6),
        "MicroTime": Encoding(pl.Time(), 10**3),
        "NanoTime": Encoding(pl.Time()),
        "Timestamp": Encoding(pl.Datetime("ms")),
        "MicroTimestamp": Encoding(pl.Datetime("us")),
        "NanoTimestamp": Encoding(pl.Datetime("ns")),
        "ZonedTimestamp": Encoding(pl.Datetime("us", "UTC")),
        "MicroDuration": Encoding(pl.Duration("us")),
    }.items()
}


def find_encoding(name: str | None, parameters: dict[str, str], declared: Any) -> Encoding | None:
    """Return the encoding that Kafka Connect's schema `name` implies. The type in `types=` overrides the result's."""
    declared = declared.inner if isinstance(declared, pl.List) else declared
    if name == _DECIMAL_NAME:
        scale = int(parameters["scale"])
        precision = min(int(parameters.get("connect.decimal.precision", 99)), MAX_DECIMAL_PRECISION)
        kept_scale = max(0, min(scale, MAX_DECIMAL_PRECISION))
        dtype = pl.Decimal(precision if 0 <= scale <= precision else MAX_DECIMAL_PRECISION, kept_scale)
        return Encoding(declared or dtype, scale=scale)
    if name == _VARIABLE_DECIMAL_NAME:
        return Encoding(declared or _VARIABLE_DECIMAL_DTYPE, scale=0)
    return None if declared and not declared.is_temporal() else _ENCODING_BY_NAME.get(name or "")


def get_declared_encoding(declared: Any) -> Encoding | None:
    """Return the encoding of a column that no schema describes: Debezium's default for its type in `types=`."""
    dtype = declared.inner if isinstance(declared, pl.List) else declared
    is_encoded = dtype and (dtype.is_temporal() or dtype in (pl.Decimal, pl.Binary))
    return Encoding(dtype, 10**3 if dtype == pl.Time else 1) if is_encoded else None


def find_placeholders(column: pl.Series) -> pl.Series | None:
    """Return a mask of the values that stand for an unchanged TOAST value, or None if there is none."""
    if isinstance(column.dtype, pl.Map):
        column = column.map.keys()
    if column.dtype == pl.String:
        mask = column.is_in(_PLACEHOLDER_TEXTS)
    elif column.dtype == pl.Binary:
        mask = column == _PLACEHOLDER.encode()
    elif isinstance(column.dtype, pl.List) and column.dtype.inner.is_integer():
        mask = column.cast(pl.List(pl.Int64), strict=False) == pl.Series([list(_PLACEHOLDER.encode())])
    elif isinstance(column.dtype, pl.List):
        return find_placeholders(column.list.first())
    else:
        return None
    return mask.fill_null(False) if mask.any() else None


def convert_column(column: pl.Series, encoding: Encoding) -> tuple[pl.Series, dict[int, str]]:
    """Return the converted column, and an error for each row whose value `encoding.dtype` cannot represent."""
    if isinstance(column.dtype, pl.List):
        items, lengths = flatten_lists(column)
        values, errors = convert_column(items, encoding)
        rows = lengths.fill_null(0).cum_sum().search_sorted(pl.Series(list(errors), dtype=pl.UInt32), "right")
        return build_lists(values, lengths), dict(zip(rows, errors.values()))
    if encoding.dtype.is_temporal():
        values = _convert_times(column, encoding)
    elif encoding.dtype == pl.Binary:
        values = column.cast(pl.String).str.decode("base64", strict=False)
    else:
        values = _convert_decimals(column, encoding)
    indices = (values.is_null() & column.is_not_null()).arg_true()
    hint = "" if encoding.scale is not None or encoding.dtype != pl.Decimal else " Or enable the converter's schemas."
    return values.alias(column.name), {
        index: f"The column {column.name!r} has the value {truncate_repr(value)}, which is not exactly one value of "
        f'{encoding.dtype}. Declare another type, as in types={{"{column.name}": str}}.{hint}'
        for index, value in zip(indices, series_to_list(column.gather(indices)))
    }


def _convert_times(column: pl.Series, encoding: Encoding) -> pl.Series:
    dtype = encoding.dtype
    if column.dtype.is_temporal():  # Avro has a logical type for it.
        return column.cast(dtype)
    ticks = column.cast(pl.Int64, strict=False)
    storage_dtype = pl.Datetime(dtype.time_unit) if isinstance(dtype, pl.Datetime) else dtype
    limits = next((limits for limits in TEMPORAL_TYPES.values() if limits.dtype == storage_dtype), None)
    if dtype == pl.Time:
        ticks_in_range = ticks.is_between(0, 86_400 * 10**9 // encoding.tick_nanos - 1)
    else:
        ticks_in_range = ticks.is_between(limits.min_value, limits.max_value) if limits else ticks.is_not_null()
    values = (set_null(ticks, ~ticks_in_range) * encoding.tick_nanos).cast(dtype)
    if ticks.null_count() == column.null_count():
        return values
    texts = set_null(column.cast(pl.String), ticks.is_not_null())
    return values.zip_with(ticks.is_not_null(), convert_declared_values(texts, dtype, ".").cast(dtype))


def _convert_decimals(column: pl.Series, encoding: Encoding) -> pl.Series:
    if column.dtype == (dtype := encoding.dtype) and encoding.is_decoded:
        return column
    numbers = [None if value is None else _parse_decimal(value, encoding) for value in column.to_list()]
    if not isinstance(dtype, pl.Decimal):
        texts = pl.Series([None if number is None else f"{number:f}" for number in numbers], dtype=pl.String)
        return texts if dtype == pl.String else convert_declared_values(texts, dtype, ".")
    factor, limit = 10**dtype.scale, 10 ** (dtype.precision or MAX_DECIMAL_PRECISION)
    scaled = [None if number is None else Fraction(number) * factor for number in numbers]
    unscaled = [int(n) if n is not None and n.is_integer() and abs(n) < limit else None for n in scaled]
    return scale_integers(pl.Series(unscaled, dtype=pl.Int128), dtype.precision or MAX_DECIMAL_PRECISION, dtype.scale)


def _parse_decimal(value: Any, encoding: Encoding) -> Decimal | None:
    """Return None for an invalid value, and for text such as "1234" if it could be Base64 as well as a number."""
    candidates = []
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        candidates += [] if encoding.is_decoded else [_decode_unscaled_value(value, encoding)]
    if not (candidates and encoding.scale is not None):
        candidates.append(str(value))
    numbers = []
    for text in candidates:
        with suppress(ArithmeticError):
            numbers += [number] if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 1000 else []
    return numbers[0] if len(numbers) == 1 else None


def _decode_unscaled_value(value: Any, encoding: Encoding) -> str:
    """Return the text of a decimal that is encoded as bytes, or as a struct of its `scale` and those bytes."""
    value = json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    scale = encoding.dtype.scale if encoding.scale is None else encoding.scale
    data, scale = (value["value"], int(value["scale"])) if isinstance(value, dict) else (value, scale)
    if not (data := base64.b64decode(data, validate=True) if isinstance(data, str) else memoryview(data)):
        raise ValueError(value)
    return f"{int.from_bytes(data, signed=True)}e{-scale}"
