"""Reads change events in JSON, with or without the JSON converter's `schema` and `payload` wrapper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from tidegate.connectors.formats.debezium.changes import (
    UPSERT_OPERATIONS,
    RowGroup,
    assemble_changes,
    describe_invalid_event,
)
from tidegate.connectors.formats.debezium.encodings import Encoding, find_encoding, get_declared_encoding
from tidegate.connectors.formats.json_messages import JsonDeserializer
from tidegate.connectors.formats.messages import ChangeDeserializer, ChangeResult, drop_indices
from tidegate.runtime.source import ReadContext

_NULL = msgspec.Raw(b"null")
_DECODE_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)
_MAX_CACHED_SCHEMAS = 256
_DTYPE_BY_CONNECT_TYPE: dict[str, pl.DataType] = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), pl.Int64()),
    **dict.fromkeys(("float", "double", "float32", "float64"), pl.Float64()),
    "boolean": pl.Boolean(),
    "string": pl.String(),
    "bytes": pl.Binary(),
}


class _Event(msgspec.Struct, gc=False):
    schema: msgspec.Raw = _NULL
    payload: _Event | None = None
    op: Any = None
    before: msgspec.Raw = _NULL
    after: msgspec.Raw = _NULL


class _ConnectSchema(msgspec.Struct):
    type: str = ""
    field: str = ""
    name: str | None = None
    parameters: dict[str, str] = {}
    items: _ConnectSchema | None = None
    values: _ConnectSchema | None = None
    fields: list[_ConnectSchema] = []


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _RowReader:
    """Reads the rows of one schema. An encoded column is read as text, whatever its JSON type."""

    def __init__(self, fields: Sequence[_ConnectSchema], types: Mapping[str, pl.DataType]) -> None:
        self.encodings: dict[str, Encoding] = {}
        json_types: dict[str, pl.DataType] = {}
        field_by_name = {field.field: field for field in fields if "." not in field.field}
        for name in field_by_name if fields else types:
            field = field_by_name.get(name, _ConnectSchema())
            item, dtype = field.items or field, types.get(name) or _get_plain_dtype(field)
            encoding = find_encoding(item.name, item.parameters, types.get(name)) or get_declared_encoding(dtype)
            if encoding:
                self.encodings[name] = encoding
                dtype = pl.List(pl.String) if field.items or isinstance(dtype, pl.List) else pl.String()
            json_types |= {name: dtype} if dtype else {}
        self.deserializer = JsonDeserializer(json_types)


def _get_plain_dtype(field: _ConnectSchema) -> pl.DataType | None:
    if (inner := field.items or field.values) and (inner_dtype := _DTYPE_BY_CONNECT_TYPE.get(inner.type)):
        return pl.List(inner_dtype) if field.items else pl.Map(pl.String, inner_dtype)
    return _DTYPE_BY_CONNECT_TYPE.get(field.type)


class JsonEventDeserializer(ChangeDeserializer):
    def __init__(self, key: Sequence[str], types: Mapping[str, pl.DataType]) -> None:
        self._key, self._types = key, types
        self._schemaless_reader = _RowReader((), types)
        self._readers: dict[bytes, _RowReader] = {}  # By the text of the schema.

    def setup(self, context: ReadContext, saved: Any) -> None:
        if saved and "stated" in saved:
            self._schemaless_reader.deserializer.setup(context, saved)

    def snapshot_state(self) -> Any:
        return self._schemaless_reader.deserializer.snapshot_state()

    def decode_changes(self, keys: list[bytes | None], values: list[bytes | None]) -> ChangeResult:
        rows_by_schema, errors = defaultdict[bytes, list[tuple[int, str, bytes]]](list), {}
        for index, (key, value) in enumerate(zip(keys, values)):
            try:
                event = _decode_event(value) if value and value != b"null" else _Event()
                schema, event = bytes(event.schema), event.payload or event
                operation, is_tombstone = event.op, event.op is None and _is_tombstone(value)
                has_row = operation in UPSERT_OPERATIONS and event.after != _NULL
                old_key = self._extract_key(event.before) if operation in ("u", "d") else None
                if old_key and (operation == "d" or (has_row and old_key != self._extract_key(event.after))):
                    rows_by_schema[schema].append((index, "d", old_key))
                elif (is_tombstone or operation == "d") and (parsed_key := self._parse_message_key(key)):
                    rows_by_schema[parsed_key[0]].append((index, "d", parsed_key[1]))
                elif not (has_row or is_tombstone) and (reason := describe_invalid_event(operation, self._key)):
                    errors[index] = reason
                if has_row:
                    rows_by_schema[schema].append((index, operation, bytes(event.after)))
            except _DECODE_ERRORS as error:
                errors[index] = f"The message is not a Debezium event in JSON ({error}). For Avro, set its format=."
        groups = [self._read_rows(schema, rows, errors) for schema, rows in rows_by_schema.items()]
        return assemble_changes(groups, errors, self._key)

    def _extract_key(self, row: msgspec.Raw | bytes) -> bytes | None:
        """Return the key's columns as a JSON object, or None if any is absent or null."""
        fields = {} if row == _NULL else _decode_object(row)
        key_fields = {name: fields.get(name, _NULL) for name in self._key}
        return None if _NULL in key_fields.values() else msgspec.json.encode(key_fields)

    def _parse_message_key(self, key: bytes | None) -> tuple[bytes, bytes] | None:
        """Return the schema and the key's columns, or None if the message's key does not have them."""
        with suppress(*_DECODE_ERRORS):
            fields = _decode_object(key or b"")
            schema, row = (
                (fields["schema"], fields["payload"]) if fields.keys() == {"schema", "payload"} else (_NULL, key)
            )
            if key_columns := self._extract_key(row or b""):
                return bytes(schema), key_columns
        return None

    def _read_rows(self, schema: bytes, rows: list[tuple[int, str, bytes]], errors: dict[int, str]) -> RowGroup:
        try:
            reader = self._get_reader(schema)
        except (*_DECODE_ERRORS, LookupError, ValueError) as error:
            errors |= {index: f"The message's `schema` is not one of Kafka Connect ({error})." for index, _, _ in rows}
            return RowGroup([], [], pl.DataFrame(), {})
        frame: Any
        frame, reasons, _ = reader.deserializer.decode_values([text for _, _, text in rows])
        errors |= {rows[row][0]: reason for row, reason in reasons.items()}
        rows = drop_indices(rows, reasons)
        return RowGroup([row[0] for row in rows], [row[1] for row in rows], frame, reader.encodings)

    def _get_reader(self, schema: bytes) -> _RowReader:
        if schema == b"null":
            return self._schemaless_reader
        if schema not in self._readers:
            if len(self._readers) >= _MAX_CACHED_SCHEMAS:
                self._readers.clear()
            root = msgspec.json.decode(schema, type=_ConnectSchema)
            row = next((field for field in root.fields if field.field == "after" and field.fields), root)
            self._readers[schema] = _RowReader(row.fields, self._types)
        return self._readers[schema]


def _is_tombstone(value: bytes | None) -> bool:
    """Older JSON converters write a tombstone as a wrapper with a null payload."""
    return not value or value == b"null" or _decode_object(value).get("payload") == _NULL
