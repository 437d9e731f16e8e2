"""Asks partition leaders for their end offsets, to distinguish a quiet partition from an unreachable one.

Metadata names a leader even if this client cannot connect to it, and a consumer's cached high watermark never expires.
"""

import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException
from confluent_kafka.admin import OffsetSpec

from tidegate.connectors.kafka.client import OUTAGE_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS, ClientFactory
from tidegate.connectors.kafka.partitions import PartitionDiscoverer, parse_split

_REQUEST_INTERVAL_SECONDS = 0.25
_RESPONSE_TIMEOUT_SECONDS = 2.0  # A leader with a request this old is considered unreachable.


class EndOffset(NamedTuple):
    offset: int  # Includes the messages of open transactions.
    request_time: float


class _Request(NamedTuple):
    time: float
    futures: dict[str, Future[Any]]  # By split.


class EndOffsetPoller:
    """Never blocks. It sends one request at a time to each leader, so an unreachable one does not delay the others."""

    def __init__(self, client_factory: ClientFactory, discoverer: PartitionDiscoverer) -> None:
        self._client_factory, self._discoverer = client_factory, discoverer
        self._requests: dict[int, _Request] = {}  # The latest, by leader.
        self._pending_splits: dict[int, set[str]] = {}  # The splits for the next request, by leader.
        self._end_offsets: dict[str, EndOffset] = {}
        self._first_failure_times: dict[str, float] = {}

    def poll_end_offset(self, split: str) -> EndOffset | None:
        """Return the leader's latest response, or None if it is unreachable. Raise `Outage` if that persists."""
        leader, now = self._discoverer.get_leader(split), time.monotonic()
        self._pending_splits.setdefault(leader, set()).add(split)
        request = self._requests.get(leader)
        if request is None or now - request.time > _REQUEST_INTERVAL_SECONDS:
            if request and not all(future.done() for future in request.futures.values()):
                return None if now - request.time > _RESPONSE_TIMEOUT_SECONDS else self._end_offsets.get(split)
            self._requests[leader] = self._send_request(self._pending_splits.pop(leader), now)
        if request:
            self._collect_responses(request, now)
        return self._end_offsets.get(split)

    def clear_failures(self, split: str) -> None:
        """Call when messages arrive, which shows that the leader is reachable."""
        self._first_failure_times.pop(split, None)

    def _send_request(self, splits: set[str], now: float) -> _Request:
        futures = self._discoverer.admin.list_offsets(
            {parse_split(split): OffsetSpec.latest() for split in splits},  # type: ignore[no-untyped-call]
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        return _Request(now, {f"{key.topic}/{key.partition}": future for key, future in futures.items()})

    def _collect_responses(self, request: _Request, now: float) -> None:
        if not request.futures or not next(iter(request.futures.values())).done():
            return
        for split in [split for split, future in request.futures.items() if future.done()]:
            try:
                if (offset := request.futures.pop(split).result().offset) < 0:
                    raise KafkaException(KafkaError(KafkaError._NO_OFFSET, "the response has no end offset"))
                self._end_offsets[split] = EndOffset(offset, request.time)
                self.clear_failures(split)
            except KafkaException as error:
                self._end_offsets.pop(split, None)
                if now - self._first_failure_times.setdefault(split, now) > OUTAGE_TIMEOUT_SECONDS:
                    cause = self._client_factory.translate_error(error.args[0])
                    raise type(cause)(f"The leader of {split} does not respond. {cause}") from None
