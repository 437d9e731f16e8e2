"""The state and timers of every kind of step survive `kill -9` of a worker."""

import operator
import os
import random
import signal
from collections import Counter

from semantics.drivers import PartitionedSource, PartitionReader, read_with_event_time

import tidegate as tg
from faults.simulated_jobs import BroadcastSum


class CrashingSource(PartitionedSource):
    """On the first attempt, waits at the midpoint for a checkpoint, reads 30 more records, and kills its worker."""

    def __init__(self, records, marker):
        super().__init__([records])
        self.marker = marker

    def open(self, split, position, context):
        if self.marker.exists():
            self.marker.write_text(f"resumed at {position}")
            return super().open(split, position, context)
        return CrashingReader(self.partitions[0], self.marker)


class CrashingReader(PartitionReader):
    def __init__(self, records, marker):
        super().__init__(records, 0, None)
        self.marker, self.midpoint, self.is_checkpointed = marker, len(records) // 2, False

    def read(self, limit):
        if self.offset >= self.midpoint + 30:
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return (
            tg.Chunk([], waiting=True)
            if self.offset == self.midpoint and not self.is_checkpointed
            else super().read(10)
        )

    def commit(self, position):
        self.is_checkpointed = position == self.midpoint


class RunningTotals(tg.ProcessFunction):
    values = tg.ListState(ttl="30ms", ttl_clock="event")
    total = tg.ReducingState(operator.add)

    def process_element(self, record, ctx):
        self.values.add(record[2])
        self.total.add(record[2])
        ctx.register_event_time_timer(ctx.timestamp + 15)

    def on_timer(self, time, ctx):
        yield ctx.key, time, self.values.get(), self.total.get()


def build_all_step_types(job, source):
    records = read_with_event_time(job, source, "5ms")
    keyed, late = records.key_by(0), tg.SideOutput("late")
    sessions = (
        keyed.window(tg.Session("7ms")).allowed_lateness("5ms").side_output_late_data(late).aggregate(n=tg.Count())
    )
    tumbling = tg.Tumbling("40ms")
    steps = {
        "rolling": keyed.sum(2),
        "distinct": keyed.distinct(within="20ms"),
        "process": keyed.process(RunningTotals(), in_order=True),
        "broadcast": keyed.connect(records.broadcast()).process(BroadcastSum()),
        "count": keyed.count_window(4, 3).max_by(2),
        "sliding": keyed.window(tg.Sliding("30ms", every="10ms")).fold(0, lambda total, record: total + record[2]),
        "sessions": sessions,
        "late": sessions.get_side_output(late),
        "trigger": keyed.window(tumbling).trigger(tg.DeltaTrigger(50, lambda a, b: abs(a[2] - b[2]))).sum(2),
        "top": records.window_all(tumbling).top(2, by=2),
        "join": records.join(records).where(0).equal_to(0).window(tumbling).apply(lambda a, b: (a, b)),
        "interval": keyed.interval_join(keyed).between("1ms", "9ms").process(lambda a, b, ctx: [(a, b)]),
    }
    first, *others = (stream.map(lambda record, name=name: (name, repr(record))) for name, stream in steps.items())
    return first.union(*others), set(steps)


def test_every_step_type_produces_same_results_after_worker_kill(tmp_path):
    rng, marker = random.Random(0), tmp_path / "killed"
    records = [(rng.choice("abcdef"), n - rng.choice([0, 0, 3, 30]), rng.randint(0, 99)) for n in range(400)]
    baseline, names = build_all_step_types(tg.Job(), records)
    expected = Counter(baseline.collect(inline=True))

    results = build_all_step_types(tg.Job(parallelism=2, checkpoint_every="100ms"), CrashingSource(records, marker))[
        0
    ].collect()

    assert marker.read_text() in {f"resumed at {position}" for position in (200, 210, 220, 230)}
    assert {name for name, _ in expected} == names
    assert Counter(results) == expected
