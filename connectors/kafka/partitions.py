"""Discovers partitions, and resolves a run's start and end offsets in each."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

from tidegate.connectors.kafka.client import (
    OUTAGE_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    ClientFactory,
    call_with_timeout,
    has_controller,
)
from tidegate.runtime.errors import DataError, Outage

type OffsetSpec = (
    str | int | Mapping[int, int] | None
)  # A keyword, a timestamp in milliseconds, or offsets by partition.
type OffsetBounds = tuple[int, int | None]  # The first offset, and the one after the last.

_POLL_INTERVAL_SECONDS = 2.0

log = logging.getLogger(__name__)


def parse_split(split: str, offset: int = OFFSET_BEGINNING) -> TopicPartition:
    topic, _, partition = split.rpartition("/")
    return TopicPartition(topic, int(partition), offset)


class PartitionDiscoverer:
    """Lists the partitions of `topics` as splits such as "bids/0". Only the first metadata request blocks."""

    def __init__(self, client_factory: ClientFactory, topics: Sequence[str]) -> None:
        self._client_factory, self._topics = client_factory, topics
        self.admin = client_factory.create_client(AdminClient, {"allow.auto.create.topics": False})
        self._has_controller = False
        self._leaders = self._fetch_leaders()
        self._topic_ids: dict[str, str | None] = {}
        self._error: Exception | None = None
        self._is_polling = False
        self._last_request_time = self._last_response_time = time.monotonic()

    def list_splits(self) -> list[str]:
        self._refresh_if_due()
        return list(self._leaders)

    def get_leader(self, split: str) -> int:
        """Return the broker id of the partition's leader, or -1 if it has none."""
        self._refresh_if_due()
        return self._leaders.get(split, -1)

    def get_topic_id(self, topic: str) -> str | None:
        """Return the id, which changes if `topic` is recreated. It is None if unknown, as before Kafka 2.8."""
        if not self._topic_ids:
            self._topic_ids = self._fetch_topic_ids()
        self._refresh_if_due()
        return self._topic_ids.get(topic)

    def _refresh_if_due(self) -> None:
        if self._error and self._last_request_time - self._last_response_time > OUTAGE_TIMEOUT_SECONDS:
            raise self._error
        if not self._is_polling and time.monotonic() - self._last_request_time > _POLL_INTERVAL_SECONDS:
            self._is_polling, self._last_request_time = True, time.monotonic()
            threading.Thread(target=self._poll_metadata, name="kafka partitions", daemon=True).start()

    def _poll_metadata(self) -> None:
        try:
            self._leaders = dict.fromkeys(self._leaders, -1) | self._fetch_leaders()
            self._topic_ids = self._fetch_topic_ids()
            self._error, self._last_response_time = None, time.monotonic()
        except (Outage, DataError) as error:
            self._error = error
        finally:
            self._is_polling = False

    def _fetch_leaders(self) -> dict[str, int]:
        leaders: dict[str, int] = {}
        self.admin.poll(0)
        for topic in self._topics:
            with self._client_factory.translate_errors(self.admin):
                metadata = self.admin.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS)
                topic_metadata, self._has_controller = metadata.topics[topic], has_controller(metadata)
                if topic_metadata.error:
                    raise KafkaException(topic_metadata.error)
            leaders |= {f"{topic}/{n}": topic_metadata.partitions[n].leader for n in sorted(topic_metadata.partitions)}
        return leaders

    def _fetch_topic_ids(self) -> dict[str, str | None]:
        if not self._has_controller:
            return self._topic_ids
        topics = TopicCollection(list(self._topics))
        with self._client_factory.translate_errors(self.admin):
            futures = self.admin.describe_topics(topics, request_timeout=REQUEST_TIMEOUT_SECONDS)
            ids = {topic: future.result().topic_id for topic, future in futures.items()}
        return {topic: str(uuid) if uuid and uuid.get_most_significant_bits() else None for topic, uuid in ids.items()}


def find_bounds(
    consumer: Consumer, splits: Sequence[str], start: OffsetSpec, *, is_bounded: bool
) -> dict[str, OffsetBounds]:
    """A bounded read ends at the latest offset even if `end` is a time, because timestamps need not increase."""
    starts = _resolve_offsets(consumer, splits, start)
    ends = _resolve_offsets(consumer, splits, "latest") if is_bounded else {}
    return {split: (starts[split], ends.get(split)) for split in splits}


def _resolve_offsets(consumer: Consumer, splits: Sequence[str], offset_spec: OffsetSpec) -> dict[str, int]:
    if isinstance(offset_spec, Mapping):
        if unknown := sorted(offset_spec.keys() - {parse_split(split).partition for split in splits}):
            raise DataError(f"start names the partitions {unknown}, but there are only {', '.join(splits)}.")
        return {split: offset_spec.get(parse_split(split).partition, OFFSET_BEGINNING) for split in splits}
    if offset_spec == "earliest":
        return dict.fromkeys(splits, OFFSET_BEGINNING)
    if offset_spec == "committed":
        committed = _extract_offsets(call_with_timeout(consumer, consumer.committed, list(map(parse_split, splits))))
        if missing := [split for split in splits if split not in committed]:
            log.warning(
                "The consumer group has no offset for %s, so reading starts at the earliest. An offset expires "
                "offsets.retention.minutes after its last commit.",
                ", ".join(missing),
            )
        return dict.fromkeys(splits, OFFSET_BEGINNING) | committed
    latest = _find_offsets_at(consumer, splits, OFFSET_END)
    return latest | _find_offsets_at(consumer, splits, offset_spec) if isinstance(offset_spec, int) else latest


def _find_offsets_at(consumer: Consumer, splits: Sequence[str], timestamp: int) -> dict[str, int]:
    requests = [parse_split(split, timestamp) for split in splits]
    return _extract_offsets(call_with_timeout(consumer, consumer.offsets_for_times, requests))


def _extract_offsets(responses: Iterable[TopicPartition]) -> dict[str, int]:
    offsets = {}
    for response in responses:
        if response.error:
            raise KafkaException(response.error)
        if response.offset >= 0:
            offsets[f"{response.topic}/{response.partition}"] = response.offset
    return offsets
