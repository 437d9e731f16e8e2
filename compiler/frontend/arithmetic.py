"""Arithmetic with Python's semantics. A result that needs more than 64 bits, or is NaN, abandons the record."""

import math
import operator
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Any

from tidegate.compiler.frontend.foreign_calls import are_immutable_constants, call_native, call_python, fold_constants
from tidegate.compiler.frontend.tracer import Tracer, get_shape
from tidegate.compiler.frontend.values import Constant, Scalar, Value, get_type
from tidegate.compiler.ir import Node
from tidegate.compiler.shapes import FLOAT, INT, SCALAR_TYPES, STR, ScalarShape

type BinaryOperator = Callable[[Any, Any], Any]

INTEGER_TYPES = (int, bool)
NUMBER_TYPES = (int, bool, float)
MAX_EXACT_INTEGER = 2**53  # Every integer up to this magnitude is a float.

_INSTRUCTIONS: dict[BinaryOperator, str] = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_BITWISE_INSTRUCTIONS: dict[BinaryOperator, str] = {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}
_TIMEDELTA = ScalarShape(timedelta)


def apply_binary(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value:
    """Apply `operation` to two values that are not a `Choice`."""
    if are_immutable_constants(left, right):
        return fold_constants(tracer, operation, left, right)
    types = get_type(left), get_type(right)
    result = None
    if types[0] in INTEGER_TYPES and types[1] in INTEGER_TYPES:
        result = _apply_to_integers(tracer, operation, left, right)
    elif types[0] in NUMBER_TYPES and types[1] in NUMBER_TYPES:
        result = _apply_to_floats(tracer, operation, left, right)
    elif types == (str, str) and operation is operator.add:
        result = call_native(tracer, "concat_strings", STR, left, right)
    elif (operation is operator.mod and types[0] is str) or (operation is operator.mul and set(types) == {str, int}):
        result = call_python(tracer, operation, STR, left, right)
    elif type(None) in types and all(item is type(None) or item in SCALAR_TYPES for item in types):
        result = tracer.raise_exception(TypeError)
    elif {datetime, date, timedelta} & set(types):
        result = _apply_to_times(tracer, operation, left, right)
    return result or tracer.reject_operands(f"the operator {operation.__name__.strip('_')}", left, right)


def apply_unary(tracer: Tracer, operation: Callable[[Any], Any], operand: Value) -> Value:
    """Apply `neg`, `pos`, `abs` or `invert` to a value that is not a `Choice`."""
    if are_immutable_constants(operand):
        return fold_constants(tracer, operation, operand)
    if isinstance(operand, Scalar) and operand.shape in (INT, FLOAT, _TIMEDELTA):
        if operation is operator.pos:
            return operand
        if operand.shape == FLOAT and operation is not operator.invert:
            return Scalar(FLOAT, tracer.apply("llvm.fabs" if operation is abs else "fneg", operand.node))
        if operand.shape == INT and operation is operator.invert:
            return Scalar(INT, tracer.apply("xor", operand.node, -1))
        if operation is not operator.invert:
            node = _apply_checked(tracer, "sub", tracer.program.add_constant(0), operand.node)
            return Scalar(operand.shape, tracer.apply("llvm.smax", node, operand.node) if operation is abs else node)
    return tracer.reject_operands(f"the operator {operation.__name__}", operand)


def to_float_node(tracer: Tracer, number: Value) -> Node:
    node = tracer.to_node(number)
    return node if node.type == "double" else tracer.program.add_node("sitofp", "double", node)


def is_inexact_as_float(tracer: Tracer, integer: Node) -> Node:
    return tracer.apply("icmp ugt", tracer.apply("add", integer, MAX_EXACT_INTEGER), 2 * MAX_EXACT_INTEGER)


def is_not_finite(tracer: Tracer, number: Node) -> Node:
    return tracer.apply("fcmp ueq", tracer.apply("llvm.fabs", number), math.inf)


def call_math_library(tracer: Tracer, name: str, *arguments: Node) -> Value:
    """Call the C function that CPython calls. CPython has special cases where a value is not finite."""
    result = tracer.program.add_node("call_float", "double", tracer.get_predicate_node(), *arguments, attribute=name)
    for node in (*arguments, result):
        tracer.abandon_if(is_not_finite(tracer, node))
    return Scalar(FLOAT, result)


def _apply_checked(tracer: Tracer, instruction: str, left: Node, right: Node) -> Node:
    tracer.abandon_if(tracer.apply(f"s{instruction}.overflow", left, right))
    return tracer.apply(instruction, left, right)


def _apply_to_integers(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value | None:
    apply, first, second = tracer.apply, tracer.to_node(left), tracer.to_node(right)
    if operation in _INSTRUCTIONS:
        return Scalar(INT, _apply_checked(tracer, _INSTRUCTIONS[operation], first, second))
    if operation in _BITWISE_INSTRUCTIONS:
        return Scalar(INT, apply(_BITWISE_INSTRUCTIONS[operation], first, second))
    if operation in (operator.floordiv, operator.mod):
        overflows = apply("and", apply("icmp eq", first, -(2**63)), apply("icmp eq", second, -1))
        tracer.raise_if(is_zero := apply("icmp eq", second, 0), ZeroDivisionError)
        tracer.abandon_if(overflows)
        is_invalid = apply("or", is_zero, overflows)
        divisor = apply("select", is_invalid, 1, second)  # The instruction also runs on paths that are not taken.
        remainder = apply("srem", first, divisor)
        signs_differ = apply(
            "and", apply("icmp ne", remainder, 0), apply("icmp slt", apply("xor", remainder, divisor), 0)
        )
        if operation is operator.mod:
            return Scalar(INT, apply("add", remainder, apply("select", signs_differ, divisor, 0)))
        return Scalar(INT, apply("sub", apply("sdiv", first, divisor), apply("select", signs_differ, 1, 0)))
    if operation is operator.truediv:
        is_inexact = apply("or", is_inexact_as_float(tracer, first), is_inexact_as_float(tracer, second))
        return tracer.run_branches(
            tracer.predicates.from_node(is_inexact),
            lambda: call_python(tracer, operation, FLOAT, left, right),
            lambda: _apply_to_floats(tracer, operation, left, right) or left,
        )
    if operation in (operator.lshift, operator.rshift):
        tracer.abandon_if(apply("icmp ugt", second, 63))
        amount = apply("and", second, 63)
        if operation is operator.rshift:
            return Scalar(INT, apply("ashr", first, amount))
        shifted = apply("shl", first, amount)
        tracer.abandon_if(apply("icmp ne", apply("ashr", shifted, amount), first))
        return Scalar(INT, shifted)
    if operation is not operator.pow:
        return None
    if isinstance(right, Constant) and right.value < 0:
        return _apply_to_floats(tracer, operation, left, right)
    if isinstance(right, Constant) and right.value <= 8:
        power = tracer.program.add_constant(1)
        for _ in range(right.value):
            power = _apply_checked(tracer, "mul", power, first)
        return Scalar(INT, power)
    tracer.abandon_if(apply("icmp ugt", second, 64))
    return call_python(tracer, operation, INT, left, right)


def _apply_to_floats(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value | None:
    first, second = to_float_node(tracer, left), to_float_node(tracer, right)
    if operation in (operator.floordiv, operator.mod):
        return call_python(tracer, operation, FLOAT, left, right)
    if operation is operator.pow:
        return call_math_library(tracer, "pow", first, second)
    if operation is operator.truediv:
        tracer.raise_if(tracer.apply("fcmp oeq", second, 0.0), ZeroDivisionError)
    elif operation not in _INSTRUCTIONS:
        return None
    result = tracer.apply(f"f{_INSTRUCTIONS.get(operation, 'div')}", first, second)
    tracer.abandon_if(tracer.apply("fcmp uno", result, 0.0))  # LLVM does not define the sign and payload of a NaN.
    return Scalar(FLOAT, result)


def create_time(tracer: Tracer, shape: ScalarShape, word: Node) -> Value:
    """Return the datetime, date or timedelta of `word`. A year outside 1 to 9999 abandons the record."""
    if shape.type in (datetime, date):
        limits: Any = shape.type
        tracer.abandon_if(tracer.apply("icmp slt", word, shape.to_word(limits.min)))
        tracer.abandon_if(tracer.apply("icmp sgt", word, shape.to_word(limits.max)))
    return Scalar(shape, word)


def is_same_time_type(first: ScalarShape, second: ScalarShape) -> bool:
    """Return whether the words of the shapes are comparable: both are naive, or both are aware."""
    return first.type is second.type and (first.timezone is None) == (second.timezone is None)


def _apply_to_times(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value | None:
    if not (first := get_shape(left)) or not (second := get_shape(right)):
        return None
    if first == _TIMEDELTA and second.type in (datetime, date) and operation is operator.add:
        return _apply_to_times(tracer, operation, right, left)
    if first.type is second.type is datetime and not is_same_time_type(first, second):
        return tracer.abandon_path()
    shape = None
    if operation in (operator.add, operator.sub) and second == _TIMEDELTA and first.type in (datetime, date, timedelta):
        shape = first
    elif operation is operator.sub and is_same_time_type(first, second):
        shape = _TIMEDELTA
    elif first == second == _TIMEDELTA:
        shape = {operator.floordiv: INT, operator.truediv: FLOAT, operator.mod: _TIMEDELTA}.get(operation)
    elif (operation is operator.mul and {first, second} == {_TIMEDELTA, INT}) or (
        operation is operator.floordiv and (first, second) == (_TIMEDELTA, INT)
    ):
        shape = _TIMEDELTA
    if shape is None:
        return None
    if first.type is date:
        return call_python(tracer, operation, shape, left, right)
    result = _apply_to_integers(
        tracer, operation, Scalar(INT, tracer.to_node(left)), Scalar(INT, tracer.to_node(right))
    )
    return create_time(tracer, shape, result.node) if isinstance(result, Scalar) and shape != FLOAT else result
