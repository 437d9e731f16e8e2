"""Helpers that start and inspect Tidegate processes."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl

from tidegate.cluster.client import create_cluster_client
from tidegate.cluster.job_queries import find_job
from tidegate.cluster.local import stop_cluster
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import GetClusterStatus

ROOT = Path(__file__).parents[2]
TIDEGATE = [sys.executable, "-P", "-m", "tidegate.cli"]


def run_tidegate(*arguments, check=True, **options):
    """Run a `tidegate` command to completion."""
    return run_command([*TIDEGATE, *arguments], check=check, **options)


def run_python(*arguments, check=True, **options):
    return run_command([sys.executable, *arguments], check=check, **options)


def run_command(command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, **options)
    assert not (check and result.returncode), (
        f"{command} exited with {result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result


@contextmanager
def run_in_background(command, **options):
    """Run `command` until the `with` block exits. Read its output with `communicate()`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_script(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def wait_until(condition, description="the condition", timeout_seconds=120):
    """Poll `condition()` and return its first truthy value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}"
        time.sleep(0.02)
    return value


def wait_for_job(name, condition, timeout_seconds=120):
    """Return the status of job `name` once it satisfies `condition`. Embedded jobs are supported."""

    def poll_status():
        with suppress(TidegateError):
            status = find_job(HomeDirectory.from_environment(), name)
            if condition(status):
                return status
            assert status.state != "failed", status.error
        return None

    return wait_until(poll_status, f"job {name}", timeout_seconds)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    state = run_command(["ps", "-o", "stat=", "-p", pid], check=False).stdout.strip()
    return bool(state) and not state.startswith("Z")


def read_csvs(directory):
    """Return the committed rows in a CsvSink's output `directory`, sorted."""
    frames = [pl.read_csv(path, infer_schema_length=None) for path in Path(directory).glob("**/[!._]*.csv")]
    return sorted((row for frame in frames for row in frame.rows()), key=repr)


class Cluster:
    def __init__(self, home):
        self.home = HomeDirectory(home)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_cluster(self.home)

    def start(self, workers=2, *options):
        return run_tidegate("cluster", "start", "--workers", workers, *options)

    def get_status(self):
        with create_cluster_client(self.home) as client:
            return client.send_request(GetClusterStatus()).cluster
