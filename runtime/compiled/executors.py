"""Chooses the executor for an interpreted operator. Each is imported on first use, with the modules that it needs."""

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.runtime.compiled import stateless
from tidegate.runtime.compiled.executor import Executor
from tidegate.runtime.operator import Operator
from tidegate.runtime.operators.rolling import RollingAggregateOperator
from tidegate.runtime.operators.stateless import FilterOperator, FlatMapOperator, KeyByOperator, MapOperator
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.operator import ProcessOperator


def create_executor(operator: Operator, opens_functions: bool, splits_tuple_keys: bool) -> Executor:
    """If `opens_functions`, the executor uses the objects that `operator` has opened. Otherwise it cannot run."""
    binder = getattr(operator, "_binder", None) if opens_functions else None
    binder = binder or StateBinder()
    match operator:
        case MapOperator():
            return stateless.MapExecutor(operator.function)
        case FlatMapOperator():
            return stateless.FlatMapExecutor(operator.function)
        case FilterOperator():
            return stateless.FilterExecutor(operator._condition)
        case KeyByOperator():
            return stateless.KeyByExecutor(operator._fields, splits_tuple_keys)
        case RollingAggregateOperator():
            from tidegate.runtime.compiled.rolling import RollingExecutor

            return RollingExecutor(operator, binder)
        case ProcessOperator():
            from tidegate.runtime.compiled.process import ProcessExecutor
            from tidegate.runtime.compiled.timers import TimerExecutor

            return (TimerExecutor if operator._spec.on_timer else ProcessExecutor)(operator, binder)
    return _create_window_executor(operator, binder)


def _create_window_executor(operator: Operator, binder: StateBinder) -> Executor:
    from tidegate.runtime.compiled.count_windows import CountWindowExecutor, SlidingCountWindowExecutor
    from tidegate.runtime.compiled.sessions import SessionExecutor
    from tidegate.runtime.compiled.sliding_windows import SlidingWindowExecutor
    from tidegate.runtime.windows.general import specialized

    match operator:
        case specialized.SlidingWindowOperator():
            return SlidingWindowExecutor(operator, binder)
        case specialized.SessionWindowOperator():
            return SessionExecutor(operator, binder)
        case specialized.CountWindowOperator():
            return (SlidingCountWindowExecutor if operator._spec.evictor else CountWindowExecutor)(operator, binder)
    raise UnsupportedCodeError(f"{type(operator).__name__} has no compiled form")
