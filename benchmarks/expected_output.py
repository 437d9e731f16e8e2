"""The expected output of each workload as a DuckDB batch query, and verification of an engine's output against it.

Run as a script, it is the batch baseline for the streaming engines.
Usage: expected_output.py WORKLOAD_OR_QUERY DATA_DIR OUT_DIR
"""

import csv
import sys
from pathlib import Path

import duckdb

COLUMNS = {
    "tumble": ("auction", "window_start", "count", "sum", "max"),
    "slide": ("auction", "window_start", "count", "sum"),
    "session": ("bidder", "window_start", "window_end", "count"),
    "strkey": ("channel", "window_start", "count", "sum"),
    "udf": ("auction", "window_start", "count", "sum"),
    "process": ("auction", "count"),
    "startup": ("bidder", "window_start", "window_end", "count"),
}

SESSIONS_SQL = """
    WITH edges AS (
        SELECT bidder, ts, row_number() OVER w AS n,
               coalesce(ts - lag(ts) OVER w > 10000, true) AS opens,
               coalesce(lead(ts) OVER w - ts > 10000, true) AS closes
        FROM {} WINDOW w AS (PARTITION BY bidder ORDER BY ts) QUALIFY opens OR closes)
    SELECT bidder, ts, if(closes, ts, lead(ts) OVER w) + 10000, if(closes, 1, lead(n) OVER w - n + 1)
    FROM edges WINDOW w AS (PARTITION BY bidder ORDER BY n) QUALIFY opens"""

QUERIES = {
    "tumble": "SELECT auction, ts // 10000 * 10000, count(*), sum(price), max(price) FROM bids GROUP BY 1, 2",
    "slide": """
        WITH panes AS (SELECT auction, ts // 5000 AS pane, count(*) AS n, sum(price) AS s FROM bids GROUP BY 1, 2)
        SELECT auction, (pane - back) * 5000, sum(n), sum(s) FROM panes, range(12) r(back) GROUP BY 1, 2""",
    "session": SESSIONS_SQL.format("bids"),
    "strkey": "SELECT channel, ts // 10000 * 10000, count(*), sum(price) FROM bids GROUP BY 1, 2",
    "udf": """
        SELECT auction, ts // 10000 * 10000, count(*), sum(price * 908 // 1000)
        FROM bids WHERE bidder % 10 != 0 GROUP BY 1, 2""",
    "process": "SELECT auction, unnest(range(100, count(*) + 1, 100)) FROM bids GROUP BY 1",
    "startup": SESSIONS_SQL.format(
        "(VALUES (1, 1000), (2, 2000), (1, 5000), (1, 15000), (2, 20000), (2, 21000), (1, 40000), (3, 41000))"
        " v(bidder, ts)"
    ),
}


def run_query(connection: duckdb.DuckDBPyConnection, query: str, data_directory: Path) -> duckdb.DuckDBPyRelation:
    """Run `query`, in which the table `bids` is the CSV files in `data_directory`."""
    connection.execute("SET enable_progress_bar = false")
    if "bids" in query:
        connection.read_csv(str(data_directory / "*.csv"), header=True).create_view("bids")
    return connection.sql(query)


def verify_output(query: str, columns: tuple[str, ...], data_directory: Path, output_directory: Path) -> None:
    """Exit unless the committed files in `output_directory` contain exactly the rows of `query`, in any order.

    If a file's header names all `columns`, they are selected by name. Any other file must have only those, in order.
    """
    connection = duckdb.connect()
    text_columns = ", ".join(f'#{n}::VARCHAR AS "{name}"' for n, name in enumerate(columns, 1))
    run_query(connection, query, data_directory).project(f"{text_columns}, -1 AS weight").create("tally")
    column_list = ", ".join(f'"{name}"' for name in columns)
    for path in output_directory.rglob("*"):
        if path.is_file() and not any(part[0] in "._" for part in path.relative_to(output_directory).parts):
            with path.open(newline="") as file:
                first_row = next(csv.reader(file), None)
            if first_row:
                types = dict.fromkeys(first_row if set(columns) <= set(first_row) else columns, "VARCHAR")
                rows = connection.read_csv(
                    str(path), header=first_row[-1].isidentifier(), auto_detect=False, columns=types
                )
                rows.project(f"{column_list}, 1").insert_into("tally")
    mismatches = connection.sql(
        f"SELECT {column_list}, sum(weight) AS surplus FROM tally GROUP BY ALL HAVING surplus != 0"
    )
    if examples := mismatches.limit(3).fetchall():
        sys.exit(f"Output mismatch. Rows of {columns}, each with its actual minus expected count: {examples}")


def write_expected_output(query: str, data_directory: Path, output_directory: Path) -> None:
    connection = duckdb.connect(config={"threads": 2, "preserve_insertion_order": False})
    output_directory.mkdir(exist_ok=True)
    run_query(connection, query, data_directory).write_csv(str(output_directory / "result.csv"), header=False)


if __name__ == "__main__":
    query, data, out = sys.argv[1:]
    write_expected_output(QUERIES.get(query, query), Path(data), Path(out))
