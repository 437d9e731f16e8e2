"""The formats that have no schema: "json", "text", "bytes" and a user's function."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import polars as pl

from tidegate.connectors.formats.json_messages import JsonFormat
from tidegate.connectors.formats.messages import DecodeResult, Deserializer, FormatContext, MessageFormat, Serializer
from tidegate.runtime.errors import ConversionError, Outage, PlanError, format_user_traceback, truncate_repr
from tidegate.runtime.json_values import encode_json
from tidegate.runtime.rows import Records, to_rows

type FormatLike = Literal["json", "text", "bytes"] | Callable[[Any], Any] | MessageFormat


def resolve_format(format: object, parameter: str = "format") -> MessageFormat:
    if isinstance(format, MessageFormat):
        return format
    if isinstance(format, type) and issubclass(format, MessageFormat):
        raise PlanError(f"{parameter} must be an instance, such as tg.{format.__name__}(...), not the class.")
    if format == "json":
        return JsonFormat()
    if callable(format) or format in ("text", "bytes"):
        return ObjectFormat(format)
    raise PlanError(
        f'{parameter} must be "json", "text", "bytes", a function, tg.Avro, tg.Protobuf or tg.JsonSchema, '
        f"not {format!r}."
    )


class ObjectFormat(MessageFormat, Deserializer, Serializer):
    """Converts each message separately. It has no state, so it is its own deserializer and serializer."""

    is_tabular = False

    def __init__(self, format: Any) -> None:
        self._format = format
        self.is_text = format == "text"

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        return self

    def create_serializer(self, context: FormatContext) -> Serializer:
        return self

    def decode_values(self, values: list[bytes], columns: Sequence[str] | None = None) -> DecodeResult:
        if self._format == "bytes":
            return DecodeResult(values, {})
        decode = bytes.decode if self.is_text else self._format
        records, errors = [], {}
        for index, value in enumerate(values):
            try:
                records.append(decode(value))
            except Outage, MemoryError:
                raise
            except Exception as error:
                not_utf8_message = 'The message is not UTF-8. Read it with format="bytes" or a function.'
                errors[index] = not_utf8_message if self.is_text else format_user_traceback(error)
        return DecodeResult(records, errors)

    def encode_records(self, records: Records) -> list[bytes | None]:
        if callable(self._format):
            values = list(map(self._format, to_rows(records)))
        else:
            one_column = isinstance(records, pl.DataFrame) and records.width == 1
            values = [row[0] for row in to_rows(records)] if one_column else to_rows(records)
            if self.is_text:
                values = [None if value is None else str(value) for value in values]
        for value in values:
            if not (value is None or isinstance(value, str | bytes)):
                raise ConversionError(
                    f'A message must be bytes, str or None, not {truncate_repr(value)}. Try format="json".'
                )
        return list(map(encode_plain_value, values))


def encode_plain_value(value: Any) -> bytes | None:
    """Encode a string as UTF-8, and any other value except bytes and None as JSON without enclosing quotes.

    >>> from datetime import date
    >>> [encode_plain_value(value) for value in ("a", 7, ("a", 7), date(2026, 3, 4), None)]
    [b'a', b'7', b'["a",7]', b'2026-03-04', None]
    """
    if value is None or isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        return encode_json(value).strip(b'"')
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise ConversionError(f"The text {truncate_repr(value)} has no UTF-8 encoding. Convert it in a map.") from None
