"""Times each job of jobs/functions.py and jobs/held_out_functions.py against a baseline, and compares their output."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import polars as pl
from bids import get_bid_directory
from engines import write_edited_job
from features import get_single_bid_file
from harness import create_work_directory, measure_commands, print_table
from jobs import functions, held_out_functions

WORKLOAD_BY_CASE = dict.fromkeys(functions.CASES, "functions")
WORKLOAD_BY_CASE |= dict.fromkeys(held_out_functions.CASES, "held_out_functions")
MAX_SINGLE_FILE_EVENT_COUNT = 400_000


class Run(NamedTuple):
    seconds: float
    output_digest: tuple[int, int]  # The number of rows, and a sum of their hashes.


def run_job(case: str, data_directory: Path, python: Path | None = None, *, is_compiled: bool = True) -> Run:
    with create_work_directory() as work_directory:
        edits = {} if is_compiled else {"parallelism=2": "parallelism=2, compile=False"}
        script = write_edited_job(WORKLOAD_BY_CASE[case], work_directory, edits)
        command = [python or sys.executable, script, case, data_directory, work_directory / "out"]
        seconds = measure_commands(command, work_directory=work_directory).seconds
        files = sorted((work_directory / "out").glob("[!._]*"))
        if not files:
            return Run(seconds, (0, 0))
        rows = pl.scan_csv(files, infer_schema=False)
        return Run(seconds, rows.select(pl.len(), pl.struct(pl.all()).hash().sum().alias("hash")).collect().row(0))


def compare_runs(case: str, data_directory: Path, baseline_python: Path | None) -> tuple[float, float, bool]:
    """Return the seconds of the job and of its baseline, and whether they have the same rows."""
    run = run_job(case, data_directory)
    baseline = run_job(case, data_directory, baseline_python, is_compiled=baseline_python is not None)
    return run.seconds, baseline.seconds, run.output_digest == baseline.output_digest


def iter_table_rows(cases: list[str], event_count: int, baseline_python: Path | None) -> Iterator[list[str]]:
    ratios = []
    for case in cases:
        seconds, baseline_seconds, is_equal = compare_runs(case, get_bid_directory(event_count), baseline_python)
        # A job's output can depend on how the files interleave. One file has only one order.
        single_file_event_count = min(event_count, MAX_SINGLE_FILE_EVENT_COUNT)
        if not is_equal and not compare_runs(case, get_single_bid_file(single_file_event_count), baseline_python)[2]:
            sys.exit(
                f"The output of {case} differs from the baseline's on one file of {single_file_event_count} events."
            )
        ratios.append(baseline_seconds / seconds)
        output = "equal" if is_equal else "equal on one file"
        yield [case, f"{seconds:.2f} s", f"{baseline_seconds:.2f} s", f"{ratios[-1]:.1f}x", output]
    yield ["Geometric mean", "", "", f"{geometric_mean(ratios):.1f}x", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=WORKLOAD_BY_CASE, metavar="JOB", help="by default, all jobs")
    parser.add_argument("--events", type=int, default=5_000_000, help="the size of the input")
    parser.add_argument("--quick", action="store_const", const=100_000, dest="events", help="run a smoke test")
    parser.add_argument(
        "--baseline",
        type=lambda path: Path(path).absolute(),
        metavar="PYTHON",
        help="an interpreter that has another version of Tidegate; by default, this one with compile=False",
    )
    options = parser.parse_args()
    rows = iter_table_rows(options.cases or list(WORKLOAD_BY_CASE), options.events, options.baseline)
    print_table(["Job", "Compiled", "Baseline", "Ratio", "Output"], rows)
