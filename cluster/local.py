"""A background cluster on this machine, with a supervisor that restarts an exited or suspended manager process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tidegate.cluster.client import RemoteClient, UnreachableError
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, publish_address, read_published_address
from tidegate.runtime.wire.messages import GetClusterStatus
from tidegate.runtime.wire.sockets import HEARTBEAT_TIMEOUT_SECONDS
from tidegate.runtime.wire.status import ClusterStatus

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 10
_RESTART_INTERVAL_SECONDS = 1  # The minimum interval between two starts of one manager.


def _get_process_group_file(home: HomeDirectory) -> Path:
    """Return the file with the cluster's process group id. It is locked while a manager or the supervisor runs."""
    return home.create_subdirectory("cluster") / "processes"


def get_cluster_log_file(home: HomeDirectory) -> Path:
    return home.create_subdirectory("cluster") / "cluster.log"


def start_cluster(home: HomeDirectory, worker_count: int, roles: Sequence[Sequence[str]]) -> ClusterStatus:
    """Start a `tidegate` command for each role, and return once the workers are ready."""
    if read_published_address(_get_process_group_file(home)) or read_published_address(home.address_file):
        raise TidegateError(f"A cluster is already running in {home.path}. See `tidegate cluster status`.")
    secret = home.load_secret()
    with get_cluster_log_file(home).open("wb") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *(argument for role in roles for argument in (*role, ";"))],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            env={name: value for name, value in os.environ.items() if name != "TIDEGATE_JOBMANAGER"}
            | {"TIDEGATE_HOME": str(home.path)},
        )
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    with RemoteClient(secret, lambda: read_published_address(home.address_file) or "") as client:
        while time.monotonic() < deadline and supervisor.poll() is None:
            with suppress(UnreachableError):
                cluster = (
                    client.send_request(GetClusterStatus()).cluster
                    if read_published_address(home.address_file)
                    else None
                )
                if cluster and len(cluster.workers) >= worker_count:
                    return cluster
            time.sleep(0.02)
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group of only zombies.
        os.killpg(supervisor.pid, signal.SIGKILL)
    raise TidegateError(
        f"The cluster did not start. Log tail:\n{get_cluster_log_file(home).read_text()[-2000:].rstrip()}"
    )


def stop_cluster(home: HomeDirectory) -> bool:
    """Terminate every process of the cluster. Return False if no cluster was running."""
    if not (group := read_published_address(_get_process_group_file(home))):
        return False
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group of only zombies.
            os.killpg(int(group), signal_number)
            os.killpg(int(group), signal.SIGCONT)
        _wait_until(lambda: not read_published_address(_get_process_group_file(home)), _STOP_TIMEOUT_SECONDS)
        if not read_published_address(_get_process_group_file(home)):
            return True
    raise TidegateError(f"The cluster's process group {group} did not exit. Stop it as the user who started it.")


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


class _SupervisedProcess:
    def __init__(self, arguments: list[str], lock: int) -> None:
        self._arguments, self._lock = arguments, lock
        self._is_first_start = True
        self._start_process()

    def _start_process(self) -> None:
        command = [sys.executable, "-P", "-m", "tidegate.cli", *self._arguments]
        self.process = subprocess.Popen(command, pass_fds=[self._lock])
        self._started = time.monotonic()
        self._suspended_since: float | None = None

    def restart_if_failed(self) -> None:
        now = time.monotonic()
        if (status := self.process.poll()) is None:
            with suppress(ChildProcessError):
                change = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG)
                if change:
                    self._suspended_since = now if change.si_code == os.CLD_STOPPED else None
            if self._suspended_since and now - self._suspended_since > HEARTBEAT_TIMEOUT_SECONDS:
                self.process.kill()
        elif status > 0 and self._is_first_start and now - self._started < 10:
            os.killpg(0, signal.SIGTERM)  # A configuration error. `cluster start` reports it when the group exits.
        elif now - self._started > _RESTART_INTERVAL_SECONDS:
            print(f"{time.ctime()}: the {self._arguments[0]} exited with status {status}. Restarting it.", flush=True)
            self._is_first_start = False
            self._start_process()


def _supervise_processes(argv: list[str]) -> None:
    lock = publish_address(_get_process_group_file(HomeDirectory.from_environment()), str(os.getpid()))
    if not lock:
        raise SystemExit("Another cluster is starting in this TIDEGATE_HOME.")
    processes = []
    while argv:
        arguments, argv = argv[: argv.index(";")], argv[argv.index(";") + 1 :]
        processes.append(_SupervisedProcess(arguments, lock.fileno()))
    while True:
        for process in processes:
            process.restart_if_failed()
        time.sleep(0.05)


if __name__ == "__main__":
    _supervise_processes(sys.argv[1:])
