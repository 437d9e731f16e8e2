"""Sorted runs on disk, split into pages. A page is stored in segment encoding, so a snapshot does not re-encode it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import polars as pl

from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.wire.batch_codec import decode_frame, encode_frame
from tidegate.state.key_groups import compute_key_groups
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import Segment

RUN_LABEL = "run"  # The label of a segment of sorted rows.


@dataclass
class Page:
    read: Callable[[], bytes]  # Not `segment.read`, which is redirected to a checkpoint file that is later deleted.
    segment: Segment
    size_bytes: int  # When decoded in memory.
    row_count: int
    min_sort_key: int  # The sort key range of the unconsumed rows.
    max_sort_key: int
    consumed_row_count: int = 0

    def read_rows(self) -> pl.DataFrame:
        return decode_frame(self.read())[self.consumed_row_count :]


class SpilledRuns:
    def __init__(self, memory: MemoryManager, sort_column: str, label: str = RUN_LABEL) -> None:
        self.pages: list[Page] = []
        self._memory, self._sort_column, self._label = memory, sort_column, label
        # Half of the read budget, because a firing holds several copies of a partition, and partitions are uneven.
        self._partition_bytes = memory.read_budget_bytes // 2

    @property
    def size_bytes(self) -> int:
        return sum(page.size_bytes for page in self.pages)

    def add_run(self, run: pl.DataFrame) -> None:
        for rows in run.iter_slices(len(run) * self._memory.read_budget_bytes // 32 // estimate_frame_size(run) + 1):
            read, sort_keys = self._memory.blob_store.put_blob(encode_frame(rows)), rows.get_column(self._sort_column)
            self.pages.append(
                Page(
                    read, Segment(self._label, read), estimate_frame_size(rows), len(rows), sort_keys[0], sort_keys[-1]
                )
            )

    def get_read_limit(self) -> int:
        """Return the highest sort key up to which the rows fit the read budget, and at least the lowest sort key."""
        total_bytes = 0
        for page in sorted(self.pages, key=attrgetter("max_sort_key")):
            if (total_bytes := total_bytes + page.size_bytes) > self._memory.read_budget_bytes:
                return max(page.max_sort_key - 1, min(page.min_sort_key for page in self.pages))
        return MAX_TIME

    def pop_rows(self, max_sort_key: int) -> Iterator[pl.DataFrame]:
        """Remove and yield the rows up to `max_sort_key`, one page at a time. A page's other rows stay on disk."""
        due = [page for page in reversed(self.pages) if page.min_sort_key <= max_sort_key]
        self.pages = [page for page in self.pages if page.min_sort_key > max_sort_key]
        while due:
            page = due.pop()
            rows = page.read_rows()
            sort_keys = rows.get_column(self._sort_column).to_numpy()
            if (count := int(np.searchsorted(sort_keys, max_sort_key, "right"))) < len(rows):
                page.min_sort_key, page.consumed_row_count = int(sort_keys[count]), page.consumed_row_count + count
                self.pages.append(page)
            yield rows[:count]

    def pop_matching_rows(self, find_matches: Callable[[pl.DataFrame], pl.Series]) -> list[pl.DataFrame]:
        """Remove and return the rows in the mask from `find_matches`. This reads every page."""
        pages, self.pages, matching_frames = self.pages, [], []
        for page in pages:
            rows = page.read_rows()
            if not (is_match := find_matches(rows)).any():
                self.pages.append(page)
                continue
            matching_frames.append(decode_frame(encode_frame(rows.filter(is_match))))  # Frees the page's strings.
            if not is_match.all():
                self.add_run(rows.filter(~is_match))
        return matching_frames

    def pop_key_partitions(self, max_sort_key: int, extra_frames: list[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Remove the rows up to `max_sort_key`, add `extra_frames`, and yield key partitions that fit in memory."""
        if (partition_count := self.get_partition_count(max_sort_key)) <= 1:
            yield concat_frames([*self.pop_rows(max_sort_key), *extra_frames])
            return
        partition_readers = self.write_key_partitions(max_sort_key, extra_frames, partition_count)
        while partition_readers:
            yield concat_frames([decode_frame(read()) for read in partition_readers.popitem()[1]])

    def get_partition_count(self, max_sort_key: int) -> int:
        """Return into how many key partitions the rows up to `max_sort_key` must be divided."""
        size_bytes = sum(page.size_bytes for page in self.pages if page.max_sort_key <= max_sort_key)
        return -(-size_bytes // self._partition_bytes)

    def write_key_partitions(
        self, max_sort_key: int, extra_frames: list[pl.DataFrame], partition_count: int
    ) -> dict[int, list[Callable[[], bytes]]]:
        """Remove the rows up to `max_sort_key`, drain `extra_frames`, and return each partition's encoded frames."""
        partition_readers: dict[int, list[Callable[[], bytes]]] = {}
        for frames in (self.pop_rows(max_sort_key), _drain_list(extra_frames)):
            for rows in _coalesce_frames(frames, self._partition_bytes):
                numbers = compute_key_groups(rows.select(list_key_columns(rows))) % partition_count
                partitions = rows.with_columns(pl.Series("#", numbers)).partition_by(
                    "#", include_key=False, as_dict=True
                )
                for (number,), partition in partitions.items():
                    partition_readers.setdefault(number, []).append(
                        self._memory.blob_store.put_blob(encode_frame(partition))
                    )
        return partition_readers


def _drain_list[T](items: list[T]) -> Iterator[T]:
    """Yield `items` in order and remove each, so that its memory is freed early."""
    while items:
        yield items.pop(0)


def _coalesce_frames(frames: Iterable[pl.DataFrame], target_bytes: int) -> Iterator[pl.DataFrame]:
    """Concatenate `frames` into frames of about `target_bytes`."""
    buffered, total_bytes = [], 0
    for frame in frames:
        buffered.append(frame)
        if (total_bytes := total_bytes + estimate_frame_size(frame)) >= target_bytes:
            yield concat_frames(buffered)
            buffered, total_bytes = [], 0
    if buffered:
        yield concat_frames(buffered)


def estimate_frame_size(frame: pl.DataFrame) -> int:
    """Return the size in bytes. Polars' estimate omits the 16-byte view of each string."""
    return int(frame.estimated_size()) + 16 * len(frame) * frame.dtypes.count(pl.String())


def list_key_columns(frame: pl.DataFrame) -> list[str]:
    """Return the key columns k0, k1, ... No other column in the operator's frames starts with "k"."""
    return [name for name in frame.columns if name[0] == "k"]
