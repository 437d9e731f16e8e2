"""Triggers decide when a window fires."""

import enum
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tidegate.runtime.durations import MAX_TIME, Duration, format_duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import get_function_name
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.binding import CompositeFunction
from tidegate.runtime.process.functions import TimerContext
from tidegate.runtime.process.states import ListState, ReducingState
from tidegate.runtime.process.timers import EVENT
from tidegate.runtime.windows.assigners import Window


class TriggerResult(enum.Enum):
    CONTINUE = "continue"
    FIRE = "fire"  # Emit a result and retain the contents.
    PURGE = "purge"  # Clear the contents. Timers and state are retained.
    FIRE_AND_PURGE = "fire and purge"


CONTINUE, FIRE, PURGE, FIRE_AND_PURGE = TriggerResult


class TriggerContext(TimerContext):
    """The context that a trigger receives. Its timers are scoped to the current key and window."""

    _pane_timer: tuple[int, int | None]  # The time domain and time of the operator's timer for the current pane.

    def _has_operator_timer(self, time_domain: int, time: int) -> bool:
        return (time_domain, time) == self._pane_timer


class Trigger[T](CompositeFunction, ABC):
    """The base class for triggers. States that a trigger declares are scoped to the key and window.

    Returning None means CONTINUE. A window's timers and state are deleted when it closes or merges into another.
    """

    @abstractmethod
    def on_element(self, record: T, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        """Handle a record that has just been added to the window."""

    def on_event_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        """Handle an event-time timer. As in Flink, it is also called when an event-time window closes."""
        return CONTINUE

    def on_processing_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        """Handle a processing-time timer. It is also called when a processing-time window closes."""
        return CONTINUE

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        """Register the timers of the merged `window`. The states of the source windows are already merged."""
        raise NotImplementedError

    def clear(self, window: Window, ctx: TriggerContext) -> None:
        """Called when `window` closes."""

    @property
    def can_merge(self) -> bool:
        return type(self).on_merge is not Trigger.on_merge

    def __repr__(self) -> str:
        return type(self).__name__


class EventTimeTrigger(Trigger[Any]):
    """Fires when the watermark reaches `window.last`, and for each record after that."""

    def on_element(self, record: Any, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        if window.last <= ctx.current_watermark:
            return FIRE
        ctx.register_event_time_timer(window.last)
        return CONTINUE

    def on_event_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        return FIRE if time == window.last else CONTINUE

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        """No-op: `on_element` registers the timer for the record that caused the merge."""


class ProcessingTimeTrigger(Trigger[Any]):
    """Fires when processing time passes `window.last`."""

    def on_element(self, record: Any, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        ctx.register_processing_time_timer(window.last)
        return CONTINUE

    def on_processing_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        return FIRE

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        """No-op: `on_element` registers the timer for the record that caused the merge."""


class CountTrigger(Trigger[Any]):
    """Fires at every `n`th record, and at no other time."""

    count = ReducingState[int](operator.add)

    def __init__(self, n: int) -> None:
        self.n = validate_integer(n, "A count", minimum=1)

    def __repr__(self) -> str:
        return f"CountTrigger({self.n})"

    def on_element(self, record: Any, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        self.count.add(1)
        if (self.count.get() or 0) < self.n:
            return CONTINUE
        self.count.clear()
        return FIRE

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        """No-op: merging the `count` states has already summed them."""


class _ContinuousTrigger(Trigger[Any]):
    next = ReducingState[int](min)

    def __init__(self, interval: Duration) -> None:
        self.interval = parse_duration_ms(interval, "A trigger's interval", minimum=1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({format_duration(self.interval)})"

    def _set_timer(self, time: int, ctx: TriggerContext) -> None:
        raise NotImplementedError

    def _schedule_first_firing(self, time: int, window: Window, ctx: TriggerContext) -> None:
        if self.next.get() is None:
            toward_zero = time - time % self.interval if time >= 0 else time + -time % self.interval  # As Java's %.
            self._schedule_next_firing(toward_zero, window, ctx)

    def _schedule_next_firing(self, after: int, window: Window, ctx: TriggerContext) -> None:
        self.next.add(time := min(after + self.interval, window.last))
        self._set_timer(time, ctx)

    def _on_timer(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        if time == window.last:
            return FIRE
        if time != self.next.get():
            return CONTINUE
        self.next.clear()
        if ctx.input_ended and window.last == MAX_TIME:  # Rescheduling would never terminate.
            self._set_timer(MAX_TIME, ctx)
            return CONTINUE
        self._schedule_next_firing(time, window, ctx)
        return FIRE

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        if (time := self.next.get()) is not None:
            self._set_timer(time, ctx)


class ContinuousEventTimeTrigger(_ContinuousTrigger):
    """Fires each `interval` of event time, and as `EventTimeTrigger` does."""

    def _set_timer(self, time: int, ctx: TriggerContext) -> None:
        ctx.register_event_time_timer(time)

    def on_element(self, record: Any, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        if window.last <= ctx.current_watermark:
            return FIRE
        self._set_timer(window.last, ctx)
        self._schedule_first_firing(timestamp, window, ctx)
        return CONTINUE

    def on_event_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        return self._on_timer(time, window, ctx)


class ContinuousProcessingTimeTrigger(_ContinuousTrigger):
    """Fires each `interval` of processing time, and at the window's end, so that its last records are emitted."""

    def _set_timer(self, time: int, ctx: TriggerContext) -> None:
        ctx.register_processing_time_timer(time)

    def on_element(self, record: Any, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        if window.last <= ctx.current_watermark and ctx._pane_timer[0] == EVENT:
            return FIRE
        ctx._register_timer(ctx._pane_timer[0], window.last)
        self._schedule_first_firing(ctx.current_processing_time, window, ctx)
        return CONTINUE

    def _schedule_next_firing(self, after: int, window: Window, ctx: TriggerContext) -> None:
        self.next.add(after + self.interval)  # Not capped at `window.last`, which may be in event time.
        self._set_timer(after + self.interval, ctx)

    def on_processing_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        return CONTINUE if ctx.input_ended and time != window.last else self._on_timer(time, window, ctx)

    def on_event_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        return FIRE if time == window.last else CONTINUE


class DeltaTrigger[T](Trigger[T]):
    """Fires when `delta(reference, record) > threshold`. The record then becomes the reference."""

    reference = ListState[Any]()  # At most one record. It is a list because the record may be None.

    def __init__(self, threshold: Any, delta: Callable[[T, T], Any]) -> None:
        self.threshold, self.delta = threshold, delta

    def __repr__(self) -> str:
        return f"DeltaTrigger({self.threshold!r}, {get_function_name(self.delta)})"

    def on_element(self, record: T, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult:
        references = self.reference.get()
        if references and not self.delta(references[0], record) > self.threshold:
            return CONTINUE
        self.reference.update([clone_record(record)])
        return FIRE if references else CONTINUE


class PurgingTrigger[T](Trigger[T]):
    """Wraps `trigger`, and clears the window's contents at each firing."""

    def __init__(self, trigger: Trigger[T]) -> None:
        if not isinstance(trigger, Trigger):
            raise PlanError(f"PurgingTrigger takes a trigger, such as tg.CountTrigger(5), not {trigger!r}.")
        self.trigger = trigger

    def __repr__(self) -> str:
        return f"PurgingTrigger({self.trigger!r})"

    @property
    def can_merge(self) -> bool:
        return self.trigger.can_merge

    def on_element(self, record: T, timestamp: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        return _add_purge(self.trigger.on_element(record, timestamp, window, ctx))

    def on_event_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        return _add_purge(self.trigger.on_event_time(time, window, ctx))

    def on_processing_time(self, time: int, window: Window, ctx: TriggerContext) -> TriggerResult | None:
        return _add_purge(self.trigger.on_processing_time(time, window, ctx))

    def on_merge(self, window: Window, ctx: TriggerContext) -> None:
        self.trigger.on_merge(window, ctx)

    def clear(self, window: Window, ctx: TriggerContext) -> None:
        self.trigger.clear(window, ctx)


def _add_purge(result: TriggerResult | None) -> TriggerResult | None:
    return FIRE_AND_PURGE if result is FIRE else result


def validate_integer(number: int, description: str, *, minimum: int) -> int:
    if type(number) is not int or number < minimum:
        raise PlanError(f"{description} must be an integer of at least {minimum}, not {number!r}.")
    return number
