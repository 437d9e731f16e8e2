"""Commands that inspect a job's dead letters and checkpointed state."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import click
import msgspec

from tidegate.cli.options import as_json, echo_line, echo_table
from tidegate.cluster.job_queries import find_job, read_dead_letters
from tidegate.runtime.durations import format_timestamp
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.formatting import format_byte_size
from tidegate.runtime.home import HomeDirectory

_DEFAULT_LIMIT = 20
_job_argument = click.argument("name", metavar="JOB")
_limit_option = click.option(
    "--limit",
    type=click.IntRange(min=0),
    help=f"The maximum number of entries, or 0 for all.  [default: {_DEFAULT_LIMIT}, or all with --json]",
)


@click.command("dead-letters")
@_job_argument
@_limit_option
@as_json
def dead_letters(name: str, limit: int | None, as_json: bool) -> None:
    """Print the late and rejected records of a job's latest run."""
    job, last_header = find_job(HomeDirectory.from_environment(), name), None
    for dead_letter in _limit_items(read_dead_letters(job), limit, as_json):
        if as_json:
            echo_line({**dead_letter, "record": msgspec.Raw(dead_letter["record"])})
            continue
        if last_header != (last_header := (dead_letter["reason"], dead_letter["step"], dead_letter["detail"])):
            click.echo(
                f"{dead_letter['reason']} at {dead_letter['step']!r}:\n{textwrap.indent(dead_letter['detail'], '  ')}"
            )
        click.echo(f"    {dead_letter['record']}")
    if not last_header and not as_json:
        hint = f"{job.dead_letters:,} are not committed yet, or are in {job.dead_letter_folder} on another host."
        click.echo(f"Job {name!r} has no dead letters{f' here. {hint}' if job.dead_letters else '.'}", err=True)


@click.command()
@_job_argument
@click.argument("step", required=False)
@click.option("--key", help="Show only this key, or split. Write a key of several fields as JSON: '[1, \"a\"]'.")
@_limit_option
@as_json
def state(name: str, step: str | None, key: str | None, limit: int | None, as_json: bool) -> None:
    """Print a step's state in the last checkpoint. With no STEP, list the steps that have state."""
    from tidegate.cluster.state_reader import iter_state_entries, list_stateful_steps  # Imports Polars.

    job = find_job(HomeDirectory.from_environment(), name)
    if step is None:
        if key is not None:
            raise click.UsageError("--key needs a STEP.")
        steps = list_stateful_steps(job)
        if as_json:
            for each in steps:
                echo_line(each)
        else:
            rows = (
                (s.step, format_byte_size(s.size), "-" if s.watermark is None else format_timestamp(s.watermark))
                for s in steps
            )
            echo_table(("STEP", "SIZE", "WATERMARK"), rows)
        return
    requested_keys, has_entries = _parse_key_candidates(key) if key is not None else None, False
    for entry_key, value in _limit_items(
        (e for e in iter_state_entries(job, step) if not requested_keys or e[0] in requested_keys), limit, as_json
    ):
        has_entries = True
        if as_json:
            echo_line({"key": entry_key, "state": value})
        else:
            fields = ", ".join(f"{field_name}={_format_json(each)}" for field_name, each in value.items())
            click.echo(f"{_format_json(entry_key)}: {fields}")
    if not has_entries and requested_keys:
        raise TidegateError(f"Step {step!r} has no state for the key {key}.")
    if not has_entries:
        click.echo(f"Step {step!r} has no state.", err=True)


def _parse_key_candidates(key: str) -> list[Any]:
    """Return the values that `key` can denote: the string itself and, if it is valid JSON, the decoded value."""
    with suppress(msgspec.DecodeError):
        return [key, msgspec.json.decode(key)]
    return [key]


def _format_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _limit_items[T](items: Iterable[T], limit: int | None, as_json: bool) -> Iterator[T]:
    limit = (0 if as_json else _DEFAULT_LIMIT) if limit is None else limit
    for count, item in enumerate(items):
        if count == limit > 0:
            click.echo("There are more. To see all, add --limit 0.", err=True)
            return
        yield item


COMMANDS = [dead_letters, state]
