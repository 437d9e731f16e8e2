"""Behaviour common to all file sources: file discovery, resuming, and resource limits."""

import gzip
import os
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest

from support.files import copy_source, iter_chunks, read_valid_records, to_builtin_records
from tidegate import CsvSource, DataError, ParquetSource, PlanError, ReadContext, TextSource

CONTEXT = ReadContext(Path("state"))
NUMBERS = "n,m\n" + "".join(f"{n},{n % 7}\n" for n in range(1000, 9000))


def test_paths_globs_and_directories(write_file, monkeypatch):
    for name in "in/10.txt", "in/2.txt", "in/sub/[3].txt", "in/.hidden", "in/_SUCCESS", "in/_tmp/x.txt":
        write_file(name, name)
    assert TextSource("in").splits() == TextSource("in/*").splits() == ["in/2.txt", "in/10.txt", "in/sub/[3].txt"]
    assert read_valid_records(TextSource("in/sub/[3].txt")) == ["in/sub/[3].txt"]
    source = TextSource([Path("in/10.txt"), "./in/*.txt"])
    monkeypatch.chdir("in")
    assert read_valid_records(source) == ["in/10.txt", "in/2.txt"]
    assert source.describe() == "TextSource(in/10.txt, ./in/*.txt)"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a.csv", "no file or directory 'a.csv' in"),
        ("*.csv", "No file matches"),
        (".", "watch=True"),
        ([], "takes a path"),
    ],
)
def test_missing_input_raises_plan_error(path, message):
    with pytest.raises(PlanError, match=message):
        CsvSource(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(NUMBERS.encode())[:-20], "truncated"),
        (gzip.compress(NUMBERS.encode())[:-8] + b"12345678", "corrupt"),
        (b"PK\x03\x04...", "zip archive"),
    ],
    ids=["truncated", "corrupt", "zip"],
)
def test_unreadable_file_error_names_cause(write_file, content, message):
    with pytest.raises(DataError, match=message):
        read_valid_records(CsvSource(write_file("a.csv", content)))


def get_position_after(source, count):
    reader = copy_source(source).open(source.splits()[0], None, CONTEXT)
    while count and (chunk := reader.read(min(count, 1000))):
        count -= len(chunk.records)
    return reader.position()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("old", "new"), [("n,m", "m,n"), ("\n3001,", "\n3002,"), ("3001,5\n", ""), (NUMBERS[99:], "")])
def test_change_before_position_is_detected(write_file, compress, old, new):
    position = get_position_after(CsvSource(write_file("a", compress(NUMBERS.encode()))), 4000)
    write_file("edited", compress(NUMBERS.replace(old, new).encode()))
    os.replace("edited", "a")
    with pytest.raises(DataError, match="--fresh"):
        CsvSource("a").open("a", position, CONTEXT)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_resume_succeeds_after_fixing_row_beyond_position(write_file, compress):
    position = get_position_after(
        CsvSource(write_file("a", compress(NUMBERS.replace("5000,", "oops,").encode()))), 4000
    )
    chunk = CsvSource(write_file("a", compress(NUMBERS.encode()))).open("a", position, CONTEXT).read(1)
    assert (to_builtin_records(chunk.records), chunk.locate(0)) == ([{"n": 5000, "m": 2}], "a, line 4002")


def test_file_replaced_during_read_raises(write_file):
    reader = CsvSource(write_file("a", NUMBERS)).open("a", None, CONTEXT)
    reader.read(10)
    write_file("a", NUMBERS.replace(",", "0,"))
    with pytest.raises(DataError, match="has changed"):
        reader.read(10)


def test_a_finished_file_may_be_moved_but_not_edited(write_file):
    source = CsvSource(write_file("a", NUMBERS))
    position = get_position_after(source, 8000)
    source.check_ended("a", position)
    write_file("a", NUMBERS + "1,1\n")
    with pytest.raises(DataError, match="--fresh"):
        source.check_ended("a", position)
    os.remove("a")
    source.check_ended("a", position)


def test_progress_and_limits(write_file):
    source = CsvSource(write_file("a", NUMBERS))
    progress_values = [
        source.progress("a", position) for position in (None, *(get_position_after(source, n) for n in (4000, 8000)))
    ]
    assert [round(bytes_read / size, 2) for bytes_read, size in progress_values] == [0, 0.5, 1]
    assert all(len(chunk.records) < 2200 for chunk in list(iter_chunks(source, limit=2000))[1:])


def test_readers_hold_no_descriptors(write_file):
    source = copy_source(CsvSource([write_file(f"{n}.gz", gzip.compress(b"a\n1\n2\n")) for n in range(100)]))
    source.open("0.gz", None, CONTEXT).read(1)
    descriptor_count = len(os.listdir("/dev/fd"))
    readers = [source.open(split, None, CONTEXT) for split in source.splits()]
    assert all(len(reader.read(1).records) == 1 for reader in readers)
    assert len(os.listdir("/dev/fd")) < descriptor_count + 10


def test_parquet():
    frame = pl.DataFrame({"n": range(100), "at": datetime(2026, 3, 4), "user": [{"id": 1}] * 100})
    frame.write_parquet("[1].parquet", row_group_size=30)
    frame.select(User="user", N=pl.col("n") + 0.5).write_parquet("[2].parquet")
    source = ParquetSource(".")
    assert source.schema() == {"n": pl.Float64, "at": pl.Datetime("us"), "user": pl.Struct({"id": pl.Int64})}
    records = read_valid_records(source, limit=7, reopen=True)
    assert records[:100] == frame.to_dicts()
    assert (len(records), records[-1]) == (200, {"n": 99.5, "at": None, "user": {"id": 1}})
    chunk = list(iter_chunks(source, limit=40, columns=["n", "other"]))[1]
    assert (chunk.records.columns, chunk.locate(1)) == (["n"], "./[1].parquet, row 42")
    assert chunk.whole().equals(frame[40:80])


def test_parquet_errors(write_file):
    pl.DataFrame({"n": range(100)}).write_parquet("a.parquet")
    position = get_position_after(ParquetSource("a.parquet"), 10)
    pl.DataFrame({"n": range(1, 101)}).write_parquet("a.parquet")
    with pytest.raises(DataError, match="--fresh"):
        ParquetSource("a.parquet").open("a.parquet", position, CONTEXT)
    pl.DataFrame({"n": ["007"]}).write_parquet("b.parquet")
    with pytest.raises(DataError, match="'n' is String, and in other files Int64"):
        ParquetSource("*.parquet").schema()
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        ParquetSource(write_file("c.csv", NUMBERS)).schema()
