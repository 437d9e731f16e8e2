"""The sink that prints records to standard output."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from select import PIPE_BUF
from typing import Any

from tidegate.runtime.errors import DataError
from tidegate.runtime.rows import Records, Row, to_rows
from tidegate.runtime.sink import Sink, WriteContext, Writer


@dataclass
class PrintSink(Sink[Any], Writer):
    prefix: str = ""

    def open(self, context: WriteContext) -> Writer:
        return self

    def write(self, records: Records) -> None:
        try:
            for text in _join_atomic_writes(f"{self.prefix}{_format_record(record)}\n" for record in to_rows(records)):
                sys.stdout.write(text)
                sys.stdout.flush()
        except BrokenPipeError:
            raise DataError("Cannot print records: the job's standard output was closed by its reader.") from None


def _join_atomic_writes(lines: Iterable[str]) -> Iterator[str]:
    """Join `lines` into writes of at most `PIPE_BUF` bytes. These are atomic, so workers' lines never interleave."""
    buffered_lines: list[str] = []
    available_bytes = PIPE_BUF
    for line in lines:
        if (size := len(line) * (1 if line.isascii() else 4)) > available_bytes:
            yield "".join(buffered_lines)
            buffered_lines, available_bytes = [], PIPE_BUF
        buffered_lines.append(line)
        available_bytes -= size
    yield "".join(buffered_lines)


def _format_record(record: Any) -> str:
    if isinstance(record, Row):
        return ", ".join(f"{name}={value}" for name, value in zip(record.keys(), record))
    return str(record)
