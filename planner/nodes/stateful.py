"""The nodes with keyed or broadcast state, other than windows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from tidegate.planner.logical import LogicalNode, define_node
from tidegate.planner.properties import StreamProperties, TimeAttribute, merge_properties
from tidegate.planner.signatures import describe_fold, describe_states
from tidegate.runtime.durations import format_duration
from tidegate.runtime.fields import Field, get_function_name
from tidegate.runtime.process.operator import ProcessSpec
from tidegate.runtime.windows.folds import Fold
from tidegate.state.signatures import StateSignature


@define_node
class KeyedNode(LogicalNode):
    """The base of the nodes whose default name includes their key. Their inputs are hash edges from a `KeyBy`."""

    operation: ClassVar[str]

    keys: tuple[Field, ...]  # Of the first input.

    @property
    def default_name(self) -> str:
        return self.build_name(self.operation)

    def build_name(self, operation: str) -> str:
        return f"{operation} by {', '.join(map(str, self.keys))}" if self.keys else f"{operation}_all"


@define_node
class RollingAggregate(KeyedNode):
    """Emits, for each record, the result of `fold` over its key's records so far."""

    fold: Fold

    @property
    def default_name(self) -> str:
        return self.build_name(repr(self.fold))

    def format_arguments(self) -> list[str]:
        return [repr(self.fold)]

    def describe_state(self) -> StateSignature:
        return {"kind": "rolling aggregate", **describe_fold(self.fold)}

    def derive_properties(self) -> StreamProperties:
        return self.input_properties.to_python_objects()


@define_node
class Distinct(KeyedNode):
    """Drops each record that is less than `within_ms` from a retained record of its key. None means no time limit."""

    operation: ClassVar[str] = "distinct"

    within_ms: int | None

    def format_arguments(self) -> list[str]:
        return [] if self.within_ms is None else [f"within={format_duration(self.within_ms)}"]

    def describe_state(self) -> StateSignature:
        if self.within_ms is None:
            return {"kind": "distinct", "within": None}
        clock = "event" if self.input_properties.has_event_time else "processing"
        return {"kind": "distinct", "within": format_duration(self.within_ms), "clock": clock}

    def derive_properties(self) -> StreamProperties:
        properties = self.input_properties
        key_columns = tuple(key.spec for key in self.keys if isinstance(key.spec, str))
        is_unique = self.within_ms is None and len(key_columns) == len(self.keys)
        return replace(properties, changelog_mode="append", unique_key=key_columns if is_unique else None)


@define_node
class IntervalJoin(KeyedNode):
    """Calls `function` for each pair with equal keys and `lower_ms <= right time - left time <= upper_ms`."""

    operation: ClassVar[str] = "interval_join"

    lower_ms: int
    upper_ms: int
    function: Callable[..., Any]

    def format_arguments(self) -> list[str]:
        return [format_duration(self.lower_ms), format_duration(self.upper_ms), get_function_name(self.function)]

    def describe_state(self) -> StateSignature:
        return {"kind": "interval join", "interval": [format_duration(self.lower_ms), format_duration(self.upper_ms)]}

    def derive_properties(self) -> StreamProperties:
        return StreamProperties(time_attribute=TimeAttribute())


@define_node
class PythonProcess(LogicalNode):
    """Runs Python functions that can have state, timers, side outputs or two inputs."""

    spec: ProcessSpec
    function_names: tuple[str, ...]  # Of the functions or the object that the user passed.

    @property
    def default_name(self) -> str:
        return f"{self.spec.call_style} {', '.join(self.function_names)}"

    @property
    def late_record_properties(self) -> StreamProperties:
        return self.input_properties if len(self.spec.functions) == 1 else self.properties

    def format_arguments(self) -> list[str]:
        return [*self.function_names, *["in_order"] * self.spec.in_order]

    def describe_state(self) -> StateSignature | None:
        if not (scopes := ["keyed"] * self.spec.keyed + ["broadcast"] * self.spec.broadcast):
            return None
        states = describe_states([*self.spec.functions, self.spec.on_timer])
        return {"kind": "process", "scope": scopes, "states": states}

    def derive_properties(self) -> StreamProperties:
        input_indexes = [0] if self.spec.broadcast else range(len(self.spec.functions))
        has_event_time = any(
            merge_properties([edge.properties for edge in self.inputs if edge.input_index == index]).has_event_time
            for index in input_indexes
        )
        return StreamProperties(time_attribute=TimeAttribute() if has_event_time else None)
