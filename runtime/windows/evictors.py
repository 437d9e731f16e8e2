"""Evictors remove records from a window at each firing. A window with an evictor stores its records."""

from collections.abc import Callable, Iterable
from typing import Any

from tidegate.runtime.durations import Duration, format_duration, parse_duration_ms
from tidegate.runtime.fields import get_function_name
from tidegate.runtime.windows.assigners import Window
from tidegate.runtime.windows.triggers import validate_integer

type Element[T] = tuple[int, T]  # (timestamp, record)


class Evictor[T]:
    """The base class for evictors. Each method receives the window's elements and returns those to retain."""

    def evict_before(self, elements: list[Element[T]], window: Window) -> Iterable[Element[T]]:
        """Return the elements to pass to the window function."""
        return elements

    def evict_after(self, elements: list[Element[T]], window: Window) -> Iterable[Element[T]]:
        """Return the elements to retain for the next firing."""
        return elements

    def __repr__(self) -> str:
        return type(self).__name__


class _BuiltInEvictor[T](Evictor[T]):
    def __init__(self, arguments_repr: str, after: bool) -> None:
        self._arguments_repr, self._evicts_after = arguments_repr, after

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments_repr}{', after' * self._evicts_after})"

    def _select_retained(self, elements: list[Element[T]]) -> list[Element[T]]:
        raise NotImplementedError

    def evict_before(self, elements: list[Element[T]], window: Window) -> list[Element[T]]:
        return elements if self._evicts_after else self._select_retained(elements)

    def evict_after(self, elements: list[Element[T]], window: Window) -> list[Element[T]]:
        return self._select_retained(elements) if self._evicts_after else elements


class CountEvictor(_BuiltInEvictor[Any]):
    """Retains the last `n` records in arrival order. With `after`, it runs after the window function."""

    def __init__(self, n: int, *, after: bool = False) -> None:
        self._n = validate_integer(n, "An evictor's count", minimum=0)
        super().__init__(str(n), after)

    def _select_retained(self, elements: list[Element[Any]]) -> list[Element[Any]]:
        return elements[max(len(elements) - self._n, 0) :]


class TimeEvictor(_BuiltInEvictor[Any]):
    """Retains the records whose timestamp is greater than the window's maximum timestamp minus `size`."""

    def __init__(self, size: Duration, *, after: bool = False) -> None:
        self._size = parse_duration_ms(size, "An evictor's size")
        super().__init__(format_duration(self._size), after)

    def _select_retained(self, elements: list[Element[Any]]) -> list[Element[Any]]:
        cutoff = max(element[0] for element in elements) - self._size
        return [element for element in elements if element[0] > cutoff]


class DeltaEvictor[T](_BuiltInEvictor[T]):
    """Retains the records for which `delta(record, last_record) < threshold`. `last_record` is by arrival order."""

    def __init__(self, threshold: Any, delta: Callable[[T, T], Any], *, after: bool = False) -> None:
        self._threshold, self._delta = threshold, delta
        super().__init__(f"{threshold!r}, {get_function_name(delta)}", after)

    def _select_retained(self, elements: list[Element[T]]) -> list[Element[T]]:
        return [element for element in elements if self._delta(element[1], elements[-1][1]) < self._threshold]
