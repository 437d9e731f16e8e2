"""How to run each job of `format_1_full/` and read its results, for its tests and for the script that wrote it.

That script runs against the first release, so this module imports nothing from Tidegate.
"""

import csv
import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import polars as pl

from support.kafka import MockKafka, read_topic
from support.postgres import Postgres

TIMEOUT_SECONDS = 120
STATUS_COUNTERS = ("records_read", "records_written", "late_records", "rejected_records", "dead_letters", "counters")
SOCKET_LINES = [f"socket {index}\n" for index in range(60)]


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, f"The condition is still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.05)


def sort_records(records):
    return sorted(records, key=lambda record: json.dumps(record, sort_keys=True))


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Environment(ExitStack):
    """A working directory with `input/`, `output/`, `home/` and the job's script, and any server that the job needs."""

    job_name = None

    def __init__(self, directory, interpreter=sys.executable):
        super().__init__()
        self.directory, self.interpreter = directory, interpreter
        self.variables = {"TIDEGATE_HOME": str(directory / "home")}

    @contextmanager
    def start_python(self, *arguments):
        with (
            (self.directory / "input/stdin.txt").open() as stdin,
            subprocess.Popen(
                [self.interpreter, "-P", *map(str, arguments)],
                cwd=self.directory,
                env=os.environ | self.variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def run_python(self, *arguments, check=True):
        with self.start_python(*arguments) as process:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert not (check and process.returncode), stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_tidegate(self, *arguments, check=True):
        return self.run_python("-m", "tidegate.cli", *arguments, check=check)

    def run_job(self, *flags):
        """Run the job to its end, and return its standard error."""
        return self.run_tidegate("run", *flags, f"{self.job_name}.py").stderr

    def save_server_state(self, directory):
        """Write what the job has committed to a server into `directory`, for the tests to start from."""

    def read_results(self):
        """Return the committed output as sorted lists of JSON values, by name."""
        raise NotImplementedError

    def list_output_files(self, name):
        return list((self.directory / "output" / name).glob("**/part-*"))

    def read_result_lines(self):
        return [record for path in self.list_output_files("results") for record in parse_json_lines(path.read_text())]


class FileEnvironment(Environment):
    job_name = "job"

    def read_results(self):
        results = {"csv": [], "json": [], "parquet": []}
        for name, record in self.read_result_lines():
            results.setdefault(name, []).append(record)
        for path in self.list_output_files("csv"):
            results["csv"] += csv.DictReader(path.read_text(encoding="utf-8").splitlines())
        for path in self.list_output_files("json"):
            records = parse_json_lines(gzip.decompress(path.read_bytes()).decode())
            results["json"] += [[path.parent.name, record] for record in records]
        for path in self.list_output_files("parquet"):
            results["parquet"] += pl.read_parquet(path).to_dicts()
        dead_letters = parse_json_lines(self.run_tidegate("dead-letters", "--json", self.job_name).stdout)
        results["dead letters"] = [[entry["step"], entry["reason"], entry["record"]] for entry in dead_letters]
        status = json.loads(self.run_tidegate("status", "--json", self.job_name).stdout)
        results["counters"] = [{name: status[name] for name in STATUS_COUNTERS}]
        return {name: sort_records(records) for name, records in results.items()}


class LiveEnvironment(Environment):
    job_name = "live_job"
    result_count = 160

    def __enter__(self):
        server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.variables["SOCKET_PORT"] = str(server.getsockname()[1])
        # Without the file, the job is new. A checkpoint's journal has every line, and a savepoint has no journal.
        path = self.directory / "socket.txt"
        content = path.read_text() if path.exists() else "".join(SOCKET_LINES)

        def send_lines():
            with suppress(OSError), server.accept()[0] as connection:
                connection.sendall(content.encode())

        if content:
            threading.Thread(target=send_lines, daemon=True).start()
        return self

    def run_job(self, *flags):
        with self.start_python("-m", "tidegate.cli", "run", *flags, f"{self.job_name}.py") as process:
            wait_until(lambda: len(self.read_result_lines()) >= self.result_count, process)
            self.run_tidegate("stop", "--drain", self.job_name, "drained")
            stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
        assert process.returncode == 0, stderr
        return stderr

    def read_results(self):
        return {"counts": sort_records(self.read_result_lines())}


class KafkaEnvironment(Environment):
    job_name = "kafka_job"

    def __enter__(self):
        self.kafka = self.enter_context(MockKafka())
        self.variables["KAFKA_SERVERS"] = self.kafka.servers
        for partition in (0, 1):
            records = [{"id": index, "key": f"key {partition}", "price": index + 0.5} for index in range(15)]
            self.kafka.send_messages("input", map(json.dumps, records), partition=partition)
        return self

    def save_server_state(self, directory):
        (directory / "committed.json").write_text(json.dumps(self.read_messages()) + "\n")

    def read_messages(self):
        return [
            [message.key().decode(), json.loads(message.value()), {n: v.decode() for n, v in message.headers()}]
            for message in read_topic(self.kafka.servers, "output")
        ]

    def read_results(self):
        path = self.directory / "committed.json"
        committed = json.loads(path.read_text()) if path.exists() else []
        return {"messages": sort_records(committed + self.read_messages())}


class PostgresEnvironment(Environment):
    job_name = "postgres_job"
    # `tidegate_commits` is as the first release creates it.
    schema = """
        CREATE TABLE appended (id bigint, key text, value bigint);
        CREATE TABLE upserted (id bigint PRIMARY KEY, value bigint);
        CREATE TABLE tidegate_commits (
            writer text PRIMARY KEY, job text NOT NULL, number bigint NOT NULL,
            committed_at timestamptz NOT NULL DEFAULT now());
    """

    def __enter__(self):
        self.postgres = self.enter_context(Postgres())
        self.variables["POSTGRES_URL"] = self.postgres.url
        self.postgres.execute_sql(self.schema)
        path = self.directory / "committed.json"
        for table, rows in (json.loads(path.read_text()) if path.exists() else {}).items():
            statement = f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, %s)"
            self.postgres.execute_sql(statement, [json.dumps(rows)])
        return self

    def read_tables(self, *tables):
        return {
            table: sort_records(row for (row,) in self.postgres.execute_sql(f"SELECT to_json({table}) FROM {table}"))
            for table in tables
        }

    def save_server_state(self, directory):
        tables = self.read_tables("appended", "upserted", "tidegate_commits")
        (directory / "committed.json").write_text(json.dumps(tables) + "\n")

    def read_results(self):
        return self.read_tables("appended", "upserted")
