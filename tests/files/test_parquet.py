import random
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tidegate as tg
from support.connectors import read_records


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_writers(count=1, rejected=None, attempt=1, **options):
    reject = {} if rejected is None else {"reject": lambda record, reason: rejected.append(record["v"])}
    sink = tg.ParquetSink("out", **options)
    return [
        sink.open(tg.WriteContext("job", "step", "run", attempt, n, count, attempt > 1, False, time.time, **reject))
        for n in range(count)
    ]


def publish_records(writer, *records):
    writer.write(list(records))
    if transaction := writer.prepare(1, close=True):
        writer.commit(transaction)


def open_reader(source, split=None, position=None, columns=None):
    return source.open(split or source.splits()[0], position, tg.ReadContext(Path("scratch"), columns))


def read_rows(path, columns=None):
    source = tg.ParquetSource(path)
    return [row for split in source.splits() for row in read_records(open_reader(source, split, columns=columns))]


VALUE_FAMILIES = [
    [1, -(2**40), 2**53 + 1, 2**70, 1.5, "x"],
    [Decimal(20), Decimal("1.255"), Decimal("1e30"), Decimal("1e-20"), 7],
    [datetime(2026, 1, 1), datetime(9999, 12, 31), date(2026, 1, 1)],
    [[], [None], [1], [2**53 + 1], [0.5]],
    [{}, {1: "a"}],
    [[{}], []],
]


@pytest.mark.parametrize("seed", range(12))
def test_running_sink_has_one_schema_and_each_value_is_exact_or_rejected(seed):
    rng, rejected, expected = random.Random(seed), [], {}
    writers = open_writers(2, rejected)
    for number in range(7):
        value, rejected_count = rng.choice([None, *VALUE_FAMILIES[seed % len(VALUE_FAMILIES)]]), len(rejected)
        publish_records(rng.choice(writers), {"id": number, "v": value})
        if len(rejected) == rejected_count:
            expected[number] = value
        assert len({str(pl.read_parquet_schema(path)) for path in Path("out").glob("*.parquet")}) == 1
    assert {row.id: row.v for row in read_rows("out")} == expected
    assert dict(duckdb.sql("from 'out/*.parquet'").fetchall()) == expected


def test_conflict_with_another_subtask_or_attempt_is_rejected():
    first, second = open_writers(2)
    publish_records(first, {"v": 1})
    for writer in second, *open_writers(attempt=2):
        with pytest.raises(tg.DataError, match=r"column 'v' has a value of the type String.*types="):
            writer.write([{"v": "x"}])
    publish_records(*open_writers(attempt=3, types={"v": str}), {"v": "x"})
    assert sorted(row.v for row in read_rows("out")) == ["1", "x"]


def test_declared_types_fix_the_schema():
    rejected = []
    (writer,) = open_writers(rejected=rejected, types={"v": pl.UInt8, "note": str})
    publish_records(writer, {"v": 1}, {"v": 300}, {"v": 2.0})
    assert pl.read_parquet("out").schema == {"v": pl.UInt8, "note": pl.String}
    assert pl.read_parquet("out")["v"].to_list() == [1, 2] and rejected == [300]


def test_reader_resumes_in_widened_file():
    (writer,) = open_writers()
    publish_records(writer, {"v": 1}, {"v": 2})
    reader = open_reader(tg.ParquetSource("out"))
    reader.read(1)
    publish_records(writer, {"v": 2.5})
    assert [row.v for row in read_records(open_reader(tg.ParquetSource("out"), position=reader.position()))] == [2]


def test_partition_values_keep_their_types():
    record = {"v": 1, "zip": "10001", "day": date(2026, 3, 4), "rate": 0.5}
    publish_records(*open_writers(partition_by=["zip", "day", "rate"]), record)
    assert list(map(dict, read_rows("out"))) == [record]


def test_uuid_and_json_are_text():
    identifier = str(UUID(int=2**100))
    duckdb.sql(f"copy (select {{'n': 1, 'ids': ['{identifier}'::uuid]}} as a, '[1]'::json as b) to 'in.parquet'")
    assert list(map(dict, read_rows("in.parquet"))) == [{"a": {"n": 1, "ids": [identifier]}, "b": "[1]"}]


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_timestamps_are_exact(store_schema):
    times = [datetime(1, 1, 1), datetime(9999, 12, 31)]
    table = pa.table({"far": times, "nested": [times, []], "fine": pa.array([1, 2], pa.timestamp("ns"))})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema)
    rows = [(row.far, row.nested, row.fine.nanosecond) for row in read_rows("in.parquet")]
    assert rows == [(times[0], times, 1), (times[1], [], 2)]


def test_fractional_utc_offset_is_read_as_utc():
    pq.write_table(pa.table({"v": pa.array([0], pa.timestamp("us", tz="+05:30"))}), "in.parquet")
    assert read_rows("in.parquet")[0].v == datetime(1970, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(("value", "type_name"), [("interval 1 day", "INTERVAL"), ("1::variant", "VARIANT")])
def test_unsupported_type_fails_only_if_its_column_is_read(value, type_name):
    duckdb.sql(f"copy (select 1 as id, {value} as v) to 'in.parquet'")
    assert read_rows("in.parquet", ["id"])[0].id == 1
    with pytest.raises(tg.DataError, match=f"column 'v' has the type {type_name}"):
        read_rows("in.parquet")


def test_infinite_time_is_a_rejected_row():
    duckdb.sql("copy (from (values (date 'infinity'), (date '2026-03-04')) as t(v)) to 'in.parquet'")
    row, rejected = read_rows("in.parquet")
    assert row.v == date(2026, 3, 4) and rejected.where == "in.parquet, row 1" and "column 'v'" in rejected.reason


def test_row_count_is_taken_from_row_groups():
    pq.write_table(pa.table({"v": range(6)}), "in.parquet")
    content = Path("in.parquet").read_bytes()
    row_count_field = b"\x16\x0c\x19\x1c"
    assert row_count_field in content
    Path("in.parquet").write_bytes(content.replace(row_count_field, b"\x16\x00\x19\x1c", 1))
    assert [row.v for row in read_rows("in.parquet")] == list(range(6))


def test_corrupt_footer_is_a_data_error():
    Path("in.parquet").write_bytes(b"PAR1" + b"\x19" * 9 + b"\x09\0\0\0PAR1")
    with pytest.raises(tg.DataError, match=r"in\.parquet cannot be read as Parquet: its footer is corrupt"):
        read_rows("in.parquet")


def test_fetch_is_bounded_by_row_group_sizes(monkeypatch):
    monkeypatch.setattr("tidegate.connectors.files.parquet_source.MAX_RECORD_BYTES", 1 << 20)
    table = pa.table({"v": [f"{n:100000}" for n in range(40)]})
    pq.write_table(table, "in.parquet", row_group_size=4)
    assert len(open_reader(tg.ParquetSource("in.parquet")).read(1000).records) <= 12


def test_delta_table_is_read_only_as_a_list_of_files():
    Path("table/_delta_log").mkdir(parents=True)
    Path("table/_delta_log/0.json").touch()
    pl.DataFrame({"v": [1]}).write_parquet("table/day=1/a.parquet", mkdir=True)
    with pytest.raises(tg.PlanError, match="Delta Lake"):
        tg.ParquetSource("table")
    assert read_rows(["table/day=1/a.parquet"])[0].v == 1


def test_decimal_of_over_38_digits_fails_only_if_its_column_is_read():
    pq.write_table(pa.table({"id": [1], "v": pa.array([Decimal(1)], pa.decimal256(50, 2))}), "in.parquet")
    assert read_rows("in.parquet", ["id"])[0].id == 1
    with pytest.raises(tg.DataError, match="column 'v' has the type DECIMAL"):
        read_rows("in.parquet")


def test_watching_source_does_not_repeat_widened_file():
    (writer,) = open_writers()
    publish_records(writer, {"v": 1})
    source = tg.ParquetSource("out", watch=True)
    source.setup(tg.ReadContext(Path("scratch")))
    reader = open_reader(source)
    assert [row.v for row in read_records(reader, 1)] == [1]
    position = reader.position()
    publish_records(writer, {"v": 2.5})
    split = source.splits()[0]
    source = tg.ParquetSource("out", watch=True)
    source.setup(tg.ReadContext(Path("scratch")))
    reader = open_reader(source, split, position)
    assert [len(reader.read(10).records) for _ in range(3)] == [0, 0, 0]
