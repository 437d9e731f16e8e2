"""The receiving side of channels: barrier alignment, the minimum watermark, and credits."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.errors import Outage
from tidegate.runtime.job_graph import MAIN_OUTPUT, Barrier, Edge
from tidegate.runtime.pacing import Pacer
from tidegate.runtime.time.idleness import StatusMerger
from tidegate.runtime.time.valve import WatermarkCombiner
from tidegate.runtime.wire.batch_codec import decode_batch
from tidegate.runtime.wire.messages import AddCredit, ChannelId
from tidegate.taskmanager.record_writer import CREDITS_PER_CHANNEL, Element

_IN_FLIGHT_SECONDS = 1.0  # The target processing time of the batches queued on all channels of one subtask.
_MAX_BATCH_ROWS = 1 << 19
INITIALIZATION_BARRIER = Barrier(
    0
)  # A no-op that each output channel sends at start-up, so every input has a first element.


@dataclass
class InputChannel:
    channel: ChannelId
    input_index: int
    combiner_index: int  # The index of this input in the watermark combiner.
    queue: deque[Element | list[bytes]] = field(default_factory=deque)
    next_sequence: int = 0
    idle_count: int = 0  # The idle statuses that were dequeued.
    is_blocked: bool = False  # Its barrier has arrived, so later elements are blocked until the snapshot.


class InputGate:
    def __init__(self, edges: dict[ChannelId, Edge], grant_credit: Callable[[AddCredit], None]) -> None:
        self.watermark_combiner = WatermarkCombiner()
        self.inputs = {
            ch: InputChannel(ch, edge.side, self.watermark_combiner.add_input(has_event_time=edge.timed))
            for ch, edge in edges.items()
        }
        self.watermark = MIN_TIME
        self.pending_barrier: Barrier | None = None
        self._last_finished_checkpoint = 0  # Barriers with a checkpoint id up to this one are ignored.
        self._poll_order = deque(self.inputs.values())
        self._grant_credit = grant_credit
        self._has_event_time = any(edge.timed for edge in edges.values())
        self._status_merger = StatusMerger(self.watermark_combiner, list(edges.values()))
        self._status = self._status_merger.get_output_status(MIN_TIME)
        self._is_initialized = False
        self._current_batch: tuple[InputChannel, int] | None = None
        self._pacer = Pacer(max(0.02, _IN_FLIGHT_SECONDS / CREDITS_PER_CHANNEL / len(edges)), _MAX_BATCH_ROWS)

    def enqueue_element(self, channel: ChannelId, sequence: int, element: Element | list[bytes]) -> None:
        input_channel = self.inputs[channel]
        if sequence != input_channel.next_sequence:
            raise Outage(
                f"Sequence gap on the channel from subtask {channel.sender} to subtask {channel.receiver}: "
                f"expected sequence number {input_channel.next_sequence}, received {sequence}."
            )
        input_channel.next_sequence += 1
        input_channel.queue.append(element)

    def abort_alignment(self, checkpoint: int) -> None:
        self._last_finished_checkpoint = max(self._last_finished_checkpoint, checkpoint)
        if self.pending_barrier and self.pending_barrier.checkpoint <= checkpoint:
            self.pending_barrier = None
            for input_channel in self._poll_order:
                input_channel.is_blocked = False

    def poll_elements(self) -> list[Element] | None:
        """Dequeue one message and return its elements, or None if none is available. Then call `return_credit`."""
        if not self._is_initialized and not self._try_initialize():
            return None
        for _ in range(len(self._poll_order)):
            self._poll_order.rotate(-1)
            if (input_channel := self._poll_order[0]).queue and not input_channel.is_blocked:
                return self._process_element(input_channel, input_channel.queue.popleft())
        return None

    def return_credit(self, seconds: float, *, is_output_aligned: bool) -> None:
        """Return the current batch's credit, with a batch size limit derived from its processing time, `seconds`.

        The credit also confirms that the channel bounds the watermark here and, with `is_output_aligned`, downstream.
        """
        if not self._current_batch:
            return
        (input_channel, row_count), self._current_batch = self._current_batch, None
        if row_count:
            self._pacer.record_increment(seconds, row_count)
        is_aligned = is_output_aligned and self.watermark_combiner.is_aligned(
            input_channel.combiner_index, self.watermark
        )
        aligned_idle_count = input_channel.idle_count if is_aligned else 0
        self._grant_credit(AddCredit(input_channel.channel, self._pacer.row_limit, aligned_idle_count))

    def defer_credit(self) -> list[Callable[[], None]]:
        """Instead of `return_credit`: return the function, if any, to call when the current batch is processed."""
        current_batch, self._current_batch = self._current_batch, None
        if not current_batch:
            return []
        return [lambda: self._grant_credit(AddCredit(current_batch[0].channel, self._pacer.row_limit))]

    def _try_initialize(self) -> bool:
        """Return False until every input channel has a queued element.

        Then poll first the channels whose first element has no records. A subtask with no split must never delay the
        watermark, or the first records of each attempt would reach windows and timers that should already have fired.
        """
        self._is_initialized = all(input_channel.queue for input_channel in self._poll_order)
        if self._is_initialized:
            self._poll_order = deque(
                sorted(self._poll_order, key=lambda input_channel: _has_records(input_channel.queue[0]))
            )
            self._poll_order.rotate()
        return self._is_initialized

    def _process_element(self, input_channel: InputChannel, element: Element | list[bytes]) -> list[Element]:
        if isinstance(element, Barrier):
            return self._align_barrier(input_channel, element)
        if isinstance(element, WatermarkStatus):
            input_channel.idle_count += element.is_idle
            watermark = self._status_merger.apply_status(input_channel.combiner_index, element, self.watermark)
            batch = Batch.from_watermark(watermark)
        else:
            batch = decode_batch(element) if isinstance(element, list) else element
            self._current_batch = (input_channel, len(batch))
            batch = replace(
                batch,
                watermark_updates=self.watermark_combiner.apply_updates(
                    input_channel.combiner_index, batch.watermark_updates
                ),
            )
        batch = replace(
            batch,
            watermark_updates=batch.watermark_updates.filter_increasing(self.watermark),
            input_index=input_channel.input_index,
            output_tag=MAIN_OUTPUT,
        )
        self.watermark = batch.watermark_updates.get_final_watermark(self.watermark)
        elements: list[Element] = [batch] if len(batch) or len(batch.watermark_updates.values) else []
        if self._has_event_time and (status := self._status_merger.get_output_status(self.watermark)) != self._status:
            self._status = status
            elements.insert(len(elements) if status.is_idle else 0, status)
        return elements

    def _align_barrier(self, input_channel: InputChannel, barrier: Barrier) -> list[Element]:
        if barrier.checkpoint <= self._last_finished_checkpoint:
            return []
        self.abort_alignment(barrier.checkpoint - 1)  # A newer barrier implies that older checkpoints were aborted.
        self.pending_barrier, input_channel.is_blocked = barrier, True
        if not all(other.is_blocked for other in self._poll_order):
            return []
        self.abort_alignment(barrier.checkpoint)
        return [barrier]


def _has_records(element: Element | list[bytes]) -> bool:
    element = decode_batch(element) if isinstance(element, list) else element
    return isinstance(element, Batch) and len(element) > 0
