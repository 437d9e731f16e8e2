"""One execution attempt of a job: its workers, their latest metrics reports, and failure detection."""

import math

from tidegate.jobmanager.coordinator import CheckpointCoordinator, CheckpointPurpose
from tidegate.jobmanager.worker_registry import RegisteredWorker, describe_exit, has_crashed
from tidegate.runtime.wire import messages as m
from tidegate.state.manifest import Manifest

# A lost connection is only a suspected failure. Wait this long for a root cause, such as a worker exit, to be reported.
_ROOT_CAUSE_TIMEOUT_SECONDS = 0.2
_EXIT_TIMEOUT_SECONDS = 5


class Attempt:
    def __init__(
        self, workers: list[RegisteredWorker], restored: Manifest | None, source_groups: list[set[str]], send: m.Send
    ) -> None:
        """`workers` is indexed by subtask. Each source group is a set of sources with a common downstream step."""
        self.workers, self.restored = workers, restored
        self.coordinator: CheckpointCoordinator | None = None  # Created when every worker is ready.
        self.reports: dict[int, m.MetricsReport] = {}
        self.is_draining = False
        # Set after a savepoint or final checkpoint: its purpose, and the subtasks that have not committed it yet.
        self.committing: tuple[CheckpointPurpose, set[int]] | None = None
        self.closing: tuple[CheckpointPurpose, set[int]] | None = (
            None  # The purpose, and the subtasks that have not exited.
        )
        self._source_groups, self._send = source_groups, send
        self._ready_subtasks: set[int] = set()
        self._min_watermarks: dict[str, int] = {}
        self._failure: m.TaskFailed | None = None
        self._suspected_failures: dict[int, tuple[float, m.TaskFailed]] = {}  # By subtask: (deadline, failure).

    @property
    def is_ready(self) -> bool:
        return len(self._ready_subtasks) == len(self.workers)

    @property
    def is_exhausted(self) -> bool:
        return len(self.reports) == len(self.workers) and all(report.exhausted for report in self.reports.values())

    @property
    def pending_failure(self) -> tuple[float, m.TaskFailed | None]:
        """The time at which this attempt fails, and the failure. `(inf, None)` if there is no failure."""
        if self._failure:
            return 0, self._failure
        return min(self._suspected_failures.values(), key=lambda suspected: suspected[0], default=(math.inf, None))

    def get_subtask_indexes(self) -> set[int]:
        return set(range(len(self.workers)))

    def get_peer_addresses(self, local_worker: RegisteredWorker) -> list[str]:
        return [
            (worker.registration.manager == local_worker.registration.manager and worker.registration.local_address)
            or worker.registration.address
            for worker in self.workers
        ]

    def broadcast_message(self, message: m.Message) -> None:
        for worker in self.workers:
            self._send(worker.peer, message)

    def drain_sources(self) -> None:
        if not self.is_draining:
            self.is_draining = True
            self.broadcast_message(m.DrainSources())

    def close_tasks(self, purpose: CheckpointPurpose) -> None:
        self.closing = purpose, self.get_subtask_indexes()
        self._suspected_failures.clear()
        self.broadcast_message(m.CloseTasks(finished=purpose == "end"))

    def handle_message(self, subtask: int, message: m.Message, now: float) -> None:
        worker_label = f"Worker {subtask} ({self.workers[subtask]})"
        match message:
            case m.TasksReady():
                self._ready_subtasks.add(subtask)
            case m.MetricsReport():
                self.reports[subtask] = message
                self._align_watermarks()
            case m.WorkerExited(status=m.CLOSED_EXIT_STATUS) if self.closing:
                self.closing[1].discard(subtask)
                self._suspected_failures.pop(subtask, None)
            case m.WorkerExited():
                failure = m.TaskFailed(
                    "crash" if has_crashed(message) else "killed",
                    f"{worker_label} {describe_exit(message)}",
                    message.running_call,
                )
                self._failure = self._failure or failure
            case m.ConnectionLost():
                timeout = _EXIT_TIMEOUT_SECONDS if self.closing else _ROOT_CAUSE_TIMEOUT_SECONDS
                self._suspected_failures[subtask] = (
                    now + timeout,
                    m.TaskFailed("link", f"{worker_label} stopped responding."),
                )
            case m.TaskFailed("link"):
                if not self.closing:  # Workers exit independently, so lost connections are expected while closing.
                    self._suspected_failures.setdefault(subtask, (now + _ROOT_CAUSE_TIMEOUT_SECONDS, message))
            case m.TaskFailed():
                self._failure = self._failure or message

    def _align_watermarks(self) -> None:
        """Send each source the minimum watermark of the backlogged subtasks in its source group."""
        backlogs = [item for report in self.reports.values() for item in report.backlog_watermarks.items()]
        group_minimums = (
            (group, min((watermark for name, watermark in backlogs if name in group), default=None))
            for group in self._source_groups
        )
        if (
            min_watermarks := {
                source: watermark for group, watermark in group_minimums if watermark is not None for source in group
            }
        ) != self._min_watermarks:
            self._min_watermarks = min_watermarks
            self.broadcast_message(m.AlignWatermarks(min_watermarks))
