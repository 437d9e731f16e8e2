"""The base of executors for event-time windows that fire once, when the watermark reaches their last timestamp."""

from collections.abc import Generator, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from tidegate.compiler.columns import PackedValues, Words, pack_integers
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.kernel_tracer import read_input
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.shapes import INT, Shape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.compiled.executor import KernelCache
from tidegate.runtime.compiled.folding import FoldingExecutor
from tidegate.runtime.compiled.keyed import ROWS_PER_SEGMENT
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.pacing import Pacer
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.timers import EVENT
from tidegate.runtime.windows.assigners import Window
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.panes import CONTENTS, FIRING_COUNT, PANES_BY_START, STATE, Pane

MAX_TIMESTAMP = 2**61  # Window bounds of larger timestamps could overflow.


class PaneExecutor(FoldingExecutor):
    """A row is a pane. The last word of its key is its rank, an integer that increases with the window's end."""

    layout: str  # Of its `ColumnarEntries`.

    def __init__(self, operator: WindowOperator, binder: StateBinder) -> None:
        super().__init__(operator, binder, ["accumulator"])
        self.window_spec = operator._window_spec
        self.kernels, self._firing_kernels = KernelCache(self.add_record), KernelCache(self._fire_pane)
        self._can_compile_firing = operator._spec.function.style != "row"  # The operator builds those rows.
        self._first_rank: int | None = None  # No pane has a lower one.
        self._pacer = Pacer()

    def add_record(self) -> None:
        """Kernel code."""
        raise NotImplementedError

    def read_keys(self, slots: Words) -> PackedValues:
        """Return the key of the records in each pane."""
        raise NotImplementedError

    def get_bounds(self, slots: Words) -> tuple[IntArray, IntArray]:
        raise NotImplementedError

    def get_last_timestamp(self, rank: int) -> int:
        raise NotImplementedError

    def get_first_open_rank(self, watermark: int) -> int:
        raise NotImplementedError

    def _fire_pane(self) -> None:
        """Kernel code."""
        assert read_input("accumulator") is not ...
        self.emit_window(read_input("key"), Window(read_input("start"), read_input("end")), read_input("accumulator"))

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        inputs = {"record": record, "merged slot": INT}
        state = self.kernels.trace_function(inputs, self.get_initial_variables(key)).signature.state
        if not self._can_compile_firing:
            return {}
        inputs = {"accumulator": state["accumulator"], "key": key, "start": INT, "end": INT, "watermark": INT}
        return self._firing_kernels.trace_function(inputs, {}).signature.outputs

    # The operator's form of the state.

    def list_operator_panes(self, entries: Mapping[Any, Any]) -> tuple[list[Any], list[Pane]]:
        """Return the key of each pane in the operator's `entries`, and the pane, in the order of their timers."""
        timers = self.operator.timers[EVENT].list_entries()
        pane_count = sum(len(key_state) - (PANES_BY_START in key_state) for key_state in entries.values())
        panes = [entries.get(key, {}).get(tag) for _, (key, tag) in timers or ()]
        if timers is None or len(panes) != pane_count or not all(map(_is_plain_pane, panes)):
            raise UnsupportedCodeError("the state has spilled, or belongs to another trigger or window function")
        return [key for _, (key, _) in timers], panes

    def take_timers(self) -> None:
        self.operator.timers[EVENT].clear_entries()
        self._update_first_rank(self.find_present_rows())

    def return_timers(self) -> None:
        slots = np.flatnonzero(self.find_present_rows())
        for key, *bounds in zip(self.read_keys(slots).to_list(), *(times.tolist() for times in self.get_bounds(slots))):
            self.operator.timers[EVENT].add_timer(bounds[1] - 1, (key, self.operator._get_tag(bounds)))

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        starts, ends = map(pack_integers, self.get_bounds(slots))
        accumulators = table.read_variable("accumulator", slots)
        columns = {"keys": self.read_keys(slots), "starts": starts, "ends": ends, "accumulators": accumulators}
        return ColumnarEntries(self.layout, columns, {})

    def partition_slots(self, table: StateTable, slots: Words) -> list[Words]:
        is_small = len(slots) <= 4 * ROWS_PER_SEGMENT
        if not len(slots) or (is_small and np.array_equal(slots, np.flatnonzero(self.find_present_rows()))):
            return [slots] if len(slots) else []
        keys = self.read_keys(np.arange(len(table)))
        key_ids = StateTable({KEY: keys.shape}).find_slots(keys)
        slots = np.flatnonzero(np.isin(key_ids, key_ids[slots], kind="table"))
        segment_count = len(slots) // ROWS_PER_SEGMENT + 1
        segment_indices = (key_ids[slots] % segment_count).astype(np.uint16)
        boundaries = np.cumsum(np.bincount(segment_indices))[:-1]
        return [part for part in np.split(slots[np.argsort(segment_indices, kind="stable")], boundaries) if len(part)]

    # Firing.

    def get_ranks(self) -> Words:
        assert self.table is not None
        return self.table.rows[:, self.table.get_word_range(KEY).stop - 1]

    def lower_first_rank(self, rank: int) -> None:
        """Record that a pane with `rank` may have been added."""
        self._first_rank = rank if self._first_rank is None else min(rank, self._first_rank)

    def _update_first_rank(self, is_present: Mask) -> None:
        self._first_rank = int(ranks.min()) if len(ranks := self.get_ranks()[is_present]) else None

    def get_next_event_time(self) -> int | None:
        return None if self._first_rank is None else self.get_last_timestamp(self._first_rank)

    def fire_due_panes(self, min_update_count: int = 0) -> Generator[Batch, None, int]:
        """Return the number of watermark updates that are applied. A barrier can interrupt after `min_update_count`."""
        context, values = self.operator.context, self.operator.collector.batch_slice.watermark_updates.values
        if not len(values) or (next_time := self.get_next_event_time()) is None or values[-1] < next_time:
            return len(values)
        ranks = self.get_ranks()
        slots = np.flatnonzero((ranks < self.get_first_open_rank(int(values[-1]))) & self.find_present_rows())
        slots = slots[np.argsort(ranks[slots], kind="stable")]
        starts, ends = self.get_bounds(slots)
        update_indices, stop = np.searchsorted(values, ends - 1), 0
        while stop < len(slots) and not (context.is_interrupted and update_indices[stop] >= min_update_count):
            started, part = context.subtask_context.clock(), slice(stop, stop + self._pacer.row_limit)
            stop += yield from self._fire_panes(slots[part], starts[part], ends[part], update_indices[part])
            if stop == part.stop:
                self._pacer.record_increment(context.subtask_context.clock() - started)
        self._remove_panes(slots[:stop])
        return len(values) if stop == len(slots) else int(update_indices[stop])

    def _fire_panes(
        self, slots: Words, starts: IntArray, ends: IntArray, update_indices: IntArray
    ) -> Generator[Batch, None, int]:
        """Fire a prefix of `slots`, and return its length."""
        assert self.table is not None
        collector = self.operator.collector
        inputs = {
            "accumulator": self.table.read_variable("accumulator", slots),
            "key": self.read_keys(slots),
            "start": pack_integers(starts),
            "end": pack_integers(ends),
            "watermark": pack_integers(collector.batch_slice.watermark_updates.values[update_indices]),
        }
        stop = 0
        if self._can_compile_firing and self._firing_kernels.is_profitable(len(slots)):
            try:
                invocation = KernelInvocation(self._firing_kernels.get_kernel(inputs), inputs)
            except UnsupportedCodeError as error:
                self._can_compile_firing, self.partial_failure = False, str(error)
            else:
                result = invocation.run(0, len(slots))
                outputs: dict[str, Any] = {
                    tag: (output.values, ~update_indices[output.record_indices], ends[output.record_indices] - 1)
                    for tag, output in result.outputs.items()
                }
                yield from collector.drain_columns(outputs, None) or [Batch([])]
                if not result.is_abandoned:
                    return result.stop
                stop = result.stop
        yield from self._fire_in_cpython(
            {name: values[stop:] for name, values in inputs.items()}, update_indices[stop:]
        )
        return len(slots)

    def _fire_in_cpython(self, inputs: Mapping[str, PackedValues], update_indices: IntArray) -> Iterator[Batch]:
        operator = self.operator
        rows = zip(update_indices.tolist(), *(values.to_list() for values in inputs.values()))
        for (update_index, operator.watermark), group in groupby(rows, itemgetter(0, -1)):
            operator.collector.current_element_index = ~update_index
            operator.input_ended = operator.watermark == MAX_TIME
            panes = [(key, [start, end, accumulator, 0, end - 1, None]) for _, accumulator, key, start, end, _ in group]
            yield from operator._fire_panes(panes, purge=True)
        yield from operator.collector.drain_batches() or [Batch([])]

    def _remove_panes(self, slots: Words) -> None:
        """No record reaches a fired window, so its rows can remain until they are the majority."""
        assert self.table is not None
        if len(slots):
            self.table.rows[slots, self.table.get_word_range("accumulator")] = 0
            self.logged_row_count = None
        is_present = self.find_present_rows()
        self._update_first_rank(is_present)
        if 3 * np.count_nonzero(is_present) < len(self.table):
            self.retain_rows(is_present)


def validate_timestamps(batch: Batch) -> IntArray:
    """Return the timestamps of a batch that has records."""
    assert batch.timestamps is not None
    if max(-int(batch.timestamps.min()), int(batch.timestamps.max())) > MAX_TIMESTAMP:
        raise UnsupportedCodeError("a timestamp is at the end of time")
    return batch.timestamps


def _is_plain_pane(pane: Pane | None) -> bool:
    """Return whether `pane` has contents, awaits its first firing, and has no other state."""
    return pane is not None and pane[CONTENTS] is not ... and not pane[FIRING_COUNT] and not pane[STATE]
