"""Tests on real Kafka brokers. `make test-kafka` runs them, and `make test` does not collect them."""

import time
from uuid import uuid4

import pytest

from support.kafka_cluster import RealKafka
from tidegate import KafkaSink, KafkaSource, ReadContext, WriteContext


@pytest.fixture(scope="session")
def kafka():
    """One broker, shared by all tests."""
    with RealKafka() as cluster:
        yield cluster


@pytest.fixture
def topic_name():
    return f"test-{uuid4().hex}"


@pytest.fixture
def topic(kafka, topic_name):
    """An empty topic with 2 partitions."""
    kafka.create_topic(topic_name, 2)
    return topic_name


@pytest.fixture
def create_reader(topic_name, tmp_path):
    """Return a function that opens a partition of the test's topic as text. Each call simulates a new worker."""
    readers = []

    def open_kafka_reader(cluster, partition=0, position=None, **options):
        source = KafkaSource(topic_name, **{"servers": cluster.servers, "format": "text"} | options)
        readers.append(source.open(f"{topic_name}/{partition}", position, ReadContext(tmp_path)))
        return readers[-1]

    yield open_kafka_reader
    for reader in readers:
        reader.close()


@pytest.fixture
def create_writer(topic_name):
    """Return a function that opens a writer of text messages to the test's topic. Each call simulates a new worker."""
    writers = []

    def open_kafka_writer(cluster, reject=WriteContext.reject, **options):
        sink = KafkaSink(topic_name, **{"servers": cluster.servers, "format": "text"} | options)
        writers.append(sink.open(WriteContext("job", "step", "run", 1, 0, 1, False, False, time.time, reject=reject)))
        return writers[-1]

    yield open_kafka_writer
    for writer in writers:
        writer.close(False)
