"""Kafka topics as a source, with a split for each partition."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from tidegate.connectors.formats.plain_messages import FormatLike, resolve_format
from tidegate.connectors.kafka.settings import KafkaSettings, KafkaSourceConfig, check_topic, is_value_field
from tidegate.runtime.absent_fields import SparseSource
from tidegate.runtime.env import Env
from tidegate.runtime.errors import PlanError
from tidegate.runtime.source import ReadContext, Reader, Source
from tidegate.runtime.values.declared import DeclaredTypes

if TYPE_CHECKING:
    from tidegate.connectors.kafka.reader import Position, SharedReaderContext

_METADATA_FIELDS = ("key", "headers", "timestamp", "topic", "partition", "offset", "tombstone")


class KafkaSource(Source[Any], SparseSource):
    """Reads one or more topics, unbounded or up to `end`. Offsets are stored in the checkpoint.

    `format` decodes a message's value: JSON objects become rows, whose `types` may be declared by field. Each name in
    `metadata` adds a field such as `kafka_key`. `start` applies only to a new run. Offsets are reported to `group`.
    `settings` are passed to librdkafka, and may contain `tg.Env` values.
    """

    def __init__(
        self,
        topic: str | Sequence[str],
        *,
        servers: str | Env,
        format: FormatLike = "json",
        key_format: FormatLike | None = None,
        types: Mapping[str, Any] | None = None,
        metadata: Sequence[str] = (),
        start: Literal["earliest", "latest", "committed"] | datetime | Mapping[int, int] = "earliest",
        end: Literal["latest"] | datetime | None = None,
        group: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        topics = sorted(set(map(check_topic, [topic] if isinstance(topic, str) else topic)))
        kafka_settings = KafkaSettings(servers, settings)
        message_format = resolve_format(format)
        self.tabular, self.upsert_key = message_format.is_tabular, message_format.upsert_key
        declared_types = DeclaredTypes(types).by_name
        metadata_fields = [metadata] if isinstance(metadata, str) else list(dict.fromkeys(metadata))
        if key_format is not None:
            resolve_format(key_format, "key_format")
            metadata_fields = list(dict.fromkeys([*metadata_fields, "key"]))
        if not topics:
            raise PlanError("KafkaSource needs at least one topic.")
        if not set(metadata_fields) <= set(_METADATA_FIELDS):
            raise PlanError(f"metadata may name {', '.join(_METADATA_FIELDS)}, but it is {metadata!r}.")
        if any(map(is_value_field, declared_types)) and not self.tabular:
            raise PlanError('types= is only for a format that gives rows, such as "json".')
        if self.upsert_key and "key" in metadata_fields:
            raise PlanError('The rows of tg.Debezium have the key\'s columns. Omit key_format= and metadata="key".')
        if start == "committed" and not group:
            raise PlanError('start="committed" needs group=, the consumer group whose offsets to start from.')
        start_spec: str | int | Mapping[int, int]
        if isinstance(start, Mapping):
            if len(topics) > 1 or not all(isinstance(n, int) and n >= 0 for item in start.items() for n in item):
                raise PlanError(f"A start mapping requires one topic, and non-negative integer items, not {start!r}.")
            start_spec = dict(start)
        else:
            start_spec = _parse_offset_spec("start", start, ("earliest", "latest", "committed"))
        end_spec = None if end is None else _parse_offset_spec("end", end, ("latest",))
        self._config = KafkaSourceConfig(
            topics=topics,
            settings=kafka_settings,
            format=format,
            key_format=key_format,
            types=declared_types,
            metadata=metadata_fields,
            start=start_spec,
            end=end_spec,
            group=group,
        )
        self.bounded = self._config.is_bounded

    @cached_property
    def _shared_context(self) -> SharedReaderContext:
        from tidegate.connectors.kafka.reader import SharedReaderContext

        return SharedReaderContext(self._config)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shared_context"}

    def copy_with_absent_column(self) -> KafkaSource:
        source = copy.copy(self)
        source._config = replace(self._config, adds_absent_column=True)
        return source

    def splits(self) -> list[str]:
        return self._shared_context.discoverer.list_splits()

    def open(self, split: str, position: Position | None, context: ReadContext) -> Reader:
        if context.lookup_columns:
            from tidegate.connectors.kafka.table_reader import TableReader

            return TableReader(self._shared_context, split, context)
        return self._shared_context.open_reader(split, position, context)

    def progress(self, split: str, position: Position | None) -> tuple[int, int] | None:
        if position is None or position["end"] is None or position["first"] < 0:
            return None
        return max(position["offset"] - position["first"], 0), max(position["end"] - position["first"], 0)

    def list_inputs(self) -> dict[str, str]:
        """The version has the time range that this run reads, and its start offsets."""
        offsets = self._config.start if isinstance(self._config.start, Mapping) else {}
        version = json.dumps([*self._get_time_range(), offsets])
        return {f"the topic {topic} on {self._config.settings.servers}": version for topic in self._config.topics}

    def contains_input(self, name: str, version: str) -> bool:
        earlier_start, earlier_end, earlier_offsets = json.loads(version)
        if isinstance(offsets := self._config.start, Mapping):  # The earlier run's end offsets are not recorded.
            return all(offset <= earlier_offsets.get(str(partition), 0) for partition, offset in offsets.items())
        start, end = self._get_time_range()
        return self._config.start not in ("committed", "latest") and start < earlier_end and earlier_start < end

    def _get_time_range(self) -> tuple[int, int]:
        """Return the bounds of the message timestamps that a run starting now can read, in epoch milliseconds."""
        start, end, now = self._config.start, self._config.end, int(datetime.now(UTC).timestamp() * 1000)
        return start if isinstance(start, int) else now * (start == "latest"), end if isinstance(end, int) else now

    def describe(self) -> str:
        return f"KafkaSource({', '.join(self._config.topics)})"


def _parse_offset_spec(option: str, value: object, keywords: Sequence[str]) -> str | int:
    """Return `value` if it is one of `keywords`, or convert a datetime to epoch milliseconds."""
    if isinstance(value, str) and value in keywords:
        return value
    if isinstance(value, datetime):
        instant = value if value.tzinfo else value.replace(tzinfo=UTC)
        if instant <= datetime.now(UTC):
            return max(round(instant.timestamp() * 1000), 0)
    choices = ", ".join(f'"{name}"' for name in keywords)
    raise PlanError(f"{option} must be {choices} or a datetime in the past (UTC if it has no zone), not {value!r}.")
