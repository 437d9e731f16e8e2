"""Encodes records as Kafka messages."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from tidegate.connectors.formats.messages import FormatContext
from tidegate.connectors.formats.plain_messages import encode_plain_value, resolve_format
from tidegate.connectors.kafka.settings import KafkaSinkConfig
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.fields import Field, column_to_list
from tidegate.runtime.rows import Records
from tidegate.runtime.time.timestamps import to_millis

type MessageColumns = Sequence[list[Any]]  # Values, keys, headers and, optionally, timestamps (0 for the send time).


class MessageEncoder:
    """One per writer, because a serializer caches its schema id."""

    def __init__(self, config: KafkaSinkConfig) -> None:
        self._config = config
        self._value_serializer = resolve_format(config.format).create_serializer(FormatContext([config.topic]))
        key_format, key_context = config.key_format, FormatContext([config.topic], is_key=True)
        self._key_serializer = resolve_format(key_format).create_serializer(key_context) if key_format else None

    def encode_messages(self, records: Records) -> MessageColumns:
        values, keys = list(self._value_serializer.encode_records(records)), self.encode_keys(records)
        headers = self._encode_headers(records)
        if self._config.timestamp is None:
            return values, keys, headers
        return values, keys, headers, _encode_timestamps(self._config.timestamp, records)

    def encode_tombstones(self, records: Records) -> MessageColumns:
        """A tombstone has the send time, because the deleted row's timestamp may be older than the topic retains."""
        return [None] * len(records), self.encode_keys(records), self._encode_headers(records)

    def _encode_headers(self, records: Records) -> list[Any]:
        header_fields = self._config.headers
        columns = [_encode_field(field, records) for field in header_fields.values()]
        return [list(zip(header_fields, row)) for row in zip(*columns)] if columns else [None] * len(records)

    def encode_keys(self, records: Records) -> list[bytes | None]:
        if self._config.key is None:
            return [None] * len(records)
        if self._key_serializer is None:
            return _encode_field(self._config.key, records)
        keys = column_to_list(self._config.key.get_values(records))
        present_keys = [key for key in keys if key is not None]
        encoded_keys = iter(self._key_serializer.encode_records(present_keys) if present_keys else ())
        return [None if key is None else next(encoded_keys) for key in keys]


def _encode_timestamps(field: Field, records: Records) -> list[int]:
    values = field.get_values(records)
    if isinstance(values, pl.Series) and values.dtype == pl.Int64 and len(values) and not values.has_nulls():
        numbers = values.to_numpy()
        if numbers.min() >= 10**11 and numbers.max() < 10**13:  # The years 1973 to 2286, so the unit is certain.
            return values.to_list()
    null_count = values.null_count() if isinstance(values, pl.Series) else values.count(None)
    message = f"timestamp={field} must be a time after 1970, or a number of milliseconds since then."
    try:
        millis, _ = to_millis(values, unit=None, tz=None, format=None)
    except DataError:  # The numbers appear to be in another unit.
        raise ConversionError(message) from None
    if millis.null_count() > null_count or (millis <= 0).any():  # librdkafka replaces 0 with the current time.
        raise ConversionError(message)
    return millis.fill_null(0).to_list()


def _encode_field(field: Field, records: Records) -> list[bytes | None]:
    column = field.get_values(records)
    if isinstance(column, pl.Series) and (column.dtype.is_integer() or column.dtype == pl.String):
        return column.cast(pl.String).cast(pl.Binary).to_list()
    return list(map(encode_plain_value, column_to_list(column)))
