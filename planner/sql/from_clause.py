"""FROM: tables, subqueries, table functions and joins."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.correlation import EXPORT_PREFIX, bind_correlations, decorrelate_query, is_global_aggregate
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors, suggest_name
from tidegate.planner.sql.functions.registry import ARRAY, call_function
from tidegate.planner.sql.joins import Joined, JoinType
from tidegate.planner.sql.pushdown import add_filter, add_join_condition
from tidegate.planner.sql.relations import Constants, Relation, Select, Table, Unnest, add_columns
from tidegate.planner.sql.scope import Environment, Scope, ScopeColumn, build_scope
from tidegate.planner.sql.syntax import check_clauses, get_call_name
from tidegate.planner.sql.values import Function, Value, build_constant, iter_conjuncts
from tidegate.planner.sql.window_functions import WINDOW_PARAMETERS, bind_time_attribute, bind_window_table

type QueryPlanner = Callable[[exp.Expr, Environment], Relation]

_NUMBER_ELEMENTS = Function(
    "ORDINALS", lambda array: pl.int_ranges(1, array.expression.list.len().cast(pl.Int32) + 1, dtype=pl.Int32)
)


def join_relations(
    left: Relation, right: Relation, how: JoinType, conditions: Iterable[Value], **options: Any
) -> Relation:
    join: Any = Joined(inputs=(left, right), how=how, **options)
    for condition in conditions:
        for conjunct in iter_conjuncts(condition):
            join = add_join_condition(join, conjunct)
    return join  # type: ignore[no-any-return]


@dataclass(frozen=True)
class FromPlanner:
    environment: Environment
    plan_query: QueryPlanner

    def plan_clause(self, select: exp.Expr) -> Scope:
        if (clause := select.args.get("from_")) is None:
            return Scope(Constants(rows=pl.DataFrame({"row": [1]})), ())
        return self._plan_joins(clause.this, select.args.get("joins") or ())

    def _plan_joins(self, first: exp.Expr, joins: Sequence[exp.Join]) -> Scope:
        if first.args.get("version"):
            raise SqlError("FOR SYSTEM_TIME AS OF is allowed only on the right side of a join.", first)
        scope, follows_comma = self._plan_item(first), False
        for join in joins:
            if follows_comma and join.kind in ("RIGHT", "FULL"):
                raise SqlError("Put this join in parentheses, or replace the comma before it by CROSS JOIN.", join)
            follows_comma |= join.kind == "COMMA"
            with locate_errors(join):
                is_unnest = get_call_name(join.this.this) == "UNNEST"
                scope = self._plan_unnest(scope, join) if is_unnest else self._plan_join(scope, join)
        return scope

    def _plan_item(self, table: exp.Expr) -> Scope:
        if get_call_name(table.this) == "UNNEST":
            return self._plan_unnest(self.plan_clause(exp.Select()), exp.Join(this=table.copy(), kind="CROSS"))
        check_clauses(table, "this", "alias", "version", "lateral")
        return _apply_alias(self._plan_source(table.this), table)

    def _plan_source(self, source: exp.Expr) -> Scope:
        with locate_errors(source):
            match source:
                case exp.Identifier():
                    return self._plan_named_table(source.name)
                case exp.Literal():
                    if self.environment.open_file is None:
                        raise SqlError("Only `tidegate sql` reads a quoted path. Write a table's name without quotes.")
                    return build_scope(self.environment.open_file(source.name))
                case exp.Table():
                    return self._plan_joins(source.this, source.args["joins"])
                case exp.Anonymous() if source.name in WINDOW_PARAMETERS:
                    return bind_window_table(source, self._plan_source, self.environment)
                case exp.Anonymous():
                    suggestion = suggest_name(source.name, [*WINDOW_PARAMETERS, "UNNEST"], "table functions")
                    raise SqlError(f"There is no table function {source.name}.{suggestion}")
            return build_scope(self.plan_query(source, self.environment))

    def _plan_named_table(self, name: str) -> Scope:
        if name not in (tables := self.environment.tables):
            hint = suggest_name(name, tables, "tables") or " Declare it, or pass it to job.sql as a keyword argument."
            raise SqlError(f"There is no table {name!r}.{hint}")
        scope = build_scope(relation := tables[name](), name)
        if not isinstance(relation, Table):
            return scope
        columns = (
            column._replace(is_hidden=True)
            if column.name == relation.timestamp_column
            else column._replace(is_tentative=relation.is_open)
            for column in scope.columns
        )
        return replace(scope, columns=tuple(columns))

    def _plan_join(self, left: Scope, join: exp.Join) -> Scope:
        if join.this.args.get("lateral"):
            right, correlations = self._plan_lateral(left, join)
        else:
            right, correlations = self._plan_item(join.this).avoid_names(left.relation), []
        if duplicates := {c.table for c in left.columns if c.table} & {c.table for c in right.columns}:
            raise SqlError(f"FROM has two tables named {min(duplicates)!r}. Give one an alias.", join.this)
        how: Any = "inner" if join.kind in ("COMMA", "CROSS") else join.kind.lower()
        relation, as_of = left.relation, None
        if version := join.this.args.get("version"):
            if how not in ("inner", "left"):
                raise SqlError("FOR SYSTEM_TIME AS OF is supported with JOIN and LEFT JOIN.")
            time = bind_time_attribute(version, Binder(left, self.environment), "FOR SYSTEM_TIME AS OF")
            relation, (as_of,) = add_columns(relation, [time])
        names = [identifier.name for identifier in join.args.get("using") or ()]
        if join.args.get("method"):
            right_names = {column.name for column in right.expand_star(None)}
            names = [column.name for column in left.expand_star(None) if column.name in right_names]
        pairs = {name: [_resolve_name(side, name) for side in (left, right)] for name in names}
        merged = [ScopeColumn(None, name, _merge_columns(how, *pair)) for name, pair in pairs.items()]
        columns = [c._replace(needs_qualifier=True) if c.name in names else c for c in (*left.columns, *right.columns)]
        scope = Scope(Joined(inputs=(relation, right.relation), how=how), (*merged, *columns))
        conditions = [*correlations, *(call_function("=", *pair) for pair in pairs.values())]
        if on := join.args.get("on"):
            conditions.append(Binder(scope, self.environment).bind_condition(on))
        joined = join_relations(relation, right.relation, how, conditions, as_of=as_of, offset=get_offset(join))
        return scope.with_relation(joined)

    def _plan_lateral(self, left: Scope, join: exp.Join) -> tuple[Scope, list[Value]]:
        """Return the scope of a LATERAL subquery, and its conditions on `left`."""
        table = join.this
        query, correlations = decorrelate_query(table.this, left, self.plan_clause)
        if correlations and (join.kind in ("RIGHT", "FULL") or is_global_aggregate(table.this)):
            raise SqlError(
                "A LATERAL subquery needs an inner or left join, and GROUP BY if it aggregates. Use a scalar subquery."
            )
        right = self._plan_source(query).avoid_names(left.relation)
        conditions = bind_correlations(correlations, right, Binder(left, self.environment))
        columns = tuple(column for column in right.columns if not column.name.startswith(EXPORT_PREFIX))
        return _apply_alias(replace(right, columns=columns), table), conditions

    def _plan_unnest(self, left: Scope, join: exp.Join) -> Scope:
        table, call = join.this, join.this.this
        check_clauses(table, "this", "alias", "ordinality")
        check_clauses(join, "this", "kind", "on")
        if len(call.expressions) != 1 or join.kind in ("RIGHT", "FULL"):
            raise SqlError("UNNEST takes one array or map, in a CROSS JOIN, JOIN or LEFT JOIN.", call)
        array = Binder(left, self.environment).bind(call.expressions[0])
        array = call_function("MAP_ENTRIES", array) if isinstance(array.dtype, pl.Map) else array
        arrays = [ARRAY.coerce_value(array, "The argument of UNNEST")]
        arrays += [_NUMBER_ELEMENTS(array)] if table.args.get("ordinality") else []
        if join.kind == "LEFT":
            has_elements = call_function(">", call_function("CARDINALITY", array), build_constant(0))
            arrays = [call_function("CASE", has_elements, each, build_constant([None], each.dtype)) for each in arrays]
        outputs = {f"element {len(left.relation.schema)} of {each.text}": each for each in arrays}
        selected = Select(inputs=(left.relation,), outputs=left.relation.get_columns() | outputs)
        relation = Unnest(inputs=(selected,), columns=tuple(outputs))
        element, *ordinals = map(relation.get_column, outputs)
        values = {"EXPR$0": element}
        alias_count = len(table.args["alias"].columns) if table.alias else 0
        if isinstance(element.dtype, pl.Struct) and (alias_count != len(arrays) or len(element.dtype.fields) == 1):
            values = {name: call_function("FIELD", element, build_constant(name)) for name in element.dtype.to_schema()}
        elif table.alias and not alias_count:
            values = {table.alias: element}
        values |= dict(zip(["ORDINALITY"], ordinals))
        elements = Scope(relation, tuple(ScopeColumn(None, name, value) for name, value in values.items()))
        scope = Scope(relation, (*left.columns, *_apply_alias(elements, table).columns))
        if (on := join.args.get("on")) is None:
            return scope
        condition = Binder(scope, self.environment).bind_condition(on)
        if join.kind == "LEFT" and condition.constant is not True:
            raise SqlError("LEFT JOIN UNNEST supports only ON TRUE. Move the condition to WHERE.", on)
        return scope.with_relation(add_filter(relation, condition))


def _resolve_name(scope: Scope, name: str) -> Value:
    if (match := scope.find_column([name])) is None:
        raise SqlError(f"USING needs the column on both sides. {scope.describe_unknown_column([name])}")
    return match[0]


def _merge_columns(how: JoinType, left: Value, right: Value) -> Value:
    return call_function("COALESCE", left, right) if how == "full" else right if how == "right" else left


def _apply_alias(scope: Scope, table: exp.Expr) -> Scope:
    if (alias := table.args.get("alias")) is None:
        return scope
    columns = [column for column in scope.columns if not column.needs_qualifier]
    if alias.columns:
        with locate_errors(alias):
            columns = rename_columns(scope.expand_star(None), alias.columns)
    return replace(scope, columns=tuple(column._replace(table=alias.name) for column in columns))


def rename_columns(columns: Sequence[ScopeColumn], names: Sequence[exp.Expr]) -> list[ScopeColumn]:
    if len({name.name for name in names}) != len(names) or len(names) != len(columns):
        raise SqlError(f"This list needs {len(columns)} different column names, one for each column.", names[0])
    return [column._replace(name=name.name) for column, name in zip(columns, names)]
