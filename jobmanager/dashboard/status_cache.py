"""The cluster status that the web server reads. The job manager updates it, so HTTP requests never block its loop."""

import time
from collections import deque

from msgspec import Struct

from tidegate.runtime.wire.status import TERMINAL_STATES, ClusterStatus, JobStatus

UPDATE_INTERVAL_SECONDS = 1
_MAX_HISTORY_POINTS = 900
_MAX_HEALTHY_AGE_SECONDS = 60


class Point(Struct):
    """One sample of a job's metrics."""

    time: float
    read_rate: float
    write_rate: float
    load: float  # Of the busiest worker.
    back_pressure: float
    watermark: int | None


class StatusCache:
    """One thread updates the cache while another reads it, so a cached status is never mutated."""

    def __init__(self, cluster: ClusterStatus) -> None:
        self._histories: dict[str, tuple[float, deque[Point]]] = {}  # By job name: (start time, samples).
        self.update_status(cluster)

    def update_status(self, cluster: ClusterStatus) -> None:
        histories = {}
        for job in cluster.jobs:
            started, points = self._histories.get(job.name, (None, None))
            if points is None or started != job.started:
                points = deque(maxlen=_MAX_HISTORY_POINTS)
            if job.state not in TERMINAL_STATES:
                points.append(_sample_metrics(job))
            histories[job.name] = job.started, points
        self._histories, self.cluster, self._updated_at = histories, cluster, time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._updated_at

    @property
    def is_healthy(self) -> bool:
        return self.age < _MAX_HEALTHY_AGE_SECONDS

    def get_job_status(self, name: str) -> JobStatus | None:
        return next((job for job in self.cluster.jobs if job.name == name), None)

    def get_job_history(self, name: str) -> list[Point] | None:
        return list(history[1].copy()) if (history := self._histories.get(name)) else None


def _sample_metrics(job: JobStatus) -> Point:
    steps = [(step.kind, job.steps[step.name]) for step in job.list_steps() if step.name in job.steps]
    loads = (sum(step.load for step in worker.metrics.steps.values()) for worker in job.workers if worker.metrics)
    return Point(
        job.updated,
        round(sum(metrics.rate_out for kind, metrics in steps if kind == "source"), 2),
        round(sum(metrics.rate_in for kind, metrics in steps if kind == "sink"), 2),
        round(min(1, max(loads, default=0)), 3),
        round(max((metrics.back_pressure for _, metrics in steps), default=0), 3),
        job.watermark,
    )
