"""Strings pass between Polars and native memory unchanged."""

import random

import polars as pl

from tidegate.compiler.arrow_strings import BorrowedStrings, build_series


def test_strings_survive_a_round_trip():
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab\0é😀", k=rng.choice([0, 1, 2, 4, 7, 12, 13, 300]))) for _ in range(20_000)]
    series = pl.concat([pl.Series(texts[:5000]), pl.Series(texts[5000:])])
    for part in series, series.rechunk()[7000:9000], series[::3], series[:0], series.cast(pl.Binary):
        strings = BorrowedStrings(part)
        copy = build_series(strings.addresses, strings.byte_counts, part.dtype)
        del strings
        assert copy.dtype == part.dtype
        assert (copy == part).all()  # It compares short strings as 16 bytes, so the padding must be zeros.
        assert copy.to_list() == part.to_list()
