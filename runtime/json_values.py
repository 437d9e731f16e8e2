"""Converts values and records to JSON, for sinks, dead letters and display.

JSON has no non-finite numbers, so they are the strings "NaN", "Infinity" and "-Infinity", as in PostgreSQL. Decimals,
UUIDs and temporal values are strings too, and bytes are Base64.
"""

import math
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from io import BytesIO
from typing import Any

import msgspec
import polars as pl

from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.rows import Records, to_rows
from tidegate.runtime.values.nanoseconds import NanoDatetime, NanoTime, NanoTimedelta
from tidegate.runtime.values.records import has_named_fields, record_to_dict
from tidegate.runtime.values.scalars import normalize_value

_MAX_DEPTH = 64  # Also stops the recursion on reference cycles.
_ISO_DATETIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"
_NON_FINITE_MSGPACK_FLOAT = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_ENCODING_ERRORS = TypeError, ValueError, OverflowError, RecursionError
_ENCODER = msgspec.json.Encoder()


def to_json_value(value: Any, *, strict: bool = False, path: str = "", depth: int = 0) -> Any:
    """Return `value` as JSON types. A value with no JSON form becomes its `repr`, or raises if `strict` is set.

    >>> to_json_value({(1, 2): {"b", "a"}, "blob": b"x", "ratio": -math.inf})
    {'(1, 2)': ['a', 'b'], 'blob': 'eA==', 'ratio': '-Infinity'}
    """

    def convert_item(item: Any, item_path: str = path) -> Any:
        return to_json_value(item, strict=strict, path=item_path, depth=depth + 1)

    def convert_key(key: Any) -> str:
        converted = convert_item(key)
        return converted if isinstance(converted, str) else repr(normalize_value(key))

    match value := normalize_value(value):
        case float() if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        case None | int() | float():
            return value
        case str():
            with suppress(UnicodeEncodeError):  # A lone surrogate has no UTF-8 encoding.
                return value if value.isascii() else value.encode().decode()
        case NanoDatetime() | NanoTime():
            return value.isoformat()
        case NanoTimedelta():
            seconds, nanoseconds = divmod(abs(value // timedelta(microseconds=1) * 1000 + value.nanosecond), 10**9)
            return f"{'-' * (value.days < 0)}PT{seconds}.{nanoseconds:09}S"
        case _ if depth > _MAX_DEPTH:
            if not strict:
                return "..."
        case list() | tuple() | deque():
            return list(map(convert_item, value))
        case set() | frozenset():
            return sorted(map(convert_item, value), key=repr)
        case _ if has_named_fields(type(value)) or isinstance(value, Mapping):
            fields = record_to_dict(value)
            return {convert_key(key): convert_item(item, f"{path}.{key}") for key, item in fields.items()}
        case _:
            with suppress(TypeError):
                return msgspec.to_builtins(value)
            if getattr(value, "__dict__", None) and (strict or repr(value) == object.__repr__(value)):
                return convert_item(vars(value))
    if not strict:
        return ascii(value) if isinstance(value, str) else repr(value)
    subject = f"The value {truncate_repr(value)}" + (f" of the field {path[1:100]!r}" if path else "")
    raise ConversionError(f"{subject} cannot be written as JSON. Convert it in a map.")


def encode_json(value: Any, *, strict: bool = True) -> bytes:
    """Return `value` as JSON text. See `to_json_value` for `strict`."""
    with suppress(*_ENCODING_ERRORS):
        if _is_exact_encoding(data := _ENCODER.encode(value), value):
            return data
    return _ENCODER.encode(to_json_value(value, strict=strict))


def encode_json_lines(records: Records) -> bytes:
    """Return one line with a JSON object for each record."""
    if isinstance(records, pl.DataFrame) and all(map(_is_polars_encoding_exact, records)):
        _format_naive_datetimes(records).write_ndjson(buffer := BytesIO())
        return buffer.getvalue()
    objects = [record if type(record) is dict else record_to_dict(record) for record in to_rows(records)]
    with suppress(*_ENCODING_ERRORS):
        if _is_exact_encoding(data := _ENCODER.encode_lines(objects), objects):
            return data
    return b"\n".join(map(encode_json, objects)) + b"\n"


def encode_json_objects(records: Records) -> list[bytes]:
    """Return the lines of `encode_json_lines`. For a frame, this takes half the time of splitting them."""
    if isinstance(records, pl.DataFrame) and records.width and all(map(_is_polars_encoding_exact, records)):
        return _format_naive_datetimes(records).to_struct().struct.json_encode().cast(pl.Binary).to_list()
    return encode_json_lines(records).split(b"\n")[:-1]


def _format_naive_datetimes(frame: pl.DataFrame) -> pl.DataFrame:
    names = [name for name, t in frame.schema.items() if isinstance(t, pl.Datetime) and not t.time_zone]
    return frame.with_columns(frame[name].dt.to_string(_ISO_DATETIME_FORMAT) for name in names) if names else frame


def _is_exact_encoding(data: bytes, value: Any) -> bool:
    """Return false if msgspec may have written a `Row`'s attribute name, or null for a non-finite float.

    MessagePack preserves such a float, so searching that encoding avoids a traversal in Python.
    """
    if b'"_' in data:
        return False
    return b"null" not in data or not _NON_FINITE_MSGPACK_FLOAT.search(msgspec.msgpack.encode(value))


def _is_polars_encoding_exact(column: pl.Series) -> bool:
    dtype = column.dtype
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(map(_is_polars_encoding_exact, column.struct.unnest()))
    if isinstance(dtype, pl.List | pl.Array):
        return _is_polars_encoding_exact(column.explode())
    if dtype.is_float():
        return bool(column.is_finite().all())
    return not isinstance(dtype, pl.Binary | pl.Object | pl.Map | pl.BaseExtension)
