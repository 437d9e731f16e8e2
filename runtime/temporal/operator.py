"""The base of the operators that process timed rows in event-time order, once the watermark has passed them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, WatermarkUpdates, concat_batches, to_int_array
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import FAR_FUTURE_TIME, MAX_TIME
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.fields import Field
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import count_missed_timestamps, route_late_records
from tidegate.runtime.tables.frames import drop_internal_columns
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.temporal.time_buffer import RowReducer, TimeBuffer
from tidegate.runtime.temporal.timed_rows import (
    NANOS_COLUMN,
    SEQUENCE_COLUMN,
    TIME_COLUMN,
    get_integers,
    iter_timed_rows,
    select_keys,
)
from tidegate.runtime.temporal.window_assignment import assign_windows, find_late_for_windows
from tidegate.runtime.time_representation import TimeRepresentation, unify_representations
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.segments import RestoredState, Segment

_MICRO_BATCH_ROWS = 100_000
_MIN_DELAY_MS = 5
_ROWS_PER_MS = 1000  # Of history that a micro-batch reads again. The delay limits the share of time spent on that.
_LATE_DETAIL = "It arrived after the watermark had passed its event time."
_ARRIVAL_COLUMN = f"{INTERNAL_PREFIX}arrival"


class EventTimeOperator(TableOperator):
    """Lateness is decided on arrival, and rows are processed in order, so no result depends on batch boundaries.

    With `window`, each record is copied to its windows, and has the last timestamp of each. Without `uses_event_time`,
    rows are processed on arrival, and `process_rows` must return a subset of them, in order.
    """

    widens_input_types = True
    adds_window_bounds = True

    def __init__(
        self,
        context: OperatorContext,
        key_count: int,
        *,
        state_ttl_ms: int | None = None,
        window: WindowSpec | None = None,
        uses_event_time: bool = True,
    ) -> None:
        super().__init__(context, state_ttl_ms)
        self.key_count, self._window, self.has_keyed_output = key_count, window, uses_event_time
        self._uses_event_time = uses_event_time
        self.history_row_count = 0  # The rows of state that the last `process_rows` call read.
        self._buffered_row_count = 0
        self._input_batches: dict[int, list[Batch]] = {}
        self.buffers: list[TimeBuffer] = []
        self._time_representation: TimeRepresentation | None = None
        self._pending_watermarks: list[IntArray] = []
        self._unprocessed_input: list[Batch] = []

    def create_buffer(self, name: str, reduce_rows: RowReducer | None = None) -> TimeBuffer:
        """Return a new buffer for `process_rows`. The first ones receive the inputs, in order of their indexes."""
        self.buffers.append(TimeBuffer(self.context.subtask_context.memory_manager, name, reduce_rows))
        return self.buffers[-1]

    def get_input_fields(self, input_index: int) -> dict[str, Field]:
        """Return the fields to evaluate on the records of an input, by the name of the internal column for each."""
        return {}

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        """Process each buffer's unordered rows up to `max_time`, and yield timed rows. One input has rows.

        A call has all rows of its keys up to `max_time`. Other keys may follow in further calls with that `max_time`.
        If `context.is_interrupted`, it may return rows to their buffers instead.
        """
        raise NotImplementedError

    def expire_rows(self, max_time: int) -> None:
        """Remove the state that no row after `max_time` needs."""

    def get_next_event_time(self) -> int | None:
        times = (buffer.runs.get_min_sort_key() for buffer in self.buffers)
        return min((time for time in times if time is not None), default=None)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        if not self._uses_event_time:
            yield from self._process_on_arrival(batch)
            return
        if len(batch):
            self._time_representation = unify_representations(batch.time_representation, self._time_representation)
            watermark = int(self._pending_watermarks[-1][-1]) if self._pending_watermarks else self.watermark
            on_time, late_batches = self._separate_late_records(batch, batch.get_effective_watermarks(watermark))
            yield from late_batches
            self._input_batches.setdefault(batch.input_index, []).append(on_time.drop_watermark_updates())
            self._buffered_row_count += len(on_time)
            self._buffer_size.add_records(on_time.records)
            if self._buffer_size.is_full():  # `buffers` can spill, so the micro-batch can still grow.
                self._move_input_to_buffers()
        if len(values := batch.watermark_updates.values):
            self._pending_watermarks.append(values)
        is_full = self._buffered_row_count >= max(_MICRO_BATCH_ROWS, self.history_row_count)
        if is_full or self.context.subtask_context.batch_size or MAX_TIME in values[-1:]:
            yield from self.flush_buffers()
        else:
            delay_ms = _MIN_DELAY_MS + self.history_row_count // _ROWS_PER_MS
            self.deadline_ms = min(self.deadline_ms, self.context.get_processing_time() + delay_ms)

    def _separate_late_records(self, batch: Batch, watermarks: IntArray) -> tuple[Batch, list[Batch]]:
        assert batch.timestamps is not None
        if self._window:
            is_late = find_late_for_windows(self._window, batch.timestamps, watermarks, self.context)
            late_batches = self._window.route_late_records(batch.filter_rows(is_late), self.context)
            return replace(batch, record_watermarks=watermarks).filter_rows(~is_late), late_batches
        if not (is_late := batch.timestamps <= watermarks).any():
            return replace(batch, record_watermarks=None), []
        count_missed_timestamps(batch.timestamps[is_late], watermarks[is_late], 0, self.context)
        return batch.filter_rows(~is_late), route_late_records(batch.filter_rows(is_late), self.context, _LATE_DETAIL)

    def _iter_timed_rows(self, batch: Batch) -> Iterator[tuple[Batch, pl.DataFrame]]:
        return iter_timed_rows(batch, self.get_input_fields(batch.input_index), self.key_count, self.context)

    def flush_buffers(self) -> Iterator[Batch]:
        self._move_input_to_buffers()
        watermarks, self._pending_watermarks = self._pending_watermarks, []
        self._buffered_row_count, self.deadline_ms = 0, math.inf
        if watermarks:
            with name_step_in_errors(self.context):
                yield from self._advance_watermark(np.concatenate(watermarks))

    def _move_input_to_buffers(self) -> None:
        batches_by_input, self._input_batches = self._input_batches, {}
        self._buffer_size.reset_counts()
        with name_step_in_errors(self.context):
            for input_index, batches in batches_by_input.items():
                for part, rows in self._iter_timed_rows(concat_batches(batches, widen=True)):
                    if self._window:
                        rows = assign_windows(self._window, part, rows, adds_bounds=self.adds_window_bounds)
                    self.buffers[input_index].add_rows(rows)

    def _advance_watermark(self, values: IntArray) -> Iterator[Batch]:
        """Process the buffered rows in increments, each followed by the watermark updates that it completes."""
        self._remove_state_after_ttl()
        while len(values):
            max_time = min(int(values[-1]), *(buffer.get_increment_limit() for buffer in self.buffers))
            results = None
            for next_results in self._process_increment(max_time):
                if results is not None:
                    yield self.build_output_batch(results, to_int_array())
                results = next_results if len(next_results) else None
            if (next_time := self.get_next_event_time()) is None or next_time > max_time:
                if max_time < MAX_TIME:
                    self.expire_rows(min(max_time, FAR_FUTURE_TIME))
                yield self.build_output_batch(results, np.append(values[values < max_time], max_time))
                values = values[values > max_time]
            elif results is not None:
                yield self.build_output_batch(results, to_int_array())
            if self.context.is_interrupted and len(values):
                self._unprocessed_input.append(Batch([], watermark_updates=WatermarkUpdates(values * 0, values)))
                return

    def _process_increment(self, max_time: int) -> Iterator[pl.DataFrame]:
        partition_count = max(1, *(buffer.runs.get_partition_count(max_time) for buffer in self.buffers))
        for inputs in zip(*(buffer.pop_partitions(max_time, partition_count) for buffer in self.buffers)):
            if any(map(len, inputs)):
                yield from self.process_rows(inputs, min(max_time, FAR_FUTURE_TIME))

    def build_output_batch(self, results: pl.DataFrame | None, values: IntArray) -> Batch:
        """Advance the watermark to the last of `values`. Each result precedes the first update that passes it."""
        values = values[values > self.watermark]
        watermarks = np.concatenate((to_int_array([self.watermark]), values))
        self.watermark = int(watermarks[-1])
        if results is None:
            return Batch([], watermark_updates=WatermarkUpdates(np.zeros_like(values), values))
        timestamps = get_integers(results, TIME_COLUMN)
        positions = np.searchsorted(np.minimum.accumulate(timestamps[::-1])[::-1], values, "right")
        nanos, sequence_numbers = (
            get_integers(results, name) if name in results else None for name in (NANOS_COLUMN, SEQUENCE_COLUMN)
        )
        return Batch(
            drop_internal_columns(results),
            timestamps,
            watermark_updates=WatermarkUpdates(positions, values),
            keys=select_keys(results),
            time_representation=self._time_representation,
            timestamp_nanos=nanos,
            sequence_numbers=sequence_numbers,
        )

    def _process_on_arrival(self, batch: Batch) -> Iterator[Batch]:
        self._remove_state_after_ttl()
        now = self.context.get_processing_time()
        with name_step_in_errors(self.context):
            for part, rows in self._iter_timed_rows(batch):
                if not len(part):
                    yield part
                    continue
                indices = pl.Series(_ARRIVAL_COLUMN, np.arange(1, len(rows) + 1))
                rows = rows.drop(NANOS_COLUMN, strict=False).with_columns(
                    pl.lit(now, pl.Int64).alias(TIME_COLUMN), indices, indices.alias(SEQUENCE_COLUMN)
                )
                [results] = self.process_rows([rows], now)
                yield part.take_rows(get_integers(results, _ARRIVAL_COLUMN) - 1, drop_internal_columns(results))
        self.expire_rows(now)

    def _remove_state_after_ttl(self) -> None:
        if self.state_ttl_ms is not None:
            self.remove_expired_state(self.context.get_processing_time())

    def pop_unprocessed_input(self) -> list[Batch]:
        batches, self._unprocessed_input = self._unprocessed_input, []
        return batches

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        buffer_segments = [segment for buffer in self.buffers for segment in buffer.runs.snapshot_state()]
        time_segment = Segment.from_value("time form", self._time_representation)
        return [*super().snapshot_state(barrier), *buffer_segments, time_segment]

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        for buffer in self.buffers:
            buffer.runs.restore_state(restored_state)
        for segment in restored_state.iter_segments("time form"):
            self._time_representation = unify_representations(segment.load_value(), self._time_representation)


@contextmanager
def name_step_in_errors(context: OperatorContext) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise DataError(f"Step {context.step!r}: {error}") from None
