"""A read position in a text file, with checksums of the bytes before it."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tidegate.connectors.files.byte_source import ByteSource, FileByteSource, FileChangedError
from tidegate.connectors.files.compression import is_partial_magic_number
from tidegate.connectors.files.decoding import HEAD_BYTES, Decoding, DecodingByteSource
from tidegate.connectors.formats.base import count_byte

_EDGE_BYTES = 1024
_BLOCK_BYTES = 1 << 20


class Cursor:
    """If `is_growing`, a restore verifies only the first and the last `_EDGE_BYTES` bytes that were read."""

    def __init__(self, name: str, raw_source: ByteSource, decoding: Decoding, saved: Any, *, is_growing: bool) -> None:
        self.name, self._raw_source, self._decoding, self._is_growing = name, raw_source, decoding, is_growing
        self._decoded_source = raw_source
        self._content_format: str | None = None  # From `Decoding.detect_form`. None until the first bytes are read.
        self._file_version = raw_source.get_file_version() if isinstance(raw_source, FileByteSource) else None
        self.offset, self._checksum, self._head, self._tail = 0, 0, b"", b""
        self._line_count_cache = 0, 0  # An offset, and the number of lines before it.
        if saved and saved["offset"]:
            self._restore_state(saved)

    def is_complete(self) -> bool:
        """Return whether the end of file that `peek_bytes` reached is final."""
        if isinstance(self._decoded_source, DecodingByteSource) and self._content_format != "text":
            return self._decoded_source.decompressor.is_complete()
        completion_time = self._raw_source.completion_time if isinstance(self._raw_source, FileByteSource) else 0
        return not self._is_growing or time.time() > completion_time

    def peek_bytes(self, size: int) -> tuple[bytes, bool]:
        """Return up to `size` bytes from the current offset, and whether they reach the end of the file."""
        if self._content_format is None:
            head, ended = self._raw_source.read(0, HEAD_BYTES)
            if not head or (is_partial_magic_number(head) and not (ended and self.is_complete())):
                return b"", ended
            self._set_content_format(self._decoding.detect_form(head))
        return self._decoded_source.read(self.offset, size)

    @property
    def line_label(self) -> str:
        """The name of a decoded line in messages. The lines of a split JSON document are not those of its file."""
        is_split = isinstance(self._decoded_source, DecodingByteSource) and self._decoded_source.json_splitter
        return "record" if is_split else "line"

    def is_unmodified(self) -> bool:
        try:
            self._raw_source.read(0, 0)
        except FileChangedError:
            return False
        return True

    def consume_bytes(self, data: bytes) -> None:
        if self._file_version and not self._is_growing:
            self._checksum = (self._checksum + compute_checksum(data, self.offset)) % 2**64
        if not self._can_count_lines_lazily:
            self._line_count_cache = self.offset + len(data), self._line_count_cache[1] + count_byte(data, b"\n")
        self._head += data[: _EDGE_BYTES - len(self._head)]
        self._tail = (self._tail + data[-_EDGE_BYTES:])[-_EDGE_BYTES:]
        self.offset += len(data)

    def create_line_counter(self) -> Callable[[], int]:
        """Return a function that lazily counts the lines before the current offset."""
        offset, cached_count = self.offset, self._line_count_cache

        def count_lines() -> int:
            nonlocal cached_count
            scan_offset, line_count = (
                max(cached_count, self._line_count_cache) if self._line_count_cache[0] <= offset else cached_count
            )
            while scan_offset < offset and (
                data := self._raw_source.read(scan_offset, min(_BLOCK_BYTES, offset - scan_offset))[0]
            ):
                scan_offset, line_count = scan_offset + len(data), line_count + count_byte(data, b"\n")
            cached_count = scan_offset, line_count
            self._line_count_cache = max(self._line_count_cache, cached_count)
            return line_count

        return count_lines

    def snapshot_state(self) -> dict[str, Any]:
        return {
            "offset": self.offset,
            "done": self._decoded_source.decompressor.offset
            if isinstance(self._decoded_source, DecodingByteSource)
            else self.offset,
            "form": self._content_format,
            "stamp": self._file_version,
            "sum": self._checksum,
            "edges": zlib.crc32(self._head + self._tail),
            "counted": self._line_count_cache,
        }

    @property
    def _can_count_lines_lazily(self) -> bool:
        return self._content_format == "plain" and self._file_version is not None and not self._is_growing

    def _set_content_format(self, content_format: str) -> None:
        self._content_format = content_format
        if content_format != "plain":
            self._decoded_source = DecodingByteSource(
                self.name, self._raw_source, content_format, self._decoding, self._is_growing
            )

    def _restore_state(self, saved: dict[str, Any]) -> None:
        offset = saved["offset"]
        if self._file_version is None:  # A journal is immutable, and its first segments may have been deleted.
            self._set_content_format(saved["form"])
        elif self._is_growing or self._file_version == saved["stamp"]:
            edge_bytes = min(offset, _EDGE_BYTES)
            self._head = self.peek_bytes(edge_bytes)[0]
            self._tail = self._decoded_source.read(offset - edge_bytes, edge_bytes)[0]
        else:
            while self.offset < offset and (data := self.peek_bytes(min(_BLOCK_BYTES, offset - self.offset))[0]):
                self.consume_bytes(data)
            if (self.offset, self._checksum) != (offset, saved["sum"]):
                raise FileChangedError.for_file(self.name)
        if self._file_version and zlib.crc32(self._head + self._tail) != saved["edges"]:
            raise FileChangedError.for_file(self.name)
        self.offset, self._checksum, self._line_count_cache = (
            offset,
            saved["sum"],
            max(self._line_count_cache, tuple(saved["counted"])),
        )


def compute_checksum(data: bytes, offset: int) -> int:
    """Sum the 64-bit words of `data`, located at `offset` in its file. The total is independent of block boundaries.

    >>> data = b"split at every offset."
    >>> totals = {(compute_checksum(data[:n], 0) + compute_checksum(data[n:], n)) % 2**64 for n in range(23)}
    >>> totals == {compute_checksum(data, 0)}
    True
    """
    start = min(-offset % 8, len(data))
    word_count = (len(data) - start) // 8
    before = int.from_bytes(data[:start], "little") << 8 * (offset % 8)
    after = int.from_bytes(data[start + 8 * word_count :], "little")
    return (before + int(np.frombuffer(data, "<u8", word_count, start).sum()) + after) % 2**64
