"""Aggregates over ranges of rows that each hold an accumulator. The ranges' starts and stops never decrease."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.runtime.batch import IntArray
from tidegate.runtime.tables.frames import group_rows
from tidegate.runtime.temporal.ordering import argsort_columns, expand_ranges, split_by_total
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.numbers import may_sum_overflow
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.aggregates import Aggregate, CountDistinct, First, Last
from tidegate.runtime.windows.sketches import get_estimates
from tidegate.runtime.windows.statistics import ApproxCountDistinct, Variance

_MAX_EXPANDED_ROWS = 1 << 20


def aggregate_ranges(
    accumulator: CompositeAccumulator, rows: pl.DataFrame, starts: IntArray, stops: IntArray
) -> pl.Series:
    """Return the result of the one aggregate of `accumulator` for each non-empty range of `rows`."""
    [aggregate] = accumulator.aggregates.values()
    if type(aggregate) is CountDistinct:
        return pl.Series(_count_distinct(rows.to_series(), starts, stops))
    if type(aggregate) is ApproxCountDistinct:
        return get_estimates().gather(_count_distinct(rows.to_series(), starts, stops))
    if isinstance(aggregate, Variance):
        moments = rows.to_series().struct.unnest()
        with np.errstate(all="ignore"):
            merged = _reduce_by_doubling(moments.to_numpy(), _merge_moments, starts, stops)
        return accumulator.build_result_frame(
            pl.DataFrame(merged, moments.schema, orient="row").to_struct("a0").to_frame()
        ).to_series()
    columns = [
        _reduce_column(column, ufunc, starts, stops)
        for column, ufunc in zip(rows, _list_ufuncs(aggregate), strict=True)
    ]
    if all(column is not None for column in columns):
        return accumulator.build_result_frame(pl.DataFrame(columns)).to_series()
    results = []
    for part in split_by_total(stops - starts, _MAX_EXPANDED_ROWS):
        range_indices, indices = expand_ranges(starts[part], stops[part])
        combined = accumulator.combine_groups(rows[indices].hstack([pl.Series("range", range_indices)]), ["range"])
        results.append(accumulator.build_result_frame(combined.sort("range")))
    return concat_frames(results).to_series()


def _list_ufuncs(aggregate: Aggregate) -> list[np.ufunc | None]:
    if isinstance(aggregate, First | Last):  # The accumulator is a struct of the time and the value.
        return [np.minimum if isinstance(aggregate, First) else np.maximum]
    return [field.ufunc for field in aggregate.accumulator_fields]


def _reduce_column(column: pl.Series, ufunc: np.ufunc | None, starts: IntArray, stops: IntArray) -> pl.Series | None:
    """Return None if the ranges must be expanded instead."""
    if ufunc is None:
        return None
    if column.null_count() == len(column):
        return column.clear(len(starts))
    if ufunc is not np.add:
        if column.dtype in (pl.Int64, pl.Float64) and not column.has_nulls():
            return pl.Series(column.name, _reduce_by_doubling(column.to_numpy(), ufunc, starts, stops))
        order = column.arg_sort(descending=ufunc is np.maximum, nulls_last=True).to_numpy()
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return column.gather(order[_reduce_by_doubling(ranks, np.minimum, starts, stops)])
    column = column.fill_null(strategy="zero")
    if column.dtype.is_float():  # Differences of prefix sums would lose precision, and spread an infinity.
        with np.errstate(all="ignore"):
            return pl.Series(column.name, _reduce_by_doubling(column.to_numpy(), ufunc, starts, stops))
    if may_sum_overflow(column):
        if column.dtype != pl.Int64:
            return None
        column = column.cast(pl.Int128)
    totals = column.cum_sum()
    return totals.gather(stops - 1) - totals.gather(starts) + column.gather(starts)


def _merge_moments(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Apply Chan's formula to rows of a count, a mean and a sum of squared deviations."""
    counts, differences = first[:, 0] + second[:, 0], second[:, 1] - first[:, 1]
    shifts = differences * (second[:, 0] / counts.clip(1))
    deviations = first[:, 2] + second[:, 2] + differences * shifts * first[:, 0]
    return np.column_stack((counts, first[:, 1] + shifts, deviations))


def _reduce_by_doubling(
    values: NDArray[Any], merge: Callable[..., NDArray[Any]], starts: IntArray, stops: IntArray
) -> NDArray[Any]:
    """Cover each range with blocks of distinct powers of two. The cost is O(rows * log(longest range)).

    >>> _reduce_by_doubling(np.array([1, 2, 4, 8]), np.add, np.array([0, 1, 3]), np.array([1, 4, 4])).tolist()
    [1, 14, 8]
    """
    results: NDArray[Any] = values[starts]
    positions, lengths = starts + 1, stops - starts - 1
    for level in range(int(lengths.max()).bit_length()):
        width = 1 << level
        if level:  # `values[i]` now covers `width` rows from row `i`.
            values = merge(values[: -width // 2], values[width // 2 :])
        indices = np.flatnonzero((lengths & width) > 0)
        results[indices] = merge(results[indices], values[block_starts := positions[indices]])
        positions[indices] = block_starts + width
    return results


def _count_distinct(lists: pl.Series, starts: IntArray, stops: IntArray) -> IntArray:
    """A value counts for the ranges that contain it but not its previous occurrence. Those ranges are consecutive."""
    row_indices = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    if not len(row_indices):
        return np.zeros(len(starts), np.int64)
    _, codes = group_rows(lists.explode().drop_nulls().to_frame())
    order = argsort_columns([codes])
    previous_rows = np.full(len(codes), -1)
    is_repeat = codes[order[1:]] == codes[order[:-1]]
    previous_rows[order[1:][is_repeat]] = row_indices[order[:-1][is_repeat]]
    first = np.maximum(np.searchsorted(starts, previous_rows, "right"), np.searchsorted(stops, row_indices, "right"))
    last = np.maximum(first, np.searchsorted(starts, row_indices, "right"))
    changes = np.bincount(first, minlength=len(starts) + 1) - np.bincount(last, minlength=len(starts) + 1)
    return np.cumsum(changes[:-1])
