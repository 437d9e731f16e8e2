"""Runs Debezium's embedded engine, which sends the changes of PostgreSQL tables to the topics shop.public.TABLE.

    export KAFKA_SERVERS=localhost:9092 DATABASE_URL=postgresql://shop@localhost/shop
    python examples/local_debezium.py TABLE...

It requires Java, Maven and wal_level=logical. Each start sends a snapshot of the tables first.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from local_kafka import LIGHT_JVM_OPTIONS, resolve_jars
from psycopg.conninfo import conninfo_to_dict

DEBEZIUM_VERSION = "3.8.0.Final"
DEBEZIUM_ARTIFACTS = [
    f"io.debezium:debezium-embedded:{DEBEZIUM_VERSION}",
    f"io.debezium:debezium-connector-postgres:{DEBEZIUM_VERSION}",
    "org.apache.kafka:connect-file:4.1.0",  # Unused. Replaces a transitive version that did not resolve from Central.
]


@contextmanager
def run_debezium(servers, database_url, tables):
    """Yield the engine's process."""
    database = conninfo_to_dict(database_url)
    properties = {
        "name": "shop",
        "topic.prefix": "shop",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "publication.autocreate.mode": "filtered",
        "table.include.list": ",".join(f"public.{table}" for table in tables),
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": database.get("host", "localhost"),
        **{f"database.{name}": database[name] for name in ("port", "user", "password", "dbname") if name in database},
    }
    jars = resolve_jars(f"debezium-{DEBEZIUM_VERSION}", DEBEZIUM_ARTIFACTS)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".properties") as file:
        file.writelines(f"{name}={value.replace('\\', '\\\\')}\n" for name, value in properties.items())
        file.flush()
        source = Path(__file__).with_name("DebeziumRelay.java")
        with subprocess.Popen(["java", *LIGHT_JVM_OPTIONS, "-cp", jars / "*", source, servers, file.name]) as process:
            try:
                yield process
            finally:
                process.kill()


if __name__ == "__main__":
    with run_debezium(os.environ["KAFKA_SERVERS"], os.environ["DATABASE_URL"], sys.argv[1:]) as engine:
        sys.exit(engine.wait())
