"""The executor for process functions, and for `map`, `flat_map` and `filter` with keyed state."""

from collections.abc import Mapping
from typing import Any

from tidegate.compiler import shapes
from tidegate.compiler.columns import PackedValues, Words, pack_struct
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.intrinsics import reject_code
from tidegate.compiler.frontend.kernel_tracer import read_input, read_state
from tidegate.compiler.kernel import KernelInvocation
from tidegate.compiler.shapes import Shape
from tidegate.compiler.state_table import KEY, StateTable
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.collecting import CollectingExecutor
from tidegate.runtime.compiled.executor import Execution, KernelCache, pack_keys, pack_records
from tidegate.runtime.compiled.overrides import KernelContext, iter_results
from tidegate.runtime.compiled.snapshots import ColumnarEntries
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import INHERIT_TIMESTAMP
from tidegate.runtime.process.operator import ProcessOperator
from tidegate.runtime.process.states import AggregatingState, ListState, ReducingState, ValueState


class RecordContext(KernelContext):
    """Kernel code: the `ProcessContext` of a function that has no timers."""

    time_domain: Any = None

    def __init__(self, output_tags: frozenset[str], is_keyed: bool) -> None:
        self._output_tags, self._is_keyed = output_tags, is_keyed

    @property
    def key(self) -> Any:
        return read_state(KEY) if self._is_keyed else None

    @property
    def timestamp(self) -> Any:
        return read_input("timestamp")

    def __getattr__(self, name: str) -> Any:
        return reject_code("this attribute of the context is not supported here")


def process_element(call_style: str, function: Any, ctx: RecordContext) -> None:
    """Kernel code: call the user's function for the current record, and emit its results."""
    record = read_input("record")
    if call_style == "process":
        results = iter_results(function, record, ctx)
    elif call_style == "flat_map":
        results = iter_results(function, record, allows_tuple=True)
    elif call_style == "map":
        results = (function(record),)
    else:
        results = (record,) if function(record) else ()
    for result in results:
        ctx.emit_result(MAIN_OUTPUT, result)


class ProcessExecutor(CollectingExecutor):
    extra_entries: frozenset[str] = frozenset()  # Entries of a key's state that are not variables.

    def __init__(self, operator: ProcessOperator, binder: StateBinder) -> None:
        spec = operator._spec
        if len(spec.functions) > 1 or spec.in_order:
            raise UnsupportedCodeError("connected streams and in_order=True are not supported")
        scopes = {"key": operator._scope} if spec.keyed else {}
        function, self.on_timer = (binder.bind_function(item, scopes) for item in (spec.functions[0], spec.on_timer))
        for name, state in binder.states.items():
            if type(state) not in (ValueState, ListState, ReducingState, AggregatingState) or state._ttl:
                raise UnsupportedCodeError(
                    f"the state {name!r} is a {type(state).__name__}{' with a ttl' * bool(state._ttl)}"
                )
        super().__init__(operator, list(binder.states))
        self.function, self.call_style, self.output_tags = function, spec.call_style, operator.context.output_tags
        self._is_keyed = spec.keyed
        self.kernels = KernelCache(self.process_event)

    def process_event(self) -> None:
        """Kernel code."""
        process_element(self.call_style, self.function, RecordContext(self.output_tags, self._is_keyed))

    def flatten_entries(self, entries: Mapping[Any, Any]) -> dict[str, list[Any]]:
        if set().union(*entries.values()).difference(self.names, self.extra_entries):
            raise UnsupportedCodeError("the checkpoint has state or timers that the function does not declare")
        variables = {name: [key_state.get(name, ...) for key_state in entries.values()] for name in self.names}
        return {KEY: list(entries), **variables}

    def read_entries(self, table: StateTable, slots: Words) -> ColumnarEntries:
        variables = [table.read_variable(name, slots) for name in self.names]
        values = pack_struct(tuple, range(len(variables)), variables, len(slots))
        return ColumnarEntries(
            "process", {"keys": table.read_variable(KEY, slots), "values": values}, {"names": self.names}
        )

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        timestamp = shapes.INT if self.operator.has_event_time else shapes.NONE
        inputs = {"record": record, "timestamp": timestamp, "watermark": shapes.INT, "element": shapes.INT}
        variables = self.get_initial_variables(key) if self._is_keyed else {}
        return self.kernels.trace_function(inputs, variables).signature.outputs

    def is_profitable(self, batch: Batch) -> bool:
        return (self._is_keyed or not isinstance(batch.records, list)) and super().is_profitable(batch)

    def prepare_batch(self, batch: Batch) -> Execution:
        invocation = None
        if len(batch):
            inputs: dict[str, PackedValues] = {"record": pack_records(batch.records), **self.pack_times(batch)}
            if self._is_keyed:
                kernel, table = self.prepare_table(inputs, (keys := pack_keys(batch)).shape)
                invocation = KernelInvocation(kernel, inputs, table, table.find_slots(keys))
            else:
                invocation = KernelInvocation(self.kernels.get_kernel(inputs), inputs)
        return self.run_records(batch, invocation, INHERIT_TIMESTAMP)
