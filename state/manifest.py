"""Checkpoint metadata. docs/formats.md describes the stored format."""

from collections.abc import Iterable

from msgspec import Struct

from tidegate.state.class_layouts import SavedClasses
from tidegate.state.errors import RestoreError
from tidegate.state.signatures import StateSignature

type Counters = dict[str, dict[str, int]]  # By step and name.


class FileChecksum(Struct, frozen=True):
    size: int
    crc32: int


class BlobHandle(Struct, frozen=True, omit_defaults=True):
    """The location of a stored segment."""

    label: str
    file: str
    key: int
    size: int
    version: int  # Of the layout that `label` names.
    classes: SavedClasses | None = {}  # Those of the user, in a pickle. None if they were not recorded.
    input_fields: list[str] | None = None  # Of the unprocessed input records in it, if they are rows or dicts.


class SubtaskManifest(Struct, frozen=True):
    """The stored state of one step in one subtask."""

    step: str
    subtask: int
    watermark: int
    blobs: list[BlobHandle]


class StateDescription(Struct, frozen=True):
    signature: StateSignature
    # For a step with a default name: digests of the steps near it. They distinguish steps that share that name.
    neighbors: list[str] = []
    read_fields: list[str] = []  # For a keyed step with one input: the fields that it is known to read.
    reads_any_field: bool = False  # Then `read_fields` has all known columns of its input.


class Manifest(Struct, frozen=True):
    checkpoint: int
    run: str
    attempt: int
    parallelism: int
    steps: dict[str, StateDescription]  # The steps that can have state.
    parts: list[SubtaskManifest]
    files: dict[str, FileChecksum]
    counters: Counters
    drained: bool = False  # The sources were drained before this checkpoint.


def merge_counters(counter_sets: Iterable[Counters]) -> Counters:
    """Sum counters. Those named `max_...` keep the maximum instead."""
    totals: Counters = {}
    for counters in counter_sets:
        for step, values in counters.items():
            step_totals = totals.setdefault(step, {})
            for name, value in values.items():
                step_totals[name] = (
                    max(step_totals.get(name, 0), value)
                    if name.startswith("max_")
                    else step_totals.get(name, 0) + value
                )
    return totals


def sum_counter(counters: Counters, name: str) -> int:
    return sum(values.get(name, 0) for values in counters.values())


def build_corruption_error(location: str, reason: str) -> RestoreError:
    return RestoreError(
        f"{location} {reason}, so it was not used. Restore it from a backup, start from a savepoint with "
        "`--from SAVEPOINT`, try the previous checkpoint with `--resume --rewind`, which repeats the output since "
        "then, or start over with `--fresh`."
    )
