"""The registry of connected task managers and workers, and the job to which each worker is allocated."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.runtime.errors import is_engine_file
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import LongCall, WorkerStatus


@dataclass(eq=False)
class RegisteredWorker:
    peer: str
    registration: m.RegisterWorker
    job: str | None = None  # A worker runs only one attempt, so this is never cleared.
    connected: bool = True
    last_report_time: float | None = None  # The arrival time of its last metrics report.
    long_call: LongCall | None = None  # Reported since its last metrics report.

    def __str__(self) -> str:
        return f"pid {self.registration.pid} on {self.registration.host}"

    def get_status(self) -> WorkerStatus:
        return WorkerStatus(self.registration.name, self.registration.pid, self.registration.host, self.job)


class WorkerRegistry:
    def __init__(self, send: m.Send) -> None:
        self.task_managers: dict[str, m.RegisterTaskManager] = {}  # By peer.
        self.workers: dict[str, RegisteredWorker] = {}  # By peer.
        self._send = send

    def find_worker(self, name: str) -> RegisteredWorker | None:
        return next((worker for worker in self.workers.values() if worker.registration.name == name), None)

    def list_free_workers(self) -> list[RegisteredWorker]:
        managers = {manager.name for manager in self.task_managers.values()}
        return [
            w for w in self.workers.values() if w.job is None and w.connected and w.registration.manager in managers
        ]

    def count_free_slots(self) -> int:
        """Count the slots that no job uses, including those whose worker is still starting."""
        used_slot_count = sum(worker.job is not None and worker.connected for worker in self.workers.values())
        return sum(manager.slots for manager in self.task_managers.values()) - used_slot_count

    def allocate_workers(
        self, job: str, count: int, previous_workers: Sequence[RegisteredWorker] = ()
    ) -> list[RegisteredWorker] | None:
        """Allocate `count` workers to `job`, or return None if too few are free.

        Use as few hosts as possible, because data exchange is fastest within a host. Prefer each subtask's host in
        `previous_workers`, which has a local copy of its state.
        """
        if len(free_workers := self.list_free_workers()) < count:
            return None
        free_counts = Counter(worker.registration.manager for worker in free_workers)
        free_workers.sort(key=lambda worker: (-free_counts[worker.registration.manager], worker.registration.manager))
        local_workers = {}
        for subtask, previous in enumerate(previous_workers):
            if same_host_worker := next(
                (worker for worker in free_workers if worker.registration.host == previous.registration.host), None
            ):
                local_workers[subtask] = free_workers.pop(free_workers.index(same_host_worker))
        allocated = [local_workers.get(subtask) or free_workers.pop(0) for subtask in range(count)]
        for worker in allocated:
            worker.job = job
        return allocated

    def request_extra_worker(self) -> None:
        if peer := next(iter(self.task_managers), None):
            self._send(peer, m.StartExtraWorker())

    def kill_worker(self, worker: RegisteredWorker) -> None:
        worker.connected = False
        self._send_to_task_manager(worker, m.KillWorker(worker.registration.name))

    def register_worker(self, peer: str, registration: m.RegisterWorker) -> None:
        worker = self.workers[peer] = RegisteredWorker(peer, registration)
        self._send_to_task_manager(worker, m.WorkerRegistered(registration.name))

    def remove_worker(self, worker: RegisteredWorker) -> None:
        worker.connected = False
        del self.workers[worker.peer]

    def _send_to_task_manager(self, worker: RegisteredWorker, message: m.Message) -> None:
        for peer, manager in self.task_managers.items():
            if manager.name == worker.registration.manager:
                self._send(peer, message)


def has_crashed(exit: m.WorkerExited) -> bool:
    """Return whether the worker exited because of its own code, and not an external signal or a lost job manager."""
    return -exit.status not in (
        -m.CLOSED_EXIT_STATUS,
        -m.DISCONNECTED_EXIT_STATUS,
        signal.SIGKILL,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGINT,
    )


def describe_exit(exit: m.WorkerExited) -> str:
    """Describe the worker's exit, with the user-code frames of its main thread if the crash output has them."""
    frames = [line for line in exit.crash_output.strip().split("\n\n")[-1].splitlines() if line.startswith('  File "')]
    user_frames = [line for line in frames if not is_engine_file(line.split('"')[1]) and "<frozen" not in line]
    stack_trace = "".join(f"\n{line}" for line in reversed(user_frames))
    if exit.crash_output.startswith("Timeout"):
        return f"was stuck in one call for longer than the job's `stuck_after`.{stack_trace}"
    if exit.status == m.DISCONNECTED_EXIT_STATUS:
        return "lost its connection to the job manager."
    if exit.status < 0 and not has_crashed(exit):
        return f"was killed ({signal.Signals(-exit.status).name})."
    return (
        f"crashed ({signal.strsignal(-exit.status)}).{stack_trace}"
        if exit.status < 0
        else f"exited with status {exit.status}."
    )
