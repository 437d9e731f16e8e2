"""Worker-side checkpointing: writes the subtasks' snapshots to one file, acknowledges the checkpoint, and commits."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial

from tidegate.runtime.env import mask_secrets
from tidegate.runtime.job_graph import DEAD_LETTERS, Barrier
from tidegate.runtime.operators.sink import DeadLetterOperator
from tidegate.runtime.wire.messages import (
    AcknowledgeCheckpoint,
    DeclineCheckpoint,
    DeployTasks,
    Message,
    TransactionsCommitted,
)
from tidegate.state.manifest import Counters
from tidegate.state.segments import SubtaskState
from tidegate.state.snapshots import Snapshot, SnapshotStore
from tidegate.taskmanager.chained_operator import ChainedOperator
from tidegate.taskmanager.in_flight import WATERMARKS_LABEL


@dataclass
class _PendingSnapshot:
    operators: list[ChainedOperator] = field(default_factory=list)
    states: list[tuple[str, SubtaskState]] = field(default_factory=list)
    counters: Counters = field(default_factory=dict)
    subtask_count: int = 0
    sync_seconds: float = 0
    has_in_flight_data: bool = False
    write_future: Future[Snapshot] | None = None
    snapshot: Snapshot | None = None


class Checkpointer:
    def __init__(
        self,
        deploy: DeployTasks,
        snapshot_store: SnapshotStore,
        writer: Executor,
        send_to_job_manager: Callable[[Message], None],
    ) -> None:
        self._deploy, self._snapshot_store, self._writer, self._send_to_job_manager = (
            deploy,
            snapshot_store,
            writer,
            send_to_job_manager,
        )
        self._pending: dict[int, _PendingSnapshot] = {}

    @property
    def is_writing(self) -> bool:
        return any(pending.write_future for pending in self._pending.values())

    def add_subtask_snapshot(
        self, barrier: Barrier, states: list[tuple[ChainedOperator, SubtaskState]], sync_seconds: float
    ) -> None:
        # A peer's barrier can precede `NotifyCheckpointComplete`, and this snapshot is a delta on that checkpoint.
        self.complete_checkpoint(barrier.completed)
        for aborted in [checkpoint_id for checkpoint_id in self._pending if checkpoint_id < barrier.checkpoint]:
            if write_future := self._pending.pop(aborted).write_future:
                write_future.cancel()  # With a slow disk, aborted snapshots would otherwise accumulate in memory.
        pending = self._pending.setdefault(barrier.checkpoint, _PendingSnapshot())
        pending.subtask_count, pending.sync_seconds = pending.subtask_count + 1, pending.sync_seconds + sync_seconds
        for chained, state in states:
            pending.operators.append(chained)
            pending.has_in_flight_data |= any(segment.label == WATERMARKS_LABEL for segment in state.segments)
            if isinstance(chained.operator, DeadLetterOperator):
                pending.states.append((DEAD_LETTERS, state))
            else:
                pending.states.append((chained.name, state))
                pending.counters[chained.name] = dict(chained.operator.context.counters)
        if pending.subtask_count == len(self._deploy.chains):
            name = f"state/{self._deploy.attempt}-{barrier.checkpoint}-{self._deploy.subtask}.mdb"
            pending.write_future = self._writer.submit(self._snapshot_store.write_snapshot, name, pending.states)

    def poll_writes(self) -> None:
        for checkpoint, pending in self._pending.items():
            if pending.write_future and pending.write_future.done():
                future, pending.write_future, pending.states = pending.write_future, None, []
                try:
                    snapshot = pending.snapshot = future.result()
                except OSError as error:
                    self._send_to_job_manager(DeclineCheckpoint(checkpoint, mask_secrets(str(error))))
                else:
                    self._send_to_job_manager(
                        AcknowledgeCheckpoint(
                            checkpoint,
                            snapshot.subtask_manifests,
                            snapshot.files,
                            pending.counters,
                            pending.sync_seconds,
                            pending.has_in_flight_data,
                        )
                    )

    def complete_checkpoint(self, checkpoint: int) -> None:
        if (pending := self._pending.pop(checkpoint, None)) and pending.snapshot:
            self._snapshot_store.confirm_checkpoint(pending.snapshot)
            for chained in pending.operators:
                chained.call_operator(partial(chained.operator.notify_checkpoint_complete, checkpoint))
            self._send_to_job_manager(TransactionsCommitted(checkpoint))
