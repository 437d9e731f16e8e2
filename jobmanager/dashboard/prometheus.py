"""Exports a cluster's status as Prometheus metrics. The label is `job_name`, because Prometheus reserves `job`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.wire.status import CheckpointStatus, ClusterStatus, JobStatus, StepMetrics

type _MetricTable[T] = dict[str, tuple[str, Callable[[T], float | None]]]  # By name: the help text, and the value.

_JOB_METRICS: _MetricTable[JobStatus] = {
    "running": ("1 while the job is running.", lambda job: job.state == "running"),
    "failed": ("1 if the job has failed.", lambda job: job.state == "failed"),
    "restarts_total": ("Restarts in this run.", lambda job: job.restarts),
    "records_read_total": ("Records read.", lambda job: job.records_read),
    "records_written_total": ("Records passed to sinks.", lambda job: job.records_written),
    "late_records_total": ("Records that were late for every window.", lambda job: job.late_records),
    "dead_letters_total": ("Records sent to dead letters.", lambda job: job.dead_letters),
    "watermark_seconds": (
        "The lowest watermark of any keyed step.",
        lambda job: _convert_watermark_to_seconds(job.watermark),
    ),
}
_MONOTONIC_FIELDS = ("records_read", "records_written", "late_records", "dead_letters")
_CHECKPOINT_METRICS: _MetricTable[CheckpointStatus] = {
    "timestamp_seconds": ("When the last checkpoint completed.", lambda last: last.started + last.seconds),
    "duration_seconds": ("The duration of the last checkpoint.", lambda last: last.seconds),
    "size_bytes": ("The total file size of the last checkpoint.", lambda last: last.size),
}
_STEP_METRICS: _MetricTable[StepMetrics] = {
    "records_in_total": ("Records that the step received.", lambda step: step.records_in),
    "records_out_total": ("Records that the step emitted.", lambda step: step.records_out),
    "busy_seconds_total": ("Time spent in the step.", lambda step: step.busy),
    "back_pressure_ratio": ("The recent fraction of time blocked by a downstream step.", lambda s: s.back_pressure),
    "watermark_seconds": ("The step's watermark.", lambda step: _convert_watermark_to_seconds(step.watermark)),
}


class PrometheusExporter:
    """Keeps counters monotonic. A restart rewinds them to a checkpoint, which Prometheus would count as a reset."""

    def __init__(self) -> None:
        self._exported_jobs: dict[tuple[str, str], JobStatus] = {}

    def render_metrics(self, cluster: ClusterStatus) -> bytes:
        self._exported_jobs = {
            (key := (job.name, job.run)): _clamp_counters(job, self._exported_jobs.get(key, job))
            for job in cluster.jobs
        }
        return generate_latest(_ClusterCollector(replace(cluster, jobs=list(self._exported_jobs.values()))))


def _clamp_counters(job: JobStatus, previous: JobStatus) -> JobStatus:
    totals = {name: max(getattr(job, name), getattr(previous, name)) for name in _MONOTONIC_FIELDS}
    counters = {name: max(count, previous.counters.get(name, 0)) for name, count in job.counters.items()}
    return replace(job, counters=previous.counters | counters, **totals)


@dataclass
class _ClusterCollector(Collector):
    cluster: ClusterStatus

    def collect(self) -> Iterator[Metric]:
        jobs, workers = self.cluster.jobs, self.cluster.workers
        yield _build_metric_family("workers", "Connected workers.", [], [([], len(workers))])
        yield _build_metric_family(
            "free_workers", "Workers with no job.", [], [([], sum(not worker.job for worker in workers))]
        )
        yield from _build_metric_families("job", _JOB_METRICS, ["job_name"], [([job.name], job) for job in jobs])
        latest = {job.name: each for job in jobs for each in job.checkpoints if not each.failure}
        yield from _build_metric_families(
            "checkpoint", _CHECKPOINT_METRICS, ["job_name"], [([name], c) for name, c in latest.items()]
        )
        labels = ["job_name", "step", "subtask"]
        steps = [
            ([job.name, name, str(subtask)], step)
            for job in jobs
            for subtask, worker in enumerate(job.workers)
            for name, step in (worker.metrics.steps.items() if worker.metrics else ())
        ]
        yield from _build_metric_families("step", _STEP_METRICS, labels, steps)
        warnings = {(job.name, each.cause): 1 for job in jobs for each in job.explanations if each.warning}
        yield _build_metric_family(
            "job_warning", "1 for each warning in the status.", ["job_name", "cause"], warnings.items()
        )
        counters = (([job.name, name], count) for job in jobs for name, count in job.counters.items())
        yield _build_metric_family("user_counter_total", "A tg.Counter.", ["job_name", "name"], counters)
        gauges = (([*label_values, name], value) for label_values, step in steps for name, value in step.gauges.items())
        yield _build_metric_family("user_gauge", "A tg.Gauge.", [*labels, "name"], gauges)


def _build_metric_families[T](
    prefix: str, table: _MetricTable[T], labels: list[str], rows: list[tuple[list[str], T]]
) -> Iterator[Metric]:
    for name, (help_text, get_value) in table.items():
        yield _build_metric_family(
            f"{prefix}_{name}", help_text, labels, ((values, get_value(row)) for values, row in rows)
        )


def _build_metric_family(
    name: str, help_text: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float | None]]
) -> Metric:
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"tidegate_{name}", help_text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(list(values), value)
    return family


def _convert_watermark_to_seconds(watermark: int | None) -> float | None:
    return None if watermark is None or watermark == MAX_TIME else watermark / 1000
