"""Runs a Nexmark query in SQL, and discards its changelog. Usage: nexmark_sql.py QUERY_FILE DATA_DIRECTORY"""

import re
import sys
from datetime import datetime
from pathlib import Path

import tidegate as tg

COLUMNS = {
    "person": "id name emailAddress creditCard city state dateTime extra",
    "auction": "id itemName description initialBid reserve dateTime expires seller category extra",
    "bid": "auction bidder price channel url dateTime extra",
    "side_input": "key value",
}
INTEGER_COLUMNS = {"id", "initialBid", "reserve", "seller", "category", "auction", "bidder", "price", "key"}
SCHEMAS = {
    table: {
        name: int if name in INTEGER_COLUMNS else datetime if name in ("dateTime", "expires") else str
        for name in names.split()
    }
    for table, names in COLUMNS.items()
}
WATERMARK_DELAY_SECONDS = 4


class DiscardingSink(tg.Sink, tg.Writer):
    """It takes every column, so the planner can prune none of the result."""

    def open(self, context):
        return self

    def write(self, records):
        pass


def add_query(job, text, data_directory):
    def count_char(text: str | None, character: str) -> int:
        return 0 if text is None else text.count(character)

    tables = {}
    for table in SCHEMAS.keys() & set(re.findall(r"\w+", text)):
        time = {"time": "dateTime", "max_delay": f"{WATERMARK_DELAY_SECONDS}s"} if "dateTime" in SCHEMAS[table] else {}
        tables[table] = tg.CsvSource(data_directory / table / "*.csv", types=SCHEMAS[table]), time
    streams = {table: job.read(source, **time) for table, (source, time) in sorted(tables.items())}
    return job.sql(text, functions={"count_char": count_char}, **streams)


if __name__ == "__main__":
    query_path, data_directory = map(Path, sys.argv[1:])
    job = tg.Job(query_path.stem, parallelism=2, checkpoint_every="1s")
    add_query(job, query_path.read_text(), data_directory).to_changelog().write(DiscardingSink())
    job.run()
