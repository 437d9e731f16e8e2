"""The batch, the unit of work: records, their timestamps, and the watermarks between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.packed_records import concat_packed_records
from tidegate.runtime.rows import Records, slice_records, to_rows
from tidegate.runtime.time_representation import TimeRepresentation, unify_representations
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.keys import key_frame_to_list

type IntArray = NDArray[np.int64]
type Mask = NDArray[np.bool_]

ROWS_PER_SLICE = 1 << 17  # Input rows per slice of a Python operator. Smaller slices cause more cache misses on state.
MAX_OUTPUT_ROWS = 8192  # An operator emits a batch at this many results, because one record may produce any number.

# The fields of `Batch` that are None or have one integer per record.
RECORD_ARRAY_FIELDS = ("timestamps", "record_watermarks", "timestamp_nanos", "sequence_numbers", "weights")


def to_int_array(values: Sequence[int] = ()) -> IntArray:
    return np.array(values, np.int64)


class WatermarkUpdates(NamedTuple):
    """Watermark updates inside a batch: after `positions[i]` records, the watermark becomes `values[i]`."""

    positions: IntArray
    values: IntArray

    @staticmethod
    def from_single_update(position: int, value: int) -> WatermarkUpdates:
        return WatermarkUpdates(to_int_array([position]), to_int_array([value]))

    def filter_increasing(self, watermark: int) -> WatermarkUpdates:
        """Keep only the updates that are above `watermark` and above every earlier update.

        >>> updates = WatermarkUpdates(to_int_array([1, 2, 3, 4]), to_int_array([5, 7, 6, 9]))
        >>> updates.filter_increasing(5).values.tolist()
        [7, 9]
        """
        if not len(self.values):
            return self
        is_increase = self.values > np.maximum.accumulate(np.concatenate((to_int_array([watermark]), self.values[:-1])))
        return WatermarkUpdates(self.positions[is_increase], self.values[is_increase])

    def expand_per_record(self, initial_watermark: int, record_count: int) -> IntArray:
        """Return the watermark in effect at each of `record_count` records, starting from `initial_watermark`."""
        spans = np.diff(self.positions, prepend=0, append=record_count)
        return np.repeat(np.concatenate((to_int_array([initial_watermark]), self.values)), spans)

    def get_final_watermark(self, initial_watermark: int) -> int:
        return max(initial_watermark, int(self.values[-1])) if len(self.values) else initial_watermark


NO_WATERMARK_UPDATES = WatermarkUpdates(to_int_array(), to_int_array())


@dataclass(frozen=True, slots=True)
class Batch:
    """Records in arrival order. `keys` and the `RECORD_ARRAY_FIELDS`, if present, have one entry per record."""

    records: Records
    timestamps: IntArray | None = None
    record_watermarks: IntArray | None = None  # The watermark of each record's split just before that record.
    watermark_updates: WatermarkUpdates = NO_WATERMARK_UPDATES
    keys: Records | None = None  # A frame with one column per key field, or a list of keys.
    time_representation: TimeRepresentation | None = None
    split_id: str = ""  # The split that the records were read from.
    output_tag: str = MAIN_OUTPUT  # The output of the emitting step.
    input_index: int = 0  # The input of the receiving step.
    is_preaggregated: bool = False  # The records are pre-aggregated accumulators.
    # These two break ties, and are assigned only if a later step needs them. None is equivalent to zeros.
    timestamp_nanos: IntArray | None = None  # The nanoseconds that each timestamp lost by its truncation.
    sequence_numbers: IntArray | None = None  # Increasing within a split, and independent of the path of a record.
    weights: IntArray | None = None  # In a changelog: +1 inserts the row, and -1 deletes it. None is equivalent to +1.

    @staticmethod
    def from_watermark(value: int) -> Batch:
        return Batch([], watermark_updates=WatermarkUpdates.from_single_update(0, value))

    def __len__(self) -> int:
        return len(self.records)

    def to_rows(self) -> list[Any]:
        return to_rows(self.records)

    @property
    def is_packed(self) -> bool:
        """Whether `records` are in the form that `packed_records` describes."""
        return not isinstance(self.records, list | pl.DataFrame)

    def unpack_records(self) -> Batch:
        return replace(self, records=self.to_rows()) if self.is_packed else self

    def list_keys(self) -> list[Any]:
        """Return each record's key: a value, or a tuple for a composite key."""
        if isinstance(self.keys, pl.DataFrame):
            return key_frame_to_list(self.keys)
        return self.keys or []

    def get_effective_watermarks(self, watermark: int) -> IntArray:
        """Return the watermark that decides each record's lateness, given the operator's current `watermark`."""
        watermarks = self.watermark_updates.expand_per_record(watermark, len(self))
        return (
            watermarks
            if self.record_watermarks is None
            else np.maximum(watermarks, self.record_watermarks, out=watermarks)
        )

    def get_precise_timestamps(self) -> pl.Series:
        """Return the timestamps in milliseconds. They are decimals if `timestamp_nanos` is present."""
        millis = pl.Series(self.timestamps, dtype=pl.Int64)
        if self.timestamp_nanos is None:
            return millis
        return millis.cast(pl.Decimal(38, 6)) + pl.Series(self.timestamp_nanos).cast(pl.Decimal(38, 6)) / 1_000_000

    def with_records(self, records: Records) -> Batch:
        """Replace the records one-to-one, and drop the keys."""
        return replace(self, records=records, keys=None)

    def drop_watermark_updates(self) -> Batch:
        return replace(self, watermark_updates=NO_WATERMARK_UPDATES)

    def drop_records(self) -> Batch:
        return Batch(
            [],
            watermark_updates=WatermarkUpdates(
                np.zeros_like(self.watermark_updates.positions), self.watermark_updates.values
            ),
            split_id=self.split_id,
        )

    def take_rows(self, indices: IntArray, records: Records | None = None) -> Batch:
        """Select the rows at `indices`, which must be non-decreasing. If given, `records` replaces the selected rows.

        All watermark updates are preserved.
        """
        return replace(
            self,
            records=take_records(self.records, indices) if records is None else records,
            **self._map_record_arrays(lambda array: array[indices]),
            keys=None if self.keys is None or records is not None else take_records(self.keys, indices),
            watermark_updates=WatermarkUpdates(
                np.searchsorted(indices, self.watermark_updates.positions), self.watermark_updates.values
            ),
        )

    def filter_rows(self, mask: Mask) -> Batch:
        if mask.all():
            return self
        if not isinstance(self.records, list):
            return self.take_rows(np.flatnonzero(mask))
        flags = mask.tobytes()  # `compress` with byte flags is three times as fast as indexing the list.
        filtered = self.take_rows(indices := np.flatnonzero(mask), list(compress(self.records, flags)))
        if self.keys is None:
            return filtered
        return replace(
            filtered, keys=list(compress(self.keys, flags)) if isinstance(self.keys, list) else self.keys[indices]
        )

    def slice_rows(self, start: int, stop: int) -> Batch:
        """Return rows `start` to `stop` with the watermark updates after each. Leading updates go to `start == 0`."""
        positions, values = self.watermark_updates
        first = np.searchsorted(positions, start, "right") if start else 0
        last = np.searchsorted(positions, stop, "right")
        return replace(
            self,
            records=slice_records(self.records, start, stop),
            **self._map_record_arrays(lambda array: array[start:stop]),
            keys=None if self.keys is None else self.keys[start:stop],
            watermark_updates=WatermarkUpdates(positions[first:last] - start, values[first:last]),
        )

    def _map_record_arrays(self, function: Callable[[IntArray], IntArray]) -> dict[str, Any]:
        return {name: function(array) for name in RECORD_ARRAY_FIELDS if (array := getattr(self, name)) is not None}

    def iter_slices(self, size: int = ROWS_PER_SLICE) -> Iterator[Batch]:
        if len(self) <= size:
            yield self
        else:
            yield from (self.slice_rows(start, start + size) for start in range(0, len(self), size))


class WatermarkStatus(NamedTuple):
    """Sent between batches. An idle channel is excluded from the combined watermark until it becomes active."""

    is_idle: bool
    # All subtasks of the sender have the same input channels, so they become idle and active together.
    is_shared: bool = False
    # Only with `advance_when_idle`: how long all splits have been caught up, or 0 until that reaches the option.
    caught_up_ms: int | None = None


def take_records(records: Records, indices: IntArray) -> Records:
    return list(map(records.__getitem__, indices.tolist())) if isinstance(records, list) else records[indices]


def concat_batches(batches: Sequence[Batch], *, widen: bool = False) -> Batch:
    """Concatenate batches of one stream. Frames with different schemas are converted to rows unless `widen` is set."""
    if len(batches) == 1:
        return batches[0]
    starts = np.cumsum([0, *map(len, batches)])
    updates = WatermarkUpdates(
        np.concatenate([batch.watermark_updates.positions + start for batch, start in zip(batches, starts)]),
        np.concatenate([batch.watermark_updates.values for batch in batches]),
    )
    nonempty_batches = [batch for batch in batches if len(batch)] or batches[:1]

    def can_concat_frames(parts: list[Any]) -> bool:
        frames = all(isinstance(part, pl.DataFrame) for part in parts)
        return frames and (widen or all(part.schema == parts[0].schema for part in parts))

    def concat_records(parts: list[Any]) -> Records:
        with suppress(ConversionError):  # Values that have no common column type remain exact as rows.
            if can_concat_frames(parts):
                return concat_frames(parts)
        return concat_packed_records(parts) or list(chain.from_iterable(map(to_rows, parts)))

    def concat_keys() -> Records | None:
        parts: list[Any] = [batch.keys for batch in nonempty_batches]
        if parts[0] is None:
            return None
        if can_concat_frames(parts):
            return concat_frames(parts)
        return [key for batch in nonempty_batches for key in batch.list_keys()]

    def concat_arrays(name: str, default: int) -> IntArray | None:
        parts = [getattr(batch, name) for batch in nonempty_batches]
        if all(part is None for part in parts):
            return None
        return np.concatenate([np.full(len(b), default) if p is None else p for p, b in zip(parts, nonempty_batches)])

    return replace(
        nonempty_batches[0],
        records=concat_records([batch.records for batch in nonempty_batches]),
        timestamps=concat_arrays("timestamps", MIN_TIME),
        record_watermarks=concat_arrays("record_watermarks", MIN_TIME),
        timestamp_nanos=concat_arrays("timestamp_nanos", 0),
        sequence_numbers=concat_arrays("sequence_numbers", 0),
        weights=concat_arrays("weights", 1),
        keys=concat_keys(),
        watermark_updates=updates,
        time_representation=reduce(unify_representations, (batch.time_representation for batch in nonempty_batches)),
    )
