"""SQL's aggregate functions, in terms of the built-in aggregates, which skip NULL and sum no values to 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.functions.arithmetic import divide_decimals
from tidegate.planner.sql.functions.json import enclose_members, serialize_member, serialize_pair
from tidegate.planner.sql.functions.logic import negate_condition
from tidegate.planner.sql.functions.registry import ANY, BOOLEAN, DOUBLE, NUMBER, TEXT, call_function, coerce_arguments
from tidegate.planner.sql.relations import AggregateCall, Relation, add_columns, find_event_time
from tidegate.planner.sql.types import MAX_PRECISION, format_type, is_unknown
from tidegate.planner.sql.values import Function, Value, build_column, build_constant
from tidegate.runtime.checked_arithmetic import apply_checked
from tidegate.runtime.windows import aggregates, statistics

_MOMENTS = {  # The aggregate, and its `ddof`.
    **dict.fromkeys(("STDDEV_SAMP", "STDDEV"), (statistics.StdDev, 1)),
    **dict.fromkeys(("VAR_SAMP", "VARIANCE"), (statistics.Variance, 1)),
    "STDDEV_POP": (statistics.StdDev, 0),
    "VAR_POP": (statistics.Variance, 0),
}
_PARAMETERS = {
    **dict.fromkeys(("COUNT", "MIN", "MAX", "FIRST_VALUE", "LAST_VALUE", "APPROX_COUNT_DISTINCT"), (ANY,)),
    **dict.fromkeys(("ARRAY_AGG", "COLLECT"), (ANY,)),
    **dict.fromkeys(("SUM", "AVG"), (NUMBER,)),
    **dict.fromkeys(("BOOL_AND", "BOOL_OR", "EVERY"), (BOOLEAN,)),
    **dict.fromkeys(_MOMENTS, (DOUBLE,)),
    "LISTAGG": (TEXT, TEXT),
    "PERCENTILE": (DOUBLE, DOUBLE),
    "JSON_ARRAYAGG": (BOOLEAN, ANY),
    "JSON_OBJECTAGG": (BOOLEAN, TEXT, ANY),
}
AGGREGATE_NAMES = tuple(_PARAMETERS)
RANKING_NAMES = "ROW_NUMBER", "RANK", "DENSE_RANK"
WINDOW_FUNCTION_NAMES = (*RANKING_NAMES, "LAG")
_BIGINT = pl.Int64()


class SortValue(NamedTuple):
    value: Value
    is_descending: bool = False
    has_nulls_last: bool = False


@dataclass(frozen=True)
class Modifiers:
    """The clauses of an aggregate call."""

    is_distinct: bool = False
    condition: Value | None = None  # FILTER.
    order_by: Sequence[SortValue] = ()
    ignores_nulls: bool = False


@dataclass
class AggregateCollector:
    """Collects the calls of one `Grouped` or `Over` relation, and adds their arguments to its input."""

    relation: Relation
    calls: dict[str, AggregateCall] = field(default_factory=dict)
    name_suffix: str = ""  # Distinguishes the results of several OVER clauses.

    def add_call(self, create: Callable[..., Any], argument: Value | None, dtype: pl.DataType, **options: Any) -> Value:
        """Return the result column of the aggregate `create(column, **options)`."""
        self.relation, columns = add_columns(self.relation, [argument] if argument else [])
        name = f"{create.__name__}({', '.join([*columns, *map(repr, options.values())])}){self.name_suffix}"
        self.calls[name] = AggregateCall(create(*columns, **options), dtype)
        return build_column(name, dtype)

    def bind_aggregate(self, name: str, arguments: Sequence[Value], modifiers: Modifiers) -> Value:
        """Return the SQL aggregate as a value over result columns. COUNT(*) has no `arguments`."""
        is_distinct, condition = modifiers.is_distinct, modifiers.condition
        if name == "COUNT" and len(arguments) != 1:
            if not arguments and condition is None:
                return self.add_call(aggregates.Count, None, _BIGINT)
            arguments = [_combine_arguments(arguments)]
        parameters = _PARAMETERS[name]
        argument, *options = coerce_arguments(name, parameters, len(parameters) - (name == "LISTAGG"), False, arguments)
        if name.startswith("JSON"):
            return self._bind_json(name, options, modifiers, keeps_nulls=argument.constant)
        if name == "ARRAY_AGG" and not modifiers.ignores_nulls:
            return self._collect_in_order(argument, modifiers)
        argument = _apply_condition(argument, condition)
        if argument.dtype == pl.Null:
            argument = cast_value(argument, pl.Int32())
        match name:
            case "COUNT":
                return self.add_call(aggregates.CountDistinct if is_distinct else aggregates.Count, argument, _BIGINT)
            case "APPROX_COUNT_DISTINCT":
                return self.add_call(statistics.ApproxCountDistinct, argument, _BIGINT)
            case "MIN" | "MAX" | "BOOL_AND" | "BOOL_OR" | "EVERY":
                if argument.dtype.is_nested():
                    raise SqlError(f"{name} cannot compare values of the type {format_type(argument.dtype)}.")
                extremum = aggregates.Max if name in ("MAX", "BOOL_OR") else aggregates.Min
                return self.add_call(extremum, argument, argument.dtype)
            case "SUM" | "AVG":
                return self._bind_sum(name, argument, is_distinct)
            case "ARRAY_AGG" | "LISTAGG":
                is_present = negate_condition(call_function("IS NULL", argument))
                values = self._collect_in_order(argument, replace(modifiers, condition=is_present))
                separator = options[0].get_constant("The separator") if options else ","
                return values if name == "ARRAY_AGG" else call_function("ARRAY_JOIN", values, build_constant(separator))
            case "COLLECT":
                return _COUNT_ELEMENTS(self._collect_values(argument, is_distinct))
        if is_distinct:
            raise SqlError(f"{name} does not support DISTINCT. Apply it to a SELECT DISTINCT subquery.")
        if name == "PERCENTILE":
            return self.add_call(aggregates.Quantile, argument, pl.Float64(), q=options[0].get_constant("The fraction"))
        if name in _MOMENTS:
            moment, ddof = _MOMENTS[name]
            return self.add_call(moment, argument, pl.Float64(), ddof=ddof)
        if not self.relation.is_append:
            raise SqlError(f"{name} needs an order, which a table whose rows change lacks. Use MIN, MAX or a top-N.")
        return self.add_call(aggregates.First if name == "FIRST_VALUE" else aggregates.Last, argument, argument.dtype)

    def _collect_values(self, argument: Value, is_distinct: bool) -> Value:
        if is_unknown(argument.dtype):
            raise SqlError("The type of this aggregate's argument is unknown before the job runs. CAST it.")
        values = self.add_call(aggregates.List, argument, pl.List(argument.dtype))
        return call_function("ARRAY_DISTINCT", values) if is_distinct else values

    def _collect_in_order(self, argument: Value, modifiers: Modifiers) -> Value:
        """Return an array that is NULL if it is empty. A changelog has no order of its own, so values are sorted."""
        time = (find_event_time(self.relation) or call_function("ARRIVAL TIME")) if self.relation.is_append else None
        order_by = [*(modifiers.order_by or ([SortValue(time)] if time else ())), SortValue(argument)]
        row = call_function("ROW", *(key.value for key in order_by))
        rows = self._collect_values(_apply_condition(row, modifiers.condition), is_distinct=False)
        directions = [(key.is_descending, key.has_nulls_last) for key in order_by]
        values = Function(f"SORT {directions}", partial(_sort_last_field, directions))(rows)
        return call_function("ARRAY_DISTINCT", values) if modifiers.is_distinct else values

    def _bind_json(self, name: str, arguments: Sequence[Value], modifiers: Modifiers, *, keeps_nulls: bool) -> Value:
        if name == "JSON_ARRAYAGG":
            brackets, member = "[]", serialize_member(*arguments, keeps_nulls=keeps_nulls)
        else:
            brackets, member = "{}", serialize_pair(*arguments, keeps_nulls=keeps_nulls)
            modifiers = replace(modifiers, order_by=[SortValue(arguments[0])])
        return enclose_members(brackets, self.bind_aggregate("LISTAGG", [member], modifiers))

    def _bind_sum(self, name: str, argument: Value, is_distinct: bool) -> Value:
        dtype: Any = argument.dtype
        if name == "AVG" and is_unknown(dtype):
            raise SqlError("AVG truncates only integers, and this type is unknown before the job runs. CAST it.")
        sum_type = pl.Decimal(MAX_PRECISION, dtype.scale) if dtype.is_decimal() else dtype
        sum_type = _BIGINT if dtype.is_integer() else pl.Float64() if dtype.is_float() else sum_type
        argument = cast_value(argument, sum_type)
        if is_distinct:
            values = self._collect_values(argument, is_distinct=True)
            total, count = _SUM_ELEMENTS(values), call_function("CARDINALITY", values)
        else:
            total = self.add_call(aggregates.Sum, argument, sum_type)
            count = self.add_call(aggregates.Count, argument, _BIGINT)
        if name == "SUM":
            return call_function("CASE", _is_positive(count), total, build_constant(None))
        return _AVERAGE(total, count) if dtype.is_decimal() else cast_value(_AVERAGE(total, count), dtype)


def _apply_condition(value: Value, condition: Value | None) -> Value:
    return value if condition is None else call_function("CASE", condition, value, build_constant(None))


def _sort_last_field(directions: Sequence[tuple[bool, bool]], rows: Value) -> pl.Expr:
    """`directions` has `descending` and `nulls_last` for each field of `rows`."""
    fields, (descending, nulls_last) = [pl.element().struct[i] for i in range(len(directions))], zip(*directions)
    values = rows.expression.list.eval(fields[-1].sort_by(fields, descending=descending, nulls_last=nulls_last))
    return pl.when(rows.expression.list.len() > 0).then(values)


def _count_elements(values: Value) -> pl.Expr:
    """A MULTISET is a map from each element to its count."""
    counts = pl.element().sort().rle()
    entries = pl.struct(key=counts.struct.field("value"), value=counts.struct.field("len").cast(pl.Int32))
    return values.expression.list.eval(entries).list.to_map()


def _is_positive(count: Value) -> Value:
    return call_function(">", count, build_constant(0, count.dtype))


def _combine_arguments(arguments: Sequence[Value]) -> Value:
    """Return one value that identifies the arguments of COUNT, and is NULL if any of them is."""
    if not arguments:
        return build_constant(True)
    texts = [cast_value(value, pl.String()) for value in arguments]
    separator = build_constant(":")
    parts = ((call_function("CHAR_LENGTH", text), separator, text) for text in texts)
    return call_function("CONCAT", *(value for part in parts for value in part))


def _build_average(total: Value, count: Value) -> pl.Expr:
    """As in Flink, the average of integers is an integer."""
    divisor = pl.when(count.expression > 0).then(count.expression)
    if isinstance(total.dtype, pl.Decimal):
        return divide_decimals(total, divisor, pl.Decimal(MAX_PRECISION, max(total.dtype.scale, 6)))
    if total.dtype.is_integer():
        return apply_checked("/", total.expression, divisor.cast(total.dtype), total.dtype)
    return total.expression / divisor


_AVERAGE = Function("AVERAGE", _build_average)
_SUM_ELEMENTS = Function("ARRAY_SUM", lambda values: values.expression.list.sum())
_COUNT_ELEMENTS = Function("MULTISET", _count_elements)
