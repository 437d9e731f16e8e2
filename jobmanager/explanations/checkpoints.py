"""Explains slow, failed and disabled checkpoints."""

from collections.abc import Iterator

from tidegate.jobmanager.explanations.workers import describe_blocked_worker
from tidegate.runtime.formatting import format_approximate_duration, format_byte_size
from tidegate.runtime.wire.status import Explanation, JobStatus, PendingCheckpoint

_SLOW_SECONDS = 3


def explain_checkpoints(job: JobStatus) -> Iterator[Explanation]:
    if job.state != "running":
        return
    pending, last = job.pending_checkpoint, job.checkpoints[-1] if job.checkpoints else None
    if pending and (seconds := job.updated - pending.started) >= _SLOW_SECONDS:
        cause, step, reason = _find_checkpoint_blocker(job, pending)
        duration = format_approximate_duration(seconds)
        text = f"Checkpoint {pending.checkpoint} has been pending for {duration}, which delays output: {reason}."
        yield Explanation("checkpoint", cause, text, step, warning=True)
    elif last and last.failure:
        yield Explanation("checkpoint", "failed", f"Checkpoint {last.checkpoint} failed. {last.failure}", warning=True)
    elif last and last.seconds >= _SLOW_SECONDS:
        duration = format_approximate_duration(last.seconds)
        text = f"Checkpoint {last.checkpoint} took {duration}, and wrote {format_byte_size(last.new_size)}."
        yield Explanation("checkpoint", "slow", text)
    elif job.checkpoint_every is None and job.records_written:
        text = "With checkpoint_every=None, an exactly-once sink commits only when the job ends or takes a savepoint."
        yield Explanation("checkpoint", "disabled", text, warning=job.progress is None)


def _find_checkpoint_blocker(job: JobStatus, pending: PendingCheckpoint) -> tuple[str, str | None, str]:
    """Return (cause, step, reason) for the first point between the sources and storage that blocks `pending`."""
    workers = [(subtask, job.workers[subtask]) for subtask in pending.waiting_for]
    for subtask, worker in workers:
        if activity := describe_blocked_worker(worker, _SLOW_SECONDS / 2):
            return "long_call", worker.long_call.step if worker.long_call else None, f"worker {subtask} {activity}"
    for chain in job.chains:
        for subtask, worker in workers:
            if worker.metrics and (steps := worker.metrics.steps)[chain.head.name].barrier < pending.checkpoint:
                # Records queue for the busiest step, which under back-pressure may be on another worker or chain.
                busiest = max(job.steps, key=lambda name: job.steps[name].load)
                back_pressure_text = " under back-pressure" * (steps[chain.head.name].back_pressure > 0.5)
                reason = (
                    f"its barrier has not passed step {chain.head.name!r} on worker {subtask}{back_pressure_text}, "
                    f"because it is queued behind records that step {busiest!r} has not processed"
                )
                return "queued", busiest, reason
    worker_names = " and ".join(f"worker {subtask}" for subtask, _ in workers)
    return (
        "storage",
        None,
        f"{worker_names} {'is' if len(workers) == 1 else 'are'} still writing state to {job.storage}",
    )
