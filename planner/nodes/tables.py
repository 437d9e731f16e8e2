"""The relational nodes, which produce or consume changelog streams."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import polars as pl

from tidegate.planner.expressions import collect_columns, format_field
from tidegate.planner.logical import ColumnSet, LogicalNode, define_node
from tidegate.planner.nodes.stateful import KeyedNode
from tidegate.planner.properties import StreamProperties, build_table_properties, merge_properties
from tidegate.planner.signatures import describe_aggregates, describe_field
from tidegate.planner.type_inference import infer_field_type, infer_schema
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.signatures import StateSignature

OPERATION_COLUMN = "op"


def list_key_names(keys: tuple[Field, ...]) -> tuple[str, ...] | None:
    """Return the columns that `keys` are, or None if one is computed."""
    names = tuple(key.spec for key in keys if isinstance(key.spec, str))
    return names if len(names) == len(keys) else None


@define_node
class TableNode(KeyedNode):
    """The base of the nodes whose state is in state tables, where no watermark need bound it."""

    state_ttl_ms: int | None = None  # The processing time after its last change at which a row leaves the state.

    def list_known_columns(self) -> list[str]:
        """Return columns that the output has although its schema is unknown. See `infer_known_columns`."""
        return []


@define_node
class Upsert(TableNode):
    """Keeps the latest record of each key, unless `deleted` is true for it."""

    operation: ClassVar[str] = "upsert"

    deleted: Field | None = None

    def format_arguments(self) -> list[str]:
        return [f"deleted={format_field(self.deleted)}"] if self.deleted else []

    def describe_state(self) -> StateSignature:
        return {"kind": "upsert"}

    def derive_properties(self) -> StreamProperties:
        if schema := self.input_properties.schema:
            schema = pl.Schema({n: t for n, t in schema.items() if n not in (DELETED_COLUMN, UNCHANGED_COLUMN)})
        return build_table_properties(schema, list_key_names(self.keys))


@define_node
class GroupAggregate(TableNode):
    """Keeps one current row for each key: the key under `key_names`, and the `aggregates` of its records."""

    operation: ClassVar[str] = "aggregate"
    changelog_support = "applies"

    key_names: tuple[str, ...]
    aggregates: Mapping[str, Aggregate]

    @property
    def fields(self) -> list[Field]:
        return [aggregate.field for aggregate in self.aggregates.values() if aggregate.field]

    def format_arguments(self) -> list[str]:
        return [f"{name}={aggregate!r}" for name, aggregate in self.aggregates.items()]

    def describe_state(self) -> StateSignature:
        """The aggregates are a list, so that any edit is refused: a new aggregate would lack the earlier records."""
        aggregates = [
            [name, type(aggregate).__name__, description, *aggregate.list_options()]
            for (name, aggregate), description in zip(
                self.aggregates.items(), describe_aggregates(self.aggregates).values()
            )
        ]
        is_append = self.input_properties.changelog_mode == "append"
        return {"kind": "group aggregate", "results": aggregates, "input": "append" if is_append else "changelog"}

    def derive_properties(self) -> StreamProperties:
        input_schema = self.input_properties.schema
        dtypes = {name: infer_field_type(key, input_schema) for name, key in zip(self.key_names, self.keys)}
        dtypes |= {name: infer_result_type(aggregate, input_schema) for name, aggregate in self.aggregates.items()}
        properties = build_table_properties(pl.Schema(dtypes), self.key_names)
        is_append = self.input_properties.changelog_mode == "append" and not self.aggregates
        return replace(properties, changelog_mode="append") if is_append else properties

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns(self.fields)


def infer_result_type(aggregate: Aggregate, input_schema: pl.Schema | None) -> pl.DataType:
    dtypes = [infer_field_type(aggregate.field, input_schema)] if aggregate.field else []
    if pl.Null in dtypes:
        return pl.Null()
    accumulator = CompositeAccumulator({"result": aggregate})

    def build_result(frame: pl.DataFrame) -> pl.DataFrame:
        timestamps = pl.Series([], dtype=pl.Int64)
        return accumulator.build_result_frame(accumulator.build_accumulator_frame(frame.get_columns(), timestamps))

    schema = infer_schema(build_result, pl.Schema(zip(["value"], dtypes)))
    return schema["result"] if schema else pl.Null()


@define_node
class LocalAggregate(LogicalNode):
    """Merges the records of each key into a partial aggregate, before the shuffle to a `GroupAggregate`."""

    changelog_support = "applies"

    key_count: int
    aggregates: Mapping[str, Aggregate]

    @property
    def default_name(self) -> str:
        return "pre-aggregate"

    def derive_properties(self) -> StreamProperties:
        return replace(self.input_properties, time_attribute=None)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns(filter(None, (aggregate.field for aggregate in self.aggregates.values())))


@define_node
class Join(TableNode):
    """Keeps the current join of two inputs: the pairs with equal, non-null keys for which `condition` is true."""

    operation: ClassVar[str] = "join"
    changelog_support = "applies"

    right_keys: tuple[Field, ...]
    layout: JoinLayout
    condition: pl.Expr | None = None  # Over the columns of an inner join.

    @cached_property
    def side_properties(self) -> list[StreamProperties]:
        return [merge_properties([e.properties for e in self.inputs if e.input_index == index]) for index in (0, 1)]

    @property
    def has_unique_keys(self) -> tuple[bool, bool]:
        """Whether each input has at most one row for each join key."""
        left, right = (
            side.unique_key is not None and {k.spec for k in keys if isinstance(k.spec, str)} >= set(side.unique_key)
            for side, keys in zip(self.side_properties, (self.keys, self.right_keys))
        )
        return left, right

    def format_arguments(self) -> list[str]:
        return [self.layout.how, *([] if self.condition is None else [str(self.condition)])]

    def describe_state(self) -> StateSignature:
        return {
            "kind": "join",
            "how": self.layout.how,
            "condition": None if self.condition is None else describe_field(Field(self.condition)),
            "inputs": ["append" if side.changelog_mode == "append" else "changelog" for side in self.side_properties],
        }

    def derive_properties(self) -> StreamProperties:
        left, right = self.side_properties
        schema = None
        if left.schema is not None and (right.schema is not None or not self.layout.has_pairs):
            schema = self.layout.derive_schema(left.schema, right.schema or pl.Schema())
        properties = build_table_properties(schema, self._derive_unique_key(left))
        is_append = left.changelog_mode == right.changelog_mode == "append" and self.layout.how in ("inner", "semi")
        return replace(properties, changelog_mode="append") if is_append else properties

    def _derive_unique_key(self, left: StreamProperties) -> tuple[str, ...] | None:
        has_one_match = self.has_unique_keys[1] and self.layout.how in ("inner", "left")
        return left.unique_key if has_one_match or not self.layout.has_pairs else None


@define_node
class ReplaceFirings(KeyedNode):
    """Precedes each firing of a window with the deletion of the rows that it replaces."""

    operation: ClassVar[str] = "corrections"

    spec: WindowSpec

    def describe_state(self) -> StateSignature:
        return {"kind": "window corrections"}

    def derive_properties(self) -> StreamProperties:
        return replace(self.input_properties, is_tabular=True, has_firings=False)


@define_node
class NetChanges(KeyedNode):
    """Emits, before each barrier, the net changes since the last one, for a sink with these keys."""

    operation: ClassVar[str] = "net changes"
    changelog_support = "applies"

    @property
    def has_unique_keys(self) -> bool:
        unique_key = self.input_properties.unique_key
        return unique_key is not None and set(unique_key) <= set(list_key_names(self.keys) or ())

    def describe_state(self) -> StateSignature:
        return {"kind": "net changes", "counts rows": not self.has_unique_keys}

    def derive_properties(self) -> StreamProperties:
        return build_table_properties(self.input_properties.schema, list_key_names(self.keys))


@define_node
class ToChangelog(LogicalNode):
    """Appends each change as a record, with "insert" or "delete" in the column `op`."""

    changelog_support = "applies"

    is_printed: bool = False  # Then no step reads the column, so it is `op_` if the input has an `op`.

    @property
    def default_name(self) -> str:
        return "to_changelog"

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        if self.is_printed:
            return StreamProperties(None, is_tabular=True)
        if properties.schema and OPERATION_COLUMN in properties.schema:
            raise PlanError(f"to_changelog adds the column {OPERATION_COLUMN!r}, which exists. Rename it with select.")
        schema = properties.schema and pl.Schema({**properties.schema, OPERATION_COLUMN: pl.String()})
        return StreamProperties(schema, is_tabular=True, time_attribute=properties.time_attribute)
