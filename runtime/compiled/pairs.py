"""Executors for the function of a join, which has found its pairs on columns."""

from collections.abc import Callable, Mapping
from typing import Any

from tidegate.compiler.columns import pack_integers
from tidegate.compiler.frontend.intrinsics import reject_code
from tidegate.compiler.frontend.kernel_tracer import emit_value, read_input
from tidegate.compiler.kernel import KernelInvocation, KernelOutput
from tidegate.compiler.shapes import INT, Shape
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.executor import Executor, KernelCache, pack_keys, pack_records
from tidegate.runtime.compiled.overrides import KernelContext, iter_results
from tidegate.runtime.job_graph import MAIN_OUTPUT


class JoinContext(KernelContext):
    """Kernel code."""

    def __init__(self, output_tags: frozenset[str]) -> None:
        self._output_tags, self.key = output_tags, read_input("key")
        self.left_timestamp, self.right_timestamp = read_input("left timestamp"), read_input("right timestamp")

    @property
    def timestamp(self) -> Any:
        return max(self.left_timestamp, self.right_timestamp)

    def __getattr__(self, name: str) -> Any:
        return reject_code("this attribute of the context is not supported here")


class PairExecutor(Executor):
    def __init__(self, function: Callable[..., Any], output_tags: frozenset[str] | None) -> None:
        """With `output_tags`, `function` takes a context and yields its results. Otherwise it returns one."""

        def process_pair() -> None:
            left, right = read_input("left"), read_input("right")
            if output_tags is None:
                emit_value(MAIN_OUTPUT, function(left, right))
            else:
                for result in iter_results(function, left, right, JoinContext(output_tags)):
                    emit_value(MAIN_OUTPUT, result)

        self.kernels = KernelCache(process_pair)

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        inputs = {"left": record, "right": record, "key": key, "left timestamp": INT, "right timestamp": INT}
        return self.kernels.trace_function(inputs, {}).signature.outputs

    def compute_outputs(self, left: Batch, right: Batch) -> list[dict[str, KernelOutput]] | None:
        """Return the outputs of each run of the kernel, or None if it abandons a pair."""
        inputs = {"left": pack_records(left.records), "right": pack_records(right.records)}
        if left.timestamps is not None and right.timestamps is not None:
            inputs |= {
                "left timestamp": pack_integers(left.timestamps),
                "right timestamp": pack_integers(right.timestamps),
            }
            inputs["key"] = pack_keys(left)
        invocation, outputs, start = KernelInvocation(self.kernels.get_kernel(inputs), inputs), [], 0
        while start < len(left):
            if (result := invocation.run(start, len(left))).is_abandoned:
                return None
            outputs.append(result.outputs)
            start = result.stop
        return outputs
