"""Every step type produces the same results with `state_memory_mb=0` as with `state_memory_mb=512`."""

import operator
import random
from collections import Counter

import polars as pl
import pytest
from semantics.drivers import PartitionedSource

import tidegate as tg
from tidegate.state.memory_manager import MemoryManager

LATE = tg.SideOutput("late")


def generate_events(seed, count=260):
    """The keys include hash collisions: -1 with -2, and 0 with 2**61 - 1."""
    rng, keys = random.Random(seed), [-1, -2, 0, 2**61 - 1, None, *range(1, 12)]
    rows = [(rng.choice(keys), n // 2 - rng.choice([0, 0, 0, 3, 9, 30]), rng.randint(0, 99)) for n in range(count)]
    return pl.DataFrame(rows, dict.fromkeys(["key", "ts", "n"], pl.Int64), orient="row")


class TtlStateFunction(tg.ProcessFunction):
    values = tg.ListState(ttl="15ms", ttl_clock="event")
    by_digit = tg.MapState(ttl="40ms", ttl_clock="event")
    total = tg.ReducingState(operator.add)

    def process_element(self, record, ctx):
        ctx.register_event_time_timer(ctx.timestamp + 15)  # Equal to the value's expiry time.
        ctx.register_event_time_timer(ctx.timestamp // 50 * 50 + 49)  # Registered repeatedly.
        self.values.add(record.n)
        self.by_digit.put(record.n % 10, record.ts)
        self.total.add(record.n)

    def on_timer(self, time, ctx):
        yield ctx.key, time, self.values.get(), sorted(self.by_digit.items()), self.total.get()


class InactivityTimeout(tg.ProcessFunction):
    timer_time = tg.ValueState()

    def process_element(self, record, ctx):
        if self.timer_time.value() is not None:
            ctx.delete_event_time_timer(self.timer_time.value())
        self.timer_time.update(ctx.timestamp + 12)
        ctx.register_event_time_timer(self.timer_time.value())

    def on_timer(self, time, ctx):
        self.timer_time.clear()
        yield ctx.key, time


class EndOfInputTimers(tg.ProcessFunction):
    count = tg.ValueState(0)

    def process_element(self, record, ctx):
        self.count.update(self.count.value() + 1)
        ctx.register_processing_time_timer(2**62 + record.n % 2)

    def on_timer(self, time, ctx):
        ctx.register_processing_time_timer(time + 5)
        yield ctx.key, time, self.count.value()


def list_window_values(key, ctx, records):
    yield key, ctx.window.start, ctx.window.end, sorted(record.n for record in records)


def create_columnar_window_step(assigner, lateness="0s"):
    def build_step(records):
        windows = records.key_by("key").window(assigner).allowed_lateness(lateness).side_output_late_data(LATE)
        results = windows.aggregate(count=tg.Count(), total=tg.Sum("n"), kinds=tg.CountDistinct("n"))
        return results.map(tuple).union(results.get_side_output(LATE).map(tuple))

    return build_step


def create_list_window_step(assigner, lateness="0s"):
    return lambda records: records.key_by("key").window(assigner).allowed_lateness(lateness).process(list_window_values)


def build_window_join(records):
    windows = records.join(records.filter(tg.col("n") > 50)).where("key").equal_to("key").window(tg.Tumbling("40ms"))
    return windows.apply(lambda left, right: (left.key, left.n, right.n))


def build_interval_join(records):
    pairs = records.key_by("key").interval_join(records.key_by("key")).between("1ms", "9ms")
    return pairs.process(lambda left, right, ctx: [(left.key, left.ts, right.ts)])


STEPS = {
    "rolling": lambda records: records.key_by("key").sum("n"),
    "distinct": lambda records: records.key_by("key").distinct(within="20ms"),
    "states with a ttl": lambda records: records.key_by("key").process(TtlStateFunction()),
    "records in order": lambda records: records.key_by("key").process(TtlStateFunction(), in_order=True),
    "deleted timers": lambda records: records.key_by("key").process(InactivityTimeout()),
    "processing timers": lambda records: records.key_by("key").process(EndOfInputTimers()),
    "count windows": lambda records: records.key_by("key").count_window(4, 3).max_by("n"),
    "sliding lists": create_list_window_step(tg.Sliding("30ms", every="10ms")),
    "tumbling lists with lateness": create_list_window_step(tg.Tumbling("20ms"), "10ms"),
    "session lists with lateness": create_list_window_step(tg.Session("7ms"), "3ms"),
    "trigger": lambda records: (
        records.key_by("key")
        .window(tg.Session("9ms"))
        .trigger(tg.ContinuousEventTimeTrigger("5ms"))
        .process(list_window_values)
    ),
    "window join": build_window_join,
    "interval join": build_interval_join,
    "one large columnar window": create_columnar_window_step(tg.Tumbling("1s")),
    "columnar tumbling with lateness": create_columnar_window_step(tg.Tumbling("10ms"), "15ms"),
    "columnar sliding": create_columnar_window_step(tg.Sliding("40ms", every="2ms")),
    "columnar sessions": create_columnar_window_step(tg.Session("7ms")),
    "columnar sessions with lateness": create_columnar_window_step(tg.Session("7ms"), "5ms"),
}


def collect_results(step, seed, memory_mb):
    max_delay = ["4ms", "25ms", None][seed % 3]  # With None, all state is retained until the input ends.
    job = tg.Job(state_memory_mb=memory_mb, batch_size=[7, 30][seed % 2], parallelism=1 + (seed == 5))
    records = job.read(PartitionedSource([generate_events(seed)]), time="ts", time_unit="ms", max_delay=max_delay)
    with_timestamps = STEPS[step](records).process(lambda record, ctx: [repr((ctx.timestamp, record))])
    return Counter(with_timestamps.collect(inline=True))


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled(5)
def test_spilling_changes_no_result(step, seed, small_read_budget, monkeypatch):
    files, create_spill_file = [], MemoryManager.create_spill_file
    monkeypatch.setattr(
        MemoryManager,
        "create_spill_file",
        lambda memory, **options: files.append(memory) or create_spill_file(memory, **options),
    )

    expected = collect_results(step, seed, 512)
    assert expected and not files

    assert collect_results(step, seed, 0) == expected
    assert files
