"""Keys, aggregates, joins and expressions preserve values, on rows and on columns."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import tidegate as tg
from tidegate.runtime.values.keys import key_frame_to_list
from tidegate.state.key_groups import compute_key_groups

batch_sizes = pytest.mark.parametrize("batch_size", [1, 100])
representations = pytest.mark.parametrize("as_objects", [False, True])


def read_values(values, as_objects, batch_size=100):
    frame = pl.DataFrame({"time": range(len(values)), "value": values})
    stream = tg.Job(batch_size=batch_size).read(frame, time="time")
    return stream.map(lambda row: row) if as_objects else stream


def compute_sum(stream, field="value"):
    [row] = stream.window_all(tg.Tumbling("1h")).aggregate(total=tg.Sum(field)).collect(inline=True)
    return row.total


@representations
@pytest.mark.parametrize(
    "keys",
    [
        pl.Series([1, 2, 1001]).cast(pl.Datetime("ns")),
        pl.Series([-1, -2, 5]).cast(pl.Duration("ns")),
        pl.Series([1, 2, 3]).cast(pl.Time),
        pl.Series([datetime(2025, 10, 26, hour, tzinfo=UTC) for hour in range(3)]).dt.convert_time_zone(
            "Europe/Berlin"
        ),
    ],
    ids=lambda keys: str(keys.dtype),
)
def test_different_instants_are_different_keys(keys, as_objects):
    rows = read_values(pl.concat([keys, keys]), as_objects).key_by("value").distinct().collect(inline=True)
    assert tg.to_frame(rows)["value"].to_physical().to_list() == keys.to_physical().to_list()
    assert (compute_key_groups(keys.to_frame()) == compute_key_groups(key_frame_to_list(keys.to_frame()))).all()


def test_one_instant_in_two_zones_is_one_key():
    instant = datetime(2025, 10, 26, 1, 30, tzinfo=UTC)
    stream = tg.Job().read([instant, instant.astimezone(ZoneInfo("Europe/Berlin"))])
    assert len(stream.key_by(lambda value: value).distinct().collect(inline=True)) == 1


@batch_sizes
@representations
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [Decimal("12345678901234.123456789012345678"), Decimal("1E-18")],
            Decimal("12345678901234.123456789012345679"),
        ),
        (pl.Series([Decimal(9)] * 2, dtype=pl.Decimal(1, 0)), Decimal(18)),
        (pl.Series([2**126, 2**126, -(2**126)], dtype=pl.Int128).gather([0, 2, 1]), 2**126),
        ([True, None], 1),
        ([None, None], 0),
        ([None, timedelta(1)], timedelta(1)),
    ],
    ids=["decimal", "narrow decimal", "128 bits", "boolean", "null", "duration"],
)
def test_sums_are_exact(values, expected, as_objects, batch_size):
    total = compute_sum(read_values(values, as_objects, batch_size))
    assert (total, type(total)) == (expected, type(expected))


def test_a_batch_of_nulls_does_not_fix_the_type_of_a_sum():
    stream = tg.Job(batch_size=1).read([{"time": 0, "value": None}, {"time": 1, "value": timedelta(1)}], time="time")
    assert compute_sum(stream.select("value")) == timedelta(1)


@pytest.mark.parametrize(
    "values",
    [
        [Decimal(9 * 10**37)] * 2,
        [Decimal(6 * 10**37)] * 2,
        pl.Series([2**126] * 4, dtype=pl.Int128),
        [timedelta(10**8)] * 2,
    ],
    ids=["decimal wraps", "decimal has 39 digits", "integer", "duration"],
)
def test_a_sum_that_exceeds_its_widest_type_fails(values):
    with pytest.raises(tg.JobFailed, match="exceeds the range"):
        compute_sum(read_values(values, as_objects=False))


def test_sums_of_numpy_integers_do_not_wrap():
    def read_records():
        return tg.Job().read([(0, np.int8(100))] * 3, time=0)

    assert compute_sum(read_records(), 1) == 300
    assert read_records().key_by(0).sum(1).collect(inline=True)[-1] == (0, 300)


@batch_sizes
@pytest.mark.parametrize(
    ("value", "expression", "expected"),
    [
        ("VIP", tg.col("value").str.starts_with("V"), True),
        (datetime(2026, 1, 1), tg.col("value").dt.year() - 26, 2000),
        (["a"], tg.col("value").list.first().str.to_uppercase(), "A"),
        ({"a": "x", "b": "y"}, tg.col("value").struct["a"].str.to_uppercase() + tg.col("value").struct["b"], "Xy"),
        (-2, tg.col("value").abs() + 1, 3),
    ],
    ids=["string", "datetime", "list", "struct", "integer"],
)
def test_an_expression_accepts_a_batch_of_nulls(value, expression, expected, batch_size):
    stream = tg.Job(batch_size=batch_size).read([{"value": None}, {"value": value}])
    assert [row.result for row in stream.with_columns(result=expression).collect(inline=True)] == [None, expected]


@batch_sizes
def test_a_record_without_a_column_type_is_a_dead_letter(batch_size):
    values = [2**53 + 1, 1.5, 2**200, 3]
    stream = tg.Job(batch_size=batch_size, on_error="dead_letters").read([{"n": value} for value in values])
    assert [row.n for row in stream.filter(tg.col("n") > 0).select("n").collect(inline=True)] == [2**53 + 1, 1.5, 3]


def test_null_keys_match_nothing_in_a_window_join():
    job = tg.Job()
    left, right = (job.read([("a", 1), (None, 2)], time=1) for _ in range(2))
    pairs = left.join(right).where(0).equal_to(0).window(tg.Tumbling("1m")).apply(lambda a, b: (a[0], b[0]))
    assert pairs.collect(inline=True) == [("a", "a")]


def test_pandas_and_arrow_tables_are_read_as_rows():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    columns = {"id": [2**53 + 1, None], "name": ["a", None], "at": [datetime(2026, 3, 4, tzinfo=UTC), None]}
    frame = pandas.DataFrame(columns | {"id": pandas.array(columns["id"], "Int64")}).set_index("name")
    for table in frame, pyarrow.table(columns), pl.LazyFrame(columns):
        assert tg.to_frame(tg.Job().read(table).collect(inline=True)).to_dict(as_series=False) == columns


@representations
@pytest.mark.parametrize("seconds_first", [False, True])
def test_window_bounds_after_a_union_have_one_unit(seconds_first, as_objects):
    job = tg.Job()
    seconds = job.read(pl.DataFrame({"at": [60]}), time="at", time_unit="s")
    milliseconds = job.read(pl.DataFrame({"at": [120_000]}), time="at", time_unit="ms")
    stream = seconds.union(milliseconds) if seconds_first else milliseconds.union(seconds)
    windows = (stream.map(lambda row: row) if as_objects else stream).window_all(tg.Tumbling("1m"))
    assert [row.window_start for row in windows.aggregate(count=tg.Count()).collect(inline=True)] == [60_000, 120_000]


def test_a_union_may_differ_in_the_type_of_a_column_that_it_sums():
    job = tg.Job()
    left, right = (job.read([{"time": 1, "value": value}], time="time").select("value") for value in (1, 2.5))
    assert compute_sum(left.union(right)) == 3.5


@pytest.mark.parametrize("batch_size", [1, 2, 100])
def test_key_that_a_whole_batch_lacks_is_null_in_expressions(batch_size):
    records = tg.Job(batch_size=batch_size).read([{"id": 1}, {"id": 2}, {"id": 3, "code": "a"}, {"id": 4}])

    upper_codes = records.select(tg.col("code").str.to_uppercase()).collect(inline=True)
    without_code = records.filter(tg.col("code").is_null()).collect(inline=True)

    assert [row.code for row in upper_codes] == [None, None, "A", None]
    assert without_code == [{"id": 1}, {"id": 2}, {"id": 4}]


@pytest.mark.parametrize("batch_size", [1, 100])
def test_nested_key_that_a_whole_batch_lacks_is_null(batch_size):
    records = tg.Job(batch_size=batch_size).read([{"user": {"id": 1}}, {"user": {"age": 30}}, {"user": None}])

    assert [row.age for row in records.select("user.age").collect(inline=True)] == [None, 30, None]


@pytest.mark.parametrize("function", [str, lambda row: row.cuont + 1], ids=["accepts null", "raises on null"])
def test_key_that_no_record_has_fails_the_job(function):
    with pytest.raises(tg.JobFailed, match=r"field 'cuont', which no record has had\. The fields are: count"):
        tg.Job().read([{"count": 1}]).select("cuont").map(function).collect(inline=True)


def test_record_without_fields_is_a_row_of_nulls():
    rows = tg.Job(batch_size=1).read([{}, {"count": 1}]).select("count").collect(inline=True)

    assert [row.count for row in rows] == [None, 1]


def test_mean_of_durations_names_the_type():
    windows = tg.Job().read([{"t": 0, "wait": timedelta(1)}], time="t").window_all(tg.Tumbling("1s"))

    with pytest.raises(tg.JobFailed, match="needs numbers, but the field holds durations"):
        windows.aggregate(mean=tg.Mean("wait")).collect(inline=True)


def test_frame_without_columns_keeps_its_rows(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}\n{}\n")
    rows = tg.Job().read(tg.JsonSource(tmp_path / "a.jsonl"))

    assert len(rows.collect(inline=True)) == 2
    assert rows.map(repr).collect(inline=True) == ["Row()", "Row()"]


def test_lookup_key_that_a_whole_batch_lacks_matches_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("shop,city\n1,Oslo\n")
    sales = tg.Job(batch_size=1).read([{"price": 5}, {"price": 7, "shop": 1}])

    rows = sales.lookup(tg.CsvSource(tmp_path / "a.csv"), on="shop").collect(inline=True)

    assert [row.city for row in rows] == [None, "Oslo"]
