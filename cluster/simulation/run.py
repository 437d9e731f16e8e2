"""Runs one job to completion on a simulated cluster, and resubmits it when it is stopped or cancelled."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tidegate.cluster.client import UnreachableError
from tidegate.cluster.simulation.faults import Fault, FaultInjector
from tidegate.cluster.simulation.scheduler import EPOCH, EventScheduler, SimulatedLatencies
from tidegate.cluster.simulation.simulated_cluster import KILLED_STATUS, SimulatedCluster
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.status import JobStatus

_RETRY_SECONDS = 0.1


class SimulationTimeoutError(TidegateError):
    """A simulated job did not end within its virtual time limit."""


@dataclass
class SimulationResult:
    status: JobStatus  # Its state is "finished" or "failed".
    seconds: float  # In virtual time.
    injected_faults: list[str]  # One description per fault.
    injection_point_counts: Counter[str]  # For example, "send ChannelData" counts those messages.


def simulate_job(
    job: m.JobSpec,
    executable_plan: ExecutablePlan,
    directory: Path,
    *,
    seed: int = 0,
    faults: Iterable[Fault] = (),
    hosts: int = 2,
    latencies: SimulatedLatencies = SimulatedLatencies(),  # noqa: B008
    timeout: float = 3600,
) -> SimulationResult:
    """Run a bounded job with its real sources and sinks. `directory` must be empty, and is used as TIDEGATE_HOME.

    The run is deterministic for a given `job`, `seed` and `faults`. `timeout` is in virtual seconds.
    """
    scheduler, max_parallelism = EventScheduler(seed, latencies), job.settings.parallelism + 1
    cluster = SimulatedCluster(
        scheduler, HomeDirectory(directory), executable_plan, hosts, slots=math.ceil(max_parallelism / hosts)
    )
    injector = FaultInjector(cluster, faults)
    try:
        status = _AdminClient(
            cluster, injector, replace(job, embedded=False), max_parallelism, EPOCH + timeout
        ).run_to_completion()
        seconds = scheduler.now - EPOCH
        injector.cancel_scheduled_faults()
        scheduler.run_events(
            max(0, injector.faults_end_time - scheduler.now)
        )  # A process that resumes now must not corrupt output.
    finally:
        cluster.release_locks()
    return SimulationResult(status, seconds, injector.injected_faults, scheduler.injection_point_counts)


class _AdminClient:
    def __init__(
        self, cluster: SimulatedCluster, injector: FaultInjector, job: m.JobSpec, max_parallelism: int, deadline: float
    ) -> None:
        self._cluster, self._scheduler, self._injector = cluster, cluster.scheduler, injector
        self._job, self._max_parallelism, self._deadline = job, max_parallelism, deadline
        self._submission, self._offset = m.SubmitJob(job), 0
        self._last_status_message = "It was not submitted."

    def run_to_completion(self) -> JobStatus:
        while True:
            if (
                not (response := self._try_request(m.GetJobStatus(self._job.name, self._offset, wait=True)))
                or not response.job
            ):
                self._try_request(self._submission)  # The submission was lost, or reached a former leader.
                continue
            status, self._offset, self._last_status_message = (
                response.job,
                response.offset,
                f"It is {response.job.state}.",
            )
            match status.state:
                case "finished" | "failed":
                    return status
                case "stopped" | "cancelled":
                    self._resume_job(status.savepoint if status.state == "stopped" else None)
                case "interrupted":  # A former leader resumed, took ownership of the job, and was then killed.
                    self._cluster.leader.exit_process(KILLED_STATUS)
                    self._scheduler.run_events(_RETRY_SECONDS)
                case "running" if self._injector.admin_actions:
                    self._run_admin_action(self._injector.admin_actions.popleft())

    def _run_admin_action(self, action: str) -> None:
        name = self._job.name
        self._try_request(
            m.CancelJob(name)
            if action == "cancel"
            else m.TriggerSavepoint(name, mode="stop" if action == "rescale" else "continue")
        )

    def _resume_job(self, savepoint: str | None) -> None:
        settings = replace(self._job.settings, parallelism=self._scheduler.random.randint(1, self._max_parallelism))
        restore_options = m.RestoreOptions(resume=not savepoint, savepoint=savepoint)
        self._submission = m.SubmitJob(replace(self._job, settings=settings), restore_options)
        self._try_request(self._submission)

    def _try_request(self, request: m.Message) -> m.ClientResponse | None:
        if self._scheduler.now > self._deadline:
            raise SimulationTimeoutError(
                "\n".join(
                    [f"The simulated job did not end. {self._last_status_message}", *self._injector.injected_faults]
                )
            )
        try:
            with suppress(UnreachableError):
                return self._cluster.send_request(request)
        except TidegateError as error:
            self._last_status_message = str(error)
        self._scheduler.run_events(_RETRY_SECONDS)
        return None
