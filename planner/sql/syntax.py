"""Checks and searches on sqlglot's syntax trees."""

from collections.abc import Callable, Iterator

from sqlglot import exp

from tidegate.planner.sql.errors import SqlError, get_offset


def check_clauses(node: exp.Expr, *supported: str) -> None:
    """Reject each part of `node` that the caller does not handle, so that nothing is parsed and then ignored."""
    for name, part in node.args.items():
        if name not in supported and part is not None and part is not False and part != []:
            first = part[0] if isinstance(part, list) else part
            offset = get_offset(first if isinstance(first, exp.Expr) else node)
            clause = name.strip("_").replace("_", " ").upper()
            raise SqlError(f"{clause} is not supported in {node.key.upper()}. Remove it.", offset)


def strip_parentheses(node: exp.Expr) -> exp.Expr:
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def split_operands(node: exp.Expr, connector: type[exp.Expr] = exp.And) -> list[exp.Expr]:
    """Return the operands of a chain of one binary `connector`."""
    operands, stack = [], [node]
    while stack:
        if isinstance(current := strip_parentheses(stack.pop()), connector):
            stack += [current.expression, current.this]
        else:
            operands.append(current)
    return operands


def get_path(node: exp.Expr) -> list[str] | None:
    """Return the names of a reference such as `t.address.city`, or None if `node` is something else."""
    if isinstance(node, exp.Column):
        return [node.name]
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier) and (path := get_path(node.this)):
        return [*path, node.expression.name]
    return None


def find_outermost(node: exp.Expr, predicate: Callable[[exp.Expr], object]) -> Iterator[exp.Expr]:
    """Yield the outermost nodes that satisfy `predicate`, without entering subqueries."""
    if predicate(node):
        yield node
    elif not isinstance(node, exp.Query):
        for child in node.iter_expressions():
            yield from find_outermost(child, predicate)


def contains_subquery(node: exp.Expr) -> bool:
    return node.find(exp.Query) is not None


def get_call_name(node: exp.Expr) -> str | None:
    return node.name if isinstance(node, exp.Anonymous) else None


def build_call(name: str, *arguments: exp.Expr) -> exp.Anonymous:
    return exp.Anonymous(this=name, expressions=list(arguments))
