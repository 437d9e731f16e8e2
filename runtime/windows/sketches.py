"""The sketch of `ApproxCountDistinct`: a set of codes, as in probabilistic counting with stochastic averaging.

A value's code is one of 4,096 registers and a geometrically distributed rank. The estimate is the count of values for
which the observed number of distinct codes is the expected one. Its standard error is about 1%. Codes are stored.
"""

from functools import cache
from typing import Any

import numpy as np
import polars as pl

from tidegate.state.key_groups import compute_key_hashes

_REGISTER_BITS = 12
_RANK_COUNT = 32


def compute_sketch_codes(values: pl.Series | list[Any]) -> pl.Series:
    """Return each value's code, or null for null."""
    is_list = isinstance(values, list)
    hashes = compute_key_hashes(values if isinstance(values, list) else values.to_frame()).copy()
    hashes += np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64.
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(multiplier)
    ranks = pl.Series(hashes | np.uint64(1 << _RANK_COUNT - 1)).bitwise_trailing_zeros().cast(pl.Int64)
    codes = ranks * (1 << _REGISTER_BITS) + pl.Series(hashes >> np.uint64(64 - _REGISTER_BITS)).cast(pl.Int64)
    is_present = (
        pl.Series([v is not None for v in values], dtype=pl.Boolean) if is_list else pl.Series(values).is_not_null()
    )
    return pl.select(pl.when(is_present).then(codes)).to_series()


@cache
def get_estimates() -> pl.Series:
    """Return the estimate for each number of distinct codes."""
    register_count = 1 << _REGISTER_BITS
    value_counts = np.concatenate(([0.0], np.geomspace(1, 1e13, 4000)))
    probabilities = 0.5 ** np.arange(1, _RANK_COUNT + 1) / register_count
    code_counts = -register_count * np.expm1(np.outer(value_counts, np.log1p(-probabilities))).sum(axis=1)
    estimates = np.interp(np.arange(register_count * _RANK_COUNT + 1), code_counts, value_counts)
    return pl.Series(np.rint(estimates).astype(np.int64))
