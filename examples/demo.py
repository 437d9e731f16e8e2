"""Starts a cluster, submits flights.py, kills a worker while it runs, and checks the output against a batch query."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

EXAMPLES_DIRECTORY = Path(__file__).parent
TIDEGATE = [sys.executable, "-m", "tidegate.cli"]


def start_cli(*arguments):
    print(f"\n$ tidegate {' '.join(arguments)}", flush=True)
    return subprocess.Popen([*TIDEGATE, *arguments])


def get_status():
    result = subprocess.run([*TIDEGATE, "status", "flights", "--json"], capture_output=True)
    return json.loads(result.stdout or "{}")


def kill_worker_after_checkpoint(submit):
    while not (job := get_status()).get("last_checkpoint"):
        if submit.poll() is not None:
            sys.exit("The job ended before its first checkpoint.")
        time.sleep(0.1)
    pid = job["workers"][0]["pid"]
    clear_line = "\r\x1b[K" * sys.stdout.isatty()
    print(f"{clear_line}$ kill -9 {pid}   # a worker, with {job['records_read']:,} records read", flush=True)
    os.kill(pid, signal.SIGKILL)


def verify_output(output_directory):
    result = pl.read_csv(f"{output_directory}/*.csv").sort("window_start", "origin")
    expected = (
        pl.read_csv(EXAMPLES_DIRECTORY / "nyc_flights.csv", null_values="NA")
        .group_by("time_hour", "origin")
        .agg(flights=pl.len(), delay=pl.col("dep_delay").sum())
    )
    print(f"\n{result.head(3).write_csv()}...")
    print(f"{len(result):,} rows, {result['flights'].sum():,} flights, {result['delay'].sum():,} minutes of delay.")
    hour = pl.col("window_start").str.head(19), pl.col("time_hour").str.head(19)
    actual_rows, expected_rows = (
        sorted(f.select(h, "origin", "flights", "delay").rows()) for f, h in zip((result, expected), hour)
    )
    if actual_rows != expected_rows or not get_status()["restarts"]:
        sys.exit("That is NOT what a batch query gives after a restart.")
    print("That is what a batch query gives, with each row once.")


with tempfile.TemporaryDirectory() as directory:
    os.environ["TIDEGATE_HOME"] = f"{directory}/home"
    try:
        if start_cli("cluster", "start", "--workers", "2").wait():
            sys.exit(1)
        submit = start_cli("submit", os.path.relpath(EXAMPLES_DIRECTORY / "flights.py"), f"{directory}/out")
        kill_worker_after_checkpoint(submit)
        if submit.wait():
            sys.exit(1)
        verify_output(f"{directory}/out")
    finally:
        start_cli("cluster", "stop").wait()
