"""Converts Protobuf messages to columns and back, one field at a time."""

from collections.abc import Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tidegate.connectors.formats.coercion import coerce_series
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.values.casts import cast_series, create_null_series
from tidegate.runtime.values.nested import build_lists, build_maps, build_structs, flatten_lists, get_struct_fields

type Ancestors = tuple[str, ...]  # The full names of the enclosing message types.

_DTYPE_BY_CPP_TYPE: dict[int, pl.DataType] = {
    FieldDescriptor.CPPTYPE_INT32: pl.Int32(),
    FieldDescriptor.CPPTYPE_INT64: pl.Int64(),
    FieldDescriptor.CPPTYPE_UINT32: pl.UInt32(),
    FieldDescriptor.CPPTYPE_UINT64: pl.UInt64(),
    FieldDescriptor.CPPTYPE_DOUBLE: pl.Float64(),
    FieldDescriptor.CPPTYPE_FLOAT: pl.Float32(),
    FieldDescriptor.CPPTYPE_BOOL: pl.Boolean(),
    FieldDescriptor.CPPTYPE_STRING: pl.String(),
    FieldDescriptor.CPPTYPE_ENUM: pl.String(),
}
_TIME_DTYPES = {"google.protobuf.Timestamp": pl.Datetime("ns", "UTC"), "google.protobuf.Duration": pl.Duration("ns")}


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_wrapper(message_type: Any) -> bool:
    return bool(message_type.file.name == "google/protobuf/wrappers.proto")


def get_message_dtype(message_type: Any, ancestors: Ancestors = ()) -> pl.DataType:
    """A message inside one of its own type stays serialized, because a column cannot have a recursive type."""
    if message_type.full_name in ancestors:
        return pl.Binary()
    if ancestors and message_type.full_name in _TIME_DTYPES:
        return _TIME_DTYPES[message_type.full_name]
    dtypes = {f.name: _get_field_dtype(f, (*ancestors, message_type.full_name)) for f in message_type.fields}
    return dtypes["value"] if ancestors and _is_wrapper(message_type) else pl.Struct(dtypes)


def _get_field_dtype(field: Any, ancestors: Ancestors) -> pl.DataType:
    if _is_map(field):
        return pl.Map(*(_get_item_dtype(part, ancestors) for part in field.message_type.fields))
    return pl.List(_get_item_dtype(field, ancestors)) if field.is_repeated else _get_item_dtype(field, ancestors)


def _get_item_dtype(field: Any, ancestors: Ancestors) -> pl.DataType:
    if field.message_type:
        return get_message_dtype(field.message_type, ancestors)
    return pl.Binary() if field.type == FieldDescriptor.TYPE_BYTES else _DTYPE_BY_CPP_TYPE[field.cpp_type]


def read_field(messages: Sequence[Any], field: Any, dtype: Any) -> pl.Series:
    """Return `field` of each message. Raise `ConversionError` if `dtype` cannot represent a value."""
    values = list(map(attrgetter(field.name), messages))
    if field.is_repeated:
        lengths = pl.Series(list(map(len, values)), dtype=pl.Int64)
        if not _is_map(field):
            return build_lists(_read_items(list(chain.from_iterable(values)), field, dtype.inner), lengths)
        entries = [(key, mapping[key]) for mapping in values for key in sorted(mapping)]  # The stored order is random.
        key_field, value_field = field.message_type.fields
        keys = _read_items([key for key, _ in entries], key_field, dtype.key)
        items = _read_items([item for _, item in entries], value_field, dtype.value)
        return build_maps(pl.DataFrame({"key": keys, "value": items}).to_struct(), lengths)
    if not field.has_presence or (field.has_default_value and not field.containing_oneof):
        return _read_items(values, field, dtype)
    is_present = pl.Series([message.HasField(field.name) for message in messages], dtype=pl.Boolean)
    present = _read_items([value for value, flag in zip(values, is_present) if flag], field, dtype)
    return present.gather((is_present.cum_sum().cast(pl.Int64) - 1).set(~is_present, None))


def _read_items(values: list[Any], field: Any, dtype: Any) -> pl.Series:
    if not values:
        return create_null_series("", dtype, 0)
    if field.enum_type:  # A number that a newer writer added becomes its decimal text.
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return pl.Series([names.get(number) or str(number) for number in values])
    if not (message_type := field.message_type):
        if dtype == pl.String and bytes in set(map(type, values)):  # proto2 does not validate text.
            raise ConversionError(f"The text in the field {field.name!r} is not UTF-8. Give it the type bytes.")
        return pl.Series(values, dtype=dtype)
    if _is_wrapper(message_type):
        return read_field(values, message_type.fields[0], dtype)
    if dtype == pl.Binary:
        return pl.Series([value.SerializeToString(deterministic=True) for value in values])
    if dtype.is_temporal():
        nanos = [value.seconds * 10**9 + value.nanos for value in values]
        if max(map(abs, nanos)) >= 2**63:
            raise ConversionError(
                f"The field {field.name!r} has {max(nanos, key=abs) // 10**9} seconds, and a column of nanoseconds is "
                "limited to 292 years around 1970. Decode such messages with a function as format=."
            )
        return pl.Series(nanos, dtype=pl.Int64).cast(dtype)
    columns = [read_field(values, f, item.dtype).alias(f.name) for f, item in zip(message_type.fields, dtype.fields)]
    return build_structs("", columns, pl.repeat(True, len(values), eager=True))


def build_arguments(columns: list[pl.Series], length: int, message_type: Any, dtype: Any) -> list[dict[str, Any]]:
    """Return the keyword arguments that construct each row as a message. A null leaves its field unset."""
    dtypes, columns = dtype.to_schema(), [column for column in columns if column.count()]
    for column in columns:
        if column.name not in dtypes:
            raise ConversionError(
                f"The field {column.name!r} is not in the Protobuf message {message_type.full_name}, which has: "
                f"{', '.join(dtypes)}. Add it there, or drop it with select."
            )
    for oneof in message_type.oneofs:
        members = [column for column in columns if column.name in {field.name for field in oneof.fields}]
        if len(members) > 1 and np.sum([column.is_not_null().to_numpy() for column in members], axis=0).max() > 1:
            raise ConversionError(f"Several fields of the oneof {oneof.full_name} are set. Set only one of them.")
    values = {c.name: _write_field(c, message_type.fields_by_name[c.name], dtypes[c.name]) for c in columns}
    return [dict(zip(values, row)) for row in zip(*values.values())] if values else [{}] * length


def _write_field(column: pl.Series, field: Any, dtype: Any) -> list[Any]:
    if not field.is_repeated:
        values = iter(_write_items(column.drop_nulls(), field, dtype))
        return [next(values) if flag else None for flag in column.is_not_null()]
    items, lengths = flatten_lists(
        column if column.dtype.base_type() == dtype.base_type() else coerce_series(column, dtype)
    )
    if _is_map(field):
        parts = zip(get_struct_fields(items), field.message_type.fields, (dtype.key, dtype.value))
        entries = zip(*(_write_items(part.alias(column.name), *arguments) for part, *arguments in parts))
        return [dict(islice(entries, length or 0)) for length in lengths]
    values = iter(_write_items(items, field, dtype.inner))
    return [list(islice(values, length or 0)) for length in lengths]


def _write_items(items: pl.Series, field: Any, dtype: Any) -> list[Any]:
    if items.has_nulls():
        raise ConversionError(f"The field {items.name!r} contains a null, which Protobuf cannot represent. Remove it.")
    if isinstance(dtype, pl.Struct):
        structs = items if items.dtype == pl.Struct else cast_series(items, dtype)
        return build_arguments(get_struct_fields(structs), len(items), field.message_type, dtype)
    items = coerce_series(items, dtype)
    if field.enum_type:
        return [int(name) if name.removeprefix("-").isdecimal() else name for name in items]
    if not field.message_type:
        return items.to_list()
    if _is_wrapper(field.message_type):
        return [{"value": value} for value in items]
    if dtype == pl.Binary:
        try:
            return list(map(GetMessageClass(field.message_type).FromString, items))
        except DecodeError:
            raise ConversionError(f"The field {items.name!r} is not a serialized {field.message_type.name}.") from None
    signs = [-1 if nanos < 0 and dtype == pl.Duration else 1 for nanos in items.to_physical()]
    parts = [(sign, *divmod(nanos * sign, 10**9)) for sign, nanos in zip(signs, items.to_physical())]
    return [{"seconds": sign * seconds, "nanos": sign * nanos} for sign, seconds, nanos in parts]
