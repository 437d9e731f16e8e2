"""Selects the steps whose Python functions run as native kernels, if the compiler supports them at run time."""

from dataclasses import replace

from tidegate.compiler.shapes import MAX_FIELDS
from tidegate.planner.logical import LogicalNode, LogicalPlan
from tidegate.planner.nodes import event_time, stateful, stateless, windows


def select_compiled_steps(plan: LogicalPlan) -> LogicalPlan:
    if not plan.allows_compilation:
        return plan
    return replace(plan, compiled_steps=frozenset(node.name for node in plan.nodes if has_compiled_form(node)))


def has_compiled_form(node: LogicalNode) -> bool:
    match node:
        case stateless.PythonMap() | stateless.PythonFlatMap() | stateful.RollingAggregate() | stateful.PythonProcess():
            return True
        case stateless.Filter():
            return not node.predicate.columnar
        case stateless.KeyBy():
            return not all(key.columnar for key in node.keys)
        case event_time.AssignTime():
            return not all(field.columnar for field in node.fields)
        case stateful.IntervalJoin() | windows.WindowJoin():
            from tidegate.planner.join_lowering import finds_pairs_on_columns  # Only a job with a join loads it.

            return finds_pairs_on_columns(node)
        case windows.PythonWindow():
            return find_window_obstacle(node) is None
        case windows.WindowAggregate() if not (node.is_vectorizable or node.applies_corrections):
            # Its input is Python objects, or an aggregate has a function. Only a ufunc's accumulator has a fixed size.
            fields = (field for item in node.accumulator.aggregates.values() for field in item.accumulator_fields)
            is_timed = node.spec.assigner.clock is not None
            return is_timed and all(field.ufunc for field in fields) and find_window_obstacle(node) is None
    return False


def find_window_obstacle(node: windows.WindowNode) -> str | None:
    """Return why the window has no compiled form, or None if it has one."""
    from tidegate.runtime.windows.assigners import Global  # Only a job with windows loads these modules.
    from tidegate.runtime.windows.evictors import CountEvictor
    from tidegate.runtime.windows.triggers import CountTrigger, PurgingTrigger

    assigner, trigger, evictor = node.spec.assigner, node.custom_trigger, node.evictor
    if isinstance(node, windows.PythonWindow) and (not node.fold.is_incremental or node.function.style == "each"):
        return "the window keeps its records"
    if type(assigner) is Global and type(trigger) is CountTrigger and type(evictor) is CountEvictor:
        is_supported = 0 < evictor._n <= MAX_FIELDS and not evictor._evicts_after
        return None if is_supported else f"a sliding count window must have 1 to {MAX_FIELDS} records"
    if evictor:
        return "the window keeps its records"
    if type(assigner) is Global and type(trigger) is PurgingTrigger and type(trigger.trigger) is CountTrigger:
        return None
    if trigger is not None or node.spec.lateness:
        return "windows with a trigger or allowed lateness are not supported"
    if not (node.has_fixed_size or node.has_fixed_gap) or assigner.clock != "event":
        return "only count windows, and event-time windows with a fixed size or gap, are supported"
    return None
