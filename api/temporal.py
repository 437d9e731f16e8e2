"""Validates the arguments of `rolling`, `top`, `deduplicate` and the time-based joins, and builds their nodes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from tidegate.api.tables import KeySpec, build_keys, parse_state_ttl, prepare_aggregates, shuffle_join_inputs
from tidegate.planner.logical import LogicalNode
from tidegate.planner.nodes.tables import Upsert
from tidegate.planner.nodes.temporal import AsOfJoin, ColumnarIntervalJoin, Deduplicate, OverAggregate, TopN
from tidegate.planner.type_inference import infer_field_type
from tidegate.planner.validation import validate_fields
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.rows import Row
from tidegate.runtime.tables.join_layout import JoinType
from tidegate.runtime.temporal.specs import Frame, Lag, SortKey
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.assigners import Sliding, WindowAssigner
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.runtime.windows.triggers import validate_integer

if TYPE_CHECKING:
    from tidegate.api.keyed import KeyedStream
    from tidegate.api.stream import Stream

type LateOutput = SideOutput[Any] | None
type JoinKeys = tuple[tuple[Field, ...], tuple[Field, ...], tuple[str, ...]]  # See `resolve_join_keys`.


class RollingStream:
    """The frame of each record of a keyed stream."""

    def __init__(
        self,
        keyed: KeyedStream[Any],
        size: Duration | None,
        rows: int | None,
        late: LateOutput,
        state_ttl: Duration | None,
    ) -> None:
        if size is not None and rows is not None:
            raise PlanError('rolling takes a duration or a number of rows, as in rolling("10m") or rolling(rows=5).')
        if size is not None:
            _require_event_time(f"rolling({size!r})", keyed._shuffled)
            self._frame = Frame("range", parse_duration_ms(size, "rolling's size", minimum=1))
        else:
            self._frame = Frame("rows", None if rows is None else validate_integer(rows, "rows", minimum=1))
        self._keyed, self._late_output, self._state_ttl_ms = keyed, late, parse_state_ttl(state_ttl)

    def aggregate(self, /, **aggregates: Aggregate | Lag) -> Stream[Row]:
        """Emit each record's columns and the named aggregates of its frame."""
        stream = self._keyed._shuffled
        if not aggregates or any(isinstance(each, AggregateFunction) for each in aggregates.values()):
            raise PlanError('After rolling, aggregate takes named built-ins, as in aggregate(total=tg.Sum("price")).')
        prepare_aggregates(stream, {name: each for name, each in aggregates.items() if not isinstance(each, Lag)}, [])
        validate_fields((each.field for each in aggregates.values() if isinstance(each, Lag)), stream._edges)
        _validate_new_columns(stream, aggregates)
        node = OverAggregate(
            inputs=stream._edges,
            keys=self._keyed._keys,
            frame=self._frame,
            aggregates=aggregates,
            state_ttl_ms=self._state_ttl_ms,
        )
        return _add_node(stream, node, self._late_output)


def add_top(
    keyed: KeyedStream[Any],
    n: int,
    by: KeySpec,
    descending: bool | Sequence[bool],
    rank: str | None,
    window: WindowAssigner | None,
    late: LateOutput,
    state_ttl: Duration | None,
) -> Stream[Row]:
    stream, fields = keyed._shuffled, build_keys(by)
    directions = list(descending) if isinstance(descending, list | tuple) else [descending] * len(fields)
    if not fields or len(directions) != len(fields) or not all(isinstance(each, bool) for each in directions):
        raise PlanError(f"top takes fields in by=, and one bool or one for each in descending=, not {descending!r}.")
    if rank is not None and not (isinstance(rank, str) and rank):
        raise PlanError(f'rank names the column for the row number, as in rank="position". It cannot be {rank!r}.')
    validate_fields(fields, stream._edges)
    _validate_new_columns(stream, [rank] if rank else [])
    node = TopN(
        inputs=stream._edges,
        keys=keyed._keys,
        n=validate_integer(n, "top's n", minimum=1),
        order_by=tuple(SortKey(field, bool(direction)) for field, direction in zip(fields, directions)),
        rank_column=rank,
        is_per_timestamp=window is not None,
        window=None if window is None else _build_window("top", window, stream),
        state_ttl_ms=parse_state_ttl(state_ttl),
    )
    return _add_node(stream, node, late)


def add_deduplicate(
    keyed: KeyedStream[Any], keep: Literal["first", "last"], late: LateOutput, state_ttl: Duration | None
) -> Stream[Row]:
    if keep not in ("first", "last"):
        raise PlanError(f'deduplicate\'s keep is "first" or "last", not {keep!r}.')
    stream = keyed._shuffled
    node = Deduplicate(
        inputs=stream._edges,
        keys=keyed._keys,
        keep=keep,
        uses_event_time=stream._properties.has_event_time,
        state_ttl_ms=parse_state_ttl(state_ttl),
    )
    return _add_node(stream, node, late)


def add_interval_join(
    left: Stream[Any],
    right: Stream[Any],
    keys: JoinKeys,
    how: JoinType,
    suffix: str,
    between: tuple[Duration, Duration] | None,
    window: WindowAssigner | None,
    late: LateOutput,
) -> Stream[Row]:
    if window is not None and between is not None:
        raise PlanError("A join takes between= or window=, not both.")
    if window is None and not (isinstance(between, tuple | list) and len(between) == 2):
        raise PlanError(f'between takes two bounds, as in between=("-1m", "5m"), not {between!r}.')
    inputs, left_keys, _ = shuffle_join_inputs(left, right, keys[0], keys[1], how, suffix)
    _require_event_time("A join with between= or window=", left, right)
    lower_ms, upper_ms = (
        parse_duration_ms(bound, "A bound of between", minimum=None) for bound in between or ("0s",) * 2
    )
    if lower_ms > upper_ms:
        raise PlanError(f"The lower bound of between={between!r} must not be above the upper one.")
    node = ColumnarIntervalJoin(
        inputs=inputs,
        keys=left_keys,
        how=how,
        shared_columns=keys[2],
        suffix=suffix,
        window=None if window is None else _build_window("join", window, left),
        lower_ms=lower_ms,
        upper_ms=upper_ms,
    )
    return _add_node(left, node, late)


def add_asof_join(
    left: Stream[Any],
    right: Stream[Any],
    keys: JoinKeys,
    how: Literal["inner", "left"],
    suffix: str,
    late: LateOutput,
    state_ttl: Duration | None,
) -> Stream[Row]:
    left._validate_other_input(right, "join_asof")
    if how not in ("inner", "left"):
        raise PlanError(f'join_asof\'s how is "inner" or "left", not {how!r}.')
    versions, deleted = _find_versions(right, keys[1])
    _require_event_time("join_asof", left, versions)
    inputs, left_keys, _ = shuffle_join_inputs(left, versions, keys[0], keys[1], how, suffix)
    node = AsOfJoin(
        inputs=inputs,
        keys=left_keys,
        how=how,
        shared_columns=keys[2],
        suffix=suffix,
        deleted=deleted,
        state_ttl_ms=parse_state_ttl(state_ttl),
    )
    return _add_node(left, node, late)


def _find_versions(stream: Stream[Any], keys: tuple[Field, ...]) -> tuple[Stream[Any], Field | None]:
    """Return the records that a table was built from, because its changelog merges versions and has no event time."""
    if not stream._properties.has_weights:
        return stream, None
    node = stream._edges[0].node
    if len(stream._edges) > 1 or not isinstance(node, Upsert | Deduplicate):
        raise PlanError(
            "join_asof needs every version of a row with its event time, and this changelog has none. Pass the stream "
            "of versions, or the direct result of upsert() or of a change source. Select its columns after the join."
        )
    if sorted(map(str, node.keys)) != sorted(map(str, keys)):
        raise PlanError(f"join_asof must match on the table's key, which is ({', '.join(map(str, node.keys))}).")
    deleted = node.deleted if isinstance(node, Upsert) else None
    if deleted and infer_field_type(deleted, node.input_properties.schema) == pl.String:
        raise PlanError(f'deleted={deleted} must be true or false. Compare it, as in deleted=tg.col("op") == "delete".')
    return type(stream)(stream._job, node.inputs[0].node.inputs), deleted


def _require_event_time(operation: str, *streams: Stream[Any]) -> None:
    for properties in (stream._properties for stream in streams):
        if properties.has_weights:
            raise PlanError(f"{operation} needs records with event time, but its input is a changelog, which has none.")
        if not properties.time_attribute or properties.time_attribute.is_end_of_time:
            inputs = " on both streams" * (len(streams) > 1)
            raise PlanError(f"{operation} needs event time{inputs}. Give `time=` to read, or call assign_time.")


def _build_window(method: str, assigner: WindowAssigner, stream: Stream[Any]) -> WindowSpec:
    if not isinstance(assigner, Sliding) or assigner.clock != "event":
        raise PlanError(f"{method}'s window is a tg.Tumbling, Sliding or Cumulative in event time, not {assigner!r}.")
    _require_event_time(repr(assigner), stream)
    return WindowSpec(assigner, ())


def _validate_new_columns(stream: Stream[Any], names: Iterable[str]) -> None:
    if name := next((name for name in names if name in (stream._properties.schema or ())), None):
        raise PlanError(f"The result would have two columns named {name!r}. Rename one.")


def _add_node(stream: Stream[Any], node: LogicalNode, late: LateOutput) -> Stream[Row]:
    if late is not None and not isinstance(late, SideOutput):
        raise PlanError(f'late takes a tg.SideOutput("late"), not {late!r}.')
    return stream._add_node_with_side_outputs(node, late)
