"""Identifies the step that limits a job's throughput."""

from collections.abc import Iterator

from tidegate.runtime.formatting import format_approximate_duration
from tidegate.runtime.job_graph import Step
from tidegate.runtime.wire.status import Explanation, JobStatus, StepMetrics

_SATURATION_LOAD = (
    0.7  # The fraction of a worker's time in steps. At full load, sockets and snapshots use the remainder.
)
_SKEW_RATIO = 1.6  # The ratio of one subtask's record rate to the mean rate of the step's subtasks.


def explain_load(job: JobStatus) -> Iterator[Explanation]:
    if job.state == "finished" and (seconds := sum(metrics.busy for metrics in job.steps.values())):
        name = max(job.steps, key=lambda name: job.steps[name].busy)
        text = f"Step {name!r} took the most time: {job.steps[name].busy / seconds:.0%} of all the work."
        yield Explanation("bottleneck", "busiest_step", text, name)
    worker_metrics = [worker.metrics.steps for worker in job.workers if worker.metrics]
    if job.state != "running" or len(worker_metrics) < job.parallelism:
        return
    loads = [sum(metrics.load for metrics in steps.values()) for steps in worker_metrics]
    subtask = loads.index(max(loads))
    step = max(job.list_steps(), key=lambda step: worker_metrics[subtask][step.name].load)
    metrics = worker_metrics[subtask][step.name]
    load_text = f"{metrics.load:.0%} of worker {subtask}'s time"
    if loads[subtask] < _SATURATION_LOAD or _is_caught_up(worker_metrics):
        if metrics.load >= 0.005:
            text = f"No step is a bottleneck. The busiest, {step.name!r}, takes {load_text}."
            yield Explanation("bottleneck", "keeping_up", text, step.name)
        return
    rate = metrics.rate_out if step.kind == "source" else metrics.rate_in
    cost_text = f", {format_approximate_duration(metrics.load / rate)} for each record" if rate else ""
    cause, advice = _suggest_fix(step, metrics, job.steps[step.name], job.parallelism)
    text = f"Step {step.name!r} is the bottleneck: it takes {load_text}{cost_text}. {advice}"
    # A bounded job is always limited by its slowest step. For an unbounded job, saturation means growing lag.
    yield Explanation("bottleneck", cause, text, step.name, warning=job.progress is None)


def _is_caught_up(worker_metrics: list[dict[str, StepMetrics]]) -> bool:
    """Return whether all sources are caught up with no back-pressure. Small batches cause high load at any rate."""
    steps = [metrics for steps in worker_metrics for metrics in steps.values()]
    return {each.keeps_up for each in steps} - {None} == {True} and all(each.back_pressure < 0.1 for each in steps)


def _suggest_fix(
    step: Step, subtask_metrics: StepMetrics, step_metrics: StepMetrics, parallelism: int
) -> tuple[str, str]:
    rate, total = (
        (subtask_metrics.rate_out, step_metrics.rate_out)
        if step.kind == "source"
        else (subtask_metrics.rate_in, step_metrics.rate_in)
    )
    if total and rate / total * parallelism >= _SKEW_RATIO:
        return "skew", (
            f"That worker has {rate / total:.0%} of its records, so more workers will not help. "
            + (
                "Use a key with more values, or aggregate in two stages."
                if step.keyed
                else "Split the input into more files or partitions."
                if step.kind == "source"
                else "Put rebalance() before it, or use more splits or keys."
            )
        )
    if step.kind in ("source", "sink"):
        return "slow_step", "Raise the parallelism, unless the external system is saturated."
    if step.columnar:
        return "slow_step", "Raise the parallelism."
    return "slow_step", "Raise the parallelism, or make its function faster: an expression, or `async def` if it waits."
