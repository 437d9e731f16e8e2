"""Task managers as Ray actors with one worker each. Ray schedules and restarts them, but transports no records."""

import logging
import os
from typing import Any

from tidegate.cluster.daemons import ListenAddress, run_task_manager
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.sockets import StopSignal

_log = logging.getLogger(__name__)


class TaskManagerActor:
    def run_daemon(self, environment: dict[str, str], ports: range) -> None:
        os.environ.update(environment)
        logging.basicConfig(format="%(message)s", level=logging.INFO)
        run_task_manager(HomeDirectory.from_environment(), StopSignal(), 1, ListenAddress(), ports)


def run_actors(home: HomeDirectory, address: str, worker_count: int, ports: range) -> None:
    """Run `worker_count` actors. They terminate when this process exits."""
    import ray

    try:
        ray.init(address)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise TidegateError(f"Cannot use Ray at {address}: {error}") from None
    # Passed as a method argument, because Ray's dashboard would display the secret in an actor's environment.
    environment = {"TIDEGATE_SECRET": home.load_secret().decode()}
    if job_manager := os.environ.get("TIDEGATE_JOBMANAGER"):
        environment["TIDEGATE_JOBMANAGER"] = job_manager
    elif sum(node["Alive"] for node in ray.nodes()) == 1:  # type: ignore[no-untyped-call]
        environment["TIDEGATE_HOME"] = str(home.path)
    else:
        raise TidegateError(
            "Ray has several hosts, so add `--storage s3://BUCKET/PREFIX` and `--bind` with this host's address."
        )
    if (cpu_count := ray.cluster_resources().get("CPU", 0)) < worker_count:
        _log.warning(
            "The %d workers need one CPU each, but Ray has %d. Waiting for more CPUs.", worker_count, cpu_count
        )
    actor_class: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(TaskManagerActor)
    actors = [actor_class.remote() for _ in range(worker_count)]
    ray.get([actor.run_daemon.remote(environment, ports) for actor in actors])
