"""The operator that runs process functions, on one or two inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from types import GeneratorType
from typing import Any, Literal

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.atomic_calls import make_atomic
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import INHERIT_TIMESTAMP, validate_udf_results
from tidegate.runtime.process.functions import (
    BUFFERED_RECORDS_KEY,
    TIMERS_KEY,
    ProcessContext,
    enable_state_ttl,
    remove_user_timer,
)
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator, KeyState
from tidegate.runtime.process.states import ReadOnlyKeyState, StateScope, UnavailableKeyState
from tidegate.runtime.process.timers import EVENT, TimerEntry
from tidegate.runtime.rows import iter_rows
from tidegate.state.segments import RestoredState, Segment

type Handler = Callable[[Any, ProcessContext], Any]
type CallStyle = Literal["process", "map", "flat_map", "filter"]

_NO_KEY_STATE = UnavailableKeyState("Keyed state and timers are unavailable without a key. Call key_by first.")
_READ_ONLY_MESSAGE = (
    "Only process_broadcast_element may modify broadcast state. Otherwise the subtasks' copies would diverge."
)


@dataclass(frozen=True)
class ProcessSpec:
    """The user functions and options of a process step."""

    call_style: CallStyle  # The calling convention of `functions`.
    functions: Sequence[Any]  # One per input.
    on_timer: Any = None
    keyed: bool = True
    broadcast: bool = False  # Whether the second input is a broadcast stream.
    in_order: bool = False

    def bind_functions(
        self, binder: StateBinder, key_scope: StateScope, broadcast_scope: StateScope
    ) -> tuple[list[Handler], Any]:
        scopes = ({"key": key_scope} if self.keyed else {}) | ({"broadcast": broadcast_scope} if self.broadcast else {})
        *functions, on_timer = (binder.bind_function(function, scopes) for function in (*self.functions, self.on_timer))
        return [_build_handler(self.call_style, function) for function in functions], on_timer


def _build_handler(call_style: CallStyle, function: Callable[..., Any]) -> Handler:
    match call_style:
        case "process":
            return function
        case "map":
            return lambda record, _: [function(record)]
        case "flat_map":
            return lambda record, _: iter(results) if type(results := function(record)) in (tuple, str) else results
        case "filter":
            return lambda record, _: [record] if function(record) else None


def _get_tie_order(entry: tuple[Any, ...]) -> tuple[Any, ...]:
    """Order the buffered (input index, record, nanoseconds, sequence number) entries of one millisecond.

    The second input precedes the first, as in an as-of join. An entry of format 1 has only the first two items.
    """
    return entry[2:3], -entry[0], entry[3:]


class ProcessOperator(KeyedTimerOperator):
    """A key's state maps state names to values. Results are cloned, because the function may retain and mutate them."""

    def __init__(self, context: OperatorContext, spec: ProcessSpec, has_event_time: bool) -> None:
        super().__init__(context, has_event_time)
        self._spec = spec
        self._binder = StateBinder(context)
        self._scope, self._broadcast_scope = StateScope(_NO_KEY_STATE), StateScope()
        self._ctx = ProcessContext(self, self._scope)
        self._broadcast_state: KeyState = {}
        self._broadcast_segment: Segment | None = None  # Cached until the broadcast state changes.

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        if segment := next(restored_state.iter_segments("broadcast"), None):
            self._broadcast_state = segment.load_value()

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        if not self._spec.broadcast:
            return super().snapshot_state(barrier) if self._spec.keyed else []
        self._broadcast_segment = self._broadcast_segment or Segment.from_value("broadcast", self._broadcast_state)
        return [*super().snapshot_state(barrier), self._broadcast_segment]

    def list_timers(self, key_state: KeyState) -> Iterator[tuple[int, int, None]]:
        yield from ((time_domain, time, None) for time_domain, time in key_state.get(TIMERS_KEY, ()))
        yield from ((EVENT, time, None) for time in key_state.get(BUFFERED_RECORDS_KEY, ()))

    def open(self) -> None:
        self._handlers, self._on_timer = self._spec.bind_functions(self._binder, self._scope, self._broadcast_scope)
        self._ctx._has_on_timer = self._on_timer is not None
        self._broadcast_scope.key_state = ReadOnlyKeyState(_READ_ONLY_MESSAGE, self._broadcast_state)
        enable_state_ttl(self._binder, self, self._scope, self._ctx)
        if self.context.subtask_context.dead_letter_errors:
            undo_log = self._ctx._undo_log
            undo_log.inspect_functions(*self._spec.functions, self._spec.on_timer)
            self._handlers = [
                make_atomic(handler, self.context, undo_log, self._protect_state) for handler in self._handlers
            ]
            self._on_timer = self._on_timer and make_atomic(self._on_timer, self.context, undo_log, self._protect_state)

    def _protect_state(self) -> None:
        for state in self._scope.key_state, self._broadcast_scope.key_state:
            if not isinstance(state, ReadOnlyKeyState):
                self._ctx._undo_log.protect_state(state)

    def close(self, finished: bool) -> None:
        self._binder.close()

    def process_elements(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        if self._spec.broadcast and batch_slice.input_index:
            return self._handle_broadcast(batch_slice)
        if self._spec.in_order and batch_slice.timestamps is not None:
            return self._buffer_records(batch_slice, keys)
        return self._call_per_record(batch_slice, keys if self._spec.keyed else None)

    def _call_per_record(self, batch_slice: Batch, keys: list[Any] | None) -> Iterator[Batch]:
        function = self._handlers[batch_slice.input_index]
        scope = self._scope
        ctx = self._ctx
        collector = self.collector
        timers = self.timers[0]
        state_by_key = self.state.state_by_key
        get_key_state = (lambda _: _NO_KEY_STATE) if keys is None else state_by_key.get
        has_timers = self._on_timer or self.ttl_manager.is_enabled or self._spec.in_order
        watermark_updates = collector.list_preceding_updates() if has_timers else repeat(MIN_TIME)
        for collector.current_element_index, key, record, watermark_update in zip(
            count(), keys or repeat(None), iter_rows(batch_slice.records), watermark_updates
        ):
            if has_timers and watermark_update >= timers.earliest_time:
                yield from self._advance_to(collector.current_element_index)
            if (key_state := get_key_state(key)) is None:
                key_state = state_by_key[key] = {}
            scope.key, scope.key_state = key, key_state
            try:
                if (produced := function(record, ctx)) is not None:
                    for result in produced if type(produced) is GeneratorType else validate_udf_results(produced):
                        if collector.collect_record(clone_record(result)):
                            yield from collector.drain_batches()
            except Exception as error:
                self.context.handle_record_error(error, record)
            if not key_state and key_state is not _NO_KEY_STATE:
                del state_by_key[key]
            if collector.is_side_output_full:
                yield from collector.drain_batches()
        if not has_timers:  # A restored checkpoint may contain timers from an earlier version of the job.
            yield from self.advance_watermark(0, len(batch_slice))

    def _advance_to(self, position: int) -> Iterator[Batch]:
        """Advance the watermark with broadcast state read-only, even while processing broadcast records."""
        writable = self._broadcast_scope.key_state is self._broadcast_state
        if writable:
            self._broadcast_scope.key_state = ReadOnlyKeyState(_READ_ONLY_MESSAGE, self._broadcast_state)
        yield from self.advance_watermark(position, position)
        if writable:
            self._broadcast_scope.key_state = self._broadcast_state

    def _handle_broadcast(self, batch_slice: Batch) -> Iterator[Batch]:
        self._broadcast_scope.key_state, self._broadcast_segment = self._broadcast_state, None
        yield from self._call_per_record(batch_slice, None)
        self._broadcast_scope.key_state = ReadOnlyKeyState(_READ_ONLY_MESSAGE, self._broadcast_state)

    def _buffer_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        """Buffer records until the watermark reaches their timestamps. No preceding update can make one of them due."""
        state_by_key, timers, collector = self.state.state_by_key, self.timers[EVENT], self.collector
        nanos, sequence_numbers = (
            repeat(0) if array is None else array.tolist()
            for array in (batch_slice.timestamp_nanos, batch_slice.sequence_numbers)
        )
        entries = zip(repeat(batch_slice.input_index), batch_slice.to_rows(), nanos, sequence_numbers)
        for index, key, entry, time, closed_through in zip(
            count(), keys, entries, collector.timestamps, collector.list_closed_through(lateness=0)
        ):
            if time <= closed_through:
                collector.late_indices.append(index)
            else:
                state_by_key.setdefault(key, {}).setdefault(BUFFERED_RECORDS_KEY, {}).setdefault(time, []).append(entry)
                timers.add_timer(time, (key, None))
        return self.advance_watermark(0, len(batch_slice))

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        scope, ctx, state_by_key = self._scope, self._ctx, self.state.state_by_key
        ctx._timer_time, ctx._output_timestamp = time, time if time_domain == EVENT else INHERIT_TIMESTAMP
        for key, _ in entries:
            if (key_state := state_by_key.get(key)) is None:
                continue
            scope.key, scope.key_state = key, key_state
            if time_domain == EVENT and time in key_state.get(BUFFERED_RECORDS_KEY, ()):
                for input_index, record, *_ in sorted(key_state[BUFFERED_RECORDS_KEY].pop(time), key=_get_tie_order):
                    yield from self._call_and_collect(self._handlers[input_index], record, record)
                if not key_state[BUFFERED_RECORDS_KEY]:
                    del key_state[BUFFERED_RECORDS_KEY]
            if remove_user_timer(key_state, time_domain, time) and self._on_timer:
                if self.context.subtask_context.trace:
                    self.trace_timer(time_domain, time, key)
                ctx.time_domain = "event" if time_domain == EVENT else "processing"
                yield from self._call_and_collect(self._on_timer, time, {"key": key, "timer": time})
                ctx.time_domain = None
        ctx._output_timestamp = INHERIT_TIMESTAMP

    def _call_and_collect(self, function: Handler, argument: Any, failed_record: Any) -> Iterable[Batch]:
        try:
            for result in validate_udf_results(function(argument, self._ctx)):
                if self.collector.collect_record(clone_record(result), self._ctx._output_timestamp):
                    yield from self.collector.drain_batches()
        except Exception as error:
            self.context.handle_record_error(error, failed_record)
