"""Jobs between Confluent's serializers and deserializers, with a real broker and a real registry (Apicurio's)."""

import json
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from urllib.request import urlopen

import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from local_kafka import JAR_DIRECTORY, LIGHT_JVM_OPTIONS, find_free_port

import tidegate as tg
from support.cluster import run_in_background, wait_until
from support.formats import define_record, encode_records
from support.protobuf_messages import Order

APICURIO_VERSION = "3.3.3"
TOPIC_STRATEGY = {"subject.name.strategy": confluent.topic_subject_name_strategy}


def install_apicurio():
    if not (directory := JAR_DIRECTORY / f"apicurio-{APICURIO_VERSION}").exists():
        with tempfile.TemporaryDirectory(dir=JAR_DIRECTORY) as temporary:
            artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all"
            command = ["mvn", "--batch-mode", "--quiet", "dependency:copy", artifact, f"-DoutputDirectory={temporary}"]
            subprocess.run(command, cwd=temporary, check=True)
            with tarfile.open(*Path(temporary).glob("*.tar.gz")) as archive:
                archive.extractall(Path(temporary, "application"))
            Path(temporary, "application").rename(directory)
    return directory / "quarkus-run.jar"


@pytest.fixture(scope="module")
def registry_url(kafka, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("apicurio"), find_free_port()
    url = f"http://127.0.0.1:{port}/apis/ccompat/v7"
    settings = {"http.host": "127.0.0.1", "http.port": port, "otel.sdk.disabled": "true"}
    settings |= {"management.host": "127.0.0.1", "management.port": find_free_port()}
    options = [f"-Dquarkus.{name}={value}" for name, value in settings.items()]
    command = ["java", *LIGHT_JVM_OPTIONS, *options, "-jar", install_apicurio()]

    def is_ready():
        assert process.poll() is None, (directory / "log").read_text()
        with suppress(OSError), urlopen(f"{url}/subjects", timeout=10):
            return True

    with (
        (directory / "log").open("w") as log,
        run_in_background(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        wait_until(is_ready, "the registry")
        yield url


@pytest.fixture
def client(registry_url):
    return confluent.SchemaRegistryClient({"url": registry_url})


@pytest.fixture
def copy_topic(kafka, topic):
    """Return a function that copies partition 0 of `topic` with a job. It returns the new topic's messages."""

    def run_job(message_count, source_options, sink_options):
        kafka.create_topic(output := f"{topic}-copy")
        job = tg.Job("copy", give_up_after="10s", on_error="dead_letters")
        records = job.read(tg.KafkaSource(topic, servers=kafka.servers, end="latest", **source_options))
        records.write(tg.KafkaSink(output, servers=kafka.servers, **sink_options))
        job.run(inline=True)
        return kafka.wait_for_messages(output, message_count)

    return run_job


def test_avro_with_keys_references_versions_and_a_bad_message(kafka, topic, client, registry_url, copy_topic, home):
    price_type = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    client.register_schema(
        "money", confluent.Schema(json.dumps(define_record("shop.Money", amount=price_type)), "AVRO")
    )
    old_schema = define_record(id="int", total="shop.Money")
    new_schema = define_record(id="long", total="shop.Money", note=("string", {"default": "none"}))
    records = [{"id": 1, "total": {"amount": Decimal("1.10")}}, {"id": 2, "total": {"amount": Decimal(2)}, "note": "b"}]
    serialize_key = AvroSerializer(client, json.dumps(define_record("Key", id="long")), conf=TOPIC_STRATEGY)
    for schema, record in zip((old_schema, new_schema), records):
        registered = confluent.Schema(json.dumps(schema), "AVRO", [confluent.SchemaReference("shop.Money", "money", 1)])
        value = AvroSerializer(client, registered, conf=TOPIC_STRATEGY)(record, SerializationContext(topic, "value"))
        key = serialize_key({"id": record["id"]}, SerializationContext(topic, "key"))
        kafka.send_messages(topic, [value, b"\0\x7f\0\0\0"], key=key, partition=0)
    avro = tg.Avro(registry=registry_url)

    messages = copy_topic(2, {"format": avro, "key_format": avro}, {"format": avro, "key_format": avro, "key": "id"})

    deserialize = AvroDeserializer(client, conf=TOPIC_STRATEGY)
    assert [deserialize(m.key(), SerializationContext(m.topic(), "key")) for m in messages] == [1, 2]
    assert [deserialize(m.value(), SerializationContext(m.topic(), "value")) for m in messages] == [
        {"note": "none", "kafka_key": {"id": record["id"]}} | record for record in records
    ]
    dead_letters = "".join(path.read_text() for path in home.rglob("*.jsonl"))
    assert f"topic {topic}, partition 0, offset 3" in dead_letters and "no schema with the id" in dead_letters


def test_incompatible_schema_is_refused(topic_name, client, registry_url):
    encode_records(tg.Avro(define_record(id="long"), registry_url), [{"id": 1}], topic_name)
    client.set_compatibility(f"{topic_name}-value", "BACKWARD")

    with pytest.raises(tg.DataError, match=r"409.*compatible"):
        encode_records(tg.Avro(define_record(id="string"), registry_url), [{"id": "a"}], topic_name)


def test_protobuf_with_imports(kafka, topic, client, registry_url, copy_topic):
    order = Order(id=1, total={"cents": -5}, at=datetime(2026, 1, 1, tzinfo=UTC), fees={"tax": {"cents": 1}})
    value = ProtobufSerializer(Order, client, TOPIC_STRATEGY)(order, SerializationContext(topic, "value"))
    kafka.send_messages(topic, [value], partition=0)
    source_format, sink_format = tg.Protobuf("shop.Order", registry_url), tg.Protobuf(Order, registry_url)

    [message] = copy_topic(1, {"format": source_format}, {"format": sink_format})

    # Confluent's deserializer requests the schema in a form for which Apicurio fails, so compare after the schema id.
    assert message.value()[5:] == value[5:]


def test_protobuf_in_proto_text_with_the_schema_id_in_a_header(kafka, topic, client, registry_url, copy_topic):
    text = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
        message Order { uint64 id = 1; google.protobuf.Timestamp at = 3; }"""
    schema_id = client.register_schema(f"{topic}-value", confluent.Schema(text, "PROTOBUF"))
    value = Order(id=1, at=datetime(2026, 1, 1, tzinfo=UTC)).SerializeToString()
    kafka.send_messages(topic, [value], headers={"__value_schema_id": b"\0" + schema_id.to_bytes(4) + b"\0"})

    [message] = copy_topic(1, {"format": tg.Protobuf(registry=registry_url)}, {})

    assert json.loads(message.value()) == {"id": 1, "at": "2026-01-01T00:00:00+00:00"}


def test_json_schema(kafka, topic, client, registry_url, copy_topic):
    properties = {"id": {"type": "integer"}, "note": {"type": "string"}}
    schema, records = {"title": "Order", "type": "object", "properties": properties}, [{"id": 1}, {"note": "a"}]
    serialize = JSONSerializer(json.dumps(schema), client, conf=TOPIC_STRATEGY)
    kafka.send_messages(topic, [serialize(r, SerializationContext(topic, "value")) for r in records], partition=0)

    messages = copy_topic(
        2, {"format": tg.JsonSchema(registry=registry_url)}, {"format": tg.JsonSchema(schema, registry_url)}
    )

    deserialize = JSONDeserializer(None, schema_registry_client=client, conf=TOPIC_STRATEGY)
    assert [deserialize(m.value(), SerializationContext(m.topic(), "value")) for m in messages] == records
