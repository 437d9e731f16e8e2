"""The deserializer and serializer of Protobuf messages."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError, EncodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tidegate.connectors.formats.coercion import to_schema_frame
from tidegate.connectors.formats.messages import DecodeResult, FormatContext, Serializer, compose_errors
from tidegate.connectors.formats.payloads import Payloads
from tidegate.connectors.formats.protobuf import descriptors
from tidegate.connectors.formats.protobuf.columns import build_arguments, get_message_dtype, read_field
from tidegate.connectors.formats.registry.base import SchemaDeserializer, SchemaFormat
from tidegate.connectors.formats.registry.client import Schema
from tidegate.connectors.formats.registry.wire_format import encode_prefix
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.rows import Records
from tidegate.runtime.values.casts import concat_frames


class ProtobufDeserializer(SchemaDeserializer):
    """Fields match by number, so the writer's schema only tells the type of a message."""

    def __init__(self, format: SchemaFormat, context: FormatContext, message_name: str | None) -> None:
        super().__init__(format, context)
        self._message_name = message_name

    def decode_payloads(
        self, writer: Schema, reader: Schema, payloads: Payloads, columns: Sequence[str] | None
    ) -> DecodeResult:
        _, message_type = descriptors.find_message_type(reader, self._message_name)
        parse, messages, errors = GetMessageClass(message_type).FromString, [], {}
        writer_types, indexes = descriptors.list_message_types(writer), None if self._format.uses_registry else b""
        for index, payload in enumerate(payloads.to_list()):
            if indexes is None or not payload.startswith(indexes):
                path, size = descriptors.decode_indexes(payload)
                if mismatch := _describe_type_mismatch(writer_types.get(path), message_type):
                    errors[index] = mismatch
                    continue
                indexes = payload[:size]
            try:
                messages.append(message := parse(payload[len(indexes) :]))
            except DecodeError as error:
                errors[index] = f"The message is not a valid {message_type.full_name} in Protobuf's encoding ({error})."
                continue
            if not message.IsInitialized():
                errors[index] = f"The message lacks the required fields {messages.pop().FindInitializationErrors()}."
        frame, conversion_errors = _build_frame(messages, message_type, get_message_dtype(message_type))
        return DecodeResult(frame, compose_errors(errors, conversion_errors, len(payloads)))


def _describe_type_mismatch(writer_type: Any, reader_type: Any) -> str | None:
    if writer_type is None:
        return "The message's indexes name no type of its Protobuf schema. It is corrupt, or has another format."
    if writer_type.name == reader_type.name:
        return None
    return (
        f"The message is a {writer_type.full_name}, but the source reads {reader_type.full_name}. "
        f"To read this type, pass message={writer_type.full_name!r}."
    )


def _build_frame(messages: list[Any], message_type: Any, dtype: Any) -> tuple[pl.DataFrame, dict[int, str]]:
    """Bisect `messages` to find those that have no exact representation."""
    try:
        fields = zip(message_type.fields, dtype.fields)
        columns = [read_field(messages, field, item.dtype).alias(field.name) for field, item in fields]
        return pl.DataFrame(columns, height=len(messages)), {}
    except ConversionError as error:
        if len(messages) == 1:
            return pl.DataFrame(schema=dtype.to_schema()), {0: str(error)}
    middle = len(messages) // 2
    first, errors = _build_frame(messages[:middle], message_type, dtype)
    second, later_errors = _build_frame(messages[middle:], message_type, dtype)
    return concat_frames([first, second]), errors | {middle + index: reason for index, reason in later_errors.items()}


class ProtobufSerializer(Serializer):
    def __init__(self, format: SchemaFormat, context: FormatContext, message_name: str | None) -> None:
        self._format, self._subject, self._message_name = format, format.list_subjects(context)[0], message_name

    @cached_property
    def _prefix_and_type(self) -> tuple[bytes, Any]:
        if (schema := self._format.schema) and not self._format.uses_registry:
            return b"", descriptors.find_message_type(schema, self._message_name)[1]
        client = self._format.create_client()
        if schema:
            schema_id = descriptors.register_file(client, self._subject, descriptors.load_file(schema))["id"]
        elif latest := self._format.fetch_latest(client, self._subject):
            schema_id, schema = latest
        else:
            raise DataError(f"The registry has no subject {self._subject!r}. Pass tg.Protobuf a message= to register.")
        path, message_type = descriptors.find_message_type(schema, self._message_name)
        return encode_prefix(schema_id) + descriptors.encode_indexes(path), message_type

    def encode_records(self, records: Records) -> list[bytes]:
        prefix, message_type = self._prefix_and_type
        try:
            return [prefix + message.SerializeToString() for message in _build_messages(records, message_type)]
        except (ValueError, EncodeError) as error:
            raise ConversionError(f"The record is not a valid {message_type.full_name}: {error}") from None


def _build_messages(records: Records, message_type: Any) -> list[Any]:
    if isinstance(records, list) and any(isinstance(record, Message) for record in records):
        if not all(isinstance(r, Message) and r.DESCRIPTOR.full_name == message_type.full_name for r in records):
            raise ValueError("it is an instance of another class.")
        return records
    dtype, message_class = get_message_dtype(message_type), GetMessageClass(message_type)
    frame = to_schema_frame(records, dtype, is_row=True)
    return [message_class(**row) for row in build_arguments(frame.get_columns(), len(frame), message_type, dtype)]
