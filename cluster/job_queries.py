"""Queries a job by name, from a cluster, from the script that runs it, or from its local files."""

import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tidegate.cluster.client import RemoteClient, UnreachableError, create_cluster_client, poll_job_status
from tidegate.jobmanager.explanations import explain_job
from tidegate.jobmanager.job_deletion import delete_job_files
from tidegate.jobmanager.job_log import JobLog
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, read_published_address
from tidegate.runtime.wire.messages import DeleteJob, GetClusterStatus, GetJobStatus
from tidegate.runtime.wire.status import TERMINAL_STATES, JobStatus, LogLine
from tidegate.state.storage_factory import open_storage


def find_owner_client(home: HomeDirectory, job: str) -> RemoteClient | None:
    """Return a client of the job manager that is running `job`, or None."""
    if os.environ.get("TIDEGATE_JOBMANAGER"):
        return create_cluster_client(home)
    address = read_published_address(home.get_job_directory(job).lock_file)
    return RemoteClient(home.load_secret(), lambda: address) if address and address != "inline" else None


def connect_to_running_job(home: HomeDirectory, job: str) -> RemoteClient:
    if client := find_owner_client(home, job):
        return client
    state = find_job(home, job).state
    raise TidegateError(
        f"Job {job!r} is {state}{'' if state in TERMINAL_STATES else ' inline, so it accepts no commands'}."
    )


def find_job(home: HomeDirectory, job: str) -> JobStatus:
    if client := find_owner_client(home, job):
        with client, suppress(*[UnreachableError] * home.get_job_directory(job).status_file.exists()):
            status = client.send_request(GetJobStatus(job)).job
            assert status
            return status
    directory = home.get_job_directory(job)
    if not directory.status_file.exists():
        hint = (
            f"Known jobs: {', '.join(names)}." if (names := home.list_job_names()) else f"None has run in {home.path}."
        )
        raise TidegateError(f"There is no job named {job!r}. {hint}")
    lock_owner = read_published_address(
        directory.lock_file
    )  # Read the lock first: the final status is written before its release.
    status = msgspec.json.decode(directory.status_file.read_bytes(), type=JobStatus)
    if not lock_owner and status.state not in TERMINAL_STATES:
        status.state, status.workers, status.pending_checkpoint = "interrupted", [], None
        status.explanations = explain_job(status)
    return status


def list_jobs(home: HomeDirectory) -> list[JobStatus]:
    if not os.environ.get("TIDEGATE_JOBMANAGER"):
        return [find_job(home, name) for name in home.list_job_names()]
    with create_cluster_client(home) as client:
        cluster = client.send_request(GetClusterStatus()).cluster
    return cluster.jobs if cluster else []


def delete_job(home: HomeDirectory, job: JobStatus) -> None:
    """Delete through the cluster if there is one, because its job manager also lists the job."""
    if os.environ.get("TIDEGATE_JOBMANAGER") or read_published_address(home.address_file):
        with create_cluster_client(home) as client:
            client.send_request(DeleteJob(job.name))
    else:
        delete_job_files(job.name, home, open_storage(job.storage.rpartition("/checkpoints/")[0] or str(home.path)))


def read_dead_letters(job: JobStatus) -> Iterator[dict[str, str]]:
    """Yield the committed dead letters of `job`. Each has `step`, `reason`, `detail`, and the `record` as JSON."""
    directory = open_storage(job.dead_letter_folder)
    for name in directory.list_names():
        if name.endswith(".jsonl"):
            for dead_letter in map(msgspec.json.decode, directory.read_bytes(name).splitlines()):
                dead_letter.pop("pickled", None)
                yield dead_letter


def read_log(home: HomeDirectory, job: str, *, keep_following: bool) -> Iterator[LogLine]:
    find_job(home, job)
    if client := find_owner_client(home, job):
        with client:
            end_offset = client.send_request(GetJobStatus(job)).offset
            for response in poll_job_status(client, job, 0):
                yield from response.log
                if response.offset >= end_offset and not keep_following:
                    break
        return
    job_log, offset = JobLog(home.get_job_directory(job).log_file), 0
    while offset < job_log.end_offset:
        lines, offset = job_log.read_lines(offset)
        yield from lines
