"""A keyed stream whose records are assigned to windows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self, overload

from tidegate.api.aggregations import Reducer, Reducible
from tidegate.api.functions import validate_function
from tidegate.api.stream import Stream
from tidegate.api.tables import AnyAggregate, list_result_key_names, prepare_aggregates
from tidegate.planner.nodes.windows import PythonWindow, WindowAggregate, WindowNode
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.process.states import StateScope
from tidegate.runtime.rows import Row
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.assigners import Window, WindowAssigner
from tidegate.runtime.windows.evictors import Evictor
from tidegate.runtime.windows.folds import Fold, InitialValueFold, ReduceFold, TopNFold, UserAggregateFold
from tidegate.runtime.windows.functions import WindowContext, WindowFunction
from tidegate.runtime.windows.general.operator import WindowOperatorSpec
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.runtime.windows.triggers import Trigger, validate_integer

type ProcessWindow[In, Out] = Callable[[Any, WindowContext, list[In]], Iterable[Out] | None]


class WindowBuilder[T]:
    """Collects a window's trigger, evictor and handling of late records. As in Flink, each method mutates it."""

    def __init__(self, shuffled: Stream[T], keys: tuple[Field, ...], assigner: WindowAssigner) -> None:
        if not isinstance(assigner, WindowAssigner):
            raise PlanError(f'window takes an assigner, such as tg.Tumbling("1m"), not {assigner!r}.')
        if assigner.clock == "event":
            if shuffled._properties.has_weights:
                raise PlanError(
                    f"{assigner!r} needs event time, but its input is a changelog, which has none. Add the window's "
                    "start as a column, and call key_by(...).aggregate(...) with it and without a window."
                )
            if not (time_attribute := shuffled._properties.time_attribute):
                raise PlanError(
                    f"{assigner!r} needs event time. Give `time=` to read or call assign_time, "
                    'or use processing time with clock="processing".'
                )
            if time_attribute.is_end_of_time:
                raise PlanError(
                    f"{assigner!r} needs event time, and the results of count and global windows have none of their "
                    'own. Use processing time with clock="processing", or count in a process function.'
                )
        self._shuffled, self._keys = shuffled, keys
        self._spec = WindowSpec(assigner, list_result_key_names(keys))
        self._trigger: Trigger[Any] | None = None
        self._evictor: Evictor[Any] | None = None
        self._late_output: SideOutput[T] | None = None

    def trigger(self, trigger: Trigger[T]) -> Self:
        """Replace the default trigger, which fires at the window's end."""
        assigner = self._spec.assigner
        if not isinstance(trigger, Trigger):
            raise PlanError(f"trigger takes a tg.Trigger, such as tg.CountTrigger(5), not {trigger!r}.")
        if assigner.merging and not trigger.can_merge:
            raise PlanError(f"The windows of {assigner!r} merge, but {trigger!r} has no on_merge method.")
        self._trigger = trigger
        return self

    def evictor(self, evictor: Evictor[T]) -> Self:
        """Remove some records each time that a window fires."""
        if not isinstance(evictor, Evictor):
            raise PlanError(f"evictor takes a tg.Evictor, such as tg.CountEvictor(5), not {evictor!r}.")
        self._evictor = evictor
        return self

    def allowed_lateness(self, lateness: Duration) -> Self:
        """Keep a window this long after it fires. Each record that arrives in that time fires it again."""
        self._spec = replace(self._spec, lateness=parse_duration_ms(lateness, "allowed_lateness"))
        return self

    def side_output_late_data(self, side: SideOutput[T]) -> Self:
        """Send late records to a side output of the result, and not to dead letters."""
        if not isinstance(side, SideOutput):
            raise PlanError(f'side_output_late_data takes a tg.SideOutput("late"), not {side!r}.')
        self._late_output = side
        return self

    def drop_late_data(self) -> Self:
        """Count late records and discard them."""
        self._spec = replace(self._spec, on_late="drop")
        return self

    def _validate_state(self, fold: Fold, function: WindowFunction) -> None:
        """Raise `PlanError` if the trigger, the evictor, `fold` or `function` has an invalid state declaration."""
        spec = WindowOperatorSpec(self._spec, self._trigger, self._evictor, fold, function)
        spec.bind_functions(StateBinder(merging=self._spec.assigner.merging), StateScope(), StateScope())

    def _add_window(self, node_class: type[WindowNode], **node_fields: Any) -> Stream[Any]:
        node = node_class(
            inputs=self._shuffled._edges,
            keys=self._keys,
            spec=self._spec,
            trigger=self._trigger,
            evictor=self._evictor,
            **node_fields,
        )
        return self._shuffled._add_node_with_side_outputs(node, self._late_output)


class WindowedStream[T](WindowBuilder[T], Reducible[T]):
    """Choose what each window emits. Only `process` and `apply` store the records: the others store one accumulator.

    Where a method takes a `window_function`, it is called as in `process`, with a list of the one result.
    """

    def _add_fold(self, fold: Fold, window_function: Any = None) -> Stream[Any]:
        if window_function is None:
            return self._add_python_window(fold, WindowFunction())
        validate_function("window_function", window_function)
        return self._add_python_window(fold, WindowFunction("process", window_function))

    def _add_python_window(self, fold: Fold, function: WindowFunction) -> Stream[Any]:
        self._validate_state(fold, function)
        return self._add_window(PythonWindow, fold=fold, function=function)

    @property
    def _merges_accumulators(self) -> bool:
        return self._spec.assigner.merging and self._evictor is None

    @overload
    def aggregate(self, /, **aggregates: AnyAggregate) -> Stream[Row]: ...
    @overload
    def aggregate[U](self, function: AggregateFunction[T, Any, U], /) -> Stream[U]: ...
    @overload
    def aggregate[U, V](
        self, function: AggregateFunction[T, Any, U], window_function: ProcessWindow[U, V], /
    ) -> Stream[V]: ...
    def aggregate(
        self, function: Any = None, window_function: Any = None, /, **aggregates: AnyAggregate
    ) -> Stream[Any]:
        """Emit a row of the key, the window's bounds and each named aggregate, or run a `tg.AggregateFunction`."""
        if (
            function is None
            and aggregates
            and all(isinstance(each, Aggregate | AggregateFunction) for each in aggregates.values())
        ):
            return self._add_named_aggregates(aggregates)
        if aggregates or not isinstance(function, AggregateFunction):
            raise PlanError(
                'aggregate takes named built-ins, as in aggregate(total=tg.Sum("price")), or one tg.AggregateFunction.'
            )
        self._validate_merge_method(function)
        return self._add_fold(UserAggregateFold(function), window_function)

    def _validate_merge_method(self, function: AnyAggregate) -> None:
        if self._merges_accumulators and getattr(type(function), "merge", None) is AggregateFunction.merge:
            raise PlanError(f"These windows merge, so {type(function).__name__} needs a merge method.")

    def _add_named_aggregates(self, named: dict[str, AnyAggregate]) -> Stream[Row]:
        aggregates = prepare_aggregates(self._shuffled, named, self._spec.list_result_columns(list(named)))
        for function in named.values():
            self._validate_merge_method(function)
        self._validate_state(Fold(), WindowFunction())
        return self._add_window(WindowAggregate, aggregates=aggregates)

    @overload
    def reduce(self, function: Reducer[T]) -> Stream[T]: ...
    @overload
    def reduce[U](self, function: Reducer[T], window_function: ProcessWindow[T, U]) -> Stream[U]: ...
    def reduce(self, function: Reducer[T], window_function: Any = None) -> Stream[Any]:
        """Combine the window's records two at a time."""
        validate_function("reduce", function)
        return self._add_fold(ReduceFold(function), window_function)

    @overload
    def fold[U](self, initial: U, function: Callable[[U, T], U]) -> Stream[U]: ...
    @overload
    def fold[U, V](
        self, initial: U, function: Callable[[U, T], U], window_function: ProcessWindow[U, V]
    ) -> Stream[V]: ...
    def fold(self, initial: Any, function: Any, window_function: Any = None) -> Stream[Any]:
        """Start each window with a copy of `initial`, and replace that by `function(value, record)` for each record."""
        validate_function("fold", function)
        if self._merges_accumulators:
            raise PlanError("These windows merge, and two folds cannot. Use reduce, or a tg.AggregateFunction.")
        return self._add_fold(InitialValueFold(initial, function), window_function)

    def process[U](self, function: ProcessWindow[T, U]) -> Stream[U]:
        """Emit what `function(key, ctx, records)` yields. It may have state per key and per window."""
        validate_function("process", function)
        return self._add_fold(Fold(), function)

    def apply[U](self, function: Callable[[Any, Window, list[T]], Iterable[U] | None]) -> Stream[U]:
        """Emit what `function(key, window, records)` yields."""
        validate_function("apply", function)
        return self._add_python_window(Fold(), WindowFunction("apply", function))

    def top(self, n: int, *, by: FieldLike) -> Stream[T]:
        """Emit the `n` records with the largest values, largest first. On a tie, those whose fields sort first."""
        return self._add_python_window(
            TopNFold(validate_integer(n, "top's n", minimum=1), self._build_field(by)), WindowFunction("each")
        )
