"""The settings of a topic that make its brokers reject a message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource

from tidegate.connectors.kafka.client import REQUEST_TIMEOUT_SECONDS, ClientFactory, has_controller, is_outage
from tidegate.runtime.durations import MAX_TIME, format_duration, format_timestamp

_DEFAULT_MAX_BYTES = 1_000_000  # librdkafka's default for both message.max.bytes and batch.size.
# Upper bounds on Kafka's framing overhead, per message and per header.
_MESSAGE_OVERHEAD_BYTES = 100
_HEADER_OVERHEAD_BYTES = 10


@dataclass(frozen=True)
class TopicLimits:
    """The defaults apply if the topic's settings cannot be read."""

    is_compacted: bool = False
    max_message_bytes: int = _DEFAULT_MAX_BYTES
    max_batch_bytes: int = _DEFAULT_MAX_BYTES
    max_past_ms: int = MAX_TIME
    max_future_ms: int = MAX_TIME

    def find_violations(self, messages: Sequence[list[Any]], now_ms: int) -> Iterator[tuple[int, str]]:
        """Yield the index and the reason for each of `messages` that the brokers or the client would reject."""
        values, keys, headers, *optional = messages
        timestamps = optional[0] if optional else ()
        header_sizes = [_measure_headers(pairs) for pairs in headers] if any(headers) else [0] * len(values)
        available_bytes = self.max_message_bytes - _MESSAGE_OVERHEAD_BYTES
        max_size = sum(max(map(len, filter(None, part)), default=0) for part in (values, keys))
        if (
            max_size + max(header_sizes, default=0) <= available_bytes
            and not (self.is_compacted and None in keys)
            and now_ms - min(filter(None, timestamps), default=now_ms) <= self.max_past_ms
            and max(filter(None, timestamps), default=now_ms) - now_ms <= self.max_future_ms
        ):
            return
        for index, (value, key, header_size) in enumerate(zip(values, keys, header_sizes)):
            if len(value or b"") + len(key or b"") + header_size > available_bytes:
                yield (
                    index,
                    f"The message exceeds the limit of {self.max_message_bytes:,} bytes. Reduce its size, or raise "
                    "both message.max.bytes in the settings and the topic's max.message.bytes.",
                )
            elif self.is_compacted and key is None:
                yield index, "The message has no key, which a topic with cleanup.policy=compact requires. Set key=."
            elif timestamps and timestamps[index] and (reason := self._check_timestamp(timestamps[index], now_ms)):
                yield index, reason

    def _check_timestamp(self, timestamp: int, now_ms: int) -> str | None:
        side, limit = ("before", self.max_past_ms) if timestamp < now_ms else ("after", self.max_future_ms)
        if abs(timestamp - now_ms) <= limit:
            return None
        return (
            f"The timestamp {format_timestamp(timestamp)} is more than {format_duration(limit)} {side} the current "
            f"time. Correct timestamp=, or raise the topic's message.timestamp.{side}.max.ms."
        )


def fetch_topic_limits(client_factory: ClientFactory, topic: str) -> TopicLimits:
    config = _fetch_topic_config(client_factory, topic)
    message_bytes, batch_bytes = (
        int(client_factory.settings.get(name, _DEFAULT_MAX_BYTES)) for name in ("message.max.bytes", "batch.size")
    )
    if "max.message.bytes" in config:
        # The limit applies to a batch after compression, which makes incompressible data slightly larger.
        topic_bytes = int(config["max.message.bytes"]) * 999 // 1000 - 32
        message_bytes = min(message_bytes, topic_bytes)
        batch_bytes = max(min(batch_bytes, topic_bytes - _MESSAGE_OVERHEAD_BYTES), 1)
    if config.get("message.timestamp.type") == "LogAppendTime":  # The brokers then ignore the producer's timestamps.
        config = {name: value for name, value in config.items() if not name.startswith("message.timestamp.")}
    return TopicLimits(
        is_compacted="compact" in config.get("cleanup.policy", ""),
        max_message_bytes=message_bytes,
        max_batch_bytes=batch_bytes,
        max_past_ms=int(config.get("message.timestamp.before.max.ms", MAX_TIME)),
        max_future_ms=int(config.get("message.timestamp.after.max.ms", MAX_TIME)),
    )


def _fetch_topic_config(client_factory: ClientFactory, topic: str) -> dict[str, str]:
    """Return no settings if the topic does not exist yet, or if the principal lacks the DESCRIBE_CONFIGS ACL."""
    admin = client_factory.create_client(AdminClient, {"allow.auto.create.topics": False})
    with client_factory.translate_errors(admin):
        if not has_controller(admin.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS)):
            return {}
        resources = [ConfigResource("topic", topic)]
        [future] = admin.describe_configs(resources, request_timeout=REQUEST_TIMEOUT_SECONDS).values()
        try:
            return {name: entry.value for name, entry in future.result().items() if entry.value is not None}
        except KafkaException as error:
            if is_outage(error.args[0]):
                raise
            return {}


def _measure_headers(pairs: list[tuple[str, bytes | None]] | None) -> int:
    return sum(len(name.encode()) + len(value or b"") + _HEADER_OVERHEAD_BYTES for name, value in pairs or ())
