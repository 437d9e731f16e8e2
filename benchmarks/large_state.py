"""Runs a job with 10 GB of keyed state under the default budget, and kills a worker once all of it is checkpointed.

The job writes 4,000 bytes for each of 2.5 million keys, then reads and rewrites each, both in random order.
It needs about 45 GB of free space in the temporary directory, which must be disk-backed.
"""

import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
from harness import BENCHMARKS_DIRECTORY, build_environment, create_work_directory, parse_quick_flag, print_table

from tidegate.cluster.job_queries import find_job
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire.status import CheckpointStatus, JobStatus

BLOB_SIZE = 4000
MEMORY_LIMIT_BYTES = 10**9


@dataclass
class JobObserver:
    """Externally observed job metrics. Each milestone is (time, records processed since the last start)."""

    key_count: int
    milestones: dict[str, tuple[float, int]] = field(default_factory=dict)
    checkpoints: dict[float, CheckpointStatus] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)
    peak_memory_bytes: int = 0

    def record_status(self, status: JobStatus) -> None:
        self.pids = {worker.pid for worker in status.workers}
        self.checkpoints |= {checkpoint.started: checkpoint for checkpoint in status.checkpoints}
        processed_count = status.steps["visit"].records_in if "visit" in status.steps else 0  # The source reads ahead.
        self.milestones["end"] = now = (time.perf_counter(), processed_count)
        if processed_count:
            self.milestones.setdefault("start", now)
        if processed_count >= self.key_count:
            self.milestones.setdefault("filled", now)
        checkpoint_bytes = max(
            (checkpoint.size for checkpoint in status.checkpoints if not checkpoint.failure), default=0
        )
        if (
            "killed" not in self.milestones
            and "filled" in self.milestones
            and checkpoint_bytes >= self.key_count * BLOB_SIZE
        ):
            os.kill(status.workers[0].pid, signal.SIGKILL)
            self.milestones["killed"] = now
        if status.restarts and status.state == "running":
            self.milestones.setdefault("resumed", (now[0], 0))

    def sample_worker_memory(self) -> None:
        for pid in self.pids:
            with suppress(OSError):
                if match := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    self.peak_memory_bytes = max(self.peak_memory_bytes, int(match[1]) * 1024)

    def format_rate(self, first: str, last: str) -> str:
        (start_time, start_count), (end_time, end_count) = self.milestones[first], self.milestones[last]
        return f"{(end_count - start_count) / (end_time - start_time):,.0f} records/s"


def run_job(key_count: int, work_directory: Path) -> JobObserver:
    observer, home = JobObserver(key_count), HomeDirectory(work_directory / "home")
    command = [
        sys.executable,
        BENCHMARKS_DIRECTORY / "jobs" / "large_state.py",
        str(key_count),
        work_directory / "blobs",
        work_directory / "out",
    ]
    with (
        (work_directory / "log").open("w") as log,
        subprocess.Popen(command, env=build_environment(work_directory), stderr=log) as job,
    ):
        try:
            while job.poll() is None:
                with suppress(TidegateError):  # The job has not started yet, or has just ended.
                    observer.record_status(find_job(home, "large_state"))
                for _ in range(10):
                    observer.sample_worker_memory()
                    time.sleep(0.02)
        finally:
            job.kill()
    observer.record_status(status := find_job(home, "large_state"))
    if job.returncode or status.restarts != 1:
        sys.exit(f"The job should finish after one restart:\n{(work_directory / 'log').read_text()[-4000:]}")
    return observer


def main() -> None:
    key_count = 300_000 if parse_quick_flag(__doc__) else 2_500_000
    with create_work_directory() as work_directory:
        if shutil.disk_usage(work_directory).free < 4.5 * key_count * BLOB_SIZE:
            sys.exit(f"Insufficient free space in {work_directory.parent}. Set TMPDIR to a directory on a larger disk.")
        (work_directory / "blobs").write_bytes(blobs := random.Random(0).randbytes(key_count + BLOB_SIZE))
        observer = run_job(key_count, work_directory)
        expected = [(key, 2, zlib.crc32(blobs[key : key + BLOB_SIZE])) for key in range(key_count)]
        if pl.read_csv(work_directory / "out" / "*.csv").sort("key").rows() != expected:
            sys.exit("The output does not match the expected checksums.")
    checkpoints = [checkpoint for checkpoint in observer.checkpoints.values() if not checkpoint.failure]
    seconds = [checkpoint.seconds for checkpoint in checkpoints]
    print_table(
        [f"{key_count * BLOB_SIZE / 1e9:g} GB of keyed state, {key_count:,} keys, 2 workers", "Result"],
        [
            ("Writing new keys", observer.format_rate("start", "filled")),
            ("Reading and rewriting keys at random", observer.format_rate("resumed", "end")),
            ("Checkpoint time, median and longest", f"{statistics.median(seconds):.1f} s, {max(seconds):.1f} s"),
            ("Written by a checkpoint, median", f"{statistics.median(c.new_size for c in checkpoints) / 1e6:.0f} MB"),
            (
                "From kill -9 to running again",
                f"{observer.milestones['resumed'][0] - observer.milestones['killed'][0]:.0f} s",
            ),
            ("A worker's own memory, at most", f"{observer.peak_memory_bytes / 1e6:.0f} MB"),
            ("Output", "exact"),
        ],
    )
    if observer.peak_memory_bytes >= MEMORY_LIMIT_BYTES:
        sys.exit("A worker used 1 GB of memory or more.")


if __name__ == "__main__":
    main()
