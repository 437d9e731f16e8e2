"""Builds the node table that the native functions interpret."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tidegate.compiler.memory import get_address
from tidegate.connectors.formats.avro import native
from tidegate.connectors.formats.avro.schema import TEMPORAL_TYPES, AvroType

_SCALAR_SIZES = {"boolean": 1, "float": 4, "double": 8}
_OPERATIONS = {
    **dict.fromkeys(("null", "record"), native.RECORD),
    **dict.fromkeys(("int", "long"), native.VARINT),
    **dict.fromkeys(_SCALAR_SIZES, native.SCALAR),
    **dict.fromkeys(("union", "enum"), native.UNION),
    **dict.fromkeys(("array", "map"), native.ARRAY),
    **dict.fromkeys(("bytes", "string", "fixed"), native.BYTES),
}


@dataclass(eq=False)
class Node:
    """A value of the type `writer`. The constants in `native` describe the other fields."""

    writer: AvroType
    path: str
    operation: int
    size: int = -1
    minimum: int = -(2**63)
    maximum: int = 2**63 - 1
    children: list[Node] = field(default_factory=list)
    reader: AvroType | None = None  # None if the value is skipped.
    reader_union: AvroType | None = None  # Set if `reader` is a branch of this union.
    reason: str = ""  # Why a REJECT node rejects.
    words: Any = None  # The column of the current batch.
    value_count: int = 0

    @classmethod
    def from_type(cls, writer: AvroType, path: str) -> Node:
        node = cls(writer, path, _OPERATIONS[writer.kind])
        node.size = writer.size if writer.kind == "fixed" else _SCALAR_SIZES.get(writer.kind, -1)
        if writer.kind == "boolean":
            node.maximum = 1
        elif writer.kind == "int":
            node.minimum, node.maximum = -(2**31), 2**31 - 1
        return node

    def restrict_range(self, logical_type: str, factor: int = 1) -> None:
        """Accept only values that are valid for `logical_type` after multiplication by `factor`."""
        temporal_type = TEMPORAL_TYPES[logical_type]
        self.minimum = max(self.minimum, -(-temporal_type.min_value // factor))
        self.maximum = min(self.maximum, temporal_type.max_value // factor)

    def list_subtree(self) -> list[Node]:
        """Return the nodes in breadth-first order, in which each node's children are adjacent."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes


def build_table(nodes: list[Node]) -> np.ndarray[Any, Any]:
    """`nodes` is the result of `list_subtree`. The table contains its own address, so it must not be copied."""
    table = np.array([(n.operation, 0, 0, n.size, n.minimum, n.maximum, 0, len(n.children)) for n in nodes], np.int64)
    child_counts = table[:, native.CHILD_COUNT]
    table[:, native.FIRST_CHILD] = get_address(table) + native.NODE_BYTES * (1 + np.cumsum(child_counts) - child_counts)
    return table


def get_data_address(data: bytes) -> int:
    return get_address(np.frombuffer(data, np.uint8))


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
