"""Limits the size of batches in bytes, because a row limit alone does not bound the memory of large records."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import polars as pl

from tidegate.state.memory_manager import MemoryManager
from tidegate.state.size_estimation import estimate_size

_MAX_GROWTH_FACTOR = 8
_ROW_OVERHEAD_BYTES = 64  # A buffered row's key, timestamp, watermark and string views.


class BatchSizer:
    """Derives `row_limit` from the size of recent records, so that sizes are estimated about once per batch."""

    def __init__(self, memory: MemoryManager, max_row_limit: int) -> None:
        self.row_limit = 1
        self.max_bytes, self._max_row_limit = memory.batch_budget_bytes, max_row_limit

    def measure_records(self, records: Sequence[Any] | pl.DataFrame) -> int:
        """Adapt `row_limit` to the size of `records`, and return that size in bytes."""
        byte_count = estimate_size(records)
        if len(records):
            growth_limit = max(self.row_limit, len(records) * _MAX_GROWTH_FACTOR)
            fitting_count = len(records) * self.max_bytes // max(1, byte_count)
            self.row_limit = max(1, min(fitting_count, growth_limit, self._max_row_limit))
        return byte_count

    def take_batch(self, records: Iterator[Any]) -> list[Any]:
        """Return the next batch of `records`. It is shorter than `row_limit` only if `records` is exhausted."""
        buffer = list(islice(records, self.row_limit))
        while len(buffer) >= self.row_limit and not self.is_buffer_full(buffer):
            buffer += islice(records, self.row_limit - len(buffer))
        return buffer

    def is_buffer_full(self, records: Sequence[Any]) -> bool:
        """Return whether the buffered `records` must be emitted. Call it when their count reaches `row_limit`."""
        self.measure_records(records)
        return len(records) >= self.row_limit


class BufferSize:
    """The size of the input that an operator buffers for its next micro-batch."""

    def __init__(self, memory: MemoryManager) -> None:
        self._max_bytes = 2 * memory.batch_budget_bytes
        self._row_count = self._byte_count = 0

    def add_records(self, records: Any) -> None:
        if len(records):
            self._row_count += len(records)
            self._byte_count += estimate_size(records) + len(records) * _ROW_OVERHEAD_BYTES

    def is_full(self, max_row_count: float = math.inf) -> bool:
        return self._row_count >= max_row_count or self._byte_count >= self._max_bytes

    def reset_counts(self) -> None:
        self._row_count = self._byte_count = 0
