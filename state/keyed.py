"""Keyed Python state that spills to disk, with incremental snapshots.

A snapshot is a log of segments of (key, key state) entries. A later entry replaces an earlier one, and None deletes it.
A key's state is in memory or on disk, never both, and is logged before it is spilled. So a snapshot reads nothing from
disk, and memory use does not grow with the number of spilled keys.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, chain, compress, filterfalse, islice
from typing import Any, NamedTuple

from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment
from tidegate.state.size_estimation import SizeEstimator
from tidegate.state.spill_stores import Entries, SpilledKeyStore

_BYTES_PER_TRACKED_KEY = 48  # Bytes of memory per tracked dirty key.
_MAX_RESIDENT_KEYS = 8192


class _DeltaLevel(NamedTuple):
    """A recent level of the log. None of its keys is spilled, so it can be merged with a newer level."""

    keys: list[Any]
    segments: list[Segment]


class _Compaction(NamedTuple):
    """An incremental rewrite of the spilled entries. On completion, the first `segment_count` segments are dropped."""

    remaining_entries: Iterator[Entries]
    segment_count: int
    row_count: int


class KeyedState[KeyState]:
    """One picklable value per key, which holds all of the step's state for that key, including timers.

    Access a key in `state_by_key` only inside `pin_keys`. Delete a key whose state has become empty.
    """

    def __init__(self, memory_manager: MemoryManager, label: str = "cells") -> None:
        self.state_by_key: dict[Any, KeyState] = {}  # The in-memory entries, in the order of creation or loading.
        self._memory_manager, self._label = memory_manager, label
        self._size_estimator = SizeEstimator()
        self._spilled_store: SpilledKeyStore | None = None
        self._pinned_keys: list[Collection[Any]] = []
        self._resident_key_count = 1  # This many keys are never spilled, regardless of size.
        self._load_count = self._peak_key_count = self._growth_alert_count = 0
        self._dirty_keys: set[Any] = set()  # Keys modified since they were last logged.
        self._base_segments: list[Segment] = []  # The base level of the log. Its keys are not tracked.
        self._base_row_count = 0
        self._delta_levels: list[_DeltaLevel] = []  # Oldest first. Each is more than twice as large as the next.
        self._compaction: _Compaction | None = None
        memory_manager.register_spillable(self)

    @contextmanager
    def pin_keys(self, keys: Collection[Any]) -> Iterator[None]:
        """Load `keys` into `state_by_key`, mark them dirty and prevent spilling. Pass at most `max_pinned_keys`."""
        self._dirty_keys.update(keys)
        if self._spilled_store:
            self._record_loads(self._load_keys(keys))
        self._pinned_keys.append(keys)
        yield
        self._pinned_keys.pop()
        self._check_memory_budget(len(keys))

    @property
    def max_pinned_keys(self) -> int:
        return max(
            self._resident_key_count, self._memory_manager.read_budget_bytes // self._size_estimator.bytes_per_key
        )

    def iter_entries(self) -> Iterator[tuple[Any, KeyState]]:
        """Yield every (key, key state) pair, read-only. State that the caller builds may spill during iteration."""
        if self._spilled_store:
            self._spill_keys(list(self.state_by_key))
        chunks = (
            self._spilled_store.scan_entries(self._keys_per_segment)
            if self._spilled_store
            else batched(list(self.state_by_key.items()), 4096, strict=False)
        )
        for chunk in chunks:
            yield from chunk
            self._memory_manager.spill_if_over_budget()

    def clear_entries(self) -> None:
        """Remove every entry, and the snapshot log. No entry may be spilled or pinned."""
        self.state_by_key.clear()
        self._dirty_keys, self._delta_levels, self._compaction = set(), [], None
        self._base_segments, self._base_row_count = [], 0

    # Spilling.

    @property
    def spillable_bytes(self) -> int:
        tracked_key_count = len(self._dirty_keys) + sum(len(level.keys) for level in self._delta_levels)
        return (
            max(0, len(self.state_by_key) - self._resident_key_count) * self._size_estimator.bytes_per_key
            + tracked_key_count * _BYTES_PER_TRACKED_KEY
        )

    def spill_to_disk(self, byte_count: int) -> None:
        key_count = min(
            byte_count // self._size_estimator.bytes_per_key + 1,
            max(0, len(self.state_by_key) - self._resident_key_count),
        )
        pinned_keys = set[Any]().union(*self._pinned_keys)
        keys = list(islice(filterfalse(pinned_keys.__contains__, self.state_by_key), key_count))
        deleted = self._dirty_keys.difference(self.state_by_key) - pinned_keys
        self._compact_log(self._spill_keys(keys, deleted))

    def _spill_keys(self, keys: list[Any], deleted: Iterable[Any] = ()) -> int:
        """Spill `keys`, and return the number of rows that this adds to the base level."""
        initial_row_count, changed_keys = self._base_row_count, [*deleted, *filter(self._dirty_keys.__contains__, keys)]
        for level in [*self._delta_levels, _DeltaLevel(changed_keys, self._build_segments(changed_keys))]:
            self._base_segments += level.segments
            self._base_row_count += len(level.keys)
        self._delta_levels, self._dirty_keys = [], self._dirty_keys.difference(changed_keys)
        for chunk in batched(keys, self.max_pinned_keys, strict=False):
            self._spilled_store = (
                SpilledKeyStore(self._memory_manager.create_spill_file())
                if self._spilled_store is None
                else self._spilled_store
            )
            self._spilled_store.put_entries([(key, self.state_by_key.pop(key)) for key in chunk])
        return self._base_row_count - initial_row_count

    def _load_keys(self, keys: Iterable[Any]) -> int:
        assert self._spilled_store is not None
        loaded = dict(self._spilled_store.pop_entries(filterfalse(self.state_by_key.__contains__, keys)))
        self.state_by_key.update(loaded)
        # Hash collisions. A compaction would no longer find them on disk.
        self._dirty_keys.update(loaded.keys() - keys)
        return len(loaded)

    def _record_loads(self, count: int) -> None:
        """Detect thrashing: keep a few large entries resident if each record would load and spill one."""
        self._load_count += count
        # With the current count, a firing that loads and deletes each key once would eventually look like thrashing.
        self._peak_key_count = max(self._peak_key_count, len(self))
        if self._load_count > 2 * self._peak_key_count:
            self._load_count = self._peak_key_count = 0
            if (
                len(self) <= _MAX_RESIDENT_KEYS
                and self._size_estimator.bytes_per_key > self._memory_manager.read_budget_bytes // 1024
            ):
                self._resident_key_count = len(self)

    def __len__(self) -> int:
        return len(self.state_by_key) + len(self._spilled_store or ())

    def _check_memory_budget(self, key_count: int) -> None:
        memory_manager = self._memory_manager
        if self._size_estimator.is_sample_due(key_count):
            self._size_estimator.sample_state(
                self.state_by_key,
                max((memory_manager.budget - memory_manager.used_bytes) // 2, memory_manager.read_budget_bytes // 2),
            )
        memory_manager.check_resident_memory()
        if self._growth_alert_count < memory_manager.growth_alert_count or (
            self._size_estimator.is_skewed and self.spillable_bytes > memory_manager.budget and not self._pinned_keys
        ):
            self._growth_alert_count = memory_manager.growth_alert_count
            self._size_estimator.measure_skew(self.state_by_key)
        memory_manager.spill_if_over_budget()

    # The snapshot log.

    def snapshot_state(self) -> list[Segment]:
        if self._spilled_store:
            self._compact_log(len(self._dirty_keys))
        if self._dirty_keys:
            keys, self._dirty_keys = self._dirty_keys, set()
            while self._delta_levels and len(self._delta_levels[-1].keys) <= 2 * len(keys):
                keys.update(self._delta_levels.pop().keys)
            if self._delta_levels or self._spilled_store or self._base_row_count > 2 * len(keys):
                self._delta_levels.append(_DeltaLevel(key_list := list(keys), self._build_segments(key_list)))
            else:
                self._base_segments, self._base_row_count, self._compaction = (
                    self._build_segments(self.state_by_key),
                    len(self.state_by_key),
                    None,
                )
        return [*self._base_segments, *chain.from_iterable(level.segments for level in self._delta_levels)]

    def _compact_log(self, added_row_count: int) -> None:
        """Bound the log to a small multiple of the state size, at a cost proportional to `added_row_count`."""
        if added_row_count and not self._compaction and self._base_row_count > 2 * len(self):
            self._dirty_keys.update(self.state_by_key)
            remaining_entries = (
                self._spilled_store.scan_entries(self._keys_per_segment) if self._spilled_store else iter(())
            )
            self._compaction = _Compaction(remaining_entries, len(self._base_segments), self._base_row_count)
        target_row_count = self._base_row_count + 2 * added_row_count
        while self._compaction and self._base_row_count < target_row_count:
            if entries := next(self._compaction.remaining_entries, None):
                self._base_segments.append(self._build_segment(*zip(*entries)))
                self._base_row_count += len(entries)
            else:
                del self._base_segments[: self._compaction.segment_count]
                self._base_row_count, self._compaction = self._base_row_count - self._compaction.row_count, None

    @property
    def _keys_per_segment(self) -> int:
        return self._memory_manager.read_budget_bytes // 8 // self._size_estimator.bytes_per_key + 1

    def _build_segments(self, keys: Iterable[Any]) -> list[Segment]:
        return [
            self._build_segment(chunk, map(self.state_by_key.get, chunk))
            for chunk in batched(keys, self._keys_per_segment, strict=False)
        ]

    def _build_segment(self, keys: tuple[Any, ...], key_states: Iterable[Any]) -> Segment:
        return self._memory_manager.create_value_segment(self._label, (keys, list(key_states)))

    def restore_state(self, restored_state: RestoredState, predicate: Callable[[KeyState], bool] | None = None) -> bool:
        """Restore the log, and return whether any entry matches `predicate`.

        False lets the caller skip a scan with `iter_entries`, which does random disk reads.
        """
        has_match = False
        for segment in restored_state.iter_segments(self._label):
            keys, key_states = segment.load_value()
            if predicate and not has_match:
                has_match = any(key_state is not None and predicate(key_state) for key_state in key_states)
            if restored_state.rescaled:
                ownership_mask = restored_state.get_ownership_mask(list(keys)).tolist()
                keys, key_states = list(compress(keys, ownership_mask)), compress(key_states, ownership_mask)
                self._dirty_keys.update(keys)
            else:
                self._base_segments.append(segment)
                self._base_row_count += len(keys)
            if self._spilled_store:
                self._load_keys(keys)
            for key, key_state in zip(keys, key_states):
                if key_state is None:
                    self.state_by_key.pop(key, None)
                else:
                    self.state_by_key[key] = key_state
            self._check_memory_budget(len(keys))
        return has_match
