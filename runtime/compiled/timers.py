"""The executor for keyed process functions that have event-time timers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.backend import library
from tidegate.compiler.backend.jit import compile_native_function
from tidegate.compiler.columns import PackedValues, Words, create_zeros, pack_integers
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.intrinsics import require_type
from tidegate.compiler.frontend.kernel_tracer import emit_value, read_input
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.memory import get_address
from tidegate.compiler.shapes import INT, Shape, StructShape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch, Mask, to_int_array
from tidegate.runtime.compiled import event_loop as loop
from tidegate.runtime.compiled.executor import Execution, Progress, pack_keys, pack_records
from tidegate.runtime.compiled.overrides import iter_results
from tidegate.runtime.compiled.process import ProcessExecutor, RecordContext, process_element
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.pacing import Pacer
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import INHERIT_TIMESTAMP
from tidegate.runtime.process.functions import TIMERS_KEY
from tidegate.runtime.process.operator import ProcessOperator
from tidegate.runtime.process.timers import EVENT, NEVER, PROCESSING

_TIMER_CHANGES = "#timer changes"
_MIN_SPARE_TIMERS = 8192
_MIN_SORTED_HEAP_SIZE = 1 << 16
_INTEGER_PAIR = StructShape(tuple, (0, 1), (INT, INT))


class TimerContext(RecordContext):
    """Kernel code. The input "element" is a record's index, or `~update_index` for a timer."""

    def __init__(self, output_tags: frozenset[str]) -> None:
        self._output_tags, self._is_keyed, self._change_count = output_tags, True, 0

    @property
    def time_domain(self) -> Any:
        return "event" if read_input("element") < 0 else None

    @property
    def input_ended(self) -> Any:
        return read_input("watermark") == MAX_TIME

    def emit_result(self, output_tag: str, record: Any) -> None:
        element = read_input("element")
        emit_value(output_tag, (record, element, self.timestamp if element < 0 else INHERIT_TIMESTAMP))

    def register_event_time_timer(self, time: int) -> None:
        # The operator fires the other timers of the current time before an earlier one, and the heap would not.
        if not MIN_TIME < time <= MAX_TIME or (read_input("element") < 0 and time < self.timestamp):
            raise ValueError
        self._change_timer(time, 1)

    def delete_event_time_timer(self, time: int) -> None:
        if time is not None:
            self._change_timer(time, 0)

    def _change_timer(self, time: int, is_registration: int) -> None:
        self._change_count += 1
        assert self._change_count <= loop.MAX_TIMER_CHANGES
        emit_value(_TIMER_CHANGES, (require_type("a timer", time, int), is_registration))


class TimerExecutor(ProcessExecutor):
    extra_entries = frozenset({TIMERS_KEY})

    def __init__(self, operator: ProcessOperator, binder: StateBinder) -> None:
        if not operator.has_event_time or not operator._spec.keyed:
            raise UnsupportedCodeError("timers are supported only on a keyed stream with event time")
        super().__init__(operator, binder)
        self._control = np.zeros(loop.CONTROL_SIZE, np.int64)
        self._pacer = Pacer()
        self._build_timers(np.zeros((0, 3), np.int64))

    def process_event(self) -> None:
        ctx = TimerContext(self.output_tags)
        if read_input("element") >= 0:
            process_element(self.call_style, self.function, ctx)
        else:
            for result in iter_results(self.on_timer, read_input("timestamp"), ctx):
                ctx.emit_result(MAIN_OUTPUT, result)

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        outputs = super().infer_outputs(record, key)
        return {tag: shape.fields[0] for tag, shape in outputs.items() if isinstance(shape, StructShape)}

    # The timer table and heap.

    def _list_timers(self) -> Words:
        """Return the key's slot, the time and the sequence number of each timer."""
        rows = self._timers.rows
        return rows[rows[:, loop.TIMER_SEQUENCE_NUMBER] != 0, loop.TIMER_KEY_SLOT :]

    def _build_timers(self, timers: Words) -> None:
        """Replace the table by one that has only `timers`, sorted, and capacity for more. The heap becomes empty."""
        order = np.argsort(timers[:, 2], kind="stable")  # Both sorts are fast, as their input is mostly in order.
        timers = timers.take(order[np.argsort(timers[order, 1], kind="stable")], axis=0)
        self._timers = StateTable({KEY: _INTEGER_PAIR, "sequence number": INT})
        self._timers.replace_rows(np.pad(timers, ((0, 0), (1, 0))), len(timers) + _MIN_SPARE_TIMERS)
        self._heap = np.empty((self._timers.header[library.ROW_CAPACITY], 3), np.int64)
        self._control[[loop.NEXT_SORTED_SLOT, loop.SORTED_COUNT]] = 0, len(timers)
        self._control[loop.LAST_SORTED_SEQUENCE_NUMBER] = self._control[loop.LAST_SEQUENCE_NUMBER]
        self._control[[loop.HEAP, loop.TIMER_TABLE]] = get_address(self._heap), get_address(self._timers.header)
        self._control[[loop.HEAP_SIZE, loop.HEAP_CAPACITY]] = 0, len(self._heap)

    @property
    def spillable_bytes(self) -> int:
        table_bytes = super().spillable_bytes
        return table_bytes and table_bytes + self._timers.byte_count + self._heap.nbytes

    def get_next_event_time(self) -> int | None:
        """It may be the time of a deleted timer."""
        next_slot, sorted_count, heap_size = self._control[[loop.NEXT_SORTED_SLOT, loop.SORTED_COUNT, loop.HEAP_SIZE]]
        times = [*self._timers.rows[next_slot:sorted_count, loop.TIMER_TIME][:1], *self._heap[:heap_size, 0][:1]]
        return int(min(times)) if times else None

    def _sort_timers_if_due(self, watermark: int) -> None:
        """If much of a large heap is due, sorting it is faster than its cache misses."""
        heap_times = self._heap[: self._control[loop.HEAP_SIZE], 0]
        if len(heap_times) >= _MIN_SORTED_HEAP_SIZE:
            due_ratio = np.mean(heap_times[:: len(heap_times) // 64 + 1] <= watermark)
            if 4 * due_ratio * len(heap_times) >= len(self._timers):
                self._build_timers(self._list_timers())

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        if self.operator.timers[PROCESSING].earliest_time != NEVER:
            raise UnsupportedCodeError("processing time is not supported")
        return super().flatten_entries(entries)

    def take_timers(self) -> None:
        state_by_key = self.keyed_state.state_by_key
        slot_by_key = {key: slot for slot, key in enumerate(state_by_key)}
        timers = dict.fromkeys(
            (slot_by_key[key], time)
            for time, entries in self.operator.timers[EVENT].pop_all()
            for key, _ in entries
            if (EVENT, time) in state_by_key.get(key, {}).get(TIMERS_KEY, ())
        )
        self._control[loop.LAST_SEQUENCE_NUMBER] = len(timers)
        self._build_timers(
            np.array([(*timer, number) for number, timer in enumerate(timers, 1)], np.int64).reshape(-1, 3)
        )

    def return_timers(self) -> None:
        assert self.table is not None
        timers = self._list_timers()
        timers = timers[np.argsort(timers[:, 2])]
        for key, time in zip(self.table.read_variable(KEY, timers[:, 0]).to_list(), timers[:, 1].tolist()):
            self.operator.timers[EVENT].add_timer(time, (key, None))
        self._build_timers(timers[:0])

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        entries, timers = super().read_entries(table, slots), self._list_timers()
        timers = timers[(slots[0] <= timers[:, 0]) & (timers[:, 0] <= slots[-1])]
        indices = np.searchsorted(slots, timers[:, 0])
        is_included = slots[indices] == timers[:, 0]
        pairs = PackedValues(_INTEGER_PAIR, [indices, timers[:, 1]], len(timers))[np.flatnonzero(is_included)]
        return replace(entries, columns={**entries.columns, "timers": pairs})

    def find_present_rows(self) -> Mask:
        is_present = super().find_present_rows()
        is_present[self._list_timers()[:, 0]] = True
        return is_present

    def retain_rows(self, mask: Mask) -> None:
        super().retain_rows(mask)
        timers = self._list_timers()
        timers[:, 0] = (np.cumsum(mask) - 1)[timers[:, 0]]
        self._build_timers(timers)

    # Batches.

    def prepare_batch(self, batch: Batch) -> Execution:
        if len(batch):
            assert batch.timestamps is not None
            records, keys, timestamps = pack_records(batch.records), pack_keys(batch), batch.timestamps.copy()
            watermarks = self.pack_times(batch)["watermark"]
        else:  # A timer takes the place of the first record, so there must be one.
            assert self.kernels.kernel
            records, keys = create_zeros(self.kernels.kernel.signature.inputs["record"], 1), None
            timestamps, watermarks = to_int_array([0]), pack_integers(to_int_array([0]))
        times = {"timestamp": pack_integers(timestamps), "watermark": watermarks}
        inputs = {"record": records, **times, "element": pack_integers(np.arange(len(records)))}
        kernel, table = self.prepare_table(inputs, shapes.EMPTY_UNION if keys is None else keys.shape)
        slots = to_int_array([0]) if keys is None else table.find_slots(keys)
        columns: list[Any] = [slots, *(inputs[name].columns[0] for name in ("element", "timestamp", "watermark"))]
        self._control[[loop.SLOTS, loop.ELEMENTS, loop.TIMESTAMPS, loop.WATERMARKS]] = list(map(get_address, columns))
        return self._run_events(batch, KernelInvocation(kernel, inputs, table, slots), columns)

    def _run_events(self, batch: Batch, invocation: KernelInvocation, columns: list[Words]) -> Execution:
        """`columns` are the arrays to which the control block points."""
        assert self.table is not None
        batch, control, kernel = self.start_slice(batch), self._control, invocation.kernel
        positions, values = map(np.ascontiguousarray, batch.watermark_updates)
        control[[loop.RECORD_INDEX, loop.UPDATE_INDEX, loop.RECORD_COUNT, loop.UPDATE_COUNT]] = (
            0,
            0,
            len(batch),
            len(values),
        )
        control[[loop.UPDATE_POSITIONS, loop.UPDATE_VALUES]] = get_address(positions), get_address(values)
        control[[loop.KERNEL, loop.CONTEXT]] = kernel.address, get_address(invocation.context)
        control[loop.STATE_TABLE] = get_address(self.table.header)
        if len(values):
            self._sort_timers_if_due(int(values[-1]))
        clock = self.operator.context.subtask_context.clock
        while True:
            started = clock()
            progress = yield from self._run_increment(invocation, len(columns[0]))
            if not control[loop.TIMER_BUDGET]:
                self._pacer.record_increment(clock() - started)
            if progress[:2] == (len(batch), len(values)):
                break
            if progress.is_abandoned or self.operator.context.is_interrupted or not kernel.captures.is_current():
                break
        yield from self.finish_slice(progress.update_count)
        return progress

    def _run_increment(self, invocation: KernelInvocation, record_count: int) -> Execution:
        control = self._control
        if max(len(self._timers), int(control[loop.HEAP_SIZE])) + 2 * loop.MAX_TIMER_CHANGES >= len(self._heap):
            self._build_timers(self._list_timers())
        matrices, no_changes = invocation.allocate_buffers(record_count), to_int_array([0])
        control[[loop.CALL_COUNT, loop.TIMER_BUDGET, loop.CHANGE_COUNT_ADDRESS]] = (
            0,
            self._pacer.row_limit,
            get_address(no_changes),
        )
        if _TIMER_CHANGES in matrices:
            control[loop.CHANGE_COUNT_ADDRESS] = invocation.get_row_count_address(_TIMER_CHANGES)
            control[[loop.CHANGES, loop.CHANGE_CAPACITY]] = (
                get_address(matrices[_TIMER_CHANGES]),
                matrices[_TIMER_CHANGES].shape[1],
            )
        compile_native_function(loop.run_events)(get_address(control))
        result = invocation.collect_result(matrices, int(control[loop.CALL_COUNT]), 0)
        outputs: dict[str, Any] = {}
        for tag, output in result.outputs.items():
            if tag != _TIMER_CHANGES:
                records, elements, timestamps = output.values.split_parts()
                outputs[tag] = records, elements.columns[0], timestamps.columns[0]
        progress = Progress(int(control[loop.RECORD_INDEX]), int(control[loop.UPDATE_INDEX]), result.is_abandoned)
        yield from self.operator.collector.drain_columns(outputs, progress.update_count) or [Batch([])]
        return progress
