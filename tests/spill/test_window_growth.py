"""Hot keys, collected values and buffered records cost no more time or memory than they need, with equal results."""

from collections import Counter

import polars as pl
import pytest
from semantics.drivers import PartitionedSource
from spill.test_same_results import create_columnar_window_step, create_list_window_step, generate_events

import tidegate as tg
from faults.simulate import make_barriers_overdue
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator
from tidegate.runtime.windows.buffered_records import BufferedRecords
from tidegate.runtime.windows.columnar import detached_values, sliding
from tidegate.runtime.windows.columnar.partials import PartialAggregator
from tidegate.state.spill_stores import SpilledKeyStore


def record_results(monkeypatch, owner, method_name):
    """Return a list that receives the result of each call of the method."""
    results, method = [], getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *arguments: results.append(method(*arguments)) or results[-1])
    return results


def read_sequence(record_count, key_count=1, **options):
    index = pl.int_range(record_count)
    frame = pl.select(key=index % key_count, ts=index, n=index)
    return tg.Job(**options).read(frame, time="ts", time_unit="ms", max_delay="0s").key_by("key")


def count_values(frame):
    return frame.get_column("a0").list.len().sum()


@pytest.mark.parametrize("key_count", [1, 3])
def test_keys_with_large_state_do_not_shrink_slices(monkeypatch, small_read_budget, key_count):
    slices = record_results(monkeypatch, KeyedTimerOperator, "_process_slice")
    windows = read_sequence(20_000, key_count, batch_size=1000, state_memory_mb=8).window(tg.Tumbling("1d"))

    counts = windows.process(lambda key, ctx, records: [len(records)]).collect(inline=True)

    assert sum(counts) == 20_000
    assert len(slices) < 100


def test_long_session_merges_each_value_a_few_times(monkeypatch):
    merged = record_results(monkeypatch, PartialAggregator, "merge_partials")
    windows = read_sequence(100_000, batch_size=1000, checkpoint_every=None).window(tg.Session("1m"))

    [result] = windows.aggregate(distinct=tg.CountDistinct("n"), total=tg.Sum("n")).collect(inline=True)

    assert (result.distinct, result.total) == (100_000, sum(range(100_000)))
    assert sum(map(count_values, merged)) < 10 * 100_000


@pytest.mark.parametrize("seed", range(3))
def test_detaching_values_changes_no_session(monkeypatch, seed):
    def collect_sessions():
        job = tg.Job(batch_size=12, checkpoint_every="20ms")
        records = job.read(generate_events(seed), time="ts", time_unit="ms", max_delay=["0s", "4ms", "25ms"][seed])
        return Counter(create_columnar_window_step(tg.Session("12ms"), f"{5 * seed}ms")(records).collect(inline=True))

    expected = collect_sessions()
    monkeypatch.setattr(detached_values, "_MIN_DETACHED_VALUES", 1)

    assert collect_sessions() == expected


def test_sliding_windows_fire_in_groups_with_few_values(monkeypatch):
    monkeypatch.setattr(sliding, "_VALUES_PER_FIRING", 20_000)
    fired = record_results(monkeypatch, sliding.ColumnarSlidingOperator, "_fire_windows")
    windows = read_sequence(1000).window(tg.Sliding("2s", every="4ms"))

    results = windows.aggregate(top=tg.Quantile("n", 1)).collect(inline=True)

    assert [row.top for row in results] == [min(end - 1, 999) for end in range(4, 3000, 4)]
    assert max(map(count_values, fired)) <= 21_000


@pytest.mark.parametrize(
    "build_step",
    [
        create_columnar_window_step(tg.Session("7ms"), "5ms"),
        create_columnar_window_step(tg.Tumbling("10ms"), "40ms"),
        create_list_window_step(tg.Session("7ms"), "40ms"),
    ],
)
def test_buffered_records_spill_and_are_processed_in_parts(monkeypatch, small_read_budget, build_step):
    def collect_results(memory_mb):
        job = tg.Job(state_memory_mb=memory_mb, batch_size=10, checkpoint_every="20ms")
        # The second split's watermark stays low, so the first split's records are buffered until it ends.
        splits = [generate_events(0), generate_events(1).with_columns(ts=pl.lit(0, pl.Int64))]
        first, second = (
            job.read(PartitionedSource([split]), time="ts", time_unit="ms", max_delay="0s") for split in splits
        )
        return Counter(build_step(first.union(second)).map(repr).collect(inline=True))

    expected = collect_results(512)
    spills = record_results(monkeypatch, BufferedRecords, "spill_to_disk")
    pops = record_results(monkeypatch, BufferedRecords, "pop_due_batches")

    with make_barriers_overdue(alignment_timeout=0, row_limit=3):
        assert collect_results(0) == expected

    assert spills
    assert any(next_watermark is not None for _, next_watermark in pops)


def test_firing_spilled_keys_does_not_load_them_together(monkeypatch, small_read_budget):
    loads = record_results(monkeypatch, SpilledKeyStore, "pop_entries")
    records = read_sequence(300, 300, state_memory_mb=1, batch_size=5).map(lambda row: (row.key, bytes(50_000)))

    counts = records.key_by(0).window(tg.Tumbling("1d")).apply(lambda key, window, records: [len(records)])

    assert counts.collect(inline=True) == [1] * 300
    assert 0 < max(map(len, loads)) < 10
