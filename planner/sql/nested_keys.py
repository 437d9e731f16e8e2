"""Operators need scalar keys, so an ARRAY or ROW key is encoded as JSON in which every scalar is text."""

from typing import Any

import polars as pl

from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.values import Value


def encode_key(key: Value) -> pl.Expr:
    return pl.struct(key=cast_value(key, _build_text_type(key.dtype)).expression).struct.json_encode()


def decode_key(encoded: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """The inverse of `encode_key`."""
    text_type = _build_text_type(dtype)
    texts = encoded.str.json_decode(pl.Struct({"key": text_type})).struct.field("key")
    return cast_value(Value(texts, text_type, ""), dtype).expression


def _build_text_type(dtype: Any) -> pl.DataType:
    match dtype:
        case pl.Map():
            raise SqlError("A MAP cannot be a key, or be compared by DISTINCT or UNION. Use MAP_ENTRIES or its parts.")
        case pl.List():
            return pl.List(_build_text_type(dtype.inner))
        case pl.Struct():
            return pl.Struct({field.name: _build_text_type(field.dtype) for field in dtype.fields})
    return pl.String()
