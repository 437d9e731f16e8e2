"""Commands that start and stop the cluster's processes."""

import logging
import os
import signal
from collections.abc import Callable
from typing import Any

import click

from tidegate.cli.options import as_json, echo_json, echo_table, resolve_location
from tidegate.cluster.client import create_cluster_client
from tidegate.cluster.daemons import ListenAddress, run_job_manager, run_task_manager
from tidegate.cluster.job_queries import list_jobs
from tidegate.cluster.local import start_cluster, stop_cluster
from tidegate.cluster.ray_actors import run_actors
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import GetClusterStatus
from tidegate.runtime.wire.sockets import StopSignal
from tidegate.runtime.wire.status import TERMINAL_STATES
from tidegate.state.optional_dependencies import require_module

_PORT = click.IntRange(0, 65535)

_workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    default=lambda: max(2, os.process_cpu_count() or 1),
    help="Worker processes. A job uses as many as its parallelism.  [default: one for each core]",
)
_ports_option = click.option("--ports", metavar="FIRST-LAST", help="The workers' ports, one for each.  [default: any]")
_ray_option = click.option(
    "--ray", metavar="ADDRESS", help='Run the task managers as actors on this Ray cluster, or "auto".'
)
_advertise_option = click.option("--advertise", metavar="HOST", help="The name or address that other hosts connect to.")


def _add_job_manager_options(function: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--storage",
            envvar="TIDEGATE_STORAGE",
            show_envvar=True,
            callback=resolve_location,
            help="The checkpoint storage: s3://BUCKET/PREFIX, or a directory.  [default: TIDEGATE_HOME]",
        ),
        click.option("--bind", metavar="ADDRESS", help="The address to listen on.  [default: 127.0.0.1]"),
        _advertise_option,
        click.option("--port", type=_PORT, default=0, help="The job manager's port.  [default: any]"),
        click.option("--dashboard-bind", metavar="ADDRESS", default="127.0.0.1", show_default=True),
        click.option("--dashboard-port", type=_PORT, default=0, help="[default: any]"),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@click.group()
def cluster() -> None:
    """Manage a cluster in the background on this machine."""


@cluster.command()
@_workers_option
@_add_job_manager_options
@_ports_option
@_ray_option
def start(workers: int, ports: str | None, ray: str | None, **options: Any) -> None:
    """Start a cluster that restarts its failed processes. Its unfinished jobs resume."""
    if ray:
        require_module("ray", "ray")
    listen_options = {} if ray else {"bind": options["bind"], "advertise": options["advertise"]}
    # Actors on other hosts read the job manager's address from the storage, and cannot use a loopback address.
    discovery_options = {"jobmanager": options["storage"]} if ray and (options["bind"] or options["advertise"]) else {}
    roles = [
        ["jobmanager", *_format_flags(**options)],
        ["taskmanager", *_format_flags(workers=workers, ports=ports, ray=ray, **listen_options, **discovery_options)],
    ]
    cluster_status = start_cluster(HomeDirectory.from_environment(), workers, roles)
    click.echo(f"The cluster is running at {cluster_status.address} with {workers} worker{'s' * (workers > 1)}.")
    if cluster_status.dashboard:
        click.echo(f"Dashboard: {cluster_status.dashboard}")
    for job in cluster_status.jobs:
        click.echo(f"Resuming job {job.name!r}.")


@cluster.command()
def stop() -> None:
    """Stop the cluster's processes. Its running jobs resume when it next starts."""
    home = HomeDirectory.from_environment()
    click.echo("The cluster has stopped." if stop_cluster(home) else "No cluster is running.")
    for job in list_jobs(home) if not os.environ.get("TIDEGATE_JOBMANAGER") else ():
        if job.state == "interrupted":
            click.echo(f"Job {job.name!r} is unfinished, and keeps its checkpoint.")


@cluster.command()
@as_json
def status(as_json: bool) -> None:
    """Show the cluster's processes. The exit status is 1 if it is not running."""
    with create_cluster_client(HomeDirectory.from_environment()) as client:
        cluster_status = client.send_request(GetClusterStatus()).cluster
    assert cluster_status
    if as_json:
        echo_json(cluster_status)
        return
    running_count = sum(job.state not in TERMINAL_STATES for job in cluster_status.jobs)
    click.echo(f"The cluster is running at {cluster_status.address}. Jobs running: {running_count}.\n")
    if cluster_status.dashboard:
        click.echo(f"Dashboard: {cluster_status.dashboard}\n")
    rows = [("job manager", str(cluster_status.pid), cluster_status.address, "")]
    rows += [("task manager", str(manager.pid), manager.host, "") for manager in cluster_status.task_managers]
    rows += [("worker", str(worker.pid), worker.host, worker.job or "(free)") for worker in cluster_status.workers]
    echo_table(("PROCESS", "PID", "HOST", "JOB"), rows)


@click.command()
@_add_job_manager_options
def jobmanager(
    storage: str | None, bind: str | None, advertise: str | None, port: int, dashboard_bind: str, dashboard_port: int
) -> None:
    """Run a job manager in the foreground. It recovers the unfinished jobs in its storage."""
    listen_address, dashboard = ListenAddress(bind, advertise), (dashboard_bind, dashboard_port)
    run_job_manager(HomeDirectory.from_environment(), _install_stop_signal(), listen_address, port, storage, dashboard)


@click.command()
@_workers_option
@click.option(
    "--jobmanager",
    metavar="HOST:PORT|STORAGE",
    help="The job manager, or the storage in which it is found.  [default: TIDEGATE_JOBMANAGER, or this home's]",
)
@click.option("--bind", metavar="ADDRESS", help="The workers' bind address.  [default: the route to the job manager]")
@_advertise_option
@_ports_option
@_ray_option
def taskmanager(
    workers: int, jobmanager: str | None, bind: str | None, advertise: str | None, ports: str | None, ray: str | None
) -> None:
    """Run a task manager in the foreground. It waits for the job manager, and reconnects after a failover."""
    if jobmanager:
        os.environ["TIDEGATE_JOBMANAGER"] = jobmanager
    if ray:
        require_module("ray", "ray")
        run_actors(HomeDirectory.from_environment(), ray, workers, _parse_port_range(ports))
    else:
        run_task_manager(
            HomeDirectory.from_environment(),
            _install_stop_signal(),
            workers,
            ListenAddress(bind, advertise),
            _parse_port_range(ports),
        )


def _format_flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]


def _parse_port_range(text: str | None) -> range:
    if not text:
        return range(1)  # Port 0 selects any free port.
    first, _, last = text.partition("-")
    if not (first.isdecimal() and (last or first).isdecimal() and 0 < int(first) <= int(last or first) < 65536):
        raise click.BadParameter(f"{text!r} is not a range such as 7100-7115.", param_hint="--ports")
    return range(int(first), int(last or first) + 1)


def _install_stop_signal() -> StopSignal:
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    stop = StopSignal()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, stop.set)
    return stop


COMMANDS = [cluster, jobmanager, taskmanager]
