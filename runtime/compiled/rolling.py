"""The executor for rolling aggregates: `reduce`, `sum`, `min`, `max`, `min_by` and `max_by` on a keyed stream."""

import copy
from collections.abc import Mapping
from typing import Any

from tidegate.compiler.columns import Words
from tidegate.compiler.frontend.kernel_tracer import emit_value, read_input, read_state, write_state
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.shapes import Shape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.executor import Execution, KernelCache, Progress, pack_keys, pack_records
from tidegate.runtime.compiled.keyed import KeyedExecutor
from tidegate.runtime.compiled.overrides import add_to_accumulator
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.operators.rolling import RollingAggregateOperator
from tidegate.runtime.process.binding import StateBinder


class RollingExecutor(KeyedExecutor):
    def __init__(self, operator: RollingAggregateOperator, binder: StateBinder) -> None:
        super().__init__(operator.context, operator._state, ["accumulator"])
        self._operator = operator
        fold = copy.copy(operator._fold)
        fold.open(lambda function: binder.bind_function(function, {}))

        def process_record() -> None:
            write_state("accumulator", add_to_accumulator(fold, read_state("accumulator"), read_input("record")))
            emit_value(MAIN_OUTPUT, fold.get_result(read_state("accumulator")))

        self.kernels = KernelCache(process_record)

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        return {KEY: list(entries), "accumulator": [accumulator for [accumulator] in entries.values()]}

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        columns = {"keys": table.read_variable(KEY, slots), "accumulators": table.read_variable("accumulator", slots)}
        return ColumnarEntries("rolling", columns, {})

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        return self.kernels.trace_function({"record": record}, self.get_initial_variables(key)).signature.outputs

    def prepare_batch(self, batch: Batch) -> Execution:
        if not len(batch):
            return self._run_kernel(batch, None)
        inputs, keys = {"record": pack_records(batch.records)}, pack_keys(batch)
        kernel, table = self.prepare_table(inputs, keys.shape)
        return self._run_kernel(batch, KernelInvocation(kernel, inputs, table, table.find_slots(keys)))

    def _run_kernel(self, batch: Batch, invocation: KernelInvocation | None) -> Execution:
        if invocation is None:
            progress, output = Progress.through_record(batch, 0), batch
        else:
            result = invocation.run(0, len(batch))
            progress = Progress.through_record(batch, result.stop)._replace(is_abandoned=result.is_abandoned)
            records: Any = result.outputs[MAIN_OUTPUT].values
            output = batch.slice_rows(0, result.stop).with_records(records if result.stop else [])
        self._operator.watermark = output.watermark_updates.get_final_watermark(self._operator.watermark)
        yield output
        return progress
