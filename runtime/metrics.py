"""User-defined counters and gauges. They store only a name: values are recorded in the running step's metrics."""

import collections
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import index

from tidegate.runtime.errors import PlanError

# Separates user counters from engine counters, which are checkpointed in the same dictionary.
USER_COUNTER_PREFIX = "user "


@dataclass
class OperatorMetrics:
    """The counters and gauges of one step in one subtask."""

    counters: collections.Counter[str] = field(default_factory=collections.Counter)
    gauges: dict[str, float] = field(default_factory=dict)

    def make_current(self) -> None:
        """Make this the target of subsequent counter and gauge updates."""
        global _last_activated_metrics
        _last_activated_metrics = self
        _current_metrics.set(self)


# An async function inherits the metrics of the calling step. A user-started thread falls back to the last activated.
_current_metrics = ContextVar[OperatorMetrics]("values")
_last_activated_metrics = OperatorMetrics()


class Counter:
    """A monotonic integer counter. It is summed over workers and checkpointed, so a restart counts nothing twice."""

    def __init__(self, name: str) -> None:
        self._key = USER_COUNTER_PREFIX + _validate_metric_name(name)

    def inc(self, amount: int = 1) -> None:
        """Add to the counter."""
        if amount < 0:
            raise ValueError(f"A counter can only increase, but amount is {amount}. Use a tg.Gauge.")
        _current_metrics.get(_last_activated_metrics).counters[self._key] += index(amount)


class Gauge:
    """A settable number, with one value per step and worker. It is not checkpointed."""

    def __init__(self, name: str) -> None:
        self._name = _validate_metric_name(name)

    def set(self, value: float) -> None:
        """Replace the gauge's value."""
        _current_metrics.get(_last_activated_metrics).gauges[self._name] = float(value)


def sum_user_counters(counters: dict[str, dict[str, int]]) -> dict[str, int]:
    """Return the user counters, summed over all steps."""
    totals = collections.Counter[str]()
    for values in counters.values():
        totals.update(
            {
                name.removeprefix(USER_COUNTER_PREFIX): count
                for name, count in values.items()
                if name.startswith(USER_COUNTER_PREFIX)
            }
        )
    return dict(totals)


def _validate_metric_name(name: str) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
        raise PlanError(f"A metric name must be a printable string of 1 to 200 characters, not {name!r}.")
    return name
