"""The formats with a schema registry, against Confluent's own serializers in both directions."""

import base64
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from connectors.conftest import kafka, topic  # noqa: F401 - These are fixtures.

import tidegate as tg
from support.formats import create_deserializer, decode_rows, define_record, encode_records
from support.protobuf_messages import Order, Ping
from tidegate.connectors.formats.messages import FormatContext
from tidegate.runtime.errors import ConversionError

CONTEXT = SerializationContext("orders", "value")
TOPIC_STRATEGY = {"subject.name.strategy": confluent.topic_subject_name_strategy}
ORDER_V1 = define_record(id="int")
ORDER_V2 = define_record(id="long", note=("string", {"default": "none"}))
ORDER_V3 = define_record(extra=("int", {"default": 0}), id="long", note=("string", {"default": "none"}))


@pytest.fixture
def client(registry):
    return confluent.SchemaRegistryClient({"url": registry.url})


def serialize_avro(client, schema, value, context=CONTEXT, **options):
    return AvroSerializer(client, json.dumps(schema), conf=TOPIC_STRATEGY | options)(value, context)


def test_avro_bytes_equal_those_of_confluent(registry, client):
    price_type = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    schema = define_record(price=price_type, day={"type": "int", "logicalType": "date"}, note=["null", "string"])
    record = {"price": Decimal("-12.34"), "day": date(2026, 3, 4), "note": None}
    expected = serialize_avro(client, schema, record)

    [encoded] = encode_records(tg.Avro(registry=registry.url), [record])

    assert encoded == expected
    assert AvroDeserializer(client, conf=TOPIC_STRATEGY)(encoded, CONTEXT) == record
    assert decode_rows(create_deserializer(tg.Avro(registry=registry.url)), [expected]) == ([record], {})


@pytest.mark.parametrize(("schema", "value"), [("string", "é"), ("long", 7), ("bytes", b"\0raw")])
def test_primitive_avro_keys_equal_those_of_confluent(registry, client, schema, value):
    expected, avro = (
        serialize_avro(client, schema, value, SerializationContext("orders", "key")),
        tg.Avro(None, registry.url),
    )

    assert encode_records(avro, [value], is_key=True) == [expected]
    assert decode_rows(create_deserializer(avro, is_key=True), [expected]) == ([{"value": value}], {})


def test_schema_guid_is_read_from_a_header(kafka, topic, registry, client):  # noqa: F811
    for order_id, serializer in enumerate(
        [confluent.header_schema_id_serializer, confluent.prefix_schema_id_serializer]
    ):
        serialize = AvroSerializer(
            client, json.dumps(ORDER_V1), conf=TOPIC_STRATEGY | {"schema.id.serializer": serializer}
        )
        value = serialize({"id": order_id}, SerializationContext(topic, "value", headers := []))
        kafka.send_messages(topic, [value], headers=headers, partition=0)
    source = tg.KafkaSource(topic, servers=kafka.servers, format=tg.Avro(registry=registry.url), end="latest")

    assert [row.id for row in tg.Job().read(source).collect(inline=True)] == [0, 1]


def test_avro_references_are_resolved(registry, client):
    client.register_schema("money", confluent.Schema(json.dumps(define_record("shop.Money", cents="long")), "AVRO"))
    reference = confluent.SchemaReference("shop.Money", "money", 1)
    schema = confluent.Schema(json.dumps(define_record(total="shop.Money")), "AVRO", [reference])
    message = AvroSerializer(client, schema, conf=TOPIC_STRATEGY)(record := {"total": {"cents": 5}}, CONTEXT)

    assert decode_rows(create_deserializer(tg.Avro(registry=registry.url)), [message]) == ([record], {})
    assert encode_records(tg.Avro(registry=registry.url), [record]) == [message]


def test_reader_schema_is_kept_across_workers_and_restores(registry, client, tmp_path):
    def start_worker(directory, saved=None):
        deserializer = create_deserializer(tg.Avro(registry=registry.url))
        deserializer.setup(tg.ReadContext(tmp_path / directory), saved)
        return deserializer

    messages = [serialize_avro(client, ORDER_V1, {"id": 1}), serialize_avro(client, ORDER_V2, {"id": 2, "note": "b"})]
    (first := start_worker("run")).decode_values(messages[:1])
    messages += [serialize_avro(client, ORDER_V3, {"extra": 9, "id": 3, "note": "c"}), messages[0]]
    expected = [{"id": 1, "note": "none"}, {"id": 2, "note": "b"}, {"id": 3, "note": "c"}, {"id": 1, "note": "none"}]

    for worker in (first, start_worker("run"), start_worker("another home", first.snapshot_state())):
        assert decode_rows(worker, messages) == (expected, {})
    assert decode_rows(start_worker("new run"), messages)[0][2] == {"extra": 9, "id": 3, "note": "c"}


def test_bad_messages_are_rejected_individually_with_few_requests(registry, client):
    incompatible = serialize_avro(client, define_record(id="string"), {"id": "x"})
    other_format = JSONSerializer("{}", client, conf=TOPIC_STRATEGY)({}, SerializationContext("other", "value"))
    valid = serialize_avro(client, ORDER_V1, {"id": 1})
    messages = [b"", b'{"id": 1}', b"\0\0\0\0\x63\2", incompatible, other_format, valid + b"\0", valid]
    deserializer = create_deserializer(tg.Avro(registry=registry.url))

    rows, errors = decode_rows(deserializer, messages)
    registry.requests.clear()

    assert rows == [{"id": 1}]
    for index, text in enumerate(
        ["schema id", "schema id", "the id 99", "type string", "tg.JsonSchema", "extra bytes"]
    ):
        assert text in errors[index]
    assert decode_rows(deserializer, messages * 100)[0] == rows * 100 and len(registry.requests) <= 1


def test_unavailable_registry_is_an_outage_and_a_wrong_path_is_an_error(registry, client):
    message, deserializer = (
        serialize_avro(client, ORDER_V1, {"id": 1}),
        create_deserializer(tg.Avro(None, registry.url)),
    )
    registry.failure_status = 503
    with pytest.raises(tg.Outage, match="503"):
        deserializer.decode_values([message])
    registry.failure_status = None

    assert decode_rows(deserializer, [message]) == ([{"id": 1}], {})
    with pytest.raises(tg.DataError, match="Check that the URL"):
        create_deserializer(tg.Avro(registry=f"{registry.url}/wrong")).decode_values([message])
    registry.__exit__()
    with pytest.raises(tg.Outage, match="cannot be reached"):
        encode_records(tg.Avro(ORDER_V1, registry.url), [{"id": 1}])


def test_credentials_come_from_the_environment(registry, monkeypatch):
    monkeypatch.setenv("REGISTRY_SECRET", "s3:cr/et")
    secret, basic = tg.Env("REGISTRY_SECRET"), f"Basic {base64.b64encode(b'ada:s3:cr/et').decode()}"
    for authorization, address in [
        (basic, tg.SchemaRegistry(registry.url, username="ada", password=secret)),
        (basic, registry.url.replace("//", "//ada:s3%3Acr%2Fet@")),
        ("Bearer s3:cr/et", tg.SchemaRegistry(registry.url, token=secret)),
    ]:
        registry.authorization = authorization
        assert encode_records(tg.Avro(ORDER_V1, address), [{"id": 1}]) == [b"\0\0\0\0\1\2"]
    with pytest.raises(tg.Outage, match=r"401.*username") as error:
        encode_records(tg.Avro(ORDER_V1, registry.url.replace("//", "//ada:wrong-password@")), [{"id": 1}])
    assert "wrong-password" not in str(error.value)


def test_derived_avro_schema_widens_with_the_records(registry, client):
    serializer = tg.Avro(registry=registry.url).create_serializer(FormatContext(["orders"]))
    records = [{"n": 1, "note": None}, {"n": 1, "note": None}, {"n": 1.5, "note": "x"}, {"n": 2, "user": {"id": 1}}]

    messages = [serializer.encode_records([record])[0] for record in records]

    assert len(registry.subjects["orders-value"]) == 3
    assert AvroDeserializer(client, conf=TOPIC_STRATEGY)(messages[2], CONTEXT) == records[2]
    rows, _ = decode_rows(create_deserializer(tg.Avro(registry=registry.url)), messages)
    assert rows == [{"note": None, "user": None} | record for record in records]


def test_derived_avro_schema_never_changes_a_decimal_scale(registry):
    serializer = tg.Avro(registry=registry.url).create_serializer(FormatContext(["orders"]))
    records = [{"price": Decimal("1.5")}, {"price": Decimal("1.125")}, {"price": 2}]
    messages = serializer.encode_records(records[:1])
    registry.requests.clear()

    messages += [serializer.encode_records([record])[0] for record in records[1:]]

    assert registry.requests == []
    assert decode_rows(create_deserializer(tg.Avro(registry=registry.url)), messages) == (records, {})
    with pytest.raises(ConversionError, match="'price'"):
        serializer.encode_records([{"price": Decimal("1e-19")}])


@pytest.mark.parametrize("message", [Order, "shop.Order"], ids=["class", "name"])
def test_protobuf_bytes_equal_those_of_confluent(registry, client, message):
    at, wait, parent = datetime(1969, 1, 2, 3, 4, 5, 6, UTC), timedelta(seconds=-1.5), Order(id=1)
    fields = {"id": 2**64 - 1, "total": {"cents": -5}, "at": at, "wait": wait, "state": "PAID", "tags": ["a", "b"]}
    fields |= {"fees": {"tax": {"cents": 1}}, "card": ""}
    orders = [Order(**fields, rank={"value": 0}, parent=parent), Order(state=7)]
    serialize = ProtobufSerializer(Order, client, TOPIC_STRATEGY)
    expected, protobuf = [serialize(order, CONTEXT) for order in orders], tg.Protobuf(message, registry.url)

    rows, errors = decode_rows(create_deserializer(protobuf), expected)

    assert errors == {}
    assert rows[0] == fields | {"rank": 0, "parent": parent.SerializeToString(), "token": None}
    assert rows[1] == dict.fromkeys(rows[0]) | {"id": 0, "state": "7", "tags": [], "fees": {}}
    for records in (rows, orders, create_deserializer(protobuf).decode_values(expected).records):
        encoded = encode_records(protobuf, records)
        assert [data[5:] for data in encoded] == [data[5:] for data in expected]
        assert [ProtobufDeserializer(Order, TOPIC_STRATEGY, client)(data, CONTEXT) for data in encoded] == orders


def test_protobuf_schema_is_registered_with_its_imports(registry):
    messages = encode_records(tg.Protobuf(Ping, registry.url), [{"n": 1}])

    assert list(registry.subjects) == ["money.proto", "orders-value"] and messages == [b"\0\0\0\0\2\0\x08\1"]
    assert decode_rows(create_deserializer(tg.Protobuf(registry=registry.url)), messages) == ([{"n": 1}], {})


def test_protobuf_schema_in_proto_text_is_compiled(registry, client):
    money = 'syntax = "proto3"; package shop; message Money { sint64 cents = 1; }'
    order = """syntax = "proto3"; package shop; import "money.proto"; import "google/protobuf/timestamp.proto";
        message Order { uint64 id = 1; Money total = 2; google.protobuf.Timestamp at = 3; }"""
    client.register_schema("money", confluent.Schema(money, "PROTOBUF"))
    references = [confluent.SchemaReference("money.proto", "money", 1)]
    client.register_schema("orders-value", confluent.Schema(order, "PROTOBUF", references))
    record = {"id": 1, "total": {"cents": -5}, "at": datetime(2026, 1, 1, tzinfo=UTC)}
    protobuf = tg.Protobuf(registry=registry.url)

    [message] = encode_records(protobuf, [record])

    assert message[6:] == Order(**record).SerializeToString()
    assert decode_rows(create_deserializer(protobuf), [message]) == ([record], {})
    with pytest.raises(tg.PlanError, match="name of a type"):
        tg.Protobuf(order, registry.url)


def test_bad_protobuf_messages_are_rejected_individually(registry):
    protobuf = tg.Protobuf(Order, registry.url)
    valid, ancient = encode_records(protobuf, [Order(id=1), Order(at={"seconds": -(10**10)})])
    [ping] = encode_records(tg.Protobuf(Ping, registry.url), [{"n": 1}])

    rows, errors = decode_rows(create_deserializer(protobuf), [valid[:-1], ping, valid, valid[:5] + b"\xfe", ancient])

    assert [row["id"] for row in rows] == [1]
    for index, text in {0: "not a valid shop.Order", 1: "message='shop.Ping'", 3: "name no type", 4: "'at'"}.items():
        assert text in errors[index]


@pytest.mark.parametrize(
    "record", [{"id": -1}, {"state": "LOST"}, {"card": "", "token": b""}, {"x": 1}, {"tags": [None]}]
)
def test_record_that_protobuf_cannot_represent_is_refused(record):
    with pytest.raises(ConversionError):
        encode_records(tg.Protobuf(Order), [record])


def test_json_schema_matches_confluent_and_declares_the_columns(registry, client):
    client.register_schema("user", confluent.Schema('{"properties": {"name": {"type": "string"}}}', "JSON"))
    properties = {"id": {"type": "integer"}, "at": {"type": "string", "format": "date-time"}}
    properties |= {"price": {"oneOf": [{"type": "null"}, {"type": "number"}]}, "user": {"$ref": "user.json"}}
    text = json.dumps({"title": "Order", "type": "object", "properties": properties, "required": ["id"]})
    schema = confluent.Schema(text, "JSON", [confluent.SchemaReference("user.json", "user", 1)])
    message = JSONSerializer(schema, client, conf=TOPIC_STRATEGY)({"id": 1, "at": "2026-01-01T02:00:00+02:00"}, CONTEXT)
    json_schema, prefix = tg.JsonSchema(registry=registry.url), message[:5]
    invalid_messages = [prefix + b'{"id": 2, "user": {"name": 5}}', prefix + b'{"id": 3']

    frame, errors, _ = create_deserializer(json_schema).decode_values([*invalid_messages, message])

    assert frame.rows() == [(1, datetime(2026, 1, 1, tzinfo=UTC), None, None)]
    assert frame.schema["price"] == pl.Float64 and frame.schema["user"] == pl.Struct({"name": pl.String})
    assert "at user.name" in errors[0] and "not valid JSON" in errors[1]
    [encoded] = encode_records(json_schema, frame)
    assert JSONDeserializer(None, schema_registry_client=client, conf=TOPIC_STRATEGY)(encoded, CONTEXT)["id"] == 1
    with pytest.raises(ConversionError, match='"id" is a required property'):
        encode_records(json_schema, [{"id": None}])


def test_json_schema_of_a_single_value(registry):
    json_schema = tg.JsonSchema({"type": "string"}, registry.url)

    messages = encode_records(json_schema, ["a"], is_key=True)

    assert messages == [b'\0\0\0\0\1"a"']
    assert decode_rows(create_deserializer(json_schema, is_key=True), messages) == ([{"value": "a"}], {})
