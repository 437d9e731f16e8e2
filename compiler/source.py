"""Finds the syntax tree of a function, and verifies that it compiles to the function's code object."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from weakref import WeakKeyDictionary

from tidegate.compiler.errors import UnsupportedCodeError

type FunctionNode = ast.FunctionDef | ast.Lambda

_SCOPE_NODES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp

_node_by_code = WeakKeyDictionary[CodeType, FunctionNode]()


def find_syntax_tree(function: FunctionType) -> FunctionNode:
    if (node := _node_by_code.get(code := function.__code__)) is None:
        if (node := _find_node(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))) is None:
            raise UnsupportedCodeError(f"the source of {function.__qualname__} is unavailable or has changed")
        _node_by_code[code] = node
    return node


def _find_node(code: CodeType, source: str) -> FunctionNode | None:
    code_objects, tree = _parse_module(source)
    if code not in code_objects:  # Code objects are equal only if their source positions are equal too.
        return None
    candidates = [
        node
        for node in _iter_nodes_at_line(tree, code.co_firstlineno)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and (getattr(node, "name", "<lambda>"), _get_first_line(node)) == (code.co_name, code.co_firstlineno)
    ]
    if len(candidates) > 1:  # Lambdas on one line. The code has an instruction that spans the function's body.
        positions = set(code.co_positions())
        spans = [((line, column), (end_line, end)) for line, end_line, column, end in positions if end]
        candidates = [node for node in candidates if spans and all(_contains_span(node, *span) for span in spans)]
        return max(candidates, key=lambda node: node.col_offset, default=None)
    return candidates[0] if candidates else None


def _contains_span(node: FunctionNode, start: tuple[int | None, ...], end: tuple[int | None, ...]) -> bool:
    body = node.body
    if isinstance(body, list) or None in (*start, *end):
        return False
    return (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset)


@lru_cache(maxsize=64)
def _parse_module(source: str) -> tuple[set[CodeType], ast.Module]:
    """Return the code objects of `source`, and its syntax tree."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending = [compile(tree := ast.parse(source), "", "exec", dont_inherit=True)]
    except SyntaxError, ValueError:
        return set(), ast.Module([])
    for code in pending:
        pending += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(pending), tree


def _iter_nodes_at_line(tree: ast.AST, line: int) -> Iterator[ast.AST]:
    for node in (pending := [tree]):
        if not isinstance(node, ast.stmt) or _get_first_line(node) <= line <= (node.end_lineno or line):
            yield node
            pending += ast.iter_child_nodes(node)


def _get_first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@lru_cache(maxsize=1024)
def analyze_scope(function: FunctionNode) -> tuple[frozenset[str], bool]:
    """Return the names that `function` assigns, and whether it is a generator."""
    names, is_generator = set[str](), False
    for node in _iter_scope_nodes(function.body if isinstance(function.body, list) else [function.body]):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.MatchMapping(rest=str(name)) | ast.AsyncFunctionDef(name=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Yield() | ast.YieldFrom():
                is_generator = True
            case ast.Global() | ast.Nonlocal():
                raise UnsupportedCodeError(f"the function assigns the outer variable {node.names[0]}")
        if isinstance(node, _SCOPE_NODES[2:]) and any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
            raise UnsupportedCodeError("a comprehension contains an assignment expression")
    return frozenset(names), is_generator


def _iter_scope_nodes(nodes: list[ast.stmt] | list[ast.expr]) -> Iterator[ast.AST]:
    pending: list[ast.AST] = [*nodes]
    for node in pending:
        yield node
        if not isinstance(node, _SCOPE_NODES):
            pending += ast.iter_child_nodes(node)
