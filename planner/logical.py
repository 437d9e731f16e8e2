"""The logical plan: an immutable graph of nodes that say what a job computes, and not which operators compute it."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, dataclass_transform

from tidegate.planner.properties import StreamProperties, merge_properties
from tidegate.runtime.errors import PlanError
from tidegate.runtime.job_graph import DEAD_LETTERS, MAIN_OUTPUT, Routing
from tidegate.runtime.lateness import LATE_TAG_PREFIX
from tidegate.runtime.source import Source
from tidegate.state.signatures import StateSignature

type ColumnSet = frozenset[str] | None  # None stands for all columns.


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
def define_node[T](node_class: type[T]) -> type[T]:
    """Make a node class a frozen dataclass. Nodes compare by identity, because `==` on expressions builds another."""
    return dataclass(frozen=True, eq=False, repr=False, kw_only=True)(node_class)


@dataclass(frozen=True)
class LogicalEdge:
    """One output of `node`, and how its records reach the consumer."""

    node: LogicalNode
    output_tag: str = MAIN_OUTPUT
    routing: Routing = "forward"
    input_index: int = 0  # Distinguishes the inputs of a join or of connected streams.

    @property
    def properties(self) -> StreamProperties:
        if self.output_tag == MAIN_OUTPUT:
            return self.node.properties
        if self.output_tag.startswith(LATE_TAG_PREFIX):
            return self.node.late_record_properties
        return self.node.properties.to_python_objects()


@define_node
class LogicalNode:
    """A step of a job. Its fields hold expressions, user functions and plain data, and never an engine closure."""

    is_sink: ClassVar[bool] = False
    # "rejects": its input must have no weights. "forwards": it treats each row alike, whatever its weight.
    # "applies": it applies deletions, so it also receives a window's corrections as deletions and insertions.
    changelog_support: ClassVar[Literal["rejects", "forwards", "applies"]] = "rejects"

    inputs: tuple[LogicalEdge, ...] = ()  # Edges with the same `input_index` form a union.
    name: str = ""  # Unique in a `LogicalPlan`, and empty before the node is in one. State is stored under it.
    has_explicit_name: bool = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.format_arguments())})"

    @property
    def default_name(self) -> str:
        """The step name unless the user gives one. It is a stored format: a changed name orphans saved state."""
        raise NotImplementedError

    def format_arguments(self) -> list[str]:
        """Return the fields that `tidegate explain` shows."""
        return []

    def derive_properties(self) -> StreamProperties:
        """Compute the properties of the main output, or raise `PlanError` if the node does not fit its input."""
        return self.input_properties

    def get_required_columns(self, output_columns: ColumnSet) -> ColumnSet:
        """Return the input columns that the node needs, given the `output_columns` that its consumers need."""
        return None

    def describe_state(self) -> StateSignature | None:
        """Return what the node's state means, as JSON data with a `kind`, or None if it has no state.

        It is a stored format: a restore is refused if an entry differs. The key of a keyed node is added for it.
        """
        return None

    @property
    def external_source(self) -> Source[Any] | None:
        """The source that the node reads, apart from its inputs."""
        return None

    @property
    def applies_corrections(self) -> bool:
        return self.changelog_support == "applies"

    @property
    def late_record_properties(self) -> StreamProperties:
        """The properties of the side output for late records."""
        return self.input_properties

    @property
    def input_properties(self) -> StreamProperties:
        return merge_properties([edge.properties for edge in self.inputs])

    @cached_property
    def properties(self) -> StreamProperties:
        return self.derive_properties()

    def refresh_properties(self) -> None:
        """Derive the cached `properties` again, after the schema of an upstream source has changed."""
        self.validate_changelog_input()
        vars(self)["properties"] = self.derive_properties()

    def validate_changelog_input(self) -> None:
        if self.changelog_support == "rejects" and any(edge.properties.has_weights for edge in self.inputs):
            raise PlanError(
                f"Step {self.default_name!r} can only append, but its input is a changelog, which updates and deletes "
                "rows. Call to_changelog() first, which adds an `op` column, or write to a sink that has a key, such "
                "as tg.PostgresSink(..., key=...) or tg.KafkaSink(..., key=...)."
            )

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with `changes` that leave its output as it is. Unlike `replace`, it keeps `properties`."""
        node = replace(self, **changes)
        vars(node)["properties"] = self.properties
        return node


def list_upstream_nodes(roots: Iterable[LogicalNode], excluded: Container[LogicalNode] = ()) -> list[LogicalNode]:
    """Return `roots` and every node that feeds them, each once and after its inputs. The search stops at `excluded`."""
    ordered_nodes: dict[LogicalNode, None] = {}
    stack = [(root, False) for root in roots]  # Not recursive, because a plan can be deeper than the recursion limit.
    while stack:
        node, has_visited_inputs = stack.pop()
        if has_visited_inputs:
            ordered_nodes[node] = None
        elif node not in ordered_nodes and node not in excluded:
            stack += [(node, True), *((edge.node, False) for edge in reversed(node.inputs))]
    return list(ordered_nodes)


class NameAllocator:
    """Makes default step names unique.

    >>> allocator = NameAllocator(["print"])
    >>> [allocator.allocate_name(name) for name in ("select", "print", "select")]
    ['select', 'print #2', 'select #2']
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self._used_names = {DEAD_LETTERS, *reserved_names}
        self._counts = Counter[str]()

    def allocate_name(self, default_name: str) -> str:
        while True:
            self._counts[default_name] += 1
            name = default_name if (count := self._counts[default_name]) == 1 else f"{default_name} #{count}"
            if name not in self._used_names:
                self._used_names.add(name)
                return name


@dataclass(frozen=True)
class LogicalPlan:
    """Named nodes that all reach a sink. Each comes after its inputs, and their order numbers the chains."""

    nodes: Sequence[LogicalNode]
    dead_letter_errors: bool = False  # The job has on_error="dead_letters".
    allows_compilation: bool = True
    compiled_steps: frozenset[str] = frozenset()  # The names of the nodes that get a compiled operator.

    def find_consumers(self) -> dict[LogicalNode, list[LogicalNode]]:
        """Return the consumers of each node, one entry for each edge."""
        consumers: dict[LogicalNode, list[LogicalNode]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for edge in node.inputs:
                consumers[edge.node].append(node)
        return consumers

    def rewrite_nodes(self, rewrite_node: Callable[[LogicalNode], LogicalNode]) -> LogicalPlan:
        """Return a plan in which each node is replaced by `rewrite_node(node)`, which must have the same output.

        `rewrite_node` receives a node whose inputs are already rewritten, so it can be a copy: identify it by `name`.
        It returns that node, an earlier node, or a new subgraph. New nodes take the position of the node that they
        replace, and get their default name if they have none.
        """
        allocator = NameAllocator(node.name for node in self.nodes)
        replacements: dict[LogicalNode, LogicalNode] = {}
        rewritten_nodes: dict[LogicalNode, None] = {}
        for original in self.nodes:
            replacement = rewrite_node(reconnect_inputs(original, replacements))
            named_nodes: dict[LogicalNode, LogicalNode] = {}
            for new_node in list_upstream_nodes([replacement], excluded=rewritten_nodes):
                node = reconnect_inputs(new_node, named_nodes)
                if not node.name:
                    node = node.copy_with(name=allocator.allocate_name(node.default_name))
                named_nodes[new_node], rewritten_nodes[node] = node, None
            replacements[original] = named_nodes.get(replacement, replacement)
        return replace(self, nodes=remove_unused_nodes(rewritten_nodes))


def reconnect_inputs(node: LogicalNode, replacements: dict[LogicalNode, LogicalNode]) -> LogicalNode:
    """Return `node`, or a copy of it if `replacements` has a new version of one of its inputs."""
    inputs = tuple(replace(edge, node=replacements.get(edge.node, edge.node)) for edge in node.inputs)
    return node if inputs == node.inputs else node.copy_with(inputs=inputs)


def remove_unused_nodes(nodes: Iterable[LogicalNode]) -> tuple[LogicalNode, ...]:
    """Return the `nodes` that reach a sink, in their order."""
    nodes = tuple(nodes)
    used_nodes = set(list_upstream_nodes(node for node in nodes if node.is_sink))
    return tuple(node for node in nodes if node in used_nodes)
