"""Executors for `map`, `flat_map`, `filter` and `key_by`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.columns import PackedValues
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.kernel_tracer import emit_value, read_constant_input, read_input
from tidegate.compiler.kernel import KernelInvocation, KernelOutput
from tidegate.compiler.shapes import Shape, StructShape
from tidegate.compiler.state_table import KEY, validate_key_shape
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.executor import Execution, Executor, KernelCache, Progress, pack_records
from tidegate.runtime.compiled.overrides import iter_results, read_field
from tidegate.runtime.fields import Field
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.values.keys import build_key_frame


class StatelessExecutor(Executor):
    keeps_records = False  # The output has the input's records, so the function must not modify them.

    def __init__(self, process_record: Callable[[], None]) -> None:
        self.kernels = KernelCache(process_record)

    def build_output(self, batch: Batch, output: KernelOutput) -> Batch:
        """Return the output for `batch`, to which the record indices of `output` are relative."""
        records: Any = output.values
        return batch.take_rows(output.record_indices, records if len(records) else [])

    def is_profitable(self, batch: Batch) -> bool:
        """Packing an object takes about as long as calling a short function on it."""
        return not isinstance(batch.records, list) and super().is_profitable(batch)

    def validate_output(self, shape: Shape) -> None:
        """Raise UnsupportedCodeError if `build_output` cannot handle values of `shape`."""

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        outputs = self.kernels.trace_function({"record": record}, {}).signature.outputs
        self.validate_output(result := outputs.get(MAIN_OUTPUT, shapes.EMPTY_UNION))
        return {MAIN_OUTPUT: record, KEY: result} if self.keeps_records else outputs

    def prepare_batch(self, batch: Batch) -> Execution:
        inputs = {"record": pack_records(batch.records)}
        kernel = self.kernels.get_kernel(inputs)
        self.validate_output(kernel.signature.outputs.get(MAIN_OUTPUT, shapes.EMPTY_UNION))
        return self._run_kernel(batch, KernelInvocation(kernel, inputs))

    def _run_kernel(self, batch: Batch, invocation: KernelInvocation) -> Execution:
        start = 0
        while start < len(batch):
            result = invocation.run(start, len(batch))
            if result.stop > start:
                part = batch if result.stop - start == len(batch) else batch.slice_rows(start, result.stop)
                output = result.outputs.get(MAIN_OUTPUT)
                if output is None:
                    yield part.drop_records()
                else:
                    yield self.build_output(part, KernelOutput(output.record_indices - start, output.values))
            start = result.stop
            # A later step can change a captured value while this generator is suspended.
            if result.is_abandoned or (start < len(batch) and not invocation.kernel.captures.is_current()):
                break
        return Progress.through_record(batch, start) if start else Progress(0, 0, is_abandoned=True)


class MapExecutor(StatelessExecutor):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(lambda: emit_value(MAIN_OUTPUT, function(read_input("record"))))

    def build_output(self, batch: Batch, output: KernelOutput) -> Batch:
        return batch.with_records(output.values)  # type: ignore[arg-type]


class FlatMapExecutor(StatelessExecutor):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        def process_record() -> None:
            for result in iter_results(function, read_input("record"), allows_tuple=True):
                emit_value(MAIN_OUTPUT, result)

        super().__init__(process_record)


class FilterExecutor(StatelessExecutor):
    keeps_records = True

    def __init__(self, condition: Field) -> None:
        def process_record() -> None:
            if read_field(condition, read_constant_input("record")):
                emit_value(MAIN_OUTPUT, None)

        super().__init__(process_record)

    def build_output(self, batch: Batch, output: KernelOutput) -> Batch:
        return batch if len(output.values) == len(batch) else batch.take_rows(output.record_indices)


class SelectorExecutor(StatelessExecutor):
    """Computes a tuple of `fields` for each record."""

    keeps_records = True

    def __init__(self, fields: Sequence[Field]) -> None:
        def process_record() -> None:
            emit_value(MAIN_OUTPUT, tuple([read_field(field, read_constant_input("record")) for field in fields]))

        super().__init__(process_record)

    def compute_values(self, batch: Batch) -> PackedValues | None:
        """Return the tuple of each record, or None if the kernel stops before the last."""
        inputs = {"record": pack_records(batch.records)}
        result = KernelInvocation(self.kernels.get_kernel(inputs), inputs).run(0, len(batch))
        return result.outputs[MAIN_OUTPUT].values if result.stop == len(batch) else None


class KeyByExecutor(SelectorExecutor):
    def __init__(self, fields: Sequence[Field], splits_tuple_keys: bool) -> None:
        super().__init__(fields)
        self._splits_tuple_keys = splits_tuple_keys

    def _is_split(self, shape: StructShape) -> bool:
        """Return whether the only field is a tuple, whose items are then the columns of the key."""
        first = shape.fields[0]
        is_tuple = isinstance(first, StructShape) and first.type is tuple and len(first.fields) > 1
        return self._splits_tuple_keys and len(shape.fields) == 1 and is_tuple

    def validate_output(self, shape: Shape) -> None:
        validate_key_shape(shape)
        assert isinstance(shape, StructShape)
        columns = shape.fields[0] if self._is_split(shape) else shape
        assert isinstance(columns, StructShape)
        for column in columns.fields:
            for alternative in shapes.list_alternatives(column):
                is_scalar = isinstance(alternative, shapes.ScalarShape) and alternative.timezone is not UTC
                if not is_scalar and alternative != shapes.NONE:
                    raise UnsupportedCodeError("the key cannot be stored in columns")

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        outputs = dict(super().infer_outputs(record, key))
        keys = outputs[KEY]
        assert isinstance(keys, StructShape)
        return outputs | {KEY: keys.fields[0] if len(keys.fields) == 1 else keys}

    def build_output(self, batch: Batch, output: KernelOutput) -> Batch:
        assert isinstance(output.values.shape, StructShape)
        columns = output.values.split_parts()
        if self._is_split(output.values.shape):
            columns = columns[0].split_parts()
        return replace(batch, keys=build_key_frame(list(map(PackedValues.to_series, columns)), len(batch)))
