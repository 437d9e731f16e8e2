"""The base of executors for a `KeyedTimerOperator`, whose collector interleaves results and watermark updates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tidegate.compiler.columns import PackedValues, pack_integers
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.shapes import NONE
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.executor import Execution, Progress
from tidegate.runtime.compiled.keyed import KeyedExecutor
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator


class CollectingExecutor(KeyedExecutor):
    def __init__(self, operator: KeyedTimerOperator, names: Sequence[str]) -> None:
        super().__init__(operator.context, operator.state, names)
        self.operator = operator

    def start_slice(self, batch: Batch) -> Batch:
        """Give the operator a collector for `batch`, and return the batch as that collector has it."""
        operator = self.operator
        operator.time_representation = batch.time_representation or operator.time_representation
        operator.now = max(operator.now, operator.context.get_processing_time())
        operator._start_slice(batch)
        return operator.collector.batch_slice

    def finish_slice(self, update_count: int) -> Iterator[Batch]:
        """Emit the first `update_count` watermark updates of the slice, and apply them to the operator."""
        operator = self.operator
        yield from operator.collector.drain_batches(update_count=update_count)
        if update_count:
            operator.watermark = int(operator.collector.batch_slice.watermark_updates.values[update_count - 1])
            operator.input_ended = operator.input_ended or operator.watermark == MAX_TIME

    def pack_times(self, batch: Batch) -> Mapping[str, PackedValues]:
        """Return the inputs for the `timestamp` and `current_watermark` of each record's context."""
        watermark = self.operator.watermark
        watermarks = np.maximum(batch.watermark_updates.expand_per_record(watermark, len(batch)), watermark)
        timestamps = PackedValues(NONE, [], len(batch)) if batch.timestamps is None else pack_integers(batch.timestamps)
        return {"timestamp": timestamps, "watermark": pack_integers(watermarks)}

    def run_records(self, batch: Batch, invocation: KernelInvocation | None, result_timestamp: int) -> Execution:
        """Process a batch in which watermark updates fire nothing."""
        batch, start = self.start_slice(batch), 0
        while invocation and start < len(batch):
            result = invocation.run(start, len(batch))
            start = result.stop
            outputs: dict[str, Any] = {
                tag: (output.values, output.record_indices, np.full(len(output.values), result_timestamp))
                for tag, output in result.outputs.items()
            }
            update_count = Progress.through_record(batch, start).update_count
            yield from self.operator.collector.drain_columns(outputs, update_count)
            if result.is_abandoned or (start < len(batch) and not invocation.kernel.captures.is_current()):
                break
        progress = Progress.through_record(batch, start)
        yield from self.finish_slice(progress.update_count)
        return progress
