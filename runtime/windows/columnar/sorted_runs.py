"""A priority queue of rows, stored as sorted immutable runs. Removal cost is proportional to the rows removed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.columnar.spilled_runs import RUN_LABEL, SpilledRuns, estimate_frame_size
from tidegate.runtime.windows.columnar.spilled_runs import list_key_columns as list_key_columns
from tidegate.runtime.windows.group_by import get_sort_indices
from tidegate.runtime.wire.batch_codec import decode_frame, encode_frame
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment

_MAX_RUN_COUNT = 24
_SAMPLE_STEP = 64
_COMPACTION_THRESHOLD_ROWS = 500_000  # Rows that may accumulate before a full compaction.
COMPACTION_MEMORY_FACTOR = 4  # Compaction requires this multiple of the rows' memory.


@dataclass
class _Run:
    frame: pl.DataFrame
    sort_keys: IntArray
    size_bytes: int  # Includes consumed rows, whose buffers are freed only with the entire run.
    segment: Segment | None = None
    consumed_row_count: int = 0  # Leading rows of `segment` that are no longer in `frame`.


class SortedRuns:
    def __init__(
        self,
        memory: MemoryManager,
        sort_column: str,
        merge_rows: Callable[[pl.DataFrame], pl.DataFrame],
        name: str = "",
    ) -> None:
        """Order rows by `sort_column`. `merge_rows` reduces a frame to an equivalent one with fewer rows.

        A step with several instances gives each a `name`, which prefixes its segment labels.
        """
        self._run_label, self._taken_label = (f"{name} {label}".strip() for label in (RUN_LABEL, "taken"))
        self._memory, self._sort_column, self._merge_rows = memory, sort_column, merge_rows
        self._runs: list[_Run] = []
        self._compacted_row_count = 0
        self._spilled = SpilledRuns(memory, sort_column, self._run_label)
        self._compacted_spilled_bytes = 0
        memory.register_spillable(self)

    def __len__(self) -> int:
        """Return the number of rows in memory."""
        return sum(len(run.sort_keys) for run in self._runs)

    def get_min_sort_key(self) -> int | None:
        min_sort_keys = [int(run.sort_keys[0]) for run in self._runs] + [
            page.min_sort_key for page in self._spilled.pages
        ]
        return min(min_sort_keys, default=None)

    def get_read_limit(self) -> int:
        """Return the highest sort key to pass to one `pop_rows` call, or MAX_TIME if all rows fit in memory."""
        return self._spilled.get_read_limit()

    def estimate_sort_key(self, row_count: int) -> int:
        """Return a sort key up to which about `row_count` rows are in memory, or MAX_TIME if there are fewer."""
        samples = [run.sort_keys[: row_count + 1 : _SAMPLE_STEP] for run in self._runs]
        if sum(map(len, samples)) <= (index := row_count // _SAMPLE_STEP):
            return MAX_TIME
        return int(np.partition(np.concatenate(samples), index)[index])

    def get_partition_count(self, max_sort_key: int) -> int:
        """Return into how many partitions the spilled rows up to `max_sort_key` must be divided to fit in memory."""
        return self._spilled.get_partition_count(max_sort_key)

    def get_key_count_bound(self, max_sort_key: int) -> int:
        """Return an upper bound, at least 1, on the number of distinct keys in the rows up to `max_sort_key`."""
        due = [run.frame[: int(np.searchsorted(run.sort_keys, max_sort_key, "right"))] for run in self._runs]
        keys = [frame.select(list_key_columns(frame)) for frame in due if len(frame)]
        spilled_row_count = sum(
            page.row_count - page.consumed_row_count
            for page in self._spilled.pages
            if page.min_sort_key <= max_sort_key
        )
        return max(1, spilled_row_count + (concat_frames(keys).n_unique() if keys else 0))

    def get_value_count_bound(self, max_sort_key: int, columns: Sequence[str]) -> int:
        """Return an upper bound, at least 1, on the items in the list `columns` of the rows up to `max_sort_key`."""
        due = (run.frame[: int(np.searchsorted(run.sort_keys, max_sort_key, "right"))] for run in self._runs)
        spilled_bytes = sum(page.size_bytes for page in self._spilled.pages if page.min_sort_key <= max_sort_key)
        return max(1, spilled_bytes // 8 + sum(int(count_values(frame, columns).sum()) for frame in due if len(frame)))

    def add_rows(self, frame: pl.DataFrame) -> None:
        self._append_run(frame)
        if len(self) > 2 * self._compacted_row_count + _COMPACTION_THRESHOLD_ROWS:
            self._compact_runs(len(self._runs))
            self._compacted_row_count = len(self)
        elif len(self._runs) > _MAX_RUN_COUNT:
            self._runs.sort(key=lambda run: -len(run.sort_keys))
            self._compact_runs(_MAX_RUN_COUNT // 2)
        self._memory.spill_if_over_budget()

    def _compact_runs(self, count: int) -> None:
        frames = [run.frame for run in self._runs[-count:]]
        del self._runs[-count:]
        self._append_run(self._merge_rows(concat_frames(frames)))

    def _append_run(self, frame: pl.DataFrame) -> None:
        if len(frame):
            frame = self._sort_frame(frame)
            self._runs.append(_Run(frame, frame.get_column(self._sort_column).to_numpy(), estimate_frame_size(frame)))

    def _sort_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        sort_keys = frame.get_column(self._sort_column).to_numpy()
        return frame[get_sort_indices(frame, [self._sort_column])] if (sort_keys[1:] < sort_keys[:-1]).any() else frame

    @property
    def spillable_bytes(self) -> int:
        return COMPACTION_MEMORY_FACTOR * sum(run.size_bytes for run in self._runs)

    def spill_to_disk(self, size: int) -> None:
        self._compact_runs(len(self._runs))
        self._spilled.add_run(self._runs.pop().frame)
        self._compacted_row_count = 0
        if self._spilled.size_bytes > 3 * self._compacted_spilled_bytes + self._memory.read_budget_bytes:
            for partition in self._spilled.pop_key_partitions(MAX_TIME, []):
                self._spilled.add_run(self._sort_frame(self._merge_rows(partition)))
            self._compacted_spilled_bytes = self._spilled.size_bytes

    def pop_rows(self, max_sort_key: int) -> list[pl.DataFrame]:
        """Remove and return the rows whose sort key is at most `max_sort_key`."""
        return [*self._spilled.pop_rows(max_sort_key), *self._pop_from_memory(max_sort_key)]

    def pop_key_partitions(self, max_sort_key: int) -> Iterator[pl.DataFrame]:
        """Like `pop_rows`, in key partitions that fit in memory. At least one row must match."""
        return self._spilled.pop_key_partitions(max_sort_key, self._pop_from_memory(max_sort_key))

    def iter_key_partitions(self, max_sort_key: int, partition_count: int) -> Iterator[list[pl.DataFrame]]:
        """Like `pop_rows`, in exactly `partition_count` parts. Equal keys of two instances are in the same part."""
        readers = self._spilled.write_key_partitions(max_sort_key, self._pop_from_memory(max_sort_key), partition_count)
        for number in range(partition_count):
            yield [decode_frame(read()) for read in readers.pop(number, [])]

    def _pop_from_memory(self, max_sort_key: int) -> list[pl.DataFrame]:
        due = []
        for run in self._runs:
            if count := int(np.searchsorted(run.sort_keys, max_sort_key, "right")):
                due.append(run.frame[:count])
                run.frame = run.frame[count:]
                run.sort_keys = run.sort_keys[count:]
                run.consumed_row_count = run.consumed_row_count + count
        self._runs = [run for run in self._runs if len(run.sort_keys)]
        self._compacted_row_count = min(self._compacted_row_count, len(self))
        self._compacted_spilled_bytes = min(self._compacted_spilled_bytes, self._spilled.size_bytes)
        return due

    def snapshot_state(self) -> list[Segment]:
        segments = [page.segment for page in self._spilled.pages]
        for run in self._runs:
            if run.segment is None or run.consumed_row_count > len(run.sort_keys):
                run.segment, run.consumed_row_count = create_frame_segment(self._run_label, run.frame), 0
            segments.append(run.segment)
        consumed_row_counts = [page.consumed_row_count for page in self._spilled.pages] + [
            run.consumed_row_count for run in self._runs
        ]
        return [*segments, Segment.from_value(self._taken_label, consumed_row_counts)]

    def restore_state(self, restored_state: RestoredState) -> None:
        consumed_row_counts = (
            count for segment in restored_state.iter_segments(self._taken_label) for count in segment.load_value()
        )
        for segment, count in zip(restored_state.iter_segments(self._run_label), consumed_row_counts, strict=True):
            self._append_run(filter_owned_rows(decode_frame(segment.read())[count:], restored_state))
            if not restored_state.rescaled:
                self._runs[-1].segment, self._runs[-1].consumed_row_count = segment, count
            self._memory.spill_if_over_budget()
        self._compacted_row_count = len(self)


def count_values(frame: pl.DataFrame, columns: Sequence[str]) -> pl.Series:
    """Return the total length of each row's lists in `columns`."""
    return frame.select(pl.sum_horizontal(pl.col(columns).list.len().cast(pl.Int64))).to_series()


def create_frame_segment(label: str, frame: pl.DataFrame) -> Segment:
    return Segment(label, partial(encode_frame, frame.clone()))


def iter_restored_frames(restored_state: RestoredState, label: str) -> Iterator[pl.DataFrame]:
    return (
        filter_owned_rows(decode_frame(segment.read()), restored_state)
        for segment in restored_state.iter_segments(label)
    )


def filter_owned_rows(frame: pl.DataFrame, restored_state: RestoredState) -> pl.DataFrame:
    return (
        frame.filter(restored_state.get_ownership_mask(frame.select(list_key_columns(frame))))
        if restored_state.rescaled and len(frame)
        else frame
    )
