"""Columnar tumbling and sliding windows in processing time, for a stream that has no event time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tidegate.runtime.batch import NO_WATERMARK_UPDATES, Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.columnar.sliding import ColumnarSlidingOperator
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.segments import RestoredState, Segment


class ProcessingTimeWindowOperator(Operator):
    """Wraps the event-time operator, and supplies its timestamps and watermarks from the clock."""

    widens_input_types = has_keyed_output = True

    def __init__(self, context: OperatorContext, window_spec: WindowSpec, accumulators: CompositeAccumulator) -> None:
        super().__init__(context)
        self._windows = ColumnarSlidingOperator(context, window_spec, accumulators)
        self._time_ms = MIN_TIME

    def open(self) -> None:
        self._update_deadline()

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        if len(batch):
            timestamps = np.full(len(batch), self._read_clock())
            records = replace(
                batch, timestamps=timestamps, record_watermarks=None, watermark_updates=NO_WATERMARK_UPDATES
            )
            yield from self._remove_event_time(self._windows.process_batch(records))
        self.watermark = batch.watermark_updates.get_final_watermark(self.watermark)
        if self.watermark == MAX_TIME:
            yield from self._fire_windows(MAX_TIME)
        yield batch.drop_records()

    def on_deadline(self) -> Iterator[Batch]:
        return self._fire_windows(self._read_clock() - 1)

    def flush_buffers(self) -> Iterator[Batch]:
        return self._remove_event_time(self._windows.flush_buffers())

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return self._windows.snapshot_state(barrier)

    def restore_state(self, restored_state: RestoredState) -> None:
        self._windows.restore_state(restored_state)

    def _read_clock(self) -> int:
        """The result never decreases, so that no record is late."""
        self._time_ms = max(self._time_ms, self.context.get_processing_time())
        return self._time_ms

    def _fire_windows(self, watermark: int) -> Iterator[Batch]:
        batches = [Batch.from_watermark(watermark)]
        while batches:  # An interrupted firing returns the watermark that it has not applied.
            yield from self._remove_event_time(self._windows.process_batch(batches.pop()))
            yield from self.flush_buffers()
            batches += self._windows.pop_unprocessed_input()

    def _remove_event_time(self, results: Iterable[Batch]) -> Iterator[Batch]:
        yield from (Batch(result.records, keys=result.keys) for result in results if len(result))
        self._update_deadline()

    def _update_deadline(self) -> None:
        last_timestamp = self._windows.get_next_event_time()
        self.deadline_ms = min(self._windows.deadline_ms, math.inf if last_timestamp is None else last_timestamp + 1)
