"""A worker's memory budget for state. All state registers here, and the largest spills first when it is exceeded."""

import time
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from tidegate.state.process_memory import read_resident_bytes
from tidegate.state.segments import Segment
from tidegate.state.spill_file import SpilledBlobStore, SpillFile
from tidegate.state.stored_values import serialize_state

_MIN_READ_BUDGET_BYTES = 4 << 20
_MAX_BATCH_BYTES = 32 << 20
_WORKING_MEMORY_BYTES = 32 << 20
_MIN_UNEXPLAINED_GROWTH_BYTES = 16 << 20
_MEASUREMENT_INTERVAL_SECONDS = 0.01


class Spillable(Protocol):
    @property
    def spillable_bytes(self) -> int:
        """The estimated number of bytes that spilling could free."""

    def spill_to_disk(self, byte_count: int) -> None:
        """Spill about `byte_count` bytes or more. May be called while the owning operator is suspended at a `yield`."""


class MemoryManager:
    def __init__(self, budget: int = 1 << 62) -> None:
        self.budget = self._total_budget = budget
        # Bytes to load from disk at a time.
        self.read_budget_bytes = min(max(budget // 8, _MIN_READ_BUDGET_BYTES), 1 << 28)
        # Bytes per batch of a source or a step. The batches queued on two inputs then fit half of the budget.
        self.batch_budget_bytes = min(max(budget // 32, _MIN_READ_BUDGET_BYTES // 2), _MAX_BATCH_BYTES)
        self.growth_alert_count = 0  # Increases when the process grows by more than the size estimates explain.
        self._initial_resident_bytes = self._last_alert_resident_bytes = read_resident_bytes()
        self._next_measurement_time = 0.0
        self._spillables: list[Spillable] = []
        self._spill_files: list[SpillFile] = []

    @property
    def used_bytes(self) -> int:
        return sum(spillable.spillable_bytes for spillable in self._spillables)

    @property
    def has_spilled(self) -> bool:
        return bool(self._spill_files)

    def register_spillable(self, spillable: Spillable) -> None:
        self._spillables.append(spillable)

    def reserve_working_memory(self) -> None:
        """Leave room for the native code and the temporary arrays of relational steps. Repeated calls add nothing."""
        self.budget = self._total_budget - min(self._total_budget // 2, _WORKING_MEMORY_BYTES)

    def check_resident_memory(self) -> None:
        """Update `growth_alert_count`."""
        if (now := time.monotonic()) < self._next_measurement_time:
            return
        self._next_measurement_time, resident_bytes = now + _MEASUREMENT_INTERVAL_SECONDS, read_resident_bytes()
        self._last_alert_resident_bytes = min(self._last_alert_resident_bytes, resident_bytes)
        has_grown = resident_bytes - self._last_alert_resident_bytes > max(
            self.budget // 8, _MIN_UNEXPLAINED_GROWTH_BYTES, resident_bytes // 16
        )
        if has_grown and resident_bytes - self._initial_resident_bytes > self.budget // 2 + self.used_bytes:
            self._last_alert_resident_bytes = resident_bytes
            self.growth_alert_count += 1

    def spill_if_over_budget(self) -> None:
        """Call after state has grown. Spills down to 75% of the budget, so that spills are infrequent."""
        if self.used_bytes > self.budget:
            for spillable in sorted(self._spillables, key=lambda spillable: -spillable.spillable_bytes):
                if spillable.spillable_bytes and (excess_bytes := self.used_bytes - self.budget * 3 // 4) > 0:
                    spillable.spill_to_disk(excess_bytes)

    def create_spill_file(self, *, readahead: bool = False) -> SpillFile:
        self._spill_files.append(SpillFile(readahead=readahead))
        return self._spill_files[-1]

    @cached_property
    def blob_store(self) -> SpilledBlobStore:
        return SpilledBlobStore(self.create_spill_file(readahead=True))

    def create_segment(self, label: str, content: bytes) -> Segment:
        """Return a segment for `content`, spilled until it is checkpointed unless a copy of the state fits `budget`."""
        should_spill = self.has_spilled or 2 * self.used_bytes > self.budget
        return Segment(label, self.blob_store.put_blob(content) if should_spill else lambda: content)

    def create_value_segment(self, label: str, value: object) -> Segment:
        content, classes = serialize_state(value)
        return replace(self.create_segment(label, content), classes=classes)

    def close(self) -> None:
        for file in self._spill_files:
            file.close()
