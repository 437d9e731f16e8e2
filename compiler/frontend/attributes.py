"""Attribute access, by Python's lookup rules."""

import dataclasses
from collections import namedtuple
from datetime import date, datetime, timedelta
from enum import Enum
from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.deques import Deque
from tidegate.compiler.errors import MissingAttributeError, UnsupportedCodeError
from tidegate.compiler.frontend.captures import MISSING
from tidegate.compiler.frontend.foreign_calls import are_immutable_constants, fold_constants, is_immutable
from tidegate.compiler.frontend.layout import get_contents
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    Constant,
    Function,
    LibraryObject,
    Mutable,
    Struct,
    Value,
    describe_value,
    get_type,
)

_TUPLE_FIELD_TYPE = type(vars(namedtuple("Example", "field"))["field"])
_BUILT_IN_TYPES = frozenset({str, int, float, bool, datetime, date, timedelta, tuple, list, dict})


def find_class_attribute(tracer: Tracer, owner: type, name: str) -> Any:
    """Return the attribute `name` in the namespace of `owner` or a base class, or MISSING."""
    return tracer.captures.read_variable(owner, name, lambda: _find_in_classes(owner.__mro__, name))


def _find_in_classes(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(base)[name] for base in classes if name in vars(base)), MISSING)


def bind_method(tracer: Tracer, function: Any, instance: Value) -> Value:
    return Function(lambda arguments, keywords: tracer.call_value(Constant(function), [instance, *arguments], keywords))


def get_super_method(tracer: Tracer, name: str, owner_class: Value, instance: Value) -> Value:
    """Return `super(owner_class, instance).name`."""
    classes = get_type(instance).__mro__
    if isinstance(owner_class, Constant) and owner_class.value in classes:
        bases = classes[classes.index(owner_class.value) + 1 :]
        method = tracer.captures.read_variable(bases, name, partial(_find_in_classes, bases, name))
        if isinstance(method, FunctionType) or method is object.__init__:
            return bind_method(tracer, _initialize_object if method is object.__init__ else method, instance)
    raise UnsupportedCodeError(f"super().{name} is not supported")


def _initialize_object(instance: object) -> None:
    """`object.__init__`."""


def get_attribute(tracer: Tracer, owner: Value, name: str, default: Value | None = None) -> Value:
    """Return `owner.name`. If there is no such attribute, return `default` or, if that is None, abandon the record."""
    if name.startswith("__") and not name.endswith("__"):
        raise UnsupportedCodeError(f"the private name {name} is not supported")

    def get_from_alternative(value: Value) -> Value:
        if isinstance(value, Constant) and isinstance(value.value, ModuleType | type):
            return _get_static_attribute(tracer, value.value, name)
        if not shapes.is_struct_type(get_type(value)) or isinstance(value, Constant):
            return _get_instance_attribute(tracer, value, None, name, default)
        contents = get_contents(tracer, value)
        return tracer.map_alternatives(
            lambda struct: _get_instance_attribute(tracer, value, struct, name, default), contents
        )

    return tracer.map_alternatives(get_from_alternative, owner)


def _get_static_attribute(tracer: Tracer, owner: Any, name: str) -> Value:
    if isinstance(owner, ModuleType):
        if (value := tracer.captures.read_variable(owner, name, lambda: vars(owner).get(name, MISSING))) is MISSING:
            # A module with lazy imports resolves its attributes in `__getattr__`.
            value = tracer.captures.read_variable(owner, f"lazy {name}", lambda: getattr(owner, name, MISSING))
    elif owner in _BUILT_IN_TYPES and name in vars(owner):
        return Constant(getattr(owner, name))
    elif issubclass(owner, Enum) and name in owner.__members__:
        return Constant(owner[name])
    elif isinstance(value := find_class_attribute(tracer, owner, name), classmethod):
        return bind_method(tracer, value.__func__, Constant(owner))
    elif isinstance(value, staticmethod):
        value = value.__func__
    elif hasattr(type(value), "__get__") and not isinstance(value, FunctionType):
        value = MISSING
    if value is MISSING:
        raise UnsupportedCodeError(f"the attribute {owner.__name__}.{name} is not supported")
    return Constant(value)


def _get_instance_attribute(
    tracer: Tracer, value: Value, struct: Struct | None, name: str, default: Value | None
) -> Value:
    owner = get_type(value)
    if owner is object or isinstance(find_class_attribute(tracer, owner, "__getattribute__"), FunctionType):
        return tracer.reject_operands(f"the attribute {name}", value)
    descriptor = find_class_attribute(tracer, owner, name)
    if isinstance(value, Constant) and name in ("name", "value") and descriptor is vars(Enum)[name]:
        return Constant(getattr(value.value, name))
    if isinstance(descriptor, property):
        return tracer.call_function(descriptor.fget, value)
    if isinstance(descriptor, _TUPLE_FIELD_TYPE) and isinstance(
        fields := struct or get_contents(tracer, value), Struct
    ):
        return fields.fields[descriptor.__reduce__()[1][0]]
    is_slot = isinstance(descriptor, MemberDescriptorType)
    if is_slot or isinstance(descriptor, GetSetDescriptorType):
        if are_immutable_constants(value):
            return fold_constants(tracer, descriptor.__get__, value)
        if owner in _BUILT_IN_TYPES:  # Such as `datetime.hour`.
            return tracer.call_function(descriptor, value)
    if hasattr(type(descriptor), "__set__") and not is_slot:
        raise UnsupportedCodeError(f"the attribute {name} of {describe_value(value)} is a descriptor")
    if struct and not issubclass(owner, tuple | list | dict) and name in struct.fields:
        return struct.fields[name]
    if isinstance(value, Constant) and not is_immutable(instance := value.value):
        found = tracer.captures.read_variable(
            instance,
            name,
            lambda: (
                getattr(instance, name, MISSING) if is_slot else getattr(instance, "__dict__", {}).get(name, MISSING)
            ),
        )
        if found is not MISSING:
            return Constant(found)
    if descriptor is MISSING or is_slot:
        if isinstance(hook := find_class_attribute(tracer, owner, "__getattr__"), FunctionType):
            return tracer.call_function(hook, value, Constant(name))
        if issubclass(owner, Deque | LibraryObject):
            return tracer.reject_operands(f"the attribute {name}", value)
        if default is not None and hook is MISSING:
            return default
        if isinstance(value, Constant) and hasattr(value.value, "__dict__"):
            raise MissingAttributeError(f"{describe_value(value)} has no attribute {name}")
        if owner is type(None):
            return tracer.raise_exception(AttributeError)
        return tracer.abandon_path() if struct else tracer.reject_operands(f"the attribute {name}", value)
    if isinstance(descriptor, classmethod | staticmethod):
        return _get_static_attribute(tracer, owner, name)
    if not hasattr(type(descriptor), "__get__"):
        return Constant(descriptor)
    if not callable(descriptor):
        raise UnsupportedCodeError(f"the attribute {name} of {describe_value(value)} is a descriptor")
    return bind_method(tracer, descriptor, value)


def set_attribute(tracer: Tracer, owner: Value, name: str, value: Value) -> Value:
    def set_field(fields: dict[Any, Value]) -> Value:
        fields[name] = value
        return NONE_VALUE

    def set_in_alternative(target: Value) -> Value:
        owner_type: Any = get_type(target)
        if not isinstance(target, Mutable) or owner_type in (list, dict):
            if isinstance(target, Constant) and target.value is not None:
                raise UnsupportedCodeError(f"the function assigns the attribute {name} of a shared object")
            return tracer.reject_operands(f"assigning the attribute {name}", target)
        descriptor = find_class_attribute(tracer, owner_type, name)
        is_slot = isinstance(descriptor, MemberDescriptorType)
        is_frozen = getattr(getattr(owner_type, "__struct_config__", None), "frozen", False)
        has_hook = isinstance(owner_type.__setattr__, FunctionType) or (
            hasattr(type(descriptor), "__set__") and not is_slot
        )
        if is_frozen or has_hook or name.startswith("__") or not (is_slot or owner_type.__dictoffset__):
            raise UnsupportedCodeError(f"assigning the attribute {name} of {describe_value(target)} is not supported")
        return tracer.modify_object(target, set_field)

    return tracer.map_alternatives(set_in_alternative, owner)


def list_declared_fields(struct_type: Any) -> tuple[str, ...]:
    """Return the field names of a dataclass, named tuple or `msgspec.Struct`."""
    if dataclasses.is_dataclass(struct_type):
        return tuple(field.name for field in dataclasses.fields(struct_type))
    return getattr(struct_type, "__struct_fields__", None) or getattr(struct_type, "_fields", ())
