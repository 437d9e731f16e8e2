"""A kernel is a function that is compiled, for given shapes and captured values, to a loop over columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from tidegate.compiler import shapes
from tidegate.compiler.backend import library
from tidegate.compiler.backend.codegen import ENTRY_POINT, generate_assembly
from tidegate.compiler.backend.jit import NativeModule, compile_assembly
from tidegate.compiler.columns import PackedValues, Words
from tidegate.compiler.frontend.captures import Captures
from tidegate.compiler.frontend.kernel_tracer import TracedKernel, trace_kernel
from tidegate.compiler.memory import from_words, get_address, to_words
from tidegate.compiler.shapes import Shape
from tidegate.compiler.state_table import StateTable

_MIN_OUTPUT_CAPACITY = 8192
_MIN_HEAP_BYTES = 1 << 18
_HEAP_BYTES_PER_RECORD = 64

_run_ids = count(1)


@dataclass(frozen=True)
class KernelOutput:
    record_indices: Words  # Of the record that emitted each value.
    values: PackedValues


@dataclass(frozen=True)
class KernelResult:
    stop: int  # The index of the first record that is not processed. It has had no effect.
    is_abandoned: bool  # CPython must process that record. Otherwise the kernel can continue with it.
    outputs: dict[str, KernelOutput]


def compile_kernel(
    function: Callable[[], Any],
    inputs: Mapping[str, Shape],
    state: Mapping[str, Shape] | None = None,
    overrides: Mapping[Any, Any] | None = None,
) -> Kernel:
    """Compile `function`, or raise UnsupportedCodeError. It is called once for each record, and uses the intrinsics of
    `kernel_tracer`. Each function in `overrides` is compiled in place of its key.
    """
    return Kernel(trace_kernel(function, inputs, state or {}, overrides or {}, Captures()))


class Kernel:
    def __init__(self, traced: TracedKernel) -> None:
        self.signature, self.captures = traced.signature, traced.captures
        self.referenced_objects = traced.program.referenced_objects
        nodes = traced.program.list_live_nodes()
        self.used_input_columns = {node.attribute for node in nodes if node.operation == "input"}
        self.uses_heap = any(node.operation == "call" for node in nodes)
        self.input_count = sum(map(shapes.count_words, self.signature.inputs.values()))
        self.output_widths = {name: shapes.count_words(shape) for name, shape in self.signature.outputs.items()}
        module = NativeModule(compile_assembly(generate_assembly(traced.program, self.input_count, self.output_widths)))
        self.address, self.function = module.get_address(ENTRY_POINT), module.get_function(ENTRY_POINT, 3)


class KernelInvocation:
    """A kernel with its arguments. The caller must verify `kernel.captures.is_current()` before each run."""

    def __init__(
        self,
        kernel: Kernel,
        inputs: Mapping[str, PackedValues],
        table: StateTable | None = None,
        slots: Words | None = None,
    ) -> None:
        """`slots` has the row of `table` for each record."""
        self.kernel, self._table = kernel, table
        self.context = np.zeros(
            library.CONTEXT_HEADER_SIZE + kernel.input_count + 2 * len(kernel.output_widths), np.int64
        )
        self._buffers: list[Any] = []
        columns = (
            column for name, shape in kernel.signature.inputs.items() for column in inputs[name].widen_to(shape).columns
        )
        for index, column in enumerate(columns):
            if index in kernel.used_input_columns:
                self.context[library.CONTEXT_HEADER_SIZE + index] = get_address(to_words(column, self._buffers))
        if table is not None and slots is not None:
            assert table.variables == kernel.signature.state
            table.retain_buffers([*self._buffers, *kernel.referenced_objects])
            self.context[library.SLOTS] = get_address(to_words(slots, self._buffers))

    def run(self, start: int, stop: int) -> KernelResult:
        """Process records from `start`, until `stop`, an abandoned record or a full buffer."""
        matrices = self.allocate_buffers(stop - start)
        return self.collect_result(matrices, self.kernel.function(get_address(self.context), start, stop), start)

    def run_until_abandoned(self, start: int, stop: int) -> int:
        """Like `run`, for a kernel without outputs. Return the index of the abandoned record, or `stop`."""
        while (result := self.run(start, stop)).stop < stop and not result.is_abandoned:
            start = result.stop
        return result.stop

    def get_row_count_address(self, output: str) -> int:
        index = (
            library.CONTEXT_HEADER_SIZE + self.kernel.input_count + 2 * list(self.kernel.output_widths).index(output)
        )
        return get_address(self.context[index:])

    def allocate_buffers(self, record_count: int) -> dict[str, Words]:
        """Prepare `context` for a call of the kernel's function, and return the matrix of each output."""
        context, capacity = self.context, max(record_count + 1, _MIN_OUTPUT_CAPACITY)
        context[[library.STATUS, library.RUN_ID, library.OUTPUT_CAPACITY]] = library.COMPLETED, next(_run_ids), capacity
        self._heap = np.empty(
            (_MIN_HEAP_BYTES + _HEAP_BYTES_PER_RECORD * record_count) * self.kernel.uses_heap, np.uint8
        )
        context[[library.HEAP_CURSOR, library.HEAP_END]] = (
            get_address(self._heap),
            get_address(self._heap) + len(self._heap),
        )
        if self._table is not None:
            context[library.STATE_ADDRESS] = self._table.header[library.ROWS] + 8
            context[library.ROW_BYTES] = 8 * self._table.header[library.ROW_WIDTH]
        matrices = [np.empty((width + 1, capacity), np.int64) for width in self.kernel.output_widths.values()]
        context[len(context) - 2 * len(matrices) :] = [word for matrix in matrices for word in (0, get_address(matrix))]
        return dict(zip(self.kernel.output_widths, matrices))

    def collect_result(self, matrices: Mapping[str, Words], stop: int, start: int) -> KernelResult:
        if self._table is not None:
            self._table.retain_buffers([self._heap])
        row_counts = self.context[len(self.context) - 2 * len(matrices) :: 2].tolist()
        outputs = {}
        for (name, shape), matrix, row_count in zip(
            self.kernel.signature.outputs.items(), matrices.values(), row_counts
        ):
            # A view would keep a mostly unused matrix in memory.
            used = matrix[:, :row_count].copy() if 4 * row_count < matrix.shape[1] else matrix[:, :row_count]
            outputs[name] = KernelOutput(used[0], from_words(shape, used[1:]))
        status = self.context[library.STATUS]
        return KernelResult(
            stop, status == library.ABANDONED or (status == library.BUFFER_FULL and stop == start), outputs
        )
