"""The sink's timestamps, and the topic settings that make a broker reject messages."""

import json
import random
import time
from datetime import UTC, datetime

import pytest

import tidegate as tg
from support.connectors import prepare_transaction
from support.kafka_cluster import get_login_settings

NOW_MS = int(time.time()) * 1000
DAY_MS = 86_400_000


@pytest.fixture
def login(kafka, topic_name):
    """The options of a user that has the documented ACLs, except DESCRIBE_CONFIGS."""
    kafka.grant_access("writer", "TOPIC", topic_name, "READ", "WRITE")
    kafka.grant_access("writer", "TRANSACTIONAL_ID", "tidegate", "WRITE")
    kafka.grant_access("writer", "GROUP", "tidegate", "READ")
    return {"servers": kafka.login_servers, "settings": get_login_settings("writer")}


def generate_random_values(count, size):
    rng = random.Random(1)
    return [rng.randbytes(size) for _ in range(count)]


@pytest.mark.parametrize("exactly_once", [True, False])
@pytest.mark.parametrize("convert_batch", [list, tg.to_frame])
def test_timestamp_is_taken_from_a_field(kafka, topic, create_writer, exactly_once, convert_batch):
    writer = create_writer(kafka, format="json", key="key", timestamp="at", exactly_once=exactly_once)
    times = [[datetime(2026, 3, 4, tzinfo=UTC), None], [1_700_000_000_123], ["2026-03-04T01:00:00.5+01:00"]]
    batches = [convert_batch([{"key": 1, "at": value} for value in values]) for values in times]
    if transaction := prepare_transaction(writer, *batches):
        writer.commit(transaction)

    first, send_time, *others = (message.timestamp()[1] for message in kafka.wait_for_messages(topic, 4))
    assert [first, *others] == [1_772_582_400_000, 1_700_000_000_123, 1_772_582_400_500] and send_time >= NOW_MS


@pytest.mark.parametrize(
    ("config", "record", "reason"),
    [
        ({"cleanup.policy": "compact"}, {"key": None, "at": None}, "cleanup.policy=compact"),
        ({"max.message.bytes": "1000"}, {"key": "k" * 1000, "at": None}, "max.message.bytes"),
        ({}, {"key": "k", "at": NOW_MS + DAY_MS}, "message.timestamp.after.max.ms"),
        ({"message.timestamp.before.max.ms": "60000"}, {"key": "k", "at": NOW_MS - DAY_MS}, "before.max.ms"),
        ({}, {"key": "k", "at": NOW_MS // 1000}, "milliseconds"),
        ({}, {"key": "k", "at": "never"}, "must be a time"),
    ],
)
def test_message_that_the_topic_forbids_is_rejected_in_write(kafka, topic_name, create_writer, config, record, reason):
    kafka.create_topic(topic_name, config=config)
    with pytest.raises(tg.DataError, match=reason):
        create_writer(kafka, key="key", timestamp="at").write([record])


@pytest.mark.parametrize(("count", "size"), [(1000, 1000), (20_000, 10), (3, 99_750)])
def test_batches_stay_within_the_topic_limit(kafka, topic_name, create_writer, count, size):
    kafka.create_topic(topic_name, config={"max.message.bytes": "100000"})
    writer, values = create_writer(kafka, format="bytes"), generate_random_values(count, size)
    writer.commit(prepare_transaction(writer, values))
    assert kafka.wait_for_values(topic_name, count) == sorted(values)


@pytest.mark.parametrize(
    ("config", "timestamp", "hint"),
    [
        ({"max.message.bytes": "100000"}, None, "max.message.bytes.*batch.size"),
        ({"max.message.bytes": "4000000", "segment.bytes": "1048576"}, None, "segment.bytes"),
        ({}, lambda _: NOW_MS + DAY_MS, "message.timestamp.after.max.ms"),
        ({"cleanup.policy": "compact"}, None, "needs a key"),
    ],
)
def test_broker_rejection_is_a_data_error(kafka, topic_name, create_writer, login, config, timestamp, hint):
    kafka.create_topic(topic_name, config=config)
    login["settings"]["message.max.bytes"] = 3_000_000
    writer = create_writer(kafka, format="bytes", timestamp=timestamp, **login)
    size = 2_000_000 if "segment.bytes" in config else 200_000
    with pytest.raises(tg.DataError, match=hint):
        writer.commit(prepare_transaction(writer, generate_random_values(1, size)))


def test_job_resumes_past_a_rejected_message_with_dead_letters(kafka, topic_name, login):
    kafka.create_topic(topic_name, config={"cleanup.policy": "compact"})

    def build_job(**options):
        job = tg.Job("rejected", parallelism=1, **options)
        job.read([{"key": "a"}, {"key": None}, {"key": "b"}]).write(tg.KafkaSink(topic_name, key="key", **login))
        return job

    with pytest.raises(tg.TidegateError, match="DESCRIBE_CONFIGS"):
        build_job().run()
    kafka.grant_access("writer", "TOPIC", topic_name, "DESCRIBE_CONFIGS")
    result = build_job(on_error="dead_letters").run()

    assert result.rejected_records == 1
    assert [json.loads(value)["key"] for value in kafka.wait_for_values(topic_name, 2)] == ["a", "b"]


def test_rejection_is_repeated_after_a_crash_that_follows_the_commit(kafka, topic, create_writer):
    transaction = prepare_transaction(create_writer(kafka), ["a", "x" * 2000])
    kafka.set_topic_config(topic, "max.message.bytes", 1000)
    rejected = []
    for _ in range(2):
        create_writer(kafka, reject=lambda message, _: rejected.append(message["value"])).commit(transaction)

    assert rejected == [b"x" * 2000] * 2 and kafka.wait_for_values(topic, 1) == [b"a"]
