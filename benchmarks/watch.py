"""Measures how long new records take to appear from a watched directory that has thousands of files."""

import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import BENCHMARKS_DIRECTORY, build_environment, create_work_directory, parse_quick_flag, print_table

FILE_COUNT, SAMPLE_COUNT = (200, 2) if parse_quick_flag(__doc__) else (5000, 6)
TIMEOUT_SECONDS = 300


class OutputReader:
    """Collects the lines of the files that match `pattern`, and reads only what is new."""

    def __init__(self, directory: Path, pattern: str) -> None:
        self._directory, self._pattern = directory, pattern
        self._sizes: dict[Path, int] = {}
        self._lines: set[str] = set()

    def wait_for_lines(self, expected: set[str]) -> float:
        """Return the time at which all `expected` lines have appeared."""
        deadline = time.perf_counter() + TIMEOUT_SECONDS
        while not expected <= self._lines:
            if time.perf_counter() > deadline:
                sys.exit(f"{len(expected - self._lines)} records did not appear within {TIMEOUT_SECONDS} s.")
            time.sleep(0.01)
            for path in self._directory.glob(self._pattern):
                if (size := path.stat().st_size) != self._sizes.get(path):
                    self._sizes[path] = size
                    self._lines.update(path.read_text().splitlines())
        return time.perf_counter()


def append_record(path: Path, record_id: str) -> None:
    with path.open("a") as file:
        file.write(f"{'' if file.tell() else 'id,ts\n'}{record_id},{time.time_ns() // 10**6}\n")


def measure_delays(input_directory: Path, readers: list[OutputReader]) -> Iterator[list[str]]:
    rng = random.Random(0)
    for label, prefix in ("a new file", "new"), ("a line added to an old file", "old"):
        delays = []
        for index in range(SAMPLE_COUNT):
            time.sleep(rng.random())  # Otherwise each record would arrive at the same phase of the job's timers.
            start = time.perf_counter()
            append_record(input_directory / f"{prefix}-{index}.csv", record_id := f"added-{prefix}-{index}")
            delays.append([reader.wait_for_lines({record_id}) - start for reader in readers])
        yield [label, *(f"{statistics.median(each):.1f} s, {max(each):.1f} s" for each in zip(*delays))]


with create_work_directory() as work_directory, open(work_directory / "stdout", "w") as stdout:
    (input_directory := work_directory / "in").mkdir()
    for name in (old_names := {f"old-{index}" for index in range(FILE_COUNT)}):
        append_record(input_directory / f"{name}.csv", name)
    readers = [OutputReader(work_directory, "stdout"), OutputReader(work_directory, "out/*.txt")]
    command = [sys.executable, BENCHMARKS_DIRECTORY / "jobs" / "watched.py", "in", "out"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=work_directory, env=build_environment(work_directory), stdout=stdout) as job:
        try:
            print(f"Read {FILE_COUNT:,} files in {readers[1].wait_for_lines(old_names) - start_time:.1f} s.\n")
            header = [f"Among {FILE_COUNT:,} files", "Printed: median, longest", "Committed: median, longest"]
            print_table(header, measure_delays(input_directory, readers))
        finally:
            job.send_signal(signal.SIGINT)
