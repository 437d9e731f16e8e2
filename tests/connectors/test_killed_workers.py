"""Every source and every sink, with real workers that are killed before, during and after a commit."""

import json
import os
import socket
import threading

import polars as pl
import pytest

from support.cluster import ROOT, run_python, write_script
from support.crash_injection import INJECTION_POINTS

NUMBERS = list(range(3200))
PARTITIONS = [NUMBERS[at::4] for at in range(4)]
LINES = "".join(f"{n}\n" for n in NUMBERS)

JOB = """
import tidegate as tg
from support.crash_injection import CrashingSink, CrashSchedule, ThrottledSource
from tidegate.connectors.memory import ListSource

job, schedule = tg.Job(parallelism=2, checkpoint_every="50ms"), CrashSchedule("kills")
records = job.read(ThrottledSource({source}, schedule))
numbers = records.map(lambda record: int(record.n if isinstance(record, tg.Row) else record))
numbers.map({shape}).write(CrashingSink({sink}, schedule))
print(job.run().records_read)
"""


class ConnectorFactory:
    """`create_X_source` writes NUMBERS as input and returns the source expression. `create_X_sink` returns the sink
    expression, and a function that reads the committed output."""

    def __init__(self, request, directory):
        self.get_fixture, self.directory = request.getfixturevalue, directory

    def _write_input_files(self, suffix, write):
        (self.directory / "in").mkdir()
        for number, values in enumerate(PARTITIONS):
            write(pl.DataFrame({"n": values}), self.directory / f"in/{number}.{suffix}")

    def create_csv_source(self):
        self._write_input_files("csv", pl.DataFrame.write_csv)
        return 'tg.CsvSource("in")'

    def create_watched_directory_source(self):
        self.create_csv_source()
        return 'tg.CsvSource("in", watch=True)'

    def create_json_source(self):
        self._write_input_files("jsonl", pl.DataFrame.write_ndjson)
        return 'tg.JsonSource("in")'

    def create_parquet_source(self):
        self._write_input_files("parquet", lambda frame, path: frame.write_parquet(path, row_group_size=70))
        return 'tg.ParquetSource("in")'

    def create_text_source(self):
        self._write_input_files("txt", lambda frame, path: frame.write_csv(path, include_header=False))
        return 'tg.TextSource("in")'

    def create_standard_input_source(self):
        return 'tg.TextSource("-")'

    def create_list_source(self):
        return f"ListSource(range({len(NUMBERS)}))"

    def create_kafka_source(self):
        kafka, topic = self.get_fixture("kafka"), self.get_fixture("topic")
        for partition, values in enumerate(PARTITIONS):
            kafka.send_messages(topic, [json.dumps({"n": n}) for n in values], partition=partition)
        return f"tg.KafkaSource({topic!r}, servers={kafka.servers!r}, group={topic!r})"

    def create_socket_source(self):
        server = socket.create_server(("127.0.0.1", 0))

        def serve_lines():
            with server, server.accept()[0] as connection:
                connection.sendall(LINES.encode())

        code = f"tg.SocketSource(*{server.getsockname()})"
        threading.Thread(target=serve_lines, daemon=True).start()
        return code

    def _create_output_reader(self, pattern, read, **options):
        return lambda: [n for path in (self.directory / "out").glob(pattern) for n in read(path, **options).to_series()]

    def create_csv_sink(self):
        return 'tg.CsvSink("out")', self._create_output_reader("*.csv", pl.read_csv)

    def create_gzipped_csv_sink(self):
        return 'tg.CsvSink("out", compression="gzip")', self._create_output_reader("*.csv.gz", pl.read_csv)

    def create_json_sink(self):
        return 'tg.JsonSink("out")', self._create_output_reader("*.jsonl", pl.read_ndjson)

    def create_parquet_sink(self):
        return 'tg.ParquetSink("out")', self._create_output_reader("*.parquet", pl.read_parquet)

    def create_text_sink(self):
        return 'tg.TextSink("out")', self._create_output_reader("*.txt", pl.read_csv, has_header=False)

    def create_postgres_sink(self, key=()):
        """A trigger counts updates, because a repeated upsert is otherwise undetectable."""
        postgres = self.get_fixture("postgres")
        postgres.execute_sql(
            f"CREATE TABLE t (value int {'UNIQUE' if key else ''}, note text, writes int DEFAULT 1); "
            "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.writes = old.writes + 1; "
            "RETURN new; END'; CREATE TRIGGER bump BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION bump()"
        )
        code = f'tg.PostgresSink("t", url={postgres.url!r}, key={key!r})'
        return code, lambda: [n for (n,) in postgres.execute_sql("SELECT value FROM t, generate_series(1, writes)")]

    def create_postgres_upsert_sink(self):
        return self.create_postgres_sink(key="value")


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        ("csv", "parquet"),
        ("json", "text"),
        ("parquet", "json"),
        ("text", "csv"),
        ("watched_directory", "gzipped_csv"),
        ("kafka", "json"),
        ("socket", "csv"),
        ("standard_input", "postgres"),
        ("list", "postgres_upsert"),
    ],
)
@pytest.mark.sampled(3)
def test_each_record_is_written_exactly_once(request, tmp_path, source, sink):
    factory = ConnectorFactory(request, tmp_path)
    sink_code, read_output = getattr(factory, f"create_{sink}_sink")()
    shape = 'lambda n: (n, "note")' if "postgres" in sink else "int"
    code = JOB.format(source=getattr(factory, f"create_{source}_source")(), shape=shape, sink=sink_code)
    (tmp_path / "kills").mkdir()

    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    result = run_python(write_script(tmp_path / "job.py", code), cwd=tmp_path, env=environment, input=LINES)

    assert sorted(os.listdir(tmp_path / "kills")) == sorted(INJECTION_POINTS)
    assert sorted(read_output()) == NUMBERS
    assert int(result.stdout) == len(NUMBERS)
