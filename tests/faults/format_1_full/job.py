"""The job behind `stored/job/`: file connectors, and the operator state that `../format_1` lacks.

Later releases must restore it unchanged. Paths are relative to the working directory. Within a key, timestamps are
distinct and records come from one split, so no result depends on how splits interleave.
"""

import json
import operator
from dataclasses import dataclass, make_dataclass
from datetime import date

import polars as pl

import tidegate as tg

CENTURY = "36500d"  # In processing time, such a window fires only at the end of the input.


def to_json_value(value):
    if isinstance(value, tg.Row | dict):
        return {name: to_json_value(item) for name, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return value.isoformat() if isinstance(value, date) else value


def list_values(key, window, rows):
    yield key, window.start, window.end, sorted(row["value"] for row in rows)


def list_values_without_bounds(key, window, rows):
    yield key, sorted(row["value"] for row in rows)


def emit_bounds(key, window, rows):
    yield key, window.start, window.end


def emit_result(key, ctx, results):
    yield key, ctx.window.start, *results


def get_value_distance(first, second):
    return abs(first.value - second.value)


def add_values(first, second):
    return {"value": first["value"] + second["value"]}


def append_value(values, row):
    return [*values, row.value]


@dataclass
class Range:
    low: int
    high: int


class ValueRange(tg.AggregateFunction):
    def create_accumulator(self):
        return Range(1000, 0)

    def add(self, row, accumulator):
        return self.merge(accumulator, Range(row.value, row.value))

    def merge(self, first, second):
        return Range(min(first.low, second.low), max(first.high, second.high))

    def get_result(self, accumulator):
        return accumulator.low, accumulator.high


class EveryFifthRecord(tg.WatermarkGenerator):
    def __init__(self):
        self.record_count = 0
        self.counter = tg.Counter("generated_watermarks")
        self.gauge = tg.Gauge("generator_records")

    def on_event(self, record, timestamp):
        self.record_count += 1
        self.gauge.set(self.record_count)
        if self.record_count % 5:
            return None
        self.counter.inc()
        return timestamp + 1500  # The next record is late, so the output depends on `record_count`.


class CountFirings:
    firing_count = tg.ValueState(0, per="window")
    previous_window = tg.ValueState()

    def __call__(self, key, ctx, rows):
        self.firing_count.update(self.firing_count.value() + 1)
        previous = self.previous_window.value()
        self.previous_window.update(ctx.window)
        yield key, self.firing_count.value(), previous and (previous.start, previous.end), len(list(rows))


class ExpiringHistory(tg.ProcessFunction):
    """Reads its state only for records, so it does not depend on expiry at the end of the input."""

    latest = tg.ValueState(ttl=CENTURY)
    history = tg.ListState(ttl=CENTURY)
    by_parity = tg.MapState(ttl=CENTURY)

    def process_element(self, row, ctx):
        yield row.id, self.latest.value(), sum(self.history.get()), sorted(self.by_parity.items())
        self.latest.update(row.value)
        self.history.add(row.value)
        self.by_parity.put(row.value % 2, row.id)


class LatestOfEach(tg.CoProcessFunction):
    left = tg.MapState()
    right = tg.MapState()

    def process_element1(self, row, ctx):
        self.left.put(row.id, row.value)
        ctx.register_event_time_timer(2**62)

    def process_element2(self, row, ctx):
        self.right.put(row.id, row.value)

    def on_timer(self, time, ctx):
        yield ctx.key, sorted(self.left.items()), sorted(self.right.items())


def create_pairing_function():
    # This class cannot be imported, so the stored state refers to it by its registered name.
    unpaired_class = make_dataclass("Unpaired", ["value"], module="generated_classes")

    class PairRecords(tg.ProcessFunction):
        unpaired = tg.ValueState()
        pair_count = tg.Counter("pairs")

        def process_element(self, row, ctx):
            if (first := self.unpaired.value()) is None:
                self.unpaired.update(unpaired_class(row.value))
            else:
                self.unpaired.clear()
                self.pair_count.inc()
                yield ctx.key, first.value, row.value

    return PairRecords()


def define_general_windows(events):
    keyed = events.key_by("key")

    def create_window():
        return keyed.window(tg.Tumbling("25s"))

    def create_counted_window():
        return create_window().trigger(tg.CountTrigger(3))

    aggregates = {
        "count": tg.Count(),
        **{
            kind.__name__: kind("value")
            for kind in (tg.Sum, tg.Min, tg.Max, tg.Mean, tg.CountDistinct, tg.First, tg.Last)
        },
        "median": tg.Quantile("value", 0.5),
    }
    return {
        "reduce": create_window().reduce(add_values, emit_result),
        "fold": create_window().fold([], append_value),
        "top": create_window().top(2, by="value"),
        "sum": create_window().sum("value"),
        "min": create_window().min("value"),
        "max": create_window().max("value"),
        "min_by": create_window().min_by("value"),
        "max_by": create_window().max_by("value", first=False),
        "aggregate function": keyed.window(tg.Sliding("30s", "15s", offset="5s")).aggregate(ValueRange()),
        "built-in aggregates": create_counted_window().aggregate(**aggregates),
        "dynamic gap": keyed.window(tg.Session(lambda row: "9s" if row.id % 7 else "1s")).apply(list_values),
        # The records in an early firing depend on when the watermark arrives, so only its bounds are emitted.
        "continuous trigger": create_window().trigger(tg.ContinuousEventTimeTrigger("10s")).apply(emit_bounds),
        "delta trigger": create_window().trigger(tg.DeltaTrigger(45, get_value_distance)).apply(list_values),
        "purging trigger": create_window().trigger(tg.PurgingTrigger(tg.CountTrigger(2))).apply(list_values),
        "time evictor": create_counted_window().evictor(tg.TimeEvictor("10s")).apply(list_values),
        "delta evictor": create_window().evictor(tg.DeltaEvictor(40, get_value_distance)).apply(list_values),
        "window state": create_counted_window().process(CountFirings()),
        "sliding count": keyed.count_window(5, 3).sum("value"),
        "window_all": events.window_all(tg.Tumbling("25s")).aggregate(total=tg.Sum("value")),
        "processing time": keyed.window(tg.Tumbling(CENTURY, clock="processing")).apply(list_values_without_bounds),
        "processing-time session": keyed.window(tg.Session(CENTURY, clock="processing")).sum("value"),
        "continuous processing-time trigger": keyed.window(tg.Tumbling(CENTURY, clock="processing"))
        .trigger(tg.ContinuousProcessingTimeTrigger(CENTURY))
        .apply(list_values_without_bounds),
    }


def define_keyed_functions(events):
    even, odd = (events.filter(tg.col("id") % 2 == remainder) for remainder in (0, 1))
    return {
        "ttl": events.key_by("key").process(ExpiringHistory()),
        "deletions": events.key_by(tg.col("id") % 45).process(create_pairing_function()),
        "rolling reduce": events.key_by(lambda row: (row.key, row.id % 2)).reduce(add_values),
        "distinct": events.key_by(tg.col("value") % 10).distinct(),
        "join": even.join(odd)
        .where("key")
        .equal_to("key")
        .window(tg.Tumbling("12s"))
        .apply(lambda left, right: (left.id, right.id)),
        "co_group": even.co_group(odd)
        .where("key")
        .equal_to("key")
        .window(tg.Tumbling("25s"))
        .apply(lambda left, right: [(sorted(row.id for row in left), sorted(row.id for row in right))]),
        "interval join": even.key_by("key")
        .interval_join(odd.key_by("key"))
        .between("-4s", "4s")
        .process(lambda left, right, ctx: [(left.id, right.id)]),
        "co-process": even.connect(odd).key_by("key", "key").process(LatestOfEach()),
    }


def define_late_windows(job):
    """The second file is ahead of the first in event time, so its late records are buffered until the first is too."""
    rows = job.read(tg.CsvSource("input/disordered"), time="time", time_unit="ms", max_delay="1s")

    def create_window(stream, assigner):
        return stream.key_by("key").window(assigner).allowed_lateness("12s")

    row_objects, dictionaries = rows.map(lambda row: row), rows.map(dict)
    return {
        "late tumbling": create_window(rows, tg.Tumbling("5s")).aggregate(total=tg.Sum("value"), last=tg.Last("id")),
        "late session": create_window(rows, tg.Session("2500ms")).aggregate(total=tg.Sum("value")),
        "late rows": create_window(row_objects, tg.Tumbling("5s")).drop_late_data().apply(list_values),
        "late objects": create_window(dictionaries, tg.Session("2500ms")).drop_late_data().apply(list_values),
        "late co_group": rows.co_group(rows)
        .where("key")
        .equal_to("key")
        .window(tg.Session("2500ms"))
        .drop_late_data()
        .apply(lambda left, right: [(sorted(row.id for row in left), sorted(row.id for row in right))]),
    }


def define_typed_windows(table):
    """Cover each representation of time, and each type of key on both window operators."""

    def sum_values(stream, key, assigner):
        return stream.key_by(*key).window(assigner).aggregate(total=tg.Sum("value"))

    results = {}
    for unit in ("s", "us", "ns"):
        timed = table.assign_time(unit, time_unit=unit, max_delay="0s")
        results[f"time in {unit}"] = sum_values(timed, ["flag"], tg.Tumbling("7h", offset="1h"))
    naive, zoned = (table.assign_time(column, max_delay="0s") for column in ("naive", "utc"))
    results["naive time"] = sum_values(naive, ["flag"], tg.Tumbling("7h"))
    results["time zone"] = sum_values(zoned, ["flag"], tg.Tumbling("1d", tz="Europe/Berlin"))
    for key in (["integer"], ["float"], ["date"], ["instant"], ["nullable"], ["integer", "flag"]):
        results[f"columnar key {key}"] = sum_values(zoned, key, tg.Tumbling("1d"))
        results[f"general key {key}"] = zoned.key_by(*key).window(tg.Tumbling("1d")).apply(list_values)
    return results


def create_job():
    # On a busy machine, the adaptive batch size would stay at 1, as each record passes through so many steps.
    job = tg.Job("job", parallelism=2, on_error="dead_letters", batch_size=100)
    source = job.read(tg.CsvSource("input/events.csv"))
    events = source.assign_time("time", time_unit="ms", max_delay="2s")
    delayed = source.assign_time("time", time_unit="ms", max_delay="30s")
    generated = source.assign_time("time", time_unit="ms", watermarks=EveryFifthRecord())
    # The checkpoint follows the first record of this file, whose timestamp is then still unconfirmed.
    unconfirmed = job.read(tg.JsonSource("input/unconfirmed.jsonl"), time="time", time_unit="ms", max_delay="0s")
    table = job.read(tg.ParquetSource("input/table.parquet"))
    objects = job.read(tg.JsonSource("input/objects.jsonl.gz", types={"stated": pl.String}))
    european = job.read(tg.CsvSource("input/european.csv", separator=";", decimal=",", encoding="cp1252"))

    results = {
        **define_general_windows(events),
        **define_keyed_functions(events),
        **define_late_windows(job),
        **define_typed_windows(table),
        "long delay": delayed.key_by("key").window(tg.Tumbling("5s")).aggregate(total=tg.Sum("value")),
        "generator": generated.key_by("key").process(lambda row, ctx: [row.id], in_order=True),
        "unconfirmed": unconfirmed.window_all(tg.Tumbling("5s")).aggregate(count=tg.Count()),
        "standard input": job.read(tg.TextSource("-")),
        "ended file": job.read(tg.TextSource("input/short.txt")),
        "list": job.read([1, 2, 3]).key_by(lambda number: number % 2).reduce(operator.add),
        "data frame": job.read(pl.DataFrame({"id": [1, 2, 3]})),
    }
    first, *others = (
        stream.map(lambda record, name=name: json.dumps([name, to_json_value(record)]))
        for name, stream in results.items()
    )
    first.union(*others).write(tg.TextSink("output/results", roll_every="1h"))
    objects.select("id", "long", "float", "flag", "name", "stated").write(
        tg.JsonSink("output/json", partition_by="flag", compression="gzip", roll_every="1h")
    )
    european.select("id", "price", "flag", "name").write(tg.CsvSink("output/csv", roll_every="0s"))
    table.select("id", "value", "float").write(tg.ParquetSink("output/parquet", roll_every="1h"))
    return job


if __name__ == "__main__":
    create_job().run()
