"""Text files with one record per line."""

from typing import Any, Unpack

from tidegate.connectors.files.paths import PathLike
from tidegate.connectors.files.sink import FileSink, SinkOptions
from tidegate.connectors.files.source import LinesSource
from tidegate.connectors.formats.base import NOT_UTF8_MESSAGE, ParseError, Parser, ParseResult, format_raw_line
from tidegate.connectors.formats.encoders import Encoder, TextEncoder
from tidegate.runtime.errors import PlanError
from tidegate.runtime.source import ReadContext


class TextSource(LinesSource[str]):
    """Reads each line, including empty ones, as a string without its line ending."""

    def create_parser(self, name: str, saved: Any, context: ReadContext) -> Parser:
        return _TextParser()


class _TextParser(Parser):
    def parse_block(self, block: bytes, is_final: bool) -> ParseResult:
        normalized = block.replace(b"\r\n", b"\n") if b"\r" in block else block
        try:
            return ParseResult(len(block), normalized.decode().split("\n")[:-1], int)
        except UnicodeDecodeError:
            lines, errors = {}, []
        for line_index, line in enumerate(normalized.split(b"\n")[:-1]):
            try:
                lines[line_index] = line.decode()
            except UnicodeDecodeError:
                errors.append(ParseError(line_index, NOT_UTF8_MESSAGE, format_raw_line(line)))
        return ParseResult(len(block), list(lines.values()), list(lines).__getitem__, errors)


class TextSink(FileSink):
    """Writes a directory of text files, with `str(record)` on each line."""

    suffix = ".txt"

    def __init__(self, path: PathLike, **options: Unpack[SinkOptions]) -> None:
        super().__init__(path, **options)
        if self.has_types:
            raise PlanError("TextSink writes str(record), and has no columns. Omit types=.")

    def create_encoder(self) -> Encoder:
        return TextEncoder()
