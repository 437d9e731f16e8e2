"""CAST, TRY_CAST and implicit conversions, with Flink's results, except that an overflow is an error."""

from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.types import (
    FRACTION_DIGITS,
    MAX_PRECISION,
    count_integer_digits,
    find_common_type,
    format_type,
    is_unknown,
    is_untyped,
    to_decimal_type,
)
from tidegate.planner.sql.values import Function, Value
from tidegate.runtime.scalar_calls import call_python, raise_where

_BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


def cast_value(value: Value, dtype: pl.DataType, *, is_strict: bool = True) -> Value:
    """Convert `value` to `dtype`. Invalid text or a number out of range raises if `is_strict`, or else is NULL."""
    if value.dtype == dtype or is_unknown(dtype):
        return value
    name = f"{'' if is_strict else 'TRY_'}CAST AS {format_type(dtype)}"
    can_raise = is_strict and _may_fail(value.dtype, dtype)
    return Function(name, partial(_build_cast, dtype, is_strict), result_type=dtype, can_raise=can_raise)(value)


def unify_values(values: Sequence[Value]) -> list[Value]:
    """Convert `values` to their common type. As in Flink, text converts implicitly to a date or time."""
    dtypes = [value.dtype for value in values]
    if any(dtype.is_temporal() for dtype in dtypes):
        dtypes = [dtype for dtype in dtypes if dtype != pl.String]
    common_type = find_common_type(dtypes)
    return [cast_value(value, common_type) for value in values]


def round_decimal(expression: pl.Expr, dtype: pl.Decimal, *, is_strict: bool = True) -> pl.Expr:
    """Round ties away from zero. A value with too many digits raises if `is_strict`, or else is NULL."""
    return expression.round(dtype.scale, mode="half_away_from_zero").cast(dtype, strict=is_strict)


def _may_fail(source: pl.DataType, target: pl.DataType) -> bool:
    if source.is_numeric() and (target.is_integer() or target.is_decimal()):
        if source.is_float():
            return True
        old, new = to_decimal_type(source), to_decimal_type(target)
        may_carry = new.scale < old.scale or (source.is_decimal() and target.is_integer())
        return count_integer_digits(old) + may_carry > count_integer_digits(new)
    return source == pl.String or is_unknown(source) or source.is_nested()


def _build_cast(target: pl.DataType, is_strict: bool, value: Value) -> pl.Expr:
    source, expression = value.dtype, value.expression
    if is_untyped(source):
        return expression.cast(target, strict=is_strict)
    converted = _parse_text(expression, target) if source == pl.String else None
    if converted is None and (converted := _convert_value(expression, source, target)) is None:
        hint = ""
        if source.is_numeric() and isinstance(target, pl.Datetime):
            hint = " Use TO_TIMESTAMP_LTZ(number, 0) for seconds, or TO_TIMESTAMP_LTZ(number, 3) for milliseconds."
        raise SqlError(f"{format_type(source)} cannot be cast to {format_type(target)}.{hint}")
    if not is_strict or source.is_nested() or not _may_fail(source, target):
        return converted
    message = f"Cannot CAST {{!r}} to {format_type(target)}. TRY_CAST returns NULL for such a value."
    subject = pl.when(converted.is_null()).then(expression).cast(pl.String)
    return raise_where(pl.lit(True), subject, message, converted)


def _convert_value(expression: pl.Expr, source: Any, target: Any) -> pl.Expr | None:
    match source, target:
        case _ if source == target or source == pl.Null:
            return expression.cast(target)
        case _, pl.String():
            return _format_value(expression, source)
        case pl.Decimal(), pl.Decimal() if target.scale < source.scale:
            return round_decimal(expression, target, is_strict=False)
        case _, pl.Decimal() if source.is_float():
            return _parse_text(expression.cast(pl.String), target)  # Rounds the shortest decimal form, as Java does.
        case _, pl.Decimal() if source.is_numeric():
            return expression.cast(target, strict=False)
        case pl.Decimal(), _ if target.is_integer():
            return expression.truncate(0).cast(target, strict=False)
        case _ if source.is_numeric() and target.is_integer():
            return expression.cast(target, strict=False)
        case _ if (source.is_numeric() or source == pl.Boolean) and target.is_numeric():
            return expression.cast(pl.Int8).cast(target) if source == pl.Boolean else expression.cast(target)
        case _, pl.Boolean() if source.is_numeric():
            return expression != 0
        case pl.Datetime(), pl.Datetime():
            if source.time_zone and target.time_zone:
                return expression.dt.convert_time_zone(target.time_zone).dt.cast_time_unit(target.time_unit)
            return expression.dt.replace_time_zone(target.time_zone).dt.cast_time_unit(target.time_unit)
        case pl.Datetime(), pl.Date():
            return expression.dt.date()
        case pl.Datetime(), pl.Time():
            return expression.dt.time()
        case pl.Date(), pl.Datetime():
            return expression.cast(pl.Datetime(target.time_unit)).dt.replace_time_zone(target.time_zone)
        case (pl.Duration(), pl.Duration()) | (pl.String(), pl.Binary()) | (pl.Map(), pl.Map()):
            return expression.cast(target)
        case pl.List(), pl.List():
            element = _convert_nested(pl.element(), source.inner, target.inner)
            return expression.list.eval(element)
        case pl.Struct(), pl.Struct() if len(source.fields) == len(target.fields):
            fields = [
                _convert_nested(expression.struct[index], old.dtype, new.dtype).alias(new.name)
                for index, (old, new) in enumerate(zip(source.fields, target.fields))
            ]
            return pl.when(expression.is_not_null()).then(pl.struct(fields))
    return None


def _convert_nested(expression: pl.Expr, source: Any, target: Any) -> pl.Expr:
    return expression if source == target else _build_cast(target, True, Value(expression, source, ""))


def _parse_text(text: pl.Expr, target: Any) -> pl.Expr | None:
    """Return an expression that is NULL for invalid text, or None if text cannot be parsed as `target`."""
    text = text.str.strip_chars()
    match target:
        case _ if target.is_integer():
            return text.str.replace(r"^([+-]?\d+)\.\d*$", "${1}").cast(target, strict=False)
        case _ if target.is_float():
            return text.cast(target, strict=False)
        case pl.Decimal():
            # Digits beyond the next one cannot change a rounding away from zero, but Polars would round them first.
            scale = min(target.scale + 1, MAX_PRECISION)
            truncated = text.str.replace(rf"^([+-]?\d*\.\d{{{scale}}})\d+$", "${1}")
            wide = truncated.cast(pl.Decimal(MAX_PRECISION, scale), strict=False)
            return pl.coalesce(round_decimal(wide, target, is_strict=False), text.cast(target, strict=False))
        case pl.Boolean():
            return text.str.to_lowercase().replace_strict(_BOOLEAN_WORDS, default=None, return_dtype=pl.Boolean)
        case pl.Date():
            return text.str.replace("[ T].*", "").str.to_date("%Y-%m-%d", strict=False)
        case pl.Time():
            return pl.coalesce(text.str.to_time(pattern, strict=False) for pattern in ("%H:%M:%S%.f", "%H:%M"))
        case pl.Datetime():
            text = text.str.replace("T", " ", literal=True)
            parsed = pl.coalesce(
                text.str.to_datetime(pattern, time_unit=target.time_unit, strict=False)
                for pattern in ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M", "%Y-%m-%d")
            )
            return parsed.dt.replace_time_zone(target.time_zone)
    return None


def _format_value(expression: pl.Expr, source: Any) -> pl.Expr | None:
    match source:
        case pl.Boolean():
            return expression.cast(pl.String).str.to_uppercase()
        case pl.Datetime():
            text = expression.dt.to_string(f"%Y-%m-%d %H:%M:%S%.{FRACTION_DIGITS[source.time_unit]}f")
            return text if source.time_unit == "ms" else text.str.replace(r"(\.\d{3}(\d{3})??)(000)+$", "${1}")
        case _ if source.is_float():
            text = expression.cast(pl.String)
            is_plain = expression.abs().is_between(1e-3, 1e7, closed="left") | (expression == 0)
            scientific = call_python(_format_scientific, [pl.when(~is_plain).then(text)], pl.String())
            return pl.when(is_plain).then(text).otherwise(scientific)
        case _ if source.is_numeric() or source in (pl.Date, pl.Time, pl.Binary):
            return expression.cast(pl.String)
        case pl.List():
            return pl.format("[{}]", expression.list.eval(_format_member(pl.element(), source.inner)).list.join(", "))
        case pl.Map():
            key, value = pl.element().struct[0], pl.element().struct[1]
            entry = _format_member(key, source.key) + "=" + _format_member(value, source.value)
            return "{" + expression.map.entries().list.eval(entry).list.join(", ") + "}"
        case pl.Struct():
            fields = [_format_member(expression.struct.field(field.name), field.dtype) for field in source.fields]
            return pl.when(expression.is_not_null()).then(pl.format("({})", pl.concat_str(fields, separator=", ")))
    return None


def _format_member(expression: pl.Expr, source: Any) -> pl.Expr:
    return _convert_nested(expression, source, pl.String()).fill_null("NULL")


def _format_scientific(text: str) -> str:
    """Return a float in the notation of Java's `Double.toString`.

    >>> [_format_scientific(text) for text in ("12500000.0", "-1e-5", "inf")]
    ['1.25E7', '-1.0E-5', 'Infinity']
    """
    if not (number := Decimal(text)).is_finite():
        return str(number)
    mantissa, _, exponent = f"{number.normalize():E}".partition("E")
    return f"{mantissa if '.' in mantissa else mantissa + '.0'}E{int(exponent)}"
