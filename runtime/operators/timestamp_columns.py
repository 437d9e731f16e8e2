"""Operators that copy event time between the records' timestamps and a column."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, WatermarkUpdates
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.operator import Operator
from tidegate.runtime.udf_calls import iter_frame_batches


class ExposeTimeOperator(Operator):
    def __init__(self, context: OperatorContext, column: str) -> None:
        super().__init__(context)
        self._column = column

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for part, frame in iter_frame_batches(batch, self.context):
            if len(part):
                timestamps = pl.Series(self._column, part.timestamps).cast(pl.Datetime("ms"))
                part = part.with_records(frame.with_columns(timestamps))
            yield part


class ReassignTimeOperator(Operator):
    """Watermarks are delayed by `delay_ms`, so that no record becomes late. With no `column`, time is removed."""

    def __init__(self, context: OperatorContext, column: str | None, delay_ms: int) -> None:
        super().__init__(context)
        self._column, self._delay_ms = column, delay_ms

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        positions, values = batch.watermark_updates
        batch = replace(batch, watermark_updates=WatermarkUpdates(positions, self._delay_watermarks(values)))
        if self._column is None or not len(batch):
            yield replace(batch, timestamps=None, timestamp_nanos=None, record_watermarks=None)
            return
        for part, frame in iter_frame_batches(batch, self.context):
            times, watermarks = frame[self._column], part.record_watermarks
            yield replace(
                part,
                records=frame,
                timestamps=times.dt.epoch("ms").to_numpy(),
                timestamp_nanos=_extract_nanos(times),
                record_watermarks=None if watermarks is None else self._delay_watermarks(watermarks),
                time_representation="utc" if getattr(times.dtype, "time_zone", None) else "naive",
            )

    def _delay_watermarks(self, watermarks: IntArray) -> IntArray:
        delayed = np.maximum(watermarks, MIN_TIME + self._delay_ms) - self._delay_ms
        return np.where(watermarks >= MAX_TIME, watermarks, delayed)


def _extract_nanos(times: pl.Series) -> IntArray | None:
    """Return the part of each time that is finer than a millisecond."""
    if getattr(times.dtype, "time_unit", "ms") == "ms":
        return None
    return (times.dt.nanosecond() % 1_000_000).cast(pl.Int64).to_numpy()
