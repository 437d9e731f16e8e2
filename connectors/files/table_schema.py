"""The one schema of all files of a sink, which its writers share as numbered write-once versions.

A writer stages rows only after a version that represents them exactly is stored. Each version represents every value of
the earlier ones, so staged and published rows can always be cast to the latest.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import polars as pl

from tidegate.connectors.formats.parquet_footer import decode_schema, encode_schema
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.values.casts import cast_frame, cast_series
from tidegate.runtime.values.declared import DeclaredTypes
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION, unify_dtypes
from tidegate.runtime.values.nested import flatten_lists, get_struct_fields
from tidegate.state.storage import Storage

_MAX_EXACT_FLOAT = 2**53
_MAX_SECONDS_AS_NANOSECONDS = 2**63 // 10**9
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
# A magnitude is rounded up to the capacity of some type, so that a growing counter rarely needs a new version.
_CAPACITIES = sorted([_MAX_EXACT_FLOAT, _MAX_SECONDS_AS_NANOSECONDS, *(10**digits - 1 for digits in range(1, 40))])
_FRACTION_DTYPE = pl.Decimal(MAX_DECIMAL_PRECISION, 18)  # Represents every 64-bit integer.


class TableSchema:
    def __init__(self, storage: Storage, declared_types: DeclaredTypes) -> None:
        self._storage, self._declared_types = storage, declared_types
        self.version = 0
        self.schema = pl.Schema()
        self._magnitudes: dict[str, int] = {}  # For each leaf, a bound on its absolute values. Times are in seconds.
        self.load_latest_version()

    def load_latest_version(self) -> None:
        versions = (int(name) for name in self._storage.list_names() if name.isdigit())
        if (version := max(versions, default=0)) > self.version:
            schema, self._magnitudes = msgspec.json.decode(self._storage.read_bytes(str(version)))
            self.version, self.schema = version, decode_schema(schema)

    def conform_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` in the table's schema, which is widened if necessary, or raise `ConversionError`."""
        while True:
            columns = list(map(self._convert_fractions, frame))
            schema, magnitudes = self._widen_schema(columns)
            result = pl.DataFrame(columns)
            result = result if result.schema == schema else cast_frame(result, schema)
            if schema == self.schema and magnitudes == self._magnitudes:
                return result
            content = msgspec.json.encode([encode_schema(schema), magnitudes])
            if self._storage.put_if_absent(str(self.version + 1), content):
                self.version, self.schema, self._magnitudes = self.version + 1, schema, magnitudes
                return result
            self.load_latest_version()

    def _convert_fractions(self, column: pl.Series) -> pl.Series:
        """Floats that follow integers which a float would round become decimals."""
        if column.dtype.is_float() and self._magnitudes.get(column.name, 0) > _MAX_EXACT_FLOAT:
            return column if self._declared_types.get_dtype(column.name) else cast_series(column, _FRACTION_DTYPE)
        return column

    def _widen_schema(self, columns: list[pl.Series]) -> tuple[pl.Schema, dict[str, int]]:
        dtypes, magnitudes = dict(self.schema), dict(self._magnitudes)
        for column in columns:
            known_dtype = dtypes.get(name := column.name, column.dtype)
            dtype = unify_dtypes(known_dtype, column.dtype)
            if dtype is None and column.null_count() == len(column):
                continue
            if is_declared := self._declared_types.get_dtype(name) is not None:  # It may be edited before a resume.
                dtype = column.dtype
            for path, leaf in _iter_leaves(column, name):
                if magnitude := _compute_magnitude(leaf):
                    magnitudes[path] = max(magnitude, magnitudes.get(path, 0))
            if dtype is None or not (is_declared or _has_capacity(name, dtype, magnitudes)):
                raise ConversionError(
                    f"The column {name!r} has a value of the type {column.dtype}, and earlier ones of the type "
                    f"{known_dtype}. No one type represents both exactly. Convert the values in an earlier step, or "
                    f"declare the sink's type, as in types={{{name!r}: str}}."
                )
            dtypes[name] = dtype
        return pl.Schema(dtypes), magnitudes


def _iter_leaves(series: pl.Series, path: str) -> Iterator[tuple[str, pl.Series]]:
    if isinstance(series.dtype, pl.Struct):
        for field in get_struct_fields(series):
            yield from _iter_leaves(field, f"{path}\0{field.name}")
    elif series.dtype.is_nested():
        yield from _iter_leaves(flatten_lists(series)[0], f"{path}\0")
    else:
        yield path, series


def _compute_magnitude(leaf: pl.Series) -> int:
    match dtype := leaf.dtype:
        case pl.Datetime() | pl.Duration():
            divisor = _TICKS_PER_SECOND[dtype.time_unit]
        case pl.Decimal():
            divisor = 10**dtype.scale
        case _ if dtype.is_integer():
            divisor = 1
        case _:
            return 0
    physical: Any = leaf.to_physical()
    magnitude = max(-(physical.min() or 0), physical.max() or 0) // divisor
    return magnitude and next(capacity for capacity in _CAPACITIES if capacity >= magnitude)


def _get_capacity(dtype: pl.DataType) -> float:
    if isinstance(dtype, pl.Decimal):
        return int(10 ** ((dtype.precision or MAX_DECIMAL_PRECISION) - dtype.scale)) - 1
    if getattr(dtype, "time_unit", None) == "ns":
        return _MAX_SECONDS_AS_NANOSECONDS
    return _MAX_EXACT_FLOAT if dtype.is_float() else math.inf


def _has_capacity(path: str, dtype: Any, magnitudes: Mapping[str, int]) -> bool:
    match dtype:
        case pl.Struct():
            return all(_has_capacity(f"{path}\0{field.name}", field.dtype, magnitudes) for field in dtype.fields)
        case pl.Map():
            return _has_capacity(f"{path}\0", pl.Struct({"key": dtype.key, "value": dtype.value}), magnitudes)
        case pl.List() | pl.Array():
            return _has_capacity(f"{path}\0", dtype.inner, magnitudes)
    return magnitudes.get(path, 0) <= _get_capacity(dtype)
