"""The nodes that transform each record independently of all others."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import polars as pl

from tidegate.planner.expressions import collect_columns, format_field
from tidegate.planner.logical import ColumnSet, LogicalNode, define_node
from tidegate.planner.properties import StreamProperties
from tidegate.planner.type_inference import infer_schema
from tidegate.runtime.durations import format_duration
from tidegate.runtime.fields import Field, get_function_name
from tidegate.runtime.projection import Projection


@define_node
class Filter(LogicalNode):
    """Keeps the records for which `predicate`, an expression or a Python function, is true."""

    changelog_support = "forwards"

    predicate: Field

    @property
    def default_name(self) -> str:
        return f"filter {self.predicate}"

    def format_arguments(self) -> list[str]:
        return [format_field(self.predicate)]

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns([self.predicate], output_columns)


@define_node
class Project(LogicalNode):
    """Computes columns: `select` or `with_columns`."""

    changelog_support = "forwards"

    projection: Projection

    @property
    def default_name(self) -> str:
        return self.projection.method

    def format_arguments(self) -> list[str]:
        arguments = [
            f"{alias}={format_field(field)}" if alias else format_field(field)
            for alias, field in self.projection.aliased_fields
        ]
        return arguments if self.projection.method == "select" else ["*", *arguments]

    def preserves_column(self, column: str) -> bool:
        """Return whether the output is known to have the input's `column`, with the same name and values."""
        expressions = self.projection.build_expressions(list(self.input_properties.schema or ()))
        if self.projection.method == "select":
            return any(expression.meta.eq(pl.col(column)) for expression in expressions)
        return not any(
            expression.meta.has_multiple_outputs()
            or expression.meta.output_name(raise_if_undetermined=False) in (None, column)
            for expression in expressions
        )

    def find_output_column(self, column: str) -> str | None:
        """Return the name under which the output has the input's `column`, if it is known to have it."""
        if self.preserves_column(column):
            return column
        expressions = self.projection.build_expressions(list(self.input_properties.schema or ()))
        return next((e.meta.output_name() for e in expressions if e.meta.undo_aliases().meta.eq(pl.col(column))), None)

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        time_attribute, changelog_mode = properties.time_attribute, properties.changelog_mode
        if time_attribute and time_attribute.column and not self.preserves_column(time_attribute.column):
            time_attribute = replace(time_attribute, column=None)
        unique_key = properties.unique_key and tuple(filter(None, map(self.find_output_column, properties.unique_key)))
        if len(unique_key or ()) < len(properties.unique_key or ()):
            unique_key, changelog_mode = None, "retract" if changelog_mode == "upsert" else changelog_mode
        schema = properties.schema and infer_schema(self.projection, properties.schema)
        return StreamProperties(schema, True, time_attribute, changelog_mode, unique_key, properties.has_firings)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        passed_columns = frozenset[str]() if self.projection.method == "select" else output_columns
        return collect_columns(self.projection.fields, passed_columns)


@define_node
class Explode(LogicalNode):
    """Repeats each row for each element of the lists in `columns`, which have equal lengths within a row."""

    changelog_support = "forwards"

    columns: tuple[str, ...]

    @property
    def default_name(self) -> str:
        return f"explode {', '.join(self.columns)}"

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        schema = properties.schema and infer_schema(lambda frame: frame.explode(self.columns), properties.schema)
        changelog_mode = "retract" if properties.changelog_mode == "upsert" else properties.changelog_mode
        return replace(properties, schema=schema, changelog_mode=changelog_mode, unique_key=None)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return None if output_columns is None else output_columns.union(self.columns)


@define_node
class KeyBy(LogicalNode):
    """Attaches a key to each record, for the hash edges that leave this node. With no `keys`, every key is None."""

    changelog_support = "forwards"

    keys: tuple[Field, ...]

    @property
    def default_name(self) -> str:
        return f"key_by {', '.join(map(str, self.keys))}".strip()

    def format_arguments(self) -> list[str]:
        return list(map(format_field, self.keys))

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns(self.keys, output_columns)


@define_node
class PythonFunctionNode(LogicalNode):
    """The base of the nodes that replace records by the results of one Python function."""

    method: ClassVar[str]  # The stream method that creates the node.

    function: Callable[[Any], Any]

    @property
    def default_name(self) -> str:
        return f"{self.method} {get_function_name(self.function)}"

    def format_arguments(self) -> list[str]:
        return [get_function_name(self.function)]

    def derive_properties(self) -> StreamProperties:
        return self.input_properties.to_python_objects()


class PythonMap(PythonFunctionNode):
    method = "map"


class PythonFlatMap(PythonFunctionNode):
    method = "flat_map"


class PythonMapBatches(PythonFunctionNode):
    method = "map_batches"

    def derive_properties(self) -> StreamProperties:
        return replace(super().derive_properties(), is_tabular=True)


@define_node
class PythonAsyncMap(PythonFunctionNode):
    method: ClassVar[str] = "map"

    concurrency: int
    timeout_ms: int

    def format_arguments(self) -> list[str]:
        return [
            *super().format_arguments(),
            f"concurrency={self.concurrency}",
            f"timeout={format_duration(self.timeout_ms)}",
        ]
