"""Measures the overhead of an open dashboard and a Prometheus scrape on a running job.

The same job runs on one cluster, alternately with and without polling. Polling sends the page's requests and one
scrape every second. Rendering is excluded, because the browser runs on the client's machine.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from bids import get_bid_directory
from harness import BENCHMARKS_DIRECTORY, build_environment, create_work_directory, parse_quick_flag, print_table

PATHS = ("api/cluster", "api/history?job=tumble", "metrics")


def run_cli(work_directory: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "tidegate.cli", *map(str, arguments)]
    result = subprocess.run(command, env=build_environment(work_directory), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


@contextmanager
def poll_endpoints(address: str, paths: tuple[str, ...]) -> Iterator[list[bytes]]:
    """Fetch `paths` every second until the context exits, and collect the response bodies."""
    (root, token), stop_event, responses = address.split("?token="), threading.Event(), []
    opener = build_opener(ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {token}")]

    def run_poll_loop() -> None:
        while not stop_event.wait(1):
            responses.extend(opener.open(root + path).read() for path in paths)

    (thread := threading.Thread(target=run_poll_loop)).start()
    try:
        yield responses
    finally:
        stop_event.set()
        thread.join()


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_job(work_directory: Path, cluster: dict, event_count: int, paths: tuple[str, ...]) -> tuple[float, float]:
    """Return the job's duration and the job manager's CPU time, in seconds."""
    data_directory, cpu_before = get_bid_directory(event_count), read_cpu_seconds(cluster["pid"])
    with poll_endpoints(cluster["dashboard"], paths) as responses:
        run_cli(
            work_directory,
            "submit",
            "--fresh",
            BENCHMARKS_DIRECTORY / "jobs" / "tumble.py",
            data_directory,
            work_directory / "out",
        )
    cpu_seconds = read_cpu_seconds(cluster["pid"]) - cpu_before
    job = json.loads(run_cli(work_directory, "status", "tumble", "--json"))
    if job["records_read"] != event_count or (
        paths and not any(b"tidegate_job_running{" in response for response in responses)
    ):
        sys.exit("The job did not read all of its input, or ended before the first scrape.")
    return job["updated"] - job["started"], cpu_seconds


def main() -> None:
    event_count, pair_count = (5_000_000, 1) if parse_quick_flag(__doc__) else (20_000_000, 12)
    runs: dict[tuple[str, ...], list[tuple[float, float]]] = {(): [], PATHS: []}
    with create_work_directory() as work_directory:
        run_cli(work_directory, "cluster", "start", "--workers", 2)
        try:
            cluster = json.loads(run_cli(work_directory, "cluster", "status", "--json"))
            measure_job(work_directory, cluster, event_count, ())  # Warm-up run.
            for pair in range(pair_count):
                for paths in sorted(runs, reverse=pair % 2 == 1):  # Alternate the order to avoid bias.
                    runs[paths].append(measure_job(work_directory, cluster, event_count, paths))
        finally:
            run_cli(work_directory, "cluster", "stop")
    baseline = statistics.median(seconds for seconds, _ in runs[()])
    rows = []
    for paths, measurements in runs.items():
        seconds, cpu = zip(*measurements)
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        name = "dashboard and scrape" if paths else "unwatched"
        rows.append((name, f"{median:.2f}", spread, f"{median / baseline - 1:+.1%}", f"{sum(cpu) / sum(seconds):.1%}"))
    print_table(
        (f"{event_count:,} bids, {pair_count} runs", "median s", "range", "cost", "job manager, share of a core"), rows
    )


if __name__ == "__main__":
    main()
