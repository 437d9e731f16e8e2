"""A mistake in a query fails before the job starts, with a caret under it."""

from datetime import datetime

import polars as pl
import pytest

import tidegate as tg

BIDS = pl.DataFrame({"id": [1], "price": [5], "name": ["a"], "ts": [datetime(2024, 1, 1)]})


def plan_query(text, **options):
    job = tg.Job()
    return job.sql(text, bids=job.read(BIDS, time="ts"), **options)


# The caret belongs under the character after §.
@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT id,\n  §prise FROM bids", "no column 'prise'. Did you mean 'price'?"),
        ("SELECT * FROM §bid", "Did you mean 'bids'?"),
        ("SELECT §UPPR(name) FROM bids", "Did you mean 'UPPER'?"),
        ("SELECT §UPPER(price) FROM bids", "must be STRING, but price is BIGINT"),
        ("SELECT id FROM bids WHERE §name > 5", "STRING and INT do not match"),
        ("SELECT id FROM bids WHERE §price", "must be BOOLEAN"),
        ("SELECT §id FROM bids a, bids b", "Write a.id or b.id"),
        ("SELECT §name, COUNT(*) FROM bids GROUP BY id", "name must be in GROUP BY"),
        ("SELECT id FROM bids WHERE §SUM(price) > 1", "not allowed here"),
        ("SELECT SUM(§MAX(price)) FROM bids", "do not nest"),
        ("SELECT id, §FROM bids", "Expected an item after the comma"),
        ('SELECT id FROM bids WHERE name = §"a"', "Quote text with '"),
        ("SELECT id FROM bids WHERE name = §'a", "not closed"),
        ("SELECT id FROM bids b §c", "Expected the end of the statement"),
        ("SELECT id FROM bids ORDER BY §price", "need LIMIT"),
        ("SELECT §/*+ STATE_TTL('bids'='1d') */ id FROM bids", "Hints are not supported"),
        ("SELECT * FROM bids §MATCH_RECOGNIZE (ORDER BY ts)", "MATCH_RECOGNIZE is not supported"),
        ("SELECT * FROM bids a JOIN bids b §WHERE a.id = b.id", "Expected ON"),
        ("SELECT DISTINCT ON (§id) price FROM bids", "ON is not supported"),
        ("SELECT CAST(id AS §INTGER) FROM bids", "Did you mean 'INTEGER'?"),
        ("SELECT §ROW_NUMBER() OVER (ORDER BY price) FROM bids", "needs a limit"),
        ("SELECT SUM(id) OVER (ORDER BY §price) FROM bids", "not one. Use ts"),
        ("SELECT §SUM(id) OVER (ORDER BY ts ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) FROM bids", "CURRENT ROW"),
        ("SELECT §LAG(id) IGNORE NULLS OVER (ORDER BY ts) FROM bids", "not supported"),
        ("SELECT * FROM TUMBLE(TABLE bids, DESCRIPTOR(§id), INTERVAL '1' DAY)", "needs a time attribute"),
        ("SELECT * FROM TUMBLE(TABLE bids, DESCRIPTOR(ts), §INTERVAL '0' DAY)", "must be positive"),
        ("SELECT §REGEXP_EXTRACT(name, '(') FROM bids", "is not valid"),
        ("SELECT id FROM bids UNION §SELECT id, name FROM bids", "equally many columns"),
        ("SELECT §DATE_TRUNC('hour', ts) FROM bids", "Write FLOOR(time TO HOUR)"),
        ("SELECT id FROM bids WHERE name §ILIKE 'a'", "Write LOWER(text) LIKE"),
        ("SELECT ts + INTERVAL '1 day' §FROM bids", "Expected a time unit"),
        ("SELECT §LAST_VALUE(n) FROM (SELECT COUNT(*) AS n FROM bids)", "needs an order"),
        ("SELECT §LEAD(id) OVER (ORDER BY ts) FROM bids", "Use LAG"),
        ("SELECT id FROM bids WHERE id = §:missing", "no value"),
    ],
)
def test_error_points_at_the_mistake(query, message):
    with pytest.raises(tg.PlanError) as raised:
        plan_query(query.replace("§", ""))

    *description, position, _, caret = str(raised.value).splitlines()
    lines = query[: query.index("§")].split("\n")
    assert message in " ".join(description)
    assert position == f"At line {len(lines)}, column {len(lines[-1]) + 1} of the query:"
    assert caret == " " * (2 + len(lines[-1])) + "^"


@pytest.mark.parametrize(
    "expression",
    [
        "(" * 51 + "id" + ")" * 51,
        " + ".join(["id"] * 300),
        "NOT " * 20_000 + "TRUE",
        "'" + "x" * 200_000 + "'",
        "ROUND(" * 30 + "id * 1e0" + ")" * 30,
    ],
    ids=["parentheses", "operators", "prefixes", "characters", "repeated operands"],
)
def test_query_past_a_limit_is_refused(expression):
    with pytest.raises(tg.PlanError, match=r"limit|too complex"):
        plan_query(f"SELECT {expression} FROM bids")


def test_long_chain_of_conditions_is_within_the_limits():
    conditions = " OR ".join(f"price + 1 = {number}" for number in range(500))

    assert len(plan_query(f"SELECT id FROM bids WHERE {conditions}").collect(inline=True)) == 1


def test_unused_parameter_is_refused():
    with pytest.raises(tg.PlanError, match="no placeholder for the parameter 'limit'"):
        plan_query("SELECT id FROM bids", parameters={"limit": 1})
