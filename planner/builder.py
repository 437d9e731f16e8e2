"""Collects the nodes that a front end creates, and names them."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

from tidegate.planner.logical import LogicalNode, LogicalPlan, NameAllocator, reconnect_inputs, remove_unused_nodes
from tidegate.planner.nodes.connectors import Scan, Sink
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.runtime.errors import PlanError
from tidegate.runtime.job_graph import DEAD_LETTERS
from tidegate.runtime.wire.code_bundle import CodePickler
from tidegate.state.passwords import mask_passwords


class StepName(NamedTuple):
    text: str
    is_explicit: bool = False


@dataclass
class PlanBuilder:
    """Holds names apart from the immutable nodes, because a user can rename a step that already has consumers."""

    step_names: dict[LogicalNode, StepName] = field(default_factory=dict)  # Every node, in creation order.
    # The nodes that existed at the last launch. A notebook cell that runs again replaces their sinks and names.
    _launched_nodes: set[LogicalNode] = field(default_factory=set)

    def record_launch(self) -> None:
        self._launched_nodes = set(self.step_names)

    def copy_without_sinks(self) -> PlanBuilder:
        return PlanBuilder({node: name for node, name in self.step_names.items() if not node.is_sink})

    def add_node(self, node: LogicalNode) -> None:
        """Add `node`, or raise `PlanError` if it is invalid, so that the traceback shows the user's line."""
        if any(edge.node not in self.step_names for edge in node.inputs):
            raise PlanError("These streams belong to different jobs. Read both from one Job.")
        node.refresh_properties()
        _pickle_fields(node)  # Fails early if they cannot be sent to a worker.
        name = node.default_name
        if isinstance(node, AssignTime) and (source_name := self.step_names[node.scan]).is_explicit:
            name = AssignTime.build_name(source_name.text)
        if node.is_sink:
            for other in [other for other in self.step_names if other.is_sink and self._replaces_sink(node, other)]:
                del self.step_names[other]
        self.step_names[node] = StepName(name)

    def _replaces_sink(self, sink: LogicalNode, other: LogicalNode) -> bool:
        if sink.default_name != other.default_name:
            return False
        if other in self._launched_nodes:
            return True
        return isinstance(sink, Sink) and sink.inputs == other.inputs and _pickle_fields(sink) == _pickle_fields(other)

    def rename_node(self, node: LogicalNode, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise PlanError(f"A step's name must be a non-empty string, not {name!r}.")
        name = mask_passwords(name)
        for other in self._launched_nodes & self.step_names.keys():
            if self.step_names[other] == StepName(name, is_explicit=True):
                self.step_names[other] = StepName(other.default_name)
        other_names = (step_name for other, step_name in self.step_names.items() if other is not node)
        if name == DEAD_LETTERS or StepName(name, is_explicit=True) in other_names:
            raise PlanError(f"Another step is already named {name!r}.")
        if isinstance(node, AssignTime) and isinstance(node.inputs[0].node, Scan):
            # `read(..., time=...).name(...)` names the source, which has the state.
            self.step_names[node], node = StepName(AssignTime.build_name(name)), node.scan
        self.step_names[node] = StepName(name, is_explicit=True)

    def build_plan(self, *, dead_letter_errors: bool = False) -> LogicalPlan:
        """Return the nodes that reach a sink. They are named before any rule runs, so that no rule shifts a ` #N`."""
        if not (nodes := remove_unused_nodes(self.step_names)):
            raise PlanError("The job has no sink. End a stream with write(...) or print(), or call collect() on it.")
        step_names = [self.step_names[node] for node in nodes]
        allocator = NameAllocator(text for text, is_explicit in step_names if is_explicit)
        named_nodes: dict[LogicalNode, LogicalNode] = {}
        for node, (text, is_explicit) in zip(nodes, step_names):
            name = text if is_explicit else allocator.allocate_name(mask_passwords(text))
            named_nodes[node] = reconnect_inputs(node, named_nodes).copy_with(name=name, has_explicit_name=is_explicit)
        return LogicalPlan(tuple(named_nodes.values()), dead_letter_errors)


def _pickle_fields(node: LogicalNode) -> bytes:
    try:
        (pickler := CodePickler()).dump(
            [getattr(node, node_field.name) for node_field in fields(node) if node_field.name != "inputs"]
        )
    except Exception as error:
        raise PlanError(
            f"Step {node.default_name!r} cannot be sent to a worker: {error}. Connections, locks, open files and "
            "generators cannot be pickled. Create them in the open() method of a callable object."
        ) from None
    return pickler.file.getvalue()
