"""Watermark behaviour with default options."""

import asyncio
import time
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
from semantics.drivers import OperatorDriver, PartitionedSource, collect_inline, read_with_event_time

import tidegate as tg

TEST_DIRECTORY = Path(__file__).parent
both_operators = pytest.mark.parametrize("key", ["key", lambda row: row.key], ids=["aggregating", "general"])


def make_table(*rows):
    return pl.DataFrame(rows, ["key", "ts"], orient="row")


class UnboundedSource(PartitionedSource):
    """Stays open after its last record until `should_end()` is true. Raises after 60 s."""

    bounded = gains_splits = False

    def __init__(self, parts, should_end):
        super().__init__(parts)
        self.should_end = should_end

    def open(self, split, position, context):
        reader, deadline = super().open(split, position, context), time.monotonic() + 60
        read = reader.read

        def read_or_wait(limit):
            if time.monotonic() > deadline:
                raise tg.DataError("Timed out after 60 s waiting for results while the input was open.")
            return read(limit) or (None if self.should_end() else tg.Chunk([]))

        reader.read = read_or_wait
        return reader


@pytest.mark.parametrize("key", ["origin", lambda row: row.origin], ids=["aggregating", "general"])
@pytest.mark.parametrize("max_delay", [None, "15h"])
def test_flights_per_new_york_day(key, max_delay):
    source = tg.CsvSource(TEST_DIRECTORY.parents[1] / "examples/nyc_flights.csv")
    flights = tg.Job(parallelism=2).read(source, time="sched_dep_epoch_s", time_unit="s", max_delay=max_delay)
    days = flights.key_by(key).window(tg.Tumbling("1d", tz="America/New_York"))
    delay = "dep_delay"

    rows = collect_inline(days.aggregate(n=tg.Count(), left=tg.Count(delay), total=tg.Sum(delay), worst=tg.Max(delay)))

    def parse_epoch_seconds(text):
        return datetime.fromisoformat(text).timestamp()

    expected = pl.read_csv(TEST_DIRECTORY / "nyc_flights_per_day.csv").drop("mean_delay", "hours").rows()
    assert sorted(map(tuple, rows)) == sorted(
        (at, parse_epoch_seconds(start), parse_epoch_seconds(end), *r) for at, start, end, *r in expected
    )
    assert {(row.window_end - row.window_start) / 3600 for row in rows} == {23, 24, 25}


@both_operators
def test_single_split_at_parallelism_4_fires_windows_of_inactive_key(key):
    job, fired = tg.Job(parallelism=4), []
    records = make_table(("quiet", 1), ("busy", 2), ("busy", 12), ("busy", 25))
    stream = read_with_event_time(job, UnboundedSource([records], lambda: len(fired) >= 3))
    counts = stream.key_by(key).window(tg.Tumbling("10ms")).aggregate(n=tg.Count())
    counts.filter(lambda row: fired.append((row.key, row.window_start))).print()

    job.run(inline=True)

    assert sorted(fired[:3]) == [("busy", 0), ("busy", 10), ("quiet", 0)]


@both_operators
@pytest.mark.parametrize("parallelism", [1, 2])
def test_two_sorted_files_for_the_same_day_give_no_late_record(key, parallelism, tmp_path):
    for name in "ab":
        lines = (f"{name},2026-03-04 {minute // 60:02}:{minute % 60:02}:00\n" for minute in range(1440))
        (tmp_path / f"{name}.csv").write_text("key,ts\n" + "".join(lines))
    stream = tg.Job(parallelism=parallelism, batch_size=200).read(tg.CsvSource(tmp_path), time="ts", max_delay="0s")

    rows = collect_inline(stream.key_by(key).window(tg.Tumbling("1h")).aggregate(n=tg.Count()))

    assert [row.n for row in rows] == [60] * 48


class BlockingSink(tg.Sink, tg.Writer):
    def __init__(self, seconds):
        self.seconds = seconds

    def open(self, context):
        return self

    def write(self, records):
        time.sleep(self.seconds)
        self.seconds = 0


def test_a_sink_blocked_for_ten_idle_timeouts_makes_no_record_late():
    job = tg.Job(parallelism=2, batch_size=10)
    splits = [make_table(*((name, ts) for ts in range(0, 2000, step))) for name, step in (("a", 1), ("b", 7), ("c", 3))]
    stream = read_with_event_time(job, UnboundedSource(splits, lambda: True), idle_after="50ms")
    stream.key_by("key").window(tg.Tumbling("20ms")).aggregate(n=tg.Count()).write(BlockingSink(0.5))

    status = job.run()

    assert (status.records_read, status.late_records) == (sum(map(len, splits)), 0)


@both_operators
@pytest.mark.parametrize("index", [0, 1, 30])
def test_timestamp_outlier_does_not_affect_other_windows(key, index):
    def collect_counts(rows):
        stream = tg.Job(batch_size=7).read(make_table(*rows), time="ts", max_delay="0s")
        return {
            tuple(row) for row in collect_inline(stream.key_by(key).window(tg.Tumbling("10m")).aggregate(n=tg.Count()))
        }

    rows = [("a", datetime(2026, 3, 4, 12, minute)) for minute in range(60)]
    outlier = ("a", datetime(2100, 1, 1), datetime(2100, 1, 1, 0, 10), 1)

    assert collect_counts([*rows[:index], outlier[:2], *rows[index:]]) == collect_counts(rows) | {outlier}


def test_state_and_timers_are_empty_after_million_distinct_keys_fire():
    driver = OperatorDriver(read_with_event_time(tg.Job(), []).key_by(0).window(tg.Tumbling("1s")).reduce(max))
    fired_count = 0
    for start in range(0, 1_000_000, 100_000):
        fired_count += len(
            driver.process_records([(n, n) for n in range(start, start + 100_000)], watermark=start + 99_999)
        )

    assert fired_count == 1_000_000
    assert driver.is_empty
    driver.restart_operator()
    assert driver.is_empty


async def delay_record(record):
    await asyncio.sleep(0.001)
    return record


SIDE = tg.SideOutput("side")
UPSTREAM_STEPS = {
    "async map": lambda stream: stream.map(delay_record),
    "process": lambda stream: stream.process(lambda record, ctx: [record]),
    "side output": lambda stream: stream.process(lambda record, ctx: ctx.output(SIDE, record)).get_side_output(SIDE),
    "flat_map": lambda stream: stream.flat_map(lambda record: [record]),
    "map_batches": lambda stream: stream.map_batches(lambda frame: frame),
}


@pytest.mark.parametrize("step", UPSTREAM_STEPS)
def test_assign_time_after_step_preserves_records_and_per_split_watermarks(step):
    splits = [make_table(*((name, ts) for ts in range(length))) for name, length in (("short", 10), ("long", 40))]
    stream = UPSTREAM_STEPS[step](tg.Job(batch_size=4).read(PartitionedSource(splits)))
    windows = stream.assign_time("ts", time_unit="ms", max_delay="0s").key_by("key").window(tg.Tumbling("10ms"))

    fired = collect_inline(windows.process(lambda key, ctx, records: [(key, len(records), ctx.input_ended)]))

    # Only the last window fires at the end of input, so the ended split does not limit the watermark.
    assert sorted(fired) == [*[("long", 10, False)] * 3, ("long", 10, True), ("short", 10, False)]
