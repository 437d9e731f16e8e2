"""Writes a submitted job to its metadata log, and loads it from there."""

import secrets
from concurrent.futures import Future
from typing import NamedTuple

from tidegate.jobmanager.metadata_store import JobMetadataStore
from tidegate.jobmanager.restore_planning import plan_restore
from tidegate.jobmanager.saved_job import delete_obsolete_inputs, record_inputs
from tidegate.runtime.errors import RestoreError
from tidegate.runtime.wire import messages as m
from tidegate.state.envelope import decode_document, encode_document
from tidegate.state.metadata_log import JobMetadata, MetadataLog
from tidegate.state.savepoints import copy_checkpoint, read_savepoint
from tidegate.state.storage import Storage

_MAX_EARLIER_RUNS = 100


class PendingSubmission(NamedTuple):
    """A submission whose savepoint a background thread copies."""

    request: m.SubmitJob
    future: Future[tuple[JobMetadataStore, str]]  # The result of `persist_submission`.
    peers: list[str]  # The clients that await the response. A retry adds one.


def persist_submission(
    request: m.SubmitJob, storage: Storage, savepoint_storage: Storage | None, now: float
) -> tuple[JobMetadataStore, str]:
    """Store a job and its initial state. Return its metadata store, and a log message that names the state's origin."""
    job, log = request.job, MetadataLog(storage)
    savepoint = read_savepoint(savepoint_storage) if savepoint_storage else None
    # The timestamp keeps attempt numbers unique if the log is corrupt or the savepoint comes from another job's log.
    min_attempt = max(savepoint.attempt, int(now)) if savepoint else 0
    try:
        latest_entry = log.read_latest()
    except RestoreError:
        if not (job.fresh or savepoint):
            raise
        latest_entry, min_attempt = None, max(min_attempt, int(now))
    if latest_entry and latest_entry.submission == request.token:  # A retry: the client did not receive the response.
        if latest_entry.state == "running":
            log.append_entry(latest_entry)
        return JobMetadataStore(storage, log, latest_entry), ""
    restore_plan = plan_restore(job, request.restore_options, latest_entry, savepoint)
    attempt = max(min_attempt, latest_entry.attempt if latest_entry else 0) + 1
    checkpoint, run = restore_plan.checkpoint, restore_plan.run or secrets.token_hex(4)
    if savepoint_storage and checkpoint:
        checkpoint = copy_checkpoint(checkpoint, savepoint_storage, storage, f"state/{attempt}-{secrets.token_hex(4)}-")
    storage.put_if_absent(plan := f"plans/{attempt}-{secrets.token_hex(4)}", encode_document(job))
    other_runs = (
        [(other, count) for other, count in latest_entry.written_by_run.items() if count and other != run]
        if latest_entry
        else []
    )
    resumed = latest_entry if restore_plan.run and not savepoint and not request.restore_options.rewind else None
    entry = JobMetadata(
        *("running", run, attempt, 0, plan, job.fingerprint, checkpoint),
        previous=resumed.previous if resumed else None,
        earlier_runs=dict(other_runs[-_MAX_EARLIER_RUNS:]),
        submission=request.token,
        started=now,
        script=job.script,
    )
    record_inputs(storage, entry, job.inputs)
    log.append_entry(entry)
    if latest_entry and job.inputs:
        delete_obsolete_inputs(storage, entry)
    return JobMetadataStore(storage, log, entry), restore_plan.log_message


def load_stored_job(storage: Storage) -> tuple[m.JobSpec, JobMetadataStore] | None:
    """Load a job from its metadata log, if it has one. Writing to the returned store takes ownership of the job."""
    log = MetadataLog(storage)
    if not (entry := log.read_latest()):
        return None
    return decode_document(storage.read_bytes(entry.plan), m.JobSpec, f"{storage}/{entry.plan}"), JobMetadataStore(
        storage, log, entry
    )
