"""CSV files."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import polars as pl

from tidegate.connectors.files.paths import Paths
from tidegate.connectors.files.shared_metadata import build_type_key
from tidegate.connectors.files.sink import FileSink, SinkOptions
from tidegate.connectors.files.source import LinesSource
from tidegate.connectors.files.writer_identity import is_part_file
from tidegate.connectors.formats.base import Parser
from tidegate.connectors.formats.csv_parser import CsvParser
from tidegate.connectors.formats.csv_sniffer import CsvLayout, CsvOptions
from tidegate.connectors.formats.encoders import CsvEncoder, Encoder
from tidegate.connectors.formats.type_inference import (
    DTYPE_BY_NAME,
    NAME_BY_DTYPE,
    infer_type_name,
    normalize_null_values,
)
from tidegate.runtime.column_names import check_columns_compatible, normalize_column_name, resolve_column_names
from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Row, to_frame
from tidegate.runtime.source import ReadContext
from tidegate.runtime.values.declared import DeclaredTypes, Types

_UNESCAPED_SUFFIX = ".raw.csv"
_MAX_SAMPLED_FILES = 32
_MAX_SAMPLED_BYTES = 60_000
_MAX_SCANNED_BYTES = 16 << 20  # Scan budget for the first values of a column that is empty in the samples.


class CsvSource(LinesSource[Row]):
    """Reads CSV files. `path` is a file, a glob, a directory, a list of those, or "-" for standard input.

    The separator, header, decimal separator and types are inferred from the first rows, unless they are specified.
    `columns` names the columns of a file that has no header. `nulls` lists the strings that denote null.
    """

    tabular = True

    def __init__(
        self,
        path: Paths,
        *,
        watch: bool = False,
        types: Types = None,
        nulls: str | Iterable[str] | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header_line: int | None = None,
        columns: Sequence[str] | None = None,
        quoted: bool = True,
        escape: Literal["\\"] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(path, watch=watch, encoding=encoding)
        if separator is not None:
            _check_separator(separator)
        if decimal not in (None, ".", ","):
            raise PlanError(f'decimal must be "." or ",", not {decimal!r}.')
        if header_line is not None and (header_line < 1 or columns is not None):
            raise PlanError("header_line must be at least 1. For a file with no header, pass columns= instead.")
        if isinstance(columns, str) or (columns is not None and not columns):
            raise PlanError(f'columns must be a list of names, such as ["id", "price"], not {columns!r}.')
        if escape not in (None, "\\"):
            raise PlanError(f'escape must be "\\\\" or None, not {escape!r}.')
        self._types = DeclaredTypes(types)
        self._options = CsvOptions(
            self._types, separator, quoted, escape, header_line, columns, decimal, normalize_null_values(nulls)
        )
        self._known_layouts: dict[bytes, CsvLayout] = {}

    def setup(self, context: ReadContext) -> None:
        """Restore the types inferred before a restart: the samples may differ, and a new type would change keys."""
        super().setup(context)
        assert self._listing.shared_metadata
        columns, entries = self._columns or {}, self._listing.shared_metadata.entries
        for name, dtype in columns.items():
            if not self._options.types.get_dtype(name):
                if dtype != pl.Null:  # Every worker has the same type, so no write to shared storage is required.
                    entries.setdefault(build_type_key(name), NAME_BY_DTYPE[dtype])
                columns[name] = DTYPE_BY_NAME[entries.get(build_type_key(name), "null")]

    def create_parser(self, name: str, saved: Any, context: ReadContext) -> Parser:
        options, columns = self._get_options(name), self._columns or {}
        known_layouts = self._known_layouts if options is self._options else {}
        return CsvParser(name, options, columns, saved, context, self._resolve_shared_type, known_layouts)

    def _get_options(self, file: str) -> CsvOptions:
        """Return the options for `file`. The name of a file from `CsvSink` determines its dialect."""
        if not is_part_file(file) or self._options.columns:
            return self._options
        nulls, has_escaped_formulas = self._options.nulls or (), _UNESCAPED_SUFFIX not in os.path.basename(file)
        return replace(self._options, is_verbatim=True, has_escaped_formulas=has_escaped_formulas, nulls=nulls)

    def _infer_columns(self) -> dict[str, pl.DataType] | None:
        kinds_by_column: dict[str, Counter[str]] = {}
        remaining_bytes, declared_types = _MAX_SAMPLED_BYTES, self._options.types
        for file in self._files[:_MAX_SAMPLED_FILES]:
            parser = CsvParser(file, self._get_options(file), {}, None, ReadContext(Path()))
            reader = self._open_sample_reader(file, parser)
            reader.read_header()
            names = resolve_column_names(list(parser.sampled_kinds), kinds_by_column)
            check_columns_compatible(file, names, list(kinds_by_column))
            for name, kinds in zip(names, parser.sampled_kinds.values()):
                kinds_by_column.setdefault(name, Counter()).update(kinds)
            if (remaining_bytes := remaining_bytes - parser.sampled_bytes) <= 0:
                break
        known_names = set(map(normalize_column_name, [*kinds_by_column, *self._partition_dtypes]))
        for name in declared_types.by_name if kinds_by_column else ():
            if normalize_column_name(name) not in known_names:
                raise PlanError(
                    f"types= names {name!r}, but the columns of {self._patterns} are {list(kinds_by_column)}."
                )
        columns = {
            name: declared_types.get_dtype(name) or DTYPE_BY_NAME[infer_type_name(kinds, bool(self._options.decimal))]
            for name, kinds in kinds_by_column.items()
        }
        empty_columns = [name for name, dtype in columns.items() if dtype == pl.Null]
        return columns | self._scan_column_types(empty_columns, list(columns)) if empty_columns else columns

    def _scan_column_types(self, empty_columns: list[str], names: list[str]) -> dict[str, pl.DataType]:
        """Scan further rows to infer the types of `empty_columns`. A column that is empty in every row is a string."""
        dtypes: dict[str, pl.DataType] = {}
        remaining_bytes, row_count, untyped_columns = _MAX_SCANNED_BYTES, 0, dict.fromkeys(names, DTYPE_BY_NAME["null"])
        for file in self._files[:_MAX_SAMPLED_FILES]:
            reader = self._open_sample_reader(
                file,
                CsvParser(file, self._get_options(file), untyped_columns, None, ReadContext(Path(), empty_columns)),
            )
            while chunk := reader.read(20_000):
                row_count += len(chunk.records)
                dtypes = {name: t for name, t in to_frame(chunk.records).schema.items() if t != pl.Null} | dtypes
                if len(dtypes) == len(empty_columns) or reader.position()["offset"] > remaining_bytes:
                    return dtypes
            remaining_bytes -= reader.position()["offset"]
        scanned_all_rows = row_count and self.bounded and len(self._files) <= _MAX_SAMPLED_FILES
        return dict.fromkeys(empty_columns if scanned_all_rows else (), DTYPE_BY_NAME["str"]) | dtypes


class CsvSink(FileSink):
    """Writes a directory of CSV files, each with a header.

    Strings that a spreadsheet would evaluate as a formula get an apostrophe prefix, unless `escape_formulas` is False.
    """

    suffix = ".csv"
    _writes_frames = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        separator: str = ",",
        escape_formulas: bool = True,
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(path, **options)
        _check_separator(separator)
        self._separator, self._escape_formulas = separator, escape_formulas
        if not escape_formulas:
            self.suffix = _UNESCAPED_SUFFIX

    def create_encoder(self) -> Encoder:
        return CsvEncoder(self._separator, self._escape_formulas)


def _check_separator(separator: str) -> None:
    if len(separator.encode()) != 1 or separator in '"\r\n':
        raise PlanError(f'separator must be one character, such as ";" or "\\t", not {separator!r}.')
