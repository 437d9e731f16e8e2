"""What a text sink writes, its source reads back equal. Set TIDEGATE_TEST_SEEDS for a longer run."""

import math
import os
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import tidegate as tg
from support.files import iter_chunks, read_source, read_valid_records, write_all

TEXTS = [
    "",
    " ",
    "a",
    "NA",
    "007",
    "=1",
    "'=1",
    "'",
    "-5",
    "@",
    "+1 2",
    "\t",
    "\r",
    "\n",
    '"',
    ",",
    ";",
    "\\",
    "é",
    "c0",
]
MICROSECONDS = [0, -1, 1_772_636_700_000_000, 1_772_636_700_123_456]
VALUES_BY_DTYPE = {
    pl.Int64(): [0, -(2**63), 2**63 - 1, 14155550100],
    pl.UInt64(): [2**64 - 1],
    pl.Int8(): [-128, 5],
    pl.Int128(): [2**100],
    pl.Float64(): [0.1, -1e300, 5e-324, 2.0**60, math.nan, math.inf, -math.inf],
    pl.Float32(): [0.1, math.nan],
    pl.Boolean(): [True, False],
    pl.Decimal(38, 10): [Decimal("1234567890123456789012345678.0123456789"), Decimal("-1e-10"), Decimal(0)],
    pl.Binary(): [b"", b"\0\xff"],
    pl.Date(): [date(2026, 3, 4), date(1, 1, 1), date(9999, 12, 31)],
    pl.Time(): [time(), time(23, 59, 59, 999_999)],
    pl.Duration(): [timedelta(), timedelta(days=-3, microseconds=1), timedelta(seconds=90)],
    pl.Duration("ns"): [1, -1_000_000_001],
    pl.Datetime(): MICROSECONDS,
    pl.Datetime("ms"): [0, 1_772_636_700_123],
    pl.Datetime("ns", "America/New_York"): [-1, 1_793_511_000_000_000_001, 1_793_514_600_000_000_001],
    pl.Enum(["=a", " b"]): ["=a", " b"],
    pl.List(pl.Float64): [[], [None, math.inf, 0.1]],
    pl.Array(pl.Int64, 2): [[1, 2**60 + 1]],
    pl.Map(pl.Int64, pl.String): [{}, {1: "", 2: None}],
    pl.Struct({"at": pl.Datetime("us", "UTC"), "tags": pl.List(pl.Binary), "n": pl.Decimal(9, 2)}): [
        {"at": datetime(2026, 3, 4, tzinfo=UTC), "tags": [b"x"], "n": Decimal("1.10")},
        {"at": None, "tags": None, "n": None},
    ],
}
SINKS_AND_SOURCES = [
    (tg.CsvSink, tg.CsvSource),
    (lambda path: tg.CsvSink(path, escape_formulas=False, separator=";"), tg.CsvSource),
    (tg.JsonSink, tg.JsonSource),
]


def assert_round_trip(frame, sink, source, rng):
    split = rng.randrange(1, len(frame))
    write_all(sink("out"), frame[:split], frame[split:])
    chunks = list(iter_chunks(source("out", types=frame.schema), limit=rng.choice([5, 10_000]), reopen=True))
    assert [rejection for chunk in chunks for rejection in chunk.rejected] == []
    actual = pl.concat(chunk.records for chunk in chunks)
    assert actual.schema == frame.schema
    assert actual.equals(frame), (actual.rows(), frame.rows())


@pytest.mark.parametrize(("sink", "source"), SINKS_AND_SOURCES)
def test_every_type(sink, source):
    rng = random.Random(0)
    columns = [
        pl.Series(f"c{index}", [*values, *[None] * (8 - len(values))], dtype)
        for index, (dtype, values) in enumerate(VALUES_BY_DTYPE.items())
    ]
    assert_round_trip(pl.DataFrame(columns), sink, source, rng)


@pytest.mark.parametrize(("sink", "source"), SINKS_AND_SOURCES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("TIDEGATE_TEST_SEEDS", "10"))))
def test_random_text_and_column_names(sink, source, seed):
    rng = random.Random(seed)
    names = rng.sample(["c0", "@timestamp", "a;b", " padded  name", "7", "2026-03-04", "# x"], 1 + seed % 3)
    alphabet = rng.sample(TEXTS, 4)
    columns = {
        name: [rng.choice([None, name, "".join(rng.choices(alphabet, k=rng.randrange(3)))]) for _ in range(20)]
        for name in names
    }
    assert_round_trip(pl.DataFrame(columns, dict.fromkeys(names, pl.String)), sink, source, rng)


def test_apostrophes_in_other_files_are_data(write_file):
    assert read_valid_records(tg.CsvSource(write_file("a.csv", "note\n'=1\n"))) == [{"note": "'=1"}]


def test_renamed_csv_output_keeps_padding_and_empty_strings():
    records = [{"n": n, "text": text} for n, text in enumerate([" a", "b ", "", None])]
    write_all(tg.CsvSink("out"), records)
    assert read_valid_records(tg.CsvSource(next(Path("out").glob("*.csv")).rename("a.csv"))) == records


@pytest.mark.parametrize(
    ("dtype", "text"),
    [
        (pl.Decimal(9, 2), "1.234"),
        (pl.Decimal(9, 2), "1e-3"),
        (pl.Int8, "128"),
        (datetime, "2026-03-04T00:00:00.0000001"),
        (pl.Datetime("ms"), "2026-03-04T00:00:00.0001"),
        (pl.Datetime("ns"), "9999-03-04"),
        (timedelta, "soon"),
        (list[int], "[1.5]"),
    ],
)
def test_declared_type_never_rounds(write_file, dtype, text):
    records, (rejection,) = read_source(tg.CsvSource(write_file("a.csv", f"v\n{text}\n"), types={"v": dtype}))
    assert records == [] and text in rejection.reason
