"""Scenarios for upserts, aggregates without a window, joins, and the sinks of a changelog."""

import math
import statistics
from datetime import timedelta
from decimal import Decimal

import polars as pl
import pytest

import tidegate as tg
from tidegate.connectors.memory import ListSource
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.testing import Harness, crash_test


def collect_tuples(stream):
    return sorted(map(tuple, stream.collect(inline=True)), key=repr)


def read_table(values, batch_size=1):
    """Upsert (id, value) pairs. The value `...` deletes the row."""
    records = [{"id": key, "value": None if value is ... else value, "deleted": value is ...} for key, value in values]
    return tg.Job(batch_size=batch_size).read(records).upsert(key="id", deleted="deleted").select("id", "value")


class Product(tg.AggregateFunction):
    def create_accumulator(self):
        return [1]

    def add(self, record, accumulator):
        accumulator[0] *= record["value"]
        return accumulator

    def get_result(self, accumulator):
        return accumulator[0]


class RetractableProduct(Product):
    def retract(self, record, accumulator):
        return [accumulator[0] // record["value"]]


class DiscardingKeyedSink(tg.Sink, tg.Writer):
    changelog_key = ("value",)

    def open(self, context):
        return self

    def write(self, records):
        pass

    def delete(self, rows):
        pass


def test_repeats_and_unknown_deletions_change_nothing():
    table = read_table([(1, 5), (1, 5), (2, ...), (1, 6), (1, ...), (1, ...)])

    changes = list(map(tuple, table.to_changelog().collect(inline=True)))

    assert changes == [(1, 5, "insert"), (1, 5, "delete"), (1, 6, "insert"), (1, 6, "delete")]


def test_null_primary_key_is_rejected_by_name():
    with pytest.raises(tg.JobFailed, match=r"primary key \(id\) is null"):
        read_table([(1, 5), (None, 6)]).collect(inline=True)


def test_text_is_not_a_deletion_flag():
    with pytest.raises(tg.JobFailed, match="must be true or false"):
        tg.Job().read([{"id": 1, "op": "update"}]).upsert(key="id", deleted="op").collect(inline=True)


@pytest.mark.parametrize("batch_size", [1, 2, 10])
def test_source_with_an_upsert_key_keeps_unchanged_values(batch_size):
    rows = [
        (1, "long", 1, False, None),
        (2, "b", 1, False, None),
        (1, None, 2, False, ["text"]),
        (2, None, None, True, None),
    ]
    source = ListSource(pl.DataFrame(rows, ["id", "text", "n", DELETED_COLUMN, UNCHANGED_COLUMN], orient="row"))
    source.upsert_key = ("id",)

    assert collect_tuples(tg.Job(batch_size=batch_size).read(source)) == [(1, "long", 2)]


@pytest.mark.parametrize(
    ("kept", "deleted"),
    [
        (0.1, 1e20),
        (1.0, math.inf),
        (0.5, 10**15),
        (2**63 - 1, 2**63 - 1),
        (1, -(2**63)),
        (2**64, 2**100),
        (Decimal("0.10"), Decimal("12345678901234567890.123")),
        (timedelta(seconds=1), timedelta(days=9)),
    ],
)
def test_deleting_a_value_restores_the_sum_exactly(kept, deleted):
    table = read_table([(2, deleted), (1, kept), (2, ...)])

    assert collect_tuples(table.aggregate(total=tg.Sum("value"))) == [(kept,)]


def test_quantiles_and_lists_count_duplicates_and_skip_nulls():
    values = {"a": [5, 1, 1, 1, 9, None], "b": [None], "c": [math.inf, math.inf], "d": [2]}
    keyed = tg.Job().read([{"key": key, "value": n} for key, each in values.items() for n in each]).key_by("key")
    quantiles = {name: tg.Quantile("value", q) for name, q in {"low": 0, "middle": 0.625, "high": 1}.items()}

    assert collect_tuples(keyed.aggregate(**quantiles, values=tg.List("value"))) == [
        ("a", 1, 3, 9, [1, 1, 1, 5, 9]),
        ("b", None, None, None, []),
        ("c", math.inf, math.inf, math.inf, [math.inf, math.inf]),
        ("d", 2, 2, 2, [2]),
    ]


def test_extrema_survive_the_deletion_of_all_cached_candidates():
    deletions = [(n, ...) for n in [*range(40), *range(99, 59, -1)]]
    table = read_table([*((n, n) for n in range(100)), *deletions], batch_size=7)

    assert collect_tuples(table.aggregate(low=tg.Min("value"), high=tg.Max("value"))) == [(40, 59)]


@pytest.mark.parametrize("convert", [list, pl.DataFrame])
def test_new_aggregates_agree_with_and_without_a_window(convert):
    values = [1e9 + n % 5000 / 8 for n in range(6000)]
    records = convert([{"second": n % 60, "value": value, "pair": [n, n]} for n, value in enumerate(values)])
    stream = tg.Job(batch_size=2500).read(records, time="second", time_unit="s")
    aggregates = {
        "variance": tg.Variance("value"),
        "deviation": tg.StdDev("value", ddof=0),
        "distinct": tg.ApproxCountDistinct("value"),
        "pairs": tg.List("pair", where=tg.col("value") == 1e9),
        "last": tg.Last("second", where=tg.col("second") < 7),
    }

    [row] = stream.aggregate(**aggregates).collect(inline=True)
    [window] = stream.window_all(tg.Tumbling("1m")).aggregate(**aggregates).collect(inline=True)

    for result in (row, window):
        assert result.variance == pytest.approx(statistics.variance(values), rel=1e-8)
        assert result.deviation == pytest.approx(statistics.pstdev(values), rel=1e-8)
        assert result.distinct == row.distinct == pytest.approx(5000, rel=0.04)
        assert (result.pairs, result.last) == ([[0, 0], [5000, 5000]], 6)


def test_aggregate_function_stands_beside_built_ins():
    table = read_table([(1, 2), (2, 3), (1, 5)])
    records = tg.Job().read([{"second": n, "value": n} for n in (2, 3, 4)], time="second", time_unit="s")
    windows = records.window_all(tg.Sliding("20s", every="10s"))

    assert collect_tuples(table.aggregate(count=tg.Count(), product=RetractableProduct())) == [(2, 15)]
    assert [row[2:] for row in collect_tuples(windows.aggregate(count=tg.Count(), product=Product()))] == [(3, 24)] * 2
    with pytest.raises(tg.PlanError, match="Product needs a retract method"):
        table.aggregate(product=Product())


def test_record_that_fails_in_a_function_affects_no_aggregate():
    records = [
        {"key": "a", "value": 2},
        {"key": "b", "value": None},
        {"key": "a", "value": None},
        {"key": "c", "value": 3},
    ]
    keyed = tg.Job(on_error="dead_letters").read(records).key_by("key")

    assert collect_tuples(keyed.aggregate(count=tg.Count(), product=Product())) == [("a", 1, 2), ("c", 1, 3)]


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize("assigner", [tg.Tumbling("1m"), tg.Session("10s")], ids=repr)
def test_window_corrections_replace_earlier_rows(assigner, batch_size):
    records = pl.DataFrame({"shop": "a", "second": [1, 20, 200, 12, 8, 0]})
    sales = tg.Job(batch_size=batch_size).read(records, time="second", time_unit="s", max_delay="0s")
    counts = sales.key_by("shop").window(assigner).allowed_lateness("10m").aggregate(count=tg.Count())
    hours = counts.key_by("shop").window(tg.Tumbling("1h")).aggregate(total=tg.Sum("count"), windows=tg.Count())

    assert len(counts.collect(inline=True)) > 2
    assert collect_tuples(counts.aggregate(total=tg.Sum("count"), windows=tg.Count())) == [(6, 2)]
    assert collect_tuples(counts.filter(tg.col("count") < 3).aggregate(windows=tg.Count())) == [(1,)]
    assert [row[3:] for row in collect_tuples(hours)] == [(6, 2)]


def test_column_that_an_outer_join_has_not_seen_is_null():
    job = tg.Job(batch_size=1)
    orders = job.read([{"customer": n, "amount": 10} for n in (1, 2, None)])
    customers = job.read([1]).map(lambda n: {"customer": n, "region": "north"})

    revenue = orders.join(customers, on="customer", how="left").key_by("region").aggregate(total=tg.Sum("amount"))

    assert collect_tuples(revenue) == [("north", 10), (None, 20)]


def test_join_merges_keys_and_renames_shared_columns():
    job = tg.Job(parallelism=2, batch_size=1)
    left, right = job.read([{"id": 1, "name": "a"}]), job.read([{"id": 1.0, "name": "b"}, {"id": 2.5, "name": "c"}])

    rows = left.join(right, on="id", how="full").collect_frame(inline=True).sort("id").to_dicts()

    assert rows == [{"id": 1, "name": "a", "name_right": "b"}, {"id": 2.5, "name": None, "name_right": "c"}]


def test_failing_records_do_not_make_a_function_fold_the_others_repeatedly():
    calls = tg.Counter("calls")

    class CountedProduct(Product):
        def add(self, record, accumulator):
            calls.inc()
            return super().add(record, accumulator)

    with Harness(on_error="dead_letters") as harness:
        records = harness.input()
        results = harness.output(records.aggregate(product=CountedProduct()).to_changelog())
        records.send(*[{"value": 2}, {"value": None}] * 50)
        harness.end()

        assert results.take()[-1].product == 2**50
        assert len(harness.dead_letters) == 50 and harness.counters["calls"] <= 200


def test_step_that_can_only_append_names_the_fixes(tmp_path):
    table = read_table([(1, 2)])
    for add_step in (
        lambda: table.write(tg.CsvSink(tmp_path)),
        lambda: table.map(print),
        lambda: table.key_by("id").count_window(2).aggregate(count=tg.Count()),
    ):
        with pytest.raises(tg.PlanError, match=r"to_changelog\(\).*key="):
            add_step()


def test_step_that_needs_event_time_says_that_a_changelog_has_none():
    keyed = tg.Job().read([{"id": 1, "second": 2}], time="second", time_unit="s").upsert("id").key_by("id")
    for add_step in (lambda: keyed.window(tg.Tumbling("1m")), lambda: keyed.aggregate(first=tg.First("second"))):
        with pytest.raises(tg.PlanError, match="its input is a changelog"):
            add_step()


@pytest.mark.parametrize("convert", [list, pl.DataFrame])
def test_table_with_an_op_column_can_be_printed(convert, capfd):
    job = tg.Job()
    job.read(convert([{"id": 1, "op": "u"}])).upsert("id").print()
    job.run(inline=True)

    assert "id=1, op=u, op_=insert" in capfd.readouterr().out


def test_two_live_rows_with_one_sink_key_are_an_error():
    table = read_table([(1, "a"), (2, "a")])
    table.write(DiscardingKeyedSink())

    with pytest.raises(tg.JobFailed, match="more than one row with the sink's key value='a'"):
        table._job.run(inline=True)


def test_expired_group_starts_again():
    keyed = tg.Job(batch_size=1).read([{"key": "a", "value": n} for n in (1, 2)], rate=2).key_by("key")
    table = keyed.aggregate(values=tg.List("value"), state_ttl="1ms")

    assert collect_tuples(table) == [("a", [2])]


def test_crash_test_compares_final_tables():
    table = read_table([(n % 5, n) for n in range(30)])
    table.write(DiscardingKeyedSink())

    assert crash_test(table._job, seeds=[1])


def test_key_function_may_return_a_tuple():
    stream = tg.Job(parallelism=2).read([{"a": n % 2, "b": "x"} for n in range(3)])

    counts = stream.key_by(lambda record: (record["a"], record["b"])).aggregate(count=tg.Count())

    assert collect_tuples(counts) == [({"column_0": 0, "column_1": "x"}, 2), ({"column_0": 1, "column_1": "x"}, 1)]


def test_count_of_a_file_reads_no_column(tmp_path):
    (tmp_path / "input.csv").write_text("a,b\n1,2\n3,4\n")

    assert collect_tuples(tg.Job().read(tg.CsvSource(tmp_path / "input.csv")).aggregate(count=tg.Count())) == [(2,)]


def test_python_filter_and_lookup_keep_deletions():
    """There are enough changes for the filter to be compiled."""
    records = pl.DataFrame({"value": range(120_000)}).with_columns(id=tg.col("value") % 30_000, kind=0)
    table = tg.Job(batch_size=30_000).read(records).upsert(key="id").filter(lambda row: row.value % 2 == 0)
    table = table.lookup(ListSource(pl.DataFrame({"kind": [0], "factor": [2]})), on="kind")

    assert collect_tuples(table.aggregate(total=tg.Sum("factor"), low=tg.Min("value"))) == [(30_000, 90_000)]
