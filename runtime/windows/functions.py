"""Window functions, which convert a window's fold result into output records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import polars as pl

from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.functions import OutputContext
from tidegate.runtime.rows import get_row_type
from tidegate.runtime.time_representation import TimeRepresentation
from tidegate.runtime.values.keys import is_null_key
from tidegate.runtime.windows.assigners import Window
from tidegate.runtime.windows.panes import END, FIRING_COUNT, START, Pane
from tidegate.runtime.windows.spec import WindowSpec

# Called with the key, the context and the fold result.
type EmitFunction = Callable[[Any, WindowContext, Any], Iterable[Any] | None]

get_cached_window = lru_cache(maxsize=256)(Window)


class WindowContext(OutputContext):
    """The context that a window function receives for the window that is firing."""

    _pane: Pane

    @property
    def window(self) -> Window:
        return get_cached_window(self._pane[START], self._pane[END])

    @property
    def revision(self) -> int:
        """0 in a window's first result. A result with a higher revision replaces the earlier ones."""
        firing_count: int = self._pane[FIRING_COUNT]
        return firing_count


@dataclass(frozen=True)
class WindowFunction:
    """An optional user function and its calling convention."""

    style: Literal["value", "each", "row", "process", "apply", "co_group", "join"] = "value"
    function: Any = None

    def build_emit_function(self, function: Callable[..., Any]) -> EmitFunction:
        """Adapt `function`, the operator's bound copy of the user function, to the `EmitFunction` signature."""
        match self.style:
            case "value":
                return lambda key, ctx, value: [value]
            case "each":
                return lambda key, ctx, values: values
            case "row":
                return lambda key, ctx, values: (
                    [] if values is None else [(key, ctx._pane[START], ctx._pane[END], values, ctx._pane[FIRING_COUNT])]
                )
            case "process":
                return function
            case "apply":
                return lambda key, ctx, records: function(key, ctx.window, records)
            case "co_group":
                return lambda key, ctx, inputs: function(*inputs)
            case "join":  # A record occurs in many pairs, and the function may modify it.
                return lambda key, ctx, inputs: (
                    clone_record(function(clone_record(left), clone_record(right)))
                    for left in (() if is_null_key(key) else inputs[0])
                    for right in inputs[1]
                )


def build_result_rows(
    results: list[Any],
    window_spec: WindowSpec,
    aggregate_names: list[str],
    time_representation: TimeRepresentation | None,
) -> list[Any]:
    """Convert results of the style "row" into the same rows that the columnar window operator outputs."""
    keys, starts, ends, values, revisions = zip(*results)
    key_count = len(window_spec.key_names)
    key_columns: list[Any] = [keys] if key_count == 1 else list(zip(*keys)) if key_count else []
    bound_columns = []
    if window_spec.assigner.clock:
        bounds = pl.DataFrame({"start": starts, "end": ends}, {"start": pl.Int64, "end": pl.Int64})
        bounds = bounds.select(window_spec.convert_bound(pl.all(), time_representation))
        bound_columns = [column.to_list() for column in bounds]
    columns = window_spec.arrange_result_columns(key_columns, bound_columns, list(zip(*values)), revisions)
    return list(map(get_row_type(tuple(window_spec.list_result_columns(aggregate_names))), *columns, strict=True))
