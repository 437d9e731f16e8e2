"""Date and time functions. The session time zone is UTC."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.sql.casts import cast_value, unify_values
from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.functions.registry import (
    ANY,
    DATETIME,
    INTEGER,
    NUMBER,
    TEMPORAL,
    TEXT,
    define_expression,
    define_function,
)
from tidegate.planner.sql.types import DAY_INTERVAL, MONTH_INTERVAL, TIMESTAMP, TIMESTAMP_LTZ
from tidegate.planner.sql.values import Value, build_constant
from tidegate.runtime.scalar_calls import EVERY_ROW, format_timestamps, read_arrival_times

_DAY_MS = 86_400_000
_UNIT_MS = {"MILLISECOND": 1, "SECOND": 1000, "MINUTE": 60_000, "HOUR": 3_600_000, "DAY": _DAY_MS, "WEEK": 7 * _DAY_MS}
_UNIT_MONTHS = {"MONTH": 1, "QUARTER": 3, "YEAR": 12}
_DEFAULT_PATTERN = "yyyy-MM-dd HH:mm:ss"

_FIELDS: dict[str, Callable[[Any], pl.Expr]] = {
    "YEAR": lambda time: time.year(),
    "ISOYEAR": lambda time: time.iso_year(),
    "DECADE": lambda time: time.year() // 10,
    "CENTURY": lambda time: time.century(),
    "MILLENNIUM": lambda time: time.millennium(),
    "QUARTER": lambda time: time.quarter(),
    "MONTH": lambda time: time.month(),
    "WEEK": lambda time: time.week(),
    "DOY": lambda time: time.ordinal_day(),
    "DAY": lambda time: time.day(),
    "DOW": lambda time: time.weekday() % 7 + 1,
    "ISODOW": lambda time: time.weekday(),
    "HOUR": lambda time: time.hour(),
    "MINUTE": lambda time: time.minute(),
    "SECOND": lambda time: time.second(),
    "MILLISECOND": lambda time: time.millisecond(),
    "MICROSECOND": lambda time: time.microsecond(),
    "EPOCH": lambda time: time.epoch("s"),
}

# Java's pattern letters, with the `strftime` directive and the duration for which its text is constant.
_DIRECTIVES = {
    **dict.fromkeys(("yyyy", "y", "uuuu"), ("%Y", _DAY_MS)),
    **dict.fromkeys(("E", "EE", "EEE"), ("%a", _DAY_MS)),
    **{
        letters: (f"%{directive}", _DAY_MS)
        for letters, directive in zip(
            ("yy", "M", "MM", "MMM", "MMMM", "d", "dd", "D", "DDD", "EEEE"),
            ("y", "-m", "m", "b", "B", "-d", "d", "-j", "j", "A"),
        )
    },
    **{letters: (f"%{d}", 3_600_000) for letters, d in {"H": "-H", "HH": "H", "h": "-I", "hh": "I", "a": "p"}.items()},
    "m": ("%-M", 60_000),
    "mm": ("%M", 60_000),
    "s": ("%-S", 1000),
    "ss": ("%S", 1000),
    **{"S" * count: (f"%{count}f", 0) for count in (3, 6, 9)},
    **dict.fromkeys(("X", "XX", "XXX"), ("%#z", _DAY_MS)),
    "Z": ("%z", _DAY_MS),
}
# The fields that Polars needs to parse a timestamp: the directives that supply each, and its default.
_REQUIRED_FIELDS = {"Yy": "1970", "mbBj": "01", "dj": "01", "HI": "00", "M": "00"}


def _look_up_unit[T](unit: str, table: dict[str, T]) -> T:
    if (entry := table.get(unit, table.get(unit.removesuffix("S")))) is None:
        raise SqlError(f"The time unit {unit} is not supported here.{suggest_name(unit, table, 'units')}")
    return entry


def parse_interval(text: str, first_unit: str, last_unit: str) -> Value:
    """Return the value of `INTERVAL 'text' first_unit TO last_unit`.

    >>> parse_interval("-1 02:30", "DAY", "MINUTE").constant == -timedelta(days=1, minutes=150)
    True
    """
    is_monthly = first_unit.removesuffix("S") in _UNIT_MONTHS
    table = _UNIT_MONTHS if is_monthly else _UNIT_MS
    largest, smallest = _look_up_unit(first_unit, table), _look_up_unit(last_unit, table)
    inner_sizes = [size for size in (3_600_000, 60_000) if smallest < size < largest]
    sizes = [largest, *inner_sizes, smallest] if largest > smallest else [largest]
    fraction = r"(?:\.\d{1,3})?" if smallest == 1000 else ""
    pattern = "([+-]?)" + "[ :-]".join([r"(\d{1,12})"] * (len(sizes) - 1) + [rf"(\d{{1,12}}{fraction})"])
    if largest < smallest or not (match := re.fullmatch(pattern, text.strip())):
        raise SqlError(f"{text!r} is not a valid interval in these units. Write it like INTERVAL '10' SECOND.")
    sign, *parts = match.groups()
    amount = int(sum(Decimal(part) * size for part, size in zip(parts, sizes))) * (-1 if sign == "-" else 1)
    if abs(amount) > (12 if is_monthly else 366 * _DAY_MS) * 10_000:
        raise SqlError(f"The interval {text!r} is longer than the limit of 10,000 years.")
    if is_monthly:
        return build_constant({"interval_months": amount}, MONTH_INTERVAL)
    return build_constant(timedelta(milliseconds=amount), DAY_INTERVAL)


def add_interval(time: Value, interval: Value, sign: int) -> pl.Expr:
    time = TEMPORAL.coerce_value(time, "The value to which an INTERVAL is added")
    if interval.dtype == MONTH_INTERVAL:
        return _add_months(time, interval.expression.struct[0] * sign)
    duration = interval.expression * sign
    if time.dtype == pl.Time:
        return (pl.date(1970, 1, 1).dt.combine(time.expression) + duration).dt.time()
    if isinstance(time.dtype, pl.Datetime):
        return time.expression + duration.dt.cast_time_unit(time.dtype.time_unit)
    result = time.expression.cast(TIMESTAMP) + duration
    has_partial_days = interval.is_constant and interval.constant and interval.constant % timedelta(days=1)
    return result if has_partial_days else result.dt.date()


def _add_months(time: Value, months: pl.Expr) -> pl.Expr:
    return DATETIME.coerce_value(time, "The value to which months are added").expression.dt.offset_by(
        pl.format("{}mo", months)
    )


def truncate_time(time: Value, unit: str, is_ceiling: bool) -> pl.Expr:
    expression = DATETIME.coerce_value(time, "The argument of FLOOR or CEIL with TO").expression
    lengths = {name: f"{size}ms" for name, size in _UNIT_MS.items()} | {"DAY": "1d", "WEEK": "1w"}
    length = _look_up_unit(unit, lengths | {name: f"{count}mo" for name, count in _UNIT_MONTHS.items()})
    if length == "1w":  # Flink's weeks start on Sunday, and those of Polars on Monday.
        floor = expression.dt.offset_by("1d").dt.truncate(length).dt.offset_by("-1d")
    else:
        floor = expression.dt.truncate(length)
    return pl.when(floor == expression).then(floor).otherwise(floor.dt.offset_by(length)) if is_ceiling else floor


@define_function("TIMESTAMPADD", TEXT, INTEGER, TEMPORAL)
def _add_units(unit: Value, count: Value, time: Value) -> pl.Expr:
    size = _look_up_unit(unit.constant, _UNIT_MS | _UNIT_MONTHS)
    if unit.constant.removesuffix("S") in _UNIT_MONTHS:
        return _add_months(time, count.expression * size)
    if time.dtype == pl.Date and size < _DAY_MS:
        time = cast_value(time, TIMESTAMP)
    return add_interval(time, Value((count.expression * size).cast(DAY_INTERVAL), DAY_INTERVAL, ""), 1)


@define_function("TIMESTAMPDIFF", TEXT, DATETIME, DATETIME)
def _count_units(unit: Value, first: Value, second: Value) -> pl.Expr:
    """Count complete units."""
    size = _look_up_unit(unit.constant, _UNIT_MS | _UNIT_MONTHS)
    start, end = (value.expression for value in unify_values([first, second]))
    if unit.constant.removesuffix("S") in _UNIT_MONTHS:
        earlier, later = pl.min_horizontal(start, end), pl.max_horizontal(start, end)
        months = (later.dt.year() - earlier.dt.year()) * 12 + later.dt.month() - earlier.dt.month()
        amount = months - (earlier.dt.offset_by(pl.format("{}mo", months)) > later).cast(pl.Int32)
    else:
        amount = (end - start).dt.total_milliseconds().abs()
    return (amount // size * (end - start).dt.total_milliseconds().sign()).cast(pl.Int64)


def _extract_field(unit: str, time: Value) -> pl.Expr:
    expression = time.expression.cast(TIMESTAMP) if time.dtype == pl.Date else time.expression
    return _look_up_unit(unit, _FIELDS)(expression.dt).cast(pl.Int64)


define_function("EXTRACT", TEXT, TEMPORAL)(lambda unit, time: _extract_field(unit.constant, time))
for _name in "YEAR", "QUARTER", "MONTH", "WEEK", "HOUR", "MINUTE", "SECOND":
    define_function(_name, TEMPORAL)(partial(_extract_field, _name))
for _name, _unit in {"DAYOFYEAR": "DOY", "DAYOFMONTH, DAY": "DAY", "DAYOFWEEK": "DOW"}.items():
    define_function(_name, TEMPORAL)(partial(_extract_field, _unit))
define_expression("LAST_DAY", lambda time: time.dt.date().dt.month_end(), DATETIME)


def translate_pattern(java_pattern: str) -> tuple[str, int]:
    """Return the `strftime` form of a Java pattern, and the milliseconds for which its text is constant.

    >>> translate_pattern("yyyy-MM-dd'T'HH:mm 5%")
    ('%Y-%m-%dT%H:%M 5%%', 60000)
    """
    parts, resolution_ms = [], _DAY_MS
    for match in re.finditer(r"'((?:[^']|'')*)'|([A-Za-z])\2*|.", java_pattern, re.DOTALL):
        if not match[2]:
            literal = match[0] if match[1] is None else match[1].replace("''", "'") or "'"
            parts.append(literal.replace("%", "%%"))
        elif entry := _DIRECTIVES.get(match[0]):
            parts.append(entry[0])
            resolution_ms = min(resolution_ms, entry[1])
        else:
            raise SqlError(
                f"The pattern letters {match[0]!r} are not supported. These are: {', '.join(sorted(_DIRECTIVES))}."
            )
    return "".join(parts), resolution_ms


def _translate_argument(pattern: Value | None, default: str = _DEFAULT_PATTERN) -> tuple[str, int]:
    return translate_pattern(pattern.get_constant("The date pattern") if pattern else default)


def _format_time(time: pl.Expr, pattern: Value | None) -> pl.Expr:
    directives, resolution_ms = _translate_argument(pattern)
    directives = re.sub("%#?.", lambda match: {"%#z": "Z", "%z": "+0000"}.get(match[0], match[0]), directives)
    if not resolution_ms or not directives:
        return time.dt.to_string(directives) if directives else pl.when(time.is_not_null()).then(pl.lit(""))
    return time.map_batches(partial(format_timestamps, directives, resolution_ms), pl.String, is_elementwise=True)


@define_function("DATE_FORMAT", ANY, TEXT)
def _format_date(time: Value, pattern: Value) -> pl.Expr:
    if time.dtype == pl.String:
        time = cast_value(time, TIMESTAMP, is_strict=False)
    time = DATETIME.coerce_value(time, "Argument 1 of DATE_FORMAT")
    return _format_time(cast_value(time, pl.Datetime(getattr(time.dtype, "time_unit", "ms"))).expression, pattern)


@define_function("FROM_UNIXTIME", NUMBER, TEXT, optional=1, result_type=pl.String())
def _format_seconds(seconds: Value, pattern: Value | None = None) -> pl.Expr:
    return _format_time((cast_value(seconds, pl.Int64()).expression * 1000).cast(TIMESTAMP), pattern)


@define_function("TO_TIMESTAMP", TEXT, TEXT, optional=1)
def _parse_timestamp(text: Value, pattern: Value | None = None) -> pl.Expr:
    if pattern is None:
        return cast_value(text, TIMESTAMP, is_strict=False).expression
    directives, expression = _translate_argument(pattern)[0], text.expression
    letters = set(re.findall("%[-#]?(.)", directives))
    for choices, default in _REQUIRED_FIELDS.items():
        if letters.isdisjoint(choices):
            directives, expression = f"{directives} %{choices[0]}", expression + f" {default}"
    parsed = expression.str.to_datetime(re.sub(r"\.%[369]f", "%.f", directives), time_unit="ms", strict=False)
    return parsed.dt.replace_time_zone(None) if "z" in letters else parsed


@define_function("TO_DATE", TEXT, TEXT, optional=1)
def _parse_date(text: Value, pattern: Value | None = None) -> pl.Expr:
    return _parse_timestamp(text, pattern).dt.date()


@define_function("TO_TIMESTAMP_LTZ", ANY, ANY, TEXT, optional=2, result_type=TIMESTAMP_LTZ)
def _convert_to_instant(value: Value, option: Value | None = None, zone: Value | None = None) -> pl.Expr:
    if value.dtype == pl.String or zone:
        text = TEXT.coerce_value(value, "With a time zone, argument 1 of TO_TIMESTAMP_LTZ")
        time = _parse_timestamp(text, option and TEXT.coerce_value(option, "The pattern"))
        return (_convert_to_utc(time, zone) if zone else time).dt.replace_time_zone("UTC")
    if (precision := option.get_constant("The precision") if option else 3) not in (0, 3):
        raise SqlError(f"The precision must be 0 for seconds or 3 for milliseconds, not {precision!r}.")
    number = NUMBER.coerce_value(value, "Argument 1 of TO_TIMESTAMP_LTZ").expression
    return (number * pl.lit(1 if precision else 1000, pl.Int64)).cast(pl.Int64).cast(TIMESTAMP_LTZ)


def _parse_zone(zone: Value) -> tuple[str, timedelta]:
    """Return a name in the time zone database, and an offset from it. `zone` is such a name, or like GMT+08:00."""
    name = zone.get_constant("The time zone")
    if not (match := re.fullmatch(r"(?:GMT|UTC)?([+-])(\d\d?):?(\d\d)?", name)):
        return name, timedelta()
    return "UTC", timedelta(hours=int(match[1] + match[2]), minutes=int(match[1] + (match[3] or "0")))


def _convert_to_utc(local_time: pl.Expr, zone: Value) -> pl.Expr:
    """As in Java, a time that daylight saving time skips has the offset from before the change."""
    name, offset = _parse_zone(zone)
    day = pl.duration(hours=24, time_unit="ms")
    instant, earlier_instant = (
        time.dt.replace_time_zone(name, ambiguous="latest", non_existent="null")
        for time in (local_time, local_time - day)
    )
    utc_time = pl.coalesce(instant, earlier_instant + day).dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return utc_time - pl.lit(offset, DAY_INTERVAL)


@define_function("CONVERT_TZ", TEXT, TEXT, TEXT)
def _convert_zone(text: Value, source: Value, target: Value) -> pl.Expr:
    name, offset = _parse_zone(target)
    time = _convert_to_utc(_parse_timestamp(text), source) + pl.lit(offset, DAY_INTERVAL)
    return time.dt.replace_time_zone("UTC").dt.convert_time_zone(name).dt.to_string("%Y-%m-%d %H:%M:%S")


def _read_clock() -> pl.Expr:
    def repeat_current_time(rows: pl.Series) -> pl.Series:
        return pl.repeat(datetime.now(UTC), len(rows), dtype=pl.Datetime("ms", "UTC"), eager=True)

    return pl.repeat(True, pl.len()).map_batches(repeat_current_time, TIMESTAMP_LTZ, is_elementwise=True)


def _read_arrival_time() -> pl.Expr:
    return EVERY_ROW.map_batches(read_arrival_times, pl.Datetime("ns"), is_elementwise=True)


define_expression("ARRIVAL TIME", _read_arrival_time, is_volatile=True)
define_expression("PROCTIME", _read_clock, is_volatile=True)
define_expression("CURRENT_TIMESTAMP, NOW, CURRENT_ROW_TIMESTAMP", _read_clock, is_volatile=True)
define_expression("LOCALTIMESTAMP", lambda: _read_clock().dt.replace_time_zone(None), is_volatile=True)
define_expression("CURRENT_DATE", lambda: _read_clock().dt.date(), is_volatile=True)
define_expression("CURRENT_TIME, LOCALTIME", lambda: _read_clock().dt.truncate("1s").dt.time(), is_volatile=True)
define_expression("CURRENT_UNIX_TIMESTAMP", lambda: _read_clock().dt.epoch("s"), is_volatile=True)


@define_function("UNIX_TIMESTAMP", TEXT, TEXT, optional=1)
def _parse_seconds(text: Value, pattern: Value | None = None) -> pl.Expr:
    return _parse_timestamp(text, pattern).dt.epoch("s")


@define_function("TRUNCATE FRACTION", TEMPORAL, INTEGER)
def _truncate_fraction(time: Value, digits: Value) -> pl.Expr:
    """Apply the precision of a TIME or TIMESTAMP type that has fewer digits than its Polars type."""
    step_ns = 10 ** max(9 - digits.constant, 0)
    if time.dtype == pl.Time:
        return (time.expression.to_physical() // step_ns * step_ns).cast(pl.Time)
    return time.expression if digits.constant in (3, 6, 9) else time.expression.dt.truncate(f"{step_ns}ns")
