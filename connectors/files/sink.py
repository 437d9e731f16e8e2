"""The base of the file sinks: file rolling, partitioning and transactions."""

import gzip
import math
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypedDict

from tidegate.connectors.files.partitions import PartitionBuffer, Partitioner
from tidegate.connectors.files.s3_staging import S3Staging
from tidegate.connectors.files.staging import (
    FileConverter,
    LocalStaging,
    StagedFile,
    Transaction,
    find_nearest_existing_path,
)
from tidegate.connectors.formats.encoders import Encoder
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Records, to_typed_frame
from tidegate.runtime.sink import Sink, WriteContext, Writer
from tidegate.runtime.time_representation import TimeUnit
from tidegate.runtime.values.declared import DeclaredTypes, Types
from tidegate.state.s3_client import validate_url
from tidegate.state.storage import is_url

_DEFAULT_ROLL_SECONDS = 60.0


class SinkOptions(TypedDict, total=False):
    types: Types
    partition_by: str | Sequence[str]
    partition_by_date: str | None
    time_unit: TimeUnit | None
    roll_every: Duration | None
    roll_bytes: int
    compression: Literal["gzip"] | None
    marker: bool


class FileSink(Sink[Any]):
    """Writes a directory of files in which each record appears exactly once."""

    suffix: str

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        types: Types = None,
        partition_by: str | Sequence[str] = (),
        partition_by_date: str | None = None,
        time_unit: TimeUnit | None = None,
        roll_every: Duration | None = None,
        roll_bytes: int = 128 << 20,
        compression: Literal["gzip"] | None = None,
        marker: bool = True,
    ) -> None:
        self.path = os.fspath(path)
        self.output_directory = validate_url(self.path) if is_url(self.path) else Path(path).expanduser().absolute()
        if self.path == "-":
            raise PlanError(f"{type(self).__name__} writes to a directory, not to {self.path!r}.")
        if (
            isinstance(self.output_directory, Path)
            and not (nearest := find_nearest_existing_path(self.output_directory)).is_dir()
        ):
            raise PlanError(f"{type(self).__name__} writes a directory of files, but {nearest} is a file.")
        if not isinstance(roll_bytes, int) or roll_bytes < 1:
            raise PlanError(f"roll_bytes must be a number of bytes, such as 128_000_000, not {roll_bytes!r}.")
        if compression not in (None, "gzip"):
            raise PlanError(f'compression must be "gzip" or None, not {compression!r}.')
        fields = [partition_by] if isinstance(partition_by, str) else partition_by
        if not isinstance(fields, Sequence) or not all(isinstance(field, str) for field in fields):
            raise PlanError(f"partition_by must be a field name or a list of field names, not {partition_by!r}.")
        self.types, self.has_types = DeclaredTypes(types), bool(types)
        self.partitioner = Partitioner(fields, partition_by_date, time_unit)
        self.roll_seconds = None if roll_every is None else parse_duration_ms(roll_every, "roll_every") / 1000
        self.roll_bytes, self.compression, self.marker = roll_bytes, compression, marker

    @abstractmethod
    def create_encoder(self) -> Encoder: ...

    def open(self, context: WriteContext) -> Writer:
        return FileWriter(self, context)

    def describe(self) -> str:
        return f"{type(self).__name__}({self.path})"


@dataclass
class _PartFile:
    """A staged file. It is reopened for each write, because there may be thousands of partitions."""

    number: int
    name: str
    path: Path
    schema_version: int
    roll_time: float
    length: int = 0

    def append_bytes(self, data: bytes) -> None:
        # Never create the file here: if a later attempt has removed it, this worker is a zombie and must fail.
        with self.path.open("r+b") as file:
            file.seek(self.length)
            self.length += file.write(data)

    def to_staged_file(self, closed: bool) -> StagedFile:
        return self.number, self.name, self.length, closed


class FileWriter(Writer):
    def __init__(self, sink: FileSink, context: WriteContext, convert: FileConverter | None = None) -> None:
        """`convert` turns a staged file into the final one, for a format without append support."""
        self._sink, self._context, self._encoder = sink, context, sink.create_encoder()
        self._suffix = sink.suffix + (".gz" if sink.compression else "")
        self._staging = (
            LocalStaging(sink.output_directory, context, convert)
            if isinstance(sink.output_directory, Path)
            else S3Staging(sink.output_directory, context, convert)
        )
        self._partition_buffer = PartitionBuffer(sink.partitioner, context)
        self._open_files: dict[str, _PartFile] = {}  # By partition.
        self._closed_files: list[_PartFile] = []
        self._unsynced: set[Path] = set()
        self._file_numbers, self._sequence_numbers = count(), count()
        self._first_write_time = math.inf
        self._last_checkpoint_time = context.clock()
        if context.subtask == 0 and context.restored:
            self._staging.delete_success_marker()
        elif context.subtask == 0:
            self._staging.prepare_output_directory(self._suffix)

    def write(self, records: Records) -> None:
        self._append_partitions(self._partition_buffer.add_records(records))

    def _append_partitions(self, partitions: Iterable[tuple[str, Records]]) -> None:
        for partition, records in partitions:
            for conformed, data in self._context.encode_or_reject(self._encode_records, records):
                self._append_records(partition, conformed, data)

    def _conform_records(self, records: Records) -> Records:
        typed_records = to_typed_frame(records, self._sink.types.get_dtype) if self._sink.has_types else records
        return self._encoder.conform_records(typed_records)

    def _encode_records(self, records: Records) -> tuple[Records, bytes]:
        return (conformed := self._conform_records(records)), self._encode_bytes(conformed)

    def _encode_bytes(self, records: Records) -> bytes:
        return self._compress_bytes(self._encoder.encode_records(records))

    def _append_records(self, partition: str, records: Records, data: bytes) -> None:
        if len(data) > (max_bytes := self._sink.roll_bytes) and len(records) > 1:
            slice_length = max(1, len(records) * max_bytes * 9 // (len(data) * 10))
            for start in range(0, len(records), slice_length):
                part = records[start : start + slice_length]
                self._append_records(partition, part, self._encode_bytes(part))
            return
        part_file = self._open_files.get(partition)
        if part_file and (
            part_file.schema_version != self._encoder.schema_version or part_file.length + len(data) > max_bytes
        ):
            self._closed_files.append(self._open_files.pop(partition))
        if partition not in self._open_files:
            self._open_files[partition] = self._create_part_file(partition)
            data = self._compress_bytes(self._encoder.encode_header()) + data
        self._open_files[partition].append_bytes(data)
        self._unsynced.add(self._open_files[partition].path)

    def _compress_bytes(self, data: bytes) -> bytes:
        return gzip.compress(data, 1, mtime=0) if data and self._sink.compression else data

    def _create_part_file(self, partition: str) -> _PartFile:
        now, number, max_age = self._context.clock(), next(self._file_numbers), self._sink.roll_seconds
        self._first_write_time = min(self._first_write_time, now)
        if max_age is None:  # The age limit doubles with each file, so the first results are committed immediately.
            max_age = min(_DEFAULT_ROLL_SECONDS, now - self._first_write_time)
        name = f"{partition}part-{self._staging.writer_id}-{number:06}{self._suffix}"
        return _PartFile(number, name, self._staging.create_file(number), self._encoder.schema_version, now + max_age)

    def prepare(self, checkpoint: int, close: bool) -> Transaction | None:
        self._append_partitions(self._partition_buffer.flush())
        now = self._context.clock()
        next_commit = now + (now - self._last_checkpoint_time) * 1.5
        self._last_checkpoint_time = now
        due_partitions = [
            partition
            for partition, part_file in self._open_files.items()
            if close or part_file.roll_time <= next_commit
        ]
        closed, self._closed_files = [*self._closed_files, *map(self._open_files.pop, due_partitions)], []
        self._staging.persist_files(list(self._unsynced))
        self._unsynced.clear()
        return self._build_transaction([part_file.to_staged_file(closed=True) for part_file in closed])

    def in_progress(self) -> Transaction | None:
        return self._build_transaction(
            [part_file.to_staged_file(closed=False) for part_file in self._open_files.values()]
        )

    def _build_transaction(self, files: list[StagedFile]) -> Transaction | None:
        return (self._staging.writer_id, next(self._sequence_numbers), files) if files else None

    def commit(self, transaction: Transaction) -> None:
        self._staging.commit_transaction(transaction)

    def recovered(self, transactions: list[Transaction]) -> None:
        self._staging.discard_earlier_attempts(transactions)

    def close(self, finished: bool) -> None:
        self._staging.close(finished)
        if finished and self._sink.marker and self._context.subtask == 0:
            self._staging.write_success_marker()
