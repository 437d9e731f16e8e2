"""Subclasses of the built-in containers that add the inverse of each change to an `UndoLog`.

A constant-time method logs a constant-time inverse. Any other method logs a shallow copy. A mutable item is backed up
when it is read. The containers are pickled and copied as their built-in types.
"""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, ClassVar

from tidegate.runtime.values.scalars import SCALAR_TYPES

_MISSING: Any = object()


class LoggedContainer:
    _base: ClassVar[Any]
    _log: ClassVar[Any]

    def __init_subclass__(cls, bulk_methods: str = "") -> None:
        for name in bulk_methods.split():
            setattr(cls, name, _define_bulk_method(name))

    @classmethod
    def from_container(cls, container: Any) -> Any:
        return _copy_as(container, cls)

    def copy(self) -> Any:
        self._protect_items()
        return _copy_as(self, self._base)

    __copy__ = copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (_copy_as(self, self._base),)  # Stored state then refers only to the standard library.

    def _protect_items(self) -> None:
        """Back up every mutable item, because all are about to be exposed."""

    def _log_contents(self) -> None:
        if self._log.is_active:
            self._protect_items()
            self._log.add_action(_replace_contents, self, _copy_as(self, self._base))


def _define_bulk_method(name: str) -> Callable[..., Any]:
    def call_method(self: Any, *arguments: Any, **options: Any) -> Any:
        self._log_contents()
        return getattr(self._base, name)(self, *arguments, **options)

    return call_method


def _copy_as(container: Any, container_type: Any) -> Any:
    """Return a shallow copy that has the type `container_type`, without calling an overridden method."""
    result = container_type.__new__(container_type)
    if isinstance(container, deque):
        deque.__init__(result, (), container.maxlen)
    elif isinstance(container, defaultdict):
        result.default_factory = container.default_factory
    _replace_contents(result, container)
    return result


def _replace_contents(container: Any, source: Any) -> None:
    base: Any = next(base for base in (dict, list, set, deque) if isinstance(container, base))
    base.clear(container)
    if base is dict:
        dict.update(container, dict.items(source))
    else:
        (set.update if base is set else base.extend)(container, base.__iter__(source))


class _LoggedSequence(LoggedContainer, bulk_methods="clear insert remove reverse __delitem__ __imul__"):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            items = self._base.__getitem__(self, index)
            is_flat = SCALAR_TYPES.issuperset(map(type, items))
            return items if is_flat else list(map(self.__getitem__, range(self._base.__len__(self))[index]))
        return self._log.protect_item(self._base.__getitem__(self, index), self._base.__setitem__, self, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, slice):
            self._log_contents()
        else:
            self._log.add_action(self._base.__setitem__, self, index, self._base.__getitem__(self, index))
        self._base.__setitem__(self, index, item)

    def __iter__(self) -> Iterator[Any]:
        self._protect_items()
        return self._base.__iter__(self)  # type: ignore[no-any-return]

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(range(self._base.__len__(self))))

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def append(self, item: Any) -> None:
        self._base.append(self, item)
        self._log.add_action(self._base.pop, self)

    def extend(self, items: Any) -> None:
        for item in list(items):
            self.append(item)

    def _protect_items(self) -> None:
        if self._log.is_active and not SCALAR_TYPES.issuperset(map(type, self._base.__iter__(self))):
            items = list(self._base.__iter__(self))
            for arguments in zip(items, repeat(self._base.__setitem__), repeat(self), range(len(items))):
                self._log.protect_item(*arguments)


class _LoggedList(_LoggedSequence, bulk_methods="sort"):
    def pop(self: Any, index: int = -1) -> Any:
        item = self[index]
        self._log.add_action(list.insert, self, index % len(self), item)
        return list.pop(self, index)

    def __delitem__(self: Any, index: Any) -> None:
        if isinstance(index, slice):
            self._log_contents()
            list.__delitem__(self, index)
        else:
            self.pop(index)


class _LoggedDeque(_LoggedSequence, bulk_methods="extendleft rotate"):
    def append(self: Any, item: Any) -> None:
        if len(self) == self.maxlen:
            self.popleft()
        _LoggedSequence.append(self, item)

    def appendleft(self: Any, item: Any) -> None:
        if len(self) == self.maxlen:
            self.pop()
        deque.appendleft(self, item)
        self._log.add_action(deque.popleft, self)

    def pop(self: Any) -> Any:
        self._log.add_action(deque.append, self, self[-1])
        return deque.pop(self)

    def popleft(self: Any) -> Any:
        self._log.add_action(deque.appendleft, self, self[0])
        return deque.popleft(self)


class _LoggedSet(
    LoggedContainer, bulk_methods="clear intersection_update symmetric_difference_update __iand__ __ixor__"
):
    def add(self: Any, item: Any) -> None:
        if item not in self:
            set.add(self, item)
            self._log.add_action(set.discard, self, item)

    def remove(self: Any, item: Any) -> None:
        set.remove(self, item)
        self._log.add_action(set.add, self, item)

    def discard(self: Any, item: Any) -> None:
        if item in self:
            self.remove(item)

    def pop(self: Any) -> Any:
        self._log.add_action(set.add, self, item := set.pop(self))
        return item

    def update(self, *iterables: Any) -> None:
        for item in set().union(*iterables):
            self.add(item)

    def difference_update(self, *iterables: Any) -> None:
        for item in set().union(*iterables):
            self.discard(item)

    def __ior__(self, items: Any) -> Any:
        self.update(items)
        return self

    def __isub__(self, items: Any) -> Any:
        self.difference_update(items)
        return self


class _LoggedMapping(LoggedContainer, bulk_methods="clear"):
    """`_inserted_keys` has every insertion, so that a rollback can put a deleted entry back at its position."""

    @classmethod
    def from_container(cls, container: Any) -> Any:
        mapping = _copy_as(container, cls)
        mapping._inserted_keys = list(container)
        return mapping

    def __getitem__(self: Any, key: Any) -> Any:
        if key not in self:
            if not (create_default := getattr(self, "default_factory", None)):
                return dict.__getitem__(self, key)  # Raises KeyError, or returns the 0 of a `Counter`.
            self[key] = create_default()
        return self._log.protect_item(dict.__getitem__(self, key), dict.__setitem__, self, key)

    def __setitem__(self: Any, key: Any, item: Any) -> None:
        if (previous := dict.get(self, key, _MISSING)) is _MISSING:
            if len(self._inserted_keys) > 2 * len(self):
                self._log.add_action(setattr, self, "_inserted_keys", self._inserted_keys)
                self._inserted_keys = list(self)
            self._inserted_keys.append(key)
            self._log.add_action(_remove_newest_entry, self, key)
        else:
            self._log.add_action(dict.__setitem__, self, key, previous)
        dict.__setitem__(self, key, item)

    def __delitem__(self: Any, key: Any) -> None:
        if key in self or self._base is not Counter:
            self.pop(key)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self: Any, key: Any, *default: Any) -> Any:
        if key in self:
            self._log.add_action(dict.__setitem__, self, key, self[key])
            self._log.add_final_action(_restore_order, self)
        return dict.pop(self, key, *default)

    def popitem(self: Any) -> tuple[Any, Any]:
        return (key := next(reversed(self)), self.pop(key)) if self else dict.popitem(self)

    def values(self: Any) -> Any:
        self._protect_items()
        return dict.values(self)

    def items(self: Any) -> Any:
        self._protect_items()
        return dict.items(self)

    def _protect_items(self: Any) -> None:
        if self._log.is_active and not SCALAR_TYPES.issuperset(map(type, dict.values(self))):
            for key, item in list(dict.items(self)):
                self._log.protect_item(item, dict.__setitem__, self, key)


class _LoggedDict(_LoggedMapping):
    def update(self, *arguments: Any, **entries: Any) -> None:
        for key, item in dict(*arguments, **entries).items():
            self[key] = item

    def __ior__(self, entries: Any) -> Any:
        self.update(entries)
        return self


class _LoggedCounter(_LoggedMapping):
    def update(self: Any, items: Any = None, /, **counts: int) -> None:
        for key, count in Counter(items, **counts).items():
            self[key] += count


def _remove_newest_entry(mapping: Any, key: Any) -> None:
    dict.__delitem__(mapping, key)
    mapping._inserted_keys.pop()


def _restore_order(mapping: Any) -> None:
    positions = {key: position for position, key in enumerate(mapping._inserted_keys)}
    _replace_contents(mapping, dict(sorted(dict.items(mapping), key=lambda entry: positions[entry[0]])))


MIXIN_BY_CONTAINER_TYPE: dict[Any, type] = {
    list: _LoggedList,
    deque: _LoggedDeque,
    set: _LoggedSet,
    dict: _LoggedDict,
    defaultdict: _LoggedDict,
    Counter: _LoggedCounter,
}
