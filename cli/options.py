"""Options and output that several commands share."""

import os
from collections.abc import Iterable, Sequence

import click
import msgspec

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def resolve_location(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    """Make a local path absolute, because a process with another working directory will open it."""
    return value if value is None or "://" in value else os.path.abspath(value)


def echo_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def echo_line(value: object) -> None:
    """Print `value` as one line of JSON Lines."""
    click.echo(msgspec.json.encode(value))


def echo_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
