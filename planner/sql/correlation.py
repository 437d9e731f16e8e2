"""Turns a subquery that refers to the enclosing query into an independent query and the conditions of a join."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.errors import SqlError, locate_errors
from tidegate.planner.sql.grouping import find_aggregates
from tidegate.planner.sql.scope import Scope
from tidegate.planner.sql.syntax import check_clauses, find_outermost, get_path, split_operands
from tidegate.planner.sql.values import Value

# The subquery gets a column with this prefix for each of its expressions that a correlated condition compares.
EXPORT_PREFIX = "correlation "


def unwrap_query(query: exp.Expr) -> exp.Expr:
    while isinstance(query, exp.Subquery) and not any(query.args.get(name) for name in ("order", "limit", "with_")):
        check_clauses(query, "this")
        query = query.this
    return query


def is_global_aggregate(query: exp.Expr) -> bool:
    return isinstance(query, exp.Select) and not query.args.get("group") and bool(find_aggregates(query))


def decorrelate_query(
    query: exp.Expr, outer_scope: Scope, plan_from: Callable[[exp.Expr], Scope], *, needs_equalities: bool = False
) -> tuple[exp.Expr, list[exp.Expr]]:
    """Return a copy of `query` without its conditions on the columns of `outer_scope`, and those conditions."""
    query = unwrap_query(query).copy()
    if not isinstance(query, exp.Select) or not query.args.get("where") or query.args.get("with_"):
        return query, []
    inner_scope = plan_from(query)

    def is_outer_column(node: exp.Expr) -> bool:
        with locate_errors(node):
            path = get_path(node)
            return bool(path and not inner_scope.find_column(path) and outer_scope.find_column(path))

    return query, _extract_correlations(query, is_outer_column, needs_equalities)


def bind_correlations(correlations: Sequence[exp.Expr], subquery_scope: Scope, outer_binder: Binder) -> list[Value]:
    exports = {column.name: column.value for column in subquery_scope.columns if column.name.startswith(EXPORT_PREFIX)}

    def bind_export(node: exp.Expr) -> Value | None:
        return exports.get(node.name) if isinstance(node, exp.Column) else None

    binder = replace(outer_binder, interceptors=(bind_export, *outer_binder.interceptors))
    return list(map(binder.bind_condition, correlations))


def _extract_correlations(
    select: exp.Expr, is_outer_column: Callable[[exp.Expr], bool], needs_equalities: bool
) -> list[exp.Expr]:
    """Remove the conditions on outer columns from `select`, and select the inner expressions that they compare."""

    def classify_columns(node: exp.Expr) -> set[bool]:
        return set(map(is_outer_column, find_outermost(node, get_path)))

    conjuncts = split_operands(select.args["where"].this)
    correlations = [exp.Paren(this=node.copy()) for node in conjuncts if True in classify_columns(node)]
    if not correlations:
        return []
    if any(any(find_outermost(item, lambda node: isinstance(node, exp.Window))) for item in select.expressions):
        raise SqlError("A correlated subquery cannot have OVER. Use ORDER BY and LIMIT.", correlations[0])
    local_conjuncts = [node for node in conjuncts if True not in classify_columns(node)]
    select.set("where", exp.Where(this=exp.and_(*local_conjuncts, copy=False)) if local_conjuncts else None)
    is_grouped, exports = bool(select.args.get("group") or find_aggregates(select)), list[exp.Expr]()
    for correlation in correlations:
        parts = find_outermost(correlation, lambda node: get_path(node) or classify_columns(node) == {False})
        inner_nodes = [node for node in parts if classify_columns(node) == {False}]
        is_equality = isinstance(correlation.this, exp.EQ | exp.NullSafeEQ) and len(inner_nodes) == 1
        if (
            (is_grouped or needs_equalities or select.args.get("limit"))
            and inner_nodes
            and not (is_equality and inner_nodes[0].parent is correlation.this)
        ):
            raise SqlError(
                "A scalar, aggregating or limited subquery can be correlated only by =. Use a join.",
                correlation,
            )
        for node in inner_nodes:
            name = exp.Identifier(this=f"{EXPORT_PREFIX}{len(exports)}")
            node.replace(exp.Column(this=name))
            exports.append(node)
            select.append("expressions", exp.Alias(this=node.copy(), alias=name.copy()))
    if is_grouped and exports:
        select.set("group", group := select.args.get("group") or exp.Group())
        group.set("expressions", [*group.expressions, *exports])
    return list(correlations)
