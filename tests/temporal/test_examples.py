"""Late records, precise times, unusual values and invalid arguments of the temporal operators."""

from datetime import datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from semantics.drivers import PartitionedSource

import tidegate as tg
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.testing import crash_test

LATE = tg.SideOutput("late")
WINDOW = tg.Tumbling("10ms")


def read_rows(job, rows, **options):
    return job.read(rows, time="ts", time_unit="ms", **options)


def collect_rows(stream, *columns):
    return stream.select(*columns).collect_frame(inline=True).rows()


@pytest.mark.parametrize(
    "query",
    [
        lambda left, _: left.key_by("key").rolling("5ms", late=LATE).aggregate(n=tg.Count()),
        lambda left, _: left.key_by("key").deduplicate(late=LATE),
        lambda left, _: left.top(1, by="ts", window=WINDOW, late=LATE),
        lambda left, right: left.join_asof(right, "key", late=LATE),
        lambda left, right: left.join(right, "key", between=("0s", "1s"), late=LATE),
        lambda left, right: left.join(right, "key", window=WINDOW, late=LATE),
    ],
)
def test_late_record_goes_to_the_side_output(query):
    job = tg.Job()
    left = read_rows(job, [{"key": 1, "ts": ts} for ts in (1, 30, 2, 30)], max_delay="0s")
    result = query(left, read_rows(job, [{"key": 1, "ts": 0}]))
    assert result.get_side_output(LATE).collect(inline=True) == [{"key": 1, "ts": 2}]


def test_results_are_on_time_for_a_later_window():
    job = tg.Job(parallelism=2, batch_size=7)
    left, right = (
        read_rows(job, [{"key": n % 3, "ts": n} for n in times], max_delay="0s") for times in (range(60), [4])
    )
    joined = left.join(right, "key", how="left", between=("0ms", "10ms"))
    counts = joined.key_by("key").rolling(rows=2).aggregate(n=tg.Count()).window_all(WINDOW).aggregate(rows=tg.Count())
    assert sum(row.rows for row in counts.collect(inline=True)) == 60


def test_times_are_compared_below_a_millisecond():
    job = tg.Job()

    def read_times(*micros):
        times = [datetime(2026, 1, 1) + timedelta(microseconds=n) for n in micros]
        return job.read(pl.DataFrame({"ts": times, "key": 1, "micros": micros}), time="ts")

    left, right = read_times(1400, 200, 1100), read_times(100, 1200)
    assert collect_rows(left.join_asof(right), "micros_right") == [(100,), (100,), (1200,)]
    counts = left.key_by("key").rolling("1ms").aggregate(n=tg.Count())
    assert collect_rows(counts, "micros", "n") == [(200, 1), (1100, 2), (1400, 2)]
    pairs = left.join(right, "key", between=("0ms", "1ms"))
    assert sorted(collect_rows(pairs, "micros", "micros_right")) == [(200, 1200), (1100, 1200)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**62, 2**62, 2**62], [2**62, 2**63, 2**63]),
        ([1e300, 1.0, 2.0], [1e300, 1e300, 3.0]),
        ([float("inf"), float("nan"), 2.0], [float("inf"), float("inf"), 2.0]),
        ([Decimal("0.1"), None, Decimal("0.2")], [Decimal("0.1"), Decimal("0.1"), Decimal("0.2")]),
        ([timedelta(1), timedelta(2), None], [timedelta(1), timedelta(3), timedelta(2)]),
        ([None, 1, 0.5], [0, 1, 1.5]),
    ],
)
@pytest.mark.parametrize("batch_size", [1, None])
def test_rolling_sum_is_exact_in_arrival_order(values, expected, batch_size):
    keyed = tg.Job(batch_size=batch_size).read([{"key": "a", "value": value} for value in values]).key_by("key")
    assert [
        row.total for row in keyed.rolling(rows=2).aggregate(total=tg.Sum("value")).collect(inline=True)
    ] == expected


def test_failing_field_sends_only_its_record_to_dead_letters():
    records = read_rows(tg.Job(on_error="dead_letters"), [{"key": 1, "ts": n} for n in (2, 0, 1)])
    totals = records.key_by("key").rolling().aggregate(total=tg.Sum(lambda record: 10 // record.get("ts")))
    assert collect_rows(totals, "ts", "total") == [(1, 10), (2, 15)]


def test_asof_join_follows_a_change_source():
    class ChangeSource(PartitionedSource):
        upsert_key = ("key",)

    changes = pl.DataFrame(
        [(1, 10, "long", False, []), (1, 20, None, False, ["text"]), (1, 30, None, True, [])],
        ["key", "ts", "text", DELETED_COLUMN, UNCHANGED_COLUMN],
        orient="row",
    )
    job = tg.Job()
    events = read_rows(job, [{"key": 1, "ts": ts} for ts in (5, 15, 25, 35)])
    joined = events.join_asof(read_rows(job, ChangeSource([changes])), "key", how="left")
    assert collect_rows(joined, "ts_right", "text") == [(None, None), (10, "long"), (20, "long"), (None, None)]


def test_outer_join_with_an_empty_input_has_its_columns():
    job = tg.Job()
    left = read_rows(job, [{"key": 1, "ts": 1}])
    right = read_rows(job, [{"key": 1, "ts": 1}]).flat_map(lambda record: [])
    for joined in (left.join_asof(right, "key", how="left"), left.join(right, "key", how="left", window=WINDOW)):
        assert collect_rows(joined, "key", "rate") == [(1, None)]


def test_top_n_replaces_a_corrected_window():
    rows = [{"key": key, "ts": ts} for key, ts in [("a", 1), ("b", 2), ("b", 3), ("c", 50), ("a", 4), ("a", 5)]]
    windows = read_rows(tg.Job(batch_size=1), rows, max_delay="0s").key_by("key").window(WINDOW)
    top = windows.allowed_lateness("1s").aggregate(n=tg.Count()).key_by("window_start").top(1, by="n")
    assert sorted(collect_rows(top, "key", "n")) == [("a", 3), ("c", 1)]


def test_function_joins_of_tables_survive_crashes():
    job = tg.Job("joins", parallelism=2)
    frame = pl.DataFrame({"key": [n % 7 for n in range(60)], "ts": range(60)})
    left, right = (read_rows(job, frame, max_delay="0s") for _ in range(2))
    left.join(right).where("key").equal_to("key").window(WINDOW).apply(lambda a, b: (a.ts, b.ts)).print()
    pairs = left.key_by("key").interval_join(right.key_by("key")).between("0s", "8ms")
    pairs.process(lambda a, b, ctx: [(a.ts, b.ts)]).print()
    report = crash_test(job, seeds=[1])
    assert report and report.restarts


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda timed, plain: plain.key_by("key").rolling("1m"), "needs event time"),
        (lambda timed, plain: timed.key_by("key").rolling("1m", rows=2), "a duration or a number of rows"),
        (lambda timed, plain: timed.key_by("key").rolling().aggregate(ts=tg.Count()), "two columns named 'ts'"),
        (lambda timed, plain: timed.key_by("key").rolling().aggregate(n=tg.Lag("tz")), "no column 'tz'"),
        (lambda timed, plain: timed.key_by("key").window(WINDOW).aggregate(n=tg.Lag("ts")), "built-in"),
        (lambda timed, plain: timed.upsert("key").key_by("key").deduplicate(), "its input is a changelog"),
        (lambda timed, plain: timed.top(1, by=["key", "ts"], descending=[True]), "one for each"),
        (lambda timed, plain: timed.top(1, by="ts", window=tg.Session("1s")), "Tumbling, Sliding or Cumulative"),
        (lambda timed, plain: timed.join(plain, "key", between=("0s", "1s")), "event time on both streams"),
        (lambda timed, plain: timed.join(timed, "key", between=("2s", "1s")), "must not be above"),
        (lambda timed, plain: timed.join_asof(timed.upsert("key"), "ts"), r"the table's key, which is \(key\)"),
        (lambda timed, plain: timed.join_asof(timed.key_by("key").aggregate(), "key"), "event time"),
        (lambda timed, plain: tg.Cumulative("1m", every="7s"), "must divide"),
    ],
)
def test_invalid_query_is_a_plan_error(query, message):
    job, frame = tg.Job(), pl.DataFrame({"key": [1], "ts": [1]})
    with pytest.raises(tg.PlanError, match=message):
        query(read_rows(job, frame), job.read(frame))


def test_tied_rows_leave_the_top_n_with_the_ranks_that_they_had():
    rows = [{"score": score, "name": name} for score, name in [(1, "a"), (1, "b"), (2, "c"), (3, "d")]]
    top = tg.Job(batch_size=2).read(rows).top(2, by="score", rank="position")

    changes = top.to_changelog().collect(inline=True)

    assert sorted((row.name, row.position) for row in changes if row.op == "delete") == [("a", 1), ("b", 2)]
