"""Detects the layout of CSV from its first lines. No line is skipped unless it cannot be part of the table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import median_high, mode
from typing import NamedTuple

from tidegate.connectors.formats.base import NOT_UTF8_MESSAGE, format_raw_line
from tidegate.connectors.formats.csv_tokenizer import CsvRow, CsvTokenizer
from tidegate.connectors.formats.formulas import unescape_formula
from tidegate.connectors.formats.type_inference import (
    DEFAULT_NULL_VALUES,
    infer_decimal_separators,
    is_number,
)
from tidegate.runtime.errors import DataError
from tidegate.runtime.values.declared import DeclaredTypes

MAX_COLUMNS = 10_000
SEPARATORS = ",;\t|"
_LAYOUT_ROW_COUNT = 100  # The number of rows used to detect the separator and the header.
_TIMESTAMP = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[T ]\d.*)?|\d\d?:\d\d.*")


@dataclass(frozen=True)
class CsvOptions:
    types: DeclaredTypes
    separator: str | None = None
    quoted: bool = True
    escape: str | None = None
    header_line: int | None = None
    columns: Sequence[str] | None = None
    decimal: str | None = None
    nulls: Sequence[str] | None = None
    is_verbatim: bool = False  # The input is from `CsvEncoder`, so every line is a row and every character is data.
    has_escaped_formulas: bool = False


class CsvLayout(NamedTuple):
    """Stored in checkpoints. Format 1 has the first three fields."""

    separator: str
    header: tuple[str, ...]  # One name per field, and "" for a field that is always empty.
    decimal_separators: tuple[str | None, ...]  # One per field, and None where it is not known.
    escape: str | None = None
    quotes_nulls: bool = True  # Whether the writer quotes every field, so that "" is null and not the empty string.


class CsvSample(NamedTuple):
    layout: CsvLayout
    data_offset: int
    columns: list[list[str]]  # The non-null values of each field.


def sniff_layout(origin: str, head: bytes, is_complete: bool, options: CsvOptions) -> CsvSample | None:
    """Return None if `head` lacks a header, or lacks a data row and is incomplete."""
    directive = re.match(rb'"?sep=([\t -~])"?\r?\n', head)
    skipped_line_count = options.header_line - 1 if options.header_line else bool(directive)
    body = b"".join(head.split(b"\n", skipped_line_count)[skipped_line_count:])
    separator = options.separator or (directive[1].decode() if directive else _find_separator(body, options))
    escape = options.escape or _find_escape(body, separator, options.quoted)
    lines = list(CsvTokenizer(separator, options.quoted, escape).iter_rows(body, is_complete))
    rows = [line for line in lines if any(line.fields) or options.is_verbatim]
    if not rows:
        return None
    data_offset, names, first_row = len(head) - len(body), list(options.columns or ()), rows[0]
    if options.columns is None:
        is_known = options.header_line or options.is_verbatim
        first_row = rows[0] if is_known else _find_header(origin, rows[:_LAYOUT_ROW_COUNT], 1 + skipped_line_count)
        if first_row.error:
            raise DataError(f"{origin}, line {first_row.line_index + 1 + skipped_line_count}: {first_row.error}")
        data_offset += sum(len(line.data) for line in lines[: lines.index(first_row) + 1])
        names = [_normalize_name(field or "", options) for field in first_row.fields]
        rows = [row for row in rows[rows.index(first_row) + 1 :] if row.fields != first_row.fields]
    if not rows and not is_complete:
        return None
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{origin} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    width = max(_get_trimmed_width(names), min(mode([len(row.fields) for row in rows] or [len(names)]), MAX_COLUMNS))
    table = [row.fields for row in rows if len(row.fields) == width and row.error in (None, NOT_UTF8_MESSAGE)]
    columns = [list(filter(None, column)) for column in zip(*table)] or [[]] * width
    names = [name or f"column_{index}" * bool(columns[index]) for index, name in enumerate(names[:width])]
    header = _deduplicate_names(names + [""] * (width - len(names)))
    decimal_separators = infer_decimal_separators(columns, separator, "." if options.is_verbatim else options.decimal)
    quotes_nulls = not options.is_verbatim and first_row.data.count(b'"') >= 2 * len(first_row.fields)
    return CsvSample(CsvLayout(separator, header, decimal_separators, escape, quotes_nulls), data_offset, columns)


def _find_separator(head: bytes, options: CsvOptions) -> str:
    """Return the best separator: prefer one that yields a header row, then the most rows of equal field count."""
    if options.is_verbatim:  # The header quotes each name that contains one of `SEPARATORS`.
        match = re.match(rb'(?:"[^"]*"|[^,;\t|\n])*+([^\n])', head)
        return match[1].decode() if match else ","

    def score_separator(separator: str) -> tuple[bool, int, int]:
        lines = list(islice(CsvTokenizer(separator, options.quoted).iter_rows(head, False), _LAYOUT_ROW_COUNT))
        rows = [
            line.fields
            for line in lines
            if len(line.fields) > 1 and (line.error in (None, NOT_UTF8_MESSAGE) or b'\\"' in line.data)
        ]
        if not rows or len(rows) * 2 < sum(any(line.fields) for line in lines[len(lines) // 2 :]):
            return False, 0, 0
        width, match_count = Counter(map(len, reversed(rows))).most_common(1)[0]
        first = next(fields for fields in rows if len(fields) == width)
        return not any(re.search(r'^-?\d+$|[;\t"]', field or "") for field in first), match_count, width

    if re.fullmatch(rb"[^,;\t|\n]+\n(?:-?[\d.]*(?:,\d+)?\r?\n)+", head) and b"," in head and not options.columns:
        return ";"  # A header above a single column of numbers with decimal commas.
    scores = {separator: score_separator(separator) for separator in SEPARATORS if separator.encode() in head}
    return max((separator for separator in scores if scores[separator][1]), key=scores.__getitem__, default=",")


def _find_escape(head: bytes, separator: str, quoted: bool) -> str | None:
    """Return a backslash if the quoting of `head` is valid only with backslash escapes."""

    def is_valid(escape: str | None) -> bool:
        return not any(row.error for row in CsvTokenizer(separator, quoted, escape).iter_rows(head, False))

    return "\\" if b'\\"' in head and not is_valid(None) and is_valid("\\") else None


def _find_header(origin: str, rows: list[CsvRow], first_line_number: int) -> CsvRow:
    """Return the header. Rows above it are notes: comments, or rows of another width than the table's."""
    width = median_high(_get_trimmed_width(row.fields) for row in rows)
    field_count = mode(len(row.fields) for row in reversed(rows))
    kinds = [list(map(_classify_field, row.fields)) for row in rows]

    def count_values(index: int) -> int:
        return sum(map(bool, rows[index].fields))

    def spans_table(index: int) -> bool:
        row = rows[index]
        is_title = count_values(index) == 1 and width > 2
        return width <= _get_trimmed_width(row.fields) <= field_count and not is_title and row.data[:2] != b"# "

    def get_kinds_below(index: int, column: int) -> set[str]:
        return {row[column] for row in kinds[index + 1 : index + 21] if column < len(row)} - {"null"}

    def is_data(index: int) -> bool:
        """A header may have years or dates above values of another kind, or count its columns: 0, 1, 2."""
        numbers = [field for field, kind in zip(rows[index].fields, kinds[index]) if kind == "number"]
        is_sequence = numbers == [str(n + (numbers[0] == "1")) for n in range(len(numbers))]
        return (bool(numbers) and not (is_sequence and 2 < len(numbers) < len(kinds[index]))) or any(
            kind in ("year", "time") and get_kinds_below(index, column) == {kind}
            for column, kind in enumerate(kinds[index])
        )

    def count_labels(index: int) -> int:
        """Count the fields of text above a column of numbers or times. They show that the row is not data."""
        below = (get_kinds_below(index, column) for column, kind in enumerate(kinds[index]) if kind == "text")
        return 0 if is_data(index) else sum(bool(column_kinds) and "text" not in column_kinds for column_kinds in below)

    def is_above_typed_values(index: int) -> bool:
        """Unlike `count_labels`, this tolerates a minority of text in a column of numbers or times."""
        columns = map(Counter, zip_longest(*kinds[index + 1 : index + 21], fillvalue="null"))
        return any(counts.total() - counts["null"] > 2 * counts["text"] for counts in columns)

    def follows_empty_row(index: int) -> bool:
        return rows[index].line_index > rows[index - 1].line_index + rows[index - 1].data.count(b"\n")

    def create_ambiguity_error(*indices: int) -> DataError:
        first, second = (rows[index].line_index + first_line_number for index in indices)
        return DataError(
            f"{origin} may have its header on line {first} or on line {second}. "
            f"Pass header_line={first} or header_line={second}."
        )

    index = next(filter(spans_table, range(len(rows))), 0)
    note_index = next((note for note in range(index) if count_values(note) > 1), None)
    if note_index is not None and not count_labels(index):  # The supposed note may be the header.
        if is_data(index) or not follows_empty_row(index):
            index = note_index
        elif len(rows[note_index].fields) == field_count:
            raise create_ambiguity_error(note_index, index)
    elif note_index is not None and not follows_empty_row(index):
        above = rows[index - 1]  # It may be a header with unnamed columns.
        if len(above.fields) == field_count and count_values(index - 1) > 1 and not above.data.startswith(b"#"):
            raise create_ambiguity_error(index - 1, index)
    elif index and not (follows_empty_row(index) or is_data(index) or is_above_typed_values(index)):
        # In a table of only text, a supposed title may be a header with unnamed columns, or that of a single column.
        above = rows[index - 1]
        is_name = len(above.fields) == field_count or b" " not in above.data.strip() or b", " in rows[index].data
        if is_name and not above.data.startswith(b"#"):
            raise create_ambiguity_error(index - 1, index)
    if is_data(index):
        line_number = rows[index].line_index + first_line_number
        raise DataError(
            f"{origin}, line {line_number} looks like data, not like a header: "
            f"{format_raw_line(rows[index].data)[:200]}\n"
            f"Name the columns with columns=[...], or pass header_line={line_number} if it is the header."
        )
    for later in range(index + 1, min(index + 10, len(rows) - 1)):
        if (label_count := count_labels(later)) and rows[later].fields != rows[index].fields:
            is_set_apart = follows_empty_row(later) and not follows_empty_row(later + 1)
            is_below_prose = b", " in rows[index].data and b", " not in rows[later].data
            has_only_labels = label_count == count_values(later) < field_count  # Such as a row of units.
            if not any(map(is_data, range(index, later))) and (
                label_count > 1 or has_only_labels or is_set_apart or is_below_prose
            ):
                raise create_ambiguity_error(index, later)
    return rows[index]


def _classify_field(field: str | None) -> str:
    if not field or field in DEFAULT_NULL_VALUES:
        return "null"
    if is_number(field):
        return "year" if re.fullmatch(r"(19|20)\d\d", field) else "number"
    return "time" if _TIMESTAMP.fullmatch(field) else "text"


def _get_trimmed_width(fields: Sequence[str | None]) -> int:
    return next((index + 1 for index in reversed(range(len(fields))) if fields[index]), 0)


def _normalize_name(field: str, options: CsvOptions) -> str:
    if options.is_verbatim:
        return unescape_formula(field) if options.has_escaped_formulas else field
    return " ".join(field.lstrip("\ufeff").split())


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    """Append a numeric suffix to each duplicate name.

    >>> _deduplicate_names(["a", "a", "", "a_2", ""])
    ('a', 'a_3', '', 'a_2', '')
    """
    used_names, seen, result = set(names), set[str](), []
    for name in names:
        unique, number = name, 1
        while name and name in seen and unique in used_names:
            number += 1
            unique = f"{name}_{number}"
        seen.add(name)
        used_names.add(unique)
        result.append(unique)
    return tuple(result)
