"""Commands that show the status and logs of jobs."""

import shutil
import sys
import textwrap
import time

import click
import msgspec

from tidegate.cli.options import as_json, echo_json, echo_line, echo_table
from tidegate.cluster.job_queries import find_job, list_jobs, read_log
from tidegate.runtime.durations import format_timestamp
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.status import JobStatus


@click.command()
@as_json
def jobs(as_json: bool) -> None:
    """List the jobs."""
    statuses = list_jobs(HomeDirectory.from_environment())
    if as_json:
        echo_json(statuses)
    else:
        rows = ((job.name, job.state, job.records_read, job.last_checkpoint or "-", job.restarts) for job in statuses)
        echo_table(("JOB", "STATE", "READ", "CHECKPOINT", "RESTARTS"), rows)


@click.command()
@click.argument("name", metavar="JOB")
@as_json
def status(name: str, as_json: bool) -> None:
    """Show a job's state, metrics and diagnostics."""
    job = find_job(HomeDirectory.from_environment(), name)
    if as_json:
        echo_json(job)
        return
    summary_rows = [
        ("state", job.state),
        ("records", f"{job.records_read:,} read, {job.records_written:,} written"),
        ("watermark", "none" if job.watermark is None else format_timestamp(job.watermark)),
        ("last checkpoint", job.last_checkpoint or "none"),
        ("restarts", job.restarts),
        ("workers", ", ".join(f"pid {worker.pid}" for worker in job.workers) or "none"),
        *([("counters", ", ".join(f"{name}={n:,}" for name, n in job.counters.items()))] if job.counters else []),
    ]
    echo_table(("job", job.name), summary_rows)
    if job.steps:
        click.echo()
        _echo_steps(job)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for explanation in job.explanations:
        text = textwrap.fill(explanation.text, width - 2, break_long_words=False, break_on_hyphens=False)
        bullet = click.style("!", fg="yellow", bold=True) if explanation.warning else "-"
        click.echo(f"\n{bullet} {text.replace('\n', '\n  ')}")
    if job.error:
        click.echo(f"\n{job.error}")


def _echo_steps(job: JobStatus) -> None:
    rows = [
        (name, step.records_in, step.records_out, f"{step.load:.0%}", f"{step.back_pressure:.0%}")
        for name, step in job.steps.items()
    ]
    columns = 5 if job.workers else 3
    echo_table(("STEP", "IN", "OUT", "LOAD", "BACK-PRESSURE")[:columns], (row[:columns] for row in rows))
    if job.restored_from:
        click.echo(f"IN and OUT count from checkpoint {job.restored_from}, where this attempt began.")


@click.command()
@click.argument("name", metavar="JOB")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@as_json
def logs(name: str, follow: bool, as_json: bool) -> None:
    """Print a job's log: its events, and on a cluster the output of its functions."""
    for line in read_log(HomeDirectory.from_environment(), name, keep_following=follow):
        if as_json:
            echo_line(msgspec.structs.asdict(line))
        elif line.stream == "event":
            click.echo(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(line.time))} {line.text}")
        else:
            click.echo(line.text, nl=False)


COMMANDS = [jobs, status, logs]
