"""Watermarks of unbounded streams that have no new records."""

import time

import pytest
from semantics.drivers import read_with_event_time

import tidegate as tg
from tidegate.runtime.batch import WatermarkStatus
from tidegate.runtime.job_graph import Edge
from tidegate.runtime.time.idleness import StatusMerger
from tidegate.runtime.time.valve import WatermarkCombiner

HOUR = 3_600_000


class ScriptedSource(tg.Source):
    """Each split returns its records, and then `read_next(split)`. Raises after 60 s."""

    bounded = gains_splits = False

    def __init__(self, partitions, read_next):
        self.partitions, self.read_next = partitions, read_next

    def splits(self):
        return [str(index) for index in range(len(self.partitions))]

    def open(self, split, position, context):
        return ScriptedReader(list(self.partitions[int(split)]), lambda: self.read_next(int(split)))


class ScriptedReader(tg.Reader):
    def __init__(self, records, read_next):
        self.records, self.read_next, self.deadline = records, read_next, time.monotonic() + 60

    def read(self, limit):
        if time.monotonic() > self.deadline:
            raise tg.DataError("Timed out after 60 s waiting for results while the input was open.")
        return tg.Chunk([self.records.pop(0)]) if self.records else self.read_next()

    def position(self):
        return None


def count_twice(stream, results):
    """Count in two chained windows, and append each total and whether the input had ended to `results`."""
    counts = stream.key_by(0).window(tg.Tumbling("100ms")).aggregate(n=tg.Count())
    totals = counts.window_all(tg.Tumbling("100ms"))
    totals.apply(lambda key, window, rows: results.append(sum(row.n for row in rows))).print()


@pytest.mark.parametrize("parallelism", [1, 3])
@pytest.mark.parametrize("key_count", [1, 10])
def test_advance_when_idle_fires_the_last_chained_window(key_count, parallelism):
    job, totals = tg.Job(parallelism=parallelism), []
    partitions = [[(key, 1000 + key) for key in range(key_count)], []]
    source = ScriptedSource(partitions, lambda split: None if totals else tg.Chunk([]))
    count_twice(read_with_event_time(job, source, "50ms", advance_when_idle="20ms"), totals)

    status = job.run(inline=True)

    assert (totals, status.late_records) == ([key_count], 0)


@pytest.mark.parametrize("parallelism", [1, 2])
def test_watermark_does_not_advance_during_an_outage_of_one_split(parallelism):
    job, totals, outage_reads = tg.Job(parallelism=parallelism), [], iter(range(150))

    def read_next(split):
        if split == 0 or (remaining := next(outage_reads, None)) is None:
            return None if totals else tg.Chunk([])
        return tg.Chunk([("b", 1098)] if remaining == 149 else [], waiting=True)

    source = ScriptedSource([[("a", 1097), ("a", 1098)], [("b", 1097), ("b", 1098)]], read_next)
    count_twice(read_with_event_time(job, source, advance_when_idle="1ms", idle_after="1ms"), totals)

    assert (job.run(inline=True).late_records, totals) == (0, [5])


def test_split_is_not_idle_for_the_time_after_its_last_confirmation():
    job, totals, empty_reads, confirmation_time = tg.Job(), [], iter(range(30)), time.monotonic()

    def read_next(split):
        if split == 0 or (read_count := next(empty_reads, None)) is None:
            return None
        records = [("b", 1098)] if read_count == 29 else []
        return tg.Chunk(records, unconfirmed_seconds=time.monotonic() - confirmation_time)

    source = ScriptedSource([[("a", 1097), ("a", 2000)], [("b", 1097)]], read_next)
    count_twice(read_with_event_time(job, source, idle_after="1ms"), totals)

    assert (job.run(inline=True).late_records, totals) == (0, [3, 1])


@pytest.mark.parametrize("age", [0, 100 * HOUR])
def test_jump_that_agrees_with_the_wall_clock_advances_the_watermark(age):
    job, totals, now = tg.Job(), [], int(time.time()) * 1000 - age
    records = [("a", now - 9 * HOUR), ("a", now - 9 * HOUR + 1), ("a", now)]
    count_twice(
        read_with_event_time(job, ScriptedSource([records], lambda _: None if totals else tg.Chunk([]))), totals
    )

    job.run(inline=True)

    assert totals == [2, 1]


def create_merger(*edges):
    combiner = WatermarkCombiner()
    for _ in edges:
        combiner.add_input(watermark=100)
    return combiner, StatusMerger(combiner, edges)


def test_channels_of_a_shuffled_step_resume_together():
    combiner, merger = create_merger(Edge("window", "hash"), Edge("window", "hash"))
    for channel, is_idle in [(0, True), (1, True), (0, False)]:
        merger.apply_status(channel, WatermarkStatus(is_idle, is_shared=True), 100)

    assert combiner.valve.active_channels == {0, 1}


def test_only_time_in_which_every_input_is_idle_advances_the_watermark():
    _, merger = create_merger(Edge("advancing", "hash"), Edge("other", "hash"))
    statuses = [(0, 0), (0, 5000), (1, None), (0, 5050)]

    watermarks = [merger.apply_status(i, WatermarkStatus(True, caught_up_ms=ms), 100) for i, ms in statuses]

    assert watermarks == [100, 100, 100, 150]
