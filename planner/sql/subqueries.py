"""Subqueries in expressions. Each becomes a join, whose conditions are the correlated parts of its WHERE clause."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.aggregate_functions import AggregateCollector
from tidegate.planner.sql.binder import COMPARISONS, Binder
from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.correlation import (
    EXPORT_PREFIX,
    bind_correlations,
    decorrelate_query,
    is_global_aggregate,
    unwrap_query,
)
from tidegate.planner.sql.errors import SqlError, locate_errors
from tidegate.planner.sql.from_clause import FromPlanner, QueryPlanner, join_relations
from tidegate.planner.sql.functions.logic import negate_condition
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.grouping import is_aggregate
from tidegate.planner.sql.relations import Grouped, Relation, Select, UnionAll, add_columns
from tidegate.planner.sql.scope import Scope, build_scope
from tidegate.planner.sql.syntax import build_call, strip_parentheses
from tidegate.planner.sql.values import Function, Value, build_constant
from tidegate.runtime.scalar_calls import raise_where
from tidegate.runtime.windows.aggregates import Count, Min

_TRUE, _FALSE, _NULL = build_constant(True), build_constant(False), build_constant(None)


class _Subquery(NamedTuple):
    """`scope` has the selected columns, and then one for each expression over them that `correlations` refer to."""

    scope: Scope
    correlations: Sequence[exp.Expr]

    def list_values(self, *, is_exported: bool) -> list[Value]:
        return [c.value for c in self.scope.columns if c.name.startswith(EXPORT_PREFIX) == is_exported]


class _Predicate(NamedTuple):
    """EXISTS if `operands` is empty, and otherwise `operands operator ANY (query)`."""

    query: exp.Expr
    operands: Sequence[exp.Expr] = ()
    operator: str = "="
    is_negated: bool = False


def _parse_predicate(node: exp.Expr) -> _Predicate | None:
    match node := strip_parentheses(node):
        case exp.Not() if inner := _parse_predicate(node.this):
            return inner._replace(is_negated=not inner.is_negated)
        case exp.Exists():
            return _Predicate(node.this)
        case exp.In() if query := node.args.get("query"):
            operands = node.this.expressions if isinstance(node.this, exp.Tuple) else [node.this]
            return _Predicate(query, operands, is_negated=bool(node.args.get("negate")))
        case _ if (operator := COMPARISONS.get(type(node))) and isinstance(node.expression, exp.Any | exp.All):
            if is_all := isinstance(node.expression, exp.All):
                operator = {"=": "<>", "<>": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}[operator]
            return _Predicate(node.expression.this, [node.this], operator, is_all)
    return None


def is_subquery(node: exp.Expr) -> bool:
    """Return whether `node` is a scalar subquery, or a predicate on a subquery."""
    return isinstance(node, exp.Query) or (not isinstance(node, exp.Paren) and _parse_predicate(node) is not None)


@dataclass
class SubqueryPlanner:
    """Joins subqueries to `relation`. Its columns keep their names, so the values bound earlier stay valid."""

    relation: Relation
    binder: Binder
    plan_query: QueryPlanner

    def __post_init__(self) -> None:
        self.binder = replace(self.binder, interceptors=(self._bind_subquery_node, *self.binder.interceptors))

    def apply_predicate(self, node: exp.Expr) -> bool:
        """Filter by a semi or anti join if `node` is EXISTS, IN, ANY or ALL, or its negation. Return whether it is."""
        if (predicate := _parse_predicate(node)) is None or is_global_aggregate(unwrap_query(predicate.query)):
            return False
        with locate_errors(node):
            for right, conditions in self._iter_tests(predicate, includes_unknown=predicate.is_negated):
                self.relation = join_relations(
                    self.relation, right, "anti" if predicate.is_negated else "semi", conditions
                )
        return True

    def _bind_subquery_node(self, node: exp.Expr) -> Value | None:
        if isinstance(node, exp.Query):
            return self._bind_scalar(unwrap_query(node))
        if (predicate := _parse_predicate(node)) is None:
            return None
        if is_global_aggregate(query := unwrap_query(predicate.query)):
            value = self._bind_single_row_predicate(predicate, query)
        else:
            tests = self._iter_tests(predicate, includes_unknown=True)
            is_true, *is_unknown = [self._mark_matches(*test) for test in tests]
            value = call_function("CASE", is_true, _TRUE, *is_unknown, _NULL, _FALSE) if is_unknown else is_true
        return negate_condition(value) if predicate.is_negated else value

    def _iter_tests(self, predicate: _Predicate, *, includes_unknown: bool) -> list[tuple[Relation, list[Value]]]:
        """Return the right input and conditions of a join that matches where the predicate is TRUE.

        With `includes_unknown`, a second join matches the other rows on which it is not FALSE.
        """
        operands = list(map(self.binder.bind, predicate.operands))
        subquery = self._plan_subquery(predicate.query)
        values, correlations = subquery.list_values(is_exported=False), self._bind_correlations(subquery)
        if operands and len(values) != len(operands):
            raise SqlError(f"The subquery has {len(values)} columns, but must have {len(operands)}.", predicate.query)
        comparisons = [call_function(predicate.operator, *pair) for pair in zip(operands, values)]
        relation, exports = subquery.scope.relation, subquery.list_values(is_exported=True)
        tests = [
            (relation if comparisons or exports else _select_distinct(relation, [])[0], comparisons + correlations)
        ]
        if includes_unknown and len(operands) == 1:
            # This join has no key, so its right input is reduced to two rows for each correlated value.
            relation, (is_null, *_) = _select_distinct(relation, [call_function("IS NULL", values[0]), *exports])
            tests.append(
                (relation, [call_function("OR", is_null, call_function("IS NULL", operands[0])), *correlations])
            )
        elif includes_unknown and operands:
            is_possible = [negate_condition(call_function("IS FALSE", comparison)) for comparison in comparisons]
            tests.append((relation, is_possible + correlations))
        return tests

    def _mark_matches(self, right: Relation, conditions: list[Value]) -> Value:
        """Add a column that says whether a row has a match."""
        name, branches = f"exists {len(self.relation.schema)}", []
        for has_match in True, False:
            joined = join_relations(self.relation, right, "semi" if has_match else "anti", conditions)
            branches.append(Select(inputs=(joined,), outputs=joined.get_columns() | {name: build_constant(has_match)}))
        self.relation = UnionAll(inputs=tuple(branches))
        return self.relation.get_column(name)

    def _bind_single_row_predicate(self, predicate: _Predicate, query: exp.Expr) -> Value:
        """An aggregate without GROUP BY has one row even for no input, unless HAVING removes it."""
        if len(predicate.operands) > 1:
            raise SqlError("Compare an aggregate without GROUP BY with one value at a time.", query)
        marker_query = query.copy()
        marker_query.set(
            "expressions", [exp.GTE(this=build_call("COUNT", exp.Star()), expression=exp.Literal.number(0))]
        )
        if not predicate.operands:
            return call_function("IS TRUE", self._bind_scalar(marker_query))
        comparison = call_function(
            predicate.operator, self.binder.bind(predicate.operands[0]), self._bind_scalar(query)
        )
        has_having = bool(query.args.get("having"))
        return call_function("CASE", self._bind_scalar(marker_query), comparison, _FALSE) if has_having else comparison

    def _bind_scalar(self, query: exp.Expr) -> Value:
        is_global = is_global_aggregate(query)
        if is_global and query.args.get("having") and len(query.expressions) == 1:
            query = query.copy()
            item = build_call("CASE", query.args["having"].pop().this, query.expressions[0].unalias(), exp.Null())
            query.set("expressions", [item])
        subquery = self._plan_subquery(query, needs_equalities=True)
        if len(values := subquery.list_values(is_exported=False)) != 1:
            raise SqlError(f"A scalar subquery must have one column, but this has {len(values)}.", query)
        relation, value = subquery.scope.relation, values[0]
        if is_global:
            relation, (marker,) = add_columns(relation, [build_constant(f"match {len(self.relation.schema)}")])
            is_unmatched = call_function("IS NULL", relation.get_column(marker))
            if (default := self._bind_for_no_rows(query.expressions[0].unalias())).constant is not None:
                value = call_function("CASE", is_unmatched, cast_value(default, value.dtype), value)
        elif not (isinstance(limit := query.args.get("limit"), exp.Limit) and limit.expression.name == "1"):
            collector = AggregateCollector(relation, name_suffix=f" of subquery {len(self.relation.schema)}")
            value = _SINGLE_VALUE(
                collector.add_call(Min, value, value.dtype), collector.add_call(Count, None, pl.Int64())
            )
            keys = tuple(export.column or "" for export in subquery.list_values(is_exported=True))
            relation = Grouped(inputs=(collector.relation,), keys=keys, calls=collector.calls)
        self.relation = join_relations(self.relation, relation, "left", self._bind_correlations(subquery))
        return value

    def _bind_for_no_rows(self, item: exp.Expr) -> Value:
        def bind_empty_aggregate(node: exp.Expr) -> Value | None:
            if not is_aggregate(node):
                return None
            return build_constant(0) if "COUNT" in (node.this if isinstance(node, exp.Filter) else node).name else _NULL

        return replace(self.binder, interceptors=(bind_empty_aggregate, *self.binder.interceptors)).bind(item)

    def _bind_correlations(self, subquery: _Subquery) -> list[Value]:
        return bind_correlations(subquery.correlations, subquery.scope, self.binder)

    def _plan_subquery(self, query: exp.Expr, *, needs_equalities: bool = False) -> _Subquery:
        plan_from = FromPlanner(self.binder.environment, self.plan_query).plan_clause
        query, correlations = decorrelate_query(query, self.binder.scope, plan_from, needs_equalities=needs_equalities)
        relation = self.plan_query(query, self.binder.environment)
        return _Subquery(build_scope(relation).avoid_names(self.relation), correlations)


def _select_distinct(relation: Relation, values: Sequence[Value]) -> tuple[Relation, list[Value]]:
    relation, names = add_columns(relation, values or [build_constant(f"row of {', '.join(relation.schema)}")])
    distinct = Grouped(inputs=(relation,), keys=tuple(dict.fromkeys(names)), calls={})
    return distinct, list(map(distinct.get_column, names))


def _build_single_value(value: Value, count: Value) -> pl.Expr:
    message = "A scalar subquery has {} rows, and must have at most one. Use an aggregate such as MAX."
    return raise_where(count.expression > 1, count.expression, message, value.expression)


_SINGLE_VALUE = Function("SINGLE_VALUE", _build_single_value, can_raise=True)
