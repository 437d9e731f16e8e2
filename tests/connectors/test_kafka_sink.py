"""The Kafka sink on librdkafka's mock cluster. tests/kafka/ tests its transactions on real brokers."""

import json

import polars as pl
import pytest

import tidegate as tg
from support.connectors import open_writer, prepare_transaction
from support.kafka import MockKafka, read_topic

pytest.importorskip("confluent_kafka")


@pytest.fixture
def writer(topic):
    opened = []

    def create_writer(broker, **options):
        opened.append(open_writer(tg.KafkaSink(topic, servers=broker.servers, **{"format": "text"} | options)))
        return opened[-1]

    yield create_writer
    for opened_writer in opened:
        opened_writer.close(False)


@pytest.mark.parametrize("exactly_once", [True, False])
@pytest.mark.parametrize("convert_batch", [list, tg.to_frame])
def test_keys_headers_and_json_round_trip(kafka, topic, writer, exactly_once, convert_batch):
    options = {"key": "user.id", "headers": {"note": lambda row: row["note"], "twice": pl.col("n") * 2}}
    sink_writer = writer(kafka, format="json", exactly_once=exactly_once, **options)
    records = [{"n": n, "user": {"id": 7}, "note": "a\nb" if n else None} for n in range(3)]
    if transaction := prepare_transaction(sink_writer, convert_batch(records)):
        sink_writer.commit(transaction)

    messages = read_topic(kafka.servers, topic)
    assert [json.loads(message.value()) for message in messages] == records
    assert {message.key() for message in messages} == {b"7"}
    assert [message.headers() for message in messages[:2]] == [
        [("note", None), ("twice", b"0")],
        [("note", b"a\nb"), ("twice", b"2")],
    ]


def test_full_queue_blocks_writer(kafka, topic, writer):
    prepare_transaction(
        writer(kafka, exactly_once=False, settings={"queue.buffering.max.messages": 10}), list(range(200))
    )
    assert sorted(int(message.value()) for message in read_topic(kafka.servers, topic)) == list(range(200))


def test_a_message_that_is_not_delivered_fails_the_checkpoint(writer):
    with MockKafka() as stopped_cluster:
        sink_writer = writer(stopped_cluster, exactly_once=False, settings={"message.timeout.ms": 200})
    with pytest.raises(tg.Outage, match="timed out"):
        prepare_transaction(sink_writer, ["a"])


def test_invalid_message_is_rejected_before_checkpoint(kafka, topic, writer):
    sink_writer = writer(kafka, format="bytes", key=lambda record: "k" * 50)
    with pytest.raises(tg.DataError, match="limit of 1,000,000 bytes"):
        sink_writer.write([b"x" * 999_851, b""])
    with pytest.raises(tg.DataError, match="must be bytes"):
        sink_writer.write([7])

    sink_writer.commit(prepare_transaction(sink_writer, [b"x" * 999_850, None]))
    assert [message.value() for message in read_topic(kafka.servers, topic)] == [b"x" * 999_850, None]
