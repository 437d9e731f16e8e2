"""`datetime`, `date` and `timedelta`."""

from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

from tidegate.compiler.frontend.intrinsics import (
    call_at_compile_time,
    call_python,
    from_word,
    get_datetime_shape,
    get_time_shape,
    is_constant,
    mark_pure,
    reject_code,
    require_type,
    to_word,
)
from tidegate.compiler.frontend.stdlib.strings import call_and_index
from tidegate.compiler.frontend.values import LibraryObject
from tidegate.compiler.shapes import FLOAT, INT, MICROSECOND, STR, ScalarShape, is_utc

DATE, TIMEDELTA = ScalarShape(date), ScalarShape(timedelta)
NAIVE_DATETIME, UTC_DATETIME = ScalarShape(datetime), ScalarShape(datetime, UTC)
MICROSECONDS_PER_DAY = 86_400_000_000
_LOCAL_ATTRIBUTES = ("year", "month", "day", "hour", "minute", "second", "microsecond", "date", "weekday", "isoweekday")


class ZonedTime(LibraryObject):
    """A datetime in a constant time zone other than UTC. Its local fields and its text are supported."""

    def __init__(self, time: datetime, zone: Any) -> None:
        self._time, self._zone = time, zone
        offset = call_python(_compute_offset, INT, to_word(time) // 1_000_000, zone)
        self._local_time = from_word(NAIVE_DATETIME, to_word(time) + offset)

    def strftime(self, pattern: str, /) -> Any:
        return call_python(_call_in_zone, STR, self._time, self._zone, "strftime", pattern)

    def isoformat(self, /) -> Any:
        return call_python(_call_in_zone, STR, self._time, self._zone, "isoformat")

    def __getattr__(self, name: str) -> Any:
        if name not in _LOCAL_ATTRIBUTES:
            reject_code("this use of a datetime in a time zone other than UTC is not supported")
        return getattr(self._local_time, name)


def _compute_offset(seconds: int, zone: Any) -> int:
    return (datetime.fromtimestamp(seconds, zone).utcoffset() or timedelta()) // MICROSECOND


def _call_in_zone(time: datetime, zone: Any, method_name: str, *arguments: Any) -> Any:
    return getattr(time.astimezone(zone), method_name)(*arguments)


def _is_utc(zone: Any) -> Any:
    if not is_constant(require_type("a time zone", zone, timezone, ZoneInfo)):
        reject_code("a time zone is not a constant")
    return call_at_compile_time(is_utc, zone)


def convert_to_zone(time: datetime, /, tz: Any) -> Any:
    if get_time_shape(time).timezone is None:
        reject_code("astimezone is not supported for a naive datetime")
    return from_word(get_datetime_shape(tz), to_word(time)) if _is_utc(tz) else ZonedTime(time, tz)


def create_datetime(*arguments: Any, **keywords: Any) -> Any:
    return call_python(datetime, get_datetime_shape(keywords.get("tzinfo")), *arguments, **keywords)


def create_from_timestamp(timestamp: Any, tz: Any = None) -> Any:
    if tz is None:
        return call_python(datetime.fromtimestamp, NAIVE_DATETIME, timestamp)
    if not _is_utc(tz):
        return ZonedTime(create_from_timestamp(timestamp, UTC), tz)
    if type(require_type("fromtimestamp", timestamp, int, float)) is int:
        return from_word(get_datetime_shape(tz), timestamp * 1_000_000)
    seconds = int(timestamp)
    return from_word(get_datetime_shape(tz), seconds * 1_000_000 + round((timestamp - seconds) * 1e6))


def parse_iso_datetime(text: Any, /) -> Any:
    """A wrong guess of the time zone abandons the record."""
    if require_type("fromisoformat", text, str).endswith(("Z", "+00:00")):
        return call_python(datetime.fromisoformat, UTC_DATETIME, text)
    return call_python(datetime.fromisoformat, NAIVE_DATETIME, text)


def parse_datetime(text: Any, pattern: Any, /) -> Any:
    if "%z" in require_type("strptime", pattern, str):
        return call_python(datetime.strptime, UTC_DATETIME, text, pattern)
    return call_python(datetime.strptime, NAIVE_DATETIME, text, pattern)


def create_timedelta(*arguments: Any, **keywords: Any) -> Any:
    units = {"days": MICROSECONDS_PER_DAY, "hours": 3_600_000_000, "minutes": 60_000_000, "seconds": 1_000_000}
    units["milliseconds"] = 1000
    if arguments or not all(name in units and type(count) is int for name, count in keywords.items()):
        return call_python(timedelta, TIMEDELTA, *arguments, **keywords)
    return from_word(TIMEDELTA, sum(count * units[name] for name, count in keywords.items()))


class IsoCalendar(LibraryObject):
    def __init__(self, year: int, week: int, weekday: int) -> None:
        self.year, self.week, self.weekday = year, week, weekday

    def __getitem__(self, index: int) -> int:
        return (self.year, self.week, self.weekday)[require_type("an index", index, int)]


def get_date(time: Any, /) -> Any:
    return time if type(time) is date else from_word(DATE, to_word(time) // MICROSECONDS_PER_DAY)


def get_timestamp(time: datetime, /) -> Any:
    if get_time_shape(time).timezone is None:
        return call_python(datetime.timestamp, FLOAT, time)
    return to_word(time) / 1_000_000


def replace_time_fields(time: Any, /, **fields: Any) -> Any:
    shape = get_datetime_shape(fields["tzinfo"]) if "tzinfo" in fields else get_time_shape(time)
    if type(time) is date or not all(name in _TIME_FIELDS and type(value) is int for name, value in fields.items()):
        return call_python(type(time).replace, shape, time, **fields)
    word = to_word(time)
    for name, value in fields.items():
        unit, limit = _TIME_FIELDS[name]
        if not 0 <= value < limit:
            raise ValueError
        word += (value - word // unit % limit) * unit
    return from_word(shape, word)


_TIME_FIELDS = {
    "hour": (3_600_000_000, 24),
    "minute": (60_000_000, 60),
    "second": (1_000_000, 60),
    "microsecond": (1, 1_000_000),
}

IMPLEMENTATIONS: dict[Any, Any] = {
    date.isocalendar: lambda time, /: IsoCalendar(
        *[call_python(call_and_index, INT, mark_pure(date.isocalendar), n, get_date(time)) for n in range(3)]
    ),
    datetime: create_datetime,
    datetime.astimezone: convert_to_zone,
    # With constant arguments, they are called at compile time.
    **dict.fromkeys([timezone, ZoneInfo], lambda *arguments: reject_code("a time zone is not a constant")),
    timedelta: create_timedelta,
    timedelta.total_seconds: lambda duration, /: to_word(duration) / 1_000_000,
    timedelta.days: lambda duration: to_word(duration) // MICROSECONDS_PER_DAY,
    timedelta.seconds: lambda duration: to_word(duration) // 1_000_000 % 86_400,
    timedelta.microseconds: lambda duration: to_word(duration) % 1_000_000,
    datetime.fromtimestamp: create_from_timestamp,
    datetime.fromisoformat: parse_iso_datetime,
    datetime.strptime: parse_datetime,
    datetime.timestamp: get_timestamp,
    datetime.date: get_date,
    datetime.replace: replace_time_fields,
    date.replace: replace_time_fields,
    datetime.hour: lambda time: to_word(time) // 3_600_000_000 % 24,
    datetime.minute: lambda time: to_word(time) // 60_000_000 % 60,
    datetime.second: lambda time: to_word(time) // 1_000_000 % 60,
    datetime.microsecond: lambda time: to_word(time) % 1_000_000,
    date.year: lambda time: call_python(getattr, INT, get_date(time), "year"),
    date.month: lambda time: call_python(getattr, INT, get_date(time), "month"),
    date.day: lambda time: call_python(getattr, INT, get_date(time), "day"),
    date.weekday: lambda time, /: (to_word(get_date(time)) + 3) % 7,
    date.isoweekday: lambda time, /: (to_word(get_date(time)) + 3) % 7 + 1,
}
