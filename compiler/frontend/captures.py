"""The globals, closure variables, attributes and container contents that a kernel has compiled in as constants."""

from collections import deque
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any

MISSING: Any = object()


class Captures:
    def __init__(self) -> None:
        self._variables: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self.item_count = 0  # The cost of `is_current` is proportional to it.

    def read_variable(self, owner: object, name: str, read_value: Callable[[], Any]) -> Any:
        """Return `read_value()`, which must have no effect, and record the result."""
        if (key := (id(owner), name)) not in self._variables:
            self._variables[key] = read_value, read_value()
        return self._variables[key][1]

    def watch_container(self, container: Any) -> None:
        if type(container) in (list, dict, set, deque) and id(container) not in self._containers:
            self._containers[id(container)] = container, (items := _list_items(container))
            self.item_count += len(items)

    def is_current(self) -> bool:
        """Return whether every captured value is still the same object."""
        return all(read_value() is value for read_value, value in self._variables.values()) and all(
            len(items := _list_items(container)) == len(expected) and all(map(is_, items, expected))
            for container, expected in self._containers.values()
        )


def _list_items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)
