"""Writes Parquet files that all have one schema.

DuckDB takes a directory's types from its first file, and would round 1.5 if that file had an integer column. So when
the schema widens, the files that are already published are replaced by the same rows in the new schema.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from tidegate.connectors.files.byte_source import FileChangedError
from tidegate.connectors.files.parquet_file import ParquetFile
from tidegate.connectors.files.paths import PathLike
from tidegate.connectors.files.sink import FileSink, FileWriter, SinkOptions
from tidegate.connectors.files.staging import Transaction
from tidegate.connectors.files.table_schema import TableSchema
from tidegate.connectors.formats.encoders import Encoder
from tidegate.connectors.formats.parquet_footer import ORIGIN_KEY, PARTITION_SCHEMA_KEY, encode_schema
from tidegate.runtime.column_names import find_column
from tidegate.runtime.errors import ConversionError, DataError, PlanError
from tidegate.runtime.rows import Records, to_typed_frame
from tidegate.runtime.sink import WriteContext, Writer
from tidegate.runtime.values.casts import cast_series, concat_frames, create_null_series, strip_extensions
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION, iter_leaf_dtypes
from tidegate.runtime.values.nested import (
    build_lists,
    build_maps,
    build_structs,
    flatten_lists,
    get_struct_fields,
    map_leaves,
)

# Parquet has no struct without fields. An empty map also reads back as {}.
_EMPTY_STRUCT, _EMPTY_MAP = pl.Struct([]), pl.Map(pl.String, pl.Null)


class ParquetSink(FileSink):
    """Writes a directory of Parquet files. As in Hive, a field in `partition_by` is stored only in directory names."""

    suffix = ".parquet"
    _writes_frames = True

    def __init__(self, path: PathLike, **options: Unpack[SinkOptions]) -> None:
        super().__init__(path, **options)
        if self.compression:
            raise PlanError("Parquet files are always compressed with zstd. Omit compression=.")

    def create_encoder(self) -> Encoder:
        return _FrameEncoder()

    def open(self, context: WriteContext) -> Writer:
        return _ParquetWriter(self, context)


class _FrameEncoder(Encoder):
    """Stages frames as Arrow IPC, because a Parquet file cannot be truncated to a checkpointed length."""

    def encode_records(self, records: pl.DataFrame) -> bytes:
        data = records.write_ipc_stream(None).getvalue()
        return len(data).to_bytes(8) + data


class _ParquetWriter(FileWriter):
    def __init__(self, sink: ParquetSink, context: WriteContext) -> None:
        super().__init__(sink, context, self._convert_staged_file)
        self._metadata = self._staging.open_metadata_storage()
        self._table = TableSchema(self._metadata, sink.types)
        if context.restored and not self._table.version:  # The versions are deleted when a job finishes.
            for path in self._staging.list_published_files():
                with suppress(FileChangedError, ConversionError):
                    self._conform_stored_frame(pl.DataFrame(schema=ParquetFile(path, path).schema))

    def _conform_records(self, records: Records) -> pl.DataFrame:
        frame, types = to_typed_frame(records, self._sink.types.get_dtype), self._sink.types.by_name
        absent_names = [name for name in types if not find_column(name, frame.columns)]
        columns = [*frame, *(create_null_series(name, types[name], len(frame)) for name in absent_names)]
        columns = columns or [create_null_series(name, pl.Null, len(frame)) for name in self._table.schema]
        if all(column.name in self._sink.partitioner.fields for column in columns):
            raise DataError("The records have no field to write, other than those in partition_by.")
        return self._table.conform_frame(pl.DataFrame(list(map(self._to_portable_column, columns))))

    def _to_portable_column(self, column: pl.Series) -> pl.Series:
        """Other Parquet readers interpret 128-bit integers as bytes, so those become Int64 or Decimal."""

        def narrow_integers(leaf: pl.Series) -> pl.Series:
            if leaf.dtype not in (pl.Int128, pl.UInt128):
                return leaf
            if not self._sink.types.get_dtype(column.name):
                with suppress(ConversionError):
                    return cast_series(leaf, pl.Int64)
            return cast_series(leaf.alias(column.name), pl.Decimal(MAX_DECIMAL_PRECISION, 0))

        column = strip_extensions(column)
        leaf_types = set(map(type, iter_leaf_dtypes(column.dtype)))
        if pl.Object in leaf_types:
            raise ConversionError(f"The column {column.name!r} holds Python objects. Convert them in an earlier step.")
        return map_leaves(column, narrow_integers) if leaf_types & {pl.Int128, pl.UInt128} else column

    def _conform_stored_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        return self._conform_records(pl.DataFrame([_replace_empty(c, _EMPTY_MAP, _EMPTY_STRUCT) for c in frame]))

    def _convert_staged_file(self, staged: Path, length: int, target: Path) -> None:
        frames = []
        with staged.open("rb") as file:
            while file.tell() < length:
                frames.append(pl.read_ipc_stream(file.read(int.from_bytes(file.read(8)))))
        self._table.load_latest_version()
        if self._sink.types.by_name:  # The declared types may have changed since a frame was staged.
            frames = [_try_convert(self._conform_records, frame) for frame in frames]
        self._write_parquet(_try_convert(self._conform_records, concat_frames(frames)), target, {})

    def _write_parquet(self, frame: pl.DataFrame, target: Any, metadata: dict[str, str]) -> None:
        fields = self._sink.partitioner.fields
        partition_schema = {
            name: dtype
            for name, dtype in self._table.schema.items()
            if name in fields and (dtype.is_numeric() or dtype in (pl.String, pl.Date, pl.Datetime))
        }
        if partition_schema:
            metadata = metadata | {PARTITION_SCHEMA_KEY: encode_schema(partition_schema)}
        columns = [_replace_empty(c, _EMPTY_STRUCT, _EMPTY_MAP) for c in frame if c.name not in fields]
        pl.DataFrame(columns).write_parquet(target, metadata=metadata or None)

    def commit(self, transaction: Transaction) -> None:
        """Publish the files, and widen them again until no other writer has widened the schema in the meantime."""
        super().commit(transaction)
        paths = {self._staging.get_published_path(name) for _, name, _, _ in transaction[2]}
        applied_schema = None
        while applied_schema != self._load_file_schema():
            applied_schema = self._load_file_schema()
            marker = f"applied-{zlib.crc32(str(applied_schema).encode()):08x}"
            if not (is_applied := marker in self._metadata.list_names()):
                paths.update(self._staging.list_published_files())
            for path in sorted(paths):
                # A consumer may move a file at any time, and one from an earlier `types=` may not be convertible.
                with suppress(FileChangedError, ConversionError):
                    self._widen_file(path, applied_schema)
            if not is_applied:
                self._metadata.put_if_absent(marker, b"")

    def _load_file_schema(self) -> pl.Schema:
        """Return the latest schema as it reads back from a file."""
        self._table.load_latest_version()
        self._write_parquet(pl.DataFrame(schema=self._table.schema), content := BytesIO(), {})
        return pl.Schema(pl.read_parquet_schema(content.getvalue()))

    def _widen_file(self, path: str, schema: pl.Schema) -> None:
        file = ParquetFile(path, path)
        fingerprint = file.compute_fingerprint()
        try:
            if not fingerprint or file.schema == schema:
                return
            frame = file.read_rows(0, file.footer.row_count, file.schema.names())
        except DataError:
            if file.compute_fingerprint() == fingerprint:
                raise
        if file.compute_fingerprint() != fingerprint:  # Another writer replaced the file while it was read.
            self._widen_file(path, schema)
            return
        origin = " ".join(map(str, file.footer.origin or fingerprint or ()))
        self._write_parquet(self._conform_stored_frame(frame), content := BytesIO(), {ORIGIN_KEY: origin})
        self._staging.replace_file(path, content.getvalue())


def _try_convert(convert: Callable[[pl.DataFrame], pl.DataFrame], frame: pl.DataFrame) -> pl.DataFrame:
    """Rows in a checkpoint must be published, even if they were staged under other `types=` or in format 1."""
    with suppress(ConversionError):
        return convert(frame)
    return frame


def _replace_empty(series: pl.Series, old_dtype: pl.DataType, new_dtype: pl.DataType) -> pl.Series:
    """Change the type of the parts of `series` that have the type `old_dtype` and only empty values."""
    if series.dtype == old_dtype and not any(values := series.to_list()):
        return pl.Series(series.name, values, new_dtype)
    if repr(old_dtype) not in repr(series.dtype):
        return series
    if isinstance(series.dtype, pl.Struct):
        fields = [_replace_empty(field, old_dtype, new_dtype) for field in get_struct_fields(series)]
        return build_structs(series.name, fields, series.is_not_null())
    if not series.dtype.is_nested():
        return series
    items, lengths = flatten_lists(series)
    build = build_maps if isinstance(series.dtype, pl.Map) else build_lists
    return build(_replace_empty(items, old_dtype, new_dtype), lengths)
