"""`job.sql` among Python steps: tables of any stream, functions, parameters, plans and saved state."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import polars as pl
import pytest

import tidegate as tg
from tidegate.connectors.discard import DiscardSink
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.stateless import Filter
from tidegate.runtime.compiled.scalar_function import ScalarFunction

EVENTS = [{"ts": 1, "k": "a", "v": 1}, {"ts": 12, "k": "a", "v": 2}, {"ts": 13, "k": "b"}]


def run_query(text, **options):
    job = tg.Job(batch_size=1)
    stream = job.read(EVENTS, time="ts", time_unit="s")
    return Counter(map(tuple, job.sql(text, t=stream, **options).collect(inline=True)))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT * FROM t WHERE v IS NULL", [(13, "b", None)]),
        ("SELECT COUNT(*) FROM t", [(3,)]),
        ("SELECT 1 + 1", [(2,)]),
        ("SELECT n, UPPER(s) FROM (VALUES (1, 'a'), (2, NULL)) AS x (n, s)", [(1, "A"), (2, None)]),
        ("VALUES ROW(1, 'a')", [(1, "a")]),
        ("(SELECT k FROM t) INTERSECT (SELECT 'a')", [("a",)]),
        ("SELECT * FROM ((SELECT 1) UNION ALL (SELECT 2))", [(1,), (2,)]),
        ("SELECT ts FROM t ORDER BY v DESC LIMIT 1 OFFSET 1", [(1,)]),
        ("SELECT ts FROM t ORDER BY 1 DESC FETCH FIRST 1 ROWS ONLY", [(13,)]),
        ("SELECT COUNT(*) FROM (SELECT * FROM t LIMIT 2)", [(2,)]),
        (
            "SELECT k AS name, LISTAGG(k, '+'), ARRAY_AGG(v) FROM t GROUP BY name",
            [("a", "a+a", "[1, 2]"), ("b", "b", "[None]")],
        ),
        ("SELECT ARRAY_AGG(-v IGNORE NULLS), LISTAGG(k ORDER BY ts DESC) FROM t", [("[-1, -2]", "b,a,a")]),
        (
            "SELECT LISTAGG(CAST(20 - ts AS STRING)) OVER (ORDER BY ts ROWS 1 PRECEDING) FROM t",
            [("19",), ("19,8",), ("8,7",)],
        ),
        (
            "SELECT COLLECT(k)['a'], PERCENTILE(ts, 0.25), JSON_ARRAYAGG(v), JSON_OBJECTAGG(k || ts VALUE v) FROM t",
            [(2, 6.5, "[1,2]", '{"a1":1,"a12":2,"b13":null}')],
        ),
        ("SELECT k, SUM(ts) AS total FROM t GROUP BY k HAVING total = 13 AND k > 'a'", [("b", 13)]),
        ("SELECT ARRAY[k], COUNT(*) FROM t GROUP BY ARRAY[k]", [("['a']", 2), ("['b']", 1)]),
        ("SELECT SUM(IF(ts IN (SELECT v + 11 FROM t), ts, 0)), MAX(ts - (SELECT MAX(v) FROM t)) FROM t", [(25, 11)]),
        ("SELECT ts FROM t UNION ALL SELECT COUNT(*) FROM t", [(1,), (12,), (13,), (3,)]),
        (
            "SELECT ts, SECOND(window_end) FROM SESSION(TABLE t, DESCRIPTOR(ts), INTERVAL '2' SECOND) WHERE k = 'a'",
            [(1, 3), (12, 15)],
        ),
        ("SELECT VAR_POP(v), COUNT(DISTINCT k, v), FIRST_VALUE(k), LAST_VALUE(v) FROM t", [(0.25, 2, "a", 2)]),
        (
            "SELECT k, GROUPING(k), SUM(ts) FROM t GROUP BY GROUPING SETS ((k), ())",
            [("a", 0, 13), ("b", 0, 13), (None, 1, 26)],
        ),
        ("SELECT k, n FROM t FULL JOIN (VALUES ('z', 0)) x (k, n) USING (k) WHERE v IS NULL", [("b", None), ("z", 0)]),
        ("SELECT t.ts FROM t JOIN (t x JOIN t y ON x.v = y.ts) ON t.ts = y.ts", [(1,)]),
        ("SELECT ts, (SELECT x.k FROM t x WHERE x.ts = t.v) FROM t", [(1, "a"), (12, None), (13, None)]),
        ("SELECT e, i FROM t, UNNEST(ARRAY[v, 5]) WITH ORDINALITY AS x (e, i) WHERE ts = 1", [(1, 1), (5, 2)]),
        (
            "SELECT ts, e FROM t LEFT JOIN UNNEST(IF(v = 1, ARRAY[7], NULL)) x (e) ON TRUE",
            [(1, 7), (12, None), (13, None)],
        ),
        ("SELECT * FROM UNNEST(MAP['a', 1])", [("a", 1)]),
        ("SELECT ROW_NUMBER() OVER (PARTITION BY k ORDER BY ts) FROM t", [(1,), (2,), (1,)]),
        ("SELECT SUM(v) OVER (ORDER BY PROCTIME() ROWS 1 PRECEDING) FROM t", [(1,), (3,), (2,)]),
        (
            "SELECT window_start, COUNT(*) FROM TUMBLE(DATA => TABLE t, TIMECOL => DESCRIPTOR(ts), "
            "SIZE => INTERVAL '10' SECOND, "
            "`OFFSET` => INTERVAL '3' SECOND) GROUP BY window_start, window_end HAVING COUNT(v) = 0",
            [(datetime(1970, 1, 1, 0, 0, 13), 1)],
        ),
        (
            "WITH w AS (SELECT window_time AS at, COUNT(*) AS n "
            "FROM TUMBLE(TABLE t, DESCRIPTOR(rowtime), INTERVAL '1' SECOND) "
            "GROUP BY window_start, window_end, window_time) SELECT SECOND(window_end), SUM(n) "
            "FROM CUMULATE(TABLE w, DESCRIPTOR(at), INTERVAL '10' SECOND, INTERVAL '20' SECOND) "
            "GROUP BY window_start, window_end",
            [(10, 1), (20, 3)],
        ),
        (
            "SELECT ts, SECOND(window_start), SECOND(window_end) "
            "FROM CUMULATE(TABLE t, DESCRIPTOR(ts), INTERVAL '10' SECOND, INTERVAL '20' SECOND) WHERE k = 'a'",
            [(1, 0, 10), (1, 0, 20), (12, 0, 20)],
        ),
    ],
)
def test_query_over_a_list_of_dicts(query, expected):
    job = tg.Job(batch_size=1)

    rows = job.sql(query, t=job.read(EVENTS, time="ts", time_unit="s")).collect(inline=True)

    actual = [tuple(str(value) if isinstance(value, list) else value for value in row) for row in rows]
    assert Counter(actual) == Counter(expected)


@dataclass
class Word:
    text: str
    length: int


def test_sql_and_python_steps_mix_in_both_directions():
    def measure_word(row) -> Word:
        return Word(row["k"] * row["ts"], row["ts"])

    job = tg.Job()
    typed = job.sql("SELECT * FROM t WHERE length / 2 = 6", t=job.read(EVENTS).map(measure_word))
    untyped = typed.map(lambda row: {"first": row.text[0], "n": row.length})

    result = job.sql("SELECT UPPER(`first`) AS k, SUM(n * 2) AS n FROM t WHERE n > 12 GROUP BY `first`", t=untyped)

    assert [dict(row) for row in result.collect(inline=True)] == [{"k": "B", "n": 26}]


def test_parameters_stay_values():
    text = "a' OR 'x' = 'x"

    assert run_query("SELECT ? FROM t WHERE k = ? OR v = ?", parameters=[text, text, 2]) == {(text,): 1}
    assert run_query("SELECT ts FROM t WHERE v >= :least AND ts > :least", parameters={"least": 1}) == {(12,): 1}


def test_function_is_called_for_null_and_not_in_a_skipped_branch():
    def describe_value(value) -> str:
        return "none" if value is None else "some"

    functions = {"describe_value": describe_value, "invert": lambda value: 1 / (value - 2)}

    rows = run_query("SELECT describe_value(v), IF(v <> 2, invert(v), 0) FROM t", functions=functions)

    assert rows == Counter([("some", -1.0), ("some", 0.0), ("none", 0.0)])


def test_function_is_called_once_for_each_row(tmp_path):
    def log_call(value) -> str:
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return str(value)

    query = "SELECT log_call(ts) FROM t WHERE CAST(log_call(ts) AS INT) > 5"

    assert run_query(query, functions={"log_call": log_call}) == Counter([("12",), ("13",)])
    assert (tmp_path / "calls").read_text() == "xxx"


@pytest.mark.parametrize(
    "source",
    [
        "t",
        "TUMBLE((SELECT *, PROCTIME() p FROM t), DESCRIPTOR(p), INTERVAL '9999' DAY) GROUP BY window_start, window_end",
    ],
)
def test_ordered_aggregates_follow_arrival_without_event_time(source):
    job = tg.Job(batch_size=2)
    stream = job.read([{"s": text} for text in (None, "b", "d", "a", "e", "c", None)])

    rows = job.sql(f"SELECT FIRST_VALUE(s), LAST_VALUE(s), LISTAGG(s) FROM {source}", t=stream).collect(inline=True)

    assert list(map(tuple, rows)) == [("b", "c", "b,d,a,e,c")]


def test_order_by_time_sorts_the_stream():
    job = tg.Job(parallelism=2, batch_size=1)
    stream = job.read([{"ts": ts} for ts in (3, 1, 2, 6, 4, 5)], time="ts", time_unit="s", max_delay="3s")

    assert [row.ts for row in job.sql("SELECT * FROM t ORDER BY ts", t=stream).collect(inline=True)] == [*range(1, 7)]


def test_function_is_compiled_for_a_large_input():
    def add_tax(price, rate):
        return price + price * rate // 100

    function, prices = ScalarFunction(add_tax, pl.Int64(), allows_compilation=True), range(50_000)

    results = function(pl.DataFrame({"price": prices, "rate": 25}))

    assert results.to_list() == [add_tax(price, 25) for price in prices]
    assert function.allows_compilation and function._executor is not None


def test_lookup_matches_several_rows_and_applies_its_condition():
    job = tg.Job()
    table = job.read(pl.DataFrame({"k": ["a", "a", "a", "b"], "least": [0, 1, 2, 0]}))
    query = "SELECT ts, s.k, least FROM t LEFT JOIN s FOR SYSTEM_TIME AS OF PROCTIME() ON t.k = s.k AND v > least"

    rows = job.sql(query, t=job.read(EVENTS), s=table).collect(inline=True)

    assert Counter(map(tuple, rows)) == Counter([(1, "a", 0), (12, "a", 0), (12, "a", 1), (13, None, None)])


def test_temporal_join_reads_the_versions_of_an_upsert_stream():
    job = tg.Job()
    changes = pl.DataFrame({"at": [0, 5, 6, 7], "k": ["a", "a", "b", "b"], "rate": [10, 20, 30, None]})
    rates = job.read(changes, time="at", time_unit="s").upsert("k", deleted=tg.col("rate").is_null())
    query = "SELECT ts, rate FROM t JOIN rates FOR SYSTEM_TIME AS OF t.ts AS r ON t.k = r.k"

    rows = job.sql(query, t=job.read(EVENTS, time="ts", time_unit="s"), rates=rates).collect(inline=True)

    assert sorted(map(tuple, rows)) == [(1, 10), (12, 20)]


def build_plan(query):
    job = tg.Job()
    tables = {name: job.read(pl.DataFrame(EVENTS), time="ts", time_unit="s", max_delay="1s") for name in "tu"}
    job.sql(query, **tables).write(DiscardSink())
    return job._build_physical_plan().logical_plan


def test_filters_and_pruning_reach_the_sources_of_a_join():
    nodes = build_plan("SELECT t.v FROM (SELECT * FROM t) t, u WHERE t.k = u.k AND u.k > 'a'").nodes

    assert [node.columns for node in nodes if isinstance(node, Scan)] == [("k", "ts", "v"), ("k", "ts")]
    assert [node.inputs[0].node.name for node in nodes if isinstance(node, Filter)] == ["time of a DataFrame #2"]


def test_saved_state_does_not_depend_on_formatting():
    def describe_states(query):
        nodes = [node for node in build_plan(query).nodes if node.describe_state() and not node.is_sink]
        return [
            (node.name, node.describe_state(), node.input_properties.schema if node.inputs else None) for node in nodes
        ]

    original = "SELECT UPPER(a.k), SUM(a.v + b.v), COUNT(*) FROM t a JOIN u b ON a.ts = b.v GROUP BY UPPER(a.k)"
    reformatted = """
        select count(1) as n, upper(`x`.k) as name, sum( (x.v+y.v) ) total  -- A comment.
        from t as x inner join u as y on (x.ts = y.v)
        group by name;"""

    assert describe_states(original) == describe_states(reformatted)
    assert describe_states(original) != describe_states(original.replace("+", "-"))


def test_random_functions_have_a_value_for_each_row():
    job = tg.Job()
    query = "SELECT COUNT(DISTINCT UUID()), COUNT(DISTINCT RAND()), COUNT(DISTINCT IF(n > 0, UUID(), NULL)) FROM t"

    rows = job.sql(query, t=job.read(pl.DataFrame({"n": range(100)}))).collect(inline=True)

    assert list(map(tuple, rows)) == [(100, 100, 99)]
