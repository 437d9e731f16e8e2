"""The layout of Avro's object container files. Parsers raise `IndexError` if they need more bytes."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from tidegate.connectors.formats.avro.defaults import encode_default
from tidegate.connectors.formats.avro.schema import AvroType, parse_schema
from tidegate.connectors.formats.varints import decode_varint, encode_varint
from tidegate.state.optional_dependencies import require_module

MAX_BLOCK_BYTES = 128 << 20  # Before and after decompression.
SYNC_MARKER_BYTES = 16
_MAGIC = b"Obj\1"
_MAX_BATCH_BYTES = 4 << 20  # No further block is decompressed once a batch has this size.
_METADATA_TYPE = AvroType("map", children=(AvroType("string"),))
_DECOMPRESSOR_CLASSES = {"bzip2": "bz2.BZ2", "xz": "lzma.LZMA", "zstandard": "compression.zstd.Zstd"}
_TOO_LARGE_MESSAGE = f"A block exceeds the limit of {MAX_BLOCK_BYTES >> 20} MiB. Write the file with smaller blocks."


class Block(NamedTuple):
    datum_count: int
    data: bytes
    stored_size: int


@dataclass(frozen=True)
class Header:
    schema: AvroType
    codec: str
    sync_marker: bytes
    size: int

    def parse_blocks(self, data: bytes) -> list[Block]:
        """Return the complete blocks at the start of `data`, at least one."""
        blocks = [self._parse_block(data, 0)]
        offset, total_bytes = blocks[0].stored_size, len(blocks[0].data)
        with suppress(IndexError, ValueError):  # The next call reports the error, with that block's offset.
            while total_bytes < _MAX_BATCH_BYTES:
                blocks.append(block := self._parse_block(data, offset))
                offset, total_bytes = offset + block.stored_size, total_bytes + len(block.data)
        return blocks

    def _parse_block(self, data: bytes, start: int) -> Block:
        datum_count, offset = decode_varint(data, start)
        content, offset = _read_bytes(data, offset)
        if _read_exactly(data, offset, SYNC_MARKER_BYTES) != self.sync_marker:
            raise ValueError("The block is corrupt: it does not end with the sync marker. Copy the file again.")
        return Block(datum_count, _decompress_block(content, self.codec), offset + SYNC_MARKER_BYTES - start)


def parse_header(data: bytes) -> Header:
    if not _MAGIC.startswith(data[:4]):
        raise ValueError("It is not an Avro container file, which starts with 'Obj'. Use the source for its format.")
    metadata: dict[bytes, bytes] = {}
    entry_count, offset = decode_varint(data, len(_MAGIC))
    while entry_count:
        offset = decode_varint(data, offset)[1] if entry_count < 0 else offset
        for _ in range(abs(entry_count)):
            key, offset = _read_bytes(data, offset)
            metadata[key], offset = _read_bytes(data, offset)
        entry_count, offset = decode_varint(data, offset)
    sync_marker, codec = _read_exactly(data, offset, SYNC_MARKER_BYTES), metadata.get(b"avro.codec", b"null").decode()
    if codec not in (codecs := ("null", "deflate", "snappy", *_DECOMPRESSOR_CLASSES)):
        raise ValueError(f"The codec {codec!r} is not one of {', '.join(codecs)}.")
    return Header(parse_schema(metadata.get(b"avro.schema", b"")), codec, sync_marker, offset + SYNC_MARKER_BYTES)


def encode_header(schema_text: str, sync_marker: bytes) -> bytes:
    return _MAGIC + encode_default({"avro.schema": schema_text, "avro.codec": "deflate"}, _METADATA_TYPE) + sync_marker


def encode_block(data: bytes, datum_count: int, sync_marker: bytes) -> bytes:
    compressed = zlib.compress(data, 1, wbits=-15)
    return encode_varint(datum_count) + encode_varint(len(compressed)) + compressed + sync_marker


def _read_exactly(data: bytes, offset: int, size: int) -> bytes:
    if offset + size > len(data):
        raise IndexError
    return data[offset : offset + size]


def _read_bytes(data: bytes, offset: int) -> tuple[bytes, int]:
    size, offset = decode_varint(data, offset)
    if not 0 <= size <= MAX_BLOCK_BYTES:
        raise ValueError(_TOO_LARGE_MESSAGE if size > 0 else "It is corrupt: a length is negative.")
    return _read_exactly(data, offset, size), offset + size


def _decompress_block(content: bytes, codec: str) -> bytes:
    if codec == "null":
        return content
    if codec == "snappy":
        require_module("cramjam", "avro")
    try:
        data = _decompress_snappy(content) if codec == "snappy" else _decompress_stream(content, codec)
    except Exception as error:  # Each library has its own exception class.
        raise ValueError(f"The block is corrupt ({codec}: {error}). Copy the file again.") from None
    if data is None or len(data) > MAX_BLOCK_BYTES:
        raise ValueError(_TOO_LARGE_MESSAGE)
    return data


def _decompress_stream(content: bytes, codec: str) -> bytes:
    module, _, prefix = _DECOMPRESSOR_CLASSES.get(codec, "").rpartition(".")
    decompressor = getattr(import_module(module), f"{prefix}Decompressor")() if module else zlib.decompressobj(-15)
    return bytes(decompressor.decompress(content, MAX_BLOCK_BYTES + 1))


def _decompress_snappy(content: bytes) -> bytes | None:
    snappy: Any = import_module("cramjam").snappy
    if snappy.decompress_raw_len(content[:-4]) > MAX_BLOCK_BYTES:
        return None
    if zlib.crc32(data := bytes(snappy.decompress_raw(content[:-4]))).to_bytes(4) != content[-4:]:
        raise ValueError("wrong checksum")
    return data
