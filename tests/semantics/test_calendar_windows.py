"""Windows that follow a time zone's clock or the calendar."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import tidegate as tg

both_operators = pytest.mark.parametrize("key", ["key", lambda row: row.key], ids=["columnar", "general"])


def count_windows(times, assigner, key="key", **options):
    frame = pl.DataFrame({"time": times}).with_columns(key=0)
    windows = tg.Job().read(frame, time="time", **options).key_by(key).window(assigner)
    return sorted(tuple(row)[1:] for row in windows.aggregate(count=tg.Count()).collect(inline=True))


@both_operators
@pytest.mark.parametrize(
    ("size", "tz"),
    [
        ("1w", "America/New_York"),
        ("2w", None),
        ("1mo", "Australia/Sydney"),
        ("1mo", None),
        ("1q", "Asia/Kolkata"),
        ("1y", "Pacific/Auckland"),
        ("6h", "Europe/Berlin"),
        ("90m", "Asia/Kathmandu"),
        ("1h", "Asia/Colombo"),
        ("1h", "America/New_York"),
    ],
)
def test_windows_equal_polars_truncation(size, tz, key):
    times = pl.datetime_range(datetime(2023, 10, 1), datetime(2024, 4, 9), "317m", time_zone="UTC", eager=True)
    starts = times.dt.convert_time_zone(tz or "UTC").dt.truncate(size).dt.epoch("s")

    rows = count_windows(times, tg.Tumbling(size, tz=tz), key, max_delay="0s")

    assert sorted((start.timestamp(), count) for start, _, count in rows) == sorted(starts.value_counts().rows())


@both_operators
def test_sliding_quarter_spans_three_calendar_months(key):
    rows = count_windows([datetime(2024, 2, 29, 23, 59)], tg.Sliding("1q", every="1mo"), key)

    assert [(start.date().isoformat(), end.date().isoformat()) for start, end, _ in rows] == [
        ("2023-12-01", "2024-03-01"),
        ("2024-01-01", "2024-04-01"),
        ("2024-02-01", "2024-05-01"),
    ]


@pytest.mark.parametrize(
    ("day", "expected_hours"), [(datetime(2024, 3, 31), [2, 1, 2]), (datetime(2024, 10, 27), [2, 3, 2])]
)
def test_boundary_at_skipped_or_repeated_local_time(day, expected_hours):
    assigner = tg.Tumbling("2h", tz="Europe/Berlin")
    first = assigner.get_last_started_number(int(day.replace(tzinfo=ZoneInfo("Europe/Berlin")).timestamp() * 1000))

    windows = map(assigner.get_window, range(first, first + 3))

    assert [(end - start) / 3_600_000 for start, end in windows] == expected_hours


@pytest.mark.parametrize("seed", range(40))
def test_vectorized_and_scalar_assignment_agree_around_transitions(seed):
    rng = random.Random(seed)
    tz, transition = rng.choice(
        [
            ("Australia/Lord_Howe", "2024-04-06T15:00Z"),
            ("Australia/Lord_Howe", "2024-10-05T15:30Z"),
            ("Pacific/Apia", "2011-12-30T10:00Z"),
            ("America/Sao_Paulo", "2017-10-15T03:00Z"),
            ("America/Havana", "2020-11-01T05:00Z"),
        ]
    )
    size, every = rng.choice([("1h", "1h"), ("45m", "45m"), ("3h", "32m"), ("1d", "1d"), ("36h", "1d"), ("1y", "1mo")])
    assigner = tg.Sliding(size, every=every, offset=rng.choice(["0s", "10m", "-10m"]), tz=tz)
    center = int(datetime.fromisoformat(transition).timestamp() * 1000)
    times = [center + rng.randint(-40, 40) * 300_000 - rng.randint(0, 1) for _ in range(100)] + [-(2**59), 2**59]

    for time, first, last in zip(times, *(numbers.tolist() for numbers in assigner.get_number_ranges(np.array(times)))):
        windows = list(map(assigner.get_window, range(first - 1, last + 2)))
        containing = [window for window in windows if window.start <= time < window.end]
        assert containing == windows[1:-1] == assigner.assign(None, time)[::-1] != []


@both_operators
@pytest.mark.parametrize("tz", [None, "Asia/Tokyo", "America/Los_Angeles"])
def test_window_bounds_outside_datetime_range_do_not_fail_the_job(tz, key):
    times = [datetime(1, 1, 2, tzinfo=UTC), datetime(2026, 3, 4, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]

    rows = count_windows(times, tg.Tumbling("1y", tz=tz), key)

    assert [start <= time < end and count for time, (start, end, count) in zip(times, rows)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tg.Tumbling("7h", tz="UTC"), "divides a day"),
        (lambda: tg.Sliding("1mo", every=timedelta(days=1)), "both be calendar months"),
        (lambda: tg.Session("1mo"), "fixed length"),
    ],
)
def test_unsupported_lengths_are_plan_errors(build, message):
    with pytest.raises(tg.PlanError, match=message):
        build()
