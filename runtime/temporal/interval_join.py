"""Joins the rows of two inputs that have equal keys and event times within an interval of each other.

Rows are processed in event-time order, so a pair is found with its later row. A window join is the case in which the
interval is empty. Its rows are never stored, because all rows of one timestamp are processed together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.tables.frames import drop_internal_columns, group_rows
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN
from tidegate.runtime.temporal.join_operator import TimeJoinOperator
from tidegate.runtime.temporal.ordering import argsort_columns, expand_ranges, search_columns, split_by_total
from tidegate.runtime.temporal.timed_rows import (
    NANOS_COLUMN,
    SEQUENCE_COLUMN,
    TIME_COLUMN,
    concat_rows,
    get_integers,
    get_precise_times,
    group_keys,
    select_keys,
)
from tidegate.runtime.windows.spec import WindowSpec

_MATCHED_COLUMN = f"{INTERNAL_PREFIX}matched"  # 1 in a stored row of an outer input that has had a match.


class _Candidates(NamedTuple):
    """One input's stored and then new rows, of the keys for which the other input can have rows."""

    rows: pl.DataFrame
    old_ids: IntArray
    new_indices: IntArray  # Into the input's new rows.
    groups: IntArray
    times: IntArray
    nanos: IntArray
    match_times: IntArray  # The time of each row's earliest pair in this increment, or MAX_TIME.


class ColumnarIntervalJoinOperator(TimeJoinOperator):
    """Stores each row until its interval ends. A row that is emitted if unmatched also has a timer for then."""

    max_pair_count = 1 << 17  # In one output frame.

    def __init__(
        self,
        context: OperatorContext,
        key_count: int,
        layout: JoinLayout,
        condition: pl.Expr | None,
        bounds_ms: tuple[int, int],
        window: WindowSpec | None,
    ) -> None:
        """A pair matches if the right time minus the left time is within the inclusive `bounds_ms`."""
        super().__init__(context, key_count, layout, condition, window=window)
        self._bounds_ms = bounds_ms
        self._retention_ms = (max(bounds_ms[1], 0), max(-bounds_ms[0], 0))
        self._emits_unmatched = (layout.pads_input(0) or layout.how == "anti", layout.pads_input(1))
        self._histories = (self.create_table("left"), self.create_table("right"))
        self._timers = (self.create_buffer("left timers"), self.create_buffer("right timers"))

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        new_rows = [rows.drop(SEQUENCE_COLUMN, strict=False) for rows in inputs[:2]]
        if any(map(len, new_rows)):
            for history, rows in zip(self._histories, new_rows):
                history.widen_schema(rows.schema)
            left, right = candidates = self._find_candidates(new_rows)
            if len(left.rows) and len(right.rows):
                yield from self._match_candidates(left, right)
            if self.layout.how == "semi" and (is_matched := left.match_times < MAX_TIME).any():
                rows = left.rows.with_columns(pl.Series(TIME_COLUMN, left.match_times)).filter(is_matched)
                yield self.build_results(drop_internal_columns(rows), rows)
            for input_index in (0, 1):
                yield from self._store_rows(input_index, new_rows[input_index], candidates[input_index], max_time)
        for input_index, timers in enumerate(inputs[2:]):
            if len(timers):
                yield from self._fire_timers(input_index, timers)

    def _find_candidates(self, new_rows: list[pl.DataFrame]) -> list[_Candidates]:
        keys, groups = group_keys(*new_rows)
        is_matchable = self.find_matchable_keys(keys)
        has_new_rows = [is_matchable & (np.bincount(each, minlength=len(keys)) > 0) for each in groups]
        old_groups, old_matches = [], []
        for history, is_probed in zip(self._histories, reversed(has_new_rows)):
            old_matches.append(history.find_matches(keys.filter(is_probed)))
            old_groups.append(np.flatnonzero(is_probed)[old_matches[-1].key_indices])
        self.history_row_count = sum(map(len, old_groups))
        candidates = []
        for index, other_index in ((0, 1), (1, 0)):
            has_other_rows = has_new_rows[other_index].copy()
            has_other_rows[old_groups[other_index]] = True
            new_indices = np.flatnonzero(has_other_rows[groups[index]])
            rows = new_rows[index] if len(new_indices) == len(new_rows[index]) else new_rows[index][new_indices]
            rows = concat_rows([old_matches[index].rows, rows])
            all_groups = np.concatenate((old_groups[index], groups[index][new_indices]))
            times, nanos = get_precise_times(rows)
            old_ids, match_times = old_matches[index].row_ids, np.full(len(rows), MAX_TIME)
            candidates.append(_Candidates(rows, old_ids, new_indices, all_groups, times, nanos, match_times))
        return candidates

    def _match_candidates(self, left: _Candidates, right: _Candidates) -> Iterator[pl.DataFrame]:
        """Yield the pairs that have a new row, and set `match_times`."""
        left_order, right_order = (argsort_columns([side.groups, side.times, side.nanos]) for side in (left, right))
        sorted_right = [column[right_order] for column in (right.groups, right.times, right.nanos)]
        groups, times, nanos = (column[left_order] for column in (left.groups, left.times, left.nanos))
        starts = search_columns(sorted_right, [groups, times + self._bounds_ms[0], nanos], "left")
        stops = search_columns(sorted_right, [groups, times + self._bounds_ms[1], nanos], "right")
        if len(left.old_ids) and len(right.old_ids):  # Two old rows have been paired before. They precede new rows.
            is_new = right_order >= len(right.old_ids)
            first_new = search_columns([sorted_right[0], is_new.astype(np.int64)], [groups, groups * 0], "right")
            starts = np.where(left_order < len(left.old_ids), np.clip(first_new, starts, stops), starts)
        if not self.layout.has_pairs and self.condition is None:
            stops = np.minimum(stops, starts + 1)
        left_records, right_records = drop_internal_columns(left.rows), drop_internal_columns(right.rows)
        for part in split_by_total(stops - starts, self.max_pair_count):
            range_indices, positions = expand_ranges(starts[part], stops[part])
            left_indices, right_indices = left_order[part][range_indices], right_order[positions]
            pair_times = np.maximum(left.times[left_indices], right.times[right_indices])
            order = argsort_columns([pair_times])
            left_indices, right_indices, pair_times = left_indices[order], right_indices[order], pair_times[order]
            pairs = self.combine_records(left_records[left_indices], right_records[right_indices])
            if not (is_match := self.evaluate_condition(pairs)).all():
                left_indices, right_indices = left_indices[is_match], right_indices[is_match]
                pairs, pair_times = pairs.filter(is_match), pair_times[is_match]
            np.minimum.at(left.match_times, left_indices, pair_times)
            np.minimum.at(right.match_times, right_indices, pair_times)
            if self.layout.has_pairs:
                timed_rows = select_keys(left.rows)[left_indices].hstack([pl.Series(TIME_COLUMN, pair_times)])
                if left.nanos.any() or right.nanos.any():
                    sides = ((left, left_indices), (right, right_indices))
                    pair_nanos = np.maximum(*(side.nanos[i] * (side.times[i] == pair_times) for side, i in sides))
                    timed_rows = timed_rows.hstack([pl.Series(NANOS_COLUMN, pair_nanos)])
                yield self.build_results(pairs, timed_rows)

    def combine_records(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        return self.layout.combine_rows(left, right)

    def _store_rows(
        self, input_index: int, rows: pl.DataFrame, candidates: _Candidates, max_time: int
    ) -> Iterator[pl.DataFrame]:
        """Record the matches, store the new `rows` whose interval is open, and yield the other unmatched ones."""
        has_match, old_count = candidates.match_times < MAX_TIME, len(candidates.old_ids)
        self._record_matches(input_index, candidates, has_match[:old_count])
        if not len(rows):
            return
        is_matched = np.zeros(len(rows), np.bool_)
        is_matched[candidates.new_indices] = has_match[old_count:]
        expiry_times = get_integers(rows, TIME_COLUMN) + self._retention_ms[input_index]
        rows, is_open = rows.hstack([pl.Series(EXPIRY_COLUMN, expiry_times)]), expiry_times > max_time
        if self._emits_unmatched[input_index]:
            rows = rows.hstack([pl.Series(_MATCHED_COLUMN, is_matched.astype(np.int64))])
            timers = select_keys(rows).hstack([pl.Series(TIME_COLUMN, expiry_times)])
            self._timers[input_index].add_rows(timers.filter(is_open & ~is_matched))
            yield self._pad_expired_rows(input_index, rows.filter(~is_open & ~is_matched))
        if input_index == 0 and not self.layout.has_pairs:
            is_open &= ~is_matched
        indices = np.flatnonzero(is_open)
        self._histories[input_index].update_rows(new_rows=rows[indices[argsort_columns([expiry_times[indices]])]])

    def _record_matches(self, input_index: int, candidates: _Candidates, has_match: Mask) -> None:
        history = self._histories[input_index]
        if input_index == 0 and not self.layout.has_pairs:
            history.update_rows(deleted_ids=candidates.old_ids[has_match])
        elif self._emits_unmatched[input_index] and has_match.any():
            old_rows = candidates.rows[: len(has_match)]
            is_first_match = has_match & (get_integers(old_rows, _MATCHED_COLUMN) == 0)
            matched_rows = old_rows.filter(is_first_match).with_columns(pl.lit(1, pl.Int64).alias(_MATCHED_COLUMN))
            history.update_rows(deleted_ids=candidates.old_ids[is_first_match], new_rows=matched_rows)

    def _fire_timers(self, input_index: int, timers: pl.DataFrame) -> Iterator[pl.DataFrame]:
        timers = timers[group_rows(timers)[0]].rename({TIME_COLUMN: EXPIRY_COLUMN})
        for _, _, rows in self._histories[input_index].iter_matches(timers):
            yield self._pad_expired_rows(input_index, rows.filter(get_integers(rows, _MATCHED_COLUMN) == 0))

    def _pad_expired_rows(self, input_index: int, rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.drop(TIME_COLUMN).rename({EXPIRY_COLUMN: TIME_COLUMN})
        return self.pad_rows(rows, input_index, self._histories[1 - input_index].schema)

    def expire_rows(self, max_time: int) -> None:
        for history in self._histories:
            history.remove_expired_rows(max_time)
