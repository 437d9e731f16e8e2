"""Collects the results of one batch slice, and interleaves them with the slice's watermark updates."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import GeneratorType
from typing import Any

import numpy as np

from tidegate.runtime.batch import Batch, IntArray, Mask, WatermarkUpdates, to_int_array
from tidegate.runtime.batch_sizing import BatchSizer
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.lateness import get_closed_through
from tidegate.runtime.values.records import has_named_fields

# A sentinel timestamp: the result inherits the timestamp of the current record. If there is no current record, as in a
# processing-time timer, the result gets the earliest timestamp that is not late.
INHERIT_TIMESTAMP = MIN_TIME

_SINGLE_RECORD_TYPES = (str, bytes, tuple)
_to_list: Callable[[IntArray], list[int]] = np.ndarray.tolist


class OutputCollector:
    """`current_element_index` is a record index, or `~update_index` while that watermark update fires timers."""

    def __init__(
        self,
        batch_slice: Batch,
        watermark: int,
        fallback_timestamp: int | None,
        build_output_records: Callable[[list[Any]], list[Any]],
        route_late_records: Callable[[Batch], list[Batch]],
        sizers: Mapping[str, BatchSizer],
    ) -> None:
        """`fallback_timestamp` is used before the first watermark. It is None if the output has no event time."""
        self.batch_slice = batch_slice
        self.current_element_index = ~0
        self.late_indices: list[int] = []
        self._watermark = watermark
        self._fallback_timestamp = fallback_timestamp
        self._build_output_records, self._route_late_records = build_output_records, route_late_records
        self._sizers, self._main_sizer = sizers, sizers[MAIN_OUTPUT]  # By output tag.
        self._rows: list[Any] = []
        self._element_indices: list[int] = []
        self._result_timestamps: list[int] = []
        self._result_orders: list[tuple[int, int, int]] = []  # The index in `_rows`, and `set_result_order` arguments.
        self._side_outputs: dict[str, list[tuple[Any, int, int]]] = {}
        self.is_side_output_full = False  # If True, the caller must call `drain_batches`.
        self._emitted_update_count = self._routed_late_count = 0

    @cached_property
    def timestamps(self) -> list[Any]:
        return (
            [None] * len(self.batch_slice)
            if self.batch_slice.timestamps is None
            else self.batch_slice.timestamps.tolist()
        )

    @cached_property
    def effective_watermarks(self) -> IntArray:
        return self.batch_slice.get_effective_watermarks(self._watermark)

    @cached_property
    def update_positions(self) -> list[int]:
        return _to_list(self.batch_slice.watermark_updates.positions)

    @cached_property
    def watermark_sequence(self) -> list[int]:
        """The watermark before each update, followed by the watermark after the last update."""
        return [self._watermark, *self.batch_slice.watermark_updates.values.tolist()]

    @cached_property
    def operator_watermarks(self) -> list[int]:
        """The operator's watermark at each record."""
        return _to_list(self.batch_slice.watermark_updates.expand_per_record(self._watermark, len(self.batch_slice)))

    def list_closed_through(self, lateness: int) -> list[int]:
        """Return for each record the latest timestamp that is late."""
        return _to_list(get_closed_through(self.effective_watermarks, lateness))

    def list_preceding_updates(self) -> list[int]:
        """Return for each record the value of the watermark update immediately before it, or MIN_TIME if none."""
        updates = np.full(len(self.batch_slice) + 1, MIN_TIME)
        np.maximum.at(updates, *self.batch_slice.watermark_updates)
        return _to_list(updates[:-1])

    def collect_record(self, result: Any, time: int = INHERIT_TIMESTAMP) -> bool:
        """Buffer `result`. Return True if the buffer is full and the caller must call `drain_batches`."""
        self._rows.append(result)
        self._element_indices.append(self.current_element_index)
        self._result_timestamps.append(time)
        return len(self._rows) >= self._main_sizer.row_limit and self._main_sizer.is_buffer_full(self._rows)

    def set_result_order(self, watermark: int, sequence_number: int, result_index: int | None = None) -> None:
        """Give a result, by default the last, these attributes in place of the current record's."""
        result_index = len(self._rows) - 1 if result_index is None else result_index
        self._result_orders.append((result_index, watermark, sequence_number))

    def collect_side_output(self, output_tag: str, result: Any, time: int) -> None:
        entries, sizer = self._side_outputs.setdefault(output_tag, []), self._sizers[output_tag]
        entries.append((result, self.current_element_index, time))
        if not self.is_side_output_full and len(entries) >= sizer.row_limit:
            self.is_side_output_full = sizer.is_buffer_full(entries)

    def discard_side_output(self, output_tag: str) -> None:
        """Remove the latest result of the side output `output_tag`."""
        self._side_outputs[output_tag].pop()
        if not self._side_outputs[output_tag]:
            del self._side_outputs[output_tag]

    def drain_batches(self, *, update_count: int | None = None) -> list[Batch]:
        """Return the buffered results with the watermark updates before them, or with the first `update_count`."""
        batches = []
        if len(self.late_indices) > self._routed_late_count:
            late_indices = to_int_array(sorted(self.late_indices[self._routed_late_count :]))
            self._routed_late_count = len(self.late_indices)
            batches += self._route_late_records(
                replace(self.batch_slice, record_watermarks=self.effective_watermarks).take_rows(late_indices)
            )
        for output_tag, entries in self._side_outputs.items():
            rows, element_indices, timestamps = zip(*entries)
            batches.append(
                replace(
                    self._build_batch(list(rows), to_int_array(element_indices), to_int_array(timestamps)),
                    output_tag=output_tag,
                )
            )
        main_indices = to_int_array(self._element_indices)
        batch = self._build_batch(
            self._build_output_records(self._rows) if self._rows else [],
            main_indices,
            to_int_array(self._result_timestamps),
        )
        if self._result_orders and batch.record_watermarks is not None:
            indices, watermarks, sequence_numbers = np.array(self._result_orders).T
            batch.record_watermarks[indices] = watermarks
            if sequence_numbers.any():
                inherited = batch.sequence_numbers
                merged = np.zeros(len(batch), np.int64) if inherited is None else inherited
                merged[indices] = sequence_numbers
                batch = replace(batch, sequence_numbers=merged)
        self._result_orders = []
        self._rows, self._element_indices, self._result_timestamps, self._side_outputs = [], [], [], {}
        self.is_side_output_full = False

        positions, values = self.batch_slice.watermark_updates
        preceding = np.maximum.accumulate(
            np.where(main_indices < 0, ~main_indices, np.searchsorted(positions, main_indices, "right"))
        )
        first = self._emitted_update_count
        self._emitted_update_count = stop = int(preceding.max(initial=first)) if update_count is None else update_count
        watermark_updates = WatermarkUpdates(
            np.searchsorted(preceding, np.arange(first, stop), "right"), values[first:stop]
        )
        return (
            [*batches, replace(batch, watermark_updates=watermark_updates)] if len(batch) or stop > first else batches
        )

    def drain_columns(self, outputs: Mapping[str, tuple[Any, Any, Any]], update_count: int | None) -> list[Batch]:
        """Like `drain_batches`, for each output's packed records and arrays of element indices and timestamps."""
        side_batches = [
            replace(self._build_batch(*columns), output_tag=output_tag)
            for output_tag, columns in outputs.items()
            if output_tag != MAIN_OUTPUT and len(columns[0])
        ]
        self._rows, self._element_indices, self._result_timestamps = outputs.get(MAIN_OUTPUT, ([], [], []))
        return side_batches + self.drain_batches(update_count=update_count)

    def _build_batch(self, rows: list[Any], element_indices: IntArray, timestamps: IntArray) -> Batch:
        batch_slice = self.batch_slice
        # After a shuffle, a timer's results do not belong to a single split.
        split_id = batch_slice.split_id if batch_slice.keys is None else ""
        if self._fallback_timestamp is None or not rows:
            return Batch(rows, time_representation=batch_slice.time_representation, split_id=split_id)
        from_record = element_indices >= 0
        watermarks = np.full(len(rows), self._watermark)
        after_update = element_indices < ~0
        watermarks[after_update] = batch_slice.watermark_updates.values[~element_indices[after_update] - 1]
        if from_record.any():
            watermarks[from_record] = self.effective_watermarks[element_indices[from_record]]
        inherited = np.where(watermarks > MIN_TIME, np.minimum(watermarks, MAX_TIME - 1) + 1, self._fallback_timestamp)
        if batch_slice.timestamps is not None:
            inherited[from_record] = batch_slice.timestamps[element_indices[from_record]]

        def inherit_values(array: IntArray | None, mask: Mask) -> IntArray | None:
            return None if array is None or not mask.any() else np.where(mask, array[element_indices * mask], 0)

        has_own_timestamp = timestamps != INHERIT_TIMESTAMP
        return Batch(
            rows,
            np.where(has_own_timestamp, timestamps, inherited),
            watermarks,
            time_representation=batch_slice.time_representation,
            split_id=split_id,
            timestamp_nanos=inherit_values(batch_slice.timestamp_nanos, from_record & ~has_own_timestamp),
            sequence_numbers=inherit_values(batch_slice.sequence_numbers, from_record),
        )


def validate_udf_results(produced: Any) -> Iterable[Any]:
    """Return the records that a user function produced. Raise DataError for a single record, even an iterable one."""
    if type(produced) is list or type(produced) is GeneratorType:
        return produced
    if produced is None:
        return ()
    is_record = has_named_fields(type(produced)) or (isinstance(produced, _SINGLE_RECORD_TYPES) and produced != ())
    if is_record or not isinstance(produced, Iterable):
        raise DataError(
            f"The function returned {truncate_repr(produced)}. Yield each record, or return a list of them."
        )
    return produced
