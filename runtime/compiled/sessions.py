"""The executor for event-time session windows with a fixed gap, and without allowed lateness."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.backend.jit import compile_native_function
from tidegate.compiler.columns import PackedValues, Words, pack_integers, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.kernel_tracer import read_input, read_state, read_state_at, write_state
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.memory import get_address
from tidegate.compiler.shapes import INT, StructShape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.compiled import session_loop as loop
from tidegate.runtime.compiled.executor import Execution, Progress, pack_keys, pack_records
from tidegate.runtime.compiled.overrides import add_to_accumulator
from tidegate.runtime.compiled.panes import MAX_TIMESTAMP, PaneExecutor, validate_timestamps
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.panes import CONTENTS, END, START

_SESSION_KEY = StructShape(tuple, (0, 1, 2, 3), (INT,) * 4)  # The words from `loop.KEY_SLOT` to `loop.END`.
_NEWEST_LINK = "newest link"


class SessionExecutor(PaneExecutor):
    """A row is a session, and its rank is its end. A second table has a row for each key."""

    layout = "sessions"

    def __init__(self, operator: WindowOperator, binder: StateBinder) -> None:
        super().__init__(operator, binder)
        self._gap: int = vars(operator._assigner)["gap"]
        if self._gap > MAX_TIMESTAMP:
            raise UnsupportedCodeError("the gap reaches the end of time")
        self._keys = _create_key_table(shapes.EMPTY_UNION)

    def add_record(self) -> None:
        """Kernel code."""
        accumulator, merged_slot = read_state("accumulator"), read_input("merged slot")
        if merged_slot != loop.NO_SLOT:
            newer = read_state_at("accumulator", merged_slot)
            assert accumulator is not ... and newer is not ...
            accumulator = self.fold.merge_accumulators(accumulator, newer)
        write_state("accumulator", add_to_accumulator(self.fold, accumulator, read_input("record")))

    def read_keys(self, slots: Words) -> PackedValues:
        assert self.table is not None
        return self._keys.read_variable(KEY, self.table.rows[slots, loop.KEY_SLOT])

    def get_bounds(self, slots: Words) -> tuple[IntArray, IntArray]:
        assert self.table is not None
        return self.table.rows[slots, loop.START], self.table.rows[slots, loop.END]

    def get_last_timestamp(self, rank: int) -> int:
        return rank - 1

    def get_first_open_rank(self, watermark: int) -> int:
        return watermark + 2

    @property
    def spillable_bytes(self) -> int:
        table_bytes = super().spillable_bytes
        return table_bytes and table_bytes + self._keys.byte_count

    # The key table and the links.

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        keys, panes = self.list_operator_panes(entries)
        if not all(pane[START] + self._gap <= pane[END] <= 2 * MAX_TIMESTAMP for pane in panes):
            raise UnsupportedCodeError("a session has another gap, or is at the end of time")
        self._keys = _create_key_table((packed_keys := pack_values(keys)).shape)
        key_slots = self._keys.find_slots(packed_keys).tolist()
        session_keys = [(slot, 0, pane[START], pane[END]) for slot, pane in zip(key_slots, panes)]
        return {KEY: session_keys, "accumulator": [pane[CONTENTS] for pane in panes]}

    def take_timers(self) -> None:
        super().take_timers()
        self._link_sessions()

    def return_timers(self) -> None:
        super().return_timers()
        self._keys = _create_key_table(shapes.EMPTY_UNION)

    def retain_rows(self, mask: Mask) -> None:
        super().retain_rows(mask)
        assert self.table is not None
        key_slots = self.table.rows[:, loop.KEY_SLOT]
        self._keys.retain_rows(is_used := np.bincount(key_slots, minlength=len(self._keys)) > 0)
        key_slots[:] = (np.cumsum(is_used) - 1)[key_slots]
        self._link_sessions()

    def _link_sessions(self) -> None:
        """Every row must be present, and every key must have a session."""
        assert self.table is not None
        rows = self.table.rows
        slots = np.lexsort((rows[:, loop.START], rows[:, loop.KEY_SLOT]))
        is_oldest = np.diff(rows[slots, loop.KEY_SLOT], prepend=-1) != 0
        rows[slots, loop.OLDER_LINK] = np.where(is_oldest, 0, np.roll(slots, 1) + 1)
        self._keys.rows[:, -1] = slots[np.roll(is_oldest, -1)] + 1

    # Batches.

    def prepare_batch(self, batch: Batch) -> Execution:
        if not len(batch):
            return self._process_batch(batch, None, np.zeros((0, 0), np.int64))
        timestamps, keys = validate_timestamps(batch), pack_keys(batch)
        arrays = np.empty((loop.CONTROL_SIZE - loop.KEY_SLOTS, len(batch)), np.int64)
        key_slots, times, operator_watermarks, effective_watermarks, slots, merged_slots = arrays
        inputs = {"record": pack_records(batch.records), "merged slot": pack_integers(merged_slots)}
        kernel, table = self.prepare_table(inputs, _SESSION_KEY)
        self._keys.collect_garbage()
        self._keys = self._keys.widen_to(
            _get_key_variables(shapes.unify_shapes([self._keys.variables[KEY], keys.shape]))
        )
        key_slots[:], times[:] = self._keys.find_slots(keys), timestamps
        operator_watermarks[:] = self.pack_times(batch)["watermark"].columns[0]
        np.maximum(
            batch.get_effective_watermarks(self.operator.watermark), operator_watermarks, out=effective_watermarks
        )
        if (may_be_late := timestamps + self._gap - 1 <= effective_watermarks).any():
            self.validate_late_records(batch.filter_rows(may_be_late))
        if not may_be_late.all():
            self.lower_first_rank(int(timestamps[~may_be_late].min()) + self._gap)
        return self._process_batch(batch, KernelInvocation(kernel, inputs, table, slots), arrays)

    def _add_records(self, invocation: KernelInvocation, arrays: Words) -> int:
        """Return the number of processed records. `arrays` has a row for each array of the control block."""
        table, start, stop = self.table, 0, arrays.shape[1]
        assert table is not None
        header = [invocation.kernel.address, get_address(invocation.context), get_address(self._keys.header)]
        header += [self._keys.rows.shape[1] - 1, get_address(table.header), self._gap]
        control = np.array([*header, *map(get_address, arrays)])
        while True:
            table.reserve_rows(1)
            matrices = invocation.allocate_buffers(stop - start)
            index = compile_native_function(loop.add_records)(get_address(control), start, stop)
            if invocation.collect_result(matrices, index, start).is_abandoned or index == stop:
                return index
            start = index

    def _process_batch(self, batch: Batch, invocation: KernelInvocation | None, arrays: Words) -> Execution:
        record_count = self._add_records(invocation, arrays) if invocation else 0
        processed = self.start_slice(batch if record_count == len(batch) else batch.slice_rows(0, record_count))
        min_update_count = 0
        if record_count:
            _, times, operator_watermarks, effective_watermarks, slots, _ = arrays[:, :record_count]
            is_late = slots == loop.NO_SLOT
            self.operator.collector.late_indices += np.flatnonzero(is_late).tolist()
            last_timestamps = times[is_late] + self._gap - 1
            self.window_spec.record_missed_windows(
                last_timestamps, effective_watermarks[is_late], self.operator.context
            )
            # A record behind the watermark can overlap a due session, and a checkpoint must not have both.
            if (times - 1 <= operator_watermarks).any():
                min_update_count = int(np.searchsorted(processed.watermark_updates.positions, record_count))
        update_count = yield from self.fire_due_panes(min_update_count)
        yield from self.finish_slice(update_count)
        return Progress(record_count, update_count, record_count < len(batch))


def _get_key_variables(key: shapes.Shape) -> dict[str, shapes.Shape]:
    return {KEY: key, _NEWEST_LINK: INT}


def _create_key_table(key: shapes.Shape) -> StateTable:
    return StateTable(_get_key_variables(key))
