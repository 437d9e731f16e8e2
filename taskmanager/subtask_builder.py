"""Builds a worker's subtasks from a deployment: operators, their state, and the channels between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.home import HomeDirectory, get_dead_letter_location
from tidegate.runtime.job_graph import DEAD_LETTERS, Chain, Edge
from tidegate.runtime.operator import Operator
from tidegate.runtime.operators.sink import DeadLetterOperator, SinkOperator
from tidegate.runtime.operators.source import SourceOperator
from tidegate.runtime.sink import Sink
from tidegate.runtime.splits import Splits
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.messages import AddCredit, ChannelId, DeployTasks
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState
from tidegate.state.snapshots import SnapshotStore
from tidegate.state.storage_factory import open_storage
from tidegate.taskmanager.chained_operator import ChainedOperator
from tidegate.taskmanager.in_flight import RestoredInFlightData
from tidegate.taskmanager.input_gate import InputGate
from tidegate.taskmanager.record_writer import OutputChannel, RecordWriter, Transmit
from tidegate.taskmanager.subtask import SnapshotCallback, Subtask


def format_attempt_id(context: DeployTasks | SubtaskContext) -> str:
    return f"{context.run}-{context.attempt}"


def deploy_subtasks(
    deploy: DeployTasks,
    executable_plan: ExecutablePlan,
    snapshot_store: SnapshotStore,
    clock: Callable[[], float],
    transmit: Transmit,
    grant_credit: Callable[[AddCredit], None],
    on_snapshot: SnapshotCallback,
) -> list[Subtask]:
    """Return a subtask for each chain, restored and open."""
    sink = executable_plan.dead_letter_sink(get_dead_letter_location(open_storage(deploy.directory), deploy.run))
    return build_subtasks(
        *(deploy.chains, executable_plan.factories, _build_subtask_context(deploy, clock), sink),
        *(
            lambda step, keyed: snapshot_store.get_restored_state(step, keyed=keyed),
            transmit,
            grant_credit,
            on_snapshot,
        ),
    )


def check_connectors(deploy: DeployTasks, executable_plan: ExecutablePlan, clock: Callable[[], float]) -> None:
    """Raise if one of `deploy.checked_connectors` is unusable. No record is read or written."""
    subtask_context = _build_subtask_context(deploy, clock)
    for name, is_restored in (deploy.checked_connectors or {}).items():
        operator = executable_plan.factories[name](OperatorContext(name, subtask_context, lambda _: None))
        assert isinstance(operator, SourceOperator | SinkOperator)
        if is_restored and isinstance(operator, SinkOperator):
            operator.restore_state(RestoredState([], 0, 1, rescaled=False))
        ChainedOperator(operator).call_operator(operator.check_connector)


def build_subtasks(
    plan: list[Chain],
    factories: dict[str, Callable[[OperatorContext], Operator]],
    subtask_context: SubtaskContext,
    sink: Sink[Any],
    get_restored_state: Callable[[str, bool], RestoredState | None],
    transmit: Transmit,
    grant_credit: Callable[[AddCredit], None],
    on_snapshot: SnapshotCallback,
) -> list[Subtask]:
    """`sink` receives dead letters. `get_restored_state(step_name, is_keyed)` returns the state of a step."""
    subtask_index, attempt = subtask_context.subtask, format_attempt_id(subtask_context)
    edges = [edge for chain in plan for step in chain.steps for edge in step.inputs]
    operators: dict[str, ChainedOperator] = {}
    in_flight_data: dict[str, RestoredInFlightData] = {}
    chains: list[tuple[list[ChainedOperator], InputGate | None]] = []

    def get_peer_indexes(edge: Edge) -> range:
        return (
            range(subtask_index, subtask_index + 1) if edge.routing == "forward" else range(subtask_context.parallelism)
        )

    for chain_index, chain in enumerate(plan):
        dead_letter_operator = ChainedOperator(
            DeadLetterOperator(OperatorContext(f"{DEAD_LETTERS} {chain_index}", subtask_context, lambda _: None), sink)
        )
        splits = Splits()
        for step in chain.steps:
            output_tags = frozenset(edge.port for edge in edges if edge.source == step.name)
            context = OperatorContext(
                step.name, subtask_context, partial(_write_dead_letters, dead_letter_operator), output_tags, splits
            )
            chained = ChainedOperator(
                factories[step.name](context), traces_watermark=subtask_context.trace and step.keyed
            )
            operators[step.name] = chained
            restored_state = get_restored_state(step.name, step.keyed)
            if restored_state and step.keyed:
                in_flight_data[step.name] = RestoredInFlightData(restored_state)
                chained.operator.watermark = in_flight_data[step.name].operator_watermark
            _restore_and_open(chained, restored_state)
            if step is not chain.head:
                operators[step.inputs[0].source].targets[step.inputs[0].port].append(chained)
        _restore_and_open(dead_letter_operator, None if chain_index else get_restored_state(DEAD_LETTERS, False))

        inputs: dict[ChannelId, Edge] = {}
        for index, edge in enumerate(chain.head.inputs):
            channel = partial(ChannelId, attempt, chain_index, index)
            inputs |= {channel(peer, subtask_index): edge for peer in get_peer_indexes(edge)}
            output_channels = [OutputChannel(channel(subtask_index, peer), transmit) for peer in get_peer_indexes(edge)]
            operators[edge.source].targets[edge.port].append(
                RecordWriter(edge.routing, output_channels, allows_overdraft=chain.head.stores_in_flight_data)
            )
        # The dead-letter sink is last, so that its snapshot includes what the other steps flush at a barrier.
        chains.append(
            (
                [*(operators[step.name] for step in chain.steps), dead_letter_operator],
                InputGate(inputs, grant_credit) if inputs else None,
            )
        )
    return [
        Subtask(chain_operators, c.head, gate, on_snapshot, in_flight_data.get(c.head.name))
        for c, (chain_operators, gate) in zip(plan, chains)
    ]


def _restore_and_open(chained: ChainedOperator, restored_state: RestoredState | None) -> None:
    if restored_state:
        chained.call_operator(partial(chained.operator.restore_state, restored_state))
    chained.call_operator(chained.operator.open)


def _write_dead_letters(dead_letter_operator: ChainedOperator, dead_letter_frame: pl.DataFrame) -> None:
    dead_letter_operator.operator.process_batch(Batch(dead_letter_frame))


def _build_subtask_context(deploy: DeployTasks, clock: Callable[[], float]) -> SubtaskContext:
    settings = deploy.job.settings
    keyed_steps = {step.name for step in deploy.job.steps if step.keyed}
    restored_watermarks = (
        [part.watermark for part in deploy.restore.parts if part.step in keyed_steps] if deploy.restore else []
    )
    shared_storage = open_storage(deploy.directory)
    return SubtaskContext(
        *(
            deploy.job.name,
            deploy.run,
            deploy.attempt,
            deploy.subtask,
            settings.parallelism,
            HomeDirectory.from_environment().get_job_directory(deploy.job.name).path
            if shared_storage.is_remote
            else shared_storage.root,
            clock,
        ),
        dead_letter_errors=settings.dead_letter_errors,
        shared_storage=None if deploy.job.embedded else shared_storage,
        fresh=deploy.job.fresh,
        trace=settings.trace,
        batch_size=settings.batch_size,
        restored_watermark=max(restored_watermarks, default=MIN_TIME),
        memory_manager=MemoryManager(settings.state_memory),
    )
