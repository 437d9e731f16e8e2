"""Avro's binary encoding and schema resolution, compared with fastavro."""

import os
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from io import BytesIO
from uuid import UUID

import fastavro
import polars as pl
import pytest

import tidegate as tg
from support.formats import create_deserializer, decode_rows, define_record, encode_records, write_datum
from tidegate.connectors.formats.avro.decoder import AvroDecoder
from tidegate.connectors.formats.avro.format import load_avro_schema
from tidegate.connectors.formats.avro.schema import AvroSchemaError, parse_schema
from tidegate.connectors.formats.payloads import Payloads
from tidegate.runtime.errors import ConversionError

SEED_COUNT = int(os.environ.get("TIDEGATE_TEST_SEEDS", 15))


def define_logical(kind, name, /, **attributes):
    return {"type": kind, "logicalType": name, **attributes}


def generate_decimal(rng, precision, scale):
    limit = 10**precision - 1
    unscaled = rng.choice([0, -1, 127, 128, -128, -129, 2**64, -(2**64), limit, -limit, rng.randint(-limit, limit)])
    return Decimal(f"{max(-limit, min(limit, unscaled))}e-{scale}")


LEAF_TYPES = [
    ("boolean", lambda rng: rng.random() < 0.5),
    ("int", lambda rng: rng.choice([0, -1, 64, 2**31 - 1, -(2**31)])),
    ("long", lambda rng: rng.choice([0, 2**63 - 1, -(2**63), rng.getrandbits(40)])),
    ("float", lambda rng: rng.choice([0.5, -1.25, float("inf")])),
    ("double", lambda rng: rng.gauss()),
    ("string", lambda rng: rng.choice(["", "a", "é€😀\0\ud7ff\U0010ffff", "x" * 200])),
    ("bytes", lambda rng: rng.randbytes(rng.randrange(20))),
    (define_logical("int", "date"), lambda rng: rng.choice([date.min, date.max, date(2026, 3, 4)])),
    (define_logical("int", "time-millis"), lambda rng: time(23, 59, 59, 999_000)),
    (define_logical("long", "time-micros"), lambda rng: time(1, 2, 3, rng.randrange(10**6))),
    (define_logical("long", "timestamp-millis"), lambda rng: datetime(rng.randint(1970, 9999), 1, 2, tzinfo=UTC)),
    (define_logical("long", "timestamp-micros"), lambda rng: datetime(1969, 1, 2, 3, 4, 5, 6, tzinfo=UTC)),
    (define_logical("long", "local-timestamp-micros"), lambda rng: datetime(2026, 1, 2, 3, 4, 5, 6)),
    (define_logical("bytes", "decimal", precision=9, scale=2), lambda rng: generate_decimal(rng, 9, 2)),
    (define_logical("bytes", "decimal", precision=38, scale=10), lambda rng: generate_decimal(rng, 38, 10)),
]


def generate_type(rng, depth, kinds=("leaf", "leaf", "enum", "fixed", "optional", "array", "map", "record")):
    """Return a schema, and a function that generates its values."""
    name = f"T{rng.getrandbits(48)}"
    match rng.choice(kinds) if depth else "leaf":
        case "leaf":
            return rng.choice(LEAF_TYPES)
        case "enum":
            return {"type": "enum", "name": name, "symbols": ["A", "B", "C"]}, lambda rng: rng.choice("ABC")
        case "fixed":
            schema = define_logical("fixed", "decimal", name=name, size=20, precision=30, scale=3)
            return schema, lambda rng: generate_decimal(rng, 30, 3)
        case "optional":
            inner, generate = generate_type(rng, depth - 1, ("leaf", "enum", "array", "map", "record"))
            return rng.sample(["null", inner], 2), lambda rng: generate(rng) if rng.random() < 0.6 else None
        case "array":
            inner, generate = generate_type(rng, depth - 1)
            return {"type": "array", "items": inner}, lambda rng: [generate(rng) for _ in range(rng.randrange(3))]
        case "map":
            inner, generate = generate_type(rng, depth - 1)
            return {"type": "map", "values": inner}, lambda rng: {k: generate(rng) for k in "ab"[: rng.randrange(3)]}
    fields = {f"f{index}": generate_type(rng, depth - 1) for index in range(rng.randint(1, 5))}
    schema = define_record(name, **{field: inner for field, (inner, _) in fields.items()})
    return schema, lambda rng: {field: generate(rng) for field, (_, generate) in fields.items()}


def resolve_rows(writer, reader, values):
    decoder = AvroDecoder(*(parse_schema(load_avro_schema(schema)) for schema in (writer, reader)))
    records, errors, _ = decoder.decode_payloads(Payloads.from_values([write_datum(writer, v) for v in values]))
    return [dict(row) for row in tg.to_rows(records)], errors


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_schemas_match_fastavro_in_both_directions(seed):
    rng = random.Random(seed)
    schema, generate = generate_type(rng, 4, ["record"])
    records = [generate(rng) for _ in range(rng.randint(1, 12))]
    datums = [write_datum(schema, record) for record in records]
    deserializer = create_deserializer(tg.Avro(schema))

    assert decode_rows(deserializer, datums) == (records, {})
    for representation in (records, deserializer.decode_values(datums).records):
        encoded = encode_records(tg.Avro(schema), representation)
        assert [fastavro.schemaless_reader(BytesIO(datum), schema) for datum in encoded] == records


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_corrupt_messages_never_change_their_neighbours(seed):
    rng = random.Random(seed)
    schema, generate = generate_type(rng, 3, ["record"])
    records, messages = [generate(rng) for _ in range(30)], []
    for record in records:
        datum = write_datum(schema, record)
        index = rng.randrange(len(datum))
        mutated = datum[:index] + rng.choice([rng.randbytes(1), b"\xfe" * 8 + b"\x7f"]) + datum[index + 1 :]
        messages += [datum, datum[:index], datum + b"\0", mutated]

    rows, errors = decode_rows(create_deserializer(tg.Avro(schema)), messages)

    row_by_index = dict(zip([index for index in range(len(messages)) if index not in errors], rows, strict=True))
    assert [row_by_index[index] for index in range(0, len(messages), 4)] == records
    assert all(index in errors for index in range(len(messages)) if index % 4 in (1, 2))


@pytest.mark.parametrize(
    ("field_type", "datum", "expected"),
    [
        ({"type": "array", "items": "null"}, b"\xfe" * 8 + b"\x7f\0", "limit of 4096 items"),
        ({"type": "array", "items": "long"}, b"\xfe" * 8 + b"\x7f\0", "ends inside the field 'x'"),
        ("string", b"\x06\xed\xa0\x80", "not UTF-8"),
        ("string", b"\x04\xc0\x80", "not UTF-8"),
        ("boolean", b"\2", "not valid at the field 'x'"),
        ("int", write_datum("long", 2**31), "outside the range of the type int"),
        (define_logical("long", "timestamp-millis"), write_datum("long", 2**62), "range of the type timestamp-millis"),
        (define_logical("bytes", "decimal", precision=2), b"\2\x64", "range of the type decimal(2, 0)"),
        (define_logical("bytes", "decimal", precision=38), b"\x22\1" + bytes(16), "range of the type decimal(38, 0)"),
    ],
)
def test_invalid_value_is_rejected_with_its_field(field_type, datum, expected):
    rows, errors = decode_rows(create_deserializer(tg.Avro(define_record(x=field_type))), [datum])

    assert rows == [] and expected in errors[0]


def test_types_without_an_exact_python_counterpart_round_trip():
    schema = define_record(
        at=define_logical("long", "timestamp-nanos"),
        id=define_logical("fixed", "uuid", name="Id", size=16),
        period=define_logical("fixed", "duration", name="Period", size=12),
        wide=define_logical("bytes", "decimal", precision=50, scale=2),
        either=["null", "long", "string"],
    )
    wide = (10**49 + 1).to_bytes(21)
    datum = write_datum("long", 10**18 + 1) + UUID(int=7).bytes + bytes([1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0])
    datum += write_datum("bytes", wide) + b"\4\2a"

    frame = create_deserializer(tg.Avro(schema)).decode_values([datum]).records

    assert frame["at"].to_physical().item() == 10**18 + 1
    assert frame.drop("at").row(0) == (
        str(UUID(int=7)),
        {"months": 1, "days": 2, "milliseconds": 3},
        f"{10**47}.01",
        {"long": None, "string": "a"},
    )
    assert encode_records(tg.Avro(schema), frame) == [datum]


def test_union_branch_is_chosen_by_the_type_of_a_plain_value():
    avro = tg.Avro(define_record(x=["string", "double", "long"]))

    assert [encode_records(avro, [{"x": value}])[0][0] for value in ("1", 1.0, 1)] == [0, 2, 4]


def test_resolution_follows_the_specification():
    enum = {"type": "enum", "name": "State", "symbols": ["NEW", "PAID", "LOST"]}
    millis, micros = (define_logical("long", f"timestamp-{unit}") for unit in ("millis", "micros"))
    writer = define_record(dropped={"type": "map", "values": "string"}, n="int", old="string", state=enum, at=millis)
    reader = define_record(
        state=enum | {"symbols": ["OTHER", "NEW"], "default": "OTHER"},
        new=("bytes", {"aliases": ["old"]}),
        n=["null", "double"],
        at=micros,
        day=(define_logical("int", "date"), {"default": 1}),
        owner=(define_record("Owner", tags={"type": "array", "items": "string"}), {"default": {"tags": ["a"]}}),
    )
    at = datetime(2026, 1, 1, tzinfo=UTC)

    rows, errors = resolve_rows(
        writer, reader, [{"dropped": {"a": "b"}, "n": 3, "old": "é", "state": "LOST", "at": at}]
    )

    assert errors == {}
    assert rows == [
        {"state": "OTHER", "new": "é".encode(), "n": 3.0, "at": at, "day": date(1970, 1, 2), "owner": {"tags": ["a"]}}
    ]


def test_only_the_values_that_the_reader_lacks_are_rejected():
    enum = {"type": "enum", "name": "State", "symbols": ["NEW", "LOST"]}
    writer, reader = define_record(n=["null", "int"], s=enum), define_record(n="long", s=enum | {"symbols": ["NEW"]})

    rows, errors = resolve_rows(writer, reader, [{"n": None, "s": "NEW"}, {"n": 1, "s": "NEW"}, {"n": 2, "s": "LOST"}])

    assert rows == [{"n": 1, "s": "NEW"}]
    assert "'n' has the type null" in errors[0] and "'LOST'" in errors[2]


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("long", "int"),
        (define_logical("long", "timestamp-micros"), define_logical("long", "timestamp-millis")),
        (define_logical("long", "timestamp-micros"), define_logical("long", "local-timestamp-micros")),
        (define_logical("bytes", "decimal", precision=9, scale=2), define_logical("bytes", "decimal", precision=9)),
    ],
)
def test_resolution_that_would_change_values_is_refused(writer, reader):
    with pytest.raises(AvroSchemaError, match="'x' has the type"):
        resolve_rows(define_record(x=writer), define_record(x=reader), [])


@pytest.mark.parametrize(
    ("field_type", "record", "expected"),
    [
        ("int", {"x": 2**31}, "2147483648"),
        ("long", {"x": 1.5}, "1.5"),
        ("long", {"x": None}, "missing or null"),
        ("long", {"x": 1, "y": 2}, "'y' is not in the Avro record"),
        ("float", {"x": 0.123456789012}, "0.123456789012"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, {"x": "B"}, "'B'"),
        ({"type": "fixed", "name": "F", "size": 2}, {"x": b"abc"}, "b'abc'"),
        (define_logical("long", "timestamp-millis"), {"x": datetime(2026, 1, 1, 0, 0, 0, 1)}, "'x'"),
        (define_logical("int", "time-millis"), {"x": time(0, 0, 0, 1)}, "time-millis"),
        (define_logical("bytes", "decimal", precision=4, scale=1), {"x": Decimal("1.25")}, "1.25"),
    ],
)
def test_value_is_never_rounded_or_dropped_on_writing(field_type, record, expected):
    with pytest.raises(ConversionError, match=expected):
        encode_records(tg.Avro(define_record(x=field_type)), [record])


def test_missing_field_is_written_as_its_default():
    schema = define_record(n="long", unit=("string", {"default": "kg"}))

    encoded = encode_records(tg.Avro(schema), [{"n": 1}, {"n": 2, "unit": "g"}])

    assert encoded == [write_datum(schema, {"n": 1, "unit": "kg"}), write_datum(schema, {"n": 2, "unit": "g"})]


def test_single_value_fills_a_record_of_one_field():
    assert encode_records(tg.Avro(define_record("Key", id="long")), [1], is_key=True) == [b"\2"]


def test_pruned_columns_remain_available():
    schema = define_record(a="long", b="string")
    result = create_deserializer(tg.Avro(schema)).decode_values([b"\2\2x", b"\2\2\xff"], ["a"])

    assert result.records.equals(pl.DataFrame({"a": [1]})) and list(result.errors) == [1]
    assert result.read_all_columns().rows() == [(1, "x")]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (define_record("Node", next=["null", "Node"]), "contains itself"),
        (define_record(x="Missing"), "'Missing' is not defined"),
        ('{"type": "array"}', "without the attribute 'items'"),
        ('{"type": "array", "items": ' * 100 + '"int"' + "}" * 100, "limit of 64 levels"),
        ("missing.avsc", "No such file"),
    ],
    ids=["recursive", "undefined", "incomplete", "deep", "path"],
)
def test_invalid_schema_is_a_plan_error(schema, expected):
    with pytest.raises(tg.PlanError, match=expected):
        tg.Avro(schema)
