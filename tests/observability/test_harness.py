import asyncio
import random
from datetime import UTC, datetime

import pytest

import tidegate as tg
from tidegate.testing import Harness


def aggregate_totals(bids):
    return bids.key_by("item").window(tg.Tumbling("10s")).aggregate(total=tg.Sum("price"))


def make_bid(ts, price, item="a"):
    return {"item": item, "ts": ts, "price": price}


@pytest.mark.parametrize("table", [False, True])
def test_a_window_fires_at_its_watermark_and_a_late_record_is_a_dead_letter(table):
    harness = Harness()
    bids = harness.input(time="ts", table=table)
    output = harness.output(aggregate_totals(bids))

    bids.send(make_bid(1000, 5), make_bid(12_000, 1), make_bid(2000, 7))
    bids.watermark(9998)
    assert output.take() == []
    harness.restart()
    bids.watermark(9999)
    assert [dict(row) for row in output.take()] == [{"item": "a", "window_start": 0, "window_end": 10_000, "total": 12}]

    bids.send(make_bid(3000, 100))
    assert [(letter["reason"], letter["record"]) for letter in harness.dead_letters] == [("late", make_bid(3000, 100))]
    harness.end()
    assert [row.total for row in output.take()] == [1]
    with pytest.raises(tg.TidegateError, match="has ended"):
        bids.send(make_bid(1, 1))


def test_max_delay_generates_watermarks_across_restart():
    harness = Harness()
    bids = harness.input(time="ts", max_delay="2s")
    output = harness.output(aggregate_totals(bids))
    bids.send(make_bid(1000, 5), make_bid(11_999, 1))
    harness.restart()
    assert output.take() == []
    bids.send(make_bid(12_000, 1))
    assert [row.total for row in output.take()] == [5]
    with pytest.raises(tg.PlanError, match="manual watermarks"):
        bids.watermark(1)


def test_times_may_be_datetimes():
    harness = Harness()
    bids = harness.input(time="ts")
    output = harness.output(aggregate_totals(bids))
    bids.send(make_bid(datetime(2026, 1, 1, 0, 0, 3, tzinfo=UTC), 5))
    bids.watermark(datetime(2026, 1, 1, 0, 0, 10))
    assert [row.window_start for row in output.take()] == [datetime(2026, 1, 1, tzinfo=UTC)]


class Heartbeat(tg.ProcessFunction):
    def process_element(self, record, ctx):
        ctx.register_processing_time_timer(ctx.current_processing_time + 1000)

    def on_timer(self, time, ctx):
        yield time, ctx.current_processing_time
        ctx.register_processing_time_timer(time + 1000)


def test_advance_fires_each_timer_at_its_time():
    harness = Harness(now=500)
    beats = harness.input()
    output = harness.output(beats.key_by(lambda name: name).process(Heartbeat()))
    beats.send("a")
    harness.advance("1s")
    assert output.take() == []
    harness.restart()
    harness.advance("2s1ms")
    assert output.take() == [(1500, 1501), (2500, 2501), (3500, 3501)]


@pytest.mark.parametrize("options, clock", [({}, "processing"), ({"time": tg.Ingestion()}, "event")])
def test_processing_and_ingestion_time_windows_fire_on_advance(options, clock):
    harness = Harness()
    numbers = harness.input(**options)
    output = harness.output(numbers.window_all(tg.Tumbling("30d", clock=clock)).reduce(lambda a, b: a + b))
    numbers.send(1, 2)
    harness.advance("29d")
    assert output.take() == []
    harness.advance("2d")
    assert output.take() == [3]


def test_two_inputs_fire_on_the_lower_watermark():
    harness = Harness()
    left, right = harness.input(time="ts"), harness.input(time="ts")
    output = harness.output(aggregate_totals(left.union(right)))
    left.send(make_bid(1, 1))
    right.send(make_bid(2, 2))
    left.watermark(20_000)
    assert output.take() == []
    right.watermark(20_000)
    assert [row.total for row in output.take()] == [3]


def test_restart_restores_state_and_counters_and_resets_attributes():
    seen = tg.Counter("seen")

    class Count:
        kept, lost = tg.ValueState(0), 0

        def __call__(self, record):
            seen.inc()
            self.kept.update(self.kept.value() + 1)
            self.lost += 1
            return self.kept.value(), self.lost

    harness = Harness()
    words = harness.input()
    output = harness.output(words.key_by(lambda word: word).map(Count()))
    words.send("a", "a")
    harness.restart()
    words.send("a")
    assert output.take() == [(1, 1), (2, 2), (3, 1)]
    assert harness.counters == {"seen": 3}


def test_an_async_function_has_finished_when_send_returns():
    calls = tg.Counter("calls")

    async def double_number(number):
        await asyncio.sleep(0.001)
        calls.inc(2)
        return 2 * number

    with Harness() as harness:
        numbers = harness.input()
        output = harness.output(numbers.map(double_number).key_by(lambda n: 0).reduce(lambda a, b: a + b))
        numbers.send(*range(300))
        assert output.take()[-1] == 299 * 300
        assert harness.counters == {"calls": 600}


def test_an_error_names_the_record_or_makes_a_dead_letter():
    def create_harness(**options):
        harness = Harness(**options)
        numbers = harness.input()
        return harness, numbers, harness.output(numbers.map(lambda n: 1 // n))

    with pytest.raises(tg.TidegateError, match=r"(?s)record 0.*ZeroDivisionError"):
        create_harness()[1].send(0)
    harness, numbers, output = create_harness(on_error="dead_letters")
    numbers.send(0, 1)
    assert (output.take(), [letter["record"] for letter in harness.dead_letters]) == ([1], [0])


def test_misuse_is_rejected():
    harness = Harness()
    numbers = harness.input()
    with pytest.raises(tg.PlanError, match="no output"):
        numbers.send(1)
    with pytest.raises(tg.PlanError, match="this harness"):
        harness.output(Harness().input())
    harness.output(numbers)
    numbers.send(1)
    with pytest.raises(tg.PlanError, match="before the first record"):
        harness.output(numbers)
    with pytest.raises(tg.PlanError, match="name"):
        tg.Counter("")
    with pytest.raises(ValueError, match="can only increase"):
        tg.Counter("n").inc(-1)


@pytest.mark.parametrize("seed", range(6))
def test_harness_output_matches_job_output(seed):
    rng = random.Random(seed)
    records = [make_bid(n * 700 + rng.randint(0, 6000), rng.randint(1, 9), rng.choice("abc")) for n in range(80)]
    assigner = [tg.Tumbling("5s"), tg.Sliding("6s", every="2s"), tg.Session("2s")][seed % 3]

    def build_pipeline(bids):
        return bids.key_by("item").window(assigner).aggregate(total=tg.Sum("price"))

    expected = build_pipeline(tg.Job("real").read(records, time="ts", max_delay="1s")).collect(inline=True)
    harness = Harness()
    bids = harness.input(time="ts", max_delay="1s", table=seed >= 3)
    output = harness.output(build_pipeline(bids))
    while records:
        bids.send(*records[: (count := rng.randint(1, 9))])
        del records[:count]
        if rng.random() < 0.3:
            harness.restart()
    harness.end()
    assert sorted(map(tuple, output.take())) == sorted(map(tuple, expected))
