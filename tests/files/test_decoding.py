"""Compression formats, byte-order marks and line endings."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from compression import zstd
from pathlib import Path

import pytest

from support.files import UnboundedSourceDriver, read_valid_records
from tidegate import CsvSource, DataError, TextSource

LINES = [f"line {n * n}" for n in range(3000)]
CONTENT = "".join(f"{line}\n" for line in LINES).encode()
STREAM_COMPRESSORS = [gzip.compress, zlib.compress, bz2.compress, lzma.compress, zstd.compress]


def create_zip(content, names=("a.txt", "__MACOSX/._a.txt")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def create_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return buffer.getvalue()


@pytest.mark.parametrize("compress", [*STREAM_COMPRESSORS, create_zip])
def test_compressed_file_is_read_and_restored(write_file, compress):
    assert read_valid_records(TextSource(write_file("a", compress(CONTENT))), limit=700, reopen=True) == LINES
    with pytest.raises(DataError, match=r"truncated|zip archive"):
        read_valid_records(TextSource(write_file("a", compress(CONTENT)[:-30])))


@pytest.mark.parametrize("compress", STREAM_COMPRESSORS)
def test_concatenated_streams(write_file, compress):
    assert read_valid_records(TextSource(write_file("a", compress(CONTENT[:999]) + compress(CONTENT[999:])))) == LINES


@pytest.mark.parametrize("compress", [*STREAM_COMPRESSORS, create_zip, lambda data: data.decode().encode("utf-16")])
def test_watched_file_is_decoded_while_it_is_written(write_file, compress):
    data, watcher = compress(CONTENT), UnboundedSourceDriver(TextSource("a", watch=True), Path("state"))
    for length in 1, 3, 9, len(data) // 2, len(data):
        write_file("a", data[:length])
        watcher.read_until_caught_up()
    assert watcher.records == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_tar(), "tar archive"),
        (create_zip(b"", ["a", "b"]), "zip archive of 2 files"),
        (create_zip(b"", ["[Content_Types].xml"]), "Excel"),
        ("a,b\n".encode("utf-16-le"), "utf-16-le"),
    ],
    ids=["tar", "zip", "xlsx", "utf-16 without a mark"],
)
def test_unsupported_format_is_named(write_file, content, message):
    with pytest.raises(DataError, match=message):
        CsvSource(write_file("a", content)).schema()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_byte_order_mark_selects_encoding(write_file, encoding, compress):
    source = CsvSource(write_file("a", compress("\ufeffname\tn\r\nZoë\t1\r\nBo\t2\r\n".encode(encoding))))
    assert read_valid_records(source, limit=1, reopen=True) == [{"name": "Zoë", "n": 1}, {"name": "Bo", "n": 2}]


def test_cr_line_endings_with_lf_in_quoted_field(write_file):
    assert read_valid_records(CsvSource(write_file("a", 'a,b\rx,"y\nz"\r'))) == [{"a": "x", "b": "y\nz"}]
