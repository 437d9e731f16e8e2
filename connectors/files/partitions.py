"""Hive-style partitions: subdirectories named `field=value`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote, unquote

import polars as pl

from tidegate.runtime.batch import take_records
from tidegate.runtime.errors import ConversionError, DataError, truncate_repr
from tidegate.runtime.fields import Field
from tidegate.runtime.rows import Records
from tidegate.runtime.sink import WriteContext
from tidegate.runtime.time.timestamps import to_millis
from tidegate.runtime.time_representation import TimeUnit
from tidegate.runtime.udf_calls import extract_polars_message
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.records import record_to_dict

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_NAME_LENGTH = 255
_MAX_BUFFERED_BYTES = 32 << 20
_OBJECT_BYTES = 512  # The estimated size of a record that is a Python object.


class Partitioner:
    def __init__(self, fields: Sequence[str], date_field: str | None, time_unit: TimeUnit | None) -> None:
        self.fields, self._date_field, self._time_unit = list(fields), date_field, time_unit

    def __bool__(self) -> bool:
        return bool(self.fields) or self._date_field is not None

    def partition_records(self, records: Records) -> Iterator[tuple[str, Records]]:
        """Yield each partition's relative directory, with a trailing slash, and its records."""
        keys = {name: _read_field_values(records, name) for name in self.fields}
        if self._date_field is not None:
            names = records.columns if isinstance(records, pl.DataFrame) else record_to_dict(records[0])
            keys = {f"{self._date_field}_day" if "date" in names else "date": self._extract_dates(records)} | keys
        groups = pl.DataFrame(keys).with_row_index("\0").group_by(*keys, maintain_order=True).agg("\0")
        ordered, start = take_records(records, groups["\0"].explode().to_numpy()), 0
        for key, stop in zip(groups.drop("\0").iter_rows(), groups["\0"].list.len().cum_sum()):
            yield "".join(map(format_partition_directory, keys, key, strict=True)), ordered[start:stop]
            start = stop

    def _extract_dates(self, records: Records) -> pl.Series:
        timestamps = _read_field_values(records, str(self._date_field))
        if timestamps.dtype in (pl.Datetime, pl.Date):
            return timestamps.dt.date()
        millis, _ = to_millis(timestamps, unit=self._time_unit, tz=None, format=None)
        if invalid_values := timestamps.filter(millis.is_null()).drop_nulls().head(1).to_list():
            raise ConversionError(
                f"partition_by_date={self._date_field!r}: {truncate_repr(invalid_values[0])} is not a timestamp."
            )
        return millis.cast(pl.Datetime("ms")).dt.date()


class PartitionBuffer:
    """Concatenates batches before partitioning, because each partition write costs as much as about 1,000 records."""

    def __init__(self, partitioner: Partitioner, context: WriteContext) -> None:
        self._partitioner, self._context = partitioner, context
        self._batches: list[Any] = []
        self._schema: pl.Schema | None = None  # None for lists.
        self._buffered_bytes = 0.0

    def add_records(self, records: Records) -> Iterator[tuple[str, Records]]:
        """Buffer `records`, and yield the partitions that are ready to be written."""
        if not self._partitioner:
            yield "", records
            return
        schema = records.schema if isinstance(records, pl.DataFrame) else None
        if schema != self._schema:
            yield from self.flush()
        self._schema = schema
        self._batches.append(records)
        self._buffered_bytes += (
            records.estimated_size() if isinstance(records, pl.DataFrame) else len(records) * _OBJECT_BYTES
        )
        if self._buffered_bytes >= _MAX_BUFFERED_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[tuple[str, Records]]:
        batches, self._batches, self._buffered_bytes = self._batches, [], 0
        if batches:
            records = list(chain(*batches)) if self._schema is None else concat_frames(batches)
            for partitions in self._context.encode_or_reject(
                lambda part: list(self._partitioner.partition_records(part)), records
            ):
                yield from partitions


def format_partition_directory(field: str, value: object) -> str:
    """Return the directory name `field=value/`, percent-encoded so that any value is safe.

    >>> format_partition_directory("user", "../a b"), format_partition_directory("_id", 7)
    ('user=..%2Fa%20b/', '%5Fid=7/')
    """
    name = quote(field, safe="")
    if name.startswith((".", "_")):  # Readers skip hidden directories.
        name = f"%{ord(name[0]):02X}{name[1:]}"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    name += "=" + (_NULL_PARTITION if value is None else quote(text, safe=""))
    if len(name) > _MAX_NAME_LENGTH:
        raise ConversionError(
            f"The {field} {truncate_repr(value)} is too long for a directory name. Partition by a shorter field."
        )
    return name + "/"


def parse_partition_values(path: str, root: str) -> dict[str, str | None]:
    """Return the values of the `field=value` directories of `path` that are below `root`, or that end `root`.

    >>> parse_partition_values("x=1/out/day=3/batch/user=..%2Fa%20b/part.parquet", "x=1/out/day=3")
    {'day': '3', 'user': '../a b'}
    """
    directories = path.split("/")[:-1]
    start = min(len(root.rstrip("/").split("/")) if root else 0, len(directories))
    while start and "=" in directories[start - 1]:
        start -= 1
    pairs = (directory.split("=", 1) for directory in directories[start:] if "=" in directory)
    return {unquote(field): None if text == _NULL_PARTITION else unquote(text) for field, text in pairs}


def _read_field_values(records: Records, name: str) -> pl.Series:
    field = Field(name)
    try:
        if isinstance(records, pl.DataFrame):
            return records.select(field.to_expression(records.schema)).to_series()
        return to_series(name, list(map(field.get_value, records)))
    except ConversionError:
        raise
    except (DataError, pl.exceptions.PolarsError) as error:
        raise DataError(f"The output cannot be partitioned by {name!r}: {extract_polars_message(error)}") from None
