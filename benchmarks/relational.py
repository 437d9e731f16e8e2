"""Times each relational operator beside its Flink SQL equivalent, as whole processes with a checkpoint each second.

Both discard their changelog. Tidegate's final row count and the sum of one column are checked against DuckDB.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import polars as pl
from bids import generate_bid_chunks
from features import get_cached_input
from flink_sql import format_csv_table, format_discarded_query, measure_flink_sql
from harness import BENCHMARKS_DIRECTORY, Measurement, create_work_directory, measure_commands, print_table

TABLES = ("bids", "offers")
COLUMNS = """auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, ts BIGINT, arrival AS PROCTIME(),
    event_time AS TO_TIMESTAMP_LTZ(ts, 3), WATERMARK FOR event_time AS event_time - INTERVAL '2' SECOND"""


class Case(NamedTuple):
    flink_sql: str
    duckdb_sql: str | None = None  # If it differs.


def format_top_n(columns: str, table: str, partition: str, order: str, n: int) -> str:
    return f"""SELECT {columns} FROM (
        SELECT *, ROW_NUMBER() OVER (PARTITION BY {partition} ORDER BY {order}) AS row_rank FROM {table})
        WHERE row_rank <= {n}"""


def format_rolling(columns: str, frame: str = "") -> str:
    return f"SELECT {BID}, {columns} FROM bids WINDOW w AS (PARTITION BY auction ORDER BY event_time {frame})"


def format_tumble(table: str, seconds: int) -> str:
    return f"(SELECT * FROM TABLE(TUMBLE(TABLE {table}, DESCRIPTOR(event_time), INTERVAL '{seconds}' SECOND)))"


BID = "auction, bidder, price"
TOTALS = "(SELECT auction, auction % 100 AS category, SUM(price) AS total FROM bids GROUP BY auction)"
JOIN = "SELECT b.auction, b.bidder, b.price, o.price AS checked FROM bids b {} JOIN offers o USING (auction, bidder)"
PRICE_JOIN = "SELECT b.auction, b.bidder, b.price, o.bidder AS checked FROM {} b LEFT JOIN {} o ON b.price = o.price"
CASES = {
    "upsert": Case(
        format_top_n(f"{BID}, bidder AS checked", "bids", "bidder", "arrival DESC", 1),
        "SELECT DISTINCT bidder AS checked FROM bids",
    ),
    "aggregate": Case(
        "SELECT auction, COUNT(*) AS bids, MAX(price) AS highest, SUM(price) AS checked FROM bids GROUP BY auction"
    ),
    "count_distinct": Case("SELECT auction, COUNT(DISTINCT bidder) AS checked FROM bids GROUP BY auction"),
    "changelog_aggregate": Case(
        f"SELECT category, COUNT(*) AS auctions, MAX(total) AS checked FROM {TOTALS} GROUP BY category"
    ),
    "inner_join": Case(JOIN.format("INNER")),
    "left_join": Case(JOIN.format("LEFT")),
    "interval_join": Case(
        PRICE_JOIN.format(*TABLES)
        + " AND o.event_time BETWEEN b.event_time - INTERVAL '1' SECOND AND b.event_time + INTERVAL '1' SECOND",
        """SELECT checked FROM bids b LEFT JOIN (
            SELECT price, ts, bidder AS checked, ts // 1000 + unnest([-1, 0, 1]) AS bucket FROM offers) o
            ON b.price = o.price AND b.ts // 1000 = o.bucket AND abs(o.ts - b.ts) <= 1000""",
    ),
    "window_join": Case(
        PRICE_JOIN.format(*(format_tumble(table, 1) for table in TABLES))
        + " AND b.window_start = o.window_start AND b.window_end = o.window_end",
        PRICE_JOIN.format(*TABLES) + " AND b.ts // 1000 = o.ts // 1000",
    ),
    "asof_join": Case(
        f"""WITH latest AS ({format_top_n("auction, ts, event_time", "offers", "auction", "event_time DESC", 1)})
            SELECT b.auction, b.bidder, b.price, o.ts AS checked
            FROM bids b JOIN latest FOR SYSTEM_TIME AS OF b.event_time AS o ON b.auction = o.auction""",
        "SELECT o.ts AS checked FROM bids b ASOF JOIN offers o ON b.auction = o.auction AND b.ts >= o.ts",
    ),
    "rolling_range": Case(
        format_rolling(
            "MAX(price) OVER w AS highest, SUM(price) OVER w AS checked",
            "RANGE BETWEEN INTERVAL '10' SECOND PRECEDING AND CURRENT ROW",
        )
    ),
    "rolling_rows": Case(
        format_rolling(
            "SUM(price) OVER w AS total, COUNT(*) OVER w AS checked", "ROWS BETWEEN 4 PRECEDING AND CURRENT ROW"
        )
    ),
    "lag": Case(format_rolling("LAG(price) OVER w AS previous_price, LAG(auction) OVER w AS checked")),
    "top_n": Case(format_top_n(f"{BID}, row_rank, price AS checked", "bids", "auction", "price DESC", 10)),
    "changelog_top_n": Case(
        format_top_n("auction, category, row_rank, total AS checked", TOTALS, "category", "total DESC", 10)
    ),
    "window_top_n": Case(
        format_top_n(
            f"{BID}, window_start, window_end, row_rank, price AS checked",
            format_tumble("bids", 10),
            "auction, window_start, window_end",
            "price DESC",
            3,
        ),
        format_top_n("price AS checked", "bids", "auction, ts // 10000", "price DESC", 3),
    ),
    "first_row": Case(format_top_n(f"{BID}, ts AS checked", "bids", "auction, bidder", "event_time ASC", 1)),
    "last_row": Case(format_top_n(f"{BID}, ts AS checked", "bids", "auction, bidder", "event_time DESC", 1)),
    "cumulative": Case(
        """SELECT auction, window_start, window_end, SUM(price) AS checked
            FROM TABLE(CUMULATE(TABLE bids, DESCRIPTOR(event_time), INTERVAL '10' SECOND, INTERVAL '1' MINUTE))
            GROUP BY auction, window_start, window_end""",
        """SELECT sum(price) AS checked
            FROM (SELECT *, unnest(range(ts // 10000, ts // 60000 * 6 + 6)) AS n FROM bids) GROUP BY auction, n""",
    ),
}


def get_input(event_count: int) -> Path:
    """Return a directory with two files for each table. One event in ten is an offer, which has a bid's columns."""

    def write_files(directory: Path) -> None:
        events, is_offer = pl.concat(generate_bid_chunks(event_count)), pl.int_range(pl.len()) % 10 == 0
        for table, rows in zip(TABLES, (events.filter(~is_offer), events.filter(is_offer))):
            (directory / table).mkdir(exist_ok=True)
            for index in range(2):
                rows.gather_every(2, offset=index).write_csv(directory / table / f"{index}.csv")

    return get_cached_input("relational", event_count, write_files)


def run_tidegate(name: str, data_directory: Path) -> tuple[Measurement, tuple[int, ...]]:
    """Return the measurement, and the final table's row count and checksum."""
    with create_work_directory() as work_directory:
        (output_directory := work_directory / "out").mkdir()
        script = BENCHMARKS_DIRECTORY / "jobs" / "relational.py"
        command = [sys.executable, script, name, data_directory, output_directory]
        measurement = measure_commands(command, work_directory=work_directory)
        parts = [map(int, path.read_text().split()) for path in output_directory.iterdir()]
        return measurement, tuple(map(sum, zip(*parts)))


def compute_checksum(name: str, data_directory: Path) -> tuple[int, ...]:
    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    for table in TABLES:
        rows = connection.read_csv(str(data_directory / table / "*.csv"))
        rows.project("*, epoch_ms(ts) AS event_time").create_view(table)
    query = CASES[name].duckdb_sql or CASES[name].flink_sql
    return connection.sql(f"SELECT count(*), sum(checked) FROM ({query})").fetchall()[0]


def run_flink(name: str, data_directory: Path) -> Measurement:
    tables = [format_csv_table(table, COLUMNS, data_directory / table) for table in TABLES]
    return measure_flink_sql([*tables, format_discarded_query(CASES[name].flink_sql)])


def build_table_rows(names: list[str], data_directory: Path, include_flink: bool) -> Iterator[list[str]]:
    for name in names:
        tidegate, checksum = run_tidegate(name, data_directory)
        if checksum != (expected := compute_checksum(name, data_directory)):
            sys.exit(f"{name}: expected the row count and checksum {expected}, but got {checksum}.")
        runs = [tidegate, *([run_flink(name, data_directory)] if include_flink else [])]
        ratio = [f"{runs[1].seconds / tidegate.seconds:.1f}x"] if include_flink else ["", ""]
        yield [name, *(f"{run.seconds:.1f} s, {run.peak_mb:.0f} MB" for run in runs), *ratio]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CASES, metavar="NAME", help="default: all operators")
    parser.add_argument("--quick", action="store_true", help="use a small input, as a smoke test")
    parser.add_argument("--no-flink", action="store_true", help="run only Tidegate")
    arguments = parser.parse_args()
    directory = get_input(100_000 if arguments.quick else 5_000_000)
    print_table(
        ["Operator", "Tidegate", "Flink SQL", "Ratio"],
        build_table_rows(arguments.names or list(CASES), directory, not arguments.no_flink),
    )
