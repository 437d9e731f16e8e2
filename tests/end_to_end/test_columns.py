"""Compares columnar windows with a batch query, on inputs that cover each grouping and sorting strategy."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tidegate as tg
from tidegate.state.key_groups import compute_key_groups

ROW_COUNT = 50_000
KEYS = {
    "dense": lambda n: pl.Series(n - 20),
    "narrow type": lambda n: pl.Series(n * 3 - 120).cast(pl.Int8),
    "near the largest": lambda n: pl.Series(2**63 - 1 - n),
    "sparse": lambda n: pl.Series((n.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)),
    "with nulls": lambda n: pl.Series(n).replace(7, None),
    "text": lambda n: pl.Series(n).cast(pl.String),
}
AGGREGATES = {"n": tg.Count(), "total": tg.Sum("x"), "low": tg.Min("y"), "high": tg.Max("x")}
QUERY = {"n": pl.len(), "total": pl.sum("x"), "low": pl.min("y"), "high": pl.max("x")}


def assign_tumbling_windows(table):
    return table.with_columns(window_start=pl.col("ts") // 500 * 500)


def assign_sliding_windows(table, size, every):
    starts = pl.int_ranges((pl.col("ts") - size) // every * every + every, pl.col("ts") + 1, every)
    return table.with_columns(window_start=starts).explode("window_start")


def assign_session_windows(table):
    starts_session = pl.col("ts").diff().over("key").fill_null(99) > 30
    return (
        table.sort("ts")
        .with_columns(window_start=pl.when(starts_session).then("ts"))
        .with_columns(pl.col("window_start").forward_fill().over("key"))
    )


WINDOWS = {
    "tumbling": (tg.Tumbling("500ms"), assign_tumbling_windows),
    "sliding": (tg.Sliding("700ms", every="200ms"), lambda table: assign_sliding_windows(table, 700, 200)),
    "long sliding": (tg.Sliding("4s", every="100ms"), lambda table: assign_sliding_windows(table, 4000, 100)),
    "session": (tg.Session("30ms"), assign_session_windows),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("key", KEYS)
def test_windows_equal_a_batch_query(key, window):
    rng = np.random.default_rng(len(key) + len(window))
    table = pl.DataFrame(
        {
            "key": KEYS[key](rng.integers(80, size=ROW_COUNT)),
            "ts": np.arange(ROW_COUNT) // 4 - rng.integers(300, size=ROW_COUNT),
            "x": rng.integers(-999, 0, size=ROW_COUNT),
            "y": rng.random(ROW_COUNT) + 1,
        }
    )
    assigner, assign = WINDOWS[window]
    stream = tg.Job(parallelism=2).read(table, time="ts", time_unit="ms", max_delay="300ms")

    actual = stream.key_by("key").window(assigner).aggregate(**AGGREGATES).collect(inline=True)

    expected = assign(table).group_by("key", "window_start").agg(**QUERY)
    assert_frame_equal(tg.to_frame(actual).drop("window_end"), expected, check_row_order=False, check_dtypes=False)


@pytest.mark.parametrize("row_count", [50, 20_000])
@pytest.mark.parametrize("dtype", [pl.Int32, pl.UInt64, pl.Float64, pl.String, pl.Boolean, pl.Date, pl.Datetime("ms")])
def test_key_group_is_equal_for_column_and_python_value(dtype, row_count):
    column = pl.Series("key", np.arange(row_count) % 977).replace(5, None).cast(dtype)
    pair = pl.DataFrame([column, column.reverse().alias("other")])

    assert compute_key_groups(column.to_frame()).tolist() == compute_key_groups(column.to_list()).tolist()
    assert compute_key_groups(pair).tolist() == compute_key_groups(pair.rows()).tolist()
