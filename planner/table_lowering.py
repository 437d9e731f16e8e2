"""The part of lowering that chooses the operators of the relational nodes."""

from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.logical import LogicalNode
from tidegate.planner.nodes import tables
from tidegate.planner.nodes.stateful import Distinct
from tidegate.planner.physical import PhysicalOperator
from tidegate.runtime.durations import format_duration
from tidegate.runtime.tables.aggregate import GroupAggregateOperator, LocalAggregateOperator
from tidegate.runtime.tables.corrections import ReplaceFiringsOperator
from tidegate.runtime.tables.distinct import ObjectDistinctOperator, TableDistinctOperator
from tidegate.runtime.tables.join import JoinOperator
from tidegate.runtime.tables.sink_changes import NetChangesOperator, ToChangelogOperator
from tidegate.runtime.tables.upsert import UpsertOperator


def choose_table_operator(node: LogicalNode) -> PhysicalOperator:
    factory, definition = _build_factory(node), ""
    if isinstance(node, tables.TableNode):
        factory, definition = partial(factory, state_ttl_ms=node.state_ttl_ms), describe_retention(node.state_ttl_ms)
    is_columnar = not isinstance(node, tables.GroupAggregate) or all(field.columnar for field in node.fields)
    return PhysicalOperator(factory, definition=definition, is_columnar=is_columnar)


def choose_distinct_operator(node: Distinct) -> PhysicalOperator:
    """For a `node` without a time limit."""
    properties = node.input_properties
    schema: Any = (properties.is_tabular and properties.schema) or {}
    dtypes = [schema.get(key.spec) if isinstance(key.spec, str) else None for key in node.keys]
    if all(dtype is not None and (dtype.is_integer() or dtype == pl.String) for dtype in dtypes):
        factory = partial(TableDistinctOperator, key_count=len(node.keys))
        return PhysicalOperator(factory, definition="for ever", is_columnar=True)
    return PhysicalOperator(
        partial(ObjectDistinctOperator, has_event_time=properties.has_event_time), definition="for ever"
    )


def describe_retention(state_ttl_ms: int | None) -> str:
    return "unbounded state" if state_ttl_ms is None else f"state expires after {format_duration(state_ttl_ms)}"


def _build_factory(node: LogicalNode) -> partial[Any]:
    has_deletions = node.input_properties.changelog_mode != "append"
    match node:
        case tables.Upsert():
            return partial(UpsertOperator, keys=node.keys, deleted=node.deleted)
        case tables.LocalAggregate():
            return partial(
                LocalAggregateOperator,
                key_count=node.key_count,
                aggregates=node.aggregates,
                has_deletions=has_deletions,
            )
        case tables.GroupAggregate():
            assert node.properties.schema is not None
            return partial(
                GroupAggregateOperator,
                key_names=node.key_names,
                aggregates=node.aggregates,
                result_schema=node.properties.schema,
                has_deletions=has_deletions,
            )
        case tables.Join():
            left, right = node.side_properties
            return partial(
                JoinOperator,
                layout=node.layout,
                key_count=len(node.keys),
                condition=node.condition,
                has_deletions=(left.changelog_mode != "append", right.changelog_mode != "append"),
                has_unique_keys=node.has_unique_keys,
            )
        case tables.ReplaceFirings():
            return partial(ReplaceFiringsOperator, window_spec=node.spec)
        case tables.NetChanges():
            return partial(NetChangesOperator, keys=node.keys, has_unique_keys=node.has_unique_keys)
        case tables.ToChangelog():
            return partial(ToChangelogOperator, column=tables.OPERATION_COLUMN, is_printed=node.is_printed)
    raise NotImplementedError(f"_build_factory has no case for {type(node).__name__}.")
