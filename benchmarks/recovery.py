"""Times recovery from SIGKILL and SIGSTOP, and measures a job under back-pressure from a slow sink.

Each job has two workers on a local cluster, with default timeouts. A recovery lasts from the signal until a record
has reached the sink on both workers of a new attempt.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from harness import BENCHMARKS_DIRECTORY, build_environment, create_work_directory, parse_quick_flag, print_table

from tidegate.cluster.client import create_cluster_client
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.messages import GetClusterStatus
from tidegate.runtime.wire.status import ClusterStatus, JobStatus

BLOB_SIZE = 4000
TARGET_PID_GETTERS: dict[str, Callable[[ClusterStatus], int]] = {
    "worker": lambda cluster: cluster.jobs[0].workers[0].pid,
    "task manager": lambda cluster: cluster.task_managers[0].pid,
    "job manager": lambda cluster: cluster.pid,
}


@dataclass
class RecoveryDriver:
    work_directory: Path
    slot_count: int
    fault_count: int = 0

    def run_cli(self, *arguments: object) -> None:
        command = [sys.executable, "-P", "-m", "tidegate.cli", *map(str, arguments)]
        if (
            result := subprocess.run(
                command, env=build_environment(self.work_directory), capture_output=True, text=True
            )
        ).returncode:
            sys.exit(result.stderr)

    def wait_for_status(self, condition: Callable[[JobStatus], object] = lambda job: True) -> ClusterStatus:
        """Return the cluster status once the job satisfies `condition` and every slot has a worker."""
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            with suppress(TidegateError), create_cluster_client(HomeDirectory(self.work_directory / "home")) as client:
                cluster = client.send_request(GetClusterStatus()).cluster
                for job in cluster.jobs:
                    if job.state == "failed" or job.restarts > self.fault_count:
                        sys.exit(f"Unexpected job failure: {job.error or job.failures[-1].message}")
                    if len(cluster.workers) == self.slot_count and condition(job):
                        return cluster
            time.sleep(0.1)
        sys.exit("Timed out after 300 s waiting for the job status.")

    def measure_recovery(self, role: str, fault_signal: signal.Signals, size: int) -> float:
        """Signal `role` once a checkpoint of this attempt has `size` bytes. Return the recovery time in seconds."""
        cluster = self.wait_for_status(
            lambda job: (job.last_checkpoint or 0) > (job.restored_from or 0) and job.checkpoints[-1].size >= size
        )
        old_markers, signal_time = set(self.work_directory.glob("first-record-*")), time.time()
        os.kill(TARGET_PID_GETTERS[role](cluster), fault_signal)
        self.fault_count += 1
        # Poll marker files, because status requests would add load to the cluster.
        while len(new_markers := set(self.work_directory.glob("first-record-*")) - old_markers) < 2:
            if time.time() > signal_time + 300:
                sys.exit(f"The job did not recover from {fault_signal.name} of its {role}.")
            time.sleep(0.05)
        return max(float(marker.readlink().name) for marker in new_markers) - signal_time

    def finish_job(self, read_output: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """End the input, and return the output. Exit unless it contains every number exactly once."""
        (self.work_directory / "end").touch()
        read_count = self.wait_for_status(lambda job: job.state == "finished").jobs[0].records_read
        rows, number = read_output().sort("number"), pl.col("number")
        if (
            len(rows) != read_count
            or not rows.select((number // 2 == pl.int_range(pl.len()).over(number % 2)).all()).item()
        ):
            sys.exit("Records were lost or duplicated.")
        return rows


@contextmanager
def start_job(*arguments: object, slot_count: int = 2) -> Iterator[RecoveryDriver]:
    with create_work_directory() as work_directory:
        driver = RecoveryDriver(work_directory, slot_count)
        driver.run_cli("cluster", "start", "--workers", slot_count)
        try:
            driver.run_cli(
                "submit", "--detach", BENCHMARKS_DIRECTORY / "jobs" / "recovery.py", work_directory, *arguments
            )
            yield driver
        finally:
            driver.run_cli("cluster", "stop")


def measure_recoveries(
    key_count: int, spare_count: int, *faults: tuple[str, signal.Signals, int]
) -> Iterator[list[object]]:
    size = key_count * BLOB_SIZE
    with start_job("state", key_count, slot_count=2 + spare_count) as driver:
        for role, fault_signal, repetitions in faults:
            seconds = [driver.measure_recovery(role, fault_signal, size) for _ in range(repetitions)]
            statistics_cells = [f"{statistic(seconds):.2f} s" for statistic in (statistics.median, max)]
            yield [
                f"{fault_signal.name} of a {role}",
                f"{size / 1e6:,g} MB",
                spare_count,
                repetitions,
                *statistics_cells,
            ]
        rows = driver.finish_job(lambda: pl.read_csv(driver.work_directory / "out" / "*.csv"))
        count_matches = pl.col("visits") == pl.int_range(1, pl.len() + 1).over(
            "key"
        )  # A key's numbers are in one split.
        if not rows.select((count_matches & pl.col("intact")).all()).item():
            sys.exit("State was lost or counted twice.")


def measure_all_recoveries(is_quick: bool) -> Iterator[list[object]]:
    worker_kill_count, fault_count = (2, 1) if is_quick else (7, 3)
    kill, freeze = signal.SIGKILL, signal.SIGSTOP
    managers = ("task manager", kill, fault_count), ("job manager", kill, fault_count)
    yield from measure_recoveries(
        100, 0, ("worker", kill, worker_kill_count), ("worker", freeze, fault_count), *managers
    )
    yield from measure_recoveries(100, 2, ("worker", kill, worker_kill_count))
    yield from measure_recoveries(10_000 if is_quick else 250_000, 0, ("worker", kill, fault_count))


def measure_slow_sink(route: str, seconds: int) -> list[object]:
    with start_job("slow", route) as driver:
        workers, memory, checkpoints = driver.wait_for_status(lambda job: job.records_written).workers, [], {}
        for _ in range(4):
            time.sleep(seconds / 4)
            memory.append(sum(read_resident_bytes(worker.pid) for worker in workers))
            checkpoints |= {item.started: item for item in driver.wait_for_status().jobs[0].checkpoints}
        if not checkpoints or any(item.failure for item in checkpoints.values()):
            sys.exit("Checkpoints did not complete under back-pressure from the slow sink.")
        driver.finish_job(
            lambda: pl.read_csv(driver.work_directory / "written-*", has_header=False, new_columns=["number"])
        )
    longest = max(item.seconds for item in checkpoints.values())
    return [route, *(f"{item / 1e6:.1f} MB" for item in memory), len(checkpoints), f"{longest:.2f} s"]


def read_resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    is_quick = parse_quick_flag(__doc__)
    print_table(
        ["Fault", "State", "Spare workers", "Times", "Median recovery", "Longest"], measure_all_recoveries(is_quick)
    )
    seconds = 8 if is_quick else 24
    memory_headers = [f"Workers' memory at {seconds * quarter // 4} s" for quarter in range(1, 5)]
    print_table(
        ["Endless source to a sink of 10 ms a record", *memory_headers, "Checkpoints", "Longest"],
        (measure_slow_sink(route, seconds) for route in ("chained", "keyed")),
    )


if __name__ == "__main__":
    main()
