"""The timer priority queue. Timers are stored in keyed state, so this index is rebuilt on restore."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Literal

from tidegate.runtime.durations import MAX_TIME
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.spill_stores import SpilledPriorityQueue

EVENT, PROCESSING = 0, 1  # The time domains, as stored in keyed state.
TIME_DOMAINS = ("event", "processing")
NEVER = MAX_TIME + 1

type TimeDomain = Literal["event", "processing"]
type TimerEntry = tuple[Any, Any]  # (key, tag). The tag distinguishes a key's timers that have the same time.

_ENTRY_BYTES, _TIME_BYTES = 160, 320


class TimerQueue:
    """Entries ordered by time, then by insertion. Many entries share a time, so the heap stores only distinct times.

    A spilled entry cannot be discarded or deduplicated. A caller that relies on either must validate each popped entry
    against the key's state.

    >>> queue = TimerQueue(MemoryManager())
    >>> for time, key in (5, "a"), (3, "b"), (5, "c"), (5, "a"):
    ...     queue.add_timer(time, (key, None))
    >>> queue.discard_timer(3, ("b", None))
    >>> queue.pop_earliest(), queue.pop_earliest(), queue.earliest_time == NEVER
    ((3, []), (5, [('a', None), ('c', None)]), True)
    """

    __slots__ = ("_entries", "_entry_count", "_memory", "_requeued", "_sort_keys", "_spilled", "earliest_time")
    earliest_time: int

    def __init__(self, memory: MemoryManager) -> None:
        self._memory = memory
        self._spilled: SpilledPriorityQueue | None = None
        self._requeued: tuple[int, list[TimerEntry]] | None = None  # A sort key and its entries.
        self._clear_memory()
        memory.register_spillable(self)

    def _clear_memory(self) -> None:
        # A sort key is 2 * time for high-priority entries, and 2 * time + 1 for the others.
        self._sort_keys: list[int] = []
        self._entries: dict[int, dict[TimerEntry, None]] = {}
        self._entry_count = 0
        self._update_earliest_time()

    def add_timer(self, time: int, entry: TimerEntry, high_priority: bool = False) -> None:
        if (entries := self._entries.get(sort_key := 2 * time + (not high_priority))) is None:
            self._entries[sort_key] = {entry: None}
            self._entry_count += 1
            heappush(self._sort_keys, sort_key)
            if time < self.earliest_time:
                self.earliest_time = time
        elif entry not in entries:
            entries[entry] = None
            self._entry_count += 1

    def discard_timer(self, time: int, entry: TimerEntry) -> None:
        if entry not in (entries := self._entries.get(sort_key := 2 * time + 1, {})):
            return
        del entries[entry]
        self._entry_count -= 1
        if not entries:
            del self._entries[sort_key]
            if len(self._sort_keys) > 2 * len(self._entries) + 64:  # Bound the number of deleted sort keys in the heap.
                self._sort_keys = list(self._entries)
                heapify(self._sort_keys)
                self._update_earliest_time()

    def pop_earliest(self) -> tuple[int, list[TimerEntry]]:
        """Remove and return some or all of the entries at `earliest_time`."""
        if self._requeued and self._requeued[0] >> 1 == self.earliest_time:
            (sort_key, entries), self._requeued = self._requeued, None
        elif self._spilled and (not self._sort_keys or self._spilled.min_sort_key <= self._sort_keys[0]):
            sort_key, entries = self._spilled.pop_items()
        else:
            entries = list(self._entries.pop(sort_key := heappop(self._sort_keys), ()))
            self._entry_count -= len(entries)
        self._update_earliest_time()
        return sort_key >> 1, entries

    def requeue_entries(self, time: int, entries: list[TimerEntry]) -> None:
        """Undo `pop_earliest` for `entries`. They precede the other entries at `time`, and cannot be discarded."""
        if self._requeued:
            for entry in self._requeued[1]:
                self.add_timer(self._requeued[0] >> 1, entry)
        self._requeued = (2 * time, entries)
        self._update_earliest_time()

    def pop_all(self) -> Iterator[tuple[int, list[TimerEntry]]]:
        """Clear the queue immediately, and return an iterator over its former entries."""
        old = TimerQueue(self._memory)
        old._sort_keys = self._sort_keys
        old._entries = self._entries
        old._entry_count = self._entry_count
        old._spilled = self._spilled
        old._requeued = self._requeued
        old._update_earliest_time()
        self._spilled = self._requeued = None
        self._clear_memory()
        return iter(lambda: old.pop_earliest() if old.earliest_time < NEVER else None, None)

    def list_entries(self) -> list[tuple[int, TimerEntry]] | None:
        """Return each time and entry in firing order, or None if some have spilled."""
        if self._spilled:
            return None
        return [(sort_key >> 1, entry) for sort_key in sorted(self._entries) for entry in self._entries[sort_key]]

    def clear_entries(self) -> None:
        self._spilled = None
        self._clear_memory()

    def _update_earliest_time(self) -> None:
        """Update `earliest_time`, a lower bound on all timers. It may be the time of a deleted timer."""
        sort_key = self._sort_keys[0] if self._sort_keys else 2 * NEVER
        if self._requeued:
            sort_key = min(sort_key, self._requeued[0])
        self.earliest_time = (min(sort_key, self._spilled.min_sort_key) if self._spilled else sort_key) >> 1

    @property
    def spillable_bytes(self) -> int:
        return self._entry_count * _ENTRY_BYTES + len(self._entries) * _TIME_BYTES

    def spill_to_disk(self, size: int) -> None:
        self._spilled = (
            SpilledPriorityQueue(self._memory.create_spill_file()) if self._spilled is None else self._spilled
        )
        self._spilled.put_items((sort_key, self._entries[sort_key]) for sort_key in sorted(self._entries))
        self._clear_memory()
