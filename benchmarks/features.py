"""Times the Nexmark queries and the features that the main workloads omit, at two sizes and against Bytewax.

Every output is verified against a DuckDB query. Times are per process, so they include start-up.
"""

import argparse
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import engines
import numpy as np
import polars as pl
from bids import generate_bid_chunks, get_bid_directory
from expected_output import verify_output
from harness import (
    BENCHMARKS_DIRECTORY,
    CACHE_DIRECTORY,
    Measurement,
    create_work_directory,
    measure_commands,
    print_table,
)

NEXMARK = BENCHMARKS_DIRECTORY.parent / "examples" / "nexmark"
WORDS_PER_LINE = 10
# These cases need event-time timers, which Bytewax supports only inside windows.
NOT_IN_BYTEWAX = {"timers", "interval_join", "q4"}


def get_cached_input(kind: str, event_count: int, write_files: Callable[[Path], object]) -> Path:
    directory = CACHE_DIRECTORY / kind / str(event_count)
    if not directory.exists():
        (temporary_directory := directory.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        write_files(temporary_directory)
        temporary_directory.rename(directory)
    return directory


def get_single_bid_file(event_count: int) -> Path:
    """Generate a single file, for the cases whose output depends on arrival order."""
    return get_cached_input(
        "one-file",
        event_count,
        lambda directory: pl.concat(generate_bid_chunks(event_count)).write_csv(directory / "all.csv"),
    )


def get_text_files(event_count: int) -> Path:
    def write_files(directory: Path) -> None:
        words = (50_000 ** np.random.default_rng(1).random((event_count // WORDS_PER_LINE, WORDS_PER_LINE))).astype(int)
        for n, lines in enumerate(np.array_split(words, 4)):
            (directory / f"{n}.csv").write_text("".join(f"w{' w'.join(map(str, line))}\n" for line in lines.tolist()))

    return get_cached_input("words", event_count, write_files)


def get_nexmark_files(event_count: int) -> Path:
    generate = runpy.run_path(str(NEXMARK / "generate.py"))
    return get_cached_input(
        "nexmark",
        event_count,
        lambda directory: generate["write_tables"](directory, generate["generate_events"](event_count)),
    )


class Case(NamedTuple):
    expected_sql: str  # SQL, in which `bids` is the input table and {data} is the input directory.
    get_input: Callable[[int], Path] = get_bid_directory


WINDOWS = "SELECT auction, ts // 10000 * 10000 AS start, count(*) AS n, sum(price) AS total FROM bids GROUP BY 1, 2"
TOTALS = f"SELECT auction, start, start + 10000, n, total FROM ({WINDOWS})"
NUMBERED_BIDS = """(SELECT *, row_number() OVER (PARTITION BY auction ORDER BY line) AS n
    FROM (SELECT *, row_number() OVER () AS line FROM bids))"""
LAST_TEN = f"""SELECT auction, sum(price) OVER (PARTITION BY auction ORDER BY n ROWS 9 PRECEDING)
    FROM {NUMBERED_BIDS} QUALIFY n % """
RUNNING_WINDOW = f"FROM {NUMBERED_BIDS} WINDOW so_far AS (PARTITION BY auction ORDER BY n)"
PAIRS = """SELECT a.price, a.bidder, b.bidder FROM bids a JOIN bids b ON a.price = b.price
    WHERE a.bidder % 2 = 0 AND b.bidder % 2 = 1 AND """
FEATURES = {
    "trigger": Case(f"SELECT auction, start, start + 10000, unnest(range(10, n + 1, 10) || [n]) FROM ({WINDOWS})"),
    "evictor": Case("""
        SELECT auction, start, count(*), sum(price) FROM (
            SELECT *, ts // 10000 * 10000 AS start FROM bids
            QUALIFY ts > max(ts) OVER (PARTITION BY auction, start) - 2000)
        GROUP BY 1, 2"""),
    "count_window": Case(f"{LAST_TEN} 10 = 0", get_single_bid_file),
    "sliding_count_window": Case(f"{LAST_TEN} 5 = 0", get_single_bid_file),
    "rolling_sum": Case(f"SELECT auction, sum(price) OVER so_far {RUNNING_WINDOW}", get_single_bid_file),
    "rolling_max_by": Case(
        f"SELECT auction, arg_max(bidder, (price << 32) - n) OVER so_far, max(price) OVER so_far {RUNNING_WINDOW}",
        get_single_bid_file,
    ),
    "timers": Case("SELECT DISTINCT bidder, ts + 3600000 FROM bids"),
    "window_join": Case(f"{PAIRS} a.ts // 1000 = b.ts // 1000"),
    "co_group": Case("""
        SELECT price, count(*) - sum(bidder % 2), sum(bidder % 2) FROM bids GROUP BY price, ts // 10000"""),
    "interval_join": Case(f"{PAIRS} abs(a.ts - b.ts) <= 500"),
    "word_count": Case(
        """
        SELECT word, unnest(range(1, count(*) + 1)) FROM (
            SELECT unnest(string_split(line, ' ')) AS word
            FROM read_csv('{data}/*.csv', header=false, sep='|', names=['line']))
        GROUP BY word""",
        get_text_files,
    ),
    "dataclasses": Case(TOTALS),
    "dicts": Case(TOTALS),
}
BATCH = runpy.run_path(str(NEXMARK / "batch.py"))
CASES = FEATURES | {
    name: Case(BATCH["build_expected_sql"](name, "{data}"), get_nexmark_files) for name in BATCH["EXPECTED_SQL"]
}


def run_case(engine: str, name: str, event_count: int) -> Measurement:
    data_directory = CASES[name].get_input(event_count)
    with create_work_directory() as work_directory:
        script = BENCHMARKS_DIRECTORY / "jobs" / "features.py" if name in FEATURES else NEXMARK / "queries.py"
        if engine == "Tidegate":
            result = measure_commands(
                [sys.executable, script, name, data_directory, work_directory / "out"], work_directory=work_directory
            )
        else:
            result = measure_commands(
                *engines.build_bytewax_commands(name, data_directory, work_directory, "bytewax_features.py"),
                work_directory=work_directory,
            )
        check_output(name, data_directory, work_directory, header=engine == "Tidegate")
    return result


def check_output(name: str, data_directory: Path, work_directory: Path, *, header: bool) -> None:
    """The engines name their columns differently, so compare them by position."""
    files = [str(path) for path in (work_directory / "out").glob("[!._]*") if path.stat().st_size]
    rows = duckdb.read_csv(files, header=header, all_varchar=True, sep=",")
    if name == "q12":  # Its window boundaries depend on processing time.
        rows = rows.aggregate("#1, sum(#4::BIGINT)", "#1")
    (work_directory / "rows").mkdir()
    rows.write_csv(str(work_directory / "rows" / "all.csv"), header=False)
    columns = tuple(f"c{n}" for n in range(len(rows.columns)))
    verify_output(
        CASES[name].expected_sql.replace("{data}", str(data_directory)),
        columns,
        data_directory,
        work_directory / "rows",
    )


def build_table_rows(names: list[str], event_count: int, include_peer: bool) -> Iterator[list[str]]:
    for name in names:
        small, large = (run_case("Tidegate", name, size) for size in (event_count // 10, event_count))
        row = [name, f"{small.seconds:.2f}", f"{large.seconds:.2f}", f"{large.cpu_seconds:.1f}", f"{large.peak_mb:.0f}"]
        if include_peer and name not in NOT_IN_BYTEWAX:
            peer_run = run_case("Bytewax", name, event_count)
            yield [
                *row,
                f"{peer_run.seconds:.2f}",
                f"{peer_run.cpu_seconds:.1f}",
                f"{peer_run.seconds / large.seconds:.1f}x",
            ]
        else:
            yield [*row, "", "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--events", type=int, default=1_000_000, help="the larger size")
    parser.add_argument("--quick", action="store_const", const=20_000, dest="events", help="run a smoke test")
    parser.add_argument("--no-peer", action="store_true", help="skip Bytewax")
    options = parser.parse_args()
    sizes = [f"{size:,} events, s" for size in (options.events // 10, options.events)]
    header = ["Case", *sizes, "CPU s", "Peak MB", "Bytewax, s", "Bytewax CPU s", "Speed-up"]
    print_table(header, build_table_rows(options.cases or list(CASES), options.events, not options.no_peer))
