"""The state types. A state object is a view: its value is stored in the state dict of the current key or window."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NoReturn, overload

from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.process.timers import TIME_DOMAINS, TimeDomain

type ScopeName = Literal["key", "window", "broadcast"]


class StateScope:
    """The current key or window, which the operator sets and its state objects read."""

    __slots__ = ("key", "key_state", "on_write", "tag")

    def __init__(self, key_state: Any = None) -> None:
        self.key_state: dict[Any, Any] = key_state
        self.key: Any = None
        self.tag: Any = None  # The tag of timers that are registered in this scope.
        self.on_write: Callable[[State, Any, int], None]  # Called on each write to a state with a TTL.


class ReadOnlyKeyState(dict[Any, Any]):
    """Raises PlanError with `reason` on a write. Every state write starts with one of the overridden methods."""

    def __init__(self, reason: str, key_state: Any = ()) -> None:
        super().__init__(key_state)
        self._reason = reason

    def _reject_access(self, *_: Any) -> NoReturn:
        raise PlanError(self._reason)

    __setitem__ = setdefault = pop = _reject_access


class UnavailableKeyState(ReadOnlyKeyState):
    """Raises PlanError on reads as well as writes."""

    get = __contains__ = ReadOnlyKeyState._reject_access


_UNBOUND_SCOPE = StateScope(
    UnavailableKeyState(
        "This state belongs to no step. Make it an attribute of the function's class, or the default of one of the "
        "function's parameters, and use the function after key_by."
    )
)


class State:
    """Declare a state as an attribute of a function's class, or as the default of a function's parameter.

    The attribute or parameter name identifies the state in checkpoints. It has one value `per` key, per key and
    window, or for all keys ("broadcast"). A value expires `ttl` after its last write, in the time domain `ttl_clock`.
    """

    _name = ""
    _scope = _UNBOUND_SCOPE

    def __init__(
        self, *, per: ScopeName = "key", ttl: Duration | None = None, ttl_clock: TimeDomain = "processing"
    ) -> None:
        if per not in ("key", "window", "broadcast"):
            raise PlanError(f'A state\'s per must be "key", "window" or "broadcast", not {per!r}.')
        if ttl_clock not in TIME_DOMAINS:
            raise PlanError(f'ttl_clock must be "event" or "processing", not {ttl_clock!r}.')
        self._scope_name = per
        self._ttl = 0 if ttl is None else parse_duration_ms(ttl, "A state's ttl", minimum=1)
        self._ttl_time_domain = TIME_DOMAINS.index(ttl_clock)

    def clear(self) -> None:
        self._scope.key_state.pop(self._name, None)

    def _merge_values(self, first: Any, second: Any) -> Any:
        """Merge the stored values of two merging windows."""
        raise NotImplementedError

    def _retain_newest(self, key_state: dict[Any, Any], entry: Any, count: int) -> None:
        if not count:
            key_state.pop(self._name, None)


class ValueState[T](State):
    """A single value. Until it is set, `value()` returns a copy of `default`."""

    @overload
    def __init__(self: ValueState[Any], **options: Any) -> None: ...
    @overload
    def __init__(self, default: T, **options: Any) -> None: ...
    def __init__(self, default: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._default: T = default

    def value(self) -> T:
        value: T | None = self._scope.key_state.get(self._name)
        return clone_record(self._default) if value is None else value

    def update(self, value: T | None) -> None:
        """Set the value. None clears it."""
        if value is None:
            self.clear()
        else:
            self._scope.key_state[self._name] = value
            if self._ttl:
                self._scope.on_write(self, None, 0)


class ListState[T](State):
    """A list. With `ttl`, each item expires independently."""

    def get(self) -> list[T]:
        return list(self)

    def add(self, item: T) -> None:
        items = self._scope.key_state.setdefault(self._name, [])
        items.append(item)
        if self._ttl:
            self._scope.on_write(self, None, len(items) - 1)

    def add_all(self, items: Iterable[T]) -> None:
        for item in list(items):
            self.add(item)

    def update(self, items: Iterable[T]) -> None:
        items = list(items)
        self.clear()
        self.add_all(items)

    def __iter__(self) -> Iterator[T]:
        items: Iterable[T] = self._scope.key_state.get(self._name, ())
        return iter(items)

    def __len__(self) -> int:
        return len(self._scope.key_state.get(self._name, ()))

    def _merge_values(self, first: Any, second: Any) -> Any:
        first += second
        return first

    def _retain_newest(self, key_state: dict[Any, Any], entry: Any, count: int) -> None:
        items = key_state.pop(self._name, ())
        if count and items:
            items = key_state[self._name] = items if isinstance(items, deque) else deque(items)
            for _ in range(len(items) - count):
                items.popleft()


class MapState[K, V](State):
    """A dictionary. With `ttl`, each entry expires independently."""

    def _get_entries(self) -> dict[K, V]:
        return self._scope.key_state.get(self._name) or {}

    def get(self, key: K, default: Any = None) -> V | Any:
        return self._get_entries().get(key, default)

    def put(self, key: K, value: V) -> None:
        self._scope.key_state.setdefault(self._name, {})[key] = value
        if self._ttl:
            self._scope.on_write(self, key, 0)

    def remove(self, key: K) -> None:
        self._retain_newest(self._scope.key_state, key, 0)

    def keys(self) -> list[K]:
        return list(self._get_entries())

    def values(self) -> list[V]:
        return list(self._get_entries().values())

    def items(self) -> list[tuple[K, V]]:
        return list(self._get_entries().items())

    def __contains__(self, key: object) -> bool:
        return key in self._get_entries()

    def __len__(self) -> int:
        return len(self._get_entries())

    def _merge_values(self, first: Any, second: Any) -> Any:
        first |= second
        return first

    def _retain_newest(self, key_state: dict[Any, Any], entry: Any, count: int) -> None:
        if not count and (entries := key_state.pop(self._name, None)):
            entries.pop(entry, None)
            if entries:
                key_state[self._name] = entries


class ReducingState[T](State):
    """The reduction of all added values by the binary `function`."""

    def __init__(self, function: Callable[[T, T], T], **options: Any) -> None:
        super().__init__(**options)
        self._function = function

    def get(self) -> T | None:
        return self._scope.key_state.get(self._name)

    def add(self, value: T) -> None:
        key_state, name = self._scope.key_state, self._name
        key_state[name] = self._function(key_state[name], value) if name in key_state else clone_record(value)
        if self._ttl:
            self._scope.on_write(self, None, 0)

    def _merge_values(self, first: Any, second: Any) -> Any:
        return self._function(first, second)


class AggregatingState[In, Out](State):
    """The accumulator of an `AggregateFunction`."""

    def __init__(self, function: AggregateFunction[In, Any, Out], **options: Any) -> None:
        super().__init__(**options)
        self._function = function

    def get(self) -> Out | None:
        key_state = self._scope.key_state
        return self._function.get_result(key_state[self._name]) if self._name in key_state else None

    def add(self, value: In) -> None:
        key_state, name = self._scope.key_state, self._name
        key_state[name] = self._function.add(
            value, key_state[name] if name in key_state else self._function.create_accumulator()
        )
        if self._ttl:
            self._scope.on_write(self, None, 0)

    def _merge_values(self, first: Any, second: Any) -> Any:
        return self._function.merge(first, second)
