"""Random queries give DuckDB's table, also across simulated crashes.

Set TIDEGATE_SQL_SEEDS to a number of seeds for a long run.
"""

import os
import random
from collections import Counter
from datetime import datetime, timedelta

import duckdb
import polars as pl
import pytest

import tidegate as tg
from tidegate.connectors.discard import DiscardSink

SEED_COUNT = int(os.environ.get("TIDEGATE_SQL_SEEDS", "8"))
SCHEMA = {"a": pl.Int64, "b": pl.Int64, "s": pl.String, "ts": pl.Datetime("ms")}


def create_table(rng):
    """Timestamps are unique, and less than 3 s out of order."""
    rows = [
        (
            rng.choice([None, *range(4)]),
            rng.choice([None, *range(-5, 9)]),
            rng.choice([None, "", "x", "xy", "Z"]),
            datetime(2024, 1, 1) + timedelta(seconds=second),
        )
        for second in sorted(rng.sample(range(60), 25), key=lambda second: second + rng.uniform(0, 3))
    ]
    return pl.DataFrame(rows, SCHEMA, orient="row")


class QueryGenerator:
    """Every query has the columns a, b and s. `«flink¦duckdb»` marks text that differs between the two dialects."""

    def __init__(self, rng):
        self.rng, self.alias_count = rng, 0

    def create_alias(self):
        self.alias_count += 1
        return f"q{self.alias_count}"

    def generate_number(self, aliases, depth=2):
        choose = self.rng.choice
        if depth == 0 or self.rng.random() < 0.4:
            return choose([f"{choose(aliases)}.a", f"{choose(aliases)}.b"])
        first, second = (self.generate_number(aliases, depth - 1) for _ in range(2))
        return choose(
            [
                f"({first} {choose('+-*')} {second})",
                f"({first} «/¦//» NULLIF({second}, 0))",
                f"({first} % 3)",
                f"COALESCE({first}, {second}, 1)",
                f"«CHAR_LENGTH¦length»({choose(aliases)}.s)",
                f"CASE WHEN {self.generate_condition(aliases, depth - 1)} THEN {first} ELSE {second} END",
            ]
        )

    def generate_condition(self, aliases, depth=1):
        choose, number = self.rng.choice, self.generate_number(aliases, depth)
        if depth and self.rng.random() < 0.3:
            first, second = (self.generate_condition(aliases, depth - 1) for _ in range(2))
            return f"{choose(['', 'NOT '])}({first} {choose(['AND', 'OR'])} {second})"
        operator = choose(["<", "<>", ">=", "IS DISTINCT FROM"])
        tests = [
            f"{operator} {self.generate_number(aliases, depth)}",
            "IS NOT NULL",
            "NOT IN (1, 2)",
            "BETWEEN 0 AND 5",
        ]
        return f"({number} {choose(tests)})"

    def generate_query(self, depth):
        if depth == 0:
            return self.rng.choice([self.generate_scan, self.generate_scan, self.generate_timed_query])()
        left, right = self.create_alias(), self.create_alias()
        source = f"({self.generate_query(depth - 1)}) {left}"
        other = f"({self.generate_query(self.rng.randrange(depth))}) {right}"
        generators = [self.generate_join, self.generate_aggregate, self.generate_subquery, self.generate_set_operation]
        return self.rng.choice([*generators, self.generate_top_n])(left, source, right, other)

    def generate_items(self, aliases):
        return f"{self.generate_number(aliases)} AS a, {self.generate_number(aliases)} AS b, {aliases[-1]}.s"

    def generate_scan(self):
        table = self.rng.choice("tu")
        return f"SELECT {self.generate_items([table])} FROM {table} WHERE {self.generate_condition([table])}"

    def generate_timed_query(self):
        choose, size = self.rng.choice, self.rng.choice([4, 8])
        frame = choose(["ROWS 2 PRECEDING", f"RANGE INTERVAL '{size}' SECOND PRECEDING", "ROWS UNBOUNDED PRECEDING"])
        name, slide = choose([("TUMBLE", size), ("HOP", 2)])
        intervals = f"INTERVAL '2' SECOND, INTERVAL '{size}' SECOND" if name == "HOP" else f"INTERVAL '{size}' SECOND"

        def generate_windows(table):
            bounds = "TIMESTAMP '2024-01-01' + to_seconds(r) AS window_start, "
            bounds += f"window_start + to_seconds({size}) AS window_end"
            joined = f"{table}, range(-8, 60, {slide}) x(r) WHERE ts >= window_start AND ts < window_end"
            function = f"TABLE({name}(TABLE {table}, DESCRIPTOR(ts), {intervals}))"
            return f"(SELECT «* FROM {function}¦{table}.*, {bounds} FROM {joined}»)"

        how, bounds = choose(["", "LEFT", "RIGHT", "FULL"]), "window_start, window_end"
        interval = f"u.ts BETWEEN t.ts - INTERVAL '{size}' SECOND AND t.ts + INTERVAL '3' SECOND"
        same_window = "t.window_start = u.window_start AND t.window_end = u.window_end"
        return choose(
            [
                f"SELECT a, {choose(['SUM', 'MIN', 'COUNT'])}(b) "
                f"OVER (PARTITION BY a ORDER BY ts {frame}) AS b, s FROM t",
                f"SELECT a, {choose(['RANK', 'DENSE_RANK'])}() OVER (PARTITION BY a ORDER BY ts) AS b, s "
                "FROM (SELECT * FROM t UNION ALL SELECT * FROM u)",
                f"SELECT a, b, LISTAGG(s) OVER (PARTITION BY a ORDER BY ts {frame}) AS s FROM t",
                "SELECT t.a, x.b, x.s FROM t, LATERAL (SELECT * FROM u WHERE u.a = t.a ORDER BY ts DESC LIMIT 2) x",
                "SELECT LAG(b, 2, 9) OVER (PARTITION BY s ORDER BY ts) AS a, b, s FROM t",
                "SELECT a, b, s FROM t "
                f"QUALIFY ROW_NUMBER() OVER (PARTITION BY a ORDER BY ts {choose(['', 'DESC'])}) = 1",
                f"SELECT a, SUM(b) AS b, MAX(s) AS s FROM {generate_windows('t')} GROUP BY a, {bounds}",
                f"SELECT a, SECOND(window_end) AS b, s FROM {generate_windows('t')}",
                f"SELECT a, b, s FROM {generate_windows('t')} "
                f"QUALIFY ROW_NUMBER() OVER (PARTITION BY {bounds} ORDER BY ts) <= 2",
                f"SELECT t.a, u.b, u.s FROM t {how} JOIN u ON t.a = u.a AND {interval} "
                f"AND {self.generate_condition('tu')}",
                f"SELECT t.a, u.b, u.s FROM {generate_windows('t')} t "
                f"{how} JOIN {generate_windows('u')} u ON t.a = u.a AND {same_window}",
                f"SELECT a, b, s FROM t WHERE {choose(['', 'NOT'])} EXISTS "
                f"(SELECT * FROM u WHERE t.a = u.a AND {interval})",
                "SELECT COUNT(*) AS a, SUM(u.b) AS b, MIN(t.s) AS s "
                f"FROM t JOIN u ON t.a = u.a AND {interval} "
                "GROUP BY «TUMBLE(t.ts, INTERVAL '10' SECOND)¦second(t.ts) // 10»",
            ]
        )

    def generate_join(self, left, source, right, other):
        choose, aliases = self.rng.choice, [left, right]
        key = f"{left}.a {choose(['=', '=', 'IS NOT DISTINCT FROM'])} {right}.{choose('ab')}"
        on = f"({key}) AND {self.generate_condition(choose([[left], [right], aliases]))}"
        where = choose(["TRUE", self.generate_condition([choose(aliases)])])
        how = choose(["", "LEFT", "RIGHT", "FULL"])
        return f"SELECT {self.generate_items(aliases)} FROM {source} {how} JOIN {other} ON {on} WHERE {where}"

    def generate_aggregate(self, left, source, *_):
        choose = self.rng.choice
        call = choose(["SUM(", "MIN(", "MAX(", "COUNT(", "COUNT(DISTINCT ", "SUM(DISTINCT "])
        call += self.generate_number([left]) + choose([")", f") FILTER (WHERE {self.generate_condition([left])})"])
        keys, having = (
            choose(["a, s", "ROLLUP (a, s)", "CUBE (a, s)"]),
            choose(["COUNT(*) > 0", "COUNT(b) BETWEEN 1 AND 3"]),
        )
        return (
            f"SELECT a, CAST({call} AS BIGINT) AS b, s FROM {source} GROUP BY {keys} HAVING {having} AND COUNT(*) > 0"
        )

    def generate_subquery(self, left, source, right, other):
        choose = self.rng.choice
        where = choose([self.generate_condition([right]), f"{right}.a = {left}.a"])
        test = choose(
            [
                f"{left}.b {choose(['IN', 'NOT IN', '> ALL', '<= ANY'])} (SELECT {right}.b FROM {other} WHERE {where})",
                f"{choose(['', 'NOT'])} EXISTS (SELECT 1 FROM {other} WHERE {where} AND {right}.b > {left}.b)",
                f"{left}.b >= (SELECT {choose(['MIN', 'COUNT'])}({right}.b) FROM {other} WHERE {where})",
            ]
        )
        value = f"CASE WHEN {test} THEN 1 WHEN NOT ({test}) THEN 0 END"
        return choose(
            [f"SELECT * FROM {source} WHERE {test}", f"SELECT {left}.a, {value} AS b, {left}.s FROM {source}"]
        )

    def generate_set_operation(self, left, source, right, other):
        operator = f"{self.rng.choice(['UNION', 'INTERSECT', 'EXCEPT'])} {self.rng.choice(['', 'ALL'])}"
        return f"SELECT * FROM {source} {operator} SELECT * FROM {other}"

    def generate_top_n(self, left, source, *_):
        ranking, limit = self.rng.choice(["ROW_NUMBER", "RANK", "DENSE_RANK"]), self.rng.choice(["<= 2", "= 1", "= 2"])
        rank = f"{ranking}() OVER (PARTITION BY a ORDER BY b DESC NULLS FIRST, s«¦ NULLS FIRST»)"
        return f"SELECT r AS a, b, s FROM (SELECT *, {rank} AS r FROM {source}) WHERE r {limit}"


def select_dialect(text, index):
    parts = [part.split("»") for part in text.split("«")]
    return parts[0][0] + "".join(choices.split("¦")[index] + rest for choices, rest in parts[1:])


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_query_matches_duckdb(seed):
    rng = random.Random(seed)
    tables, text = {name: create_table(rng) for name in "tu"}, QueryGenerator(rng).generate_query(rng.choice([0, 1, 2]))
    database = duckdb.connect(config={"threads": 1})
    for name, table in tables.items():
        database.execute(f"CREATE TABLE {name} (a BIGINT, b BIGINT, s VARCHAR, ts TIMESTAMP)")
        database.executemany(f"INSERT INTO {name} VALUES (?, ?, ?, ?)", table.rows())
    job = tg.Job(parallelism=rng.choice([1, 2, 3]), batch_size=rng.choice([4, 100]))
    streams = {name: job.read(table, time="ts", max_delay="3s") for name, table in tables.items()}

    result = job.sql(select_dialect(text, 0), **streams)

    expected = Counter(database.execute(select_dialect(text, 1)).fetchall())
    assert Counter(map(tuple, result.collect(inline=True))) == expected, select_dialect(text, 0)
    if seed % 10 == 0:
        result.write(DiscardSink())
        assert tg.testing.crash_test(job, seeds=[seed])
