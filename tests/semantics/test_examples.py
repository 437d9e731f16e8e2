"""Runs the streaming examples, and the benchmark jobs with Python functions, as scripts."""

import random
import socket
import subprocess
import sys
from ast import literal_eval
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

ROOT = Path(__file__).parents[2]
NUMBERS = "".join(f"{n}\n" for n in range(1, 12))
WORDS = "apple,1\npear,10\n" * 5 + "\napple, 7\n"


def start_script(script, *arguments):
    return subprocess.Popen([sys.executable, ROOT / script, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def read_output_lines(process):
    lines = process.communicate(timeout=120)[0].splitlines()
    assert process.returncode == 0
    return lines


def run_with_socket_input(name, text):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        process = start_script(f"examples/{name}.py", server.getsockname()[1])
        with server.accept()[0] as connection:
            connection.sendall(text.encode())
    return list(map(literal_eval, read_output_lines(process)))


def test_count_windows_from_a_socket():
    assert run_with_socket_input("sum_by_count", NUMBERS) == [15, 40]
    assert run_with_socket_input("words_by_count", WORDS) == [("apple", 5), ("pear", 50)]


def test_processing_time_windows_from_a_socket():
    # The window boundaries depend on processing time, but the totals do not.
    assert sum(run_with_socket_input("sum_by_time", NUMBERS)) == 66
    assert sum(run_with_socket_input("sliding_sum", NUMBERS)) == 2 * 66
    totals = sum((Counter({word: n}) for word, n in run_with_socket_input("words_by_time", WORDS)), Counter())
    assert totals == {"apple": 12, "pear": 50}


WALKTHROUGH_OUTPUT = ["('a', 1, 1)", "('b', 1, 3)", "('c', 6, 1)", "('a', 10, 1)", "('c', 11, 1)", "late: ('a', 1, 2)"]
EXPECTED_OUTPUTS = {
    "vehicle_trips": [
        "vehicle=bus, top_speed=50, left=2026-03-04 08:02:00, km=9.0",
        "vehicle=van, top_speed=61, left=2026-03-04 08:00:00, km=16.5",
        "vehicle=van, top_speed=35, left=2026-03-04 11:00:00, km=4.0",
    ],
    "connected_streams": ["order 1: 20 paid for a lamp", "order 3: 45 paid for a chair"],
    "batched_lookups": [
        "one query for [0, 1, 2]: Ada, Ben, Cy",
        "one query for [3, 4, 5]: Di, Ed, Flo",
        "one query for [6]: Gus",
    ],
    "silent_devices": ["pump has been silent since second 45"],
    "session_walkthrough": WALKTHROUGH_OUTPUT,
}


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_example(name):
    assert sorted(read_output_lines(start_script(f"examples/{name}.py"))) == sorted(EXPECTED_OUTPUTS[name])


def test_the_trace_shows_each_watermark_and_timer():
    lines = read_output_lines(start_script("examples/session_walkthrough.py", "--trace"))

    assert [line for line in lines if "timer" in line] == [
        f"[window by 0] event-time timer {end - 1} fires for key {key!r}, window [{start}, {end})"
        for key, start, end in [("a", 1, 4), ("b", 1, 8), ("c", 6, 9), ("a", 10, 13), ("c", 11, 14)]
    ]
    assert sum("watermark" in line for line in lines) >= 6


@pytest.mark.parametrize("name", ["udf", "process"])
def test_benchmark_job(name, tmp_path):
    rng = random.Random(0)
    rows = [(rng.randrange(7), rng.randrange(50), rng.randrange(999), 1_700_000_000_000 + 9 * n) for n in range(3000)]
    bids = pl.DataFrame(rows, ["auction", "bidder", "price", "ts"], orient="row")
    bids.write_csv(tmp_path / "bids.csv")
    windows = bids.filter(pl.col("bidder") % 10 != 0).group_by("auction", pl.col("ts") // 10_000 * 10_000)
    expected = {
        "udf": windows.agg(pl.len(), (pl.col("price") * 908 // 1000).sum()).rows(),
        "process": [(key, n) for key, total in Counter(bids["auction"]).items() for n in range(100, total + 1, 100)],
    }

    read_output_lines(start_script(f"benchmarks/jobs/{name}.py", tmp_path, tmp_path / "out"))

    assert sorted(pl.read_csv(tmp_path / "out/*.csv").rows()) == sorted(expected[name])
