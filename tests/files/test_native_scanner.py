"""Native parsing gives the results of the general parsers, which small inputs use."""

import math
import random
import struct
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest

from support.files import iter_chunks, read_source
from tidegate import CsvSource
from tidegate.compiler.plain_values import parse_plain_datetimes
from tidegate.connectors.formats import csv_reader, csv_scanner
from tidegate.connectors.formats.csv_tokenizer import CsvTokenizer
from tidegate.runtime.time import datetime_parsing

TYPES = {"id": int, "text": str, "price": float, "ok": bool, "at": datetime, "2026": int}
PLAIN_VALUES = {
    "id": ["0", "7", "-12", "123456789", "999999999999999999", ""],
    "text": ["a", "é😀", "a longer text than a view", "a b", "007", "", '"a,;\t"', '"a ""b""\nc"', '""', " x ", "\\"],
    "price": ["0.5", "-0.0", "3", "1e-7", "0.30000000000000004", '"2.5"', ""],
    "ok": ["true", "False", "TRUE", ""],
    "at": ["2024-02-29 23:59:59", "1969-12-31T00:00:00.5", "2026-01-01 00:00:00.123456", ""],
    "2026": ["1", " 2"],
}
AWKWARD_VALUES = [
    "NA",
    "007",
    "+1",
    "1.5",
    "-",
    "9" * 19,
    "nan",
    "yes",
    'a"b',
    '"a"b',
    ' "a"',
    '"a" ',
    "x\ry",
    "\udcff",
]
AWKWARD_VALUES += [
    "2023-02-29 00:00:00",
    "2026-01-01 00:00:00Z",
    "1 Jan 2026",
    "9007199254740993",
    "1e999",
    "x" * 70_000,
]


def generate_csv(rng):
    separator, line_end, awkward_rate = rng.choice(",;\t"), rng.choice(["\n", "\r\n"]), rng.choice([0, 0.01, 0.05])
    lines = [separator.join(TYPES), *[separator.join(["1", "a", "0.5", "true", "2026-01-01 00:00:00", "1"])] * 3]
    for _ in range(60):
        fields = [rng.choice(AWKWARD_VALUES if rng.random() < awkward_rate else PLAIN_VALUES[name]) for name in TYPES]
        irregular_rows = [[], [""] * len(TYPES), ['""'] * len(TYPES), fields[1:], [*fields, "x"], list(TYPES)]
        lines.append(separator.join(rng.choice(irregular_rows) if rng.random() < 2 * awkward_rate else fields))
    return "".join(line + line_end for line in lines).encode(errors="surrogateescape"), separator


@pytest.mark.parametrize("first_seed", [0, 20])
def test_scanner_matches_the_general_reader(write_file, monkeypatch, first_seed):
    scan_block, results = csv_scanner.scan_block, []
    monkeypatch.setattr(csv_scanner, "scan_block", lambda *a, **k: results.append(scan_block(*a, **k)) or results[-1])
    for seed in range(first_seed, first_seed + 20):
        rng = random.Random(seed)
        data, separator = generate_csv(rng)
        source = CsvSource(write_file("a.csv", data), types=TYPES, separator=separator, decimal=".", header_line=1)
        options = {"limit": rng.choice([5, 20, 10_000]), "columns": rng.choice([None, ["id"], ["text", "at", "2026"]])}
        outcomes = []
        for remaining_work in math.inf, 0:
            monkeypatch.setattr(csv_reader._SCANNER_WARM_UP, "remaining_work", remaining_work)
            outcomes.append(repr(read_source(source, **options)))
        assert outcomes[1] == outcomes[0], f"seed {seed}"
    assert sum(result is not None for result in results) > len(results) / 4


def test_scanner_reports_the_line_of_a_record(write_file, monkeypatch):
    monkeypatch.setattr(csv_reader._SCANNER_WARM_UP, "remaining_work", 0)
    (chunk,) = iter_chunks(CsvSource(write_file("a.csv", 'id,text\n1,"a\nb"\n2,c\n')))
    assert [chunk.locate(0), chunk.locate(1)] == [f"{chunk.locate(0)[:-2]} {line}" for line in (2, 4)]


def scan_column(texts, dtype):
    block = "".join(text + "\n" for text in texts).encode()
    return csv_scanner.scan_block(block, CsvTokenizer(",", True), 1, {0: dtype}, quotes_nulls=False)[1]["0"].to_list()


def test_numbers_equal_those_of_python():
    rng = random.Random(0)
    integers = [rng.randrange(-(10**digits) + 1, 10**digits) for digits in range(1, 19) for _ in range(200)]
    assert scan_column(map(str, integers), pl.Int64()) == integers

    texts = [repr(rng.uniform(-1, 1) * 10 ** rng.randrange(-9, 15)) for _ in range(10_000)]
    texts += [f"{rng.uniform(0, 10 ** rng.randrange(12)):.{rng.randrange(12)}f}" for _ in range(10_000)]
    texts += [f"{2**52 + n}.5{suffix}" for n in range(50) for suffix in ("", "1")]  # Ties, and just above them.
    actual = scan_column(texts, pl.Float64())
    assert [struct.pack("d", value) for value in actual] == [struct.pack("d", float(text)) for text in texts]


@pytest.mark.parametrize("has_zone", [False, True])
def test_iso_times_equal_those_of_python(monkeypatch, has_zone):
    monkeypatch.setattr(datetime_parsing._NATIVE_PARSER_WARM_UP, "remaining_work", 0)
    rng, epoch, texts, expected = random.Random(0), datetime(1970, 1, 1, tzinfo=UTC), [None], [None]
    for _ in range(5000):
        zone = timezone(timedelta(minutes=rng.randrange(-840, 840) * rng.randrange(2))) if has_zone else None
        value = datetime(1000, 1, 2, tzinfo=zone) + timedelta(microseconds=rng.randrange(283 * 10**15))
        texts.append(value.isoformat(rng.choice("T "), rng.choice(["seconds", "milliseconds", "microseconds"])))
        texts[-1] = texts[-1].replace("+00:00", "Z")
        parsed = datetime.fromisoformat(texts[-1])
        expected.append((parsed.replace(tzinfo=parsed.tzinfo or UTC) - epoch) // timedelta(microseconds=1))
    assert parse_plain_datetimes(pl.Series(texts), pl.Datetime("us", "UTC" if has_zone else None)) is not None
    assert datetime_parsing.parse_datetimes(pl.Series(texts), None)[0].to_list() == expected


@pytest.mark.parametrize(
    "text",
    [
        "2100-02-29 00:00:00",
        "2026-04-31 00:00:00",
        "2026-13-01 00:00:00",
        "2026-01-01 24:00:00",
        "2026-01-01 00:00:00.",
    ],
)
def test_invalid_times_are_left_to_the_general_parser(text):
    assert parse_plain_datetimes(pl.Series([text]), pl.Datetime("us")) is None
