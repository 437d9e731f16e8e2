"""Random temporal queries match DuckDB at random batch sizes and parallelisms, and across simulated crashes.

Set TIDEGATE_TEMPORAL_SEEDS to run more seeds.
"""

import math
import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from zlib import crc32

import duckdb
import polars as pl
import pytest
from semantics.drivers import PartitionedSource

import tidegate as tg
from tidegate.cluster.simulation import draw_faults, simulate_job
from tidegate.connectors.memory import CollectSink
from tidegate.planner.nodes.temporal import OverAggregate, TopN
from tidegate.runtime.fields import Field
from tidegate.runtime.rows import to_frame
from tidegate.runtime.temporal.specs import Frame, SortKey

SEEDS = range(int(os.environ.get("TIDEGATE_TEMPORAL_SEEDS", "1")))
MAX_DELAY_MS = 12
SCHEMA = {"id": pl.Int64, "key": pl.String, "ts": pl.Int64, "n": pl.Int64, "x": pl.Float64, "text": pl.String}

# Each aggregate with its DuckDB equivalent. `w` is the frame.
AGGREGATES = [
    (tg.Count(), "count(*) OVER w"),
    (tg.Count("n"), "count(n) OVER w"),
    (tg.Sum("n"), "coalesce(sum(n) OVER w, 0)"),
    (tg.Sum("x", where=tg.col("n") > 2), "coalesce(sum(x) FILTER (n > 2) OVER w, 0)"),
    (tg.Mean("n"), "avg(n) OVER w"),
    (tg.Min("x"), "min(x) OVER w"),
    (tg.Max("id"), "max(id) OVER w"),
    (tg.Max("text"), "max(text) OVER w"),
    (tg.CountDistinct("text"), "count(DISTINCT text) OVER w"),
    (tg.ApproxCountDistinct("n"), "count(DISTINCT n) OVER w"),
    (tg.Variance("x"), "var_samp(x) OVER w"),
    (tg.Quantile("n", 0.25), "quantile_cont(n, 0.25) OVER w"),
    (tg.List("n"), "list_sort(list_filter(list(n) OVER w, lambda v: v IS NOT NULL))"),
    (tg.First("n"), "(min((ts, n)) FILTER (n IS NOT NULL) OVER w)[2]"),
    (tg.Lag("text"), "lag(text) OVER (PARTITION BY key ORDER BY ts, id)"),
    (tg.Lag("n", 3, default=-1), "lag(n, 3, -1) OVER (PARTITION BY key ORDER BY ts, id)"),
]


class TypedSource(PartitionedSource):
    def schema(self):
        return SCHEMA


class Scenario:
    """A job, and a database with the same random tables."""

    def __init__(self, seed, directory):
        self.seed, self.directory, self.rng = seed, directory, random.Random(seed)
        parallelism, batch_size = self.rng.randint(1, 3), self.rng.choice([None, 5, 20, 60])
        self.job = tg.Job("query", parallelism=parallelism, batch_size=batch_size, checkpoint_every="30ms")
        self.database = duckdb.connect(config={"threads": 1})

    def read_table(self, name, *, has_event_time=True, split_count=None):
        """Rows with equal timestamps are in one split, where their ids ascend."""
        rng, split_count = self.rng, split_count or self.rng.randint(1, 2)
        keys = rng.choice([["a", "b", None], ["a"], list("abcdefghijklmnop")])
        rows = [
            (
                index,
                rng.choice(keys),
                index // 2 + rng.randrange(MAX_DELAY_MS),
                rng.choice([None, *range(6)]),
                rng.choice([None, 0.5, -2.25, 1e6, 3.0]),
                rng.choice([None, "p", "q", "a text that is longer than a view"]),
            )
            for index in range(rng.randint(60, 120))
        ]
        self.database.execute(f"CREATE TABLE {name} (id INT, key TEXT, ts INT, n INT, x DOUBLE, text TEXT)")
        self.database.execute(f"INSERT INTO {name} VALUES {', '.join(map(repr, rows)).replace('None', 'NULL')}")
        frame = pl.DataFrame(rows, SCHEMA, orient="row")
        source_class = rng.choice([PartitionedSource, TypedSource])
        source = source_class([frame.filter(pl.col("ts") % split_count == n) for n in range(split_count)])
        if not has_event_time:
            return self.job.read(source)
        return self.job.read(
            source, time="ts", time_unit="ms", max_delay=rng.choice([None, *[f"{MAX_DELAY_MS}ms"] * 3])
        )

    def assert_matches(self, stream, query):
        """Compare the final table of `stream` with `query`, without faults and then with crashes."""
        expected = Counter(map(normalize_row, self.database.sql(query).fetchall()))
        stream.to_changelog().write(CollectSink(str(self.directory / "unused")), name="sink")
        spec, executable = self.job._build_job_spec()
        faults = ()
        for run in ("baseline", "crashes"):
            sink = CollectSink(str(self.directory / run))
            factories = executable.factories | {"sink": partial(executable.factories["sink"], sink=sink)}
            home = self.directory / f"{run} home"
            outcome = simulate_job(
                spec, replace(executable, factories=factories), home, seed=self.seed, faults=faults, timeout=math.inf
            )
            assert outcome.status.state == "finished", outcome.status.error
            assert not outcome.status.dead_letters
            actual = Counter()
            for *values, operation in (row for batch in sink.read_batches() for row in to_frame(batch).rows()):
                actual[normalize_row(values)] += 1 if operation == "insert" else -1
            assert {row: count for row, count in actual.items() if count} == dict(expected), f"{run}: {query}"
            faults = draw_faults(self.seed, outcome.injection_point_counts, 2, kinds=("crash",))


def normalize_row(values):
    return tuple(
        float(f"{value:.7g}") if isinstance(value, float) else tuple(value) if isinstance(value, list) else value
        for value in values
    )


@pytest.fixture(params=SEEDS)
def scenario(request, tmp_path):
    return Scenario(crc32(request.node.name.encode()), tmp_path)


@pytest.mark.parametrize("frame_index", range(4))
def test_rolling(scenario, frame_index):
    rng, size = scenario.rng, scenario.rng.choice([1, 3, 10])
    frame, sql_frame = [
        (Frame("range", size), f"ORDER BY ts RANGE {size - 1} PRECEDING"),
        (Frame("rows", size), f"ORDER BY ts, id ROWS {size - 1} PRECEDING"),
        (Frame("range", None), "ORDER BY ts RANGE UNBOUNDED PRECEDING"),
        (Frame("rows", None), "ORDER BY ts, id ROWS UNBOUNDED PRECEDING"),
    ][frame_index]
    aggregates, expressions = zip(*rng.sample(AGGREGATES, 6))
    keyed = scenario.read_table("t").key_by("key")
    named = {f"result_{index}": aggregate for index, aggregate in enumerate(aggregates)}
    node = OverAggregate(inputs=keyed._shuffled._edges, keys=keyed._keys, frame=frame, aggregates=named)
    scenario.assert_matches(
        keyed._shuffled._add_node(node),
        f"SELECT *, {', '.join(expressions)} FROM t WINDOW w AS (PARTITION BY key {sql_frame})",
    )


@pytest.mark.parametrize(
    ("is_changelog", "ranking"), [(False, "row_number"), (False, "rank"), (True, "row_number"), (True, "dense_rank")]
)
def test_top_n(scenario, is_changelog, ranking):
    rng, stream, table = scenario.rng, scenario.read_table("t", has_event_time=False, split_count=1), "t"
    if is_changelog:
        stream = stream.upsert(tg.col("id") % 40, deleted=tg.col("n") < 3)
        table = "(FROM t QUALIFY id = max(id) OVER (PARTITION BY id % 40) AND coalesce(n >= 3, true))"
    stream = stream.select("key", "n", "x", "text")  # It has duplicate rows.
    n, rank_column = rng.choice([1, 2, 5]), rng.choice([None, "position"])
    order_by = [
        SortKey(Field(name), rng.random() < 0.5, rng.random() < 0.5)
        for name in rng.sample(["n", "x", "text"], rng.randint(1, 2))
    ]
    keyed = stream.key_by("key")
    node = TopN(
        inputs=keyed._shuffled._edges,
        keys=keyed._keys,
        n=n,
        order_by=tuple(order_by),
        ranking=ranking,
        rank_column=rank_column,
    )
    terms = [f"{k.field} {'DESC' * k.descending} NULLS {'LAST' if k.nulls_last else 'FIRST'}" for k in order_by]
    terms += ["n", "x", "text"] * (ranking == "row_number")
    rank = f"{ranking}() OVER (PARTITION BY key ORDER BY {', '.join(terms)})"
    scenario.assert_matches(
        stream._add_node(node),
        f"SELECT key, n, x, text {f', {rank}' if rank_column else ''} FROM {table} QUALIFY {rank} <= {n}",
    )


def choose_window(scenario):
    """Return an assigner, and a query for its windows."""
    return [
        (tg.Tumbling("10ms"), "SELECT s AS window_start, s + 10 AS window_end FROM range(0, 200, 10) r(s)"),
        (tg.Sliding("8ms", "4ms"), "SELECT s AS window_start, s + 8 AS window_end FROM range(-4, 200, 4) r(s)"),
        (tg.Sliding("4ms", "7ms"), "SELECT s AS window_start, s + 4 AS window_end FROM range(0, 200, 7) r(s)"),
        (tg.Cumulative("15ms", "5ms"), "SELECT s // 15 * 15 window_start, s + 5 window_end FROM range(0, 200, 5) r(s)"),
    ][scenario.rng.randrange(4)]


def join_windows(table, windows):
    return f"(FROM {table} JOIN ({windows}) ON ts >= window_start AND ts < window_end)"


def test_window_top_n(scenario):
    window, windows = choose_window(scenario)
    scenario.assert_matches(
        scenario.read_table("t").key_by("key").top(2, by="n", rank="position", window=window),
        "SELECT *, row_number() OVER (PARTITION BY key, window_end ORDER BY n DESC NULLS LAST, id) AS position "
        f"FROM {join_windows('t', windows)} QUALIFY position <= 2",
    )


def test_cumulative_window(scenario):
    size = 5 * scenario.rng.choice([1, 3, 20])
    windowed = scenario.read_table("t").key_by("key").window(tg.Cumulative(f"{size}ms", every="5ms"))
    field = "text" if scenario.seed % 2 else lambda row: row["text"]  # A function selects the general operator.
    windows = f"SELECT s // {size} * {size} AS window_start, s + 5 AS window_end FROM range(0, 200, 5) r(s)"
    scenario.assert_matches(
        windowed.aggregate(total=tg.Count(), texts=tg.CountDistinct(field)),
        f"SELECT key, window_start, window_end, count(*), count(DISTINCT text) FROM {join_windows('t', windows)} "
        "GROUP BY ALL",
    )


@pytest.mark.parametrize("keep", ["first", "last"])
def test_deduplication(scenario, keep):
    has_event_time, direction = scenario.seed % 4 > 0, "DESC" * (keep == "last")
    stream = scenario.read_table("t", has_event_time=has_event_time, split_count=None if has_event_time else 1)
    order = f"ts {direction}, " * has_event_time + f"id {direction}"
    scenario.assert_matches(
        stream.key_by("key", "n").deduplicate(keep),
        f"FROM t QUALIFY row_number() OVER (PARTITION BY key, n ORDER BY {order}) = 1",
    )


def add_condition(stream, condition):
    """Only SQL gives a time-based join a condition."""
    return stream._add_node(replace(stream._edges[0].node, condition=condition))


@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_interval_and_window_joins(scenario, how):
    rng = scenario.rng
    left, right = (scenario.read_table(name).select("key", "ts", "id", "n") for name in "lr")
    columns = "l.key, l.ts, l.id, l.n" if how in ("semi", "anti") else "coalesce(l.key, r.key), l.ts, l.id, l.n"
    if rng.random() < 0.35:
        window, windows = choose_window(scenario)
        stream, tables = left.join(right, on="key", how=how, window=window), [join_windows(t, windows) for t in "lr"]
        match = "l.window_end = r.window_end"
        for name in ("window_start", "window_end"):
            columns += f", l.{name}" if how in ("semi", "anti") else f", coalesce(l.{name}, r.{name})"
    else:
        lower, upper = sorted(rng.choices([-20, -3, 0, 2, 15], k=2))
        stream, tables = left.join(right, on="key", how=how, between=(f"{lower}ms", f"{upper}ms")), "lr"
        match = f"r.ts - l.ts BETWEEN {lower} AND {upper}"
    if rng.random() < 0.5:
        stream, match = add_condition(stream, pl.col("n") > pl.col("n_right")), f"{match} AND l.n > r.n"
    columns += ", r.ts, r.id, r.n" * (how not in ("semi", "anti"))
    names = ["key", "ts", "id", "n", *["window_start", "window_end"] * ("window" in match)]
    scenario.assert_matches(
        stream.select(*names, *["ts_right", "id_right", "n_right"] * (how not in ("semi", "anti"))),
        f"SELECT {columns} FROM {tables[0]} l {how} JOIN {tables[1]} r ON l.key = r.key AND {match}",
    )


@pytest.mark.parametrize("how", ["inner", "left"])
def test_asof_join(scenario, how):
    left, right = (scenario.read_table(name).filter(tg.col("id") >= 0) for name in "lr")
    is_table, has_condition = scenario.seed % 2, scenario.seed % 3 == 2
    stream = left.join_asof(right.upsert("key", deleted=tg.col("n") == 0) if is_table else right, by="key", how=how)
    match = "r.id = (SELECT max((ts, id))[2] FROM r v WHERE v.key = l.key AND v.ts <= l.ts)"
    match += " AND r.n IS DISTINCT FROM 0" * is_table + " AND l.n > r.n" * has_condition
    scenario.assert_matches(
        (add_condition(stream, pl.col("n") > pl.col("n_right")) if has_condition else stream).select("id", "id_right"),
        f"SELECT l.id, pairs.right_id FROM l {how} JOIN (SELECT l.id, r.id AS right_id FROM l, r WHERE {match}) pairs "
        "ON l.id = pairs.id",
    )
