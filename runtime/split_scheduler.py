"""Chooses which split a source subtask reads next, at a cost that is logarithmic in the number of splits."""

import heapq
import math
from collections import OrderedDict
from itertools import count

from tidegate.runtime.splits import SplitState

_FIRST_POLL_FRACTION = 0.1  # Of the maximum interval, which is reached after one second without records.
_MAX_POLL_INTERVAL_MS = 20
# Poll times are multiples of this, so that splits share a wake-up, and the worker does not spin until the next whole
# millisecond of processing time.
_POLL_QUANTUM_MS = 2
_POLL_INTERVAL_MS_PER_SPLIT = 0.1  # Extends the maximum, so that polling thousands of splits does not saturate a core.
_READS_PER_FAIR_READ = 16
_FAIR_READ_AFTER_SECONDS = 1


class SplitScheduler:
    """A split is readable until a read returns nothing. It is then polled at intervals, whatever its watermark.

    Readable splits are ordered by watermark, so that windows close and a backfill's state stays bounded. Splits with
    equal watermarks keep their initial order if the source is bounded, and otherwise alternate.
    """

    def __init__(self, *, is_bounded: bool) -> None:
        self._is_bounded = is_bounded
        self._sequence_numbers = count()
        self._initial_order: dict[str, int] = {}
        self._readable = OrderedDict[str, SplitState]()  # Least recently read first.
        # (watermark, order, name). An entry's watermark may be stale, but is never higher than that of its split.
        self._watermark_heap: list[tuple[int, int, str]] = []
        self._names_in_heap: set[str] = set()
        self._poll_heap: list[tuple[float, int, SplitState]] = []  # (poll time in milliseconds, order, split).
        self._reads_until_fair_read = _READS_PER_FAIR_READ

    def __len__(self) -> int:
        return len(self._readable) + len(self._poll_heap)

    @property
    def next_poll_time_ms(self) -> float:
        return self._poll_heap[0][0] if self._poll_heap else math.inf

    def add_readable_split(self, split: SplitState) -> None:
        self._readable[split.name] = split
        if split.name not in self._names_in_heap:
            self._names_in_heap.add(split.name)
            heapq.heappush(self._watermark_heap, self._build_heap_entry(split))

    def reschedule_split(self, split: SplitState, *, has_records: bool) -> None:
        """Call after each read of `split`."""
        self._readable.pop(split.name, None)
        if has_records:
            self.add_readable_split(split)
            if self._watermark_heap[0][2] == split.name:
                heapq.heapreplace(self._watermark_heap, self._build_heap_entry(split))
        elif not split.ended:
            max_interval = max(_MAX_POLL_INTERVAL_MS, len(self._poll_heap) * _POLL_INTERVAL_MS_PER_SPLIT)
            interval = max_interval * min(1, _FIRST_POLL_FRACTION + split.caught_up_seconds)
            poll_time_ms = round((split.last_read_at * 1000 + interval) / _POLL_QUANTUM_MS) * _POLL_QUANTUM_MS
            heapq.heappush(self._poll_heap, (poll_time_ms, next(self._sequence_numbers), split))

    def pop_split_to_poll(self) -> SplitState:
        """Remove and return the split that is due at `next_poll_time_ms`."""
        return heapq.heappop(self._poll_heap)[2]

    def find_lowest_watermark_split(self) -> SplitState | None:
        while self._watermark_heap:
            watermark, _, name = self._watermark_heap[0]
            if (split := self._readable.get(name)) is None:
                self._names_in_heap.remove(heapq.heappop(self._watermark_heap)[2])
            elif split.watermark != watermark:
                heapq.heapreplace(self._watermark_heap, self._build_heap_entry(split))
            else:
                return split
        return None

    def find_starved_split(self, now: float) -> SplitState | None:
        """Return the least recently read split at a limited rate, because an unbounded split may never catch up."""
        self._reads_until_fair_read -= 1
        if self._is_bounded or self._reads_until_fair_read > 0 or not self._readable:
            return None
        if now - (split := next(iter(self._readable.values()))).last_read_at < _FAIR_READ_AFTER_SECONDS:
            return None
        self._reads_until_fair_read = _READS_PER_FAIR_READ
        return split

    def _build_heap_entry(self, split: SplitState) -> tuple[int, int, str]:
        order = next(self._sequence_numbers)
        if self._is_bounded:
            order = self._initial_order.setdefault(split.name, order)
        return split.watermark, order, split.name
