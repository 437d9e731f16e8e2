"""Packed records: Python objects that a compiled step has emitted, still in columns.

They take the place of a list in `Batch.records`, and reach only operators that have `accepts_packed_records`.
"""

from datetime import UTC
from typing import Any

import polars as pl

from tidegate.compiler.columns import PackedValues, concat_packed_values, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.shapes import StructShape, iter_words
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.records import get_field_attributes


def read_packed_field(records: Any, field: object) -> pl.Series | None:
    """Return the field with a name or tuple position, or None unless it has one scalar type in every record."""
    if not isinstance(shape := records.shape, StructShape):
        return None
    index = _get_field_indices(shape).get(field) if isinstance(field, str) else None
    if type(field) is int and issubclass(shape.type, tuple | list) and field in shape.names:
        index = field
    # A Series would replace this `tzinfo` by an equivalent one.
    if index is None or any(word.timezone is UTC for word in iter_words(shape.fields[index])):
        return None
    try:
        field_values: PackedValues = records.split_parts()[index]
        return field_values.to_series()
    except UnsupportedCodeError:
        return None


def concat_packed_records(parts: list[Any]) -> Any:
    """Concatenate packed records and lists. Return None if no part is packed, or if the others cannot be."""
    if {type(part) for part in parts} - {list} != {PackedValues}:
        return None
    mutable_ids = set[int]()
    try:
        return concat_packed_values([pack_values(part, mutable_ids) if type(part) is list else part for part in parts])
    except UnsupportedCodeError:
        return None


def convert_packed_records(records: Any) -> pl.DataFrame | None:
    """Return the frame that `to_frame` returns for the unpacked records, or None if that needs the objects."""
    if not isinstance(shape := records.shape, StructShape):
        return None
    indices = _get_field_indices(shape)
    if shape.type in (tuple, list):
        indices = {f"column_{index}": index for index in shape.names}
    parts = records.split_parts()
    try:
        return (
            pl.DataFrame([_convert_field(name, parts[index]) for name, index in indices.items()]) if indices else None
        )
    except ConversionError:
        return None


def _convert_field(name: str, values: PackedValues) -> pl.Series:
    try:
        return values.to_series().alias(name)
    except UnsupportedCodeError:
        return to_series(name, values.to_list())


def _get_field_indices(shape: StructShape) -> dict[str, int]:
    """Return the index in `shape.fields` of each named field."""
    if shape.type is dict:
        attributes = {name: name for name in shape.names if type(name) is str}
    else:
        attributes = get_field_attributes(shape.type)
    if issubclass(shape.type, tuple):
        return {name: index for index, name in enumerate(attributes)}
    if set(attributes.values()) != set(shape.names):
        return {}
    return {name: shape.names.index(attribute) for name, attribute in attributes.items()}
