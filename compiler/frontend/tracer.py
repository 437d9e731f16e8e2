"""The state of symbolic evaluation: the current path's predicate, variables, and the merging of paths."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.backend.library import MAX_STRING_BYTES
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.captures import Captures
from tidegate.compiler.frontend.predicates import FALSE, TRUE, Predicate, Predicates
from tidegate.compiler.frontend.values import (
    NONE_VALUE,
    UNREACHABLE,
    Cell,
    Choice,
    Constant,
    Mutable,
    Opaque,
    Scalar,
    Struct,
    Value,
    describe_value,
    get_type,
)
from tidegate.compiler.ir import Node, Program

type Path = tuple[Predicate, Value]


_MAX_CONSTANT_ALTERNATIVES = 16  # More constants of one type are merged into a `Scalar`.
_MAX_STEPS = 100_000
_VARYING_TYPES = frozenset({Choice, Opaque})


@dataclass(eq=False, frozen=True)
class Handler:
    """An `except` clause. It is the jump target of the operations that raise one of its `types`."""

    types: tuple[type, ...]


class Tracer:
    """Subclasses implement the methods through which operations call back into user code."""

    def __init__(self, overrides: Mapping[Any, Any], captures: Captures, compiles_handlers: bool) -> None:
        self.program = Program()
        self.predicates = Predicates(self.program)
        self.captures = captures
        self.overrides = overrides  # Functions that are compiled in place of others.
        self.predicate = TRUE  # The condition under which execution reaches the current expression.
        self.cells: list[Cell] = []
        self.jumps: list[tuple[object, Path]] = []  # Each pending return, break or continue, with its target.
        self.handlers: tuple[Handler, ...] = ()  # The enclosing `except` clauses, in the order in which they are tried.
        self.compiles_handlers = compiles_handlers  # Otherwise each record that raises is abandoned.
        self.has_handlers = False
        self.apply = self.program.apply_operation
        self._step_count = 0

    def call_value(self, function: Value, arguments: list[Value], keywords: dict[str, Value] | None = None) -> Value:
        raise NotImplementedError

    def call_function(self, function: Any, *arguments: Value) -> Value:
        return self.call_value(Constant(function), list(arguments))

    def count_step(self) -> None:
        self._step_count += 1
        if self._step_count > _MAX_STEPS:
            raise UnsupportedCodeError("the function is too large after inlining and unrolling")

    # Leaving a record to CPython.

    def abandon_if(self, condition: Node) -> None:
        if self.predicate != FALSE:
            self.program.add_effect("guard", "void", self.apply("and", self.get_predicate_node(), condition))

    def abandon_path(self) -> Value:
        """Leave each record that reaches this point to CPython, which usually raises an exception for it."""
        self.abandon_if(self.program.add_constant(True))
        self.predicate = FALSE
        return UNREACHABLE

    def reject_operands(self, operation: str, *operands: Value) -> Value:
        """Handle an operation that is not implemented for `operands`. With None it is an error in the data."""
        if any(isinstance(operand, Constant) and operand.value is None for operand in operands):
            return self.abandon_path()
        raise UnsupportedCodeError(f"{operation} is not supported for {' and '.join(map(describe_value, operands))}")

    # Exceptions. Only an operation that knows which exception CPython raises can jump to a handler.

    def find_handler(self, exception_type: type) -> Handler | None:
        return next((handler for handler in self.handlers if issubclass(exception_type, handler.types)), None)

    def raise_exception(self, exception_type: type) -> Value:
        handler = self.find_handler(exception_type)
        return self.jump_to_handler(handler) if handler else self.abandon_path()

    def jump_to_handler(self, handler: Handler) -> Value:
        self.add_jump(handler, NONE_VALUE)
        return UNREACHABLE

    def raise_if(self, condition: Node, exception_type: type) -> None:
        if self.find_handler(exception_type) is None:
            self.abandon_if(condition)
        else:
            predicate = self.predicates.from_node(condition)
            self.run_branches(predicate, lambda: self.raise_exception(exception_type), lambda: NONE_VALUE)

    @contextmanager
    def use_handlers(self, handlers: tuple[Handler, ...]) -> Iterator[None]:
        outer_handlers, self.handlers = self.handlers, handlers
        try:
            yield
        finally:
            self.handlers = outer_handlers

    # Paths.

    def get_predicate_node(self) -> Node:
        return self.predicates.to_node(self.predicate)

    def list_paths(self, value: Value) -> list[Path]:
        """Return the alternatives of `value` that are feasible on the current path."""
        if not isinstance(value, Choice):
            return [(TRUE, value)] if self.predicate != FALSE else []
        intersect_paths = self.predicates.intersect_paths
        return [path for path in value.alternatives if intersect_paths(self.predicate, path[0]) != FALSE]

    def run_paths(self, branches: Iterable[tuple[Predicate, Callable[[], Value]]]) -> Value:
        """Evaluate each feasible one of the mutually exclusive `branches`, and merge the results."""
        entry_predicate, paths = self.predicate, []
        for condition, evaluate_branch in branches:
            self.predicate = self.predicates.intersect_paths(entry_predicate, condition)
            if self.predicate != FALSE:
                result = evaluate_branch()
                paths.append((self.predicate, result))
        return self.join_paths(paths)

    def join_paths(self, paths: list[Path]) -> Value:
        self.predicate = self.predicates.unite_paths(*(predicate for predicate, _ in paths))
        return self.merge_values(paths)

    def run_branches(self, condition: Predicate, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        return self.run_paths([(condition, if_true), (self.predicates.subtract_paths(TRUE, condition), if_false)])

    def map_alternatives(self, function: Callable[..., Value], *values: Value) -> Value:
        """Call `function` for each feasible combination of the alternatives of `values`."""
        if _VARYING_TYPES.isdisjoint(map(type, values)):
            return function(*values) if self.predicate != FALSE else UNREACHABLE
        branches: list[tuple[Predicate, Callable[[], Value]]] = []
        for combination in product(*map(self.list_paths, values)):
            self.count_step()
            condition, operands = TRUE, [operand for _, operand in combination]
            for predicate, operand in combination:
                if isinstance(operand, Opaque):
                    raise UnsupportedCodeError(f"{operand.description} is not supported")
                condition = self.predicates.intersect_paths(condition, predicate)
            branches.append((condition, lambda operands=operands: function(*operands)))  # type: ignore[misc]
        return self.run_paths(branches)

    def add_jump(self, target: object, value: Value) -> None:
        self.jumps.append((target, (self.predicate, value)))
        self.predicate = FALSE

    def join_jumps(self, target: object, value: Value) -> Value:
        """Merge the current path, which has `value`, with the paths that jumped to `target`."""
        paths = [path for jump_target, path in self.jumps if jump_target is target]
        self.jumps = [jump for jump in self.jumps if jump[0] is not target]
        return self.join_paths([*paths, (self.predicate, value)])

    def merge_values(self, paths: list[Path]) -> Value:
        """Return the value that equals each path's value under its predicate."""
        paths = [path for path in paths if path[0] != FALSE]
        if paths and all(value is paths[0][1] for _, value in paths):
            return paths[0][1]
        groups: dict[Any, list[Path]] = {}
        for outer_predicate, outer_value in paths:
            for predicate, value in (
                outer_value.alternatives if isinstance(outer_value, Choice) else [(TRUE, outer_value)]
            ):
                if (predicate := self.predicates.intersect_paths(outer_predicate, predicate)) != FALSE:
                    groups.setdefault(_get_merge_key(value), []).append((predicate, value))
        merged = [path for group in groups.values() for path in self._merge_group(group)]
        return merged[0][1] if len(merged) == 1 else Choice(merged)

    def _merge_group(self, paths: list[Path]) -> list[Path]:
        if len(paths) == 1:
            return paths
        first, predicate = paths[0][1], self.predicates.unite_paths(*(predicate for predicate, _ in paths))
        members: list[tuple[Predicate, Any]] = list(paths)
        if isinstance(first, Struct):
            fields = {name: self.merge_values([(p, v.fields[name]) for p, v in members]) for name in first.fields}
            return [(predicate, Struct(first.type, fields))]
        if not isinstance(shape := _get_merge_key(first), shapes.ScalarShape):
            return [(predicate, first)]
        if all(isinstance(value, Constant) for _, value in paths):
            by_text: dict[str, list[Path]] = {}  # `repr` distinguishes 0.0 from -0.0.
            for path in members:
                by_text.setdefault(repr(path[1].value), []).append(path)
            if len(by_text) <= _MAX_CONSTANT_ALTERNATIVES:
                return [
                    (self.predicates.unite_paths(*(p for p, _ in group)), group[0][1]) for group in by_text.values()
                ]
        node = self.to_node(first)
        for condition, value in paths[1:]:
            node = self.apply("select", self.predicates.to_node(condition), self.to_node(value), node)
        return [(predicate, Scalar(shape, node))]

    # Variables.

    def create_cell(self, value: Value) -> Cell:
        self.cells.append(Cell(value, self.predicate))
        return self.cells[-1]

    def write_cell(self, cell: Cell, value: Value) -> None:
        unchanged = self.predicates.subtract_paths(cell.predicate, self.predicate)
        cell.value = self.merge_values([(unchanged, cell.value), (self.predicate, value)])

    def create_object(self, contents: Struct) -> Value:
        """Return a new object with `contents`."""
        shapes.validate_field_names(tuple(contents.fields))
        return contents if issubclass(contents.type, tuple) else Mutable(contents.type, self.create_cell(contents))

    def modify_object(self, target: Value, modify_fields: Callable[[dict[Any, Value]], Value]) -> Value:
        """Let `modify_fields` change the fields of `target` in place, and return its result."""
        if not isinstance(target, Mutable) or target.is_captured:
            raise UnsupportedCodeError(
                f"the function modifies a {describe_value(target)} that it shares between records"
            )

        def modify_contents(contents: Struct) -> Value:
            result = modify_fields(fields := dict(contents.fields))
            shapes.validate_field_names(tuple(fields))
            self.write_cell(target.cell, Struct(contents.type, fields))
            return result

        return self.map_alternatives(modify_contents, target.cell.value)

    # Scalars.

    def to_bool(self, condition: Predicate | Node) -> Value:
        predicate = self.predicates.from_node(condition) if isinstance(condition, Node) else condition
        return self.merge_values(
            [(predicate, Constant(True)), (self.predicates.subtract_paths(TRUE, predicate), Constant(False))]
        )

    def to_node(self, value: Value) -> Node:
        """Return the word of a scalar. It has the type double for a float."""
        if isinstance(value, Scalar):
            return value.node
        if not isinstance(value, Constant) or (shape := get_shape(value)) is None:
            raise UnsupportedCodeError(f"a constant {describe_value(value)} does not fit in 64 bits")
        if shape != shapes.STR:
            return self.program.add_constant(int(value.value) if shape == shapes.BOOL else shape.to_word(value.value))
        encoded = np.frombuffer(value.value.encode(), np.uint8)
        self.program.referenced_objects.append(encoded)
        return self.program.add_constant(encoded.ctypes.data << 16 | len(encoded))

    def to_word(self, value: Value) -> Node:
        node = self.to_node(value)
        return self.program.add_node("bitcast", "i64", node) if node.type == "double" else node

    def from_word(self, shape: shapes.ScalarShape, word: Node) -> Value:
        if shape == shapes.BOOL:
            return self.to_bool(self.apply("icmp ne", word, 0))
        return Scalar(shape, self.program.add_node("bitcast", "double", word) if shape == shapes.FLOAT else word)


def get_shape(value: Value) -> shapes.ScalarShape | None:
    """Return the shape of a scalar, or None for any other value."""
    if not isinstance(value, Constant):
        return value.shape if isinstance(value, Scalar) else None
    if get_type(value) is str:
        is_valid = not any("\ud800" <= character <= "\udfff" for character in value.value)
        return shapes.STR if is_valid and len(value.value.encode()) <= MAX_STRING_BYTES else None
    return shapes.get_scalar_shape(value.value)


def _get_merge_key(value: Value) -> Any:
    """Values with equal keys can be merged into one alternative."""
    if isinstance(value, Struct):
        return value.type, tuple(value.fields)
    return get_shape(value) or id(value.value if isinstance(value, Constant) else value)
