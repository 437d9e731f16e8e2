"""Normalizes keys, so that two keys are equal in Python, and in Polars, exactly when their values are."""

from contextlib import suppress
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.values.scalars import normalize_value
from tidegate.runtime.values.to_python import series_to_list


def build_key_frame(key_columns: list[Any], length: int) -> pl.DataFrame:
    """Return the keys for columns that are Series. With no columns, every key is null."""
    columns = list(map(_normalize_key_series, key_columns)) or [pl.repeat(None, length, dtype=pl.Boolean, eager=True)]
    return pl.DataFrame([column.alias(f"k{index}") for index, column in enumerate(columns)])


def build_key_list(key_columns: list[list[Any]], length: int) -> list[Any] | pl.DataFrame:
    """Return the keys for columns that are lists. With no columns, every key is None."""
    columns = key_columns or [[None] * length]
    types_by_column = [set(map(type, keys)) for keys in columns]
    if types_by_column == [{int}]:  # An integer column is much cheaper to hash, partition and serialize.
        with suppress(OverflowError):
            return pl.Series("k0", np.fromiter(columns[0], np.int64, length)).to_frame()
    return _zip_key_columns(
        [
            keys if types <= {int, str} else list(map(normalize_key, keys))
            for keys, types in zip(columns, types_by_column)
        ]
    )


def key_frame_to_list(keys: pl.DataFrame) -> list[Any]:
    """Return each row's key: a value, or a tuple for a composite key."""
    return _zip_key_columns(
        [
            list(map(normalize_key, series_to_list(column)))
            if getattr(column.dtype, "time_zone", None) not in (None, "UTC")
            else series_to_list(column)
            for column in keys.get_columns()
        ]
    )


def normalize_key(key: Any) -> Any:
    """Replace NaN by None, and give a time in the repeated hour of a DST transition its fixed UTC offset.

    Python considers the two instants of such a time equal to each other, and unequal to themselves in another zone.
    """
    match key:
        case tuple() if type(key) is tuple:
            return tuple(map(normalize_key, key))
        case float() | np.floating():
            return key if key == key else None
        case Decimal():
            return None if key.is_nan() else key
        case np.datetime64() | np.timedelta64():
            return normalize_value(key)
        case datetime() if key != key:  # pandas' NaT.
            return None
        case datetime() if (offset := key.utcoffset()) != key.replace(fold=1 - key.fold).utcoffset():
            return key.replace(tzinfo=timezone(offset), fold=0)  # type: ignore[arg-type]
    return key


def is_null_key(key: Any) -> bool:
    """Return whether `key` or any of its parts is null. Such a key matches nothing in a join."""
    return key is None or (isinstance(key, tuple) and None in key)


def _normalize_key_series(keys: pl.Series) -> pl.Series:
    if keys.dtype.is_float():
        return keys.fill_nan(None)
    return keys.cast(pl.String) if keys.dtype == pl.Categorical else keys


def _zip_key_columns(columns: list[list[Any]]) -> list[Any]:
    return columns[0] if len(columns) == 1 else list(zip(*columns))
