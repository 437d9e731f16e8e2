"""Reverts the state changes of a call that fails, including those made in place, when dead letters are enabled.

A small value is copied before the call. A large container is replaced, once, by a subclass that logs its own changes,
so that the cost of a call does not grow with the size of the state.
"""

import copy
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from tidegate.runtime.ownership.copies import clone_record, is_immutable
from tidegate.runtime.ownership.logged_containers import MIXIN_BY_CONTAINER_TYPE, LoggedContainer
from tidegate.runtime.values.records import get_field_attributes
from tidegate.runtime.values.scalars import SCALAR_TYPES

# A container is copied if it has at most this many items, and at most this many that are not scalars.
_MAX_COPIED_ITEMS = 32
_MAX_COPIED_NESTED_ITEMS = 4


class UndoLog:
    """Call `begin` and a `protect_` method before a user's function, then `commit` or `roll_back`.

    >>> log, state = UndoLog(), {"seen": set(range(100)), "total": 1}
    >>> log.begin_call(); log.protect_state(state)
    >>> state["seen"].add(-1); state["total"] += 1
    >>> log.roll_back()
    >>> state == {"seen": set(range(100)), "total": 1}
    True
    """

    def __init__(self) -> None:
        self.is_active = False
        self._actions: list[tuple[Any, ...]] = []  # Each is a function followed by its arguments.
        self._final_actions: dict[int, tuple[Callable[[Any], None], Any]] = {}
        self._backups: dict[int, tuple[Any, ...]] = {}  # By the id of a value: its replacement and its backup.
        self._logged_types: dict[type, Any] = {
            base: type(base.__name__, (mixin, base), {"_base": base, "_log": self})
            for base, mixin in MIXIN_BY_CONTAINER_TYPE.items()
        }

    def inspect_functions(self, *functions: Any) -> None:
        """If the user's `functions` may use `heapq`, which bypasses the methods of a subclass, always copy lists."""
        if any(map(_uses_heapq, functions)):
            self._logged_types.pop(list, None)

    def begin_call(self) -> None:
        self.is_active = True

    def protect_state(self, state: dict[Any, Any]) -> None:
        """On rollback, restore the contents of `state`, which keeps its identity."""
        self._actions.append((_restore_contents, state, self._back_up_items(state, state.copy())))

    def protect_entry(self, state: dict[Any, Any], key: Any) -> None:
        """On rollback, restore only the entry `key` of `state`."""
        if key in state:
            state[key], backup = self._back_up_value(state[key])
            self._actions.append((state.__setitem__, key, backup))
        else:
            self._actions.append((state.pop, key, None))

    def protect_accumulator(self, add_input: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap `add_input(accumulator, input)`, so that it leaves the accumulator unchanged if it raises."""

        def add_to_copy(accumulator: Any, fold_input: Any) -> Any:
            self.begin_call()
            try:
                result = add_input(self._back_up_value(accumulator)[1], fold_input)
            except Exception:
                self.roll_back()
                raise
            self.commit()
            return result

        return add_to_copy

    def commit(self) -> None:
        self.is_active = False
        self._actions.clear()
        self._final_actions.clear()
        self._backups.clear()

    def roll_back(self) -> None:
        self.is_active = False
        for function, *arguments in (*reversed(self._actions), *self._final_actions.values()):
            function(*arguments)
        self.commit()

    def add_action(self, *action: Any) -> None:
        """On rollback, call the first item of `action` with the others."""
        if self.is_active:
            self._actions.append(action)

    def add_final_action(self, function: Callable[[Any], None], container: Any) -> None:
        """On rollback, call `function(container)` once, after all other actions."""
        if self.is_active:
            self._final_actions[id(container)] = function, container

    def protect_item(self, item: Any, set_item: Callable[..., Any], container: Any, key: Any) -> Any:
        """Return the object to hand to the function for `item`, which `set_item(container, key, item)` stored."""
        if type(item) in SCALAR_TYPES or not self.is_active or id(item) in self._backups:
            return item
        replacement, backup = self._back_up_value(item)
        if replacement is not item:
            set_item(container, key, replacement)
        if backup is not replacement:
            self._actions.append((set_item, container, key, backup))
        return replacement

    def _back_up_value(self, value: Any) -> tuple[Any, Any]:
        """Return the object that replaces `value` in the state, and the object that a rollback puts there."""
        value_type = type(value)
        if value_type in SCALAR_TYPES or isinstance(value, LoggedContainer):
            return value, value
        if pair := self._backups.get(id(value)):
            return pair[:2]
        if value_type in self._logged_types and _is_large(value):
            pair = (self._logged_types[value_type].from_container(value),) * 2
        elif isinstance(value, tuple) and (value_type is tuple or hasattr(value, "_fields")):
            if SCALAR_TYPES.issuperset(map(type, value)):
                return value, value
            pair = tuple(tuple.__new__(value_type, items) for items in zip(*map(self._back_up_value, value)))
        elif value_type in MIXIN_BY_CONTAINER_TYPE:
            self._backups[id(value)] = pair = value, value.copy()
            if value_type is not set:
                self._back_up_items(*pair)
        elif is_immutable(value):
            return value, value
        elif type(getattr(value, "__dict__", None)) is dict and not isinstance(value, Iterable):
            self._backups[id(value)] = pair = value, copy.copy(value)
            self._back_up_items(vars(value), vars(pair[1]))
        elif attributes := get_field_attributes(value_type):  # A class with slots, or a pydantic model.
            self._backups[id(value)] = pair = value, copy.copy(value)
            set_attribute = force_setattr if isinstance(value, Struct) else object.__setattr__
            for name in attributes.values():
                for target, item in zip(pair, self._back_up_value(getattr(value, name))):
                    set_attribute(target, name, item)
        else:
            pair = value, clone_record(value)
        self._backups[id(value)] = self._backups[id(pair[0])] = (*pair, value)  # The reference keeps the id unique.
        return pair

    def _back_up_items(self, container: Any, backup: Any) -> Any:
        """Make `backup`, a shallow copy of `container`, independent of changes to its items."""
        is_dict = isinstance(container, dict)
        if not SCALAR_TYPES.issuperset(map(type, container.values() if is_dict else container)):
            for key, item in list(container.items() if is_dict else enumerate(container)):
                if type(item) not in SCALAR_TYPES:
                    container[key], backup[key] = self._back_up_value(item)
        return backup


def _is_large(container: Any) -> bool:
    if len(container) <= _MAX_COPIED_NESTED_ITEMS or len(container) > _MAX_COPIED_ITEMS:
        return len(container) > _MAX_COPIED_ITEMS
    item_types = map(type, container.values() if isinstance(container, dict) else container)
    return len(container) - sum(map(SCALAR_TYPES.__contains__, item_types)) > _MAX_COPIED_NESTED_ITEMS


def _restore_contents(state: dict[Any, Any], backup: dict[Any, Any]) -> None:
    state.clear()
    state.update(backup)


def _uses_heapq(function: Any) -> bool:
    """`function` may also be an object whose methods are called."""
    return any(
        (value.__name__ if isinstance(value, ModuleType) else str(value.__module__)).endswith("heapq")
        for member in (function, *vars(type(function)).values())
        if isinstance(member, FunctionType | MethodType)
        for value in getattr(member, "__globals__", {}).values()
        if isinstance(value, ModuleType | BuiltinFunctionType)
    )
