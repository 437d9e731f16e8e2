"""CSV dialects, header detection, type inference and malformed rows."""

import gzip
import os
import random
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from support.files import iter_chunks, read_source, read_valid_records
from tidegate import CsvSource, DataError, PlanError

CANONICAL = "id,city,price\n1,Zürich,1234.5\n2,New York,\n3,Paris,-0.25\n"
ROWS = [
    {"id": 1, "city": "Zürich", "price": 1234.5},
    {"id": 2, "city": "New York", "price": None},
    {"id": 3, "city": "Paris", "price": -0.25},
]
HEADER, BODY = CANONICAL.split("\n", 1)
DIALECTS = {
    "clean": CANONICAL,
    "bom": "\ufeff" + CANONICAL,
    "crlf": CANONICAL.replace("\n", "\r\n"),
    "cr": CANONICAL.replace("\n", "\r"),
    "doubled cr": CANONICAL.replace("\n", "\r\r\n"),
    "no last newline": CANONICAL.rstrip(),
    "semicolons": CANONICAL.replace(",", ";"),
    "tabs": CANONICAL.replace(",", "\t"),
    "pipes": CANONICAL.replace(",", "|"),
    "decimal commas": CANONICAL.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CANONICAL.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "thousands": CANONICAL.replace("1234.5", '"1,234.5"'),
    "german thousands": CANONICAL.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "separator line": "sep=;\n" + CANONICAL.replace(",", ";"),
    "title": "Sales\n\n" + CANONICAL,
    "title with a comma": "Sales, March 2026\n" + CANONICAL,
    "padded title": "Sales,,\nExported,2026-03-04,\n,,\n" + CANONICAL,
    "comments": "# a, b, c\n" + CANONICAL,
    "empty rows": CANONICAL.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": CANONICAL.replace("\n", ",,\n"),
    "trailing separator on rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator on header": HEADER + ",\n" + BODY,
    "empty first column": "".join(f",{line}\n" for line in CANONICAL.splitlines()),
    "padding": CANONICAL.replace(",", " , ").replace("\n", " \n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CANONICAL.splitlines()),
    "repeated header": CANONICAL.replace("3,Paris", HEADER + "\n3,Paris"),
    "NA": CANONICAL.replace("York,", "York,NA"),
    "NaN": CANONICAL.replace("York,", "York,NaN"),
    "gzip": gzip.compress(CANONICAL[:20].encode()) + gzip.compress(CANONICAL[20:].encode()),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_parses_like_canonical_file(write_file, dialect):
    source = CsvSource(write_file("a.csv", DIALECTS[dialect]))
    assert source.schema() == {"id": pl.Int64, "city": pl.String, "price": pl.Float64}
    assert read_valid_records(source) == read_valid_records(source, limit=1, reopen=True) == ROWS
    assert read_valid_records(source, columns=["city", "unknown"]) == [{"city": row["city"]} for row in ROWS]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_non_utf8_encoding_must_be_specified(write_file, encoding):
    write_file("a.csv", CANONICAL.encode(encoding))
    with pytest.raises(DataError, match=f'encoding="{encoding}"'):
        raise DataError(read_source(CsvSource("a.csv"))[1][0].reason)
    assert read_valid_records(CsvSource("a.csv", encoding=encoding), limit=1, reopen=True) == ROWS


def test_quotes(write_file):
    write_file("a.csv", 'id,text\n1,"a,\n""b"""\n2,5" pipe\n3," kept "\n4,"open\n5,"closed" late\n6,end\n')
    records, rejected = read_source(CsvSource("a.csv"))
    assert [row["text"] for row in records] == ['a,\n"b"', '5" pipe', " kept ", "end"]
    assert [rejection.where for rejection in rejected] == ["a.csv, line 6", "a.csv, line 7"]
    assert read_valid_records(CsvSource(write_file("b.tsv", 'id\ttext\n1\t"a" b\n'), quoted=False)) == [
        {"id": 1, "text": '"a" b'}
    ]


@pytest.mark.parametrize("columns", [None, ["a"], ["c"]])
def test_short_and_long_rows_are_both_rejected(write_file, columns):
    records, rejected = read_source(
        CsvSource(write_file("a.csv", "a,b,c\n1,2,3\n4,5\n6,7,8,9\n1,2,3\n")), columns=columns
    )
    assert len(records) == 2
    assert [(where, text) for where, _, text in rejected] == [("a.csv, line 3", "4,5"), ("a.csv, line 4", "6,7,8,9")]
    assert "2 fields, and the header has 3" in rejected[0].reason


def test_headers(write_file):
    assert read_valid_records(CsvSource(write_file("a.csv", ",a,a\nx,1,2\n"))) == [{"column_0": "x", "a": 1, "a_2": 2}]
    assert read_valid_records(CsvSource(write_file("a.csv", "land,2020,2021\nFR,1,2\n"))) == [
        {"land": "FR", "2020": 1, "2021": 2}
    ]
    assert read_valid_records(CsvSource(write_file("a.csv", "name\nann\n\nbo\n"))) == [{"name": "ann"}, {"name": "bo"}]
    assert read_valid_records(CsvSource(write_file("a.csv", "x\n1,5\n2\n"))) == [{"x": 1.5}, {"x": 2}]
    assert (
        read_valid_records(CsvSource(write_file("a.csv", "a,b\n")))
        == read_valid_records(CsvSource(write_file("b.csv", "")))
        == []
    )
    assert read_valid_records(CsvSource(write_file("a.csv", "x,y\nname,city\nann,Rome\n"), header_line=2)) == [
        {"name": "ann", "city": "Rome"}
    ]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Sales, March\nname,n\nann,1\n", (1, 2)),
        ("Device,Probe A\nUnit,C\n\nname,n\nann,1\n", (1, 4)),
        ("name,length,weight\ntext,m,kg\nann,1,2\n", (1, 2)),
        ("name,price\n,$\nann,1\n", (1, 2)),
        ("name,city,\nann,Rome,x\nbo,Oslo,1\n", (1, 2)),
        ("By,Ann,\n\nname,city,land\nann,Rome,IT\n", (1, 3)),
        ("name,,\nann,Rome,IT\nbo,Oslo,NO\n", (1, 2)),
        (",full name,\nann,Rome,IT\nbo,Oslo,NO\n", (1, 2)),
        ("full name\nSmith, Jo\nDoe, Ann\n", (1, 2)),
        ("tags\nred|big\nblue|small\n", (1, 2)),
    ],
)
def test_ambiguous_header_must_be_specified(write_file, text, lines):
    with pytest.raises(DataError, match="header_line={} or header_line={}".format(*lines)):
        CsvSource(write_file("a.csv", text)).schema()


@pytest.mark.parametrize(
    "header", ["time,user,detail\n", "time, user, detail\n", "time,user,\n", "# time,user,detail\n"]
)
@pytest.mark.parametrize("first_row", ['mon,"Smith, Jo",open\n', "\nmon,Jo,open\n", "mon,Jo,\n"])
def test_data_row_is_never_taken_as_header(write_file, header, first_row):
    source = CsvSource(write_file("a.csv", header + first_row + "tue,Ann,closed\nwed,Bo,12\nthu,Cy,open\n"))
    try:
        assert (source.schema().names()[1], len(read_valid_records(source))) == ("user", 4)
    except DataError as error:
        assert first_row.startswith("\n") and "header_line=1" in str(error)


@pytest.mark.parametrize("row", ["2026-03-04T10:00:00Z,ann\n", "10:00,NaN\n", "ann,2020\n"])
def test_row_of_times_or_years_above_others_is_not_header(write_file, row):
    with pytest.raises(DataError, match="looks like data"):
        CsvSource(write_file("a.csv", row + row.replace("20", "19") * 2)).schema()


def test_backslash_escapes(write_file):
    escaped_row, expected = '1,"say \\"hi\\", a\\\\b"\n', 'say "hi", a\\b'
    assert read_valid_records(CsvSource(write_file("a.csv", "id,text\n" + escaped_row)))[0]["text"] == expected
    write_file("a.csv", "id,text\n" + "1,plain\n" * 5000 + escaped_row)
    assert "escape=" in read_source(CsvSource("a.csv"))[1][0].reason
    assert read_valid_records(CsvSource("a.csv", escape="\\"))[-1]["text"] == expected
    assert read_valid_records(CsvSource(write_file("a.csv", 'id,path\n1,"C:\\"\n')))[0]["path"] == "C:\\"


def test_lists_with_commas_remain_strings(write_file):
    write_file("a.csv", 'ids,days\n"101,102","1,2"\n103,3\n')
    assert read_valid_records(CsvSource("a.csv")) == [{"ids": "101,102", "days": "1,2"}, {"ids": "103", "days": "3"}]
    assert read_valid_records(CsvSource("a.csv", decimal="."))[0]["ids"] == 101_102
    assert read_valid_records(CsvSource("a.csv", decimal=","))[0]["days"] == 1.2
    assert "decimal=" in read_value_after_sample(write_file, '"101,102"').reason


def test_cached_layout_is_not_applied_to_other_dialects(write_file):
    for index, rows in enumerate(["1,x\n", "2,y\n", "3,z,\n", '4,"\\"q\\""\n']):
        write_file(f"in/{index}.csv", "n,text\n" + rows)
    assert [row["text"] for row in read_valid_records(CsvSource("in"))] == ["x", "y", "z", '"q"']


@pytest.mark.parametrize("body", ["\nann,NA\nbo,1\ncy,2\n", "ann,x\nbo,1\ncy,2\n", "\nann,x\n\nbo,1\n\ncy,2\n"])
def test_first_row_without_numbers_is_not_header(write_file, body):
    assert CsvSource(write_file("a.csv", "name,n\n" + body)).schema().names() == ["name", "n"]


def test_headerless_file_requires_columns_and_keeps_first_row(write_file):
    with pytest.raises(DataError, match=r"line 1 looks like data(.|\n)*columns="):
        CsvSource(write_file("a.csv", BODY)).schema()
    assert read_valid_records(CsvSource("a.csv", columns=["id", "city", "price"])) == ROWS


def test_column_names_order_and_types_are_unified_across_files(write_file):
    write_file("in/1.csv", " Unit Price ,ID\n1,7\n")
    write_file("in/2.csv", "id;unit_price;extra\n007;1,5;x\n")
    source = CsvSource("in")
    assert source.resolve_column("unit_price") and not source.resolve_column("cost")
    assert not source.resolve_column("UnitPrice")
    assert read_valid_records(source) == [
        {"unit_price": 1.0, "ID": "7", "extra": None},
        {"unit_price": 1.5, "ID": "007", "extra": "x"},
    ]
    write_file("in/3.csv", "id,cost\n1,2\n")
    with pytest.raises(DataError, match=r"3.csv has the columns \['cost'\]"):
        read_valid_records(CsvSource("in"))


def read_value_after_sample(write_file, value, first="1", **options):
    """Read a file with `value` in its last row, beyond the type inference sample. Return it, or its rejection."""
    records, rejected = read_source(
        CsvSource(write_file("a.csv", "n,m\n" + f"{first},1\n" * 20_000 + f"{value},1\n"), **options)
    )
    return rejected[0] if rejected else records[-1]["n"]


def test_integer_columns_widen(write_file):
    assert read_value_after_sample(write_file, "1.5") == 1.5
    assert read_value_after_sample(write_file, "NA") is None
    assert read_value_after_sample(write_file, "0") == 0
    assert read_value_after_sample(write_file, "+5") == 5
    assert (
        read_value_after_sample(write_file, "1e20", first="1.5")
        == read_value_after_sample(write_file, str(10**20), first="1.5")
        == 1e20
    )


def test_date_type_ignores_utc_offset(write_file):
    rows = read_valid_records(
        CsvSource(write_file("a.csv", "day\n2026-03-04T23:30:00-05:00\n2026-03-04\n"), types={"day": date})
    )
    assert rows == [{"day": date(2026, 3, 4)}] * 2


@pytest.mark.parametrize(
    ("value", "first"),
    [
        *[(value, "1") for value in ("007", '"007"', " 007", "1" * 20, "x", "+14155550100")],
        *[(value, "1.5") for value in ("007", "9" * 20, "12345678901234567")],
        ("1.5", "9" * 18),
    ],
)
def test_lossy_value_after_sample_is_rejected(write_file, value, first):
    where, reason, _ = read_value_after_sample(write_file, value, first)
    assert where == "a.csv, line 20002"
    assert 'types={"n": str}' in reason
    assert read_value_after_sample(write_file, value, first, types={"N": str}) == value.strip(' "')


def test_initially_empty_column_infers_type_from_later_rows(write_file):
    assert read_value_after_sample(write_file, "5", first="") == 5
    assert CsvSource("a.csv").schema()["n"] == pl.Int64


@pytest.mark.parametrize(
    "values", [["7", "007"], ["1", "1" * 20], ["10.100.200.101", "192.168.100.200"], ["NA", "FR"], ["+14155550100"]]
)
def test_identifiers_remain_strings(write_file, values):
    assert read_valid_records(CsvSource(write_file("a.csv", "\n".join(["id", *values])))) == [
        {"id": value} for value in values
    ]


@pytest.mark.parametrize(
    ("number_count", "word"), [(9, "oops"), (2, "Total"), (2, "#DIV/0!"), (2, "(0.25)"), (2, "about 5")]
)
def test_rare_word_in_numeric_column_is_rejected(write_file, number_count, word):
    records, (rejection,) = read_source(CsvSource(write_file("a.csv", f"n\n\n{'1\n' * number_count}{word}\n")))
    assert records == [{"n": 1}] * number_count
    assert (rejection.where, rejection.text) == (f"a.csv, line {number_count + 3}", word)


def test_column_with_frequent_words_is_text(write_file):
    assert [row["b"] for row in read_valid_records(CsvSource(write_file("a.csv", "a,b\n1,XX\n2,1\n3,1\n")))] == [
        "XX",
        "1",
        "1",
    ]


def test_ambiguous_decimal_separator_must_be_specified(write_file):
    _, rejected = read_source(CsvSource(write_file("a.csv", "a;b\nx;1.234\ny;2.500\n")))
    assert len(rejected) == 2 and 'decimal=","' in rejected[0].reason
    assert [row["b"] for row in read_valid_records(CsvSource("a.csv", decimal=","))] == [1234, 2500]
    assert [row["b"] for row in read_valid_records(CsvSource("a.csv", decimal="."))] == [1.234, 2.5]
    assert read_valid_records(CsvSource(write_file("a.csv", "a;b\n0,5;1.234\n"))) == [{"a": 0.5, "b": 1234}]


def test_declared_types_and_nulls(write_file):
    write_file("a.csv", "n,day,at,cost,ok,land\n007,4 Mar 2026,2026-03-04 10:00,1.10,yes,NA\n-999,,,,0,FR\n1.5,,,,,\n")
    types = {"n": int, "day": date, "at": datetime, "cost": pl.Decimal(9, 2), "ok": bool}
    records, (rejection,) = read_source(CsvSource("a.csv", types=types, nulls=["NA", "-999"]))
    assert [list(row.values()) for row in records] == [
        [7, date(2026, 3, 4), datetime(2026, 3, 4, 10), Decimal("1.10"), True, None],
        [None, None, None, None, False, "FR"],
    ]
    assert "'1.5'" in rejection.reason
    assert set(CsvSource("a.csv", types=str).schema().dtypes()) == {pl.String()}
    with pytest.raises(PlanError, match="'nope'"):
        CsvSource("a.csv", types={"nope": int}).schema()


def test_chunk_locates_records_and_restores_pruned_columns(write_file):
    write_file("a.csv", 'title\na,b,c\n1,"x\ny",1\n\nbad,x,2\n3,z,oops\n4,z,4\n5,z,5\n')
    (chunk,) = iter_chunks(CsvSource("a.csv", types={"a": int, "c": int}), columns=["a"])
    assert [chunk.locate(index) for index in range(4)] == [f"a.csv, line {n}" for n in (3, 7, 8, 9)]
    assert chunk.whole().rows() == [(1, "x\ny", "1"), (3, "z", "oops"), (4, "z", "4"), (5, "z", "5")]


def test_limits(write_file):
    records, (rejection,) = read_source(
        CsvSource(write_file("a.csv", "a,b\n1,x\n2," + "y" * (9 << 20) + "\n3,z\n")), reopen=True
    )
    assert [row["a"] for row in records] == [1, 3]
    assert rejection.where == "a.csv, line 3" and "limit of 8 MiB" in rejection.reason
    with pytest.raises(DataError, match="no header line"):
        CsvSource(write_file("a.csv", "a" * (9 << 20))).schema()
    with pytest.raises(DataError, match="limit is 10,000"):
        CsvSource(write_file("a.csv", ",".join(f"c{n}" for n in range(10_001)))).schema()


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_parsed_or_rejected_with_its_line_number(write_file, seed, monkeypatch):
    monkeypatch.setattr("tidegate.connectors.formats.csv_parser._MAX_SLOW_PATH_ROWS", 7)
    rng = random.Random(seed)
    valid, malformed, empty = ["{},a", '{},"b,\nc"', '{},5" pipe'], ["{}", "{},a,b", "x{},a"], ["", ",", "line,text"]
    templates = [*valid[: 1 + seed % 3], *rng.sample(malformed, 2), *empty[: seed % 4]]
    text, expected_valid, expected_rejected = "line,text\n", [], []
    for template in [valid[0]] * 500 + rng.choices(templates, k=60):
        number = text.count("\n") + 1
        text += template.format(number) + "\n"
        (expected_valid if template in valid else expected_rejected if template in malformed else []).append(
            f"a.csv, line {number}"
        )
    actual_chunks = list(iter_chunks(CsvSource(write_file("a.csv", text), types={"line": int}), columns=["line"]))
    assert [f"a.csv, line {n}" for chunk in actual_chunks for n in chunk.whole()["line"]] == expected_valid
    assert [chunk.locate(index) for chunk in actual_chunks for index in range(len(chunk.records))] == expected_valid
    assert [rejection.where for chunk in actual_chunks for rejection in chunk.rejected] == expected_rejected


@pytest.mark.parametrize("seed", range(int(os.environ.get("TIDEGATE_TEST_SEEDS", "30"))))
def test_vectorized_and_row_by_row_reading_agree(write_file, seed, monkeypatch):
    rng = random.Random(seed)
    separator, line_end = rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    odd_fields = [
        "",
        " ",
        " 1",
        "1 ",
        "\t1",
        "007",
        '"007"',
        "+5",
        "+14155550100",
        "1.5",
        "a b",
        '""',
        '" "',
        "NA",
        "n",
    ]
    rows = [["1", rng.choice(["x", "x y"][: 1 + seed % 2]), "0.5"] for _ in range(300)]
    for row in rng.sample(rows[-10:], 3):
        start = rng.randrange(3)
        row[start : start + rng.choice([0, 1, 1, 1, 2])] = [rng.choice(odd_fields)]
    write_file("a.csv", "".join(separator.join(row) + line_end for row in [["n", "s", "f"], *rows]))
    columns = rng.choice([None, ["n"], ["s"]])
    vectorized = read_source(CsvSource("a.csv"), columns=columns)
    monkeypatch.setattr("tidegate.connectors.formats.csv_reader.CsvReader._read_vectorized", lambda *_: None)
    assert read_source(CsvSource("a.csv"), columns=columns) == vectorized
