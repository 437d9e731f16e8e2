"""Predicts, for `tidegate explain`, which Python functions will be compiled. It runs none of them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tidegate.compiler.errors import MissingAttributeError, UnsupportedCodeError
from tidegate.compiler.shapes import NONE, Shape, unify_shapes
from tidegate.compiler.state_table import KEY
from tidegate.planner.logical import LogicalEdge, LogicalNode
from tidegate.planner.nodes import event_time, stateful, stateless, windows
from tidegate.planner.physical import PhysicalPlan
from tidegate.planner.rules.function_compilation import find_window_obstacle
from tidegate.runtime.compiled.executor import Executor, pack_records
from tidegate.runtime.compiled.operator import COMPILED
from tidegate.runtime.compiled.pairs import PairExecutor
from tidegate.runtime.compiled.stateless import KeyByExecutor, SelectorExecutor
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.job_graph import MAIN_OUTPUT

_UNKNOWN_INPUT = "compiled at run time, if the types of its input allow it"
_UNKNOWN_ATTRIBUTE = "compiled at run time, if the attributes that open() sets allow it"


def predict_compilation(plan: PhysicalPlan) -> dict[str, str]:
    """Return a description for each step that has a compiled form, and for each window that lacks one."""
    descriptions: dict[str, str] = {}
    outputs: dict[str, Mapping[str, Shape]] = {}  # By step name. The key's shape is under `KEY`.
    for node in plan.logical_plan.nodes:
        record = _unify_inputs([_get_record_shape(edge, outputs) for edge in node.inputs])
        key = _unify_inputs(
            [outputs[edge.node.name].get(KEY) for edge in node.inputs if edge.routing == "hash"] or [NONE]
        )
        passes_records = isinstance(node, stateless.Filter | stateless.KeyBy | event_time.AssignTime)
        outputs[node.name] = {MAIN_OUTPUT: record} if passes_records and record else {}
        if node.name in plan.logical_plan.compiled_steps:
            descriptions[node.name] = _UNKNOWN_INPUT
            try:
                executor = _create_executor(node, plan)
                if record and key:
                    outputs[node.name], descriptions[node.name] = executor.infer_outputs(record, key), COMPILED
            except MissingAttributeError:
                descriptions[node.name] = _UNKNOWN_ATTRIBUTE
            except UnsupportedCodeError as error:
                descriptions[node.name] = f"not compiled: {error}"
        elif isinstance(node, stateless.KeyBy) and record:
            with suppress(UnsupportedCodeError):
                outputs[node.name] = KeyByExecutor(node.keys, splits_tuple_keys=True).infer_outputs(record, NONE)
        elif isinstance(node, windows.PythonWindow) and (obstacle := find_window_obstacle(node)):
            descriptions[node.name] = f"not compiled: {obstacle}"
    return descriptions


def _create_executor(node: LogicalNode, plan: PhysicalPlan) -> Executor:
    if isinstance(node, event_time.AssignTime):
        return SelectorExecutor(node.fields)
    output_tags = frozenset(edge.port for step in plan.steps for edge in step.inputs if edge.source == node.name)
    if isinstance(node, stateful.IntervalJoin | windows.WindowJoin):
        return PairExecutor(node.function, output_tags if isinstance(node, stateful.IntervalJoin) else None)
    subtask_context = SubtaskContext("", "", 0, 0, 1, Path(), lambda: 0.0)
    operator = plan.operators[node.name]
    create_operator = replace(operator, wrappers=operator.wrappers[:1]).build_factory()
    context = OperatorContext(node.name, subtask_context, print, output_tags)
    return create_operator(context).create_executor(opens_functions=False)  # type: ignore[no-any-return]


def _unify_inputs(shapes: list[Any]) -> Shape | None:
    return None if not shapes or None in shapes else unify_shapes(shapes)


def _get_record_shape(edge: LogicalEdge, outputs: Mapping[str, Mapping[str, Shape]]) -> Shape | None:
    schema = edge.properties.schema
    if not schema or not edge.properties.is_tabular or pl.Null in schema.values():
        return outputs[edge.node.name].get(edge.output_tag)
    with suppress(pl.exceptions.PolarsError):  # A nested type has no example.
        examples = (
            pl.Series(name, ["" if dtype in (pl.Categorical, pl.Enum) else 0]) for name, dtype in schema.items()
        )
        columns = [item if item.dtype == pl.String else item.cast(schema[item.name]) for item in examples]
        return pack_records(pl.DataFrame(columns)).shape
    return None
