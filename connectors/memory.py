"""The source for in-memory records, and the sink that returns records to the user's program."""

import hashlib
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import polars as pl

from tidegate.runtime.changelog import WEIGHT_COLUMN
from tidegate.runtime.errors import ConversionError, DataError, PlanError
from tidegate.runtime.ownership.copies import copy_if_aliased, iter_copies
from tidegate.runtime.rows import Records, slice_records, to_frame
from tidegate.runtime.sink import Sink, WriteContext, Writer
from tidegate.runtime.source import Chunk, ReadContext, Reader, Source
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.dtypes import unify_schemas
from tidegate.runtime.values.records import to_columns
from tidegate.runtime.values.tables import convert_table, is_table
from tidegate.runtime.values.to_python import series_to_list
from tidegate.runtime.wire.batch_codec import decode_frame, decode_records, encode_frame, encode_records
from tidegate.state import pickling
from tidegate.state.storage import Storage
from tidegate.state.storage_factory import open_storage

_BLOCK_RECORD_COUNT = 16_384


class ListSource[T](Source[T]):
    """Has one split. `records` are serialized when the job is defined, so the job cannot mutate the originals."""

    def __init__(self, records: Iterable[T] | pl.DataFrame) -> None:
        try:
            records = convert_table(records) if is_table(records) else records
        except ConversionError as error:
            raise PlanError(f"The table cannot be read. {error}") from None
        if isinstance(records, pl.Series):
            records = series_to_list(records)
        self._schema = records.schema if isinstance(records, pl.DataFrame) else None
        self.tabular = self._schema is not None
        self.classes: set[type] = set()  # Referencing the classes here serializes them with the plan.
        if isinstance(records, pl.DataFrame):
            self._blocks = [encode_frame(block) for block in records.iter_slices(_BLOCK_RECORD_COUNT * 16)]
            self._record_count = len(records)
            return
        self._blocks, self._record_count = [], 0
        is_stored = isinstance(records, Collection)  # An iterator may modify a record after yielding it.
        for block in batched(records if is_stored else iter_copies(records), _BLOCK_RECORD_COUNT, strict=False):
            try:
                self._blocks.append(pickling.serialize_recording_classes(copy_if_aliased(list(block)), self.classes))
            except Exception as error:
                raise PlanError(f"The records cannot be pickled, so they cannot be sent to a worker: {error}") from None
            self._record_count += len(block)

    def schema(self) -> pl.Schema | None:
        return self._schema

    def list_field_names(self) -> list[str]:
        """Return the field names of the first records."""
        records = pickling.deserialize_value(self._blocks[0]) if self._blocks and not self.tabular else []
        return list(to_columns(records)) if records else list(self._schema or ())

    def infer_schema(self) -> pl.Schema | None:
        """Return the columns of all the records, or None if they do not form one table."""
        try:
            schemas = (to_frame(pickling.deserialize_value(block)).schema for block in self._blocks)
            return self._schema or unify_schemas(schemas) or None
        except DataError:
            return None

    def describe(self) -> str:
        return "a DataFrame" if self.tabular else "a list"

    def compute_digest(self) -> str:
        return hashlib.sha256(b"".join(self._blocks)).hexdigest()

    def list_inputs(self) -> dict[str, str]:
        return {f"{self.describe()} with the digest {self.compute_digest()[:16]}": ""}

    def progress(self, split: str, position: Any) -> tuple[int, int]:
        return position or 0, self._record_count

    def open(self, split: str, position: Any, context: ReadContext) -> Reader:
        size = _BLOCK_RECORD_COUNT * 16 if self.tabular else _BLOCK_RECORD_COUNT
        blocks = map(
            decode_frame if self.tabular else pickling.deserialize_value, self._blocks[(position or 0) // size :]
        )
        return _ListReader(blocks, position or 0, (position or 0) % size)


class _ListReader(Reader):
    def __init__(self, blocks: Iterator[Records], position: int, offset: int) -> None:
        self._blocks, self._position, self._offset = blocks, position, offset
        self._block = next(blocks, [])

    def read(self, limit: int) -> Chunk | None:
        if self._offset >= len(self._block):
            self._block, self._offset = next(self._blocks, []), 0
        records = slice_records(self._block, self._offset, self._offset + limit)
        first_index, self._position, self._offset = (
            self._position,
            self._position + len(records),
            self._offset + len(records),
        )
        return Chunk(records, locate=lambda index: f"Record {first_index + index + 1}") if len(records) else None

    def position(self) -> int:
        return self._position


@dataclass
class CollectSink(Sink[Any]):
    """Returns records to the client through `directory`, which may be on an object store."""

    accepts_weights = True

    directory: str
    limit: int | None = None  # The number of records after which each subtask discards the rest.
    unique_key: tuple[str, ...] | None = None  # Of a changelog.

    def open(self, context: WriteContext) -> Writer:
        return _CollectWriter(open_storage(self.directory), context, self.limit)

    def describe(self) -> str:
        return "collected records"

    def read_batches(self) -> list[Records]:
        """Return the committed records or, for a changelog, the table that they leave."""
        storage = open_storage(self.directory)
        parts = (
            pickling.deserialize_value(storage.read_bytes(f"records/{name}"))
            for name in storage.list_names("committed")
        )
        batches = [decode_records(*encoded) for part in parts for encoded in part]
        if not (batches and isinstance(batches[0], pl.DataFrame) and WEIGHT_COLUMN in batches[0]):
            return batches
        from tidegate.runtime.tables.frames import compute_final_table  # Imports the compiler's back end.

        return [compute_final_table(concat_frames(list(map(to_frame, batches))), self.unique_key)]


class _CollectWriter(Writer):
    def __init__(self, storage: Storage, context: WriteContext, limit: int | None) -> None:
        self._remaining_count = sys.maxsize if limit is None else limit
        self._storage, self._context = storage, context
        self._encoded: list[tuple[str, bytes]] = []

    def write(self, records: Records) -> None:
        if len(records := slice_records(records, 0, min(len(records), self._remaining_count))):
            self._remaining_count -= len(records)
            self._encoded.append(encode_records(records))

    def prepare(self, checkpoint: int, close: bool) -> str | None:
        if not self._encoded:
            return None
        name = f"{self._context.attempt:09}-{checkpoint:09}-{self._context.subtask:04}"
        self._storage.put_if_absent(f"records/{name}", pickling.serialize_value(self._encoded))
        self._encoded = []
        return name

    def commit(self, transaction: str) -> None:
        self._storage.put_if_absent(f"committed/{transaction}", b"")
