"""Commands that run a user's script."""

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tidegate.cli.options import resolve_location
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.wire.messages import RestoreOptions


def script_command(function: Callable[..., None]) -> click.Command:
    """Create a command with a SCRIPT argument. All later arguments are passed to the script."""
    for decorate in (
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED),
        click.argument("script"),
        click.option(
            "--module", "-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`."
        ),
    ):
        function = decorate(function)
    return click.command(context_settings={"allow_interspersed_args": False})(function)


def _add_restore_options(function: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--parallelism", "-p", type=click.IntRange(min=1), help="Use this many workers."),
        click.option("--resume", is_flag=True, help="Resume from the last checkpoint, even if the job has changed."),
        click.option("--fresh", is_flag=True, help="Delete the output of earlier runs, and start a new run."),
        click.option(
            "--from", "savepoint", metavar="SAVEPOINT", callback=resolve_location, help="Start from a savepoint."
        ),
        click.option("--drop-state", metavar="STEP", multiple=True, help="Discard the saved state of a step."),
        click.option("--rewind", is_flag=True, help="Allow committed output to be written again."),
        click.option("--dry-run", is_flag=True, help="List the state that would be kept, migrated or refused."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@script_command
@_add_restore_options
def run(**options: Any) -> None:
    """Run a script's job on dedicated workers, as `python SCRIPT` does. Flags must precede SCRIPT."""
    _launch_script(**options)


@script_command
@click.option("--detach", "-d", is_flag=True, help="Return once the job is submitted.")
@click.option("--replace", is_flag=True, help="Stop the running job of this name, and resume from its state.")
@_add_restore_options
def submit(**options: Any) -> None:
    """Run a script's job on the cluster. The exit status is 0 if it finishes."""
    _launch_script(on_cluster=True, **options)


def _launch_script(script: str, arguments: tuple[str, ...], is_module: bool, **options: Any) -> None:
    from tidegate.cluster.launch import LaunchOptions  # Imports Polars, which the status commands do not need.

    restore_options = RestoreOptions(**{name: options.pop(name) for name in RestoreOptions.__struct_fields__})
    run_script(script, arguments, LaunchOptions(restore_options=restore_options, **options), is_module=is_module)


def run_script(script: str, arguments: tuple[str, ...], launch_options: Any, *, is_module: bool) -> None:
    """Run `script` as `__main__`. `launch_options` applies to its `job.run()` calls."""
    from tidegate.cluster.launch import current_launch_options

    current_launch_options.set(launch_options)
    if not is_module and not Path(script).is_file():
        raise click.BadParameter(f"File {script!r} does not exist. For a module, pass -m.", param_hint="SCRIPT")
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(script).absolute().parent))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        elif script.lower().endswith(".sql"):
            _run_sql_script(Path(script), arguments)
        else:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except TidegateError:
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise SystemExit(1) from None
    if not launch_options.job_count:
        raise TidegateError(f"{script} ran no job. Call job.run() in it.")


def _run_sql_script(path: Path, arguments: tuple[str, ...]) -> None:
    from tidegate.api.sql.script import build_script_job

    if arguments:
        raise TidegateError(f"A SQL script takes no arguments, but got {arguments[0]!r}. Flags must precede SCRIPT.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TidegateError(
            f"{path} is not UTF-8 text: {error.reason} at byte {error.start}. Save it as UTF-8."
        ) from None
    build_script_job(text, path.stem, str(path)).run()


COMMANDS = [run, submit]
