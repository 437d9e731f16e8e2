"""Rolling aggregates: for each record, the result over all of its key's records so far."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import ROWS_PER_SLICE, Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.ownership.undo_log import UndoLog
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.slices import iter_pinnable_slices
from tidegate.runtime.windows.folds import Fold
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState, Segment


class RollingAggregateOperator(Operator):
    """A key's state is a one-item list of the fold's accumulator, because the accumulator may be None."""

    def __init__(self, context: OperatorContext, fold: Fold) -> None:
        super().__init__(context)
        self._fold = copy.copy(fold)
        self._binder = StateBinder(context)
        self._undo_log = UndoLog()
        self._state = KeyedState[list[Any]](context.subtask_context.memory_manager)

    def restore_state(self, restored_state: RestoredState) -> None:
        self._state.restore_state(restored_state)

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return self._state.snapshot_state()

    def open(self) -> None:
        self._fold.open(self._bind_function)

    def _bind_function(self, function: Any) -> Any:
        self._undo_log.inspect_functions(function)
        return self._binder.bind_function(function, {})

    def close(self, finished: bool) -> None:
        self._binder.close()

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for batch_slice in iter_pinnable_slices(batch, self._state, ROWS_PER_SLICE):
            yield (
                self._aggregate_slice(*self._fold.extract_inputs(batch_slice, self.context))
                if len(batch_slice)
                else batch_slice
            )
            self.watermark = batch_slice.watermark_updates.get_final_watermark(self.watermark)

    def _aggregate_slice(self, batch_slice: Batch, items: list[Any]) -> Batch:
        keys, state_by_key, fold = batch_slice.list_keys(), self._state.state_by_key, self._fold
        # A built-in fold's result is already a shallow copy, which suffices for a row of primitive values.
        is_flat = isinstance(batch_slice.records, pl.DataFrame) and not any(
            dtype.is_nested() for dtype in batch_slice.records.dtypes
        )
        is_already_copied, add_input, get_result = fold.is_pure and is_flat, fold.add_input, fold.get_result
        undo_log = self._undo_log if self.context.subtask_context.dead_letter_errors and not fold.is_pure else None
        results: list[Any] = []
        failed_indices: list[int] = []
        with self._state.pin_keys(keys):
            for key, item in zip(keys, items):
                if undo_log:
                    undo_log.begin_call()
                    undo_log.protect_entry(state_by_key, key)
                try:
                    if (key_state := state_by_key.get(key)) is None:
                        key_state = state_by_key[key] = [fold.create_from_input(item)]
                    else:
                        key_state[0] = add_input(key_state[0], item)
                    results.append(
                        get_result(key_state[0]) if is_already_copied else clone_record(get_result(key_state[0]))
                    )
                    if undo_log:
                        undo_log.commit()
                except Exception as error:
                    self._undo_log.roll_back()
                    failed_indices.append(index := len(results) + len(failed_indices))
                    self.context.handle_record_error(error, batch_slice.slice_rows(index, index + 1).to_rows()[0])
        return (
            batch_slice.take_rows(np.delete(np.arange(len(batch_slice)), failed_indices), results)
            if failed_indices
            else batch_slice.with_records(results)
        )
