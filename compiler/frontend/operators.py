"""Binary operators, on scalars and containers."""

import ast
import operator
from types import UnionType
from typing import Any

from tidegate.compiler.frontend import built_ins, containers
from tidegate.compiler.frontend.arithmetic import BinaryOperator, apply_binary
from tidegate.compiler.frontend.foreign_calls import are_immutable_constants, fold_constants
from tidegate.compiler.frontend.tracer import Tracer
from tidegate.compiler.frontend.values import Constant, Value, get_type
from tidegate.compiler.shapes import MAX_FIELDS

BINARY_OPERATORS: dict[type, BinaryOperator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.MatMult: operator.matmul,
}
COMPARISON_OPERATORS: dict[type, BinaryOperator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def apply_operator(
    tracer: Tracer, operation: BinaryOperator, left: Value, right: Value, in_place: bool = False
) -> Value:
    def apply_to_alternatives(first: Value, second: Value) -> Value:
        first_type, second_type = get_type(first), get_type(second)
        constants: Any = first, second
        if (
            operation is operator.or_
            and issubclass(first_type, type | UnionType)
            and issubclass(second_type, type | None)
        ):
            return fold_constants(tracer, operation, first, second)
        if are_immutable_constants(first, second) or first_type not in (tuple, list, dict):
            return apply_binary(tracer, operation, first, second)
        if operation is operator.or_ and first_type is second_type is dict:
            result = first if in_place else tracer.call_function(dict, first)
            built_ins.update_fields(tracer, result, second)
            return result
        if operation is operator.add and first_type is list and in_place:
            built_ins.extend_list(tracer, first, second)
            return first
        if operation is operator.add and first_type is second_type is not dict:
            return containers.use_items(
                tracer,
                first,
                lambda head: containers.use_items(
                    tracer, second, lambda tail: containers.create_list(tracer, head + tail, first_type)
                ),
            )
        is_count = isinstance(second, Constant) and second_type is int and second.value <= MAX_FIELDS
        if operation is operator.mul and is_count and first_type is not dict and not in_place:
            count = constants[1].value
            return containers.use_items(
                tracer, first, lambda items: containers.create_list(tracer, items * count, first_type)
            )
        return apply_binary(tracer, operation, first, second)

    return tracer.map_alternatives(apply_to_alternatives, left, right)
