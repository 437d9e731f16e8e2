"""Runs the part of a job that one stream needs, and returns the stream's records to the caller."""

import copy
import secrets
import shutil
import time
from typing import TYPE_CHECKING, Any

import msgspec

from tidegate.api.execution import plan_and_launch
from tidegate.cluster.launch import LaunchOptions, current_launch_options, resolve_storage
from tidegate.connectors.memory import CollectSink
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError, TidegateError
from tidegate.runtime.home import HomeDirectory, encode_directory_name, get_job_storage
from tidegate.runtime.rows import Records
from tidegate.runtime.wire.status import JobStatus

if TYPE_CHECKING:
    from tidegate.api.job import Job
    from tidegate.api.stream import Stream

_SAMPLING_CHECKPOINT_SECONDS = 0.1


def collect_batches(stream: Stream[Any], inline: bool, limit: int | None, timeout: Duration | None) -> list[Records]:
    """Run under a unique job name, so that no later process resumes a run whose records it cannot return."""
    stream._job._plan_builder.record_launch()
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise PlanError(f"limit is a number of records, at least 1, not {limit!r}.")
    deadline = None if timeout is None else time.monotonic() + parse_duration_ms(timeout, "timeout", minimum=1) / 1000
    command = current_launch_options.get() or LaunchOptions()
    command.job_count += 1
    options = LaunchOptions(on_cluster=command.on_cluster, fresh=command.fresh, parallelism=command.parallelism)
    name, storage = f"{stream._job.name[:60]}-collect-{secrets.token_hex(4)}", resolve_storage(options)
    files = get_job_storage(storage, name)
    checkpoints = storage.get_subdirectory(f"checkpoints/{encode_directory_name(name)}")
    properties = stream._properties
    sink, status = (
        CollectSink(f"{files}/collected", None if properties.has_weights else limit, properties.unique_key),
        None,
    )

    def is_sample_complete(status: JobStatus) -> bool:
        if deadline is not None and time.monotonic() >= deadline:
            return True
        return limit is not None and status.records_written >= limit and sum(map(len, sink.read_batches())) >= limit

    options.should_cancel = is_sample_complete if limit or deadline else None
    try:
        status = plan_and_launch(_copy_job(stream, sink, options), name, options, inline=inline, quiet=True)
        if not checkpoints.list_names():
            raise TidegateError(f"collect() reads its records from {storage}, so run it on a host with access.")
        return sink.read_batches()
    finally:
        checkpoints.delete_recursively()
        if status and status.dead_letters:
            files.get_subdirectory("collected").delete_recursively()
        else:
            files.delete_recursively()
            shutil.rmtree(HomeDirectory.from_environment().get_job_directory(name).path, ignore_errors=True)


def _copy_job(stream: Stream[Any], sink: CollectSink, options: LaunchOptions) -> Job:
    """`sink` belongs to this run only, and the job's other sinks do not."""
    job = copy.copy(stream._job)
    job._plan_builder = job._plan_builder.copy_without_sinks()
    if options.should_cancel:  # A checkpoint makes records visible.
        job._config = msgspec.structs.replace(job._config, checkpoint_every=_SAMPLING_CHECKPOINT_SECONDS)
    stream._copy_to_job(job).write(sink)
    return job
