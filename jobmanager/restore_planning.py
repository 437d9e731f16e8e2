"""Selects the initial state of a submitted job, and rejects a submission that would lose state or duplicate output."""

from dataclasses import dataclass

from msgspec.structs import replace

from tidegate.jobmanager.state_matching import match_state_to_steps
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.errors import RestoreError
from tidegate.runtime.wire.messages import JobSpec, RestoreOptions
from tidegate.state.manifest import Manifest, sum_counter
from tidegate.state.metadata_log import JobMetadata


@dataclass
class RestorePlan:
    checkpoint: Manifest | None = None
    run: str | None = None  # The id of the run to continue, or None to start a new run.
    log_message: str = ""
    report: str = ""  # One line per stateful step, with its restore action.


def plan_restore(
    job: JobSpec,
    restore_options: RestoreOptions,
    latest_entry: JobMetadata | None,
    savepoint: Manifest | None,
    is_running: bool = False,
) -> RestorePlan:
    """Return the restore plan for `job`, or raise `RestoreError`.

    `is_running` means that `latest_entry` is from a running job, which `job` is to replace.
    """
    if job.fresh + restore_options.resume + (savepoint is not None) > 1:
        raise RestoreError("--fresh, --resume and --from are mutually exclusive. Pass only one.")
    if savepoint:
        if latest_entry and not restore_options.rewind:
            _reject_duplicate_output(job, latest_entry, savepoint)
        restore_plan = _plan_state_restore(
            job, restore_options, savepoint, f"Starting from the savepoint {restore_options.savepoint}."
        )
        return _clear_drained_flag(restore_plan, job) if savepoint.drained else restore_plan
    if job.fresh or latest_entry is None or latest_entry.state == "finished":
        if restore_options.resume:
            raise RestoreError(f"Job {job.name!r} has no unfinished run to resume. Run it without --resume.")
        return RestorePlan()
    if restore_options.resume and restore_options.rewind:
        if not latest_entry.previous:
            raise RestoreError(f"Job {job.name!r} has no checkpoint before its last one. Use --from or --fresh.")
        return _plan_state_restore(
            job, restore_options, latest_entry.previous, f"Rewinding to checkpoint {latest_entry.previous.checkpoint}."
        )
    checkpoint = latest_entry.checkpoint
    if restore_options.resume or latest_entry.fingerprint == job.fingerprint:
        if checkpoint is None:
            return RestorePlan(run=latest_entry.run)
        return _plan_state_restore(
            job, restore_options, checkpoint, f"Resuming from checkpoint {checkpoint.checkpoint}.", is_running
        )
    if checkpoint:
        raise RestoreError(_explain_changed_job(job, latest_entry))
    return RestorePlan(log_message="The job has changed since its unfinished run, which has no checkpoint.")


def assume_running_state(entry: JobMetadata, running_job: JobSpec) -> JobMetadata:
    """Return `entry` with the steps that the checkpoint will have once `running_job` has stopped."""
    checkpoint = entry.checkpoint or Manifest(0, entry.run, entry.attempt, 1, {}, [], {}, {})
    return replace(entry, checkpoint=replace(checkpoint, steps=running_job.stateful_steps))


def _explain_changed_job(job: JobSpec, latest_entry: JobMetadata) -> str:
    if latest_entry.script and latest_entry.script != job.script:
        cause = f"from another script, {latest_entry.script}. If this is another job, name it with tg.Job(NAME)"
    else:
        cause = "but its code, arguments, input files or Tidegate version have changed"
    return (
        f"Job {job.name!r} has an unfinished run with a checkpoint, {cause}. "
        "To resume from that checkpoint with this script, use `tidegate run --resume` or job.run(resume=True). "
        "To discard it and the output files, and start a new run, use --fresh or job.run(fresh=True)."
    )


def _reject_duplicate_output(job: JobSpec, latest_entry: JobMetadata, savepoint: Manifest) -> None:
    runs = list(written_by_run := latest_entry.written_by_run)
    later_runs = runs[runs.index(savepoint.run) + 1 :] if savepoint.run in runs else runs
    if later_record_count := sum(written_by_run[run] for run in later_runs):
        raise RestoreError(
            f"Job {job.name!r} has committed {later_record_count:,} records in a run that this savepoint is not from, "
            "so the output of both runs would be mixed. Use another job name and output location, "
            "or add --rewind to allow this."
        )
    if (duplicate_count := written_by_run.get(savepoint.run, 0) - sum_counter(savepoint.counters, "written")) > 0:
        raise RestoreError(
            f"Job {job.name!r} has committed {duplicate_count:,} records since this savepoint, "
            "and would write them again. To continue from its last checkpoint, use --resume. "
            "To allow the duplicates, add --rewind."
        )


def _clear_drained_flag(restore_plan: RestorePlan, job: JobSpec) -> RestorePlan:
    """Let a drained job's sources resume. Reject keyed state at watermark `MAX_TIME`: every record would be late."""
    assert restore_plan.checkpoint
    keyed_steps = {step.name for step in job.steps if step.keyed}
    if drained_steps := {
        part.step for part in restore_plan.checkpoint.parts if part.step in keyed_steps and part.watermark == MAX_TIME
    }:
        flags = " ".join(f"--drop-state {name!r}" for name in sorted(drained_steps))
        raise RestoreError(
            "This savepoint is from `stop --drain`, which fired every window and timer, so all further records would "
            f"be late. To continue from its source positions with empty state, pass {flags}."
        )
    restore_plan.checkpoint = replace(restore_plan.checkpoint, drained=False)
    return restore_plan


def _plan_state_restore(
    job: JobSpec, restore_options: RestoreOptions, manifest: Manifest, log_message: str, is_running: bool = False
) -> RestorePlan:
    restored, outcomes = match_state_to_steps(job, manifest, restore_options.drop_state, is_running=is_running)
    report = "\n".join(outcome.format_line() for outcome in outcomes)
    if errors := [outcome.details[0] for outcome in outcomes if outcome.action == "refused"]:
        raise RestoreError("\n".join([report, "", *errors] if restore_options.dry_run else errors))
    migrations = [outcome.format_line() for outcome in outcomes if outcome.action == "migrated"]
    return RestorePlan(restored, manifest.run, "\n".join([log_message, *migrations]), report)
