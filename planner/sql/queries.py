"""Binds a query to a relation whose columns are the query's result columns, in order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.aggregate_functions import AggregateCollector, Modifiers
from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.casts import cast_value, unify_values
from tidegate.planner.sql.correlation import EXPORT_PREFIX
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors
from tidegate.planner.sql.from_clause import FromPlanner, rename_columns
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.grouping import Grouping, bind_sort_values, find_aggregates
from tidegate.planner.sql.over import bind_windows, build_ranking, sort_by_time
from tidegate.planner.sql.pushdown import add_filter
from tidegate.planner.sql.relations import Constants, Grouped, Relation, Select, UnionAll, Unnest
from tidegate.planner.sql.scope import Environment, Scope, build_scope
from tidegate.planner.sql.subqueries import SubqueryPlanner, is_subquery
from tidegate.planner.sql.syntax import check_clauses, contains_subquery, find_outermost, get_path, split_operands
from tidegate.planner.sql.types import find_common_type, format_type, is_unknown
from tidegate.planner.sql.values import Function, Value, build_constant

_MODIFIERS = "with_", "order", "limit", "offset"
_SELECT_CLAUSES = "expressions", "distinct", "from_", "joins", "where", "group", "having", "windows", "qualify"
_REPEAT = Function("REPEAT ROW", lambda count: pl.int_ranges(count.expression))


def plan_query(query: exp.Expr, environment: Environment) -> Relation:
    with locate_errors(query):
        environment = _add_common_tables(query, environment)
        match query:
            case exp.Select():
                return _plan_select(query, environment)
            case exp.SetOperation():
                check_clauses(query, "this", "expression", "distinct", *_MODIFIERS)
                relation = _plan_set_operation(query, environment)
            case exp.Subquery():
                check_clauses(query, "this", *_MODIFIERS)
                relation = plan_query(query.this, environment)
            case exp.Values():
                check_clauses(query, "expressions", *_MODIFIERS)
                relation = _plan_values(query, environment)
            case _:
                raise SqlError("Expected a query that starts with SELECT, WITH or VALUES.")
        outputs = relation.get_columns()
        return _apply_limit(query, relation, outputs, Binder(build_scope(relation), environment))


def select_named_columns(relation: Relation, names: Sequence[exp.Expr]) -> Relation:
    """Apply the column list of a view or a WITH query, if it has one."""
    if not names:
        return relation
    return Select(
        inputs=(relation,), outputs={c.name: c.value for c in rename_columns(build_scope(relation).columns, names)}
    )


def _add_common_tables(query: exp.Expr, environment: Environment) -> Environment:
    if (clause := query.args.get("with_")) is None:
        return environment
    check_clauses(clause, "expressions")
    for table in clause.expressions:
        check_clauses(table, "this", "alias")
        relation = select_named_columns(plan_query(table.this, environment), table.args["alias"].columns)
        environment = replace(environment, tables={**environment.tables, table.alias: partial(lambda r: r, relation)})
    return environment


def _plan_select(select: exp.Select, environment: Environment) -> Relation:
    check_clauses(select, *_SELECT_CLAUSES, *_MODIFIERS)
    if not select.expressions:
        raise SqlError("SELECT needs at least one expression, or *.")
    scope = FromPlanner(environment, plan_query).plan_clause(select)
    binder = Binder(scope, environment)
    relation = _apply_conditions(scope.relation, select.args.get("where"), binder)
    binder, grouping = replace(binder, scope=scope.with_relation(relation)), None
    if select.args.get("group") or select.args.get("having") or find_aggregates(select):
        grouping = Grouping(select, _bind_aggregated_subqueries(select, binder))
        binder = Binder(scope.with_relation(grouping.relation), environment, (grouping.bind_grouped_node,))
        relation = _apply_conditions(grouping.relation, select.args.get("having"), _add_aliases(binder, select))
    clauses = [*select.expressions, *filter(None, [select.args.get("qualify")])]
    if windows := [node for clause in clauses for node in find_outermost(clause, lambda n: isinstance(n, exp.Window))]:
        relation, values = bind_windows(windows, select.args.get("windows") or (), binder, relation)
        binder = replace(binder, interceptors=(lambda node: values.get(id(node)), *binder.interceptors))
    subqueries = SubqueryPlanner(relation, binder, plan_query)
    outputs = _name_outputs(
        pair for item in select.expressions for pair in _bind_item(item, subqueries.binder, grouping)
    )
    relation = subqueries.relation
    alias_binder = replace(binder, interceptors=(partial(_bind_alias, outputs), *binder.interceptors))
    relation = _apply_conditions(relation, select.args.get("qualify"), alias_binder)
    if distinct := select.args.get("distinct"):
        check_clauses(distinct)
        relation = _remove_duplicates(Select(inputs=(relation,), outputs=outputs))
        items, outputs = dict(zip((item.unalias() for item in select.expressions), outputs)), relation.get_columns()
        has_star = any(item.is_star for item in select.expressions)
        interceptors = () if has_star else (lambda node: outputs.get(items.get(node, "")),)
        alias_binder = Binder(build_scope(relation), environment, interceptors)
    return _apply_limit(select, relation, outputs, alias_binder)


def _bind_aggregated_subqueries(select: exp.Expr, binder: Binder) -> Binder:
    """Return a binder whose relation has been joined with the subqueries in the arguments of aggregates."""
    subqueries, values = SubqueryPlanner(binder.scope.relation, binder, plan_query), dict[int, Value]()
    for aggregate in find_aggregates(select):
        for node in find_outermost(aggregate, is_subquery):
            values[id(node)] = subqueries.binder.bind(node)
    scope = binder.scope.with_relation(subqueries.relation)
    return replace(binder, scope=scope, interceptors=(lambda node: values.get(id(node)),))


def _add_aliases(binder: Binder, select: exp.Expr) -> Binder:
    """Return a binder in which an alias of `select` stands for its expression, unless a column has that name."""
    items = {item.alias: item.this for item in select.expressions if isinstance(item, exp.Alias)}

    def bind_alias(node: exp.Expr) -> Value | None:
        is_alias = isinstance(node, exp.Column) and node.name in items and not binder.scope.find_column([node.name])
        return binder.bind(items[node.name]) if is_alias else None

    return replace(binder, interceptors=(bind_alias, *binder.interceptors))


def _bind_alias(outputs: dict[str, Value], node: exp.Expr) -> Value | None:
    return outputs.get(node.name) if isinstance(node, exp.Column) else None


def _apply_conditions(relation: Relation, clause: exp.Expr | None, binder: Binder) -> Relation:
    """Conditions without a subquery come first, so that they reach the joins and tables."""
    for conjunct in sorted(split_operands(clause.this), key=contains_subquery) if clause else ():
        subqueries = SubqueryPlanner(relation, binder, plan_query)
        if subqueries.apply_predicate(conjunct):
            relation = subqueries.relation
        else:
            condition = subqueries.binder.bind_condition(conjunct)
            relation = add_filter(subqueries.relation, condition)
    return relation


def _bind_item(item: exp.Expr, binder: Binder, grouping: Grouping | None) -> Iterator[tuple[str | None, Value]]:
    """Yield the name, if any, and the value of each column of a SELECT item."""
    star = item.expression if isinstance(item, exp.Dot) else item
    if not isinstance(star, exp.Star):
        yield item.alias or (get_path(item) or [""])[-1] or None, binder.bind(item.unalias())
        return
    check_clauses(star)
    path = get_path(item.this) if isinstance(item, exp.Dot) else [None]
    with locate_errors(item):
        if path is None or len(path) > 1 or (path[0] and all(c.table != path[0] for c in binder.scope.columns)):
            if not isinstance((row := binder.bind(item.this)).dtype, pl.Struct):
                raise SqlError(f"Only a table or a ROW has .*, and {row.text} is {format_type(row.dtype)}.")
            yield from ((name, call_function("FIELD", row, build_constant(name))) for name in row.dtype.to_schema())
            return
        for column in binder.scope.expand_star(path[0]):
            if (value := grouping.get_key(column.value) if grouping else column.value) is None:
                raise SqlError(f"* includes {column.name}, which is not in GROUP BY. Name the columns.")
            yield column.name, value


def _name_outputs(items: Iterable[tuple[str | None, Value]]) -> dict[str, Value]:
    """As in Flink, an unnamed column is EXPR$ and its index, and a repeated name gets a number."""
    outputs: dict[str, Value] = {}
    for index, (name, value) in enumerate(items):
        unique_name, number = name or f"EXPR${index}", 0
        while unique_name in outputs:
            unique_name, number = f"{name}{number}", number + 1
        outputs[unique_name] = value
    return outputs


def _remove_duplicates(relation: Relation) -> Relation:
    return Grouped(inputs=(relation,), keys=tuple(relation.schema), calls={})


def _apply_limit(query: exp.Expr, relation: Relation, outputs: dict[str, Value], binder: Binder) -> Relation:
    """Apply ORDER BY, LIMIT and OFFSET as a top-N, and then select `outputs`."""
    order, limit, offset = map(query.args.get, ("order", "limit", "offset"))

    def bind_sort_key(node: exp.Expr) -> Value:
        if node.is_int and not 1 <= int(node.name) <= len(outputs):
            raise SqlError(f"A position in ORDER BY must be from 1 to {len(outputs)}.", node)
        return list(outputs.values())[int(node.name) - 1] if node.is_int else binder.bind(node)

    order_by = bind_sort_values(order, bind_sort_key)
    if limit is None:
        if clause := order or offset:
            relation = sort_by_time(relation, [] if offset else order_by, clause)
        return Select(inputs=(relation,), outputs=outputs, offset=get_offset(query))
    # The limit of a correlated subquery applies for each row of the enclosing query.
    keys = [value for name, value in outputs.items() if name.startswith(EXPORT_PREFIX)]
    skipped_count = _bind_row_count(offset, binder) if offset else 0
    relation = ranked = build_ranking(relation, keys, order_by, "row_number", get_offset(limit))
    rank = ranked.get_column(ranked.column)
    relation = add_filter(
        relation, call_function("<=", rank, build_constant(skipped_count + _bind_row_count(limit, binder)))
    )
    if skipped_count:
        relation = add_filter(relation, call_function(">", rank, build_constant(skipped_count)))
    return Select(inputs=(relation,), outputs=outputs, offset=get_offset(query))


def _bind_row_count(clause: exp.Expr, binder: Binder) -> int:
    check_clauses(clause, "expression", "count", "direction", *["limit_options"] * isinstance(clause, exp.Fetch))
    if options := clause.args.get("limit_options"):
        check_clauses(options, "rows")
    node = clause.args.get("expression") or clause.args.get("count")
    if type(count := binder.bind(node).constant if node else 1) is not int or count < 0:
        raise SqlError("A number of rows must be a constant integer that is not negative.", clause)
    return count


def _plan_values(values: exp.Expr, environment: Environment) -> Relation:
    binder = Binder(Scope(Relation(), ()), environment)
    rows = [[binder.bind(node) for node in row.expressions] for row in values.expressions]
    rows = [_unpack_row(row[0]) if len(row) == 1 and isinstance(row[0].dtype, pl.Struct) else row for row in rows]
    if len(set(map(len, rows))) != 1:
        raise SqlError("All rows of VALUES must have the same number of values.")
    columns = {
        f"EXPR${index}": pl.concat(pl.select(value.expression.alias("")).to_series() for value in unify_values(column))
        for index, column in enumerate(zip(*rows))
    }
    return Constants(rows=pl.DataFrame(columns))


def _unpack_row(row: Value) -> list[Value]:
    return [call_function("FIELD", row, build_constant(field.name)) for field in row.dtype.fields]  # type: ignore[attr-defined]


def _plan_set_operation(query: exp.SetOperation, environment: Environment) -> Relation:
    sides = [plan_query(side, environment) for side in (query.this, query.expression)]
    with locate_errors(query.expression):
        if len(sides[0].schema) != len(sides[1].schema):
            counts = " and ".join(str(len(side.schema)) for side in sides)
            raise SqlError(f"The two sides of {query.key.upper()} must have equally many columns, not {counts}.")
        dtypes = [find_common_type(pair) for pair in zip(*(side.schema.values() for side in sides))]
        if any(map(is_unknown, dtypes)):
            raise SqlError(f"{query.key.upper()} needs column types that are known before the job runs. CAST them.")
        outputs = [dict(zip(sides[0].schema, map(cast_value, side.get_columns().values(), dtypes))) for side in sides]
        if isinstance(query, exp.Union):
            union = UnionAll(inputs=tuple(Select(inputs=(side,), outputs=each) for side, each in zip(sides, outputs)))
            return _remove_duplicates(union) if query.args.get("distinct") else union
        return _compare_row_counts(query, sides, outputs)


def _compare_row_counts(query: exp.Expr, sides: list[Relation], outputs: list[dict[str, Value]]) -> Relation:
    """Plan INTERSECT or EXCEPT, from how often each row is on each side."""
    branches = (
        Select(inputs=(side,), outputs=values | {"is left": build_constant(index == 0)})
        for index, (side, values) in enumerate(zip(sides, outputs))
    )
    collector = AggregateCollector(union := UnionAll(inputs=tuple(branches)))
    left_count = collector.bind_aggregate("COUNT", [], Modifiers(condition=union.get_column("is left")))
    right_count = call_function("-", collector.bind_aggregate("COUNT", [], Modifiers()), left_count)
    relation: Relation = Grouped(inputs=(collector.relation,), keys=tuple(outputs[0]), calls=collector.calls)
    if is_distinct := query.args.get("distinct"):
        left_count = call_function("SIGN", left_count)
    count = call_function("LEAST" if isinstance(query, exp.Intersect) else "-", left_count, right_count)
    relation = add_filter(relation, call_function(">", count, build_constant(0)))
    columns = {name: relation.get_column(name) for name in outputs[0]}
    if not is_distinct:
        repeated = Select(inputs=(relation,), outputs=columns | {"repetition of row": _REPEAT(count)})
        relation = Unnest(inputs=(repeated,), columns=("repetition of row",))
    return Select(inputs=(relation,), outputs=columns)
