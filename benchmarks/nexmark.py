"""Times the Nexmark queries in SQL, as whole processes with a checkpoint each second, beside Flink SQL.

Both engines read the same CSV files and discard their results. tests/sql/test_reference_queries.py checks those.
"""

import argparse
import runpy
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from statistics import geometric_mean

from flink_sql import format_csv_table, format_discarded_query, measure_flink_sql
from harness import CACHE_DIRECTORY, Measurement, create_work_directory, measure_commands, print_table

DIRECTORY = Path(__file__).resolve().parent
JOB_SCRIPT = DIRECTORY / "jobs" / "nexmark_sql.py"
JOB = runpy.run_path(str(JOB_SCRIPT))
QUERIES = {path.stem: path for path in sorted(DIRECTORY.glob("nexmark_queries/q*.sql"), key=lambda p: int(p.stem[1:]))}
SQL_TYPES = {int: "BIGINT", str: "VARCHAR", datetime: "TIMESTAMP(3)"}
LOOKUP_CLAUSE = "FOR SYSTEM_TIME AS OF B.p_time"


def get_data_directory(event_count: int) -> Path:
    """Generate the input on first use, and load it into the page cache."""
    directory = CACHE_DIRECTORY / "nexmark-sql" / str(event_count)
    if not directory.exists():
        partial_directory = directory.with_suffix(".partial")
        subprocess.run([sys.executable, DIRECTORY / "nexmark_data.py", partial_directory, str(event_count)], check=True)
        partial_directory.rename(directory)
    for path in directory.glob("*/*.csv"):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    return directory


def measure_tidegate(name: str, data_directory: Path) -> Measurement:
    with create_work_directory() as work_directory:
        return measure_commands(
            [sys.executable, JOB_SCRIPT, QUERIES[name], data_directory], work_directory=work_directory
        )


def measure_flink(name: str, data_directory: Path) -> Measurement:
    statements = []
    for table, schema in JOB["SCHEMAS"].items():
        columns = [f"`{column}` {SQL_TYPES[column_type]}" for column, column_type in schema.items()]
        if "dateTime" in schema:
            columns.append(
                f"WATERMARK FOR `dateTime` AS `dateTime` - INTERVAL '{JOB['WATERMARK_DELAY_SECONDS']}' SECOND"
            )
        statements.append(format_csv_table(table, ", ".join(columns), data_directory / table))
    return measure_flink_sql([*statements, format_discarded_query(QUERIES[name].read_text())])


def iter_rows(names: list[str], data_directory: Path, includes_flink: bool):
    ratios = []
    for name in names:
        ours = measure_tidegate(name, data_directory)
        row = [name, f"{ours.seconds:.1f}", f"{ours.peak_mb:.0f}"]
        # Flink's filesystem connector has no lookups, and a regular join in its place would be unfair to Flink.
        if includes_flink and LOOKUP_CLAUSE not in QUERIES[name].read_text():
            flink = measure_flink(name, data_directory)
            ratios.append(flink.seconds / ours.seconds)
            row += [f"{flink.seconds:.1f}", f"{flink.peak_mb:.0f}", f"{ratios[-1]:.1f}"]
        yield [*row, "", "", ""][:6]
    if ratios:
        yield ["Geometric mean", "", "", "", "", f"{geometric_mean(ratios):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=QUERIES, metavar="QUERY", help="such as q5 (default: all)")
    parser.add_argument("--events", type=int, default=5_000_000, help="default: 5,000,000")
    parser.add_argument("--quick", action="store_const", const=100_000, dest="events", help="run a smoke test")
    parser.add_argument("--no-flink", action="store_true", help="measure only Tidegate")
    arguments = parser.parse_args()
    rows = iter_rows(arguments.names or list(QUERIES), get_data_directory(arguments.events), not arguments.no_flink)
    print_table(["Query", "Tidegate, s", "Tidegate, MB", "Flink, s", "Flink, MB", "Ratio"], rows)


if __name__ == "__main__":
    main()
