"""A shape is the static type of a Python value. It defines the value's layout as a sequence of 64-bit words."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, tzinfo
from enum import Enum
from functools import cache
from types import FunctionType, MemberDescriptorType
from typing import Any

import msgspec

from tidegate.compiler.errors import UnsupportedCodeError

MAX_ALTERNATIVES = 24
MAX_FIELDS = 128
MAX_DEPTH = 8

EPOCH = datetime(1970, 1, 1)
MICROSECOND = timedelta(microseconds=1)
_COPY_HOOKS = ("__del__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
SCALAR_TYPES = frozenset({int, float, bool, str, datetime, date, timedelta})


@dataclass(frozen=True)
class ScalarShape:
    """One word. A datetime or timedelta is microseconds, a date is days, and a str is `address << 16 | byte_count`."""

    type: type
    timezone: tzinfo | None = None  # Always at UTC.

    def to_word(self, value: Any) -> Any:
        if self.type is datetime:
            return (value.replace(tzinfo=None) - EPOCH) // MICROSECOND
        if self.type is date:
            return (value - EPOCH.date()).days
        return value // MICROSECOND if self.type is timedelta else value

    def from_word(self, word: Any) -> Any:
        if self.type is datetime:
            return (EPOCH + word * MICROSECOND).replace(tzinfo=self.timezone)
        if self.type is date:
            return EPOCH.date() + timedelta(word)
        return word * MICROSECOND if self.type is timedelta else word


@dataclass(frozen=True)
class SingletonShape:
    """None, Ellipsis or an enum member. It has no words."""

    type: type  # Members of different `IntEnum` classes can be equal.
    value: Any


@dataclass(frozen=True)
class OpaqueShape:
    """A value that a kernel may receive but not use. It has no words."""

    description: str


@dataclass(frozen=True)
class StructShape:
    """A tuple, list, dict or object: the words of each field, in order."""

    type: type
    names: tuple[Any, ...]  # Dict keys, attribute names, or the indices of a tuple or list.
    fields: tuple[Shape, ...]


@dataclass(frozen=True)
class UnionShape:
    """The index of the alternative, then the words of every alternative. Unused strings are empty."""

    alternatives: tuple[Shape, ...]


type Shape = ScalarShape | SingletonShape | OpaqueShape | StructShape | UnionShape

INT, FLOAT, BOOL, STR = map(ScalarShape, (int, float, bool, str))
NONE = SingletonShape(type(None), None)
EMPTY_UNION = UnionShape(())


def list_alternatives(shape: Shape) -> tuple[Shape, ...]:
    return shape.alternatives if isinstance(shape, UnionShape) else (shape,)


def get_signature(shape: Shape) -> Any:
    """Return what distinguishes `shape` from the other alternatives of a union."""
    return (shape.type, shape.names) if isinstance(shape, StructShape) else shape


def unify_shapes(shapes: Iterable[Shape]) -> Shape:
    """Return the narrowest shape that includes `shapes`. It equals the first shape if that includes the others.

    >>> unify_shapes([INT, NONE, INT]) == UnionShape((INT, NONE))
    True
    """
    result: Shape = EMPTY_UNION
    for shape in shapes:
        result = _unify_pair(result, shape)
    return result


def _unify_pair(first: Shape, second: Shape) -> Shape:
    if first == second:
        return first
    by_signature = {get_signature(shape): shape for shape in list_alternatives(first)}
    for shape in list_alternatives(second):
        known = by_signature.setdefault(signature := get_signature(shape), shape)
        if isinstance(known, StructShape) and isinstance(shape, StructShape):
            by_signature[signature] = replace(known, fields=tuple(map(_unify_pair, known.fields, shape.fields)))
    if len(by_signature) > MAX_ALTERNATIVES:
        raise UnsupportedCodeError(f"a value has more than {MAX_ALTERNATIVES} types or lengths")
    alternatives = tuple(by_signature.values())
    return alternatives[0] if len(alternatives) == 1 else UnionShape(alternatives)


def subtract_shape(shape: Shape, known: Shape) -> Shape:
    """Return `shape` without the alternatives that `known` has, also in its fields, unless no other would remain.

    >>> subtract_shape(UnionShape((INT, NONE)), NONE) == INT == subtract_shape(INT, INT)
    True
    """
    known_by_signature = {get_signature(alternative): alternative for alternative in list_alternatives(known)}
    new_alternatives = []
    for alternative in list_alternatives(shape):
        if (old := known_by_signature.get(get_signature(alternative))) is None:
            new_alternatives.append(alternative)
        elif isinstance(alternative, StructShape) and isinstance(old, StructShape) and alternative != old:
            fields = tuple(map(subtract_shape, alternative.fields, old.fields))
            new_alternatives.append(replace(alternative, fields=fields))
    return unify_shapes(new_alternatives) if new_alternatives else shape


def iter_words(shape: Shape) -> Iterator[ScalarShape]:
    """Yield the type of each word of `shape`."""
    match shape:
        case ScalarShape():
            yield shape
        case StructShape():
            for field in shape.fields:
                yield from iter_words(field)
        case UnionShape():
            yield INT
            for alternative in shape.alternatives:
                yield from iter_words(alternative)


def count_words(shape: Shape) -> int:
    return sum(1 for _ in iter_words(shape))


def is_singleton(value: object) -> bool:
    return value is None or value is ... or isinstance(value, Enum)


def get_scalar_shape(value: Any) -> ScalarShape | None:
    """Return the shape of `value`, or None if it is not a scalar that fits in one word."""
    value_type = type(value)
    if value_type is datetime:
        is_supported = not value.fold and (value.tzinfo is None or is_utc(value.tzinfo))
        return ScalarShape(datetime, value.tzinfo) if is_supported else None
    if value_type in (int, timedelta) and not -(2**63) <= ScalarShape(value_type).to_word(value) < 2**63:
        return None
    return ScalarShape(value_type) if value_type in SCALAR_TYPES else None


def is_utc(timezone: tzinfo) -> bool:
    return repr(timezone) in ("datetime.timezone.utc", "zoneinfo.ZoneInfo(key='UTC')")


@cache
def is_struct_type(value_type: type) -> bool:
    """Return whether an instance of `value_type` consists of its fields, so that it can be rebuilt from them.

    A class that was pickled by value keeps its `__slots__` attribute, but its instances have a `__dict__` instead.
    """
    if value_type in (tuple, list, dict):
        return True
    hooks = (getattr(value_type, name, None) for name in _COPY_HOOKS)
    if any(isinstance(hook, FunctionType) and hook.__module__ != "dataclasses" for hook in hooks):
        return False
    if issubclass(value_type, tuple):
        is_named_tuple = str(value_type.__new__.__module__).startswith("namedtuple_")
        return is_named_tuple and all("__slots__" in vars(base) for base in value_type.__mro__[:-2])
    if issubclass(value_type, msgspec.Struct):
        return not hasattr(value_type, "__post_init__") and not value_type.__struct_config__.dict
    attributes: Any = value_type
    has_plain_layout = attributes.__new__ is object.__new__ and attributes.__getattribute__ is object.__getattribute__
    has_slots = any(type(item) is MemberDescriptorType for base in value_type.__mro__ for item in vars(base).values())
    if has_slots:
        return has_plain_layout and dataclasses.is_dataclass(value_type) and not value_type.__dictoffset__
    return has_plain_layout and bool(value_type.__dictoffset__)


def get_field_names(value: Any) -> tuple[Any, ...]:
    """Return the field names of `value`, whose type satisfies `is_struct_type`."""
    if isinstance(value, tuple | list):
        return tuple(range(len(value)))
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if type(value) is dict:
        return tuple(value)
    return tuple(vars(value) if hasattr(value, "__dict__") else (field.name for field in dataclasses.fields(value)))


def validate_field_names(names: tuple[Any, ...]) -> None:
    # Other types have values that are equal and yet distinguishable, such as 1 and True.
    if len(names) > MAX_FIELDS or not set(map(type, names)) <= {str, int}:
        raise UnsupportedCodeError(f"a container has more than {MAX_FIELDS} items, or a key that is not a str or int")
