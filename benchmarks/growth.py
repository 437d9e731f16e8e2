"""Runs each operator and source at one and ten times its size, and exits with status 1 if one grows too much."""

import argparse
import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from typing import NamedTuple

from growth_cases import CASES, DISTRIBUTIONS, LARGE_RECORDS, Case, Input, MeasuringSink
from harness import create_work_directory, print_table

import tidegate as tg

STATE_MEMORY_MB = 64
MAX_MEMORY_MB = 2 * STATE_MEMORY_MB
MAX_TIME_RATIO = 13
MAX_REPETITIONS = 3  # A time breach is measured again, and the shortest time at each size counts.
LARGE_RECORD_COUNT = 25


class Result(NamedTuple):
    seconds: float  # In the worker, without start-up.
    memory_mb: float  # The worker's peak above its idle size.


def run_case(case: Case, distribution: str, record_count: int) -> Result:
    with create_work_directory() as directory:
        os.environ["TIDEGATE_HOME"] = str(directory / "home")
        job = tg.Job("growth", state_memory_mb=STATE_MEMORY_MB)
        stream = case.build_stream(Input(job, directory, distribution, record_count))
        stream.write(
            MeasuringSink(directory / "result.json", time.process_time if ARGUMENTS.cpu_time else time.perf_counter)
        )
        with redirect_stderr(io.StringIO()):  # The job's summary would interrupt the table.
            status = job.run()
        if status.restarts or not status.records_written:
            sys.exit(f"The job had {status.restarts} restarts, and wrote {status.records_written} records.")
        return Result(**json.loads((directory / "result.json").read_text()))


def measure_growth(case: Case, distribution: str, record_count: int) -> tuple[float, float, float]:
    """Return the seconds at `record_count` and at ten times that, and the peak memory of all runs."""
    small_results, large_results = [], []
    for _ in range(MAX_REPETITIONS):
        small_results.append(run_case(case, distribution, record_count))
        large_results.append(run_case(case, distribution, 10 * record_count))
        small_seconds, large_seconds = min(small_results).seconds, min(large_results).seconds
        if large_seconds <= MAX_TIME_RATIO * small_seconds:
            break
    return small_seconds, large_seconds, max(result.memory_mb for result in small_results + large_results)


def iter_table_rows(pattern: str, size_divisor: int, breaches: list[str]) -> Iterator[list[str]]:
    for name, case in CASES.items():
        for distribution in DISTRIBUTIONS:
            if not re.search(pattern, f"{name}, {distribution}") or distribution not in case.distributions:
                continue
            record_count = LARGE_RECORD_COUNT if distribution == LARGE_RECORDS else case.record_count
            record_count = max(2, record_count // size_divisor)
            small_seconds, large_seconds, memory_mb = measure_growth(case, distribution, record_count)
            ratio = large_seconds / small_seconds
            exceeded = ["time"] * (ratio > MAX_TIME_RATIO) + ["memory"] * (memory_mb > MAX_MEMORY_MB)
            breaches += (f"{name}, {distribution}: {limit}" for limit in exceeded)
            figures = f"{small_seconds:.2f} s", f"{large_seconds:.2f} s", f"{ratio:.1f}", f"{memory_mb:.0f} MB"
            yield [name, distribution, f"{record_count:,}", *figures, ", ".join(exceeded)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='run only the rows whose "case, input" matches this')
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine that is not idle")
    ARGUMENTS, breaches = parser.parse_args(), list[str]()
    header = ["Case", "Input", "Records", "Time", "At 10 times", "Ratio", "Memory above idle", "Breach"]
    print_table(header, iter_table_rows(ARGUMENTS.pattern, 20 if ARGUMENTS.quick else 1, breaches))
    if breaches:
        limits = f"The limits are a time ratio of {MAX_TIME_RATIO} and {MAX_MEMORY_MB} MB. Exceeded by:"
        sys.exit("\n".join([limits, *breaches]))
