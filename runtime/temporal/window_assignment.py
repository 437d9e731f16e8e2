"""Copies timed rows to their tumbling, sliding or cumulative windows."""

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.temporal.ordering import expand_ranges
from tidegate.runtime.temporal.specs import WINDOW_COLUMNS
from tidegate.runtime.temporal.timed_rows import NANOS_COLUMN, TIME_COLUMN
from tidegate.runtime.windows.assigners import Sliding
from tidegate.runtime.windows.spec import WindowSpec


def find_late_for_windows(
    window: WindowSpec, timestamps: IntArray, watermarks: IntArray, context: OperatorContext
) -> Mask:
    """Return which records are late for all of their windows, and count those that are late for some."""
    assigner = window.assigner
    assert isinstance(assigner, Sliding)
    first, last = assigner.get_number_ranges(timestamps)
    is_late, first_open, _ = window.classify_sliding_records(timestamps, first, last, watermarks, context)
    is_partly_late = (first < first_open) & (first_open <= last)
    last_timestamps = assigner.get_bounds(first[is_partly_late])[1] - 1
    window.record_missed_windows(last_timestamps, watermarks[is_partly_late], context, len(last_timestamps))
    return is_late


def assign_windows(window: WindowSpec, batch: Batch, rows: pl.DataFrame, *, adds_bounds: bool) -> pl.DataFrame:
    """Return each of the `rows` of `batch` once for each of its open windows, with that window's last time."""
    if not len(batch):
        return rows
    assigner = window.assigner
    assert isinstance(assigner, Sliding)
    assert batch.timestamps is not None and batch.record_watermarks is not None
    first, last = assigner.get_number_ranges(batch.timestamps)
    first = np.maximum(first, assigner.get_first_open_numbers(batch.record_watermarks))
    indices, numbers = expand_ranges(first, np.maximum(first, last + 1))
    starts, ends = assigner.get_bounds(numbers)
    rows = rows.drop(NANOS_COLUMN, strict=False)[indices].with_columns(pl.Series(TIME_COLUMN, ends - 1))
    if not adds_bounds:
        return rows
    bounds = pl.DataFrame(dict(zip(WINDOW_COLUMNS, (starts, ends))))
    return rows.with_columns(bounds.select(window.convert_bound(pl.col(*WINDOW_COLUMNS), batch.time_representation)))
