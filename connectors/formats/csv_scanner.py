"""Reads a regular CSV block with native code, which is several times as fast as Polars but must first be compiled."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.backend.library import MAX_STRING_BYTES
from tidegate.compiler.backend.primitives import (
    count_set_bits,
    count_trailing_zeros,
    load_byte,
    load_word,
    match_bytes,
    match_lower_bytes,
    store_word,
)
from tidegate.compiler.columns import Words
from tidegate.compiler.memory import build_string_series, get_address
from tidegate.compiler.plain_values import parse_plain_values
from tidegate.connectors.formats.csv_tokenizer import CsvTokenizer

_NEWLINE, _RETURN, _TAB, _SPACE, _QUOTE = b'\n\r\t "'
_CONSUMED_BYTES, _HAS_ESCAPED_QUOTES, _NON_ASCII_MASK = range(3)


def scan_block(
    block: bytes, tokenizer: CsvTokenizer, width: int, dtypes: Mapping[int, pl.DataType], *, quotes_nulls: bool
) -> tuple[int, pl.DataFrame] | None:
    """Return the byte count and the fields of the complete rows. A column is a String unless all its values are plain.

    Return None if `tokenizer` must decide: for a row that is empty or not `width` wide, or for unusual quoting.
    """
    count, split = compile_native_functions(count_lines, split_fields)
    data, results = get_address(np.frombuffer(block, np.uint8)), np.zeros(3, np.int64)
    line_count = count(data, data + len(block), get_address(results))
    if (tokenizer.escape and b"\\" in block) or (results[_NON_ASCII_MASK] and not _is_utf8(block)):
        return None
    texts = np.empty((len(dtypes) + 1, line_count + 1), np.int64)
    columns = np.full(width, get_address(texts[-1]))  # The fields that are not required overwrite each other.
    columns[list(dtypes)] = [get_address(column) for column in texts[:-1]]
    dialect = ord(tokenizer.separator), _QUOTE if tokenizer.quoted else _NEWLINE, bool(tokenizer.padding)
    row_count = split(data, data + len(block), *dialect, get_address(columns), width, get_address(results))
    if not row_count:
        return None

    def convert_column(words: Words, dtype: pl.DataType) -> pl.Series:
        if (values := parse_plain_values(words, dtype)) is not None:
            return values
        values = build_string_series(words)
        if results[_HAS_ESCAPED_QUOTES]:
            values = values.str.replace_all('""', '"', literal=True)
        is_null = (words & MAX_STRING_BYTES if quotes_nulls else words) == 0
        return values.set(pl.Series(is_null), None) if is_null.any() else values

    fields = [convert_column(words[:row_count], dtypes[field]).alias(str(field)) for field, words in zip(dtypes, texts)]
    return int(results[_CONSUMED_BYTES]), pl.DataFrame(fields, height=row_count)


def _is_utf8(block: bytes) -> bool:
    try:
        return bool(block.decode())
    except UnicodeDecodeError:
        return False


# Native functions.


def get_block_mask(chunk: int, data: int, end: int) -> int:
    """An aligned chunk never crosses a page, so it can be loaded although some of its bytes are outside the block."""
    mask = -1
    if chunk < data:
        mask <<= data - chunk
    if end - chunk < 64:
        mask &= (1 << end - chunk) - 1
    return mask


def count_lines(data: int, end: int, results: int) -> int:
    line_count = 0
    non_ascii_mask = 0
    chunk = data & -64
    while chunk < end:
        mask = get_block_mask(chunk, data, end)
        line_count += count_set_bits(match_bytes(chunk, _NEWLINE) & mask)
        non_ascii_mask |= match_lower_bytes(chunk, 0) & mask
        chunk += 64
    store_word(results, _NON_ASCII_MASK, non_ascii_mask)
    return line_count


def split_fields(
    data: int, end: int, separator: int, quote: int, strips_padding: int, columns: int, width: int, results: int
) -> int:
    """Store each field as a string in its array of `columns`, and return the row count, or 0 for irregular rows."""
    row = 0
    column = 0
    start = data
    quote_count = 0  # In this field.
    row_texts = 0  # The bitwise OR of this row's strings.
    chunk = data & -64
    while chunk < end:
        mask = match_bytes(chunk, separator) | match_bytes(chunk, _NEWLINE) | match_bytes(chunk, quote)
        mask &= get_block_mask(chunk, data, end)
        while mask:
            stop = chunk + count_trailing_zeros(mask)
            mask &= mask - 1
            byte = load_byte(stop, 0)
            if (byte != separator) & (byte != _NEWLINE):
                if stop != start and not quote_count & 1:
                    if load_byte(stop, -1) != _QUOTE:
                        return 0
                    store_word(results, _HAS_ESCAPED_QUOTES, 1)
                quote_count += 1
            elif not quote_count & 1:
                if stop - start > MAX_STRING_BYTES:
                    return 0
                text = start << 16 | stop - start
                if quote_count or load_byte(start, 0) <= _SPACE or load_byte(stop, -1) <= _SPACE or start == stop:
                    text = trim_field(start, stop, quote_count, strips_padding)
                    if text == 1:
                        return 0
                store_word(load_word(columns, column), row, text)
                row_texts |= text
                start = stop + 1
                quote_count = 0
                column += 1
                if (byte == _NEWLINE) != (column == width):
                    return 0
                if column == width:
                    if not row_texts & MAX_STRING_BYTES:
                        return 0
                    store_word(results, _CONSUMED_BYTES, start - data)
                    row += 1
                    column = 0
                    row_texts = 0
        chunk += 64
    return row


def trim_field(start: int, stop: int, is_quoted: int, strips_padding: int) -> int:
    """Return the field's content: 0 if it is empty and unquoted, and 1 if text follows its closing quote."""
    if load_byte(stop, 0) == _NEWLINE:
        while start < stop and load_byte(stop, -1) == _RETURN:
            stop -= 1
    if is_quoted:
        if load_byte(stop, -1) != _QUOTE:
            return 1
        return start + 1 << 16 | stop - start - 2
    while strips_padding and start < stop and is_padding(load_byte(start, 0)):
        start += 1
    while strips_padding and start < stop and is_padding(load_byte(stop, -1)):
        stop -= 1
    return (start << 16 | stop - start) * (start < stop)


def is_padding(byte: int) -> int:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)
