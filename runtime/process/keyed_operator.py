"""The base of operators with keyed state and timers. Records, watermarks and timers interleave as in Flink."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from operator import itemgetter, not_
from typing import Any

import numpy as np

from tidegate.runtime.batch import MAX_OUTPUT_ROWS, ROWS_PER_SLICE, Batch, IntArray, WatermarkUpdates
from tidegate.runtime.batch_sizing import BatchSizer
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME, format_timestamp
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import count_missed_timestamps, route_late_records
from tidegate.runtime.operator import Operator
from tidegate.runtime.pacing import TARGET_SECONDS, Pacer
from tidegate.runtime.process.collector import OutputCollector
from tidegate.runtime.process.slices import iter_pinnable_slices
from tidegate.runtime.process.state_ttl import StateTtlManager
from tidegate.runtime.process.timers import EVENT, NEVER, PROCESSING, TIME_DOMAINS, TimerEntry, TimerQueue
from tidegate.runtime.time_representation import TimeRepresentation, unify_representations
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState, Segment

type KeyState = dict[Any, Any]

_TIMER_BATCH_SIZE = 2048
_FIRST_TIMER_BATCH_SIZE = 32  # For each time, because the duration of its timers is not known yet.
_MAX_INCREMENT_SECONDS = 2 * TARGET_SECONDS


class _FiringInterruptedError(Exception):
    """Unwinds the record loop of `process_elements` when a barrier interrupts a firing."""

    def __init__(self, record_count: int, update_count: int) -> None:
        """The arguments are the numbers of the slice's records and watermark updates that are completely processed."""
        self.record_count, self.update_count = record_count, update_count


class KeyedTimerOperator(Operator):
    """Subclasses implement `process_elements`, `on_timers` and `list_timers`.

    A subclass must call `remove_empty_state` for each key whose state `process_elements` leaves empty.
    """

    max_slice_rows = ROWS_PER_SLICE
    has_timer_output = True  # False if timers only remove state. Such timers fire without interruption.
    collector: OutputCollector  # For the current batch slice.

    def __init__(self, context: OperatorContext, has_event_time: bool) -> None:
        super().__init__(context)
        self.state = KeyedState[KeyState](memory := context.subtask_context.memory_manager)
        self.timers = (TimerQueue(memory), TimerQueue(memory))  # Indexed by time domain.
        self.ttl_manager = StateTtlManager(self.timers)
        self.has_event_time = has_event_time
        self.time_representation: TimeRepresentation | None = None
        self.now = MIN_TIME  # The processing time of the current batch slice. It never decreases.
        self.input_ended = False
        self._output_sizers = defaultdict[str, BatchSizer](lambda: BatchSizer(memory, MAX_OUTPUT_ROWS))
        self._last_timestamp: int | None = None
        self._unprocessed_input: list[Batch] = []
        # An increment is the timers that fire between two yields, at which a barrier can interrupt the firing.
        self._pacer, self._increment_timer_count, self._increment_start = Pacer(), 0, 0.0

    def process_elements(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        """Process the records. Call `advance_watermark` for the updates between them, but not for trailing updates."""
        raise NotImplementedError

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        raise NotImplementedError

    def list_timers(self, key_state: KeyState) -> Iterable[tuple[int, int, Any]]:
        """Return the time domain, time and tag of each timer in a restored `key_state`."""
        raise NotImplementedError

    def extract_inputs(self, batch_slice: Batch) -> Batch:
        """Extract the inputs of `process_elements`, and return `batch_slice` without the records that failed."""
        return batch_slice

    def build_output_records(self, results: list[Any]) -> list[Any]:
        """Convert the collected `results` into output records."""
        return results

    def route_late_records(self, late_batch: Batch) -> list[Batch]:
        """Count records behind the watermark. Return them for the side output, or write them to dead letters."""
        assert late_batch.timestamps is not None and late_batch.record_watermarks is not None
        count_missed_timestamps(late_batch.timestamps, late_batch.record_watermarks, 0, self.context)
        return route_late_records(late_batch, self.context, "It came after the watermark had passed its time.")

    def restore_state(self, restored_state: RestoredState) -> None:
        has_timers = self.state.restore_state(
            restored_state, lambda key_state: any(self.list_timers(key_state)) or self.ttl_manager.has_timers(key_state)
        )
        for key, key_state in self.state.iter_entries() if has_timers else ():
            for time_domain, time, tag in self.list_timers(key_state):
                self.timers[time_domain].add_timer(time, (key, tag))
            self.ttl_manager.restore_timers(key, key_state)
        for segment in restored_state.iter_segments("time form"):
            self.time_representation = self.time_representation or segment.load_value()
        self._set_deadline()

    def get_next_event_time(self) -> int | None:
        return earliest if (earliest := self.timers[EVENT].earliest_time) <= MAX_TIME else None

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [*self.state.snapshot_state(), Segment.from_value("time form", self.time_representation)]

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        self.time_representation = unify_representations(batch.time_representation, self.time_representation)
        start = 0
        for batch_slice in iter_pinnable_slices(batch, self.state, self.max_slice_rows):
            yield from self.on_deadline()
            if self.context.is_interrupted:
                self._unprocessed_input.append(batch.slice_rows(start, len(batch)))
                return
            yield from self._process_slice(batch_slice)
            self._set_deadline()
            start += len(batch_slice)

    def _process_slice(self, input_slice: Batch) -> Iterator[Batch]:
        batch_slice = self.extract_inputs(input_slice) if len(input_slice) else input_slice
        self._start_slice(batch_slice)
        interruption = None
        if len(batch_slice):
            with self.state.pin_keys(keys := batch_slice.list_keys()):
                interruption = yield from _catch_interruption(self.process_elements(self.collector.batch_slice, keys))
        if not interruption:
            interruption = yield from _catch_interruption(self.advance_watermark(len(batch_slice), len(batch_slice)))
        if not interruption:
            yield from self.drain_final_batches()
            self.watermark = batch_slice.watermark_updates.get_final_watermark(self.watermark)
            return
        record_count, update_count = interruption.record_count, interruption.update_count
        yield from self.collector.drain_batches(update_count=update_count)
        self.watermark = self.collector.watermark_sequence[update_count]
        is_unprocessed = np.arange(len(batch_slice)) >= record_count
        is_unprocessed[self.collector.late_indices] = False
        # `extract_inputs` may either replace the records or remove those that failed.
        remainder = (input_slice if len(input_slice) == len(batch_slice) else batch_slice).filter_rows(is_unprocessed)
        positions, values = remainder.watermark_updates
        updates = WatermarkUpdates(positions[update_count:], values[update_count:])
        self._unprocessed_input.append(replace(remainder, watermark_updates=updates))

    def pop_unprocessed_input(self) -> list[Batch]:
        batches, self._unprocessed_input = self._unprocessed_input, []
        return batches

    def drain_final_batches(self) -> list[Batch]:
        return self.collector.drain_batches(update_count=len(self.collector.batch_slice.watermark_updates.values))

    def on_deadline(self) -> Iterator[Batch]:
        # Only timers before `now` are due, because another record may arrive in the current millisecond.
        self.now = max(self.now, self.context.get_processing_time())
        if self.timers[PROCESSING].earliest_time < self.now and not (self.input_ended or self.context.is_interrupted):
            self._start_slice(Batch([]))
            yield from self._fire_timers_through(PROCESSING, self.now - 1)
            yield from self.collector.drain_batches()
        self._set_deadline()

    def advance_watermark(self, first_position: int, last_position: int) -> Iterator[Batch]:
        """Fire the timers of the watermark updates at positions `first_position` to `last_position`, inclusive.

        If `has_timer_output`, exactly the records before `last_position` must have been processed.
        """
        collector, timers = self.collector, self.timers[EVENT]
        values: IntArray = collector.batch_slice.watermark_updates.values
        if not len(values) or values[-1] < min(timers.earliest_time, MAX_TIME):
            return
        element_index, watermarks = collector.current_element_index, collector.watermark_sequence
        update_index = bisect_left(collector.update_positions, first_position)
        stop = bisect_right(collector.update_positions, last_position)
        while (
            update_index := bisect_left(watermarks, min(timers.earliest_time, MAX_TIME), update_index + 1, stop + 1) - 1
        ) < stop:
            collector.current_element_index, update_index = ~update_index, update_index + 1
            self.watermark = watermarks[update_index]
            is_complete = yield from (
                self._fire_final_timers()
                if self.watermark == MAX_TIME
                else self._fire_timers_through(EVENT, self.watermark)
            )
            if not is_complete:
                raise _FiringInterruptedError(last_position, update_index - 1)
        collector.current_element_index = element_index

    @property
    def current_watermark(self) -> int:
        """The watermark at the current record, or the watermark that fires the current timer."""
        return (
            self.watermark
            if self.collector.current_element_index < 0
            else self.collector.operator_watermarks[self.collector.current_element_index]
        )

    def trace_timer(self, time_domain: int, time: int, key: Any, suffix: str = "") -> None:
        self.context.print_trace(
            f"{TIME_DOMAINS[time_domain]}-time timer {format_timestamp(time)} fires for key {key!r}{suffix}"
        )

    def _start_slice(self, batch_slice: Batch) -> None:
        if len(batch_slice) and batch_slice.timestamps is not None:
            self._last_timestamp = int(batch_slice.timestamps[-1])
        positions, values = batch_slice.watermark_updates
        if len(values) and values[0] < self.watermark:  # After a restore, the input watermark may be lower.
            values = np.maximum(values, self.watermark)
        batch_slice = replace(
            batch_slice,
            watermark_updates=WatermarkUpdates(positions, values),
            time_representation=self.time_representation,
        )
        self._start_increment()
        fallback_timestamp = self.now if self._last_timestamp is None else self._last_timestamp
        self.collector = OutputCollector(
            batch_slice,
            self.watermark,
            fallback_timestamp if self.has_event_time else None,
            self.build_output_records,
            self.route_late_records,
            self._output_sizers,
        )

    def _start_increment(self) -> None:
        self._increment_timer_count, self._increment_start = 0, self.context.subtask_context.clock()

    def _fire_final_timers(self) -> Generator[Batch, None, bool]:
        """Fire all timers. Processing-time timers get only two passes, so that periodic timers terminate."""
        if not self.input_ended:
            self.input_ended = True
            yield from self._fire_all_processing_timers()
        if is_complete := (yield from self._fire_timers_through(EVENT, MAX_TIME)):
            yield from self._fire_all_processing_timers()
        return is_complete

    def _fire_all_processing_timers(self) -> Iterator[Batch]:
        """A pass is not interruptible: a checkpoint cannot tell its timers from those that they register."""
        for time, entries in self.timers[PROCESSING].pop_all():
            yield from self._fire_timers(PROCESSING, time, entries, is_interruptible=False)
        self.timers[PROCESSING].pop_all()

    def _fire_timers_through(self, time_domain: int, limit: int) -> Generator[Batch, None, bool]:
        """Return False if a barrier interrupted the firing. The unfired timers then remain queued."""
        timers = self.timers[time_domain]
        while timers.earliest_time <= limit:
            if not (yield from self._fire_timers(time_domain, *timers.pop_earliest(), self.has_timer_output)):
                return False
        return True

    def _fire_timers(
        self, time_domain: int, time: int, entries: list[TimerEntry], is_interruptible: bool
    ) -> Generator[Batch, None, bool]:
        start, pacer, clock = 0, self._pacer, self.context.subtask_context.clock
        while start < len(entries):
            # The count alone is too high if slow timers follow fast ones, such as those that only extend a session.
            count = self._increment_timer_count
            if count >= pacer.row_limit or (count and clock() - self._increment_start > _MAX_INCREMENT_SECONDS):
                yield from self.collector.drain_batches() or [Batch([])]
                pacer.record_increment(clock() - self._increment_start, count)
                self._start_increment()
            if is_interruptible and self.context.is_interrupted:
                self.timers[time_domain].requeue_entries(time, entries[start:])
                return False
            size = min(_TIMER_BATCH_SIZE, self.state.max_pinned_keys)
            if self.has_timer_output:
                size = min(size, max(_FIRST_TIMER_BATCH_SIZE, 4 * start), len(entries) - start)
                size = min(size, pacer.row_limit - self._increment_timer_count)
                self._increment_timer_count += size
            entry_batch, start = entries[start : start + size], start + size
            with self.state.pin_keys(keys := list(map(itemgetter(0), entry_batch))):
                if self.ttl_manager.is_enabled:
                    # At the end of input, timers fire early. State must remain readable for the timers after them.
                    expiry_time = min(time, self.now - 1) if time_domain == PROCESSING else time
                    entry_batch = self.ttl_manager.expire_entries(expiry_time, entry_batch, self.state.state_by_key)
                yield from self.on_timers(time_domain, time, entry_batch)
                self.remove_empty_state(keys)
            if self.collector.is_side_output_full:
                yield from self.collector.drain_batches()
        return True

    def remove_empty_state(self, keys: Iterable[Any]) -> None:
        state_by_key = self.state.state_by_key
        for key in compress(keys, map(not_, map(state_by_key.get, keys))):
            state_by_key.pop(key, None)

    def _set_deadline(self) -> None:
        earliest = self.timers[PROCESSING].earliest_time
        self.deadline_ms = math.inf if earliest == NEVER or self.input_ended else earliest + 1


def _catch_interruption(batches: Iterator[Batch]) -> Generator[Batch, None, _FiringInterruptedError | None]:
    try:
        yield from batches
    except _FiringInterruptedError as interruption:
        return interruption
    return None
