"""Window behaviour that the recorded Flink cases do not cover."""

import operator
from collections import namedtuple
from dataclasses import dataclass

import polars as pl
import pytest
from semantics.drivers import OperatorDriver, PartitionedSource, add_timestamps, collect_inline, read_with_event_time

import tidegate as tg

END_OF_TIME = 2**63 - 1
TUMBLING_10MS = tg.Tumbling("10ms")


def create_keyed_stream(records=(), **options):
    return read_with_event_time(tg.Job(**options), list(records)).key_by(0)


def test_processing_time_window_fires_after_its_end_across_restart():
    driver = OperatorDriver(create_keyed_stream().window(tg.Sliding("10ms", every="5ms", clock="processing")).sum(2))
    driver.advance_clock(7)
    driver.process_records([("a", 0, 1)])
    assert driver.advance_clock(9) == []
    driver.process_records([("a", 0, 2)])
    driver.restart_operator()

    assert driver.advance_clock(10) == [("a", 0, 3)]
    driver.process_records([("a", 0, 4)])
    assert driver.advance_clock(100) == [("a", 0, 7), ("a", 0, 4)]
    assert driver.is_empty


def test_columnar_processing_time_window_fires_after_its_end_across_restart():
    harness = tg.testing.Harness(now=7)
    numbers = harness.input()
    windows = numbers.select("key", "n").key_by("key").window(tg.Sliding("10ms", every="5ms", clock="processing"))
    totals = windows.aggregate(total=tg.Sum("n"))
    output = harness.output(totals)
    numbers.send({"key": "a", "n": 1})
    harness.advance("2ms")
    numbers.send({"key": "a", "n": 2})
    harness.restart()
    assert totals._edges[0].node.is_vectorizable
    assert output.take() == []

    harness.advance("1ms")
    assert [row.total for row in output.take()] == [3]
    numbers.send({"key": "a", "n": 4})
    harness.advance("90ms")
    assert [row.total for row in output.take()] == [7, 4]


def test_a_processing_time_session_grows_and_fires_at_the_end_of_input():
    driver = OperatorDriver(create_keyed_stream().window(tg.Session("10ms", clock="processing")).sum(2))
    for now in 0, 8, 16:
        assert driver.advance_clock(now) == []
        driver.process_records([("a", 0, 1)])

    assert driver.advance_clock(26) == [("a", 0, 3)]
    driver.process_records([("a", 0, 5)])
    driver.advance_clock(30)
    assert driver.process_records([("a", 0, 5)], watermark=END_OF_TIME) == [("a", 0, 10)]
    assert driver.is_empty


@pytest.mark.parametrize(
    "assigner", [tg.Tumbling("25ms", clock="processing"), tg.Tumbling("25ms"), tg.Global()], ids=repr
)
def test_the_continuous_processing_time_trigger_fires_each_interval_and_at_the_end(assigner):
    driver = OperatorDriver(
        create_keyed_stream().window(assigner).trigger(tg.ContinuousProcessingTimeTrigger("10ms")).sum(2)
    )
    driver.process_records([("a", 0, 1)])
    assert driver.advance_clock(11) == [("a", 0, 1)]
    driver.process_records([("a", 0, 1)])
    assert driver.advance_clock(21) == [("a", 0, 2)]

    assert driver.process_records([("a", 0, 1)], watermark=END_OF_TIME) == [("a", 0, 3)]


def test_a_continuous_trigger_on_the_global_window_stops_at_the_end_of_input():
    windows = (
        create_keyed_stream([("a", 1, 1), ("a", 12, 1)])
        .window(tg.Global())
        .trigger(tg.ContinuousEventTimeTrigger("10ms"))
    )

    assert collect_inline(windows.sum(2)) == [("a", 1, 2), ("a", 1, 2)]


def test_results_of_processing_time_windows_are_not_late_in_event_time():
    sums = (
        create_keyed_stream([("a", n, 1) for n in range(50)], batch_size=5)
        .window(tg.Tumbling("1ms", clock="processing"))
        .sum(2)
    )

    assert sum(total for _, _, total in collect_inline(sums.key_by(0).window(TUMBLING_10MS).sum(2))) == 50


def test_late_firing_has_higher_revision():
    windows = (
        create_keyed_stream([("a", 1), ("a", 15), ("a", 2), ("b", 3)]).window(TUMBLING_10MS).allowed_lateness("1s")
    )

    results = collect_inline(
        windows.process(lambda key, ctx, records: [(key, ctx.window.start, len(records), ctx.revision)])
    )

    assert results == [("a", 0, 1, 0), ("a", 0, 2, 1), ("b", 0, 1, 0), ("a", 10, 1, 0)]


def test_fold_copies_initial_value_per_window():
    def append_value(values, record):
        values.append(record[1])
        return values

    assert collect_inline(
        create_keyed_stream([("a", 1), ("a", 2), ("a", 11)]).window(TUMBLING_10MS).fold([], append_value)
    ) == [[1, 2], [11]]


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("evictor", [None, tg.CountEvictor(9)], ids=repr)
def test_mutating_reducer_does_not_affect_other_windows_or_firings(as_table, evictor):
    def add_in_place(total, record):
        record["n"] += total["n"]
        return record

    records = [{"ts": ts, "n": 1} for ts in (6, 7, 11, 8)]
    stream = tg.Job().read(pl.DataFrame(records) if as_table else records, time="ts", time_unit="ms", max_delay="0s")
    windows = stream.window_all(tg.Sliding("10ms", every="5ms")).allowed_lateness("1s")

    results = collect_inline((windows.evictor(evictor) if evictor else windows).reduce(add_in_place))

    assert [result["n"] for result in results] == [2, 3, 4, 1]


@dataclass(frozen=True)
class FrozenRecord:
    key: str
    n: int


NamedRecord = namedtuple("Named", "key n")


@pytest.mark.parametrize(
    ("make_record", "field"),
    [(FrozenRecord, "n"), (NamedRecord, "n"), (NamedRecord, 1), (lambda key, n: {"key": key, "in": {"n": n}}, "in.n")],
)
def test_sum_replaces_a_field_in_any_kind_of_record_and_skips_missing_values(make_record, field):
    records = tg.Job().read([make_record("a", None), make_record("a", 2), make_record("a", 3)]).key_by("key")

    assert collect_inline(records.count_window(3).sum(field)) == [make_record("a", 5)]


def test_top_tie_breaking_is_independent_of_input_order():
    records = [(name, 1, score) for score in (1, None, 5, 3) for name in "dbcaefghijklmnop"] + [("z", 2, 9)]

    for ordered in records, records[::-1]:
        top_records = collect_inline(
            read_with_event_time(tg.Job(), ordered, "1s").window_all(TUMBLING_10MS).top(3, by=2)
        )
        assert top_records == [("z", 2, 9), ("a", 1, 5), ("b", 1, 5)]


def test_top_ranks_the_results_of_another_window():
    bids = pl.DataFrame({"item": list("aabbbcac"), "ts": [1, 2, 3, 4, 5, 6, 11, 12]})
    counts = (
        read_with_event_time(tg.Job(parallelism=2), bids).key_by("item").window(TUMBLING_10MS).aggregate(n=tg.Count())
    )

    top_records = collect_inline(counts.window_all(TUMBLING_10MS).top(1, by="n"))

    assert [(row.item, row.window_start, row.n) for row in top_records] == [("b", 0, 3), ("a", 10, 1)]


class CenteredAssigner(tg.WindowAssigner):
    def __init__(self, merging):
        self.merging = merging

    def assign(self, record, timestamp):
        return [tg.Window(timestamp - 2, timestamp + 2)]


@pytest.mark.parametrize(("merging", "expected"), [(False, [(-1, 3), (2, 6), (18, 22)]), (True, [(-1, 6), (18, 22)])])
def test_custom_assigner(merging, expected):
    windows = create_keyed_stream([("a", 1), ("a", 4), ("a", 20)]).window(CenteredAssigner(merging))

    assert collect_inline(windows.apply(lambda key, window, records: [window])) == expected


class EvenValueEvictor(tg.Evictor):
    def evict_before(self, elements, window):
        return (element for element in elements if element[1][2] % 2)


def test_custom_evictor_with_built_in_aggregates():
    windows = create_keyed_stream([("a", n, n) for n in range(6)]).window(TUMBLING_10MS).evictor(EvenValueEvictor())

    assert [dict(row) for row in collect_inline(windows.aggregate(total=tg.Sum(2)))] == [
        {"key": "a", "window_start": 0, "window_end": 10, "total": 9}
    ]


def test_window_side_output_has_window_timestamp():
    sizes = tg.SideOutput("sizes")
    results = (
        create_keyed_stream([("a", 1), ("a", 2)])
        .window(TUMBLING_10MS)
        .process(lambda key, ctx, rows: ctx.output(sizes, len(rows)))
    )

    assert collect_inline(add_timestamps(results.get_side_output(sizes))) == [(9, 2)]


@pytest.mark.parametrize("key", ["key", lambda row: row.key], ids=["aggregating", "general"])
def test_a_late_record_keeps_the_columns_that_the_window_does_not_read(key, tmp_path):
    (tmp_path / "in.csv").write_text("key,ts,note\na,1,x\na,30,y\na,2,z\n")
    late = tg.SideOutput("late")
    stream = tg.Job().read(tg.CsvSource(tmp_path), time="ts", time_unit="ms", max_delay="0s")
    counts = stream.key_by(key).window(TUMBLING_10MS).side_output_late_data(late).aggregate(n=tg.Count())

    assert [dict(row) for row in collect_inline(counts.get_side_output(late))] == [{"key": "a", "ts": 2, "note": "z"}]


class FiringCounter:
    firings = tg.ValueState(0, per="window")

    def __call__(self, key, ctx, records):
        self.firings.update(self.firings.value() + 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda stream: stream.window(tg.Sliding("10ms", every="5ms")).allowed_lateness("5ms").process(FiringCounter()),
        lambda stream: stream.window(tg.Session("5ms")).allowed_lateness("5ms").sum(1),
        lambda stream: stream.window(tg.Session("5ms")).trigger(tg.ContinuousProcessingTimeTrigger("1h")).sum(1),
        lambda stream: stream.window(TUMBLING_10MS).trigger(tg.CountTrigger(2)).evictor(tg.CountEvictor(1)).sum(1),
        lambda stream: stream.count_window(3).sum(1),
        lambda stream: stream.distinct(within="5ms"),
        lambda stream: stream.interval_join(stream).between("-5ms", "5ms").process(lambda *_: None),
    ],
)
def test_closed_windows_leave_no_state_or_timers(build):
    driver = OperatorDriver(build(create_keyed_stream()))
    driver.process_records([(key, time) for time in (1, 9, 5) for key in range(50)], watermark=4)
    driver.restart_operator()

    driver.process_records([], watermark=100)

    assert driver.is_empty


def test_million_results_are_emitted_in_bounded_batches_before_watermark():
    driver = OperatorDriver(
        create_keyed_stream().window(TUMBLING_10MS).process(lambda key, ctx, records: range(1_000_000))
    )

    batches = list(driver.process_to_batches([("a", 1)], watermark=50))

    assert sum(map(len, batches)) == 1_000_000
    assert max(map(len, batches)) < 10_000
    assert [len(batch.watermark_updates.values) for batch in batches] == [0] * (len(batches) - 1) + [1]


@pytest.mark.parametrize(
    "assigner", [TUMBLING_10MS, tg.Sliding("20ms", every="10ms"), tg.Session("5ms"), CenteredAssigner(True)], ids=repr
)
def test_failed_record_is_reported_or_becomes_dead_letter(assigner):
    records = [("a", 1, 1), ("a", 2, "two"), ("a", 3, 3)]

    def collect_sums(**options):
        return collect_inline(
            create_keyed_stream(records, **options).window(assigner).reduce(lambda a, b: (*a[:2], a[2] + b[2]))
        )

    with pytest.raises(tg.JobFailed, match=r"(?s)window by 0.*\('a', 2, 'two'\).*TypeError"):
        collect_sums()
    assert set(collect_sums(on_error="dead_letters")) == {("a", 1, 4)}


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: tg.Job().read([1]).window_all(TUMBLING_10MS), "needs event time"),
        (lambda: create_keyed_stream().window("10s"), "takes an assigner"),
        (lambda: create_keyed_stream().count_window(0), "at least 1"),
        (lambda: create_keyed_stream().count_window(0, 1), "at least 1"),
        (lambda: create_keyed_stream().window(tg.Session("1s")).fold(0, operator.add), "two folds cannot"),
        (lambda: create_keyed_stream().window(tg.Session("1s")).process(FiringCounter()), "Use a ReducingState"),
        (lambda: create_keyed_stream().window(TUMBLING_10MS).aggregate(tg.Count()), "named built-ins"),
        (lambda: create_keyed_stream().window(TUMBLING_10MS).aggregate(key=tg.Count()), "two columns named 'key'"),
        (lambda: create_keyed_stream().window(TUMBLING_10MS).sum(tg.col("n") + 1), "a name or a position"),
        (lambda: tg.Job().read([1]).count_window_all(2).aggregate(x=tg.First(0)), r"First\(0\) needs event time"),
        (
            lambda: create_keyed_stream().window(TUMBLING_10MS).sum(1).map(str).get_side_output(tg.SideOutput("late")),
            "direct result",
        ),
    ],
)
def test_api_misuse_raises_plan_error_at_call_site(invalid_call, message):
    with pytest.raises(tg.PlanError, match=message):
        invalid_call()


@pytest.mark.parametrize("convert_table", [lambda table: table, pl.DataFrame.to_dicts], ids=["aggregating", "general"])
def test_merged_session_has_higher_revision_than_its_inputs(convert_table):
    table = pl.DataFrame({"key": list("aabaaa"), "ts": [0, 8, 30, 9, 4, 2]})
    stream = tg.Job().read(convert_table(table), time="ts", time_unit="ms", max_delay="0s")

    rows = collect_inline(
        stream.key_by("key").window(tg.Session("5ms")).allowed_lateness("40ms").aggregate(n=tg.Count())
    )

    revisions = [(row.window_start, row.window_end, row.revision) for row in rows if row.key == "a"]
    assert revisions == [(0, 5, 0), (8, 13, 0), (8, 14, 1), (0, 14, 2), (0, 14, 3)]


def test_long_sliding_windows_emit_bounded_batches_after_many_small_firings():
    table = pl.DataFrame({"key": range(40), "ts": range(40)})
    stream = tg.Job("long", batch_size=1).read(PartitionedSource([table]), time="ts", time_unit="ms", max_delay="0ms")
    counts = stream.key_by("key").window(tg.Sliding("30s", every="1ms")).aggregate(n=tg.Count())
    batch_sizes = counts.map_batches(
        lambda rows: rows.select(size=pl.when(pl.int_range(len(rows)) == 0).then(len(rows)))
    )

    sizes = collect_inline(batch_sizes.filter(tg.col("size") > 0))

    assert sum(row.size for row in sizes) == len(table) * 30_000
    assert max(row.size for row in sizes) < 500_000


def test_a_record_that_fails_in_several_windows_is_one_dead_letter():
    job = tg.Job("fails", on_error="dead_letters")
    windows = job.read([("a", 1), ("a", 2)], time=1).key_by(0).window(tg.Sliding("40ms", every="10ms"))
    windows.fold(0, lambda total, record: total + 1 // (2 - record[1])).print()

    assert job.run(inline=True).dead_letters == 1
