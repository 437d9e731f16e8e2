"""Measures the latency from the record that closes a window to that window's results at a non-transactional sink."""

import sys

import numpy as np
from harness import BENCHMARKS_DIRECTORY, create_work_directory, measure_commands, parse_quick_flag, print_table

RATE = 100_000
DURATION_SECONDS = 4 if parse_quick_flag(__doc__) else 30


def measure_latencies(kind: str) -> list[str]:
    with create_work_directory() as work_directory:
        measure_commands(
            [sys.executable, BENCHMARKS_DIRECTORY / "jobs" / "live.py", kind, RATE, DURATION_SECONDS],
            work_directory=work_directory,
        )
        window_ends, latencies, counts = np.concatenate(
            [np.loadtxt(path) for path in work_directory.glob("results-*")]
        ).T
    if counts.sum() != RATE * DURATION_SECONDS:
        sys.exit(f"The windows contain {counts.sum():,.0f} records, expected {RATE * DURATION_SECONDS:,}.")
    # The first second is start-up, and the last windows are closed by the end of the input.
    steady_state = latencies[(window_ends > window_ends.min() + 1000) & (window_ends < window_ends.max() - 300)]
    return [kind, *(f"{latency:.0f} ms" for latency in np.percentile(steady_state, [50, 99, 100]))]


print_table([f"{RATE:,} records a second", "Median", "p99", "Longest"], map(measure_latencies, ["aggregate", "fold"]))
