"""Calls from a kernel to the native support library, and to pure functions in CPython."""

import re
from collections.abc import Callable, Iterator
from datetime import timezone
from enum import Enum
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.backend import library
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.layout import get_contents
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import Constant, Scalar, Struct, Value, describe_value, get_type
from tidegate.compiler.shapes import ScalarShape

_IMMUTABLE_TYPES = shapes.SCALAR_TYPES | {type(None), bytes, range, slice, timezone, ZoneInfo, re.Pattern, re.RegexFlag}
_KIND_BY_TYPE = {int: library.INT_KIND, float: library.FLOAT_KIND, str: library.STR_KIND, bool: library.BOOL_KIND}


class Intrinsic:
    """A function that only compiled code can call. `handler` receives the tracer and the symbolic arguments."""

    def __init__(self, handler: Callable[..., Value]) -> None:
        self.handler = handler

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.handler.__name__} can be called only from compiled code.")


class PureFunction(partial[Any]):
    """Marks a function as an acceptable argument of a call to CPython."""


def is_immutable(value: Any) -> bool:
    """Return whether operations on `value` run no user code and always give the same result."""
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    if type(value) is PureFunction:
        return True
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    return type(value) in _IMMUTABLE_TYPES and is_immutable_timezone(getattr(value, "tzinfo", None))


def is_immutable_timezone(value: Any) -> bool:
    return value is None or type(value) in (timezone, ZoneInfo)


def is_plain_enum(value: Any) -> bool:
    """Return whether `value` is an enum member that is true, and equal only to itself."""
    member_type: Any = type(value)
    has_hooks = any("__bool__" in vars(base) or "__len__" in vars(base) for base in member_type.__mro__)
    return isinstance(value, Enum) and member_type.__eq__ is object.__eq__ and not has_hooks


def are_immutable_constants(*values: Value) -> bool:
    return all(isinstance(value, Constant) and is_immutable(value.value) for value in values)


def fold_constants(tracer: Tracer, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Value:
    """Call the pure `function` now, on constants."""
    try:
        result = function(*(item.value for item in arguments), **{name: item.value for name, item in keywords.items()})
    except Exception as error:
        return tracer.raise_exception(type(error))
    if type(result) is list:
        return tracer.create_object(Struct(list, dict(enumerate(map(Constant, result)))))
    return Constant(result)


def call_native(tracer: Tracer, name: str, shape: ScalarShape, *arguments: Value) -> Value:
    """Call the function `name` of the native support library."""

    def add_call(*scalars: Value) -> Value:
        if any(get_type(scalar) not in (int, bool, str) for scalar in scalars):
            return tracer.reject_operands(name, *scalars)
        words = map(tracer.to_word, scalars)
        return tracer.from_word(
            shape, tracer.program.add_node("call", "i64", tracer.get_predicate_node(), *words, attribute=name)
        )

    return tracer.map_alternatives(add_call, *arguments)


def call_python(
    tracer: Tracer, function: Callable[..., Any], shape: ScalarShape, /, *arguments: Value, **keywords: Value
) -> Value:
    """Call the pure `function` in CPython, through a cache of recent results.

    The record is abandoned if the call raises an exception that has no handler, or if its result does not have `shape`.
    """
    if handlers := tracer.handlers:

        def find_handler_index(*objects: Any, **named_objects: Any) -> int:
            try:
                function(*objects, **named_objects)
            except Exception as error:
                return next(index for index, handler in enumerate(handlers) if isinstance(error, handler.types))
            return -1

        with tracer.use_handlers(()):
            result = call_python(tracer, find_handler_index, shapes.INT, *arguments, **keywords)
        tracer.map_alternatives(partial(_jump_to_handler, tracer), result)

    def add_call(*values: Value) -> Value:
        positional, named = values[: len(arguments)], dict(zip(keywords, values[len(arguments) :]))
        if are_immutable_constants(*values):
            return fold_constants(tracer, function, *positional, **named)
        is_direct = not named and shape.type in _KIND_BY_TYPE
        if is_direct and all(_get_kind(value) is not None for value in values):
            return _add_python_call(tracer, function, shape, list(values))
        scalars: list[Value] = []
        build_values = [_plan_conversion(value, scalars) for value in values]

        def convert_and_call(*words: Any) -> Any:
            remaining = iter(words)
            objects = [build_value(remaining) for build_value in build_values]
            result = function(*objects[: len(arguments)], **dict(zip(keywords, objects[len(arguments) :])))
            return shape.to_word(result) if shapes.get_scalar_shape(result) == shape else None

        return _add_python_call(tracer, convert_and_call, shape, scalars)

    return _resolve_choices(tracer, [*arguments, *keywords.values()], lambda values: add_call(*values))


def _jump_to_handler(tracer: Tracer, handler_index: Value) -> Value:
    for index, handler in enumerate(tracer.handlers):
        is_selected = tracer.predicates.from_node(tracer.apply("icmp eq", tracer.to_node(handler_index), index))
        tracer.run_branches(is_selected, partial(tracer.jump_to_handler, handler), lambda: handler_index)
    return handler_index


def _resolve_choices(tracer: Tracer, values: list[Value], use_values: Callable[[list[Value]], Value]) -> Value:
    """Call `use_values` for each combination of alternatives, including those inside tuples, lists and dicts."""
    resolved: list[Value] = []
    while len(resolved) < len(values) and (
        isinstance(item := values[len(resolved)], Scalar) or are_immutable_constants(item)
    ):
        resolved.append(item)
    if len(resolved) == len(values):
        return use_values(resolved)

    def resolve_rest(first: Value) -> Value:
        rest = values[len(resolved) + 1 :]
        return _resolve_choices(tracer, rest, lambda others: use_values([*resolved, first, *others]))

    def resolve_fields(contents: Value) -> Value:
        if not isinstance(contents, Struct) or contents.type not in (tuple, list, dict):
            raise UnsupportedCodeError(f"{describe_value(contents)} is not supported as an argument")
        return _resolve_choices(
            tracer,
            list(contents.fields.values()),
            lambda fields: resolve_rest(Struct(contents.type, dict(zip(contents.fields, fields)))),
        )

    def resolve_alternative(value: Value) -> Value:
        if isinstance(value, Scalar) or are_immutable_constants(value):
            return resolve_rest(value)
        return tracer.map_alternatives(resolve_fields, get_contents(tracer, value))

    return tracer.map_alternatives(resolve_alternative, values[len(resolved)])


def _plan_conversion(value: Value, scalars: list[Value]) -> Callable[[Iterator[Any]], Any]:
    """Append the scalars in `value` to `scalars`, and return a function that builds the object from their words."""
    if isinstance(value, Constant):
        return lambda words: value.value
    if isinstance(value, Scalar):
        scalars.append(value if value.shape.type in _KIND_BY_TYPE else Scalar(shapes.INT, value.node))
        return lambda words: value.shape.from_word(next(words))
    assert isinstance(value, Struct)
    builders = {name: _plan_conversion(field, scalars) for name, field in value.fields.items()}
    if value.type is dict:
        return lambda words: {name: build_field(words) for name, build_field in builders.items()}
    return lambda words: value.type([build_field(words) for build_field in builders.values()])


def _get_kind(value: Value) -> int | None:
    if isinstance(value, Constant):
        return library.OBJECT_KIND
    return _KIND_BY_TYPE.get(value.shape.type) if isinstance(value, Scalar) else None


def _add_python_call(tracer: Tracer, function: Any, shape: ScalarShape, arguments: list[Value]) -> Value:
    program = tracer.program
    if len(arguments) > library.MAX_ARGUMENTS:
        raise UnsupportedCodeError(f"a call has more than {library.MAX_ARGUMENTS} arguments")
    cache = np.zeros(library.CACHE_ENTRY_COUNT * (len(arguments) + 2), np.int64)
    result_type = shape.type if shape.type in _KIND_BY_TYPE else int
    header = [id(function), len(arguments), _KIND_BY_TYPE[result_type], id(result_type), cache.ctypes.data]
    call_site = np.array([*header, *map(_get_kind, arguments)], np.int64)
    program.referenced_objects += [function, cache, call_site, arguments]
    words = [
        program.add_constant(id(value.value)) if isinstance(value, Constant) else tracer.to_word(value)
        for value in arguments
    ]
    operands = tracer.get_predicate_node(), program.add_constant(call_site.ctypes.data), *words
    return tracer.from_word(shape, program.add_effect("call", "i64", *operands, attribute="call_python"))
