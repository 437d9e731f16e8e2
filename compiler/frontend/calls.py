"""Resolves a call to its implementation: an override, a built-in, a constructor, or a Python function to inline."""

import dataclasses
import inspect
import operator
from collections import deque, namedtuple
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinMethodType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import msgspec

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import attributes, containers
from tidegate.compiler.frontend.built_ins import HANDLERS, RESULT_SHAPES
from tidegate.compiler.frontend.captures import MISSING
from tidegate.compiler.frontend.comparisons import compare_values, is_generated_method
from tidegate.compiler.frontend.foreign_calls import Intrinsic, are_immutable_constants, call_python, fold_constants
from tidegate.compiler.frontend.operators import BINARY_OPERATORS, COMPARISON_OPERATORS, apply_operator
from tidegate.compiler.frontend.stdlib import hashes, iteration, numbers, regular_expressions, strings, times
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import Constant, Function, Struct, Value, build_tuple, describe_value, get_type

type InlineFunction = Callable[[FunctionType, list[Value], dict[str, Value]], Value]

IMPLEMENTATIONS = {
    function: implementation
    for module in (hashes, iteration, numbers, regular_expressions, strings, times)
    for function, implementation in module.IMPLEMENTATIONS.items()
}

_NAMED_TUPLE_REPLACE_CODE = vars(namedtuple("Example", ""))["_replace"].__code__
_NAMED_TUPLE_ASDICT_CODE = vars(namedtuple("Example", ""))["_asdict"].__code__
# Their results are iterators or depend on identity, so they are never called at compile time.
_UNFOLDABLE = frozenset(
    {
        enumerate,
        iter,
        reversed,
        zip,
        range.__iter__,
        str.__iter__,
        getattr,
        setattr,
        dict,
        list,
        map,
        filter,
        deque,
        pairwise,
    }
)

_get_signature = lru_cache(maxsize=None)(inspect.signature)


def resolve_call(
    tracer: Tracer, inline: InlineFunction, callee: Value, arguments: list[Value], keywords: dict[str, Value]
) -> Value:
    """Call `callee`, which is not a `Choice`."""
    if isinstance(callee, Function):
        return callee.call(arguments, keywords)
    if not isinstance(callee, Constant) or not (callable(function := callee.value) or _is_built_in_property(function)):
        return tracer.reject_operands("a call", callee)
    if isinstance(function, Intrinsic):
        return function.handler(tracer, *arguments, **keywords)
    if type(function) is MethodType:
        return tracer.call_value(Constant(function.__func__), [Constant(function.__self__), *arguments], keywords)
    if type(function) is partial:
        tracer.captures.watch_container(function.keywords)
        bound_keywords = {name: Constant(value) for name, value in function.keywords.items()}
        return tracer.call_value(
            Constant(function.func), [*map(Constant, function.args), *arguments], bound_keywords | keywords
        )
    if type(function) in (operator.itemgetter, operator.attrgetter) and len(arguments) == 1 and not keywords:
        return _call_getter(tracer, function, arguments[0])
    if isinstance(method := attributes.find_class_attribute(tracer, type(function), "__call__"), FunctionType):
        return tracer.call_value(Constant(method), [callee, *arguments], keywords)
    if function in tracer.overrides:
        return tracer.call_value(Constant(tracer.overrides[function]), arguments, keywords)
    if function in HANDLERS or function in IMPLEMENTATIONS or function in RESULT_SHAPES:
        # A value that is only stored keeps its alternatives, so that they do not multiply the paths.
        count = 1 if function in (list.append, dict.get, min, max) and len(arguments) > 1 else len(arguments)
        return tracer.map_alternatives(
            lambda *values: _call_built_in(tracer, function, [*values, *arguments[count:]], keywords),
            *arguments[:count],
        )
    if len(arguments) == 2 and not keywords:
        if function in BINARY_OPERATORS.values():
            return apply_operator(tracer, function, *arguments)  # type: ignore[arg-type]
        if function in COMPARISON_OPERATORS.values():
            return compare_values(tracer, function, *arguments)
    if type(function) is BuiltinMethodType and not isinstance(function.__self__, ModuleType | type | None):
        unbound = getattr(type(function.__self__), function.__name__)
        return tracer.call_value(Constant(unbound), [Constant(function.__self__), *arguments], keywords)
    if isinstance(function, type):
        return _construct_object(tracer, function, arguments, keywords)
    if type(function) is FunctionType:
        if function.__code__ in (_NAMED_TUPLE_REPLACE_CODE, _NAMED_TUPLE_ASDICT_CODE) and len(arguments) == 1:
            return tracer.map_alternatives(
                lambda instance: _call_named_tuple_method(tracer, function, instance, keywords), arguments[0]
            )
        return inline(function, arguments, keywords)
    raise UnsupportedCodeError(f"calling {getattr(function, '__qualname__', describe_value(callee))} is not supported")


def _is_built_in_property(function: Any) -> bool:
    return isinstance(function, GetSetDescriptorType | MemberDescriptorType) and function in IMPLEMENTATIONS


def _call_built_in(tracer: Tracer, function: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    owner = getattr(function, "__objclass__", None)
    if owner and not (arguments and issubclass(get_type(arguments[0]), owner)):
        return tracer.reject_operands(function.__qualname__, *arguments[:1])
    if owner in (dict, list) and get_type(arguments[0]) is not owner:
        return tracer.reject_operands(function.__qualname__, arguments[0])
    is_foldable = function not in _UNFOLDABLE and function not in hashes.IMPLEMENTATIONS
    is_search = getattr(function, "__name__", "") in ("match", "search", "fullmatch")
    if are_immutable_constants(*arguments, *keywords.values()) and is_foldable and not is_search:
        return fold_constants(tracer, function, *arguments, **keywords)
    if function in IMPLEMENTATIONS:
        return tracer.call_value(Constant(IMPLEMENTATIONS[function]), arguments, keywords)
    if function in RESULT_SHAPES:
        return call_python(tracer, function, RESULT_SHAPES[function], *arguments, **keywords)
    try:
        _get_signature(HANDLERS[function]).bind(tracer, *arguments, **keywords)
    except TypeError:
        raise UnsupportedCodeError(f"these arguments of {function.__qualname__} are not supported") from None
    return HANDLERS[function](tracer, *arguments, **keywords)


def _call_getter(tracer: Tracer, getter: Any, target: Value) -> Value:
    items = []
    for key in getter.__reduce__()[1]:
        item = containers.get_item(tracer, target, Constant(key)) if type(getter) is operator.itemgetter else target
        for name in key.split(".") if type(getter) is operator.attrgetter else ():
            item = attributes.get_attribute(tracer, item, name)
        items.append(item)
    return items[0] if len(items) == 1 else build_tuple(items)


def _call_named_tuple_method(tracer: Tracer, method: FunctionType, instance: Value, changes: dict[str, Value]) -> Value:
    names = attributes.list_declared_fields(tuple_type := get_type(instance))
    is_replace = method.__code__ == _NAMED_TUPLE_REPLACE_CODE
    if not containers.is_sequence(instance) or not set(changes) <= set(names if is_replace else ()):
        return tracer.reject_operands(method.__name__, instance)

    def build_result(items: list[Value]) -> Value:
        fields = dict(zip(names, items)) | changes
        return build_tuple([*fields.values()], tuple_type) if is_replace else tracer.create_object(Struct(dict, fields))

    return containers.use_items(tracer, instance, build_result)


def _construct_object(tracer: Tracer, object_type: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    if not shapes.is_struct_type(object_type) or inspect.isabstract(object_type):
        raise UnsupportedCodeError(f"creating a {object_type.__name__} is not supported")
    initializer = attributes.find_class_attribute(tracer, object_type, "__init__")
    is_named_tuple = issubclass(object_type, tuple)
    is_dataclass = is_generated_method(initializer) and "__dataclass_fields__" in vars(object_type)
    if is_dataclass or (
        (is_named_tuple or issubclass(object_type, msgspec.Struct)) and not isinstance(initializer, FunctionType)
    ):
        if (fields := _bind_fields(tracer, object_type, arguments, keywords)) is None:
            return tracer.abandon_path()
        if is_named_tuple:
            return build_tuple([*fields.values()], object_type)
        instance = tracer.create_object(Struct(object_type, fields))
        if (hook := attributes.find_class_attribute(tracer, object_type, "__post_init__")) is not MISSING:
            tracer.call_function(hook, instance)
        return instance
    if issubclass(object_type, tuple | msgspec.Struct) or not isinstance(initializer, FunctionType):
        raise UnsupportedCodeError(f"the constructor of {object_type.__name__} is not supported")
    instance = tracer.create_object(Struct(object_type, {}))
    result = tracer.call_value(Constant(initializer), [instance, *arguments], keywords)
    return instance if containers.is_choice_of(tracer, result, type(None)) else tracer.abandon_path()


def _bind_fields(
    tracer: Tracer, object_type: Any, arguments: list[Value], keywords: dict[str, Value]
) -> dict[Any, Value] | None:
    """Return the fields that a generated constructor sets, or None if it would raise TypeError."""
    names, signature = attributes.list_declared_fields(object_type), _get_signature(object_type)
    is_frozen = getattr(getattr(object_type, "__dataclass_params__", None), "frozen", False)
    descriptors = [attributes.find_class_attribute(tracer, object_type, name) for name in names]
    has_hook = (isinstance(object_type.__setattr__, FunctionType) and not is_frozen) or any(
        isinstance(getattr(type(descriptor), "__set__", None), FunctionType) or isinstance(descriptor, property)
        for descriptor in descriptors
    )
    if has_hook or set(signature.parameters) != set(names):
        raise UnsupportedCodeError(f"the constructor of {object_type.__name__} is not supported")
    try:
        values = signature.bind(*arguments, **keywords).arguments
    except TypeError:
        return None
    for name in names:
        if name not in values:
            field = getattr(object_type, "__dataclass_fields__", {}).get(name)
            if field and field.default_factory is not dataclasses.MISSING:
                values[name] = tracer.call_function(field.default_factory)
            else:
                values[name] = Constant(signature.parameters[name].default)
                if issubclass(object_type, msgspec.Struct) and not are_immutable_constants(values[name]):
                    raise UnsupportedCodeError(f"the default of {object_type.__name__}.{name} is not supported")
    return {name: values[name] for name in names}
