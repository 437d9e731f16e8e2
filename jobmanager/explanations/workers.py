"""Explains missing workers, unresponsive workers and restarts."""

from collections.abc import Iterator
from itertools import pairwise

from tidegate.runtime.formatting import format_approximate_duration, format_count
from tidegate.runtime.wire.status import Explanation, JobStatus, WorkerStatus

_UNRESPONSIVE_SECONDS = 3
_WAITING_SECONDS = 5


def explain_workers(job: JobStatus) -> Iterator[Explanation]:
    if job.state == "waiting":
        text = (
            f"The job is waiting for {format_count(job.parallelism, 'free worker')}. "
            "If this persists, add workers, stop another job, or lower the parallelism."
        )
        yield Explanation("workers", "no_workers", text, warning=job.updated - job.started > _WAITING_SECONDS)
    for subtask, worker in enumerate(job.workers):
        if activity := describe_blocked_worker(worker, _UNRESPONSIVE_SECONDS):
            text = f"Worker {subtask} (pid {worker.pid}) {activity}, which blocks all its other work."
            step = worker.long_call.step if worker.long_call else None
            yield Explanation("workers", "long_call", text, step, warning=True)


def describe_blocked_worker(worker: WorkerStatus, min_seconds: float) -> str | None:
    """Describe what has blocked the reports of `worker` for at least `min_seconds`, or return None."""
    call = worker.long_call
    if (seconds := max(worker.silent_for, call.seconds if call else 0)) < min_seconds:
        return None
    if not call or not (call.step or call.where):
        return f"has not reported for {format_approximate_duration(seconds)}"
    step, location = f" of step {call.step!r}" if call.step else "", f", in {call.where}" if call.where else ""
    return f"has spent {format_approximate_duration(seconds)} on one batch{step}{location}"


def explain_restart(job: JobStatus) -> Iterator[Explanation]:
    if not job.restarts or job.state == "failed":
        return
    times = "once" if job.restarts == 1 else f"{job.restarts:,} times, last"
    if not job.failures or (job.taken_over_at or 0) > job.failures[-1].time:
        text = f"The job restarted {times} when this job manager took it over."
        yield Explanation("restart", "takeover", text)
        return
    failure = job.failures[-1]
    recovered = job.state == "finished" or any(c.started > failure.time and not c.failure for c in job.checkpoints)
    elapsed = format_approximate_duration(max(1, job.updated - failure.time))
    text = f"The job restarted {times} {elapsed} ago: {_summarize_failure(failure.message)}"
    yield Explanation("restart", "failure", text, warning=not recovered)


def _summarize_failure(message: str) -> str:
    """Return a failure's first line, and the exception that ends its traceback."""
    first, *rest = message.splitlines() or [""]
    after_frames = (line for previous_line, line in pairwise(rest) if previous_line[:1] == " " and line[:1].strip())
    return f"{first} ({exception_lines[-1]})" if (exception_lines := list(after_frames)) else first
