"""The command that prints the result of a SQL query over files."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import polars as pl


@click.command()
@click.argument("query")
@click.option("--time", "time_column", metavar="COLUMN", help="The event-time column, for windows and OVER.")
@click.option("--encoding", default="utf-8", help="Of the CSV and JSON files, such as cp1252.")
@click.option("--parallelism", "-p", type=click.IntRange(min=1), default=1, help="Use this many workers.")
def sql(query: str, time_column: str | None, encoding: str, parallelism: int) -> None:
    """Print the final table of a Flink SQL QUERY. Name a file as a table: SELECT * FROM 'trips.csv'."""
    from tidegate.api.job import Job  # These modules import Polars, which other commands do not need.
    from tidegate.api.sql.file_query import run_file_query

    job = Job("sql", parallelism=parallelism, checkpoint_every=None)
    click.echo("\n".join(_format_table(run_file_query(job, query, time_column, encoding, inline=parallelism == 1))))


def _format_table(table: pl.DataFrame) -> list[str]:
    from tidegate.runtime.values.to_python import series_to_list

    columns = []
    for column in table:
        cells = [_format_cell(value) for value in (column.name, *series_to_list(column))]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if column.dtype.is_numeric() else cell.ljust(width) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns)]


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "NULL"
        case Decimal():
            return f"{value:f}"
        case list():
            return f"[{', '.join(map(_format_value, value))}]"
        case dict():
            return "{" + ", ".join(f"{key}={_format_value(member)}" for key, member in value.items()) + "}"
    return str(value)


def _format_cell(value: Any) -> str:
    """Control characters are escaped, so that data cannot break a row or command the terminal."""
    text = _format_value(value)
    return text if text.isprintable() else repr(text)[1:-1]


COMMANDS = [sql]
