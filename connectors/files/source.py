"""The base of the file sources: file discovery and reader construction."""

import codecs
import hashlib
import sys
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl

from tidegate.connectors.files import stdin
from tidegate.connectors.files.block_reader import BlockReader, FileReader
from tidegate.connectors.files.byte_source import ByteSource, FileChangedError
from tidegate.connectors.files.compression import Decompressor, ZipDecompressor, detect_compression
from tidegate.connectors.files.cursor import Cursor
from tidegate.connectors.files.decoding import HEAD_BYTES, Decoding
from tidegate.connectors.files.listing import FileListing
from tidegate.connectors.files.partition_columns import PartitionedReader, infer_partition_type
from tidegate.connectors.files.partitions import parse_partition_values
from tidegate.connectors.files.paths import STDIN, PathPatterns, Paths
from tidegate.connectors.files.s3_byte_source import open_byte_source
from tidegate.connectors.files.shared_metadata import SharedMetadata, build_type_key
from tidegate.connectors.files.watch import RotationGroupReader
from tidegate.connectors.files.writer_identity import is_part_file
from tidegate.connectors.formats.base import Parser
from tidegate.connectors.formats.type_inference import DTYPE_BY_NAME, NAME_BY_DTYPE
from tidegate.runtime.column_names import find_column
from tidegate.runtime.errors import PlanError
from tidegate.runtime.source import ReadContext, Reader, Source
from tidegate.runtime.values.declared import DeclaredTypes

_VERSION_PREFIX_BYTES = 64 << 10
_PARTITION_TYPES_KEY = "partition-types"


class FileSource[T](Source[T]):
    """Has one split per file or, with `watch`, one per rotation group."""

    discovery_interval_ms = 200

    def __init__(self, path: Paths, *, watch: bool = False) -> None:
        self._patterns, self.bounded = PathPatterns(path), not watch
        self._is_stdin = self._patterns.patterns == [STDIN]
        if self._is_stdin and watch:
            raise PlanError("Standard input is always read until it is closed. Omit watch=True.")
        self._files = [] if self._is_stdin else self._patterns.list_files(required=not watch)
        self._listing = FileListing(self._patterns)
        self._types = DeclaredTypes(None)
        self._renamed: set[str] = set()
        self._sizes: dict[str, int] = {}

    @abstractmethod
    def create_file_reader(self, name: str, position: Any, context: ReadContext) -> FileReader:
        """Open a reader at `position`. Raise `FileChangedError` if `position` does not match the file's content."""

    def open_file(self, name: str, position: Any, context: ReadContext) -> FileReader:
        reader, values = self.create_file_reader(name, position, context), self._get_partition_values(name)
        columns = {field: (None, dtype) for field, dtype in self._partition_dtypes.items()} | {
            find_column(field, self._partition_dtypes) or field: (text, self._get_partition_dtype(field, text))
            for field, text in values.items()
        }
        return PartitionedReader(name, reader, columns, context) if columns else reader

    def _get_partition_values(self, name: str) -> dict[str, str | None]:
        return parse_partition_values(name, self._patterns.get_root(name)) if self.tabular and "=" in name else {}

    @cached_property
    def _partition_dtypes(self) -> dict[str, pl.DataType]:
        """The partition columns of the files that existed at construction."""
        values_by_field = defaultdict(set)
        for file in self._files:
            for field, text in self._get_partition_values(file).items():
                values_by_field[field].add(text)
        return {
            field: self._types.get_dtype(field) or DTYPE_BY_NAME[infer_partition_type(values)]
            for field, values in values_by_field.items()
        }

    def _get_partition_dtype(self, field: str, text: str | None) -> pl.DataType:
        dtype = self._partition_dtypes.get(find_column(field, self._partition_dtypes) or field)
        metadata = self._listing.shared_metadata
        if self.bounded or not metadata or self._types.get_dtype(field):
            return self._types.get_dtype(field) or dtype or pl.String()
        if metadata.entries[_PARTITION_TYPES_KEY] == "str":
            return pl.String()
        type_name = NAME_BY_DTYPE[dtype] if dtype else "null" if text is None else infer_partition_type([text])
        return DTYPE_BY_NAME[self._resolve_shared_type(f"{field}=", type_name)]

    def _resolve_shared_type(self, column: str, type_name: str) -> str:
        """Return the type name of `column` for all files and restarts. The first proposal other than "null" wins."""
        metadata, proposal = self._listing.shared_metadata, None if type_name == "null" else type_name
        return (metadata and metadata.get_or_create(build_type_key(column), proposal)) or type_name

    def setup(self, context: ReadContext) -> None:
        self._patterns.check_urls()  # The S3 client may not be installed on this host.
        self._listing.shared_metadata = SharedMetadata(context.storage.get_subdirectory("claims"), context.saved)
        if not self.bounded:
            self._listing.check_shared_filesystem(context)
            # Format 1 lacks this key. Its watched partitions were strings, and its state may have them as keys.
            partition_types = "str" if any(context.saved) else "inferred"
            self._listing.shared_metadata.entries.setdefault(_PARTITION_TYPES_KEY, partition_types)

    def save(self) -> dict[str, str] | None:
        return self._listing.shared_metadata.entries if self._listing.shared_metadata else None

    def check_ended(self, split: str, position: Any) -> None:
        """Raise if a fully read file was modified. Moving or deleting it is allowed."""
        exists = split in self._files and self._patterns.get_file_size(split) is not None
        if exists and self.open_file(split, position, ReadContext(Path())).read(1) is not None:
            raise FileChangedError.for_file(split)

    def splits(self) -> Sequence[str]:
        if self._is_stdin:
            return [STDIN]
        return self._files if self.bounded else self._listing.list_rotation_groups()

    def open(self, split: str, position: Any, context: ReadContext) -> Reader:
        if self.bounded:
            return self.open_file(split, position, context)
        return RotationGroupReader(split, self._listing, partial(self.open_file, context=context), position)

    def schema(self) -> pl.Schema | None:
        if self._columns is None:
            return None
        added = {name: dtype for name, dtype in self._partition_dtypes.items() if not find_column(name, self._columns)}
        return pl.Schema(self._columns | added)

    def resolve_column(self, name: str) -> bool:
        """Rename the one column that differs from `name` only in letter case, spaces and underscores."""
        match = find_column(name, self.schema() or ())
        if match is None or match in self._renamed:  # An earlier step depends on that name variant.
            return False
        self._columns, self._partition_dtypes = (
            {name if column == match else column: dtype for column, dtype in columns.items()}
            for columns in (self._columns or {}, self._partition_dtypes)
        )
        self._renamed.add(name)
        return True

    @cached_property
    def _columns(self) -> dict[str, pl.DataType] | None:
        return self._infer_columns() or None

    def _infer_columns(self) -> dict[str, pl.DataType] | None:
        """Infer the columns by sampling the existing files. The result is pickled with the source."""
        return None

    def progress(self, split: str, position: Any) -> tuple[int, int] | None:
        if self._is_stdin or not self.bounded:
            return None
        if split not in self._sizes:  # Cached, because this is called many times per second for every file.
            self._sizes[split] = self._patterns.get_file_size(split) or 0
        return min(position["done"] if position else 0, self._sizes[split]), self._sizes[split]

    def list_inputs(self) -> dict[str, str]:
        if not self.bounded:  # A new run reads every matching file again.
            return {", ".join(map(self._patterns.resolve_path, self._patterns.patterns)): ""}
        paths = [self._patterns.resolve_path(name) for name in self._files if self._patterns.get_file_size(name)]
        versions = {path: self._compute_file_version(path, sys.maxsize) for path in paths}
        return {path: f"{length}:{digest}" for path, (length, digest) in versions.items() if length}

    def contains_input(self, name: str, version: str) -> bool:
        """A file that was only appended to contains its earlier version."""
        length, _, digest = version.partition(":")
        return not version or self._compute_file_version(name, int(length)) == (int(length), digest)

    def _compute_file_version(self, path: str, max_length: int) -> tuple[int, str]:
        length, content = self._read_prefix(path, max_length)
        return length, hashlib.sha256(content).hexdigest()[:16]

    def _read_prefix(self, path: str, max_length: int) -> tuple[int, bytes]:
        """Return the length and content of a file's start. Compression, which varies between writes, is removed."""
        file, max_length, content = open_byte_source(path, path), min(max_length, _VERSION_PREFIX_BYTES), b""
        compression, has_ended = detect_compression(file.read(0, HEAD_BYTES)[0]), False
        reader = (ZipDecompressor if compression == "zip" else Decompressor)(path, file, compression, False)
        while len(content) < max_length and not has_ended:
            block, has_ended = reader.read_block(_VERSION_PREFIX_BYTES)
            content = (content + block)[:max_length]
        return len(content), content

    def describe(self) -> str:
        return f"{type(self).__name__}({self._patterns})"


class LinesSource[T](FileSource[T]):
    """Reads lines from text files, optionally compressed, or from standard input."""

    _splits_json = False

    def __init__(self, path: Paths, *, watch: bool = False, encoding: str = "utf-8") -> None:
        super().__init__(path, watch=watch)
        try:
            b"".decode(encoding)
            is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
        except LookupError:
            raise PlanError(f'Unknown encoding {encoding!r}. Common encodings are "cp1252" and "utf-16".') from None
        self._decoding = Decoding(None if is_utf8 else encoding, self._splits_json)

    def _get_partition_values(self, name: str) -> dict[str, str | None]:
        """The text sinks keep every field in the file, so their directories add no column."""
        return {} if is_part_file(name) else super()._get_partition_values(name)

    @abstractmethod
    def create_parser(self, name: str, saved: Any, context: ReadContext) -> Parser: ...

    def open(self, split: str, position: Any, context: ReadContext) -> Reader:
        if self._is_stdin:
            return stdin.open_stdin(
                position, context.folder, partial(self._create_block_reader, stdin.DISPLAY_NAME, context)
            )
        return super().open(split, position, context)

    def create_file_reader(self, name: str, position: Any, context: ReadContext) -> FileReader:
        return self._create_block_reader(
            name, context, open_byte_source(name, self._patterns.resolve_path(name)), position
        )

    def _create_block_reader(
        self, name: str, context: ReadContext, byte_source: ByteSource, position: Any
    ) -> FileReader:
        cursor = Cursor(name, byte_source, self._decoding, position, is_growing=not self.bounded)
        parser = self.create_parser(name, position and position["parser"], context)
        return BlockReader(cursor, parser, position)

    def _open_sample_reader(self, name: str, parser: Parser) -> BlockReader:
        """Return a reader for sampling the file `name` before the job runs."""
        byte_source = open_byte_source(name, self._patterns.resolve_path(name))
        cursor = Cursor(name, byte_source, self._decoding, None, is_growing=not self.bounded)
        return BlockReader(cursor, parser, None)
