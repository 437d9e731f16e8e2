"""Symbolic values: what the compiler knows about a Python value while it evaluates a function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tidegate.compiler.frontend.predicates import Predicate
from tidegate.compiler.ir import Node
from tidegate.compiler.shapes import ScalarShape


@dataclass(eq=False, slots=True)
class Constant:
    """An object that is known at compile time. A bool is always a constant, or a `Choice` of two."""

    value: Any


@dataclass(eq=False, slots=True)
class Scalar:
    shape: ScalarShape
    node: Node


@dataclass(eq=False, slots=True)
class Struct:
    """A tuple, or the contents of a `Mutable` at one time."""

    type: type
    fields: dict[Any, Value]


@dataclass(eq=False, slots=True)
class Cell:
    """A variable. It exists only on the paths that satisfy `predicate`."""

    value: Value
    predicate: Predicate


@dataclass(eq=False, slots=True)
class Mutable:
    """A list, dict or object, with its identity. `cell` holds a `Struct`, or a `Choice` of them."""

    type: type
    cell: Cell
    is_captured: bool = False  # A copy of an object outside the kernel, so it must not be modified or retained.


@dataclass(eq=False, slots=True)
class Choice:
    """One of several values, none of which is a `Choice`. The predicates are mutually exclusive."""

    alternatives: list[tuple[Predicate, Value]]


@dataclass(eq=False, slots=True)
class Function:
    """A closure or bound method that compiled code has created."""

    call: Callable[[list[Value], dict[str, Value]], Value]


@dataclass(eq=False, slots=True)
class Generator:
    """A single-use iterator. `run` evaluates it, and calls its argument for each item."""

    run: Callable[[Callable[[Value], None]], None]
    is_consumed: bool = False
    is_view: bool = False  # It stands for a view of a dict, which is not an iterator.


@dataclass(eq=False, slots=True)
class Opaque:
    """A value that makes the function unsupported if it is used."""

    description: str


type Value = Constant | Scalar | Struct | Mutable | Choice | Function | Generator | Opaque

UNREACHABLE = Choice([])  # The value of an expression that no path completes.
NONE_VALUE = Constant(None)


class LibraryObject:
    """The base of classes that stand in for another type during compilation. An instance cannot leave a kernel."""


def build_tuple(items: list[Value], struct_type: type = tuple) -> Struct:
    return Struct(struct_type, dict(enumerate(items)))


def get_type(value: Value) -> type:
    """Return the Python type of a value that is not a `Choice`. It is `object` if the type is not modeled."""
    match value:
        case Constant():
            return type(value.value)
        case Scalar():
            return value.shape.type
        case Struct() | Mutable():
            return value.type
    return object


def describe_value(value: Value) -> str:
    match value:
        case Opaque():
            return value.description
        case Function() | Generator():
            return f"a {type(value).__name__.lower()}"
        case Choice():
            return "a value that varies"
    return get_type(value).__name__
