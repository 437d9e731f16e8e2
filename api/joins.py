"""Joins of two streams: by window, and by interval."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from tidegate.api.functions import validate_function
from tidegate.api.keyed import KeyedStream
from tidegate.api.stream import Stream
from tidegate.api.windowed import WindowBuilder
from tidegate.planner.nodes.stateful import IntervalJoin
from tidegate.planner.nodes.windows import JoinStyle, WindowJoin
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import FieldLike
from tidegate.runtime.operators.interval_join import JoinContext
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.windows.assigners import WindowAssigner
from tidegate.runtime.windows.folds import Fold
from tidegate.runtime.windows.functions import WindowFunction


def _combine_inputs(left: KeyedStream[Any], right: KeyedStream[Any]) -> Stream[Any]:
    """Return a stream with the edges of `left` as input 0, and those of `right` as input 1."""
    if not isinstance(right, KeyedStream):
        raise PlanError("Both streams of this join need a key. Call key_by on the second too.")
    left._shuffled._validate_other_input(right._shuffled, "join")
    left._validate_key_types(right)
    return left._shuffled.union(right._shuffled._replace_edges(input_index=1))


class JoinedStreams[L, R]:
    """A window join or co-group that still needs its keys and its window."""

    def __init__(self, left: Stream[L], right: Stream[R], style: JoinStyle) -> None:
        left._validate_other_input(right, style)
        self._streams, self._style = (left, right), style
        self._left: KeyedStream[L] | None = None
        self._right: KeyedStream[R] | None = None

    def where(self, field: FieldLike, *more: FieldLike) -> Self:
        """Set the key of the first stream."""
        self._left = self._streams[0].key_by(field, *more)
        return self

    def equal_to(self, field: FieldLike, *more: FieldLike) -> Self:
        """Set the key of the second stream."""
        self._right = self._streams[1].key_by(field, *more)
        return self

    def window(self, assigner: WindowAssigner) -> JoinedWindows:
        if self._left is None or self._right is None:
            raise PlanError(f"A {self._style} needs where(key) and equal_to(key) before its window.")
        return JoinedWindows(self._left, self._right, assigner, self._style)


class JoinedWindows(WindowBuilder[Any]):
    """The windows of a join or co-group."""

    def __init__(
        self, left: KeyedStream[Any], right: KeyedStream[Any], assigner: WindowAssigner, style: JoinStyle
    ) -> None:
        super().__init__(_combine_inputs(left, right), left._keys, assigner)
        self._style = style

    def apply(self, function: Callable[[Any, Any], Any]) -> Stream[Any]:
        """Emit `function(left, right)` for each pair of a join, or all that it yields for a co-group's two lists."""
        validate_function("apply", function)
        self._validate_state(Fold(), WindowFunction(self._style, function))
        return self._add_window(WindowJoin, style=self._style, function=function)


class IntervalJoined[L, R]:
    """An interval join that still needs its bounds and its function."""

    def __init__(self, left: KeyedStream[L], right: KeyedStream[R]) -> None:
        self._inputs, self._keys = _combine_inputs(left, right), left._keys
        if not self._inputs._properties.has_event_time:
            raise PlanError("An interval join needs event time on both streams. Give `time=` to read.")
        self._bounds: tuple[int, int] | None = None
        self._excludes_lower = self._excludes_upper = False
        self._late_output: SideOutput[L | R] | None = None

    def between(self, lower: Duration, upper: Duration) -> Self:
        """Pair records for which `left time + lower <= right time <= left time + upper`. Both may be negative."""
        self._bounds = (
            parse_duration_ms(lower, "The lower bound", minimum=None),
            parse_duration_ms(upper, "The upper bound", minimum=None),
        )
        if self._bounds[0] > self._bounds[1]:
            raise PlanError(f"The lower bound, {lower!r}, must not be above the upper one, {upper!r}.")
        return self

    def lower_bound_exclusive(self) -> Self:
        self._excludes_lower = True
        return self

    def upper_bound_exclusive(self) -> Self:
        self._excludes_upper = True
        return self

    def side_output_late_data(self, side: SideOutput[L | R]) -> Self:
        """Send the records of either stream that are behind the watermark to a side output, not to dead letters."""
        self._late_output = side
        return self

    def process[U](self, function: Callable[[L, R, JoinContext], Iterable[U] | None]) -> Stream[U]:
        """Emit what `function(left, right, ctx)` yields for each pair, at the later of the two timestamps."""
        validate_function("process", function)
        if self._bounds is None:
            raise PlanError("An interval join needs between(lower, upper) before process.")
        node = IntervalJoin(
            inputs=self._inputs._edges,
            keys=self._keys,
            lower_ms=self._bounds[0] + self._excludes_lower,
            upper_ms=self._bounds[1] - self._excludes_upper,
            function=function,
        )
        return self._inputs._add_node_with_side_outputs(node, self._late_output)
