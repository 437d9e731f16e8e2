"""Sends messages to one topic."""

from functools import partial
from itertools import repeat
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from tidegate.connectors.kafka.client import REQUEST_TIMEOUT_SECONDS, ClientFactory, close_client
from tidegate.connectors.kafka.encoding import MessageColumns
from tidegate.connectors.kafka.topic_limits import TopicLimits

DELIVERY_TIMEOUT_MS = 60_000
_PRODUCER_DEFAULTS = {
    "partitioner": "murmur2_random",  # The Java client's default, so all producers map a key to the same partition.
    "compression.type": "lz4",
    "message.timeout.ms": DELIVERY_TIMEOUT_MS,
    "queue.buffering.max.kbytes": 65_536,
    "delivery.report.only.error": True,
}


class BlockingProducer:
    """A producer that waits when its queue is full, and raises if a message is not delivered."""

    def __init__(
        self, client_factory: ClientFactory, topic: str, limits: TopicLimits, defaults: dict[str, Any], **overrides: Any
    ) -> None:
        self._topic = topic
        self._failure: KafkaError | None = None
        defaults = _PRODUCER_DEFAULTS | defaults | {"on_delivery": self._on_delivery}
        settings: dict[str, Any] = defaults | client_factory.settings
        delivery_timeout_ms = int(settings["message.timeout.ms"]) or DELIVERY_TIMEOUT_MS
        self._flush_timeout_seconds = delivery_timeout_ms / 1000 + REQUEST_TIMEOUT_SECONDS
        self.producer = client_factory.create_client(Producer, defaults, batch_size=limits.max_batch_bytes, **overrides)
        with client_factory.translate_errors(self.producer):
            error = self.producer.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS).topics[topic].error
            # A broker returns these codes briefly while it creates the topic, and the producer retries.
            if error and error.code() not in (KafkaError.LEADER_NOT_AVAILABLE, KafkaError.UNKNOWN_TOPIC_OR_PART):
                raise KafkaException(error)

    def send_messages(self, messages: MessageColumns) -> None:
        values, keys, headers, *timestamps = messages
        produce, topic = self.producer.produce, self._topic
        for value, key, pairs, timestamp in zip(values, keys, headers, timestamps[0] if timestamps else repeat(0)):
            while True:
                try:
                    # Keyword arguments would double the cost. The partition and the two callbacks are the defaults.
                    produce(topic, value, key, -1, None, None, timestamp, pairs)
                    break
                except BufferError:
                    self._poll_deliveries(0.005)
        self._poll_deliveries(0)

    def flush(self) -> None:
        undelivered_count = self.producer.flush(self._flush_timeout_seconds)
        self._poll_deliveries(0)
        if undelivered_count:
            reason = f"{undelivered_count} messages were not delivered in {self._flush_timeout_seconds:g} s"
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, reason))

    def close(self) -> None:
        close_client(self.producer, partial(self.producer.purge, blocking=False))
        close_client(self.producer)

    def _poll_deliveries(self, timeout: float) -> None:
        self.producer.poll(timeout)
        if self._failure:
            raise KafkaException(self._failure)

    def _on_delivery(self, error: KafkaError | None, message: Message) -> None:
        self._failure = self._failure or error
