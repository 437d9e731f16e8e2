"""The cluster of `python job.py`: both managers run as threads of the script, and workers as child processes."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tidegate.cluster.client import Client, RemoteClient
from tidegate.jobmanager.server import serve_job_manager
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.sockets import StopSignal
from tidegate.taskmanager.process_launcher import BindConfig, serve_task_manager


@contextmanager
def start_embedded_cluster(home: HomeDirectory, worker_count: int) -> Iterator[Client]:
    """Start an embedded cluster. Its worker processes terminate when the block exits or the script is killed."""
    stop, address = StopSignal(), Future[str]()

    def run_job_manager() -> None:
        try:
            serve_job_manager(home, stop, address.set_result, embedded=True)
        except BaseException as error:
            if address.done():
                raise
            address.set_exception(error)

    def run_task_manager() -> None:
        while not stop.is_set and not address.exception():  # A suspended script loses the connection.
            serve_task_manager(home, address.result(), worker_count, BindConfig(), stop, embedded=True)

    threads = [
        threading.Thread(target=target, name="tidegate", daemon=True) for target in (run_job_manager, run_task_manager)
    ]
    try:
        for thread in threads:
            thread.start()
        with RemoteClient(home.load_secret(), address.result) as client:
            yield client
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        stop.close()
