"""Window assigners map a record to its windows. The general and the columnar operators both use them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from tidegate.runtime.batch import IntArray
from tidegate.runtime.durations import (
    DAY_MS,
    HOUR_MS,
    MAX_TIME,
    MIN_TIME,
    Duration,
    format_duration,
    parse_duration_ms,
    parse_month_count,
)
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import get_function_name
from tidegate.runtime.process.timers import TimeDomain
from tidegate.runtime.windows.boundaries import (
    MEAN_MONTH_MS,
    Boundaries,
    CumulativeStarts,
    ElapsedTimeBoundaries,
    MonthBoundaries,
    WallClockBoundaries,
    get_reference_offset,
    has_constant_alignment,
)
from tidegate.runtime.zones import find_time_zone

_FIRST_MONDAY_MS = 4 * DAY_MS
_ALIGNMENT_SAMPLE_COUNT = 13  # Consecutive windows, which include every length of a month.


class Window(NamedTuple):
    """The half-open interval [`start`, `end`), in epoch milliseconds."""

    start: int
    end: int

    @property
    def last(self) -> int:
        """The window's last timestamp. The window fires at this watermark, and its results have this timestamp."""
        return self.end - 1


GLOBAL_WINDOW = Window(MIN_TIME, MAX_TIME + 1)


class WindowAssigner(ABC):
    """The base class for window assigners. With `merging`, a key's overlapping or adjacent windows are merged."""

    merging = False
    clock: TimeDomain | None = "event"  # The time domain. None for windows that no timer closes.
    tz: str | None = None

    @abstractmethod
    def assign(self, record: Any, timestamp: int) -> Iterable[Window]:
        """Return the record's windows."""

    @property
    def whole_seconds(self) -> bool:
        """Whether timestamps that are multiples of one second always give bounds that are too."""
        return False

    def __repr__(self) -> str:
        return type(self).__name__


class Sliding(WindowAssigner):
    """Windows of length `size` that start at intervals of `every`. With `tz`, they follow the local clock.

    Window number `n` starts at `offset + n * every`. Weeks ("1w") start on Monday. For calendar months ("1mo", "1q",
    "1y"), the attributes `size` and `every` hold the mean length.

    >>> Sliding("10ms", every="5ms").assign(None, 7)
    [Window(start=5, end=15), Window(start=0, end=10)]
    """

    def __init__(
        self,
        size: Duration,
        every: Duration,
        *,
        offset: Duration = "0s",
        tz: str | None = None,
        clock: TimeDomain = "event",
    ) -> None:
        size_months, every_months = parse_month_count(size), parse_month_count(every)
        self._is_monthly = bool(every_months)
        if bool(size_months) != self._is_monthly:
            raise PlanError(f"size={size!r} and every={every!r} must both be calendar months, or both fixed lengths.")
        self.size = (size_months or 0) * MEAN_MONTH_MS or parse_duration_ms(size, "A window's size", minimum=1)
        self.every = (every_months or 0) * MEAN_MONTH_MS or parse_duration_ms(every, "A window's slide", minimum=1)
        self.offset = parse_duration_ms(offset, "A window's offset", minimum=None)
        self.tz, self.clock = tz, _validate_time_domain(clock)
        if abs(self.offset) >= self.every:
            raise PlanError(f"A window's offset must be less than {self._format_length(self.every)}, not {offset!r}.")
        if isinstance(every, str) and "w" in every:
            self.offset = (self.offset + _FIRST_MONDAY_MS) % self.every
        zone = load_time_zone(tz) if tz else None
        if zone and HOUR_MS % self.every == 0:
            self.offset -= get_reference_offset(zone)
        self._starts, self._ends = (self._build_boundaries(shift, zone) for shift in (0, self.size))

    def _build_boundaries(self, shift: int, zone: ZoneInfo | None) -> Boundaries:
        """Return the boundaries that are `shift` after the windows' starts."""
        if self._is_monthly:
            return MonthBoundaries(self.offset, self.every, zone or ZoneInfo("UTC"), shift // MEAN_MONTH_MS)
        origin = self.offset + shift
        if zone is None or (HOUR_MS % self.every == 0 and has_constant_alignment(zone, self.every)):
            return Boundaries(origin, self.every)
        if HOUR_MS % self.every == 0:
            return ElapsedTimeBoundaries(origin, self.every, zone)
        if DAY_MS % self.every and self.every % DAY_MS:
            raise PlanError(
                "With tz, windows must start at an interval that divides a day or is a multiple of one, "
                f"not {format_duration(self.every)}. Remove tz to count the windows from 1970-01-01 UTC."
            )
        return WallClockBoundaries(origin, self.every, zone)

    def _format_length(self, length: int) -> str:
        return f"{length // MEAN_MONTH_MS}mo" if self._is_monthly else format_duration(length)

    def __repr__(self) -> str:
        every = "" if self.every == self.size else f", every={self._format_length(self.every)}"
        offset = f", offset={format_duration(self.offset)}" if self.offset else ""
        extras = (f", tz={self.tz}" if self.tz else "") + (", clock=processing" if self.clock != "event" else "")
        return f"{'Sliding' if every else 'Tumbling'}({self._format_length(self.size)}{every}{offset}{extras})"

    @property
    def whole_seconds(self) -> bool:
        return not (self.size % 1000 or self.every % 1000 or self.offset % 1000)

    def assign(self, record: Any, timestamp: int) -> list[Window]:
        """Return the windows newest first, which is the order of late firings."""
        return list(
            map(
                self.get_window,
                range(self.get_last_started_number(timestamp), self.get_first_open_number(timestamp - 1) - 1, -1),
            )
        )

    def get_last_started_number(self, time: int) -> int:
        """Return the number of the newest window that starts at or before `time`."""
        return self._starts.get_number(time)

    def get_first_open_number(self, watermark: int) -> int:
        """Return the number of the oldest window whose last timestamp is after `watermark`."""
        return self._ends.get_number(watermark + 1) + 1

    def get_window(self, number: int) -> Window:
        return Window(self._starts.get_time(number), self._ends.get_time(number))

    def get_number_ranges(self, timestamps: IntArray) -> tuple[IntArray, IntArray]:
        """Return the first and last window number of each timestamp. In a gap between windows, first > last."""
        last = self._starts.get_numbers(timestamps)
        return last if self.size == self.every else self._ends.get_numbers(timestamps) + 1, last

    def get_first_open_numbers(self, watermarks: IntArray) -> IntArray:
        """Vectorized `get_first_open_number`."""
        return self._ends.get_numbers(np.clip(watermarks, -(2**62), 2**62) + 1) + 1

    def get_bounds(self, numbers: IntArray) -> tuple[IntArray, IntArray]:
        """Vectorized `get_window`. Return the starts and the ends."""
        return self._starts.get_times(numbers), self._ends.get_times(numbers)


class Tumbling(Sliding):
    """Non-overlapping windows of length `size`, such as "10s", "1w" or "1mo". With `tz`, in local time."""

    def __init__(
        self, size: Duration, *, offset: Duration = "0s", tz: str | None = None, clock: TimeDomain = "event"
    ) -> None:
        super().__init__(size, size, offset=offset, tz=tz, clock=clock)


class Cumulative(Sliding):
    """Windows that share the start of a tumbling window of length `size`, and end at intervals of `every` within it.

    >>> Cumulative("15ms", every="5ms").assign(None, 22)
    [Window(start=15, end=30), Window(start=15, end=25)]
    """

    def __init__(
        self,
        size: Duration,
        every: Duration,
        *,
        offset: Duration = "0s",
        tz: str | None = None,
        clock: TimeDomain = "event",
    ) -> None:
        self._cycles = cycles = Tumbling(size, offset=offset, tz=tz, clock=clock)
        step_offset = parse_duration_ms(offset, minimum=None) % Tumbling(every).every
        self._steps = steps = Tumbling(every, offset=offset if parse_month_count(every) else f"{step_offset}ms", tz=tz)
        cycle_starts, _ = cycles.get_bounds(np.arange(_ALIGNMENT_SAMPLE_COUNT))
        if (steps.get_bounds(steps.get_number_ranges(cycle_starts)[0])[0] != cycle_starts).any():
            raise PlanError(f"Cumulative's every={every!r} must divide each window of size={size!r} into equal parts.")
        self.size, self.every, self.offset, self.tz, self.clock = cycles.size, steps.every, cycles.offset, tz, clock
        self._starts = CumulativeStarts(steps.offset, steps.every, cycles._starts, steps._starts)
        self._ends = steps._ends

    def __repr__(self) -> str:
        size, separator, options = repr(self._cycles).removeprefix("Tumbling(").removesuffix(")").partition(", ")
        return f"Cumulative({size}, every={self._steps._format_length(self.every)}{separator}{options})"


class Session(WindowAssigner):
    """Groups a key's records that are at most `gap` apart. `gap` may be a function of the record."""

    merging = True

    def __init__(self, gap: Duration | Callable[[Any], Duration], *, clock: TimeDomain = "event") -> None:
        self.gap = gap if callable(gap) else parse_duration_ms(gap, "A session's gap", minimum=1)
        self.clock = _validate_time_domain(clock)

    def __repr__(self) -> str:
        gap = get_function_name(self.gap) if callable(self.gap) else format_duration(self.gap)
        return f"Session({gap}{'' if self.clock == 'event' else ', clock=processing'})"

    @property
    def whole_seconds(self) -> bool:
        return not callable(self.gap) and self.gap % 1000 == 0

    def assign(self, record: Any, timestamp: int) -> list[Window]:
        gap = _parse_gap_ms(self.gap(record)) if callable(self.gap) else self.gap
        return [Window(timestamp, timestamp + gap)]


class Global(WindowAssigner):
    """One window for all of a key's records. It fires only if it is given a trigger."""

    clock = None

    def assign(self, record: Any, timestamp: int) -> list[Window]:
        return [GLOBAL_WINDOW]


@lru_cache(maxsize=1024)
def _parse_gap_ms(gap: Duration) -> int:
    return parse_duration_ms(gap, "A session's gap", minimum=1)


def _validate_time_domain(time_domain: TimeDomain) -> TimeDomain:
    if time_domain not in ("event", "processing"):
        raise PlanError(f'A window\'s clock must be "event" or "processing", not {time_domain!r}.')
    return time_domain


def load_time_zone(name: str) -> ZoneInfo:
    if isinstance(name, str) and (zone := find_time_zone(name)):
        return zone
    raise PlanError(f'Unknown time zone {name!r}. Pass an IANA name as a string, such as "America/New_York".')
