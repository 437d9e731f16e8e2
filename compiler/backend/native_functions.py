"""Translates native functions to LLVM assembly.

A native function is written in a subset of Python that resembles C: every value is a 64-bit integer, arithmetic wraps,
`>>`, `//` and `%` are unsigned, and a global name is an integer constant, an `Instruction` or another native function.
"""

import ast
from collections.abc import Iterable
from functools import cache
from itertools import count
from types import FunctionType
from typing import Any

from tidegate.compiler.backend.primitives import Instruction
from tidegate.compiler.source import analyze_scope, find_syntax_tree

_INSTRUCTIONS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",
    ast.Mod: "urem",
    ast.LShift: "shl",
    ast.RShift: "lshr",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
}
_CONDITIONS: dict[type, str] = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}


def format_integer(value: int) -> str:
    """Return the i64 literal with the low 64 bits of `value`."""
    return str((value + 2**63) % 2**64 - 2**63)


def link_functions(functions: Iterable[Any], exported: Iterable[Any] = ()) -> str:
    """Return the definitions of `functions` and of all that they call. Only those in `exported` are visible."""
    pending = list(functions)
    for function in pending:
        pending += (callee for callee in _translate_function(function).callees if callee not in pending)
    return "\n".join(
        f"define {'' if function in exported else 'internal '}{_translate_function(function).text}"
        for function in pending
    )


class _FunctionTranslator:
    def __init__(self, function: FunctionType) -> None:
        node = find_syntax_tree(function)
        assert isinstance(node, ast.FunctionDef)
        parameters = [parameter.arg for parameter in node.args.args]
        self.callees: list[FunctionType] = []
        self._globals, self._ids = function.__globals__, count()
        self._variables = {*parameters, *analyze_scope(node)[0]}
        self._lines = [f"%{name} = alloca i64" for name in sorted(self._variables)]
        self._lines += (f"store i64 %{name}.argument, ptr %{name}" for name in parameters)
        self._translate_block(node.body[bool(ast.get_docstring(node)) :])
        header = (
            f"i64 @{node.name}({', '.join(f'i64 %{name}.argument' for name in parameters)}) alwaysinline nounwind {{"
        )
        self.text = "\n".join([header, *self._lines, "ret i64 0", "}"])

    def _add_instruction(self, text: str) -> str:
        self._lines.append(f"{(register := f'%r.{next(self._ids)}')} = {text}")
        return register

    def _create_labels(self, label_count: int) -> list[str]:
        return [f"block.{next(self._ids)}" for _ in range(label_count)]

    def _translate_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self._lines.append(f"store i64 {self._translate_expression(value)}, ptr %{name}")
                case ast.AugAssign(ast.Name() as target, operation, value):
                    self._translate_block([ast.Assign([target], ast.BinOp(target, operation, value))])
                case ast.Expr(value):
                    self._translate_expression(value)
                case ast.Return(value):
                    self._lines.append(f"ret i64 {self._translate_expression(value) if value else 0}")
                    self._lines.append(f"{self._create_labels(1)[0]}:")
                case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                    start, if_true, if_false, end = self._create_labels(4)
                    self._lines.append(f"br label %{start}\n{start}:")
                    self._translate_condition(test, if_true, if_false)
                    self._lines.append(f"{if_true}:")
                    self._translate_block(body)
                    self._lines.append(f"br label %{end if isinstance(statement, ast.If) else start}\n{if_false}:")
                    self._translate_block(otherwise)
                    self._lines.append(f"br label %{end}\n{end}:")
                case _:
                    raise SyntaxError(f"A native function cannot contain `{ast.unparse(statement)}`.")

    def _translate_condition(self, node: ast.expr, if_true: str, if_false: str) -> None:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self._translate_condition(operand, if_false, if_true)
            case ast.BoolOp(operation, [*operands, last]):
                for operand, label in zip(operands, self._create_labels(len(operands))):
                    targets = (label, if_false) if isinstance(operation, ast.And) else (if_true, label)
                    self._translate_condition(operand, *targets)
                    self._lines.append(f"{label}:")
                self._translate_condition(last, if_true, if_false)
            case _:
                condition = self._add_instruction(f"icmp ne i64 {self._translate_expression(node)}, 0")
                self._lines.append(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def _translate_expression(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(value)):
                return format_integer(value)
            case ast.Name(name):
                is_variable = name in self._variables
                return (
                    self._add_instruction(f"load i64, ptr %{name}")
                    if is_variable
                    else format_integer(self._globals[name])
                )
            case ast.UnaryOp(ast.USub(), operand):
                return self._add_instruction(f"sub i64 0, {self._translate_expression(operand)}")
            case ast.BinOp(left, operation, right):
                operands = ", ".join(map(self._translate_expression, (left, right)))
                return self._add_instruction(f"{_INSTRUCTIONS[type(operation)]} i64 {operands}")
            case ast.Compare(left, [comparison], [right]):
                operands = ", ".join(map(self._translate_expression, (left, right)))
                condition = self._add_instruction(f"icmp {_CONDITIONS[type(comparison)]} i64 {operands}")
                return self._add_instruction(f"zext i1 {condition} to i64")
            case ast.Call(ast.Name(name), arguments):
                values = list(map(self._translate_expression, arguments))
                if isinstance(callee := self._globals[name], Instruction):
                    self._lines.append(callee.template.format(*values, result=(result := f"%r.{next(self._ids)}")))
                    return result
                self.callees += [callee] * (callee not in self.callees)
                return self._add_instruction(f"call i64 @{name}({', '.join(f'i64 {value}' for value in values)})")
        raise SyntaxError(f"A native function cannot contain `{ast.unparse(node)}`.")


_translate_function = cache(_FunctionTranslator)
