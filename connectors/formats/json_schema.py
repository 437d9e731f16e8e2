"""Infers the schema of JSON values, and converts it to msgspec and Polars types.

A `JsonSchema` is never mutated. It is None if all values so far were null, the name of a scalar type, a one-element
list with the item schema, or a dict of field schemas.
"""

import math
from collections.abc import Mapping
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import polars as pl

from tidegate.connectors.formats.type_inference import DEFAULT_NULL_VALUES, MAX_SAFE_INTEGER
from tidegate.runtime.errors import truncate_repr
from tidegate.runtime.values.nested import build_lists, build_structs

type JsonSchema = str | list[JsonSchema] | dict[str, JsonSchema] | None

MAX_DEPTH = 32
MAX_FIELDS = 1000  # Distinct fields per object, across all records.

# An "int" converts to a float exactly, and a "long" may not. "text" is a declared string, and accepts any value.
_INTEGER_BOUNDS = {"int": MAX_SAFE_INTEGER, "long": 2**63 - 1, "huge": 2**127 - 1}
_DTYPES = {"int": pl.Int64, "long": pl.Int64, "huge": pl.Int128, "float": pl.Float64, "bool": pl.Boolean}
_MSGSPEC_TYPES: dict[str, Any] = {
    "int": Annotated[int, msgspec.Meta(ge=-MAX_SAFE_INTEGER, le=MAX_SAFE_INTEGER)],
    "long": Annotated[int, msgspec.Meta(ge=-(2**63), le=_INTEGER_BOUNDS["long"])],
    "huge": None,  # Outside the range that msgspec validates, so these use the slow path.
    # A larger number may be an integer that would be rounded, so it uses the slow path.
    "float": Annotated[float, msgspec.Meta(gt=-MAX_SAFE_INTEGER, lt=MAX_SAFE_INTEGER)],
    "bool": bool,
    "str": str,
    "text": str,
}
_TYPE_DESCRIPTIONS = {"float": "numbers", "bool": "booleans", "str": "strings"} | dict.fromkeys(
    _INTEGER_BOUNDS, "integers"
)
_NON_FINITE_TEXTS = "NaN", "Infinity", "-Infinity"  # As `encode_json` writes them.
_TEXT_ENCODER = msgspec.json.Encoder(decimal_format="number")


class SchemaMismatchError(Exception):
    """A value cannot be coerced to its column's type."""


def coerce_value(
    value: Any, schema: JsonSchema, path: str, declared_types: Mapping[str, Any], depth: int = 0
) -> tuple[Any, JsonSchema]:
    """Return `value` coerced to its column's type, and `schema` widened to cover it. `declared_types` never widen.

    >>> coerce_value({"a": 1.5, "b": [None, "x"]}, {"a": "int"}, "", {})[1]
    {'a': 'float', 'b': ['str']}
    """
    if path in declared_types:
        schema = get_declared_type_name(declared_types[path])
    if schema == "float" and value in _NON_FINITE_TEXTS:
        return float(value), schema
    if value is None or (
        isinstance(value, str) and schema not in (None, "str", "text") and value in ("", *DEFAULT_NULL_VALUES)
    ):
        return None, schema
    if schema == "text":
        return value if isinstance(value, str) else _TEXT_ENCODER.encode(value).decode(), schema
    if isinstance(value, Decimal):
        value = float(value)
    if value in (math.inf, -math.inf):
        raise SchemaMismatchError(
            f'The field {path!r} is infinite, which is invalid JSON. For null, pass nulls="Infinity".'
        )
    if path in declared_types and isinstance(schema, str):
        try:
            return msgspec.convert(value, float if schema == "float" else _MSGSPEC_TYPES[schema], strict=False), schema
        except msgspec.ValidationError:
            raise SchemaMismatchError(
                f"The field {path!r} contains {truncate_repr(value)}, but types= declares {_TYPE_DESCRIPTIONS[schema]}."
            ) from None
    if depth >= MAX_DEPTH and isinstance(value, dict | list):
        raise SchemaMismatchError(f"The record is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, dict) and isinstance(schema, dict | None):
        fields, coerced = dict(schema or {}), {}
        if len(fields.keys() | value.keys()) > MAX_FIELDS:
            raise SchemaMismatchError(
                f"{f'The field {path!r} has' if path else 'The records have'} more than the limit of "
                f"{MAX_FIELDS:,} fields. " + (_format_string_hint(path) if path else "Read the lines with TextSource.")
            )
        prefix = f"{path}." if path else ""
        for field_path in (
            declared_types if path and schema is None else ()
        ):  # A declared field exists before its first value.
            if field_path.startswith(prefix) and "." not in (name := field_path.removeprefix(prefix)):
                fields[name] = get_declared_type_name(declared_types[field_path])
        for name, item in value.items():
            field_path = prefix + name
            coerced[name], fields[name] = coerce_value(item, fields.get(name), field_path, declared_types, depth + 1)
        return coerced, fields
    if isinstance(value, list) and isinstance(schema, list | None):
        items, item_schema = [], schema[0] if schema else None
        for item in value:
            coerced_item, item_schema = coerce_value(item, item_schema, path, declared_types, depth + 1)
            items.append(coerced_item)
        return items, [item_schema]
    type_name = _widen_type(schema, value, path)
    return float(value) if type_name == "float" else value, type_name


def get_declared_type_name(dtype: pl.DataType) -> str:
    """Return the schema type name for `dtype`. Types that JSON lacks, such as dates, are parsed as strings first."""
    return {pl.Int64(): "long", pl.Float64(): "float", pl.Boolean(): "bool"}.get(dtype, "text")


def _widen_type(schema: JsonSchema, value: Any, path: str) -> str:
    type_name = type(value).__name__
    if type_name == "int":
        type_name = next((name for name, bound in _INTEGER_BOUNDS.items() if abs(value) <= bound), "")
        if not type_name:
            raise SchemaMismatchError(
                f"The field {path!r} contains a number of {len(str(value))} digits. {_format_string_hint(path)}"
            )
    if schema in (None, type_name):
        return type_name
    if isinstance(schema, str) and {schema, type_name} <= _INTEGER_BOUNDS.keys():
        return max(schema, type_name, key=_INTEGER_BOUNDS.__getitem__)
    is_exact_float = schema == "float" and type_name in _INTEGER_BOUNDS and float(value) == value
    if is_exact_float or (schema, type_name) == ("int", "float"):
        return "float"
    previous_type = (
        _TYPE_DESCRIPTIONS[schema] if isinstance(schema, str) else "lists" if isinstance(schema, list) else "objects"
    )
    if schema == "float" and type_name in _INTEGER_BOUNDS:
        previous_type = "floats, which would round it"
    elif type_name == "float" and schema in ("long", "huge"):
        previous_type += " that a float cannot represent exactly"
    raise SchemaMismatchError(
        f"The field {path!r} contains {truncate_repr(value)}, but earlier values were {previous_type}. "
        f"{_format_string_hint(path)}"
    )


def _format_string_hint(path: str) -> str:
    return f'To read it as text, pass types={{"{path}": str}}.'


def get_field_schema(schema: JsonSchema, path: str) -> JsonSchema:
    """Return the schema of the field at `path`, such as "user.id", or None if it is unknown."""
    if not isinstance(schema, dict):
        return None
    first, _, remainder = path.partition(".")
    return schema[path] if path in schema else get_field_schema(schema.get(first), remainder)


def to_polars_dtype(schema: JsonSchema) -> pl.DataType:
    if isinstance(schema, dict):
        return pl.Struct({name: to_polars_dtype(field) for name, field in schema.items()})
    if isinstance(schema, list):
        return pl.List(to_polars_dtype(schema[0]))
    return pl.Null() if schema is None else _DTYPES.get(schema, pl.String)()


def records_to_series(name: str, values: list[Any], schema: JsonSchema) -> pl.Series:
    """Convert values from `coerce_value`. Their `schema` may have widened since they were coerced."""
    if isinstance(schema, dict):
        fields = [records_to_series(key, [(v or {}).get(key) for v in values], s) for key, s in schema.items()]
        return build_structs(name, fields, pl.Series([value is not None for value in values], dtype=pl.Boolean))
    if isinstance(schema, list):
        items = records_to_series(name, [item for value in values for item in value or ()], schema[0])
        return build_lists(items, pl.Series([None if v is None else len(v) for v in values], dtype=pl.Int64))
    return pl.Series(name, values, to_polars_dtype(schema))


def build_struct_type(fields: Mapping[str, JsonSchema], *, forbid_unknown: bool) -> Any:
    """Return a msgspec type that accepts only objects that match `fields` without widening."""
    names = {f"f{index}": name for index, name in enumerate(fields) if _is_valid_struct_field(name)}
    members = [(member, _to_msgspec_type(fields[name]), None) for member, name in names.items()]
    forbid_unknown = forbid_unknown or len(names) < len(fields)
    return msgspec.defstruct("Fields", members, rename=names, forbid_unknown_fields=forbid_unknown, gc=False)


def supports_direct_conversion(fields: Mapping[str, JsonSchema]) -> bool:
    """Return whether `structs_to_frame` supports `fields`. Lists are faster with the Polars JSON parser."""
    return bool(fields) and all(
        _is_valid_struct_field(name)
        and (supports_direct_conversion(schema) if isinstance(schema, dict) else not isinstance(schema, list))
        for name, schema in fields.items()
    )


def structs_to_frame(records: list[Any], fields: Mapping[str, JsonSchema]) -> pl.DataFrame:
    """Convert `records`, instances of a type from `build_struct_type`, to a frame."""
    columns = []
    for index, (name, schema) in enumerate(fields.items()):
        values = list(map(attrgetter(f"f{index}"), records))
        if not isinstance(schema, dict):
            columns.append(pl.Series(name, values, to_polars_dtype(schema)))
        elif len(present := list(filter(None, values))) == len(values):
            columns.append(structs_to_frame(values, schema).to_struct(name))
        else:
            is_present = pl.Series(list(map(bool, values)))
            rows = (is_present.cum_sum().cast(pl.Int64) - 1).set(~is_present, None)
            columns.append(structs_to_frame(present, schema).to_struct(name).gather(rows))
    return pl.DataFrame(columns)


def _is_valid_struct_field(name: str) -> bool:
    """msgspec rejects field names that need JSON escaping, so objects with such a name use the slow path."""
    return not any(character in '"\\' or character < " " for character in name)


def _to_msgspec_type(schema: JsonSchema) -> Any:
    if isinstance(schema, dict):
        return build_struct_type(schema, forbid_unknown=True) | None
    if isinstance(schema, list):
        return list[_to_msgspec_type(schema[0])] | None  # type: ignore[misc]
    msgspec_type = None if schema is None else _MSGSPEC_TYPES[schema]
    return None if msgspec_type is None else msgspec_type | None
