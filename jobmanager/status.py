"""Builds the `JobStatus` of an execution."""

from msgspec.structs import replace

from tidegate.jobmanager.execution import Execution
from tidegate.jobmanager.explanations import explain_job
from tidegate.jobmanager.explanations.records import compute_sufficient_max_delays
from tidegate.jobmanager.worker_registry import RegisteredWorker
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.home import get_dead_letter_location
from tidegate.runtime.job_graph import Step
from tidegate.runtime.metrics import sum_user_counters
from tidegate.runtime.wire.status import JobStatus, PendingCheckpoint, StepMetrics, WorkerMetrics, WorkerStatus
from tidegate.state.manifest import merge_counters, sum_counter


def build_job_status(execution: Execution, now: float) -> JobStatus:
    job, entry, attempt = execution.job, execution.entry, execution.attempt
    worker_metrics = {subtask: report.metrics for subtask, report in attempt.reports.items()} if attempt else {}
    counters = entry.checkpoint.counters if entry.checkpoint else {}
    if attempt and execution.state == "running" and len(worker_metrics) == len(attempt.workers):
        restored_counters = attempt.restored.counters if attempt.restored else {}
        current_counters = merge_counters(
            [restored_counters, *(metrics.counters for metrics in worker_metrics.values())]
        )
        counters = (
            current_counters if sum_counter(current_counters, "read") >= sum_counter(counters, "read") else counters
        )
    workers = execution.active_attempt.workers if execution.active_attempt else []
    status = JobStatus(
        name=job.name,
        state=execution.state,
        run=entry.run,
        parallelism=job.settings.parallelism,
        started=execution.started,
        updated=execution.ended or now,
        restarts=entry.restarts,
        last_checkpoint=entry.checkpoint.checkpoint if entry.checkpoint else None,
        restored_from=attempt.restored.checkpoint if attempt and attempt.restored else None,
        records_read=sum_counter(counters, "read"),
        records_written=sum_counter(counters, "written"),
        late_records=sum_counter(counters, "late"),
        partly_late_records=sum_counter(counters, "partly_late"),
        rejected_records=sum_counter(counters, "rejected"),
        wild_timestamps=sum_counter(counters, "wild"),
        dead_letters=sum_counter(counters, "dead_letters"),
        dead_letter_folder=get_dead_letter_location(execution.shared_storage, entry.run),
        progress=1.0 if execution.state == "finished" else _compute_progress(list(worker_metrics.values())),
        watermark=_compute_job_watermark(job.steps, list(worker_metrics.values())),
        error=execution.error,
        savepoint=execution.savepoint,
        checkpoint_every=job.settings.checkpoint_every,
        pending_checkpoint=_build_pending_checkpoint(execution),
        storage=execution.location,
        counters=sum_user_counters(counters),
        steps={
            step.name: _aggregate_step_metrics(
                [metrics.steps[step.name] for metrics in worker_metrics.values()], running=bool(workers)
            )
            for step in (job.steps if worker_metrics else ())
        },
        workers=[
            _build_worker_status(worker, worker_metrics.get(subtask), now) for subtask, worker in enumerate(workers)
        ],
        chains=execution.chains,
        checkpoints=list(execution.checkpoints),
        failures=list(execution.failures),
        taken_over_at=execution.taken_over_at,
        samples=execution.samples,
        step_totals=counters,
    )
    delays = (delay for step in job.steps for delay in compute_sufficient_max_delays(status, step).values())
    status.sufficient_max_delay = max(delays, default=None)
    status.explanations = explain_job(status)
    return status


def _build_worker_status(worker: RegisteredWorker, metrics: WorkerMetrics | None, now: float) -> WorkerStatus:
    silent_for = 0 if worker.last_report_time is None else now - worker.last_report_time
    return replace(worker.get_status(), metrics=metrics, silent_for=silent_for, long_call=worker.long_call)


def _build_pending_checkpoint(execution: Execution) -> PendingCheckpoint | None:
    attempt = execution.active_attempt
    if not (attempt and attempt.coordinator and (pending := attempt.coordinator.pending)):
        return None
    waiting_for = [subtask for subtask in range(len(attempt.workers)) if subtask not in pending.acks]
    return PendingCheckpoint(pending.barrier.checkpoint, pending.started, waiting_for)


def _aggregate_step_metrics(subtasks: list[StepMetrics], *, running: bool) -> StepMetrics:
    totals = StepMetrics(
        records_in=sum(each.records_in for each in subtasks),
        records_out=sum(each.records_out for each in subtasks),
        busy=sum(each.busy for each in subtasks),
        watermark=_find_min_time([each.watermark for each in subtasks]),  # None if a subtask has no split.
        barrier=min(each.barrier for each in subtasks),
    )
    if totals.watermark == MAX_TIME and any(each.watermark is None for each in subtasks):
        totals.watermark = None  # Only some subtasks have reached the end of input.
    descriptions = [each.compilation for each in subtasks if each.compilation]
    totals.compilation = min(descriptions, key=lambda text: text == "compiled", default=None)
    if running:
        totals.rate_in = sum(each.rate_in for each in subtasks)
        totals.rate_out = sum(each.rate_out for each in subtasks)
        totals.load = max(each.load for each in subtasks)
        totals.back_pressure = max(each.back_pressure for each in subtasks)
        totals.next_event_time = _find_min_time([each.next_event_time for each in subtasks])
        totals.next_processing_time = _find_min_time([each.next_processing_time for each in subtasks])
    return totals


def _find_min_time(times: list[int | None]) -> int | None:
    return min((time for time in times if time is not None), default=None)


def _compute_progress(worker_metrics: list[WorkerMetrics]) -> float | None:
    worker_progress = [metrics.progress for metrics in worker_metrics if metrics.progress]
    size = sum(size for _, size in worker_progress)
    return (
        sum(read for read, _ in worker_progress) / size
        if size and len(worker_progress) == len(worker_metrics)
        else None
    )


def _compute_job_watermark(steps: list[Step], worker_metrics: list[WorkerMetrics]) -> int | None:
    """Return the lowest watermark of any keyed step with event time."""
    names = [step.name for step in steps if step.keyed and any(edge.timed for edge in step.inputs)]
    watermarks = [metrics.steps[name].watermark for metrics in worker_metrics for name in names]
    min_watermark = min((MIN_TIME if watermark is None else watermark for watermark in watermarks), default=MIN_TIME)
    return None if min_watermark == MIN_TIME else min_watermark
