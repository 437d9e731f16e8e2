"""Debezium's change events as the format of a source."""

from collections.abc import Sequence
from typing import Literal

from tidegate.connectors.formats.avro.format import Avro
from tidegate.connectors.formats.debezium.avro_events import AvroEventDeserializer
from tidegate.connectors.formats.debezium.json_events import JsonEventDeserializer
from tidegate.connectors.formats.messages import Deserializer, FormatContext, MessageFormat, Serializer
from tidegate.runtime.errors import PlanError


class Debezium(MessageFormat):
    """Reads the change events of a database table as a changelog. `key` names the columns of its primary key.

    `format` is "json", with or without the schema wrapper, or a `tg.Avro`.
    """

    upsert_key: tuple[str, ...]

    def __init__(self, key: str | Sequence[str], format: Literal["json"] | Avro = "json") -> None:
        names = tuple(key) if isinstance(key, list | tuple) else (key,)
        if not (names and all(isinstance(name, str) for name in names)):
            raise PlanError(f"key must be the name of the primary key's column, or a list of names, not {key!r}.")
        if not (format == "json" or isinstance(format, Avro)):
            raise PlanError(f'The format of tg.Debezium must be "json" or tg.Avro(registry=...), not {format!r}.')
        self.upsert_key, self._avro = tuple(map(str, names)), format if isinstance(format, Avro) else None
        self.uses_registry = bool(self._avro and self._avro.uses_registry)

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        if self._avro:
            return AvroEventDeserializer(self.upsert_key, self._avro, context)
        return JsonEventDeserializer(self.upsert_key, context.types)

    def create_serializer(self, context: FormatContext) -> Serializer:
        raise PlanError("tg.Debezium is a format for sources. To write a changelog, use KafkaSink(key=).")
