"""Reads Parquet files."""

import os
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from itertools import accumulate
from typing import Any

import polars as pl

from tidegate.connectors.files.block_reader import MAX_RECORD_BYTES, FileReader
from tidegate.connectors.files.byte_source import FileChangedError
from tidegate.connectors.files.parquet_file import ParquetFile
from tidegate.connectors.files.paths import Paths
from tidegate.connectors.files.source import FileSource
from tidegate.runtime.column_names import check_columns_compatible, resolve_column_names
from tidegate.runtime.errors import ConversionError, DataError, PlanError
from tidegate.runtime.json_values import encode_json, encode_json_lines
from tidegate.runtime.rows import Row, to_rows
from tidegate.runtime.source import Chunk, ReadContext, Rejected
from tidegate.runtime.values.casts import cast_series, create_null_series
from tidegate.runtime.values.declared import DeclaredTypes
from tidegate.runtime.values.dtypes import unify_dtypes
from tidegate.state.storage import is_url
from tidegate.state.storage_factory import open_storage

_MAX_SAMPLED_FILES = 4
_VERSION_PREFIX_ROWS = 100
_INITIAL_ROW_BYTES = 1024
_READ_AHEAD_BYTES = 256 << 20  # Across all files of a source.
_TICK_BY_UNIT = {"us": timedelta(microseconds=1), "ms": timedelta(milliseconds=1), "d": timedelta(days=1)}


class ParquetSource(FileSource[Row]):
    """Reads Parquet files: a path, a glob, a directory or a list of those. Directories like `day=3` become columns."""

    tabular = True

    def __init__(self, path: Paths, *, watch: bool = False) -> None:
        super().__init__(path, watch=watch)
        if self._is_stdin:
            raise PlanError(
                "Parquet cannot be read from standard input, because its metadata is in a footer. Use a file."
            )
        matched_files = set(self._files).difference(self._patterns.patterns)
        for directory in {_get_table_directory(self._patterns.resolve_path(name)) for name in matched_files}:
            _check_no_transaction_log(directory)
        for name in self._files[:1]:
            if self._get_partition_values(name) and (file := self._open_parquet_file(name)).compute_fingerprint():
                self._types = DeclaredTypes(file.footer.partition_schema)

    def create_file_reader(self, name: str, position: Any, context: ReadContext) -> FileReader:
        read_ahead_bytes = min(MAX_RECORD_BYTES, _READ_AHEAD_BYTES // max(1, len(self._files)))
        return _ParquetReader(
            self._open_parquet_file(name), self._columns or {}, position, context, read_ahead_bytes, not self.bounded
        )

    def _open_parquet_file(self, name: str) -> ParquetFile:
        return ParquetFile(name, self._patterns.resolve_path(name))

    def _read_prefix(self, path: str, max_length: int) -> tuple[int, bytes]:
        """The length is a row count. An S3 object is compared by bytes, because reading any row downloads all of it."""
        if is_url(path) or not (file := ParquetFile(path, path)).compute_fingerprint():
            return super()._read_prefix(path, max_length)
        columns = [name for name in file.schema if name not in file.footer.unsupported_types]
        rows = file.read_rows(0, min(max_length, _VERSION_PREFIX_ROWS), columns)
        return len(rows), encode_json_lines(rows)

    def _infer_columns(self) -> dict[str, pl.DataType] | None:
        columns: dict[str, pl.DataType] = {}
        for name in self._files[:_MAX_SAMPLED_FILES] + self._files[_MAX_SAMPLED_FILES:][-1:]:
            if (file := self._open_parquet_file(name)).compute_fingerprint() or self.bounded:
                columns = _unify_columns(file, columns)
        return columns


def _get_table_directory(path: str) -> str:
    directory = os.path.dirname(path if is_url(path) else os.path.abspath(path))
    while "=" in os.path.basename(directory):
        directory = os.path.dirname(directory)
    return directory


def _check_no_transaction_log(directory: str) -> None:
    """The directory of a table format also has deleted and uncommitted files, which would duplicate rows."""
    parent, name = os.path.split(directory)
    logs = {"Delta Lake": f"{directory}/_delta_log", "Hudi": f"{directory}/.hoodie"}
    for table_format, log in (logs | ({"Iceberg": f"{parent}/metadata"} if name == "data" else {})).items():
        with suppress(OSError):
            names = open_storage(log).list_names()
            if any(table_format != "Iceberg" or name.endswith(".metadata.json") for name in names):
                raise PlanError(
                    f"{directory} belongs to a table of {table_format}, and only {log} says which of its files are "
                    "current. Pass ParquetSource the list of those files, from that format's library."
                )


def _resolve_stored_names(file: ParquetFile, known_columns: Mapping[str, pl.DataType]) -> dict[str, str]:
    """Return the name in `file` of each of its columns, by the name that the source uses."""
    return dict(zip(resolve_column_names(file.schema.names(), known_columns), file.schema))


def _unify_columns(file: ParquetFile, known_columns: Mapping[str, pl.DataType]) -> dict[str, pl.DataType]:
    stored_names, columns = _resolve_stored_names(file, known_columns), dict(known_columns)
    check_columns_compatible(file.name, list(stored_names), list(known_columns))
    for name, stored_name in stored_names.items():
        if (dtype := unify_dtypes(columns.get(name, pl.Null), file.schema[stored_name])) is None:
            raise DataError(
                f"In {file.name} the column {name!r} is {file.schema[stored_name]}, and in other files "
                f"{columns[name]}. Read the files of each schema with a separate source."
            )
        columns[name] = dtype
    return columns


class _ParquetReader(FileReader):
    def __init__(
        self,
        file: ParquetFile,
        known_columns: Mapping[str, pl.DataType],
        saved: Any,
        context: ReadContext,
        read_ahead_bytes: int,
        wait_for_footer: bool,
    ) -> None:
        self._file, self._known_columns, self._context = file, known_columns, context
        self._read_ahead_bytes, self._wait_for_footer = read_ahead_bytes, wait_for_footer
        self._fingerprint = self._origin = file.compute_fingerprint()
        self._row_index: int = saved["row"] if saved else 0
        self._row_count: int | None = saved["height"] if self._row_index else None
        if self._row_index and (origin := tuple(saved["fingerprint"])) != self._fingerprint:
            if not self._fingerprint or origin != file.footer.origin:
                raise FileChangedError.for_file(file.name)
            self._origin = file.footer.origin
        self._buffer = pl.DataFrame()
        self._decoded_row_bytes: int | None = None

    def is_unmodified(self) -> bool:
        try:
            return self._file.compute_fingerprint() == self._fingerprint
        except FileChangedError:
            return False

    def position(self) -> dict[str, Any]:
        size = self._origin[0] if self._origin else 0
        done = size if self._row_count == 0 else -(-size * self._row_index // (self._row_count or 1))
        return {"row": self._row_index, "height": self._row_count, "fingerprint": self._origin, "done": done}

    @cached_property
    def _schema(self) -> dict[str, pl.DataType]:
        return _unify_columns(self._file, self._known_columns)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return _resolve_stored_names(self._file, self._known_columns)

    @cached_property
    def _row_group_ends(self) -> list[int]:
        return list(accumulate(row_count for row_count, _ in self._file.footer.row_groups))

    def read(self, limit: int) -> Chunk | None:
        if self._fingerprint is None and self._wait_for_footer:  # The file is still being written.
            return None
        if self._row_count is None:
            self._row_count, self._origin = self._file.footer.row_count, self._file.footer.origin or self._fingerprint
        if self._row_index >= self._row_count:
            return None
        names, required_names = list(self._schema), self._context.columns
        columns = [name for name in names if required_names is None or name in required_names]
        if self._buffer.is_empty() or self._buffer.columns != (columns or names[:1]):
            self._check_supported(columns)
            self._buffer = self._fetch_rows(self._row_index, self._choose_fetch_length(limit), columns or names[:1])
            self._decoded_row_bytes = max(1, int(self._buffer.estimated_size()) // len(self._buffer))
        start, frame = self._row_index, self._buffer[:limit]
        self._buffer = self._buffer[limit:] if limit < len(self._buffer) else pl.DataFrame()
        self._row_index += len(frame)
        chunk = Chunk(
            frame,
            locate=lambda index: f"{self._file.name}, row {start + index + 1}",
            whole=None if frame.columns == names else lambda: self._fetch_rows(start, len(frame), names),
        )
        return _reject_out_of_range_times(chunk, frame, columns)

    def _check_supported(self, columns: list[str]) -> None:
        for name in columns:
            if type_name := self._file.footer.unsupported_types.get(self._stored_names.get(name, "")):
                raise DataError(
                    f"In {self._file.name} the column {name!r} has the type {type_name}, which cannot be read. "
                    "Drop it with select right after read, or write it as a number or as JSON."
                )

    def _choose_fetch_length(self, limit: int) -> int:
        """Bound the fetch by the decoded size of earlier rows, and by the stored size of the next row groups."""
        ends = self._row_group_ends
        first_index = bisect_right(ends, self._row_index)
        row_count, stored_bytes = self._file.footer.row_groups[first_index]
        row_bytes = self._decoded_row_bytes or max(_INITIAL_ROW_BYTES, stored_bytes // row_count)
        length = max(1, min(limit, MAX_RECORD_BYTES // row_bytes), self._read_ahead_bytes // row_bytes)
        byte_count = 0
        for index in range(first_index, len(ends)):
            byte_count += self._file.footer.row_groups[index][1]
            if byte_count >= MAX_RECORD_BYTES or ends[index] >= self._row_index + length:
                return min(length, ends[index] - self._row_index)
        return ends[-1] - self._row_index

    def _fetch_rows(self, start: int, length: int, names: list[str]) -> pl.DataFrame:
        stored_names = [self._stored_names[name] for name in names if name in self._stored_names]
        try:
            stored = self._file.read_rows(start, length, stored_names or self._file.schema.names()[:1])
        finally:  # After the read, because the file may be replaced at any time.
            if not self.is_unmodified():
                raise FileChangedError.for_file(self._file.name)
        columns = []
        for name in names:
            if name not in self._stored_names:
                columns.append(create_null_series(name, self._schema[name], len(stored)))
                continue
            columns.append(stored[self._stored_names[name]].alias(name))
            with suppress(ConversionError):  # A value such as 2**53 + 1 keeps its own type among floats.
                columns[-1] = cast_series(columns[-1], self._schema[name])
        return pl.DataFrame(columns)


def _find_out_of_range(column: pl.Series) -> pl.Series | None:
    """Return a mask of the values outside the years 1 to 9999, such as 'infinity', or None if there are none."""
    unit = "d" if column.dtype == pl.Date else column.dtype.time_unit if isinstance(column.dtype, pl.Datetime) else ""
    if not (tick := _TICK_BY_UNIT.get(unit)):
        return None
    low, high = ((bound - datetime(1970, 1, 1)) // tick for bound in (datetime.min, datetime.max))
    ticks: Any = column.to_physical()
    if low <= (ticks.min() or 0) and (ticks.max() or 0) <= high:
        return None
    return pl.Series((ticks < low) | (ticks > high)).fill_null(False)


def _reject_out_of_range_times(chunk: Chunk, frame: pl.DataFrame, columns: list[str]) -> Chunk:
    """Python cannot represent such a time, and Polars panics on converting it."""
    masks = {name: mask for name in columns if (mask := _find_out_of_range(frame[name])) is not None}
    if not masks:
        return chunk
    locate, read_all_columns = chunk.locate, chunk.whole
    assert locate
    is_invalid = pl.DataFrame(masks).select(pl.any_horizontal(pl.all())).to_series()
    invalid_rows = frame.filter(is_invalid).with_columns(pl.selectors.by_name(*masks).to_physical())
    rejected = [
        Rejected(
            locate(index),
            f"The column {next(name for name, mask in masks.items() if mask[index])!r} has a time outside the years "
            "1 to 9999, such as 'infinity'. Write it as null or 9999-12-31, or drop the column with select.",
            encode_json(row, strict=False).decode(),
        )
        for index, row in zip(is_invalid.arg_true(), to_rows(invalid_rows))
    ]
    valid_indexes = (~is_invalid).arg_true()
    return Chunk(
        frame.filter(~is_invalid),
        rejected,
        locate=lambda index: locate(valid_indexes[index]),
        whole=read_all_columns and (lambda: read_all_columns().filter(~is_invalid)),
    )
