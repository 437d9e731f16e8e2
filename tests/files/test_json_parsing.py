import json
import random
from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest

from support.files import iter_chunks, read_source, read_valid_records
from tidegate import DataError, JsonSource


@pytest.fixture
def write_json_lines(write_file):
    return lambda *records: write_file("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))


SAMPLE_RECORDS = [{"n": 1, "user": {"id": 1}}] * 3000


def test_nested_fields(write_json_lines):
    records = [{"a": {"b": [1, 2], "c": {"d": "x"}}, 'odd "name"': True, "e": {}}] * 2
    assert read_valid_records(JsonSource(write_json_lines(*records))) == records


def test_infinity_does_not_silently_become_null(write_file):
    _, rejected = read_source(JsonSource(write_file("a.jsonl", '{"a": 1.5}\n{"a": -Infinity}\n{"a": 2.5}\n')))
    assert [where for where, reason, _ in rejected if "infinite" in reason] == ["a.jsonl, line 2"]
    assert read_valid_records(JsonSource("a.jsonl", nulls="Infinity")) == [{"a": 1.5}, {"a": None}, {"a": 2.5}]


def test_bom_crlf_blank_lines_and_null_values(write_file):
    write_file("a.jsonl", '\ufeff{"a": 1}\r\n\r\n  {"a": NaN}\r\n{"a": "n/a"}\r\n{"a": 2}')
    assert read_valid_records(JsonSource("a.jsonl")) == [{"a": 1}, {"a": None}, {"a": None}, {"a": 2}]


@pytest.mark.parametrize(
    "last",
    [
        {"n": 1.5, "user": {"id": 0.5}},
        {"n": 10**19, "user": {"id": 2**62 + 1}},
        {"n": 1, "user": {"id": 1, "tags": ["x"]}},
        {"n": 1, "user": None, "coupon": "007"},
    ],
)
def test_values_and_fields_after_sample_are_preserved(write_json_lines, last):
    assert read_valid_records(JsonSource(write_json_lines(*SAMPLE_RECORDS, last, last)), limit=1000, reopen=True)[
        -2:
    ] == [last, last]


def test_field_after_sample_can_be_resolved(write_json_lines):
    source = JsonSource(write_json_lines(*SAMPLE_RECORDS, {"n": 1, "coupon": 5}))
    assert source.resolve_column("coupon") and source.resolve_column("N") and not source.resolve_column("typo")
    assert source.schema()["coupon"] == pl.Int64
    records = read_valid_records(source, columns=["N", "coupon"], limit=1000)
    assert (records[0], records[-1]) == ({"N": 1, "coupon": None}, {"N": 1, "coupon": 5})


@pytest.mark.parametrize(("value", "text"), [("007", "007"), ([1], "[1]"), (True, "true"), (10**50, str(10**50))])
def test_type_mismatch_is_rejected_unless_declared_as_str(write_json_lines, value, text):
    records, (rejection,) = read_source(JsonSource(write_json_lines(*SAMPLE_RECORDS, {"user": {"id": value}})))
    assert len(records) == 3000
    assert rejection.where == "a.jsonl, line 3001" and 'types={"user.id": str}' in rejection.reason
    records = read_valid_records(JsonSource("a.jsonl", types={"user.id": str}))
    assert (records[0]["user"], records[-1]["user"]) == ({"id": "1"}, {"id": text})


def test_large_integers_are_not_widened_to_float(write_json_lines):
    records, rejected = read_source(JsonSource(write_json_lines({"n": 2**60 + 1}, {"n": 0.5})))
    assert records == [{"n": 2**60 + 1}] and len(rejected) == 1


def test_first_line_with_minority_type_is_rejected(write_json_lines):
    records, (rejection,) = read_source(JsonSource(write_json_lines({"n": "about 3"}, {"n": 1}, {"n": 2})))
    assert (records, rejection.where) == ([{"n": 1}, {"n": 2}], "a.jsonl, line 1")


def test_declared_types_and_nulls(write_json_lines):
    write_json_lines({"n": "12", "at": "2026-03-04 10:00", "s": "?"}, {"n": 1, "at": "soon"}, {"n": 1.5})
    source = JsonSource("a.jsonl", types={"n": int, "at": datetime, "unseen": float}, nulls="?")
    records, rejected = read_source(source)
    assert records == [{"n": 12, "at": datetime(2026, 3, 4, 10), "unseen": None, "s": None}]
    assert [rejection.where for rejection in rejected] == ["a.jsonl, line 2", "a.jsonl, line 3"]


def test_malformed_lines_are_rejected_individually(write_file):
    deep = '{"a": ' + "[" * 40 + "]" * 40 + "}"
    malformed_lines = [
        b'{"n": ',
        b"[1]",
        b'{"n": 1} {"n": 2}',
        b'{"s": "\xff"}',
        b'{"s": "\\ud800"}',
        deep.encode(),
        b"[" * 10**6,
    ]
    source = JsonSource(write_file("a.jsonl", b'{"n": 1}\n' + b"\n".join(malformed_lines) + b'\n{"n": 2}\n'))
    records, rejected = read_source(source)
    assert records == [{"n": 1}, {"n": 2}]
    assert [rejection.where for rejection in rejected] == [f"a.jsonl, line {n}" for n in range(2, 9)]
    assert "encoding=" in rejected[3].reason
    assert all("limit of 32 levels" in rejection.reason for rejection in rejected[-2:])


def test_object_with_dynamic_keys_exceeds_field_limit(write_json_lines):
    _, rejected = read_source(
        JsonSource(write_json_lines(*({"by_user": {f"u{n}-{m}": 1 for m in range(100)}} for n in range(12))))
    )
    assert 'limit of 1,000 fields. To read it as text, pass types={"by_user": str}' in rejected[0].reason


@pytest.mark.parametrize("seed", range(8))
def test_arrays_and_indented_objects(write_file, seed):
    rng = random.Random(seed)
    texts = ("".join(rng.choices('\\"[]{},é\n', k=rng.randrange(400))) for _ in range(60))
    records = [{"text": text, "items": [{"n": 1}, {"n": 2}]} for text in texts]
    documents = [
        json.dumps(records),
        "\ufeff" + json.dumps(records, indent=2).replace("\n", "\r\n"),
        json.dumps(records[:9]) + "\n[]\n" + json.dumps(records[9:]),
        "".join(json.dumps(record, indent=1) for record in records),
    ]
    source = JsonSource(write_file("a.json", documents[seed % 4]))
    assert read_valid_records(source, limit=rng.choice([7, 10_000]), reopen=True) == records


def test_malformed_arrays(write_file):
    records, rejected = read_source(JsonSource(write_file("a.json", '[{"a": 1},\n\n7, {"a": }, {"a": 2}]')))
    assert records == [{"a": 1}, {"a": 2}]
    assert [rejection.where for rejection in rejected] == ["a.json, record 2", "a.json, record 3"]
    with pytest.raises(DataError, match="truncated"):
        read_source(JsonSource(write_file("a.json", '[{"a": 1}, {"a": 2}')))
    assert read_valid_records(JsonSource(write_file("a.json", "[]"))) == []


@pytest.mark.parametrize("columns", [None, ["Price"]])
def test_field_names_may_differ_between_files(write_file, columns):
    write_file("in/1.jsonl", '{"Price": 1}\n')
    write_file("in/2.jsonl", '{"price": 2}\n{"price": 3}\n')
    records = read_valid_records(JsonSource("in"), limit=1, reopen=True, columns=columns)
    assert records == [{"Price": 1}, {"Price": 2}, {"Price": 3}]


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: [n], lambda n: {"a": n}])
def test_integer_after_float_is_not_rounded(write_json_lines, wrap):
    records, (rejection,) = read_source(
        JsonSource(write_json_lines(*({"n": wrap(n)} for n in (1.5, 2**53 + 1, 1e300))))
    )
    assert records == [{"n": wrap(1.5)}, {"n": wrap(1e300)}] and str(2**53 + 1) in rejection.reason


def test_declared_decimal_keeps_every_digit(write_file):
    source = JsonSource(write_file("a.jsonl", '{"n": 12345678901234567.89}\n'), types={"n": pl.Decimal(20, 2)})
    assert read_valid_records(source) == [{"n": Decimal("12345678901234567.89")}]


def test_chunk_locates_records_and_restores_pruned_columns(write_file):
    (chunk,) = iter_chunks(
        JsonSource(write_file("a.jsonl", '{"a":1,"b":1}\n\n{"a":2,"b":2}\n{"a":3,"b":"x"}\n')), columns=["a"]
    )
    assert chunk.records.columns == ["a"]
    assert chunk.locate(1) == "a.jsonl, line 3"
    assert chunk.whole().rows() == [(1, "1"), (2, "2"), (3, "x")]


def test_array_on_one_line_may_exceed_the_record_limit(write_file):
    assert len(read_valid_records(JsonSource(write_file("a.json", json.dumps([{"a": "x" * 1000}] * 9000))))) == 9000


@pytest.mark.parametrize("limit", [1, 100])
def test_null_object_differs_from_object_of_nulls(write_json_lines, limit):
    records = [{"a": {"b": {"c": 1}}}, {"a": None}, {"a": {"b": None}}, {"a": {"b": {"c": None}}}]
    assert read_valid_records(JsonSource(write_json_lines(*records)), limit=limit) == records
