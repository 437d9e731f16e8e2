"""`join(...).window(...).apply(function)`, with its pairs found on columns if both inputs are tables.

Either operator restores the state of the other, because an edit of the job can change which one runs.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import polars as pl

from tidegate.runtime.batch import MAX_OUTPUT_ROWS, Batch, IntArray, to_int_array
from tidegate.runtime.compiled.pure_calls import CompiledPairFunction
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.pacing import Pacer
from tidegate.runtime.packed_records import concat_packed_records
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.timers import EVENT
from tidegate.runtime.rows import to_rows
from tidegate.runtime.tables.frames import drop_internal_columns
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.temporal.interval_join import ColumnarIntervalJoinOperator
from tidegate.runtime.temporal.join_operator import BUFFER_NAMES
from tidegate.runtime.temporal.time_buffer import TimeBuffer
from tidegate.runtime.temporal.timed_rows import TIME_COLUMN, get_integers, group_keys, iter_timed_rows, select_keys
from tidegate.runtime.udf_calls import call_per_record
from tidegate.runtime.values.keys import key_frame_to_list
from tidegate.runtime.windows.general.specialized import SlidingWindowOperator
from tidegate.runtime.windows.panes import CONTENTS, EMPTY, END
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState


class ObjectWindowJoinOperator(SlidingWindowOperator):
    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        for input_index, name in enumerate(BUFFER_NAMES):
            buffer = TimeBuffer(self.context.subtask_context.memory_manager, name)
            buffer.runs.restore_state(restored_state)
            while buffer.runs.get_min_sort_key() is not None:
                [rows] = buffer.pop_partitions(buffer.get_increment_limit(), 1)
                keys, records = key_frame_to_list(select_keys(rows)), to_rows(drop_internal_columns(rows))
                for key, record, time in zip(keys, records, get_integers(rows, TIME_COLUMN).tolist()):
                    self._add_to_pane(key, time, (input_index, record))

    def _add_to_pane(self, key: Any, last_time: int, item: tuple[int, Any]) -> None:
        tag = tuple(self._assigner.get_window(self._assigner.get_first_open_number(last_time - 1)))
        with self.state.pin_keys([key]):
            if tag not in (key_state := self.state.state_by_key.setdefault(key, {})):
                key_state[tag] = [*tag, [], 0, last_time, None]
                self.timers[EVENT].add_timer(last_time, (key, tag))
            key_state[tag][CONTENTS].append(item)


class TableWindowJoinOperator(ColumnarIntervalJoinOperator):
    """Joins a few keys at a time, so that a barrier need not wait for all calls of a slow function."""

    adds_window_bounds = False
    max_pair_count = MAX_OUTPUT_ROWS

    def __init__(
        self,
        context: OperatorContext,
        window: WindowSpec,
        function: Callable[[Any, Any], Any],
        *,
        is_compiled: bool = False,
    ) -> None:
        super().__init__(context, len(window.key_names), JoinLayout("inner"), None, (0, 0), window)
        self.has_keyed_output = False  # The function's results need not be picklable.
        self._function, self._binder, self._pacer = function, StateBinder(context), Pacer()
        self._is_compiled = is_compiled
        self._compiled_function: CompiledPairFunction | None = None

    def open(self) -> None:
        self._function = self._binder.bind_function(self._function, {})
        if self._is_compiled:
            self._compiled_function = CompiledPairFunction(self._function, self.context, takes_context=False)

    def describe_compilation(self) -> str | None:
        return self._compiled_function.policy.description if self._compiled_function else None

    def close(self, finished: bool) -> None:
        self._binder.close()

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        keys, groups = group_keys(*inputs[:2])
        start, clock = 0, self.context.subtask_context.clock
        while start < len(keys) and not self.context.is_interrupted:
            started, stop = clock(), min(len(keys), start + self._pacer.row_limit)
            parts = [rows.filter((start <= each) & (each < stop)) for rows, each in zip(inputs, groups)]
            yield from super().process_rows(parts, max_time)
            yield pl.DataFrame()  # Has the results emitted, so that their calls count for this increment.
            self._pacer.record_increment(clock() - started, stop - start)
            start = stop
        for buffer, rows, each in zip(self.buffers, inputs, groups):
            buffer.add_rows(rows.filter(each >= start))

    def combine_records(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([left.to_struct("left"), right.to_struct("right")])

    def build_output_batch(self, results: pl.DataFrame | None, values: IntArray) -> Batch:
        batch = super().build_output_batch(results, values)
        if results is None:
            return batch
        sides = [Batch(results[name].struct.unnest()) for name in ("left", "right")]
        if self._compiled_function and (runs := self._compiled_function.compute_outputs(*sides)):
            return batch.with_records(concat_packed_records([outputs[MAIN_OUTPUT].values for outputs in runs]))
        function, pairs = self._function, list(zip(*map(Batch.to_rows, sides)))
        records, kept_indices = call_per_record(lambda pair: clone_record(function(*pair)), pairs, self.context)
        return batch.with_records(records) if kept_indices is None else batch.take_rows(kept_indices, records)

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        panes = KeyedState[dict[Any, Any]](self.context.subtask_context.memory_manager)
        panes.restore_state(restored_state)
        for input_index in (0, 1):
            items = (
                (key, pane[END] - 1, record)
                for key, key_state in panes.iter_entries()
                for tag, pane in key_state.items()
                if not isinstance(tag, str) and pane[CONTENTS] is not EMPTY
                for index, record in pane[CONTENTS]
                if index == input_index
            )
            for chunk in batched(items, MAX_OUTPUT_ROWS, strict=False):
                keys, times, records = map(list, zip(*chunk))
                batch = Batch(records, to_int_array(times), keys=keys)
                for _, rows in iter_timed_rows(batch, {}, self.key_count, self.context):
                    self.buffers[input_index].add_rows(rows)
        panes.clear_entries()
