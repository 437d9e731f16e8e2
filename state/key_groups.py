"""Keys map to key groups, and each subtask owns a range of groups.

The hash is part of the stored format: it is the same for rows and columns, on every platform and in every release.
Keys that are equal in Python, such as 1, 1.0 and True, have the same hash.
"""

import dataclasses
import enum
import numbers
import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zlib import crc32

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.compiler.warm_up import WarmUp
from tidegate.state.errors import TidegateError

KEY_GROUP_COUNT = 1024  # Also the maximum parallelism.

_UINT64_MASK = 2**64 - 1
_MIX_MULTIPLIER = 0x9E3779B97F4A7C15
_COMBINE_MULTIPLIER = 0x100000001B3
_NULL_HASH = 0x6E756C6C
# Below this row count, hashing every key in Python is faster than deduplicating in Polars first.
_MIN_ROWS_TO_DEDUPLICATE = 4000
_NATIVE_HASH_WARM_UP = WarmUp(300_000)  # In keys.

type _Hashes = NDArray[np.uint64]


def compute_key_groups(keys: pl.DataFrame | list[Any]) -> NDArray[np.int64]:
    """Return each key's group. Each row of a multi-column frame is hashed as a tuple.

    >>> compute_key_groups([1, 1.0, "a", ("a", 1)]).tolist()
    [632, 632, 719, 788]
    >>> compute_key_groups(pl.DataFrame({"x": ["a"], "y": [1]})).tolist()
    [788]
    """
    groups = compute_key_hashes(keys) * np.uint64(_MIX_MULTIPLIER)
    groups >>= np.uint64(54)  # The top bits of the product depend on all bits of the code.
    return groups.view(np.int64)


def compute_key_hashes(keys: pl.DataFrame | list[Any]) -> _Hashes:
    if isinstance(keys, list):
        return _hash_list(keys)
    hashes = _hash_column(keys.to_series())
    for column in keys.get_columns()[1:]:
        hashes = hashes * np.uint64(_COMBINE_MULTIPLIER) + _hash_column(column)
    return hashes


def assign_key_groups(groups: NDArray[np.int64], parallelism: int) -> NDArray[np.int64]:
    return groups * parallelism >> 10


def _hash_column(column: pl.Series) -> _Hashes:
    if column.dtype.is_integer() and column.dtype not in (pl.Int128, pl.UInt128):
        if column.has_nulls():
            column = column.cast(pl.Int64, wrap_numerical=True).fill_null(_NULL_HASH)
        return column.to_numpy().astype(np.int64, copy=False).view(np.uint64)
    if column.dtype == pl.String and _NATIVE_HASH_WARM_UP.add_work(len(column)):
        from tidegate.state.string_hashes import compute_crc32

        checksums = compute_crc32(column.fill_null(""))
        return np.where(column.is_null(), np.uint64(_NULL_HASH), checksums) if column.has_nulls() else checksums
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        column = column.dt.convert_time_zone("UTC")  # Python equates the two instants of a repeated local time.
    if column.dtype.is_nested() or len(column) < _MIN_ROWS_TO_DEDUPLICATE:
        return _hash_list(column.to_list())
    distinct = column.unique()
    hashes = pl.Series(_hash_distinct_keys(distinct.to_list()))
    if len(distinct) == 1:
        return np.full(len(column), hashes[0], np.uint64)
    return column.replace_strict(distinct, hashes).to_numpy()


def _hash_list(keys: list[Any]) -> _Hashes:
    if set(map(type, keys)) == {int}:
        try:
            return np.array(keys, np.int64).view(np.uint64)
        except OverflowError:
            pass
    try:
        distinct = list(dict.fromkeys(keys))
    except TypeError as error:
        raise TidegateError(f"A key must be hashable, so use a tuple instead of a list or dict ({error}).") from None
    hashes = dict(zip(distinct, _hash_distinct_keys(distinct).tolist()))
    return np.array(list(map(hashes.__getitem__, keys)), np.uint64)


def _hash_distinct_keys(keys: list[Any]) -> _Hashes:
    return np.array(
        [crc32(key.encode()) if type(key) is str and key.isascii() else _hash_key(key) for key in keys], "u8"
    )


def _hash_key(key: Any) -> int:
    match key:
        case None:
            return _NULL_HASH
        case str():
            return crc32(key.encode(errors="surrogatepass"))
        case bytes():
            return crc32(key)
        case numbers.Integral() | np.bool_():
            return int(key) & _UINT64_MASK
        case float() | np.floating() | Decimal() | Fraction():
            is_integer = abs(key) != float("inf") and key == key and key == int(key)
            return int(key) & _UINT64_MASK if is_integer else crc32(struct.pack("<d", float(key)))
        case tuple():
            hash_code = 0
            for item in key:
                hash_code = (hash_code * _COMBINE_MULTIPLIER + _hash_key(item)) & _UINT64_MASK
            return hash_code
        case datetime() | time() | timedelta() if hasattr(key, "get_hash_key"):
            return _hash_key(key.get_hash_key())
        case datetime():
            return _hash_key((key.astimezone(UTC) if key.tzinfo else key).isoformat())
        case date() | time() | timedelta() | UUID() | PurePath():
            return _hash_key(str(key))
        case enum.Enum():
            return _hash_key(key.name)
        case frozenset():
            return sum(map(_hash_key, key)) & _UINT64_MASK
        case _ if dataclasses.is_dataclass(key):
            return _hash_key(tuple(getattr(key, field.name) for field in dataclasses.fields(key) if field.compare))
        case _ if hasattr(key, "__struct_fields__"):
            return _hash_key(tuple(getattr(key, name) for name in key.__struct_fields__))
    raise TidegateError(
        f"A {type(key).__name__} cannot be a key. Use a string, number or date, or a tuple or frozen dataclass of them."
    )
