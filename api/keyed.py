"""A stream whose records are grouped by key."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from tidegate.api.aggregations import Reducer, Reducible
from tidegate.api.connected import BroadcastStream, ConnectedStreams, connect_streams
from tidegate.api.functions import validate_function
from tidegate.api.process_step import ProcessLike, build_process_node
from tidegate.api.stream import Stream
from tidegate.api.tables import AnyAggregate, KeySpec, add_group_aggregate
from tidegate.api.temporal import RollingStream, add_deduplicate, add_top
from tidegate.api.windowed import WindowedStream
from tidegate.planner.nodes.stateful import Distinct, RollingAggregate
from tidegate.planner.type_inference import infer_field_type
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.process.operator import CallStyle
from tidegate.runtime.rows import Row
from tidegate.runtime.values.dtypes import are_comparable
from tidegate.runtime.windows.assigners import Global, WindowAssigner
from tidegate.runtime.windows.evictors import CountEvictor
from tidegate.runtime.windows.folds import Fold, ReduceFold
from tidegate.runtime.windows.triggers import CountTrigger, PurgingTrigger

if TYPE_CHECKING:
    from tidegate.api.joins import IntervalJoined


class KeyedStream[T](Reducible[T]):
    """All records of a key go to one subtask, so the steps here can keep state for each key."""

    def __init__(self, shuffled: Stream[T], keys: tuple[Field, ...]) -> None:
        self._shuffled = shuffled
        self._keys = keys

    def _infer_key_types(self) -> list[pl.DataType]:
        return [infer_field_type(key, self._shuffled._properties.schema) for key in self._keys]

    def _validate_key_types(self, other: KeyedStream[Any]) -> None:
        """Reject keys that can never be equal, because the step would silently match no records."""
        left_types, right_types = self._infer_key_types(), other._infer_key_types()
        # A single field of unknown type may hold a tuple of any length.
        if len(left_types) != len(right_types) and [pl.Null] not in (left_types, right_types):
            raise PlanError(
                f"The two streams' keys must have equally many parts, not {len(left_types)} and {len(right_types)}."
            )
        for left_key, right_key, left_type, right_type in zip(self._keys, other._keys, left_types, right_types):
            if not are_comparable(left_type, right_type):
                raise PlanError(
                    f"The key {left_key} holds {left_type} and the key {right_key} holds {right_type}, so no two would "
                    "be equal. Give both one type, with the source's `types=` or with tg.col(...).cast(...)."
                )

    def window(self, assigner: WindowAssigner) -> WindowedStream[T]:
        """Put each key's records into windows, such as `tg.Tumbling("1m")`."""
        return WindowedStream(self._shuffled, self._keys, assigner)

    def count_window(self, size: int, slide: int | None = None) -> WindowedStream[T]:
        """Fire for each `size` records of a key or, with `slide`, for the last `size` after each `slide` records.

        As in Flink, the records that remain at the end of input produce no result.
        """
        if slide is None:
            return self.window(Global()).trigger(PurgingTrigger(CountTrigger(size)))
        CountTrigger(size)  # Validates `size`: CountEvictor accepts 0.
        return self.window(Global()).trigger(CountTrigger(slide)).evictor(CountEvictor(size))

    def aggregate(self, *, state_ttl: Duration | None = None, **aggregates: AnyAggregate) -> Stream[Row]:
        """Return a table with one current row for each key: the key, and each named aggregate of its records."""
        return add_group_aggregate(self, aggregates, state_ttl)

    def rolling(
        self,
        size: Duration | None = None,
        *,
        rows: int | None = None,
        late: SideOutput[T] | None = None,
        state_ttl: Duration | None = None,
    ) -> RollingStream:
        """Give each record a frame of its key's records: those in `(t - size, t]`, the last `rows`, or all so far."""
        return RollingStream(self, size, rows, late, state_ttl)

    def top(
        self,
        n: int,
        *,
        by: KeySpec,
        descending: bool | Sequence[bool] = True,
        rank: str | None = None,
        window: WindowAssigner | None = None,
        late: SideOutput[T] | None = None,
        state_ttl: Duration | None = None,
    ) -> Stream[Row]:
        """Return a table of each key's `n` largest rows, numbered from 1 in the column `rank`. Nulls are last.

        With `window`, append the largest rows of each key and window, with its bounds, when it ends.
        """
        return add_top(self, n, by, descending, rank, window, late, state_ttl)

    def deduplicate(
        self,
        keep: Literal["first", "last"] = "first",
        *,
        late: SideOutput[T] | None = None,
        state_ttl: Duration | None = None,
    ) -> Stream[Row]:
        """Append each key's first row, or return a table of its last one, by event time if the stream has it."""
        return add_deduplicate(self, keep, late, state_ttl)

    def reduce(self, function: Reducer[T]) -> Stream[T]:
        """For each record, emit `function(the key's last result, record)`. A key's first record is its own result."""
        validate_function("reduce", function)
        return self._add_fold(ReduceFold(function))

    def _add_fold(self, fold: Fold) -> Stream[Any]:
        return self._shuffled._add_node(RollingAggregate(inputs=self._shuffled._edges, keys=self._keys, fold=fold))

    def _add_process(
        self, method: CallStyle, function: Any, in_order: bool = False, late_output: SideOutput[T] | None = None
    ) -> Stream[Any]:
        node = build_process_node(
            [self._shuffled._edges], method, [function], is_keyed=True, in_order=in_order, late_output=late_output
        )
        return self._shuffled._add_node_with_side_outputs(node, late_output)

    def process[U](
        self, function: ProcessLike[T, U], *, in_order: bool = False, late: SideOutput[T] | None = None
    ) -> Stream[U]:
        """Run a process function, with the key's state and timers.

        With `in_order`, records are buffered until the watermark passes them, so that the function receives a key's
        records and timers in event-time order. Those behind the watermark then go to `late`, or to dead letters.
        """
        return self._add_process("process", function, in_order, late)

    def map[U](self, function: Callable[[T], U]) -> Stream[U]:
        """As `Stream.map`, with the key's state."""
        return self._add_process("map", function)

    def flat_map[U](self, function: Callable[[T], Iterable[U] | None]) -> Stream[U]:
        """As `Stream.flat_map`, with the key's state."""
        return self._add_process("flat_map", function)

    def filter(self, function: Callable[[T], object]) -> Stream[T]:
        """As `Stream.filter`, with the key's state."""
        return self._add_process("filter", function)

    def distinct(self, *, within: Duration | None = None) -> Stream[T]:
        """Drop each record that lies less than `within` from one of its key that was kept.

        `within` is in event time if the stream has it, and otherwise in processing time. With no `within`, only a key's
        first record is kept, and every key stays in state permanently.
        """
        within_ms = None if within is None else parse_duration_ms(within, "within", minimum=1)
        return self._shuffled._add_node(Distinct(inputs=self._shuffled._edges, keys=self._keys, within_ms=within_ms))

    def connect[U](self, other: KeyedStream[U] | BroadcastStream[U]) -> ConnectedStreams[T, U]:
        """Feed two streams into one step, where equal keys share their state."""
        if isinstance(other, KeyedStream):
            self._validate_key_types(other)
        return connect_streams(self, other)

    def interval_join[U](self, other: KeyedStream[U]) -> IntervalJoined[T, U]:
        """Pair records with equal keys and nearby timestamps: `interval_join(b).between("-2s", "1s").process(f)`."""
        from tidegate.api.joins import IntervalJoined

        return IntervalJoined(self, other)
