"""Runs the job manager and the task manager as daemons, until their stop signal is set."""

import logging
import math
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

from tidegate.cluster.client import UnreachableError, resolve_cluster_address
from tidegate.cluster.leader_discovery import (
    WILDCARD_ADDRESS,
    find_local_address,
    publish_leader_address,
    read_latest_epoch,
    resolve_host,
)
from tidegate.jobmanager.server import serve_job_manager
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, publish_address
from tidegate.runtime.wire.sockets import StopSignal
from tidegate.state.storage_factory import open_storage
from tidegate.taskmanager.process_launcher import BindConfig, serve_task_manager

_LEADER_POLL_SECONDS = 2  # The interval at which a job manager polls for a newer leader.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListenAddress:
    """A process's bind address, and the host name or address that it advertises to other processes."""

    bind: str | None = None
    advertise: str | None = None


def run_job_manager(
    home: HomeDirectory,
    stop: StopSignal,
    listen_address: ListenAddress,
    port: int,
    storage: str | None,
    dashboard: tuple[str, int],
) -> None:
    """Serve until `stop` is set or a newer leader uses `storage`. Then idle, because an exit would cause a restart."""
    bind = resolve_host(listen_address.bind or (WILDCARD_ADDRESS if listen_address.advertise else "127.0.0.1"))
    stop_serving = StopSignal()  # Set when `stop` is set or leadership is lost.
    epoch = math.inf  # The leader epoch of this job manager, once it is published.

    def on_listening(address: str) -> None:
        nonlocal epoch
        advertised = f"tcp://{listen_address.advertise or _get_advertised_address(bind)}:{address.rpartition(':')[2]}"
        if storage:
            epoch = publish_leader_address(open_storage(storage), advertised)
        print(address, end="", file=address_lock, flush=True)
        _log.info("The job manager is listening at %s.", advertised)

    def monitor_leadership() -> None:
        while not _wait_for_stop(stop, _LEADER_POLL_SECONDS):
            with suppress(OSError):
                if storage and epoch < math.inf and read_latest_epoch(open_storage(storage)) > epoch:
                    break
        stop_serving.set()

    if not (address_lock := publish_address(home.address_file, "")):
        raise TidegateError(f"A job manager is already running in {home.path}. Set another TIDEGATE_HOME.")
    threading.Thread(target=monitor_leadership, name="tidegate-leader-monitor", daemon=True).start()
    with address_lock:
        try:
            serve_job_manager(
                *(home, stop_serving, on_listening),
                bind=bind,
                port=port,
                storage=storage,
                dashboard_bind=dashboard[0],
                dashboard_port=dashboard[1],
            )
        except OSError as error:
            raise TidegateError(f"The job manager cannot continue. {error}") from None
    if not stop.is_set:
        _log.warning("Another job manager has started on %s, so this one lost leadership. It can be stopped.", storage)
        _wait_for_stop(stop, None)


def run_task_manager(
    home: HomeDirectory, stop: StopSignal, worker_count: int, listen_address: ListenAddress, ports: range = range(1)
) -> None:
    """Register with the job manager, and again after each disconnect. The default bind address routes to it."""
    if ports != range(1) and len(ports) < worker_count:
        raise TidegateError(f"{worker_count} workers need as many ports, and --ports has {len(ports)}.")
    bind = resolve_host(listen_address.bind) if listen_address.bind else None
    last_logged_error, retry_delay = "", 0.0
    while not _wait_for_stop(stop, retry_delay):
        try:
            address = resolve_cluster_address(home)
            if not (local_address := find_local_address(address)):
                raise UnreachableError(f"There is no route to the job manager at {address}.")
            bind_config = BindConfig(
                bind or local_address,
                listen_address.advertise or _get_advertised_address(bind or local_address, local_address),
                ports,
            )
            if serve_task_manager(home, address, worker_count, bind_config, stop):
                last_logged_error, retry_delay = "", 0
                continue
            error_message = f"The job manager at {address} does not respond, or has another secret."
        except UnreachableError as error:
            error_message = str(error)
        if error_message != last_logged_error and not stop.is_set:
            _log.warning("%s Retrying.", last_logged_error := error_message)
        retry_delay = min(1, 0.02 + retry_delay * 1.1)


def _get_advertised_address(bind: str, local_address: str = "127.0.0.1") -> str:
    """Return the address to advertise for a socket that is bound to `bind`."""
    if bind != WILDCARD_ADDRESS:
        return bind
    return socket.gethostname() if local_address.startswith("127.") else local_address


def _wait_for_stop(stop: StopSignal, timeout: float | None) -> bool:
    select.select([stop.reader], [], [], timeout)
    return stop.is_set
