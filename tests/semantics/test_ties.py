"""The order of records with equal timestamps or watermarks follows from the data."""

from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest
from semantics.drivers import PartitionedSource, collect_inline, read_with_event_time

import tidegate as tg

each_batch_size = pytest.mark.parametrize("batch_size", [1, 2, None])
MICROS = [100, 900, 1000, 30_000_200, 30_000_700]


@each_batch_size
@pytest.mark.parametrize("key", ["key", lambda row: row.key], ids=["columnar", "general"])
@pytest.mark.parametrize(
    ("times", "unit"),
    [
        ([datetime.fromtimestamp(micros / 1e6, UTC) for micros in MICROS], None),
        ([f"2026-03-04 10:00:{micros / 1000 // 1000:02.0f}.{micros % 10**6:06}" for micros in MICROS], None),
        ([micros / 1e6 for micros in MICROS], "s"),
        ([Decimal(micros) / 10**6 for micros in MICROS], "s"),
        ([1, 2, 1_000_000, 2_000_001, 2_000_002], "ns"),
    ],
    ids=["datetime", "text", "float", "decimal", "nanoseconds"],
)
def test_first_and_last_use_time_below_a_millisecond(times, unit, key, batch_size):
    frame = pl.DataFrame({"key": "a", "time": times, "price": [5, 1, 3, 9, 2]})
    windows = tg.Job(batch_size=batch_size).read(frame, time="time", time_unit=unit).key_by(key)

    rows = collect_inline(windows.window(tg.Tumbling("1m")).aggregate(open=tg.First("price"), close=tg.Last("price")))

    assert [(row.open, row.close) for row in rows] == [(5, 2)]


@each_batch_size
def test_in_order_sorts_by_full_time_then_second_input_first(batch_size):
    job = tg.Job(batch_size=batch_size)
    first, second = (
        job.read([("key", micros, name) for micros in (700, 200)], time=1, time_unit="us") for name in ("1st", "2nd")
    )

    def forward_record(record, ctx):
        yield record[1:]

    rows = collect_inline(first.connect(second).key_by(0, 0).process(forward_record, forward_record, in_order=True))

    assert rows == [(200, "2nd"), (200, "1st"), (700, "2nd"), (700, "1st")]


@each_batch_size
def test_session_after_union_of_branches_sees_the_order_of_the_split(batch_size):
    stream = read_with_event_time(tg.Job(batch_size=batch_size), [(0, 50), (1, 38), (0, 45), (1, 41), (0, 36)])
    both = stream.filter(lambda record: record[0]).union(stream.filter(lambda record: not record[0]))

    rows = collect_inline(both.window_all(tg.Session("5ms")).drop_late_data().aggregate(n=tg.Count()))

    assert [tuple(row) for row in rows] == [(36, 55, 4)]  # Only 38 is late: 41 had not arrived.


@each_batch_size
def test_session_merges_window_results_that_are_exactly_the_gap_apart(batch_size):
    source = PartitionedSource([[("a", 5), ("a", 19), ("a", 40)], [("a", 5), ("a", 100)]])
    stream = read_with_event_time(tg.Job(batch_size=batch_size), source)
    counts = stream.window_all(tg.Tumbling("10ms")).aggregate(n=tg.Count())

    rows = collect_inline(counts.window_all(tg.Session("10ms")).aggregate(n=tg.Sum("n")))

    assert [row.n for row in rows] == [3, 1, 1]


@each_batch_size
def test_join_pair_has_the_higher_watermark_of_its_records(batch_size):
    job = tg.Job(batch_size=batch_size)
    left = read_with_event_time(job, [("a", 0), ("a", 1), ("a", 2), ("a", 9)]).key_by(0)
    right = read_with_event_time(job, [("a", 0), ("b", 10), ("a", 9)]).key_by(0)
    pairs = left.interval_join(right).between("0s", "0s").process(lambda left, right, ctx: [left])

    rows = collect_inline(pairs.window_all(tg.Tumbling("10ms")).drop_late_data().aggregate(n=tg.Count()))

    assert [row.n for row in rows] == [1]  # The pair at 9 is late, as its right record alone would be.
