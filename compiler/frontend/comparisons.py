"""Truth tests, comparisons and identity."""

import dataclasses
import operator
from datetime import date, datetime, timedelta
from enum import Enum
from types import FunctionType
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.arithmetic import (
    NUMBER_TYPES,
    BinaryOperator,
    is_inexact_as_float,
    is_same_time_type,
    to_float_node,
)
from tidegate.compiler.frontend.foreign_calls import (
    are_immutable_constants,
    call_native,
    fold_constants,
    is_plain_enum,
)
from tidegate.compiler.frontend.layout import get_contents
from tidegate.compiler.frontend.predicates import TRUE, Predicate
from tidegate.compiler.frontend.tracer import Tracer, get_shape
from tidegate.compiler.frontend.values import (
    Constant,
    LibraryObject,
    Mutable,
    Scalar,
    Struct,
    Value,
    describe_value,
    get_type,
)

_COMPARISON_METHODS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
# The conditions of `icmp` and `fcmp`.
_CONDITIONS: dict[BinaryOperator, tuple[str, str]] = {
    operator.eq: ("eq", "oeq"),
    operator.lt: ("slt", "olt"),
    operator.le: ("sle", "ole"),
    operator.gt: ("sgt", "ogt"),
    operator.ge: ("sge", "oge"),
}


def evaluate_truth(tracer: Tracer, value: Value) -> Predicate:
    """Return the condition under which `bool(value)` is true, on the current path."""
    result: Any = tracer.map_alternatives(lambda alternative: _convert_to_bool(tracer, alternative), value)
    paths: list[tuple[Predicate, Any]] = tracer.list_paths(result)
    if all(outcome.value for _, outcome in paths):
        return TRUE
    return tracer.predicates.unite_paths(*(predicate for predicate, outcome in paths if outcome.value))


def negate_value(tracer: Tracer, value: Value) -> Value:
    return tracer.to_bool(tracer.predicates.subtract_paths(TRUE, evaluate_truth(tracer, value)))


def _convert_to_bool(tracer: Tracer, value: Value) -> Value:
    value_type = get_type(value)
    if are_immutable_constants(value):
        return fold_constants(tracer, bool, value)
    if isinstance(value, Scalar):
        if value_type in (datetime, date):
            return Constant(True)
        if value_type is float:
            return tracer.to_bool(tracer.apply("fcmp une", value.node, 0.0))
        return tracer.to_bool(
            tracer.apply("icmp ne", tracer.apply("and", value.node, 0xFFFF if value_type is str else -1), 0)
        )
    if isinstance(value, Constant) and value_type in (list, dict, set, tuple, frozenset):
        tracer.captures.watch_container(value.value)
        return Constant(bool(value.value))
    if isinstance(value, Constant | Struct | Mutable):
        method = getattr(value_type, "__bool__", None) or getattr(value_type, "__len__", None)
        if method is None:
            return Constant(True)
        if isinstance(method, FunctionType):
            result = tracer.call_function(method, value)
            expected_type = bool if hasattr(value_type, "__bool__") else int
            if all(get_type(outcome) is expected_type for _, outcome in tracer.list_paths(result)):
                if expected_type is int:  # A negative length is an error.
                    is_negative = evaluate_truth(tracer, compare_values(tracer, operator.lt, result, Constant(0)))
                    tracer.run_branches(is_negative, tracer.abandon_path, lambda: result)
                return tracer.to_bool(evaluate_truth(tracer, result))
        elif method in (tuple.__len__, list.__len__, dict.__len__) and shapes.is_struct_type(value_type):
            return tracer.map_alternatives(
                lambda contents: Constant(bool(contents.fields)), get_contents(tracer, value)
            )
    return tracer.reject_operands("a truth test", value)


def compare_identity(tracer: Tracer, left: Value, right: Value) -> Value:
    def compare_alternatives(first: Value, second: Value) -> Value:
        if isinstance(first, Constant) and isinstance(second, Constant) and not _has_unstable_identity(first):
            return Constant(first.value is second.value)
        for value in first, second:
            if isinstance(value, Constant) and (shapes.is_singleton(value.value) or type(value.value) is bool):
                return Constant(False)
        if isinstance(first, Mutable) and isinstance(second, Mutable) and not (first.is_captured or second.is_captured):
            return Constant(first is second)
        raise UnsupportedCodeError(f"the identity of {describe_value(first)} is not supported")

    return tracer.map_alternatives(compare_alternatives, left, right)


def _has_unstable_identity(constant: Constant) -> bool:
    """Return whether constant folding or merging may have replaced the object by an equal one."""
    return type(constant.value) not in (bool, type(None)) and are_immutable_constants(constant)


def compare_values(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value:
    if operation is operator.ne:
        return negate_value(tracer, compare_values(tracer, operator.eq, left, right))
    return tracer.map_alternatives(
        lambda first, second: _compare_alternatives(tracer, operation, first, second), left, right
    )


def compare_items(tracer: Tracer, left: Value, right: Value) -> Predicate:
    """Return the condition under which a container considers two items equal. It tests their identity first."""

    def compare_alternatives(first: Value, second: Value) -> Value:
        if get_type(first) is float and get_type(second) is float:
            tracer.abandon_if(tracer.apply("fcmp uno", tracer.to_node(first), tracer.to_node(second)))
        return _compare_alternatives(tracer, operator.eq, first, second)

    return evaluate_truth(tracer, tracer.map_alternatives(compare_alternatives, left, right))


def _compare_alternatives(tracer: Tracer, operation: BinaryOperator, left: Value, right: Value) -> Value:
    left, right = _get_enum_value(left), _get_enum_value(right)
    types = get_type(left), get_type(right)
    if are_immutable_constants(left, right) and tuple not in types:
        return fold_constants(tracer, operation, left, right)
    integer_condition, float_condition = _CONDITIONS[operation]
    if types[0] in NUMBER_TYPES and types[1] in NUMBER_TYPES and float in types:
        for operand in left, right:
            if get_type(operand) is int:  # Python compares an int with a float exactly.
                tracer.abandon_if(is_inexact_as_float(tracer, tracer.to_node(operand)))
        operands = to_float_node(tracer, left), to_float_node(tracer, right)
        return tracer.to_bool(tracer.apply(f"fcmp {float_condition}", *operands))
    if types == (str, str):
        if operation is operator.eq:
            return call_native(tracer, "are_strings_equal", shapes.BOOL, left, right)
        order = tracer.to_node(call_native(tracer, "compare_strings", shapes.INT, left, right))
        return tracer.to_bool(tracer.apply(f"icmp {integer_condition}", order, 0))
    first, second = get_shape(left), get_shape(right)
    are_times = first and second and first.type in (datetime, date, timedelta) and is_same_time_type(first, second)
    if are_times or (types[0] in NUMBER_TYPES and types[1] in NUMBER_TYPES):
        return tracer.to_bool(tracer.apply(f"icmp {integer_condition}", tracer.to_node(left), tracer.to_node(right)))
    if types == (datetime, datetime) and first and second:  # One is naive, and the other is aware.
        return Constant(False) if operation is operator.eq else tracer.abandon_path()
    families = _get_equality_family(left), _get_equality_family(right)
    if families[0] is families[1] and (families[0] in (tuple, list) or dataclasses.is_dataclass(families[0])):
        if families[0] in (tuple, list) or operation is operator.eq:
            return tracer.map_alternatives(
                lambda *contents: _compare_sequences(tracer, operation, *map(_list_compared_fields, contents)),
                get_contents(tracer, left),
                get_contents(tracer, right),
            )
    elif operation is operator.eq and None not in families:
        if families[0] is not families[1]:
            return Constant(False)
        if isinstance(left, Constant) and isinstance(right, Constant) and is_plain_enum(left.value):
            return Constant(left.value is right.value)
    elif operation is not operator.eq:
        if type(None) in types and (first or second):
            return tracer.raise_exception(TypeError)
        return tracer.reject_operands("a comparison", left, right)
    raise UnsupportedCodeError(f"comparing {describe_value(left)} with {describe_value(right)} is not supported")


def _get_enum_value(value: Value) -> Value:
    """Return the int or str as which an enum member compares, or else `value`."""
    if isinstance(value, Constant) and isinstance(member := value.value, Enum):
        for base, convert in (int, int.__int__), (str, str.__str__):
            if all(getattr(type(member), name) is getattr(base, name) for name in _COMPARISON_METHODS):
                return Constant(convert(member))  # type: ignore[arg-type]
    return value


def _get_equality_family(value: Value) -> Any:
    """Values of different families are unequal. Return None if the value's `__eq__` is not modeled."""
    value_type: Any = get_type(value)
    if value_type in NUMBER_TYPES:
        return float
    if value_type in (type(None), str, datetime, date, timedelta, list, dict):
        return value_type
    if isinstance(value, Constant) and is_plain_enum(value.value):
        return value_type
    if not shapes.is_struct_type(value_type) or issubclass(value_type, LibraryObject):
        return None
    if issubclass(value_type, tuple):
        return tuple if all(getattr(value_type, name) is getattr(tuple, name) for name in _COMPARISON_METHODS) else None
    is_generated = "__dataclass_fields__" in vars(value_type) and is_generated_method(vars(value_type).get("__eq__"))
    return value_type if is_generated and value_type.__ne__ is object.__ne__ else None


def is_generated_method(method: Any) -> bool:
    """Return whether the `dataclass` decorator wrote `method`."""
    return isinstance(method, FunctionType) and method.__code__.co_qualname.startswith("__create_fn__.")


def _list_compared_fields(contents: Struct) -> list[Value]:
    if not dataclasses.is_dataclass(contents.type):
        return list(contents.fields.values())
    return [contents.fields[field.name] for field in dataclasses.fields(contents.type) if field.compare]


def _compare_sequences(tracer: Tracer, operation: BinaryOperator, left: list[Value], right: list[Value]) -> Value:
    if not left or not right:
        return Constant(operation(len(left), len(right)))
    return tracer.run_branches(
        compare_items(tracer, left[0], right[0]),
        lambda: _compare_sequences(tracer, operation, left[1:], right[1:]),
        lambda: Constant(False) if operation is operator.eq else compare_values(tracer, operation, left[0], right[0]),
    )
