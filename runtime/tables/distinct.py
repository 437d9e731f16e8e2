"""`distinct()` without a time limit, whose state is a set of keys. Integer and string columns are kept in a table.

Either operator restores the state of the other, because an edit of the job can change which one runs.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np

from tidegate.runtime.batch import MAX_OUTPUT_ROWS, Batch, Mask
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.operators.distinct import DistinctOperator
from tidegate.runtime.tables.frames import build_key_columns, group_rows
from tidegate.runtime.tables.state_table import StateTable
from tidegate.runtime.temporal.operator import name_step_in_errors
from tidegate.runtime.values.keys import key_frame_to_list
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState, Segment

_TABLE_NAME = "keys"


class ObjectDistinctOperator(DistinctOperator):
    def __init__(self, context: OperatorContext, has_event_time: bool) -> None:
        super().__init__(context, 2 * MAX_TIME, has_event_time)

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        table = StateTable(self.context.subtask_context.memory_manager, _TABLE_NAME)
        table.restore_state(restored_state)
        for _, rows in table.iter_rows():
            for keys in batched(key_frame_to_list(rows), MAX_OUTPUT_ROWS, strict=False):
                with self.state.pin_keys(keys):
                    for key in keys:
                        self.add_first_record(key, 0)


class TableDistinctOperator(Operator):
    def __init__(self, context: OperatorContext, key_count: int) -> None:
        super().__init__(context)
        self._key_count = key_count
        self._seen_keys = StateTable(context.subtask_context.memory_manager, _TABLE_NAME)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        self.watermark = batch.watermark_updates.get_final_watermark(self.watermark)
        yield replace(batch, keys=None).filter_rows(self._add_keys(batch)) if len(batch) else batch

    def _add_keys(self, batch: Batch) -> Mask:
        """Return a mask of the records that are the first with their key."""
        with name_step_in_errors(self.context):
            keys = build_key_columns(batch, self._key_count)
            first_indices = group_rows(keys)[0]
            new_indices = np.delete(first_indices, self._seen_keys.find_matches(keys[first_indices]).key_indices)
            self._seen_keys.update_rows(new_rows=keys[new_indices])
        is_first = np.zeros(len(keys), np.bool_)
        is_first[new_indices] = True
        return is_first

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return self._seen_keys.snapshot_state()

    def restore_state(self, restored_state: RestoredState) -> None:
        self._seen_keys.restore_state(restored_state)
        cells = KeyedState[Any](self.context.subtask_context.memory_manager)
        cells.restore_state(restored_state)
        for keys in batched((key for key, _ in cells.iter_entries()), MAX_OUTPUT_ROWS, strict=False):
            self._add_keys(Batch(list(keys), keys=list(keys)))
        cells.clear_entries()
