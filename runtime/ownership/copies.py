"""Copies the mutable parts of records, so that no two results share one."""

import copy
import gc
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import tzinfo
from enum import Enum
from fractions import Fraction
from itertools import chain
from operator import is_
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple, force_setattr

from tidegate.runtime.values.records import cache_by_type
from tidegate.runtime.values.scalars import SCALAR_TYPES

_IMMUTABLE_BASES: tuple[type, ...] = (
    *(Enum, PurePath, Fraction, complex, range, frozenset, tzinfo, re.Pattern, np.number, np.bool_, np.datetime64),
    *(type, FunctionType, ModuleType, *SCALAR_TYPES),
)
_are_scalar_types = SCALAR_TYPES.issuperset


def clone_record[T](record: T) -> T:
    """Return a deep copy of `record`, or `record` itself if it is immutable. Faster than `deepcopy`."""
    record_type = type(record)
    if record_type in SCALAR_TYPES:
        return record
    value: Any = record
    if record_type is tuple and _are_scalar_types(map(type, value)):
        return record
    try:
        return _select_clone_function(record_type)(value)  # type: ignore[no-any-return]
    except RecursionError:  # A reference cycle.
        return copy.deepcopy(record)


def iter_copies[T](records: Iterable[T]) -> Iterator[T]:
    """Copy each record as it is yielded, because a generator may mutate it and yield it again."""
    return (record if type(record) in SCALAR_TYPES else clone_record(record) for record in records)


def copy_if_aliased(records: list[Any]) -> list[Any]:
    """Return `records`, or copies of them if two may share a mutable object. Flat records need no call in Python."""
    record_types = set(map(type, records))
    if record_types <= SCALAR_TYPES:
        return records
    if record_types == {tuple}:
        is_separate = _are_scalar_types(map(type, chain.from_iterable(records)))
    else:
        part_types = set(map(type, gc.get_referents(*records))) - set(map(type, record_types))
        is_separate = part_types <= SCALAR_TYPES and len(set(map(id, records))) == len(records)
    return records if is_separate else list(map(clone_record, records))


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return _select_clone_function(type(value)) is _return_unchanged


@cache_by_type
def _select_clone_function(record_type: Any) -> Callable[[Any], Any]:
    if record_type is dict:
        return _clone_dict
    if record_type is list:
        return _clone_list
    if record_type is tuple or (issubclass(record_type, tuple) and hasattr(record_type, "_fields")):
        return _clone_tuple
    if record_type is object or issubclass(record_type, _IMMUTABLE_BASES):  # A plain `object` is a sentinel.
        return _return_unchanged
    if issubclass(record_type, msgspec.Struct):
        return _clone_struct
    if hasattr(record_type, "__dataclass_fields__") and not hasattr(record_type, "__deepcopy__"):
        return (
            _clone_slots_dataclass
            if any("__slots__" in vars(base) for base in record_type.__mro__)
            else _clone_dataclass
        )
    return _clone_object


def _return_unchanged(record: Any) -> Any:
    return record


def _clone_dict(record: dict[Any, Any]) -> dict[Any, Any]:
    if _are_scalar_types(map(type, record.values())):
        return record.copy()
    return {name: item if type(item) in SCALAR_TYPES else clone_record(item) for name, item in record.items()}


def _clone_list(record: list[Any]) -> list[Any]:
    return record.copy() if _are_scalar_types(map(type, record)) else list(map(clone_record, record))


def _clone_tuple(record: tuple[Any, ...]) -> tuple[Any, ...]:
    if _are_scalar_types(map(type, record)):
        return record
    items = list(map(clone_record, record))
    return record if all(map(is_, items, record)) else tuple.__new__(type(record), items)


def _clone_struct(record: Any) -> Any:
    result, items = record.__copy__(), astuple(record)
    if not _are_scalar_types(map(type, items)):
        for name, item in zip(record.__struct_fields__, items):
            force_setattr(result, name, clone_record(item))
    return result


def _clone_dataclass(record: Any) -> Any:
    result = object.__new__(type(record))
    result.__dict__.update(_clone_dict(record.__dict__))
    return result


def _clone_slots_dataclass(record: Any) -> Any:
    result = object.__new__(type(record))
    state: Any = object.__getstate__(record)
    for attributes in filter(None, state if isinstance(state, tuple) else [state]):
        for name, item in _clone_dict(attributes).items():
            object.__setattr__(result, name, item)
    return result


def _clone_object(record: Any) -> Any:
    try:
        return copy.deepcopy(record)
    except TypeError:  # A handle, such as a connection or a generator, has no copy.
        return record
