"""`submit --replace`: checks a job, stops the running one of its name, and rolls back if the new one fails."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass

from msgspec.structs import replace

from tidegate.jobmanager.execution import Execution
from tidegate.jobmanager.worker_registry import RegisteredWorker, WorkerRegistry, describe_exit
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import TERMINAL_STATES

# Yields a client request and receives its response, or yields None to wait.
type Procedure[T] = Generator[m.Message | None, m.ClientResponse | None, T]

_POLL_SECONDS = 0.05
_CHECK_TIMEOUT_SECONDS = 120
_FIRST_CHECKPOINT_SECONDS = 5  # The limit on the checkpoint interval until then, because the client waits for it.
_MAX_RESTARTS = 3


@dataclass
class ClusterAccess:
    registry: WorkerRegistry
    send: m.Send
    clock: Callable[[], float]
    handle_request: m.Send  # The response to a request arrives through `Replacement.response`.
    get_execution: Callable[[str], Execution | None]  # Of a job that has not released its lock.


class Replacement:
    """Acts as a client inside the job manager, so that it completes even if the real client exits."""

    def __init__(self, request: m.SubmitJob, client: str, cluster: ClusterAccess) -> None:
        self.request, self.client = request, client
        self.peer = f"replacement {request.token}"
        self.response: m.ClientResponse | None = None
        self.check_worker: RegisteredWorker | None = None
        self._cluster, self._name = cluster, request.job.name
        self._check_result: m.Message | None = None
        self._awaits_response = False
        self._procedure = self._replace_job()

    def handle_check_message(self, message: m.Message) -> None:
        if isinstance(message, m.TasksReady | m.TaskFailed | m.WorkerExited):
            self._check_result = self._check_result or message

    def run_due_work(self) -> float:
        """Return the time of the next call, or infinity once the client has its response."""
        while self.response or not self._awaits_response:
            response, self.response = self.response, None
            try:
                request = self._procedure.send(response)
            except StopIteration as stop:
                self._cluster.send(self.client, stop.value)
                return math.inf
            self._awaits_response = request is not None
            if request is None:
                break
            self._cluster.handle_request(self.peer, request)
        return self._cluster.clock() + _POLL_SECONDS

    def _replace_job(self) -> Procedure[m.ClientResponse]:
        job, options, old = self.request.job, self.request.restore_options, self._cluster.get_execution(self._name)
        assert old
        error = (yield from _send_request(m.SubmitJob(job, replace(options, dry_run=True)))).error
        if error := error or self._check_slots(old) or (yield from self._check_on_worker(old)):
            return m.ClientResponse(error=f"{error}\nJob {self._name!r} was not replaced, and is still {old.state}.")

        is_running = old.state == "running"
        stopped = yield from _send_request(
            m.TriggerSavepoint(self._name, mode="stop") if is_running else m.CancelJob(self._name)
        )
        if stopped.error:
            return stopped
        while self._cluster.get_execution(self._name) is old:
            yield None
        submitted = yield from _send_request(replace(self.request, replaces_running=False))
        if not (error := submitted.error or (yield from self._await_first_checkpoint())):
            note = f"Replaced {self._name!r}. To roll back, use --from {stopped.text}" if is_running else ""
            return replace(submitted, text=note)

        error = f"The new job failed before its first checkpoint. {error}"
        # Without a savepoint, only the checkpoint has the old job's state, and these options have discarded it.
        if not submitted.error and (job.fresh or (not is_running and (options.drop_state or options.savepoint))):
            return m.ClientResponse(
                error=f"{error}\nIts flags discarded the old job's state or output, so that is not restarted."
            )
        options = m.RestoreOptions(savepoint=stopped.text, rewind=True) if is_running else m.RestoreOptions(resume=True)
        restarted = yield from _send_request(m.SubmitJob(replace(old.job, fresh=False), options))
        outcome = (
            f"could not be restarted: {restarted.error}"
            if restarted.error
            else "has been restarted from where it stopped."
        )
        if execution := self._cluster.get_execution(self._name):
            execution.log_event(f"{error}\nThe job is rolled back to its previous code.")
        return m.ClientResponse(error=f"{error}\nThe old job {outcome}")

    def _check_slots(self, old: Execution) -> str | None:
        available_count = self._cluster.registry.count_free_slots()
        available_count += len(old.active_attempt.workers) if old.active_attempt else 0
        if (required_count := self.request.job.settings.parallelism) > available_count:
            return f"The new job needs {required_count} workers, and the cluster has {available_count} for it."
        return None

    def _check_on_worker(self, old: Execution) -> Procedure[str | None]:
        """Load the new code on a worker, and open the connectors that the old job does not have with equal settings."""
        job, registry, clock = self.request.job, self._cluster.registry, self._cluster.clock
        deadline = clock() + _CHECK_TIMEOUT_SECONDS
        if registry.count_free_slots() <= 0:
            registry.request_extra_worker()
        while not (workers := registry.allocate_workers(self._name, 1)):
            if clock() > deadline:
                return "No worker became free to check the new job."
            yield None
        self.check_worker = worker = workers[0]
        continues_run = self.request.restore_options.resume  # Sinks of another run would reject the old job's output.
        kinds = ("source", "sink") if continues_run else ("source",)
        digests, old_digests = job.connector_digests, old.job.connector_digests
        connectors = {
            step.name: step.name in old_digests
            for step in job.steps
            if step.kind in kinds and digests.get(step.name) != old_digests.get(step.name)
        }
        locations = old.location, str(old.shared_storage)
        deploy = m.DeployTasks(job, job.chains, old.entry.run, 0, 0, [], *locations, None, old.entry.plan)
        self._cluster.send(worker.peer, replace(deploy, checked_connectors=connectors))
        while not self._check_result and clock() < deadline:
            yield None
        registry.kill_worker(worker)
        match self._check_result:
            case m.TasksReady():
                return None
            case m.TaskFailed() as failure:
                return failure.message
            case m.WorkerExited() as exit:
                return f"The worker that checked the new job {describe_exit(exit)}"
        return f"The new job's code and connectors did not load within {_CHECK_TIMEOUT_SECONDS} s."

    def _await_first_checkpoint(self) -> Procedure[str | None]:
        """Return the failure of the new job, which has then ended. Until its first checkpoint it commits nothing."""
        if not (new := self._cluster.get_execution(self._name)):
            return None
        restored = new.entry.checkpoint
        while new.entry.checkpoint is restored and self._cluster.get_execution(self._name) is new:
            if new.entry.restarts >= _MAX_RESTARTS and new.state not in TERMINAL_STATES:
                new.end_job("failed", new.failures[-1].message)
            elif new.attempt and new.attempt.coordinator:
                new.attempt.coordinator.schedule_checkpoint_by(self._cluster.clock() + _FIRST_CHECKPOINT_SECONDS)
            yield None
        return new.error if new.state == "failed" and new.entry.checkpoint is restored else None


def _send_request(request: m.Message) -> Procedure[m.ClientResponse]:
    response = yield request
    assert response
    return response
