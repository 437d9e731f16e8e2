"""The nodes that copy event time between the records' timestamps and a column."""

from dataclasses import replace

import polars as pl

from tidegate.planner.logical import ColumnSet, LogicalNode, define_node
from tidegate.planner.properties import StreamProperties, TimeAttribute


@define_node
class ExposeTime(LogicalNode):
    """Adds each record's timestamp as the datetime `column`."""

    column: str

    @property
    def default_name(self) -> str:
        return f"timestamps to {self.column}"

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        schema = properties.schema and pl.Schema({**properties.schema, self.column: pl.Datetime("ms")})
        return replace(properties, schema=schema, is_tabular=True)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return output_columns


@define_node
class ReassignTime(LogicalNode):
    """Replaces each timestamp by the datetime in `column`, which is at most `delay_ms` earlier. None removes them."""

    changelog_support = "forwards"

    column: str | None
    delay_ms: int = 0

    @property
    def default_name(self) -> str:
        return "arrival order" if self.column is None else f"timestamps from {self.column}"

    def derive_properties(self) -> StreamProperties:
        return replace(self.input_properties, time_attribute=TimeAttribute(self.column) if self.column else None)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return output_columns if output_columns is None or self.column is None else output_columns | {self.column}
