"""The typed IR: a list of instructions that processes one record.

It has no branches. Both sides of a conditional are computed, `select` chooses the result, and each effect takes a
predicate. The only control flow is a do-while `loop`, and `guard`, which abandons the record.

| Operation | Arguments | Attribute |
|---|---|---|
| An LLVM instruction or intrinsic, such as `add`, `icmp slt`, `select` or `llvm.floor` | Its operands | |
| `constant` | | The value |
| `input` | | The input column's index |
| `load_state`, `store_state` | None, or the word | The word's index in the record's state row |
| `load_state_at` | A slot | The word's index in that state row |
| `load_word` | The address | |
| `call` | The predicate, then words | A function name in `backend.library` |
| `call_float` | The predicate, then floats | A function name in the C math library |
| `guard` | The condition under which the record is abandoned | |
| `emit` | The predicate, then words | The output's name |
| `loop`, `end_loop` | None, or the condition to repeat | The loop's id |
| `load_register`, `store_register` | None, or the word | The register's id |
"""

import struct
from dataclasses import dataclass
from typing import Any, Literal

from tidegate.compiler.errors import UnsupportedCodeError

type NodeType = Literal["i64", "double", "i1", "void"]

_MAX_NODES = 20_000


@dataclass(eq=False, slots=True)
class Node:
    operation: str
    type: NodeType
    arguments: tuple[Node, ...]
    attribute: Any = None
    has_effect: bool = False  # The node is kept even if its result is unused.


class Program:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.referenced_objects: list[Any] = []  # Their addresses are constants in `nodes`.
        self._pure_nodes: dict[tuple[Any, ...], Node] = {}

    def add_node(self, operation: str, node_type: NodeType, *arguments: Node, attribute: Any = None) -> Node:
        """Return a node whose result depends only on its arguments. An equal earlier node is reused."""
        key = operation, node_type, arguments, attribute
        if key not in self._pure_nodes:
            self._pure_nodes[key] = self.add_effect(operation, node_type, *arguments, attribute=attribute)
            self._pure_nodes[key].has_effect = False
        return self._pure_nodes[key]

    def add_effect(self, operation: str, node_type: NodeType, *arguments: Node, attribute: Any = None) -> Node:
        if len(self.nodes) >= _MAX_NODES:
            raise UnsupportedCodeError(f"the function needs more than {_MAX_NODES} instructions")
        self.nodes.append(Node(operation, node_type, arguments, attribute, has_effect=True))
        return self.nodes[-1]

    def add_constant(self, value: float) -> Node:
        if type(value) is float:
            return self.add_node("constant", "double", attribute=struct.unpack("q", struct.pack("d", value))[0])
        return self.add_node("constant", "i1" if type(value) is bool else "i64", attribute=int(value))

    def apply_operation(self, operation: str, *operands: Node | float) -> Node:
        """Return the node of an LLVM instruction or intrinsic. Numbers among `operands` become constants."""
        nodes = [operand if isinstance(operand, Node) else self.add_constant(operand) for operand in operands]
        if operation == "select" and (nodes[1] is nodes[2] or nodes[0].operation == "constant"):
            return nodes[1] if nodes[0].attribute else nodes[2]
        is_test = "cmp " in operation or operation.endswith(".overflow")
        return self.add_node(operation, "i1" if is_test else nodes[-1].type, *nodes)

    def discard_effects(self, first_index: int) -> None:
        for node in self.nodes[first_index:]:
            node.has_effect = False

    def list_live_nodes(self) -> list[Node]:
        live_nodes = set[Node]()
        for node in reversed(self.nodes):
            if node.has_effect or node in live_nodes:
                live_nodes.update((node, *node.arguments))
        return [node for node in self.nodes if node in live_nodes]
