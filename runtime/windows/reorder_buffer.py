"""Makes session windows, and windows with allowed lateness, independent of how several inputs interleave.

A record with `timestamp <= effective watermark + 1` can affect a window that has fired, so its result depends on when
it is processed. Each such record is buffered until the input watermark passes its effective watermark, and is then
processed at exactly that watermark. The order is by watermark, then sequence number.

The result of an earlier window or timer is never late, but the watermark just before it depends on how the splits
interleave. If that is `timestamp - 1`, a session that ends at `timestamp` has fired, and otherwise the result extends
it. So such sessions use watermarks that are 1 ms lower, and always merge with the result.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from tidegate.runtime.batch import Batch, IntArray, WatermarkStatus, WatermarkUpdates, concat_batches
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import get_possibly_late_mask
from tidegate.runtime.operator import Operator
from tidegate.runtime.windows.buffered_records import BufferedRecords
from tidegate.state.segments import RestoredState, Segment


class ReorderBufferOperator(Operator):
    """Wraps a window operator. With one split on one path, arrival order is deterministic and nothing is buffered."""

    def __init__(
        self,
        context: OperatorContext,
        create_inner: Callable[[OperatorContext], Operator],
        has_multiple_splits: bool,
        is_redistributed: bool,
        watermark_lag: int = 0,
    ) -> None:
        self.context = context
        self._inner = create_inner(context)
        self.widens_input_types = self._inner.widens_input_types
        self.accepts_packed_records = self._inner.accepts_packed_records
        self.has_keyed_output = self._inner.has_keyed_output
        self._is_enabled = has_multiple_splits or (is_redistributed and context.subtask_context.parallelism > 1)
        self._watermark_lag = watermark_lag
        self._buffered_records = BufferedRecords(context.subtask_context.memory_manager)
        self._unprocessed_input: list[Batch] = []
        self._input_watermark = MIN_TIME

    @property
    def deadline_ms(self) -> float:  # type: ignore[override]
        return self._inner.deadline_ms

    @property
    def watermark(self) -> int:
        return self._inner.watermark

    @watermark.setter
    def watermark(self, value: int) -> None:
        self._inner.watermark = self._input_watermark = value

    def describe_compilation(self) -> str | None:
        return self._inner.describe_compilation()

    def get_next_event_time(self) -> int | None:
        time = self._inner.get_next_event_time()
        return None if time is None else min(time + self._watermark_lag, MAX_TIME)

    def restore_state(self, restored_state: RestoredState) -> None:
        self._inner.restore_state(restored_state)
        self._buffered_records.restore_state(restored_state)

    def open(self) -> None:
        self._inner.open()

    def process_batch(self, batch: Batch) -> Iterator[Batch | WatermarkStatus]:
        previous_watermark = self._input_watermark
        if self._watermark_lag:
            batch = _shift_watermarks(batch, -self._watermark_lag)
            batch = replace(batch, watermark_updates=batch.watermark_updates.filter_increasing(previous_watermark))
        self._input_watermark = batch.watermark_updates.get_final_watermark(self._input_watermark)
        if self._is_enabled and len(batch) and not batch.is_preaggregated:
            assert batch.timestamps is not None
            watermarks = batch.get_effective_watermarks(previous_watermark)
            possibly_late = get_possibly_late_mask(batch.timestamps, watermarks, is_merging=True)
            if possibly_late.any():
                self._buffered_records.add_batch(
                    replace(batch, record_watermarks=watermarks).filter_rows(possibly_late).unpack_records()
                )
                batch = batch.filter_rows(~possibly_late)
        while self._input_watermark > previous_watermark:
            due_batches, next_watermark = self._buffered_records.pop_due_batches(self._input_watermark)
            if next_watermark is None:
                if due_batches:
                    batch = _interleave_records(batch, due_batches, previous_watermark, widen=self.widens_input_types)
                break
            # The due records do not fit in memory together, so the watermark advances in steps.
            next_watermark = max(previous_watermark, min(next_watermark, self._input_watermark - 1))
            prefix, batch = _split_at_watermark(batch, next_watermark)
            yield from self._inner.process_batch(
                _interleave_records(prefix, due_batches, previous_watermark, widen=self.widens_input_types)
            )
            previous_watermark = next_watermark
            if self.context.is_interrupted:
                self._unprocessed_input.append(batch)
                return
        yield from self._inner.process_batch(batch)

    def on_deadline(self) -> Iterable[Batch | WatermarkStatus]:
        return self._inner.on_deadline()

    def flush_buffers(self) -> Iterator[Batch]:
        yield from self._inner.flush_buffers()

    def pop_unprocessed_input(self) -> list[Batch]:
        batches, self._unprocessed_input = [*self._inner.pop_unprocessed_input(), *self._unprocessed_input], []
        if batches:
            self._input_watermark = self._inner.watermark
        return [_shift_watermarks(batch, self._watermark_lag) for batch in batches]

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [*self._inner.snapshot_state(barrier), *self._buffered_records.snapshot_state()]

    def close(self, finished: bool) -> None:
        self._inner.close(finished)


def _shift_watermarks(batch: Batch, shift: int) -> Batch:
    def shift_values(values: IntArray) -> IntArray:
        return values + shift * ((values > MIN_TIME) & (values < MAX_TIME))

    positions, values = batch.watermark_updates
    return replace(
        batch,
        record_watermarks=None if batch.record_watermarks is None else shift_values(batch.record_watermarks),
        watermark_updates=WatermarkUpdates(positions, shift_values(values)),
    )


def _split_at_watermark(batch: Batch, watermark: int) -> tuple[Batch, Batch]:
    """Split `batch` before its first update above `watermark`. The first part ends with an update to `watermark`."""
    positions, values = batch.watermark_updates
    index = int(np.searchsorted(values, watermark, "right"))
    position = int(positions[index])
    leading = WatermarkUpdates(np.append(positions[:index], position), np.append(values[:index], watermark))
    trailing = WatermarkUpdates(positions[index:] - position, values[index:])
    return (
        replace(batch.slice_rows(0, position), watermark_updates=leading),
        replace(batch.slice_rows(position, len(batch)), watermark_updates=trailing),
    )


def _interleave_records(batch: Batch, due_batches: list[Batch], previous_watermark: int, *, widen: bool) -> Batch:
    """Insert each due record before the first update above its watermark, preceded by an update to that watermark."""
    due_records = concat_batches(due_batches, widen=widen)
    assert due_records.record_watermarks is not None
    positions, values = batch.watermark_updates
    update_indices = np.concatenate(
        (
            np.searchsorted(positions, np.arange(len(batch)), "right"),
            np.minimum(np.searchsorted(values, due_records.record_watermarks, "right"), len(values) - 1),
        )
    )
    watermarks = np.concatenate((np.full(len(batch), MIN_TIME), due_records.record_watermarks))
    sequence_numbers = np.zeros_like(watermarks)
    if due_records.sequence_numbers is not None:
        sequence_numbers[len(batch) :] = due_records.sequence_numbers
    order = np.lexsort((sequence_numbers, watermarks, update_indices))
    update_positions = np.concatenate(
        (np.searchsorted(update_indices[order], np.arange(len(values)), "right"), np.arange(len(order)))
    )
    update_values = np.concatenate((values, watermarks[order]))
    update_order = np.lexsort((update_values, update_positions))
    watermark_updates = WatermarkUpdates(update_positions[update_order], update_values[update_order]).filter_increasing(
        previous_watermark
    )
    combined = concat_batches([batch.drop_watermark_updates(), due_records], widen=widen)
    return replace(combined.take_rows(order), watermark_updates=watermark_updates)
