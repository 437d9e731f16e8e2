"""Time zone lookups on epoch milliseconds."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from tidegate.runtime.durations import DAY_MS, MAX_DATETIME_MS, MIN_DATETIME_MS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def find_time_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        return None


def get_utc_offset(zone: ZoneInfo, time: int) -> int:
    """Return the UTC offset of `zone` at `time`. Outside the range of `datetime`, the nearest offset applies.

    >>> get_utc_offset(ZoneInfo("Asia/Kolkata"), 0)
    19800000
    """
    instant = _EPOCH + timedelta(milliseconds=min(max(time, MIN_DATETIME_MS + DAY_MS), MAX_DATETIME_MS - DAY_MS))
    return (instant.astimezone(zone).utcoffset() or timedelta()) // timedelta(milliseconds=1)
