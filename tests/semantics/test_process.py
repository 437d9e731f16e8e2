"""Keyed state, timers, and steps with two inputs."""

import asyncio
import operator
from functools import partial

import polars as pl
import pytest
from semantics.drivers import OperatorDriver, PartitionedSource, add_timestamps, collect_inline, read_with_event_time

import tidegate as tg

END_OF_TIME = 2**63 - 1


def create_keyed_stream(records=(), **options):
    return read_with_event_time(tg.Job(**options), list(records)).key_by(0)


class Average(tg.AggregateFunction):
    def create_accumulator(self):
        return 0, 0

    def add(self, value, accumulator):
        return accumulator[0] + value, accumulator[1] + 1

    def get_result(self, accumulator):
        return accumulator[0] / accumulator[1]


class AllStateTypes(tg.ProcessFunction):
    """Writes a record's third field, if present, to each state type, and then emits all state values."""

    def __init__(self, **options):
        self.value, self.items, self.entries = tg.ValueState(**options), tg.ListState(**options), tg.MapState(**options)
        self.total, self.mean = tg.ReducingState(operator.add, **options), tg.AggregatingState(Average(), **options)

    def process_element(self, record, ctx):
        for n in record[2:]:
            self.value.update(n)
            self.entries.put(n % 2, n)
            for state in self.items, self.total, self.mean:
                state.add(n)
        yield self.value.value(), self.items.get(), dict(self.entries.items()), self.total.get(), self.mean.get()


def test_each_state_type_is_keyed_and_restored():
    driver = OperatorDriver(create_keyed_stream().process(AllStateTypes()))
    driver.process_records([("a", 0, 1), ("b", 0, 7), ("a", 0, 2)])
    driver.restart_operator()

    assert driver.process_records([("a", 0, 3), ("b", 0), ("c", 0)]) == [
        (3, [1, 2, 3], {0: 2, 1: 3}, 6, 2),
        (7, [7], {1: 7}, 7, 7),
        (None, [], {}, None, None),
    ]


@pytest.mark.parametrize("clock", ["event", "processing"])
def test_ttl_expires_values_individually_and_removes_empty_state(clock):
    driver = OperatorDriver(create_keyed_stream().process(AllStateTypes(ttl="10ms", ttl_clock=clock)))

    def process_at(time, *values):
        driver.advance_clock(time)
        driver.process_records([], watermark=time - 1)
        driver.restart_operator()
        return driver.process_records([("a", time, *values)])[0]

    process_at(0, 1)
    process_at(6, 2)
    assert process_at(9) == (2, [1, 2], {0: 2, 1: 1}, 3, 1.5)
    assert process_at(12) == (2, [2], {0: 2}, 3, 1.5)
    assert process_at(18) == (None, [], {}, None, None)
    assert driver.is_empty


def test_function_declares_state_in_parameter_defaults():
    def collect_values(record, ctx, seen=tg.ValueState([]), *, multiplier):
        seen.update(values := seen.value())
        values.append(record[1] * multiplier)
        yield values

    results = collect_inline(
        create_keyed_stream([("a", 1), ("b", 2), ("a", 3)], parallelism=2).process(
            partial(collect_values, multiplier=10)
        )
    )

    assert sorted(results) == [[10], [10, 30], [20]]


def test_rolling_reducer_may_mutate_emitted_accumulator():
    def extend_total(total, record):
        total["all"] += record["all"]
        return total

    results = collect_inline(tg.Job().read([{"k": 1, "all": [n]} for n in range(3)]).key_by("k").reduce(extend_total))

    assert [result["all"] for result in results] == [[0], [0, 1], [0, 1, 2]]


def test_downstream_step_may_mutate_rolling_aggregate_rows():
    def mutate_row(row):
        n, row.n = row.n, 100
        return n

    rows = tg.Job(batch_size=1).read(pl.DataFrame({"k": [1, 1, 1], "n": [1, 3, 2]})).key_by("k")

    assert collect_inline(rows.max_by("n").map(mutate_row)) == [1, 3, 3]


class PeriodicTimer(tg.ProcessFunction):
    def process_element(self, record, ctx):
        ctx.register_processing_time_timer(ctx.current_processing_time + 10)

    def on_timer(self, time, ctx):
        ctx.register_processing_time_timer(time + 10)
        yield ctx.key, ctx.time_domain, time


def test_processing_time_timers_survive_a_restart_and_fire_once_at_the_end():
    driver = OperatorDriver(create_keyed_stream().process(PeriodicTimer()))
    driver.process_records([("a", 0)])
    driver.restart_operator()

    assert driver.advance_clock(5) == []
    assert driver.advance_clock(25) == [("a", "processing", 10), ("a", "processing", 20)]
    assert driver.process_records([], watermark=END_OF_TIME) == [("a", "processing", 30)]
    assert driver.advance_clock(1000) == []


def test_processing_time_timer_result_has_timestamp_just_after_watermark():
    assert (
        collect_inline(add_timestamps(create_keyed_stream([("a", 400), ("a", 500)]).process(PeriodicTimer())))[-1][0]
        == 500
    )


def test_deleted_timers_do_not_accumulate():
    class ReschedulingTimer(tg.ProcessFunction):
        def process_element(self, record, ctx):
            ctx.delete_event_time_timer(ctx.timestamp + 999)
            ctx.register_event_time_timer(ctx.timestamp + 1000)

        def on_timer(self, time, ctx):
            yield time

    driver = OperatorDriver(create_keyed_stream().process(ReschedulingTimer()))
    driver.process_records([("a", time) for time in range(10_000)])

    assert len(driver.operator.timers[0]._sort_keys) < 100
    assert driver.process_records([], watermark=20_000) == [10_999]
    assert driver.is_empty


class RecordAndTimerEmitter(tg.ProcessFunction):
    def process_element(self, record, ctx):
        ctx.register_event_time_timer(ctx.timestamp + 2)
        yield "record", ctx.timestamp

    def on_timer(self, time, ctx):
        yield "timer", time


def test_in_order_sorts_records_and_timers_across_splits_and_routes_late_records():
    late = tg.SideOutput("late")
    splits = PartitionedSource([[("a", 5), ("a", 3), ("a", 20), ("a", 9)], [("a", 4), ("a", 1)]], seed=1)
    results = (
        read_with_event_time(tg.Job(parallelism=2), splits, "3ms")
        .key_by(0)
        .process(RecordAndTimerEmitter(), in_order=True, late=late)
    )

    rows = collect_inline(results.union(results.get_side_output(late)))

    rows.remove(("a", 9))
    assert " ".join(f"{kind[0]}{time}" for kind, time in rows) == "r1 r3 t3 r4 r5 t5 t6 t7 r20 t22"


def test_distinct_expires_key_after_duration():
    records = [("a", 10), ("b", 11), ("a", 14), ("a", 15), ("a", 8), ("a", 19), ("a", 2)]
    stream = read_with_event_time(tg.Job(), records, "1s").key_by(0)

    assert collect_inline(stream.distinct(within="5ms")) == [("a", 10), ("b", 11), ("a", 15), ("a", 2)]
    assert collect_inline(create_keyed_stream(records).distinct()) == [("a", 10), ("b", 11)]


def test_distinct_without_event_time_uses_processing_time():
    driver = OperatorDriver(tg.Job().read([]).key_by(0).distinct(within="10ms"))
    assert driver.process_records(["a", "a"], has_event_time=False) == ["a"]
    driver.advance_clock(9)
    assert driver.process_records(["a"], has_event_time=False) == []
    driver.advance_clock(10)
    assert driver.process_records(["a"], has_event_time=False) == ["a"]


def test_side_outputs_need_no_key():
    odd = tg.SideOutput("odd")
    evens = tg.Job().read([1, 2, 3]).process(lambda n, ctx: ctx.output(odd, n) if n % 2 else [n])

    assert sorted(collect_inline(evens.union(evens.get_side_output(odd).map(operator.neg)))) == [-3, -1, 2]


def test_self_union_and_rebalance_preserve_records():
    numbers = tg.Job(parallelism=3, batch_size=4).read(list(range(20)))

    assert sorted(collect_inline(numbers.union(numbers).rebalance().map(str))) == sorted(
        map(str, [*range(20), *range(20)])
    )


class Balance:
    total = tg.ReducingState(operator.add)

    def apply_deposit(self, record):
        self.total.add(record[1])
        return record[0], self.total.get()

    def apply_withdrawal(self, record):
        return self.apply_deposit((record["who"], -record["amount"]))


def test_connected_maps_share_the_state_of_a_key():
    job, balance = tg.Job(parallelism=2), Balance()
    deposits, withdrawals = job.read([("a", 10), ("b", 5)]), job.read(pl.DataFrame({"who": ["a"], "amount": [3]}))

    balances = collect_inline(
        deposits.connect(withdrawals).key_by(0, "who").map(balance.apply_deposit, balance.apply_withdrawal)
    )

    assert dict(balances) == {"a": 7, "b": 5}


def test_connected_flat_maps_need_no_key():
    job = tg.Job()

    assert sorted(collect_inline(job.read(["ab"]).connect(job.read([2])).flat_map(iter, lambda n: ("c",) * n))) == list(
        "abcc"
    )


class BroadcastLimitFilter(tg.BroadcastProcessFunction):
    limits = tg.MapState(per="broadcast")
    buffered = tg.ListState()

    def process_broadcast_element(self, rule, ctx):
        self.limits.put(*rule)

    def process_element(self, record, ctx):
        self.buffered.add(record[2])
        ctx.register_event_time_timer(END_OF_TIME)

    def on_timer(self, time, ctx):
        yield ctx.key, [n for n in self.buffered if n <= self.limits.get("most")]


def test_broadcast_state_reaches_every_subtask_and_is_restored():
    job = tg.Job(parallelism=3)
    records = read_with_event_time(job, [(key, 0, n) for key in range(9) for n in (1, 5)]).key_by(0)
    results = records.connect(job.read([("most", 3)]).broadcast()).process(BroadcastLimitFilter())
    driver = OperatorDriver(results)
    driver.process_records([("most", 7)], input_index=1, has_event_time=False)
    driver.restart_operator()

    assert driver.process_records([("a", 0, 5), ("a", 0, 8)], watermark=END_OF_TIME) == [("a", [5])]
    assert sorted(collect_inline(results)) == [(key, [1]) for key in range(9)]


def test_interval_join_routes_late_records_to_side_output():
    job, late = tg.Job(), tg.SideOutput("late")
    left, right = (
        read_with_event_time(job, [("a", 10), ("a", 50), ("a", 11)]).key_by(0),
        read_with_event_time(job, [("a", 12)]).key_by(0),
    )
    join = left.interval_join(right).between("0s", "5ms").side_output_late_data(late)
    pairs = join.process(lambda a, b, ctx: [("pair", ctx.left_timestamp, ctx.right_timestamp)])

    assert sorted(collect_inline(pairs.union(pairs.get_side_output(late)))) == [("a", 11), ("pair", 10, 12)]


def test_a_function_is_opened_once_in_each_worker_and_closed():
    calls = []

    class Model:
        def open(self):
            calls.append("open")
            self.seen = tg.ValueState(0)

        def __call__(self, record):
            return self.seen.value()

        def close(self):
            calls.append("close")

    assert collect_inline(create_keyed_stream([("a", 1), ("b", 2)], parallelism=2, batch_size=1).map(Model())) == [0, 0]
    assert calls == ["open", "open", "close", "close"]


def test_async_calls_overlap_up_to_the_limit_across_batches_and_keep_their_order():
    class ConcurrencyProbe:
        async def open(self):
            self.running, self.barrier = 0, asyncio.Barrier(4)

        async def __call__(self, n):
            self.running += 1
            assert self.running <= 4
            await self.barrier.wait()
            await asyncio.sleep(0.001 * (n % 3))
            self.running -= 1
            return n

    numbers = tg.Job(batch_size=1, checkpoint_every="1h").read(list(range(40)))

    assert collect_inline(numbers.map(ConcurrencyProbe(), concurrency=4)) == list(range(40))


def test_async_timeout_error_names_record():
    async def sleep_and_return(seconds):
        await asyncio.sleep(seconds)
        return seconds

    with pytest.raises(tg.JobFailed, match=r"(?s)record 3600.*more than 20ms"):
        collect_inline(tg.Job().read([3600]).map(sleep_and_return, timeout="20ms"))
    assert collect_inline(tg.Job(on_error="dead_letters").read([0, "never", 0]).map(sleep_and_return)) == [0, 0]


UNDECLARED = tg.ValueState()


def write_broadcast_state(record, ctx, rules=tg.MapState(per="broadcast")):
    rules.put(1, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.process(lambda record, ctx: (record[0], 1)), "Yield each record"),
        (lambda s: s.process(lambda record, ctx: UNDECLARED.value()), "belongs to no step"),
        (lambda s: s.process(lambda record, ctx: ctx.register_event_time_timer(5)), "on_timer"),
        (lambda s: s.reduce(max).process(PeriodicTimer()), "Call key_by first"),
        (
            lambda s: s.connect(s.reduce(max).broadcast()).process(write_broadcast_state, write_broadcast_state),
            "Only process_broadcast_element",
        ),
        (lambda s: s.sum(0), "needs numbers"),
    ],
)
def test_function_misuse_fails_job_with_explanation(build, message):
    with pytest.raises(tg.JobFailed, match=message):
        collect_inline(build(create_keyed_stream([("a", 1)])))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: tg.Job().read([1]).process(AllStateTypes()), "after key_by"),
        (lambda: create_keyed_stream().process(RecordAndTimerEmitter), r"Write RecordAndTimerEmitter\(\)"),
        (lambda: create_keyed_stream().process(write_broadcast_state), "broadcast stream"),
        (lambda: tg.Job().read([1]).key_by(str).process(RecordAndTimerEmitter(), in_order=True), "needs event time"),
        (lambda: tg.Job().read([1]).union(tg.Job().read([2])), "same job"),
        (lambda: create_keyed_stream().connect(tg.Job().read([1])), "both streams to be keyed"),
        (lambda: tg.Job().read([1]).filter(asyncio.sleep), "async def"),
        (lambda: tg.Job().read([1]).map(str, concurrency=3), "async def"),
    ],
)
def test_api_misuse_raises_plan_error_at_call_site(invalid_call, message):
    with pytest.raises(tg.PlanError, match=message):
        invalid_call()


@pytest.mark.parametrize(("how", "expected"), [("left", [(1, "Ada"), (2, None)]), ("inner", [(1, "Ada")])])
def test_lookup_adds_table_columns(how, expected, tmp_path):
    (tmp_path / "users.csv").write_text("id,name\n1,Ada\n3,Cy\n")
    enriched = tg.Job().read([{"id": 1}, {"id": 2}]).lookup(tg.CsvSource(tmp_path / "users.csv"), on="id", how=how)

    assert list(map(tuple, collect_inline(enriched))) == expected


def test_object_emitted_twice_by_flat_map_is_two_records():
    def emit_mutated_record(record):
        for record["n"] in range(3):
            yield record

    def increment_record(record):
        record["n"] += 1
        return record["n"]

    assert collect_inline(tg.Job().read([{"n": 0}]).flat_map(emit_mutated_record).map(increment_record)) == [1, 2, 3]
    assert collect_inline(
        tg.Job().read([{"n": 0}]).flat_map(lambda record: [record, record]).map(increment_record)
    ) == [1, 1]


def test_side_output_receives_both_late_and_emitted_records():
    side = tg.SideOutput("odd")
    keyed = read_with_event_time(tg.Job(), [("a", 5), ("a", 1)]).key_by(0)

    results = keyed.process(lambda record, ctx: ctx.output(side, record), in_order=True, late=side)

    assert sorted(collect_inline(results.get_side_output(side))) == [("a", 1), ("a", 5)]


def test_key_with_empty_state_is_removed():
    def toggle_state(record, ctx, seen=tg.ValueState()):
        seen.update(None if seen.value() or record[0] == "never" else True)

    driver = OperatorDriver(read_with_event_time(tg.Job(), []).key_by(0).process(toggle_state))
    driver.process_records([("a", 1), ("never", 2)])
    assert not driver.is_empty

    driver.process_records([("a", 3)])

    assert driver.is_empty


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda table: table.key_by("tags"), "Give its parts"),
        (lambda table: table.key_by(pl.struct("id", "name")), "Give its parts"),
        (lambda table: table.connect(table).key_by("id", "name"), "no two would be equal"),
        (lambda table: table.key_by("name").interval_join(table.key_by("id")), "no two would be equal"),
        (lambda table: table.key_by("id", "name").connect(table.key_by("id")), "equally many parts"),
        (lambda table: table.count_window_all(2).sum("id").window_all(tg.Tumbling("1s")), "none of their own"),
    ],
)
def test_invalid_keys_and_times_are_rejected(invalid_call, message):
    table = read_with_event_time(tg.Job(), pl.DataFrame({"name": ["7"], "id": [7], "tags": [["x"]]}))
    with pytest.raises(tg.PlanError, match=message):
        invalid_call(table)


@pytest.mark.parametrize("batch_size", [1, None])
def test_distinct_emits_no_duplicate_behind_the_watermark(batch_size):
    records = [("a", 0), ("b", 12), ("a", 4), ("c", 4), ("d", 100), ("a", 0)]
    stream = read_with_event_time(tg.Job(batch_size=batch_size), records).key_by(0)

    assert collect_inline(stream.distinct(within="10ms")) == [("a", 0), ("b", 12), ("c", 4), ("d", 100)]


def test_processing_time_ttl_does_not_expire_before_the_last_windows_fire():
    def count_windows(key, ctx, records, total=tg.ValueState(ttl="1h")):
        total.update((total.value() or 0) + 1)
        yield total.value()

    windows = read_with_event_time(tg.Job(), [("a", 0), ("a", 10)]).key_by(0).window(tg.Tumbling("10ms"))

    assert collect_inline(windows.process(count_windows)) == [1, 2]
