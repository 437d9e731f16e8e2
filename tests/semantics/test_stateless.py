"""Stateless steps."""

import tracemalloc
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from semantics.drivers import collect_inline

import tidegate as tg

SIDE = tg.SideOutput("side")


def make_large_record(number):
    return bytes(4000 if number >= 40_000 else 0)


@pytest.mark.parametrize(
    "step",
    [
        lambda numbers: numbers.map(make_large_record),
        lambda numbers: numbers.process(
            lambda number, ctx: ctx.output(SIDE, make_large_record(number))
        ).get_side_output(SIDE),
    ],
    ids=["map", "side output"],
)
def test_step_with_large_output_records_has_bounded_memory(step):
    sizes = step(tg.Job().read(list(range(120_000)))).map(len)
    tracemalloc.start()
    try:
        assert sum(collect_inline(sizes)) == 320_000_000
        assert tracemalloc.get_traced_memory()[1] < 150_000_000
    finally:
        tracemalloc.stop()


def test_flat_map_rejects_single_record_result():
    with pytest.raises(tg.TidegateError, match="Return a list of records, or use map"):
        collect_inline(tg.Job().read([1]).flat_map(lambda number: {"n": number}))


def test_filter_must_return_scalar_boolean():
    with pytest.raises(tg.TidegateError, match="must return true or false"):
        collect_inline(tg.Job().read([1]).filter(lambda number: np.ones(2)))


def test_record_with_list_key_is_rejected():
    def collect_sums(**options):
        return collect_inline(tg.Job(**options).read([("a", 1), (["x"], 2), ("a", 3)]).key_by(0).sum(1))

    with pytest.raises(tg.TidegateError, match=r"record \(\['x'\], 2\)\n.*use a tuple"):
        collect_sums()
    assert collect_sums(on_error="dead_letters") == [("a", 1), ("a", 4)]


def test_none_and_all_nan_types_are_one_key():
    keys = [None, float("nan"), np.float32("nan"), Decimal("nan")]
    assert [n for _, n in collect_inline(tg.Job().read([(key, 1) for key in keys]).key_by(0).sum(1))] == [1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [1, None])
def test_union_keeps_integer_and_string_keys_distinct(batch_size):
    job = tg.Job(batch_size=batch_size)
    numbers, texts = (
        job.read(pl.DataFrame({"id": [key] * 4, "t": [0] * 4}), time="t", max_delay="0s") for key in (7, "7")
    )
    both = numbers.union(texts)

    counts = collect_inline(both.key_by("id").window(tg.Tumbling("1m")).aggregate(n=tg.Count()))
    sessions = collect_inline(
        both.key_by(lambda row: row.id).window(tg.Session("1m")).apply(lambda key, _, rows: [[row.id for row in rows]])
    )

    assert sorted(((row.id, row.n) for row in counts), key=repr) == [("7", 4), (7, 4)]
    assert sorted(sessions, key=repr) == [["7"] * 4, [7] * 4]
