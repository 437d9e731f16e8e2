"""Chooses the node for a join: regular, interval, window, temporal or lookup."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from tidegate.planner.nodes import tables, temporal
from tidegate.planner.nodes.connectors import LookupJoin, Scan
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.properties import merge_properties
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.joins import Joined, JoinKey
from tidegate.planner.sql.lowering import Edges, NodeBuilder, build_projection, check_deterministic
from tidegate.planner.sql.relations import Ranked, Relation, Select, Table, Where
from tidegate.planner.sql.values import Function, Value, substitute_columns
from tidegate.runtime.changelog import DELETED_COLUMN
from tidegate.runtime.fields import Field
from tidegate.runtime.operators.lookup_join import LookupQuery
from tidegate.runtime.tables.join_layout import JoinLayout


def _encode_nullable(value: Value) -> pl.Expr:
    normalized = value.expression + 0.0 if value.dtype.is_float() else value.expression  # -0.0 equals 0.0.
    text = normalized.bin.encode("hex") if value.dtype == pl.Binary else normalized.to_physical().cast(pl.String)
    return (pl.lit("=") + text).fill_null("")


_NULL_SAFE_KEY = Function("NULL_SAFE_KEY", _encode_nullable, result_type=pl.String())


def lower_join(builder: NodeBuilder, join: Joined) -> Edges:
    check_deterministic(join.conditions, join)
    if join.as_of and join.input.get_role_kind(join.as_of) == "processing":
        return _lower_lookup_join(builder, join)
    if join.as_of:
        return _lower_temporal_join(builder, join)
    bounds = join.time_bounds
    keys = join.keys
    edges: Edges = ()
    for index, side in enumerate(join.inputs):
        side_edges = builder.build_relation(side)
        if bounds and bounds.time_columns:
            side_edges = builder.align_timestamps(side_edges, side, bounds.time_columns[index])
        side_edges = builder.select_columns(side_edges, builder.list_input_columns(join, side))
        edges += builder.add_shuffle(side_edges, _build_key_fields(keys, index), index)
    options: dict[str, Any] = {
        "inputs": edges,
        "keys": _build_key_fields(keys, 0),
        "condition": _build_residual(join, keys),
    }
    if bounds:
        return builder.add_node(
            temporal.ColumnarIntervalJoin(how=join.how, lower_ms=bounds.lower_ms, upper_ms=bounds.upper_ms, **options)
        )
    left_schema, right_schema = (
        merge_properties([edge.properties for edge in edges if edge.input_index == index]).schema or pl.Schema()
        for index in (0, 1)
    )
    layout = JoinLayout(join.how, left_schema=left_schema, right_schema=right_schema)
    return builder.add_node(tables.Join(right_keys=_build_key_fields(keys, 1), layout=layout, **options))


def _build_key_fields(keys: Sequence[JoinKey], index: int) -> tuple[Field, ...]:
    """A NULL key matches nothing, so a null-safe one is encoded as text that is never NULL."""
    values = [key.right if index else key.left for key in keys]
    values = [_NULL_SAFE_KEY(value) if key.is_null_safe else value for key, value in zip(keys, values)]
    return tuple(Field(value.expression if value.column is None else value.column) for value in values)


def _build_residual(join: Joined, keys: Sequence[JoinKey]) -> pl.Expr | None:
    conditions = [condition for condition in join.conditions if all(condition is not key.condition for key in keys)]
    return call_function("AND", *conditions).expression if conditions else None


def _split_row_steps(relation: Relation) -> tuple[Relation, list[Select | Where]]:
    """Return the relation below the projections and filters of `relation`, and those in the order of their use."""
    steps: list[Select | Where] = []
    while isinstance(relation, Select | Where):
        steps.insert(0, relation)
        relation = relation.input
    return relation, steps


def _lower_lookup_join(builder: NodeBuilder, join: Joined) -> Edges:
    table, steps = _split_row_steps(join.right)
    scan = table.edges[0].node if isinstance(table, Table) and len(table.edges) == 1 else None
    scan = scan.inputs[0].node if isinstance(scan, AssignTime) else scan
    if not isinstance(scan, Scan) or not scan.source.bounded:
        raise SqlError("A lookup by processing time needs a table that is read directly from a bounded source.")
    if not (keys := [key for key in join.keys if not key.is_null_safe]):
        raise SqlError("A lookup needs an equality between the two tables in ON.")
    names = [f"lookup key {index}" for index in range(len(keys))]
    table_steps = [
        build_projection({name: step.outputs[name].expression for name in builder.get_required_columns(step)})
        if isinstance(step, Select)
        else call_function("AND", *step.conditions).expression
        for step in steps
    ]
    right_keys, left_keys = ({n: key[index].expression for n, key in zip(names, keys)} for index in (1, 0))  # type: ignore[union-attr]
    right_columns = {name: pl.col(name) for name in builder.list_input_columns(join, join.right)}
    left_columns = {name: pl.col(name) for name in builder.list_input_columns(join, join.input)}
    query = LookupQuery((*table_steps, build_projection(right_columns | right_keys)), _build_residual(join, keys))
    edges = builder.add_projection(builder.build_relation(join.input), left_columns | left_keys)
    return builder.add_node(LookupJoin(inputs=edges, table=scan.source, on=tuple(names), how=join.how, query=query))  # type: ignore[arg-type]


def _lower_temporal_join(builder: NodeBuilder, join: Joined) -> Edges:
    """The right input is every version of each row. Its filters apply to the version that a row matches."""
    versioned, steps = _split_row_steps(join.right)
    outputs, conditions = versioned.get_columns(), list[Value]()
    for step in steps:
        if isinstance(step, Select):
            outputs = {name: substitute_columns(value, outputs) for name, value in step.outputs.items()}
        else:
            conditions += [substitute_columns(condition, outputs) for condition in step.conditions]
    right_edges, primary_key, is_deleted = _build_versions(builder, versioned)
    keys_by_column = {outputs[key.right.column].column: key for key in join.keys if key.right.column}
    if missing := [column for column in primary_key if column not in keys_by_column]:
        raise SqlError(f"ON must equate the versioned table's whole primary key, and lacks {missing[0]}.")
    keys = [keys_by_column[column] for column in primary_key]
    columns = {name: outputs[name].expression for name in builder.list_input_columns(join, join.right)}
    tests = [call_function("AND", *conditions).expression] if conditions else []
    if tests := tests + ([] if is_deleted is None else [~is_deleted.fill_null(False)]):
        columns["is current version"] = pl.all_horizontal(tests)
    residuals = [_build_residual(join, keys), pl.col("is current version") if tests else None]
    residuals = [residual for residual in residuals if residual is not None]
    left_edges = builder.align_timestamps(builder.build_relation(join.input), join.input, str(join.as_of))
    left_edges = builder.select_columns(left_edges, builder.list_input_columns(join, join.input))
    edges = builder.add_shuffle(left_edges, _build_key_fields(keys, 0))
    edges += builder.add_shuffle(builder.add_projection(right_edges, columns), _build_key_fields(keys, 1), 1)
    condition = pl.all_horizontal(residuals) if residuals else None
    return builder.add_node(
        temporal.AsOfJoin(inputs=edges, keys=_build_key_fields(keys, 0), how=join.how, condition=condition)
    )


def _build_versions(builder: NodeBuilder, versioned: Relation) -> tuple[Edges, Sequence[str], pl.Expr | None]:
    """Return the stream of versions, its primary key, and an expression that marks a deletion."""
    match versioned:
        case Ranked(strategy="last", time_column=str(column)) if versioned.input.get_role_kind(column) == "event":
            edges = builder.align_timestamps(builder.build_relation(versioned.input), versioned.input, column)
            return (
                builder.add_projection(edges, {versioned.column: pl.lit(1, pl.Int64)}, "with_columns"),
                versioned.keys,
                None,
            )
        case Table(primary_key=(_, *_)) if versioned.time_column:
            return builder.build_relation(versioned), versioned.primary_key, None
        case Table(edges=[edge]) if (
            isinstance(upsert := edge.node, tables.Upsert) and upsert.input_properties.has_event_time
        ):
            deleted = upsert.deleted or Field(
                pl.coalesce(pl.selectors.by_name(DELETED_COLUMN, require_all=False).as_expr(), False)
            )
            if deleted.columnar and (key := tables.list_key_names(upsert.keys)):
                return tuple(replace(each, routing="forward") for each in upsert.inputs), key, deleted.to_expression(())
    raise SqlError(
        "FOR SYSTEM_TIME AS OF an event time needs a versioned table: one with a primary key and event time, or a "
        "view that keeps each key's last row by ROW_NUMBER() OVER (PARTITION BY key ORDER BY time DESC)."
    )
