"""One Parquet file, with its columns converted to the types that they denote."""

import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import polars as pl

from tidegate.connectors.files.byte_source import translate_file_errors
from tidegate.connectors.files.s3_byte_source import S3ByteSource, open_byte_source
from tidegate.connectors.formats.parquet_footer import Fingerprint, ParquetFooter, compute_fingerprint, read_footer
from tidegate.runtime.errors import DataError
from tidegate.runtime.udf_calls import extract_polars_message
from tidegate.runtime.values.casts import strip_extensions
from tidegate.runtime.values.nested import map_leaves
from tidegate.state.local_directories import allocate_temporary_path
from tidegate.state.storage import is_url

_MAX_MICROSECONDS_AS_NANOSECONDS = 2**63 // 1000 - 1


class ParquetFile:
    def __init__(self, name: str, path: str) -> None:
        self.name, self._path = name, path

    def compute_fingerprint(self) -> Fingerprint | None:
        return compute_fingerprint(*self._open_bytes())

    def _open_bytes(self) -> tuple[int, Callable[[int, int], bytes]]:
        byte_source = open_byte_source(self.name, self._path)
        return byte_source.get_file_version()[1], lambda offset, length: byte_source.read(offset, length)[0]

    @cached_property
    def _footer_file(self) -> bytes:
        return read_footer(*self._open_bytes())

    @cached_property
    def footer(self) -> ParquetFooter:
        with self._translate_errors():
            return ParquetFooter(self._footer_file)

    @cached_property
    def _stored_schema(self) -> pl.Schema:
        with self._translate_errors():
            return pl.Schema(pl.read_parquet_schema(self._footer_file + (self.footer.repaired_footer or b"")))

    @cached_property
    def schema(self) -> pl.Schema:
        with self._translate_errors():
            dtypes = {**self._microsecond_schema, **dict.fromkeys(self.footer.unsupported_types, pl.Null())}
            columns = (pl.Series(name, dtype=dtype) for name, dtype in dtypes.items())
            return pl.Schema({column.name: self._decode_column(column).dtype for column in columns})

    @cached_property
    def _microsecond_schema(self) -> pl.Schema:
        """Polars reads INT96 as nanoseconds by default, and clamps a year after 2262, such as the sentinel 9999."""
        dtypes = dict(self._stored_schema)
        for name in filter(self._has_int96, dtypes):
            kinds = iter(self.footer.leaf_kinds[name])

            def convert_leaf(leaf: pl.Series, kinds: Iterator[object] = kinds) -> pl.Series:
                return leaf.dt.cast_time_unit("us") if next(kinds) == "int96" else leaf

            dtypes[name] = map_leaves(pl.Series(name, dtype=dtypes[name]), convert_leaf).dtype
        return pl.Schema(dtypes)

    def _has_int96(self, column: str) -> bool:
        """An Arrow schema states the time unit, so only a file without one needs it chosen."""
        return "int96" in self.footer.leaf_kinds[column] and not self.footer.has_arrow_schema

    @cached_property
    def _local_path(self) -> str | Path:
        """An S3 object, or a file whose footer needs repair, is read from a copy that this instance owns."""
        if is_url(self._path):
            copy = S3ByteSource(self.name, self._path).download_copy()
        elif self.footer.repaired_footer:
            shutil.copyfile(self._path, copy := allocate_temporary_path())
        else:
            return self._path
        weakref.finalize(self, copy.unlink, missing_ok=True)
        with copy.open("ab") as file:
            file.write(self.footer.repaired_footer or b"")
        return copy

    def read_rows(self, start: int, length: int, columns: list[str]) -> pl.DataFrame:
        def read_columns(names: list[str], schema: pl.Schema | None) -> pl.DataFrame:
            rows = pl.scan_parquet(self._local_path, glob=False, hive_partitioning=False, schema=schema)
            return rows.slice(start, length).select(pl.selectors.by_name(*names)).collect()

        int96_columns = list(filter(self._has_int96, columns))
        with self._translate_errors():
            frame = read_columns(columns, self._microsecond_schema if int96_columns else None)
            for column in read_columns(int96_columns, None) if int96_columns else ():
                frame = frame.with_columns(self._choose_time_unit(frame[column.name], column))
            return pl.DataFrame(list(map(self._decode_column, frame)))

    def _choose_time_unit(self, microseconds: pl.Series, nanoseconds: pl.Series) -> pl.Series:
        """Return whichever reading of an INT96 column is exact."""
        is_clamped = has_nanoseconds = False

        def inspect_leaf(leaf: pl.Series) -> pl.Series:
            nonlocal is_clamped, has_nanoseconds
            if isinstance(leaf.dtype, pl.Datetime) and leaf.dtype.time_unit == "ns":
                is_in_range = (leaf.to_physical() // 1000).abs() <= _MAX_MICROSECONDS_AS_NANOSECONDS
                is_clamped |= not is_in_range.all()
                has_nanoseconds |= (leaf.to_physical().filter(is_in_range) % 1000 != 0).any()
            return leaf

        map_leaves(nanoseconds, inspect_leaf)
        if is_clamped and has_nanoseconds:
            raise DataError(
                f"In {self.name} the INT96 column {nanoseconds.name!r} has both nanoseconds and a year outside 1677 "
                "to 2262, which no type represents. Write the file with microseconds, or select the other columns."
            )
        return nanoseconds if has_nanoseconds else microseconds

    def _decode_column(self, column: pl.Series) -> pl.Series:
        """Convert UUID and JSON values, which Polars reads as bytes, to their text."""
        column, kinds = strip_extensions(column), iter(self.footer.leaf_kinds[column.name])

        def decode_leaf(leaf: pl.Series) -> pl.Series:
            kind = next(kinds)
            if kind == "uuid" and leaf.dtype == pl.Binary:
                return leaf.bin.encode("hex").str.replace("(.{8})(.{4})(.{4})(.{4})", "${1}-${2}-${3}-${4}-")
            return leaf.cast(pl.String) if kind == "json" else leaf

        return map_leaves(column, decode_leaf) if {"uuid", "json"} & {*self.footer.leaf_kinds[column.name]} else column

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_file_errors(self.name):
                yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError) as error:
            raise DataError(f"{self.name} cannot be read as Parquet: {extract_polars_message(error)}") from None
