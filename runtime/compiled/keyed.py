"""The base of executors with keyed state.

The state moves from the operator's `KeyedState` to a `StateTable` while kernels run, and back when CPython is needed.
A snapshot is a log in the format of `KeyedState`, so it restores with or without compilation, at any parallelism.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.columns import PackedValues, Words, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.kernel import Kernel
from tidegate.compiler.shapes import Shape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch, Mask
from tidegate.runtime.compiled.executor import Executor
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.context import OperatorContext
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import Segment

ABSENT = shapes.SingletonShape(type(...), ...)  # The first alternative of each variable, so a new row has it.

ROWS_PER_SEGMENT = 1 << 16
_MAX_SMALL_SEGMENTS = 64


class KeyedExecutor(Executor):
    """Subclasses convert between the operator's key states and the table's variables."""

    table: StateTable | None = None

    def __init__(self, context: OperatorContext, keyed_state: KeyedState[Any], names: Sequence[str]) -> None:
        """`names` are the state variables."""
        self.keyed_state, self.names = keyed_state, names
        self._memory = context.subtask_context.memory_manager
        self._must_spill = False
        self._segments: list[Segment] = []
        self.logged_row_count: int | None = None  # None if the next snapshot must replace the log.
        self._memory.register_spillable(self)

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        """Return the values of `KEY` and of each variable, for the operator's key states."""
        raise NotImplementedError

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        raise NotImplementedError

    def partition_slots(self, table: StateTable, slots: Words) -> list[Words]:
        """Divide `slots` among segments. A segment must have all rows of its keys."""
        return np.split(slots, range(ROWS_PER_SEGMENT, len(slots), ROWS_PER_SEGMENT)) if len(slots) else []

    def take_timers(self) -> None:
        """Move the operator's timers to the executor, after the table has been loaded."""

    def return_timers(self) -> None:
        """Move the executor's timers to the operator."""

    @property
    def has_state(self) -> bool:
        return self.table is not None

    @property
    def spillable_bytes(self) -> int:
        return 0 if self.table is None or self._must_spill else self.table.byte_count

    def spill_to_disk(self, byte_count: int) -> None:
        """A kernel may be suspended, so the state moves to `keyed_state`, which spills it, before the next batch."""
        self._must_spill = True

    def is_profitable(self, batch: Batch) -> bool:
        self._memory.spill_if_over_budget()
        return not self._must_spill and super().is_profitable(batch)

    def get_initial_variables(self, key: Shape) -> dict[str, Shape]:
        return {KEY: key, **dict.fromkeys(self.names, ABSENT)}

    def prepare_table(self, inputs: Mapping[str, PackedValues], key: Shape) -> tuple[Kernel, StateTable]:
        """Return a kernel, and the table with all state in that kernel's shapes."""
        if (table := self.table) is not None:
            table.collect_garbage()
            key = shapes.unify_shapes([table.variables[KEY], key])
            kernel = self.kernels.get_kernel(inputs, {**table.variables, KEY: key})
            self.table = table.widen_to(kernel.signature.state)
            return kernel, self.table
        if len(self.keyed_state) > len(self.keyed_state.state_by_key):
            raise UnsupportedCodeError("its state exceeds state_memory_mb")
        variables = self.get_initial_variables(key)
        if not self.kernels.kernel:  # An unsupported function must not cost the packing of a large state.
            input_shapes = {name: values.shape for name, values in inputs.items()}
            variables = dict(self.kernels.trace_function(input_shapes, variables).signature.state)
        mutable_ids = set[int]()
        entries = self.flatten_entries(self.keyed_state.state_by_key)
        packed = {name: pack_values(values, mutable_ids) for name, values in entries.items()}
        variables = {name: shapes.unify_shapes([shape, packed[name].shape]) for name, shape in variables.items()}
        kernel = self.kernels.get_kernel(inputs, variables)
        table = StateTable(kernel.signature.state)
        if entries[KEY]:
            slots = table.find_slots(packed[KEY])
            for name in self.names:
                table.write_variable(name, slots, packed[name])
        self.table = table
        self.take_timers()
        self.keyed_state.clear_entries()
        return kernel, table

    def find_present_rows(self) -> Mask:
        """Return which rows have a value in any variable."""
        assert self.table is not None
        is_present = np.zeros(len(self.table), np.bool_)
        for name in self.names:
            if self.table.variables[name] != ABSENT:
                is_present |= self.table.rows[:, self.table.get_word_range(name).start] != 0
        return is_present

    def snapshot_state(self) -> list[Segment]:
        """Append the dirty rows to the log, or replace the log if it would have more than twice the state's rows."""
        table = self.table
        assert table is not None
        slots, is_present = table.take_dirty_slots(), self.find_present_rows()
        present_count = int(np.count_nonzero(is_present))
        is_long = len(self._segments) > _MAX_SMALL_SEGMENTS + 2 * present_count // ROWS_PER_SEGMENT
        if self.logged_row_count is None or self.logged_row_count + len(slots) > 2 * present_count or is_long:
            self._segments, self.logged_row_count, slots = [], 0, np.flatnonzero(is_present)
        for segment_slots in self.partition_slots(table, slots):
            self._segments.append(self._memory.create_value_segment("cells", self.read_entries(table, segment_slots)))
            self.logged_row_count += len(segment_slots)
        if 2 * present_count < len(table):
            self.retain_rows(is_present)
        return list(self._segments)

    def retain_rows(self, mask: Mask) -> None:
        assert self.table is not None
        self.table.retain_rows(mask)

    def release_state(self) -> int:
        if (table := self.table) is None:
            return 0
        self._must_spill, state = True, self.keyed_state  # The table no longer counts toward the memory budget.
        for slots in self.partition_slots(table, np.flatnonzero(self.find_present_rows())):
            entries = zip(*self.read_entries(table, slots).build_entries())
            while chunk := dict(islice(entries, state.max_pinned_keys)):
                with state.pin_keys(chunk):
                    state.state_by_key.update(chunk)
        self.return_timers()
        self.table, self._must_spill, self._segments, self.logged_row_count = None, False, [], None
        return len(table)
