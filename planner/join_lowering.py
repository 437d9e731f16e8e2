"""The part of lowering that decides whether a join with a Python function finds its pairs on columns."""

from dataclasses import replace
from functools import partial
from typing import Any

from tidegate.planner.nodes.stateful import IntervalJoin, KeyedNode
from tidegate.planner.nodes.stateless import KeyBy
from tidegate.planner.nodes.windows import WindowJoin
from tidegate.planner.physical import PhysicalOperator
from tidegate.planner.signatures import describe_states
from tidegate.planner.window_lowering import choose_window_operator
from tidegate.runtime.durations import format_duration
from tidegate.runtime.temporal.function_interval_join import ObjectIntervalJoinOperator, TableIntervalJoinOperator
from tidegate.runtime.temporal.function_window_join import ObjectWindowJoinOperator, TableWindowJoinOperator


def choose_interval_join_operator(node: IntervalJoin) -> PhysicalOperator:
    arguments: dict[str, Any] = {"lower": node.lower_ms, "upper": node.upper_ms, "function": node.function}
    definition = f"between {format_duration(node.lower_ms)} and {format_duration(node.upper_ms)}"
    if finds_pairs_on_columns(node):
        factory = partial(TableIntervalJoinOperator, key_count=len(node.keys), **arguments)
        return PhysicalOperator(factory, definition=definition)
    return PhysicalOperator(partial(ObjectIntervalJoinOperator, **arguments), definition=definition)


def choose_window_join_operator(node: WindowJoin) -> PhysicalOperator:
    general = choose_window_operator(node)
    if not _is_plain_join(node):
        return general
    if finds_pairs_on_columns(node):
        return replace(general, factory=partial(TableWindowJoinOperator, window=node.spec, function=node.function))
    return replace(general, factory=partial(ObjectWindowJoinOperator, **general.factory.keywords))


def finds_pairs_on_columns(node: IntervalJoin | WindowJoin) -> bool:
    if isinstance(node, WindowJoin) and (not _is_plain_join(node) or describe_states([node.function])):
        return False
    return _has_table_inputs(node)


def _is_plain_join(node: WindowJoin) -> bool:
    fires_once = node.spec.assigner.clock == "event" and not (node.spec.lateness or node.custom_trigger or node.evictor)
    return node.style == "join" and node.has_fixed_size and fires_once


def _has_table_inputs(node: KeyedNode) -> bool:
    """Whether each input has one known schema, so that storing its records in columns changes no value."""
    schemas = {edge.input_index: edge.properties.schema for edge in node.inputs}
    return all(
        edge.properties.is_tabular
        and edge.properties.schema
        and edge.properties.schema == schemas[edge.input_index]
        and isinstance(edge.node, KeyBy)
        and all(key.columnar for key in edge.node.keys)
        for edge in node.inputs
    )
