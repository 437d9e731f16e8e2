"""TUMBLE, HOP, CUMULATE and SESSION: as table functions, and in their older form in GROUP BY."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta

import polars as pl
from sqlglot import exp

from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.errors import SqlError, get_offset, locate_errors, suggest_name
from tidegate.planner.sql.relations import WINDOW_COLUMNS, Relation, WindowDefinition, Windowed
from tidegate.planner.sql.scope import Environment, Scope, ScopeColumn
from tidegate.planner.sql.syntax import get_call_name
from tidegate.planner.sql.types import TIMESTAMP
from tidegate.planner.sql.values import Value
from tidegate.runtime.windows import assigners

GROUP_WINDOW_NAMES = "TUMBLE", "HOP", "SESSION"
# The names of the intervals that follow DATA and TIMECOL. OFFSET is optional.
WINDOW_PARAMETERS = {
    "TUMBLE": ("SIZE", "OFFSET"),
    "HOP": ("SLIDE", "SIZE", "OFFSET"),
    "CUMULATE": ("STEP", "SIZE", "OFFSET"),
    "SESSION": ("GAP",),
}


def bind_window_table(call: exp.Expr, plan_table: Callable[[exp.Expr], Scope], environment: Environment) -> Scope:
    arguments = _name_arguments(call, call.name, ("DATA", "TIMECOL"))
    table, descriptor = arguments["DATA"], arguments["TIMECOL"]
    if not isinstance(table, exp.Table):
        raise SqlError(f"The first argument of {call.name} is a table, as in TABLE bids.", table)
    if get_call_name(descriptor) != "DESCRIPTOR" or len(descriptor.expressions) != 1:
        raise SqlError(f"The second argument of {call.name} names the time attribute: DESCRIPTOR(ts).", descriptor)
    scope = plan_table(table.this)
    binder = Binder(scope, environment)
    window = _bind_window(call.name, descriptor.expressions[0], arguments, binder)
    if partition := table.args.get("partition"):
        if call.name != "SESSION":
            raise SqlError("Only SESSION takes PARTITION BY. Put the keys in GROUP BY.", partition)
        window = replace(
            window, partition_columns=tuple(binder.bind(key).column or "" for key in partition.expressions)
        )
    if duplicates := [c.name for c in scope.columns if c.name in WINDOW_COLUMNS and not c.is_tentative]:
        raise SqlError(f"The table already has a column {duplicates[0]!r}. Rename it in a view or subquery.", table)
    relation = Windowed(inputs=(scope.relation,), window=window, offset=get_offset(call))
    columns = [column._replace(table=None) for column in scope.columns if column.name not in WINDOW_COLUMNS]
    return Scope(relation, (*columns, *(ScopeColumn(None, name, relation.get_column(name)) for name in WINDOW_COLUMNS)))


def bind_group_window(call: exp.Expr, name: str, binder: Binder) -> WindowDefinition:
    arguments = _name_arguments(call, name, ("TIMECOL",))
    return _bind_window(name, arguments["TIMECOL"], arguments, binder)


def _name_arguments(call: exp.Expr, function: str, leading_names: tuple[str, ...]) -> dict[str, exp.Expr]:
    names, arguments = (*leading_names, *WINDOW_PARAMETERS[function]), dict[str, exp.Expr]()
    for index, argument in enumerate(call.expressions):
        is_named = isinstance(argument, exp.Kwarg)
        name = argument.name.upper() if is_named else names[min(index, len(names) - 1)]
        if name not in names or name in arguments:
            raise SqlError(f"This argument does not fit {function}.{suggest_name(name, names, 'parameters')}", argument)
        arguments[name] = argument.expression if is_named else argument
    if missing := [name for name in names if name not in arguments and name != "OFFSET"]:
        raise SqlError(f"{function} lacks the argument {missing[0]}. Its parameters are: {', '.join(names)}.", call)
    return arguments


def bind_time_attribute(node: exp.Expr, binder: Binder, purpose: str) -> Value:
    relation = binder.scope.relation
    value = binder.bind(node)
    if relation.get_role_kind(value.column) not in ("event", "processing") and value.operator != "PROCTIME":
        raise SqlError(f"{purpose} needs a time attribute, and {value.text} is not one.{_suggest_time(relation)}", node)
    return value


def _suggest_time(relation: Relation) -> str:
    if names := [name for name, role in relation.time_roles.items() if role.kind in ("event", "processing")]:
        return f" Use {' or '.join(names)}."
    if not relation.is_append:
        return " A changing table, such as the result of a GROUP BY or a regular join, has none."
    return " Declare a WATERMARK or a PROCTIME() column, or give `time=` to job.read or --time to `tidegate sql`."


def bind_duration_ms(node: exp.Expr, binder: Binder) -> int:
    if not isinstance(duration := binder.bind(node).constant, timedelta):
        raise SqlError("This must be a constant interval of days or less, such as INTERVAL '10' SECOND.", node)
    return duration // timedelta(milliseconds=1)


def _bind_window(name: str, time_node: exp.Expr, arguments: Mapping[str, exp.Expr], binder: Binder) -> WindowDefinition:
    time, relation = bind_time_attribute(time_node, binder, name), binder.scope.relation
    if not relation.is_append:
        raise SqlError(f"{name} needs a table that only gains rows. Group by FLOOR(time TO unit) instead.", time_node)
    durations = {key: bind_duration_ms(arguments[key], binder) for key in WINDOW_PARAMETERS[name] if key in arguments}
    offset_ms = durations.pop("OFFSET", 0)
    if invalid := [key for key, duration in durations.items() if duration <= 0]:
        raise SqlError(f"The {invalid[0]} of a window must be positive.", arguments[invalid[0]])
    first, *_, last = [f"{duration}ms" for duration in durations.values()] * 2
    period_ms = durations.get("SLIDE") or durations.get("SIZE", 1)
    options = {"clock": "event" if relation.get_role_kind(time.column) == "event" else "processing"}
    with locate_errors(time_node):
        assigner: assigners.WindowAssigner
        if name == "SESSION":
            assigner = assigners.Session(first, **options)  # type: ignore[arg-type]
        else:
            create = {"TUMBLE": assigners.Tumbling, "HOP": assigners.Sliding, "CUMULATE": assigners.Cumulative}[name]
            sizes = [last] if name == "TUMBLE" else [last, first]
            assigner = create(*sizes, offset=f"{offset_ms % period_ms}ms", **options)
    is_event_timestamp = isinstance(time.dtype, pl.Datetime) and assigner.clock == "event"
    return WindowDefinition(assigner, time.column or "", time.dtype if is_event_timestamp else TIMESTAMP)
