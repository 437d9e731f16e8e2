"""A conversion is exact, or raises an error that names the column."""

import enum
import json
import math
import pickle
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from tidegate.runtime.errors import ConversionError, PlanError
from tidegate.runtime.json_values import encode_json, encode_json_lines
from tidegate.runtime.rows import to_frame, to_rows
from tidegate.runtime.values.casts import concat_frames, strip_extensions
from tidegate.runtime.values.declared import resolve_dtype
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.nanoseconds import attach_nanoseconds
from tidegate.runtime.values.to_python import series_to_list

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2026, 3, 4, 12)


class Color(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    label: str | None


@pytest.mark.parametrize(
    "values",
    [
        [-(2**63), 2**64],
        [2**127, 0],
        [1, 1.5, math.inf],
        [Decimal("1.255"), Decimal("1E+5"), 3],
        [Decimal("0E-50"), Decimal(10**30), Decimal("1." + "0" * 30)],
        [b"\0\xff", b""],
        [datetime.min, datetime.max],
        [NOON.replace(tzinfo=BERLIN), NOON.replace(tzinfo=timezone(timedelta(hours=5)))],
        [attach_nanoseconds(datetime(1960, 1, 1), 7), NOON],
        [attach_nanoseconds(NOON.replace(tzinfo=BERLIN), 999)],
        [attach_nanoseconds(time(1), 5), time(0)],
        [attach_nanoseconds(timedelta(seconds=-1), 5), timedelta(0)],
        [[], [None], [1, 2]],
        [[], []],
        [[["a"], None, []], []],
        [[{"at": attach_nanoseconds(NOON, 1)}, None]],
        [{1: "a"}, {}, {2: None}],
        [{NOON: [time(3)]}],
        [{}, {}],
        [[{}], [{}, None]],
        [[{"a": Decimal("1.5"), "b": [date.min], "c": {1: NOON}}]],
        [{"a": {"b": None}}, {"a": None}],
    ],
    ids=str,
)
def test_values_round_trip_at_any_batch_size(values):
    values = [None, *values]
    assert series_to_list(to_series("v", values)) == values
    assert pickle.loads(pickle.dumps(values)) == values
    frames = [to_frame([{"v": value}]) for value in values]
    if not isinstance(values[1], Decimal) and values[1] != 2**127:
        assert [row.v for row in to_rows(concat_frames(frames))] == values


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 1.5],
        [2**128],
        [Decimal("0.01") / 7000, Decimal("250000.00")],
        [Decimal("NaN")],
        [Decimal(1), 1.5],
        [True, 2],
        [NOON, NOON.replace(tzinfo=UTC)],
        [NOON, NOON.date()],
        [attach_nanoseconds(NOON, 1), datetime.max],
        [time(1, tzinfo=UTC)],
        [timedelta.max],
        ["\ud800"],
        [[1], ["a"]],
        [object()],
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_values_without_an_exact_type_are_refused(values):
    with pytest.raises(ConversionError, match="'amount'"):
        to_series("amount", values)


def test_variants_of_scalar_types_are_normalized():
    record = {"n": np.uint64(2**63), "color": Color.RED, "vector": np.arange(2), "point": Point(1, None)}
    assert to_frame([record]).to_dicts() == [
        {"n": 2**63, "color": "red", "vector": [0, 1], "point": {"x": 1, "label": None}}
    ]
    assert to_series("at", [np.datetime64(-5, "ns")]).to_physical().to_list() == [-5]


def test_the_repeated_hour_of_a_time_zone_has_two_instants():
    instants = to_series("at", [datetime(2025, 10, 26, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)])
    assert instants.diff()[1] == timedelta(hours=1)


@pytest.mark.parametrize(
    ("values", "declared_type"),
    [
        ([1.5], int),
        ([300], pl.Int8),
        ([2**53 + 1], float),
        ([Decimal("1.255")], pl.Decimal(10, 2)),
        ([NOON.replace(tzinfo=UTC)], datetime),
        ([NOON], date),
        ([attach_nanoseconds(NOON, 1)], datetime),
        ([5], datetime),
        (["5"], int),
        (["x"], pl.Enum(["a"])),
        ([[1.5]], list[int]),
        ([[1]], pl.Array(pl.Int64, 2)),
        ([{"x": 1, "y": 2}], Point),
    ],
)
def test_inexact_casts_are_refused(values, declared_type):
    with pytest.raises(ConversionError, match="'amount"):
        to_series("amount", values, resolve_dtype("amount", declared_type))


@pytest.mark.parametrize(
    ("values", "declared_type"),
    [
        ([1.0, None], pl.UInt8),
        ([Decimal("1.50"), 2], pl.Decimal(10, 1)),
        ([NOON.replace(tzinfo=BERLIN)], pl.Datetime("ms", "UTC")),
        ([{"a": 1}, {"b": None}, {}, None], dict[str, int]),
        ([[1, 2], None], pl.Array(pl.Int8, 2)),
        ([{"x": 1, "label": None}], Point),
        (["a"], pl.Enum(["a"])),
        ([None], UUID),
    ],
)
def test_exact_casts_preserve_values(values, declared_type):
    series = to_series("v", values, dtype := resolve_dtype("v", declared_type))
    assert (series.dtype, series_to_list(series)) == (dtype, values)


def test_uuid_becomes_its_canonical_text():
    assert to_series("id", [[UUID(int=0)]]).to_list() == [[str(UUID(int=0))]]


def test_extension_types_are_replaced_by_their_storage():
    lists = pl.Series("v", [[{"a": 1}], None]).cast(pl.List(pl.Struct({"a": pl.Extension("example", pl.Int64)})))
    assert strip_extensions(lists).dtype == pl.List(pl.Struct({"a": pl.Int64}))


def test_decimal_must_be_declared_with_its_scale():
    with pytest.raises(PlanError, match=r"pl.Decimal\(18, 2\)"):
        resolve_dtype("amount", Decimal)


@pytest.mark.parametrize("convert", [list, to_frame])
def test_json_preserves_values(convert):
    record = {"a b": [math.inf, None], "map": {1: UUID(int=0)}, "at": attach_nanoseconds(NOON, 7)}
    assert json.loads(encode_json_lines(convert([record]))) == {
        "a b": ["Infinity", None],
        "map": {"1": str(UUID(int=0))},
        "at": "2026-03-04T12:00:00.000000007",
    }


def test_json_uses_the_column_names_of_a_nested_row():
    assert encode_json(to_rows(pl.DataFrame({"a b": [1]}))) == b'[{"a b":1}]'


def test_json_error_names_the_field():
    with pytest.raises(ConversionError, match=r"'a\.b'"):
        encode_json({"a": {"b": 1j}})
