"""The lifecycle of one job: worker allocation, deployment, checkpoints, restarts and termination."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import cast

from msgspec.structs import replace

from tidegate.jobmanager.attempt import Attempt
from tidegate.jobmanager.coordinator import CheckpointCoordinator, CheckpointPurpose
from tidegate.jobmanager.job_log import JobLog
from tidegate.jobmanager.metadata_store import JobMetadataStore, drop_transactions
from tidegate.jobmanager.restart_strategy import RestartStrategy
from tidegate.jobmanager.savepoint_request import COPY_POLL_SECONDS, SavepointCopy, SavepointRequest
from tidegate.jobmanager.worker_registry import RegisteredWorker, WorkerRegistry
from tidegate.runtime.errors import Outage, TidegateError
from tidegate.runtime.home import JobDirectory
from tidegate.runtime.job_graph import Chain
from tidegate.runtime.samples import keep_latest_samples
from tidegate.runtime.version import check_plan_version
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import (
    TERMINAL_STATES,
    CheckpointStatus,
    FailureStatus,
    JobState,
    JobStatus,
    LogLine,
    RecordSample,
)
from tidegate.state.manifest import Manifest, sum_counter
from tidegate.state.metadata_log import FencedError, JobMetadata
from tidegate.state.savepoints import write_savepoint
from tidegate.state.storage import Storage

_SAMPLE_STORAGE_DELAY_SECONDS = 10  # Limits the writes of a job that keeps rejecting records.
_OWNERSHIP_LOST_MESSAGE = "Another job manager has taken this job over."


class Execution:
    def __init__(
        self,
        job: m.JobSpec,
        metadata_store: JobMetadataStore,
        directory: JobDirectory,
        shared_storage: Storage,
        registry: WorkerRegistry,
        send: m.Send,
        clock: Callable[[], float],
        copy_executor: Executor,
    ) -> None:
        """`directory` is local to this host. `shared_storage` is accessible to all workers."""
        self.job, self.directory, self.shared_storage = job, directory, shared_storage
        self.location = str(metadata_store.storage)
        self.chains = job.chains or [Chain((step,)) for step in job.steps]  # For the status of a 0.1 plan.
        self.state = cast(
            JobState, metadata_store.entry.state if metadata_store.entry.state in TERMINAL_STATES else "waiting"
        )
        self.attempt: Attempt | None = None  # The latest attempt. Retained after it ends, for its metrics.
        self.started, self.ended, self.error = (
            metadata_store.entry.started,
            metadata_store.entry.ended,
            metadata_store.entry.error,
        )
        self.checkpoints = deque[CheckpointStatus](maxlen=30)
        self.failures = deque[FailureStatus](maxlen=10)
        self.samples: list[RecordSample] = []
        self.taken_over_at: float | None = None
        self.history_due_time = math.inf  # When to store the status, because it has diagnostics that are not stored.
        self.job_log = JobLog(directory.log_file)
        self._metadata_store, self._registry, self._send, self._clock = metadata_store, registry, send, clock
        self._restart_strategy = RestartStrategy(job)
        self._next_start_time = 0.0
        self._lacks_workers = False
        self._savepoint_request: SavepointRequest | None = None
        self._savepoint_copy: SavepointCopy | None = None
        self._copy_executor = copy_executor

    @property
    def entry(self) -> JobMetadata:
        return self._metadata_store.entry

    @property
    def savepoint(self) -> str | None:
        return self.entry.savepoint

    @property
    def active_attempt(self) -> Attempt | None:
        return self.attempt if self.state in ("starting", "running", "finishing") else None

    def log_event(self, event: str) -> None:
        self.job_log.append_line(LogLine(self._clock(), "event", event))

    def restore_history(self, status: JobStatus) -> None:
        """Continue the diagnostics that a previous job manager stored."""
        self.checkpoints += status.checkpoints
        self.failures += status.failures
        self.samples = status.samples

    def record_takeover(self) -> None:
        self.taken_over_at = self._clock()
        self.log_event("A new job manager has taken the job over.")

    def run_due_work(self) -> float:
        if self._savepoint_copy and self._savepoint_copy.future.done():
            with self._handle_storage_errors():
                self._finish_savepoint_copy(self._savepoint_copy)
        if not self._savepoint_copy:
            return self._advance_job()
        # A job that is stopping or ending waits for its savepoint, even if a worker fails meanwhile.
        wakeup_time = self._advance_job() if self._savepoint_copy.purpose == "savepoint" else math.inf
        return min(wakeup_time, self._clock() + COPY_POLL_SECONDS)

    def _advance_job(self) -> float:
        now = self._clock()
        with self._handle_storage_errors():
            if self.state in ("waiting", "restarting") and now >= self._next_start_time:
                self._start_attempt()
            if not (attempt := self.active_attempt):
                return (
                    self._next_start_time
                    if self.state not in TERMINAL_STATES and now < self._next_start_time
                    else math.inf
                )
            deadline, failure = attempt.pending_failure
            if not failure:
                return self._advance_attempt(attempt, now)
            if now < deadline:
                return deadline
            self.handle_failure(failure)
        return now

    def handle_message(self, worker: RegisteredWorker, message: m.Message) -> None:
        if not (attempt := self.active_attempt) or worker not in attempt.workers:
            return
        subtask, coordinator = attempt.workers.index(worker), attempt.coordinator
        if isinstance(message, m.MetricsReport) and message.samples:
            self.samples = keep_latest_samples([*self.samples, *message.samples])
            self.history_due_time = min(self.history_due_time, self._clock() + _SAMPLE_STORAGE_DELAY_SECONDS)
        with self._handle_storage_errors():
            match message:
                case m.AcknowledgeCheckpoint() if coordinator and (
                    manifest := coordinator.acknowledge_checkpoint(subtask, message)
                ):
                    self._complete_checkpoint(attempt, replace(manifest, drained=attempt.is_draining))
                case m.DeclineCheckpoint(checkpoint_id, reason) if coordinator and coordinator.pending:
                    if checkpoint_id == coordinator.pending.barrier.checkpoint:
                        self._abort_checkpoint(attempt, reason)
                case m.TransactionsCommitted(checkpoint_id) if attempt.committing and self.entry.checkpoint:
                    purpose, pending_subtasks = attempt.committing
                    pending_subtasks -= {subtask} if checkpoint_id == self.entry.checkpoint.checkpoint else set()
                    if not pending_subtasks:
                        attempt.committing = None
                        self._handle_transactions_committed(purpose, drop_transactions(self.entry.checkpoint))
                case m.MetricsReport() if coordinator and coordinator.pending:
                    if subtask in attempt.reports and message.progress_count > attempt.reports[subtask].progress_count:
                        coordinator.pending.last_progress_time = self._clock()
                    attempt.handle_message(subtask, message, self._clock())
                case _:
                    attempt.handle_message(subtask, message, self._clock())

    def request_savepoint(self, request: SavepointRequest) -> None:
        if self.state != "running" or self._savepoint_request:
            reason = "is taking a savepoint" if self._savepoint_request else f"is {self.state}"
            raise TidegateError(
                f"Job {self.job.name!r} {reason}. Only a running job can take a savepoint, one at a time."
            )
        request.validate_directory()
        self._savepoint_request = request

    def handle_failure(self, failure: m.TaskFailed) -> None:
        now = self._clock()
        self.failures.append(FailureStatus(now, failure.message))
        self.history_due_time = now
        if self.entry.state == "stopped":  # The savepoint is complete, and another run may be restoring it.
            self.log_event(failure.message)
            self.end_job("stopped")
            return
        self._terminate_workers()
        if isinstance(decision := self._restart_strategy.decide_restart(failure, now), str):
            self.end_job("failed", decision)
            return
        self.state, self._next_start_time = "restarting", now + decision
        self._metadata_store.update_entry(restarts=self.entry.restarts + 1)
        checkpoint = self.entry.checkpoint
        restart_point = f"checkpoint {checkpoint.checkpoint}" if checkpoint else "the start"
        self.log_event(
            f"{failure.message}\nRestarting from {restart_point}{f' in {decision:g} s' if decision else ''}."
        )
        # A drained job runs to completion, and writes the savepoint then.
        if not (self._savepoint_copy or (checkpoint and checkpoint.drained)):
            self._respond_to_savepoint_request(
                f"The job is restarting, and has not stopped or been saved: {failure.message}"
            )

    def end_job(self, state: JobState, error: str | None = None) -> None:
        self._terminate_workers()
        self._savepoint_copy = None
        self.ended = self.history_due_time = self._clock()
        try:
            if state != "interrupted":
                self._metadata_store.write_entry(state=state, error=error, ended=self.ended)
        except FencedError:  # Another job manager owns the job. Its file cleanup may have caused this failure.
            state, error = "interrupted", _OWNERSHIP_LOST_MESSAGE
        except Outage as outage:
            self.log_event(f"{outage}\nThe job remains recorded as unfinished, so the next job manager will resume it.")
        self.state, self.error = state, error
        self.log_event(f"The job {state}.\n{error}" if state == "failed" else error or f"The job is {state}.")
        is_saved = (
            state in ("finished", "stopped")
            and self._savepoint_request
            and self.savepoint == str(self._savepoint_request.directory)
        )
        self._respond_to_savepoint_request(None if is_saved else error or f"The job is {state}.")

    @contextmanager
    def _handle_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except Outage as outage:
            self.handle_failure(m.TaskFailed("outage", str(outage)))
        except FencedError:
            self.end_job("interrupted", _OWNERSHIP_LOST_MESSAGE)

    def _start_attempt(self) -> None:
        try:
            check_plan_version(self.job.code.versions)
        except TidegateError as error:
            self.end_job("failed", str(error))
            return
        required_count = self.job.settings.parallelism
        if not (
            workers := self._registry.allocate_workers(
                self.job.name, required_count, self.attempt.workers if self.attempt else ()
            )
        ):
            lacks_workers = (
                free_slot_count := self._registry.count_free_slots()
            ) < required_count and not self.job.embedded
            if lacks_workers and not self._lacks_workers:
                self.log_event(
                    f"Waiting for workers: the job needs {required_count} "
                    f"and the cluster has {max(0, free_slot_count)} free. "
                    "Add workers, end another job, or lower the parallelism."
                )
            self._lacks_workers = lacks_workers
            return
        self.state, self._lacks_workers = "starting", False
        attempt = self.attempt = Attempt(workers, self.entry.checkpoint, self.job.source_groups, self._send)
        self._metadata_store.update_entry(
            attempt=self.entry.attempt + 1
        )  # Never reused: a failed write may have taken effect.
        self._metadata_store.write_entry()
        entry, locations = self.entry, (self.location, str(self.shared_storage))
        for subtask, worker in enumerate(workers):
            subtask_fields = entry.run, entry.attempt, subtask, attempt.get_peer_addresses(worker)
            self._send(
                worker.peer,
                m.DeployTasks(
                    self.job,
                    self.chains,
                    *subtask_fields,
                    *locations,
                    attempt.restored,
                    entry.plan,
                    self._restart_strategy.call_tracking_seconds,
                ),
            )

    def _advance_attempt(self, attempt: Attempt, now: float) -> float:
        """Perform the next due transition of a healthy `attempt`. Return the time at which the next one is due."""
        if attempt.closing and not attempt.closing[1]:
            self.end_job("finished" if attempt.closing[0] == "end" else "stopped")
        if attempt.closing or attempt.committing or not attempt.is_ready:
            return math.inf
        # Windows fired by a drain cannot accept more records, so an attempt restored mid-drain must finish the drain.
        if (self._savepoint_request and self._savepoint_request.purpose == "end") or (
            attempt.restored and attempt.restored.drained
        ):
            attempt.drain_sources()
        if not attempt.coordinator:
            attempt.coordinator = CheckpointCoordinator(
                self.job, self.entry.run, self.entry.attempt, attempt.restored, now
            )
            self.state = "running"
            self.log_event(f"The job is running in {', '.join(map(str, attempt.workers))}.")
            self._restart_strategy.record_attempt_start(now)
            attempt.broadcast_message(m.StartProcessing())
        requested_purpose = (
            self._savepoint_request.purpose if self._savepoint_request and not attempt.is_draining else "checkpoint"
        )
        purpose = "checkpoint" if self._savepoint_copy else "end" if attempt.is_exhausted else requested_purpose
        if now < (deadline := attempt.coordinator.get_next_deadline(purpose)):
            return deadline
        if pending := attempt.coordinator.pending:
            missing = ", ".join(map(str, sorted(attempt.get_subtask_indexes() - pending.acks.keys())))
            self._abort_checkpoint(attempt, f"It timed out waiting for an acknowledgement from worker {missing}.")
        else:
            attempt.broadcast_message(m.TriggerCheckpoint(attempt.coordinator.trigger_checkpoint(purpose, now)))
        return now

    def _complete_checkpoint(self, attempt: Attempt, manifest: Manifest) -> None:
        assert attempt.coordinator
        previous = self.entry.checkpoint
        # Output is committed only after its checkpoint is durable. In the other order, a crash in between would replay
        # records that readers have already seen.
        try:
            self._metadata_store.write_entry(checkpoint=manifest, previous=previous)
        except Outage as outage:
            self._abort_checkpoint(attempt, str(outage))
            return
        attempt.broadcast_message(m.NotifyCheckpointComplete(manifest.checkpoint))
        pending = attempt.coordinator.finish_checkpoint(now := self._clock(), complete=True)
        previous_files, counters = (previous.files, previous.counters) if previous else ({}, {})
        self._restart_strategy.record_checkpoint(
            now, has_new_records=sum_counter(manifest.counters, "read") > sum_counter(counters, "read")
        )
        size, new_size = (
            sum(f.size for name, f in manifest.files.items() if name not in excluded)
            for excluded in ({}, previous_files)
        )
        self.checkpoints.append(
            CheckpointStatus(manifest.checkpoint, pending.started, now - pending.started, size, new_size)
        )
        if pending.barrier.closes_output and not any(ack.has_in_flight_data for ack in pending.acks.values()):
            attempt.committing = pending.barrier.purpose, attempt.get_subtask_indexes()

    def _abort_checkpoint(self, attempt: Attempt, reason: str) -> None:
        assert attempt.coordinator
        pending = attempt.coordinator.finish_checkpoint(now := self._clock(), complete=False)
        checkpoint_id = pending.barrier.checkpoint
        self.checkpoints.append(CheckpointStatus(checkpoint_id, pending.started, now - pending.started, failure=reason))
        message = f"Checkpoint {checkpoint_id} failed. {reason}"
        if pending.barrier.purpose == "stop":  # Some subtasks have halted at its barrier.
            raise Outage(message)
        if fatal_error := self._restart_strategy.check_progress_timeout(message, now):
            self.end_job("failed", fatal_error)
            return
        self.log_event(message)
        attempt.broadcast_message(m.NotifyCheckpointAborted(checkpoint_id))
        if pending.barrier.purpose == "savepoint":
            self._respond_to_savepoint_request(message)

    def _handle_transactions_committed(self, purpose: CheckpointPurpose, manifest: Manifest) -> None:
        """Called when every sink has committed. `manifest` has no pending transactions, so it is self-contained."""
        if request := self._savepoint_request:
            self._metadata_store.retains_obsolete_files = True
            storage = self._metadata_store.storage
            future = self._copy_executor.submit(write_savepoint, manifest, storage, request.directory)
            self._savepoint_copy = SavepointCopy(future, manifest, purpose)
        elif purpose != "savepoint":
            self._close_attempt(purpose, manifest)

    def _finish_savepoint_copy(self, copy: SavepointCopy) -> None:
        assert self._savepoint_request
        directory = self._savepoint_request.directory
        self._savepoint_copy, self._metadata_store.retains_obsolete_files = None, False
        try:
            copy.future.result()
        except (OSError, TidegateError) as error:
            message = f"The savepoint in {directory} was not written: {error}"
            if copy.purpose == "stop":
                raise Outage(message) from None
            self._respond_to_savepoint_request(message)
        else:
            self._metadata_store.update_entry(savepoint=str(directory))
            self.log_event(f"Checkpoint {copy.manifest.checkpoint} is saved in {directory}.")
        if copy.purpose == "savepoint":
            self._respond_to_savepoint_request(None)
        else:
            self._close_attempt(copy.purpose, copy.manifest)

    def _close_attempt(self, purpose: CheckpointPurpose, manifest: Manifest) -> None:
        assert self.attempt
        # A closing sink may delete its commit markers, so a later restart must not restore these transactions.
        self._metadata_store.write_entry(
            checkpoint=manifest, previous=None, state="stopped" if purpose == "stop" else "running"
        )
        self.state = "finishing"
        self.attempt.close_tasks(purpose)

    def _respond_to_savepoint_request(self, error: str | None) -> None:
        if request := self._savepoint_request:
            self._savepoint_request = None
            request.send_response(self._send, error)

    def _terminate_workers(self) -> None:
        for worker in self.active_attempt.workers if self.active_attempt else ():
            self._registry.kill_worker(worker)
