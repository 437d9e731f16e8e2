"""Compiled operators give the interpreted ones' results, in order, with the same timestamps and dead letters."""

import math
import os
import random
from dataclasses import dataclass, replace

import polars as pl
import pytest

import tidegate as tg
from support.random_functions import describe_exactly
from tidegate.planner import join_lowering
from tidegate.runtime.compiled import executor, operator, timers
from tidegate.testing import Harness

SEEDS = range(int(os.environ.get("TIDEGATE_TEST_OPERATOR_SEED_COUNT", "2")))
SIDE, LATE = tg.SideOutput("side"), tg.SideOutput("late")


@dataclass
class Total:
    key: str
    amount: float


def add_inverse(total, row):
    """It raises if the amount is 0 or None."""
    total["count"] += 1
    total["sum"] += 100 // row.amount
    total["last"] = f"{row.key}:{row.amount}"
    return total


def add_unless_third(total, row):
    """It raises in some of a record's windows."""
    return total[0] + 1, total[1] + row.n // (total[0] + row.n - 300)


def describe_window(key, ctx, results):
    ctx.output(SIDE, (key, ctx.window.last))
    if ctx.window.start % 700 == 0:
        raise ValueError(key)
    yield key, ctx.window.start, ctx.current_watermark, results


def describe_with_unsupported_call(key, ctx, results):
    return [(key, ctx.window.end, sorted(results, key=id))]


TOTAL = tg.ReducingState(lambda a, b: a + b)


def track_maximum(row, ctx, maximum=tg.ValueState(), total=TOTAL):
    total.add(row.amount)
    if maximum.value() is None or row.amount > maximum.value()[0]:
        maximum.update([row.amount, row.key])
        yield ctx.key, ctx.timestamp, ctx.current_watermark, maximum.value(), total.get()
    elif row.n % 7 == 0:
        maximum.clear()
        total.clear()
        ctx.output(SIDE, row)


class Timeouts(tg.ProcessFunction):
    deadline = tg.ValueState()

    def process_element(self, row, ctx):
        if row.n % 3 == 0:
            ctx.delete_event_time_timer(self.deadline.value())
        self.deadline.update(ctx.timestamp // 20 * 20 + 40)
        ctx.register_event_time_timer(self.deadline.value())
        return [(ctx.key, row.amount * 2)] if row.n % 5 == 0 else None

    def on_timer(self, time, ctx):
        yield ctx.key, time, ctx.current_watermark, ctx.input_ended, 1 // (time % 620)
        if time % 100 == 0 and not ctx.input_ended:
            ctx.register_event_time_timer(time + (30 if time % 300 else -10))
        self.deadline.clear()


def repeat_words(row):
    for word in f"{row.key} and {row.amount}".split()[0] * (row.n % 3):
        yield Total(word, row.amount + 1)


AMOUNTS = tg.ListState()


def collect_three(row, ctx, amounts=AMOUNTS):
    amounts.add((row.amount, row.key))
    if len(amounts) == 3:
        yield amounts.get(), sum(amount for amount, _ in amounts)
        amounts.update(amounts.get()[1:] if row.n % 3 else [])


class Trace(tg.AggregateFunction):
    """Its result depends on the order of additions and merges."""

    def create_accumulator(self):
        return [0, ""]

    def add(self, row, trace):
        trace[0] = (3 * trace[0] + 100 // row.amount) % 1009
        trace[1] = f"{trace[1][-5:]}{row.n}"
        return trace

    def merge(self, first, second):
        return [(5 * first[0] + second[0]) % 1009, f"{first[1][-3:]}+{second[1][-3:]}"]

    def get_result(self, trace):
        return trace


def describe_pair(left, right, ctx):
    ctx.output(SIDE, (ctx.key, ctx.left_timestamp))
    left.n += right.n
    for _ in range(right.n % 3):
        yield left.n, 100 // right.amount, ctx.right_timestamp, ctx.timestamp


def split_by_parity(rows):
    rows = rows.select(tg.col("key").cast(pl.String), tg.col("amount").cast(pl.Float64), tg.col("n").cast(pl.Int64))
    return rows.filter(tg.col("n") % 2 == 0), rows.filter(tg.col("n") % 2 == 1)


def join_interval(left, right):
    return left.key_by("key").interval_join(right.key_by("key")).between("-50ms", "30ms").process(describe_pair)


def join_windows(left, right):
    windows = left.join(right).where("key").equal_to("key").window(tg.Tumbling("100ms"))
    return windows.apply(lambda left, right: Total(left.key, left.n / right.amount))


def fold_window(rows, assigner, *arguments):
    return rows.key_by("key").window(assigner).side_output_late_data(LATE).fold(*arguments)


PIPELINES = {
    "stateless": lambda rows: (
        rows.filter(lambda row: row.amount != 3).flat_map(repeat_words).map(lambda t: [t.key, 1 / t.amount])
    ),
    "process without key": lambda rows: rows.process(
        lambda row, ctx: ctx.output(SIDE, row.n) or [(ctx.timestamp, -row.amount)]
    ),
    "rolling reduce": lambda rows: (
        rows.map(lambda row: Total(row.key, row.amount))
        .key_by(lambda total: total.key)
        .reduce(lambda a, b: replace(a, amount=a.amount + b.amount))
    ),
    "rolling sum": lambda rows: rows.key_by(lambda row: (row.key, row.n % 2)).sum("amount"),
    "rolling max_by": lambda rows: rows.map(lambda row: (row.key, row.amount)).key_by(0).max_by(1),
    "nested fields": lambda rows: (
        rows.map(lambda row: {"user.id": row.key, "cart": {"sum": Total(row.key, row.amount)} if row.n % 9 else None})
        .key_by("user.id")
        .max_by("cart.sum.amount")
    ),
    "keyed state": lambda rows: rows.key_by("key").process(track_maximum),
    "timers": lambda rows: rows.key_by("key").process(Timeouts()),
    "tumbling": lambda rows: fold_window(
        rows, tg.Tumbling("100ms"), {"count": 0, "sum": 0}, add_inverse, describe_window
    ),
    "sliding": lambda rows: fold_window(
        rows, tg.Sliding("90ms", every="20ms"), (0, 0), add_unless_third, describe_window
    ),
    "gaps": lambda rows: fold_window(
        rows, tg.Sliding("30ms", every="50ms"), (0, 0), add_unless_third, describe_with_unsupported_call
    ),
    "window min": lambda rows: (
        rows.map(lambda row: {"key": row.key, "v": row.amount}).key_by("key").window(tg.Tumbling("50ms")).min("v")
    ),
    "built-in aggregates": lambda rows: (
        rows.map(lambda row: Total(row.key, row.amount))
        .key_by("key")
        .window(tg.Tumbling("50ms"))
        .aggregate(n=tg.Count(), values=tg.Count("amount"), mean=tg.Mean("amount"), top=tg.Max(lambda t: t.amount))
    ),
    "conditional aggregates": lambda rows: (
        rows.map(lambda row: {"key": row.key, "amount": row.amount, "is_odd": row.n % 2 == 1})
        .key_by("key")
        .window(tg.Tumbling("50ms"))
        .aggregate(
            odd_count=tg.Sum("is_odd"),
            odd_ratio=tg.Mean("is_odd"),
            odd_amount=tg.Sum("amount", where="is_odd"),
            large_count=tg.Count(where=lambda record: record["amount"] > 4),
        )
    ),
    "count window": lambda rows: rows.key_by("key").count_window(4).fold({"count": 0, "sum": 0}, add_inverse),
    "sliding count window": lambda rows: (
        rows.key_by("key")
        .count_window(5, 2)
        .aggregate(Trace(), lambda key, ctx, results: [(key, ctx.revision, results)])
    ),
    "sliding count sum": lambda rows: rows.key_by("key").count_window(2, 3).sum("amount"),
    "sessions": lambda rows: (
        rows.key_by("key").window(tg.Session("16ms")).side_output_late_data(LATE).aggregate(Trace(), describe_window)
    ),
    "built-in aggregates in sessions": lambda rows: (
        rows.map(lambda row: Total(row.key, row.amount))
        .key_by("key")
        .window(tg.Session("20ms"))
        .aggregate(n=tg.Count(), total=tg.Sum("amount"))
    ),
    "interval join": lambda rows: join_interval(*split_by_parity(rows)),
    "window join": lambda rows: join_windows(*split_by_parity(rows)),
    "list state": lambda rows: rows.key_by("key").process(collect_three),
}


def generate_batches(seed):
    """Rare amounts raise or overflow, and the amounts become floats in mid-stream."""
    choose, batches, n = random.Random(seed), [], 0
    for index in range(16):
        rare_amounts = [0.0, -0.0, None, math.nan, math.inf] if index > 11 else [0, -1, None, 2**62]
        batches.append([])
        for _ in range(choose.choice([1, 19, 59])):
            n += 1
            amount = choose.randint(1, 9) / 2 if index > 11 else choose.randint(1, 9)
            batches[-1].append(
                {
                    "key": choose.choice(["a", "b", "é", "dd", "e", *[None] * (index > 5)]),
                    "amount": choose.choice(rare_amounts) if choose.random() < 0.03 else amount,
                    "n": n,
                    "time": 1_700_000_000_000 + 4 * n - choose.choice([0, 5, 20] * 8 + [70, 200]),
                }
            )
    return batches


def run_pipeline(name, seed, is_compiled):
    harness, choose = Harness(now=1_700_000_000_000, on_error="dead_letters"), random.Random(seed)
    harness._job._allows_compilation = is_compiled
    rows = harness.input(time=lambda row: row.time, max_delay="30ms", table=True)
    results = PIPELINES[name](rows).name("results")
    streams = [results]
    if name in ("process without key", "keyed state", "tumbling", "sliding", "gaps", "sessions", "interval join"):
        streams += [results.get_side_output(SIDE)] + [results.get_side_output(LATE)] * (name[0] in "tsg")
    # A kernel cannot emit `print`, so CPython observes the timestamps.
    outputs = [harness.output(stream.process(lambda x, ctx: [(x, ctx.timestamp, print)][:1])) for stream in streams]
    for batch in generate_batches(seed):
        rows.send(*batch)
        if choose.random() < 0.2 and seed % 2:
            harness.restart()
        elif choose.random() < 0.4:
            harness._driver.take_checkpoint()
    harness.end()
    counters = {
        (step, name): count for step, counts in harness._driver.counters.items() for name, count in counts.items()
    }
    records = [[describe_exactly(result[:2]) for result in output.take()] for output in outputs]
    if seed % 2 or "sessions" in name:  # A restore or a merge does not preserve the order of timers with one time.
        records = [sorted(map(repr, results)) for results in records]
    dead_letters = sorted(repr((letter["step"], letter["reason"], letter["record"])) for letter in harness.dead_letters)
    return records, dead_letters, {key: count for key, count in counters.items() if count}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.sampled(2)
def test_compiled_pipeline_matches_interpreted(name, seed, monkeypatch):
    monkeypatch.setattr(operator, "WARM_UP_RECORD_COUNT", 1)
    monkeypatch.setattr(operator, "_MIN_PROFITABLE_RUN", 0)
    monkeypatch.setattr(operator, "_RECORDS_PER_MOVED_KEY", 0)
    monkeypatch.setattr(operator, "_MIN_RETRY_RECORD_COUNT", 20)
    monkeypatch.setattr(executor, "_MIN_STATELESS_BATCH_SIZE", 1)
    monkeypatch.setattr(timers, "_MIN_SORTED_HEAP_SIZE", 8)
    monkeypatch.setattr(join_lowering, "_has_table_inputs", lambda node: True)  # A harness's input has no schema.

    records, dead_letters, counters = run_pipeline(name, seed, is_compiled=True)

    compiled_counts = {key[0]: counters.pop(key) for key in list(counters) if key[1] == "compiled"}
    assert (records, dead_letters, counters) == run_pipeline(name, seed, is_compiled=False)
    assert len(records[0]) > 20
    assert compiled_counts["results"] > (40 if "join" in name else 100), compiled_counts
