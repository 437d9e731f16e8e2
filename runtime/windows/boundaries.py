"""Numbered window boundaries: evenly spaced in UTC, or aligned to a time zone's clock or to calendar months."""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from tidegate.runtime.batch import IntArray, to_int_array
from tidegate.runtime.durations import DAY_MS
from tidegate.runtime.zones import get_utc_offset

MEAN_MONTH_MS = 2_629_746_000  # 400 Gregorian years have 4,800 months, and 146,097 days.


@dataclass(frozen=True)
class Boundaries:
    """Boundary `n` is at `origin + n * step`. In subclasses that is approximate, but boundaries never decrease."""

    origin: int
    step: int

    def get_time(self, number: int) -> int:
        return self.origin + number * self.step

    def get_number(self, time: int) -> int:
        """Return the number of the last boundary at or before `time`."""
        return (time - self.origin) // self.step

    def get_times(self, numbers: IntArray) -> IntArray:
        return numbers * self.step + self.origin

    def get_numbers(self, times: IntArray) -> IntArray:
        return (times - self.origin if self.origin else times) // self.step


@dataclass(frozen=True)
class _IrregularBoundaries(Boundaries):
    """Derives the other lookups from `_compute_time`, which is called once per boundary and not per record."""

    zone: ZoneInfo

    def _compute_time(self, number: int) -> int:
        raise NotImplementedError

    def get_time(self, number: int) -> int:
        return _get_cached_time(self, number)

    def get_number(self, time: int) -> int:
        return _search_number(self, time)

    def get_times(self, numbers: IntArray) -> IntArray:
        distinct = _list_covering_values(numbers)
        return to_int_array(list(map(self.get_time, distinct.tolist())))[np.searchsorted(distinct, numbers)]

    def get_numbers(self, times: IntArray) -> IntArray:
        candidates = {
            number
            for start in (_list_covering_values(times // self.step) * self.step).tolist()
            for number in range(self.get_number(start), self.get_number(start + self.step) + 1)
        }
        numbers = to_int_array(sorted(candidates))
        return numbers[np.searchsorted(self.get_times(numbers), times, "right") - 1]


class ElapsedTimeBoundaries(_IrregularBoundaries):
    """For a `step` that divides an hour: both passes through a repeated hour have boundaries.

    `origin` is aligned to `get_reference_offset(zone)`. Under another UTC offset, a boundary moves by less than `step`.
    """

    def _compute_time(self, number: int) -> int:
        time = self.origin + number * self.step
        return time + (get_reference_offset(self.zone) - get_utc_offset(self.zone, time)) % self.step


class WallClockBoundaries(_IrregularBoundaries):
    """`origin + n * step` is a local time."""

    def _compute_time(self, number: int) -> int:
        return _find_first_instant(self.zone, self.origin + number * self.step)


@dataclass(frozen=True)
class MonthBoundaries(_IrregularBoundaries):
    """Boundary `n` is `origin` after the local start of a month. `step` is a multiple of `MEAN_MONTH_MS`."""

    first_month: int  # The month of boundary 0, counted from January 1970.

    def _compute_time(self, number: int) -> int:
        cycle, month = divmod(self.first_month + number * self.step // MEAN_MONTH_MS, 4800)
        days = cycle * 146_097 + (date(1970 + month // 12, month % 12 + 1, 1) - date(1970, 1, 1)).days
        return _find_first_instant(self.zone, days * DAY_MS + self.origin)


@dataclass(frozen=True)
class CumulativeStarts(Boundaries):
    """Boundary `n` is the last of `cycles` at or before boundary `n` of `steps`, which include all of `cycles`."""

    cycles: Boundaries
    steps: Boundaries

    def get_time(self, number: int) -> int:
        return self.cycles.get_time(self.cycles.get_number(self.steps.get_time(number)))

    def get_number(self, time: int) -> int:
        return self.steps.get_number(self.cycles.get_time(self.cycles.get_number(time) + 1) - 1)

    def get_times(self, numbers: IntArray) -> IntArray:
        return self.cycles.get_times(self.cycles.get_numbers(self.steps.get_times(numbers)))

    def get_numbers(self, times: IntArray) -> IntArray:
        return self.steps.get_numbers(self.cycles.get_times(self.cycles.get_numbers(times) + 1) - 1)


def get_reference_offset(zone: ZoneInfo) -> int:
    """Return the standard UTC offset of `zone` in January 2000. Stored window numbers depend on it."""
    time = datetime(2000, 1, 1, tzinfo=zone)
    return ((time.utcoffset() or timedelta()) - (time.dst() or timedelta())) // timedelta(milliseconds=1)


def has_constant_alignment(zone: ZoneInfo, step: int) -> bool:
    """Return whether all UTC offsets of `zone` since 1900 are equal modulo `step`."""
    times = range(-70 * 12 * MEAN_MONTH_MS, 130 * 12 * MEAN_MONTH_MS, MEAN_MONTH_MS)
    return len({get_utc_offset(zone, time) % step for time in times}) == 1


def _find_first_instant(zone: ZoneInfo, local_time: int) -> int:
    """Return the first instant at which the clock of `zone` shows `local_time` or, if it skips that, a later time."""
    offsets = [get_utc_offset(zone, local_time + shift) for shift in (-DAY_MS, DAY_MS)]
    earliest, latest = local_time - max(offsets), local_time - min(offsets)
    if earliest + get_utc_offset(zone, earliest) == local_time:
        return earliest
    return earliest + bisect_left(range(earliest, latest), local_time, key=lambda t: t + get_utc_offset(zone, t))


@lru_cache(maxsize=1 << 16)
def _get_cached_time(boundaries: _IrregularBoundaries, number: int) -> int:
    return boundaries._compute_time(number)


@lru_cache(maxsize=1 << 16)
def _search_number(boundaries: _IrregularBoundaries, time: int) -> int:
    estimate, radius = (time - boundaries.get_time(0)) // boundaries.step, 1
    while not boundaries.get_time(estimate - radius) <= time < boundaries.get_time(estimate + radius):
        radius *= 2
    numbers = range(estimate - radius, estimate + radius)
    return numbers[bisect_left(numbers, time + 1, key=boundaries.get_time) - 1]


def _list_covering_values(values: IntArray) -> IntArray:
    """Return a sorted array without duplicates that includes `values`. A narrow range needs no sort."""
    if len(values) and int(values.max()) - int(values.min()) < len(values) // 64:
        return np.arange(values.min(), values.max() + 1)
    return np.unique(values)
