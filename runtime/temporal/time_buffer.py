"""Timed rows that wait for the watermark."""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from tidegate.runtime.tables.frames import KEY_PREFIX
from tidegate.runtime.temporal.timed_rows import TIME_COLUMN, concat_rows
from tidegate.runtime.windows.columnar.sorted_runs import SortedRuns
from tidegate.state.memory_manager import MemoryManager

_INCREMENT_ROWS = 1 << 18

type RowReducer = Callable[[pl.DataFrame], pl.DataFrame]


class TimeBuffer:
    """`SortedRuns` identifies keys by the prefix "k", so each column is stored with the prefix "k" or "v"."""

    def __init__(self, memory: MemoryManager, name: str, reduce_rows: RowReducer | None = None) -> None:
        """`reduce_rows` drops the rows that cannot affect the output. Its result is not empty."""
        self.runs = SortedRuns(memory, f"v{TIME_COLUMN}", partial(_reduce_stored_rows, reduce_rows), name)

    def add_rows(self, rows: pl.DataFrame) -> None:
        if len(rows):
            self.runs.add_rows(_add_prefixes(rows))

    def get_increment_limit(self) -> int:
        """Return the latest time to pass to one `pop_partitions` call, so that its duration and memory are bounded."""
        return min(self.runs.get_read_limit(), self.runs.estimate_sort_key(_INCREMENT_ROWS))

    def pop_partitions(self, max_time: int, partition_count: int) -> Iterator[pl.DataFrame]:
        """Remove the rows up to `max_time`, and yield them unordered in `partition_count` parts, divided by key."""
        runs = self.runs
        parts = (
            [runs.pop_rows(max_time)] if partition_count == 1 else runs.iter_key_partitions(max_time, partition_count)
        )
        return (_remove_prefixes(concat_rows(frames)) for frames in parts)


def _reduce_stored_rows(reduce_rows: RowReducer | None, rows: pl.DataFrame) -> pl.DataFrame:
    return _add_prefixes(reduce_rows(_remove_prefixes(rows))) if reduce_rows else rows


def _add_prefixes(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.clone()
    rows.columns = [("k" if name.startswith(KEY_PREFIX) else "v") + name for name in rows.columns]
    return rows


def _remove_prefixes(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.clone()
    rows.columns = [name[1:] for name in rows.columns]
    return rows
