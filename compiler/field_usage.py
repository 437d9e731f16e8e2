"""Finds the fields that a function reads from one of its arguments."""

import ast
from types import FunctionType, MethodType
from typing import Any

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.source import find_syntax_tree

_INTROSPECTION_NAMES = frozenset({"locals", "vars", "eval", "exec", "breakpoint"})


def find_used_fields(function: Any, position: int = 0) -> frozenset[str] | None:
    """Return each name in `argument.name` and `argument["name"]`, or None if the argument has any other use."""
    if type(function) not in (FunctionType, MethodType):
        function = getattr(function, "__call__", None)  # noqa: B004
    if type(function) is MethodType:
        function, position = function.__func__, position + 1
    if type(function) is not FunctionType or position >= function.__code__.co_argcount:
        return None
    try:
        nodes = list(ast.walk(find_syntax_tree(function)))
    except UnsupportedCodeError:
        return None
    parameter, names = function.__code__.co_varnames[position], []
    variables = [node.id for node in nodes if isinstance(node, ast.Name)]
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(owner), name) | ast.Subscript(ast.Name(owner), ast.Constant(str(name))):
                names += [name] * (owner == parameter)
    has_other_use = len(names) < variables.count(parameter) or not _INTROSPECTION_NAMES.isdisjoint(variables)
    return None if has_other_use else frozenset(names)
