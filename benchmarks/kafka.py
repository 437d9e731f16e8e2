"""Measures Kafka-to-Kafka jobs on Tidegate and on Flink SQL, on one local broker. Requires Java and Maven.

Each throughput run reads a topic of 8 partitions to its end, writes JSON exactly once, and has its output verified.
"""

import argparse
import gc
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from uuid import uuid4

import numpy as np
import polars as pl
from bids import generate_bid_chunks
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from engines import build_flink_java_command
from harness import (
    BENCHMARKS_DIRECTORY,
    Command,
    build_environment,
    create_work_directory,
    measure_commands,
    print_table,
)
from numpy.typing import NDArray

sys.path.append(str(BENCHMARKS_DIRECTORY.parent / "examples"))
from local_kafka import LocalKafka, resolve_jars

PARTITION_COUNT = 8
LATENCY_RATE = 100_000  # Messages per second.
WARM_UP_SECONDS = 10
# The optimizing JIT compiler would take half a core from the job for the first minute.
BROKER_JVM_OPTIONS = ["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
JOB_SCRIPT = BENCHMARKS_DIRECTORY / "jobs" / "kafka_job.py"
FLINK_ARTIFACTS = ["org.apache.flink:flink-sql-connector-kafka:5.1.0-2.3", "org.apache.flink:flink-sql-avro:2.3.0"]
CASES = {"json": ("window", "json"), "avro": ("window", "avro"), "pass-through": ("pass-through", "json")}
FIELD_TYPES = {"auction": "long", "bidder": "long", "price": "long", "channel": "string", "ts": "long"}
AVRO_SCHEMA = {"type": "record", "name": "Bid", "fields": [{"name": n, "type": t} for n, t in FIELD_TYPES.items()]}
BID_COLUMNS = ", ".join(f"{name} {'BIGINT' if t == 'long' else 'STRING'} NOT NULL" for name, t in FIELD_TYPES.items())
# By query: the columns that the source adds, the sink's columns, and the SELECT.
FLINK_QUERIES = {
    "window": (
        ", event_time AS TO_TIMESTAMP_LTZ(ts, 3), WATERMARK FOR event_time AS event_time - INTERVAL '2' SECOND",
        "auction BIGINT, window_start TIMESTAMP(3), window_end TIMESTAMP(3), `count` BIGINT, price BIGINT, "
        "`max` BIGINT",
        "SELECT auction, window_start, window_end, COUNT(*), SUM(price), MAX(price) "
        "FROM TABLE(TUMBLE(TABLE bids, DESCRIPTOR(event_time), INTERVAL '10' SECOND)) "
        "GROUP BY auction, window_start, window_end",
    ),
    "pass-through": ("", BID_COLUMNS, "SELECT * FROM bids"),
}


@cache
def encode_avro_value(value: int | str) -> bytes:
    """Encode a string, or a non-negative long as a zigzag varint."""
    if isinstance(value, str):
        return encode_avro_value(len(value.encode())) + value.encode()
    groups = [(value << 1 >> shift) & 0x7F for shift in range(0, value.bit_length() + 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encode_bids(bids: pl.DataFrame, format: str) -> list[bytes]:
    if format == "json":
        return bids.write_ndjson().encode().splitlines()
    return list(map(b"".join, zip(*(map(encode_avro_value, column.to_list()) for column in bids))))


def create_topic(admin: AdminClient, topic: str) -> str:
    admin.create_topics([NewTopic(topic, PARTITION_COUNT)])[topic].result()
    while admin.list_topics(timeout=60).topics.get(topic) is None:
        time.sleep(0.05)
    return topic


def load_topic(servers: str, format: str, message_count: int) -> str:
    """Return the input topic, and fill it unless an earlier run has."""
    topic, admin = f"bids-{format}-{message_count}", AdminClient({"bootstrap.servers": servers})
    if topic in admin.list_topics(timeout=60).topics:
        return topic
    create_topic(admin, topic)
    settings = {"compression.type": "lz4", "enable.idempotence": True, "delivery.report.only.error": True}
    with Producer({"bootstrap.servers": servers, "linger.ms": 100, **settings}) as producer:
        for chunk in generate_bid_chunks(message_count):
            for bids in chunk.iter_slices(40_000):
                values = encode_bids(bids, format)
                for partition in range(PARTITION_COUNT):
                    for value in values[partition::PARTITION_COUNT]:
                        producer.produce(topic, value, None, partition)
                producer.flush()
    return topic


def create_consumer(servers: str, topic: str) -> Consumer:
    settings = {"group.id": "benchmark", "enable.auto.commit": False, "enable.partition.eof": True}
    settings |= {"fetch.queue.backoff.ms": 5, "fetch.min.bytes": 1 << 20, "fetch.wait.max.ms": 10}  # Few requests.
    consumer = Consumer({"bootstrap.servers": servers, **settings})
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in range(PARTITION_COUNT)])
    return consumer


@cache
def summarize_expected_output(query: str, message_count: int) -> tuple[int, ...]:
    bids = pl.concat(generate_bid_chunks(message_count))
    if query == "window":
        bids = bids.group_by("auction", pl.col("ts") // 10_000).agg(pl.col("price").sum())
    return summarize_rows(bids)


def summarize_rows(rows: pl.DataFrame) -> tuple[int, ...]:
    """Return the row count, and a checksum that is independent of the order."""
    return len(rows), int((rows.select("auction", "price").hash_rows() % (1 << 32)).sum())


def verify_output(servers: str, topic: str, query: str, message_count: int) -> None:
    expected, totals, deadline = summarize_expected_output(query, message_count), np.zeros(2, int), time.time() + 120
    with create_consumer(servers, topic) as consumer:
        while totals[0] < expected[0] and time.time() < deadline:
            if values := [message.value() for message in consumer.consume(50_000, 0.1) if message.error() is None]:
                schema = {"auction": pl.Int64, "price": pl.Int64}
                totals += summarize_rows(pl.read_ndjson(b"\n".join(values), schema=schema))
    if tuple(totals) != expected:
        sys.exit(f"The output's row count and checksum are {totals.tolist()}, but {expected} is expected.")


def build_flink_command(query: str, format: str, servers: str, topics: list[str], work_directory: Path) -> Command:
    time_columns, sink_columns, select = FLINK_QUERIES[query]
    connector = f"'connector' = 'kafka', 'properties.bootstrap.servers' = '{servers}'"
    return [
        *build_flink_java_command("PeerFlinkStatements", work_directory, resolve_jars("flink-kafka", FLINK_ARTIFACTS)),
        f"CREATE TABLE bids ({BID_COLUMNS}{time_columns}) WITH ({connector}, 'topic' = '{topics[0]}', "
        f"'format' = '{format}', 'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset', "
        "'properties.isolation.level' = 'read_committed', 'properties.max.poll.records' = '10000')",
        f"CREATE TABLE output ({sink_columns}) WITH ({connector}, 'topic' = '{topics[1]}', 'format' = 'json', "
        f"'sink.delivery-guarantee' = 'exactly-once', 'sink.transactional-id-prefix' = '{topics[1]}', "
        "'properties.transaction.timeout.ms' = '300000', 'properties.compression.type' = 'lz4', "
        "'properties.batch.size' = '262144')",
        f"INSERT INTO output {select}",
    ]


def measure_throughput(servers: str, case: str, engine: str, message_count: int) -> list[object]:
    (query, format), admin = CASES[case], AdminClient({"bootstrap.servers": servers})
    topics = [load_topic(servers, format, message_count), create_topic(admin, f"output-{uuid4().hex}")]
    with create_work_directory() as work_directory:
        if engine == "Flink":
            command = build_flink_command(query, format, servers, topics, work_directory)
        else:
            command = [sys.executable, JOB_SCRIPT, query, servers, *topics]
            command += [json.dumps(AVRO_SCHEMA)] if format == "avro" else []
        run = measure_commands(command, work_directory=work_directory, env={"FLINK_CONF_DIR": str(work_directory)})
    verify_output(servers, topics[1], query, message_count)
    admin.delete_topics(topics[1:])[topics[1]].result()
    rate = message_count / run.seconds / 1e6
    return [query, format, engine, f"{run.seconds:.1f}", f"{rate:.2f}", f"{run.cpu_seconds:.1f}", f"{run.peak_mb:.0f}"]


def iter_latencies(producer: Producer, consumer: Consumer, topic: str, seconds: float) -> Iterator[NDArray[np.int64]]:
    """Yield the milliseconds from each message's scheduled send time, so a sender's delay counts too."""
    template, batch_size = b'{"auction":%d,"bidder":7,"price":1000,"channel":"ch-1","ts":%d}', LATENCY_RATE // 1000
    while not any(message.error() is None for message in consumer.consume(100, 0.1)):  # The job is starting.
        producer.produce(topic, template % (0, 1))
    start_ms = sent_ms = int(time.time() * 1000)
    end_ms, received_count = start_ms + int((WARM_UP_SECONDS + seconds) * 1000), 0
    while received_count < (end_ms - start_ms) * batch_size:
        if time.time() * 1000 > end_ms + 60_000:
            sys.exit(f"Only {received_count:,} messages arrived.")
        while sent_ms < min(time.time() * 1000, end_ms):
            for auction in range(batch_size):
                producer.produce(topic, template % (auction, sent_ms))
            sent_ms += 1
        if messages := consumer.consume(10_000, 0.002):
            timestamps = np.array([message.timestamp()[1] for message in messages])
            received_count += int(np.count_nonzero(timestamps >= start_ms))
            yield int(time.time() * 1000) - timestamps[timestamps >= start_ms + WARM_UP_SECONDS * 1000]


def measure_latency(servers: str, seconds: float) -> list[object]:
    admin = AdminClient({"bootstrap.servers": servers})
    topics = [create_topic(admin, f"{name}-{uuid4().hex}") for name in ("input", "output")]
    settings = {"bootstrap.servers": servers, "delivery.report.only.error": True, "queue.buffering.max.messages": 0}
    gc.freeze()  # A full collection would pause the sender and the receiver.
    with create_work_directory() as directory, Producer(settings) as producer:
        command = [sys.executable, JOB_SCRIPT, "latency", servers, *topics]
        with subprocess.Popen(command, env=build_environment(directory), stderr=subprocess.DEVNULL) as job:
            try:
                with create_consumer(servers, topics[1]) as consumer:
                    latencies = np.concatenate([*iter_latencies(producer, consumer, topics[0], seconds)])
            finally:
                job.send_signal(signal.SIGINT)
    return [f"{LATENCY_RATE:,}", *(f"{value:.0f}" for value in np.percentile(latencies, [50, 99, 100]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, "latency"], help="the cases to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    parser.add_argument("--engine", choices=["Tidegate", "Flink"], help="run only this engine")
    parser.add_argument("--servers", help="use this test broker, and keep the input topics on it for later runs")
    options = parser.parse_args()
    cases, message_count = options.cases or [*CASES, "latency"], 200_000 if options.quick else 10_000_000
    engines = [options.engine] if options.engine else ["Tidegate", "Flink"]
    with ExitStack() as stack:
        servers = options.servers or stack.enter_context(LocalKafka(jvm_options=BROKER_JVM_OPTIONS)).servers
        print_table(
            ["Job", "Input", "Engine", "Seconds", "Million messages/s", "CPU seconds", "Peak MB"],
            (measure_throughput(servers, c, e, message_count) for c in cases if c in CASES for e in engines),
        )
        if "latency" in cases:
            row = measure_latency(servers, 2 if options.quick else 20)
            print_table(["Messages/s", "p50 ms", "p99 ms", "Maximum ms"], [row])


if __name__ == "__main__":
    main()
