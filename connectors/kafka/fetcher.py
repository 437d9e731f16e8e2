"""A worker has one consumer per topic, and dispatches the fetched messages to a queue per partition."""

import logging
from bisect import bisect_left
from itertools import compress, count, groupby
from operator import is_not_none

from confluent_kafka import Consumer, KafkaError, Message

from tidegate.connectors.kafka.client import ClientFactory, close_client
from tidegate.connectors.kafka.partitions import parse_split
from tidegate.runtime.errors import DataError

DATA_LOSS_HINT = 'To continue without them, resume with settings={"auto.offset.reset": "earliest"}.'

_TOPIC_QUEUE_BYTES = 64 << 20  # Divided among a topic's queues, each of which gets at least `_MIN_QUEUE_BYTES`.
_MIN_QUEUE_BYTES = 1 << 20
_MESSAGE_OVERHEAD_BYTES = 250  # The estimated size of a message, excluding its value.
_MESSAGES_PER_POLL = 2000  # Few enough to stay in the CPU cache while they are dispatched.
_MAX_POLLS_PER_READ = 25
_CONSUMER_DEFAULTS = {
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "queued.max.messages.kbytes": 16_384,
    "queued.min.messages": 50_000,
    # A partition's share of a response must fit in its queue. The broker still returns a larger record batch.
    "max.partition.fetch.bytes": 256 << 10,
    "fetch.queue.backoff.ms": 2,
    "fetch.wait.max.ms": 100,
}

log = logging.getLogger(__name__)


class PartitionQueue:
    """The fetched but unread messages of one partition, up to `end_offset`."""

    def __init__(self, split: str, offset: int, first_offset: int, end_offset: int | None) -> None:
        self.split, self.first_offset, self.end_offset = split, first_offset, end_offset
        self.fetch_offset = offset  # The offset after the queue. Negative until the broker resolves it.
        self.messages: list[Message] = []
        self.size_bytes = 0  # An estimate, because a popped message counts as one of average size.

    @property
    def is_fully_fetched(self) -> bool:
        return self.end_offset is not None and max(self.fetch_offset, 0) >= self.end_offset

    @property
    def next_offset(self) -> int:
        offset = _get_offset(self.messages[0]) if self.messages else self.fetch_offset
        return offset if self.end_offset is None else min(offset, self.end_offset)

    def append_messages(self, messages: list[Message]) -> None:
        if self.first_offset < 0:
            self.first_offset = _get_offset(messages[0])
        self.fetch_offset = _get_offset(messages[-1]) + 1
        if self.end_offset is not None and self.fetch_offset > self.end_offset:
            del messages[bisect_left(messages, self.end_offset, key=_get_offset) :]
        self.messages += messages
        self.size_bytes += sum(map(len, messages)) + _MESSAGE_OVERHEAD_BYTES * len(messages)

    def pop_messages(self, limit: int) -> list[Message]:
        messages, self.messages = self.messages[:limit], self.messages[limit:]
        self.size_bytes -= self.size_bytes * len(messages) // max(len(messages) + len(self.messages), 1)
        return messages


class Fetcher:
    """Fills the queues of one topic. A partition whose queue is full is not fetched, so memory is bounded."""

    def __init__(self, client_factory: ClientFactory, group: str | None) -> None:
        self._client_factory, self._group = client_factory, group
        self.consumer = client_factory.create_client(
            Consumer,
            _CONSUMER_DEFAULTS | {"on_commit": _warn_if_not_reported},
            group_id=group or "tidegate",  # librdkafka requires a group id even if no offset is committed.
            enable_auto_commit=False,
            enable_auto_offset_store=False,
            enable_partition_eof=True,
        )
        self.closed = False
        self._queues: dict[int | None, PartitionQueue] = {}
        self._fetching: set[PartitionQueue] = set()

    def add_queue(self, queue: PartitionQueue) -> None:
        self._queues[parse_split(queue.split).partition] = queue
        self.apply_flow_control(queue)

    def remove_queue(self, queue: PartitionQueue) -> None:
        if self._queues.pop(parse_split(queue.split).partition, None) and not self._queues:
            self.closed = True
            close_client(self.consumer)
        elif not self.closed:
            self._stop_fetching(queue)

    def fill_queue(self, queue: PartitionQueue, limit: int) -> None:
        """Move prefetched messages to their queues, until `queue` has `limit` of them.

        Stopping a partition discards its prefetched messages, so another queue overflows only if `queue` is empty.
        """
        for _ in range(_MAX_POLLS_PER_READ):
            if len(queue.messages) >= limit or queue not in self._fetching:
                return
            if queue.messages and any(other.size_bytes > self._capacity_bytes // 2 for other in self._fetching):
                return
            if not self._poll_messages():
                return

    @property
    def _capacity_bytes(self) -> int:
        return max(_TOPIC_QUEUE_BYTES // len(self._queues), _MIN_QUEUE_BYTES)

    def _poll_messages(self) -> bool:
        """Return whether more messages are likely to be available."""
        with self._client_factory.translate_errors():
            messages = self.consumer.consume(_MESSAGES_PER_POLL, 0)
        start = 0
        for event_index in compress(count(), map(is_not_none, map(Message.error, messages))):
            self._dispatch_messages(messages[start:event_index])
            self._handle_error_event(messages[event_index])
            start = event_index + 1
        self._dispatch_messages(messages[start:] if start else messages)
        return len(messages) == _MESSAGES_PER_POLL

    def apply_flow_control(self, queue: PartitionQueue) -> None:
        if queue.size_bytes > self._capacity_bytes or queue.is_fully_fetched:
            self._stop_fetching(queue)
        elif queue.size_bytes < self._capacity_bytes // 2 and queue not in self._fetching:
            self._fetching.add(queue)
            with self._client_factory.translate_errors():
                self.consumer.incremental_assign([parse_split(queue.split, queue.fetch_offset)])

    def _dispatch_messages(self, messages: list[Message]) -> None:
        for partition, partition_messages in groupby(messages, Message.partition):
            if (queue := self._queues.get(partition)) in self._fetching:
                queue.append_messages(list(partition_messages))
                self.apply_flow_control(queue)

    def _stop_fetching(self, queue: PartitionQueue) -> None:
        if queue in self._fetching:
            self._fetching.remove(queue)
            with self._client_factory.translate_errors():
                self.consumer.incremental_unassign([parse_split(queue.split)])

    def _handle_error_event(self, event: Message) -> None:
        error, queue = event.error(), self._queues.get(event.partition())
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:
            if queue in self._fetching:  # This also skips transaction markers.
                queue.fetch_offset = max(queue.fetch_offset, _get_offset(event))
                self.apply_flow_control(queue)
        elif queue and error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION):
            if queue.fetch_offset < 0:  # Retention deleted the offset before the first fetch, so nothing was skipped.
                self._stop_fetching(queue)
                self.apply_flow_control(queue)
                return
            raise DataError(
                f"Kafka does not have offset {queue.fetch_offset} of {queue.split}: {error.str()}. "
                f"Retention has deleted messages before they were read, or the topic was recreated. {DATA_LOSS_HINT}"
            )
        # librdkafka looks up the group's coordinator even if the group is never used.
        elif self._group or error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise self._client_factory.translate_error(error)


def _get_offset(message: Message) -> int:
    return message.offset() or 0


def _warn_if_not_reported(error: KafkaError | None, offsets: object) -> None:
    if error:  # The checkpoint contains the offsets, so no data is lost.
        log.warning("Offsets were not reported to the Kafka consumer group: %s", error.str())
