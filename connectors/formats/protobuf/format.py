"""Protobuf as the format of messages."""

import re
from typing import Any

from tidegate.connectors.formats.messages import Deserializer, FormatContext, Serializer
from tidegate.connectors.formats.registry.base import SchemaFormat
from tidegate.connectors.formats.registry.client import RegistryLike
from tidegate.runtime.errors import PlanError
from tidegate.state.optional_dependencies import require_module


class Protobuf(SchemaFormat):
    """Protobuf messages, in Confluent's wire format if there is a `registry`, and otherwise with no prefix.

    `message` is a generated class, or the name of a type in the latest version of `subject`. The default is the first
    type in that version.
    """

    schema_type = "PROTOBUF"

    def __init__(
        self, message: type | str | None = None, registry: RegistryLike | None = None, *, subject: str | None = None
    ) -> None:
        _require_protobuf()
        from tidegate.connectors.formats.protobuf.descriptors import describe_file

        descriptor: Any = getattr(message, "DESCRIPTOR", None)
        if not (message is None or isinstance(message, str) or hasattr(descriptor, "fields")):
            raise PlanError(f"message must be a generated Protobuf class or the name of a type, not {message!r}.")
        if isinstance(message, str) and not re.fullmatch(r"[\w.]+(?<!\.proto)", message):
            raise PlanError(
                'message must be the name of a type, such as "shop.Order", not a .proto file or its text. Register '
                "the file in the registry, or pass the class that `protoc --python_out` generates from it."
            )
        self._message_name: str | None = message if isinstance(message, str) else descriptor and descriptor.full_name
        super().__init__(descriptor and describe_file(descriptor.file), registry, subject)

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        _require_protobuf()
        from tidegate.connectors.formats.protobuf.serialization import ProtobufDeserializer

        if context.types:
            raise PlanError("types= does not apply to tg.Protobuf, whose schema has the types.")
        return ProtobufDeserializer(self, context, self._message_name)

    def create_serializer(self, context: FormatContext) -> Serializer:
        _require_protobuf()
        from tidegate.connectors.formats.protobuf.serialization import ProtobufSerializer

        return ProtobufSerializer(self, context, self._message_name)


def _require_protobuf() -> None:
    require_module("google", "protobuf")  # Finding a submodule imports its parent.
    require_module("google.protobuf", "protobuf")
