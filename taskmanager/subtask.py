"""One parallel instance of one operator chain.

A barrier is normally aligned: it follows all earlier input. One that is overdue overtakes the input of a keyed step,
and the checkpoint stores what it overtook as in-flight data.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.errors import DataError
from tidegate.runtime.job_graph import Barrier, Step
from tidegate.runtime.operators.source import SourceOperator
from tidegate.runtime.pacing import Pacer
from tidegate.state.segments import Segment, SubtaskState
from tidegate.taskmanager.chained_operator import ChainedOperator, Work, flatten_work
from tidegate.taskmanager.in_flight import WATERMARKS_LABEL, RestoredInFlightData, snapshot_inputs
from tidegate.taskmanager.input_gate import INITIALIZATION_BARRIER, InputGate
from tidegate.taskmanager.record_writer import Element, RecordWriter

type SnapshotCallback = Callable[[Barrier, list[tuple[ChainedOperator, SubtaskState]], float], None]


class Subtask:
    """Runs a chain cooperatively on the worker's thread. A chain with no input gate starts with a source."""

    def __init__(
        self,
        operators: list[ChainedOperator],
        head_step: Step,
        gate: InputGate | None,
        on_snapshot: SnapshotCallback,
        in_flight_data: RestoredInFlightData | None,
    ) -> None:
        self.operators, self.inputs, self.gate = operators, head_step.inputs, gate
        self.head = operators[0]
        self.source = self.head.operator if isinstance(self.head.operator, SourceOperator) else None
        self.writers = [
            t
            for chained in operators
            for targets in chained.targets.values()
            for t in targets
            if isinstance(t, RecordWriter)
        ]
        self.pending_barriers = deque[Barrier]()
        self.blocked_seconds = 0.0
        self.progress_count = 0  # Increments of work that it completed while a barrier was waiting behind them.
        self._output_channels = [channel for writer in self.writers for channel in writer.channels]
        for chained in operators:
            chained.operator.context.is_output_aligned = self._is_output_aligned
        self._on_snapshot = on_snapshot
        self._clock = self.head.operator.context.subtask_context.clock
        self._blocked_since: float | None = None
        self._is_halted = self._channels_initialized = False
        # Polled from the gate, but not processed. A function returns the credit of the batch before it.
        self._input_queue = deque[Element | Callable[[], None]]()
        self._input_pacer: Pacer | None = None  # For in-flight input, whose size the gate does not control.
        self._can_overtake = head_step.stores_in_flight_data and not self.head.operator.context.subtask_context.trace
        self._expected_barrier: Barrier | None = None  # Until its snapshot starts.
        self._alignment_deadline = math.inf  # When the latest barrier is overdue. Reset once it has been sent on.
        self._is_taking_snapshot = False
        self._work: Iterator[None] | None = flatten_work(self._process_input([self.head] if self.source else []))
        if in_flight_data:
            self._restore_in_flight_data(in_flight_data)

    @property
    def _is_barrier_pending(self) -> bool:
        return self._expected_barrier is not None or self._is_taking_snapshot

    def _is_output_aligned(self) -> bool:
        return all(channel.is_aligned for channel in self._output_channels)

    def expect_barrier(self, barrier: Barrier, alignment_deadline: float) -> None:
        """Called when a checkpoint is triggered. A savepoint is always aligned, so that edited jobs can restore it."""
        self._expected_barrier = barrier
        self._alignment_deadline = alignment_deadline if _may_overtake(barrier) else math.inf
        if self.source:
            self.pending_barriers.append(barrier)

    def abort_checkpoint(self, checkpoint: int) -> None:
        if self._expected_barrier and self._expected_barrier.checkpoint <= checkpoint:
            self._expected_barrier, self._alignment_deadline = None, math.inf
        if self.gate:
            self.gate.abort_alignment(checkpoint)

    def run_due_work(self) -> float:
        """Run until the next yield point. Return the time at which more work is due, unless a message arrives first."""
        now = self._clock()
        is_overdue = now >= self._alignment_deadline and self._expedite_barrier()
        blocked = any(channel.backlog or (channel.is_overdrawn and not is_overdue) for channel in self._output_channels)
        self.blocked_seconds += 0 if self._blocked_since is None else now - self._blocked_since
        self._blocked_since = now if blocked else None
        # A source with no split has sent its status by now.
        if not self._channels_initialized and (blocked or not self._work):
            self._channels_initialized = True
            for writer in self.writers:
                writer.send_element(INITIALIZATION_BARRIER)
        if self._is_halted or (blocked and (self._work or not self.pending_barriers)):
            return math.inf
        if self._work is None:
            if (work := self._poll_next_work(now)) is None:
                return min(chained.operator.deadline_ms for chained in self.operators) / 1000
            self._work = flatten_work(work)
        if next(self._work, True):
            self._work = None
        else:
            self.progress_count += self._is_barrier_pending
        return now

    def _poll_next_work(self, now: float) -> Work | None:
        if self.pending_barriers:
            barrier = self.pending_barriers.popleft()
            is_overtaking = self.head.operator.context.is_interrupted
            return self._overtake_input(barrier) if is_overtaking else self._take_snapshot(barrier)
        if self.head.pending_output:
            return self.head.emit_pending_output()
        due_operators = [chained for chained in reversed(self.operators) if chained.operator.deadline_ms <= now * 1000]
        if self._input_queue:
            return self._process_input(due_operators)
        self._input_pacer = None
        elements = self.head.call_operator(self.gate.poll_elements) if self.gate else None
        self._input_queue += elements or ()
        return self._process_input(due_operators) if due_operators or elements is not None else None

    def _process_input(self, due_operators: list[ChainedOperator]) -> Work:
        for chained in due_operators:
            yield from chained.run_and_emit(chained.operator.on_deadline)
        start_seconds, queue, context = self._get_occupied_seconds(), self._input_queue, self.head.operator.context
        while queue and not context.is_interrupted:
            if isinstance(queue[0], Barrier) or (isinstance(queue[0], WatermarkStatus) and queue[0].is_idle):
                # The element stays queued meanwhile, because the buffered input may start a long firing.
                yield from self.head.run_and_emit(self.head.operator.flush_buffers)
                if context.is_interrupted:
                    break
            match element := queue.popleft():
                case Barrier():
                    yield from self._take_snapshot(element)
                case Batch() if self._input_pacer:
                    yield from self._process_increment(element, self._input_pacer)
                    break  # Deadlines may be due.
                case Batch() | WatermarkStatus():
                    yield from self.head.process_element(element)
                    self.progress_count += self._is_barrier_pending
                case return_credit:
                    return_credit()
        if self.gate:
            seconds = self._get_occupied_seconds() - start_seconds
            self.gate.return_credit(seconds, is_output_aligned=self._is_output_aligned())

    def _process_increment(self, batch: Batch, pacer: Pacer) -> Work:
        if len(batch) > pacer.row_limit:
            self._input_queue.appendleft(batch.slice_rows(pacer.row_limit, len(batch)))
            batch = batch.slice_rows(0, pacer.row_limit)
        started = self._clock()
        yield from self.head.process_element(batch)
        yield None
        if len(batch) == pacer.row_limit:
            pacer.record_increment(self._clock() - started)

    def _get_occupied_seconds(self) -> float:
        return self.blocked_seconds + sum(chained.metrics.busy for chained in self.operators)

    def _expedite_barrier(self) -> bool:
        """Move an overdue barrier forward. Return whether the subtask must run even on overdrawn credit."""
        if not self._is_barrier_pending and not any(channel.backlog for channel in self._output_channels):
            self._alignment_deadline = math.inf
            return False
        for channel in (channel for writer in self.writers if writer.allows_overdraft for channel in writer.channels):
            channel.overdraw_credit()
        context, queue = self.head.operator.context, self._input_queue
        if not (self.gate and self._can_overtake and self._expected_barrier) or context.is_interrupted:
            return True
        if self._is_taking_snapshot:  # For an earlier, aborted checkpoint.
            return True
        while not (queue and isinstance(queue[-1], Barrier)):
            queue += self.gate.defer_credit()
            if (elements := self.head.call_operator(self.gate.poll_elements)) is None:
                return False
            queue += elements
            self._input_pacer = self._input_pacer or Pacer()
        if isinstance(barrier := queue[-1], Barrier) and _may_overtake(barrier):
            queue.pop()
            self.pending_barriers.append(barrier)
            context.is_interrupted = True
        return True

    def _overtake_input(self, barrier: Barrier) -> Work:
        """Take a snapshot of the interrupted chain, with the head's unprocessed input and pending output."""
        head, context = self.head, self.head.operator.context
        yield from head.run_and_emit(head.operator.flush_buffers)
        self._input_queue.extendleft(reversed(head.pop_unprocessed_input()))
        context.is_interrupted = False
        batches = [element for element in self._input_queue if isinstance(element, Batch)]
        try:
            segments = snapshot_inputs(batches, context.subtask_context.memory_manager)
        except DataError:  # Records that stay in one worker need not be picklable.
            self._can_overtake = False
            self._input_queue.append(barrier)
            return
        if segments := segments + head.pending_output.snapshot_state():
            segments.append(Segment.from_value(WATERMARKS_LABEL, (head.operator.watermark, head.emitted_watermark)))
            barrier = replace(barrier, purpose="checkpoint")  # It cannot be the final checkpoint.
        yield from self._take_snapshot(barrier, segments)

    def _restore_in_flight_data(self, data: RestoredInFlightData) -> None:
        assert self.gate
        self.gate.watermark = data.input_watermark
        self._input_queue += data.list_inputs(widen=self.head.operator.widens_input_types)
        self._input_pacer = Pacer()
        for batch in data.iter_outputs():
            self.head.pending_output.append_batch(batch)
        self._work = flatten_work(self.head.emit_pending_output())

    def _take_snapshot(self, barrier: Barrier, in_flight_segments: Sequence[Segment] = ()) -> Work:
        if self._expected_barrier and self._expected_barrier.checkpoint <= barrier.checkpoint:
            self._expected_barrier = None
        self._is_taking_snapshot = True
        for chained in self.operators:
            yield from chained.run_and_emit(chained.operator.flush_buffers)
        self.head.operator.context.subtask_context.check_missing_fields()
        for writer in self.writers:
            writer.send_element(barrier)
        started = self._clock()
        states = [
            (s, SubtaskState(s.operator.watermark, s.call_operator(partial(s.operator.snapshot_state, barrier))))
            for s in self.operators
        ]
        if self.gate and in_flight_segments:
            states[0] = (self.head, SubtaskState(self.gate.watermark, [*states[0][1].segments, *in_flight_segments]))
        for chained in self.operators:
            chained.metrics.barrier = barrier.checkpoint
        self._is_taking_snapshot = False
        self._is_halted = barrier.purpose == "stop"  # The savepoint excludes everything after this barrier.
        self._on_snapshot(barrier, states, self._clock() - started)


def _may_overtake(barrier: Barrier) -> bool:
    return barrier.purpose in ("checkpoint", "end")
