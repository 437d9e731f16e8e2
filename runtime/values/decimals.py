"""Builds decimals from their unscaled integers, as binary formats store them."""

from decimal import Decimal

import polars as pl

from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION


def scale_integers(unscaled: pl.Series, precision: int, scale: int) -> pl.Series:
    """Return `unscaled / 10**scale`. Each integer must have at most `precision` digits.

    >>> scale_integers(pl.Series([-1999, None]), 10, 2).to_list()
    [Decimal('-19.99'), None]
    """
    unit = pl.Series([Decimal(f"1e-{scale}")], dtype=pl.Decimal(MAX_DECIMAL_PRECISION, scale))
    return (unscaled.cast(pl.Decimal(MAX_DECIMAL_PRECISION, 0)) * unit).cast(pl.Decimal(precision, scale))
