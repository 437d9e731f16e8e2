"""The executor for tumbling and sliding event-time windows without allowed lateness."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tidegate.compiler.columns import PackedValues, Words, pack_integers, pack_struct
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.kernel_tracer import read_input, read_state, write_state
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.state_table import KEY
from tidegate.runtime.batch import ROWS_PER_SLICE, Batch, IntArray, Mask
from tidegate.runtime.compiled.executor import Execution, Progress, pack_keys, pack_records
from tidegate.runtime.compiled.overrides import add_to_accumulator
from tidegate.runtime.compiled.panes import PaneExecutor, validate_timestamps
from tidegate.runtime.lateness import get_possibly_late_mask
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.windows.assigners import Sliding
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.panes import CONTENTS, START


class SlidingWindowExecutor(PaneExecutor):
    """A row has the key (record's key, window number). Rows are in the order of creation, as timers are."""

    layout = "panes"

    def __init__(self, operator: WindowOperator, binder: StateBinder) -> None:
        super().__init__(operator, binder)
        assert isinstance(operator._assigner, Sliding)
        self._assigner = operator._assigner
        self.max_rows = max(1, ROWS_PER_SLICE // -(-self._assigner.size // self._assigner.every))

    def add_record(self) -> None:
        """Kernel code."""
        write_state("accumulator", add_to_accumulator(self.fold, read_state("accumulator"), read_input("record")))

    def read_keys(self, slots: Words) -> PackedValues:
        assert self.table is not None
        return self.table.read_variable(KEY, slots).split_parts()[0]

    def get_bounds(self, slots: Words) -> tuple[IntArray, IntArray]:
        return self._assigner.get_bounds(self.get_ranks()[slots])

    def get_last_timestamp(self, rank: int) -> int:
        return self._assigner.get_window(rank).last

    def get_first_open_rank(self, watermark: int) -> int:
        return int(self._assigner.get_first_open_numbers(np.array([watermark]))[0])

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        keys, panes = self.list_operator_panes(entries)
        starts = np.array([pane[START] for pane in panes], np.int64)
        numbers = self._assigner.get_number_ranges(starts)[1]
        if (self._assigner.get_bounds(numbers)[0] != starts).any():
            raise UnsupportedCodeError("several windows have the same start")
        return {KEY: list(zip(keys, numbers.tolist())), "accumulator": [pane[CONTENTS] for pane in panes]}

    def prepare_batch(self, batch: Batch) -> Execution:
        if not len(batch):
            return self._process_batch(batch, None, np.zeros(0, np.int64), None)
        timestamps = validate_timestamps(batch)
        first, last = self._assigner.get_number_ranges(timestamps)
        watermarks, missed = (
            np.maximum(batch.get_effective_watermarks(self.operator.watermark), self.operator.watermark),
            None,
        )
        if get_possibly_late_mask(timestamps, watermarks, is_merging=False).any():
            context = self.operator.context
            is_late, _, first_open = self.window_spec.classify_sliding_records(
                timestamps, first, last, watermarks, context
            )
            missed, first = (is_late, (first < first_open) & ~is_late, first), first_open
        records, keys, indices, numbers = pack_records(batch.records), pack_keys(batch), None, last
        if first is not last and ((counts := np.maximum(last - first + 1, 0)) != 1).any():
            indices = np.repeat(np.arange(len(batch)), counts)
            numbers = np.arange(len(indices)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
            records, keys = records[indices], keys[indices]
        pane_keys = pack_struct(tuple, (0, 1), [keys, pack_integers(numbers)], len(keys))
        kernel, table = self.prepare_table({"record": records}, pane_keys.shape)
        if missed and missed[0].any():
            self.validate_late_records(batch.filter_rows(missed[0]))
        slots = table.find_slots(pane_keys)
        if len(numbers):
            self.lower_first_rank(int(numbers.min()))
        return self._process_batch(
            batch, KernelInvocation(kernel, {"record": records}, table, slots), slots, indices, missed
        )

    def _add_records(self, invocation: KernelInvocation, slots: Words, indices: IntArray | None) -> int | None:
        """Return the index of the record that the kernel has abandoned, if any. `indices` maps `slots` to records."""
        assert self.table is not None
        saved_rows = self.table.rows[slots[:0] if indices is None else slots]
        if (stop := invocation.run_until_abandoned(0, len(slots))) == len(slots):
            return None
        if indices is None:
            return stop
        self.table.rows[slots] = saved_rows  # The record may already have been added to some of its windows.
        record_start = int(np.searchsorted(indices, indices[stop]))
        invocation.run_until_abandoned(0, record_start)
        return int(indices[stop])

    def _process_batch(
        self,
        batch: Batch,
        invocation: KernelInvocation | None,
        slots: Words,
        indices: IntArray | None,
        missed: tuple[Mask, Mask, IntArray] | None = None,
    ) -> Execution:
        """`missed` has which records are late, which are partly late, and the number of their first windows."""
        abandoned_index = self._add_records(invocation, slots, indices) if invocation else None
        record_count = len(batch) if abandoned_index is None else abandoned_index
        self.start_slice(batch if abandoned_index is None else batch.slice_rows(0, record_count))
        collector = self.operator.collector
        if missed and record_count:
            is_late, is_partly_late, first_numbers = (
                missed[0][:record_count],
                missed[1][:record_count],
                missed[2][:record_count],
            )
            collector.late_indices += np.flatnonzero(is_late).tolist()
            last_timestamps = self._assigner.get_bounds(first_numbers[is_partly_late])[1] - 1
            watermarks = collector.effective_watermarks[is_partly_late]
            self.window_spec.record_missed_windows(last_timestamps, watermarks, self.operator.context, len(watermarks))
        update_count = yield from self.fire_due_panes()
        yield from self.finish_slice(update_count)
        return Progress(record_count, update_count, abandoned_index is not None)
