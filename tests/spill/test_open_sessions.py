"""Open sessions stay within the memory budget, and give the same results in memory, on disk and after a crash."""

import os
import random
from collections import Counter

import polars as pl
import pytest
from spill.test_same_results import create_columnar_window_step
from spill.test_window_growth import record_results

import tidegate as tg
from tidegate.connectors.discard import DiscardSink
from tidegate.runtime.windows.columnar import detached_values
from tidegate.runtime.windows.columnar.partials import PartialAggregator
from tidegate.state.memory_manager import MemoryManager
from tidegate.testing import crash_test

SEED_COUNT = int(os.environ.get("TIDEGATE_TEST_SEEDS", "4"))


def build_random_sessions(seed, **options):
    rng = random.Random(seed)
    key_count, delays = rng.choice([5, 40]), rng.choice([[0, 3], [0, 0, 0, 0, 3, 9, 60]])
    rows = [(rng.randrange(key_count), n - rng.choice(delays), rng.randrange(9)) for n in range(200)]
    job = tg.Job(batch_size=rng.choice([8, 25]), **options)
    frame = pl.DataFrame(rows, ["key", "ts", "n"], orient="row")
    records = job.read(frame, time="ts", time_unit="ms", max_delay=rng.choice(["0s", "5ms", "50ms", None]))
    assigner, lateness = tg.Session(rng.choice(["6ms", "40ms"])), rng.choice(["0s", "20ms"])
    return job, create_columnar_window_step(assigner, lateness)(records)


def set_budget_bytes(monkeypatch, budget):
    """A budget of a few sessions, unlike one of 0, leaves some in memory while others are on disk."""
    initialize = MemoryManager.__init__
    monkeypatch.setattr(MemoryManager, "__init__", lambda memory, *_: initialize(memory, budget))
    monkeypatch.setattr(detached_values, "_MIN_DETACHED_VALUES", 2)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_partly_spilled_sessions_give_the_same_results(monkeypatch, small_read_budget, seed):
    expected = Counter(build_random_sessions(seed)[1].collect(inline=True))
    set_budget_bytes(monkeypatch, random.Random(seed).choice([500, 2000, 5000]))

    assert Counter(build_random_sessions(seed)[1].collect(inline=True)) == expected


@pytest.mark.parametrize("seed", range(SEED_COUNT // 4))
def test_spilled_sessions_survive_crashes(monkeypatch, small_read_budget, seed):
    set_budget_bytes(monkeypatch, 1000)
    job, results = build_random_sessions(seed)
    results.write(DiscardSink())

    report = crash_test(job, seeds=[seed])

    assert report and report.restarts, report


def test_no_merge_has_all_open_sessions(monkeypatch, small_read_budget):
    merged = record_results(monkeypatch, PartialAggregator, "merge_partials")
    frame = pl.select(ts=pl.int_range(60_000)).with_columns(key=pl.col("ts") % 30_000)
    records = tg.Job(state_memory_mb=1, batch_size=2000).read(frame, time="ts", time_unit="ms", max_delay="0s")

    sessions = records.key_by("key").window(tg.Session("1h")).aggregate(n=tg.Count()).collect_frame(inline=True)

    assert sessions["n"].to_list() == [2] * 30_000 and sessions["window_end"].is_sorted()
    assert max(map(len, merged)) < 15_000
