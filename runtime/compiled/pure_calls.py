"""Compiled functions for operators that have no executor of their own.

A compiled function has no effects, so CPython can repeat a whole batch in which the kernel abandons a record.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.operator import CompilationPolicy
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import Column, Field
from tidegate.runtime.udf_calls import KeptIndices

if TYPE_CHECKING:
    from tidegate.compiler.kernel import KernelOutput
    from tidegate.runtime.compiled.executor import Executor
    from tidegate.runtime.compiled.pairs import PairExecutor
    from tidegate.runtime.compiled.stateless import SelectorExecutor


class PureCall[E: Executor]:
    def __init__(self, create_executor: Callable[[], E]) -> None:
        self.policy = CompilationPolicy()
        self._create_executor = create_executor
        self._executor: E | None = None

    def run_executor[T](self, batch: Batch, context: OperatorContext, compute: Callable[[E], T | None]) -> T | None:
        """Return the result of `compute`, or None if CPython must process `batch`."""
        policy = self.policy
        policy.observe_batch(batch, context)
        if policy.pending_count:
            policy.pending_count = max(0, policy.pending_count - len(batch))
            return None
        self._executor = self._executor or self._create_executor()
        try:
            if self._executor.is_profitable(batch):
                if (result := compute(self._executor)) is not None:
                    policy.record_success(len(batch), context)
                    return result
                policy.record_abandonment()
        except UnsupportedCodeError as error:
            policy.record_failure(error)
        return None


class CompiledField(Field):
    """A field whose function is compiled, as for time assignment."""

    _call: PureCall[SelectorExecutor] | None = None

    def create_executor(self) -> SelectorExecutor:
        from tidegate.runtime.compiled.stateless import SelectorExecutor  # Imports the compiler.

        return SelectorExecutor([Field(self.spec)])

    def read_column(self, batch: Batch, context: OperatorContext) -> tuple[Column, KeptIndices]:
        def compute_column(executor: SelectorExecutor) -> Column | None:
            return None if (values := executor.compute_values(batch)) is None else values.split_parts()[0].to_series()

        self._call = self._call or PureCall(self.create_executor)
        column = self._call.run_executor(batch, context, compute_column)
        return super().read_column(batch, context) if column is None else (column, None)


class CompiledPairFunction(PureCall["PairExecutor"]):
    """The function of a join."""

    def __init__(self, function: Callable[..., Any], context: OperatorContext, *, takes_context: bool) -> None:
        def create_executor() -> PairExecutor:
            from tidegate.runtime.compiled.pairs import PairExecutor  # Imports the compiler.

            return PairExecutor(function, context.output_tags if takes_context else None)

        super().__init__(create_executor)
        self._context = context

    def compute_outputs(self, left: Batch, right: Batch) -> list[dict[str, KernelOutput]] | None:
        """Return the outputs of each run of the kernel, or None if CPython must process the pairs."""
        return self.run_executor(left, self._context, lambda executor: executor.compute_outputs(left, right))
