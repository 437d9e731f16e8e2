"""Avro container files, written and read by fastavro."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import fastavro
import pytest

import tidegate as tg
from support.formats import define_record
from tidegate.runtime.source import ReadContext

SCHEMA = define_record(id="long", name=["null", "string"])
RECORDS = [{"id": index, "name": None if index % 3 else f"name {index}"} for index in range(500)]


def write_file(path, records=RECORDS, schema=SCHEMA, **options):
    with path.open("wb") as file:
        fastavro.writer(file, schema, records, sync_interval=300, **options)
    return path


def read_rows(source):
    return [dict(row) for row in tg.Job("read").read(source).collect(inline=True)]


def read_directory(directory):
    return [row for path in sorted(directory.glob("*.avro")) for row in fastavro.reader(path.open("rb"))]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "bzip2", "xz", "zstandard"])
def test_source_reads_every_codec(tmp_path, codec):
    assert read_rows(tg.AvroSource(write_file(tmp_path / "a.avro", codec=codec))) == RECORDS


def test_source_resumes_at_every_position(tmp_path):
    source, position, ids = tg.AvroSource(write_file(tmp_path / "a.avro")), None, []
    [split] = source.splits()
    while chunk := (reader := source.open(split, position, ReadContext(tmp_path))).read(37):
        ids, position = ids + chunk.records["id"].to_list(), reader.position()

    assert ids == list(range(500))
    write_file(tmp_path / "a.avro")
    with pytest.raises(tg.DataError, match="has changed"):
        source.open(split, position, ReadContext(tmp_path))


def test_watched_file_is_read_up_to_its_last_complete_block(tmp_path):
    content = (path := write_file(tmp_path / "a.avro")).read_bytes()
    path.write_bytes(content[:10])
    reader, ids = tg.AvroSource(path, watch=True).open_file(str(path), None, ReadContext(Path())), []
    for size in (20, len(content) // 2, len(content)):
        path.write_bytes(content[:size])
        while chunk := reader.read(1000):
            ids += chunk.records["id"].to_list()

    assert ids == list(range(500))


def test_files_with_different_schemas_are_one_table(tmp_path):
    write_file(tmp_path / "a.avro", [{"id": 1}], define_record(id="int"))
    write_file(tmp_path / "b.avro", [{"name": "x", "id": 2}], define_record(name="string", id="long"))
    reader_schema = define_record(id="long", name=("string", {"default": "unknown"}))

    assert sorted(map(str, read_rows(tg.AvroSource(tmp_path / "*.avro")))) == [
        "{'id': 1, 'name': None}",
        "{'id': 2, 'name': 'x'}",
    ]
    assert {"id": 1, "name": "unknown"} in read_rows(tg.AvroSource(tmp_path / "*.avro", schema=reader_schema))


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda content: content[:-5], "is truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "sync marker"),
        (lambda content: content[:-17] + b"\x7f" + content[-16:], "is corrupt"),
        (lambda content: b"id,name\n", "not an Avro container file"),
    ],
)
def test_corrupt_file_is_an_error_that_names_it(tmp_path, corrupt, expected):
    path = write_file(tmp_path / "a.avro")
    path.write_bytes(corrupt(path.read_bytes()))

    with pytest.raises(tg.TidegateError, match=rf"a\.avro.*{expected}"):
        read_rows(tg.AvroSource(path))


def test_sink_derives_a_schema_with_exact_types(tmp_path):
    at = datetime(2026, 1, 2, 3, 4, 5, 6, UTC)
    records = [{"at": at, "price": Decimal("1.10"), "user": {"tags": ["a"]}, "wait": timedelta(1), "note": None}]
    job = tg.Job("write")
    job.read(records).write(tg.AvroSink(tmp_path / "out"))
    job.run(inline=True)

    assert read_directory(tmp_path / "out") == [records[0] | {"wait": 86_400 * 10**6}]
    assert read_rows(tg.AvroSource(tmp_path / "out")) == records


def test_sink_rejects_only_the_record_that_does_not_fit_its_schema(tmp_path):
    job = tg.Job("write", on_error="dead_letters")
    job.read([*RECORDS[:9], {"id": 0.5}, *RECORDS[9:20]]).write(tg.AvroSink(tmp_path / "out", schema=SCHEMA))
    job.run(inline=True)

    assert read_directory(tmp_path / "out") == RECORDS[:20]
