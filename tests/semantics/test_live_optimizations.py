"""Pre-aggregation and column pruning on an unbounded source, whose splits become idle and then resume."""

import itertools
import random
import time
from collections import Counter

import polars as pl
import pytest

import tidegate as tg
from tidegate.runtime.windows.columnar.pre_aggregate import PreAggregateOperator

LATE = tg.SideOutput("late")
TIMEOUT_SECONDS = 60


class PruningSource(tg.Source):
    """Each split runs a generator. It yields a list of timestamps for a chunk, or None while it is caught up."""

    bounded, gains_splits, tabular = False, False, True

    def __init__(self, scripts, on_pruned):
        self.scripts, self.on_pruned = scripts, on_pruned

    def splits(self):
        return [str(index) for index in range(len(self.scripts))]

    def open(self, split, position, context):
        return PruningReader(self, self.scripts[int(split)](), context)


class PruningReader(tg.Reader):
    def __init__(self, source, script, context):
        self.source, self.script, self.context = source, script, context
        self.deadline = time.monotonic() + TIMEOUT_SECONDS

    def read(self, limit):
        if time.monotonic() > self.deadline:
            raise tg.DataError(f"Timed out after {TIMEOUT_SECONDS} s.")
        if (timestamps := next(self.script, "end")) == "end":
            return None
        if not timestamps:
            return tg.Chunk(pl.DataFrame(), waiting=timestamps is not None)
        frame = pl.DataFrame([{"ts": ts, "key": ts % 3, "id": f"id {ts}"} for ts in timestamps])
        if self.context.columns is None:
            return tg.Chunk(frame)
        self.source.on_pruned(frame["id"])
        return tg.Chunk(frame.drop("id"), whole=lambda: frame)

    def position(self):
        return None


def run_windows(scripts, results, late_rows, *, parallelism, is_rebalanced=False):
    """Append the results and the late records as they appear. Return the ids that were pruned, and the row count."""
    job, pruned_ids = tg.Job(parallelism=parallelism), set()
    source = PruningSource(scripts, lambda ids: pruned_ids.update(ids))
    events = job.read(source, time="ts", time_unit="ms", max_delay="0ms", idle_after="1ms")
    events = events.rebalance() if is_rebalanced else events
    counts = events.key_by("key").window(tg.Tumbling("10ms")).side_output_late_data(LATE).aggregate(n=tg.Count())
    counts.map(lambda row: results.append(row)).filter(lambda _: False).print()
    counts.get_side_output(LATE).map(lambda row: late_rows.append(row)).filter(lambda _: False).print()
    return pruned_ids, job.run(inline=True).records_read


@pytest.mark.parametrize(("parallelism", "is_rebalanced"), [(1, False), (2, False), (2, True)])
def test_resumed_split_bypasses_the_optimizations_until_it_has_caught_up(parallelism, is_rebalanced, monkeypatch):
    results, late_rows, merged_timestamps = [], [], set()
    flush_buffers = PreAggregateOperator.flush_buffers

    def record_and_flush(self):
        merged_timestamps.update(ts for batch in self._buffered_batches if len(batch) for ts in batch.timestamps)
        return flush_buffers(self)

    monkeypatch.setattr(PreAggregateOperator, "flush_buffers", record_and_flush)

    def read_active_split():
        yield [100, 101, 200, 201]
        while max(merged_timestamps, default=0) < 300:
            yield []

    def read_resumed_split():
        yield [1]
        while not any(row.window_start == 100 for row in results):
            yield None
        yield [50, 51]  # Ahead of this split's watermark, but behind that of the windows.
        yield [60]
        for timestamp in itertools.takewhile(lambda _: max(merged_timestamps) < 300, itertools.count(300)):
            yield [timestamp]

    scripts = [read_active_split, read_resumed_split]
    pruned_ids, count = run_windows(scripts, results, late_rows, parallelism=parallelism, is_rebalanced=is_rebalanced)

    assert sorted(row.ts for row in late_rows) == [50, 51, 60] and all("id" in row for row in late_rows)
    assert sum(row.n for row in results) == count - 3 and pruned_ids


@pytest.mark.parametrize("seed", range(6))
def test_random_idleness_loses_no_record_and_fires_no_window_twice(seed):
    rng, results, late_rows = random.Random(seed), [], []

    def read_split():
        timestamp = 0
        for _ in range(8):
            yield [timestamp := timestamp + rng.choice([1, 1, 5, 40]) for _ in range(rng.randint(1, 6))]
            resume_time = time.monotonic() + rng.choice([0, 0.01, 0.12])
            while time.monotonic() < resume_time:
                yield None

    _, count = run_windows([read_split] * 4, results, late_rows, parallelism=2 + seed % 2, is_rebalanced=seed >= 3)

    assert sum(row.n for row in results) + len(late_rows) == count and all("id" in row for row in late_rows)
    assert max(Counter((row.key, row.window_start) for row in results).values()) == 1
