"""`interval_join(...).process(function)`, with its pairs found on columns if both inputs are tables.

Either operator restores the state of the other, because an edit of the job can change which one runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import MAX_OUTPUT_ROWS, Batch, IntArray, to_int_array
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.compiled.pure_calls import CompiledPairFunction
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.job_graph import MAIN_OUTPUT, Barrier
from tidegate.runtime.lateness import get_closed_through
from tidegate.runtime.operators.interval_join import IntervalJoinOperator, PairOrder
from tidegate.runtime.rows import to_rows
from tidegate.runtime.tables.frames import drop_internal_columns, find_null_keys, group_rows
from tidegate.runtime.tables.state_table import StateTable
from tidegate.runtime.temporal.operator import name_step_in_errors
from tidegate.runtime.temporal.ordering import argsort_columns, expand_ranges, search_columns, split_by_total
from tidegate.runtime.temporal.timed_rows import (
    NANOS_COLUMN,
    SEQUENCE_COLUMN,
    TIME_COLUMN,
    get_integers,
    iter_timed_rows,
    select_keys,
)
from tidegate.runtime.values.keys import key_frame_to_list
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState, Segment

_TABLE_NAMES = ("left", "right")
_BUCKET_COLUMN = f"{INTERNAL_PREFIX}bucket"  # The time divided by the interval's length. Two buckets cover an interval.
_WATERMARK_COLUMN = f"{INTERNAL_PREFIX}watermark"
_MIN_SWEEP_ROWS = 50_000


class ObjectIntervalJoinOperator(IntervalJoinOperator):
    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        for input_index, name in enumerate(_TABLE_NAMES):
            table = StateTable(self.context.subtask_context.memory_manager, name)
            table.restore_state(restored_state)
            for _, rows in table.iter_rows():
                columns = (
                    get_integers(rows, name).tolist() for name in (TIME_COLUMN, _WATERMARK_COLUMN, SEQUENCE_COLUMN)
                )
                records = to_rows(drop_internal_columns(rows))
                for key, record, *order in zip(key_frame_to_list(select_keys(rows)), records, *columns):
                    with self.state.pin_keys([key]):
                        self.store_record(input_index, key, record, *order)
            table.update_rows(deleted_ids=np.concatenate([to_int_array(), *(ids for ids, _ in table.iter_rows())]))


class TableIntervalJoinOperator(IntervalJoinOperator):
    """Emits the same results in the same order as its base class.

    Rows are stored in order of arrival, so expired ones are removed by a scan, once about half have expired.
    """

    def __init__(
        self,
        context: OperatorContext,
        lower: int,
        upper: int,
        function: Any,
        key_count: int,
        *,
        is_compiled: bool = False,
    ) -> None:
        super().__init__(context, lower, upper, function)
        self._key_count, self._bucket_ms = key_count, max(1, upper - lower)
        self._tables = [StateTable(context.subtask_context.memory_manager, name) for name in _TABLE_NAMES]
        self._sweep_row_count, self._sweep_watermark = 0, MIN_TIME
        self._is_compiled = is_compiled
        self._compiled_function: CompiledPairFunction | None = None

    def open(self) -> None:
        if self._is_compiled:
            function = self._binder.bind_function(self._function, {})
            self._compiled_function = CompiledPairFunction(function, self.context, takes_context=True)
        super().open()

    def describe_compilation(self) -> str | None:
        return self._compiled_function.policy.description if self._compiled_function else None

    def _process_slice(self, input_slice: Batch) -> Iterator[Batch]:
        self._start_slice(input_slice)
        if len(input_slice):
            with name_step_in_errors(self.context):
                yield from self._match_rows(self.collector.batch_slice)
        yield from self.drain_final_batches()
        self.watermark = input_slice.watermark_updates.get_final_watermark(self.watermark)
        if self.watermark > self._sweep_watermark or sum(map(len, self._tables)) > self._sweep_row_count:
            self._remove_expired_rows()

    def _match_rows(self, batch: Batch) -> Iterator[Batch]:
        assert batch.timestamps is not None
        closed_through = get_closed_through(self.collector.effective_watermarks, 1)
        self.collector.late_indices += np.flatnonzero(is_late := batch.timestamps <= closed_through).tolist()
        # The weights track each record's index.
        indexed = replace(batch, weights=np.arange(len(batch)), record_watermarks=closed_through + 1)
        for part, rows in self._iter_stored_rows(indexed.filter_rows(~is_late)):
            assert part.weights is not None
            yield from self._probe_table(batch.input_index, rows, part.weights)
            self._tables[batch.input_index].update_rows(new_rows=rows)

    def _iter_stored_rows(self, batch: Batch) -> Iterator[tuple[Batch, pl.DataFrame]]:
        for part, rows in iter_timed_rows(batch, {}, self._key_count, self.context):
            if len(part) and (has_key := ~find_null_keys(select_keys(rows))).any():
                buckets = pl.Series(_BUCKET_COLUMN, get_integers(rows, TIME_COLUMN) // self._bucket_ms)
                rows = rows.hstack([buckets, pl.Series(_WATERMARK_COLUMN, part.record_watermarks)])
                yield part.filter_rows(has_key), rows.drop(NANOS_COLUMN, strict=False).filter(has_key)

    def _probe_table(self, input_index: int, rows: pl.DataFrame, element_indices: IntArray) -> Iterator[Batch]:
        lower, upper = self.match_ranges[input_index]
        row_indices = np.arange(len(rows)).repeat(2)
        times = get_integers(rows, TIME_COLUMN)[row_indices]
        buckets = pl.Series(_BUCKET_COLUMN, (times + lower) // self._bucket_ms + np.tile([0, 1], len(rows)))
        probes = select_keys(rows)[row_indices].hstack([buckets])
        first_indices, groups = group_rows(probes)
        other_groups, other_ids, others = self._tables[1 - input_index].find_matches(probes[first_indices])
        if not len(others):
            return
        is_found = np.bincount(other_groups, minlength=len(first_indices))[groups] > 0
        row_indices, times, groups = row_indices[is_found], times[is_found], groups[is_found]
        other_times = get_integers(others, TIME_COLUMN)
        order = argsort_columns([other_groups, other_times, other_ids])
        sorted_columns = [other_groups[order], other_times[order]]
        starts = search_columns(sorted_columns, [groups, times + lower], "left")
        stops = search_columns(sorted_columns, [groups, times + upper], "right")
        for part in split_by_total(stops - starts, MAX_OUTPUT_ROWS):
            range_indices, positions = expand_ranges(starts[part], stops[part])
            indices = row_indices[part][range_indices]
            yield from self._process_pairs(
                input_index, element_indices[indices], rows[indices], others[order[positions]]
            )

    def _process_pairs(
        self, input_index: int, element_indices: IntArray, rows: pl.DataFrame, others: pl.DataFrame
    ) -> Iterator[Batch]:
        sides, keys = (others, rows) if input_index else (rows, others), select_keys(rows)
        left, right = (Batch(drop_internal_columns(side), get_integers(side, TIME_COLUMN), keys=keys) for side in sides)
        assert left.timestamps is not None and right.timestamps is not None
        orders = _find_orders(rows, others, sides)
        if not self._compiled_function or (runs := self._compiled_function.compute_outputs(left, right)) is None:
            # Each pair has its own row objects, which the function may modify.
            columns = left.timestamps.tolist(), left.to_rows(), right.timestamps.tolist(), right.to_rows()
            yield from self.call_function(
                zip(element_indices.tolist(), left.list_keys(), *columns, map(orders.get, range(len(left))))
            )
            return
        yield from self.collector.drain_batches()
        timestamps = np.maximum(left.timestamps, right.timestamps)
        for outputs in runs:
            if orders and MAIN_OUTPUT in outputs:
                for result_index, pair_index in enumerate(outputs[MAIN_OUTPUT].record_indices.tolist()):
                    if order := orders.get(pair_index):
                        self.set_result_order(order, result_index)
            output_columns = {
                tag: (output.values, element_indices[output.record_indices], timestamps[output.record_indices])
                for tag, output in outputs.items()
            }
            yield from self.collector.drain_columns(output_columns, None)

    def _remove_expired_rows(self) -> None:
        remaining_times = [to_int_array()]
        for table, (_, upper) in zip(self._tables, self.match_ranges):
            expired_ids = [to_int_array()]
            for row_ids, rows in table.iter_rows():
                expiry_times = get_integers(rows, TIME_COLUMN) + upper
                expired_ids.append(row_ids[expiry_times < self.watermark])
                remaining_times.append(expiry_times[expiry_times >= self.watermark])
            table.update_rows(deleted_ids=np.concatenate(expired_ids))
        times = np.concatenate(remaining_times)
        self._sweep_row_count = 2 * len(times) + _MIN_SWEEP_ROWS * bool(len(times))
        self._sweep_watermark = int(np.partition(times, len(times) // 2)[len(times) // 2]) if len(times) else MAX_TIME

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        table_segments = [segment for table in self._tables for segment in table.snapshot_state()]
        return [*table_segments, Segment.from_value("time form", self.time_representation)]

    def restore_state(self, restored_state: RestoredState) -> None:
        representations = map(Segment.load_value, restored_state.iter_segments("time form"))
        self.time_representation = next(filter(None, representations), None)
        lists = KeyedState[dict[Any, Any]](self.context.subtask_context.memory_manager)
        lists.restore_state(restored_state)
        for input_index, table in enumerate(self._tables):
            table.restore_state(restored_state)
            entries = (
                (key, *entry, MIN_TIME, 0)[:5]
                for key, key_state in lists.iter_entries()
                for run in key_state[input_index]
                for entry in run
            )
            for chunk in batched(entries, MAX_OUTPUT_ROWS, strict=False):
                keys, times, records, watermarks, numbers = map(list, zip(*chunk))
                batch = Batch(records, *map(to_int_array, (times, watermarks)), keys=keys)  # type: ignore[misc, arg-type]
                for _, rows in self._iter_stored_rows(replace(batch, sequence_numbers=to_int_array(numbers))):
                    table.update_rows(new_rows=rows)
        lists.clear_entries()


def _find_orders(rows: pl.DataFrame, others: pl.DataFrame, sides: Sequence[pl.DataFrame]) -> dict[int, PairOrder]:
    """Return the order of each pair in which the earlier record affects it, by the pair's index."""
    other_watermarks, other_numbers = get_integers(others, _WATERMARK_COLUMN), get_integers(others, SEQUENCE_COLUMN)
    indices = np.flatnonzero((other_numbers != 0) | (other_watermarks >= get_integers(others, TIME_COLUMN) - 1))
    watermarks = np.maximum(other_watermarks, get_integers(rows, _WATERMARK_COLUMN))[indices].tolist()
    left_numbers, right_numbers = (get_integers(side, SEQUENCE_COLUMN)[indices].tolist() for side in sides)
    return dict(zip(indices.tolist(), zip(watermarks, left_numbers, right_numbers)))
