"""GROUP BY, with grouping sets and windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.aggregate_functions import AGGREGATE_NAMES, AggregateCollector, Modifiers, SortValue
from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.relations import (
    WINDOW_COLUMNS,
    Grouped,
    Relation,
    Select,
    Unnest,
    Where,
    WindowDefinition,
    Windowed,
    add_columns,
    collect_value_columns,
)
from tidegate.planner.sql.syntax import check_clauses, find_outermost, get_call_name, get_path, strip_parentheses
from tidegate.planner.sql.values import Value, build_constant
from tidegate.planner.sql.window_functions import GROUP_WINDOW_NAMES, bind_group_window

MAX_GROUPING_SETS = 64
_SET_COLUMN = "grouping set"
_WINDOW_PROPERTIES = {"START": "window_start", "END": "window_end", "ROWTIME": "window_time", "PROCTIME": "window_time"}


def is_aggregate(node: exp.Expr) -> bool:
    """Return whether `node` is an aggregate call, with its FILTER if any, that has no OVER clause."""
    has_over = isinstance(node.parent, exp.Window) and node.arg_key == "this"
    call = node.this if isinstance(node, exp.Filter) else node
    return get_call_name(call) in AGGREGATE_NAMES and not has_over and not isinstance(node.parent, exp.Filter)


def find_aggregates(select: exp.Expr) -> list[exp.Expr]:
    clauses = [*select.expressions, *(select.args.get("windows") or ())]
    clauses += filter(None, map(select.args.get, ("having", "qualify", "order")))
    return [node for clause in clauses for node in find_outermost(clause, is_aggregate)]


def bind_aggregate(node: exp.Expr, binder: Binder, collector: AggregateCollector) -> Value:
    condition = binder.bind_condition(node.expression.this) if isinstance(node, exp.Filter) else None
    call = node.this if isinstance(node, exp.Filter) else node
    arguments = call.expressions
    if is_distinct := bool(arguments) and isinstance(arguments[0], exp.Distinct):
        arguments = arguments[0].expressions
    if call.name == "COUNT" and len(arguments) == 1 and not is_distinct:
        if isinstance(arguments[0], exp.Star | exp.Literal):
            check_clauses(arguments[0], "this", "is_string")
            arguments = []
    elif not arguments:
        raise SqlError(f"{call.name} needs an argument.", call)
    with locate_errors(call):
        order_by = bind_sort_values(call.args.get("order"), binder.bind)
        modifiers = Modifiers(is_distinct, condition, order_by, bool(call.args.get("ignore_nulls")))
        return collector.bind_aggregate(call.name, list(map(binder.bind, arguments)), modifiers)


def bind_sort_values(order: exp.Expr | None, bind_key: Callable[[exp.Expr], Value]) -> list[SortValue]:
    nodes = order.expressions if order else []
    for node in nodes:
        check_clauses(node, "this", "desc", "nulls_first")
    return [SortValue(bind_key(n.this), bool(n.args.get("desc")), not n.args.get("nulls_first")) for n in nodes]


class Grouping:
    """Builds the `relation` of an aggregating SELECT, and binds its keys and aggregates in the later clauses."""

    def __init__(self, select: exp.Expr, binder: Binder) -> None:
        self._binder = binder
        self._group_window: WindowDefinition | None = None
        self._key_sets = self._bind_key_sets(select)
        keys = list({key.text: key for key_set in self._key_sets for key in key_set}.values())
        collector = AggregateCollector(binder.scope.relation)
        self._aggregates = {id(node): bind_aggregate(node, binder, collector) for node in find_aggregates(select)}
        relation, names = add_columns(collector.relation, keys)
        self._key_names = {key.text: name for key, name in zip(keys, names)}
        if len(self._key_sets) > 1:
            relation, names = self._expand_sets(relation)
        calls = dict(sorted(collector.calls.items()))
        grouped = Grouped(inputs=(relation,), keys=tuple(names), calls=calls, offset=get_offset(select))
        self.relation = replace(grouped, window=self._group_window) if self._group_window else _merge_window(grouped)

    def _bind_key_sets(self, select: exp.Expr) -> list[list[Value]]:
        if (group := select.args.get("group")) is None:
            return [[]]
        check_clauses(group, "expressions", "grouping_sets", "cube", "rollup")
        key_sets: list[list[exp.Expr]] = [[]]
        for element in group.iter_expressions():
            if get_call_name(element) in GROUP_WINDOW_NAMES and self._group_window is None:
                self._group_window = bind_group_window(element, element.name, self._binder)
                continue
            key_sets = [first + second for first, second in product(key_sets, _iter_key_sets(element))]
            if len(key_sets) > MAX_GROUPING_SETS:
                raise SqlError(f"GROUP BY has more than the limit of {MAX_GROUPING_SETS} grouping sets.", element)
        return [[self._bind_key(node, select) for node in key_set] for key_set in key_sets]

    def _bind_key(self, node: exp.Expr, select: exp.Expr) -> Value:
        """A position or an alias refers to an item of SELECT."""
        if node.is_int:
            if not 1 <= int(node.name) <= len(select.expressions) or any(item.is_star for item in select.expressions):
                raise SqlError("This is not the position of an item of SELECT. Write the expression.", node)
            node = select.expressions[int(node.name) - 1].unalias()
        elif isinstance(node, exp.Column):
            with locate_errors(node):
                if self._binder.scope.find_column([node.name]) is None:
                    node = next((item.this for item in select.expressions if item.alias == node.name), node)
        return self._binder.bind(node)

    def _expand_sets(self, relation: Relation) -> tuple[Relation, list[str]]:
        """Repeat each row for each grouping set. A key that some set omits gets a copy that is NULL for that set.

        A union of one branch for each set would multiply the number of batches.
        """
        all_indices = build_constant(list(range(len(self._key_sets))), pl.List(pl.Int32))
        relation = Select(inputs=(relation,), outputs=relation.get_columns() | {_SET_COLUMN: all_indices})
        relation = Unnest(inputs=(relation,), columns=(_SET_COLUMN,))
        outputs = relation.get_columns()
        for text, name in self._key_names.items():
            indices = [index for index, keys in enumerate(self._key_sets) if any(key.text == text for key in keys)]
            if len(indices) < len(self._key_sets):
                is_grouped = call_function("IN", outputs[_SET_COLUMN], *map(build_constant, indices))
                self._key_names[text] = f"{name} or NULL"
                outputs[f"{name} or NULL"] = call_function("CASE", is_grouped, outputs[name], build_constant(None))
        return Select(inputs=(relation,), outputs=outputs), [*self._key_names.values(), _SET_COLUMN]

    def get_key(self, value: Value) -> Value | None:
        name = self._key_names.get(value.text)
        return None if name is None or value.is_constant else self.relation.get_column(name)

    def bind_grouped_node(self, node: exp.Expr) -> Value | None:
        if value := self._aggregates.get(id(node)):
            return value
        if (name := get_call_name(node) or "") in ("GROUPING", "GROUPING_ID"):
            return self._bind_grouping_bits(node.expressions)
        prefix, _, suffix = name.partition("_")
        if prefix in GROUP_WINDOW_NAMES and suffix in _WINDOW_PROPERTIES:
            if repr(bind_group_window(node, prefix, self._binder)) != repr(self._group_window):
                raise SqlError(f"{name} needs a call of {prefix} with the same arguments in GROUP BY.")
            return self.relation.get_column(_WINDOW_PROPERTIES[suffix])
        try:
            value = self._binder.bind(node)
        except SqlError:
            return None  # It contains an aggregate, or else binding its parts raises the error again.
        if (key := self.get_key(value)) is None and (path := get_path(node)):
            if isinstance(node, exp.Dot) and value.operator == "FIELD":
                return None
            raise SqlError(f"{'.'.join(path)} must be in GROUP BY, or inside an aggregate such as MAX({path[-1]}).")
        return key

    def _bind_grouping_bits(self, nodes: Sequence[exp.Expr]) -> Value:
        texts = [self._binder.bind(node).text for node in nodes]
        if not texts or not self._key_names.keys() >= set(texts):
            raise SqlError("The arguments of GROUPING must be keys of GROUP BY.")
        masks = [
            sum(all(key.text != text for key in keys) << bit for bit, text in enumerate(reversed(texts)))
            for keys in self._key_sets
        ]
        if len(masks) == 1:
            return build_constant(masks[0])
        index = call_function("+", self.relation.get_column(_SET_COLUMN), build_constant(1))
        return call_function("ITEM", build_constant(masks, pl.List(pl.Int64)), index)


def _list_members(node: exp.Expr) -> list[exp.Expr]:
    node = strip_parentheses(node)
    return list(node.expressions) if isinstance(node, exp.Tuple) else [node]


def _iter_key_sets(element: exp.Expr) -> Iterator[list[exp.Expr]]:
    if isinstance(element, exp.GroupingSets):
        for member in element.expressions:
            yield from _iter_key_sets(member)
    elif isinstance(element, exp.Rollup | exp.Cube):
        groups = list(map(_list_members, element.expressions))
        if not groups or (isinstance(element, exp.Cube) and 2 ** len(groups) > MAX_GROUPING_SETS):
            raise SqlError("Write ROLLUP (a, b) or CUBE (a, b). CUBE takes at most 6 keys.", element)
        for count in range(len(groups), -1, -1):
            for chosen in combinations(groups, count) if isinstance(element, exp.Cube) else [groups[:count]]:
                yield [node for group in chosen for node in group]
    else:
        yield _list_members(element)


def _merge_window(grouped: Grouped) -> Relation:
    """Aggregate in the window operator if `grouped` groups by a window table function's bounds.

    Rows are then not repeated for each of their windows.
    """
    if (removal := _remove_window(grouped.input)) is None:
        return grouped
    relation, window, bounds = removal
    has_bounds = {"window_start", "window_end"} <= {bounds.get(key) for key in grouped.keys}
    keys = tuple(key for key in grouped.keys if key not in bounds)
    if not has_bounds or any(call.columns & bounds.keys() for call in grouped.calls.values()):
        return grouped
    has_other_partitions = window.assigner.merging and set(keys) != set(window.partition_columns)
    if has_other_partitions or any(key in WINDOW_COLUMNS for key in keys):
        return grouped
    merged = replace(grouped, inputs=(relation,), keys=keys, window=window)
    return Select(
        inputs=(merged,), outputs={name: merged.get_column(bounds.get(name, name)) for name in grouped.schema}
    )


def _remove_window(relation: Relation) -> tuple[Relation, WindowDefinition, dict[str, str]] | None:
    """Return `relation` without its window table function, the window, and which columns were which bound."""
    if isinstance(relation, Windowed):
        return relation.input, relation.window, {name: name for name in WINDOW_COLUMNS}
    if not isinstance(relation, Select | Where) or (removal := _remove_window(relation.input)) is None:
        return None
    source, window, bounds = removal
    if isinstance(relation, Where):
        # A filter after SESSION does not split sessions, but one before it would.
        if window.assigner.merging or collect_value_columns(relation.conditions) & bounds.keys():
            return None
        return replace(relation, inputs=(source,)), window, bounds
    outputs = {name: value for name, value in relation.outputs.items() if value.column not in bounds}
    if collect_value_columns(outputs.values()) & bounds.keys():
        return None
    new_names = {value.column: name for name, value in outputs.items()}
    time_column = new_names.get(window.time_column, "time of the window")
    window = replace(window, partition_columns=tuple(new_names.get(name, "") for name in window.partition_columns))
    selected = Select(inputs=(source,), outputs=outputs | {time_column: source.get_column(window.time_column)})
    new_bounds = {name: bounds[value.column] for name, value in relation.outputs.items() if value.column in bounds}
    return selected, replace(window, time_column=time_column), new_bounds
