"""The base of the operators that keep their state in `StateTable`s and process their input in micro-batches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import polars as pl

from tidegate.runtime.batch import Batch, concat_batches
from tidegate.runtime.batch_sizing import BufferSize
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN, StateTable
from tidegate.runtime.udf_calls import iter_frame_batches
from tidegate.state.segments import RestoredState, Segment

_MICRO_BATCH_ROWS = 200_000
# Input waits for a multiple of the time that the last micro-batch took, which bounds the share of its fixed cost.
_DELAY_FACTOR = 8
_MAX_DELAY_MS = 250


class TableOperator(Operator):
    """Merges small batches, so that the fixed cost of a batch is amortized and opposite changes cancel.

    The inputs' batches are reordered, but those of one input are not. The output has no event time.
    """

    def __init__(self, context: OperatorContext, state_ttl_ms: int | None = None) -> None:
        super().__init__(context)
        context.subtask_context.memory_manager.reserve_working_memory()
        self.state_ttl_ms = state_ttl_ms
        self._tables: list[StateTable] = []
        self._batches_by_input: dict[tuple[int, bool], list[Batch]] = {}
        self._buffer_size, self._delay_ms = BufferSize(context.subtask_context.memory_manager), 0

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        """Process a non-empty `batch` with keys, and yield the resulting changes."""
        raise NotImplementedError

    def create_table(self, name: str) -> StateTable:
        """Return a new table that is part of this operator's snapshots."""
        self._tables.append(StateTable(self.context.subtask_context.memory_manager, name))
        return self._tables[-1]

    def iter_frames(self, batch: Batch) -> Iterator[tuple[Batch, pl.DataFrame]]:
        """Yield the non-empty parts of `batch`, each with its records as a frame."""
        return ((part, frame) for part, frame in iter_frame_batches(batch, self.context) if len(part))

    def set_expiry(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` as they are stored, so that `remove_expired_state` removes them after `state_ttl_ms`."""
        if self.state_ttl_ms is None:
            return rows
        expiry_ms = self.context.get_processing_time() + self.state_ttl_ms
        return rows.with_columns(pl.lit(expiry_ms, pl.Int64).alias(EXPIRY_COLUMN))

    def remove_expired_state(self, now_ms: int) -> None:
        for table in self._tables:
            table.remove_expired_rows(now_ms)

    def process_batch(self, batch: Batch) -> Iterable[Batch]:
        if not len(batch):
            return ()
        batches = self._batches_by_input.setdefault((batch.input_index, batch.is_preaggregated), [])
        batches.append(batch.drop_watermark_updates())
        self._buffer_size.add_records(batch.records)
        if self._buffer_size.is_full(_MICRO_BATCH_ROWS) or self.context.subtask_context.batch_size:
            return self.flush_buffers()
        self.deadline_ms = min(self.deadline_ms, self.context.get_processing_time() + 1 + self._delay_ms)
        return ()

    def on_deadline(self) -> Iterable[Batch]:
        return self.flush_buffers()

    def flush_buffers(self) -> Iterator[Batch]:
        batches_by_input, self._batches_by_input = self._batches_by_input, {}
        self._buffer_size.reset_counts()
        self.deadline_ms = math.inf
        if self.state_ttl_ms is not None:
            self.remove_expired_state(self.context.get_processing_time())
        # The second input is first, because it usually has the rows that an outer join would otherwise pad.
        for _, batches in sorted(batches_by_input.items(), reverse=True):
            batches = [replace(batch, time_representation=None, record_watermarks=None) for batch in batches]
            started_ms = self.context.get_processing_time()
            try:
                yield from filter(len, self.apply_changes(concat_batches(batches, widen=True)))
            except ConversionError as error:
                raise DataError(f"Step {self.context.step!r}: {error}") from None
            self._delay_ms = min(_DELAY_FACTOR * (self.context.get_processing_time() - started_ms), _MAX_DELAY_MS)

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [segment for table in self._tables for segment in table.snapshot_state()]

    def restore_state(self, restored_state: RestoredState) -> None:
        for table in self._tables:
            table.restore_state(restored_state)
            if self.state_ttl_ms is not None:  # The rows may have been saved before the step had a TTL.
                table.default_expiry_ms = self.context.get_processing_time() + self.state_ttl_ms
