import json
import time
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

import tidegate as tg
from support.cluster import wait_until
from support.connectors import iter_chunks, read_records
from support.kafka_cluster import get_login_settings

START_SECONDS = int(time.time()) - 1000


def to_datetime(seconds):
    return datetime.fromtimestamp(START_SECONDS + seconds, UTC)


def send_at_times(kafka, topic, seconds):
    for second in seconds:
        kafka.send_messages(topic, [str(second)], partition=0, timestamp=(START_SECONDS + second) * 1000)


def recreate_topic(kafka, topic, values):
    kafka.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in kafka.admin.list_topics(timeout=60).topics)
    kafka.create_topic(topic, 2)
    kafka.send_messages(topic, values, partition=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"end": to_datetime(20)}, ["10", "11", "12"]),
        ({"start": to_datetime(12), "end": to_datetime(30)}, ["12", "20"]),
        ({"start": to_datetime(20), "end": "latest"}, ["30", "20"]),
        ({"start": to_datetime(31), "end": "latest"}, []),
    ],
)
def test_time_range_selects_messages_whose_timestamps_are_out_of_order(kafka, topic, create_reader, options, expected):
    send_at_times(kafka, topic, [10, 30, 11, 12, 20])
    first = create_reader(kafka, **options)
    records = read_records(first, 1)
    send_at_times(kafka, topic, [13])

    assert records + read_records(create_reader(kafka, position=first.position(), **options)) == expected


def test_unbounded_source_reads_every_message_after_its_start_offset(kafka, topic, create_reader):
    send_at_times(kafka, topic, [10, 30, 11])
    assert read_records(create_reader(kafka, start=to_datetime(20)), 2) == ["30", "11"]


def test_aborted_messages_are_skipped_and_open_transaction_prevents_idleness(kafka, topic, create_reader):
    producer = Producer({"bootstrap.servers": kafka.servers, "transactional.id": topic, "log_level": 0})
    producer.init_transactions(60)
    for value in ["aborted", "a", "b"]:
        producer.begin_transaction()
        producer.produce(topic, value, partition=0)
        producer.flush()
        if value != "b":
            (producer.abort_transaction if value == "aborted" else producer.commit_transaction)(60)
    reader = create_reader(kafka)
    assert read_records(reader, 1) == ["a"]
    assert all(chunk.waiting and not chunk.records for _, chunk in zip(range(200), iter_chunks(reader)))

    producer.commit_transaction(60)
    assert read_records(reader, 1) == ["b"]
    assert any(not chunk.waiting for chunk in iter_chunks(reader))


def test_end_offset_from_before_a_pause_of_the_worker_confirms_no_idleness(kafka, topic, create_reader):
    reader = create_reader(kafka)
    assert any(not chunk.waiting for chunk in iter_chunks(reader))
    time.sleep(1)
    assert reader.read(1).unconfirmed_seconds >= 1
    assert any(not chunk.waiting and chunk.unconfirmed_seconds < 1 for chunk in iter_chunks(reader))


def test_source_without_group_needs_only_the_read_acl(kafka, topic, create_reader):
    kafka.send_messages(topic, ["a"], partition=0)
    kafka.grant_access("reader", "TOPIC", topic, "READ")
    login = {"servers": kafka.login_servers, "settings": get_login_settings("reader")}
    reader = create_reader(kafka, **login)
    assert read_records(reader, 1) == ["a"]
    assert any(not chunk.waiting for chunk in iter_chunks(reader))

    with pytest.raises(tg.DataError, match="Grant access to the consumer group"):
        read_records(create_reader(kafka, group="denied", **login))


def test_unchanged_offset_is_committed_again_after_it_expires(kafka, topic, create_reader, monkeypatch):
    monkeypatch.setattr("tidegate.connectors.kafka.reader._RECOMMIT_INTERVAL_SECONDS", 0.5)
    kafka.send_messages(topic, ["a"], partition=0)
    reader = create_reader(kafka, group=topic)
    read_records(reader, 1)

    with Consumer({"bootstrap.servers": kafka.servers, "group.id": topic}) as consumer:

        def commit_and_check():
            reader.commit(reader.position())
            with suppress(KafkaException):  # The offsets topic is created on first use.
                return consumer.committed([TopicPartition(topic, 0)], 60)[0].offset == 1

        wait_until(commit_and_check)
        kafka.admin.delete_consumer_groups([topic])[topic].result()
        wait_until(commit_and_check)


def test_start_at_missing_committed_offset_logs_a_warning(kafka, topic, create_reader, caplog):
    kafka.send_messages(topic, ["a"], partition=0)
    assert read_records(create_reader(kafka, group=topic, start="committed", end="latest")) == ["a"]
    assert f"no offset for {topic}/0" in caplog.text


def test_recreated_topic_is_an_error_on_restore_unless_the_user_accepts_it(kafka, topic, create_reader):
    kafka.send_messages(topic, ["old"] * 2, partition=0)
    first = create_reader(kafka)
    read_records(first, 2)
    position = first.position()
    first.close()
    recreate_topic(kafka, topic, ["a", "b", "c"])

    with pytest.raises(tg.DataError, match=f"{topic} has been deleted and created again.*auto.offset.reset"):
        create_reader(kafka, position=position)
    reset_reader = create_reader(kafka, position=position, settings={"auto.offset.reset": "earliest"})
    assert read_records(reset_reader, 3) == ["a", "b", "c"]
    format_1_position = {name: position[name] for name in ("offset", "first", "end", "fields")}
    assert read_records(create_reader(kafka, position=format_1_position), 1) == ["c"]


def test_recreated_topic_is_detected_while_reading(kafka, topic, create_reader):
    kafka.send_messages(topic, ["old"] * 3, partition=0)
    reader = create_reader(kafka, end="latest")
    wait_until(lambda: reader.read(1).records)
    recreate_topic(kafka, topic, ["new"] * 5)

    with pytest.raises(tg.DataError, match="deleted and created again"):
        wait_until(lambda: reader.read(0) is None)


def test_added_partition_is_discovered(kafka, topic):
    source = tg.KafkaSource(topic, servers=kafka.servers)
    assert len(source.splits()) == 2
    kafka.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: len(source.splits()) == 3)


@pytest.mark.parametrize(
    ("policy", "expected"), [("compact", [None, "Lima", None, "Rome"]), ("delete", ["Oslo", "Lima", None, "Rome"])]
)
def test_lookup_keeps_the_last_value_of_each_key(kafka, topic_name, policy, expected):
    kafka.create_topic(topic_name, 2, {"cleanup.policy": policy})
    changes = [("a", 1, "Oslo"), ("a", 2, "Lima"), ("b", 3, "Kyiv"), ("b", 3, None), ("c", 4, "Bern"), ("c", 4, "Rome")]
    for key, shop, city in changes:
        kafka.send_messages(topic_name, [city and json.dumps({"shop": shop, "city": city})], key=key)

    shops = tg.KafkaSource(topic_name, servers=kafka.servers, end="latest")
    rows = tg.Job().read([{"shop": shop} for shop in (1, 2, 3, 4)]).lookup(shops, on="shop").collect()
    assert [row.city for row in sorted(rows, key=lambda row: row.shop)] == expected
