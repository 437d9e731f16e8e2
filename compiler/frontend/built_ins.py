"""The built-in functions that need symbolic values directly, and those that kernels call in CPython."""

import copy
import dataclasses
import math
import operator
import re
from collections.abc import Callable
from datetime import date, datetime
from functools import partial
from types import FunctionType
from typing import Any

import msgspec

from tidegate.compiler.deques import Deque
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend import arithmetic, attributes, containers, layout
from tidegate.compiler.frontend.captures import MISSING
from tidegate.compiler.frontend.containers import create_list, modify_list, use_items
from tidegate.compiler.frontend.foreign_calls import call_native, call_python
from tidegate.compiler.frontend.stdlib.strings import slice_string
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    Constant,
    Generator,
    LibraryObject,
    Mutable,
    Scalar,
    Struct,
    Value,
    build_tuple,
    describe_value,
    get_type,
)
from tidegate.compiler.shapes import BOOL, FLOAT, INT, STR, ScalarShape

_LAST_INDEX = Constant(-1)


def _get_attributes(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


# Pure functions that a kernel calls in CPython, with the shape of their result.
RESULT_SHAPES: dict[Any, ScalarShape] = {
    **dict.fromkeys(_get_attributes(str, "capitalize casefold center expandtabs format ljust lower lstrip"), STR),
    **dict.fromkeys(_get_attributes(str, "removeprefix removesuffix replace rjust rstrip strip swapcase title"), STR),
    **dict.fromkeys([str.upper, str.zfill, repr, ascii, chr, hex, oct, bin, re.Pattern.sub, re.sub], STR),
    **dict.fromkeys([date.isoformat, datetime.isoformat, date.strftime], STR),
    **dict.fromkeys(_get_attributes(str, "endswith isalnum isalpha isascii isdecimal isdigit isidentifier"), BOOL),
    **dict.fromkeys(_get_attributes(str, "islower isnumeric isprintable isspace istitle isupper"), BOOL),
    **dict.fromkeys([float.is_integer, math.isclose], BOOL),
    **dict.fromkeys([*_get_attributes(str, "count find index rfind rindex"), ord, date.toordinal], INT),
    **dict.fromkeys([int.bit_length, int.bit_count, math.gcd, math.lcm, math.isqrt, math.comb], INT),
    **dict.fromkeys(_get_attributes(math, "acosh asinh atan2 atanh cbrt copysign dist erf erfc fma fmod fsum"), FLOAT),
    **dict.fromkeys(_get_attributes(math, "gamma hypot ldexp lgamma pow remainder"), FLOAT),
    date: ScalarShape(date),
    date.fromisoformat: ScalarShape(date),
}


def _apply_math_function(name: str, tracer: Tracer, number: Value, /) -> Value:
    if get_type(number) not in arithmetic.NUMBER_TYPES:
        return tracer.reject_operands(f"math.{name}", number)
    return arithmetic.call_math_library(tracer, name, arithmetic.to_float_node(tracer, number))


def _compute_logarithm(tracer: Tracer, number: Value, base: Value | None = None, /) -> Value:
    if base is None:
        return _apply_math_function("log", tracer, number)
    return call_python(tracer, math.log, FLOAT, number, base)


def _get_length(tracer: Tracer, value: Value, /) -> Value:
    value_type = get_type(value)
    if isinstance(method := attributes.find_class_attribute(tracer, value_type, "__len__"), FunctionType):
        length = tracer.call_function(method, value)
        if not issubclass(value_type, LibraryObject) and not all(
            isinstance(item, Constant) and type(item.value) is int and item.value >= 0
            for _, item in tracer.list_paths(length)
        ):
            raise UnsupportedCodeError(f"the length of {describe_value(value)} is not supported")
        return length
    if isinstance(value, Constant) and value_type in (list, dict, set, tuple, frozenset):
        tracer.captures.watch_container(value.value)
        return Constant(len(value.value))
    if value_type is str:
        return call_native(tracer, "count_characters", INT, value)
    if containers.is_sequence(value) or value_type is dict:
        return tracer.map_alternatives(lambda struct: Constant(len(struct.fields)), layout.get_contents(tracer, value))
    return tracer.reject_operands("len", value)


def get_exact_type(value: Value) -> type:
    if (value_type := get_type(value)) is object or issubclass(value_type, LibraryObject | Deque):
        raise UnsupportedCodeError(f"the type of {describe_value(value)} is not supported")
    return value_type


def is_instance(tracer: Tracer, value: Value, classes: Value, /) -> Value:
    def to_classes(item: Value) -> Any:
        if isinstance(item, Struct) and item.type is tuple:
            return tuple(map(to_classes, item.fields.values()))
        if not isinstance(item, Constant):
            raise UnsupportedCodeError("isinstance needs constant classes")
        return item.value

    try:
        return Constant(issubclass(get_exact_type(value), to_classes(classes)))
    except TypeError:
        raise UnsupportedCodeError("isinstance is not supported for this class") from None


def _get_name(name: Value) -> str:
    if not isinstance(name, Constant) or type(name.value) is not str:
        raise UnsupportedCodeError("an attribute name is not a constant")
    return name.value


def _has_attribute(tracer: Tracer, owner: Value, name: Value, /) -> Value:
    get_exact_type(owner)
    result = attributes.get_attribute(tracer, owner, _get_name(name), missing := Constant(object()))
    return tracer.map_alternatives(lambda value: Constant(value is not missing), result)


def _create_generator(tracer: Tracer, iterable: Value, reorder: Callable[[list[Value]], list[Value]]) -> Value:
    """Return an iterator over `reorder(items)`. It must be consumed before `iterable` changes."""
    contents = iterable.cell.value if isinstance(iterable, Mutable) else None

    def run_generator(visit_item: Callable[[Value], None]) -> None:
        def visit_items(items: list[Value]) -> Value:
            containers.iterate_value(tracer, build_tuple(reorder(items)), visit_item)
            return NONE_VALUE

        use_items(tracer, iterable, visit_items)
        if isinstance(iterable, Mutable) and iterable.cell.value is not contents:
            raise UnsupportedCodeError(f"a {describe_value(iterable)} changes while it has an iterator")

    if isinstance(iterable, Generator) or get_type(iterable) is dict:
        raise UnsupportedCodeError(f"an iterator over {describe_value(iterable)} is not supported")
    return Generator(run_generator) if get_type(iterable) is not type(None) else tracer.abandon_path()


def _reverse_items(tracer: Tracer, sequence: Value, /) -> Value:
    if get_type(sequence) is str:
        return tracer.call_function(
            str.__iter__, tracer.call_function(slice_string, sequence, NONE_VALUE, NONE_VALUE, _LAST_INDEX)
        )
    if not containers.is_sequence(sequence) and get_type(sequence) is not range:
        return tracer.reject_operands("reversed", sequence)
    return _create_generator(tracer, sequence, lambda items: items[::-1])


def _zip_items(tracer: Tracer, *iterables: Value, strict: Value = NONE_VALUE) -> Value:
    for iterable in iterables:
        _create_generator(tracer, iterable, list)  # Validates it.
    contents = [(item, item.cell.value) for item in iterables if isinstance(item, Mutable)]

    def run_generator(visit_item: Callable[[Value], None]) -> None:
        def visit_columns(*columns: list[Value]) -> Value:
            if len(columns) < len(iterables):
                return use_items(tracer, iterables[len(columns)], partial(visit_columns, *columns))
            if len(set(map(len, columns))) > 1 and not (isinstance(strict, Constant) and strict.value in (None, False)):
                return tracer.abandon_path()
            containers.iterate_value(tracer, build_tuple([build_tuple([*row]) for row in zip(*columns)]), visit_item)
            return NONE_VALUE

        visit_columns()
        if any(item.cell.value is not expected for item, expected in contents):
            raise UnsupportedCodeError("a list changes while it has an iterator")

    return Generator(run_generator)


def _convert_to_sequence(sequence_type: type, tracer: Tracer, iterable: Value | None = None, /) -> Value:
    return use_items(tracer, iterable or build_tuple([]), lambda items: create_list(tracer, items, sequence_type))


def _is_mapping(tracer: Tracer, value: Value) -> bool:
    return attributes.find_class_attribute(tracer, get_type(value), "keys") is not MISSING


def copy_entries(tracer: Tracer, target: Value, mapping: Value) -> Value:
    def copy_entry(key: Value) -> None:
        containers.set_item(tracer, target, key, containers.get_item(tracer, mapping, key))

    if not _is_mapping(tracer, mapping):
        return tracer.reject_operands("creating a dict", mapping)
    containers.iterate_value(
        tracer, tracer.call_value(attributes.get_attribute(tracer, mapping, "keys"), []), copy_entry
    )
    return NONE_VALUE


def update_fields(tracer: Tracer, target: Value, source: Value | None = None, /, **keywords: Value) -> Value:
    """`dict.update`."""

    def store_pair(items: list[Value]) -> Value:
        return containers.set_item(tracer, target, *items) if len(items) == 2 else tracer.abandon_path()

    if source is not None and not _is_mapping(tracer, source):
        containers.iterate_value(tracer, source, lambda pair: use_items(tracer, pair, store_pair))  # type: ignore[arg-type]
    elif source is not None:
        copy_entries(tracer, target, source)
    for name, value in keywords.items():
        containers.set_item(tracer, target, Constant(name), value)
    return NONE_VALUE


def _create_dict(tracer: Tracer, source: Value | None = None, /, **keywords: Value) -> Value:
    update_fields(tracer, result := tracer.create_object(Struct(dict, {})), source, **keywords)
    return result


def _view_dict(get_item: Callable[[Value, Value], Value], tracer: Tracer, mapping: Value, /) -> Value:
    def run_generator(visit_item: Callable[[Value], None]) -> None:
        def visit_struct(struct: Struct) -> Value:
            items = [get_item(Constant(name), value) for name, value in struct.fields.items()]
            containers.iterate_value(tracer, build_tuple(items), visit_item)
            return NONE_VALUE

        containers.iterate_contents(tracer, mapping, visit_struct)

    return Generator(run_generator, is_view=True)


def _pop_entry(tracer: Tracer, mapping: Value, key: Value, default: Value | None = None, /) -> Value:
    name = _get_name(key)
    return tracer.modify_object(mapping, lambda fields: fields.pop(name, default) or tracer.abandon_path())


def _set_default(tracer: Tracer, mapping: Value, key: Value, default: Value = NONE_VALUE, /) -> Value:
    name = _get_name(key)
    return tracer.modify_object(mapping, lambda fields: fields.setdefault(name, default))


def _get_index(index: Value) -> int:
    if not isinstance(index, Constant) or type(index.value) is not int:
        raise UnsupportedCodeError("a list position is not a constant")
    return index.value


def extend_list(tracer: Tracer, target: Value, iterable: Value, /) -> Value:
    return use_items(
        tracer, iterable, lambda new_items: modify_list(tracer, target, lambda items: items.extend(new_items))
    )


def _copy_shallow(tracer: Tracer, value: Value, /) -> Value:
    if isinstance(value, Scalar):
        return value
    if issubclass(get_type(value), Deque) or isinstance(getattr(get_type(value), "__copy__", None), FunctionType):
        return tracer.reject_operands("copy", value)
    return tracer.map_alternatives(
        lambda struct: (
            tracer.create_object(struct) if isinstance(struct, Struct) else tracer.reject_operands("copy", value)
        ),
        layout.get_contents(tracer, value),
    )


def _copy_deep(tracer: Tracer, value: Value, /) -> Value:
    layout.infer_shape(tracer, value, tracer.predicate)
    layout.reject_aliases(tracer, [value], allows_captured=True)
    return layout.copy_value(tracer, value)


def _create_tuple(tracer: Tracer, tuple_type: Value, iterable: Value, /) -> Value:
    """`tuple.__new__`, which a named tuple's `_make` calls."""
    if not isinstance(tuple_type, Constant) or not containers.is_sequence(build_tuple([], tuple_type.value)):
        return tracer.reject_operands("tuple.__new__", tuple_type)
    return _convert_to_sequence(tuple_type.value, tracer, iterable)


def _replace_attributes(tracer: Tracer, value: Value, /, **changes: Value) -> Value:
    """`copy.replace`."""
    if dataclasses.is_dataclass(get_type(value)):
        return _replace_fields(tracer, value, **changes)
    return tracer.call_value(attributes.get_attribute(tracer, value, "__replace__"), [], changes)


def _replace_fields(tracer: Tracer, value: Value, /, **changes: Value) -> Value:
    """`dataclasses.replace`, which calls the constructor."""
    value_type = get_type(value)
    if not dataclasses.is_dataclass(value_type) or not all(field.init for field in dataclasses.fields(value_type)):
        return tracer.reject_operands("dataclasses.replace", value)
    names = [name for name in attributes.list_declared_fields(value_type) if name not in changes]
    fields = {name: attributes.get_attribute(tracer, value, name) for name in names}
    return tracer.call_value(Constant(value_type), [], changes | fields)


def _convert_dataclass(container_type: type, tracer: Tracer, instance: Value, /) -> Value:
    """`dataclasses.asdict` and `astuple`, which also convert and copy nested values."""

    def convert_contents(contents: Value) -> Value:
        if not isinstance(contents, Struct):
            return layout.copy_value(tracer, contents)
        if not dataclasses.is_dataclass(contents.type):
            if not issubclass(contents.type, tuple | list | dict):
                return layout.copy_value(tracer, contents)
            return tracer.create_object(Struct(contents.type, convert_fields(contents.fields)))
        if not contents.fields.keys() >= set(names := attributes.list_declared_fields(contents.type)):
            return tracer.reject_operands("converting a dataclass", contents)
        fields = convert_fields({name: contents.fields[name] for name in names})
        return tracer.create_object(Struct(dict, fields)) if container_type is dict else build_tuple([*fields.values()])

    def convert_fields(fields: dict[Any, Value]) -> dict[Any, Value]:
        return {name: tracer.map_alternatives(convert_value, field) for name, field in fields.items()}

    def convert_value(value: Value) -> Value:
        return tracer.map_alternatives(convert_contents, layout.get_contents(tracer, value))

    if not dataclasses.is_dataclass(get_type(instance)):
        return tracer.reject_operands("converting a dataclass", instance)
    return convert_value(instance)


def _convert_struct_to_tuple(tracer: Tracer, value: Value, /) -> Value:
    if not issubclass(get_type(value), msgspec.Struct):
        return tracer.reject_operands("astuple", value)
    return tracer.map_alternatives(
        lambda struct: build_tuple([*struct.fields.values()]), layout.get_contents(tracer, value)
    )


# Each receives the tracer, and positional arguments that are not a `Choice`.
HANDLERS: dict[Any, Callable[..., Value]] = {
    **{
        getattr(math, name): partial(_apply_math_function, name)
        for name in [
            "acos",
            "asin",
            "atan",
            "cos",
            "cosh",
            "exp",
            "expm1",
            "log10",
            "log2",
            "sin",
            "sinh",
            "tan",
            "tanh",
        ]
    },
    math.log: _compute_logarithm,
    math.log1p: lambda tracer, number, /: call_python(tracer, math.log1p, FLOAT, number),
    abs: lambda tracer, value, /: arithmetic.apply_unary(tracer, abs, value),
    len: _get_length,
    type: lambda tracer, value, /: Constant(get_exact_type(value)),
    isinstance: is_instance,
    getattr: lambda tracer, owner, name, default=None, /: attributes.get_attribute(
        tracer, owner, _get_name(name), default
    ),
    hasattr: _has_attribute,
    setattr: lambda tracer, owner, name, value, /: attributes.set_attribute(tracer, owner, _get_name(name), value),
    iter: lambda tracer, iterable, /: _create_generator(tracer, iterable, list),
    reversed: _reverse_items,
    zip: _zip_items,
    tuple: partial(_convert_to_sequence, tuple),
    list: partial(_convert_to_sequence, list),
    list.append: lambda tracer, target, item, /: modify_list(tracer, target, lambda items: items.append(item)),
    list.extend: extend_list,
    list.insert: lambda tracer, target, index, item, /: modify_list(
        tracer, target, lambda items: items.insert(_get_index(index), item)
    ),
    list.pop: lambda tracer, target, index=_LAST_INDEX, /: modify_list(
        tracer, target, lambda items: items.pop(_get_index(index))
    ),
    list.clear: lambda tracer, target, /: modify_list(tracer, target, list.clear),
    list.copy: _copy_shallow,
    dict: _create_dict,
    dict.get: lambda tracer, mapping, key, default=NONE_VALUE, /: containers.find_entry(
        tracer, mapping, key, lambda: default
    ),
    dict.keys: partial(_view_dict, lambda key, value: key),
    dict.values: partial(_view_dict, lambda key, value: value),
    dict.items: partial(_view_dict, lambda key, value: build_tuple([key, value])),
    dict.update: update_fields,
    dict.pop: _pop_entry,
    dict.setdefault: _set_default,
    dict.copy: _copy_shallow,
    copy.copy: _copy_shallow,
    copy.deepcopy: _copy_deep,
    copy.replace: _replace_attributes,
    tuple.__new__: _create_tuple,
    dataclasses.asdict: partial(_convert_dataclass, dict),
    dataclasses.astuple: partial(_convert_dataclass, tuple),
    dataclasses.replace: _replace_fields,
    msgspec.structs.astuple: _convert_struct_to_tuple,
    operator.getitem: containers.get_item,
}
