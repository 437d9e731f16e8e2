"""Drives a sink's two-phase commit."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.changelog import WEIGHT_COLUMN
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.job_graph import PENDING_LABEL, Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.packed_records import convert_packed_records
from tidegate.runtime.rows import to_frame
from tidegate.runtime.sink import Sink, WriteContext, Writer
from tidegate.runtime.udf_calls import translate_connector_errors
from tidegate.state.segments import RestoredState, Segment


class SinkOperator(Operator):
    accepts_packed_records = True

    def __init__(self, context: OperatorContext, sink: Sink[Any], has_weights: bool = False) -> None:
        super().__init__(context)
        self._sink = sink
        self._adds_weights = has_weights and sink.accepts_weights  # In a union, only some inputs may have weights.
        self._pending_transactions: list[
            tuple[int, Any]
        ] = []  # A transaction stays in every snapshot until it is committed.
        self._restored_transactions: list[Any] | None = None

    @cached_property
    def _writer(self) -> Writer:
        subtask_context, restored = self.context.subtask_context, self._restored_transactions is not None
        return self._sink.open(
            WriteContext(
                *(
                    subtask_context.job,
                    self.context.step,
                    subtask_context.run,
                    subtask_context.attempt,
                    subtask_context.subtask,
                    subtask_context.parallelism,
                ),
                restored=restored,
                fresh=subtask_context.fresh and not restored,
                clock=subtask_context.clock,
                shared=subtask_context.shared_storage,
                reject=self._reject_record,
            )
        )

    def _reject_record(self, record: Any, reason: str) -> None:
        self.context.handle_record_error(DataError(reason), record)
        self.context.counters["written"] -= 1

    def restore_state(self, restored_state: RestoredState) -> None:
        pending = (
            [entry for segment in restored_state.iter_segments(PENDING_LABEL) for entry in segment.load_value()]
            if not restored_state.subtask
            else []
        )
        self._restored_transactions = [transaction for _, transaction in sorted(pending, key=lambda entry: entry[0])]

    def check_connector(self) -> None:
        with translate_connector_errors(self.context):
            self._writer.close(False)

    def open(self) -> None:
        with translate_connector_errors(self.context):
            writer = self._writer
            if self.context.subtask_context.subtask == 0:
                for transaction in self._restored_transactions or ():
                    writer.commit(transaction)
                writer.recovered(self._restored_transactions or [])

    def process_batch(self, batch: Batch) -> Iterable[Batch]:
        if len(batch):
            if self._adds_weights and batch.weights is None:
                batch = replace(batch.unpack_records(), weights=np.ones(len(batch), np.int64))
            frame = convert_packed_records(batch.records) if batch.is_packed and self._sink._writes_frames else None
            with translate_connector_errors(self.context):
                if batch.weights is None:
                    self._writer.write(batch.unpack_records().records if frame is None else frame)
                else:
                    self._write_changes(to_frame(batch.records), batch.weights, batch.keys)
            self.context.counters["written"] += len(batch)
        return ()

    def _write_changes(self, rows: pl.DataFrame, weights: IntArray, keys: Any) -> None:
        if self._sink.accepts_weights:
            self._writer.write(rows.hstack([pl.Series(WEIGHT_COLUMN, weights)]))
            return
        from tidegate.runtime.tables.frames import find_final_changes  # Imports the compiler's back end.

        indices = find_final_changes(keys, weights)
        rows, weights = rows[indices], weights[indices]
        for apply_rows, is_selected in ((self._writer.delete, weights < 0), (self._writer.write, weights > 0)):
            if is_selected.any():
                apply_rows(rows.filter(is_selected))

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        with translate_connector_errors(self.context):
            if (prepared := self._writer.prepare(barrier.checkpoint, barrier.closes_output)) is not None:
                self._pending_transactions.append((barrier.checkpoint, prepared))
            in_progress = self._writer.in_progress()
        pending = (
            self._pending_transactions
            if in_progress is None
            else [*self._pending_transactions, (barrier.checkpoint, in_progress)]
        )
        return [Segment.from_value(PENDING_LABEL, pending)] if pending else []

    def notify_checkpoint_complete(self, checkpoint_id: int) -> None:
        with translate_connector_errors(self.context):
            while self._pending_transactions and self._pending_transactions[0][0] <= checkpoint_id:
                self._writer.commit(self._pending_transactions[0][1])
                del self._pending_transactions[0]

    def close(self, finished: bool) -> None:
        with translate_connector_errors(self.context):
            self._writer.close(finished)


class DeadLetterOperator(SinkOperator):
    """Most jobs have no dead letters, so the sink is opened only when there is something to write or recover."""

    def open(self) -> None:
        if self._restored_transactions:
            super().open()

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return super().snapshot_state(barrier) if "_writer" in vars(self) else []

    def close(self, finished: bool) -> None:
        if "_writer" in vars(self):
            super().close(finished)
