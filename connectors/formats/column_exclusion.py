"""A format that omits columns from the values that it writes, because the message's key has them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.connectors.formats.messages import Deserializer, FormatContext, MessageFormat, Serializer
from tidegate.connectors.formats.plain_messages import FormatLike, resolve_format
from tidegate.runtime.rows import Records, to_frame


@dataclass(frozen=True)
class ExcludingFormat(MessageFormat):
    format: FormatLike
    columns: Sequence[str]

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        return resolve_format(self.format).create_deserializer(context)

    def create_serializer(self, context: FormatContext) -> Serializer:
        return _ExcludingSerializer(resolve_format(self.format).create_serializer(context), self.columns)


@dataclass(frozen=True)
class _ExcludingSerializer(Serializer):
    serializer: Serializer
    columns: Sequence[str]

    def encode_records(self, records: Records) -> Sequence[bytes | None]:
        return self.serializer.encode_records(to_frame(records).drop(self.columns))
