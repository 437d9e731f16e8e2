"""Tells a client what earlier runs of a job have stored, and records the inputs of each run."""

from contextlib import suppress

from tidegate.runtime.errors import RestoreError
from tidegate.runtime.wire import messages as m
from tidegate.state.envelope import decode_document, encode_document
from tidegate.state.metadata_log import JobMetadata, MetadataLog
from tidegate.state.savepoints import read_savepoint
from tidegate.state.storage import Storage

_INPUTS_DIRECTORY = "inputs"


def describe_saved_job(
    request: m.DescribeSavedJob, storage: Storage, running_entry: JobMetadata | None, savepoint_storage: Storage | None
) -> m.SavedJob:
    entry = running_entry
    with suppress(RestoreError):  # The submission reports a corrupt log, unless its flags ignore the log.
        entry = entry or MetadataLog(storage).read_latest()
    manifests = [read_savepoint(savepoint_storage)] if savepoint_storage else []
    manifests += filter(None, [entry.checkpoint, entry.previous]) if entry and not savepoint_storage else []
    blobs = (blob for manifest in manifests for part in manifest.parts for blob in part.blobs)
    class_names = sorted({name for blob in blobs for name in blob.classes or ()})
    if not entry or (entry.state != "finished" and (entry.checkpoint or entry.fingerprint == request.fingerprint)):
        return m.SavedJob(class_names, [])
    written_by_run = entry.written_by_run
    paths = [path for path, run in _list_input_files(storage) if written_by_run.get(run)]
    inputs = [
        decode_document(storage.read_bytes(path), dict[str, dict[str, str]], f"{storage}/{path}") for path in paths
    ]
    is_unrecorded = written_by_run[entry.run] and not entry.has_recorded_inputs
    return m.SavedJob(class_names, inputs, list(entry.checkpoint.steps) if is_unrecorded and entry.checkpoint else [])


def record_inputs(storage: Storage, entry: JobMetadata, inputs: m.InputsByDestination) -> None:
    """Store the `inputs` of a submission, before its `entry` is logged."""
    if any(inputs.values()):
        storage.put_if_absent(
            f"{_INPUTS_DIRECTORY}/{entry.run}-{entry.plan.partition('/')[2]}", encode_document(inputs)
        )


def delete_obsolete_inputs(storage: Storage, entry: JobMetadata) -> None:
    """Delete the inputs of the runs that the logged `entry` no longer lists."""
    if paths := [path for path, run in _list_input_files(storage) if run not in entry.written_by_run]:
        storage.delete_files(paths)


def _list_input_files(storage: Storage) -> list[tuple[str, str]]:
    """Return the path and the run of each."""
    return [(f"{_INPUTS_DIRECTORY}/{name}", name.partition("-")[0]) for name in storage.list_names(_INPUTS_DIRECTORY)]
