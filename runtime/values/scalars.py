"""The scalar types, and the conversion of their variants from NumPy, pandas and `enum`."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from tidegate.runtime.values.nanoseconds import (
    NanoDatetime,
    NanoTime,
    NanoTimedelta,
    attach_nanoseconds,
    get_nanoseconds,
    truncate_nanoseconds,
)

NANOSECOND_TYPES: dict[type, type] = {NanoDatetime: datetime, NanoTime: time, NanoTimedelta: timedelta}
# All are immutable.
SCALAR_TYPES = frozenset[type](
    {int, float, str, bytes, bool, type(None), datetime, date, time, timedelta, Decimal, UUID, *NANOSECOND_TYPES}
)
_SCALAR_BASES: tuple[type, ...] = (*SCALAR_TYPES, Enum, PurePath, np.generic)


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALAR_BASES)


def normalize_value(value: Any) -> Any:
    """Return the equivalent of `value` that has a type in `SCALAR_TYPES`, or `value` itself if there is none.

    An enum member becomes its value, and a NumPy array a list.

    >>> [normalize_value(value) for value in (np.int8(7), np.datetime64("NaT", "ns"), bytearray(b"x"), [1])]
    [7, None, b'x', [1]]
    """
    if type(value) in SCALAR_TYPES:
        return value
    match value:
        case Enum():
            return normalize_value(value.value)
        case np.datetime64() | np.timedelta64() if np.datetime_data(value.dtype)[0] == "ns" and not np.isnat(value):
            microseconds, nanoseconds = divmod(int(value.astype(np.int64)), 1000)
            return attach_nanoseconds(type(value)(microseconds, "us").item(), nanoseconds)
        case np.ndarray() if value.dtype.kind in "mM" and value.ndim:
            return list(map(normalize_value, value))
        case np.generic() | np.ndarray():
            return value.tolist()
        case _ if type(value).__name__ in ("NaTType", "NAType"):  # pandas' null values.
            return None
        case datetime() | time() | timedelta():
            return attach_nanoseconds(truncate_nanoseconds(value), get_nanoseconds(value))
        case date():
            return date(value.year, value.month, value.day)
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case str():
            return str.__str__(value)
        case PurePath():
            return str(value)
        case UUID():
            return UUID(int=value.int)
    return next((base(value) for base in (int, float, Decimal) if isinstance(value, base)), value)
