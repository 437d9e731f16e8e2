"""Built-in functions on iterables."""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import Any

from tidegate.compiler.deques import get_deque_type
from tidegate.compiler.frontend.intrinsics import (
    call_at_compile_time,
    call_without_handlers,
    has_type,
    is_constant,
    is_iterator,
    raise_exception,
    reject_code,
    require_type,
)
from tidegate.compiler.frontend.values import LibraryObject

_MAX_SORTED_ITEMS = 12


def find_minimum(*arguments: Any, key: Any = None, default: Any = ...) -> Any:
    return _find_extremum(arguments, key, default, lambda candidate, best: candidate < best)


def find_maximum(*arguments: Any, key: Any = None, default: Any = ...) -> Any:
    return _find_extremum(arguments, key, default, lambda candidate, best: candidate > best)


def _find_extremum(arguments: Any, key: Any, default: Any, is_better: Any) -> Any:
    if len(arguments) != 1 and default is not ...:
        raise TypeError
    is_empty, best, best_rank = True, default, None
    for item in arguments[0] if len(arguments) == 1 else arguments:
        rank = item if key is None else key(item)
        if is_empty or is_better(rank, best_rank):
            is_empty, best, best_rank = False, item, rank
    if is_empty and default is ...:
        raise ValueError
    return best


def sum_items(items: Iterable[Any], /, start: Any = 0) -> Any:
    """CPython adds floats with Neumaier's compensation, from the first item that is not an int."""
    total, compensation = require_type("sum", start, int, float), 0.0
    for item in items:
        if type(total) is int:
            total += require_type("sum", item, int, bool, float)
        else:
            addend = float(require_type("sum", item, int, bool, float))
            new_total = total + addend
            larger, smaller = (total, addend) if abs(total) >= abs(addend) else (addend, total)
            total, compensation = new_total, compensation + ((larger - new_total) + smaller)
    return total + compensation if type(total) is float and compensation and math.isfinite(compensation) else total


def is_any_true(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def are_all_true(items: Iterable[Any], /) -> bool:
    return not is_any_true(not item for item in items)


def enumerate_items(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    index = require_type("enumerate", start, int)
    for item in iterable:
        yield index, item
        index += 1


def map_items(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    return (function(item) for item in items)


def get_next_item(iterator: Any, default: Any = ..., /) -> Any:
    if not is_iterator(iterator):
        reject_code("next is supported only for a generator")
    for item in iterator:
        return item
    assert default is not ...
    return default


def multiply_items(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = require_type("math.prod", start, int, float) * require_type("math.prod", item, int, bool, float)
    return start


def find_index(items: Any, value: Any, /) -> Any:
    for index, item in enumerate(items):
        if value in (item,):
            return index
    return raise_exception(ValueError)


def count_items(items: Any, value: Any, /) -> int:
    return sum(value in (item,) for item in items)


def pair_neighbors(items: Iterable[Any], /) -> Iterator[tuple[Any, Any]]:
    previous = ...
    for item in items:
        if previous is not ...:
            yield previous, item
        previous = item


def slice_sequence(items: Any, start: Any, stop: Any) -> Any:
    first = 0 if start is None else resolve_bound(start, len(items))
    end = len(items) if stop is None else resolve_bound(stop, len(items))
    return type(items)(item for index, item in enumerate(items) if first <= index < end)


def resolve_bound(bound: int, length: int) -> int:
    return max(bound + length, 0) if require_type("a slice", bound, int, bool) < 0 else bound


def filter_items(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in items if (item if function is None else function(item)))


def reduce_items(function: Any, items: Iterable[Any], initial: Any = ...) -> Any:
    for item in items:
        initial = item if initial is ... else function(initial, item)
    if initial is ...:
        raise TypeError
    return initial


def sort_items(items: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    return call_without_handlers(_sort_list, list(items), key, require_type("reverse", reverse, bool))  # type: ignore[no-any-return]


def _sort_list(items: list[Any], key: Any, reverse: bool) -> list[Any]:
    """Every stable sort has the same result, unless a key is NaN."""
    if len(items) > _MAX_SORTED_ITEMS:
        reject_code(f"sorting more than {_MAX_SORTED_ITEMS} items is not supported")
    pairs = [(_validate_sort_key(item if key is None else key(item)), item) for item in items]
    for stop in range(len(pairs)):
        for index in range(stop, 0, -1):
            left, right = pairs[index - 1], pairs[index]
            is_swapped = left[0] < right[0] if reverse else right[0] < left[0]
            pairs[index - 1], pairs[index] = (right, left) if is_swapped else (left, right)
    return [item for _, item in pairs]


def _validate_sort_key(key: Any) -> Any:
    if has_type(key, tuple):
        for part in key:
            _validate_sort_key(part)
    else:
        assert require_type("sorting", key, int, bool, float, str, datetime, date, timedelta) == key
    return key


def sort_in_place(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    unsorted = items.copy()
    items.clear()  # As in CPython, `key` sees an empty list.
    result = sort_items(unsorted, key=key, reverse=reverse)
    assert not items
    items.extend(result)


def bisect_right(items: Any, value: Any, /) -> int:
    return _bisect_items(items, lambda item: not value < item)


def bisect_left(items: Any, value: Any, /) -> int:
    return _bisect_items(items, lambda item: item < value)


def _bisect_items(items: Any, is_before: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if is_before(items[middle]) else (low, middle)
    return low


def create_deque(iterable: Iterable[Any] = (), maxlen: Any = None) -> Any:
    if not is_constant(maxlen):
        reject_code("the maxlen of a deque is not a constant")
    result = call_at_compile_time(get_deque_type, maxlen)([])
    result.extend(iterable)
    return result


class Range(LibraryObject):
    def __init__(self, first: int, stop: Any = ..., step: int = 1, /) -> None:
        self._start = 0 if stop is ... else require_type("range", first, int)
        self._stop = require_type("range", first if stop is ... else stop, int)
        self._step = require_type("range", step, int)
        if not step:
            raise ValueError

    def __iter__(self) -> Iterator[int]:
        index = self._start
        while index < self._stop if self._step > 0 else index > self._stop:
            yield index
            index += self._step

    def __len__(self) -> int:
        return max(0, -((self._start - self._stop) // self._step))

    def __contains__(self, number: int) -> bool:
        offset = require_type("in range", number, int, bool) - self._start
        return offset % self._step == 0 and 0 <= offset // self._step < len(self)  # type: ignore[no-any-return]


IMPLEMENTATIONS: dict[Any, Any] = {
    min: find_minimum,
    max: find_maximum,
    sum: sum_items,
    any: is_any_true,
    all: are_all_true,
    enumerate: enumerate_items,
    range: Range,
    range.__iter__: lambda numbers: Range.__iter__(Range(numbers.start, numbers.stop, numbers.step)),
    range.__contains__: lambda numbers, number: number in Range(numbers.start, numbers.stop, numbers.step),
    map: map_items,
    filter: filter_items,
    next: get_next_item,
    math.prod: multiply_items,
    itertools.pairwise: pair_neighbors,
    **dict.fromkeys([list.index, tuple.index], find_index),
    **dict.fromkeys([list.count, tuple.count], count_items),
    functools.reduce: reduce_items,
    sorted: sort_items,
    list.sort: sort_in_place,
    bisect.bisect_left: bisect_left,
    bisect.bisect_right: bisect_right,
    deque: create_deque,
}
