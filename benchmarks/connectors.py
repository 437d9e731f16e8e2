"""Measures the throughput of each source and sink in a job with two workers and a checkpoint every second.

A source job reads every column and sums the prices. A sink job copies bids from Parquet. Times include start-up.
Kafka is librdkafka's mock cluster, so its rows measure the client, not a broker. Pass NAMEs to run only those cases.
"""

import argparse
import json
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import polars as pl
from bids import FILE_COUNT, generate_bid_chunks
from harness import BENCHMARKS_DIRECTORY, create_work_directory, measure_commands, print_table

sys.path.append(str(BENCHMARKS_DIRECTORY.parent / "tests"))
from support.kafka import MockKafka, read_topic
from support.postgres import Postgres, find_binaries

JOB_TEMPLATE = """
import polars as pl
import tidegate as tg

class TotalsSink(tg.Sink, tg.Writer):
    count = total = 0

    def open(self, context):
        return self

    def write(self, records):
        self.count += len(records)
        self.total += records["price"].sum() if isinstance(records, pl.DataFrame) else sum(map(len, records))

    def close(self, finished):
        with open("totals.jsonl", "a") as file:
            file.write(f"[{{self.count}}, {{self.total}}]\\n")

job = tg.Job("connectors", parallelism=2, checkpoint_every="1s")
job.read({source}){steps}.write({sink})
job.run()
"""
RECORDS_PER_TOPIC = 100_000  # The mock retains only about 5 MB per partition.

type Totals = tuple[int, int]  # The record count, and the sum of the prices or of the line lengths.


class Case:
    """One job. Each `read_` or `write_` method prepares its input, runs it and checks its output."""

    def __init__(self, bids: pl.DataFrame, work_directory: Path, services: ExitStack) -> None:
        self.bids, self.work_directory, self.services = bids, work_directory, services

    def read_csv(self) -> None:
        self.run_source_job(f"tg.CsvSource({self.create_input_files(pl.DataFrame.write_csv)})")

    def read_csv_with_quotes_and_dates(self) -> None:
        self.bids = self.bids.with_columns(pl.col("channel") + ", web", pl.from_epoch("ts", "ms"))
        self.run_source_job(f"tg.CsvSource({self.create_input_files(pl.DataFrame.write_csv)}), time='ts'")

    def read_csv_with_decimal_commas(self) -> None:
        self.bids = self.bids.with_columns(fee=pl.col("price") / 100)
        directory = self.create_input_files(
            lambda frame, path: frame.write_csv(path, separator=";", decimal_comma=True)
        )
        self.run_source_job(f"tg.CsvSource({directory})")

    def read_gzipped_csv(self) -> None:
        directory = self.create_input_files(
            lambda frame, path: frame.write_csv(path, compression="gzip", check_extension=False)
        )
        self.run_source_job(f"tg.CsvSource({directory})")

    def read_json(self) -> None:
        self.run_source_job(f"tg.JsonSource({self.create_input_files(pl.DataFrame.write_ndjson)})")

    def read_nested_json(self) -> None:
        self.bids = self.bids.select("auction", "price", "ts", by=pl.struct("bidder", "channel"))
        self.read_json()

    def read_parquet(self) -> None:
        self.run_source_job(self.parquet_source)

    def read_parquet_and_look_up(self) -> None:
        bidders = self.bids.select("bidder").unique()
        bidders.with_columns(city=pl.format("city-{}", pl.col("bidder") % 500)).write_csv(
            self.work_directory / "bidders.csv"
        )
        self.run_source_job(self.parquet_source, '.lookup(tg.CsvSource("bidders.csv"), on="bidder", how="inner")')

    def read_text(self) -> None:
        directory = self.create_input_files(lambda frame, path: frame.write_csv(path, include_header=False))
        self.run_source_job(f"tg.TextSource({directory})", expected=self.line_totals)

    def read_csv_from_a_pipe(self) -> None:
        self.bids.write_csv(self.work_directory / "bids.csv")
        self.run_source_job('tg.CsvSource("-")', prefix="cat bids.csv |")

    def read_socket(self) -> None:
        server = self.services.enter_context(socket.create_server(("127.0.0.1", 0)))
        lines = self.bids.write_csv(include_header=False).encode()

        def serve_lines() -> None:
            with server.accept()[0] as connection:
                connection.sendall(lines)

        threading.Thread(target=serve_lines, daemon=True).start()
        self.run_source_job(f"tg.SocketSource(*{server.getsockname()})", expected=self.line_totals)

    def read_kafka(self) -> None:
        kafka, topics = self.services.enter_context(MockKafka()), []
        for bids in self.bids.iter_slices(RECORDS_PER_TOPIC):
            topics.append(f"bids-{len(topics)}")
            for partition in range(4):
                lines = bids.gather_every(4, partition).write_ndjson().splitlines()
                kafka.send_messages(topics[-1], lines, partition=partition)
        self.run_source_job(f"tg.KafkaSource({topics}, servers={kafka.servers!r}, end='latest')")

    def write_csv(self) -> None:
        self.run_sink_job('tg.CsvSink("out")', lambda: pl.read_csv(self.work_directory / "out/*.csv"))

    def write_gzipped_csv(self) -> None:
        self.run_sink_job(
            'tg.CsvSink("out", compression="gzip")', lambda: pl.read_csv(self.work_directory / "out/*.csv.gz")
        )

    def write_csv_in_100_partitions(self) -> None:
        self.run_sink_job(
            'tg.CsvSink("out", partition_by="channel")', lambda: pl.read_csv(self.work_directory / "out/*/*.csv")
        )

    def write_json(self) -> None:
        self.run_sink_job('tg.JsonSink("out")', lambda: pl.read_ndjson(self.work_directory / "out/*.jsonl"))

    def write_parquet(self) -> None:
        self.run_sink_job('tg.ParquetSink("out")', lambda: pl.read_parquet(self.work_directory / "out"))

    def write_text(self) -> None:
        def read_output() -> pl.DataFrame:
            return pl.read_csv(self.work_directory / "out/*.txt", has_header=False, new_columns=["price"])

        self.run_sink_job('tg.TextSink("out")', read_output, '.select("price")')

    def write_kafka(self, options: str = "") -> None:
        """The mock retains only the last messages, so the count comes from offsets, which include commit markers."""
        kafka = self.services.enter_context(MockKafka())
        self.run_job(self.parquet_source, "", f"tg.KafkaSink('out', servers={kafka.servers!r}, key='auction'{options})")
        messages = read_topic(kafka.servers, "out")
        written_count = sum({message.partition(): message.offset() + 1 for message in messages}.values())
        marker_count = 0 if options else 8 * (int(self.result.seconds) + 1)  # For two writers and four partitions.
        verify_equal(written_count, min(max(written_count, len(self.bids)), len(self.bids) + marker_count))
        retained = pl.read_ndjson(b"\n".join(message.value() for message in messages))
        verify_equal(len(retained.join(self.bids, on=self.bids.columns, how="anti")), 0)

    def write_kafka_at_least_once(self) -> None:
        self.write_kafka(", exactly_once=False")

    def write_postgres(self, key: str = "") -> None:
        server = self.services.enter_context(Postgres())
        server.execute_sql(
            f"CREATE TABLE bids (id bigint {'PRIMARY KEY' * bool(key)}, "
            "auction bigint, bidder bigint, price bigint, channel text, ts bigint)"
        )
        self.bids = self.bids.with_row_index("id")
        self.run_job(self.parquet_source, "", f"tg.PostgresSink('bids', url={server.url!r}, key={key or ()!r})")
        verify_equal(server.execute_sql("SELECT count(*), sum(price) FROM bids")[0], compute_totals(self.bids))

    def write_postgres_upserts(self) -> None:
        self.write_postgres(key="id")

    def create_input_files(self, write_file: Callable[[pl.DataFrame, Path], object]) -> str:
        (self.work_directory / "in").mkdir()
        for number in range(FILE_COUNT):
            write_file(self.bids.gather_every(FILE_COUNT, number), self.work_directory / f"in/{number}")
        return '"in"'

    @cached_property
    def parquet_source(self) -> str:
        return f"tg.ParquetSource({self.create_input_files(pl.DataFrame.write_parquet)})"

    @property
    def line_totals(self) -> Totals:
        return len(self.bids), len(self.bids.write_csv(include_header=False)) - len(self.bids)

    def run_source_job(self, source: str, steps: str = "", expected: Totals | None = None, prefix: str = "") -> None:
        self.run_job(source, steps, "TotalsSink()", prefix)
        subtask_totals = map(json.loads, (self.work_directory / "totals.jsonl").read_text().splitlines())
        verify_equal(tuple(map(sum, zip(*subtask_totals))), expected or compute_totals(self.bids))

    def run_sink_job(self, sink: str, read_output: Callable[[], pl.DataFrame], steps: str = "") -> None:
        self.run_job(self.parquet_source, steps, sink)
        verify_equal(compute_totals(read_output()), compute_totals(self.bids))

    def run_job(self, source: str, steps: str, sink: str, prefix: str = "") -> None:
        (self.work_directory / "job.py").write_text(JOB_TEMPLATE.format(source=source, steps=steps, sink=sink))
        self.result = measure_commands(
            ["sh", "-c", f'{prefix} "$0" job.py', sys.executable], work_directory=self.work_directory
        )


def compute_totals(bids: pl.DataFrame) -> Totals:
    return len(bids), int(bids["price"].sum())


def verify_equal(actual: object, expected: object) -> None:
    if actual != expected:
        sys.exit(f"Output mismatch: expected {expected}, got {actual}.")


def run_cases(names: list[str], event_count: int) -> Iterator[list[object]]:
    bids = pl.concat(generate_bid_chunks(event_count))
    installed = {"kafka": find_spec("confluent_kafka"), "postgres": find_spec("psycopg") and find_binaries()}
    for name in names:
        service = next((service for service in installed if service in name), None)
        if service and not installed[service]:
            print(f"Skipping {name}: {service} is not installed.", file=sys.stderr)
            continue
        with create_work_directory() as work_directory, ExitStack() as services:
            case = Case(bids.head(event_count // 5) if service else bids, work_directory, services)
            getattr(case, name)()
        count, run = len(case.bids), case.result
        metrics = f"{count / run.seconds / 1e6:.2f}", f"{run.seconds:.2f}", f"{run.cpu_seconds:.2f}"
        yield [name.replace("_", " "), f"{count:,}", *metrics, round(run.peak_mb)]


if __name__ == "__main__":
    case_names = [name for name in vars(Case) if name.startswith(("read_", "write_"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=case_names, metavar="NAME", help=", ".join(case_names))
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    options = parser.parse_args()
    header = "Job", "Records", "Million a second", "Seconds", "CPU seconds", "Peak MB"
    print_table(header, run_cases(options.names or case_names, 100_000 if options.quick else 10_000_000))
