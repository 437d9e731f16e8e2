"""Records do not depend on where the input is split: at a block boundary, a restore position or a partial write."""

import csv
import gzip
import io
import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from support.files import UnboundedSourceDriver, iter_chunks, read_source
from tidegate import CsvSource, JsonSource, TextSource

TEXT_FRAGMENTS = ["a", "é", "😀", ",", ";", '"', "\n", "\r\n", " ", "007", "\\", "{"]


def generate_records(rng):
    def generate_text():
        return "x" + "".join(rng.choices(rng.choice([TEXT_FRAGMENTS, TEXT_FRAGMENTS[:3]]), k=rng.randrange(6))) + "z"

    def randomly_nullify(value):
        return None if rng.random() < 0.15 else value

    first = {"id": 0, "text": "first", "price": 0.5, "note": "x"}
    other_rows = (
        {
            "id": n,
            "text": randomly_nullify(generate_text()),
            "price": randomly_nullify(n / 4),
            "note": randomly_nullify(generate_text()),
        }
        for n in range(1, 40)
    )
    return [first, *other_rows]


def encode_csv(rng, rows):
    """Return the file content, and the start line numbers of the valid and the malformed rows."""
    out, valid_lines, malformed_lines = io.StringIO(), [], []
    separator, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    writer = csv.writer(out, delimiter=separator, lineterminator=end, quoting=rng.choice([0, csv.QUOTE_ALL]))
    writer.writerow(rows[0])
    for row in rows:
        valid_lines.append(out.getvalue().count("\n") + 1)
        writer.writerow(row.values())
        if row["id"] > 5 and rng.random() < 0.08:
            malformed_lines.append(out.getvalue().count("\n") + 1)
            out.write(
                separator.join(rng.choice([["1", "x"], ["1", "x", "1", "y", "z"], ["1", '"x"y', "1", "z"]])) + end
            )
        elif rng.random() < 0.05:
            out.write(rng.choice(["", separator * 3]) + end)
    return out.getvalue().encode(), valid_lines, malformed_lines


def encode_json(rng, rows):
    lines, valid_lines, malformed_lines = [], [], []
    for row in rows:
        lines.append(json.dumps(row, ensure_ascii=rng.random() < 0.5))
        valid_lines.append(len(lines))
        if rng.random() < 0.08:
            lines.append(rng.choice(['{"id": "x"}', '{"id": 1', "7"]))
            malformed_lines.append(len(lines))
        elif rng.random() < 0.05:
            lines.append("")
    return ("\n".join(lines) + "\n").encode(), valid_lines, malformed_lines


def parse_line_numbers(locations):
    return [int(location.rpartition(" ")[2]) for location in locations]


FORMATS = pytest.mark.parametrize(("source", "encode"), [(CsvSource, encode_csv), (JsonSource, encode_json)])


@FORMATS
@pytest.mark.parametrize("seed", range(20))
def test_records_are_independent_of_block_size_and_restore(write_file, source, encode, seed):
    rng = random.Random(seed)
    rows = generate_records(rng)
    data, valid_lines, malformed_lines = encode(rng, rows)
    write_file("a", gzip.compress(data) if seed % 3 == 0 else data)
    for limit in 1, rng.randrange(2, 12), 10_000:
        names = rng.choice([list(rows[0]), ["id"], ["id", "text"]])
        options = {"limit": limit, "columns": names, "reopen": rng.random() < 0.5}
        actual, rejected = read_source(source("a"), **options)
        assert actual == [{name: row[name] for name in names} for row in rows]
        assert parse_line_numbers(rejection.where for rejection in rejected) == malformed_lines
    locations = [
        chunk.locate(index) for chunk in iter_chunks(source("a"), limit=7) for index in range(len(chunk.records))
    ]
    assert parse_line_numbers(locations) == valid_lines


@FORMATS
@pytest.mark.parametrize("seed", range(20))
def test_file_appended_at_arbitrary_byte_offsets(source, encode, seed):
    rng = random.Random(seed)
    rows = generate_records(rng)
    data, _, malformed_lines = encode(rng, rows)
    data = gzip.compress(data) if seed % 4 == 0 else data
    watcher = UnboundedSourceDriver(source("a", watch=True), Path("state"))
    offsets = sorted({*rng.sample(range(len(data)), 20), *rng.sample(range(60), 4), 0, len(data)})
    for start, stop in pairwise(offsets):
        with open("a", "ab") as file:
            file.write(data[start:stop])
        watcher.poll_splits(rng.choice([1, 1000]))
        rng.choice([watcher.take_checkpoint, watcher.simulate_crash, watcher.poll_splits])()
    assert watcher.read_until_caught_up() == rows
    assert parse_line_numbers(rejection.where for rejection in watcher.rejected) == malformed_lines


def test_text_lines(write_file):
    records, (rejection,) = read_source(
        TextSource(write_file("a.txt", b"\xef\xbb\xbfa \r\n\n\xff\nb\x0cc")), limit=2, reopen=True
    )
    assert records == ["a ", "", "b\x0cc"]
    assert rejection.where == "a.txt, line 3"
