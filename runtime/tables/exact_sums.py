"""Float sums without rounding, so that deleting a value restores the earlier sum exactly.

A float is split into signed 28-bit digits at fixed binary exponents. Each exponent has an integer column, and only the
exponents that occur have one. Infinite values are counted in two more columns.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidegate.runtime.batch import IntArray

type FloatArray = NDArray[np.float64]
type Digits = Mapping[str, IntArray]  # By exponent, or by "inf" and "-inf".

_DIGIT_BITS = 28
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}


def split_floats(values: FloatArray) -> dict[str, IntArray]:
    """
    >>> {exponent: digits.tolist() for exponent, digits in split_floats(np.array([-2.5, 2.0**28])).items()}
    {'0': [-2, 0], '28': [0, 1], '-28': [-134217728, 0]}
    """
    digits = {"0": np.zeros(len(values), np.int64)}
    if (is_infinite := np.isinf(values)).any():
        digits |= {name: (values == infinity).astype(np.int64) for name, infinity in _INFINITIES.items()}
        values = np.where(is_infinite, 0.0, values)
    while largest := np.abs(values).max(initial=0.0):
        exponent = (math.frexp(largest)[1] - 1) // _DIGIT_BITS * _DIGIT_BITS
        digit = np.trunc(np.ldexp(values, -exponent))
        digits[str(exponent)], values = digit.astype(np.int64), values - np.ldexp(digit, exponent)
    return digits


def split_squares(values: FloatArray) -> dict[str, IntArray]:
    """Return the digits of each value's square, as the sum of three products that are exact in floating point."""
    with np.errstate(all="ignore"):
        scaled = values * (2.0**27 + 1)
        high = scaled - (scaled - values)
        low = values - high
        products = [high * high, 2 * high * low, low * low]
    digits: dict[str, IntArray] = {}
    for product in products:
        for name, digit in split_floats(np.where(np.isfinite(product), product, np.inf)).items():
            digits[name] = digits.get(name, 0) + digit
    return digits


def round_digits(digits: Digits, initial: FloatArray) -> FloatArray:
    """Return `initial` plus `digits`. The largest are added first, so that those which cancel lose no precision."""
    totals = initial
    with np.errstate(all="ignore"):
        for exponent in sorted(map(int, digits.keys() - _INFINITIES.keys()), reverse=True):
            totals = totals + np.ldexp(digits[str(exponent)].astype(np.float64), exponent)
        for name in digits.keys() & _INFINITIES.keys():
            totals = totals + np.where(digits[name] > 0, _INFINITIES[name], 0.0)
    return totals


def compute_variances(sums: Digits, squares: Digits, counts: IntArray, ddof: int) -> list[float | None]:
    """Evaluate (nΣx² - (Σx)²) / (n(n - ddof)) on Python integers, because the difference cancels in floats."""
    scale = -min(0, *map(int, (sums.keys() | squares.keys()) - _INFINITIES.keys()), 0)

    def sum_digits(digits: Digits) -> Any:
        return sum(digits[name].astype(object) << int(name) + scale for name in digits.keys() - _INFINITIES.keys())

    numerators = (counts.astype(object) * sum_digits(squares) << scale) - sum_digits(sums) ** 2
    is_infinite = squares.get("inf", np.zeros_like(counts)) > 0
    return [
        None if count <= ddof else math.nan if infinite else max(numerator, 0) / (count * (count - ddof) << 2 * scale)
        for numerator, count, infinite in zip(numerators, counts.tolist(), is_infinite.tolist())
    ]
