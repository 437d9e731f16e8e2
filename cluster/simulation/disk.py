"""Storage and background writes that can fail, be delayed, or be interrupted by a crash."""

import errno
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidegate.cluster.simulation.scheduler import Process
from tidegate.state.storage import Storage


@dataclass
class DiskFaults:
    """The active faults of the disk that all processes share."""

    full_until: float = 0
    slow_until: float = 0
    fails_after_write: bool = False  # The next `put_if_absent` takes effect, and then raises.


class SimulatedStorage(Storage):
    """Local file storage with injection points in one simulated process."""

    def __init__(self, root: Path, disk: DiskFaults, process: Process) -> None:
        super().__init__(root)
        self._disk, self._process = disk, process

    def get_subdirectory(self, name: str) -> SimulatedStorage:
        return SimulatedStorage(self.root / name, self._disk, self._process)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        self._check_write("storage create")
        created = super().put_if_absent(name, content)
        self._process.hit_injection_point("storage created")
        if self._disk.fails_after_write:
            self._disk.fails_after_write = False
            raise OSError(errno.ETIMEDOUT, "The storage request timed out")
        return created

    def commit_file(self, name: str) -> None:
        self._check_write("storage publish")
        super().commit_file(name)

    def list_names(self, directory: str = "") -> list[str]:
        self._process.hit_injection_point("storage list")
        return super().list_names(directory)

    def delete_file(self, name: str) -> None:
        self._process.hit_injection_point("storage delete")
        super().delete_file(name)

    def _check_write(self, injection_point: str) -> None:
        self._process.hit_injection_point(injection_point)
        if self._process.scheduler.now < self._disk.full_until:
            raise OSError(errno.ENOSPC, "No space left on device")


class BackgroundWriter(Executor):
    """Simulates a worker's snapshot writer thread: runs tasks in submission order, each after a random delay."""

    def __init__(self, disk: DiskFaults, process: Process) -> None:
        self._disk, self._process = disk, process
        self._busy_until = 0.0

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future, scheduler = Future[T](), self._process.scheduler

        def run_task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        self._busy_until = max(self._busy_until, scheduler.now, self._disk.slow_until) + scheduler.draw_duration(
            scheduler.latencies.write
        )
        scheduler.schedule_at(self._busy_until, lambda: self._process.run_action(run_task))
        return future
