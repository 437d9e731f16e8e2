"""Watermark alignment pauses a split that is ahead in event time. Checkpoints continue, and results are unchanged."""

from collections import Counter

import polars as pl
import pytest

import tidegate as tg
from tidegate.runtime.time import alignment

MAX_LEAD, CHUNK_SIZE, RECORD_COUNT = 2000, 100, 8000
read_counts, observations = Counter(), {}  # Inline workers share this module.


@pytest.fixture(autouse=True)
def small_max_lead(monkeypatch):
    monkeypatch.setattr(alignment, "_MAX_READ_AHEAD_RECORDS", MAX_LEAD)
    read_counts.clear()
    observations.clear()


class SkewedSource(tg.Source):
    """Each split has one record per millisecond. The split "slow" stalls until `can_resume()` returns True."""

    tabular, gains_splits = True, False

    def __init__(self, names, can_resume, *, bounded=True, waiting=True):
        self.names, self.can_resume, self.bounded, self.waiting = names, can_resume, bounded, waiting

    def splits(self):
        return self.names

    def describe(self):
        return str(self.names)

    def open(self, split, position, context):
        return SkewedReader(self, split)


class SkewedReader(tg.Reader):
    def __init__(self, source, name):
        self.source, self.name = source, name

    def read(self, limit):
        offset = read_counts[self.name]
        records = pl.select(key=pl.lit(0), ts=pl.int_range(offset, min(offset + CHUNK_SIZE, RECORD_COUNT)))
        if self.name == "slow" and offset == CHUNK_SIZE and not self.source.can_resume():
            return tg.Chunk(records.clear(), waiting=self.source.waiting)
        read_counts[self.name] += len(records)
        return tg.Chunk(records) if len(records) else None

    def position(self):
        return read_counts[self.name]

    def commit(self, position):
        if self.name == "fast":
            observations["commits"] = [*observations.get("commits", [])[-4:], position]


def is_fast_split_paused():
    """Return whether five consecutive checkpoints had the same position for "fast", at or past MAX_LEAD."""
    commits = observations.get("commits", [])
    if len(commits) == 5 and commits[0] == commits[-1] >= MAX_LEAD:
        observations.setdefault("paused at", commits[0])
    return "paused at" in observations


def is_fast_split_finished():
    return read_counts["fast"] == RECORD_COUNT


def collect_window_counts(sources, parallelism=1):
    job = tg.Job(parallelism=parallelism, checkpoint_every="20ms")
    first, *others = (job.read(source, time="ts", time_unit="ms", max_delay="0s") for source in sources)
    windows = (first.union(*others) if others else first).key_by("key").window(tg.Tumbling("1s"))
    return [row.n for row in windows.aggregate(n=tg.Count()).collect(inline=True)]


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize(
    ("names", "parallelism"),
    [([["slow", "fast"]], 1), ([["slow", "fast"]], 2), ([["slow"], ["fast"]], 1)],
    ids=["one subtask", "two subtasks", "two sources"],
)
def test_leading_split_pauses_for_lagging_split_with_pending_input(names, parallelism, bounded):
    counts = collect_window_counts(
        [SkewedSource(split_names, is_fast_split_paused, bounded=bounded) for split_names in names], parallelism
    )

    assert observations["paused at"] < RECORD_COUNT
    assert counts == [2000] * (RECORD_COUNT // 1000)


@pytest.mark.parametrize("bounded", [True, False])
def test_caught_up_split_does_not_pause_other_splits(bounded):
    counts = collect_window_counts(
        [SkewedSource(["slow", "fast"], is_fast_split_finished, bounded=bounded, waiting=False)]
    )

    assert sum(counts) == 2 * RECORD_COUNT


def test_unconnected_sources_are_not_aligned(tmp_path):
    job = tg.Job()
    for name in ("slow", "fast"):
        records = job.read(SkewedSource([name], is_fast_split_finished), time="ts", time_unit="ms", max_delay="0s")
        records.write(tg.CsvSink(tmp_path / name))

    assert job.run(inline=True).records_written == 2 * RECORD_COUNT
