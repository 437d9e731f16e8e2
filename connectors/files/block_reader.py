"""Reads a text file in blocks of complete lines, and passes each block to a format's parser."""

import codecs
from abc import abstractmethod
from typing import Any

from tidegate.connectors.files.cursor import Cursor
from tidegate.connectors.files.decoding import reject_unsupported_formats
from tidegate.connectors.formats.base import ParseError, Parser, ParseResult, format_raw_line
from tidegate.runtime.errors import DataError
from tidegate.runtime.source import Chunk, Reader, Rejected

MAX_RECORD_BYTES = 8 << 20  # Also the maximum block size.
SAMPLE_BYTES = 32 << 10
_RECORD_TOO_LONG_MESSAGE = (
    f"The record exceeds the limit of {MAX_RECORD_BYTES >> 20} MiB. Each record needs a line of its own."
)
_LINE_EXTENDED_MESSAGE = (
    "Data was appended to a line that was already read as complete. "
    "The program that writes the file must flush complete lines only."
)
_MAX_EXACT_LIMIT = 1024  # A `limit` up to this value is applied exactly. A larger one is approximated by block size.


class FileReader(Reader):
    """A reader of one file, also used by `RotationGroupReader`."""

    @abstractmethod
    def is_unmodified(self) -> bool:
        """Return whether the file still contains the bytes that were last read."""


class BlockReader(FileReader):
    """If the cursor's file `is_growing`, None from `read` means that the reader has caught up, not end of input."""

    def __init__(self, cursor: Cursor, parser: Parser, saved: Any) -> None:
        self._cursor, self._parser = cursor, parser
        self._started = bool(saved and saved["started"])
        # Why the cursor is mid-line, if it is: "long" (over the size limit) or "whole" (parsed without its newline).
        self._mid_line_reason: str | None = saved and saved["inside"]
        self._average_record_bytes = 64.0

    def is_unmodified(self) -> bool:
        return self._cursor.is_unmodified()

    def position(self) -> dict[str, Any]:
        return self._cursor.snapshot_state() | {
            "started": self._started,
            "inside": self._mid_line_reason,
            "parser": self._parser.snapshot_state(),
        }

    def read(self, limit: int) -> Chunk | None:
        if not self._started and not self.read_header():
            return None if self._cursor.peek_bytes(MAX_RECORD_BYTES)[1] else Chunk([])
        if self._mid_line_reason:
            return self._read_line_remainder()
        while True:
            size = min(MAX_RECORD_BYTES, int(limit * self._average_record_bytes) + 256)
            data, ended = self._cursor.peek_bytes(size)
            block, is_last = self._take_complete_lines(data, ended)
            has_more = not ended and len(data) * 2 > size
            if limit <= _MAX_EXACT_LIMIT and (remainder := block.split(b"\n", limit)[limit:]) and remainder[0]:
                block, has_more, is_last = block[: -len(remainder[0])], True, False
            is_max_size = has_more and size == MAX_RECORD_BYTES and limit > _MAX_EXACT_LIMIT
            if block and (parsed := self._parser.parse_block(block, is_final=is_last or is_max_size)).consumed_bytes:
                self._mid_line_reason = "whole" if parsed.consumed_bytes > len(data) else None
                return self._build_chunk(parsed, data[: parsed.consumed_bytes])
            if is_max_size:
                self._mid_line_reason = "long"
                return self._build_chunk(
                    ParseResult(
                        len(data), [], int, [ParseError(0, _RECORD_TOO_LONG_MESSAGE, format_raw_line(data[:200]))]
                    ),
                    data,
                )
            if not has_more:
                return None if ended else Chunk([])
            limit *= 4

    def _take_complete_lines(self, data: bytes, ended: bool) -> tuple[bytes, bool]:
        """Return the complete lines in `data`, and whether they are the last of the file."""
        split_offset = data.rfind(b"\n") + 1
        is_last = ended and self._cursor.is_complete()
        if split_offset < len(data) and (is_last or (ended and self._parser.is_complete_line(data[split_offset:]))):
            return data + b"\n", is_last
        return data[:split_offset], is_last

    def read_header(self) -> bool:
        """Return whether the header is complete, and has been consumed."""
        for size in (SAMPLE_BYTES, 32 * SAMPLE_BYTES, MAX_RECORD_BYTES):
            data, ended = self._cursor.peek_bytes(size)
            # A writer without O_APPEND leaves leading NUL bytes when a rotation truncates its file.
            while data.startswith(b"\0" if self._cursor.offset else b"\0\0"):
                self._cursor.consume_bytes(data[: len(data) - len(data.lstrip(b"\0"))])
                data, ended = self._cursor.peek_bytes(size)
            reject_unsupported_formats(self._cursor.name, data)
            head, is_last = self._take_complete_lines(data, ended)
            is_max_size = len(data) * 2 > MAX_RECORD_BYTES and not ended
            bom_length = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
            if (head or is_max_size) and (
                start := self._parser.read_header(head[bom_length:], is_last or is_max_size)
            ) is not None:
                self._cursor.consume_bytes(data[: bom_length + start])
                self._started = True
                return True
            if is_max_size:
                raise DataError(f"{self._cursor.name} has no header line in its first {MAX_RECORD_BYTES >> 20} MiB.")
            if ended:
                break
        return False

    def _read_line_remainder(self) -> Chunk | None:
        data, ended = self._cursor.peek_bytes(SAMPLE_BYTES if self._mid_line_reason == "whole" else MAX_RECORD_BYTES)
        if not data:
            return None if ended else Chunk([])
        remainder = data[: data.find(b"\n") + 1 or None]
        errors = (
            [ParseError(0, _LINE_EXTENDED_MESSAGE, format_raw_line(remainder))]
            if self._mid_line_reason == "whole" and remainder.strip()
            else []
        )
        self._mid_line_reason = None if remainder.endswith(b"\n") else "long" if errors else self._mid_line_reason
        return self._build_chunk(ParseResult(len(remainder), [], int, errors), remainder)

    def _build_chunk(self, parsed: ParseResult, consumed_data: bytes) -> Chunk:
        count_lines_before, name = self._cursor.create_line_counter(), self._cursor.name

        def format_location(line: int) -> str:
            return f"{name}, {self._cursor.line_label} {count_lines_before() + line + 1}"

        rejected = [Rejected(format_location(line), reason, text) for line, reason, text in sorted(parsed.errors)]
        self._cursor.consume_bytes(consumed_data)
        if len(parsed.records):
            self._average_record_bytes = len(consumed_data) / (len(parsed.records) + len(rejected))
        return Chunk(
            parsed.records,
            rejected,
            locate=lambda index: format_location(parsed.get_line_index(index)),
            whole=parsed.read_all_columns,
        )
