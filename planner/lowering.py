"""Lowers a logical plan to a physical plan. Every operator is chosen here, or for windows in `window_lowering`."""

from collections.abc import Container
from functools import partial

from tidegate.connectors.console import PrintSink
from tidegate.planner.chaining import build_chains, find_source_groups
from tidegate.planner.changelogs import find_aligned_nodes
from tidegate.planner.input_tags import TagInput, insert_input_tags
from tidegate.planner.logical import LogicalNode, LogicalPlan, list_upstream_nodes
from tidegate.planner.nodes import connectors, event_time, stateful, stateless, tables, temporal, windows
from tidegate.planner.nodes.timestamp_columns import ExposeTime, ReassignTime
from tidegate.planner.physical import PhysicalOperator, PhysicalPlan
from tidegate.planner.tie_breakers import enable_tie_breakers
from tidegate.runtime.durations import format_duration
from tidegate.runtime.job_graph import Edge, Step
from tidegate.runtime.operators.distinct import DistinctOperator
from tidegate.runtime.operators.lookup_join import LookupJoinOperator, LookupQuery, LookupQueryOperator
from tidegate.runtime.operators.rolling import RollingAggregateOperator
from tidegate.runtime.operators.sink import SinkOperator
from tidegate.runtime.operators.source import SourceOperator, SourceScan
from tidegate.runtime.operators.stateless import (
    ExplodeOperator,
    FilterOperator,
    FlatMapOperator,
    InputTagOperator,
    KeyByOperator,
    MapBatchesOperator,
    MapOperator,
    ProjectOperator,
)
from tidegate.runtime.operators.time import TimestampOperator
from tidegate.runtime.operators.timestamp_columns import ExposeTimeOperator, ReassignTimeOperator
from tidegate.runtime.process.operator import ProcessOperator


def lower_plan(logical_plan: LogicalPlan) -> PhysicalPlan:
    nodes = enable_tie_breakers(logical_plan).rewrite_nodes(insert_input_tags).nodes
    before_time_assignment = set(list_upstream_nodes(node for node in nodes if isinstance(node, event_time.AssignTime)))
    operators = {node.name: choose_operator(node, before_time_assignment) for node in nodes}
    if logical_plan.compiled_steps:
        from tidegate.planner.compiled_lowering import use_compiled_operators  # Only a job with functions loads them.

        operators = use_compiled_operators(logical_plan, operators)
    aligned_names = find_aligned_nodes(logical_plan)
    steps_by_name: dict[str, Step] = {}
    for node in nodes:
        steps_by_name[node.name] = _build_step(node, operators[node.name], steps_by_name, node.name in aligned_names)
    steps = list(steps_by_name.values())
    return PhysicalPlan(logical_plan, steps, operators, build_chains(steps), find_source_groups(steps))


def _build_step(
    node: LogicalNode, operator: PhysicalOperator, earlier_steps: dict[str, Step], is_aligned: bool
) -> Step:
    edges = tuple(
        Edge(edge.node.name, edge.routing, edge.output_tag, edge.input_index, edge.properties.has_event_time)
        for edge in node.inputs
    )
    delays = [earlier_steps[edge.source].max_delay for edge in edges]
    delays += [node.strategy.max_delay] if isinstance(node, event_time.AssignTime) else []
    max_delay = max((delay for delay in delays if delay is not None), default=None)
    return Step(node.name, operator.kind, edges, operator.definition, operator.is_columnar, max_delay, is_aligned)


def choose_operator(node: LogicalNode, before_time_assignment: Container[LogicalNode] = ()) -> PhysicalOperator:
    """Return the operator for `node`. `before_time_assignment` has the nodes that are upstream of an `AssignTime`."""
    match node:
        case connectors.Scan():
            scan = SourceScan(node.source, node.splits, node.rate, columns=node.columns)
            return PhysicalOperator(partial(SourceOperator, scan=scan), "source", is_columnar=node.source.tabular)
        case connectors.LookupJoin(query=LookupQuery() as query):
            factory = partial(LookupQueryOperator, query=query, source=node.table, on=list(node.on), how=node.how)
            return PhysicalOperator(factory, is_columnar=True)
        case connectors.LookupJoin():
            return PhysicalOperator(
                partial(LookupJoinOperator, source=node.table, on=list(node.on), how=node.how), is_columnar=True
            )
        case connectors.Sink():
            create_sink = partial(SinkOperator, sink=node.sink, has_weights=node.input_properties.has_weights)
            return PhysicalOperator(create_sink, "sink", is_columnar=node.input_properties.is_tabular)
        case connectors.Print():
            return PhysicalOperator(partial(SinkOperator, sink=PrintSink(node.prefix)), "sink")

        case ExposeTime():
            return PhysicalOperator(partial(ExposeTimeOperator, column=node.column), is_columnar=True)
        case ReassignTime():
            return PhysicalOperator(
                partial(ReassignTimeOperator, column=node.column, delay_ms=node.delay_ms), is_columnar=True
            )
        case event_time.AssignTime():
            return PhysicalOperator(
                partial(TimestampOperator, strategy=node.strategy), is_columnar=not node.calls_python
            )

        case stateless.Filter():
            return PhysicalOperator(
                partial(FilterOperator, condition=node.predicate), is_columnar=node.predicate.columnar
            )
        case stateless.Project():
            return PhysicalOperator(partial(ProjectOperator, projection=node.projection), is_columnar=True)
        case stateless.Explode():
            return PhysicalOperator(partial(ExplodeOperator, columns=node.columns), is_columnar=True)
        case stateless.KeyBy():
            is_columnar = all(key.columnar for key in node.keys)
            return PhysicalOperator(partial(KeyByOperator, fields=node.keys), is_columnar=is_columnar)
        case stateless.PythonMap():
            return PhysicalOperator(partial(MapOperator, function=node.function))
        case stateless.PythonFlatMap():
            return PhysicalOperator(partial(FlatMapOperator, function=node.function))
        case stateless.PythonMapBatches():
            return PhysicalOperator(partial(MapBatchesOperator, function=node.function), is_columnar=True)
        case stateless.PythonAsyncMap():
            # Time assignment must receive each batch while the source is still reading that batch's split.
            return _lower_async_map(node, across_batches=node not in before_time_assignment)

        case stateful.RollingAggregate():
            return PhysicalOperator(partial(RollingAggregateOperator, fold=node.fold), definition=repr(node.fold))
        case stateful.Distinct():
            return _lower_distinct(node)
        case stateful.IntervalJoin():
            from tidegate.planner.join_lowering import choose_interval_join_operator  # Loaded only if it is used.

            return choose_interval_join_operator(node)
        case stateful.PythonProcess():
            return PhysicalOperator(
                partial(ProcessOperator, spec=node.spec, has_event_time=node.properties.has_event_time),
                definition=" and ".join(["keyed state"] * node.spec.keyed + ["broadcast state"] * node.spec.broadcast),
            )

        case windows.WindowJoin():
            from tidegate.planner.join_lowering import choose_window_join_operator

            return choose_window_join_operator(node)
        case windows.WindowNode() | windows.PreAggregate():
            from tidegate.planner.window_lowering import choose_window_operator  # Only a job with windows loads them.

            return choose_window_operator(node)
        case temporal.TemporalNode():
            from tidegate.planner.temporal_lowering import choose_temporal_operator  # Loaded only if it is used.

            return choose_temporal_operator(node)
        case (
            tables.TableNode()
            | tables.LocalAggregate()
            | tables.ReplaceFirings()
            | tables.NetChanges()
            | tables.ToChangelog()
        ):
            from tidegate.planner.table_lowering import choose_table_operator  # Only a job with tables loads them.

            return choose_table_operator(node)
        case TagInput():
            return PhysicalOperator(partial(InputTagOperator, input_index=node.input_index))
    raise NotImplementedError(f"choose_operator has no case for {type(node).__name__}.")


def _lower_async_map(node: stateless.PythonAsyncMap, *, across_batches: bool) -> PhysicalOperator:
    from tidegate.runtime.operators.asynchronous import AsyncMapOperator  # asyncio is slow to import.

    return PhysicalOperator(
        partial(
            AsyncMapOperator,
            function=node.function,
            concurrency=node.concurrency,
            timeout=node.timeout_ms,
            across_batches=across_batches,
        )
    )


def _lower_distinct(node: stateful.Distinct) -> PhysicalOperator:
    has_event_time = node.input_properties.has_event_time
    if node.within_ms is None:
        from tidegate.planner.table_lowering import choose_distinct_operator  # Loaded only if it is used.

        return choose_distinct_operator(node)
    definition = f"within {format_duration(node.within_ms)} of {'event' if has_event_time else 'processing'} time"
    factory = partial(DistinctOperator, within=node.within_ms, has_event_time=has_event_time)
    return PhysicalOperator(factory, definition=definition)
