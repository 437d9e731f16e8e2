"""Drives a job's subtasks at parallelism 1 in the calling thread, under a manually advanced clock."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.operators.time import TimestampOperator
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.rows import Records, to_rows
from tidegate.runtime.sink import Sink, WriteContext, Writer
from tidegate.runtime.source import Chunk
from tidegate.runtime.splits import SplitState
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.messages import AddCredit, ChannelId, JobSpec
from tidegate.state.manifest import Counters, merge_counters
from tidegate.state.segments import RestoredState, Segment, SubtaskState
from tidegate.taskmanager.chained_operator import ChainedOperator, flatten_work
from tidegate.taskmanager.record_writer import Element
from tidegate.taskmanager.subtask_builder import build_subtasks

_SPLIT_ID = "input"


class ManualSourceOperator(Operator):
    """Replaces a source operator, with one split that reads a queue. A chunk of None ends it."""

    def __init__(self, context: OperatorContext, get_queue: Callable[[], deque[Chunk | None]]) -> None:
        super().__init__(context)
        self._chunks = get_queue()
        self._split = context.splits[_SPLIT_ID] = SplitState(_SPLIT_ID)

    @property
    def deadline_ms(self) -> float:  # type: ignore[override]
        return -math.inf if self._chunks else math.inf

    def on_deadline(self) -> Iterator[Batch]:
        chunk = self._split.chunk = self._chunks.popleft()
        yield Batch.from_watermark(MAX_TIME) if chunk is None else Batch(chunk.records, split_id=_SPLIT_ID)
        self._split.chunk = None

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [Segment.from_value(_SPLIT_ID, (self._split.watermarks, self._split.generator_states))]

    def restore_state(self, saved: RestoredState) -> None:
        self._split.watermarks, self._split.generator_states = next(saved.iter_segments(_SPLIT_ID)).load_value()


@dataclass
class CallbackSink(Sink[Any], Writer):
    """Passes records to `callback`. A deep copy of the plan shares functions, so every copy calls the same one."""

    callback: Callable[[list[Any]], None]

    def open(self, context: WriteContext) -> Writer:
        return self

    def write(self, records: Records) -> None:
        self.callback(list(map(clone_record, to_rows(records))))

    def describe(self) -> str:
        return "output"


class HarnessDriver:
    def __init__(
        self, job: JobSpec, executable: ExecutablePlan, dead_letters: CallbackSink, now: int, directory: Path
    ) -> None:
        self.now = now
        self._job, self._executable, self._dead_letters, self._directory = job, executable, dead_letters, directory
        self._checkpoint_id = 0
        self._state_by_step: dict[str, SubtaskState] = {}
        self._earlier_counters: Counters = {}
        self._start_subtasks()

    @property
    def counters(self) -> Counters:
        return merge_counters(
            [
                self._earlier_counters,
                {chained.name: chained.operator.context.counters for chained in self._chained_operators},
            ]
        )

    def run_until_idle(self) -> None:
        """Run the subtasks until none has work that is due at `now`."""
        while True:
            previous_count = self._delivery_count
            while (
                min([subtask.run_due_work() for subtask in self._subtasks]) <= self._read_clock()
                or previous_count != self._delivery_count
            ):
                previous_count = self._delivery_count
            for chained in self._chained_operators:
                deque(flatten_work(chained.run_and_emit(chained.operator.flush_buffers)), maxlen=0)
            if previous_count == self._delivery_count:
                return

    def advance_clock(self, until: int) -> None:
        """Advance `now` to `until`, stopping at each deadline, because a timer can register an earlier next one."""
        while self.now < until:
            # The deadline of a timestamp operator is only a polling interval.
            deadlines = (
                chained.operator.deadline_ms
                for chained in self._chained_operators
                if not isinstance(chained.operator, TimestampOperator)
            )
            self.now = max(self.now + 1, int(min(until, *deadlines)))
            self.run_until_idle()

    def take_checkpoint(self, *, is_last: bool = False) -> None:
        self._checkpoint_id += 1
        for subtask in self._subtasks:
            if not subtask.gate:
                subtask.pending_barriers.append(
                    Barrier(self._checkpoint_id, self._checkpoint_id - 1, "end" if is_last else "checkpoint")
                )
        self.run_until_idle()
        for chained in self._chained_operators:
            chained.call_operator(lambda: chained.operator.notify_checkpoint_complete(self._checkpoint_id))  # noqa: B023

    def restart_subtasks(self) -> None:
        self.take_checkpoint()
        self._earlier_counters = self.counters
        self.close(finished=False)
        self._start_subtasks()

    def close(self, *, finished: bool) -> None:
        for chained in self._chained_operators:
            chained.call_operator(lambda: chained.operator.close(finished))  # noqa: B023

    def _start_subtasks(self) -> None:
        job, self._delivery_count = self._job, 0
        dead_letter_errors = job.settings.dead_letter_errors
        context = SubtaskContext(
            job.name,
            "test",
            self._checkpoint_id,
            0,
            1,
            self._directory,
            self._read_clock,
            dead_letter_errors,
            batch_size=1,
        )
        executable = copy.deepcopy(self._executable)  # As on a new worker, mutated attributes are reset.
        self._subtasks = build_subtasks(
            *(job.chains, executable.factories, context, self._dead_letters),
            *(self._get_restored_state, self._deliver_element, self._add_credit, self._store_snapshot),
        )
        self._chained_operators = [chained for subtask in self._subtasks for chained in subtask.operators]
        self._output_channels = {
            sender.channel: sender
            for subtask in self._subtasks
            for writer in subtask.writers
            for sender in writer.channels
        }
        self.run_until_idle()

    def _read_clock(self) -> float:
        return (self.now + 0.5) / 1000  # The midpoint of the millisecond, to tolerate rounding errors.

    def _get_restored_state(self, step: str, keyed: bool) -> RestoredState | None:
        return RestoredState([self._state_by_step[step]], 0, 1, rescaled=False) if step in self._state_by_step else None

    def _store_snapshot(
        self, barrier: Barrier, states: list[tuple[ChainedOperator, SubtaskState]], pause_seconds: float
    ) -> None:
        self._state_by_step.update((chained.name, state) for chained, state in states)

    def _deliver_element(self, channel: ChannelId, sequence: int, element: Element) -> None:
        gate = self._subtasks[channel.chain].gate
        assert gate
        gate.enqueue_element(channel, sequence, element)
        self._delivery_count += 1

    def _add_credit(self, credit: AddCredit) -> None:
        self._output_channels[credit.channel].add_credit(credit)
