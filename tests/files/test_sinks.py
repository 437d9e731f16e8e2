import json
import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tidegate as tg
from support.files import create_write_context, read_valid_records, write_all
from tidegate.runtime.rows import get_row_type

FORMATS = pytest.mark.parametrize(
    ("sink", "source"), [(tg.CsvSink, tg.CsvSource), (tg.JsonSink, tg.JsonSource), (tg.ParquetSink, tg.ParquetSource)]
)


def list_part_files():
    return sorted(Path("out").rglob("part-*"))


def read_output_text():
    return "".join(part.read_text() for part in list_part_files())


def make_records(*values):
    return [{"n": value} for value in values]


@FORMATS
def test_output_is_visible_only_after_commit_and_staging_is_removed(sink, source):
    writer = sink("out").open(create_write_context())
    assert os.listdir() == []
    writer.write(make_records(1, 2))
    transaction = writer.prepare(1, close=True)
    assert not Path("out").exists()
    writer.commit(transaction)
    writer.commit(transaction)
    assert read_valid_records(source("out")) == make_records(1, 2) and not Path("out/_SUCCESS").exists()
    writer.close(finished=True)
    assert sorted(Path().rglob("*")) == [Path("out"), Path("out/_SUCCESS"), *list_part_files()]


@FORMATS
def test_recovery_commits_only_checkpointed_prefix_of_open_file(sink, source):
    stale_writer = sink("out", roll_every="1h").open(create_write_context())
    stale_writer.write(make_records(1))
    assert stale_writer.prepare(1, close=False) is None
    transaction = stale_writer.in_progress()
    stale_writer.write(make_records(2))
    for attempt in 1, 2:
        writer = sink("out").open(create_write_context(attempt=attempt, restored=True))
        writer.commit(transaction)
        writer.recovered([transaction])
        with pytest.raises(FileNotFoundError):
            stale_writer.write(make_records(3))
        assert read_valid_records(source("out")) == make_records(1)


def test_commit_fails_for_missing_staged_file_but_not_for_consumed_output():
    writer = tg.CsvSink("out").open(create_write_context())
    for checkpoint in range(20):
        writer.write(make_records(checkpoint))
        writer.commit(transaction := writer.prepare(checkpoint, close=True))
    shutil.rmtree("out")
    writer.commit(transaction)
    assert list_part_files() == [] and sum(path.is_file() for path in Path().rglob("*")) == 1
    writer.write(make_records(1))
    transaction = writer.prepare(20, close=True)
    next(Path().rglob("*.staged")).unlink()
    with pytest.raises(tg.DataError, match="is missing"):
        writer.commit(transaction)


class InjectedCrashError(Exception):
    pass


@FORMATS
@pytest.mark.parametrize("seed", range(6))
def test_output_is_exactly_once_with_crashes_at_any_file_operation(sink, source, seed, monkeypatch):
    rng, consumed, names = random.Random(seed), Path("consumed"), count()
    sink = sink("out", partition_by="k", roll_every="1h", roll_bytes=rng.choice([40, 2000]))

    def inject_crashes(operation):
        def call_or_crash(*args, **options):
            if rng.random() < 0.04:
                raise InjectedCrashError
            return operation(*args, **options)

        return call_or_crash

    consumed.mkdir()
    position, pending = 0, []
    for attempt in range(500):
        with monkeypatch.context() as patch:
            for name in "rename", "unlink", "fsync":
                patch.setattr(os, name, inject_crashes(getattr(os, name)))
            try:
                writer = sink.open(create_write_context(attempt=attempt, restored=position > 0))
                for transaction in pending:
                    writer.commit(transaction)
                writer.recovered(pending)
                while position < 30:
                    for n in range(position, position + 5):
                        writer.write([{"n": n, "k": n % 2}])
                    prepared = writer.prepare(position, close=position == 25)
                    position, pending = position + 5, list(filter(None, [prepared, writer.in_progress()]))
                    if prepared:
                        writer.commit(prepared)
            except InjectedCrashError:
                writer = None
        for part in list_part_files():
            part.rename(consumed / str(next(names)))
        if writer:
            break
    assert Counter(row["n"] for row in read_valid_records(source(consumed))) == Counter(range(30))


def test_first_file_rolls_immediately_and_later_files_within_a_minute():
    now, commit_times = 0, []
    writer = tg.CsvSink("out").open(create_write_context(clock=lambda: now))
    for now in range(0, 1800, 5):
        writer.write(make_records(now))
        if transaction := writer.prepare(now, close=False):
            writer.commit(transaction)
            commit_times.append(now)
    assert commit_times[0] == 0 and max(np.diff(commit_times)) <= 60 and len(commit_times) < 40


def test_files_roll_by_size():
    write_all(tg.CsvSink("out", roll_bytes=1000), pl.DataFrame({"n": range(2000)}))
    assert max(part.stat().st_size for part in list_part_files()) <= 1000 and len(list_part_files()) < 15
    assert read_valid_records(tg.CsvSource("out")) == make_records(*range(2000))


def test_new_run_does_not_mix_output_with_previous_run(write_file):
    write_all(tg.CsvSink("out", partition_by="n"), make_records(1), run="old")
    write_file("out/notes.md", "mine")
    with pytest.raises(tg.DataError, match="--fresh"):
        tg.CsvSink("out").open(create_write_context())
    early_writer = tg.CsvSink("out").open(create_write_context(subtask=1, fresh=True))
    early_writer.write(make_records(2))
    tg.CsvSink("out").open(create_write_context(fresh=True))
    assert os.listdir("out") == ["notes.md"]
    early_writer.commit(early_writer.prepare(1, close=True))
    tg.CsvSink("out").open(create_write_context(fresh=True, attempt=1))
    assert read_output_text() == "n\n2\n"
    write_file("out/mine.csv", "n\n3\n")
    with pytest.raises(tg.DataError, match="did not write"):
        tg.CsvSink("out").open(create_write_context(run="newer", fresh=True))
    assert len(os.listdir("out")) == 3


def test_steps_can_share_output_directory():
    writers = [tg.JsonSink("out").open(create_write_context(step=step)) for step in "ab"]
    for n, writer in enumerate(writers):
        writer.write(make_records(n))
    for writer in writers:
        writer.recovered([])
        writer.commit(writer.prepare(1, close=True))
    assert sorted(read_output_text().split()) == ['{"n":0}', '{"n":1}']


def test_empty_result_is_readable_empty_directory():
    write_all(tg.CsvSink("out"))
    write_all(tg.JsonSink("none", marker=False))
    assert os.listdir() == ["out"] and read_valid_records(tg.CsvSource("out")) == []


@FORMATS
def test_partition_keys_cannot_escape_output_directory(sink, source):
    records = [{"n": n, "key": key} for n, key in enumerate(["../../x", "/etc", "..", "a=b/c", "007", "é %2F", None])]
    write_all(sink("out", partition_by="key"), records)
    assert os.listdir() == ["out"] and {len(part.parts) for part in list_part_files()} == {3}
    assert sorted(read_valid_records(source("out")), key=lambda row: row["n"]) == records
    with pytest.raises(tg.DataError, match="too long"):
        write_all(sink("long", partition_by="key"), [{"n": 1, "key": "x" * 300}])


def test_partitions_by_date():
    local = pl.Series([datetime(2026, 3, 4, 23)]).dt.replace_time_zone("America/New_York")
    batches = pl.DataFrame({"at": local}), [{"at": 86_400}], pl.DataFrame({"at": "5 Mar 2026"})
    write_all(tg.JsonSink("out", partition_by_date="at", time_unit="s"), *batches)
    assert [part.parent.name for part in list_part_files()] == ["date=1970-01-02", "date=2026-03-04", "date=2026-03-05"]


def test_partitions_preserve_order_across_batch_representations():
    batches = [{"k": "a", "n": 1}], [{"k": "b", "n": 2}, {"k": "a", "n": 3}], pl.DataFrame({"k": "a", "n": 4.5})
    write_all(tg.CsvSink("out", partition_by="k"), *batches, pl.DataFrame({"k": "a", "n": "x"}))
    assert read_output_text().split() == ["k,n", "a,1", "a,3", "a,4.5", "a,x", "k,n", "b,2"]


def test_csv_field_encoding():
    zoned = pl.Series([datetime(2013, 3, 4)]).dt.replace_time_zone("America/New_York")
    values = [datetime(2013, 3, 4, 1, 2, 3, 500_000), date(2013, 3, 4), time(1, 2), timedelta(seconds=90), b"\x01"]
    columns = [zoned, pl.Series([2**100], dtype=pl.Int128), pl.Series([{"a": [1]}]), *(pl.Series([v]) for v in values)]
    write_all(tg.CsvSink("out"), pl.DataFrame(dict(zip("abcdefgh", columns))))
    assert read_output_text().splitlines()[1] == (
        f'2013-03-04T00:00:00-05:00,{2**100},"{{""a"":[1]}}",2013-03-04T01:02:03.500,2013-03-04,01:02:00,PT1M30S,01'
    )


def test_formulas_are_escaped():
    field_values = ["=1+1", "@x", "+a", "-2+3", "-5", "+1.5e3", "a=b"]
    write_all(tg.CsvSink("out"), [{"=h": field_value, "n": -1} for field_value in field_values])
    assert read_output_text().replace(",-1", "").split() == [
        "'=h,n",
        "'=1+1",
        "'@x",
        "'+a",
        "'-2+3",
        "-5",
        "+1.5e3",
        "a=b",
    ]
    write_all(tg.CsvSink("out", escape_formulas=False, separator=";"), [("=1", 2)], run="next", fresh=True)
    assert read_output_text() == "column_0;column_1\n=1;2\n"


@dataclass
class Bid:
    price: int


def test_any_record_can_be_written():
    row = get_row_type(("a b",))(1)
    records = [Bid(1), row, (1, "x"), 5, {"v": np.int64(1), "at": datetime(2026, 3, 4), "row": [row]}, {"v": "x"}]
    write_all(tg.JsonSink("out"), records, pl.DataFrame({"at": datetime(2026, 3, 4)}), pl.DataFrame({"b": b"a"}))
    assert list(map(json.loads, read_output_text().splitlines())) == [
        *({"price": 1}, {"a b": 1}, {"column_0": 1, "column_1": "x"}, {"value": 5}),
        *({"v": 1, "at": "2026-03-04T00:00:00", "row": [{"a b": 1}]}, {"v": "x"}),
        *({"at": "2026-03-04T00:00:00"}, {"b": "YQ=="}),
    ]
    write_all(tg.TextSink("lines", compression="gzip"), ["a", 1], pl.DataFrame({"x": ["b"]}))
    assert read_valid_records(tg.TextSource("lines")) == ["a", "1", "b"]


@FORMATS
def test_columns_may_change_between_writes(sink, source):
    write_all(sink("out"), [{"a": 1, "b": None}], [{"b": "x", "a": 1.5}], [{"a": 2}], [{"a": 3, "c": True}])
    assert [list(row.values()) for row in read_valid_records(source("out"))] == [
        *([1, None, None], [1.5, "x", None], [2, None, None], [3, None, True])
    ]
    assert len(list_part_files()) == (2 if sink is tg.CsvSink else 1)


def test_parquet_stores_int128_as_numeric_type():
    small, large = (pl.DataFrame({"n": pl.Series([n], dtype=pl.Int128)}) for n in (1, 2**100))
    write_all(tg.ParquetSink("out"), small, large)
    assert pl.read_parquet("out").schema == {"n": pl.Decimal(38, 0)}
    assert pl.read_parquet("out")["n"].to_list() == [1, 2**100]


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("partition_by", [(), "k"])
def test_output_directory_is_readable_by_duckdb_polars_and_pandas(finished, partition_by):
    duckdb, pandas = pytest.importorskip("duckdb"), pytest.importorskip("pandas")
    for name, sink in ("csv", tg.CsvSink), ("jsonl", tg.JsonSink), ("parquet", tg.ParquetSink):
        writer = sink(name, partition_by=partition_by).open(create_write_context())
        for checkpoint in range(2):
            writer.write(pl.DataFrame({"k": ["a", "b"], "n": pl.Series([1, 2], dtype=pl.Int128)}))
            writer.commit(writer.prepare(checkpoint, close=True))
        writer.write([{"k": "a", "n": 100}])
        writer.close(finished)
        assert duckdb.sql(f"select sum(n), count(distinct k) from '{name}/**/*.{name}'").fetchall() == [(6, 2)]
    for frame in pl.scan_csv("csv"), pl.scan_ndjson("jsonl"), pl.scan_parquet("parquet"):
        assert frame.select(pl.sum("n"), pl.col("k").n_unique()).collect().row(0) == (6, 2)
    assert pandas.read_parquet("parquet").groupby("k")["n"].sum().to_dict() == {"a": 2, "b": 4}
    assert sum(pandas.read_csv(part)["n"].sum() for part in Path("csv").rglob("*.csv")) == 6


def write_files(*batches):
    """Write each of `batches` to one file, from a separate subtask."""
    writers = [tg.ParquetSink("out").open(create_write_context(subtask=subtask)) for subtask in range(len(batches))]
    for writer, batch in zip(writers, batches):
        writer.write(batch)
        writer.commit(writer.prepare(1, close=True))
    for writer in writers:
        writer.close(finished=True)


def test_finished_parquet_directory_has_one_schema():
    duckdb, pandas = pytest.importorskip("duckdb"), pytest.importorskip("pandas")
    write_files([{"n": 1, "note": None}], [{"note": "x", "n": 1.5, "late": True}])
    expected = [(1, None, None), (1.5, "x", True)]
    assert duckdb.sql("from 'out/*.parquet'").fetchall() == pl.read_parquet("out").rows() == expected
    assert pandas.read_parquet("out")["n"].tolist() == [1, 1.5] and os.listdir() == ["out"]


def test_schema_unification_never_changes_values():
    write_files(make_records(2**53 + 1), make_records(1.5))
    assert pl.read_parquet("out")["n"].to_list() == [2**53 + 1, 1.5]


def test_invalid_options_are_rejected(write_file):
    for path, options in (write_file("a.csv", ""), {}), ("out", {"roll_bytes": "1MB"}), ("out", {"partition_by": len}):
        with pytest.raises(tg.PlanError):
            tg.CsvSink(path, **options)
    with pytest.raises(tg.DataError, match="partitioned by 'nope'"):
        write_all(tg.CsvSink("out", partition_by="nope"), make_records(1))
