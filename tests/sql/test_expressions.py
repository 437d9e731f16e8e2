"""Scalar expressions give Flink's results, on constants and on columns."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import polars as pl
import pytest

import tidegate as tg
from tidegate.planner.sql.binder import Binder
from tidegate.planner.sql.parsing import parse_query
from tidegate.planner.sql.relations import Constants
from tidegate.planner.sql.scope import Environment, build_scope
from tidegate.runtime.values.to_python import series_to_list

ROW = pl.DataFrame(
    {
        "n": [-7],
        "zero": [0],
        "missing": pl.Series([None], dtype=pl.Int64),
        "x": [2.5],
        "d": pl.Series([Decimal("1.25")], dtype=pl.Decimal(5, 2)),
        "s": ["héllo wörld"],
        "empty": pl.Series([None], dtype=pl.String),
        "ts": [datetime(2024, 1, 31, 13, 4, 5, 60_000)],
        "tags": [["b", "a", None]],
        "address": [{"city": "Oslo", "zip": 150}],
        "doc": ['{"a": {"b": [1, "x", true]}, "c": null}'],
    }
)

CASES = {
    "n / 2": -3,
    "n % 2": -1,
    "MOD(7, n + 3)": 3,
    "-n * 2 + 1": 15,
    "x / zero": float("inf"),
    "d * d": Decimal("1.5625"),
    "d / 3": Decimal("0.4166666666667"),
    "d + n": Decimal("-5.75"),
    "d * x": 3.125,
    "ROUND(d, 1)": Decimal("1.3"),
    "ROUND(x)": 3.0,
    "ROUND(n * 5, -1)": -40,
    "TRUNCATE(d, 1)": Decimal("1.2"),
    "FLOOR(-d)": Decimal("-2"),
    "CEIL(x)": 3.0,
    "POWER(n, 2)": 49.0,
    "LOG(2, -n + 1)": 3.0,
    "ABS(n) + SIGN(n)": 6,
    "CAST(d AS DECIMAL(3, 1))": Decimal("1.3"),
    "TRY_CAST(d * 1000 AS DECIMAL(3, 1))": None,
    "CAST(-x AS INT)": -2,
    "TRY_CAST(x * 1e20 AS INT)": None,
    "CAST(tags AS STRING) || CAST(address AS STRING)": "[b, a, NULL](Oslo, 150)",
    "MOD(n - 9223372036854775801, 3)": -2,
    "CASE WHEN n > 0 THEN n * 9223372036854775807 WHEN zero = 0 THEN n - 1 ELSE 1 / zero END": -8,
    "ROUND((x - 1.5) * 1.005, 2)": 1.01,
    "CONCAT(s, n)": "héllo wörld-7",
    "SPLIT_INDEX(LEFT(s, 0), ',', 0)": None,
    "STR_TO_MAP('a=1,b=2')['b']": "2",
    "ELT(n + 9, 'a', s)": "héllo wörld",
    "DECODE(ENCODE(s, 'UTF-8'), 'ISO-8859-1') || DECODE(x'21', 'UTF-8')": "hÃ©llo wÃ¶rld!",
    "SHA2(s, 224) = SHA224(s)": True,
    "TYPEOF(d)": "DECIMAL(5, 2)",
    "REGEXP_EXTRACT(s, '(?<= )w.', 0)": "wö",
    "REGEXP(s, LEFT(s, 1) || '.l')": True,
    "REGEXP_INSTR(s, 'l+')": 3,
    "TO_TIMESTAMP('2024-01', 'yyyy-MM')": datetime(2024, 1, 1),
    "UNIX_TIMESTAMP('1970-01-01 08:00:01 +0800', 'yyyy-MM-dd HH:mm:ss X')": 1,
    "CONVERT_TZ('2024-03-10 02:30:00', 'America/New_York', 'GMT-01:30')": "2024-03-10 06:00:00",
    "TO_TIMESTAMP_LTZ('2024-01-01 09', 'yyyy-MM-dd HH', 'Asia/Tokyo')": datetime(2024, 1, 1, tzinfo=UTC),
    "ARRAY_POSITION(tags, 'a') + ELEMENT(ARRAY[n])": -5,
    "ARRAY_SLICE(ARRAY_REMOVE(tags, 'a'), -2, 1)": ["b"],
    "ARRAY_UNION(tags, ARRAY['a', 'c'])": ["b", "a", None, "c"],
    "ARRAY_EXCEPT(ARRAY[n, 2, 2], ARRAY_INTERSECT(ARRAY[2, 3], ARRAY[2]))": [-7, 2],
    "MAP_UNION(MAP['a', 1], MAP_FROM_ARRAYS(ARRAY['a'], ARRAY[2]))['a']": 2,
    "JSON_VALUE(doc, 'lax $.z' DEFAULT 'empty' ON EMPTY DEFAULT 'error' ON ERROR)": "empty",
    "JSON_VALUE(doc, '$.z' RETURNING INT DEFAULT 1 ON EMPTY DEFAULT 2 ON ERROR)": 2,
    """JSON_VALUE('{"price": 1.50}', '$.price')""": "1.50",
    "JSON_QUERY(doc, '$.*.b[0]')": "[1]",
    "JSON_QUERY(doc, '$.a.b[1]' WITH CONDITIONAL ARRAY WRAPPER)": '["x"]',
    "JSON_QUERY(doc, '$.a.b' RETURNING ARRAY<STRING>)": ["1", "x", "true"],
    "doc IS JSON OBJECT AND doc IS NOT JSON ARRAY": True,
    "JSON_UNQUOTE(JSON_QUOTE(s))": "héllo wörld",
    "CAST(x / 20 AS DECIMAL(4, 2))": Decimal("0.13"),
    "CAST(x * 1e7 AS STRING)": "2.5E7",
    "CAST(n > 0 AS STRING)": "FALSE",
    "CAST(' 12 ' AS INT)": 12,
    "CAST('yes' AS BOOLEAN)": True,
    "TRY_CAST(s AS DOUBLE)": None,
    "CAST(s AS VARCHAR(2))": "hé",
    "CAST(ts AS STRING)": "2024-01-31 13:04:05.060",
    "CAST(ts AS TIMESTAMP(0))": datetime(2024, 1, 31, 13, 4, 5),
    "CAST(ts AS TIME(0))": time(13, 4, 5),
    "CAST(ROW(n, s) AS ROW<a STRING, b STRING>)": {"a": "-7", "b": "héllo wörld"},
    "CASE WHEN zero <> 0 THEN n / zero ELSE 0 END": 0,
    "zero = 0 OR n / zero > 1": True,
    "COALESCE(n, CAST(s AS INT))": -7,
    "CASE n WHEN 1, -7 THEN 'hit' ELSE 'miss' END": "hit",
    "missing > 1 AND FALSE": False,
    "missing > 1 OR FALSE": None,
    "(missing > 1) IS UNKNOWN": True,
    "(missing > 1) IS NOT FALSE": True,
    "n NOT IN (1, NULL)": None,
    "n IN (zero, -7)": True,
    "(n, zero) IN ((1, 2), (-7, 0))": True,
    "n NOT BETWEEN 0 AND -9": True,
    "n BETWEEN SYMMETRIC 0 AND -9": True,
    "missing IS DISTINCT FROM NULL": False,
    "NULL = NULL": None,
    "n + NULL": None,
    "NULLIF(n, -7)": None,
    "GREATEST(n, missing)": None,
    "LEAST(n, x)": -7.0,
    "s || empty": None,
    "s || n": "héllo wörld-7",
    "CONCAT_WS('-', empty, s, 'x')": "héllo wörld-x",
    "SUBSTRING(s, n + 2)": "wörld",
    "SUBSTR(s, 0, 2)": "hé",
    "POSITION('w' IN s)": 7,
    "LOCATE('l', s, 5)": 10,
    "INSTR(s, 'z')": 0,
    "LEFT(s, 2) || RIGHT(s, 2)": "héld",
    "OVERLAY(s PLACING 'J' FROM 1)": "Jéllo wörld",
    "TRIM(LEADING 'h' FROM s)": "éllo wörld",
    "TRIM('  a ')": "a",
    "LPAD(s, 3, '*')": "hél",
    "RPAD('a', -n, 'xy')": "axyxyxy",
    "REPLACE(s, 'l', s)": "héhéllo wörldhéllo wörldo wörhéllo wörldd",
    "INITCAP('ab cD')": "Ab Cd",
    "SPLIT_INDEX(s, ' ', 2)": None,
    "s LIKE 'h_llo%'": True,
    "s NOT LIKE s": False,
    "'50%' LIKE '50!%' ESCAPE '!'": True,
    "s NOT LIKE '%!%' ESCAPE '!'": True,
    "s SIMILAR TO '(a|h)%d'": True,
    r"REGEXP_EXTRACT(s, '(\w+) ', 1)": "llo",
    "REGEXP_REPLACE(s, 'l+', '$0')": "hé$0o wör$0d",
    "MD5(LEFT(s, 0))": "d41d8cd98f00b204e9800998ecf8427e",
    "PARSE_URL('http://a.test/p?k=v&j=w', 'QUERY', 'j')": "w",
    "ts + INTERVAL '1' MONTH": datetime(2024, 2, 29, 13, 4, 5, 60_000),
    "ts - INTERVAL '1 01:00' DAY TO MINUTE": datetime(2024, 1, 30, 12, 4, 5, 60_000),
    "ts + n * INTERVAL '0.5' SECOND": datetime(2024, 1, 31, 13, 4, 1, 560_000),
    "DATE '2024-02-28' + INTERVAL '2' DAY": date(2024, 3, 1),
    "ts > '2024-01-31'": True,
    "ts > DATE '2024-01-31'": True,
    "TIMESTAMPADD(MONTH, n, ts)": datetime(2023, 6, 30, 13, 4, 5, 60_000),
    "TIMESTAMPDIFF(MONTH, ts, TIMESTAMP '2024-03-30 00:00:00')": 1,
    "TIMESTAMPDIFF(DAY, ts, TIMESTAMP '2024-01-29 14:00:00')": -1,
    "CEIL(ts TO HOUR)": datetime(2024, 1, 31, 14),
    "FLOOR(ts TO WEEK)": datetime(2024, 1, 28),
    "EXTRACT(DOW FROM ts) * 100 + QUARTER(ts)": 401,
    "DATE_FORMAT(ts, 'EEE d MMM yy ''at'' h a')": "Wed 31 Jan 24 at 1 PM",
    "TO_TIMESTAMP('31/01/2024 07', 'dd/MM/yyyy HH')": datetime(2024, 1, 31, 7),
    "TO_DATE(s)": None,
    "TO_TIMESTAMP_LTZ(x, 0)": datetime(1970, 1, 1, 0, 0, 2, 500_000, UTC),
    "FROM_UNIXTIME(zero)": "1970-01-01 00:00:00",
    "UNIX_TIMESTAMP('1970-01-02 00:00:00')": 86_400,
    "CONVERT_TZ('2024-07-01 00:00:00', 'UTC', 'Europe/Oslo')": "2024-07-01 02:00:00",
    "CURRENT_TIMESTAMP > ts AND RAND() < 1 AND CHAR_LENGTH(UUID()) = 36": True,
    "tags[1] || address.city": "bOslo",
    "tags[4]": None,
    "t.address.zip": 150,
    "CARDINALITY(tags)": 3,
    "ARRAY_JOIN(ARRAY_SORT(tags), '+', '?')": "?+a+b",
    "ARRAY_CONTAINS(ARRAY[1, -7], n)": True,
    "ARRAY_APPEND(ARRAY[n], 1)": [-7, 1],
    "MAP['a', n, 'b', 2]['a']": -7,
    "MAP['héllo wörld', 1][s]": 1,
    "JSON_VALUE(doc, '$.a.b[1]')": "x",
    "JSON_VALUE(doc, '$.a.b[0]' RETURNING INT)": 1,
    "JSON_VALUE(doc, 'lax $.a' DEFAULT 'none' ON EMPTY)": "none",
    "JSON_QUERY(doc, '$.a')": '{"b":[1,"x",true]}',
    "JSON_EXISTS(doc, '$.z')": False,
    "s IS NOT JSON": True,
    "JSON_OBJECT('s' VALUE empty, KEY 'a' VALUE JSON_ARRAY(n, d, missing))": '{"a":[-7,1.25],"s":null}',
}


@pytest.mark.parametrize(("expression", "expected"), CASES.items(), ids=list(CASES))
def test_expression_has_flinks_result(expression, expected):
    binder = Binder(build_scope(Constants(rows=ROW), "t"), Environment({}))
    value = binder.bind(parse_query(f"SELECT {expression}").expressions[0])

    results = pl.concat([ROW] * 3).with_columns(result=value.expression)["result"]

    assert results.dtype == value.dtype
    assert [(type(each), each) for each in series_to_list(results)] == [(type(expected), expected)] * 3


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("n / zero", "Division by zero"),
        ("CAST(s AS INT)", "Cannot CAST 'héllo wörld' to INT"),
        ("CAST(n * 100 AS TINYINT)", "Cannot CAST '-700' to TINYINT"),
        ("CAST(d * 1000 AS DECIMAL(3, 1))", "Cannot CAST '1250.00' to DECIMAL"),
        ("CAST(n AS INT) * 1000000000", r"overflow in -7 \* 1000000000"),
        ("n - 9223372036854775802", "overflow in -7 - 9223372036854775802"),
        ("ABS(n - 9223372036854775801)", "overflow"),
        ("(n - 9223372036854775801) / -1", "overflow"),
    ],
)
def test_invalid_value_fails_the_job_and_is_named(expression, message):
    job = tg.Job()

    with pytest.raises(tg.JobFailed, match=message):
        job.sql(f"SELECT {expression} FROM t", t=job.read(ROW)).collect(inline=True)


def test_function_of_repeated_texts_has_each_rows_result():
    texts = [None, "id=1", "other", "id=22"] * 500
    job = tg.Job()

    rows = job.sql("SELECT REGEXP_EXTRACT(s, 'id=(.*)', 1) FROM t", t=job.read(pl.DataFrame({"s": texts})))

    assert rows.collect_frame(inline=True).to_series().to_list() == [None, "1", None, "22"] * 500
