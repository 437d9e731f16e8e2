"""Measures the relational operators on large state.

First, the time for a batch of 100 random updates with 100,000 and with 10 million rows in state, in one operator.
Then a join with 5 GB of state under the default memory budget, whose worker is killed once 80% of that is checkpointed.
It needs about 25 GB of free space in the temporary directory, which must be disk-backed.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from harness import BENCHMARKS_DIRECTORY, build_environment, create_work_directory, parse_quick_flag, print_table

import tidegate as tg
from tidegate.cluster.job_queries import find_job
from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory
from tidegate.state.memory_manager import MemoryManager

DEFAULT_BUDGET_BYTES = 512 << 20
PAYLOAD_BYTES = 1000


def create_operator(kind, directory):
    job = tg.Job()
    table = job.read(pl.DataFrame({"id": [0], "value": [0]})).upsert(key="id")
    results = {
        "upsert": table,
        "aggregate": table.key_by("id").aggregate(total=tg.Sum("value"), largest=tg.Max("value")),
        "join": table.join(table, on="id", how="left"),
    }
    results[kind].name("measured").print()
    memory = MemoryManager(DEFAULT_BUDGET_BYTES)
    subtask = SubtaskContext("job", "run", 0, 0, 1, directory, time.time, memory_manager=memory)
    return job._build_physical_plan().operators["measured"].factory(OperatorContext("measured", subtask, print))


def apply_rows(operator, ids, values, **fields):
    batch = replace(Batch(pl.DataFrame({"id": ids, "value": values}), keys=pl.DataFrame({"k0": ids})), **fields)
    return sum(map(len, [*operator.process_batch(batch), *operator.flush_buffers()]))


def measure_update_ms(kind, row_count, directory):
    """Return the median of 200 batches."""
    operator, rng, values = create_operator(kind, directory), np.random.default_rng(1), np.zeros(row_count, np.int64)
    for ids in np.array_split(np.arange(row_count), row_count // 100_000):
        for input_index in (1, 0) if kind == "join" else (0,):
            apply_rows(operator, ids, values[ids], input_index=input_index)
    durations = []
    for _ in range(200):
        ids = rng.choice(row_count, 100, replace=False)
        values[ids] += 1
        changes = {"ids": ids, "values": values[ids]}
        if kind != "upsert":
            new_values, weights = np.concatenate((values[ids] - 1, values[ids])), np.repeat([-1, 1], 100)
            changes = {"ids": np.tile(ids, 2), "values": new_values, "weights": weights}
        started = time.perf_counter()
        assert apply_rows(operator, **changes) == 200
        durations.append(time.perf_counter() - started)
    return 1000 * statistics.median(durations)


def iter_update_rows(row_count):
    for kind in ("upsert", "aggregate", "join"):
        with create_work_directory() as directory:
            os.environ["TIDEGATE_SPILL_DIR"] = str(directory)
            small, large = (measure_update_ms(kind, count, directory) for count in (100_000, row_count))
        yield kind, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"


def measure_large_join(row_count):
    peak_bytes, killed_bytes, restart_count, started = 0, 0, 0, time.perf_counter()
    with create_work_directory() as directory:
        environment = build_environment(directory)
        command = [sys.executable, BENCHMARKS_DIRECTORY / "jobs/large_join.py", str(row_count), str(PAYLOAD_BYTES)]
        home = HomeDirectory(Path(environment["TIDEGATE_HOME"]))
        with ExitStack() as stack:
            process = subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
            stack.callback(process.kill)
            while process.poll() is None:
                time.sleep(0.1)
                with suppress(TidegateError, OSError):
                    status = find_job(home, "large_join")
                    restart_count = status.restarts
                    for worker in status.workers:
                        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())
                        peak_bytes = max(peak_bytes, int(match[1]) * 1024 if match else 0)
                    saved_bytes = max((each.size for each in status.checkpoints if not each.failure), default=0)
                    if not killed_bytes and saved_bytes >= 0.8 * row_count * PAYLOAD_BYTES:
                        os.kill(status.workers[0].pid, signal.SIGKILL)
                        killed_bytes = saved_bytes
        [result] = pl.read_csv(directory / "result/*.csv").filter(op="insert").sort("matches").tail(1).to_dicts()
    assert process.returncode == 0 and restart_count == 1 and result["matches"] == result["intact"] == row_count
    seconds = time.perf_counter() - started
    return [f"{size / 1e9:.2f}" for size in (row_count * PAYLOAD_BYTES, killed_bytes, peak_bytes)] + [f"{seconds:.0f}"]


if __name__ == "__main__":
    is_quick = parse_quick_flag(__doc__)
    large_count = 300_000 if is_quick else 10_000_000
    print_table(["Operator", "ms at 100,000 rows", f"ms at {large_count:,}", "Ratio"], iter_update_rows(large_count))
    header = ["State, GB", "Checkpoint at the kill, GB", "Peak worker memory, GB", "Seconds"]
    print_table(header, [measure_large_join(500_000 if is_quick else 5_000_000)])
