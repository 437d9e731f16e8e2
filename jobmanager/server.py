"""The job manager's event loop."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tidegate.jobmanager.dashboard.launch import start_dashboard
from tidegate.jobmanager.dashboard.status_cache import UPDATE_INTERVAL_SECONDS, StatusCache
from tidegate.jobmanager.manager import JobManager
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.sockets import Network, StopSignal
from tidegate.state.storage_factory import open_storage


def serve_job_manager(
    home: HomeDirectory,
    stop: StopSignal,
    on_listening: Callable[[str], None],
    *,
    bind: str = "127.0.0.1",
    port: int = 0,
    storage: str | None = None,
    dashboard_bind: str = "127.0.0.1",
    dashboard_port: int = 0,
    embedded: bool = False,
) -> None:
    """Serve until `stop` is set. `on_listening` is called with the bound address."""
    with Network(home.load_secret(), stop) as network:
        address = f"tcp://{'127.0.0.1' if bind == '0.0.0.0' else bind}:{network.serve_requests(bind, port)}"
        location = storage or str(home.path)
        manager = JobManager(
            home, location, open_storage, address, network.send_message, time.time, ThreadPoolExecutor()
        )
        try:
            status_cache = None if embedded else StatusCache(manager.get_cluster_status())
            if status_cache:
                manager.dashboard = start_dashboard(status_cache, home, dashboard_bind, dashboard_port)
                manager.recover_jobs()
            on_listening(address)
            while not stop.is_set:
                for event in network.poll(manager.run_due_work() - time.time()):
                    manager.handle_message(*event)
                if status_cache and status_cache.age >= UPDATE_INTERVAL_SECONDS:
                    status_cache.update_status(manager.get_cluster_status())
        finally:
            manager.close()
