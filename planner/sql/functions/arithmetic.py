"""Arithmetic operators and numeric functions. An overflow is an error."""

import math
import operator
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.sql.casts import cast_value, round_decimal, unify_values
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.functions.registry import ANY, DOUBLE, INTEGER, NUMBER, define_expression, define_function
from tidegate.planner.sql.functions.temporal import add_interval, truncate_time
from tidegate.planner.sql.types import (
    MAX_PRECISION,
    MONTH_INTERVAL,
    build_decimal_type,
    count_integer_digits,
    find_common_type,
    is_unknown,
    to_decimal_type,
)
from tidegate.planner.sql.values import Value, build_constant
from tidegate.runtime.checked_arithmetic import DIVISION_BY_ZERO, OPERATORS, apply_checked
from tidegate.runtime.scalar_calls import EVERY_ROW, call_python, raise_where

_GUARD_DIGITS = 6  # A quotient has these extra digits before it is rounded, because Polars rounds ties to even.


def _is_interval(value: Value) -> bool:
    return isinstance(value.dtype, pl.Duration) or value.dtype == MONTH_INTERVAL


def _coerce_numbers(symbol: str, left: Value, right: Value) -> tuple[Value, Value, pl.DataType]:
    left, right = (NUMBER.coerce_value(value, f"An operand of {symbol}") for value in (left, right))
    return left, right, find_common_type([left.dtype, right.dtype])


def _apply_in_common_type(apply: Callable[[pl.Expr, pl.Expr], pl.Expr], left: Value, right: Value) -> pl.Expr:
    return apply(*(value.expression for value in unify_values([left, right])))


def _may_overflow(*operands: Value) -> bool:
    return all(operand.dtype.is_integer() or is_unknown(operand.dtype) for operand in operands)


def _has_text(*operands: Value) -> bool:
    """Text in the place of a time is cast to a TIMESTAMP, which can fail."""
    return any(operand.dtype == pl.String and not operand.is_constant for operand in operands)


def _may_fail(*operands: Value) -> bool:
    return _may_overflow(*operands) or _has_text(*operands)


def _apply_to_numbers(symbol: str, left: Value, right: Value) -> pl.Expr:
    left, right = unify_values([left, right])
    unchecked: pl.Expr = OPERATORS[symbol](left.expression, right.expression)
    if not _may_overflow(left, right):
        return unchecked
    dtype = pl.dtype_of(unchecked) if is_unknown(left.dtype) or is_unknown(right.dtype) else left.dtype
    return apply_checked(symbol, left.expression, right.expression, dtype)


def _widen_decimal(value: Value, scale: int) -> pl.Expr:
    return value.expression.cast(pl.Decimal(MAX_PRECISION, min(scale, MAX_PRECISION)))


def _build_sum(symbol: str, left: Value, right: Value) -> pl.Expr:
    apply = OPERATORS[symbol]
    if _is_interval(left) and symbol == "+" and not _is_interval(right):
        left, right = right, left
    if _is_interval(right) and not _is_interval(left):
        return add_interval(left, right, 1 if symbol == "+" else -1)
    if isinstance(left.dtype, pl.Duration):
        return _apply_in_common_type(apply, left, right)
    if left.dtype.is_temporal():
        raise SqlError(f"{symbol} on a date or time takes an INTERVAL. TIMESTAMPDIFF subtracts two timestamps.")
    left, right, dtype = _coerce_numbers(symbol, left, right)
    if not isinstance(dtype, pl.Decimal):
        return _apply_to_numbers(symbol, left, right)
    result_type = build_decimal_type(count_integer_digits(dtype) + 1, dtype.scale)
    return round_decimal(apply(_widen_decimal(left, dtype.scale), _widen_decimal(right, dtype.scale)), result_type)


define_function("+", ANY, ANY, can_raise=_may_fail)(partial(_build_sum, "+"))
define_function("-", ANY, ANY, can_raise=_may_fail)(partial(_build_sum, "-"))


@define_function("NEGATE", ANY, can_raise=_may_overflow)
def _build_negation(value: Value) -> pl.Expr:
    if value.dtype == MONTH_INTERVAL:
        return pl.struct(-value.expression.struct[0])
    if _may_overflow(value):
        return _apply_to_numbers("*", build_constant(-1, pl.Int8), value)
    return -(value if _is_interval(value) else NUMBER.coerce_value(value, "The operand of -")).expression


@define_function("*", ANY, ANY, can_raise=_may_overflow)
def _build_product(left: Value, right: Value) -> pl.Expr:
    for interval, factor in (left, right), (right, left):
        if _is_interval(interval):
            count = INTEGER.coerce_value(factor, "The factor of an INTERVAL").expression
            if interval.dtype == MONTH_INTERVAL:
                return pl.struct((interval.expression.struct[0] * count).cast(pl.Int32))
            return interval.expression * count
    left, right, dtype = _coerce_numbers("*", left, right)
    if not isinstance(dtype, pl.Decimal):
        return _apply_to_numbers("*", left, right)
    first, second = to_decimal_type(left.dtype), to_decimal_type(right.dtype)
    scale = first.scale + second.scale
    result_type = build_decimal_type(count_integer_digits(first) + count_integer_digits(second) + 1, scale)
    exact_scale = min(scale, result_type.scale + _GUARD_DIGITS)
    # A product has the larger scale of its factors, and is faster if one of them has the scale 0.
    left_scale = max(exact_scale, first.scale) if second.scale < exact_scale else first.scale
    product = _widen_decimal(left, left_scale) * _widen_decimal(right, second.scale)
    return product.cast(result_type) if scale == result_type.scale else round_decimal(product, result_type)


def _may_divide_by_zero(dividend: Value, divisor: Value) -> bool:
    return not (dividend.dtype.is_float() or divisor.dtype.is_float() or (divisor.is_constant and divisor.constant))


def _check_divisor(dividend: Value, divisor: Value) -> pl.Expr:
    if not _may_divide_by_zero(dividend, divisor):
        return divisor.expression
    return raise_where(divisor.expression == 0, dividend.expression, DIVISION_BY_ZERO, divisor.expression)


def divide_decimals(dividend: Value, divisor: pl.Expr, result_type: pl.Decimal) -> pl.Expr:
    scale = max(result_type.scale + _GUARD_DIGITS, to_decimal_type(dividend.dtype).scale)
    return round_decimal(_widen_decimal(dividend, scale) / divisor, result_type)


@define_function("/", NUMBER, NUMBER, can_raise=_may_divide_by_zero)
def _build_quotient(left: Value, right: Value) -> pl.Expr:
    dtype = find_common_type([left.dtype, right.dtype])
    if left.dtype.is_float() or right.dtype.is_float():
        return _apply_in_common_type(operator.truediv, left, right)
    if is_unknown(dtype):
        raise SqlError("/ truncates only integers, and an operand's type is unknown before the job runs. CAST it.")
    if dtype.is_integer():
        left, right = unify_values([left, right])
        return apply_checked("/", left.expression, right.expression, dtype)
    first, second = to_decimal_type(left.dtype), to_decimal_type(right.dtype)
    scale = max(6, first.scale + (second.precision or MAX_PRECISION) + 1)
    result_type = build_decimal_type(count_integer_digits(first) + second.scale, scale)
    return divide_decimals(left, _check_divisor(left, right), result_type)


@define_function("MOD", NUMBER, NUMBER, can_raise=_may_divide_by_zero)
def _build_remainder(left: Value, right: Value) -> pl.Expr:
    """The result has the sign of the dividend."""
    left, right = unify_values([left, right])
    if left.dtype.is_integer() and right.dtype.is_integer():
        return apply_checked("%", left.expression, right.expression, left.dtype)
    dividend, divisor = left.expression, _check_divisor(left, right).abs()
    remainder = pl.when(dividend < 0).then(-(-dividend % divisor)).otherwise(dividend % divisor)
    return remainder.cast(left.dtype) if left.dtype.is_decimal() else remainder


def _round_to_integer(is_ceiling: bool, value: Value, unit: Value | None = None) -> pl.Expr:
    if unit is not None:
        return truncate_time(value, unit.get_constant("The time unit"), is_ceiling)
    value = NUMBER.coerce_value(value, "The argument of FLOOR or CEIL without TO")
    rounded = value.expression.ceil() if is_ceiling else value.expression.floor()
    return rounded.cast(pl.Decimal(value.dtype.precision, 0)) if isinstance(value.dtype, pl.Decimal) else rounded


define_function("FLOOR", ANY, ANY, optional=1, can_raise=_has_text)(partial(_round_to_integer, False))
define_function("CEIL, CEILING", ANY, ANY, optional=1, can_raise=_has_text)(partial(_round_to_integer, True))


def _round_to_digits(apply: Callable[[pl.Expr, int], pl.Expr], value: Value, digits: Value | None = None) -> pl.Expr:
    digit_count = digits.get_constant("The number of digits") if digits else 0
    if abs(digit_count) > 18:
        raise SqlError(f"The number of digits must be from -18 to 18, not {digit_count}.")
    dtype: Any = value.dtype
    if dtype.is_decimal() and digit_count < dtype.scale:
        dtype = build_decimal_type(count_integer_digits(dtype) + 1, max(digit_count, 0))
    if digit_count >= 0:
        rounded = value.expression if dtype.is_integer() else apply(value.expression, digit_count)
    else:
        exact = value.expression if dtype.is_float() else _widen_decimal(value, 18)
        rounded = apply(exact / 10**-digit_count, 0) * 10**-digit_count
    return rounded if is_unknown(dtype) else rounded.cast(dtype)


def _round_half_up(number: pl.Expr, digit_count: int, *, is_float: bool) -> pl.Expr:
    """As in Flink, a float is rounded as its shortest decimal form is, so 2.675 gives 2.68."""
    if not is_float:
        return number.round(digit_count, mode="half_away_from_zero")
    magnitude, factor = number.abs().cast(pl.Float64), 10**digit_count
    lower = (magnitude * factor).floor()
    divisor = pl.repeat(float(factor), pl.len())  # Polars would multiply by the inexact inverse of a literal.
    rounded = (lower + (magnitude >= (lower + 0.5) / divisor)) / divisor
    return pl.when(lower < 2**52).then(rounded * number.sign()).otherwise(number)


@define_function("ROUND", NUMBER, INTEGER, optional=1)
def _round_number(value: Value, digits: Value | None = None) -> pl.Expr:
    return _round_to_digits(partial(_round_half_up, is_float=value.dtype.is_float()), value, digits)


define_function("TRUNCATE", NUMBER, INTEGER, optional=1)(partial(_round_to_digits, pl.Expr.truncate))


@define_function("LOG", DOUBLE, DOUBLE, optional=1)
def _build_logarithm(first: Value, second: Value | None = None) -> pl.Expr:
    return first.expression.log() if second is None else second.expression.log() / first.expression.log()


@define_function("RAND", is_volatile=True)
def _build_random() -> pl.Expr:
    return call_per_row(lambda: random.random(), pl.Float64())


@define_function("RAND_INTEGER", INTEGER, is_volatile=True)
def _build_random_integer(bound: Value) -> pl.Expr:
    return (_build_random() * cast_value(bound, pl.Float64()).expression).cast(pl.Int32)


def call_per_row(function: Callable[[], Any], dtype: pl.DataType) -> pl.Expr:
    return call_python(function, [], dtype, condition=EVERY_ROW)


@define_function("ABS", NUMBER, can_raise=lambda value: value.dtype.is_integer())
def _build_absolute_value(value: Value) -> pl.Expr:
    number = value.expression
    return apply_checked("*", number.sign(), number, value.dtype) if value.dtype.is_integer() else number.abs()


define_expression("SIGN", pl.Expr.sign, NUMBER)
define_expression("POWER, POW", pl.Expr.pow, DOUBLE, DOUBLE)
define_expression("ATAN2", pl.arctan2, DOUBLE, DOUBLE)
define_expression("LOG2", lambda value: value.log(2), DOUBLE)
define_expression("PI", lambda: pl.lit(math.pi, pl.Float64))
define_expression("E", lambda: pl.lit(math.e, pl.Float64))
for _name in "SQRT", "EXP", "LOG10", "SIN", "COS", "TAN", "COT", "SINH", "COSH", "TANH", "DEGREES", "RADIANS":
    define_expression(_name, getattr(pl.Expr, _name.lower()), DOUBLE)
for _name, _method in {"LN": "log", "ASIN": "arcsin", "ACOS": "arccos", "ATAN": "arctan"}.items():
    define_expression(_name, getattr(pl.Expr, _method), DOUBLE)
