"""Writes to Kafka, exactly once although librdkafka cannot resume a transaction.

Pending messages are stored in the checkpoint. Each writer has a unique id, which is both its transactional id and a
consumer group, and gives each transaction a sequence number. A commit sends the messages, and the sequence number as
that group's offset, in one Kafka transaction. A writer that takes over an id first fences the previous producer, which
resolves any open transaction, and then reads the sequence number. That value stays valid until this writer is fenced.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any
from uuid import uuid4

import polars as pl
from confluent_kafka import Consumer, KafkaException, TopicPartition

from tidegate.connectors.kafka.client import ClientFactory, call_with_timeout, close_client
from tidegate.connectors.kafka.encoding import MessageColumns, MessageEncoder
from tidegate.connectors.kafka.producer import DELIVERY_TIMEOUT_MS, BlockingProducer
from tidegate.connectors.kafka.settings import KafkaSinkConfig
from tidegate.connectors.kafka.topic_limits import TopicLimits, fetch_topic_limits
from tidegate.runtime.durations import format_duration
from tidegate.runtime.errors import ConversionError, DataError
from tidegate.runtime.rows import Records
from tidegate.runtime.sink import WriteContext, Writer

type Transaction = tuple[str, int, float, list[MessageColumns]]  # Writer id, sequence number, `prepare` time, messages.

_REJECTIONS_METADATA = "has rejected messages"


class _KafkaWriter(Writer):
    def __init__(self, config: KafkaSinkConfig, context: WriteContext) -> None:
        self._config, self._context = config, context
        self._client_factory = ClientFactory(config.settings, f"write to {config.topic}")
        self._encoder = MessageEncoder(config)
        self._limits = fetch_topic_limits(self._client_factory, config.topic)

    def write(self, records: Records) -> None:
        self._encode_and_add(self._encoder.encode_messages, records)

    def delete(self, rows: pl.DataFrame) -> None:
        self._encode_and_add(self._encoder.encode_tombstones, rows)

    @abstractmethod
    def _add_messages(self, messages: MessageColumns) -> None: ...

    def _encode_and_add(self, encode: Callable[[Records], MessageColumns], records: Records) -> None:
        for messages in self._context.encode_or_reject(lambda part: self._validate_messages(encode(part)), records):
            self._add_messages(messages)

    def _validate_messages(self, messages: MessageColumns) -> MessageColumns:
        """Check the topic's limits now, while the record can be rejected before it enters a checkpoint."""
        for _, reason in self._find_violations(messages):
            raise ConversionError(reason)
        return messages

    def _find_violations(self, messages: MessageColumns) -> Iterator[tuple[int, str]]:
        return self._limits.find_violations(messages, int(self._context.clock() * 1000))


class AtLeastOnceWriter(_KafkaWriter):
    """A checkpoint waits until the brokers have acknowledged every earlier message."""

    def __init__(self, config: KafkaSinkConfig, context: WriteContext) -> None:
        super().__init__(config, context)
        self._sender = BlockingProducer(self._client_factory, config.topic, self._limits, {"enable.idempotence": True})

    def _add_messages(self, messages: MessageColumns) -> None:
        with self._client_factory.translate_errors():
            self._sender.send_messages(messages)

    def prepare(self, checkpoint: int, close: bool) -> None:
        with self._client_factory.translate_errors():
            self._sender.flush()

    def close(self, finished: bool) -> None:
        self._sender.close()


class Committer:
    """Owns the transactional id `writer_id`, and commits that writer's transactions."""

    def __init__(self, client_factory: ClientFactory, topic: str, limits: TopicLimits, writer_id: str) -> None:
        self._client_factory, self._topic = client_factory, topic
        timeout = int(client_factory.settings.get("transaction.timeout.ms", 300_000))
        timeouts = {"transaction.timeout.ms": timeout, "message.timeout.ms": min(timeout, DELIVERY_TIMEOUT_MS)}
        self._sender = BlockingProducer(client_factory, topic, limits, timeouts, transactional_id=writer_id)
        producer = self._sender.producer
        consumer = client_factory.create_client(
            Consumer, {}, group_id=writer_id, enable_auto_commit=False, isolation_level="read_committed"
        )
        try:
            with client_factory.translate_errors(producer):
                call_with_timeout(producer, producer.init_transactions)
                [marker] = call_with_timeout(consumer, consumer.committed, [TopicPartition(topic, 0)])
                if marker.error:
                    raise KafkaException(marker.error)
            self.committed_sequence_number: int = max(marker.offset, 0)
            # Stored in the marker, so that a crash after the commit does not lose the dead letters.
            self.has_rejections = marker.metadata == _REJECTIONS_METADATA
            self._group = consumer.consumer_group_metadata()
        finally:
            close_client(consumer)

    def commit_transaction(self, sequence_number: int, batches: list[MessageColumns]) -> None:
        if sequence_number <= self.committed_sequence_number:
            return
        producer = self._sender.producer
        marker = TopicPartition(self._topic, 0, sequence_number, _REJECTIONS_METADATA if self.has_rejections else "")
        with self._client_factory.translate_errors():
            producer.begin_transaction()
            for messages in batches:
                self._sender.send_messages(messages)
            self._sender.flush()
            call_with_timeout(producer, producer.send_offsets_to_transaction, [marker], self._group)
            call_with_timeout(producer, producer.commit_transaction)
        self.committed_sequence_number = sequence_number

    def close(self) -> None:
        self._sender.close()


class TransactionalWriter(_KafkaWriter):
    def __init__(self, config: KafkaSinkConfig, context: WriteContext) -> None:
        super().__init__(config, context)
        self._writer_id = f"{config.prefix}-{context.job}-{uuid4().hex}"
        self._committers: dict[str, Committer] = {}
        self._get_or_create_committer(self._writer_id)
        self._sequence_number = 0
        self._batches: list[MessageColumns] = []

    def _add_messages(self, messages: MessageColumns) -> None:
        self._batches.append(messages)

    def prepare(self, checkpoint: int, close: bool) -> Transaction | None:
        batches, self._batches = self._batches, []
        if not batches:
            return None
        self._sequence_number += 1
        return self._writer_id, self._sequence_number, self._context.clock(), batches

    def commit(self, transaction: Transaction) -> None:
        writer_id, sequence_number, prepared_at, batches = transaction
        committer = self._get_or_create_committer(writer_id)
        if writer_id != self._writer_id:
            age_ms = int(self._context.clock() - prepared_at) * 1000
            if not committer.committed_sequence_number and age_ms >= self._config.offsets_retention_ms:
                raise DataError(
                    f"The checkpoint contains messages for {self._config.topic} that are {format_duration(age_ms)} "
                    "old, so Kafka's record of their commit may have expired. To write them, possibly as duplicates, "
                    "resume with an offsets_retention= longer than that age."
                )
            if sequence_number > committer.committed_sequence_number or committer.has_rejections:
                batches = [self._reject_violations(messages, committer) for messages in batches]
        committer.commit_transaction(sequence_number, batches)

    def _get_or_create_committer(self, writer_id: str) -> Committer:
        if writer_id not in self._committers:
            self._committers[writer_id] = Committer(self._client_factory, self._config.topic, self._limits, writer_id)
        return self._committers[writer_id]

    def _reject_violations(self, messages: MessageColumns, committer: Committer) -> MessageColumns:
        """Check restored `messages` again, because the topic's limits may have changed or been unreadable."""
        is_valid = [True] * len(messages[0])
        for index, reason in self._find_violations(messages):
            message = dict(zip(("value", "key", "headers", "timestamp"), (column[index] for column in messages)))
            self._context.reject(message, reason)
            is_valid[index], committer.has_rejections = False, True
        return [list(compress(column, is_valid)) for column in messages]

    def recovered(self, transactions: list[Any]) -> None:
        for writer_id in self._committers.keys() - {self._writer_id}:
            self._committers.pop(writer_id).close()

    def close(self, finished: bool) -> None:
        while self._committers:
            self._committers.popitem()[1].close()
