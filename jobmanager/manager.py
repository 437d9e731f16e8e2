"""The job manager: accepts submissions, routes messages to job executions, and responds to client requests."""

import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO
from urllib.parse import unquote

import msgspec

from tidegate.jobmanager.coordinator import CheckpointPurpose
from tidegate.jobmanager.execution import Execution
from tidegate.jobmanager.job_deletion import delete_job_files
from tidegate.jobmanager.job_history import JobHistory
from tidegate.jobmanager.job_log import JobLog
from tidegate.jobmanager.metadata_store import JobMetadataStore
from tidegate.jobmanager.replacement import ClusterAccess, Replacement
from tidegate.jobmanager.restore_planning import assume_running_state, plan_restore
from tidegate.jobmanager.saved_job import describe_saved_job
from tidegate.jobmanager.savepoint_request import COPY_POLL_SECONDS, SavepointRequest
from tidegate.jobmanager.status import build_job_status
from tidegate.jobmanager.submission import PendingSubmission, load_stored_job, persist_submission
from tidegate.jobmanager.worker_registry import RegisteredWorker, WorkerRegistry, describe_exit, has_crashed
from tidegate.runtime.errors import Outage, RestoreError, TidegateError
from tidegate.runtime.home import HomeDirectory, encode_directory_name, get_job_storage, publish_address, replace_file
from tidegate.runtime.version import check_plan_version
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import TERMINAL_STATES, ClusterStatus, JobStatus, LogLine, ManagerStatus
from tidegate.state.metadata_log import FencedError, MetadataLog
from tidegate.state.savepoints import read_savepoint
from tidegate.state.storage import Storage

_LONG_POLL_SECONDS = 0.2
_STATUS_FILE_INTERVAL_SECONDS = 1
_RECOVERY_RETRY_SECONDS = 1
_log = logging.getLogger(__name__)


class JobManager:
    def __init__(
        self,
        home: HomeDirectory,
        location: str,
        open_storage: Callable[[str], Storage],
        address: str,
        send: m.Send,
        clock: Callable[[], float],
        copy_executor: Executor,
    ) -> None:
        """`location` is the storage root for checkpoints, and the default root for savepoints."""
        self.registry = WorkerRegistry(send)
        self.jobs: dict[str, Execution] = {}  # An ended job stays until its workers have exited.
        self.dashboard: str | None = None
        self._home, self._storage, self._open_storage = home, open_storage(location), open_storage
        self._address, self._send_to_peer, self._clock = address, send, clock
        self._history = JobHistory(self._storage)
        self._copy_executor = copy_executor
        self._pending_submissions: dict[str, PendingSubmission] = {}  # By job name.
        self._replacements: dict[str, Replacement] = {}  # By job name.
        self._locks: dict[str, IO[str]] = {}
        self._status_file_writes: dict[str, tuple[str, float]] = {}
        self._long_polls: dict[str, tuple[m.GetJobStatus, str, float]] = {}  # By peer: (request, state, deadline).
        self._unowned_jobs: dict[str, float] = {}  # By job name: the time to retry its recovery.

    def recover_jobs(self) -> None:
        """Recover the jobs that a previous job manager left in the running state."""
        for name in map(unquote, self._storage.list_names("checkpoints")):
            self._recover_job(name)

    def handle_message(self, peer: str, message: m.Message) -> None:
        match message:
            case (
                m.SubmitJob()
                | m.GetJobStatus()
                | m.GetClusterStatus()
                | m.CancelJob()
                | m.TriggerSavepoint()
                | m.DeleteJob()
            ):
                self._send_response([peer], partial(self._handle_request, peer, message))
            case m.DescribeSavedJob():
                self._send_response([peer], partial(self._describe_saved_job, message))
            case m.RegisterTaskManager():
                self.registry.task_managers[peer] = message
                self._send(peer, m.RegistrationAccepted())
            case m.RegisterWorker():
                self.registry.register_worker(peer, message)
            case m.WorkerOutput(name, stream, text):
                if (worker := self.registry.find_worker(name)) and worker.job:
                    self.jobs[worker.job].job_log.append_line(LogLine(self._clock(), stream, text))
                else:
                    _log.warning("Worker %s: %s", name, text.rstrip())
            case m.LongCallReport(name, call):
                if worker := self.registry.find_worker(name):
                    worker.long_call = call
            case m.WorkerExited():
                self._handle_worker_exit(message)
            case m.ConnectionLost():
                self._handle_connection_lost(peer)
            case _ if peer in self.registry.workers:
                self._forward_to_execution(self.registry.workers[peer], message)

    def run_due_work(self) -> float:
        for name in [name for name, due_time in self._unowned_jobs.items() if due_time <= self._clock()]:
            self._recover_job(name)
        for name, (submission, future, peers) in list(self._pending_submissions.items()):
            if future.done():
                del self._pending_submissions[name]
                self._send_response(peers, partial(self._finish_submission, submission.job, future.result))
        wakeup_times = [math.inf, *self._unowned_jobs.values()]
        for name, replacement in list(self._replacements.items()):
            wakeup_times.append(replacement.run_due_work())
            if wakeup_times[-1] == math.inf:
                del self._replacements[name]
        wakeup_time = min([*wakeup_times, *(execution.run_due_work() for execution in self.jobs.values())])
        now = self._clock()
        for name in list(self._locks):
            is_pending = name in self._pending_submissions
            due_time = now + COPY_POLL_SECONDS if is_pending else self._publish_status(self.jobs[name], now)
            wakeup_time = min(wakeup_time, due_time)
        for peer, (request, state, deadline) in list(self._long_polls.items()):
            execution = self.jobs[request.job]
            if now >= deadline or state != execution.state or execution.job_log.end_offset != (request.offset or 0):
                del self._long_polls[peer]
                self._send(peer, self._build_status_response(request))
            else:
                wakeup_time = min(wakeup_time, deadline)
        self._evict_ended_executions()
        return wakeup_time

    def close(self) -> None:
        """Release all job locks, so that another job manager or another run of the script can resume the jobs."""
        for name in list(self._locks):
            self._release_job_lock(name)

    def get_cluster_status(self) -> ClusterStatus:
        managers = [
            ManagerStatus(each.name, each.pid, each.host, each.slots) for each in self.registry.task_managers.values()
        ]
        workers = [worker.get_status() for worker in self.registry.workers.values() if worker.connected]
        jobs = [build_job_status(execution, self._clock()) for execution in self.jobs.values()]
        jobs += self._history.ended_jobs.values()
        return ClusterStatus(self._address, os.getpid(), managers, workers, jobs, self.dashboard, str(self._storage))

    def _send(self, peer: str, message: m.Message) -> None:
        if replacement := next((each for each in self._replacements.values() if each.peer == peer), None):
            assert isinstance(message, m.ClientResponse)
            replacement.response = message
        else:
            self._send_to_peer(peer, message)

    def _send_response(self, peers: list[str], build_response: Callable[[], m.ClientResponse | None]) -> None:
        try:
            response = build_response()
        except (TidegateError, OSError) as error:
            response = m.ClientResponse(error=str(error))
        except Outage as error:
            response = m.ClientResponse(error=str(error), retryable=True)
        if response:
            for peer in peers:
                self._send(peer, response)

    def _handle_request(
        self,
        peer: str,
        request: m.SubmitJob | m.GetJobStatus | m.GetClusterStatus | m.CancelJob | m.TriggerSavepoint | m.DeleteJob,
    ) -> m.ClientResponse | None:
        """Return the response to `request`, or None if the response is deferred."""
        if isinstance(request, m.GetClusterStatus):
            return m.ClientResponse(cluster=self.get_cluster_status())
        if isinstance(request, m.SubmitJob):
            return self._submit_job(peer, request)
        if isinstance(request, m.DeleteJob):
            self._delete_job(request.job)
            return m.ClientResponse()
        self._recover_if_resubmitted(request.job)
        if not (execution := self.jobs.get(request.job)):
            state = self._get_ended_job(request.job).state
            if isinstance(request, m.GetJobStatus):
                return self._build_status_response(request)
            raise TidegateError(f"Job {request.job!r} is not running: it is {state}.")
        match request:
            case m.GetJobStatus(wait=True) if execution.state not in TERMINAL_STATES:
                self._long_polls[peer] = request, execution.state, self._clock() + _LONG_POLL_SECONDS
            case m.GetJobStatus():
                return self._build_status_response(request)
            case m.CancelJob():
                if execution.state in TERMINAL_STATES:
                    raise TidegateError(f"Job {request.job!r} is not running: it is {execution.state}.")
                execution.end_job("cancelled")
                self._publish_status(execution, self._clock())
                return self._build_status_response(m.GetJobStatus(request.job))
            case m.TriggerSavepoint(job, directory, next_action):
                timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._clock()))
                default_directory = self._storage.get_subdirectory(
                    f"savepoints/{encode_directory_name(job)}-{timestamp}-{secrets.token_hex(2)}"
                )
                purpose: CheckpointPurpose = (
                    "end" if next_action == "drain" else "stop" if next_action == "stop" else "savepoint"
                )
                target = self._open_storage(directory) if directory else default_directory
                execution.request_savepoint(SavepointRequest(peer, target, purpose))
        return None

    def _build_status_response(self, request: m.GetJobStatus) -> m.ClientResponse:
        if execution := self.jobs.get(request.job):
            status, job_log = build_job_status(execution, self._clock()), execution.job_log
        else:
            status, job_log = (
                self._get_ended_job(request.job),
                JobLog(self._home.get_job_directory(request.job).log_file),
            )
        # An offset past the end comes from a job manager on another host.
        lines, offset = (
            ([], job_log.end_offset)
            if request.offset is None
            else job_log.read_lines(request.offset * (request.offset <= job_log.end_offset))
        )
        return m.ClientResponse(job=status, log=lines, offset=offset)

    def _get_running_execution(self, name: str) -> Execution | None:
        return self.jobs[name] if name in self._locks and name not in self._pending_submissions else None

    def _describe_saved_job(self, request: m.DescribeSavedJob) -> m.ClientResponse:
        running, storage = self._get_running_execution(request.job), self._get_job_storage(request.job)
        savepoint_storage = self._open_storage(request.savepoint) if request.savepoint else None
        entry = running.entry if running else None
        return m.ClientResponse(saved_job=describe_saved_job(request, storage, entry, savepoint_storage))

    def _submit_job(self, peer: str, request: m.SubmitJob) -> m.ClientResponse | None:
        check_plan_version(request.job.code.versions)
        job, restore_options, storage = request.job, request.restore_options, self._get_job_storage(request.job.name)
        savepoint_storage = self._open_storage(restore_options.savepoint) if restore_options.savepoint else None
        if (pending := self._pending_submissions.get(job.name)) and pending.request.token == request.token:
            pending.peers.append(peer)
            return None
        running = self._get_running_execution(job.name)
        if restore_options.dry_run:
            latest = assume_running_state(running.entry, running.job) if running else MetadataLog(storage).read_latest()
            restore_plan = plan_restore(
                job,
                restore_options,
                latest,
                read_savepoint(savepoint_storage) if savepoint_storage else None,
                bool(running),
            )
            return m.ClientResponse(text=restore_plan.report or "The job would start with no saved state.")
        if (replacement := self._replacements.get(job.name)) and peer != replacement.peer:
            if replacement.request.token != request.token:
                raise TidegateError(f"Job {job.name!r} is being replaced. Submit it again when that has ended.")
            replacement.client = peer
            return None
        if running and running.entry.submission == request.token:
            return self._build_status_response(m.GetJobStatus(job.name))
        if running and request.replaces_running:
            cluster = ClusterAccess(
                self.registry, self._send, self._clock, self.handle_message, self._get_running_execution
            )
            self._replacements[job.name] = Replacement(request, peer, cluster)
            return None
        self._acquire_job_lock(job.name)
        persist = partial(persist_submission, request, storage, savepoint_storage, self._clock())
        if not savepoint_storage:
            return self._finish_submission(job, persist)
        self._pending_submissions[job.name] = PendingSubmission(request, self._copy_executor.submit(persist), [peer])
        return None

    def _finish_submission(
        self, job: m.JobSpec, get_result: Callable[[], tuple[JobMetadataStore, str]]
    ) -> m.ClientResponse:
        try:
            with self._release_lock_on_error(job.name):
                metadata_store, log_message = get_result()
        except FencedError:
            raise TidegateError(f"Job {job.name!r} is running under another job manager.") from None
        execution = self._start_execution(job, metadata_store)
        response = self._build_status_response(m.GetJobStatus(job.name))
        if log_message:
            execution.log_event(log_message)
        return response

    def _recover_job(self, name: str) -> None:
        self._unowned_jobs.pop(name, None)
        try:
            if status := self._read_ended_status(name):
                self._history.add_ended_job(status)
                return
            if not (stored_job := load_stored_job(self._get_job_storage(name))) or stored_job[0].embedded:
                return
            job, metadata_store = stored_job
            if metadata_store.entry.state in TERMINAL_STATES:
                self._history.add_ended_job(self._build_ended_status(job, metadata_store))
            else:
                self._acquire_job_lock(name)
                with self._release_lock_on_error(name):
                    metadata_store.write_entry(restarts=metadata_store.entry.restarts + 1)
                self._start_execution(job, metadata_store).record_takeover()
        except RestoreError as error:
            _log.error("Job %r was not resumed: %s", name, error)
        except (TidegateError, OSError, Outage, FencedError) as error:
            _log.warning("Job %r cannot be resumed yet: %s", name, str(error) or "another job manager is running it")
            self._unowned_jobs[name] = self._clock() + _RECOVERY_RETRY_SECONDS

    def _recover_if_resubmitted(self, name: str) -> None:
        """A former leader can accept a submission after this job manager has recorded the job as ended."""
        if (status := self._history.ended_jobs.get(name)) and status.state != "interrupted":
            with suppress(OSError):
                entry = MetadataLog(self._get_job_storage(name)).read_latest()
                if entry and (entry.run, entry.started) != (status.run, status.started):
                    self._recover_job(name)

    def _delete_job(self, name: str) -> None:
        if name in self.jobs and name not in self._locks:
            raise Outage(f"The workers of job {name!r} are still exiting.")
        delete_job_files(name, self._home, self._storage)
        self._history.ended_jobs.pop(name, None)

    def _evict_ended_executions(self) -> None:
        """Replace each ended execution, which holds its plan, by its status."""
        for name in self.jobs.keys() - self._locks.keys():
            has_ended = self.jobs[name].state in TERMINAL_STATES
            if has_ended and all(worker.job != name for worker in self.registry.workers.values()):
                self._history.add_ended_job(build_job_status(self.jobs.pop(name), self._clock()))
                self._status_file_writes.pop(name, None)

    def _get_ended_job(self, name: str) -> JobStatus:
        if status := self._history.ended_jobs.get(name):
            return status
        if name in self._unowned_jobs:
            raise Outage(f"Job {name!r} has not been resumed yet. See the job manager's log for the cause.")
        if status := self._read_ended_status(name):
            return status
        if (
            not (stored_job := load_stored_job(self._get_job_storage(name)))
            or stored_job[1].entry.state not in TERMINAL_STATES
        ):
            raise TidegateError(f"There is no job named {name!r} in this cluster. `tidegate jobs` lists the jobs.")
        return self._build_ended_status(*stored_job)

    def _read_ended_status(self, name: str) -> JobStatus | None:
        """Return the final status if it was stored, which avoids decoding the plan. An embedded job stores none."""
        entry = MetadataLog(self._get_job_storage(name)).read_latest()
        if entry and entry.state in TERMINAL_STATES and (status := self._history.read_status(name, entry)):
            return status if status.state == entry.state else None
        return None

    def _build_ended_status(self, job: m.JobSpec, metadata_store: JobMetadataStore) -> JobStatus:
        return build_job_status(self._create_execution(job, metadata_store), self._clock())

    def _create_execution(self, job: m.JobSpec, metadata_store: JobMetadataStore) -> Execution:
        locations = self._home.get_job_directory(job.name), get_job_storage(self._storage, job.name)
        execution = Execution(
            job, metadata_store, *locations, self.registry, self._send, self._clock, self._copy_executor
        )
        if not job.embedded and (status := self._history.read_status(job.name, metadata_store.entry)):
            execution.restore_history(status)
        return execution

    def _start_execution(self, job: m.JobSpec, metadata_store: JobMetadataStore) -> Execution:
        self._unowned_jobs.pop(job.name, None)
        self._status_file_writes.pop(job.name, None)
        self._history.ended_jobs.pop(job.name, None)
        execution = self.jobs[job.name] = self._create_execution(job, metadata_store)
        self._publish_status(execution, self._clock())
        return execution

    def _get_job_storage(self, job: str) -> Storage:
        return self._storage.get_subdirectory(f"checkpoints/{encode_directory_name(job)}")

    def _acquire_job_lock(self, name: str) -> None:
        if name in self._locks or not (
            lock := publish_address(self._home.get_job_directory(name).lock_file, self._address)
        ):
            raise TidegateError(
                f"Job {name!r} is already running. Cancel it with `tidegate cancel`, replace its code with "
                "`tidegate submit --replace`, or use another job name."
            )
        self._locks[name] = lock

    @contextmanager
    def _release_lock_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._release_job_lock(name)
            raise

    def _release_job_lock(self, name: str) -> None:
        if lock := self._locks.pop(name, None):
            with suppress(OSError):
                lock.close()

    def _publish_status(self, execution: Execution, now: float) -> float:
        """Write the job's status file, which clients read when no job manager runs. Return the next write time."""
        name = execution.job.name
        state, due_time = self._status_file_writes.get(name, ("", 0))
        if state != execution.state or now >= due_time:
            self._status_file_writes[name] = execution.state, (due_time := now + _STATUS_FILE_INTERVAL_SECONDS)
            status = build_job_status(execution, now)
            with suppress(OSError):
                replace_file(execution.directory.status_file, msgspec.json.encode(status))
            if now >= execution.history_due_time and not execution.job.embedded:
                execution.history_due_time = math.inf
                self._history.write_status(status)
        if execution.state == "finished":
            execution.shared_storage.get_subdirectory("sources").delete_recursively()
        if execution.state in TERMINAL_STATES:
            self._release_job_lock(name)
        return due_time

    def _forward_to_execution(self, worker: RegisteredWorker, message: m.Message) -> None:
        if isinstance(message, m.MetricsReport):
            worker.last_report_time, worker.long_call = self._clock(), None
        if (replacement := self._replacements.get(worker.job or "")) and worker is replacement.check_worker:
            replacement.handle_check_message(message)
        elif worker.job:
            self.jobs[worker.job].handle_message(worker, message)

    def _handle_worker_exit(self, exit: m.WorkerExited) -> None:
        if worker := self.registry.find_worker(exit.worker):
            self.registry.remove_worker(worker)
            self._forward_to_execution(worker, exit)
        elif has_crashed(exit):
            _log.error(message := f"A worker could not start: it {describe_exit(exit)}")
            for execution in self.jobs.values():
                if execution.job.embedded and execution.state not in TERMINAL_STATES:
                    execution.handle_failure(m.TaskFailed("fatal", message))

    def _handle_connection_lost(self, peer: str) -> None:
        self._long_polls.pop(peer, None)
        if manager := self.registry.task_managers.pop(peer, None):
            for worker in [
                each for each in self.registry.workers.values() if each.registration.manager == manager.name
            ]:
                self.registry.remove_worker(worker)
                self._send(worker.peer, m.KillWorker(worker.registration.name))
                self._forward_to_execution(
                    worker, m.TaskFailed("outage", f"The task manager on {manager.host} was lost.")
                )
        elif lost_worker := self.registry.workers.get(peer):
            lost_worker.connected = False
            self._forward_to_execution(lost_worker, m.ConnectionLost())
            if not lost_worker.job:  # An execution terminates its own workers, after it has determined the root cause.
                self.registry.kill_worker(lost_worker)
                self.registry.remove_worker(lost_worker)
