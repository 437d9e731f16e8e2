"""Columnar tumbling and sliding windows."""

from collections import deque
from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import (
    MAX_OUTPUT_ROWS,
    NO_WATERMARK_UPDATES,
    Batch,
    IntArray,
    WatermarkUpdates,
    to_int_array,
)
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import FAR_FUTURE_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import get_closed_through, get_possibly_late_mask
from tidegate.runtime.process.timers import TimerQueue
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.accumulators import Accumulator, CompositeAccumulator
from tidegate.runtime.windows.assigners import Sliding
from tidegate.runtime.windows.columnar.aggregator import (
    ColumnarWindowOperator,
    get_update_indices,
    list_sequence_numbers,
)
from tidegate.runtime.windows.columnar.sorted_runs import list_key_columns
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.keyed import KeyedState
from tidegate.state.segments import RestoredState, Segment

_MAX_EXPANSION_WIDTH = (
    16  # A partial aggregate that covers at most this many windows is copied to each. A wider one is split first.
)
_ROWS_PER_FIRING = 400_000
_VALUES_PER_FIRING = 1_000_000  # For aggregates that collect values, each of which is copied to all of its windows.


class _LateFiring(NamedTuple):
    """A record for windows that have fired but are still within the allowed lateness."""

    update_index: int
    sequence_number: int
    key: Any
    row_index: int  # In the batch's per-record partial aggregates.
    window_numbers: range
    accumulator: Accumulator


class ColumnarSlidingOperator(ColumnarWindowOperator):
    def __init__(self, context: OperatorContext, window_spec: WindowSpec, accumulators: CompositeAccumulator) -> None:
        super().__init__(context, window_spec, accumulators, sort_column="first")
        assert isinstance(window_spec.assigner, Sliding)
        self._assigner = window_spec.assigner
        self._windows_per_firing = 1
        # Fired windows within the allowed lateness: key -> {window number: (accumulator, firing count)}.
        self._retained = KeyedState[dict[int, tuple[Accumulator, int]]](
            context.subtask_context.memory_manager, "retained"
        )
        self._retained_keys = TimerQueue(context.subtask_context.memory_manager)  # By window number.

    def process_micro_batch(self, partial_frames: list[pl.DataFrame], batch: Batch) -> Iterator[Batch]:
        late_firings, record_partials = deque[_LateFiring](), pl.DataFrame()
        if len(batch):
            batch, record_partials = self.partial_aggregator.build_partials(batch, self.context)
            on_time, late, late_firings = self._classify_lateness(batch, record_partials)
            yield from self.window_spec.route_late_records(late, self.context)
            partial_frames.append(self.partial_aggregator.merge_partials(on_time) if len(on_time) > 1000 else on_time)
        if partial_frames:
            partials = concat_frames(partial_frames)
            self.pending_partials.add_rows(
                partials.filter(pl.col("first") <= pl.col("last")) if self._has_gaps else partials
            )

        values, update_start = batch.watermark_updates.values, 0
        last_due = (
            self._assigner.get_first_open_number(
                min(batch.watermark_updates.get_final_watermark(self.watermark), FAR_FUTURE_TIME)
            )
            - 1
        )
        while True:
            first = self.pending_partials.get_min_sort_key()
            max_number = (
                last_due if first is None or first > last_due else self._choose_last_window_to_fire(first, last_due)
            )
            max_number, fired = min(max_number, self.pending_partials.get_read_limit()), list[pl.DataFrame]()
            for partials in (
                self.pending_partials.pop_key_partitions(max_number)
                if first is not None and first <= max_number
                else ()
            ):
                if fired:  # The window does not fit in memory, so it fires one key partition at a time.
                    yield self.build_output_batch(fired.pop(), NO_WATERMARK_UPDATES)
                fired.append(self._fire_windows(partials, max_number))
            done = (
                max_number == last_due
                or (first := self.pending_partials.get_min_sort_key()) is None
                or first > last_due
            )
            # Emit a watermark update only after every window that it closes has fired.
            update_stop = (
                len(values) if done else int(np.searchsorted(values, self._assigner.get_window(max_number + 1).last))
            )
            if late_firings and late_firings[0].update_index <= update_stop:
                fired.append(self._apply_late_firings(late_firings, record_partials, update_start, update_stop))
            yield self.build_output_batch(
                concat_frames(fired) if fired else None,
                WatermarkUpdates(to_int_array([0] * (update_stop - update_start)), values[update_start:update_stop]),
            )
            update_start = update_stop
            if done:
                break
            if self.context.is_interrupted and not late_firings and len(remaining := values[update_start:]):
                updates = WatermarkUpdates(np.zeros_like(remaining), remaining)
                self.unprocessed_input.append(Batch([], watermark_updates=updates))
                break
        self._expire_retained_windows()

    def _choose_last_window_to_fire(self, first: int, last_due: int) -> int:
        """Limit the number of overlapping windows per firing, because the output can be much larger than the state."""
        if self._assigner.size <= self._assigner.every:
            return last_due
        if self._assigner.size > _MAX_EXPANSION_WIDTH * self._assigner.every:
            key_count = self.pending_partials.get_key_count_bound(min(last_due, first + self._windows_per_firing - 1))
            self._windows_per_firing = min(self._windows_per_firing, _ROWS_PER_FIRING // key_count + 1)
        if columns := self.collection_columns:
            last = min(last_due, first + self._windows_per_firing - 1)
            max_window_count = _VALUES_PER_FIRING // self.pending_partials.get_value_count_bound(last, columns) + 1
            if max_window_count * self._assigner.every < self._assigner.size:
                self._windows_per_firing = min(self._windows_per_firing, max_window_count)
        return min(last_due, first + self._windows_per_firing - 1)

    def get_next_event_time(self) -> int | None:
        return (
            None
            if (first := self.pending_partials.get_min_sort_key()) is None
            else self._assigner.get_window(first).last
        )

    @property
    def _has_gaps(self) -> bool:
        return self._assigner.size < self._assigner.every

    def _classify_lateness(
        self, batch: Batch, record_partials: pl.DataFrame
    ) -> tuple[pl.DataFrame, Batch, deque[_LateFiring]]:
        """Return the partial aggregates for unfired windows, the late records, and the late firings."""
        assert batch.timestamps is not None
        watermarks = batch.get_effective_watermarks(self.watermark)
        if not get_possibly_late_mask(batch.timestamps, watermarks, is_merging=False).any():
            return record_partials, Batch([]), deque()
        first = record_partials.get_column("first").to_numpy()
        last = record_partials.get_column("last").to_numpy() if "last" in record_partials else first
        late, first_unclosed, first_unfired = self.window_spec.classify_sliding_records(
            batch.timestamps, first, last, watermarks, self.context
        )
        partly_late = (first < first_unclosed) & (first_unclosed <= last)
        last_timestamps = self._assigner.get_bounds(first[partly_late])[1] - 1
        self.window_spec.record_missed_windows(
            last_timestamps, watermarks[partly_late], self.context, partly_late_count=len(last_timestamps)
        )
        firing_indices = np.flatnonzero((first_unclosed < first_unfired) & (first_unclosed <= last))
        newest_first = map(
            range,
            np.minimum(last, first_unfired - 1)[firing_indices].tolist(),
            (first_unclosed[firing_indices] - 1).tolist(),
            [-1] * len(firing_indices),
        )
        late_firings = map(
            _LateFiring,
            get_update_indices(batch, firing_indices).tolist(),
            list_sequence_numbers(batch, firing_indices),
            batch.take_rows(firing_indices).list_keys(),
            firing_indices.tolist(),
            newest_first,
            self.accumulators.to_tuples(record_partials[firing_indices]),
        )
        on_time = record_partials.with_columns(first=pl.Series(first_unfired)).filter(first_unfired <= last)
        return on_time, batch.filter_rows(late), deque(late_firings)

    def _fire_windows(self, partials: pl.DataFrame, max_number: int) -> pl.DataFrame:
        """Return the accumulators of all windows up to `max_number`."""
        if "last" in partials:
            partials = self._expand_window_ranges(partials, max_number)
        fired = self.partial_aggregator.merge_partials(partials)
        if len(fired) > _ROWS_PER_FIRING or len(fired) < _ROWS_PER_FIRING // 4:
            self._windows_per_firing = (
                max(1, self._windows_per_firing // 2)
                if len(fired) > _ROWS_PER_FIRING
                else min(self._windows_per_firing * 2, 2**32)
            )
        numbers = fired.get_column("first").to_numpy()
        if self.window_spec.lateness:
            for frame_slice in fired.iter_slices(min(MAX_OUTPUT_ROWS, self._retained.max_pinned_keys)):
                self._retain_fired_windows(frame_slice)
        return self._add_window_columns(fired.drop("first"), numbers, pl.lit(0, pl.Int64))

    def _retain_fired_windows(self, fired: pl.DataFrame) -> None:
        with self._retained.pin_keys(keys := Batch([], keys=fired.select(list_key_columns(fired))).list_keys()):
            for key, number, accumulator in zip(keys, fired["first"].to_list(), self.accumulators.to_tuples(fired)):
                self._retained.state_by_key.setdefault(key, {})[number] = (accumulator, 1)
                self._retained_keys.add_timer(number, (key, None))

    def _add_window_columns(
        self, frame: pl.DataFrame, numbers: IntArray, firing_counts: pl.Expr | pl.Series
    ) -> pl.DataFrame:
        starts, ends = self._assigner.get_bounds(numbers)
        return frame.with_columns(start=pl.Series(starts), end=pl.Series(ends), firings=firing_counts)

    def _expand_window_ranges(self, partials: pl.DataFrame, max_number: int) -> pl.DataFrame:
        """Return one partial aggregate per window up to `max_number`, and requeue the ranges of later windows.

        A wide range is split recursively at the window number with the most trailing zero bits. The subranges of
        different rows then coincide and merge, so the cost is O(input + output) instead of O(input * output).
        """
        narrow, later = [], []
        while len(partials):
            partials = self.partial_aggregator.merge_partials(partials)
            first, last = (partials.get_column(name).to_numpy() for name in ("first", "last"))
            wide = last - first >= _MAX_EXPANSION_WIDTH
            narrow.append(partials.filter(~wide))
            partials, first, last = partials.filter(wide), first[wide], last[wide]
            differing_bits = (first + FAR_FUTURE_TIME) ^ (last + FAR_FUTURE_TIME)
            for shift in (1, 2, 4, 8, 16, 32):
                differing_bits |= differing_bits >> shift
            split_number = last & ~(differing_bits >> 1)
            upper = partials.with_columns(first=pl.Series(split_number))
            later.append(upper.filter(split_number > max_number))
            partials = concat_frames(
                [partials.with_columns(last=pl.Series(split_number - 1)), upper.filter(split_number <= max_number)]
            )
        partials = concat_frames(narrow)
        unfinished = partials.filter(pl.col("last") > max_number).with_columns(first=pl.lit(max_number + 1, pl.Int64))
        self.carryover_row_count = len(unfinished)
        self.pending_partials.add_rows(concat_frames([unfinished, *later]))
        numbers = pl.int_ranges("first", pl.col("last").clip(upper_bound=max_number) + 1)
        return partials.with_columns(first=numbers).drop("last").explode("first")

    def _apply_late_firings(
        self, late_firings: deque[_LateFiring], record_partials: pl.DataFrame, update_start: int, update_stop: int
    ) -> pl.DataFrame:
        """Apply the late firings with `update_index <= update_stop`, and return their results."""
        fired = []
        while late_firings and late_firings[0].update_index <= update_stop:
            update_index, sequence_number, key, row, numbers, new = late_firings.popleft()
            with self._retained.pin_keys([key]):
                windows = self._retained.state_by_key.setdefault(key, {})
                for number in numbers:
                    if number not in windows:
                        self._retained_keys.add_timer(number, (key, None))
                    accumulator, firing_count = windows.get(number) or (self.accumulators.create_empty(), 0)
                    merged = self.accumulators.merge_accumulators(self.accumulators.copy_accumulator(accumulator), new)
                    windows[number] = (merged, firing_count + 1)
                    fired.append((row, number, firing_count, update_index - update_start, sequence_number, merged))
        rows, window_numbers, firing_counts, update_indices, sequence_numbers, accumulators = zip(*fired)
        frame = record_partials.select(list_key_columns(record_partials))[list(rows)].hstack(
            self.accumulators.to_frame(accumulators, record_partials)
        )
        return self._add_window_columns(frame, to_int_array(window_numbers), pl.Series(firing_counts)).with_columns(
            update_index=pl.Series(update_indices), sequence_number=pl.Series(sequence_numbers)
        )

    def _expire_retained_windows(self) -> None:
        first_unclosed = self._assigner.get_first_open_number(
            get_closed_through(min(self.watermark, FAR_FUTURE_TIME), self.window_spec.lateness)
        )
        while self._retained_keys.earliest_time < first_unclosed:
            number, entries = self._retained_keys.pop_earliest()
            for keys in batched((key for key, _ in entries), self._retained.max_pinned_keys, strict=False):
                with self._retained.pin_keys(keys):
                    for key in keys:
                        del self._retained.state_by_key[key][number]
                        if not self._retained.state_by_key[key]:
                            del self._retained.state_by_key[key]

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [*super().snapshot_state(barrier), *self._retained.snapshot_state()]

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        self._retained.restore_state(restored_state)
        for key, windows in self._retained.iter_entries():
            for number in windows:
                self._retained_keys.add_timer(number, (key, None))
