"""The executors for `count_window`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tidegate.compiler.columns import PackedValues, Words, pack_integers
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.intrinsics import copy_value
from tidegate.compiler.frontend.kernel_tracer import read_input, read_state, write_state
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.shapes import INT, Shape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.executor import Execution, KernelCache, pack_keys, pack_records
from tidegate.runtime.compiled.folding import FoldingExecutor
from tidegate.runtime.compiled.overrides import add_fold_input, add_to_accumulator, extract_fold_input
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.windows.assigners import GLOBAL_WINDOW
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.panes import CONTENTS, FIRING_COUNT, STATE, Pane


class _CountingExecutor(FoldingExecutor):
    """A row is a key's only pane, which a `CountTrigger` fires."""

    def __init__(self, operator: WindowOperator, binder: StateBinder, names: list[str]) -> None:
        super().__init__(operator, binder, names)
        count_trigger = getattr(self.trigger, "trigger", self.trigger)
        self.trigger_count, self.count_name = count_trigger.n, count_trigger.count._name
        self.layout_constants = {"tag": tuple(GLOBAL_WINDOW), "name": self.count_name}
        self.kernels = KernelCache(self.process_record)

    def process_record(self) -> None:
        """Kernel code."""
        raise NotImplementedError

    def list_operator_panes(self, entries: Mapping[Any, Any]) -> list[Pane]:
        panes = [pane for key_state in entries.values() for pane in key_state.values()]
        if len(panes) != len(entries) or any(set(pane[STATE] or ()) - {self.count_name} for pane in panes):
            raise UnsupportedCodeError("the checkpoint has state of another trigger or window function")
        return panes

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        inputs = {"record": record, "timestamp": INT, "watermark": INT}
        return self.kernels.trace_function(inputs, self.get_initial_variables(key)).signature.outputs

    def prepare_batch(self, batch: Batch) -> Execution:
        invocation = None
        if len(batch):
            inputs: dict[str, PackedValues] = {"record": pack_records(batch.records), **self.pack_times(batch)}
            if batch.timestamps is None:
                inputs["timestamp"] = pack_integers(np.full(len(batch), self.operator.context.get_processing_time()))
            kernel, table = self.prepare_table(inputs, (keys := pack_keys(batch)).shape)
            invocation = KernelInvocation(kernel, inputs, table, table.find_slots(keys))
        return self.run_records(batch, invocation, MAX_TIME)


class CountWindowExecutor(_CountingExecutor):
    def __init__(self, operator: WindowOperator, binder: StateBinder) -> None:
        super().__init__(operator, binder, ["accumulator", "count"])

    def process_record(self) -> None:
        accumulator = add_to_accumulator(self.fold, read_state("accumulator"), read_input("record"))
        count = 1 if read_state("count") is ... else read_state("count") + 1
        if count >= self.trigger_count:
            self.emit_window(read_state(KEY), GLOBAL_WINDOW, accumulator)
            accumulator = count = ...
        write_state("accumulator", accumulator)
        write_state("count", count)

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        panes = self.list_operator_panes(entries)
        if any(pane[FIRING_COUNT] or not pane[STATE] for pane in panes):
            raise UnsupportedCodeError("the checkpoint has a window that has fired")
        counts = [pane[STATE][self.count_name] for pane in panes]
        return {KEY: list(entries), "accumulator": [pane[CONTENTS] for pane in panes], "count": counts}

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        variables = {"keys": KEY, "accumulators": "accumulator", "counts": "count"}
        columns = {name: table.read_variable(variable, slots) for name, variable in variables.items()}
        return ColumnarEntries("count window", columns, self.layout_constants)


class SlidingCountWindowExecutor(_CountingExecutor):
    """A row has the elements that a `CountEvictor` would retain. Copies of one pad them to a fixed size."""

    def __init__(self, operator: WindowOperator, binder: StateBinder) -> None:
        super().__init__(operator, binder, ["window"])
        self._positions = tuple(range(self.evictor._n))

    def process_record(self) -> None:
        element = read_input("timestamp"), extract_fold_input(self.fold, read_input("record"))
        window = read_state("window")
        if window is ...:
            window = _repeat_element(element, self._positions), 0, 0, 0
        elements, length, count, firing_count = window
        elements, length, count = (*elements[1:], element), min(length + 1, len(elements)), count + 1
        if count >= self.trigger_count:
            accumulator = ...
            for position in self._positions:
                if position >= len(elements) - length or position == len(elements) - 1:
                    accumulator = add_fold_input(self.fold, accumulator, copy_value(elements[position][1]))
            self.emit_window(read_state(KEY), GLOBAL_WINDOW, accumulator, firing_count)
            count, firing_count = 0, firing_count + 1
        write_state("window", (elements, length, count, firing_count))

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        windows, size = [], len(self._positions)
        for pane in self.list_operator_panes(entries):
            elements, count = pane[CONTENTS][-size:], (pane[STATE] or {}).get(self.count_name, 0)
            padding = (clone_record(elements[0]) for _ in range(size - len(elements)))
            windows.append(((*padding, *elements), len(elements), count, pane[FIRING_COUNT]))
        return {KEY: list(entries), "window": windows}

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        columns = {"keys": table.read_variable(KEY, slots), "windows": table.read_variable("window", slots)}
        return ColumnarEntries("sliding count window", columns, self.layout_constants)


def _repeat_element(element: Any, positions: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple([copy_value(element) for _ in positions])
