"""In-flight data: the batches of a keyed step that a barrier has overtaken, which its checkpoint therefore stores."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tidegate.runtime.batch import Batch, WatermarkUpdates, concat_batches, to_int_array
from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.rows import list_field_names
from tidegate.runtime.wire.batch_codec import decode_batch, encode_batch
from tidegate.state import pickling
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment, SubtaskState

WATERMARKS_LABEL = "in-flight watermarks"  # The operator's watermark, and the last one that it emitted.
_INPUT_LABEL, _OUTPUT_LABEL = "in-flight input", "in-flight output"


class _SerializedBatch(NamedTuple):
    read: Callable[[], bytes]  # Not `segment.read`, which is redirected to a checkpoint file that is later deleted.
    segment: Segment


class PendingOutput:
    """A queue of results that are not emitted yet. All batches but the first are spilled if memory is short."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory = memory
        self._batches = deque[Batch | _SerializedBatch]()

    def __bool__(self) -> bool:
        return bool(self._batches)

    def append_batch(self, batch: Batch) -> None:
        self._batches.append(self._serialize_entry(batch) if self._batches else batch)

    def pop_rows(self, row_limit: int) -> Batch:
        """Remove and return at most `row_limit` rows, with the watermark updates among them."""
        entry = self._batches.popleft()
        batch = entry if isinstance(entry, Batch) else _deserialize_batch(entry.read())
        if len(batch) <= row_limit:
            return batch
        self._batches.appendleft(batch.slice_rows(row_limit, len(batch)))
        return batch.slice_rows(0, row_limit)

    def snapshot_state(self) -> list[Segment]:
        return [self._serialize_entry(entry).segment for entry in self._batches]

    def _serialize_entry(self, entry: Batch | _SerializedBatch) -> _SerializedBatch:
        if isinstance(entry, _SerializedBatch):
            return entry
        segment = self._memory.create_segment(_OUTPUT_LABEL, _serialize_batch(entry))
        return _SerializedBatch(segment.read, segment)


def snapshot_inputs(batches: Iterable[Batch], memory: MemoryManager) -> list[Segment]:
    return [
        replace(
            memory.create_segment(_INPUT_LABEL, _serialize_batch(batch)),
            input_fields=None if batch.is_preaggregated else list_field_names(batch.records),
        )
        for batch in map(Batch.unpack_records, batches)
    ]


class RestoredInFlightData:
    """What a keyed step resumes with. A `SubtaskState` has the watermark that follows all of its in-flight input."""

    def __init__(self, restored_state: RestoredState) -> None:
        self._restored_state = restored_state
        self._operator_watermarks, emitted_watermarks = zip(*map(_load_watermarks, restored_state.subtask_states))
        # The watermark never decreases, so a new or reactivated split cannot reopen a fired window.
        self.input_watermark = max(state.watermark for state in restored_state.subtask_states)
        self.operator_watermark: int = min(self._operator_watermarks)
        self._emitted_watermark: int = min(emitted_watermarks)

    def iter_outputs(self) -> Iterator[Batch]:
        """Yield the pending output, with the restored watermark. Only a keyed step restores one for its chain."""
        if (watermark := self._emitted_watermark) > MIN_TIME:
            yield Batch.from_watermark(watermark)
        for segment in self._restored_state.iter_segments(_OUTPUT_LABEL):
            batch = self._load_owned_rows(segment)
            if self._restored_state.rescaled:  # Other keys may have results to emit before these watermarks.
                batch = batch.drop_watermark_updates()
            watermark = batch.watermark_updates.get_final_watermark(watermark)
            yield batch
        if self.operator_watermark > watermark:
            yield Batch.from_watermark(self.operator_watermark)

    def list_inputs(self, *, widen: bool) -> list[Batch]:
        inputs_by_subtask = [
            [self._load_owned_rows(segment) for segment in state.segments if segment.label == _INPUT_LABEL]
            for state in self._restored_state.subtask_states
        ]
        if len(inputs_by_subtask) == 1:
            return inputs_by_subtask[0]
        return list(self._interleave_inputs(inputs_by_subtask, widen=widen))

    def _load_owned_rows(self, segment: Segment) -> Batch:
        batch = _deserialize_batch(segment.read())
        if self._restored_state.rescaled and len(batch):
            return batch.filter_rows(self._restored_state.get_ownership_mask(batch.keys))
        return batch

    def _interleave_inputs(self, inputs_by_subtask: list[list[Batch]], *, widen: bool) -> Iterator[Batch]:
        """Merge the inputs of several subtasks, so that each record follows the same watermark as before."""
        batches, watermark_arrays = [], [to_int_array()]
        update_arrays = [to_int_array([*self._operator_watermarks, self.input_watermark])]
        for inputs, watermark in zip(inputs_by_subtask, self._operator_watermarks):
            for batch in inputs:
                update_arrays.append(batch.watermark_updates.values)
                if len(batch):
                    batches.append(batch.drop_watermark_updates())
                    watermark_arrays.append(batch.watermark_updates.expand_per_record(watermark, len(batch)))
                watermark = batch.watermark_updates.get_final_watermark(watermark)
        watermarks, values = np.concatenate(watermark_arrays), np.unique(np.concatenate(update_arrays))
        order = np.argsort(watermarks, kind="stable")
        values = values[values > self.operator_watermark]
        positions = np.searchsorted(watermarks[order], values)

        # Only batches with equal attributes can be concatenated, so each run of one group becomes a batch.
        groups = defaultdict[object, list[Batch]](list)
        group_arrays, row_arrays = [to_int_array()], [to_int_array()]
        for batch in batches:
            group = groups[attributes := (batch.input_index, batch.split_id, batch.is_preaggregated)]
            group_arrays.append(np.full(len(batch), list(groups).index(attributes)))
            row_arrays.append(np.arange(len(batch)) + sum(map(len, group)))
            group.append(batch)
        group_batches = [concat_batches(group, widen=widen) for group in groups.values()]
        group_indices, row_indices = np.concatenate(group_arrays)[order], np.concatenate(row_arrays)[order]
        last = 0
        for start, stop in pairwise([*np.flatnonzero(np.diff(group_indices, prepend=-1)).tolist(), len(order)]):
            first, last = last, int(np.searchsorted(positions, stop))
            batch = group_batches[group_indices[start]].take_rows(row_indices[start:stop])
            batch = replace(
                batch, watermark_updates=WatermarkUpdates(positions[first:last] - start, values[first:last])
            )
            # A pre-aggregated batch carries no watermark updates. Its rows are on time, so they may precede them.
            yield from (batch.drop_watermark_updates(), batch.drop_records()) if batch.is_preaggregated else (batch,)
        if last < len(values):
            yield Batch([], watermark_updates=WatermarkUpdates(np.zeros_like(values[last:]), values[last:]))


def _load_watermarks(state: SubtaskState) -> tuple[int, int]:
    segments = (segment for segment in state.segments if segment.label == WATERMARKS_LABEL)
    return next(map(Segment.load_value, segments), (state.watermark, state.watermark))


def _serialize_batch(batch: Batch) -> bytes:
    return pickling.serialize_value((batch.input_index, encode_batch(batch.unpack_records())))


def _deserialize_batch(content: bytes) -> Batch:
    input_index, parts = pickling.deserialize_value(content)
    return replace(decode_batch(parts), input_index=input_index)
