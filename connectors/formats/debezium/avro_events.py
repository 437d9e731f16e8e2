"""Reads change events in Avro, whose schemas carry Kafka Connect's type names as attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from tidegate.connectors.formats.avro.format import Avro, AvroDeserializer, parse_registered_schema
from tidegate.connectors.formats.avro.schema import AvroType
from tidegate.connectors.formats.debezium.changes import (
    UPSERT_OPERATIONS,
    RowGroup,
    assemble_changes,
    describe_invalid_event,
)
from tidegate.connectors.formats.debezium.encodings import Encoding, find_encoding
from tidegate.connectors.formats.messages import ChangeDeserializer, ChangeResult, FormatContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.source import ReadContext


class AvroEventDeserializer(ChangeDeserializer):
    def __init__(self, key: Sequence[str], format: Avro, context: FormatContext) -> None:
        self._key, self._types = list(key), context.types
        self._values = AvroDeserializer(format, context)
        key_context = FormatContext(context.topics, is_key=True)
        self._keys = format.registry and AvroDeserializer(Avro(registry=format.registry), key_context)

    def setup(self, context: ReadContext, saved: Any) -> None:
        self._values.setup(context, saved)

    def snapshot_state(self) -> Any:
        return self._values.snapshot_state()

    def decode_changes(self, keys: list[bytes | None], values: list[bytes | None]) -> ChangeResult:
        indices, events, errors = _decode_present(self._values, values, range(len(values)))
        groups, keyless_indices = list[RowGroup](), [index for index, value in enumerate(values) if value is None]
        if len(events):
            keyless_indices += self._add_events(groups, indices, events, errors)
        if self._keys and keyless_indices:
            indices, rows, _ = _decode_present(self._keys, keys, keyless_indices)
            if set(self._key) <= set(rows.columns):
                groups.append(RowGroup(indices, ["d"] * len(rows), rows[self._key], self._find_encodings(self._keys)))
                errors = {index: errors[index] for index in errors.keys() - indices.tolist()}
        return assemble_changes(groups, errors, self._key)

    def _add_events(self, groups: list[RowGroup], indices: Any, events: pl.DataFrame, errors: dict[int, str]) -> Any:
        """Return the indices of the deletions whose `before` lacks the key. Each has an entry in `errors`."""
        if not ("op" in events and all(events.schema.get(name) == pl.Struct for name in ("before", "after"))):
            raise DataError(f"The Avro schema is not a Debezium envelope. It has: {', '.join(events.columns)}.")
        operations, encodings = events["op"], self._find_encodings(self._values)
        before, after = (events[name].struct.unnest() for name in ("before", "after"))
        is_upsert = (operations.is_in(UPSERT_OPERATIONS) & events["after"].is_not_null()).fill_null(False).to_numpy()
        groups.append(
            RowGroup(indices[is_upsert], operations.filter(is_upsert).to_list(), after.filter(is_upsert), encodings)
        )
        is_deletion = np.zeros(len(events), bool)
        if set(self._key) <= set(before.columns):
            has_old_key = np.all([before[name].is_not_null() for name in self._key], axis=0)
            is_key_changed = np.any([before[name].ne_missing(after[name]) for name in self._key], axis=0)
            is_update, is_delete = (operations.eq_missing(operation).to_numpy() for operation in "ud")
            is_deletion = has_old_key & (is_delete | (is_update & is_upsert & is_key_changed))
            old_keys = before[self._key].filter(is_deletion)
            groups.append(RowGroup(indices[is_deletion], ["d"] * len(old_keys), old_keys, encodings))
        is_other = ~(is_upsert | is_deletion)
        others = list(zip(indices[is_other].tolist(), operations.filter(is_other)))
        errors |= {index: reason for index, op in others if (reason := describe_invalid_event(op, self._key))}
        return [index for index, operation in others if operation == "d"]

    def _find_encodings(self, deserializer: AvroDeserializer) -> dict[str, Encoding]:
        if deserializer.reader_schema is None:
            return {}
        row = parse_registered_schema(deserializer.reader_schema)
        if deserializer is self._values:
            row = next(_get_value_type(field.type) for field in row.fields if field.name == "after")
        encodings = {}
        for field in row.fields:
            value_type, declared = _get_value_type(field.type), self._types.get(field.name)
            name = value_type.attributes.get("connect.name")
            parameters = {"scale": str(value_type.scale), "connect.decimal.precision": str(value_type.precision)}
            if encoding := find_encoding(name, parameters, declared):
                encodings[field.name] = encoding._replace(is_decoded=value_type.logical_type == "decimal")
        return encodings


def _get_value_type(avro_type: AvroType) -> AvroType:
    """Return the type of the values of an optional type, or of the items of an array."""
    if avro_type.kind == "array" or len(avro_type.value_branches) == 1:
        return _get_value_type(*avro_type.value_branches.values())
    return avro_type


def _decode_present(
    deserializer: AvroDeserializer, payloads: list[Any], indices: Sequence[int]
) -> tuple[Any, Any, dict[int, str]]:
    """Decode the payloads at `indices` that are not None. Return the index of each row, the rows, and the errors."""
    present = [index for index in indices if payloads[index] is not None]
    rows, errors, _ = deserializer.decode_values([payloads[index] for index in present])
    return np.delete(np.array(present, int), list(errors)), rows, {present[i]: reason for i, reason in errors.items()}
