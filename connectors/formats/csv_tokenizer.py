"""Finds row and field boundaries in CSV: row by row for any input, or vectorized for a block with valid quoting."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidegate.connectors.formats.base import NOT_UTF8_MESSAGE

_NEWLINE, _RETURN, _QUOTE, _ZERO = b'\n\r"0'
_INVALID_QUOTING_MESSAGE = (
    'A quoted field is not closed, or has text after its closing quote. Escape a quote inside a field as "", '
    'pass escape="\\\\" if the file has \\", or pass quoted=False if quotes have no meaning in this file.'
)


class CsvRow(NamedTuple):
    """One row. It spans several lines if a quoted field contains newlines."""

    line_index: int
    data: bytes
    fields: list[str | None]  # None for an empty field without quotes.
    error: str | None = None


class CsvTokenizer:
    """Unlike the `csv` module, this tells quoted fields from unquoted ones, which lose their `padding`."""

    def __init__(self, separator: str, quoted: bool, escape: str | None = None, padding: str = " \t\r") -> None:
        self.separator, self.quoted, self.escape, self.padding = separator, quoted, escape, padding
        delimiter, spaces = re.escape(separator), "" if separator == " " else " *+"
        content = r'[^"\\]*+(?:(?:""|\\(?s:.))[^"\\]*+)*+' if escape else '[^"]*+(?:""[^"]*+)*+'
        field = f'(?:{spaces}"{content}"{spaces}|(?!{spaces}")[^{delimiter}\\n]*+)'
        self._match_row = re.compile(f"{field}(?:{delimiter}{field})*+\\r*\\n".encode()).match
        self._match_unterminated_row = re.compile(f'(?:{field}{delimiter})*+{spaces}"{content}\\Z'.encode()).match
        self._find_fields = re.compile(f'(?:{spaces}("{content}"){spaces}|([^{delimiter}]*+)){delimiter}').findall

    def iter_rows(self, block: bytes, is_final: bool) -> Iterator[CsvRow]:
        """Yield every row, including empty ones. Stop before a row with an unterminated quoted field.

        >>> block = b'a,"b,""c""\\nd"\\r\\n5" pipe,\\n"open\\n'
        >>> [row.fields for row in CsvTokenizer(",", True).iter_rows(block, False)]
        [['a', 'b,"c"\\nd'], ['5" pipe', None]]
        """
        offset = line_index = 0
        while offset < len(block):
            data, error = block[offset : block.index(b"\n", offset) + 1], None
            if self.has_quotes(data):
                if match := self._match_row(block, offset):
                    data = match[0]
                elif self._match_unterminated_row(block, offset) and not (is_final and offset == 0):
                    return
                else:
                    error = _INVALID_QUOTING_MESSAGE
            try:
                text = data.decode()
            except UnicodeDecodeError:
                text, error = data.decode(errors="replace"), NOT_UTF8_MESSAGE
            yield CsvRow(line_index, data, self._split_fields(text.rstrip("\r\n")), error)
            offset, line_index = offset + len(data), line_index + data.count(b"\n")

    def _split_fields(self, text: str) -> list[str | None]:
        if not self.quoted or '"' not in text:
            return [field.strip(self.padding) or None for field in text.split(self.separator)]
        return [
            self._unescape_field(quoted[1:-1]) if quoted else unquoted.strip(self.padding) or None
            for quoted, unquoted in self._find_fields(text + self.separator)
        ]

    def _unescape_field(self, content: str) -> str:
        return re.sub(r'\\([\\"])|"(")', r"\1\2", content) if self.escape else content.replace('""', '"')

    def has_quotes(self, block: bytes) -> bool:
        return self.quoted and b'"' in block

    def index_fields(self, block: bytes) -> FieldIndex | None:
        """Return the index of the complete rows. Return None if there is none, or if Polars would misread a quote."""
        data, has_quotes = np.frombuffer(block, np.uint8), self.has_quotes(block)
        is_delimiter = data == ord(self.separator)
        is_delimiter |= data == _NEWLINE
        if has_quotes:
            is_delimiter |= data == _QUOTE
        ends = np.flatnonzero(is_delimiter)
        if has_quotes:
            is_quote = data[ends] == _QUOTE
            quotes = ends[is_quote]
            before, after = quotes[::2] - 1, quotes[1::2] + 1  # Index -1 wraps to the block's final newline.
            after += data[after] == _RETURN
            if not (is_delimiter[before].all() and is_delimiter[after].all()) or (self.escape and b"\\" in block):
                return None
            ends = ends[~(is_quote | np.logical_xor.accumulate(is_quote))]
        last_fields = np.flatnonzero(data[ends] == _NEWLINE)
        return FieldIndex(self, block, ends[: last_fields[-1] + 1], last_fields) if len(last_fields) else None


class FieldIndex:
    """Random access to the rows and fields of `block`. The methods for columns require rows of equal width."""

    def __init__(self, tokenizer: CsvTokenizer, block: bytes, ends: NDArray[np.intp], last_fields: NDArray[np.intp]):
        self._tokenizer, self._ends, self._data = tokenizer, ends, np.frombuffer(block, np.uint8)
        self.block = block[: ends[-1] + 1]
        self.widths = np.diff(last_fields, prepend=-1)
        self._row_starts = np.append(0, ends[last_fields] + 1)  # The last element is the end of the last row.

    @cached_property
    def _line_indices(self) -> NDArray[np.intp]:
        return np.searchsorted(np.flatnonzero(self._data == _NEWLINE), self._row_starts)

    def get_row(self, row: int) -> CsvRow:
        data = self.block[self._row_starts[row] : self._row_starts[row + 1]]
        return next(self._tokenizer.iter_rows(data, True))._replace(line_index=int(self._line_indices[row]))

    def find_empty_rows(self, filler: bytes) -> list[int]:
        """Return the rows that consist only of the bytes in `filler`."""
        is_filler, starts, stops = np.zeros(256, bool), self._row_starts[:-1], self._row_starts[1:]
        is_filler[list(filler)] = True
        is_candidate = is_filler[self._data[starts]] & is_filler[self._data[np.minimum(starts + 1, stops - 1)]]
        return [
            row
            for row in np.flatnonzero(is_candidate).tolist()
            if not self.block[starts[row] : stops[row]].strip(filler)
        ]

    def drop_rows(self, rows: NDArray[np.intp]) -> bytes:
        starts, stops = self._row_starts[np.append(0, rows + 1)], self._row_starts[np.append(rows, -1)]
        return b"".join(self.block[start:stop] for start, stop in zip(starts.tolist(), stops.tolist()))

    def _get_field_starts(self, column: int) -> NDArray[np.intp]:
        return self._ends[column - 1 :: self.widths[0]] + 1 if column else self._row_starts[:-1]

    def has_identifiers(self, column: int) -> bool:
        """Return whether a field of `column` may start with a leading zero or a plus sign, which a number loses."""
        starts = self._get_field_starts(column)
        starts = starts + (self._data[starts] == _QUOTE)
        first = self._data[starts]
        has_leading_zero = (self._data[starts[first == _ZERO] + 1] - _ZERO < 10).any()
        first_bytes = first.tobytes()
        return bool(has_leading_zero or any(bytes([byte]) in first_bytes for byte in b"+ \t"))

    def find_padded_fields(self, column: int) -> NDArray[np.bool]:
        """Return whether each field of `column` is unquoted and starts or ends with whitespace."""
        starts = self._get_field_starts(column)
        ends = self._ends[column :: self.widths[0]]
        ends = ends - (self._data[ends - 1] == _RETURN)
        return (starts < ends) & (np.minimum(self._data[starts], self._data[ends - 1]) <= ord(" "))
