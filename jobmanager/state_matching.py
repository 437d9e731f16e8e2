"""Matches a checkpoint's state to the steps of a job. A dry run and a real one get their outcomes from here."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Literal

from msgspec.structs import replace

from tidegate.runtime.column_names import normalize_column_name
from tidegate.runtime.errors import RestoreError
from tidegate.runtime.job_graph import DEAD_LETTERS, PENDING_LABEL
from tidegate.runtime.wire.messages import JobSpec
from tidegate.state.class_layouts import compare_class
from tidegate.state.manifest import Manifest, StateDescription
from tidegate.state.savepoints import replace_subtask_manifests
from tidegate.state.signatures import SignatureChange, compare_signatures, format_signature

type Descriptions = dict[str, StateDescription]


@dataclass
class StepOutcome:
    step: str
    action: Literal["kept", "migrated", "new", "dropped", "refused"]
    details: list[str] = field(default_factory=list)  # What is migrated, or the error message.

    def format_line(self) -> str:
        suffix = f": {'; '.join(self.details)}" if self.action == "migrated" else ""
        return f"{self.action:10}{self.step}{suffix}"


def match_state_to_steps(
    job: JobSpec, manifest: Manifest, dropped_steps: Sequence[str], *, is_running: bool
) -> tuple[Manifest, list[StepOutcome]]:
    """Return the part of `manifest` that `job` restores, and the outcome for each step with state.

    `is_running` means that the job which wrote `manifest` is about to be replaced. By the time that it stops, its empty
    steps may have state, and its sinks have none.
    """
    saved, current = manifest.steps, job.stateful_steps
    occupied_steps = {part.step for part in manifest.parts if part.blobs} - {DEAD_LETTERS}
    if is_running:
        occupied_steps = {name for name in saved if not _is_sink(saved[name])}
    if unknown_steps := set(dropped_steps) - {part.step for part in manifest.parts} - saved.keys() - current.keys():
        raise RestoreError(
            f"Cannot drop {min(unknown_steps)!r}: no such state. Steps with state: {', '.join(sorted(occupied_steps))}."
        )
    former_names = dict(_iter_renumbered_steps(saved, current))
    class_changes, outcomes = _compare_classes(manifest, job), {}
    for name in sorted(occupied_steps | current.keys()):
        if name in dropped_steps:
            outcome = StepOutcome(name, "dropped")
        elif name not in current:
            outcome = StepOutcome(name, "refused", [_explain_unclaimed_state(name, manifest)])
        elif name in former_names and occupied_steps & {name, former_names[name]}:
            outcome = StepOutcome(name, "refused", [_explain_renumbered_step(name, former_names[name])])
        elif name not in saved:
            outcome = StepOutcome(name, "new")
        else:
            outcome = _compare_step(name, saved[name], current[name], class_changes[name])
            if outcome.action == "refused" and name not in occupied_steps:
                outcome = StepOutcome(name, "new")
            elif outcome.action != "refused" and (fields := _find_missing_fields(name, manifest, job, is_running)):
                outcome = StepOutcome(name, "refused", [_explain_missing_field(name, min(fields))])
        outcomes[name] = outcome
    restored_steps = {DEAD_LETTERS, *(step.name for step in job.steps)} - {
        *dropped_steps,
        *(name for name, outcome in outcomes.items() if outcome.action == "new"),
    }
    manifest = replace_subtask_manifests(manifest, [part for part in manifest.parts if part.step in restored_steps])
    manifest = replace(manifest, steps={name: saved[name] for name in saved.keys() & restored_steps})
    return manifest, [
        outcome for name, outcome in outcomes.items() if name in occupied_steps or not _is_sink(current[name])
    ]


def _is_sink(description: StateDescription) -> bool:
    """Without a kind, a step is a sink or stateless."""
    return bool(description.signature.get("kind", "sink") == "sink")


def _compare_classes(manifest: Manifest, job: JobSpec) -> dict[str, list[SignatureChange]]:
    """Return the changes to the classes in each step's state."""
    changes = defaultdict[str, list[SignatureChange]](list)
    for part in manifest.parts:
        changes[part.step] += [
            compare_class(name, saved_layout, job.class_layouts[name])
            for blob in part.blobs
            for name, saved_layout in (blob.classes or {}).items()
            if name in job.class_layouts
        ]
    return changes


def _compare_step(
    name: str, saved: StateDescription, current: StateDescription, class_changes: list[SignatureChange]
) -> StepOutcome:
    changes = [compare_signatures(saved.signature, current.signature), *class_changes]
    conflicts, migrations = (list(dict.fromkeys(chain.from_iterable(texts))) for texts in zip(*changes))
    if not conflicts:
        return StepOutcome(name, "migrated" if migrations else "kept", migrations)
    message = (
        f"The step {name!r} has changed, so its saved state would give wrong results. {' '.join(conflicts)}\n"
        f"  saved: {format_signature(saved.signature)}\n  now:   {format_signature(current.signature)}\n"
        f"Revert the change, or discard its state with --drop-state {name!r}."
    )
    return StepOutcome(name, "refused", [message])


def _find_missing_fields(name: str, manifest: Manifest, job: JobSpec, is_running: bool) -> set[str]:
    """Return the fields that an edit makes the step read, and that its saved, unprocessed input records lack."""
    saved, current = manifest.steps[name], job.stateful_steps[name]
    if saved.reads_any_field and current.reads_any_field:
        return set()
    saved_field_sets = [
        set(map(_normalize_field, blob.input_fields))
        for part in manifest.parts
        for blob in (part.blobs if part.step == name else ())
        # A running job stops with a savepoint, which has no in-flight records.
        if blob.input_fields is not None and not (is_running and blob.label.startswith("in-flight"))
    ]
    added_fields = set(current.read_fields).difference(saved.read_fields)
    return {added for added in added_fields if any(_normalize_field(added) not in each for each in saved_field_sets)}


def _normalize_field(path: str) -> str:
    return normalize_column_name(path.partition(".")[0])


def _explain_missing_field(name: str, field_name: str) -> str:
    return (
        f"The step {name!r} now reads the field {field_name!r}, but its state has unprocessed records without that "
        "field. Resume the job without reading it, but with any new step that computes it, until those records are "
        f"processed. Then repeat this edit. To discard the step's state, pass --drop-state {name!r}."
    )


def _iter_renumbered_steps(saved: Descriptions, current: Descriptions) -> Iterator[tuple[str, str]]:
    """Yield (current name, saved name) for steps with one default name that have changed their order in the script.

    Such a pair has more neighbors in common than either has with the step that now has, or had, its name.
    """

    def get_similarity(current_name: str, saved_name: str) -> float:
        if current_name not in current or saved_name not in saved:
            return 0
        new, old = set(current[current_name].neighbors), set(saved[saved_name].neighbors)
        return len(new & old) / len(new | old) if new and old else 0

    names_by_default_name = defaultdict[str, list[str]](list)
    for name in sorted(saved.keys() | current.keys()):
        names_by_default_name[re.sub(r" #\d+$", "", name)].append(name)
    for names in names_by_default_name.values():
        own_similarity = {name: get_similarity(name, name) for name in names}
        # A step with an explicit name has no neighbors, and keeps the state of that name.
        candidates = [name for name in names if all(d[name].neighbors for d in (saved, current) if name in d)]
        for new_name, old_name in product(candidates, repeat=2):
            if get_similarity(new_name, old_name) > max(own_similarity[new_name], own_similarity[old_name]):
                yield new_name, old_name


def _explain_renumbered_step(name: str, former_name: str) -> str:
    return (
        f"The step {name!r} appears to be the one that was saved as {former_name!r}: steps with the same default name "
        f"are numbered in the order of the script. To keep its state, give it .name({former_name!r}). If it is not "
        f"that step, give it .name({name!r}). To start it empty, pass --drop-state {name!r}."
    )


def _explain_unclaimed_state(name: str, manifest: Manifest) -> str:
    if any(blob.label == PENDING_LABEL for part in manifest.parts if part.step == name for blob in part.blobs):
        return (
            f"The sink {name!r} may hold output that it has not published, but this job has no such sink. If you "
            f"renamed it, restore .name({name!r}). To publish that output, run the job with that sink and stop "
            f"it with `tidegate stop`. After that, or to discard that output, pass --drop-state {name!r}."
        )
    return (
        f"There is saved state for the step {name!r}, but this job has no such step. If you renamed it, give "
        f"it .name({name!r}) again. To discard its state, pass --drop-state {name!r}."
    )
