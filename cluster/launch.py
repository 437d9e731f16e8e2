"""Submits a job to an inline, embedded or remote cluster, and waits for it to end."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec.structs import replace

from tidegate.cluster.client import Client, create_cluster_client, poll_job_status
from tidegate.cluster.embedded import start_embedded_cluster
from tidegate.cluster.inline import InlineCluster
from tidegate.cluster.launch_checks import SourceSinkPairs, prepare_submission
from tidegate.cluster.progress import ProgressPrinter, format_summary, list_loss_messages
from tidegate.runtime.errors import JobFailed, TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.status import JobStatus
from tidegate.state.storage import Storage
from tidegate.state.storage_factory import open_storage
from tidegate.taskmanager.spawning import discard_prestarted_workers


@dataclass
class LaunchOptions:
    """The options of `tidegate run` or `tidegate submit`, which apply to the script's `job.run()` call."""

    on_cluster: bool = False
    detach: bool = False
    replace: bool = False
    fresh: bool = False
    parallelism: int | None = None
    restore_options: m.RestoreOptions = field(default_factory=m.RestoreOptions)
    should_cancel: Callable[[JobStatus], bool] | None = None  # Ends the run early, without an error.
    job_count: int = 0  # The number of jobs that the script has launched.


current_launch_options = ContextVar[LaunchOptions | None]("launching", default=None)


def launch_job(
    job: m.JobSpec,
    executable_plan: ExecutablePlan,
    connectors: SourceSinkPairs,
    options: LaunchOptions,
    *,
    inline: bool,
    quiet: bool = False,
) -> JobStatus:
    home, job = HomeDirectory.from_environment(), replace(job, embedded=not options.on_cluster, fresh=options.fresh)
    with _connect_to_cluster(home, job, executable_plan, options, inline) as client:
        restore_options = options.restore_options
        if options.replace:
            client.send_request(m.GetJobStatus(job.name))  # It raises if there is no such job.
            restore_options = replace(restore_options, resume=not job.fresh and not restore_options.savepoint)
        job = prepare_submission(client, job, restore_options, connectors)
        response = client.send_request(m.SubmitJob(job, restore_options, replaces_running=options.replace))
        if not response.job:
            print(response.text)
            raise SystemExit(0)  # A dry run: the rest of the script would expect the job's output.
        if response.text:
            print(response.text, file=sys.stderr)
        if options.detach:
            print(f"Submitted {job.name!r}. See `tidegate status {job.name}`.", file=sys.stderr)
            return response.job
        status = _wait_for_completion(client, job, response, options)
    if status.state == "failed":
        raise JobFailed(f"Job {job.name!r} failed. {status.error}")
    if lines := list_loss_messages(status) if quiet else [format_summary(status)]:
        print(*lines, sep="\n", file=sys.stderr)
    if status.state not in ("finished", "stopped", *["cancelled"] * bool(options.should_cancel)):
        raise JobFailed(f"Job {job.name!r} was {status.state}. Run it again to resume it.")
    return status


def resolve_storage(options: LaunchOptions) -> Storage:
    """Return the storage for the checkpoints and files of a job launched with `options`."""
    if not options.on_cluster:
        return Storage(HomeDirectory.from_environment().path)
    with create_cluster_client(HomeDirectory.from_environment()) as client:
        cluster = client.send_request(m.GetClusterStatus()).cluster
    assert cluster
    return open_storage(cluster.storage)


def _connect_to_cluster(
    home: HomeDirectory, job: m.JobSpec, executable_plan: ExecutablePlan, options: LaunchOptions, inline: bool
) -> AbstractContextManager[Client]:
    if options.on_cluster or inline:
        discard_prestarted_workers()
    if options.on_cluster:
        return create_cluster_client(home)
    worker_count = job.settings.parallelism
    return InlineCluster(home, worker_count, executable_plan) if inline else start_embedded_cluster(home, worker_count)


def _wait_for_completion(
    client: Client, job: m.JobSpec, response: m.ClientResponse, options: LaunchOptions
) -> JobStatus:
    # The workers of an embedded job write directly to the terminal, which would corrupt the progress line.
    writes_to_stdout = job.settings.trace or any(step.name.startswith("print") for step in job.steps)
    progress = ProgressPrinter(show_progress_line=not (job.embedded and writes_to_stdout and sys.stdout.isatty()))
    try:
        for response in poll_job_status(client, job.name, response.offset):  # noqa: B020
            progress.print_update(response)
            if options.should_cancel and response.job and options.should_cancel(response.job):
                with suppress(TidegateError):  # The job may have ended.
                    client.send_request(m.CancelJob(job.name))
    except KeyboardInterrupt as interrupt:
        interrupt.reported = True  # type: ignore[attr-defined]
        progress.clear_line()
        if job.embedded:
            with suppress(TidegateError):
                client.send_request(m.CancelJob(job.name))
            print(f"\nJob {job.name!r} was interrupted. Run it again to resume it.", file=sys.stderr)
        else:
            print(f"\nJob {job.name!r} is still running. `tidegate cancel {job.name}` cancels it.", file=sys.stderr)
        raise
    finally:
        progress.clear_line()
    assert response.job
    return response.job
