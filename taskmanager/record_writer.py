"""The sending side of channels: routing, credits and sequence numbers."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.job_graph import Barrier, Routing
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.wire.messages import AddCredit, ChannelId
from tidegate.state.key_groups import assign_key_groups, compute_key_groups

type Element = Batch | Barrier | WatermarkStatus
type Transmit = Callable[[ChannelId, int, Element], None]

CREDITS_PER_CHANNEL = (
    6  # Batches in flight per channel. The receiver sizes them by processing time, which bounds barrier latency.
)
_MAX_OVERDRAWN_CREDITS = 32


class OutputChannel:
    """One outgoing channel. Elements queue in `backlog` while it has no credit, which blocks the subtask."""

    def __init__(self, channel: ChannelId, transmit: Transmit) -> None:
        self.channel = channel
        self.backlog = deque[Element]()
        self._transmit = transmit
        self._sequence = 0
        self._credits = CREDITS_PER_CHANNEL
        self._max_batch_rows = 1
        self._idle_count = self._aligned_idle_count = 0

    @property
    def is_aligned(self) -> bool:
        """Whether no downstream watermark can pass this channel's. After idleness, only the receiver can tell."""
        return self._aligned_idle_count == self._idle_count

    def send_element(self, element: Element) -> None:
        self._idle_count += isinstance(element, WatermarkStatus) and element.is_idle
        if not isinstance(element, Batch) or len(element) or len(element.watermark_updates.values):
            self.backlog.append(element)
            self._drain_backlog()

    def add_credit(self, credit: AddCredit) -> None:
        self._credits, self._max_batch_rows = self._credits + 1, credit.max_rows
        self._aligned_idle_count = max(self._aligned_idle_count, credit.aligned_idle_count)
        self._drain_backlog()

    @property
    def is_overdrawn(self) -> bool:
        return self._credits < 0

    def overdraw_credit(self) -> None:
        """Send the backlog without credit, for an overdue barrier. The receiver must be able to store it in flight."""
        while self.backlog and self._credits > -_MAX_OVERDRAWN_CREDITS:
            self._transmit_element(self.backlog.popleft())
        self._drain_backlog()

    def _drain_backlog(self) -> None:
        while self.backlog and (self._credits > 0 or not isinstance(self.backlog[0], Batch)):
            element = self.backlog.popleft()
            if isinstance(element, Batch) and len(element) > self._max_batch_rows * 3 // 2:
                self.backlog.appendleft(element.slice_rows(self._max_batch_rows, len(element)))
                element = element.slice_rows(0, self._max_batch_rows)
            self._transmit_element(element)

    def _transmit_element(self, element: Element) -> None:
        self._credits -= isinstance(element, Batch)
        self._transmit(self.channel, self._sequence, element)
        self._sequence += 1


class RecordWriter:
    """Writes one edge to another chain, with one output channel per downstream subtask."""

    def __init__(self, routing: Routing, channels: list[OutputChannel], *, allows_overdraft: bool) -> None:
        self.channels, self.allows_overdraft = channels, allows_overdraft
        self._routing = routing
        self._round_robin_index = 0

    def send_element(self, element: Element) -> None:
        partitions = self._partition_batch(element) if isinstance(element, Batch) and len(element) else None
        for channel in self.channels:
            channel.send_element(next(partitions) if partitions else element)

    def _partition_batch(self, batch: Batch) -> Iterator[Batch]:
        """Yield one partition of `batch` per channel. Each has the watermark updates, even if it has no records."""
        channel_count = len(self.channels)
        if self._routing == "broadcast":
            yield from (copy_mutable_records(batch) for _ in self.channels)
        elif channel_count == 1:
            if self._routing == "hash" and batch.keys is not None:
                compute_key_groups(batch.keys[:4])  # An unsupported key type must fail at parallelism 1 too.
            yield batch
        elif self._routing == "hash":
            assert batch.keys is not None
            targets = assign_key_groups(compute_key_groups(batch.keys), channel_count)
            yield from (batch.filter_rows(targets == target) for target in range(channel_count))
        else:
            first, self._round_robin_index = (
                self._round_robin_index,
                (self._round_robin_index + len(batch)) % channel_count,
            )
            yield from (
                batch.take_rows(np.arange((target - first) % channel_count, len(batch), channel_count))
                for target in range(channel_count)
            )


def copy_mutable_records(batch: Batch) -> Batch:
    """Copy the Python records of `batch`, so that a function that mutates them does not affect another branch."""
    return replace(batch, records=list(map(clone_record, batch.records))) if isinstance(batch.records, list) else batch
