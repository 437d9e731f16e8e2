"""Each Nexmark example produces the same output as an independent batch query."""

import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import duckdb
import polars as pl
import pytest

import tidegate as tg

NEXMARK = Path(__file__).parents[2] / "examples/nexmark"
generate, queries, batch = (runpy.run_path(str(NEXMARK / f"{name}.py")) for name in ("generate", "queries", "batch"))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Generate events at a low rate, so that 8,000 of them span many windows and sessions."""
    directory = tmp_path_factory.mktemp("nexmark")
    generate["write_tables"](directory, generate["generate_events"](8000, seed=1, events_per_ms=0.1))
    return directory


def compute_expected_rows(name, data_directory):
    rows = duckdb.sql(batch["build_expected_sql"](name, data_directory)).fetchall()
    assert len(rows) > 3
    return sorted(rows)


@pytest.mark.parametrize("name", queries["QUERIES"])
def test_query(name, data_directory):
    job = tg.Job(parallelism=2, batch_size=500)

    rows = list(
        map(tuple, queries["QUERIES"][name](queries["create_reader"](job, data_directory)).collect(inline=True))
    )

    if name == "q12":
        rows = Counter(bidder for bidder, *_, count in rows for _ in range(count)).items()
    assert sorted(rows) == compute_expected_rows(name, data_directory)


def test_scripts_run_from_command_line(tmp_path):
    subprocess.run([sys.executable, NEXMARK / "generate.py", tmp_path, "20000"], check=True)
    subprocess.run([sys.executable, NEXMARK / "queries.py", "q4", tmp_path, tmp_path / "out"], check=True)

    assert sorted(pl.read_csv(tmp_path / "out/*.csv").rows()) == compute_expected_rows("q4", tmp_path)
