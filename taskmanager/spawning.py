"""Spawns worker processes. A script's first workers are spawned early, so that their imports overlap its own."""

import atexit
import os
import resource
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

IN_WORKER = "TIDEGATE_IN_WORKER"

# One thread per worker, because parallelism comes from processes. malloc retains freed memory for the next batch.
_ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}
# Polars' jemalloc would keep freed memory for each thread, and leave it resident for a further second. Importing Polars
# sets that variable, so an inherited value is replaced.
_OVERRIDDEN_ENVIRONMENT = {"PYTHONUNBUFFERED": "", "_RJEM_MALLOC_CONF": "narenas:1,muzzy_decay_ms:0"}


class SpawnedWorker:
    """A process that imports the engine, and then waits for its configuration on `supervisor_socket`."""

    def __init__(self, call_file_directory: str | None, *, share_terminal: bool) -> None:
        self.call_file = tempfile.TemporaryFile(dir=call_file_directory)  # noqa: SIM115
        # The worker writes its crash output to this socket, and exits when it closes.
        self.supervisor_socket, child_socket = socket.socketpair()
        output = None if share_terminal else subprocess.PIPE
        with child_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tidegate.taskmanager.worker_process", str(child_socket.fileno())],
                stdin=None if share_terminal else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_socket.fileno(), self.call_file.fileno()],
                env=_build_environment(),
            )

    def kill_process(self) -> None:
        self.process.kill()
        self.process.wait()
        self.supervisor_socket.close()
        self.call_file.close()


_prestarted_workers: list[tuple[SpawnedWorker, list[object]]] = []  # Each with the state that it inherited.


def prestart_workers(count: int) -> None:
    """Spawn workers for an embedded cluster, up to one for each core."""
    if IN_WORKER not in os.environ:
        atexit.register(discard_prestarted_workers)
        os.register_at_fork(after_in_child=_prestarted_workers.clear)
        with suppress(OSError):  # If the error persists, it is reported when the job starts.
            for _ in range(min(count, os.process_cpu_count() or 1)):
                _prestarted_workers.append((SpawnedWorker(None, share_terminal=True), _read_inherited_state()))


def take_prestarted_worker() -> SpawnedWorker | None:
    """Return a prestarted worker that is equivalent to one spawned now, if there is any."""
    while _prestarted_workers:
        worker, inherited_state = _prestarted_workers.pop()
        if worker.process.poll() is None and inherited_state == _read_inherited_state():
            return worker
        worker.kill_process()
    return None


def discard_prestarted_workers() -> None:
    while _prestarted_workers:
        _prestarted_workers.pop()[0].kill_process()


def _build_environment() -> dict[str, str]:
    return {**_ENVIRONMENT, **os.environ, **_OVERRIDDEN_ENVIRONMENT}


def _read_inherited_state() -> list[object]:
    """Return what a child process inherits, and a script may change before it runs its job."""
    os.umask(umask := os.umask(0o077))
    state: list[object] = [_build_environment(), umask, os.geteuid(), os.getegid(), os.getpgrp(), os.nice(0)]
    state += map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE))
    for file in 0, 1, 2, ".":
        with suppress(OSError):
            state.append(os.stat(file)[1:3])  # The inode and the device.
    return [*state, os.sched_getaffinity(0) if sys.platform == "linux" else None]
