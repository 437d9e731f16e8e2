"""Sorting and searching by several integer columns, which are packed into one word where they fit."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask

_MAX_CODE = 1 << 62


def argsort_columns(columns: Sequence[IntArray]) -> IntArray:
    """Return the indices that sort stably by `columns`, of which the first is the most significant.

    >>> argsort_columns([np.array([1, 0, 1, 1]), np.array([2**62, 5, -(2**62), 2**62])]).tolist()
    [1, 2, 0, 3]
    """
    order = indices = np.arange(len(columns[0]))
    index_bits = len(indices).bit_length()
    remaining = [(column, *bounds) for column in columns if (bounds := _get_low_and_span(column))[1] > 1]
    while remaining:  # Each pass sorts by the least significant columns that remain.
        packed, scale = indices.copy(), 1 << index_bits
        while remaining and scale * remaining[-1][2] <= _MAX_CODE:
            column, low, span = remaining.pop()
            packed += ((column if order is indices else column[order]) - low) * scale
            scale *= span
        if scale == 1 << index_bits:
            permutation = np.argsort(remaining.pop()[0][order], kind="stable")
        else:
            packed.sort()
            permutation = packed & ((1 << index_bits) - 1)
        order = permutation if order is indices else order[permutation]
    return order


def search_columns(
    sorted_columns: Sequence[IntArray], queries: Sequence[IntArray], side: Literal["left", "right"]
) -> IntArray:
    """Like `np.searchsorted`, for rows of several columns. It is fastest if `queries` are sorted too."""
    row_count = len(sorted_columns[0])
    codes, code_span = np.zeros(row_count + len(queries[0]), np.int64), 1
    for parts in zip(sorted_columns, queries, strict=True):
        low, span = _get_low_and_span(column := np.concatenate(parts))
        if code_span * span > _MAX_CODE:
            codes, column = (np.unique(values, return_inverse=True)[1] for values in (codes, column))
            code_span, low, span = len(codes), 0, len(column)
        codes *= span
        codes += column - low
        code_span *= span
    return np.searchsorted(codes[:row_count], codes[row_count:], side)


def _get_low_and_span(column: IntArray) -> tuple[int, int]:
    return (low := int(column.min()), int(column.max()) - low + 1) if len(column) else (0, 1)


def encode_order(values: pl.Series, *, descending: bool = False, nulls_last: bool = True) -> list[IntArray]:
    """Return integer columns that sort like `values`.

    >>> argsort_columns(encode_order(pl.Series(["b", None, "c"]), descending=True)).tolist()
    [2, 0, 1]
    """
    if values.null_count() == len(values):
        return []
    if values.dtype.is_temporal() or values.dtype in (pl.Boolean, pl.Int32, pl.Int64):
        integers = values.to_physical()
    else:
        integers = values.rank("dense")
    codes = integers.cast(pl.Int64).fill_null(strategy="min").to_numpy()
    null_flags = [(values.is_null().to_numpy() == nulls_last).astype(np.int64)] if values.has_nulls() else []
    return [*null_flags, ~codes if descending else codes]


def find_run_starts(sorted_columns: Sequence[IntArray]) -> Mask:
    """Return whether each row differs from the previous one."""
    is_start = np.zeros(len(sorted_columns[0]), np.bool_)
    is_start[:1] = True
    for column in sorted_columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def get_start_indices(is_start: Mask) -> IntArray:
    """Return for each row the index of the first row of its run."""
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))


def is_run_end(is_start: Mask) -> Mask:
    return np.roll(is_start, -1)


def expand_ranges(starts: IntArray, stops: IntArray) -> tuple[IntArray, IntArray]:
    """Return the index of the range and the value, for each value of each range.

    >>> [array.tolist() for array in expand_ranges(np.array([5, 0, 2]), np.array([7, 0, 3]))]
    [[0, 0, 2], [5, 6, 2]]
    """
    counts = stops - starts
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) + (stops - np.cumsum(counts))[range_indices]


def split_by_total(counts: IntArray, limit: int) -> list[slice]:
    """Divide `counts` into consecutive parts. The total of each exceeds `limit` by less than its first count."""
    starts = np.flatnonzero(np.diff(np.cumsum(counts) // limit, prepend=-1)).tolist()
    return list(map(slice, starts, [*starts[1:], len(counts)]))
