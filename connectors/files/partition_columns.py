"""Adds the values of Hive-style `field=value` directories to the records of the files below them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import polars as pl

from tidegate.connectors.files.block_reader import FileReader
from tidegate.connectors.formats.text_conversion import convert_declared_values
from tidegate.runtime.column_names import find_column
from tidegate.runtime.errors import DataError
from tidegate.runtime.source import Chunk, ReadContext

_PATTERN_BY_TYPE_NAME = {"int": "0|-?[1-9][0-9]{0,17}", "bool": "true|false"}


def infer_partition_type(values: Iterable[str | None]) -> str:
    """Return "str", unless all `values` are canonical integers or all are booleans.

    >>> infer_partition_type(["3", None, "14"]), infer_partition_type(["3", "04"])
    ('int', 'str')
    """
    texts = {value for value in values if value is not None}
    names = (name for name, pattern in _PATTERN_BY_TYPE_NAME.items() if all(re.fullmatch(pattern, t) for t in texts))
    return next(names, "str") if texts else "str"


class PartitionedReader(FileReader):
    """`columns` has the directory's text and the type of each partition column. Values in the file take precedence."""

    def __init__(
        self, name: str, reader: FileReader, columns: Mapping[str, tuple[str | None, pl.DataType]], context: ReadContext
    ) -> None:
        self._name, self._reader, self._columns, self._context = name, reader, columns, context

    def is_unmodified(self) -> bool:
        return self._reader.is_unmodified()

    def position(self) -> Any:
        return self._reader.position()

    def read(self, limit: int) -> Chunk | None:
        chunk = self._reader.read(limit)
        if chunk and isinstance(frame := chunk.records, pl.DataFrame):
            read_all_columns = chunk.whole or (lambda: frame)
            chunk.records = self._add_columns(frame, self._context.columns)
            chunk.whole = lambda: self._add_columns(read_all_columns(), None)
        return chunk

    def _add_columns(self, frame: pl.DataFrame, required_names: Collection[str] | None) -> pl.DataFrame:
        for name, (text, dtype) in self._columns.items():
            if (stored_name := find_column(name, frame.columns)) is None:
                if required_names is None or find_column(name, required_names):
                    frame = frame.hstack([self._convert_value(name, text, dtype).new_from_index(0, len(frame))])
            elif (stored := frame[stored_name]).has_nulls():
                value = self._convert_value(stored_name, text, dtype if stored.dtype == pl.Null else stored.dtype)
                frame = frame.with_columns(stored.cast(value.dtype).fill_null(value))
        return frame

    def _convert_value(self, name: str, text: str | None, dtype: pl.DataType) -> pl.Series:
        value = convert_declared_values(pl.Series(name, [text], pl.String), dtype, ".")
        if text is not None and value.has_nulls():
            raise DataError(
                f"{self._name} is in the partition {name}={text}, but the column {name!r} has the type {dtype}. "
                f'Move the file or, for CSV and JSON, pass types={{"{name}": str}}.'
            )
        return value
