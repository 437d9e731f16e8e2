"""Random plans over random inserts, updates and deletes give DuckDB's table. `CHANGELOG_SEEDS=500` runs more."""

import os
import random
import shutil
from collections import Counter
from itertools import count
from typing import NamedTuple

import duckdb
import polars as pl
import pytest

import tidegate as tg
from tidegate.api.tables import add_join
from tidegate.cluster.simulation import draw_faults, simulate_job
from tidegate.connectors.memory import CollectSink

SEEDS = range(int(os.environ.get("CHANGELOG_FIRST_SEED", "0")), int(os.environ.get("CHANGELOG_SEEDS", "10")))
SCHEMA = dict.fromkeys("abc", pl.Int64)
INTEGER_AGGREGATES = [
    (tg.Count(), "count(*)"),
    (tg.Count("b"), "count(b)"),
    (tg.Count(where=tg.col("c") > 3), "count(*) FILTER (c > 3)"),
    (tg.Sum("c"), "coalesce(sum(c), 0)"),
    (tg.Min("c"), "min(c)"),
    (tg.Max("c"), "max(c)"),
    (tg.Max("b", where=tg.col("c") < 9), "max(b) FILTER (c < 9)"),
    (tg.CountDistinct("c"), "count(DISTINCT c)"),
]
OTHER_AGGREGATES = [
    (tg.Mean("c"), "avg(c)"),
    (tg.Sum(tg.col("c") / 3), "coalesce(sum(c / 3), 0)"),
    (tg.Variance("c"), "var_samp(c)"),
    (tg.StdDev("c", ddof=0), "stddev_pop(c)"),
    (tg.Quantile("c", 0.25), "quantile_cont(c, 0.25)"),
    (tg.List("c"), "coalesce(list(c ORDER BY c) FILTER (c IS NOT NULL), [])"),
    (tg.Min(tg.col("c").cast(pl.String)), "min(c::VARCHAR)"),
]


class Relation(NamedTuple):
    """A stream with the integer columns a, b and c, and the query for its final table."""

    stream: tg.Stream
    query: str


class PlanGenerator:
    def __init__(self, rng, job):
        self.rng, self.job, self.database, self.table_numbers = rng, job, duckdb.connect(config={"threads": 1}), count()

    def draw_value(self, limit):
        return None if self.rng.random() < 0.1 else self.rng.randrange(limit)

    def draw_source(self):
        rng, is_table = self.rng, self.rng.random() < 0.7
        records = [
            {"a": rng.randrange(15), "b": self.draw_value(5), "c": self.draw_value(30), "deleted": rng.random() < 0.25}
            for _ in range(rng.randrange(1, 50 if is_table else 20))
        ]
        rows = [row for row in {r["a"]: r for r in records}.values() if not row["deleted"]] if is_table else records
        name = f"t{next(self.table_numbers)}"
        self.database.execute(f"CREATE TABLE {name} (a BIGINT, b BIGINT, c BIGINT)")
        for row in rows:
            self.database.execute(f"INSERT INTO {name} VALUES (?, ?, ?)", [row[column] for column in SCHEMA])
        stream = self.job.read(rng.choice([records, pl.DataFrame(records, SCHEMA | {"deleted": pl.Boolean})]))
        stream = stream.upsert(key="a", deleted="deleted") if is_table else stream
        return Relation(stream.select(*SCHEMA), f"FROM {name}")

    def draw_relation(self, depth):
        if not depth:
            return self.draw_source()
        stream, query = relation = self.draw_relation(depth - 1)
        match self.rng.choice(["filter", "project", "distinct", "union", "aggregate", "aggregate", *["join"] * 4]):
            case "filter":
                return Relation(stream.filter(tg.col("c") > 4).rebalance(), f"FROM ({query}) WHERE c > 4")
            case "project":
                stream = stream.select(a="b", b=tg.col("c") % 3, c="a")
                return Relation(stream, f"SELECT t.b AS a, t.c % 3 AS b, t.a AS c FROM ({query}) t")
            case "distinct":
                stream = stream.key_by("b", "c").aggregate().select("b", "c", a="b").select(*SCHEMA)
                return Relation(stream, f"SELECT DISTINCT b AS a, b, c FROM ({query})")
            case "union":
                other = self.draw_relation(depth - 1)
                return Relation(stream.union(other.stream), f"({query}) UNION ALL ({other.query})")
            case "aggregate":
                return self.draw_aggregate(relation, self.rng.sample(INTEGER_AGGREGATES, 2), "bc")
        return self.draw_join(relation, relation if self.rng.random() < 0.2 else self.draw_relation(depth - 1))

    def draw_aggregate(self, relation, aggregates, names):
        named = {f"result_{name}": aggregate for name, (aggregate, _) in zip(names, aggregates)}
        results = ", ".join(f"{sql} AS {name}" for name, (_, sql) in zip(names, aggregates))
        renamed = {name: f"result_{name}" for name in names}
        if key := self.rng.choice(["a", "b", "b", None]):
            stream = relation.stream.key_by(key).aggregate(**named).select(a=key, **renamed)
            return Relation(stream, f"SELECT t.{key} AS a, {results} FROM ({relation.query}) t GROUP BY t.{key}")
        stream = relation.stream.aggregate(**named).select(a=tg.lit(1, pl.Int64), **renamed)
        return Relation(stream, f"SELECT 1 AS a, {results} FROM ({relation.query})")

    def draw_join(self, left, right):
        how = self.rng.choice(["inner", "left", "right", "full", "semi", "anti"])
        left_key, right_key = self.rng.choice("ab"), self.rng.choice("ab")
        keys, condition, predicate = self.rng.choice(
            [
                (1, None, f"l.{left_key} = r.{right_key}"),
                (1, tg.col("c") < tg.col("c_right"), f"l.{left_key} = r.{right_key} AND l.c < r.c"),
                (0, tg.col("c") == tg.col("c_right") + 1, "l.c = r.c + 1"),
            ]
        )
        stream = add_join(left.stream, right.stream, [left_key] * keys, [right_key] * keys, how, condition=condition)
        joined = f"FROM ({left.query}) l {how} JOIN ({right.query}) r ON {predicate}"
        if how in ("semi", "anti"):
            return Relation(stream, f"SELECT l.* {joined}")
        return Relation(stream.select("a", b="b_right", c="c_right"), f"SELECT l.a, r.b, r.c {joined}")


def to_hashable(value):
    return tuple(value) if isinstance(value, list) else value


def normalize_rows(rows):
    def normalize_value(value):
        return round(float(value), 6) + 0.0 if isinstance(value, int | float) else to_hashable(value)

    return sorted((tuple(map(normalize_value, row)) for row in rows), key=repr)


@pytest.mark.parametrize("seed", SEEDS)
def test_final_table_matches_duckdb(seed, tmp_path):
    rng = random.Random(seed)
    job = tg.Job("random", parallelism=rng.randint(1, 3), batch_size=rng.choice([3, 10, 100]), checkpoint_every="30ms")
    generator = PlanGenerator(rng, job)
    relation = generator.draw_relation(rng.randint(1, 3))
    if rng.random() < 0.5:
        relation = generator.draw_aggregate(relation, rng.sample(INTEGER_AGGREGATES + OTHER_AGGREGATES, 5), "vwxyz")
    expected = normalize_rows(generator.database.execute(relation.query).fetchall())
    relation.stream.to_changelog().write(sink := CollectSink(str(tmp_path / "output")))

    def simulate_run(name, faults):
        result = simulate_job(*job._build_job_spec(), tmp_path / name, seed=seed, faults=faults, timeout=float("inf"))
        assert result.status.state == "finished", result.status.error
        weights = Counter()
        for *values, operation in (row for batch in sink.read_batches() for row in tg.to_frame(batch).rows()):
            weights[tuple(map(to_hashable, values))] += 1 if operation == "insert" else -1
        assert not -weights, f"Rows were deleted but not inserted: {relation.query}"
        assert normalize_rows(weights.elements()) == expected, relation.query
        shutil.rmtree(sink.directory, ignore_errors=True)
        return result

    baseline = simulate_run("baseline", ())
    simulate_run("crashes", draw_faults(seed, baseline.injection_point_counts, 3, kinds=("crash", "rescale")))
