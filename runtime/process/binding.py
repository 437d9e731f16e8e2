"""Copies user functions for one operator, and binds the states that they declare to that operator's scopes."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import PlanError
from tidegate.runtime.process.states import State, StateScope, ValueState
from tidegate.runtime.udf_calls import call_hook

_SCOPE_REQUIREMENTS = {
    "key": "a process function, map, flat_map or filter after key_by, or a window function",
    "window": "a trigger or a window function",
    "broadcast": "a stream that is connected to a broadcast stream",
}


class CompositeFunction:
    """A function whose attributes may be other `CompositeFunction`s, such as a trigger that wraps another."""


class StateBinder:
    """Binds user functions. If `context` is None, it only validates their states and does not call `open`."""

    def __init__(self, context: OperatorContext | None = None, *, merging: bool = False) -> None:
        self.states: dict[str, State] = {}
        self._context = context
        self._merging = merging
        self._copies: dict[int, Any] = {}

    def bind_function(self, function: Any, scopes: Mapping[str, StateScope], prefix: str = "") -> Any:
        """Return an opened copy of a function, method or object, with its states bound to `scopes`."""
        if isinstance(function, MethodType):
            return MethodType(
                *(self.bind_function(member, scopes, prefix) for member in (function.__func__, function.__self__))
            )
        if isinstance(function, partial):
            return partial(self.bind_function(function.func, scopes, prefix), *function.args, **function.keywords)
        if isinstance(function, FunctionType):
            return self._bind_defaults(function, scopes, prefix)
        if isinstance(function, type) or inspect.isroutine(function) or not hasattr(function, "__dict__"):
            return function
        if id(function) not in self._copies:
            bound_copy = self._copies[id(function)] = copy.copy(function)
            if self._context:
                call_hook(bound_copy, "open", self._context)  # Before binding, because `open` may declare states.
            for name, value in inspect.getmembers_static(bound_copy):
                if isinstance(value, State):
                    vars(bound_copy)[name] = self._bind_state(value, scopes, prefix + name)
                elif isinstance(value, CompositeFunction):
                    vars(bound_copy)[name] = self.bind_function(value, scopes, f"{prefix}{name}.")
        return self._copies[id(function)]

    def close(self) -> None:
        assert self._context
        for function in self._copies.values():
            call_hook(function, "close", self._context)

    def _bind_defaults(self, function: FunctionType, scopes: Mapping[str, StateScope], prefix: str) -> FunctionType:
        code, defaults, keywords = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
        if not any(isinstance(value, State) for value in (*defaults, *keywords.values())):
            return function

        def bind_default(name: str, value: Any) -> Any:
            return self._bind_state(value, scopes, prefix + name) if isinstance(value, State) else value

        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        bound_copy = FunctionType(code, function.__globals__, closure=function.__closure__)
        bound_copy.__defaults__ = tuple(map(bind_default, names, defaults, strict=True))
        bound_copy.__kwdefaults__ = {name: bind_default(name, value) for name, value in keywords.items()}
        return bound_copy

    def _bind_state(self, state: State, scopes: Mapping[str, StateScope], name: str) -> State:
        if (scope := scopes.get(state._scope_name)) is None:
            raise PlanError(
                f"The state {name!r} is per {state._scope_name}, so it needs {_SCOPE_REQUIREMENTS[state._scope_name]}."
            )
        per_window = scope is scopes.get("window")
        if state._ttl and (per_window or state._scope_name == "broadcast"):
            raise PlanError(f"The state {name!r} cannot have a ttl. Only per-key state supports one.")
        if per_window and self._merging and isinstance(state, ValueState):
            raise PlanError(
                f"The ValueState {name!r} is per window, but these windows merge and a ValueState cannot be merged. "
                "Use a ReducingState."
            )
        if type(self.states.get(name, state)) is not type(state):
            raise PlanError(f"Two states of different types are named {name!r}. Rename one.")
        bound_copy = self.states[name] = copy.copy(state)
        bound_copy._name, bound_copy._scope = name, scope
        return bound_copy
