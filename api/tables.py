"""Validates the arguments of the relational stream methods, and builds their nodes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import polars as pl

from tidegate.api.functions import reject_async
from tidegate.planner.column_names import infer_known_columns
from tidegate.planner.logical import LogicalEdge
from tidegate.planner.nodes.tables import GroupAggregate, Join, NetChanges, Upsert
from tidegate.planner.validation import validate_fields
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.rows import Row
from tidegate.runtime.tables.join_layout import JoinLayout, JoinType
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.function_aggregate import UserAggregate

if TYPE_CHECKING:
    from tidegate.api.keyed import KeyedStream
    from tidegate.api.stream import Stream

type KeySpec = FieldLike | Sequence[FieldLike]
type AnyAggregate = Aggregate | AggregateFunction[Any, Any, Any]


def build_keys(spec: KeySpec) -> tuple[Field, ...]:
    return tuple(map(Field, [spec] if isinstance(spec, str) or not isinstance(spec, Sequence) else spec))


def list_result_key_names(keys: Sequence[Field]) -> tuple[str, ...]:
    return tuple(key.name or ("key" if len(keys) == 1 else f"key_{index}") for index, key in enumerate(keys))


def parse_state_ttl(state_ttl: Duration | None) -> int | None:
    return None if state_ttl is None else parse_duration_ms(state_ttl, "state_ttl", minimum=1)


def add_upsert(stream: Stream[Any], key: KeySpec, deleted: FieldLike | None, state_ttl: Duration | None) -> Stream[Row]:
    if not (keys := build_keys(key)):
        raise PlanError('upsert needs the columns that identify a row, as in upsert(key="id").')
    reject_async("upsert", deleted)
    deleted_field = None if deleted is None else Field(deleted)
    validate_fields(filter(None, [deleted_field]), stream._edges)
    edges = stream._add_key_by(keys)._shuffled._edges
    node = Upsert(inputs=edges, keys=keys, deleted=deleted_field, state_ttl_ms=parse_state_ttl(state_ttl))
    return stream._add_node(node)


def prepare_aggregates(
    stream: Stream[Any], aggregates: Mapping[str, AnyAggregate], result_columns: Sequence[str]
) -> dict[str, Aggregate]:
    """Validate the named `aggregates` of a window or a table, and wrap the user's functions."""
    prepared = {}
    for name, aggregate in aggregates.items():
        if not isinstance(aggregate, Aggregate | AggregateFunction):
            raise PlanError(
                f'{name}= must be a built-in such as tg.Sum("price"), or a tg.AggregateFunction, not {aggregate!r}.'
            )
        prepared[name] = aggregate if isinstance(aggregate, Aggregate) else UserAggregate(aggregate)
        if prepared[name].requires_event_time and not stream._properties.has_event_time:
            if stream._properties.has_weights:
                raise PlanError(f"{aggregate!r} needs event time, but its input is a changelog, which has none.")
            raise PlanError(f"{aggregate!r} needs event time. Give `time=` to read, or call assign_time.")
    validate_fields(filter(None, (aggregate.field for aggregate in prepared.values())), stream._edges)
    if duplicates := [name for name in result_columns if result_columns.count(name) > 1]:
        raise PlanError(f"The result would have two columns named {duplicates[0]!r}. Rename one.")
    return prepared


def add_group_aggregate(
    keyed: KeyedStream[Any], aggregates: Mapping[str, AnyAggregate], state_ttl: Duration | None = None
) -> Stream[Row]:
    stream, key_names = keyed._shuffled, list_result_key_names(keyed._keys)
    if not (aggregates or key_names):
        raise PlanError('aggregate takes named aggregates, as in aggregate(total=tg.Sum("price")).')
    prepared = prepare_aggregates(stream, aggregates, [*key_names, *aggregates])
    for function in (aggregate.function for aggregate in prepared.values() if isinstance(aggregate, UserAggregate)):
        if stream._properties.changelog_mode != "append" and type(function).retract is AggregateFunction.retract:
            raise PlanError(f"The input updates and deletes rows, so {type(function).__name__} needs a retract method.")
    ttl_ms = parse_state_ttl(state_ttl)
    return stream._add_node(
        GroupAggregate(
            inputs=stream._edges, keys=keyed._keys, key_names=key_names, aggregates=prepared, state_ttl_ms=ttl_ms
        )
    )


def resolve_join_keys(
    on: KeySpec | None, left_on: KeySpec | None, right_on: KeySpec | None
) -> tuple[tuple[Field, ...], tuple[Field, ...], tuple[str, ...]]:
    """Return the keys of both inputs, and the columns that the output has only once."""
    if on is not None and left_on is None and right_on is None:
        keys = build_keys(on)
        return keys, keys, tuple(key.spec for key in keys if isinstance(key.spec, str))
    if on is not None or left_on is None or right_on is None:
        raise PlanError('A join takes either on=, or both left_on= and right_on=, as in join(other, on="id").')
    left_keys, right_keys = build_keys(left_on), build_keys(right_on)
    if len(left_keys) != len(right_keys):
        raise PlanError(f"left_on has {len(left_keys)} fields, but right_on has {len(right_keys)}.")
    return left_keys, right_keys, ()


def shuffle_join_inputs(
    left: Stream[Any],
    right: Stream[Any],
    left_on: Sequence[Field | FieldLike],
    right_on: Sequence[Field | FieldLike],
    how: JoinType,
    suffix: str,
) -> tuple[tuple[LogicalEdge, ...], tuple[Field, ...], tuple[Field, ...]]:
    """Validate the arguments of a join, and return its input edges and the keys of both inputs."""
    left._validate_other_input(right, "join")
    if how not in (join_types := get_args(JoinType.__value__)):
        raise PlanError(f"A join's how is one of {', '.join(map(repr, join_types))}, not {how!r}.")
    if not (isinstance(suffix, str) and suffix):
        raise PlanError(f"suffix must be a non-empty string, not {suffix!r}.")
    left_keyed, right_keyed = (
        stream._add_key_by(tuple(key if isinstance(key, Field) else Field(key) for key in keys))
        for stream, keys in ((left, left_on), (right, right_on))
    )
    left_keyed._validate_key_types(right_keyed)
    inputs = left_keyed._shuffled._edges + right_keyed._shuffled._replace_edges(input_index=1)._edges
    return inputs, left_keyed._keys, right_keyed._keys


def add_join(
    left: Stream[Any],
    right: Stream[Any],
    left_on: Sequence[Field | FieldLike],
    right_on: Sequence[Field | FieldLike],
    how: JoinType,
    *,
    merged_columns: tuple[str, ...] = (),
    condition: pl.Expr | None = None,
    suffix: str = "_right",
    state_ttl: Duration | None = None,
) -> Stream[Row]:
    inputs, left_keys, right_keys = shuffle_join_inputs(left, right, left_on, right_on, how, suffix)
    node = Join(
        inputs=inputs,
        keys=left_keys,
        right_keys=right_keys,
        layout=JoinLayout(
            how, merged_columns, suffix, infer_known_columns(left._edges), infer_known_columns(right._edges)
        ),
        condition=condition,
        state_ttl_ms=parse_state_ttl(state_ttl),
    )
    return left._add_node(node)


def add_net_changes(stream: Stream[Any], key: Sequence[FieldLike]) -> Stream[Row]:
    keyed = stream._add_key_by(tuple(map(Field, key)))
    return stream._add_node(NetChanges(inputs=keyed._shuffled._edges, keys=keyed._keys))
