"""A Kafka topic as a sink."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tidegate.connectors.formats.plain_messages import FormatLike, resolve_format
from tidegate.connectors.kafka.settings import KafkaSettings, KafkaSinkConfig, check_topic
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.env import Env
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.sink import Sink, WriteContext, Writer


class KafkaSink(Sink[Any]):
    """Writes each record as a message, exactly once for consumers with the `read_committed` isolation level.

    `key`, `timestamp` and `headers` are fields of the record. Without `exactly_once`, messages are sent immediately,
    and may be duplicated by a restart. Transactional ids and consumer groups start with `prefix`. `offsets_retention`
    is how long the brokers retain a group's offsets. `settings` are passed to librdkafka, and may contain `tg.Env`.
    A `key` that is a list of columns is encoded as an object. A changelog needs a `key`, and deletes with tombstones.
    """

    def __init__(
        self,
        topic: str,
        *,
        servers: str | Env,
        format: FormatLike = "json",
        key: FieldLike | list[str] | None = None,
        key_format: FormatLike | None = None,
        timestamp: FieldLike | None = None,
        headers: Mapping[str, FieldLike] | None = None,
        exactly_once: bool = True,
        prefix: str = "tidegate",
        offsets_retention: Duration = "7d",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        resolve_format(format)
        if key_format is not None:
            resolve_format(key_format, "key_format")
            if key is None:
                raise PlanError("key_format= needs key=, the field to encode.")
        if key is not None:
            self.changelog_key = key if isinstance(key, list) else [key]
        key = pl.struct(key) if isinstance(key, list) else key
        self._config = KafkaSinkConfig(
            topic=check_topic(topic),
            settings=KafkaSettings(servers, settings),
            format=format,
            key_format=key_format,
            timestamp=None if timestamp is None else Field(timestamp),
            key=None if key is None else Field(key),
            headers={name: Field(field) for name, field in (headers or {}).items()},
            prefix=prefix,
            offsets_retention_ms=parse_duration_ms(offsets_retention, "offsets_retention"),
        )
        self._exactly_once = exactly_once

    def open(self, context: WriteContext) -> Writer:
        from tidegate.connectors.kafka.writer import AtLeastOnceWriter, TransactionalWriter

        return (TransactionalWriter if self._exactly_once else AtLeastOnceWriter)(self._config, context)

    def identify_destination(self) -> str:
        return f"{self.describe()} on {self._config.settings.servers}"

    def describe(self) -> str:
        return f"KafkaSink({self._config.topic})"
