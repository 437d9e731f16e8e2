"""The stream: a sequence of records, and the steps that can follow it."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import polars as pl

from tidegate.api import tables, temporal
from tidegate.api.collection import collect_batches
from tidegate.api.event_time import TimeField, build_time_node
from tidegate.api.functions import is_async, reject_async, validate_function
from tidegate.api.process_step import ProcessLike, build_process_node
from tidegate.api.tables import AnyAggregate, KeySpec
from tidegate.planner.logical import LogicalEdge, LogicalNode
from tidegate.planner.nodes import connectors, stateless
from tidegate.planner.nodes.tables import ToChangelog
from tidegate.planner.properties import StreamProperties, merge_properties
from tidegate.planner.type_inference import infer_field_type
from tidegate.planner.validation import validate_fields
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.projection import Projection
from tidegate.runtime.rows import Row, to_frame, to_rows
from tidegate.runtime.sink import Sink
from tidegate.runtime.source import Source
from tidegate.runtime.tables.join_layout import JoinType
from tidegate.runtime.time.watermarks import WatermarkGenerator
from tidegate.runtime.time_representation import TimeUnit
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.assigners import WindowAssigner
from tidegate.runtime.windows.triggers import validate_integer

if TYPE_CHECKING:
    from tidegate.api.connected import BroadcastStream, ConnectedStreams
    from tidegate.api.job import Job
    from tidegate.api.joins import JoinedStreams
    from tidegate.api.keyed import KeyedStream
    from tidegate.api.windowed import WindowedStream


class Stream[T]:
    """Records of type T. Each method adds a step to the job and returns its output."""

    def __init__(self, job: Job, edges: tuple[LogicalEdge, ...]) -> None:
        self._job = job
        self._edges = edges  # More than one after a union.
        self._has_side_outputs = False
        self._late_output: SideOutput[Any] | None = None

    @property
    def _properties(self) -> StreamProperties:
        return merge_properties([edge.properties for edge in self._edges])

    def _replace_edges(self, **changes: Any) -> Stream[Any]:
        """Return this stream with `changes` to the fields of each `LogicalEdge`."""
        return Stream(self._job, tuple(replace(edge, **changes) for edge in self._edges))

    def _validate_other_input(self, other: object, method: str) -> None:
        if not isinstance(other, Stream):
            hint = " Call key_by on both streams or on neither." if hasattr(other, "_keys") else ""
            raise PlanError(f"{method} takes a stream, not {type(other).__name__}.{hint}")
        if other._job is not self._job:
            raise PlanError(f"The streams of a {method} must belong to the same job.")

    def _add_node(self, node: LogicalNode) -> Stream[Any]:
        """Add `node` to this stream's job, and return its main output."""
        self._job._plan_builder.add_node(node)
        return Stream(self._job, (LogicalEdge(node),))

    def _copy_to_job(self, job: Job) -> Stream[T]:
        return Stream(job, self._edges)

    def _add_node_with_side_outputs(self, node: LogicalNode, late_output: SideOutput[Any] | None = None) -> Stream[Any]:
        output = self._add_node(node)
        output._has_side_outputs, output._late_output = True, late_output
        return output

    def name(self, name: str) -> Self:
        """Name the step that produced this stream. Its state is stored under that name, and status shows it."""
        self._job._plan_builder.rename_node(self._edges[0].node, name)
        return self

    @overload
    def map[U](
        self, function: Callable[[T], Coroutine[Any, Any, U]], *, concurrency: int = ..., timeout: Duration = ...
    ) -> Stream[U]: ...
    @overload
    def map[U](self, function: Callable[[T], U]) -> Stream[U]: ...
    def map(self, function: Any, *, concurrency: int | None = None, timeout: Duration | None = None) -> Stream[Any]:
        """Replace each record by the function's result.

        An `async def` function has up to `concurrency` (100) calls running in each worker, and each fails after
        `timeout` (30 s). Results keep their order.
        """
        if is_async(function):
            node = stateless.PythonAsyncMap(
                inputs=self._edges,
                function=function,
                concurrency=validate_integer(100 if concurrency is None else concurrency, "concurrency", minimum=1),
                timeout_ms=parse_duration_ms("30s" if timeout is None else timeout, "timeout", minimum=1),
            )
            return self._add_node(node)
        if concurrency is not None or timeout is not None:
            raise PlanError("concurrency and timeout are for `async def` functions.")
        return self._add_function_node(stateless.PythonMap, function)

    def _add_function_node(self, node_class: type[stateless.PythonFunctionNode], function: Any) -> Stream[Any]:
        validate_function(node_class.method, function)
        return self._add_node(node_class(inputs=self._edges, function=function))

    def flat_map[U](self, function: Callable[[T], Iterable[U] | None]) -> Stream[U]:
        """Replace each record by all that the function returns or yields."""
        return self._add_function_node(stateless.PythonFlatMap, function)

    def process[U](self, function: ProcessLike[T, U]) -> Stream[U]:
        """Run a process function, for its timestamps and side outputs. State and timers need `key_by` first."""
        return self._add_node_with_side_outputs(
            build_process_node([self._edges], "process", [function], is_keyed=False)
        )

    def get_side_output[U](self, side: SideOutput[U]) -> Stream[U]:
        """Return a side output of the process function or window that produced this stream."""
        if not self._has_side_outputs:
            raise PlanError("Only the direct result of a process function, a window or a join has side outputs.")
        if not isinstance(side, SideOutput):
            raise PlanError(f'get_side_output takes a tg.SideOutput("name"), not {side!r}.')
        return self._replace_edges(output_tag=side.late_output_tag if side == self._late_output else side.output_tag)

    def filter(self, condition: Callable[[T], object] | pl.Expr | str) -> Stream[T]:
        """Keep the records for which a function, an expression or a field is true."""
        predicate = Field(condition)
        reject_async("filter", condition)
        validate_fields([predicate], self._edges)
        return self._add_node(stateless.Filter(inputs=self._edges, predicate=predicate))

    def select(self, *columns: str | pl.Expr, **named: str | pl.Expr) -> Stream[Row]:
        """Keep only these columns and expressions, as Polars' `select` does."""
        return self._add_projection("select", columns, named)

    def with_columns(self, *columns: pl.Expr, **named: str | pl.Expr) -> Stream[Row]:
        """Add or replace columns, as Polars' `with_columns` does."""
        return self._add_projection("with_columns", columns, named)

    def _add_projection(
        self, method: Literal["select", "with_columns"], columns: Iterable[Any], named: dict[str, Any]
    ) -> Stream[Row]:
        specs = [*((None, spec) for spec in columns), *named.items()]
        if any(callable(spec) for _, spec in specs):
            raise PlanError(f"{method} takes column names and expressions. For a Python function, use map.")
        fields = ((alias, Field(spec if isinstance(spec, str | pl.Expr) else pl.lit(spec))) for alias, spec in specs)
        projection = Projection(method, tuple(fields))
        validate_fields(projection.fields, self._edges)
        return self._add_node(stateless.Project(inputs=self._edges, projection=projection))

    def map_batches(self, function: Callable[[pl.DataFrame], pl.DataFrame]) -> Stream[Row]:
        """Replace each batch, a Polars frame of any length. With event time, return one row for each, in order."""
        return self._add_function_node(stateless.PythonMapBatches, function)

    def lookup(
        self, table: Source[Any], *, on: str | Sequence[str], how: Literal["left", "inner"] = "left"
    ) -> Stream[Row]:
        """Add the columns of the row of a table that matches each record. Each worker holds the table in memory.

        A record that matches no row gets nulls or, with "inner", is dropped.
        """
        if not isinstance(table, Source) or not table.bounded:
            raise PlanError('lookup takes a bounded source, such as tg.CsvSource("users.csv").')
        if table.upsert_key:
            raise PlanError("lookup cannot take a source of changes. Read it with job.read, and use join(on=).")
        if how not in ("left", "inner"):
            raise PlanError(f'lookup\'s how is "left" or "inner", not {how!r}.')
        key_columns = (on,) if isinstance(on, str) else tuple(on)
        validate_fields(map(Field, key_columns), self._edges)
        return self._add_node(connectors.LookupJoin(inputs=self._edges, table=table, on=key_columns, how=how))

    def assign_time(
        self,
        time: TimeField,
        *,
        max_delay: Duration | None = None,
        watermarks: WatermarkGenerator | None = None,
        time_unit: TimeUnit | None = None,
        time_format: str | None = None,
        tz: str | None = None,
        idle_after: Duration | None = None,
        advance_when_idle: Duration | None = None,
        max_jump: Duration = "30d",
    ) -> Stream[T]:
        """Give records their event time, before any shuffle or union.

        `time` is a field, `tg.SourceTime()` or `tg.Ingestion()`. Numbers in it are in `time_unit`, text follows
        `time_format` if it is ambiguous, and times without a zone are in `tz`. The watermark trails each split's
        latest time by `max_delay`, or comes from `watermarks`. A bounded source with neither has no late records.
        A split of an unbounded source becomes idle once it has been caught up for `idle_after` (10 s). Once all
        have been for `advance_when_idle`, the watermark advances with the clock. A lone timestamp more than an hour
        past all earlier ones does not advance the watermark. Past `max_jump`, only 16 in a row do.
        """
        options = (max_delay, watermarks, time_unit, time_format, tz, idle_after, advance_when_idle, max_jump)
        return self._add_node(build_time_node(self._edges, time, *options))

    def key_by(self, field: FieldLike, *more: FieldLike) -> KeyedStream[T]:
        """Group records by a field, or by a tuple of several. All records of a key go to one subtask."""
        return self._add_key_by(tuple(Field(spec) for spec in (field, *more)))

    def _add_key_by(self, keys: tuple[Field, ...]) -> KeyedStream[T]:
        from tidegate.api.keyed import KeyedStream

        validate_fields(keys, self._edges)
        for key in keys:
            if (key_type := infer_field_type(key, self._properties.schema)).is_nested():
                raise PlanError(f'The key {key} holds {key_type}. Give its parts instead, as in key_by("a", "b.c").')
        output = self._add_node(stateless.KeyBy(inputs=self._edges, keys=keys))
        return KeyedStream(output._replace_edges(routing="hash"), keys)

    def window_all(self, assigner: WindowAssigner) -> WindowedStream[T]:
        """Put all records into windows together. They go to one subtask, under the key None."""
        return self._add_key_by(()).window(assigner)

    def count_window_all(self, size: int, slide: int | None = None) -> WindowedStream[T]:
        """The same as `KeyedStream.count_window`, over all records together."""
        return self._add_key_by(()).count_window(size, slide)

    def rebalance(self) -> Stream[T]:
        """Spread the records evenly over the subtasks."""
        return self._replace_edges(routing="rebalance")

    def union(self, *others: Stream[T]) -> Stream[T]:
        """Return the records of all the streams as one."""
        for other in others:
            self._validate_other_input(other, "union")
        return Stream(self._job, tuple(edge for stream in (self, *others) for edge in stream._edges))

    def broadcast(self) -> BroadcastStream[T]:
        """Send each record to every subtask of a step. Pass the result to another stream's `connect`."""
        from tidegate.api.connected import BroadcastStream

        return BroadcastStream(self._replace_edges(routing="broadcast"))

    def connect[U](self, other: Stream[U] | BroadcastStream[U]) -> ConnectedStreams[T, U]:
        """Feed two streams, which may differ in type, into one step."""
        from tidegate.api.connected import connect_streams

        return connect_streams(self, other)

    def upsert(
        self, key: KeySpec, *, deleted: FieldLike | None = None, state_ttl: Duration | None = None
    ) -> Stream[Row]:
        """Return a table that has the latest record of each key. A record for which `deleted` is true removes it."""
        return tables.add_upsert(self, key, deleted, state_ttl)

    def aggregate(self, **aggregates: AnyAggregate) -> Stream[Row]:
        """Return a table with one row: the current aggregates of all records."""
        return tables.add_group_aggregate(self._add_key_by(()), aggregates)

    def to_changelog(self) -> Stream[Row]:
        """Append each change of a table as a record, with "insert" or "delete" in a new column `op`."""
        return self._add_node(ToChangelog(inputs=self._edges))

    @overload
    def join[U](self, other: Stream[U]) -> JoinedStreams[T, U]: ...
    @overload
    def join(
        self,
        other: Stream[Any],
        on: KeySpec | None = ...,
        *,
        how: JoinType = ...,
        left_on: KeySpec | None = ...,
        right_on: KeySpec | None = ...,
        between: tuple[Duration, Duration] | None = ...,
        window: WindowAssigner | None = ...,
        late: SideOutput[Any] | None = ...,
        suffix: str = ...,
        state_ttl: Duration | None = ...,
    ) -> Stream[Row]: ...
    def join(
        self,
        other: Stream[Any],
        on: KeySpec | None = None,
        *,
        how: JoinType = "inner",
        left_on: KeySpec | None = None,
        right_on: KeySpec | None = None,
        between: tuple[Duration, Duration] | None = None,
        window: WindowAssigner | None = None,
        late: SideOutput[Any] | None = None,
        suffix: str = "_right",
        state_ttl: Duration | None = None,
    ) -> Any:
        """Join all rows that have equal keys, and keep the result current. A null key matches nothing.

        The columns of `on` appear once, and any other right column with a left column's name gets `suffix`.
        `between` pairs only rows whose right event time minus the left is within its inclusive bounds, and `window`
        only those that share a window. Both append their results, and the watermark bounds their state.
        Without a key, start a window join: `join(b).where(key).equal_to(key).window(w).apply(f)`.
        """
        from tidegate.api.joins import JoinedStreams

        if between is not None or window is not None:
            if state_ttl is not None:
                raise PlanError("A join with between= or window= takes no state_ttl: the watermark bounds its state.")
            keys = tables.resolve_join_keys(on, left_on, right_on)
            return temporal.add_interval_join(self, other, keys, how, suffix, between, window, late)
        if late is not None:
            raise PlanError("Only a join with between= or window= has late records. Remove late=.")
        if on is None and left_on is None and right_on is None and how == "inner" and state_ttl is None:
            return JoinedStreams(self, other, "join")
        left_keys, right_keys, merged_columns = tables.resolve_join_keys(on, left_on, right_on)
        return tables.add_join(
            self, other, left_keys, right_keys, how, merged_columns=merged_columns, suffix=suffix, state_ttl=state_ttl
        )

    def join_asof(
        self,
        other: Stream[Any],
        by: KeySpec | None = None,
        *,
        how: Literal["inner", "left"] = "inner",
        left_by: KeySpec | None = None,
        right_by: KeySpec | None = None,
        suffix: str = "_right",
        late: SideOutput[Any] | None = None,
        state_ttl: Duration | None = None,
    ) -> Stream[Row]:
        """Add to each record the columns of the latest row of `other` with its key, at or before its event time."""
        if (left_by is None) != (right_by is None) or (by is not None and left_by is not None):
            raise PlanError('join_asof takes either by=, or both left_by= and right_by=, as in by="currency".')
        keys = tables.resolve_join_keys(() if by is None and left_by is None else by, left_by, right_by)
        return temporal.add_asof_join(self, other, keys, how, suffix, late, state_ttl)

    def top(self, n: int, *, by: KeySpec, **options: Any) -> Stream[Row]:
        """The same as `KeyedStream.top`, over all rows together."""
        return self._add_key_by(()).top(n, by=by, **options)

    def co_group[U](self, other: Stream[U]) -> JoinedStreams[T, U]:
        """As `join`, but the function gets both inputs' records as two lists, of which one may be empty."""
        from tidegate.api.joins import JoinedStreams

        return JoinedStreams(self, other, "co_group")

    def write(self, sink: Sink[Any], *, name: str | None = None) -> None:
        """Write every record to a sink. A changelog needs a sink with a key, in which it upserts and deletes rows."""
        if not isinstance(sink, Sink):
            raise PlanError(f'write takes a sink, such as tg.CsvSink("out"), not {sink!r}.')
        if self._properties.has_weights and (sink.accepts_weights or sink.changelog_key is not None):
            changes = self if sink.changelog_key is None else tables.add_net_changes(self, sink.changelog_key)
            output = self._add_node(connectors.ChangelogSink(inputs=changes._edges, sink=sink))
        else:
            output = self._add_node(connectors.Sink(inputs=self._edges, sink=sink))
        if name:
            output.name(name)

    def print(self, prefix: str = "") -> None:
        """Print each record immediately, or each change with its `op`. After a restart, some may be printed again."""
        has_weights = self._properties.has_weights
        records = self._add_node(ToChangelog(inputs=self._edges, is_printed=True)) if has_weights else self
        self._add_node(connectors.Print(inputs=records._edges, prefix=prefix))

    def collect(self, *, inline: bool = False, limit: int | None = None, timeout: Duration | None = None) -> list[T]:
        """Run the steps that this stream needs, and return its records, each exactly once. No sink is written.

        For a changelog, return the rows of the final table.
        The run ends early when it has `limit` records or after `timeout`, which samples an unbounded source.
        """
        batches = collect_batches(self, inline, limit, timeout)
        return [record for batch in batches for record in to_rows(batch)][:limit]

    def collect_frame(
        self, *, inline: bool = False, limit: int | None = None, timeout: Duration | None = None
    ) -> pl.DataFrame:
        """Like `collect`, but return a Polars frame."""
        if not (batches := collect_batches(self, inline, limit, timeout)):
            return pl.DataFrame(schema=self._properties.schema)
        return concat_frames([to_frame(batch) for batch in batches])[:limit]
