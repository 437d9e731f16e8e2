"""Pre-aggregates records before the shuffle. Small batches are buffered, but never across a checkpoint."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask, concat_batches
from tidegate.runtime.batch_sizing import BufferSize
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.lateness import get_possibly_late_mask
from tidegate.runtime.operator import Operator
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.columnar.partials import PartialAggregator, partials_to_batch
from tidegate.runtime.windows.spec import WindowSpec

_MIN_ROWS_TO_MERGE = 512
_MERGE_BACKOFF_BATCHES = 15
_MAX_BUFFERED_ROWS = 100_000
_BUFFER_TIMEOUT_MS = 30


class PreAggregateOperator(Operator):
    accepts_packed_records = True

    def __init__(self, context: OperatorContext, window_spec: WindowSpec, accumulators: CompositeAccumulator) -> None:
        super().__init__(context)
        self._partial_aggregator = PartialAggregator(window_spec, accumulators)
        self._is_merging = window_spec.assigner.merging
        self._merges_to_skip = 0
        self._buffered_batches: list[Batch] = []
        self._buffer_size = BufferSize(context.subtask_context.memory_manager)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        # A record behind the watermark may be late or cause a late firing, so forward it unaggregated and in order.
        possibly_late = self._get_possibly_late_mask(batch) if len(batch) else None
        self.watermark = batch.watermark_updates.get_final_watermark(self.watermark)
        if possibly_late is not None and possibly_late.any():
            self._buffered_batches.append(batch.filter_rows(~possibly_late).drop_watermark_updates())
            yield from self.flush_buffers()
            yield batch.filter_rows(possibly_late)
            return
        self._buffered_batches.append(batch)
        self._buffer_size.add_records(batch.records)
        self.deadline_ms = min(self.deadline_ms, self.context.get_processing_time() + _BUFFER_TIMEOUT_MS)
        if (
            self._buffer_size.is_full(_MAX_BUFFERED_ROWS)
            or self.context.subtask_context.batch_size
            or batch.watermark_updates.get_final_watermark(0) == MAX_TIME
        ):
            yield from self.flush_buffers()

    def _get_possibly_late_mask(self, batch: Batch) -> Mask:
        assert batch.timestamps is not None
        if not self.context.is_output_aligned():
            return np.ones(len(batch), bool)
        # A new or reactivated split can be behind the subtask's watermark.
        watermarks: IntArray | int = max(self.watermark, self.context.subtask_context.restored_watermark)
        if batch.record_watermarks is not None:
            watermarks = batch.record_watermarks if watermarks == MIN_TIME else batch.record_watermarks.clip(watermarks)
        return get_possibly_late_mask(batch.timestamps, watermarks, is_merging=self._is_merging)

    def on_deadline(self) -> Iterator[Batch]:
        return self.flush_buffers()

    def flush_buffers(self) -> Iterator[Batch]:
        batches = self._buffered_batches
        self._buffered_batches = []
        self._buffer_size.reset_counts()
        self.deadline_ms = math.inf
        if not batches:
            return
        batch = concat_batches(batches, widen=True)
        if len(batch) and len(
            partials := self._merge_adaptively(self._partial_aggregator.build_partials(batch, self.context)[1])
        ):
            yield partials_to_batch(partials, batch)
        yield batch.drop_records()

    def _merge_adaptively(self, partials: pl.DataFrame) -> pl.DataFrame:
        if self._merges_to_skip:
            self._merges_to_skip -= 1
        elif (row_count := len(partials)) >= _MIN_ROWS_TO_MERGE:
            partials = self._partial_aggregator.merge_partials(partials)
            if len(partials) > 0.7 * row_count and row_count > 50_000:
                # The row reduction does not justify the merge cost.
                self._merges_to_skip = _MERGE_BACKOFF_BATCHES
        return partials
