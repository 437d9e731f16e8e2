"""Specialized record loops for common windows. They store the same panes as `WindowOperator`, their fallback."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice
from operator import length_hint
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import ROWS_PER_SLICE, Batch, IntArray, take_records
from tidegate.runtime.durations import FAR_FUTURE_TIME
from tidegate.runtime.lateness import get_possibly_late_mask
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.timers import EVENT, TimerEntry
from tidegate.runtime.rows import to_rows
from tidegate.runtime.windows.assigners import GLOBAL_WINDOW, Sliding
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.panes import CONTENTS, EMPTY, END, PANES_BY_START, START, STATE, TIMER_TIME
from tidegate.runtime.windows.triggers import FIRE, FIRE_AND_PURGE, PurgingTrigger


def _unwrap_purging_trigger(trigger: Any) -> Any:
    return trigger.trigger if type(trigger) is PurgingTrigger else trigger


class SlidingWindowOperator(WindowOperator):
    """Adds on-time records without advancing the watermark: no preceding update can fire their windows."""

    _assigner: Sliding

    def open(self) -> None:
        super().open()
        overlap = -(-self._assigner.size // self._assigner.every)
        self.max_slice_rows = -(-ROWS_PER_SLICE // overlap)
        self._get_cached_bounds = lru_cache(maxsize=1024)(lambda number: tuple(self._assigner.get_window(number)))

    def _add_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        timestamps = batch_slice.timestamps if self._time_domain == EVENT else np.full(len(batch_slice), self.now)
        assert timestamps is not None
        first, last = self._assigner.get_number_ranges(timestamps)
        counts = last - first + 1
        slow_path_indices = self._classify_lateness(timestamps, first, last) if self._time_domain == EVENT else []
        if self.collector.late_indices or slow_path_indices:
            counts[self.collector.late_indices + slow_path_indices] = 0
        indices, fold_inputs = None, self._fold_inputs
        if (counts != 1).any():
            indices = np.repeat(np.arange(len(batch_slice)), counts)
            first = np.arange(len(indices)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
            fold_inputs = self._take_inputs(indices, batch_slice, shared=self._fold.is_pure or counts.max() == 1)
        remaining = iter(fold_inputs)
        assignments = zip(keys if indices is None else take_records(keys, indices), self._get_tags(first), remaining)
        state_by_key = self.state.state_by_key
        create_from_input = self._fold.create_from_input
        add_input = self._fold.add_input
        processed_count = 0
        next_position = 0
        timers, last_failed_index = self.timers[self._time_domain], -1
        for index in [*slow_path_indices, len(batch_slice)]:
            stop = len(fold_inputs) if indices is None else int(np.searchsorted(indices, index))
            for key, tag, fold_input in (
                assignments if index == len(batch_slice) else islice(assignments, stop - processed_count)
            ):
                try:
                    if (key_state := state_by_key.get(key)) is None:
                        key_state = state_by_key[key] = {}
                    if (pane := key_state.get(tag)) is None:
                        key_state[tag] = [
                            tag[START],
                            tag[END],
                            create_from_input(fold_input),
                            0,
                            timer_time := tag[END] - 1,
                            None,
                        ]
                        timers.add_timer(timer_time, (key, tag))
                    else:
                        accumulator = pane[CONTENTS]
                        pane[CONTENTS] = (
                            create_from_input(fold_input)
                            if accumulator is EMPTY
                            else add_input(accumulator, fold_input)
                        )
                except Exception as error:
                    self.remove_empty_state([key])
                    error_index = len(fold_inputs) - length_hint(remaining) - 1
                    # Report one failure per record, not one per window.
                    if (
                        error_index := error_index if indices is None else int(indices[error_index])
                    ) != last_failed_index:
                        self.context.handle_record_error(error, self._get_record(last_failed_index := error_index))
            yield from self.advance_watermark(next_position, index)
            if index < len(batch_slice):
                yield from self._add_record(index, keys[index])
            processed_count, next_position = stop, index + 1

    def _classify_lateness(self, timestamps: IntArray, first: IntArray, last: IntArray) -> list[int]:
        """Mark the late records. Return the indices of those that are partly late or cause a late firing."""
        watermarks = self.collector.effective_watermarks
        could_overflow = timestamps > FAR_FUTURE_TIME
        if not (get_possibly_late_mask(timestamps, watermarks, is_merging=False) | could_overflow).any():
            return []
        is_late, _, first_unfired = self._window_spec.classify_sliding_records(
            timestamps, first, last, watermarks, self.context
        )
        self.collector.late_indices += np.flatnonzero(is_late).tolist()
        return np.flatnonzero(((first < first_unfired) | could_overflow) & ~is_late).tolist()

    def _take_inputs(self, indices: IntArray, batch_slice: Batch, *, shared: bool) -> list[Any]:
        """Return the inputs at `indices`. Unless `shared`, each is a copy, because a user function may mutate it."""
        if not shared and self._fold.inputs_are_records and isinstance(batch_slice.records, pl.DataFrame):
            return to_rows(batch_slice.records[indices])
        fold_inputs = to_rows(take_records(self._fold_inputs, indices))
        return fold_inputs if shared else list(map(clone_record, fold_inputs))

    def _get_tags(self, numbers: IntArray) -> list[Any]:
        if not len(numbers):
            return []
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < 64:
            distinct, positions = np.arange(low, high + 1), numbers - low
        else:
            distinct, positions = np.unique(numbers, return_inverse=True)
        tags: list[Any] = np.fromiter(map(self._get_cached_bounds, distinct.tolist()), object, len(distinct))[
            positions
        ].tolist()
        return tags

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        if self._lateness or self.context.subtask_context.trace:
            return super().on_timers(time_domain, time, entries)
        state_by_key = self.state.state_by_key
        return self._fire_panes([(key, state_by_key[key].pop(tag)) for key, tag in entries], purge=True)


class SessionWindowOperator(WindowOperator):
    """Has a fast path for records that fall into or extend their key's newest session."""

    def _add_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        gap: Any = self._assigner.gap  # type: ignore[attr-defined]
        state_by_key, add_input, timers = self.state.state_by_key, self._fold.add_input, self.timers[EVENT]
        timestamps = self.collector.timestamps if self._time_domain == EVENT else [self.now] * len(batch_slice)
        for index, key, fold_input, time, watermark_update in zip(
            count(), keys, self._fold_inputs, timestamps, self.collector.list_preceding_updates()
        ):
            if watermark_update >= timers.earliest_time:
                yield from self.advance_watermark(index, index)
            pane = (key_state := state_by_key.get(key)) and (panes := key_state.get(PANES_BY_START)) and panes[-1][-1]
            # The fast path requires a session that has not fired yet.
            if pane and pane[START] <= time <= pane[END] > pane[TIMER_TIME] and pane[CONTENTS] is not EMPTY:
                try:
                    pane[CONTENTS] = add_input(pane[CONTENTS], fold_input)
                except Exception as error:
                    self.context.handle_record_error(error, self._get_record(index))
                if time + gap > pane[END]:
                    pane[END] = time + gap
            else:
                yield from self._add_record(index, key)


class CountWindowOperator(WindowOperator):
    """Updates the state of a `CountTrigger` directly, without calling the trigger."""

    def _add_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        if self.ttl_manager.is_enabled:
            yield from super()._add_records(batch_slice, keys)
            return
        count_trigger = _unwrap_purging_trigger(self._trigger)
        name = count_trigger.count._name
        size = count_trigger.n
        action = FIRE if count_trigger is self._trigger else FIRE_AND_PURGE
        state_by_key = self.state.state_by_key
        create_from_input = self._fold.create_from_input
        add_input = self._fold.add_input
        tag = tuple(GLOBAL_WINDOW)
        for index, key, fold_input in zip(count(), keys, self._fold_inputs):
            if (key_state := state_by_key.get(key)) is None:
                key_state = state_by_key[key] = {}
            pane = key_state.get(tag)
            try:
                accumulator = (
                    create_from_input(fold_input)
                    if pane is None or pane[CONTENTS] is EMPTY
                    else add_input(pane[CONTENTS], fold_input)
                )
            except Exception as error:
                self.remove_empty_state([key])
                self.context.handle_record_error(error, self._get_record(index))
                continue
            if pane is None:
                pane = key_state[tag] = [*tag, accumulator, 0, None, {}]
            pane[CONTENTS], state = accumulator, pane[STATE]
            if (record_count := state.pop(name, 0) + 1) < size:
                state[name] = record_count
            else:
                self.collector.current_element_index = index
                yield from self._apply_trigger_result(action, key, pane)
