"""Follows PostgreSQL tables through Debezium's embedded engine and a real broker."""

import os
import random
import re
import signal
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from local_debezium import run_debezium
from local_kafka import find_free_port

import tidegate as tg
from support.cluster import ROOT, run_in_background, wait_for_job, wait_until
from support.postgres import Postgres

EXAMPLE = ROOT / "examples/debezium_to_postgres.py"
TABLES = ("customers", "orders", "samples")
SAMPLE_COLUMNS = {
    "price numeric(30, 4)": Decimal("-12345678901234567890.1234"),
    "ratio numeric": Decimal("0.125"),
    "day date": date(1969, 12, 31),
    "clock time": time(1, 2, 3, 4),
    "coarse timestamp(3)": datetime(2026, 1, 2, 3, 4, 5, 6000),
    "fine timestamp": datetime(2026, 1, 2, 3, 4, 5, 6),
    "zoned timestamptz": datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
    "wait interval": timedelta(days=1, microseconds=2),
    "prices numeric(5, 2)[]": [Decimal("1.50"), None],
    "weight float8": 0.1,
    "flag boolean": True,
    # These are large enough for TOAST.
    "body text": random.Random(1).randbytes(8000).hex(),
    "image bytea": random.Random(2).randbytes(16000),
    "numbers bigint[]": [random.Random(seed).getrandbits(60) for seed in range(2000)],
    "words text[]": [random.Random(3).randbytes(8000).hex()],
}


class LogicalPostgres(Postgres):
    """Also listens on loopback, because the JDBC driver cannot use a Unix socket."""

    def start(self):
        port = find_free_port()
        self.url = f"postgresql://tester@127.0.0.1:{port}/postgres"
        (self.directory / "data/pg_hba.conf").write_text("host all,replication all 127.0.0.1/32 trust\n")
        options = f"--options=-h 127.0.0.1 -p {port} -k {self.directory} -c wal_level=logical"
        self._run_program("pg_ctl", "start", "--wait", "--log=log", options)
        self._is_running = True


@pytest.fixture(scope="module")
def database(kafka):
    """The tables have rows before Debezium starts, so its snapshot is not empty."""
    with LogicalPostgres() as postgres:
        for statement in re.findall("CREATE TABLE .*", EXAMPLE.read_text()):
            postgres.execute_sql(statement)
        postgres.execute_sql(f"CREATE TABLE samples (id int PRIMARY KEY, version int, {', '.join(SAMPLE_COLUMNS)})")
        placeholders = ", ".join(["%s"] * len(SAMPLE_COLUMNS))
        postgres.execute_sql(f"INSERT INTO samples VALUES (1, 1, {placeholders})", list(SAMPLE_COLUMNS.values()))
        postgres.execute_sql("INSERT INTO customers SELECT n, 'region ' || n % 4 FROM generate_series(0, 9) n")
        postgres.execute_sql("INSERT INTO orders SELECT n, n % 12, n * 1.01 FROM generate_series(0, 99) n")
        for table in TABLES:
            kafka.create_topic(f"shop.public.{table}", 2)
        with run_debezium(kafka.servers, postgres.url, TABLES):
            kafka.wait_for_messages("shop.public.samples", 1)
            yield postgres


def test_column_types_and_unchanged_toast_values(kafka, database):
    database.execute_sql("UPDATE samples SET version = 2")
    messages = kafka.wait_for_messages("shop.public.samples", 2)
    source = tg.KafkaSource("shop.public.samples", servers=kafka.servers, format=tg.Debezium("id"), end="latest")

    [row] = tg.Job("samples").read(source).collect(inline=True)

    assert b"__debezium_unavailable_value" in messages[1].value()
    assert dict(row) == {"id": 1, "version": 2} | {spec.split()[0]: value for spec, value in SAMPLE_COLUMNS.items()}


def test_example_equals_the_query_after_killed_workers(kafka, database):
    rng = random.Random(17)
    statements = [
        "INSERT INTO orders VALUES ({order}, {customer}, {amount}) ON CONFLICT DO NOTHING",
        "UPDATE orders SET amount = {amount}, customer_id = {customer} WHERE id = {order}",
        "UPDATE orders SET id = (SELECT max(id) + 1 FROM orders) WHERE id = {order}",
        "DELETE FROM orders WHERE id = {order}",
        "INSERT INTO customers VALUES ({customer}, 'region {region}') "
        "ON CONFLICT (customer_id) DO UPDATE SET region = excluded.region",
        "DELETE FROM customers WHERE customer_id = {customer} AND {order} < 40",
    ]
    query = "SELECT region, count(*), sum(amount) FROM orders JOIN customers USING (customer_id) GROUP BY 1 ORDER BY 1"

    def change_tables():
        for _ in range(40):
            values = {"order": rng.randrange(120), "customer": rng.randrange(12), "region": rng.randrange(6)}
            database.execute_sql(rng.choice(statements).format(**values, amount=rng.randrange(-999, 99999) / 100))

    def wait_for_result():
        expected = database.execute_sql(query)
        assert expected
        wait_until(lambda: database.execute_sql("SELECT * FROM revenue ORDER BY 1") == expected, f"the rows {expected}")

    environment = os.environ | {"KAFKA_SERVERS": kafka.servers, "DATABASE_URL": database.url}
    with run_in_background([sys.executable, EXAMPLE], env=environment):
        wait_for_result()
        for worker_index in (0, -1):
            change_tables()
            os.kill(wait_for_job("regional-revenue", lambda job: job.workers).workers[worker_index].pid, signal.SIGKILL)
            change_tables()
            wait_for_result()
        assert wait_for_job("regional-revenue", lambda job: len(job.failures) >= 2)
