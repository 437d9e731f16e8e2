"""The part of lowering that gives the plan's `compiled_steps` their compiled operators."""

from dataclasses import replace
from functools import partial

from tidegate.planner.logical import LogicalNode, LogicalPlan
from tidegate.planner.nodes import event_time, stateful, windows
from tidegate.planner.physical import PhysicalOperator
from tidegate.runtime.compiled.operator import CompiledOperator
from tidegate.runtime.compiled.pure_calls import CompiledField

# They read a key as a Python value, for which one tuple equals several columns.
_KEY_VALUE_CONSUMERS = stateful.RollingAggregate, stateful.PythonProcess, windows.PythonWindow


def use_compiled_operators(plan: LogicalPlan, operators: dict[str, PhysicalOperator]) -> dict[str, PhysicalOperator]:
    consumers = plan.find_consumers()
    return operators | {
        node.name: _compile_operator(node, operators[node.name], consumers[node])
        for node in plan.nodes
        if node.name in plan.compiled_steps
    }


def _compile_operator(node: LogicalNode, operator: PhysicalOperator, consumers: list[LogicalNode]) -> PhysicalOperator:
    if isinstance(node, event_time.AssignTime):
        strategy = operator.factory.keywords["strategy"]
        strategy = replace(strategy, time=CompiledField(strategy.time.spec))
        return replace(operator, factory=partial(operator.factory, strategy=strategy))
    if isinstance(node, stateful.IntervalJoin | windows.WindowJoin):
        return replace(operator, factory=partial(operator.factory, is_compiled=True))
    splits_tuple_keys = all(isinstance(consumer, _KEY_VALUE_CONSUMERS) for consumer in consumers)
    wrapper = partial(CompiledOperator, splits_tuple_keys=splits_tuple_keys)
    return replace(operator, wrappers=(wrapper, *operator.wrappers))
