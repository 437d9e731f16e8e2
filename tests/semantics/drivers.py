"""Test drivers for jobs and single operators."""

import random
from pathlib import Path

import tidegate as tg
from tidegate.planner.lowering import choose_operator
from tidegate.runtime.batch import Batch, WatermarkUpdates, to_int_array
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.job_graph import Barrier
from tidegate.state.segments import RestoredState, SubtaskState


def read_with_event_time(job, records, max_delay="0s", **options):
    """Read records whose second field is their time in milliseconds."""
    return job.read(records, time=1, time_unit="ms", max_delay=max_delay, **options)


def collect_inline(stream):
    return stream.collect(inline=True)


def add_timestamps(stream):
    return stream.process(lambda record, ctx: [(ctx.timestamp, record)])


class PartitionedSource(tg.Source):
    """One split per list or frame in `partitions`. With `seed`, chunks have random sizes, including zero."""

    def __init__(self, partitions, seed=None):
        self.partitions, self.seed = partitions, seed
        self.tabular = not isinstance(partitions[0], list)

    def splits(self):
        return [str(n) for n in range(len(self.partitions))]

    def open(self, split, position, context):
        return PartitionReader(
            self.partitions[int(split)], position or 0, self.seed and random.Random(f"{self.seed}{split}")
        )


class PartitionReader(tg.Reader):
    def __init__(self, records, offset, rng):
        self.records, self.offset, self.rng = records, offset, rng

    def read(self, limit):
        if self.offset == len(self.records):
            return None
        records = self.records[self.offset : self.offset + (self.rng.randint(0, 12) if self.rng else limit)]
        self.offset += len(records)
        return tg.Chunk(records, waiting=True)

    def position(self):
        return self.offset


class OperatorDriver:
    """Drives one subtask of the last operator of `stream` with a manual clock. A record's key is its first field."""

    def __init__(self, stream):
        self.factory, self.now = choose_operator(stream._edges[0].node).build_factory(), 0
        self.operator = self._create_operator()

    def _create_operator(self, restored_state=None):
        subtask_context = SubtaskContext("job", "run", 0, 0, 1, Path(), lambda: (self.now + 0.5) / 1000)
        operator = self.factory(OperatorContext("step", subtask_context, lambda letters: None))
        if restored_state:
            operator.watermark = restored_state.subtask_states[0].watermark
            operator.restore_state(restored_state)
        operator.open()
        return operator

    def restart_operator(self):
        subtask_state = SubtaskState(self.operator.watermark, self.operator.snapshot_state(Barrier(1)))
        self.operator = self._create_operator(RestoredState([subtask_state], 0, 1, rescaled=False))

    def process_to_batches(self, records, watermark=None, *, input_index=0, has_event_time=True):
        watermark_updates = (
            WatermarkUpdates(to_int_array(), to_int_array())
            if watermark is None
            else WatermarkUpdates.from_single_update(len(records), watermark)
        )
        timestamps = to_int_array([record[1] for record in records]) if has_event_time else None
        return self.operator.process_batch(
            Batch(
                records, timestamps, None, watermark_updates, [record[0] for record in records], input_index=input_index
            )
        )

    def process_records(self, *arguments, **options):
        return [record for batch in self.process_to_batches(*arguments, **options) for record in batch.to_rows()]

    def advance_clock(self, now):
        self.now = now
        is_due = self.operator.deadline_ms <= now
        return [record for batch in (self.operator.on_deadline() if is_due else ()) for record in batch.to_rows()]

    @property
    def is_empty(self):
        inner = getattr(self.operator, "_inner", self.operator)
        return not inner.state.state_by_key and not any(queue._entries for queue in inner.timers)
