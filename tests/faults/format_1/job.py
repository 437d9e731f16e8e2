"""The job behind `savepoint/`, with every kind of state. Neither may change: later releases must restore it as it is.

With any argument, the job fails at the checkpoint halfway through its input. `../write_format_1_fixtures.py` converted
that checkpoint. `tidegate savepoint` would have waited for the sink to commit, and so left no pending transaction.
"""

import operator
import sys
from dataclasses import dataclass

import polars as pl

import tidegate as tg

HALF, FOLDER = 50, sys.argv[1:]


class Readings(tg.Source):
    """Each key is in one split, so its records keep their order. They come in bursts, and a little out of order."""

    tabular = True

    def splits(self):
        return ["north", "south"]

    def open(self, split, position, context):
        return ReadingsReader(split, position or 0)


@dataclass
class ReadingsReader(tg.Reader):
    split: str
    done: int

    def read(self, limit):
        numbers = range(self.done, min(self.done + limit, HALF if FOLDER else 2 * HALF))
        if not numbers:
            return tg.Chunk([], waiting=True) if FOLDER else None
        self.done = numbers.stop
        rows = [(f"{self.split} {n % 4}", n + n // 20 * 20 - n % 3 * 2, n * 37 % 101) for n in numbers]
        return tg.Chunk(pl.DataFrame(rows, ["key", "at", "value"], orient="row"))

    def position(self):
        return self.done

    def commit(self, position):
        if FOLDER and position == HALF:
            raise tg.DataError("Halfway.")


class Report(tg.Sink, tg.Writer):
    """Prints at the end. Until then, all its lines are in a pending transaction."""

    def open(self, context):
        self.lines = []
        return self

    def write(self, records):
        self.lines += records

    def prepare(self, checkpoint, close):
        return self.lines if close else None

    def in_progress(self):
        return self.lines

    def commit(self, transaction):
        for line in transaction:
            print(line)


@dataclass
class Span:
    low: int
    high: int


class Spread(tg.AggregateFunction):
    def create_accumulator(self):
        return Span(100, 0)

    def add(self, value, span):
        return Span(min(span.low, value), max(span.high, value))

    def merge(self, a, b):
        return Span(min(a.low, b.low), max(a.high, b.high))

    def get_result(self, span):
        return span.high - span.low


class Everything(tg.ProcessFunction):
    first = tg.ValueState()
    recent = tg.ListState(ttl="60ms", ttl_clock="event")
    by_digit = tg.MapState()
    total = tg.ReducingState(operator.add)
    spread = tg.AggregatingState(Spread())

    def process_element(self, row, ctx):
        if self.first.value() is None:
            self.first.update(row.value)
            ctx.register_processing_time_timer(2**60)  # It fires at the end of the input.
        self.by_digit.put(row.value % 10, row.at)
        for state in self.recent, self.total, self.spread:
            state.add(row.value)
        ctx.register_event_time_timer(ctx.timestamp // 50 * 50 + 50)

    def on_timer(self, time, ctx):
        if ctx.time_domain == "processing":
            yield ctx.key, self.first.value()
        else:
            yield ctx.key, time, self.recent.get(), sorted(self.by_digit.items()), self.total.get(), self.spread.get()


class Total(tg.BroadcastProcessFunction):
    total = tg.ReducingState(operator.add, per="broadcast")

    def process_broadcast_element(self, row, ctx):
        self.total.add(row.value)

    def process_element(self, row, ctx):
        ctx.register_event_time_timer(2**63 - 1)

    def on_timer(self, time, ctx):
        yield ctx.key, self.total.get()


def values(key, window, rows):
    yield key, sorted(row.value for row in rows)


job = tg.Job("format 1", parallelism=2)
rows = job.read(Readings(), time="at", time_unit="ms", max_delay="5ms")
keyed = rows.key_by("key")
figures = {
    "count": tg.Count(),
    **{kind.__name__: kind("value") for kind in (tg.Sum, tg.Min, tg.Max, tg.Mean, tg.CountDistinct, tg.First, tg.Last)},
    "median": tg.Quantile("value", 0.5),
}
steps = {
    "tumbling": keyed.window(tg.Tumbling("50ms")).aggregate(**figures),
    "sliding": keyed.window(tg.Sliding("60ms", every="20ms")).aggregate(**figures),
    "sessions": keyed.window(tg.Session("12ms")).aggregate(**figures),
    "general sessions": keyed.window(tg.Session("12ms")).apply(values),
    "trigger": keyed.window(tg.Tumbling("150ms")).trigger(tg.CountTrigger(5)).evictor(tg.CountEvictor(7)).apply(values),
    "count window": keyed.count_window(7).sum("value"),
    "rolling": keyed.max("value"),
    "distinct": keyed.distinct(within="45ms"),
    "interval join": keyed.interval_join(keyed).between("1ms", "6ms").process(lambda a, b, ctx: [(a.key, a.at, b.at)]),
    "process": keyed.process(Everything(), in_order=True),
    "broadcast": keyed.connect(rows.broadcast()).process(Total()),
}
first, *others = (each.name(name).map(lambda row, name=name: f"{name}: {row}") for name, each in steps.items())
first.union(*others).write(Report())

if __name__ == "__main__":
    job.run()
