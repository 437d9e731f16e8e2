"""The node that assigns timestamps and generates watermarks."""

from dataclasses import replace

from tidegate.planner.expressions import collect_columns, format_field
from tidegate.planner.logical import ColumnSet, LogicalNode, define_node, list_upstream_nodes
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.properties import StreamProperties, TimeAttribute
from tidegate.runtime.durations import format_duration
from tidegate.runtime.fields import Field
from tidegate.runtime.operators.time import WatermarkStrategy


@define_node
class AssignTime(LogicalNode):
    """Gives records their event time. No shuffle or union lies between it and its source."""

    strategy: WatermarkStrategy

    @staticmethod
    def build_name(source_name: str) -> str:
        return f"time of {source_name}"

    @property
    def default_name(self) -> str:
        return self.build_name(self.scan.source.describe())

    @property
    def scan(self) -> Scan:
        scan = list_upstream_nodes([self])[0]
        assert isinstance(scan, Scan)
        return scan

    @property
    def fields(self) -> list[Field]:
        return [self.strategy.time] if isinstance(self.strategy.time, Field) else []

    @property
    def calls_python(self) -> bool:
        return self.strategy.generator is not None or not all(field.columnar for field in self.fields)

    def format_arguments(self) -> list[str]:
        time, max_delay = self.strategy.time, self.strategy.max_delay
        arguments = [format_field(time) if isinstance(time, Field) else type(time).__name__]
        return arguments if max_delay is None else [*arguments, f"max_delay={format_duration(max_delay)}"]

    def derive_properties(self) -> StreamProperties:
        column = next((field.spec for field in self.fields if isinstance(field.spec, str)), None)
        return replace(self.input_properties, time_attribute=TimeAttribute(column))

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        # A late record keeps all its columns. So pruning is valid only if this step can detect every possibly late
        # record, and can have the source read that chunk again unpruned.
        if self.strategy.follows_source and not self.calls_python:
            return collect_columns(self.fields, output_columns)
        return None
