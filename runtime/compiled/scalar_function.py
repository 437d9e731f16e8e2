"""A Python scalar function inside a column expression, as SQL calls it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.runtime.batch import Batch
from tidegate.runtime.compiled.operator import WARM_UP_RECORD_COUNT
from tidegate.runtime.fields import Field
from tidegate.runtime.scalar_calls import map_rows

if TYPE_CHECKING:
    from tidegate.runtime.compiled.stateless import SelectorExecutor

_MAX_ABANDONED_BATCHES = 8


@dataclass(eq=False)
class ScalarFunction:
    """A compiled function has no effects, so CPython can repeat a whole batch in which the kernel abandons a row."""

    function: Callable[..., Any]
    dtype: pl.DataType
    allows_compilation: bool
    _row_count: int = 0
    _abandoned_count: int = 0
    _executor: SelectorExecutor | None = None

    def __call__(self, arguments: pl.DataFrame) -> pl.Series:
        self._row_count += len(arguments)
        is_traced = sys.gettrace() or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID)
        if (
            self.allows_compilation
            and self._row_count > WARM_UP_RECORD_COUNT
            and min(arguments.shape)
            and not is_traced
        ):
            try:
                if (results := self._run_kernel(Batch(arguments))) is not None:
                    return results
            except UnsupportedCodeError:
                self.allows_compilation = False
        return map_rows(self.function, self.dtype, arguments)

    def _run_kernel(self, batch: Batch) -> pl.Series | None:
        from tidegate.runtime.compiled.stateless import SelectorExecutor  # Imports the compiler.

        function = self.function
        self._executor = self._executor or SelectorExecutor([Field(lambda row: function(*row))])
        if not self._executor.is_profitable(batch):
            return None
        if (values := self._executor.compute_values(batch)) is None:
            self._abandoned_count += 1
            self.allows_compilation = self._abandoned_count < _MAX_ABANDONED_BATCHES
            return None
        return values.split_parts()[0].to_series()
