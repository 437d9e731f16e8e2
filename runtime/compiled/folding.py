"""The base of executors for windows that fold their records into an accumulator."""

from typing import Any

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.intrinsics import reject_code
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.collecting import CollectingExecutor
from tidegate.runtime.compiled.overrides import KernelContext, iter_results
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.windows.assigners import Window
from tidegate.runtime.windows.folds import BuiltInAggregateFold, FieldAggregateFold, MinMaxByFold
from tidegate.runtime.windows.general.operator import WindowOperator


class WindowContext(KernelContext):
    """Kernel code."""

    def __init__(self, output_tags: frozenset[str], key: Any, window: Window, revision: int) -> None:
        self._output_tags, self.key, self.window, self.revision = output_tags, key, window, revision

    def __getattr__(self, name: str) -> Any:
        return reject_code("this attribute of the context is not supported here")


class FoldingExecutor(CollectingExecutor):
    operator: WindowOperator

    def __init__(self, operator: WindowOperator, binder: StateBinder, names: list[str]) -> None:
        spec = operator._spec
        self.trigger, self.evictor, self.fold, self.function = spec.bind_functions(
            binder, operator._key_scope, operator._window_scope
        )
        if any(not name.startswith("trigger.") for name in binder.states):
            raise UnsupportedCodeError("a window function with state is not supported")
        super().__init__(operator, names)
        self.output_tags = operator.context.output_tags

    def validate_late_records(self, batch: Batch) -> None:
        """The operator reads a fold's fields even from late records, which no kernel sees, and reports any error."""
        fields = []
        if isinstance(self.fold, BuiltInAggregateFold):
            fields = [aggregate.field for aggregate in self.fold.accumulators.aggregates.values()]
        elif isinstance(self.fold, FieldAggregateFold | MinMaxByFold):
            fields = [self.fold._field]
        for field in filter(None, fields):
            try:
                field.get_values(batch.unpack_records().records)
            except Exception as error:
                raise UnsupportedCodeError(f"reading {field} from a late record raises {error!r}") from error

    def emit_window(self, key: Any, window: Window, accumulator: Any, revision: int = 0) -> None:
        """Kernel code."""
        ctx, value = WindowContext(self.output_tags, key, window, revision), self.fold.get_result(accumulator)
        for result in (value,) if self.function is None else iter_results(self.function, key, ctx, [value]):
            ctx.emit_result(MAIN_OUTPUT, result)
