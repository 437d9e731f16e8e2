"""Random values of every type pass through PostgreSQL and Kafka unchanged."""

import random

import pytest

import tidegate as tg
from support.values import COLUMNS, SEEDS, TYPES, buffer_records, create_job, generate_records, list_differences
from tidegate.runtime.rows import to_typed_frame
from tidegate.runtime.values.declared import DeclaredTypes

# PostgreSQL has no type for nanoseconds or for a map with integer keys.
POSTGRES_TYPES = {
    "id": "int8",
    "int8": "int2",
    "int64": "int8",
    "uint64": "numeric",
    "int128": "numeric",
    "float32": "float8",
    "float64": "float8",
    "decimal": "numeric",
    "boolean": "bool",
    "text": "text",
    "binary": "bytea",
    "uuid": "uuid",
    "enum": "text",
    "day": "date",
    "clock": "time",
    "naive": "timestamp",
    "zoned": "timestamptz",
    "duration": "interval",
    "floats": "float8[]",
    "struct": "json",
}


def read_records(job, records, is_columnar):
    if is_columnar:
        return job.read(to_typed_frame(records, DeclaredTypes(TYPES).get_dtype), time="id").key_by("id").distinct()
    return buffer_records(job.read(records, time="id"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_columnar", [False, True])
def test_values_survive_postgres(postgres, is_columnar, seed):
    generator = random.Random(f"postgres {is_columnar} {seed}")
    records = generate_records(generator, [name for name in COLUMNS if name in POSTGRES_TYPES])
    columns = ", ".join(f'"{name}" {column_type}' for name, column_type in POSTGRES_TYPES.items())
    postgres.execute_sql(f"CREATE TABLE results ({columns})")
    read_records(job := create_job(generator), records, is_columnar).write(tg.PostgresSink("results", url=postgres.url))
    job.run(inline=True)
    rows = [dict(zip(POSTGRES_TYPES, row)) for row in postgres.execute_sql("SELECT * FROM results")]
    assert list_differences(records, rows) == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_columnar", [False, True])
def test_values_survive_kafka(kafka, topic, is_columnar, seed):
    generator = random.Random(f"kafka {is_columnar} {seed}")
    records = generate_records(generator, COLUMNS)
    sink = tg.KafkaSink(topic, servers=kafka.servers, exactly_once=False)
    read_records(job := create_job(generator), records, is_columnar).write(sink)
    job.run(inline=True)
    source = tg.KafkaSource(topic, servers=kafka.servers, types=TYPES, end="latest")
    assert list_differences(records, create_job(generator).read(source).collect(inline=True)) == []
