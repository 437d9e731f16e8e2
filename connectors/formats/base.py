"""The interface between the block reader and each format's parser, and the functions that parsers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.rows import Records

NOT_UTF8_MESSAGE = 'The text is not UTF-8. Specify its encoding, such as encoding="cp1252" for a file from Windows.'


class ParseError(NamedTuple):
    line_index: int  # Zero-based, relative to the block.
    reason: str
    text: str


@dataclass
class ParseResult:
    consumed_bytes: int  # The remaining bytes of the block start an incomplete record.
    records: Records
    get_line_index: Callable[[int], int]  # Maps a record index to its line index in the block.
    errors: Sequence[ParseError] = ()
    read_all_columns: Callable[[], pl.DataFrame] | None = None


class Parser(ABC):
    """Parses the blocks of one file."""

    def read_header(self, head: bytes, is_complete: bool) -> int | None:
        """Return the byte offset of the first record in `head`, or None if more lines are required to find it."""
        return 0

    @abstractmethod
    def parse_block(self, block: bytes, is_final: bool) -> ParseResult:
        """Parse complete lines. If `is_final`, `block` cannot be extended: an unterminated first record is an error."""

    def is_complete_line(self, line: bytes) -> bool:
        """Return whether `line` is known to be complete although it has no trailing newline yet."""
        return False

    def snapshot_state(self) -> Any:
        """Return the state inferred from the file, as primitive values that later parsing does not mutate."""
        return None


def format_raw_line(data: bytes) -> str:
    return data.decode(errors="backslashreplace").rstrip("\r\n")


def count_byte(data: bytes, byte: bytes) -> int:
    """Count the occurrences of `byte`. For large blocks, NumPy is faster than `bytes.count`."""
    return data.count(byte) if len(data) < 4096 else int(np.count_nonzero(np.frombuffer(data, np.uint8) == byte[0]))
