import random
import re
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from tidegate.runtime.errors import DataError
from tidegate.runtime.time.timestamps import is_timestamp_compatible, to_millis

MIDNIGHT_MS = 1_772_582_400_000  # 2026-03-04
HOUR_MS = 3_600_000
TIMESTAMP_MS = MIDNIGHT_MS + 15 * HOUR_MS + 5 * 60_000

TIMESTAMP_FORMATS = {
    "2026-03-04T15:05:00": (TIMESTAMP_MS, "naive"),
    "2026-03-04 15:05:00": (TIMESTAMP_MS, "naive"),
    "2026-03-04 15:05": (TIMESTAMP_MS, "naive"),
    " 2026-3-4  15:05:00,25 ": (TIMESTAMP_MS + 250, "naive"),
    "2026-03-04T15:05:00.123999999": (TIMESTAMP_MS + 123, "naive"),
    "2026-03-04T15:05:00Z": (TIMESTAMP_MS, "utc"),
    "2026-03-04T15:05:00.5Z": (TIMESTAMP_MS + 500, "utc"),
    "2026-03-04T10:05:00-05:00": (TIMESTAMP_MS, "utc"),
    "2026-03-04 20:35:00+0530": (TIMESTAMP_MS, "utc"),
    "2026-03-04 16:05:00+01": (TIMESTAMP_MS, "utc"),
    "2026-03-04 15:05:00 UTC": (TIMESTAMP_MS, "utc"),
    "2026-03-04T16:05:00+01:00[Europe/Paris]": (TIMESTAMP_MS, "utc"),
    "20260304T150500Z": (TIMESTAMP_MS, "utc"),
    "2026-03-04": (MIDNIGHT_MS, "naive"),
    "2026/03/04": (MIDNIGHT_MS, "naive"),
    "04.03.2026": (MIDNIGHT_MS, "naive"),
    "4.3.2026 15:05": (TIMESTAMP_MS, "naive"),
    "4 Mar 2026": (MIDNIGHT_MS, "naive"),
    "04-MAR-26": (MIDNIGHT_MS, "naive"),
    "March 4, 2026": (MIDNIGHT_MS, "naive"),
    "Wednesday, March 4th, 2026 at 3:05 p.m.": (TIMESTAMP_MS, "naive"),
    "Mar 4, 2026 12:00 AM": (MIDNIGHT_MS, "naive"),
    "2026-03-04 12:00:00 PM": (MIDNIGHT_MS + 12 * HOUR_MS, "naive"),
    "Wed, 04 Mar 2026 15:05:00 GMT": (TIMESTAMP_MS, "utc"),
    "Wed, 4 Mar 2026 10:05:00 EST": (TIMESTAMP_MS, "utc"),
    "Wed Mar  4 15:05:00 UTC 2026": (TIMESTAMP_MS, "utc"),
    "Wed Mar 04 2026 16:05:00 GMT+0100 (Central European Standard Time)": (TIMESTAMP_MS, "utc"),
    "04/Mar/2026:08:05:00 -0700": (TIMESTAMP_MS, "utc"),
    "1969-12-31T23:59:59.9995": (-1, "naive"),
    str(TIMESTAMP_MS): (TIMESTAMP_MS, "ms"),
    **dict.fromkeys(
        ["", "soon", "2026-02-30", "2026-02-30T10:00:00Z", "2026-03-04 25:00:00", "2026-03-04 10:00 CST", "nan"],
        (None, None),
    ),
}


def parse_values(values, unit=None, tz=None, format=None):
    millis, representation = to_millis(values, unit=unit, tz=tz, format=format)
    assert millis.dtype == pl.Int64
    return millis.to_list(), representation


@pytest.mark.parametrize("text", TIMESTAMP_FORMATS)
def test_timestamp_formats(text):
    millis, representation = TIMESTAMP_FORMATS[text]
    assert parse_values(pl.Series([text, None])) == ([millis, None], representation)


@pytest.mark.parametrize("tz", [None, "Asia/Tokyo"])
def test_parsed_value_is_independent_of_batch(tz):
    rng = random.Random(1)
    expected_by_text = {text: parse_values([text], tz=tz)[0][0] for text in TIMESTAMP_FORMATS}
    for first in list(TIMESTAMP_FORMATS)[:10]:
        batch = [first, *rng.sample(list(TIMESTAMP_FORMATS), 20)]
        assert parse_values(batch, tz=tz)[0] == [expected_by_text[text] for text in batch]


@pytest.mark.parametrize("text", ["03/04/2026", "25/03/2026 10:00", "3-4-2026", "04.03.26", "26-03-04 10:00:00"])
def test_ambiguous_day_month_order_requires_time_format(text):
    with pytest.raises(DataError, match="time_format="):
        parse_values([text])


@pytest.mark.parametrize(
    ("value", "millis"),
    [
        ("3/4/2026 3:05:00 PM", TIMESTAMP_MS),
        ("14/03/2026", MIDNIGHT_MS + 240 * HOUR_MS),
        (20260304, MIDNIGHT_MS),
        ("20260304150500", TIMESTAMP_MS),
    ],
)
def test_suggested_format_parses_value(value, millis):
    with pytest.raises(DataError) as raised:
        parse_values([value])
    assert parse_values([value], format=re.findall('time_format="(.*?)"', str(raised.value))[-1]) == ([millis], "naive")


def test_spreadsheet_serial_dates_are_not_parsed_as_milliseconds():
    for column in pl.Series("ts", [46085.63]), pl.Series("Order Date", [46085]):
        with pytest.raises(DataError, match="spreadsheet"):
            parse_values(column)
        assert parse_values(column, unit="ms")[0] == [46085]
    assert parse_values(pl.Series("ts", [46085]))[0] == [46085]


def test_time_format_uses_strptime_syntax():
    assert parse_values(["04/03/2026 15:05:00.25", "04/03/26 15:05:00.25"], format="%d/%m/%Y %H:%M:%S.%f")[0] == [
        TIMESTAMP_MS + 250,
        None,
    ]
    assert parse_values(["2026-03-04 15:05:00,250"], format="%Y-%m-%d %H:%M:%S,%f")[0] == [TIMESTAMP_MS + 250]
    assert parse_values(["04/03/2026 16:05 +0100"], format="%d/%m/%Y %H:%M %z", tz="Asia/Tokyo") == (
        [TIMESTAMP_MS],
        "utc",
    )
    assert parse_values(pl.Series([20260304]), format="%Y%m%d") == ([MIDNIGHT_MS], "naive")


@pytest.mark.parametrize("local", [datetime(2026, 3, 8, 2, 30), datetime(2026, 11, 1, 1, 30), datetime(2026, 7, 1)])
def test_dst_transition_matches_zoneinfo(local):
    expected = [int(local.replace(tzinfo=ZoneInfo("America/New_York")).timestamp() * 1000)], "utc"
    for values in [local], pl.Series([local]), [local.isoformat()], [f"{local:%d %b %Y %H:%M}"]:
        assert parse_values(values, tz="America/New_York") == expected


def test_numbers_are_floored():
    assert parse_values(pl.Series([1.001, 1700000000.123, -0.0005, float("nan"), float("inf")]), "s")[0] == [
        *(1001, 1700000000123, -1, None, None)
    ]
    assert parse_values(pl.Series([-1, 1999]), "us") == ([-1, 1], "us")
    assert parse_values([str(TIMESTAMP_MS * 10**6 + 999_999)], "ns") == ([TIMESTAMP_MS], "ns")
    assert parse_values(pl.Series([2_000_000_000], dtype=pl.Int32), "s")[0] == [2 * 10**12]
    assert parse_values([2**62, 2**70], "s") == ([None, None], None)


@pytest.mark.parametrize(("scale", "unit"), [(1, "s"), (10**6, "us"), (10**9, "ns")])
def test_non_millisecond_units_must_be_specified(scale, unit):
    numbers = [0, *(n * scale for n in range(1_700_000_000, 1_700_000_050))]
    for values in numbers, pl.Series(numbers), list(map(str, numbers)), list(map(float, numbers)):
        with pytest.raises(DataError, match=f'time_unit="{unit}"'):
            parse_values(values)
    assert parse_values(numbers, "ms")[0] == numbers


@pytest.mark.parametrize(
    "numbers",
    [[0, 10**8], [-(10**11)], [TIMESTAMP_MS, TIMESTAMP_MS * 1000], [TIMESTAMP_MS // 1000, TIMESTAMP_MS, TIMESTAMP_MS]],
)
def test_plausible_millisecond_values_are_accepted(numbers):
    assert parse_values(pl.Series(numbers)) == (numbers, "ms")


def test_objects():
    instant = datetime(2026, 3, 4, 15, 5, tzinfo=UTC)
    values = [instant, instant.astimezone(timezone(timedelta(hours=2))), date(2026, 3, 4), np.int64(7), Decimal("8.5")]
    assert parse_values([*values, np.datetime64("2026-03-04"), True, {}, None]) == (
        [TIMESTAMP_MS, TIMESTAMP_MS, MIDNIGHT_MS, 7, 8, MIDNIGHT_MS, None, None, None],
        "utc",
    )
    assert parse_values(pl.Series([date(2026, 3, 4)])) == ([MIDNIGHT_MS], "naive")
    assert parse_values([]) == parse_values(pl.Series([], dtype=pl.String)) == ([], None)
    assert is_timestamp_compatible(pl.Datetime("ns", "UTC")) and not is_timestamp_compatible(pl.Boolean())


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("2026-03-04 15:05:00:12", "%Y-%m-%d %H:%M:%S:%f"),
        ("20260304150500120", "%Y%m%d%H%M%S%f"),
        ("04 Mar 2026 15:05:00 120000 +0000", "%d %b %Y %H:%M:%S %f %z"),
        ("2026-03-04 15:05:00,120", "%F %T,%f"),
        ("2026-03-04 15.05.00.12", "%Y-%m-%d %H.%M.%S.%f"),
    ],
)
def test_fraction_directive_is_decimal_after_any_separator(text, format):
    assert parse_values([text], format=format)[0] == [1_772_636_700_120]


def test_zone_annotation_applies_unless_there_is_an_offset():
    texts = ["10:05[America/New_York]", "10:05 (EST)", "10:05[Etc/GMT+5]", "16:05+01:00[Asia/Tokyo]", "10:05[Nowhere]"]

    millis, _ = parse_values([f"2026-03-04T{text}" for text in texts], tz="Asia/Tokyo")

    assert millis == [1_772_636_700_000] * 4 + [None]


def test_epoch_seconds_before_1970_need_a_unit():
    with pytest.raises(DataError, match='time_unit="s"'):
        parse_values([-315_619_200])
