import json
import pickle
import random
import socket
import time
import traceback
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import tidegate as tg
from support.connectors import iter_chunks, read_records
from support.kafka import MockKafka
from tidegate.connectors.formats.json_messages import JsonDeserializer

ck = pytest.importorskip("confluent_kafka")


@pytest.fixture
def reader(kafka, topic, tmp_path):
    """Return a function that opens partitions of `topic`. Each call simulates a new worker."""
    opened = []

    def create_readers(*partitions, position=None, **options):
        source = pickle.loads(pickle.dumps(tg.KafkaSource(topic, **{"servers": kafka.servers, **options})))
        readers = [source.open(f"{topic}/{n}", position, tg.ReadContext(tmp_path)) for n in partitions or [0]]
        opened.extend(readers)
        return readers if len(readers) > 1 else readers[0]

    yield create_readers
    for opened_reader in opened:
        opened_reader.close()


def generate_number_strings(start, stop):
    return [str(n) for n in range(start, stop)]


def wait_until_caught_up(reader):
    for chunk in iter_chunks(reader):
        assert not len(chunk.records)
        if not chunk.waiting:
            return


def test_reader_resumes_from_any_position_and_keeps_end_offset(kafka, topic, reader):
    kafka.send_messages(topic, generate_number_strings(0, 50), partition=0)
    position, records = None, []
    for _ in range(3):
        current = reader(position=position, format="text", end="latest")
        records += read_records(current, 7)
        position = pickle.loads(pickle.dumps(current.position()))
        kafka.send_messages(topic, ["after the end"], partition=0)

    source = tg.KafkaSource(topic, servers=kafka.servers, end="latest")
    assert source.splits() == [f"{topic}/{n}" for n in range(4)]
    assert pickle.loads(pickle.dumps(source)).progress(f"{topic}/0", position) == (len(records), 50)
    assert records + read_records(reader(position=position, format="text", end="latest")) == generate_number_strings(
        0, 50
    )
    assert read_records(reader(1, end="latest")) == []


def test_a_partition_is_waiting_until_it_is_known_to_be_caught_up(kafka, topic, reader):
    kafka.send_messages(topic, generate_number_strings(0, 3), partition=0)
    full, empty = reader(0, 1, format="text")
    assert next(chunk for chunk in iter_chunks(full) if not chunk.waiting).records == generate_number_strings(0, 3)
    wait_until_caught_up(full)
    wait_until_caught_up(empty)
    assert empty.position()["offset"] == 0


def test_latest_offset_is_fixed_at_run_start_and_new_partition_starts_at_earliest(kafka, topic, reader, monkeypatch):
    from tidegate.connectors.kafka.partitions import PartitionDiscoverer

    kafka.send_messages(topic, ["old"], partition=0)
    original_discover = PartitionDiscoverer._fetch_leaders
    with monkeypatch.context() as patch:  # The mock cannot add a partition, so the last one is hidden at first.
        patch.setattr(
            PartitionDiscoverer, "_fetch_leaders", lambda self: dict(list(original_discover(self).items())[:3])
        )
        source = tg.KafkaSource(topic, servers=kafka.servers)
        assert len(source.splits()) == 3
        reader(start="latest").close()  # A crash before the first checkpoint.
    kafka.send_messages(topic, ["new"], partition=0)
    kafka.send_messages(topic, ["first"], partition=3)

    assert [read_records(partition_reader, 1) for partition_reader in reader(0, 3, start="latest", format="text")] == [
        ["new"],
        ["first"],
    ]
    deadline = time.monotonic() + 60
    while len(source.splits()) < 4:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_offsets_are_committed_to_group_and_new_run_can_start_from_them(kafka, topic, reader, tmp_path):
    kafka.send_messages(topic, generate_number_strings(0, 5), partition=0)
    first = reader(format="text", group=topic)
    read_records(first, 2)
    position = first.position()
    read_records(first, 1)
    first.commit(position)
    with ck.Consumer({"bootstrap.servers": kafka.servers, "group.id": topic}) as group:
        deadline = time.monotonic() + 60
        while group.committed([ck.TopicPartition(topic, 0)], 60)[0].offset != 2:
            assert time.monotonic() < deadline

    (tmp_path / "bounds.json").unlink()
    assert read_records(reader(format="text", group=topic, start="committed", end="latest")) == generate_number_strings(
        2, 5
    )
    (tmp_path / "bounds.json").unlink()
    assert read_records(reader(format="text", start={0: 4}, end="latest")) == ["4"]


def test_offsets_lost_to_retention_are_an_error_unless_the_user_accepts_it(kafka, topic, reader):
    kafka.send_messages(topic, ["first"], partition=0)
    first = reader(format="text")
    read_records(first, 1)
    position = first.position()
    first.close()
    kafka.send_messages(topic, ["x" * 500_000] * 20, partition=0)

    with pytest.raises(tg.DataError, match=f"offset 1 of {topic}/0.*Retention"):
        read_records(reader(position=position))
    assert read_records(reader(position=position, format="text", settings={"auto.offset.reset": "earliest"}), 1)


def test_lagging_partition_uses_bounded_memory_and_loses_no_records(kafka, topic, reader, monkeypatch):
    monkeypatch.setattr("tidegate.connectors.kafka.fetcher._TOPIC_QUEUE_BYTES", 1 << 20)
    for partition in range(3):
        kafka.send_messages(topic, generate_number_strings(0, 60_000), partition=partition)
    readers, rng = reader(0, 1, 2, format="text", end="latest"), random.Random(1)
    assert read_records(readers[0]) == generate_number_strings(0, 60_000)
    assert all(len(partition_reader._queue.messages) < 20_000 for partition_reader in readers)

    records = {partition_reader: [] for partition_reader in readers[1:]}
    while unread := [partition_reader for partition_reader in records if len(records[partition_reader]) < 60_000]:
        chosen = rng.choice(unread)
        records[chosen] += read_records(chosen, min(rng.randrange(1, 20_000), 60_000 - len(records[chosen])))
    assert list(records.values()) == [generate_number_strings(0, 60_000)] * 2


def test_metadata_times_and_tombstones(kafka, topic, reader):
    kafka.send_messages(topic, ['{"n": 1}'], partition=0, key="k", headers={"h": "v", "none": None}, timestamp=1234)
    kafka.send_messages(topic, [None], partition=0, key="gone", timestamp=5678)
    all_metadata = ["key", "headers", "timestamp", "topic", "partition", "offset"]

    assert [tuple(row) for row in read_records(reader(metadata=all_metadata, end="latest"))] == [
        (1, "k", {"h": "v", "none": None}, 1234, topic, 0, 0),
        (None, "gone", {}, 5678, topic, 0, 1),
    ]
    assert [dict(row) for row in read_records(reader(format=json.loads, metadata=["key"], end="latest"))] == [
        {"value": {"n": 1}, "kafka_key": b"k"},
        {"value": None, "kafka_key": b"gone"},
    ]
    timestamped = [
        pair for c in iter_chunks(reader(format="bytes", end="latest")) for pair in zip(c.records, c.times or ())
    ]
    assert timestamped == [(b'{"n": 1}', 1234)]


@pytest.mark.parametrize(("format", "reason"), [("json", "not JSON"), ("text", "not UTF-8"), (json.loads, "Error")])
def test_malformed_message_is_rejected_with_its_location(kafka, topic, reader, format, reason):
    kafka.send_messages(topic, ['{"n": 1}', b'{"n": "\xff"}', '{"n": 3}'], partition=2)
    records = read_records(reader(2, format=format, metadata=["offset"], end="latest"))
    [bad] = [item for item in records if isinstance(item, tg.Rejected)]

    assert [row.kafka_offset for row in records if row is not bad] == [0, 2]
    assert (bad.where, bad.text) == (f"topic {topic}, partition 2, offset 1", '{"n": "\\xff"}')
    assert reason in bad.reason


def test_binary_keys_and_headers_are_rejected_unless_read_as_bytes(kafka, topic, reader):
    kafka.send_messages(topic, ['{"n": 1}'], partition=0, key=b"\xc8", headers={"trace": b"\xff"})
    [key_rejection] = read_records(reader(metadata=["key"], end="latest"))
    [header_rejection] = read_records(reader(metadata=["headers"], end="latest"))
    assert 'key_format="bytes"' in key_rejection.reason and "dict[str, bytes]" in header_rejection.reason

    options = {"key_format": "bytes", "types": {"kafka_headers": dict[str, bytes]}, "metadata": ["headers"]}
    assert [tuple(row) for row in read_records(reader(end="latest", **options))] == [(1, {"trace": b"\xff"}, b"\xc8")]


def test_json_is_pruned_once_the_required_fields_are_known(kafka, topic, tmp_path):
    values = ['{"n": 1, "note": "a"}', '{"n": 2, "rare": 5}', '{"n": 3, "note": "c", "new": true}']
    kafka.send_messages(topic, values, partition=0)
    source = tg.KafkaSource(topic, servers=kafka.servers, metadata=["offset"], end="latest")
    partition_reader = source.open(f"{topic}/0", None, tg.ReadContext(tmp_path, ["n", "rare", "kafka_offset"]))
    _, second, third = (chunk for chunk in iter_chunks(partition_reader, 1) if len(chunk.records))
    partition_reader.close()

    assert second.records["rare"].to_list() == [5]
    assert third.records.columns == ["n", "rare", "kafka_offset"]
    assert third.whole().to_dicts() == [{"n": 3, "note": "c", "rare": None, "new": True, "kafka_offset": 2}]


def test_inferred_fields_are_restored_from_position(kafka, topic, reader):
    kafka.send_messages(topic, ['{"n": 1.5, "rare": "x"}', '{"n": 2}'], partition=0)
    first = reader()
    read_records(first, 1)
    assert repr(read_records(reader(position=first.position()), 1)) == "[Row(n=2.0, rare=None)]"


def decode_messages(messages, size=1000, types=None):
    deserializer, decoded, errors = JsonDeserializer(types or {}), [], []
    values = [message if isinstance(message, bytes) else json.dumps(message, indent=1).encode() for message in messages]
    for offset in range(0, len(values), size):
        frame, reasons, _ = deserializer.decode_values(values[offset : offset + size])
        decoded += [dict(row) for row in tg.to_rows(frame)]
        errors += reasons.values()
    return decoded, errors


def remove_nulls(value):
    if isinstance(value, dict):
        return {name: remove_nulls(item) for name, item in value.items() if item is not None}
    return list(map(remove_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(20))
def test_json_values_are_unchanged_at_any_batch_size(seed):
    rng = random.Random(seed)
    generators = {
        "number": lambda: rng.choice([1] * 20 + [1.5, -(2**40)]),
        "id": lambda: rng.choice([7] * 20 + [2**64 - 1, -(2**63)]),
        'a "name"': lambda: rng.choice(["007", "", "żółw\n"]),
        "flag": lambda: rng.random() < 0.5,
        "list": lambda: [rng.choice([None, 1, 2.5]) for _ in range(rng.randrange(3))],
    }

    def generate_message(depth):
        nested = {
            "inner": lambda: generate_message(depth - 1),
            "items": lambda: [generate_message(0) for _ in range(rng.randrange(3))],
        }
        fields = (generators | nested if depth else generators).items()
        return {name: make() if rng.random() < 0.9 else None for name, make in fields if rng.random() < 0.3}

    messages = [generate_message(2) for _ in range(60)]
    for size in (1, 7, 60):
        decoded, errors = decode_messages(messages, size)
        assert (remove_nulls(decoded), errors) == (remove_nulls(messages), [])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"n": "1", "new": 1}, "'n' contains '1', but earlier values were integers"),
        ({"n": True}, "'n' contains True"),
        ({"n": 10**40}, "41 digits"),
        ([1], "not a JSON object"),
        (b'{"n": 1} {"n": 2}', "not JSON"),
        (b" ", "The message is not JSON"),
        (b'{"n": 1, "s": "a\nb"}', "not JSON"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "limit of 32"),
        (b"[" * 500_000, "limit of 32"),
        ({"by_user": dict.fromkeys(generate_number_strings(0, 1001), 1)}, "limit of 1,000 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_json_is_rejected_without_changing_schema(bad, reason):
    decoded, [error] = decode_messages([{"n": 1}, bad, {"n": 2}])
    assert decoded == [{"n": 1}, {"n": 2}] and reason in error


def test_declared_types_convert_losslessly_or_reject():
    messages = [{"n": "1", "any": {"a": [1]}}, {"n": 2.0, "any": 7}, {"n": 1.5}]
    types = {"n": pl.Int64(), "any": pl.String(), "late.id": pl.Float64()}
    assert decode_messages(messages, types=types) == (
        [{"n": 1, "any": '{"a":[1]}', "late": None}, {"n": 2, "any": "7", "late": None}],
        ["The field 'n' contains 1.5, but types= declares integers."],
    )


@pytest.mark.parametrize(
    "options",
    [
        {"start": "committed"},
        {"start": "beginning"},
        {"end": datetime.now(UTC) + timedelta(days=1)},
        {"format": "avro"},
        {"types": {"a": complex}},
        {"metadata": ["value"]},
        {"settings": {"enable.auto.commit": True}},
    ],
)
def test_invalid_option_is_rejected_by_constructor(options):
    with pytest.raises(tg.PlanError):
        tg.KafkaSource("bids", servers="127.0.0.1:1", **options)


def test_a_missing_topic_and_an_unknown_setting_are_named(kafka, topic, reader):
    with pytest.raises(tg.DataError, match=f"read {topic}.*create the topic"):
        reader()
    with pytest.raises(tg.DataError, match=r"no\.such"):
        reader(settings={"no.such": 1})


def test_settings_are_resolved_on_the_worker_and_an_outage_shows_its_cause_but_no_password(reader, monkeypatch):
    monkeypatch.setattr("tidegate.connectors.kafka.partitions.REQUEST_TIMEOUT_SECONDS", 1)
    password = "ses" + "ame"
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "me"}
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        source = tg.KafkaSource("bids", servers=tg.Env("BROKERS"), settings=login | {"sasl.password": password})
        monkeypatch.setenv("BROKERS", f"127.0.0.1:{non_listening_socket.getsockname()[1]}")
        with pytest.raises(tg.Outage, match="Connection refused") as outage:
            source.splits()
    assert password not in "".join([*traceback.format_exception(outage.value), repr(vars(source)), source.describe()])


def test_unreachable_cluster_keeps_partitions_active_then_raises_outage(topic, reader, monkeypatch):
    with MockKafka() as stopped_cluster:
        stopped_cluster.send_messages(topic, ["x"], partition=1)
        empty = reader(servers=stopped_cluster.servers)
        wait_until_caught_up(empty)
    for name, seconds in {"REQUEST_TIMEOUT_SECONDS": 0.2, "_POLL_INTERVAL_SECONDS": 0.1}.items():
        monkeypatch.setattr(f"tidegate.connectors.kafka.partitions.{name}", seconds)
    next(chunk for chunk in iter_chunks(empty) if chunk.waiting)

    monkeypatch.setattr("tidegate.connectors.kafka.partitions.OUTAGE_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(tg.Outage):
        read_records(empty)


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setattr("tidegate.state.optional_dependencies.find_spec", lambda name: None)
    with pytest.raises(tg.PlanError, match=r'pip install "\.\[kafka\]"'):
        tg.KafkaSource("bids", servers="127.0.0.1:1")
    with pytest.raises(tg.PlanError, match=r'pip install "\.\[postgres\]"'):
        tg.PostgresSink("bids", url="")
