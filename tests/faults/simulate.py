"""Runs simulator seeds: `python tests/faults/simulate.py FIRST [END]`. A seed determines the job and its faults."""

import functools
import json
import logging
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from msgspec.structs import replace

from faults.simulated_jobs import JOBS, Database, StrictSink, compile_job
from tidegate.cluster.simulation import FAULT_KINDS, SimulatedLatencies, draw_faults, simulate_job
from tidegate.runtime import pacing
from tidegate.taskmanager import worker

COUNTER_NAMES = ["records_read", "records_written", "late_records", "partly_late_records", "rejected_records"]
LATENCIES = SimulatedLatencies(message=0.0005, iteration=0.001, write=0.002)


def run_simulation(temp_directory, name, parallelism, files=False, spill=False, latencies=LATENCIES, **options):
    """Simulate job `name`. Return the outcome, and a Counter of its output records, dead letters and counters."""
    shutil.rmtree(directory := temp_directory / "run", ignore_errors=True)
    StrictSink.database = database = Database()
    job, program = compile_job(name, directory / "out" if files else None)
    settings = replace(job.settings, parallelism=parallelism, state_memory=0 if spill else job.settings.state_memory)
    outcome = simulate_job(
        replace(job, settings=settings), program, directory / "home", latencies=latencies, timeout=300, **options
    )
    status = outcome.status
    assert status.state == "finished", "\n".join([status.error, *outcome.injected_faults])
    actual = Counter(_read_lines(directory / "out", "*.txt")) if files else database.visible
    dead_letters = map(json.loads, _read_lines(Path(status.dead_letter_folder), "*.jsonl"))
    actual.update(f"dead letter {letter['reason']} {letter['record']}" for letter in dead_letters)
    actual.update({count: getattr(status, count) for count in COUNTER_NAMES})
    return outcome, actual


def _read_lines(directory, pattern):
    return [line for path in directory.glob(pattern) for line in path.read_text().splitlines()]


@functools.cache
def run_baseline(temp_directory, name, parallelism):
    return run_simulation(temp_directory, name, parallelism)


@contextmanager
def make_barriers_overdue(alignment_timeout, row_limit):
    """Scale the limits down to the size of the simulated jobs, so that barriers pass inside their firings."""
    with (
        patch.object(worker, "get_alignment_timeout", lambda _: alignment_timeout),
        patch.object(pacing, "_MAX_ROW_LIMIT", row_limit),
    ):
        yield


def check_seed(temp_directory, seed, names=tuple(JOBS), kinds=FAULT_KINDS):
    """Run `seed`, and compare its output with that of a fault-free run with parallelism 1."""
    rng = random.Random(seed)
    name, parallelism = names[seed % len(names)], rng.choice([1, 2, 2, 2, 3])
    files, spill = rng.random() < 0.2, rng.random() < 0.15
    faults = draw_faults(
        seed, run_baseline(temp_directory, name, parallelism)[0].injection_point_counts, rng.randint(2, 7), kinds
    )
    overdue_barriers = make_barriers_overdue(rng.choice([0, 0.003, 0.02]), rng.choice([1, 1, 3]))
    with overdue_barriers if rng.random() < 0.5 else nullcontext():
        outcome, actual = run_simulation(temp_directory, name, parallelism, files, spill, seed=seed, faults=faults)
    expected = run_baseline(temp_directory, name, 1)[1]
    report_lines = [f"Seed {seed}: {name!r} on {parallelism} workers", *outcome.injected_faults]
    assert actual == expected, "\n".join([*report_lines, f"lost: {expected - actual}", f"extra: {actual - expected}"])
    return outcome


def main(first, end=None):
    logging.disable()  # Job managers would log every injected fault.
    seeds, failed_seeds, fault_counts = range(first, end or first + 1), [], Counter()
    with tempfile.TemporaryDirectory() as temp_directory:
        for seed in seeds:
            try:
                faults = check_seed(Path(temp_directory), seed).injected_faults
            except Exception:
                failed_seeds.append(seed)
                print(f"Seed {seed} failed.\n{traceback.format_exc()}", flush=True)
                continue
            fault_counts.update(fault.split(": ")[1].split(",")[0] for fault in faults)
            if len(seeds) == 1:
                print(*faults, sep="\n")
            elif (seed + 1) % 500 == 0:
                print(f"Up to seed {seed}: {len(failed_seeds)} failed.", flush=True)
    print(f"{len(seeds):,} seeds, {fault_counts.total():,} faults: {dict(fault_counts.most_common())}")
    print(f"Failed: {failed_seeds or 'none'}")
    return bool(failed_seeds)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
