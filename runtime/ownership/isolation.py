"""Proves that a function's results are its own, so that the usual `map` copies nothing.

A function that can reach no mutable object except its argument cannot return one object for two records, or modify a
result after returning it.
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from tidegate.runtime.ownership.copies import is_immutable

_CONSTRUCTOR_NAMES = ("__new__", "__init__", "__post_init__")
_TRUSTED_MODULES = sys.stdlib_module_names | {"msgspec", "numpy", "orjson", "tidegate"}


class _CodeSummary(NamedTuple):
    names: frozenset[str]  # Of globals and attributes.
    has_external_store: bool  # It rebinds a global or nonlocal variable, or imports a module.
    has_attribute_store: bool


def is_isolated(function: Any, record_type: type) -> bool:
    """Return true only if `function`, called on a `record_type`, reaches no mutable object that outlives the call.

    >>> is_isolated(lambda n: {"n": abs(n)}, int), is_isolated({1: []}.get, int)
    (True, False)
    """
    return _is_isolated_value(function, frozenset(), record_type, set())


def _is_isolated_value(value: Any, names: frozenset[str], record_type: type, visited: set[Any]) -> bool:
    """`names` are the attributes that the referring code may read from `value`."""
    if (id(value), names) in visited:
        return True
    visited.add((id(value), names))
    match value:
        case ModuleType() | type() | FunctionType() if _is_trusted(value):
            return True
        case BuiltinFunctionType():
            referents = [value.__self__]
        case MethodDescriptorType():
            return True
        case staticmethod() | classmethod():
            referents = [value.__func__]
        case property():
            referents = [value.fget]
        case ModuleType() | type():
            owners = [base for base in value.__mro__ if not _is_trusted(base)] if isinstance(value, type) else [value]
            referents = [vars(owner).get(name) for owner in owners for name in (*names, *_CONSTRUCTOR_NAMES)]
        case FunctionType():
            names, has_external_store, has_attribute_store = _summarize_code(value.__code__)
            referents = list(_iter_captured_values(value, names))
            has_namespace = any(
                isinstance(r, ModuleType | type | FunctionType) and not _is_trusted(r) for r in referents
            )
            if has_external_store or (has_attribute_store and has_namespace):
                return False
            referents.append(record_type)
        case _:
            return is_immutable(value) or type(value).__name__ in ("member_descriptor", "_tuplegetter")
    return all(_is_isolated_value(referent, names, record_type, visited) for referent in referents)


def _is_trusted(value: Any) -> bool:
    module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module_name).partition(".")[0] in _TRUSTED_MODULES


def _iter_captured_values(function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    yield from map(function.__globals__.get, names)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from vars(function).values()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue


@lru_cache(4096)
def _summarize_code(code: CodeType) -> _CodeSummary:
    nested = [_summarize_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    instructions = list(dis.get_instructions(code))
    has_external_store = any(
        instruction.opname in ("STORE_GLOBAL", "IMPORT_NAME")
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        for instruction in instructions
    )
    return _CodeSummary(
        frozenset(code.co_names).union(*(summary.names for summary in nested)),
        has_external_store or any(summary.has_external_store for summary in nested),
        any(instruction.opname == "STORE_ATTR" for instruction in instructions)
        or any(summary.has_attribute_store for summary in nested),
    )
