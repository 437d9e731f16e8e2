"""The records in a reorder buffer: a priority queue of batches, which spills within the worker's memory budget."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count

import numpy as np

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.rows import list_field_names
from tidegate.runtime.wire.batch_codec import decode_batch, encode_batch
from tidegate.state import pickling
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment
from tidegate.state.size_estimation import estimate_size

_LABEL = "held"


@dataclass(order=True)
class _Entry:
    min_sort_key: tuple[int, int]  # The lowest (watermark, sequence number) of its records.
    arrival_index: int
    size_bytes: int = field(compare=False)
    content: Batch | Callable[[], bytes] = field(compare=False)  # A function if it is spilled.
    fields: list[str] | None = field(compare=False)
    segment: Segment | None = field(default=None, compare=False)


class BufferedRecords:
    """Orders records by `record_watermarks`, then by sequence number, then by arrival."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory = memory
        self._heap: list[_Entry] = []
        self._arrival_indices = count()
        self.spillable_bytes = 0
        memory.register_spillable(self)

    def add_batch(self, batch: Batch) -> None:
        self._push_entry(batch.drop_watermark_updates(), next(self._arrival_indices))
        self._memory.spill_if_over_budget()

    def pop_due_batches(self, watermark: int) -> tuple[list[Batch], int | None]:
        """Remove the first records below `watermark` that fit the read budget, and return them in arrival order.

        Also return the watermark of the next record that is due, or None if no other is.
        """
        entries, size_bytes = list[_Entry](), 0
        limit = MAX_TIME if watermark == MAX_TIME else watermark - 1, MAX_TIME
        next_watermark = None
        while self._heap and self._heap[0].min_sort_key <= limit:
            if size_bytes >= self._memory.read_budget_bytes:
                next_watermark, _ = limit = self._heap[0].min_sort_key
                break
            entries.append(heappop(self._heap))
            size_bytes += entries[-1].size_bytes
        due_batches = []
        for entry in sorted(entries, key=lambda entry: entry.arrival_index):
            if isinstance(batch := entry.content, Batch):
                self.spillable_bytes -= entry.size_bytes
            else:
                batch = decode_batch(pickling.deserialize_value(batch()))
            watermarks, sequence_numbers = _get_sort_keys(batch)
            is_due = (watermarks < limit[0]) | ((watermarks == limit[0]) & (sequence_numbers <= limit[1]))
            due_batches.append(batch.filter_rows(is_due))
            if not is_due.all():
                self._push_entry(batch.filter_rows(~is_due), entry.arrival_index)
        return due_batches, next_watermark

    def _push_entry(self, batch: Batch, arrival_index: int) -> None:
        if len(batch):
            watermarks, sequence_numbers = _get_sort_keys(batch)
            min_sort_key = (watermark := int(watermarks.min())), int(sequence_numbers[watermarks == watermark].min())
            size_bytes = estimate_size(batch.records, batch.keys) + 3 * watermarks.nbytes
            heappush(
                self._heap, _Entry(min_sort_key, arrival_index, size_bytes, batch, list_field_names(batch.records))
            )
            self.spillable_bytes += size_bytes

    def spill_to_disk(self, byte_count: int) -> None:
        for entry in self._heap:
            if isinstance(entry.content, Batch):
                entry.content = self._memory.blob_store.put_blob(_serialize_batch(entry.content))
                if not (entry.segment and entry.segment.blob_handle):
                    entry.segment = Segment(_LABEL, entry.content, input_fields=entry.fields)
        self.spillable_bytes = 0

    def snapshot_state(self) -> list[Segment]:
        for entry in self._heap:
            if not entry.segment and isinstance(entry.content, Batch):
                segment = self._memory.create_segment(_LABEL, _serialize_batch(entry.content))
                entry.segment = replace(segment, input_fields=entry.fields)
        return [entry.segment for entry in sorted(self._heap, key=lambda entry: entry.arrival_index) if entry.segment]

    def restore_state(self, restored_state: RestoredState) -> None:
        for segment in restored_state.iter_segments(_LABEL):
            batch = decode_batch(segment.load_value())
            self.add_batch(
                batch.filter_rows(restored_state.get_ownership_mask(batch.keys)) if restored_state.rescaled else batch
            )


def _get_sort_keys(batch: Batch) -> tuple[IntArray, IntArray]:
    watermarks = batch.record_watermarks
    assert watermarks is not None
    return watermarks, np.zeros_like(watermarks) if batch.sequence_numbers is None else batch.sequence_numbers


def _serialize_batch(batch: Batch) -> bytes:
    return pickling.serialize_value(encode_batch(batch))
