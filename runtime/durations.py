"""Parsing and formatting of durations and timestamps, which the engine represents as int64 milliseconds."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from tidegate.runtime.errors import PlanError

MIN_TIME = -(2**63)
MAX_TIME = 2**63 - 1
FAR_FUTURE_TIME = 2**61  # Above any real timestamp, and safe to add to in 64 bits. A global window ends after it.
MIN_DATETIME_MS, MAX_DATETIME_MS = -62_135_596_800_000, 253_402_300_799_999  # The range of `datetime`.
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS

type Duration = str | timedelta

_FORMATTED_UNITS = {"d": DAY_MS, "h": HOUR_MS, "m": 60_000, "s": 1000, "ms": 1}
_UNITS = {"w": 7 * DAY_MS} | _FORMATTED_UNITS
_MONTHS_PER_UNIT = {"mo": 1, "q": 3, "y": 12}
_COMPONENT_PATTERN = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"


def parse_duration_ms(duration: Duration, parameter_name: str = "A duration", *, minimum: int | None = 0) -> int:
    """Return `duration` in milliseconds. `parameter_name` identifies it in error messages.

    >>> [parse_duration_ms(text) for text in ("200ms", "1.5s", "1h30m")], parse_duration_ms("-2s", minimum=None)
    ([200, 1500, 5400000], -2000)
    """
    if isinstance(duration, timedelta):
        exact = Fraction(duration // timedelta(microseconds=1), 1000)
    elif isinstance(duration, str) and re.fullmatch(f"-?(?:{_COMPONENT_PATTERN})+", duration):
        exact = sum(
            (Fraction(count) * _UNITS[unit] for count, unit in re.findall(_COMPONENT_PATTERN, duration)), Fraction()
        )
        exact *= -1 if duration.startswith("-") else 1
    elif parse_month_count(duration):
        raise PlanError(f'{parameter_name} must have a fixed length, such as "30d", but {duration!r} varies.')
    else:
        raise PlanError(
            f'{parameter_name} must be a timedelta or text such as "200ms", "5s", "15m" or "1d", not {duration!r}.'
        )
    if exact.denominator != 1 or abs(exact) > 2**53:
        raise PlanError(f"{parameter_name} must be whole milliseconds, and below 2**53 of them, not {duration!r}.")
    if minimum is not None and exact < minimum:
        raise PlanError(f"{parameter_name} must be at least {format_duration(minimum)}, not {duration!r}.")
    return int(exact)


def parse_month_count(duration: Duration) -> int | None:
    """Return the number of calendar months in `duration`, or None if it is not in months, quarters or years.

    >>> [parse_month_count(text) for text in ("2mo", "1q", "1y", "1m")]
    [2, 3, 12, None]
    """
    match = re.fullmatch(r"([1-9][0-9]{0,3})\s*(mo|q|y)", duration) if isinstance(duration, str) else None
    return int(match[1]) * _MONTHS_PER_UNIT[match[2]] if match else None


def format_duration(milliseconds: int) -> str:
    """Format `milliseconds` as a duration string. The inverse of `parse_duration_ms`.

    >>> [format_duration(n) for n in (0, 1500, 53_100_000)]
    ['0s', '1s500ms', '14h45m']
    """
    text, remainder = "-" * (milliseconds < 0), abs(milliseconds)
    for unit, size in _FORMATTED_UNITS.items():
        count, remainder = divmod(remainder, size)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def format_timestamp(time: int) -> str:
    """Format a timestamp or watermark for display.

    >>> format_timestamp(1_700_000_000_000), format_timestamp(12), format_timestamp(MAX_TIME)
    ('2023-11-14 22:13:20.000Z', '12', 'end of input')
    """
    if time in (MIN_TIME, MAX_TIME):
        return "none yet" if time == MIN_TIME else "end of input"
    if not 10**11 < time < 10**14:
        return str(time)
    instant = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=time)
    return instant.isoformat(" ", "milliseconds").replace("+00:00", "Z")
