"""Decodes Kafka messages into records: a format decodes the values, and the metadata becomes further fields."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Message

from tidegate.connectors.formats.messages import ChangeDeserializer, DecodeResult, FormatContext, drop_indices
from tidegate.connectors.formats.plain_messages import FormatLike, resolve_format
from tidegate.connectors.kafka.settings import KEY_PREFIX, is_value_field
from tidegate.runtime.errors import truncate_repr
from tidegate.runtime.fields import Column, column_to_list
from tidegate.runtime.rows import Records, get_row_type
from tidegate.runtime.source import Chunk, ReadContext, Rejected
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.nested import build_structs

_TEXT_HEADERS, _BINARY_HEADERS = pl.Map(pl.String, pl.String), pl.Map(pl.String, pl.Binary)
_SCHEMA_ID_HEADERS = ("__key_schema_id", "__value_schema_id")
_METADATA_DTYPES = {
    "kafka_timestamp": pl.Int64(),
    "kafka_topic": pl.String(),
    "kafka_partition": pl.Int64(),
    "kafka_offset": pl.Int64(),
    "kafka_tombstone": pl.Boolean(),
}


class _PartDecoder:
    """Decodes either the keys or the values of messages."""

    def __init__(self, format: FormatLike, context: FormatContext) -> None:
        self.format = resolve_format(format)
        self.deserializer = self.format.create_deserializer(context)

    def read_payloads(self, messages: list[Message], part_name: str) -> list[Any]:
        payloads: list[Any] = list(map(getattr(Message, part_name), messages))
        if self.format.uses_registry and any(headers := list(map(Message.headers, messages))):
            # This header has the same content as the prefix that it replaces.
            name = f"__{part_name}_schema_id"
            prefixes: list[Any] = [dict(pairs or ()).get(name) or b"" for pairs in headers]
            return [None if payload is None else prefix + payload for prefix, payload in zip(prefixes, payloads)]
        return payloads

    def decode_payloads(self, payloads: list[Any], columns: Sequence[str] | None = None) -> DecodeResult:
        """A payload that is None gives a null record."""
        if None not in payloads:
            return self.deserializer.decode_values(payloads, columns)
        indices = [index for index, payload in enumerate(payloads) if payload is not None]
        records, errors, _ = self.deserializer.decode_values([payloads[index] for index in indices])
        errors = {indices[index]: reason for index, reason in errors.items()}
        is_present = np.array([payload is not None for payload in drop_indices(payloads, errors)], bool)
        if isinstance(records, list):
            remaining = iter(records)
            return DecodeResult([next(remaining) if flag else None for flag in is_present], errors)
        row_indices = pl.Series(np.cumsum(is_present) - 1).set(pl.Series(~is_present), None)
        gathered = [column.gather(row_indices) for column in records]
        return DecodeResult(pl.DataFrame(gathered or None, height=len(is_present)), errors)


class MessageDecoder:
    def __init__(
        self,
        format: FormatLike,
        types: Mapping[str, pl.DataType],
        metadata: Sequence[str],
        topics: Sequence[str] = (),
        key_format: FormatLike | None = None,
        adds_absent_column: bool = False,
    ) -> None:
        self._metadata, self._metadata_columns = metadata, [f"kafka_{name}" for name in metadata]
        value_types = {name: dtype for name, dtype in types.items() if is_value_field(name)}
        key_types = {name.removeprefix(KEY_PREFIX): t for name, t in types.items() if name.startswith(KEY_PREFIX)}
        self._values = _PartDecoder(
            format, FormatContext(topics, types=value_types, adds_absent_column=adds_absent_column)
        )
        self._has_text_headers = self._values.format.is_text and types.get("kafka_headers") != _BINARY_HEADERS
        default_key_format: FormatLike = "text" if self._values.format.is_text else "bytes"
        self._keys = _PartDecoder(key_format or default_key_format, FormatContext(topics, is_key=True, types=key_types))
        self.empty_records: Records = pl.DataFrame() if self._values.format.is_tabular else []

    def setup(self, context: ReadContext, position: Mapping[str, Any]) -> None:
        """Call when a split is opened. `position` has the entries of `snapshot_position`, unless the split is new."""
        self._values.deserializer.setup(context, position.get("fields"))
        self._keys.deserializer.setup(context, position.get("key_fields"))

    def snapshot_position(self) -> dict[str, Any]:
        return {
            "fields": self._values.deserializer.snapshot_state(),
            "key_fields": self._keys.deserializer.snapshot_state(),
        }

    def decode_messages(self, messages: list[Message], columns: Sequence[str] | None = None) -> Chunk:
        """`columns` are the required columns, as in `ReadContext`."""
        rejected: list[Rejected] = []
        if "headers" in self._metadata and self._has_text_headers and (errors := _find_binary_headers(messages)):
            rejected += _build_rejections(messages, errors)
            messages = drop_indices(messages, errors)
        values = self._values.read_payloads(messages, "value")
        if isinstance(deserializer := self._values.deserializer, ChangeDeserializer):
            rows, errors, indices = deserializer.decode_changes(self._values.read_payloads(messages, "key"), values)
            rejected += _build_rejections(messages, errors)
            messages = [messages[index] for index in indices]
            fields = {f"kafka_{name}": self._read_field(name, messages) for name in self._metadata}
            return _build_chunk(_add_columns(rows, fields), rejected, messages)
        if columns and self._metadata:
            columns = [name for name in columns if name.partition(".")[0] not in self._metadata_columns]
        metadata: dict[str, Column] = {}
        if "key" in self._metadata:
            keys, errors = self._decode_keys(messages)
            rejected += _build_rejections(messages, errors)
            if errors:
                messages, values = drop_indices(messages, errors), drop_indices(values, errors)
        elif "tombstone" not in self._metadata and None in values:
            messages = [message for message, value in zip(messages, values) if value is not None]
            values = [value for value in values if value is not None]
        records, errors, read_all_columns = self._values.decode_payloads(values, columns)
        if errors:
            rejected += _build_rejections(messages, errors)
            messages = drop_indices(messages, errors)
        for name in self._metadata:
            metadata[f"kafka_{name}"] = _drop_rows(keys, errors) if name == "key" else self._read_field(name, messages)
        chunk = _build_chunk(_add_columns(records, metadata), rejected, messages)
        chunk.whole = read_all_columns and (lambda: _add_columns(read_all_columns(), metadata))
        if "tombstone" in self._metadata:  # The job applies deletions, so it must not skip one that has no time.
            chunk.is_tombstone = None
        return chunk

    def _decode_keys(self, messages: list[Message]) -> tuple[Column, dict[int, str]]:
        payloads = self._keys.read_payloads(messages, "key")
        keys, errors, _ = self._keys.decode_payloads(payloads)
        errors = {
            index: f"The key cannot be decoded. {reason.replace('format=', 'key_format=')}"
            for index, reason in errors.items()
        }
        if isinstance(keys, list):
            is_text = self._keys.format.is_text and self._values.format.is_tabular
            return pl.Series(keys, dtype=pl.String) if is_text else keys, errors
        if self._keys.deserializer.is_scalar:
            return keys["value"], errors
        is_present = pl.Series([payload is not None for payload in drop_indices(payloads, errors)], dtype=pl.Boolean)
        return build_structs("", keys.get_columns(), is_present), errors

    def _read_field(self, name: str, messages: list[Message]) -> Column:
        if name == "tombstone":
            return [value is None for value in map(Message.value, messages)]
        values = list(map(getattr(Message, name), messages))
        if name == "timestamp":
            return [time for _, time in values]
        if name != "headers":
            return values
        is_text = self._has_text_headers
        headers = [_decode_headers(pairs or ()) if is_text else dict(pairs or ()) for pairs in values]
        if self._values.format.is_tabular:
            return pl.Series(headers, dtype=_TEXT_HEADERS if is_text else _BINARY_HEADERS)
        return headers


class _LazyTimestamps(Sequence[int]):
    """Only `time=tg.SourceTime()` reads them."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[int]:
        return map(itemgetter(1), map(Message.timestamp, self._messages))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index] if isinstance(index, slice) else self._messages[index].timestamp()[1]


def _build_chunk(records: Records, rejected: list[Rejected], messages: list[Message]) -> Chunk:
    return Chunk(
        records,
        rejected,
        _LazyTimestamps(messages),
        locate=lambda index: _format_location(messages[index]),
        is_tombstone=lambda index: messages[index].value() is None,
    )


def _decode_headers(pairs: Any) -> dict[str, str | None]:
    return {name: None if value is None else value.decode() for name, value in pairs if name not in _SCHEMA_ID_HEADERS}


def _find_binary_headers(messages: list[Message]) -> dict[int, str]:
    errors = {}
    for index, pairs in enumerate(map(Message.headers, messages)):
        try:
            _decode_headers(pairs or ())
        except UnicodeDecodeError as error:
            errors[index] = (
                f"The header value {truncate_repr(error.object)} is not UTF-8. To read header values as bytes, pass "
                'types={"kafka_headers": dict[str, bytes]}.'
            )
    return errors


def _drop_rows(column: Column, errors: dict[int, str]) -> Column:
    if not errors:
        return column
    if isinstance(column, list):
        return drop_indices(column, errors)
    return column.gather(drop_indices(range(len(column)), errors))


def _add_columns(records: Any, columns: dict[str, Column]) -> Any:
    if not columns:
        return records
    if isinstance(records, list):
        row_type = get_row_type(("value", *columns))
        return list(map(row_type, records, *map(column_to_list, columns.values()), strict=True))
    return records.with_columns(_to_series(name, column) for name, column in columns.items())


def _to_series(name: str, column: Column) -> pl.Series:
    if isinstance(column, pl.Series):
        return column.alias(name)
    return pl.Series(name, column, _METADATA_DTYPES[name]) if name in _METADATA_DTYPES else to_series(name, column)


def _build_rejections(messages: list[Message], errors: dict[int, str]) -> list[Rejected]:
    return [
        Rejected(_format_location(messages[index]), reason, _decode_text(messages[index].value() or b""))
        for index, reason in sorted(errors.items())
    ]


def _format_location(message: Message) -> str:
    location = f"topic {message.topic()}, partition {message.partition()}, offset {message.offset()}"
    return f"{location} (a tombstone, with only a key and a timestamp)" if message.value() is None else location


def _decode_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
