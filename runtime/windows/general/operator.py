"""The general window operator, which processes one record at a time. `specialized` has loops for common cases."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import numpy as np

from tidegate.runtime.batch import Batch, to_int_array
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import FAR_FUTURE_TIME, MAX_TIME, MIN_TIME, format_timestamp
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import get_closed_through
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process import sorted_list
from tidegate.runtime.process.atomic_calls import make_atomic
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import INHERIT_TIMESTAMP, validate_udf_results
from tidegate.runtime.process.functions import TIMERS_KEY, enable_state_ttl, remove_user_timer
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator, KeyState
from tidegate.runtime.process.state_ttl import EXPIRIES_KEY
from tidegate.runtime.process.states import StateScope
from tidegate.runtime.process.timers import EVENT, PROCESSING, TimerEntry
from tidegate.runtime.windows.assigners import GLOBAL_WINDOW, Global, Tumbling, Window
from tidegate.runtime.windows.conversion.converter import convert_window_state
from tidegate.runtime.windows.evictors import Evictor
from tidegate.runtime.windows.folds import BuiltInAggregateFold, Fold
from tidegate.runtime.windows.functions import WindowContext, WindowFunction, build_result_rows, get_cached_window
from tidegate.runtime.windows.general.evicting import EvictingFold
from tidegate.runtime.windows.panes import (
    CONTENTS,
    EMPTY,
    END,
    FIRING_COUNT,
    PANES_BY_START,
    START,
    STATE,
    TIMER_TIME,
    Pane,
)
from tidegate.runtime.windows.session_merge import find_mergeable_sessions
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.runtime.windows.triggers import CONTINUE, FIRE, FIRE_AND_PURGE, PURGE, Trigger, TriggerContext
from tidegate.state.segments import RestoredState, Segment


@dataclass(frozen=True)
class WindowOperatorSpec:
    window_spec: WindowSpec
    trigger: Trigger[Any] | None  # If None, a window fires at `window.last` in the assigner's time domain.
    evictor: Evictor[Any] | None
    fold: Fold
    function: WindowFunction

    def __str__(self) -> str:
        components = [component for component in (self.trigger, self.evictor, self.fold) if component is not None]
        return f"{self.window_spec}: {', '.join(map(repr, components))}"

    def bind_functions(
        self, binder: StateBinder, key_scope: StateScope, window_scope: StateScope
    ) -> tuple[Any, Any, Fold, Any]:
        """Return the operator's bound copies of the trigger, evictor, fold and function."""
        fold = copy.copy(self.fold)
        fold.open(lambda function: binder.bind_function(function, {}))
        return (
            binder.bind_function(self.trigger, {"key": window_scope, "window": window_scope}, "trigger."),
            binder.bind_function(self.evictor, {}),
            fold,
            binder.bind_function(self.function.function, {"key": key_scope, "window": window_scope}),
        )


class WindowOperator(KeyedTimerOperator):
    """Each pane has one operator timer, which implements the default trigger and closes the pane.

    That timer may fire early and is then rescheduled, so that extending a session does not require a timer update.
    """

    def __init__(self, context: OperatorContext, spec: WindowOperatorSpec, has_event_time: bool) -> None:
        super().__init__(context, has_event_time)
        self._spec = spec
        self._window_spec = spec.window_spec
        self._assigner = assigner = spec.window_spec.assigner
        self._time_domain = PROCESSING if assigner.clock == "processing" else EVENT
        self._lateness = spec.window_spec.lateness if assigner.clock == "event" else 0
        self._binder = StateBinder(context, merging=assigner.merging)
        self._key_scope, self._window_scope = StateScope(), StateScope()
        self._ctx = WindowContext(self, self._key_scope)
        self._trigger_ctx = TriggerContext(self, self._window_scope)

    def open(self) -> None:
        spec = self._spec
        self._trigger, evictor, fold, function = spec.bind_functions(self._binder, self._key_scope, self._window_scope)
        self._evicting_fold = evictor and EvictingFold(fold, evictor, self._time_domain == PROCESSING)
        self._fold: Fold = self._evicting_fold or fold
        self._emit_function = spec.function.build_emit_function(function)
        # As in Flink, it receives a one-element list.
        self._wraps_result_in_list = fold.is_incremental and function is not None
        self._is_function_stateful = any(not name.startswith("trigger.") for name in self._binder.states)
        enable_state_ttl(self._binder, self, self._key_scope, self._ctx)
        if self.context.subtask_context.dead_letter_errors:
            undo_log = self._ctx._undo_log
            undo_log.inspect_functions(function, *vars(spec.fold).values())
            if fold.is_incremental and not fold.is_pure:
                vars(fold)["add_input"] = undo_log.protect_accumulator(fold.add_input)
            if function is not None:
                self._emit_function = make_atomic(
                    self._emit_function, self.context, undo_log, self._protect_function_state
                )

    def _protect_function_state(self) -> None:
        if self._is_function_stateful:
            self._ctx._undo_log.protect_state(self._window_scope.key_state)
            for name in (*self._binder.states, EXPIRIES_KEY):  # The key's state also holds its panes.
                self._ctx._undo_log.protect_entry(self._key_scope.key_state, name)

    def close(self, finished: bool) -> None:
        self._binder.close()

    def restore_state(self, restored_state: RestoredState) -> None:
        if isinstance(fold := self._spec.fold, BuiltInAggregateFold):
            arguments = (
                restored_state,
                self._window_spec,
                fold.accumulators,
                self.context.subtask_context.memory_manager,
            )
            convert_window_state(*arguments, is_columnar=False, has_evictor=self._spec.evictor is not None)
        super().restore_state(restored_state)

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        segments, fold = super().snapshot_state(barrier), self._spec.fold
        return segments + fold.accumulators.snapshot_state() if isinstance(fold, BuiltInAggregateFold) else segments

    def list_timers(self, key_state: KeyState) -> Iterator[tuple[int, int, Any]]:
        for tag, pane in key_state.items():
            if not isinstance(tag, str):
                yield from ((time_domain, time, tag) for time_domain, time in self._list_pane_timers(pane))

    def _list_pane_timers(self, pane: Pane) -> list[tuple[int, int]]:
        operator_timers = [] if pane[TIMER_TIME] is None else [(self._time_domain, pane[TIMER_TIME])]
        return [*operator_timers, *pane[STATE].get(TIMERS_KEY, ())] if pane[STATE] else operator_timers

    def extract_inputs(self, batch_slice: Batch) -> Batch:
        batch_slice, self._fold_inputs = self._fold.extract_inputs(batch_slice, self.context)
        self._records = self._fold_inputs if self._fold.inputs_are_records else None
        return batch_slice

    def build_output_records(self, results: list[Any]) -> list[Any]:
        if not isinstance(fold := self._spec.fold, BuiltInAggregateFold):
            return results
        return build_result_rows(
            results, self._window_spec, list(fold.accumulators.aggregates), self.time_representation
        )

    def route_late_records(self, late_batch: Batch) -> list[Batch]:
        return self._window_spec.route_late_records(late_batch, self.context)

    # Record processing.

    def process_elements(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        # (the window's last timestamp, the record's watermark, whether another window accepted the record)
        self._missed_windows: list[tuple[int, int, bool]] = []
        try:
            yield from self._add_records(batch_slice, keys)
        finally:  # A barrier may interrupt the loop.
            if self._missed_windows:
                last_timestamps, watermarks, partly_late_flags = zip(*self._missed_windows)
                self._window_spec.record_missed_windows(
                    to_int_array(last_timestamps), to_int_array(watermarks), self.context, sum(partly_late_flags)
                )

    def _add_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        """A record with one known window, whose pane already has trigger state, skips the assigner."""
        collector, state_by_key, timers, fold = self.collector, self.state.state_by_key, self.timers[EVENT], self._fold
        trigger, scope, ctx, time_domain = self._trigger, self._window_scope, self._trigger_ctx, self._time_domain
        timestamps = collector.timestamps if time_domain == EVENT else [self.now] * len(batch_slice)
        windows, watermark_updates = self._list_known_windows(timestamps), collector.list_preceding_updates()
        for index, key, record, fold_input, time, window, watermark_update in zip(
            count(), keys, self._get_records(), self._fold_inputs, timestamps, windows, watermark_updates
        ):
            if watermark_update >= timers.earliest_time:
                yield from self.advance_watermark(index, index)
            pane = window and (key_state := state_by_key.get(key)) and key_state.get(window)
            if not pane or pane[STATE] is None:
                yield from self._add_record(index, key)
                continue
            collector.current_element_index, ctx._pane_timer = index, (time_domain, pane[TIMER_TIME])
            scope.key, scope.key_state, scope.tag = key, pane[STATE], window
            try:
                pane[CONTENTS] = (
                    fold.create_from_input(fold_input)
                    if pane[CONTENTS] is EMPTY
                    else fold.add_input(pane[CONTENTS], fold_input)
                )
                action = trigger.on_element(record, time, window, ctx)
            except Exception as error:
                self.context.handle_record_error(error, record)
                continue
            if action is not CONTINUE and action is not None:
                yield from self._apply_trigger_result(action, key, pane)

    def _list_known_windows(self, timestamps: list[int]) -> Iterable[Window | None]:
        """Return each record's only window, or None if it has closed or only the assigner can determine it."""
        if self._trigger is None or type(assigner := self._assigner) not in (Tumbling, Global):
            return repeat(None)
        if not isinstance(assigner, Tumbling):
            return repeat(GLOBAL_WINDOW)
        numbers = assigner.get_number_ranges(np.minimum(timestamps, FAR_FUTURE_TIME))[0]
        distinct, positions = np.unique(numbers, return_inverse=True)
        windows = np.fromiter(map(assigner.get_window, distinct.tolist()), object, len(distinct))[positions]
        if self._time_domain == EVENT:
            closed_through = get_closed_through(self.collector.effective_watermarks, self._lateness)
            windows[numbers < assigner.get_first_open_numbers(closed_through)] = None
        return windows.tolist()  # type: ignore[no-any-return]

    def _get_records(self) -> list[Any]:
        if self._records is None:
            self._records = self.collector.batch_slice.to_rows()
        return self._records

    def _get_record(self, index: int) -> Any:
        return self._get_records()[index]

    def _add_record(self, index: int, key: Any) -> Iterator[Batch]:
        for action, pane in self._add_to_windows(index, key):
            yield from self._apply_trigger_result(action, key, pane)

    def _add_to_windows(self, index: int, key: Any) -> Iterator[tuple[Any, Pane]]:
        """Add the record at `index` to each of its open windows, and yield (trigger result, pane) unless CONTINUE."""
        collector = self.collector
        fold = self._fold
        trigger = self._trigger
        is_event_time = self._assigner.clock == "event"
        collector.current_element_index = index
        record, fold_input = self._get_record(index), self._fold_inputs[index]
        time = self.now if self._time_domain == PROCESSING else collector.timestamps[index]
        watermark = int(collector.effective_watermarks[index]) if is_event_time else MIN_TIME
        closed_through = get_closed_through(watermark, self._lateness)
        is_accepted, missed_timestamp = False, None
        try:
            windows = list(self._assigner.assign(record, time))
            for start, end in windows:
                if (pane := self._get_or_create_pane(key, start, end, closed_through)) is None:
                    missed_timestamp = end - 1 if missed_timestamp is None else min(missed_timestamp, end - 1)
                    continue
                window_input = fold_input if fold.is_pure or len(windows) == 1 else clone_record(fold_input)
                pane[CONTENTS] = (
                    fold.create_from_input(window_input)
                    if pane[CONTENTS] is EMPTY
                    else fold.add_input(pane[CONTENTS], window_input)
                )
                is_accepted = True
                if trigger is not None:
                    action = trigger.on_element(record, time, self._set_window_scope(key, pane), self._trigger_ctx)
                else:
                    action = (
                        FIRE if is_event_time and pane[END] - 1 <= collector.operator_watermarks[index] else CONTINUE
                    )
                if action is not CONTINUE:
                    yield action, pane
        except Exception as error:
            self.context.handle_record_error(error, record)
            return
        if missed_timestamp is None and not is_accepted and is_event_time and time <= closed_through:
            missed_timestamp = time  # The record is in a gap between two windows.
        if missed_timestamp is not None:
            self._missed_windows.append((missed_timestamp, watermark, is_accepted))
            if not is_accepted:
                collector.late_indices.append(index)

    def _get_or_create_pane(self, key: Any, start: int, end: int, closed_through: int) -> Pane | None:
        key_state = self.state.state_by_key.get(key)
        if not self._assigner.merging:
            if end - 1 <= closed_through:
                return None
            return (key_state and key_state.get((start, end))) or self._create_pane(key, (start, end), start, end)
        panes, start, end = find_mergeable_sessions(key_state.get(PANES_BY_START, []) if key_state else [], start, end)
        if panes:
            is_contained = panes[0][START] == start and panes[0][END] == end
            return panes[0] if is_contained else self._merge_panes(key, panes, start, end)
        return None if end - 1 <= closed_through else self._create_pane(key, start, start, end)

    def _create_pane(self, key: Any, tag: Any, start: int, end: int) -> Pane:
        timer_time = None
        if self._assigner.clock:
            awaits_first_firing = self._trigger is None and (not self._lateness or end - 1 > self.current_watermark)
            timer_time = min(end - 1 if awaits_first_firing else end - 1 + self._lateness, MAX_TIME)
            self.timers[self._time_domain].add_timer(timer_time, (key, tag))
        key_state = self.state.state_by_key.setdefault(key, {})
        pane = key_state[tag] = [start, end, EMPTY, 0, timer_time, None]
        if self._assigner.merging:
            sorted_list.insert_item(key_state.setdefault(PANES_BY_START, []), pane)
        return pane

    def _merge_panes(self, key: Any, panes: list[Pane], start: int, end: int) -> Pane:
        contents, state = EMPTY, dict[str, Any]()
        for pane in panes:
            if pane[CONTENTS] is not EMPTY:
                contents = (
                    pane[CONTENTS] if contents is EMPTY else self._fold.merge_accumulators(contents, pane[CONTENTS])
                )
            for name, value in (pane[STATE] or {}).items():
                if declared_state := self._binder.states.get(name):
                    state[name] = declared_state._merge_values(state[name], value) if name in state else value
        for pane in panes:
            self._remove_pane(key, pane)
        merged = self._create_pane(key, start, start, end)
        merged[CONTENTS] = contents
        merged[FIRING_COUNT] = max(pane[FIRING_COUNT] for pane in panes)
        merged[STATE] = state or None
        if self._trigger is not None:
            self._trigger.on_merge(self._set_window_scope(key, merged), self._trigger_ctx)
        return merged

    def _get_tag(self, pane: Pane) -> Any:
        return pane[START] if self._assigner.merging else (pane[START], pane[END])

    def _remove_pane(self, key: Any, pane: Pane) -> None:
        key_state, tag = self.state.state_by_key[key], self._get_tag(pane)
        del key_state[tag]
        for time_domain, time in self._list_pane_timers(pane):
            self.timers[time_domain].discard_timer(time, (key, tag))
        if self._assigner.merging:
            sorted_list.remove_item(key_state[PANES_BY_START], tag)
            if not key_state[PANES_BY_START]:
                del key_state[PANES_BY_START]

    def _set_window_scope(self, key: Any, pane: Pane) -> Any:
        """Set the window scope of states and timers to `pane`, and return its window."""
        scope = self._window_scope
        if pane[STATE] is None:
            pane[STATE] = {}
        scope.key, scope.key_state, scope.tag = key, pane[STATE], self._get_tag(pane)
        self._trigger_ctx._pane_timer = (self._time_domain, pane[TIMER_TIME])
        return get_cached_window(pane[START], pane[END])

    # Timers and firing.

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        for key, tag in entries:
            if pane := self.state.state_by_key.get(key, {}).get(tag):
                yield from self._on_timer(time_domain, time, key, pane)

    def _on_timer(self, time_domain: int, time: int, key: Any, pane: Pane) -> Iterator[Batch]:
        last = min(pane[END] - 1, MAX_TIME)
        is_pane_timer = time_domain == self._time_domain and time == pane[TIMER_TIME]
        closing_time = min(last + self._lateness, MAX_TIME)
        if is_pane_timer and self.input_ended and time_domain == PROCESSING:
            time = last  # The input has ended, so a rescheduled timer would not fire.
        closes = is_pane_timer and time == closing_time
        if is_pane_timer and not closes:
            pane[TIMER_TIME] = last if time < last else closing_time
            self.timers[time_domain].add_timer(pane[TIMER_TIME], (key, self._get_tag(pane)))
        # A spilled timer of a window that has since merged may be stale.
        is_timer_valid = is_pane_timer and time == last
        if self._trigger is not None:
            is_timer_valid = remove_user_timer(pane[STATE] or {}, time_domain, time) or closes
        if is_timer_valid and self.context.subtask_context.trace:
            self.trace_timer(
                time_domain, time, key, f", window [{format_timestamp(pane[START])}, {format_timestamp(pane[END])})"
            )
        if is_timer_valid:
            action = FIRE if self._trigger is None else self._call_trigger(time_domain, time, key, pane)
            yield from self._apply_trigger_result(FIRE_AND_PURGE if closes and action is FIRE else action, key, pane)
        if closes:
            if self._trigger is not None:
                self._call_trigger(None, time, key, pane)
            self._remove_pane(key, pane)

    def _call_trigger(self, time_domain: int | None, time: int, key: Any, pane: Pane) -> Any:
        """Call the trigger's timer handler or, if `time_domain` is None, its `clear` method."""
        trigger, window = self._trigger, self._set_window_scope(key, pane)
        try:
            if time_domain is None:
                return trigger.clear(window, self._trigger_ctx)
            handler = trigger.on_event_time if time_domain == EVENT else trigger.on_processing_time
            return handler(time, window, self._trigger_ctx)
        except Exception as error:
            self._report_failure(error, key, pane)

    def _apply_trigger_result(self, action: Any, key: Any, pane: Pane) -> Iterator[Batch]:
        if action is FIRE or action is FIRE_AND_PURGE:
            yield from self._fire_panes([(key, pane)], purge=action is FIRE_AND_PURGE)
        elif action is PURGE:
            pane[CONTENTS] = EMPTY
        elif action is not CONTINUE and action is not None:
            raise DataError(f"{self._trigger!r} must return a tg.TriggerResult, not {truncate_repr(action)}.")
        if pane[TIMER_TIME] is None and pane[CONTENTS] is EMPTY and not pane[STATE]:  # No timer would remove this pane.
            self._remove_pane(key, pane)
            self.remove_empty_state([key])

    def _fire_panes(self, panes: list[tuple[Any, Pane]], *, purge: bool) -> Iterator[Batch]:
        ctx = self._ctx
        scope = self._key_scope
        collector = self.collector
        emit = self._emit_function
        get_result = self._fold.get_result
        evicting = self._evicting_fold
        is_stateful = self._is_function_stateful
        as_list = self._wraps_result_in_list
        is_event_time = self._time_domain == EVENT
        has_function = self._spec.function.function is not None  # It may modify a result after yielding it.
        owns_value = purge and not self._fold.is_pure  # Overlapping windows share the inputs of a pure fold.
        for key, pane in panes:
            if (accumulator := pane[CONTENTS]) is EMPTY:
                continue
            scope.key, ctx._pane = key, pane
            ctx._output_timestamp = time = (
                INHERIT_TIMESTAMP if not is_event_time else pane[END] - 1 if pane[END] <= MAX_TIME else MAX_TIME
            )
            if is_stateful:
                scope.key_state = self.state.state_by_key[key]
                self._set_window_scope(key, pane)
            try:
                if evicting:
                    value, pane[CONTENTS] = evicting.evict_and_fold(accumulator, ctx.window)
                else:
                    value = get_result(accumulator) if owns_value else clone_record(get_result(accumulator))
                produced = () if value is EMPTY else emit(key, ctx, [value] if as_list else value)
                for record in validate_udf_results(produced):
                    if collector.collect_record(clone_record(record) if has_function else record, time):
                        yield from collector.drain_batches()
            except Exception as error:
                self._report_failure(error, key, pane)
            pane[FIRING_COUNT] += 1
            if purge:
                pane[CONTENTS] = EMPTY

    def _report_failure(self, error: Exception, key: Any, pane: Pane) -> None:
        contents = None if pane[CONTENTS] is EMPTY else pane[CONTENTS]
        self.context.handle_record_error(error, {"key": key, "window": pane[:CONTENTS], "contents": contents})
