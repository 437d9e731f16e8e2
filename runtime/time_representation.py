"""The representation of a stream's time field, which is also used for its window bounds."""

from typing import Literal
from zoneinfo import ZoneInfo

import polars as pl

from tidegate.runtime.durations import MAX_DATETIME_MS, MAX_TIME, MIN_DATETIME_MS
from tidegate.runtime.zones import get_utc_offset

type TimeUnit = Literal["s", "ms", "us", "ns"]
type TimeRepresentation = TimeUnit | Literal["naive", "utc"]


def unify_representations(
    left: TimeRepresentation | None, right: TimeRepresentation | None
) -> TimeRepresentation | None:
    """Return the representation for a stream that mixes two. It does not depend on which one arrived first.

    >>> unify_representations("s", "ms"), unify_representations("naive", "s"), unify_representations(None, "s")
    ('ms', 'naive', 's')
    """
    return min(left, right, key=("utc", "naive", "ms", "us", "ns", "s", None).index)


def convert_to_representation(
    time: pl.Expr, representation: TimeRepresentation, tz: str | None = None, *, whole_seconds: bool = True
) -> pl.Expr:
    """Convert milliseconds to `representation`: numbers in a time unit, or datetimes.

    The end of the window of 9999-12-31 is not a valid datetime. Such a bound becomes the nearest representable time.
    """
    match representation:
        case "ms":
            return time
        case "s":
            return time // 1000 if whole_seconds else time / 1000
        case "us" | "ns":
            scale = 1000 if representation == "us" else 1_000_000
            return time.clip(-(MAX_TIME // scale), MAX_TIME // scale) * scale
        case "naive" if tz is None:
            return time.clip(MIN_DATETIME_MS, MAX_DATETIME_MS).cast(pl.Datetime("ms"))
        case _:
            lower, upper = MIN_DATETIME_MS, MAX_DATETIME_MS
            if tz:  # Both the UTC time and the local time must be in range.
                lower -= min(0, get_utc_offset(ZoneInfo(tz), lower))
                upper -= max(0, get_utc_offset(ZoneInfo(tz), upper))
            return time.clip(lower, upper).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(tz or "UTC")
