"""Debezium's change events, read from librdkafka's mock cluster. tests/kafka/ has those of real Debezium."""

import base64
import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import uuid4

import polars as pl
import pytest

import tidegate as tg
from support.formats import create_deserializer, define_record, encode_records
from support.kafka import MockKafka

PLACEHOLDER = "__debezium_unavailable_value"
ROW_SCHEMA = define_record("Value", id="long", note=(["null", "string"], {"default": None}))
ENVELOPE_SCHEMA = define_record("Envelope", before=["null", ROW_SCHEMA], after=["null", "Value"], op="string")
CONNECT_FIELDS = [{"type": "int64", "field": "id"}, {"type": "string", "field": "note"}]


@pytest.fixture(scope="module")
def kafka():
    with MockKafka() as cluster:
        yield cluster


def encode_json(payload, fields=None, is_key=False):
    row_schema = {"type": "struct", "fields": fields}
    schema = row_schema if is_key else {"type": "struct", "fields": [row_schema | {"field": "after"}]}
    return json.dumps({"schema": schema, "payload": payload} if fields else payload).encode()


def encode_decimal(unscaled):
    return base64.b64encode(unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)).decode()


def decode_events(events, fields=None, **types):
    deserializer = create_deserializer(tg.Debezium("id"), types=types)
    rows, errors, _ = deserializer.decode_changes([None] * len(events), [encode_json(e, fields) for e in events])
    return [dict(row) for row in tg.to_rows(rows.drop("__tg_deleted", "__tg_unchanged", strict=False))], errors


def generate_events(rng, event_count):
    """Return (id, event) pairs, in which a tombstone's event is None, and the final table."""
    table, events = {}, []
    for number in range(event_count):
        key, new_key, note = rng.randrange(12), rng.randrange(12), rng.choice([None, f"note {number}"])
        before = {"id": key, "note": table.get(key)}
        if key not in table:
            table[key] = note
            events += [(key, {"op": rng.choice("cr"), "after": {"id": key, "note": note}})] * rng.randint(1, 2)
        elif (choice := rng.random()) < 0.3:
            del table[key]
            deletion = (key, {"op": "d", "before": rng.choice([before, {"id": key}, None])})
            events += rng.choice([[deletion], [(key, None)], [deletion, (key, None)]])
        elif choice < 0.5:
            events.append((key, {"op": "u", "after": {"id": key, "note": PLACEHOLDER}}))
        elif choice < 0.7 and new_key not in table:
            table[new_key] = table.pop(key)
            events.append((new_key, {"op": "u", "before": before, "after": before | {"id": new_key}}))
        else:
            table[key] = note
            events.append((key, {"op": "u", "before": rng.choice([before, None]), "after": before | {"note": note}}))
    return events, table


@pytest.mark.parametrize("variant", ["plain", "wrapped", "avro"])
def test_random_changes_give_the_final_table(kafka, registry, variant):
    topic, (events, table) = uuid4().hex, generate_events(random.Random(variant), 80)
    fields = CONNECT_FIELDS if variant == "wrapped" else None
    key_format = tg.Avro(define_record("Key", id="long"), registry.url)
    keys = encode_records(key_format, [{"id": key} for key, _ in events], topic, is_key=True)
    values = iter(encode_records(tg.Avro(ENVELOPE_SCHEMA, registry.url), [e for _, e in events if e], topic))
    for avro_key, (key, event) in zip(keys, events):
        json_key = encode_json({"id": key}, fields and fields[:1], is_key=True)
        value = event and (next(values) if variant == "avro" else encode_json(event, fields))
        kafka.send_messages(topic, [value], key=avro_key if variant == "avro" else json_key, partition=0)
    debezium = tg.Debezium("id", tg.Avro(registry=registry.url) if variant == "avro" else "json")

    for batch_size in (3, 1000):
        source = tg.KafkaSource(topic, servers=kafka.servers, format=debezium, end="latest")
        rows = tg.Job("table", batch_size=batch_size).read(source).collect(inline=True)

        assert sorted((row.id, row.note) for row in rows) == sorted(table.items())


def test_types_decode_the_encodings_of_events_without_a_schema():
    row = {"id": 1, "price": encode_decimal(-1999), "day": 1, "at": 1_000_001, "zoned": "1970-01-01T02:00:00+02:00"}
    types = {"price": pl.Decimal(10, 2), "day": pl.Date(), "at": pl.Datetime("us"), "zoned": pl.Datetime("us", "UTC")}
    prices = ["-19.99", -19.99, {"scale": 3, "value": encode_decimal(-19990)}, "1234", "1.001"]
    events = [{"op": "c", "after": item} for item in (row, *(row | {"price": price} for price in prices))]

    rows, errors = decode_events(events, **types)

    times = {"at": datetime(1970, 1, 1, 0, 0, 1, 1), "zoned": datetime(1970, 1, 1, tzinfo=UTC)}
    assert rows == [{"id": 1, "price": Decimal("-19.99"), "day": date(1970, 1, 2), **times}] * 4
    assert sorted(errors) == [4, 5] and "'1234'" in errors[4]


def test_avro_attributes_decode_the_encodings(registry):
    at_type = {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    ratio_type = define_record("Ratio", scale="int", value="bytes") | {
        "connect.name": "io.debezium.data.VariableScaleDecimal"
    }
    price_type = {"type": "bytes", "logicalType": "decimal", "precision": 64, "scale": 2}
    price_type["connect.name"] = "org.apache.kafka.connect.data.Decimal"
    row_schema = define_record("Value", id="long", at={"type": "array", "items": at_type}, ratio=["null", ratio_type])
    row_schema["fields"].append({"name": "price", "type": price_type})
    schema = define_record("Envelope", before=["null", row_schema], after=["null", "Value"], op="string")
    row = {"id": 1, "at": [1], "ratio": {"scale": 1, "value": b"\x0f"}, "price": "1234.00"}
    values = encode_records(tg.Avro(schema, registry.url), [{"op": "c", "after": row}])

    rows, errors, _ = create_deserializer(tg.Debezium("id", tg.Avro(schema, registry.url))).decode_changes(
        [None], values
    )

    assert errors == {}
    assert rows.row(0)[:4] == (1, [datetime(1970, 1, 1, 0, 0, 0, 1)], Decimal("1.5"), Decimal(1234))


def test_infinite_timestamp_is_rejected_unless_it_is_read_as_a_number():
    fields = [CONNECT_FIELDS[0], {"type": "int64", "field": "until", "name": "io.debezium.time.MicroTimestamp"}]
    events = [{"op": "c", "after": {"id": 1, "until": 9223372036825200000}}]

    assert "'until' has the value" in decode_events(events, fields)[1][0]
    assert decode_events(events, fields, until=pl.Int64()) == ([events[0]["after"]], {})


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({"op": "t"}, "truncated"),
        ({"op": "d"}, "no value for the key (id)"),
        ({"op": "u"}, "no row in `after`"),
        ({"op": "c", "after": {"id": 2, "note": PLACEHOLDER}}, "REPLICA IDENTITY to FULL"),
        ({"op": "c", "after": {"id": 2, "note": 5}}, "note"),
        ({"op": "u", "before": {"id": 1}, "after": {"id": 2, "note": 5}}, "note"),
        ({"op": "c", "after": 5}, "JSON object"),
        ({"id": 2}, "not a Debezium change event"),
        ([1], "not a Debezium event in JSON"),
    ],
)
def test_invalid_event_is_rejected_and_changes_nothing(event, expected):
    valid = {"op": "c", "after": {"id": 1, "note": "a"}}

    rows, errors = decode_events([valid, event, {"op": "m"}, valid])

    assert rows == [valid["after"]] * 2 and list(errors) == [1] and expected in errors[1]
