"""Reads the state in a job's last checkpoint. It loads the job's code, because state may contain user classes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.durations import FAR_FUTURE_TIME, MAX_TIME, MIN_TIME
from tidegate.runtime.errors import RestoreError, TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.job_graph import Step
from tidegate.runtime.json_values import to_json_value
from tidegate.runtime.operator import Operator
from tidegate.runtime.process.functions import BUFFERED_RECORDS_KEY, TIMERS_KEY
from tidegate.runtime.process.timers import TIME_DOMAINS
from tidegate.runtime.temporal.inspection import iter_stored_rows
from tidegate.runtime.windows.panes import CONTENTS, EMPTY, END, FIRING_COUNT, START, STATE
from tidegate.runtime.wire.code_bundle import load_code_bundle
from tidegate.runtime.wire.messages import JobSpec
from tidegate.runtime.wire.status import JobStatus
from tidegate.state.envelope import decode_document
from tidegate.state.keyed import KeyedState
from tidegate.state.manifest import Manifest
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.metadata_log import MetadataLog
from tidegate.state.savepoints import copy_checkpoint, replace_subtask_manifests
from tidegate.state.segments import RestoredState
from tidegate.state.snapshots import SnapshotStore
from tidegate.state.storage import Storage
from tidegate.state.storage_factory import open_storage

type StateEntry = tuple[Any, dict[str, Any]]  # A key and its state.

_MAX_RETRIES = 5


@dataclass
class StepState:
    step: str
    size: int
    watermark: int | None


def list_stateful_steps(job: JobStatus) -> list[StepState]:
    _, manifest = _read_latest_checkpoint(job, open_storage(job.storage))
    step_states = []
    for step in job.list_steps():
        parts = [part for part in manifest.parts if part.step == step.name]
        if size := sum(blob.size for part in parts for blob in part.blobs):
            watermark = min(part.watermark for part in parts)
            step_states.append(StepState(step.name, size, None if watermark == MIN_TIME else watermark))
    return step_states


def iter_state_entries(job: JobStatus, name: str) -> Iterator[StateEntry]:
    """Yield the checkpointed state of the step `name`, as JSON-compatible values."""
    if not (step := next((step for step in job.list_steps() if step.name == name), None)):
        step_names = ", ".join(repr(each.step) for each in list_stateful_steps(job))
        raise TidegateError(f"Job {job.name!r} has no step named {name!r}. Steps with state: {step_names or 'none'}.")
    with TemporaryDirectory(prefix="tidegate-") as directory:
        spec, manifest = _copy_step_checkpoint(job, name, copy := Storage(Path(directory)))
        factory = load_code_bundle(spec.code, HomeDirectory.from_environment().load_secret()).factories[name]
        parallelism = manifest.parallelism if step.keyed else 1  # A non-keyed subtask restores all subtasks' state.
        for subtask in range(parallelism):
            if not (
                restored_state := SnapshotStore(copy, subtask, parallelism, manifest).get_restored_state(
                    name, keyed=step.keyed
                )
            ):
                continue
            memory = MemoryManager(spec.settings.state_memory)
            subtask_context = SubtaskContext(
                job.name, job.run, 0, subtask, parallelism, Path(directory), time.time, memory_manager=memory
            )
            if step.kind == "window" and step.columnar:
                yield from _iter_open_windows(
                    factory(OperatorContext(name, subtask_context, lambda _: None)), restored_state
                )
            else:
                yield from _iter_stored_entries(step, restored_state, memory)
            memory.close()


def _read_latest_checkpoint(job: JobStatus, storage: Storage) -> tuple[str, Manifest]:
    for _ in range(_MAX_RETRIES):
        try:
            entry = MetadataLog(storage).read_latest()
        except FileNotFoundError:  # A later entry has replaced it.
            continue
        if entry and entry.checkpoint:
            return entry.plan, entry.checkpoint
    raise TidegateError(f"Job {job.name!r} has no checkpoint in {storage}.")


def _copy_step_checkpoint(
    job: JobStatus, step: str, target: Storage, retries: int = _MAX_RETRIES
) -> tuple[JobSpec, Manifest]:
    """Copy the checkpoint files of `step` to `target`, because a running job deletes them after later checkpoints."""
    plan, manifest = _read_latest_checkpoint(job, storage := open_storage(job.storage))
    try:
        manifest = replace_subtask_manifests(manifest, [part for part in manifest.parts if part.step == step])
        copied = copy_checkpoint(manifest, storage, target, f"{retries}-")
        return decode_document(storage.read_bytes(plan), JobSpec, f"{storage}/{plan}"), copied
    except RestoreError, FileNotFoundError:
        if not retries:
            raise
        return _copy_step_checkpoint(job, step, target, retries - 1)


def _iter_open_windows(operator: Operator, restored_state: RestoredState) -> Iterator[StateEntry]:
    """Yield the results that the open windows would emit at the end of input. Partial aggregates are not readable."""
    operator.watermark = max(subtask_state.watermark for subtask_state in restored_state.subtask_states)
    operator.restore_state(restored_state)
    operator.open()
    for batch in operator.process_batch(Batch.from_watermark(MAX_TIME)):
        for row in batch.to_rows() if isinstance(batch, Batch) else ():
            columns = list(to_json_value(row).items())
            key_column_count = row.keys().index("window_start")
            key = [value for _, value in columns[:key_column_count]]
            yield key if key_column_count > 1 else key[0] if key else None, dict(columns[key_column_count:])


def _iter_stored_entries(step: Step, restored_state: RestoredState, memory: MemoryManager) -> Iterator[StateEntry]:
    if step.kind == "source":
        for name, position, ended, watermarks, *_ in (
            e for part in restored_state.iter_segments("splits") for e in part.load_value()
        ):
            watermark = min(watermarks.values(), default=MIN_TIME)
            watermark_field = {} if watermark == MIN_TIME else {"watermark": watermark}
            yield name, {"position": to_json_value(position), "ended": ended, **watermark_field}
        return
    if step.kind == "sink":
        yield from (
            (None, {each.label: to_json_value(each.load_value())})
            for subtask_state in restored_state.subtask_states
            for each in subtask_state.segments
        )
        return
    if not restored_state.subtask and (broadcast := next(restored_state.iter_segments("broadcast"), None)):
        yield None, _format_key_state(broadcast.load_value())
    for key, values in iter_stored_rows(restored_state, memory):
        yield to_json_value(key), to_json_value(values)
    (state := KeyedState[Any](memory)).restore_state(restored_state)
    for key, key_state in state.iter_entries():
        yield to_json_value(key), _format_key_state(key_state, windows=step.kind == "window")


def _format_key_state(key_state: Any, *, windows: bool = False) -> dict[str, Any]:
    if isinstance(key_state, list):  # The state of a rolling aggregate.
        return {"value": to_json_value(key_state[0])}
    formatted: dict[str, Any] = {}
    for name, value in key_state.items():
        if name == TIMERS_KEY:
            formatted["timers"] = [
                {"clock": TIME_DOMAINS[time_domain], "time": time} for time_domain, time in sorted(value)
            ]
        elif windows and not isinstance(name, str):
            formatted.setdefault("windows", []).append(_format_pane(value))
        elif name == BUFFERED_RECORDS_KEY or not str(name).startswith("#"):  # Other "#" entries are internal indexes.
            formatted[str(name).removeprefix("#")] = to_json_value(value)
    return formatted


def _format_pane(pane: list[Any]) -> dict[str, Any]:
    bounds = {"start": pane[START], "end": pane[END]} if pane[END] < FAR_FUTURE_TIME else {}
    contents = None if pane[CONTENTS] is EMPTY else to_json_value(pane[CONTENTS])
    return {**bounds, "contents": contents, "firings": pane[FIRING_COUNT], **_format_key_state(pane[STATE] or {})}
