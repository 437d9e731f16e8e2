"""The part of lowering that chooses a window's operator class, and whether it needs a reorder buffer."""

from functools import partial

from tidegate.planner.logical import list_upstream_nodes
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.stateful import PythonProcess
from tidegate.planner.nodes.windows import PreAggregate, PythonWindow, WindowAggregate, WindowJoin, WindowNode
from tidegate.planner.physical import PhysicalOperator
from tidegate.runtime.windows.assigners import Global
from tidegate.runtime.windows.columnar.aggregator import ColumnarWindowOperator
from tidegate.runtime.windows.columnar.pre_aggregate import PreAggregateOperator
from tidegate.runtime.windows.columnar.processing_time import ProcessingTimeWindowOperator
from tidegate.runtime.windows.columnar.sessions import ColumnarSessionOperator
from tidegate.runtime.windows.columnar.sliding import ColumnarSlidingOperator
from tidegate.runtime.windows.corrected_fold import CorrectedAggregateFold
from tidegate.runtime.windows.folds import BuiltInAggregateFold, Fold, TwoInputFold
from tidegate.runtime.windows.functions import WindowFunction
from tidegate.runtime.windows.general.operator import WindowOperator, WindowOperatorSpec
from tidegate.runtime.windows.general.specialized import (
    CountWindowOperator,
    SessionWindowOperator,
    SlidingWindowOperator,
)
from tidegate.runtime.windows.reorder_buffer import ReorderBufferOperator
from tidegate.runtime.windows.triggers import CountTrigger, PurgingTrigger


def choose_window_operator(node: WindowNode | PreAggregate) -> PhysicalOperator:
    """The columnar and general operators have different definitions and state layouts. Savepoints depend on both."""
    if isinstance(node, PreAggregate):
        return PhysicalOperator(
            partial(PreAggregateOperator, window_spec=node.spec, accumulators=node.accumulator), is_columnar=True
        )
    wrappers = (reorder_buffer,) if (reorder_buffer := _choose_reorder_buffer(node)) else ()
    if isinstance(node, WindowAggregate) and node.is_vectorizable:
        columnar_factory = partial(_choose_columnar_class(node), window_spec=node.spec, accumulators=node.accumulator)
        definition = f"{node.spec}: {node.accumulator}, on columns"
        return PhysicalOperator(columnar_factory, "window", definition, is_columnar=True, wrappers=wrappers)
    spec = WindowOperatorSpec(node.spec, node.custom_trigger, node.evictor, *_choose_fold_and_function(node))
    factory = partial(_choose_general_class(node), spec=spec, has_event_time=node.properties.has_event_time)
    return PhysicalOperator(factory, "window", str(spec), wrappers=wrappers)


def _choose_columnar_class(node: WindowNode) -> type[ColumnarWindowOperator | ProcessingTimeWindowOperator]:
    if node.spec.assigner.clock == "processing":
        return ProcessingTimeWindowOperator
    return ColumnarSessionOperator if node.spec.assigner.merging else ColumnarSlidingOperator


def _choose_fold_and_function(node: WindowNode) -> tuple[Fold, WindowFunction]:
    match node:
        case WindowAggregate():
            fold_class = CorrectedAggregateFold if node.applies_corrections else BuiltInAggregateFold
            return fold_class(node.accumulator), WindowFunction("row")
        case WindowJoin():
            return TwoInputFold(node.is_order_sensitive), WindowFunction(node.style, node.function)
        case PythonWindow():
            return node.fold, node.function
    raise NotImplementedError(f"_choose_fold_and_function has no case for {type(node).__name__}.")


def _choose_general_class(node: WindowNode) -> type[WindowOperator]:
    """The subclasses have specialized record loops. They store the same state as the base class."""
    assigner_class, trigger = type(node.spec.assigner), node.custom_trigger
    if trigger is None:
        return (
            SlidingWindowOperator
            if node.has_fixed_size
            else SessionWindowOperator
            if node.has_fixed_gap
            else WindowOperator
        )
    inner_trigger = trigger.trigger if type(trigger) is PurgingTrigger else trigger
    if assigner_class is Global and type(inner_trigger) is CountTrigger:
        return CountWindowOperator
    return WindowOperator


def _choose_reorder_buffer(node: WindowNode) -> partial[ReorderBufferOperator] | None:
    """Return the wrapper that makes the results independent of how inputs interleave, if they would depend on it."""
    if node.spec.assigner.clock != "event" or not node.is_order_sensitive:
        return None
    upstream_nodes = list_upstream_nodes(edge.node for edge in node.inputs)
    has_multiple_splits = any(
        len(other.inputs) > 1 or (isinstance(other, Scan) and not other.has_single_split)
        for other in (node, *upstream_nodes)
    )
    has_earlier_shuffle = any(edge.routing != "forward" for other in upstream_nodes for edge in other.inputs)
    has_timer_results = any(
        isinstance(other, WindowNode) or (isinstance(other, PythonProcess) and other.spec.keyed)
        for other in upstream_nodes
    )
    return partial(
        ReorderBufferOperator,
        has_multiple_splits=has_multiple_splits,
        is_redistributed=has_earlier_shuffle,
        watermark_lag=int(node.spec.assigner.merging and has_multiple_splits and has_timer_results),
    )
