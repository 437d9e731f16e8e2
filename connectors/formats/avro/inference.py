"""Derives an Avro schema from the columns that a sink receives. Every field is optional, so versions are compatible."""

import json
import re
from contextlib import suppress
from typing import Any

import polars as pl

from tidegate.connectors.formats.avro.schema import TEMPORAL_TYPES, AvroType
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION, is_string_dtype, iter_leaf_dtypes, unify_schemas
from tidegate.runtime.values.nested import map_leaves

_RECORD_NAME = "tidegate.Record"
_LOGICAL_TYPE_BY_DTYPE = {temporal_type.dtype: name for name, temporal_type in TEMPORAL_TYPES.items()}


def is_inferred(schema: AvroType) -> bool:
    return f"{schema.attributes.get('namespace')}.{schema.attributes.get('name')}".endswith(_RECORD_NAME)


def infer_schema(frame: pl.DataFrame, previous: AvroType | None, is_registered: bool = False) -> str:
    """Return a schema for the rows of `frame` and those of `previous`.

    If `is_registered`, it must read the data of `previous` by Avro's rules, so no scale or time unit may change.
    """
    known_dtypes = {field.name: field.type.dtype for field in previous.fields} if previous else {}
    dtypes = {
        column.name: _normalize_dtype(column.dtype, known_dtypes.get(column.name) if is_registered else None)
        for column in frame
        if column.count() or column.name not in known_dtypes
    }
    return json.dumps(_infer_type(pl.Struct(unify_schemas([known_dtypes, dtypes])), _RECORD_NAME))


def widen_decimals(frame: pl.DataFrame) -> pl.DataFrame:
    """Give decimals at least 18 fraction digits. A scale that was inferred from Python values depends on the batch."""

    def widen_leaf(leaf: pl.Series) -> pl.Series:
        if isinstance(leaf.dtype, pl.Decimal) and leaf.dtype.scale < 18:
            with suppress(ConversionError):
                return cast_series(leaf, pl.Decimal(MAX_DECIMAL_PRECISION, 18))
        return leaf

    columns = [c for c in frame if any(dtype == pl.Decimal for dtype in iter_leaf_dtypes(c.dtype))]
    return frame.with_columns(map_leaves(column, widen_leaf) for column in columns)


def infer_scalar_schema(series: pl.Series) -> str:
    return json.dumps(_infer_type(series.dtype, _RECORD_NAME))


def _normalize_dtype(dtype: Any, fixed: Any) -> Any:
    """Return the type that a column needs. Each part of the type `fixed` may change only by Avro's promotions."""
    if isinstance(dtype, pl.Struct):
        fixed_dtypes = fixed.to_schema() if isinstance(fixed, pl.Struct) else {}
        return pl.Struct({f.name: _normalize_dtype(f.dtype, fixed_dtypes.get(f.name)) for f in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_normalize_dtype(dtype.inner, getattr(fixed, "inner", None)))
    if isinstance(dtype, pl.Map):
        return pl.Map(pl.String, _normalize_dtype(dtype.value, getattr(fixed, "value", None)))
    if fixed not in (None, pl.Null) and (dtype == pl.Decimal or fixed == pl.Decimal or fixed.is_temporal()):
        return fixed
    return pl.Int64() if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else dtype


def _infer_optional_type(dtype: Any, name: str) -> Any:
    return "null" if dtype == pl.Null else ["null", _infer_type(dtype, name)]


def _infer_type(dtype: Any, name: str) -> Any:
    """`name` is the full name for a record of this type."""
    match dtype:
        case pl.Struct():
            for field in dtype.fields:
                if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", field.name):
                    raise DataError(
                        f"The field name {field.name!r} is not valid in Avro, which allows ASCII letters, digits and "
                        "'_', with no digit first. Rename the field in an earlier step."
                    )
            fields = [
                {"name": f.name, "type": _infer_optional_type(f.dtype, f"{name}_.{f.name}"), "default": None}
                for f in dtype.fields
            ]
            return {"type": "record", "name": name, "fields": fields}
        case pl.Map():
            return {"type": "map", "values": _infer_optional_type(dtype.value, name)}
        case pl.List() | pl.Array():
            return {"type": "array", "items": _infer_optional_type(dtype.inner, name)}
        case pl.Decimal():
            return {"type": "bytes", "logicalType": "decimal", "precision": dtype.precision, "scale": dtype.scale}
        case pl.Datetime(time_zone=str()):
            dtype = pl.Datetime(dtype.time_unit, "UTC")
        case pl.Duration(time_unit="ms"):
            dtype = pl.Duration("us")
    if logical_type := _LOGICAL_TYPE_BY_DTYPE.get(dtype):
        return {"type": TEMPORAL_TYPES[logical_type].kind, "logicalType": logical_type}
    if dtype.is_integer():
        return "int" if dtype in (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16) else "long"
    if dtype.is_float():
        return "double" if dtype == pl.Float64 else "float"
    if dtype in (pl.Boolean, pl.Binary) or is_string_dtype(dtype):
        return "boolean" if dtype == pl.Boolean else "bytes" if dtype == pl.Binary else "string"
    field_name = name.removeprefix(f"{_RECORD_NAME}_.").replace("_.", ".")
    raise DataError(f"The field {field_name!r} is {dtype}, for which Avro has no type. Convert it in an earlier step.")
