"""Group-by and sort for frames. Integer columns with small ranges are packed into one integer instead of hashed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.runtime.batch import IntArray
from tidegate.runtime.windows.aggregates import AccumulatorField

_MAX_BUCKETS_PER_ROW = 12  # Up to this ratio, a dense table with one bucket per possible group is faster than hashing.
_MIN_STREAMING_ROWS = 30_000  # Polars' streaming engine groups faster, but has a higher start-up cost.
_PACKABLE_INTEGER_TYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)


class _ColumnRange(NamedTuple):
    values: NDArray[Any]
    low: int
    span: int


def reduce_groups(
    frame: pl.DataFrame, by: Sequence[str], accumulator_fields: Mapping[str, AccumulatorField]
) -> pl.DataFrame:
    """Return one row per group, in undefined order, with each column of `accumulator_fields` combined."""
    if all(
        field.ufunc and _is_non_null_primitive(frame.get_column(name)) for name, field in accumulator_fields.items()
    ):
        ranges = _compute_column_ranges(frame, by)
        if ranges and _count_buckets(ranges) <= _MAX_BUCKETS_PER_ROW * len(frame):
            return _reduce_in_table(frame, dict(zip(by, ranges)), accumulator_fields)
    query = (
        frame.lazy().group_by(by).agg(field.combine_group(pl.col(name)) for name, field in accumulator_fields.items())
    )
    use_streaming = len(frame) >= _MIN_STREAMING_ROWS and all(field.ufunc for field in accumulator_fields.values())
    return query.collect(engine="streaming" if use_streaming else "in-memory")


def get_sort_indices(frame: pl.DataFrame, by: Sequence[str]) -> NDArray[np.uint32]:
    """Return the indices that sort `frame`. Sorting keys packed with the row index is 4 times as fast as `argsort`.

    >>> get_sort_indices(pl.DataFrame({"a": [2, -1, 2], "b": [5, 9, 4]}), ["a", "b"]).tolist()
    [1, 2, 0]
    """
    ranges, bits = _compute_column_ranges(frame, by), len(frame).bit_length()
    if not ranges or _count_buckets(ranges) << bits >= 2**63:
        return frame.select(pl.arg_sort_by(by)).to_series().to_numpy()
    packed = _pack_columns(ranges)
    packed <<= bits
    packed |= np.arange(len(frame))
    return pl.Series(packed).sort().to_numpy().astype(np.uint32) & np.uint32((1 << bits) - 1)


def _is_non_null_primitive(column: pl.Series) -> bool:
    return column.dtype in (pl.Int64, pl.Float64, pl.Boolean) and not column.has_nulls()


def _compute_column_ranges(frame: pl.DataFrame, names: Sequence[str]) -> list[_ColumnRange] | None:
    columns = list(map(frame.get_column, names))
    if not len(frame) or any(column.dtype not in _PACKABLE_INTEGER_TYPES or column.has_nulls() for column in columns):
        return None
    arrays = [column.to_numpy() for column in columns]
    return [_ColumnRange(values, low := int(values.min()), int(values.max()) - low + 1) for values in arrays]


def _count_buckets(ranges: list[_ColumnRange]) -> int:
    return math.prod(column_range.span for column_range in ranges)


def _pack_columns(ranges: list[_ColumnRange]) -> IntArray:
    packed: IntArray = np.subtract(ranges[0].values, ranges[0].low, dtype=np.int64)
    for values, low, span in ranges[1:]:
        if span > 1:
            packed *= span
            packed += values  # This may overflow, which the next line reverses.
            packed -= low
    return packed


def _reduce_in_table(
    frame: pl.DataFrame, by: dict[str, _ColumnRange], accumulator_fields: Mapping[str, AccumulatorField]
) -> pl.DataFrame:
    ranges = list(by.values())
    buckets, bucket_count = _pack_columns(ranges), _count_buckets(ranges)
    used = np.zeros(bucket_count, np.bool_)
    used[buckets] = True
    groups = np.flatnonzero(used)
    offsets = np.unravel_index(groups, [column_range.span for column_range in ranges]) if len(ranges) > 1 else [groups]
    columns = [
        pl.Series(name, (offset + by[name].low).astype(by[name].values.dtype)) for name, offset in zip(by, offsets)
    ]
    for name, field in accumulator_fields.items():
        assert field.ufunc
        values = frame.get_column(name).to_numpy()
        if field.ufunc.identity is None:  # Initialize a minimum or maximum with any value of its group.
            table = np.empty(bucket_count, values.dtype)
            table[buckets] = values
        else:
            table = np.zeros(bucket_count, values.dtype)
        with np.errstate(all="ignore"):
            field.ufunc.at(table, buckets, values)
        columns.append(pl.Series(name, table[groups]))
    return pl.DataFrame(columns)
