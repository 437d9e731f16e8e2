"""Translates the IR to an LLVM function `run(context, start, stop)` that loops over a range of records.

It returns the index of the first record that it has not processed. That record has had no effect.
"""

from collections.abc import Mapping
from typing import Any

from tidegate.compiler.backend import library
from tidegate.compiler.backend.jit import load_native_module
from tidegate.compiler.backend.native_functions import format_integer, link_functions
from tidegate.compiler.backend.primitives import find_symbol
from tidegate.compiler.ir import Node, Program

ENTRY_POINT = "run"

_CONVERSIONS = ("bitcast", "sitofp")
_INLINED_FUNCTIONS = (library.get_byte_count, library.slice_bytes)  # Kernels share one copy of each other.
_TYPE_SUFFIXES = {"i64": "i64", "double": "f64"}


def generate_assembly(program: Program, input_count: int, output_widths: Mapping[str, int]) -> str:
    """An output is a matrix with one row for the record index, and one for each word."""
    return _Generator(input_count, output_widths).generate_function(program.list_live_nodes())


class _Generator:
    def __init__(self, input_count: int, output_widths: Mapping[str, int]) -> None:
        self._output_indices = {name: index for index, name in enumerate(output_widths)}
        self._first_output_word = library.CONTEXT_HEADER_SIZE + input_count
        self._prologue: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._library_functions: dict[Any, None] = {}
        self._operands: dict[Node, str] = {}
        self._names: dict[Any, str] = {}  # Of loops, registers and context words.

    def generate_function(self, nodes: list[Node]) -> str:
        for index, node in enumerate(nodes):
            self._operands[node] = self._generate_node(node, f"%v{index}")
        counts = [
            (f"%count{index}", self._get_context_address(self._first_output_word + 2 * index))
            for index in self._output_indices.values()
        ]
        status = self._get_context_address(library.STATUS)
        lines = [
            f"define i64 @{ENTRY_POINT}(i64 %context.word, i64 %start, i64 %stop) nounwind {{",
            "entry:\n%context = inttoptr i64 %context.word to ptr",
            *self._prologue,
            *(f"{count} = alloca i64\n{count}.initial = load i64, ptr {address}" for count, address in counts),
            *(f"store i64 {count}.initial, ptr {count}" for count, _ in counts),
            "br label %head\nhead:\n%index = phi i64 [%start, %entry], [%next, %commit]",
            *(f"{count}.committed = load i64, ptr {count}" for count, _ in counts),
            "%has_record = icmp slt i64 %index, %stop\nbr i1 %has_record, label %record, label %exit\nrecord:",
            *self._body,
            "br label %commit\ncommit:\n%next = add i64 %index, 1\nbr label %head",
            f"abandon:\nstore i64 {library.ABANDONED}, ptr {status}\nbr label %exit",
            f"full:\nstore i64 {library.BUFFER_FULL}, ptr {status}\nbr label %exit\nexit:",
            *(f"store i64 {count}.committed, ptr {address}" for count, address in counts),
            "ret i64 %index\n}",
        ]
        return "\n".join([*lines, *self._declarations, link_functions(self._library_functions)])

    def _get_context_address(self, word_index: int) -> str:
        if (key := ("address", word_index)) not in self._names:
            self._names[key] = f"%address{word_index}"
            self._prologue.append(f"%address{word_index} = getelementptr i64, ptr %context, i64 {word_index}")
        return self._names[key]

    def _load_context_word(self, word_index: int, word_type: str = "ptr") -> str:
        if (key := ("word", word_index)) not in self._names:
            self._names[key] = f"%word{word_index}"
            self._prologue.append(f"%word{word_index} = load {word_type}, ptr {self._get_context_address(word_index)}")
        return self._names[key]

    def _get_state_address(self, result: str, word_index: int, slot: str = "%slot") -> str:
        if (key := ("row", slot)) not in self._names:
            self._names[key] = row = f"{result}.row"
            if slot == "%slot":
                self._body += [
                    f"%slot.address = getelementptr i64, ptr {self._load_context_word(library.SLOTS)}, i64 %index",
                    "%slot = load i64, ptr %slot.address",
                ]
            self._body += [
                f"{row}.offset = mul i64 {slot}, {self._load_context_word(library.ROW_BYTES, 'i64')}",
                f"{row} = getelementptr i8, ptr {self._load_context_word(library.STATE_ADDRESS)}, i64 {row}.offset",
            ]
        self._body.append(f"{result}.address = getelementptr i64, ptr {self._names[key]}, i64 {word_index}")
        return f"{result}.address"

    def _get_register(self, register_id: Any) -> str:
        if (key := ("register", register_id)) not in self._names:
            self._names[key] = f"%register{len(self._names)}"
            self._prologue.append(f"{self._names[key]} = alloca i64")
        return self._names[key]

    def _branch_if(self, condition: str, target: str, next_label: str) -> None:
        self._body.append(f"br i1 {condition}, label {target}, label {next_label}\n{next_label[1:]}:")

    def _generate_node(self, node: Node, result: str) -> str:
        """Append the instructions of `node`, and return the operand that holds its value."""
        values = [self._operands[argument] for argument in node.arguments]
        typed = [f"{argument.type} {value}" for argument, value in zip(node.arguments, values)]
        append = self._body.append
        match node.operation:
            case "constant":
                return f"0x{node.attribute % 2**64:016X}" if node.type == "double" else format_integer(node.attribute)
            case "input":
                column = self._load_context_word(library.CONTEXT_HEADER_SIZE + node.attribute)
                append(f"{result}.address = getelementptr i64, ptr {column}, i64 %index")
                append(f"{result} = load i64, ptr {result}.address")
            case "load_state" | "load_state_at":
                append(f"{result} = load i64, ptr {self._get_state_address(result, node.attribute, *values)}")
            case "store_state":
                append(f"store {typed[0]}, ptr {self._get_state_address(result, node.attribute)}")
            case "load_word":
                append(f"{result}.address = inttoptr {typed[0]} to ptr\n{result} = load i64, ptr {result}.address")
            case "load_register":
                append(f"{result} = load i64, ptr {self._get_register(node.attribute)}")
            case "store_register":
                append(f"store {typed[0]}, ptr {self._get_register(node.attribute)}")
            case "loop":
                self._names[node.attribute] = result
                append(f"br label {result}\n{result[1:]}:")
            case "end_loop":
                self._branch_if(values[0], self._names[node.attribute], result)
            case "guard":
                self._branch_if(values[0], "%abandon", result)
            case "emit":
                self._generate_emit(self._output_indices[node.attribute], values[0], ["%index", *values[1:]], result)
            case "call":
                self._generate_call(node.attribute, values[0], typed[1:], result)
            case "call_float":
                call = f"call double inttoptr (i64 {find_symbol(node.attribute)} to ptr)({', '.join(typed[1:])})"
                append(
                    f"br label {result}.test\n{result[1:]}.test:\n"
                    f"br i1 {values[0]}, label {result}.call, label {result}.end\n"
                    f"{result[1:]}.call:\n{result}.value = {call}\nbr label {result}.end\n"
                    f"{result[1:]}.end:\n{result} = phi double [0.0, {result}.test], [{result}.value, {result}.call]"
                )
            case "select":
                append(f"{result} = select {', '.join(typed)}")
            case operation if operation in _CONVERSIONS:
                append(f"{result} = {operation} {typed[0]} to {node.type}")
            case operation if operation.endswith(".overflow"):
                name = f"llvm.{operation.removesuffix('.overflow')}.with.overflow.i64"
                append(f"{result}.pair = {self._call_intrinsic(name, '{i64, i1}', typed)}")
                append(f"{result} = extractvalue {{i64, i1}} {result}.pair, 1")
            case operation if operation.startswith("llvm."):
                is_conversion = node.type != node.arguments[0].type
                name = operation if is_conversion else f"{operation}.{_TYPE_SUFFIXES[node.type]}"
                append(f"{result} = {self._call_intrinsic(name, node.type, typed)}")
            case operation:
                append(f"{result} = {operation} {node.arguments[0].type} {', '.join(values)}")
        return result

    def _call_intrinsic(self, name: str, result_type: str, typed: list[str]) -> str:
        self._declarations[f"declare {result_type} @{name}({', '.join(operand.split()[0] for operand in typed)})"] = (
            None
        )
        return f"call {result_type} @{name}({', '.join(typed)})"

    def _generate_emit(self, output_index: int, predicate: str, words: list[str], result: str) -> None:
        """The row is always written, and counted only if `predicate` holds, because a branch would be mispredicted."""
        capacity = self._load_context_word(library.OUTPUT_CAPACITY, "i64")
        matrix = self._load_context_word(self._first_output_word + 2 * output_index + 1)
        self._body.append(
            f"{result}.0 = load i64, ptr %count{output_index}\n{result}.is_full = icmp sge i64 {result}.0, {capacity}"
        )
        self._branch_if(f"{result}.is_full", "%full", result)
        for index, word in enumerate(words):
            self._body += [
                f"{result}.address{index} = getelementptr i64, ptr {matrix}, i64 {result}.{index}",
                f"store i64 {word}, ptr {result}.address{index}",
                f"{result}.{index + 1} = add i64 {result}.{index}, {capacity}",
            ]
        self._body += [
            f"{result}.increment = zext i1 {predicate} to i64\n{result}.count = add i64 {result}.0, {result}.increment",
            f"store i64 {result}.count, ptr %count{output_index}",
        ]

    def _generate_call(self, name: str, predicate: str, typed: list[str], result: str) -> None:
        function, callee = getattr(library, name), f"@{name}"
        register = self._get_register(result)
        self._body.append(
            f"store i64 0, ptr {register}\n"
            f"br i1 {predicate}, label {result}.call, label {result}.end\n{result[1:]}.call:"
        )
        if function is library.call_python:
            self._prologue.append(
                f"{result}.array = alloca i64, i64 {len(typed)}\n"
                f"{result}.arguments = ptrtoint ptr {result}.array to i64"
            )
            for index, argument in enumerate(typed[1:]):
                self._body.append(
                    f"{result}.{index} = getelementptr i64, ptr {result}.array, i64 {index}\n"
                    f"store {argument}, ptr {result}.{index}"
                )
            typed = [typed[0], f"i64 {result}.arguments"]
        if function in _INLINED_FUNCTIONS:
            self._library_functions[function] = None
        else:
            callee = f"inttoptr (i64 {load_native_module(function).get_address(name)} to ptr)"
        can_fail = function.__code__.co_varnames[0] == "context"
        self._body.append(f"{result}.value = call i64 {callee}({', '.join(['i64 %context.word'] * can_fail + typed)})")
        self._body.append(f"store i64 {result}.value, ptr {register}")
        if can_fail:
            self._body.append(f"{result}.status = load i64, ptr {self._get_context_address(library.STATUS)}")
            self._body.append(f"{result}.failed = icmp ne i64 {result}.status, 0")
            self._branch_if(f"{result}.failed", "%exit", f"{result}.succeeded")
        self._body.append(f"br label {result}.end\n{result[1:]}.end:\n{result} = load i64, ptr {register}")
