"""Schedules the checkpoints of one attempt, and tracks each until it completes or is aborted."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.wire.messages import AcknowledgeCheckpoint, JobSpec
from tidegate.state.manifest import Manifest, merge_counters

type CheckpointPurpose = Literal["checkpoint", "savepoint", "stop", "end"]

_MIN_INTERVAL_FACTOR = (
    4  # The minimum delay before the next checkpoint, as a multiple of the synchronous snapshot duration.
)
_RETRY_DELAY_SECONDS = 1


@dataclass
class InFlightCheckpoint:
    barrier: Barrier
    started: float
    last_progress_time: float  # When a worker last reported progress on the work that precedes the barrier.
    acks: dict[int, AcknowledgeCheckpoint] = field(default_factory=dict)


class CheckpointCoordinator:
    """One checkpoint is in flight at a time."""

    def __init__(self, job: JobSpec, run: str, attempt: int, restored: Manifest | None, now: float) -> None:
        self.pending: InFlightCheckpoint | None = None
        self._job, self._run, self._attempt = job, run, attempt
        self._restored_counters = restored.counters if restored else {}
        self._last_completed_id = self._last_triggered_id = restored.checkpoint if restored else 0
        self._interval = job.settings.checkpoint_every or math.inf
        self._next_periodic_time = now + self._interval
        self._earliest_retry_time = now

    def get_next_deadline(self, purpose: CheckpointPurpose) -> float:
        """Return the time to trigger the next checkpoint, or the timeout deadline of the pending checkpoint."""
        if self.pending:
            return self.pending.last_progress_time + self._job.settings.checkpoint_timeout
        return self._next_periodic_time if purpose == "checkpoint" else self._earliest_retry_time

    def schedule_checkpoint_by(self, time: float) -> None:
        self._next_periodic_time = min(self._next_periodic_time, time)

    def trigger_checkpoint(self, purpose: CheckpointPurpose, now: float) -> Barrier:
        self._last_triggered_id += 1
        self.pending = InFlightCheckpoint(Barrier(self._last_triggered_id, self._last_completed_id, purpose), now, now)
        return self.pending.barrier

    def acknowledge_checkpoint(self, subtask: int, ack: AcknowledgeCheckpoint) -> Manifest | None:
        """Return the manifest once every subtask has acknowledged. The checkpoint completes when that is logged."""
        if not self.pending or ack.checkpoint != self.pending.barrier.checkpoint:
            return None
        self.pending.acks[subtask] = ack
        if len(self.pending.acks) < self._job.settings.parallelism:
            return None
        acks = [ack for _, ack in sorted(self.pending.acks.items())]
        return Manifest(
            *(ack.checkpoint, self._run, self._attempt, len(acks)),
            steps=self._job.stateful_steps,
            parts=[part for ack in acks for part in ack.subtask_manifests],
            files={name: file for ack in acks for name, file in ack.files.items()},
            counters=merge_counters([self._restored_counters, *(ack.counters for ack in acks)]),
        )

    def finish_checkpoint(self, now: float, *, complete: bool) -> InFlightCheckpoint:
        assert self.pending
        pending, self.pending = self.pending, None
        sync_seconds = max((ack.blocked_seconds for ack in pending.acks.values()), default=0)
        self._next_periodic_time = max(pending.started + self._interval, now + sync_seconds * _MIN_INTERVAL_FACTOR)
        if complete:
            self._last_completed_id = pending.barrier.checkpoint
        else:
            self._earliest_retry_time = now + _RETRY_DELAY_SECONDS
        return pending
