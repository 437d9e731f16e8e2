"""Keyed sinks hold the final table of a changelog."""

import json

import pytest

import tidegate as tg
from support.kafka import read_topic

# Order 1 moves to another region and leaves "north" empty, and order 3 is deleted.
ORDERS = [
    {"id": 1, "region": "north", "amount": 10, "deleted": False},
    {"id": 2, "region": "south", "amount": 20, "deleted": False},
    {"id": 3, "region": "east", "amount": 30, "deleted": False},
    {"id": 1, "region": "south", "amount": 15, "deleted": False},
    {"id": 3, "deleted": True},
]


def read_orders():
    """The rate lets checkpoints fall between the records."""
    job = tg.Job("orders", parallelism=2, batch_size=1, checkpoint_every="20ms")
    return job, job.read(ORDERS, rate=5).upsert(key="id", deleted="deleted")


def test_postgres_upserts_and_deletes(postgres):
    postgres.execute_sql("CREATE TABLE revenue (region text PRIMARY KEY, total bigint NOT NULL)")
    postgres.execute_sql("CREATE TABLE orders (id int, region text, amount int NOT NULL, PRIMARY KEY (id, region))")
    job, orders = read_orders()
    revenue = orders.key_by("region").aggregate(total=tg.Sum("amount"))
    revenue.write(tg.PostgresSink("revenue", url=postgres.url, key="region"))
    orders.select("id", "region", "amount").write(tg.PostgresSink("orders", url=postgres.url, key=["region", "id"]))

    job.run(inline=True)

    assert postgres.execute_sql("SELECT * FROM revenue") == [("south", 35)]
    assert postgres.execute_sql("SELECT * FROM orders ORDER BY id") == [(1, "south", 15), (2, "south", 20)]


@pytest.mark.parametrize(("key", "expected_key"), [("region", b"south"), (["region"], b'{"region":"south"}')])
def test_kafka_writes_upserts_and_tombstones(kafka, topic, key, expected_key):
    job, orders = read_orders()
    revenue = orders.key_by("region").aggregate(total=tg.Sum("amount"))
    revenue.write(tg.KafkaSink(topic, servers=kafka.servers, key=key, exactly_once=False))

    job.run(inline=True)

    latest_values = {message.key(): message.value() for message in read_topic(kafka.servers, topic)}
    table = {key: json.loads(value) for key, value in latest_values.items() if value is not None}
    assert table == {expected_key: {"region": "south", "total": 35}}
