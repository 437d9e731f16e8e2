"""Two streams that feed one step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, overload

from tidegate.api.process_step import build_process_node
from tidegate.api.stream import Stream
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import FieldLike
from tidegate.runtime.process.functions import BroadcastProcessFunction, CoProcessFunction, ProcessContext, SideOutput
from tidegate.runtime.process.operator import CallStyle


@dataclass(frozen=True)
class BroadcastStream[T]:
    """A stream whose records are all sent to every subtask."""

    _stream: Stream[T]


@dataclass(frozen=True)
class ConnectedStreams[A, B]:
    """Each step takes a function for each stream. States with the same name are one state."""

    _first: Stream[A]
    _second: Stream[B]
    _is_keyed: bool
    _is_broadcast: bool

    def key_by(self, first: FieldLike, second: FieldLike) -> ConnectedStreams[A, B]:
        """Give each stream its key. Records with equal keys share state and timers."""
        if self._is_keyed or self._is_broadcast:
            raise PlanError("Call key_by once, and with a broadcast stream do so before connect.")
        return self._first.key_by(first).connect(self._second.key_by(second))

    def map[U](self, first: Callable[[A], U], second: Callable[[B], U]) -> Stream[U]:
        """Replace each record by the result of its stream's function."""
        return self._add_process("map", first, second)

    def flat_map[U](
        self, first: Callable[[A], Iterable[U] | None], second: Callable[[B], Iterable[U] | None]
    ) -> Stream[U]:
        """Replace each record by all that its stream's function returns or yields."""
        return self._add_process("flat_map", first, second)

    @overload
    def process[U](
        self,
        function: CoProcessFunction[A, B, U] | BroadcastProcessFunction[A, B, U],
        /,
        *,
        in_order: bool = ...,
        late: SideOutput[A | B] | None = ...,
    ) -> Stream[U]: ...
    @overload
    def process[U](
        self,
        first: Callable[[A, ProcessContext], Iterable[U] | None],
        second: Callable[[B, ProcessContext], Iterable[U] | None],
        /,
        *,
        in_order: bool = ...,
        late: SideOutput[A | B] | None = ...,
    ) -> Stream[U]: ...
    def process(self, *functions: Any, in_order: bool = False, late: SideOutput[Any] | None = None) -> Stream[Any]:
        """Run a process function with a method for each stream, or two functions. See `KeyedStream.process`."""
        if len(functions) not in (1, 2):
            raise PlanError("process takes one object with a method for each stream, or two functions.")
        if in_order and (self._is_broadcast or not self._is_keyed):
            raise PlanError("in_order needs both streams to be keyed.")
        return self._add_process("process", *functions, in_order=in_order, late_output=late)

    def _add_process(
        self, method: CallStyle, *functions: Any, in_order: bool = False, late_output: SideOutput[Any] | None = None
    ) -> Stream[Any]:
        node = build_process_node(
            [self._first._edges, self._second._edges],
            method,
            functions,
            is_keyed=self._is_keyed,
            is_broadcast=self._is_broadcast,
            in_order=in_order,
            late_output=late_output,
        )
        return self._first._add_node_with_side_outputs(node, late_output)


def connect_streams(first: Any, second: Any) -> ConnectedStreams[Any, Any]:
    """Connect two streams, two keyed streams, or either type with a broadcast stream."""
    is_keyed, is_broadcast = not isinstance(first, Stream), isinstance(second, BroadcastStream)
    if is_keyed and isinstance(second, Stream):
        raise PlanError("connect needs both streams to be keyed, or neither, or the second to be broadcast.")
    first = first._shuffled if is_keyed else first
    second = second._stream if is_broadcast else getattr(second, "_shuffled", second) if is_keyed else second
    first._validate_other_input(second, "connect")
    return ConnectedStreams(first, second, is_keyed, is_broadcast)
