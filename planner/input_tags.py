"""The step that lowering inserts before a window join whose batches can mix both inputs."""

from dataclasses import replace

from tidegate.planner.logical import LogicalEdge, LogicalNode, define_node
from tidegate.planner.nodes.windows import WindowJoin
from tidegate.planner.properties import StreamProperties


@define_node
class TagInput(LogicalNode):
    """Pairs each record with `input_index`. Only lowering creates this node."""

    input_index: int

    @property
    def default_name(self) -> str:
        return "tag side"

    def derive_properties(self) -> StreamProperties:
        return self.input_properties.to_python_objects()


def insert_input_tags(node: LogicalNode) -> LogicalNode:
    """Tag the records of a join that may have a reorder buffer, because that emits batches that mix both inputs."""
    if not (isinstance(node, WindowJoin) and node.is_order_sensitive):
        return node
    tag_nodes = (
        TagInput(inputs=(replace(edge, routing="forward", input_index=0),), input_index=edge.input_index)
        for edge in node.inputs
    )
    return node.copy_with(inputs=tuple(LogicalEdge(tag_node, routing="hash") for tag_node in tag_nodes))
