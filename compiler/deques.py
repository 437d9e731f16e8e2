"""Stands in for `collections.deque` in shapes and kernels. `maxlen` is part of the type, so it bounds the length."""

import copyreg
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any


class _DequeType(type):
    """Lets a shape be pickled, although its class has no importable name."""


class Deque(metaclass=_DequeType):
    """Kernel code."""

    maxlen: int | None

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def append(self, item: Any, /) -> None:
        self._items.append(item)
        if self.maxlen is not None and len(self._items) > self.maxlen:
            self._items.pop(0)

    def appendleft(self, item: Any, /) -> None:
        self._items.insert(0, item)
        if self.maxlen is not None and len(self._items) > self.maxlen:
            self._items.pop()

    def extend(self, items: Iterable[Any], /) -> None:
        for item in items:
            self.append(item)

    def pop(self) -> Any:
        return self._items.pop()

    def popleft(self) -> Any:
        return self._items.pop(0)

    def clear(self) -> None:
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __contains__(self, item: Any) -> bool:
        return item in self._items

    def __getitem__(self, index: int) -> Any:
        return self._items[index + 0]  # A deque has no slices.


@lru_cache(maxsize=None, typed=True)
def get_deque_type(maxlen: int | None) -> type[Deque]:
    if maxlen is not None and (type(maxlen) is not int or maxlen < 0):
        raise ValueError(maxlen)
    return _DequeType("deque", (Deque,), {"maxlen": maxlen})  # type: ignore[return-value]


copyreg.pickle(_DequeType, lambda deque_type: (get_deque_type, (vars(deque_type)["maxlen"],)))
