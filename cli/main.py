"""The `tidegate` command: registers the subcommands, and prints a `TidegateError` without a traceback."""

from typing import Any

import click

from tidegate.api.tracebacks import format_error
from tidegate.cli import control, explain, inspection, processes, scripts, sql, status
from tidegate.runtime.errors import TidegateError


class _MainGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except TidegateError as error:
            click.echo(format_error(error), err=True)
            context.exit(1)
        except KeyboardInterrupt:
            context.exit(130)


@click.group(
    cls=_MainGroup,
    commands=[
        *scripts.COMMANDS,
        *sql.COMMANDS,
        *processes.COMMANDS,
        *status.COMMANDS,
        *inspection.COMMANDS,
        *explain.COMMANDS,
        *control.COMMANDS,
    ],
)
@click.version_option(package_name="tidegate")
def main() -> None:
    """Run and operate Tidegate jobs. Their state is stored under TIDEGATE_HOME."""
