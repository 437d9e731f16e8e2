"""Commands that control a running job, or delete an ended one."""

import click

from tidegate.cli.options import resolve_location
from tidegate.cluster.job_queries import connect_to_running_job, delete_job, find_job
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import CancelJob, Message, TriggerSavepoint
from tidegate.runtime.wire.status import TERMINAL_STATES

_job_argument = click.argument("job")
_directory_argument = click.argument("directory", required=False, callback=resolve_location)


@click.command()
@_job_argument
@_directory_argument
def savepoint(job: str, directory: str | None) -> None:
    """Take a savepoint of a job, and print its directory. The job keeps running."""
    click.echo(_send_request(job, TriggerSavepoint(job, directory)))


@click.command()
@_job_argument
@_directory_argument
@click.option("--drain", is_flag=True, help="End the input first, which fires every open window and finishes the job.")
def stop(job: str, directory: str | None, drain: bool) -> None:
    """Stop a job with a savepoint, and print its directory. No open window fires."""
    click.echo(_send_request(job, TriggerSavepoint(job, directory, "drain" if drain else "stop")))


@click.command()
@_job_argument
def cancel(job: str) -> None:
    """Cancel a job immediately. It keeps its last checkpoint, so running it again resumes it."""
    _send_request(job, CancelJob(job))
    click.echo(f"Job {job!r} is cancelled.")


@click.command()
@_job_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def delete(job: str, yes: bool) -> None:
    """Delete an ended job's checkpoints, logs and dead letters. Its output and savepoints stay."""
    status = find_job(home := HomeDirectory.from_environment(), job)
    if status.state not in TERMINAL_STATES:
        raise TidegateError(f"Job {job!r} is {status.state}. End it with `tidegate stop` or `tidegate cancel` first.")
    if not yes:
        click.confirm(
            f"Job {job!r} is {status.state}. Without its checkpoint, its next run reads all input again. "
            f"Delete its checkpoints, logs and {status.dead_letters:,} dead letters?",
            abort=True,
        )
    delete_job(home, status)
    click.echo(f"Job {job!r} is deleted.")


def _send_request(job: str, request: Message) -> str:
    with connect_to_running_job(HomeDirectory.from_environment(), job) as client:
        return client.send_request(request).text


COMMANDS = [savepoint, stop, cancel, delete]
