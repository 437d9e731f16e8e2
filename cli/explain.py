"""The command that prints the logical and physical plans of a script's job."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from tidegate.cli.options import as_json, echo_json
from tidegate.cli.scripts import run_script, script_command
from tidegate.runtime.formatting import format_count
from tidegate.runtime.wire.messages import JobSpec

if TYPE_CHECKING:
    from tidegate.planner.physical import PhysicalPlan


class _PlanIntercepted(BaseException):
    """Ends the script at its `job.run()`. It is a BaseException so that the script's `except Exception` misses it."""


def _abort_script(spec: JobSpec, plan: PhysicalPlan) -> None:
    raise _PlanIntercepted(spec, plan)


@script_command
@as_json
def explain(script: str, arguments: tuple[str, ...], is_module: bool, as_json: bool) -> None:
    """Show a script's logical and physical plans, and do not run it."""
    from tidegate.api.execution import (
        plan_interceptor,
    )  # These modules import Polars, which other commands do not need.
    from tidegate.cluster.launch import LaunchOptions

    try:
        with redirect_stdout(sys.stderr), plan_interceptor.set(_abort_script):
            run_script(script, arguments, LaunchOptions(), is_module=is_module)
    except _PlanIntercepted as intercepted:
        (_print_json if as_json else _print_text)(*intercepted.args)


def _print_json(spec: JobSpec, plan: PhysicalPlan) -> None:
    from tidegate.planner.compilation_report import predict_compilation
    from tidegate.planner.printing import convert_node_to_json

    echo_json(
        {
            "name": spec.name,
            "parallelism": spec.settings.parallelism,
            "chains": plan.chains,
            "operators": {name: operator.class_names for name, operator in plan.operators.items()},
            "compilation": predict_compilation(plan),
            "logical_plan": list(map(convert_node_to_json, plan.logical_plan.nodes)),
        }
    )


def _print_text(spec: JobSpec, plan: PhysicalPlan) -> None:
    from tidegate.planner.compilation_report import predict_compilation
    from tidegate.planner.printing import format_logical_plan, format_physical_plan

    chain_count, worker_count = (
        format_count(len(plan.chains), "chain"),
        format_count(spec.settings.parallelism, "worker"),
    )
    click.echo(f"Job {spec.name!r}: {chain_count} on {worker_count}.\n\nLogical plan, after optimization\n")
    for line in format_logical_plan(plan.logical_plan, show_properties=True):
        click.echo(f"  {line}")
    click.echo("\nPhysical plan")
    for line in format_physical_plan(plan, predict_compilation(plan)):
        click.echo(line)


COMMANDS = [explain]
