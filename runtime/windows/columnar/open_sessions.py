"""The sessions whose start the watermark has reached: one merged frame, and on disk what exceeds the memory budget.

A spilled session is not looked up when its key has a new record. The record starts a session in memory, and the two
are merged before either fires. That is in time, because a record that arrives after a spill is ahead of the watermark,
so its session cannot fire until a whole gap has passed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import polars as pl

from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.columnar.detached_values import DetachedValues
from tidegate.runtime.windows.columnar.sorted_runs import (
    COMPACTION_MEMORY_FACTOR,
    create_frame_segment,
    iter_restored_frames,
)
from tidegate.runtime.windows.columnar.spilled_runs import Page, SpilledRuns, estimate_frame_size, list_key_columns
from tidegate.runtime.wire.batch_codec import encode_frame
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment

_LABEL = "begun"
_DUE_COLUMN = "due"  # Only in spilled rows: one more than the watermark at which the session fires or expires.


class OpenSessions:
    def __init__(
        self,
        memory: MemoryManager,
        merge_rows: Callable[[pl.DataFrame], pl.DataFrame],
        collection_columns: list[str],
        gap: int,
        lateness: int,
    ) -> None:
        self._memory, self._merge_rows, self._gap, self._lateness = memory, merge_rows, gap, lateness
        # At most one, except during a restore. If all sessions are spilled, it is empty and has their schema.
        self._frames: list[pl.DataFrame] = []
        self._frame_bytes = 0
        self._segment: Segment | None = None
        self._detached_values = DetachedValues(collection_columns)
        self._watermark = MIN_TIME  # Every session that starts up to 1 ms after it has been added.
        self._spilled = SpilledRuns(memory, _DUE_COLUMN)
        self._page_segments: dict[tuple[Segment, int], Segment] = {}
        self._has_overlapping_spills = False  # Whether two spilled rows may belong to one session.
        self._merge_watermark = (
            MAX_TIME  # From here on, a session in memory may be part of a spilled one that is not due.
        )
        self._merged_spilled_bytes = 0
        memory.register_spillable(self)

    def __bool__(self) -> bool:
        return bool(self._frames)

    def get_min_end(self) -> int | None:
        """Return a lower bound on the end of the sessions that have not fired."""
        ends = [frame.select(pl.col("end").filter(~pl.col("fired")).min()).item() for frame in self._frames]
        ends += (page.min_sort_key for page in self._spilled.pages)
        return min((end for end in ends if end is not None), default=None)

    def add_partials(self, partials: list[pl.DataFrame], watermark: int) -> None:
        """Add all remaining partial aggregates that start up to `watermark + 1`."""
        self._watermark = watermark
        if partials:
            self._merge_frames([_start_sessions(concat_frames(partials))])

    def prepare_next_read(self) -> int:
        """Call before `pop_sessions`. Return the highest end that it can load at once, or MAX_TIME if all rows fit."""
        is_due = any(page.min_sort_key <= self._watermark + 1 for page in self._spilled.pages)
        if self._spilled.pages and (
            self._watermark >= self._merge_watermark
            or (is_due and self._has_overlapping_spills)
            or self._spilled.size_bytes > 3 * self._merged_spilled_bytes + self._memory.budget
        ):
            self._merge_spilled_rows()
        return self._spilled.get_read_limit()

    def pop_sessions(self, watermark: int, keys: pl.DataFrame | None = None, key_watermark: int = 0) -> pl.DataFrame:
        """Remove and return the sessions in memory, those that are due by `watermark`, and all sessions of `keys`.

        A session has all its values if it fires by `watermark` or, with `keys`, by `key_watermark`.
        """
        loaded = list(self._spilled.pop_rows(watermark + 1))
        if keys is not None:
            loaded += self._spilled.pop_matching_rows(partial(_match_keys, keys))
            self._frames = self._frames or [_start_sessions(keys.clear())]
        if loaded:
            self._merge_frames([rows.drop(_DUE_COLUMN) for rows in loaded])
        [sessions] = self._frames
        values = self._detached_values.pop_due_partials(sessions, watermark if keys is None else key_watermark)
        self._set_frames([])
        return self._merge_rows(concat_frames([sessions, *values])) if values else sessions

    def store_sessions(self, sessions: pl.DataFrame, watermark: int) -> None:
        """Store the results of `pop_sessions` that remain open at `watermark`."""
        if len(sessions) or self._spilled.pages:
            self._set_frames([self._detached_values.detach_values(sessions, watermark)])
            self._memory.spill_if_over_budget()

    def _set_frames(self, frames: list[pl.DataFrame]) -> None:
        self._frames, self._segment = frames, None
        self._frame_bytes = sum(map(estimate_frame_size, filter(len, frames)))

    def _merge_frames(self, extra_frames: list[pl.DataFrame]) -> None:
        self._set_frames([self._merge_rows(concat_frames([*self._frames, *extra_frames]))])

    # Spilling.

    @property
    def spillable_bytes(self) -> int:
        return COMPACTION_MEMORY_FACTOR * (self._frame_bytes + self._detached_values.spillable_bytes)

    def spill_to_disk(self, byte_count: int) -> None:
        self._has_overlapping_spills = bool(self._spilled.pages)
        previous_watermark = self._merge_watermark if self._spilled.pages else MAX_TIME
        self._merge_watermark = min(previous_watermark, self._watermark + self._gap)
        if (values := self._detached_values.pop_all_partials()) or len(self._frames) > 1:
            self._merge_frames(values)
        [sessions] = self._frames
        self._write_run(sessions)
        self._set_frames([sessions.clear()])

    def _write_run(self, sessions: pl.DataFrame) -> None:
        expiry = pl.col("end").clip(upper_bound=MAX_TIME - self._lateness) + self._lateness
        if len(sessions):
            due = pl.when("fired").then(expiry).otherwise("end").alias(_DUE_COLUMN)
            self._spilled.add_run(sessions.with_columns(due).sort(_DUE_COLUMN))

    def _merge_spilled_rows(self) -> None:
        """Merge all sessions, one key partition at a time, and leave them on disk."""
        self.spill_to_disk(self.spillable_bytes)
        for rows in self._spilled.pop_key_partitions(MAX_TIME, []):
            self._write_run(self._merge_rows(rows.drop(_DUE_COLUMN)))
        self._has_overlapping_spills, self._merge_watermark = False, self._watermark + self._gap
        self._merged_spilled_bytes = self._spilled.size_bytes

    # Snapshots.

    def snapshot_state(self) -> list[Segment]:
        if values := self._detached_values.pop_all_partials():
            self._merge_frames(values)
        if self._frames:
            self._segment = self._segment or create_frame_segment(_LABEL, self._frames[0])
        pages = {(page.segment, page.consumed_row_count): page for page in self._spilled.pages}
        self._page_segments = {
            version: self._page_segments.get(version) or Segment(_LABEL, partial(_encode_page, replace(page)))
            for version, page in pages.items()
        }
        return [*self._page_segments.values(), *filter(None, [self._segment])]

    def restore_state(self, restored_state: RestoredState) -> None:
        for frame in filter(len, iter_restored_frames(restored_state, _LABEL)):
            self._set_frames([*self._frames, frame])
            self._memory.spill_if_over_budget()
        if self._frames:
            self._merge_frames([])


def _start_sessions(partials: pl.DataFrame) -> pl.DataFrame:
    return partials.with_columns(firings=pl.lit(0, pl.Int64), fired=False)


def _encode_page(page: Page) -> bytes:
    return encode_frame(page.read_rows().drop(_DUE_COLUMN))


def _match_keys(keys: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Return whether each of `rows` has one of `keys`. Their types may differ."""
    names = list_key_columns(keys)
    unified = concat_frames([rows[names], keys[names]]).with_row_index()
    matches = unified[: len(rows)].join(unified[len(rows) :], on=names, how="semi", nulls_equal=True)
    return pl.zeros(len(rows), pl.Boolean, eager=True).scatter(matches["index"], True)
