"""Results do not depend on the planner's choice of operator, or on the batching and partitioning of the input."""

import math
import random
from collections import Counter

import polars as pl
import pytest
from semantics.drivers import PartitionedSource, collect_inline

import tidegate as tg
from tidegate.runtime.process import sorted_list

LATE = tg.SideOutput("late")
SCHEMA = {"key": pl.String, "ts": pl.Int64, "n": pl.Int64, "x": pl.Float64}


def generate_events(rng, count):
    """Include disorder, nulls, NaN and sums beyond 64 bits. Floats are multiples of 0.5, so their sums are exact."""
    time, rows = rng.randint(-50, 50), []
    for _ in range(count):
        time += rng.choice([0, 1, 1, 2, 3, 11])
        n = rng.choice([None, 2**62, rng.randint(-9, 9), rng.randint(-9, 9)])
        x = rng.choice([None, math.nan, rng.randint(-9, 9) / 2, rng.randint(-9, 9) / 2])
        rows.append((rng.choice(["a", "a", "b", "c", None]), time - rng.choice([0, 0, 0, 1, 4, 9, 25]), n, x))
    return pl.DataFrame(rows, SCHEMA, orient="row")


def choose_assigner(rng):
    size, every = rng.randint(2, 14), rng.randint(2, 9)
    sliding = tg.Sliding(f"{size}ms", every=f"{every}ms", offset=f"{rng.randint(-1, 1)}ms")
    return rng.choice([tg.Tumbling(f"{size}ms", offset="1ms"), sliding, tg.Session(f"{every}ms")])


def count_window_results(job, source, seed, wrap_assigner=lambda assigner: assigner, trigger=None):
    """Return the occurrence count of each result and each late record."""
    rng = random.Random(seed)
    stream = job.read(source, time="ts", time_unit="ms", max_delay=f"{rng.choice([0, 2, 6])}ms")
    windows = (
        stream.key_by("key").window(wrap_assigner(choose_assigner(rng))).allowed_lateness(f"{rng.choice([0, 0, 7])}ms")
    )
    results = (windows.trigger(trigger) if trigger else windows).side_output_late_data(LATE)
    results = results.aggregate(
        count=tg.Count(),
        values=tg.Count("x"),
        total=tg.Sum("n"),
        doubled=tg.Sum(tg.col("x") * 2),
        low=tg.Min("x"),
        high=tg.Max("n"),
        mean=tg.Mean("x"),
        kinds=tg.CountDistinct("n"),
        median=tg.Quantile("x", 0.5),
        first=tg.First("n"),
        last=tg.Last("x"),
    )
    late = results.get_side_output(LATE).map(lambda row: {"late": repr(dict(row))})
    return Counter(tuple(dict(row).items()) for row in collect_inline(results.union(late)))


class CustomEventTimeTrigger(tg.EventTimeTrigger):
    """Behaves like the default trigger, but as a subclass it runs on the code path for custom triggers."""


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(3)
def test_results_are_independent_of_window_operator_and_batch_representation(seed):
    table = generate_events(random.Random(seed), 70)
    size = random.Random(seed).choice([3, 16, 1000])

    columnar_results = count_window_results(tg.Job(batch_size=size), table, seed)

    assert columnar_results
    assert count_window_results(tg.Job(batch_size=size), table.to_dicts(), seed) == columnar_results
    assert count_window_results(tg.Job(), table, seed, trigger=CustomEventTimeTrigger()) == columnar_results


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(3)
def test_results_are_independent_of_parallelism_batch_size_and_split_interleaving(seed):
    rng = random.Random(seed)
    tables = [generate_events(rng, 30) for _ in range(3)]
    lists = [table.to_dicts() for table in tables]

    expected = count_window_results(tg.Job(), PartitionedSource(tables), seed)

    assert count_window_results(tg.Job(parallelism=3), PartitionedSource(tables, seed + 1), seed) == expected
    assert count_window_results(tg.Job(batch_size=2), PartitionedSource(lists), seed) == expected
    assert count_window_results(tg.Job(parallelism=2), PartitionedSource(lists, seed + 2), seed) == expected


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("assigner", [tg.Tumbling("5ms"), tg.Session("2ms")], ids=repr)
def test_every_record_is_counted_or_late_or_rejected(assigner, as_table):
    rng = random.Random(1)
    missing = pl.when(pl.int_range(pl.len()) % 17 != 5).then("ts")
    tables = [generate_events(rng, 100).with_columns(missing) for _ in range(2)]
    job, counts = tg.Job(parallelism=2, on_error="dead_letters"), []
    source = PartitionedSource(tables if as_table else [table.to_dicts() for table in tables], seed=1)
    windows = job.read(source, time="ts", time_unit="ms", max_delay="1ms").key_by("key").window(assigner)
    windows.aggregate(count=tg.Count()).filter(lambda row: counts.append(row.count)).print()

    status = job.run(inline=True)

    assert status.late_records > 0
    assert status.rejected_records == 12
    assert status.records_read == 200 == sum(counts) + status.late_records + status.rejected_records


@pytest.mark.parametrize("seed", range(6))
def test_session_co_group_separates_inputs_when_records_are_buffered(seed):
    def count_groups(job, seed):
        rng = random.Random(5)
        left, right = (
            job.read(
                PartitionedSource([generate_events(rng, 40).with_columns(n=side)], seed),
                time="ts",
                time_unit="ms",
                max_delay="0s",
            )
            for side in (1, 2)
        )
        windows = left.co_group(right).where("key").equal_to("key").window(tg.Session("6ms")).drop_late_data()
        return Counter(
            collect_inline(windows.apply(lambda *sides: [str([sorted((r.n, r.ts) for r in side) for side in sides])]))
        )

    expected = count_groups(tg.Job(), None)

    assert count_groups(tg.Job(parallelism=2), seed + 1) == expected
    assert not any("(2," in left or "(1," in right for left, right in (text.split("], [") for text in expected))


def test_sorted_list_matches_flat_list(monkeypatch):
    monkeypatch.setattr(sorted_list, "_RUN_LENGTH", 2)
    rng, runs, flat = random.Random(0), [], []
    for serial in range(3000):
        time, choice = rng.randint(0, 200), rng.random()
        if choice < 0.7:
            sorted_list.insert_item(runs, (time, serial))
            flat = sorted([*flat, (time, serial)])
        elif choice < 0.98 and flat:
            time = rng.choice(flat)[0]
            sorted_list.remove_item(runs, time)
            flat.remove(next(item for item in flat if item[0] == time))
        else:
            sorted_list.remove_through(runs, time)
            flat = [item for item in flat if item[0] > time]
        assert [item for run in runs for item in run] == flat
        assert sorted_list.find_in_range(runs, time - 9, time + 9) == [
            item for item in flat if abs(item[0] - time) <= 9
        ]
        assert sorted_list.find_floor(runs, time) == max((item for item in flat if item[0] <= time), default=None)
