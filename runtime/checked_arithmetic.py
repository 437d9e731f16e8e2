"""Arithmetic on columns that raises on an integer overflow, where Polars wraps. Division truncates toward zero."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import polars as pl

from tidegate.runtime.errors import DataError

DIVISION_BY_ZERO = "Division by zero, with the dividend {}. NULLIF(divisor, 0) gives NULL for such a row."
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def apply_checked(symbol: str, left: pl.Expr, right: pl.Expr, dtype: pl.DataType | pl.DataTypeExpr) -> pl.Expr:
    """`symbol` is one of `OPERATORS`, or for two integers of the type `dtype` also "/" or "%".

    >>> pl.select(apply_checked("/", pl.lit(-7, pl.Int8), pl.lit(2, pl.Int8), pl.Int8())).item()
    -3
    """
    apply = _apply_operator if symbol in OPERATORS else _divide_integers
    return pl.map_batches([left, right], partial(apply, symbol), dtype, is_elementwise=True)


def _apply_operator(symbol: str, operands: Sequence[pl.Series]) -> pl.Series:
    apply, (left, right) = OPERATORS[symbol], operands
    result: pl.Series = apply(left, right)
    if not result.dtype.is_integer() or result.null_count() == len(result):
        return result
    # The extreme results are among those of the operands' extremes, so most batches need no test of each row.
    extremes = [apply(*pair) for pair in product((left.min(), left.max()), (right.min(), right.max()))]
    if pl.Series(extremes, dtype=result.dtype, strict=False).has_nulls():
        _check_overflow(symbol, left, right, apply(left.cast(pl.Int128), right.cast(pl.Int128)) != result)
    return result


def _divide_integers(symbol: str, operands: Sequence[pl.Series]) -> pl.Series:
    dividend, divisor = operands
    if (dividend >= 0).all() and (divisor > 0).all():
        return dividend // divisor if symbol == "/" else dividend % divisor
    if (is_invalid := (divisor == 0) & dividend.is_not_null()).any():
        raise DataError(DIVISION_BY_ZERO.format(_get_first_match(dividend, is_invalid)))
    remainder = dividend % divisor  # Polars rounds toward negative infinity.
    correction = ((remainder != 0) & ((dividend < 0) != (divisor < 0))).cast(dividend.dtype)
    if symbol == "%":
        return remainder - correction * divisor
    quotient = dividend // divisor + correction
    _check_overflow(symbol, dividend, divisor, (dividend < 0) & (divisor < 0) & (quotient < 0))
    return quotient


def _check_overflow(symbol: str, left: pl.Series, right: pl.Series, has_overflow: pl.Series) -> None:
    if has_overflow.any():
        raise DataError(
            f"Integer overflow in {_get_first_match(left, has_overflow)} {symbol} "
            f"{_get_first_match(right, has_overflow)}. CAST an operand to a wider type: BIGINT or DECIMAL(38, 0)."
        )


def _get_first_match(values: pl.Series, mask: pl.Series) -> Any:
    """A constant operand has one element."""
    return values[0 if len(values) == 1 else mask.arg_true()[0]]
