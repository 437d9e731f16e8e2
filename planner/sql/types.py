"""SQL types are Polars types. `pl.Null` is the type of the literal NULL."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.runtime.values.dtypes import unify_dtypes

MAX_PRECISION = 38
UNKNOWN = pl.Unknown()  # The type of a column that is known only at run time.
MONTH_INTERVAL = pl.Struct({"interval_months": pl.Int32})
DAY_INTERVAL = pl.Duration("ms")
TIMESTAMP = pl.Datetime("ms")
TIMESTAMP_LTZ = pl.Datetime("ms", "UTC")

# The first name of a type is the one that messages use.
SIMPLE_TYPES: dict[str, pl.DataType] = {
    "BOOLEAN": pl.Boolean(),
    "TINYINT": pl.Int8(),
    "SMALLINT": pl.Int16(),
    "BIGINT": pl.Int64(),
    **dict.fromkeys(("FLOAT", "REAL"), pl.Float32()),
    "DOUBLE": pl.Float64(),
    "DATE": pl.Date(),
    "TIME": pl.Time(),
    **dict.fromkeys(("INT", "INTEGER"), pl.Int32()),
    **dict.fromkeys(("STRING", "VARCHAR", "CHAR"), pl.String()),
    **dict.fromkeys(("BYTES", "VARBINARY", "BINARY"), pl.Binary()),
}
FRACTION_DIGITS = {"ms": 3, "us": 6, "ns": 9}
_INTEGER_PRECISIONS: dict[pl.DataType, int] = {pl.Int8(): 3, pl.Int16(): 5, pl.Int32(): 10, pl.Int64(): 19}


def format_type(dtype: Any) -> str:
    """Return the SQL name of `dtype`.

    >>> format_type(pl.List(pl.Struct({"at": pl.Datetime("ms", "UTC"), "n": pl.Int32})))
    'ARRAY<ROW<at TIMESTAMP_LTZ(3), n INT>>'
    """
    match dtype:
        case pl.Decimal():
            return f"DECIMAL({dtype.precision}, {dtype.scale})"
        case pl.Datetime():
            return f"TIMESTAMP{'_LTZ' if dtype.time_zone else ''}({FRACTION_DIGITS[dtype.time_unit]})"
        case pl.Duration():
            return "INTERVAL DAY TO SECOND"
        case pl.List():
            return f"ARRAY<{format_type(dtype.inner)}>"
        case pl.Map():
            return f"MAP<{format_type(dtype.key)}, {format_type(dtype.value)}>"
        case pl.Struct() if dtype == MONTH_INTERVAL:
            return "INTERVAL YEAR TO MONTH"
        case pl.Struct():
            return f"ROW<{', '.join(f'{field.name} {format_type(field.dtype)}' for field in dtype.fields)}>"
    return next((name for name, other in SIMPLE_TYPES.items() if other == dtype), str(dtype).upper())


def normalize_type(dtype: Any) -> pl.DataType:
    """Return the SQL type that a stream's column of `dtype` is read as."""
    match dtype := dtype() if isinstance(dtype, type) else dtype:
        case pl.Null():
            return UNKNOWN
        case pl.Categorical() | pl.Enum():
            return pl.String()
        case pl.UInt8() | pl.UInt16() | pl.UInt32():
            return pl.Int64()
        case pl.UInt64() | pl.Int128():
            return pl.Decimal(MAX_PRECISION, 0)
        case pl.Array():
            return pl.List(dtype.inner)
    return dtype  # type: ignore[no-any-return]


def is_unknown(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Unknown)


def is_untyped(dtype: pl.DataType) -> bool:
    """Return whether a value of `dtype` is accepted in the place of any type."""
    return isinstance(dtype, pl.Unknown | pl.Null)


def to_decimal_type(dtype: pl.DataType) -> pl.Decimal:
    """Return the narrowest DECIMAL that holds every value of an integer or DECIMAL type."""
    return dtype if isinstance(dtype, pl.Decimal) else pl.Decimal(_INTEGER_PRECISIONS.get(dtype, MAX_PRECISION), 0)


def build_decimal_type(integer_digits: int, scale: int) -> pl.Decimal:
    """As in Flink, a result with too many digits loses fractional digits first, but keeps six."""
    if integer_digits + scale <= MAX_PRECISION:
        return pl.Decimal(max(integer_digits + scale, 1), scale)
    return pl.Decimal(MAX_PRECISION, max(MAX_PRECISION - integer_digits, min(scale, 6)))


def count_integer_digits(dtype: pl.Decimal) -> int:
    return (dtype.precision or MAX_PRECISION) - dtype.scale


def find_common_type(dtypes: Iterable[pl.DataType]) -> pl.DataType:
    """Return the type to which all of `dtypes` convert implicitly, or raise `SqlError`."""
    initial_type: pl.DataType = pl.Null()
    return reduce(_unify_types, dtypes, initial_type)


def _unify_types(left: pl.DataType, right: pl.DataType) -> pl.DataType:
    if is_unknown(left) or is_unknown(right):
        return UNKNOWN
    if left != right and left.is_numeric() and right.is_numeric():
        if left.is_float() or right.is_float():
            return pl.Float64()
        if left.is_decimal() or right.is_decimal():
            decimals = to_decimal_type(left), to_decimal_type(right)
            scale = max(decimal.scale for decimal in decimals)
            return pl.Decimal(min(max(map(count_integer_digits, decimals)) + scale, MAX_PRECISION), scale)
    for first, second in (left, right), (right, left):
        match first, second:
            case pl.Datetime(), pl.Date():
                return first
            case pl.Datetime(time_zone=str(zone)), pl.Datetime(time_zone=None):
                return _unify_types(first, pl.Datetime(second.time_unit, zone))
            case pl.Struct(), pl.Struct() if len(first.fields) == len(second.fields):
                pairs = zip(first.fields, second.fields)
                return pl.Struct({a.name: find_common_type([a.dtype, b.dtype]) for a, b in pairs})  # type: ignore[list-item]
    if (dtype := unify_dtypes(left, right)) is None:
        raise SqlError(f"The types {format_type(left)} and {format_type(right)} do not match. CAST one to the other.")
    return dtype
