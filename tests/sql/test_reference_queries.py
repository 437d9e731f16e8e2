"""The Nexmark queries and the cases in suite/ give the tables of their DuckDB references, with which Flink agrees."""

import runpy
import subprocess
import sys
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

import tidegate as tg

SUITE = Path(__file__).parent / "suite"
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
JOB = runpy.run_path(str(BENCHMARKS / "jobs" / "nexmark_sql.py"))
QUERIES = sorted([*BENCHMARKS.glob("nexmark_queries/*.sql"), *SUITE.glob("cases/*.sql")])
SQL_TYPES = {int: "BIGINT", str: "VARCHAR", datetime: "TIMESTAMP"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nexmark")
    subprocess.run(
        [sys.executable, BENCHMARKS / "nexmark_data.py", directory, "4000", "--events-per-second=50"], check=True
    )
    return directory


@pytest.fixture(scope="module")
def database(data_directory):
    with duckdb.connect(config={"threads": 1}) as connection:
        for table, schema in JOB["SCHEMAS"].items():
            columns = {name: SQL_TYPES[column_type] for name, column_type in schema.items()}
            reader = f"read_csv(?, header = true, auto_detect = false, columns = {columns})"
            connection.execute(f"CREATE TABLE {table} AS FROM {reader}", [f"{data_directory}/{table}/*.csv"])
        yield connection.execute((SUITE / "macros.sql").read_text())


def count_rows(rows):
    return Counter(tuple(f"{float(v):.9g}" if isinstance(v, float | Decimal) else repr(v) for v in row) for row in rows)


@pytest.mark.parametrize("path", QUERIES, ids=lambda path: path.stem)
def test_query_matches_its_reference(path, data_directory, database):
    job = tg.Job(parallelism=3 if QUERIES.index(path) % 2 else 1)

    rows = JOB["add_query"](job, path.read_text(), data_directory).collect(inline=True)

    if path.stem == "q12":  # Its windows depend on the wall clock, so only their length and the totals are compared.
        assert {row.endtime - row.starttime for row in rows} == {timedelta(seconds=10)}
        rows = Counter(row.bidder for row in rows for _ in range(row.bid_count)).items()
    expected_rows = database.execute((SUITE / "reference" / path.name).read_text()).fetchall()
    assert count_rows(rows) == count_rows(expected_rows)
