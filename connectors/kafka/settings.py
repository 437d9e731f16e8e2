"""The validated configuration of the Kafka source and sink."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from tidegate.connectors.formats.plain_messages import FormatLike
from tidegate.runtime.env import Env, resolve_setting
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field
from tidegate.state.optional_dependencies import require_module

KEY_PREFIX = "kafka_key."  # Of the names in `types` that are fields of the key.

_RESERVED_SETTINGS = {
    "bootstrap.servers": "Use servers=.",
    "group.id": "Use group=.",
    "enable.auto.commit": "Offsets are reported when a checkpoint completes.",
    "transactional.id": "Use prefix=.",
    "enable.partition.eof": "Use end=.",
}


class KafkaSettings:
    """The user's librdkafka settings. They may contain passwords, so they are never displayed."""

    def __init__(self, servers: str | Env, settings: Mapping[str, Any] | None) -> None:
        require_module("confluent_kafka", "kafka")
        if not (servers and isinstance(servers, str | Env)):
            raise PlanError(
                f'servers must be a string such as "kafka-1:9092,kafka-2:9092" or a tg.Env, not {servers!r}.'
            )
        self._values = dict(settings or {})
        for name, hint in _RESERVED_SETTINGS.items():
            if name in self._values:
                raise PlanError(f"Tidegate sets Kafka's {name} itself. {hint}")
        self.servers = self._values["bootstrap.servers"] = servers

    def resolve_values(self) -> dict[str, Any]:
        require_module("confluent_kafka", "kafka")
        return {name: resolve_setting(value) for name, value in self._values.items()}


@dataclass(frozen=True)
class KafkaSourceConfig:
    topics: Sequence[str]
    settings: KafkaSettings
    format: FormatLike
    key_format: FormatLike | None
    types: dict[str, pl.DataType]
    metadata: Sequence[str]
    start: str | int | Mapping[int, int]
    end: str | int | None
    group: str | None
    adds_absent_column: bool = False

    @property
    def is_bounded(self) -> bool:
        return self.end is not None


@dataclass(frozen=True)
class KafkaSinkConfig:
    topic: str
    settings: KafkaSettings
    format: FormatLike
    key_format: FormatLike | None
    timestamp: Field | None
    key: Field | None
    headers: Mapping[str, Field]
    prefix: str
    offsets_retention_ms: int


def is_value_field(name: str) -> bool:
    return name != "kafka_headers" and not name.startswith(KEY_PREFIX)


def check_topic(topic: object) -> str:
    if not (isinstance(topic, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic)):
        raise PlanError(f"topic must be 1 to 249 letters, digits, '.', '_' or '-', not {topic!r}.")
    return topic
