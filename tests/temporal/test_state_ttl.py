"""`state_ttl=` makes a step forget the rows that have not changed for that long, and no others."""

import pytest

import tidegate as tg
from tidegate.testing import Harness

TTL = "10s"


def roll_values(aggregate, **frame):
    return lambda rows: rows.key_by("key").rolling(**frame, state_ttl=TTL).aggregate(result=aggregate)


def deduplicate_values(keep):
    return lambda rows: rows.key_by("key").deduplicate(keep, state_ttl=TTL).with_columns(result="value")


def join_with_version(rows):
    versions = rows.filter(tg.col("value") == 1).select("key", result="value")
    return rows.join_asof(versions, by="key", how="left", state_ttl=TTL)


def rank_values(rows):
    return rows.key_by("key").top(2, by="value", descending=False, rank="result", state_ttl=TTL)


def collect_changes(query, delays):
    """Send the values 1, 2, ... for one key, each after its delay, and return the changes that the last causes."""
    with Harness() as harness:
        rows = harness.input(time="value", time_unit="ms", table=True)
        changes = harness.output(query(rows).to_changelog().select("op", "result"))
        for value, delay in enumerate(delays, 1):
            harness.advance(delay)
            changes.take()
            rows.send({"key": "a", "value": value})
            rows.watermark(value)
            harness.restart()
        return list(map(tuple, changes.take()))


@pytest.mark.parametrize(
    ("query", "retained", "expired"),
    [
        (roll_values(tg.Sum("value")), [("insert", 3)], [("insert", 2)]),
        (roll_values(tg.Sum("value"), rows=2), [("insert", 3)], [("insert", 2)]),
        (roll_values(tg.Lag("value"), size="1h"), [("insert", 1)], [("insert", None)]),
        (roll_values(tg.Sum("value"), size="1h"), [("insert", 3)], [("insert", 3)]),
        (deduplicate_values("first"), [], [("insert", 2)]),
        (deduplicate_values("last"), [("delete", 1), ("insert", 2)], [("insert", 2)]),
        (join_with_version, [("insert", 1)], [("insert", None)]),
        (rank_values, [("insert", 2)], [("insert", 1)]),
    ],
    ids=["unbounded", "rows", "lag", "range", "first", "last", "as-of", "top"],
)
def test_row_is_forgotten_after_the_ttl(query, retained, expired):
    assert collect_changes(query, ["0s", "9s"]) == retained
    assert collect_changes(query, ["0s", "11s"]) == expired


def test_top_n_keeps_the_rows_of_an_active_key_together():
    assert collect_changes(rank_values, ["0s", "6s", "6s"]) == []
