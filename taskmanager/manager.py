"""The task manager: supervises one host's worker processes. It runs no user code, so it stays responsive."""

import itertools
import logging
import math
from collections.abc import Callable
from typing import Protocol

from tidegate.runtime.wire import messages as m

_RESPAWN_INTERVAL_SECONDS = 0.5  # The minimum interval between starts in one slot, which rate-limits a crash loop.
_REGISTRATION_TIMEOUT_SECONDS = (
    120  # No other timeout detects a worker that hangs before it registers with the job manager.
)
_log = logging.getLogger(__name__)


class WorkerLauncher(Protocol):
    """Starts and kills workers, and notifies the task manager with `WorkerExited` and `WorkerOutput`."""

    def start_worker(self, name: str) -> None: ...

    def kill_worker(self, name: str) -> None: ...


class TaskManager:
    """Serves one connection to the job manager. Each worker runs one attempt, and is then replaced in its slot."""

    def __init__(
        self,
        registration: m.RegisterTaskManager,
        send: m.Send,
        clock: Callable[[], float],
        launcher: WorkerLauncher,
        *,
        single_job: bool,
    ) -> None:
        self.is_registered = self.is_disconnected = False
        self._name, self._send, self._clock, self._launcher, self._single_job = (
            registration.name,
            send,
            clock,
            launcher,
            single_job,
        )
        self._slots, self._host = registration.slots, registration.host
        self._worker_ids = itertools.count(1)
        self._start_times: dict[str, float] = {}
        self._registration_deadlines: dict[str, float] = {}  # By worker name.
        self._scheduled_starts: list[float] = []  # One start time per empty slot.
        self._extra_worker_count = 0
        send(m.JOB_MANAGER, registration)

    def handle_message(self, peer: str, message: m.Message) -> None:
        match message:
            case m.RegistrationAccepted():
                self.is_registered, self._scheduled_starts = True, [0] * self._slots
                if not self._single_job:
                    _log.info("Registered with the job manager as %s, with %d workers.", self._host, self._slots)
            case m.StartExtraWorker():
                self._extra_worker_count += 1
                self._scheduled_starts.append(0)
            case m.WorkerRegistered(worker):
                self._registration_deadlines.pop(worker, None)
            case m.KillWorker(worker) if worker in self._start_times:
                self._launcher.kill_worker(worker)
            case m.WorkerExited(worker, status):
                started = self._start_times.pop(worker)
                self._registration_deadlines.pop(worker, None)
                if self._extra_worker_count:
                    self._extra_worker_count -= 1
                elif status != m.CLOSED_EXIT_STATUS:
                    self._scheduled_starts.append(started + _RESPAWN_INTERVAL_SECONDS if status >= 0 else 0)
                elif not self._single_job:
                    self._scheduled_starts.append(0)
                self._send(m.JOB_MANAGER, message)
            case m.WorkerOutput():
                self._send(m.JOB_MANAGER, message)
            case m.ConnectionLost():
                self.is_disconnected = True

    def run_due_work(self) -> float:
        now = self._clock()
        for start_time in [start_time for start_time in self._scheduled_starts if start_time <= now]:
            self._scheduled_starts.remove(start_time)
            name = f"{self._name}-{next(self._worker_ids)}"
            self._start_times[name], self._registration_deadlines[name] = now, now + _REGISTRATION_TIMEOUT_SECONDS
            self._launcher.start_worker(name)
        for name in [name for name, deadline in self._registration_deadlines.items() if deadline <= now]:
            del self._registration_deadlines[name]
            self._launcher.kill_worker(name)
        return min([math.inf, *self._scheduled_starts, *self._registration_deadlines.values()])
