"""Whole jobs on a real broker."""

import json
import os

import tidegate as tg
from support.cluster import ROOT, run_python, write_script
from support.crash_injection import INJECTION_POINTS

RECORD_COUNT = 1600
CRASHING_JOB = """
import sys

import tidegate as tg
from support.crash_injection import CrashingSink, CrashSchedule, ThrottledSource

servers, topic = sys.argv[1:]
job, schedule = tg.Job(parallelism=2, checkpoint_every="50ms"), CrashSchedule("kills")
records = job.read(ThrottledSource(tg.KafkaSource(topic, servers=servers, format="text", group=topic), schedule))
records.write(CrashingSink(tg.KafkaSink(f"{topic}-out", servers=servers, format="text"), schedule))
job.run()
"""


def test_each_record_is_written_once_when_workers_are_killed_around_commits(kafka, topic, tmp_path):
    for partition in (0, 1):
        kafka.send_messages(topic, map(str, range(partition, RECORD_COUNT, 2)), partition=partition)
    kafka.create_topic(f"{topic}-out", 2)
    (tmp_path / "kills").mkdir()

    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    run_python(write_script(tmp_path / "job.py", CRASHING_JOB), kafka.servers, topic, cwd=tmp_path, env=environment)

    assert sorted(os.listdir(tmp_path / "kills")) == sorted(INJECTION_POINTS)
    assert sorted(map(int, kafka.wait_for_values(f"{topic}-out", RECORD_COUNT))) == list(range(RECORD_COUNT))


def test_header_path_is_a_key_and_tombstone_has_no_event_time(kafka, topic):
    for region, value in [("west", {"at": 1000}), ("east", {"at": 2000}), ("west", None), ("west", {"at": 3000})]:
        kafka.send_messages(topic, [value and json.dumps(value)], key="k", headers={"shop.region": region})
    source = tg.KafkaSource(topic, servers=kafka.servers, end="latest", metadata=["key", "headers"])
    keyed = tg.Job().read(source, time="at").key_by("kafka_headers.shop.region")

    rows = keyed.window(tg.Tumbling("1m")).aggregate(n=tg.Count()).collect(inline=True)

    assert sorted((row[0], row.n) for row in rows) == [("east", 1), ("west", 2)]


def test_each_lookup_of_each_run_reads_its_own_current_table(kafka, topic):
    kafka.create_topic(products_topic := f"{topic}-products")
    kafka.send_messages(products_topic, ['{"product": 7, "title": "tea"}'])
    for city in ("Oslo", "Lima"):
        kafka.send_messages(topic, [json.dumps({"shop": 1, "city": city})], key="1")
        shops, products = (tg.KafkaSource(t, servers=kafka.servers, end="latest") for t in (topic, products_topic))
        sales = tg.Job("sales").read([{"shop": 1, "product": 7}]).lookup(shops, on="shop")

        assert [tuple(row) for row in sales.lookup(products, on="product").collect()] == [(1, 7, city, "tea")]


def test_example_starts_its_own_broker():
    assert run_python(ROOT / "examples" / "kafka_revenue.py").stdout.splitlines() == [
        "10:00 auction 1: 120",
        "10:00 auction 2: 40",
        "10:01 auction 1: 80",
    ]


def test_short_soak():
    assert "6 faults" in run_python(ROOT / "tests" / "kafka" / "soak.py", 6).stdout
