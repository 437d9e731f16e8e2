"""The nodes that read from or write to an external system."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import polars as pl

from tidegate.planner.logical import LogicalNode, define_node
from tidegate.planner.properties import StreamProperties
from tidegate.planner.type_inference import infer_schema
from tidegate.runtime.operators.lookup_join import LookupQuery, infer_lookup_schema
from tidegate.runtime.sink import Sink as SinkConnector
from tidegate.runtime.source import Source
from tidegate.state.signatures import StateSignature


@define_node
class Scan(LogicalNode):
    """Reads a source."""

    source: Source[Any]
    splits: tuple[str, ...] = ()  # Of a bounded source. They are listed once, so that all subtasks agree.
    rate: float | None = None  # The limit in records per second, over all subtasks.
    columns: tuple[str, ...] | None = None  # Set by column pruning. The source may still produce other columns.

    @property
    def default_name(self) -> str:
        return f"read {self.source.describe()}"

    @property
    def external_source(self) -> Source[Any]:
        return self.source

    @property
    def has_single_split(self) -> bool:
        return len(self.splits) == 1 or not (self.source.bounded or self.source.gains_splits)

    def format_arguments(self) -> list[str]:
        return [] if self.columns is None else [f"columns=[{', '.join(self.columns)}]"]

    def describe_state(self) -> StateSignature:
        return {"kind": "source", "type": type(self.source).__name__}

    def derive_properties(self) -> StreamProperties:
        schema = self.source.schema()
        return StreamProperties(schema and pl.Schema(schema), self.source.tabular)


@define_node
class LookupJoin(LogicalNode):
    """Adds the columns of the matching row of a bounded table to each record."""

    changelog_support = "forwards"

    table: Source[Any]
    on: tuple[str, ...]
    how: Literal["left", "inner"]
    query: LookupQuery | None = None

    @property
    def default_name(self) -> str:
        return f"lookup {self.table.describe()}"

    @property
    def external_source(self) -> Source[Any]:
        return self.table

    def format_arguments(self) -> list[str]:
        return [self.how, f"on=[{', '.join(self.on)}]"]

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        table_schema = self.table.schema()
        if self.query:
            table_schema = table_schema and infer_schema(self.query.compute_table, table_schema)
            changelog_mode = "retract" if properties.changelog_mode == "upsert" else properties.changelog_mode
            properties = replace(properties, changelog_mode=changelog_mode, unique_key=None)
        schema = infer_lookup_schema(properties.schema, table_schema, list(self.on))
        return replace(properties, schema=schema, is_tabular=True)


@define_node
class Sink(LogicalNode):
    """Writes every record to a sink."""

    is_sink: ClassVar[bool] = True

    sink: SinkConnector[Any]

    @property
    def default_name(self) -> str:
        return f"write {self.sink.describe()}"

    def describe_state(self) -> StateSignature:
        return {"kind": "sink", "type": type(self.sink).__name__}


class ChangelogSink(Sink):
    """Writes every change to a sink that can delete rows. Unlike `Sink`, its input has weights."""

    changelog_support = "applies"


@define_node
class Print(LogicalNode):
    """Prints every record."""

    is_sink: ClassVar[bool] = True

    prefix: str

    @property
    def default_name(self) -> str:
        return "print"
