"""OVER clauses: rolling aggregates, LAG and rankings."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.aggregate_functions import AGGREGATE_NAMES, RANKING_NAMES, AggregateCollector, SortValue
from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors, suggest_name
from tidegate.planner.sql.functions.logic import negate_condition
from tidegate.planner.sql.functions.registry import ANY, INTEGER, call_function, coerce_arguments
from tidegate.planner.sql.grouping import bind_aggregate, bind_sort_values
from tidegate.planner.sql.relations import AggregateCall, Ordering, Over, Ranked, Relation, add_columns
from tidegate.planner.sql.syntax import check_clauses, get_call_name
from tidegate.planner.sql.types import find_common_type
from tidegate.planner.sql.values import Value, build_constant
from tidegate.planner.sql.window_functions import bind_duration_ms, bind_time_attribute
from tidegate.runtime.temporal.specs import Lag
from tidegate.runtime.windows.aggregates import Count

type _Frame = tuple[Literal["range", "rows"], int | None]


def bind_windows(
    nodes: Sequence[exp.Expr], definitions: Sequence[exp.Expr], binder: Binder, relation: Relation
) -> tuple[Relation, dict[int, Value]]:
    """Return `relation` with the results of the OVER calls `nodes`, and the value of each by its `id`."""
    definitions_by_name = {definition.name: definition for definition in definitions}
    frame_calls: dict[str, list[tuple[exp.Expr, list[Value], Value, _Frame]]] = {}
    rankings, values = [], dict[int, Value]()
    for node in nodes:
        with locate_errors(node):
            clauses = _resolve_clauses(node, definitions_by_name)
            keys = list(map(binder.bind, clauses.get("partition_by", ())))
            if get_call_name(node.this) in RANKING_NAMES:
                rankings.append((node, keys, clauses))
            else:
                time, frame = _bind_order_time(clauses, binder), _bind_frame(node, clauses, binder)
                frame_calls.setdefault(f"{keys}, {time}, {frame}", []).append((node, keys, time, frame))
    for number, calls in enumerate(frame_calls.values(), 1):
        first_node, keys, time, (unit, size) = calls[0]
        relation, (time_column, *key_columns) = add_columns(relation, [time, *keys])
        collector = AggregateCollector(relation, name_suffix=f" over {number}")
        values |= {id(node): _bind_frame_call(node.this, binder, collector) for node, *_ in calls}
        if time_column not in relation.time_roles:
            raise SqlError("All OVER clauses of a SELECT must be ordered by the same time attribute.", first_node)
        relation = Over(
            inputs=(collector.relation,),
            keys=tuple(key_columns),
            time_column=time_column,
            unit=unit,
            size=size,
            calls=dict(sorted(collector.calls.items())),
            offset=get_offset(first_node),
        )
    for node, keys, clauses in rankings:  # Last, because a top-N has no time attribute.
        if node.this.expressions or "spec" in clauses or "order" not in clauses:
            raise SqlError(f"{node.this.name} takes ORDER BY, and no argument or frame.", node)
        order_by = bind_sort_values(clauses["order"], binder.bind)
        relation = build_ranking(relation, keys, order_by, node.this.name.lower(), get_offset(node))
        values[id(node)] = relation.get_column(relation.column)
    return relation, values


def build_ranking(
    relation: Relation,
    keys: Sequence[Value],
    order_by: Sequence[SortValue],
    ranking: Any,
    offset: int | None,
) -> Ranked:
    relation, columns = add_columns(relation, [*keys, *(key.value for key in order_by)])
    orderings = [Ordering(column, *key[1:]) for column, key in zip(columns[len(keys) :], order_by)]
    name = f"{ranking}()"
    while name in relation.schema:
        name += "'"
    partition = tuple(columns[: len(keys)])
    return Ranked(
        inputs=(relation,), keys=partition, order_by=tuple(orderings), ranking=ranking, column=name, offset=offset
    )


def sort_by_time(relation: Relation, order_by: Sequence[SortValue], clause: exp.Expr) -> Relation:
    """Apply ORDER BY without LIMIT. An OVER without keys emits all rows from one subtask, in the order of time."""
    match order_by:
        case [SortValue(time, is_descending=False)] if relation.get_role_kind(time.column) in ("event", "processing"):
            calls = {"Count() for ORDER BY": AggregateCall(Count(), pl.Int64())}
            return Over(inputs=(relation,), keys=(), time_column=str(time.column), unit="rows", size=1, calls=calls)
    message = "A stream has no final order, so ORDER BY and OFFSET need LIMIT, or only a time attribute, ascending."
    raise SqlError(message, clause)


def _resolve_clauses(node: exp.Expr, definitions: Mapping[str, exp.Expr]) -> dict[str, Any]:
    """Return the PARTITION BY, ORDER BY and frame of `node`, including those of the WINDOW that it names."""
    check_clauses(node, "this", "alias", "over", "partition_by", "order", "spec")
    clauses = {name: node.args[name] for name in ("partition_by", "order", "spec") if node.args.get(name)}
    if (base := node.args.get("alias")) is None:
        return clauses
    if base.name not in definitions:
        raise SqlError(f"There is no WINDOW {base.name!r}.{suggest_name(base.name, definitions, 'windows')}", base)
    others = {name: definition for name, definition in definitions.items() if name != base.name}
    base_clauses = _resolve_clauses(definitions[base.name], others)
    if clauses.keys() & base_clauses.keys():
        raise SqlError(f"This OVER repeats a clause of the WINDOW {base.name!r}. Remove one of the two.", base)
    return base_clauses | clauses


def _bind_order_time(clauses: Mapping[str, Any], binder: Binder) -> Value:
    orderings = clauses["order"].expressions if "order" in clauses else []
    if len(orderings) != 1 or orderings[0].args.get("desc"):
        raise SqlError("This OVER needs ORDER BY one time attribute, ascending. For a total, join with a GROUP BY.")
    return bind_time_attribute(orderings[0].this, binder, "ORDER BY in OVER")


def _bind_frame(node: exp.Expr, clauses: Mapping[str, Any], binder: Binder) -> _Frame:
    spec = clauses.get("spec")
    if get_call_name(node.this) == "LAG":
        if spec:
            raise SqlError("LAG takes no ROWS or RANGE frame. Remove it.")
        return "rows", None
    if spec is None:
        return "range", None
    check_clauses(spec, "kind", "start", "start_side", "end", "end_side")
    unit: Any = spec.text("kind").lower()
    start, is_preceding = spec.args["start"], spec.text("start_side").upper() == "PRECEDING"
    if spec.args.get("end") not in (None, "CURRENT ROW") or not (is_preceding or start == "CURRENT ROW"):
        raise SqlError("A frame must be BETWEEN ... PRECEDING AND CURRENT ROW.")
    if isinstance(start, str):
        return unit, None if start == "UNBOUNDED" else 1
    size = bind_duration_ms(start, binder) if unit == "range" else binder.bind(start).constant
    if not isinstance(size, int) or size < 0:
        raise SqlError("The size of a frame must be a constant that is not negative.", start)
    return unit, size + 1


def _bind_frame_call(call: exp.Expr, binder: Binder, collector: AggregateCollector) -> Value:
    name = get_call_name(call.this if isinstance(call, exp.Filter) else call)
    if name in AGGREGATE_NAMES:
        return bind_aggregate(call, binder, collector)
    if name == "LEAD":
        raise SqlError("LEAD is not supported, because later rows have not arrived. Use LAG on the later row.", call)
    if isinstance(call, exp.IgnoreNulls | exp.RespectNulls):
        raise SqlError("IGNORE NULLS and RESPECT NULLS are not supported here. LAST_VALUE skips NULL.", call)
    if get_call_name(call) != "LAG":
        names = [*AGGREGATE_NAMES, *RANKING_NAMES, "LAG"]
        raise SqlError(f"This function is not supported with OVER.{suggest_name(name or '', names, 'functions')}", call)
    with locate_errors(call):
        value, *options = coerce_arguments(
            "LAG", (ANY, INTEGER, ANY), 1, False, list(map(binder.bind, call.expressions))
        )
        if (offset := options[0].get_constant("The offset of LAG") if options else 1) < 0:
            raise SqlError("The offset of LAG must not be negative, because later rows have not arrived.")
        if offset == 0:
            return value
        result = collector.add_call(Lag, value, value.dtype, offset=offset)
        if len(options) < 2:
            return result
        # The default applies where no such row exists, and not where that row's value is NULL.
        marker = collector.add_call(Lag, build_constant(True), pl.Boolean(), offset=offset)
        default = cast_value(options[1], find_common_type([value.dtype, options[1].dtype]))
        return call_function("CASE", negate_condition(call_function("IS NULL", marker)), result, default)
