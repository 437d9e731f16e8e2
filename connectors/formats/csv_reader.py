"""Reads the fields of a CSV block: with native code or Polars where that is exact, and otherwise row by row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.compiler.warm_up import WarmUp
from tidegate.connectors.formats.base import ParseError, format_raw_line
from tidegate.connectors.formats.csv_sniffer import CsvLayout, CsvOptions
from tidegate.connectors.formats.csv_tokenizer import CsvRow, CsvTokenizer, FieldIndex
from tidegate.connectors.formats.type_inference import MAX_SAFE_INTEGER, is_number

type FieldTypes = Mapping[int, pl.DataType]  # By field index.

_SCANNER_WARM_UP = WarmUp(8 << 20)  # In bytes.


class CsvFields(NamedTuple):
    consumed_bytes: int
    frame: pl.DataFrame  # Named by field index. Each column is of the requested type, or String if not converted yet.
    get_row: Callable[[int], CsvRow]
    errors: Sequence[ParseError] = ()


class CsvReader:
    """Skips empty rows and repeated headers, and rejects rows that do not fit the header."""

    def __init__(self, layout: CsvLayout, options: CsvOptions) -> None:
        self._layout, self._is_verbatim, self._width = layout, options.is_verbatim, len(layout.header)
        self._may_repeat_header = options.columns is None and not options.is_verbatim
        padding = "" if options.is_verbatim else " \t\r"
        self._tokenizer = CsvTokenizer(layout.separator, options.quoted, options.escape or layout.escape, padding)
        self._unnamed_indices = [index for index, name in enumerate(layout.header) if not name]
        self._min_width = max((index + 1 for index, name in enumerate(layout.header) if name), default=1)

    def read_fields(self, block: bytes, is_final: bool, dtypes: FieldTypes, max_slow_rows: int | None) -> CsvFields:
        dtypes = dtypes or {0: pl.String()}  # A frame without columns has no row count.
        return self._read_vectorized(block, dtypes) or self._read_row_by_row(block, is_final, dtypes, max_slow_rows)

    def _read_vectorized(self, block: bytes, dtypes: FieldTypes) -> CsvFields | None:
        get_index = cache(lambda: self._tokenizer.index_fields(block))

        def get_row(row: int) -> CsvRow:
            index = get_index()
            assert index
            return index.get_row(row)

        if scanned := self._scan_block(block, dtypes):
            return CsvFields(*scanned, get_row) if self._has_only_data_rows(scanned[1]) else None
        if (index := get_index()) is None:
            return None
        is_irregular = index.widths != self._width
        if not self._is_verbatim:
            filler = self._layout.separator + " \t\r\n" + '"' * self._layout.quotes_nulls
            is_irregular[index.find_empty_rows(filler.encode())] = True
        if not is_irregular.any():
            frame = self._parse_indexed_rows(index, dtypes)
            return None if frame is None else CsvFields(len(index.block), frame, get_row)
        irregular_rows, regular_rows = np.flatnonzero(is_irregular), np.flatnonzero(~is_irregular)
        valid_rows, errors = self._validate_rows(map(get_row, irregular_rows.tolist()))
        if valid_rows or is_irregular.all():
            return None
        rest = self._read_vectorized(index.drop_rows(irregular_rows), dtypes)
        return rest and CsvFields(len(index.block), rest.frame, lambda row: get_row(int(regular_rows[row])), errors)

    def _scan_block(self, block: bytes, dtypes: FieldTypes) -> tuple[int, pl.DataFrame] | None:
        if not _SCANNER_WARM_UP.add_work(len(block)):
            return None
        from tidegate.connectors.formats.csv_scanner import scan_block

        dtypes = dict.fromkeys(self._unnamed_indices, pl.String()) | dict(dtypes)
        return scan_block(block, self._tokenizer, self._width, dtypes, quotes_nulls=self._layout.quotes_nulls)

    def _parse_indexed_rows(self, index: FieldIndex, dtypes: FieldTypes) -> pl.DataFrame | None:
        dtypes = {
            field: pl.String()
            if dtype.is_temporal() or (dtype.is_numeric() and index.has_identifiers(field))
            else dtype
            for field, dtype in dtypes.items()
        }
        if (frame := self._parse_rows(index.block, dtypes, len(index.widths))) is None or self._is_verbatim:
            return frame
        may_have_padding = b" " in index.block or b"\t" in index.block or b"\r\r" in index.block[:1024]
        for field in dtypes if may_have_padding else ():
            if (column := frame[str(field)]).dtype == pl.String and (
                is_padded := index.find_padded_fields(field)
            ).any():
                stripped = column.str.strip_chars(self._tokenizer.padding).replace("", None)
                frame = frame.with_columns(stripped.zip_with(pl.Series(is_padded), column))
        return frame

    def _parse_rows(self, block: bytes, dtypes: FieldTypes, row_count: int) -> pl.DataFrame | None:
        """Parse `block` as `dtypes`, or else as strings. Return None if it must be read row by row."""
        fields = sorted({*dtypes, *self._unnamed_indices})
        has_quotes = self._tokenizer.has_quotes(block)
        for schema in dtypes, dict[int, pl.DataType]():
            try:
                frame = pl.read_csv(
                    block,
                    has_header=False,
                    separator=self._layout.separator,
                    quote_char='"' if has_quotes else None,
                    schema={str(field): schema.get(field, pl.String) for field in range(self._width)},
                    columns=fields if len(fields) < self._width else None,
                    null_values="" if has_quotes and self._layout.quotes_nulls else None,
                )
            except pl.exceptions.PolarsError, OSError:  # OSError if the first bytes match a compression magic number.
                continue
            if not any(column.dtype.is_float() and (column.abs() >= MAX_SAFE_INTEGER).any() for column in frame):
                return frame if len(frame) == row_count and self._has_only_data_rows(frame) else None
        return None

    def _has_only_data_rows(self, frame: pl.DataFrame) -> bool:
        has_unnamed_values = any(frame[str(field)].count() for field in self._unnamed_indices)
        return not has_unnamed_values and not self._repeats_header(frame)

    def _repeats_header(self, frame: pl.DataFrame) -> bool:
        """Return whether every column may contain its own name, as it would if a row repeated the header."""
        if not self._may_repeat_header or pl.String not in frame.dtypes:
            return False
        columns = sorted(frame, key=lambda column: column.dtype == pl.String)  # A search of strings is the slowest.
        return all(
            column.str.contains(name, literal=True).any() if column.dtype == pl.String else is_number(name)
            for column in columns
            if (name := self._layout.header[int(column.name)])
        )

    def _read_row_by_row(self, block: bytes, is_final: bool, fields: Iterable[int], max_rows: int | None) -> CsvFields:
        lines = list(islice(self._tokenizer.iter_rows(block, is_final), max_rows))
        rows, errors = self._validate_rows(lines)
        columns = [pl.Series(str(field), [row.fields[field] for row in rows], pl.String) for field in fields]
        columns = [column.replace("", None) if self._layout.quotes_nulls else column for column in columns]
        frame = pl.DataFrame(columns, height=len(rows))
        return CsvFields(sum(len(line.data) for line in lines), frame, rows.__getitem__, errors)

    def _validate_rows(self, lines: Iterable[CsvRow]) -> tuple[list[CsvRow], list[ParseError]]:
        rows, errors = [], []
        for line in filter(self._is_data_row, lines):
            if error := line.error or self._check_width(line.fields):
                errors.append(ParseError(line.line_index, error, format_raw_line(line.data)))
            else:
                rows.append(line)
        return rows, errors

    def _is_data_row(self, row: CsvRow) -> bool:
        if not any(row.fields):
            return self._is_verbatim or ("" in row.fields and not self._layout.quotes_nulls)
        names = zip(row.fields + [None] * self._min_width, self._layout.header[: self._min_width])
        return not self._may_repeat_header or any((field or "").lstrip("\ufeff") != name for field, name in names)

    def _check_width(self, fields: list[str | None]) -> str | None:
        if not self._min_width <= len(fields) <= self._width:
            return (
                f"The row has {len(fields)} field{'s' * (len(fields) > 1)}, and the header has {self._min_width}. "
                f"Fix or remove the row. A field that contains {self._layout.separator!r} must be quoted."
            )
        if any(fields[index] for index in self._unnamed_indices if index < len(fields)):
            return (
                "The row has a value in an unnamed column. Name the column in the header. "
                f"If {self._layout.separator!r} is part of a value, quote the field or pass another separator=."
            )
        return None
