"""Reads and writes Avro container files."""

import os
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, Unpack

import numpy as np
import polars as pl

from tidegate.connectors.files.block_reader import FileReader
from tidegate.connectors.files.byte_source import ByteSource, FileChangedError
from tidegate.connectors.files.paths import PathLike, Paths
from tidegate.connectors.files.s3_byte_source import open_byte_source
from tidegate.connectors.files.sink import FileSink, SinkOptions
from tidegate.connectors.files.source import FileSource
from tidegate.connectors.formats.avro import container
from tidegate.connectors.formats.avro.decoder import AvroDecoder, DatumSplitter, has_columns
from tidegate.connectors.formats.avro.encoder import encode_datums
from tidegate.connectors.formats.avro.format import load_avro_schema
from tidegate.connectors.formats.avro.inference import infer_schema
from tidegate.connectors.formats.avro.schema import AvroSchemaError, AvroType, parse_schema
from tidegate.connectors.formats.encoders import Encoder
from tidegate.connectors.formats.payloads import Payloads
from tidegate.connectors.formats.registry.base import SchemaLike
from tidegate.runtime.column_names import check_columns_compatible, resolve_column_names
from tidegate.runtime.errors import ConversionError, DataError, PlanError
from tidegate.runtime.rows import Records, Row, to_frame
from tidegate.runtime.source import Chunk, ReadContext, Rejected
from tidegate.runtime.values.casts import cast_series, create_null_series
from tidegate.runtime.values.dtypes import unify_schemas

_MAX_SAMPLED_FILES = 4
_HEADER_READ_BYTES = 64 << 10
_BLOCK_READ_BYTES = 1 << 20
_WRITTEN_BLOCK_BYTES = 1 << 20


class AvroSource(FileSource[Row]):
    """Reads Avro container files: a path, a glob, a directory or a list of those.

    Each file has its writer's schema. `schema` is a reader's schema, to which Avro's resolution rules convert the rows.
    """

    tabular = True

    def __init__(self, path: Paths, *, schema: SchemaLike | None = None, watch: bool = False) -> None:
        super().__init__(path, watch=watch)
        if self._is_stdin:
            raise PlanError("AvroSource cannot read standard input. Use a file.")
        self._schema_text = None if schema is None else load_avro_schema(schema)

    def create_file_reader(self, name: str, position: Any, context: ReadContext) -> FileReader:
        return _AvroReader(self._open_container(name), self._schema_text, self._columns or {}, position, context)

    def _open_container(self, name: str) -> _ContainerFile:
        return _ContainerFile(name, self._patterns.resolve_path(name), is_growing=not self.bounded)

    def _infer_columns(self) -> dict[str, pl.DataType] | None:
        if self._schema_text:
            return _get_columns(parse_schema(self._schema_text))
        columns: dict[str, pl.DataType] = {}
        for name in self._files[:_MAX_SAMPLED_FILES] + self._files[_MAX_SAMPLED_FILES:][-1:]:
            if header := self._open_container(name).read_header():
                columns = _unify_columns(name, header.schema, columns)
        return columns


def _get_columns(schema: Any) -> dict[str, pl.DataType]:
    return dict(schema.dtype.to_schema()) if has_columns(schema) else {"value": schema.dtype}


def _unify_columns(name: str, schema: AvroType, known_columns: dict[str, pl.DataType]) -> dict[str, pl.DataType]:
    columns = _get_columns(schema)
    names = resolve_column_names(list(columns), known_columns)
    check_columns_compatible(name, names, list(known_columns))
    try:
        return dict(unify_schemas([known_columns, dict(zip(names, columns.values()))]))
    except ConversionError as error:
        raise DataError(f"The schema of {name} conflicts with that of other files. {error}") from None


class _ContainerFile:
    def __init__(self, name: str, location: str, is_growing: bool) -> None:
        self.name, self._location, self._is_growing = name, location, is_growing

    def read_header(self) -> container.Header | None:
        """Return None if the file is empty, or if it is still being written and its header is incomplete."""
        return self._parse_at(0, _HEADER_READ_BYTES, container.parse_header)  # type: ignore[no-any-return]

    def read_blocks(self, header: container.Header, offset: int) -> list[container.Block] | None:
        """Return at least one block at `offset`, or None if there is none yet."""
        return self._parse_at(offset, _BLOCK_READ_BYTES, header.parse_blocks)  # type: ignore[no-any-return]

    def _parse_at(self, offset: int, size: int, parse: Any) -> Any:
        byte_source: ByteSource = open_byte_source(self.name, self._location)
        while True:
            data, is_at_end = byte_source.read(offset, size)
            try:
                return parse(data) if data else None
            except IndexError:
                if is_at_end and self._is_growing:
                    return None
                if is_at_end:
                    raise DataError(f"{self.name} is truncated after byte {offset:,}. Copy it again.") from None
                size *= 4  # The parsers limit the sizes that they accept.
            except (ValueError, AvroSchemaError) as error:
                raise DataError(f"{self.name} cannot be read at byte {offset:,}. {error}") from None


class _AvroReader(FileReader):
    """The position is the offset of a block, and the number of rows that were read from there on."""

    def __init__(
        self,
        file: _ContainerFile,
        schema_text: str | None,
        known_columns: dict[str, pl.DataType],
        saved: Any,
        context: ReadContext,
    ) -> None:
        self._file, self._schema_text, self._known_columns, self._context = file, schema_text, known_columns, context
        self._header = file.read_header()
        self._position = dict(saved or {"done": 0, "skip": 0, "row": 0, "sync": None})
        if not self.is_unmodified():
            raise FileChangedError.for_file(file.name)
        self._payloads, self._byte_count = Payloads.from_values([]), 0

    def is_unmodified(self) -> bool:
        """Each file has its own random sync marker."""
        try:
            header = self._file.read_header()
        except DataError:
            return False
        return self._position["sync"] in (None, header and header.sync_marker)

    def position(self) -> dict[str, Any]:
        return dict(self._position)

    @cached_property
    def _plan(self) -> tuple[AvroDecoder, dict[str, str], dict[str, pl.DataType]]:
        """The decoder, the job's name for each of its columns, and the job's schema."""
        assert self._header
        reader = parse_schema(self._schema_text) if self._schema_text else self._header.schema
        names = list(_get_columns(reader))
        try:
            decoder = AvroDecoder(self._header.schema, reader)
        except AvroSchemaError as error:
            raise DataError(f"{self._file.name} does not match schema=. {error}") from None
        columns = _unify_columns(self._file.name, reader, self._known_columns)
        return decoder, dict(zip(names, resolve_column_names(names, self._known_columns))), columns

    def read(self, limit: int) -> Chunk | None:
        position = self._position
        while position["skip"] >= len(self._payloads):
            self._release_blocks()
            if not self._load_blocks():
                return None
        payloads = self._payloads.take_rows(slice(position["skip"], position["skip"] + limit))
        first_row, (decoder, names, _), required = position["row"] + 1, self._plan, self._context.columns
        position["skip"] += len(payloads)
        position["row"] += len(payloads)
        if position["skip"] == len(self._payloads):
            self._release_blocks()
        columns = None if required is None else [stored for stored, name in names.items() if name in required]
        frame, errors, read_all_columns = decoder.decode_payloads(payloads, columns)
        rows = np.delete(np.arange(len(payloads)), list(errors)) + first_row
        rejected = [
            Rejected(f"{self._file.name}, row {first_row + index}", reason, datum.decode(errors="backslashreplace"))
            for (index, reason), datum in zip(errors.items(), payloads.take_rows(np.array([*errors], int)).to_list())
        ]
        return Chunk(
            self._conform_frame(frame),
            rejected,
            locate=lambda index: f"{self._file.name}, row {rows[index]}",
            whole=read_all_columns and (lambda: self._conform_frame(read_all_columns())),
        )

    def _release_blocks(self) -> None:
        self._position["done"] += self._byte_count
        self._position["skip"] -= len(self._payloads)
        self._payloads, self._byte_count = Payloads.from_values([]), 0

    def _load_blocks(self) -> bool:
        if not (header := self._header or self._file.read_header()):
            return False
        self._header = header
        self._position |= {"sync": header.sync_marker, "done": self._position["done"] or header.size}
        if not (blocks := self._file.read_blocks(header, self._position["done"])):
            return False
        splitter, offsets = DatumSplitter(header.schema), [np.zeros(1, np.int64)]
        data_size = 0
        for block in blocks:
            if (ends := splitter.find_ends(block.data, block.datum_count)) is None:
                offset = self._position["done"] + self._byte_count
                raise DataError(f"In {self._file.name}, the block at byte {offset:,} is corrupt. Copy the file again.")
            offsets.append(ends + data_size)
            data_size, self._byte_count = data_size + len(block.data), self._byte_count + block.stored_size
        boundaries = np.concatenate(offsets)
        self._payloads = Payloads(b"".join(block.data for block in blocks), boundaries[:-1], boundaries[1:])
        return True

    def _conform_frame(self, frame: Any) -> pl.DataFrame:
        """Give the columns of this file the names and types of all files, and add those that it lacks."""
        _, names, schema = self._plan
        present, columns = {names[column.name]: column for column in frame}, []
        for name, dtype in schema.items():
            if name in present:
                columns.append(present[name].alias(name))
                with suppress(ConversionError):  # A value such as 2**53 + 1 keeps its own type among floats.
                    columns[-1] = cast_series(columns[-1], dtype)
            elif name not in names.values():
                columns.append(create_null_series(name, dtype, len(frame)))
        return pl.DataFrame(columns, height=len(frame))


class AvroSink(FileSink):
    """Writes a directory of Avro container files. Without `schema`, it is derived from the records."""

    suffix = ".avro"

    def __init__(self, path: PathLike, *, schema: SchemaLike | None = None, **options: Unpack[SinkOptions]) -> None:
        super().__init__(path, **options)
        if self.compression:
            raise PlanError("Avro files are always compressed with deflate. Omit compression=.")
        self._schema_text = None if schema is None else load_avro_schema(schema)

    def create_encoder(self) -> Encoder:
        return _ContainerEncoder(self._schema_text)


class _ContainerEncoder(Encoder):
    def __init__(self, schema_text: str | None) -> None:
        self._is_inferred, self._schema_text = schema_text is None, schema_text or ""
        self._schema = parse_schema(schema_text) if schema_text else None
        self._sync_marker = os.urandom(container.SYNC_MARKER_BYTES)

    def conform_records(self, records: Records) -> Records:
        if not self._is_inferred:
            return records
        frame = to_frame(records)
        if (text := infer_schema(frame, self._schema)) != self._schema_text:
            encode_datums(frame, schema := parse_schema(text))  # A rejected record must not change the schema.
            self._schema_text, self._schema, self.schema_version = text, schema, self.schema_version + 1
        return frame

    def encode_header(self) -> bytes:
        return container.encode_header(self._schema_text, self._sync_marker)

    def encode_records(self, records: Records) -> bytes:
        assert self._schema
        datums = encode_datums(records, self._schema)
        if (datums.ends - datums.starts).max() > container.MAX_BLOCK_BYTES - _WRITTEN_BLOCK_BYTES:
            raise ConversionError(f"The record exceeds the limit of {(container.MAX_BLOCK_BYTES >> 20) - 1} MiB.")
        bounds = [0, *(np.flatnonzero(np.diff(datums.starts // _WRITTEN_BLOCK_BYTES)) + 1).tolist(), len(datums)]
        return b"".join(
            container.encode_block(datums.data[datums.starts[a] : datums.ends[b - 1]], b - a, self._sync_marker)
            for a, b in pairwise(bounds)
        )
