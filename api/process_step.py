"""Validates the functions of a step with state, timers or two inputs, and builds its node."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tidegate.api.functions import validate_function
from tidegate.planner.logical import LogicalEdge
from tidegate.planner.nodes.stateful import PythonProcess
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import get_function_name
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.functions import ProcessContext, ProcessFunction, SideOutput, get_timer_handler
from tidegate.runtime.process.operator import CallStyle, ProcessSpec
from tidegate.runtime.process.states import StateScope

type ProcessLike[In, Out] = ProcessFunction[In, Out] | Callable[[In, ProcessContext], Iterable[Out] | None]


def build_process_node(
    inputs: Sequence[Sequence[LogicalEdge]],
    method: CallStyle,
    arguments: Sequence[Any],
    *,
    is_keyed: bool,
    is_broadcast: bool = False,
    in_order: bool = False,
    late_output: SideOutput[Any] | None = None,
) -> PythonProcess:
    """`arguments` has a function for each of the `inputs`, or one object with a method for each."""
    functions, on_timer = arguments, None
    if method == "process" and len(arguments) == 1:
        functions, on_timer = _find_callbacks(arguments[0], len(inputs), is_broadcast)
    for function in functions:
        validate_function(method, function)
    edges = tuple(replace(edge, input_index=index) for index, union in enumerate(inputs) for edge in union)
    if in_order and not all(edge.properties.has_event_time for edge in edges):
        raise PlanError("in_order needs event time. Give `time=` to read, or call assign_time.")
    if late_output and not in_order:
        raise PlanError("Without in_order=True no record is late: the function receives them all.")
    spec = ProcessSpec(method, functions, on_timer, is_keyed, is_broadcast, in_order)
    spec.bind_functions(StateBinder(), StateScope(), StateScope())  # Raises for an invalid state declaration.
    return PythonProcess(inputs=edges, spec=spec, function_names=tuple(map(get_function_name, arguments)))


def _find_callbacks(function: Any, input_count: int, is_broadcast: bool) -> tuple[list[Any], Any]:
    """Return the record callback of each input, and the timer callback or None."""
    if isinstance(function, type):
        raise PlanError(f"process takes an object, not a class. Write {function.__name__}().")
    if is_broadcast:
        method_names = ["process_element", "process_broadcast_element"]
    else:
        method_names = ["process_element"] if input_count == 1 else ["process_element1", "process_element2"]
    if all(hasattr(function, name) for name in method_names):
        return [getattr(function, name) for name in method_names], get_timer_handler(function)
    if input_count == 1 and callable(function):
        return [function], None
    expected = "two functions" if input_count > 1 else "a function"
    raise PlanError(
        f"process takes {expected} of a record and a context, or an object with {' and '.join(method_names)}."
    )
