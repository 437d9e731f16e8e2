"""Process functions, which receive each record with its timestamp and can use keyed state and timers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from operator import index
from typing import TYPE_CHECKING, Any, Literal

from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.errors import PlanError
from tidegate.runtime.lateness import LATE_TAG_PREFIX
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.ownership.undo_log import UndoLog
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import INHERIT_TIMESTAMP
from tidegate.runtime.process.states import State, StateScope
from tidegate.runtime.process.timers import EVENT, PROCESSING

if TYPE_CHECKING:
    from tidegate.runtime.process.keyed_operator import KeyedTimerOperator

TIMERS_KEY = "#timers"  # In a key's or window's state: the (time domain, time) of each user timer.
BUFFERED_RECORDS_KEY = (
    "#waiting"  # In a key's state: {timestamp: [(input index, record)]}, buffered for event-time ordering.
)


@dataclass(frozen=True)
class SideOutput[T]:
    """Identifies an additional output of a step. Write to it with `ctx.output`, and read it with `get_side_output`."""

    name: str

    @property
    def output_tag(self) -> str:
        return f"side {self.name}"

    @property
    def late_output_tag(self) -> str:
        """The output tag in a step that also routes late records to this side output."""
        return f"{LATE_TAG_PREFIX} {self.name}"


class KeyContext:
    """The current key, watermark and processing time. Valid only during the call that receives it."""

    def __init__(self, operator: KeyedTimerOperator, scope: StateScope) -> None:
        self._operator = operator
        self._scope = scope
        self._undo_log = UndoLog()  # Active during a call, if dead letters are enabled.

    @property
    def key(self) -> Any:
        return self._scope.key

    @property
    def current_watermark(self) -> int:
        return self._operator.current_watermark

    @property
    def current_processing_time(self) -> int:
        return max(self._operator.now, self._operator.context.get_processing_time())

    @property
    def input_ended(self) -> bool:
        """Whether timers are firing because the input has ended. A periodic timer should then not be registered."""
        return self._operator.input_ended


class OutputContext(KeyContext):
    _output_timestamp = INHERIT_TIMESTAMP

    def output[T](self, side: SideOutput[T], record: T) -> None:
        """Send a record to a side output."""
        output_tags = self._operator.context.output_tags
        if (output_tag := side.output_tag) in output_tags or (output_tag := side.late_output_tag) in output_tags:
            self._operator.collector.collect_side_output(output_tag, clone_record(record), self._output_timestamp)
            self._undo_log.add_action(self._operator.collector.discard_side_output, output_tag)


class TimerContext(KeyContext):
    """Times are epoch milliseconds. A timer that is registered twice fires once."""

    def register_event_time_timer(self, time: int) -> None:
        self._register_timer(EVENT, time)

    def register_processing_time_timer(self, time: int) -> None:
        self._register_timer(PROCESSING, time)

    def delete_event_time_timer(self, time: int) -> None:
        self._delete_timer(EVENT, time)

    def delete_processing_time_timer(self, time: int) -> None:
        self._delete_timer(PROCESSING, time)

    def _register_timer(self, time_domain: int, time: int) -> None:
        if type(time) is not int or not MIN_TIME < time <= MAX_TIME:
            time = _validate_timer_time(time)
        scope = self._scope
        scope.key_state.setdefault(TIMERS_KEY, set()).add((time_domain, time))
        self._operator.timers[time_domain].add_timer(time, (scope.key, scope.tag))

    def _delete_timer(self, time_domain: int, time: int) -> None:
        scope = self._scope
        if remove_user_timer(scope.key_state, time_domain, time) and not self._has_operator_timer(time_domain, time):
            self._operator.timers[time_domain].discard_timer(time, (scope.key, scope.tag))
            # A timer that a failed call registered needs no action: it fires only if the key's state has it.
            self._undo_log.add_action(self._operator.timers[time_domain].add_timer, time, (scope.key, scope.tag))

    def _has_operator_timer(self, time_domain: int, time: int) -> bool:
        """Return whether the operator has its own timer with the same `time_domain` and `time`."""
        raise NotImplementedError


def remove_user_timer(key_state: dict[Any, Any], time_domain: int, time: int) -> bool:
    """Remove a user timer from `key_state`, and return whether it existed."""
    timers = key_state.get(TIMERS_KEY)
    if not timers or (time_domain, time) not in timers:
        return False
    timers.remove((time_domain, time))
    if not timers:
        del key_state[TIMERS_KEY]
    return True


def _validate_timer_time(time: Any) -> int:
    if not hasattr(time, "__index__"):
        raise PlanError(f"A timer's time must be an integer in epoch milliseconds, like ctx.timestamp, not {time!r}.")
    return max(MIN_TIME + 1, min(index(time), MAX_TIME))


class ProcessContext(OutputContext, TimerContext):
    """The context that a process function receives for the current record or timer."""

    time_domain: Literal["event", "processing"] | None = None  # Of the timer that is firing.
    _has_on_timer = True
    _timer_time = MIN_TIME

    @property
    def timestamp(self) -> int:
        """The record's event time or the timer's time, in epoch milliseconds. It is None without event time."""
        collector = self._operator.collector
        time: int = (
            collector.timestamps[collector.current_element_index]
            if collector.current_element_index >= 0
            else self._timer_time
        )
        return time

    def _register_timer(self, time_domain: int, time: int) -> None:
        if not self._has_on_timer:
            raise PlanError("A function that sets timers must be a tg.ProcessFunction with an on_timer method.")
        super()._register_timer(time_domain, time)

    def _has_operator_timer(self, time_domain: int, time: int) -> bool:
        return time_domain == EVENT and time in self._scope.key_state.get(BUFFERED_RECORDS_KEY, ())


def enable_state_ttl(
    binder: StateBinder, operator: KeyedTimerOperator, scope: StateScope, context: OutputContext
) -> None:
    """Register the states of `binder` that have a TTL, and their write callback, with the operator's TTL manager."""

    def on_write(state: State, entry: Any, preceding_count: int) -> None:
        now, collector = operator.now, operator.collector
        if state._ttl_time_domain == EVENT:
            time = (
                context._output_timestamp
                if context._output_timestamp != INHERIT_TIMESTAMP or collector.current_element_index < 0
                else collector.timestamps[collector.current_element_index]
            )
            now = operator.current_watermark if time in (None, INHERIT_TIMESTAMP) else time
        operator.ttl_manager.record_write(
            scope.key, scope.key_state, (state._name, entry), state._ttl_time_domain, now + state._ttl, preceding_count
        )

    scope.on_write = on_write
    operator.ttl_manager.states.update((name, state) for name, state in binder.states.items() if state._ttl)


class _ProcessFunctionBase[Out]:
    def open(self) -> None:
        """Called once in each worker, before the first record."""

    def close(self) -> None:
        """Release the resources that `open` acquired."""

    def on_timer(self, time: int, ctx: ProcessContext) -> Iterable[Out] | None:
        """Handle a timer of the current key."""
        return None


class ProcessFunction[In, Out](_ProcessFunctionBase[Out], ABC):
    """Each method yields its results, or returns a list of them, or None."""

    @abstractmethod
    def process_element(self, record: In, ctx: ProcessContext) -> Iterable[Out] | None: ...


class CoProcessFunction[First, Second, Out](_ProcessFunctionBase[Out], ABC):
    """A process function for two connected streams, which share its state and timers."""

    @abstractmethod
    def process_element1(self, record: First, ctx: ProcessContext) -> Iterable[Out] | None: ...

    @abstractmethod
    def process_element2(self, record: Second, ctx: ProcessContext) -> Iterable[Out] | None: ...


class BroadcastProcessFunction[In, Broadcast, Out](_ProcessFunctionBase[Out], ABC):
    """A process function for a stream that is connected to a broadcast one."""

    @abstractmethod
    def process_element(self, record: In, ctx: ProcessContext) -> Iterable[Out] | None:
        """Handle a record. It may read broadcast state."""

    @abstractmethod
    def process_broadcast_element(self, record: Broadcast, ctx: ProcessContext) -> Iterable[Out] | None:
        """Handle a broadcast record, in every subtask. It may modify broadcast state, and has no key."""


def get_timer_handler(function: object) -> Any:
    """Return the `on_timer` method of `function`, or None if it has none or inherits the default."""
    handler = getattr(function, "on_timer", None)
    return None if getattr(handler, "__func__", None) is _ProcessFunctionBase.on_timer else handler
