"""Reads one partition, and tracks its position."""

import math
import time
from contextlib import suppress
from typing import Any

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, Message

from tidegate.connectors.kafka.client import ClientFactory
from tidegate.connectors.kafka.decoding import MessageDecoder
from tidegate.connectors.kafka.end_offsets import EndOffsetPoller
from tidegate.connectors.kafka.fetcher import DATA_LOSS_HINT, Fetcher, PartitionQueue
from tidegate.connectors.kafka.partitions import OffsetBounds, PartitionDiscoverer, find_bounds, parse_split
from tidegate.connectors.kafka.settings import KafkaSourceConfig
from tidegate.runtime.errors import DataError, Outage
from tidegate.runtime.source import Chunk, ReadContext, Reader

type Position = dict[str, Any]

# Brokers expire a group's offset some time after its last commit, so an unchanged one is committed again.
_RECOMMIT_INTERVAL_SECONDS = 30.0


class SharedReaderContext:
    """The objects that all readers of one source share on a worker."""

    def __init__(self, config: KafkaSourceConfig) -> None:
        self.config = config
        self.client_factory = ClientFactory(config.settings, f"read {', '.join(config.topics)}")
        self.discoverer = PartitionDiscoverer(self.client_factory, config.topics)
        self.end_offset_poller = EndOffsetPoller(self.client_factory, self.discoverer)
        self.decoder = MessageDecoder(
            config.format, config.types, config.metadata, config.topics, config.key_format, config.adds_absent_column
        )
        self._fetchers: dict[str, Fetcher] = {}

    def open_reader(self, split: str, position: Position | None, context: ReadContext) -> PartitionReader:
        topic = parse_split(split).topic
        topic_id = self.discoverer.get_topic_id(topic)
        if topic not in self._fetchers or self._fetchers[topic].closed:
            self._fetchers[topic] = Fetcher(self.client_factory, self.config.group)
        fetcher = self._fetchers[topic]
        if position is None:
            start, end = self._get_or_create_bounds(fetcher.consumer, context).get(split, (OFFSET_BEGINNING, 0))
            position = {"offset": start, "first": start, "end": end or 0, "time_range": self._get_time_range()}
        elif _is_recreated(position.get("topic_id"), topic_id):
            self.check_reset_allowed(topic)
            with self.client_factory.translate_errors():
                start, end = find_bounds(fetcher.consumer, [split], "earliest", is_bounded=True)[split]
            position = position | {"offset": start, "first": start, "end": end}
        self.decoder.setup(context, position)
        position = position | {"topic_id": topic_id or position.get("topic_id")}
        return PartitionReader(self, fetcher, split, position, context)

    def check_reset_allowed(self, topic: str) -> None:
        if self.client_factory.settings.get("auto.offset.reset") not in ("earliest", "smallest", "beginning"):
            raise DataError(
                f"The Kafka topic {topic} has been deleted and created again, or servers= names another cluster, so "
                f"the job's offsets do not apply to it. Unread messages of the old topic are lost. {DATA_LOSS_HINT}"
            )

    def _get_time_range(self) -> tuple[int | None, int | None] | None:
        """Return the timestamps that a bounded read keeps, with an exclusive end, or None to keep all."""
        start, end = (spec if isinstance(spec, int) else None for spec in (self.config.start, self.config.end))
        return (start, end) if self.config.is_bounded and (start, end) != (None, None) else None

    def _get_or_create_bounds(self, consumer: Consumer, context: ReadContext) -> dict[str, OffsetBounds]:
        """Return the run's offset bounds, as stored by the first worker or attempt that resolved them.

        Otherwise "latest" would advance on a crash before the first checkpoint, and skip the start of a new partition.
        A lookup table has no position, and is current as of each attempt.
        """
        name = f"bounds-{context.attempt}.json" if context.lookup_columns else "bounds.json"
        with suppress(FileNotFoundError):
            return msgspec.json.decode(context.storage.read_bytes(name), type=dict[str, OffsetBounds])
        with self.client_factory.translate_errors():
            splits = self.discoverer.list_splits()
            bounds = find_bounds(consumer, splits, self.config.start, is_bounded=self.config.is_bounded)
        context.storage.put_if_absent(name, msgspec.json.encode(bounds))
        return self._get_or_create_bounds(consumer, context)


class PartitionReader(Reader):
    def __init__(
        self, shared: SharedReaderContext, fetcher: Fetcher, split: str, position: Position, context: ReadContext
    ) -> None:
        self._shared, self._fetcher, self._split, self._context = shared, fetcher, split, context
        self._topic, self._topic_id = parse_split(split).topic, position["topic_id"]
        self._time_range = position.get("time_range") if shared.config.is_bounded else None
        end_offset = position["end"] if shared.config.is_bounded else None
        self._queue = PartitionQueue(split, position["offset"], position["first"], end_offset)
        self._last_message_time = self._report_time = -math.inf
        self._reported_offset = -1
        fetcher.add_queue(self._queue)

    def read(self, limit: int) -> Chunk | None:
        if (messages := self.read_messages(limit)) is None:
            return None
        if messages:
            return self._shared.decoder.decode_messages(messages, self._context.columns)
        records = self._shared.decoder.empty_records
        if (caught_up_time := self.poll_caught_up_time()) is None:
            return Chunk(records, waiting=True)
        return Chunk(records, unconfirmed_seconds=time.monotonic() - caught_up_time)

    def read_messages(self, limit: int) -> list[Message] | None:
        """Return at most `limit` messages, or None at the end offset."""
        if _is_recreated(self._topic_id, self._shared.discoverer.get_topic_id(self._topic)):
            self._shared.check_reset_allowed(self._topic)
            raise Outage(f"The Kafka topic {self._topic} was recreated. The job restarts at its beginning.")
        queue = self._queue
        self._fetcher.fill_queue(queue, limit)
        if not queue.messages:
            return None if queue.is_fully_fetched else []
        self._last_message_time = time.monotonic()
        self._shared.end_offset_poller.clear_failures(self._split)
        messages = queue.pop_messages(limit)
        self._fetcher.apply_flow_control(queue)
        if self._time_range is None:
            return messages
        start, end = self._time_range
        start, end = -math.inf if start is None else start, math.inf if end is None else end
        return [message for message in messages if start <= message.timestamp()[1] < end]

    def poll_caught_up_time(self) -> float | None:
        """Return when the leader last confirmed that it has no more messages, or None. Raise if it is unreachable."""
        end = self._shared.end_offset_poller.poll_end_offset(self._split)
        if end and end.request_time > self._last_message_time and end.offset <= self._queue.next_offset:
            return end.request_time
        return None

    def position(self) -> Position:
        return {
            "offset": self._queue.next_offset,
            "first": self._queue.first_offset,
            "end": self._queue.end_offset,
            "time_range": self._time_range,
            "topic_id": self._topic_id,
            **self._shared.decoder.snapshot_position(),
        }

    def commit(self, position: Position) -> None:
        offset, now = position["offset"], time.monotonic()
        is_due = offset != self._reported_offset or now - self._report_time > _RECOMMIT_INTERVAL_SECONDS
        if self._shared.config.group and offset >= 0 and is_due:
            self._reported_offset, self._report_time = offset, now
            with self._shared.client_factory.translate_errors():
                self._fetcher.consumer.commit(offsets=[parse_split(self._split, offset)], asynchronous=True)

    def close(self) -> None:
        self._fetcher.remove_queue(self._queue)


def _is_recreated(saved_topic_id: str | None, topic_id: str | None) -> bool:
    return None not in (saved_topic_id, topic_id) and saved_topic_id != topic_id
