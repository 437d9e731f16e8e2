"""Small jobs that cover every state type, and a sink that enforces the commit protocol."""

import functools
import itertools
import operator
import random
from collections import Counter
from dataclasses import dataclass, field

import polars as pl

import tidegate as tg

RECORD_COUNT = 48
LATE = tg.SideOutput("late")


class PartitionedSource(tg.Source):
    """One split per list or frame. `empty_read_count` empty reads follow each chunk, so that checkpoints can run."""

    def __init__(self, partitions, empty_read_count=0):
        self.partitions, self.empty_read_count, self.tabular = (
            partitions,
            empty_read_count,
            isinstance(partitions[0], pl.DataFrame),
        )

    def __deepcopy__(self, _):
        return self

    def splits(self):
        return [str(number) for number in range(len(self.partitions))]

    def open(self, split, position, context):
        return PartitionReader(
            self.partitions[int(split)], position or 0, itertools.cycle([True] + [False] * self.empty_read_count)
        )


@dataclass
class PartitionReader(tg.Reader):
    records: object
    offset: int
    readiness: object

    def read(self, limit):
        if not next(self.readiness):
            return tg.Chunk([], waiting=True)
        records = self.records[self.offset : self.offset + limit]
        self.offset += len(records)
        return tg.Chunk(records) if len(records) else None

    def position(self):
        return self.offset


@dataclass
class Database:
    visible: Counter = field(default_factory=Counter)
    staged: dict = field(default_factory=dict)
    committed_ids: set = field(default_factory=set)


class StrictSink(tg.Sink):
    """Discards staged data and commit records as early as the sink protocol allows."""

    database = Database()  # Replaced by each run.

    def open(self, context):
        return StrictWriter(self.database, context)


class StrictWriter(tg.Writer):
    def __init__(self, database, context):
        self.database, self.context, self.records = database, context, []

    def write(self, records):
        self.records += map(repr, tg.to_rows(records))

    def prepare(self, checkpoint, close):
        if not self.records:
            return None
        transaction = self.context.attempt, self.context.subtask, checkpoint
        self.database.staged[transaction], self.records = self.records, []
        return transaction

    def commit(self, transaction):
        self.context.clock()  # A clock read is a fault injection point.
        if transaction in self.database.staged:
            self.database.visible.update(self.database.staged.pop(transaction))
            self.database.committed_ids.add(transaction)
        elif transaction not in self.database.committed_ids:
            raise tg.DataError(f"Transaction {transaction} is neither staged nor committed.")

    def recovered(self, transactions):
        self.database.staged = {t: rows for t, rows in self.database.staged.items() if t[0] >= self.context.attempt}

    def close(self, finished):
        if finished:
            self.database.committed_ids.clear()


class AllStateTypesFunction(tg.ProcessFunction):
    last = tg.ValueState()
    recent = tg.ListState(ttl="30ms", ttl_clock="event")
    by_digit = tg.MapState()
    total = tg.ReducingState(operator.add)

    def process_element(self, record, ctx):
        if self.last.value() is not None and record[2] % 3 == 0:
            ctx.delete_event_time_timer(self.last.value())
        self.last.update(ctx.timestamp + 15)
        self.recent.add(record[2])
        self.by_digit.put(record[2] % 4, record[2])
        self.total.add(record[2])
        ctx.register_event_time_timer(ctx.timestamp + 15)

    def on_timer(self, time, ctx):
        yield ctx.key, time, self.recent.get(), sorted(self.by_digit.items()), self.total.get()
        if time % 5 == 0:
            for state in self.recent, self.by_digit, self.total, self.last:
                state.clear()


class BufferUntilTimer(tg.ProcessFunction):
    """Buffers each record until a processing-time timer fires or the input ends."""

    buffer = tg.ListState()

    def process_element(self, record, ctx):
        self.buffer.add(record)
        ctx.register_processing_time_timer(ctx.current_processing_time + 60)
        ctx.register_event_time_timer(2**63 - 1)

    def on_timer(self, time, ctx):
        yield from self.buffer.get()
        self.buffer.clear()


class BroadcastSum(tg.BroadcastProcessFunction):
    total = tg.ReducingState(operator.add, per="broadcast")

    def process_broadcast_element(self, record, ctx):
        self.total.add(record[2])

    def process_element(self, record, ctx):
        ctx.register_event_time_timer(2**63 - 1)

    def on_timer(self, time, ctx):
        yield ctx.key, self.total.get()


class LargeStateFunction(tg.ProcessFunction):
    """Has enough state that checkpoints are incremental and refer to the files of earlier checkpoints."""

    values = tg.ListState()

    def process_element(self, record, ctx):
        self.values.add(bytes([record[2]]) * 8000)
        ctx.register_event_time_timer(2**63 - 1)

    def on_timer(self, time, ctx):
        yield ctx.key, sorted(value[0] for value in self.values.get())


def _create_source(splits, table=False):
    rng = random.Random(splits)
    rows = [
        (rng.choice("abcdefg"), n - rng.choice([0] * 8 + [3, 3, 8, 25]), rng.randint(0, 99))
        for n in range(RECORD_COUNT)
    ]
    partitions = [rows[number::splits] for number in range(splits)]
    partitions = (
        [pl.DataFrame(partition, ["key", "at", "value"], orient="row") for partition in partitions]
        if table
        else partitions
    )
    return PartitionedSource(partitions, empty_read_count=2 * splits)


def _read_rows(job, splits=1):
    """`splits` is 1 for steps whose output depends on the arrival order across splits."""
    return job.read(_create_source(splits), time=1, time_unit="ms", max_delay="5ms")


def _read_keyed_table(job):
    return job.read(_create_source(3, table=True), time="at", time_unit="ms", max_delay="5ms").key_by("key")


def _sum_with_late_records(windows):
    results = windows.allowed_lateness("5ms").side_output_late_data(LATE).fold(0, lambda total, row: total + row[2])
    return results.union(results.get_side_output(LATE))


def _build_two_stage_job(job):
    counts = _read_rows(job, 3).key_by(0).window(tg.Tumbling("10ms")).sum(2).map(lambda row: (row[2] % 3, row[2]))
    return counts.key_by(0).window(tg.Tumbling("30ms")).fold(0, lambda total, row: total + row[1])


def _build_window_join(job):
    rows = _read_rows(job, 2)
    return rows.join(rows).where(0).equal_to(0).window(tg.Tumbling("15ms")).apply(lambda a, b: (a, b))


def _build_interval_join(job):
    keyed = _read_rows(job).key_by(0)
    return keyed.interval_join(keyed).between("1ms", "9ms").process(lambda a, b, ctx: [(a, b)])


def _build_broadcast_job(job):
    rows = _read_rows(job, 2)
    return rows.key_by(0).connect(rows.broadcast()).process(BroadcastSum())


JOBS = {
    "stateless": lambda job: _read_rows(job, 3).rebalance().map(lambda row: 100 // (row[2] % 20)),  # With dead letters.
    "rolling": lambda job: _read_rows(job).key_by(0).sum(2),
    "distinct": lambda job: _read_rows(job).key_by(0).distinct(within="20ms"),
    "count window": lambda job: _read_rows(job).key_by(0).count_window(4, 3).max_by(2),
    "process": lambda job: _read_rows(job).key_by(0).process(AllStateTypesFunction(), in_order=True),
    "processing timers": lambda job: _read_rows(job, 3).key_by(0).process(BufferUntilTimer()),
    "large state": lambda job: _read_rows(job, 2).key_by(2).process(LargeStateFunction()),
    "broadcast": _build_broadcast_job,
    "tumbling columns": lambda job: (
        _read_keyed_table(job).window(tg.Tumbling("20ms")).aggregate(n=tg.Count(), s=tg.Sum("value"))
    ),
    "sliding columns": lambda job: (
        _read_keyed_table(job).window(tg.Sliding("30ms", every="10ms")).aggregate(m=tg.Max("value"))
    ),
    "session columns": lambda job: _read_keyed_table(job).window(tg.Session("7ms")).aggregate(n=tg.Count()),
    "sliding rows": lambda job: _sum_with_late_records(
        _read_rows(job).key_by(0).window(tg.Sliding("30ms", every="10ms"))
    ),
    "session rows": lambda job: (
        _read_rows(job, 2).key_by(0).window(tg.Session("7ms")).apply(lambda k, w, r: [sorted(r)])
    ),
    "trigger": lambda job: (
        _read_rows(job)
        .key_by(0)
        .window(tg.Tumbling("40ms"))
        .trigger(tg.CountTrigger(2))
        .evictor(tg.CountEvictor(3))
        .sum(2)
    ),
    "two stages": _build_two_stage_job,
    "join": _build_window_join,
    "interval join": _build_interval_join,
}


@functools.cache
def compile_job(name, output_directory=None):
    """Return the spec and plan of job `name`. It writes to `output_directory` if given, and else to StrictSink."""
    job = tg.Job(
        "simulated",
        checkpoint_every="10ms",
        checkpoint_timeout="500ms",
        on_error="dead_letters",
        batch_size=6,
    )
    stream = JOBS[name](job)
    if output_directory:
        stream.map(repr).write(tg.TextSink(output_directory, roll_every="100ms"))
    else:
        stream.write(StrictSink())
    return job._build_job_spec()
