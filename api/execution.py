"""Plans a job, and launches it."""

import os
import secrets
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from tidegate.cluster.launch import LaunchOptions, current_launch_options, launch_job
from tidegate.planner.absent_fields import track_absent_fields
from tidegate.planner.changelogs import prepare_changelogs
from tidegate.planner.lowering import lower_plan
from tidegate.planner.optimizer import optimize_plan
from tidegate.planner.physical import PhysicalPlan, build_job_spec
from tidegate.planner.record_order import preserve_sink_order
from tidegate.runtime.errors import PlanError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.messages import JobSpec
from tidegate.runtime.wire.status import JobStatus
from tidegate.state.key_groups import KEY_GROUP_COUNT
from tidegate.taskmanager.spawning import IN_WORKER

if TYPE_CHECKING:
    from tidegate.api.job import Job

# Called with each job just before its launch, which it can prevent by raising. `tidegate explain` sets it.
plan_interceptor = ContextVar[Callable[[JobSpec, PhysicalPlan], None] | None]("plan_interceptor", default=None)


def plan_job(job: Job) -> PhysicalPlan:
    if os.environ.get(IN_WORKER) == str(os.getpid()):
        raise PlanError(
            "A worker imported a module that runs the job. Move the functions and classes that the job uses to "
            'another module, or put job.run() under `if __name__ == "__main__":`.'
        )
    logical_plan = job._plan_builder.build_plan(dead_letter_errors=job._config.dead_letter_errors)
    logical_plan = replace(logical_plan, allows_compilation=job._allows_compilation)
    logical_plan = optimize_plan(preserve_sink_order(prepare_changelogs(logical_plan)))
    return lower_plan(track_absent_fields(logical_plan))


def build_simulated_spec(job: Job) -> tuple[JobSpec, ExecutablePlan]:
    return build_job_spec(job.name, plan_job(job), job._config, secrets.token_bytes())


def run_job(job: Job, *, inline: bool, resume: bool, fresh: bool) -> JobStatus:
    command = current_launch_options.get() or LaunchOptions()
    command.job_count += 1
    has_start_flag = (
        command.fresh or command.restore_options.resume or command.restore_options.savepoint or command.replace
    )
    restore_options = msgspec.structs.replace(command.restore_options, resume=resume)
    options = command if has_start_flag else replace(command, fresh=fresh, restore_options=restore_options)
    job._plan_builder.record_launch()
    return plan_and_launch(job, job.name, options, inline=inline)


def plan_and_launch(job: Job, name: str, options: LaunchOptions, *, inline: bool, quiet: bool = False) -> JobStatus:
    plan = plan_job(job)
    parallelism = validate_parallelism(options.parallelism or job._config.parallelism)
    config = msgspec.structs.replace(job._config, parallelism=parallelism)
    spec, executable = build_job_spec(name, plan, config, HomeDirectory.from_environment().load_secret())
    if intercept_plan := plan_interceptor.get():
        intercept_plan(spec, plan)
    return launch_job(spec, executable, plan.list_appending_connectors(), options, inline=inline, quiet=quiet)


def validate_parallelism(parallelism: int) -> int:
    if not isinstance(parallelism, int) or not 1 <= parallelism <= KEY_GROUP_COUNT:
        raise PlanError(f"parallelism is a number of workers from 1 to {KEY_GROUP_COUNT}, not {parallelism!r}.")
    return parallelism
