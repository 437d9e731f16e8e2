"""The nodes that group records by key and window."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import polars as pl

from tidegate.planner.expressions import collect_columns
from tidegate.planner.logical import ColumnSet, LogicalNode, define_node
from tidegate.planner.nodes.stateful import KeyedNode
from tidegate.planner.properties import ChangelogMode, StreamProperties, TimeAttribute
from tidegate.planner.signatures import describe_accumulators, describe_fold, describe_states
from tidegate.planner.type_inference import infer_schema
from tidegate.runtime.durations import format_duration
from tidegate.runtime.fields import Field, get_function_name
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.assigners import Cumulative, Session, Sliding, Tumbling, WindowAssigner
from tidegate.runtime.windows.evictors import Evictor
from tidegate.runtime.windows.folds import Fold
from tidegate.runtime.windows.functions import WindowFunction
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.runtime.windows.triggers import (
    ContinuousEventTimeTrigger,
    EventTimeTrigger,
    ProcessingTimeTrigger,
    PurgingTrigger,
    Trigger,
)
from tidegate.state.signatures import StateSignature

type JoinStyle = Literal["join", "co_group"]

_DEFAULT_TRIGGERS = {"event": EventTimeTrigger, "processing": ProcessingTimeTrigger, None: None}


@define_node
class WindowNode(KeyedNode):
    """The base of the window nodes: which windows a record is in, and when they fire."""

    operation: ClassVar[str] = "window"

    spec: WindowSpec
    trigger: Trigger[Any] | None = None
    evictor: Evictor[Any] | None = None

    @property
    def custom_trigger(self) -> Trigger[Any] | None:
        """`trigger`, or None if it is the assigner's default."""
        return None if type(self.trigger) is _DEFAULT_TRIGGERS[self.spec.assigner.clock] else self.trigger

    @property
    def has_fixed_size(self) -> bool:
        return type(self.spec.assigner) in (Tumbling, Sliding, Cumulative)

    @property
    def has_fixed_gap(self) -> bool:
        return type(self.spec.assigner) is Session and not callable(self.spec.assigner.gap)

    @property
    def is_order_sensitive(self) -> bool:
        """Whether a record can reach a window that has fired, so that its effect depends on when it arrives."""
        return self.spec.assigner.merging or self.spec.lateness > 0

    def format_arguments(self) -> list[str]:
        return [str(self.spec), *(repr(option) for option in (self.custom_trigger, self.evictor) if option)]

    def describe_state(self) -> StateSignature:
        return {
            "kind": "window",
            "window": _describe_assigner(self.spec.assigner),
            "lateness": format_duration(self.spec.lateness) if self.spec.lateness else None,
            "trigger or evictor": ", ".join(map(repr, filter(None, (self.custom_trigger, self.evictor)))) or None,
            "states": describe_states([self.custom_trigger], "trigger."),
        }

    def derive_properties(self) -> StreamProperties:
        if not self.input_properties.has_event_time:
            return StreamProperties()
        return StreamProperties(time_attribute=TimeAttribute(is_end_of_time=self.spec.assigner.clock is None))


@define_node
class WindowAggregate(WindowNode):
    """Emits a row of the key, the window bounds and the built-in `aggregates` each time that a window fires."""

    aggregates: Mapping[str, Aggregate]

    @cached_property
    def accumulator(self) -> CompositeAccumulator:
        return CompositeAccumulator(dict(self.aggregates), describe_accumulators(self.aggregates))

    @property
    def fields(self) -> list[Field]:
        return [*self.accumulator.fields, *self.keys]

    @property
    def applies_corrections(self) -> bool:
        """A window that counts or evicts its records takes each firing as a record."""
        has_time_trigger = self.custom_trigger is None or type(self.custom_trigger) is ContinuousEventTimeTrigger
        is_supported = self.spec.assigner.clock == "event" and has_time_trigger and not self.evictor
        return is_supported and self.input_properties.changelog_mode != "append"

    @property
    def is_vectorizable(self) -> bool:
        """Whether the result can be computed from columns alone. Only then are the output batches frames."""
        if self.spec.assigner.clock == "event":
            has_supported_assigner = self.has_fixed_size or self.has_fixed_gap
        else:
            has_supported_assigner = self.has_fixed_size and not self.input_properties.has_event_time
        return (
            has_supported_assigner
            and not (self.custom_trigger or self.evictor or self.applies_corrections)
            and self.input_properties.is_tabular
            and all(field.columnar for field in self.fields)
        )

    def format_arguments(self) -> list[str]:
        return [*super().format_arguments(), repr(self.accumulator)]

    def describe_state(self) -> StateSignature:
        signature = super().describe_state() | {"fold": "aggregate", "aggregates": self.accumulator.signature}
        # The state of corrected aggregates cannot be converted, so any edit of them is refused.
        return signature | {"corrected aggregates": repr(self.accumulator) if self.applies_corrections else None}

    def derive_properties(self) -> StreamProperties:
        changelog_mode, unique_key = self._derive_changelog_mode_and_key()
        properties = replace(
            super().derive_properties(), changelog_mode=changelog_mode, unique_key=unique_key, has_firings=True
        )
        if not self.is_vectorizable:
            return properties
        input_schema = self.input_properties.schema
        schema = None if input_schema is None else infer_schema(self._build_empty_result, input_schema)
        return replace(properties, schema=schema, is_tabular=True)

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns(self.fields) if self.is_vectorizable else None

    def _derive_changelog_mode_and_key(self) -> tuple[ChangelogMode, tuple[str, ...] | None]:
        window_key = tuple(replace(self.spec, lateness=0).list_result_columns([]))
        if isinstance(self.custom_trigger, PurgingTrigger):
            return "append", None  # Each firing is an increment.
        if not (self.custom_trigger or self.spec.lateness):
            return "append", window_key
        # A merged session replaces rows that have other bounds.
        return ("retract", None) if self.spec.assigner.merging else ("upsert", window_key)

    def _build_empty_result(self, empty_input: pl.DataFrame) -> pl.DataFrame:
        """The type of the window bounds is known only at run time, so it is Null."""

        def select_fields(fields: list[Field]) -> list[pl.Series]:
            return [empty_input.select(field.to_expression(empty_input.schema)).to_series() for field in fields]

        accumulator, empty_integers = self.accumulator, pl.Series([], dtype=pl.Int64)
        results = accumulator.build_result_frame(
            accumulator.build_accumulator_frame(select_fields(accumulator.fields), empty_integers)
        )
        typed_columns = dict(zip(self.spec.key_names, select_fields(list(self.keys)))) | results.to_dict()
        typed_columns["revision"] = empty_integers
        names = self.spec.list_result_columns(results.columns)
        return pl.DataFrame({name: typed_columns.get(name, pl.Series([], dtype=pl.Null)) for name in names})


@define_node
class PreAggregate(LogicalNode):
    """Merges on-time records into partial aggregates, before the shuffle to the `WindowAggregate` that consumes it.

    Possibly late records pass through unchanged, so the node has the properties of its input.
    """

    spec: WindowSpec
    aggregates: Mapping[str, Aggregate]

    @property
    def default_name(self) -> str:
        return "pre-aggregate"

    @cached_property
    def accumulator(self) -> CompositeAccumulator:
        return CompositeAccumulator(dict(self.aggregates))

    def format_arguments(self) -> list[str]:
        return [str(self.spec), repr(self.accumulator)]

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        return collect_columns(self.accumulator.fields, output_columns)


@define_node
class PythonWindow(WindowNode):
    """Accumulates each window's records with `fold`, and passes the result to `function` when the window fires."""

    fold: Fold
    function: WindowFunction

    def format_arguments(self) -> list[str]:
        function_names = [] if self.function.function is None else [get_function_name(self.function.function)]
        return [*super().format_arguments(), repr(self.fold), *function_names]

    def describe_state(self) -> StateSignature:
        signature = super().describe_state() | describe_fold(self.fold)
        return signature | {"states": signature["states"] | describe_states([self.function.function])}


@define_node
class WindowJoin(WindowNode):
    """Calls `function` on the records of two inputs that share a key and a window: for each pair, or on both lists."""

    style: JoinStyle
    function: Callable[[Any, Any], Any]

    @property
    def default_name(self) -> str:
        return self.build_name(self.style)

    @property
    def late_record_properties(self) -> StreamProperties:
        return self.input_properties.to_python_objects() if self.is_order_sensitive else self.input_properties

    def format_arguments(self) -> list[str]:
        return [*super().format_arguments(), self.style, get_function_name(self.function)]

    def describe_state(self) -> StateSignature:
        signature: StateSignature = super().describe_state() | {"fold": "records of two inputs"}
        return signature | {"states": signature["states"] | describe_states([self.function])}


def _describe_assigner(assigner: WindowAssigner) -> StateSignature:
    """A user's assigner is described by its `repr`."""
    clock = None if assigner.clock == "event" else assigner.clock
    if isinstance(assigner, Sliding) and type(assigner).__repr__ is Sliding.__repr__:
        every = None if assigner.every == assigner.size else assigner._format_length(assigner.every)
        return {
            "type": "Sliding" if every else "Tumbling",
            "size": assigner._format_length(assigner.size),
            "every": every,
            "offset": format_duration(assigner.offset) if assigner.offset else None,
            "tz": assigner.tz,
            "clock": clock,
        }
    if isinstance(assigner, Session) and type(assigner).__repr__ is Session.__repr__:
        gap = get_function_name(assigner.gap) if callable(assigner.gap) else format_duration(assigner.gap)
        return {"type": "Session", "gap": gap, "clock": clock}
    return {"type": repr(assigner)}
