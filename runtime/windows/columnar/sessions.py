"""Columnar session windows.

Records ahead of the watermark are order-independent, and are merged by sorting. A record behind the watermark may be
late or extend a session that has fired, so such records are replayed one at a time against their keys' sessions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import NO_WATERMARK_UPDATES, Batch, IntArray, WatermarkUpdates, to_int_array
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.lateness import get_closed_through, get_possibly_late_mask
from tidegate.runtime.process import sorted_list
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.accumulators import Accumulator, CompositeAccumulator
from tidegate.runtime.windows.columnar.aggregator import (
    ColumnarWindowOperator,
    get_update_indices,
    list_sequence_numbers,
)
from tidegate.runtime.windows.columnar.open_sessions import OpenSessions
from tidegate.runtime.windows.columnar.sorted_runs import list_key_columns
from tidegate.runtime.windows.session_merge import find_mergeable_sessions
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.segments import RestoredState, Segment


@dataclass(slots=True)
class _Session:
    row_index: int  # The index of the source frame's row that has the key.
    start: int
    end: int
    accumulator: Accumulator
    firings: int = 0
    fired: bool = False  # Whether it has fired with its current `end`.
    update_index: int | None = None
    sequence_number: int | None = None


class ColumnarSessionOperator(ColumnarWindowOperator):
    def __init__(self, context: OperatorContext, window_spec: WindowSpec, accumulators: CompositeAccumulator) -> None:
        super().__init__(context, window_spec, accumulators, sort_column="start")
        self._gap: int = window_spec.assigner.gap  # type: ignore[attr-defined]
        self._open_sessions = OpenSessions(
            context.subtask_context.memory_manager,
            self.partial_aggregator.merge_partials,
            self.collection_columns,
            self._gap,
            window_spec.lateness,
        )

    def get_next_event_time(self) -> int | None:
        start = self.pending_partials.get_min_sort_key()
        ends = self._open_sessions.get_min_end(), None if start is None else start + self._gap
        return min((int(end) - 1 for end in ends if end is not None), default=None)

    def process_micro_batch(self, partial_frames: list[pl.DataFrame], batch: Batch) -> Iterator[Batch]:
        replay_indices = to_int_array()
        if len(batch):
            batch, record_partials = self.partial_aggregator.build_partials(batch, self.context)
            assert batch.timestamps is not None
            watermarks = batch.get_effective_watermarks(self.watermark)
            possibly_late = get_possibly_late_mask(batch.timestamps, watermarks, is_merging=True)
            replay_indices = np.flatnonzero(possibly_late)
            partial_frames.append(record_partials.filter(~possibly_late))
        if partial_frames:
            self.pending_partials.add_rows(concat_frames(partial_frames))
        updates = batch.watermark_updates
        if len(replay_indices):
            # Sessions are not loaded incrementally across replayed records, so later updates are applied separately.
            has_spilled = self.context.subtask_context.memory_manager.has_spilled
            count = int(get_update_indices(batch, replay_indices)[-1]) if has_spilled else len(updates.values)
            leading, updates = (WatermarkUpdates(*(each[part] for each in updates)) for part in np.s_[:count, count:])
            batch = replace(batch, watermark_updates=leading)
            yield from self._advance_with_replay(batch, replay_indices, record_partials, watermarks[replay_indices])
        yield from self._advance_watermark(updates)

    def _advance_watermark(self, updates: WatermarkUpdates) -> Iterator[Batch]:
        watermark, fired = self._get_final_watermark(updates), None
        if watermark > self.watermark:
            yield from self._fire_spilled_sessions(watermark, watermark)
            if self._open_sessions:
                fired = self._close_sessions(self._open_sessions.pop_sessions(watermark), watermark)
        yield self.build_output_batch(fired, updates)

    def _advance_with_replay(
        self, batch: Batch, indices: IntArray, record_partials: pl.DataFrame, watermarks: IntArray
    ) -> Iterator[Batch]:
        """Apply the updates of `batch` and its records at `indices`, whose effective watermarks are `watermarks`."""
        watermark, records = self._get_final_watermark(batch.watermark_updates), record_partials[indices]
        yield from self._fire_spilled_sessions(watermark, int(watermarks.min(initial=watermark)))
        max_watermark = min(int(watermarks.max(initial=watermark)), MAX_TIME - 1)
        sessions, replayed, late = self._replay_records(
            self._open_sessions.pop_sessions(watermark, records, max_watermark),
            records,
            watermarks,
            get_update_indices(batch, indices),
            list_sequence_numbers(batch, indices),
        )
        fired = concat_frames([self._close_sessions(sessions, watermark), *replayed])
        yield from self.window_spec.route_late_records(batch.take_rows(indices[late]), self.context)
        yield self.build_output_batch(fired, batch.watermark_updates)

    def _get_final_watermark(self, updates: WatermarkUpdates) -> int:
        return min(updates.get_final_watermark(self.watermark), MAX_TIME - 1)

    def _fire_spilled_sessions(self, watermark: int, max_end: int) -> Iterator[Batch]:
        """Open the sessions that start by `watermark`. Fire those up to `max_end` that cannot be loaded together."""
        while True:
            is_last = (start := self.pending_partials.get_read_limit()) > max_end
            start = watermark + 1 if is_last else start
            self._open_sessions.add_partials(self.pending_partials.pop_rows(start), start - 1)
            while (end := self._open_sessions.prepare_next_read()) <= min(start - 1, max_end):
                yield self._fire_sessions(end - 1)
            if is_last:
                return
            yield self._fire_sessions(start - 1)

    def _fire_sessions(self, watermark: int) -> Batch:
        fired = self._close_sessions(self._open_sessions.pop_sessions(watermark), watermark)
        return self.build_output_batch(fired, NO_WATERMARK_UPDATES)

    def _close_sessions(self, sessions: pl.DataFrame, watermark: int) -> pl.DataFrame:
        """Store the sessions that remain open at `watermark`, and return those that fire."""
        due = ~pl.col("fired") & (pl.col("end") <= watermark + 1)
        fired = sessions.filter(due)
        sessions = sessions.filter(pl.col("end") > get_closed_through(watermark + 1, self.window_spec.lateness))
        if self.window_spec.lateness:
            sessions = sessions.with_columns(firings=pl.col("firings") + due, fired=pl.col("fired") | due)
        self._open_sessions.store_sessions(sessions, watermark)
        self.carryover_row_count = len(sessions)
        return fired

    def _replay_records(
        self,
        sessions: pl.DataFrame,
        records: pl.DataFrame,
        watermarks: IntArray,
        update_indices: IntArray,
        sequence_numbers: list[int],
    ) -> tuple[pl.DataFrame, list[pl.DataFrame], IntArray]:
        """Apply `records` in order. Return the updated sessions, the firings and the indices of late records."""
        keys = list_key_columns(sessions)
        unified = concat_frames([records.with_columns(firings=pl.lit(0, pl.Int64), fired=False), sessions])
        records, sessions = unified[: len(records)], unified[len(records) :]
        affected = sessions.join(records, on=keys, how="semi", nulls_equal=True).sort("start")
        frame = concat_frames([records, affected])
        columns = (frame.get_column(name).to_list() for name in ("start", "end", "firings", "fired"))
        starts, ends, firing_counts, fired_flags = columns
        accumulators = self.accumulators.to_tuples(frame)
        entries = list(map(_Session, range(len(frame)), starts, ends, accumulators, firing_counts, fired_flags))
        for record, sequence_number in zip(entries, sequence_numbers):
            record.sequence_number = sequence_number
        key_list = Batch([], keys=frame.select(keys)).list_keys()
        by_key: defaultdict[Any, sorted_list.SortedList] = defaultdict(list)
        for key, session in zip(key_list[len(records) :], entries[len(records) :]):
            sorted_list.insert_item(by_key[key], (session.start, session.end, session))

        fired: list[_Session] = []
        late = [
            index
            for index, (key, record, watermark, update_index) in enumerate(
                zip(key_list, entries, watermarks.tolist(), update_indices.tolist())
            )
            if not self._add_record(by_key[key], record, watermark, update_index, fired)
        ]
        self.window_spec.record_missed_windows(to_int_array(ends)[late] - 1, watermarks[late], self.context)
        unaffected = sessions.join(records, on=keys, how="anti", nulls_equal=True)
        updated_frames = self._to_frames([item[-1] for runs in by_key.values() for run in runs for item in run], frame)
        return (
            concat_frames([unaffected, *(updated_frame.select(frame.columns) for updated_frame in updated_frames)]),
            self._to_frames(fired, frame),
            to_int_array(late),
        )

    def _add_record(
        self,
        sessions: sorted_list.SortedList,
        record: _Session,
        watermark: int,
        update_index: int,
        fired: list[_Session],
    ) -> bool:
        """Add `record` at `watermark` to its key's (start, end, session) items. Return False if it is late."""
        closed_through = get_closed_through(watermark, self.window_spec.lateness)
        for start, end, session in find_mergeable_sessions(sessions, record.start, record.end)[0]:
            sorted_list.remove_item(sessions, start)
            if not session.fired and end - 1 <= watermark:
                self._fire_session(session, None, fired)
            if end - 1 > closed_through:
                record.start, record.end = min(record.start, start), max(record.end, end)
                record.accumulator = self.accumulators.merge_accumulators(session.accumulator, record.accumulator)
                record.firings = max(record.firings, session.firings)
        if record.end - 1 <= closed_through:
            return False
        if record.end - 1 <= watermark:
            self._fire_session(record, update_index, fired)
        sorted_list.insert_item(sessions, (record.start, record.end, record))
        return True

    def _fire_session(self, session: _Session, update_index: int | None, fired: list[_Session]) -> None:
        fired.append(
            replace(
                session, accumulator=self.accumulators.copy_accumulator(session.accumulator), update_index=update_index
            )
        )
        session.firings, session.fired = session.firings + 1, True

    def _to_frames(self, sessions: Sequence[_Session], source: pl.DataFrame) -> list[pl.DataFrame]:
        if not sessions:
            return []
        types = {"start": pl.Int64, "end": pl.Int64, "firings": pl.Int64, "fired": pl.Boolean, "update_index": pl.Int64}
        types["sequence_number"] = pl.Int64
        columns = [pl.Series(name, [getattr(s, name) for s in sessions], dtype) for name, dtype in types.items()]
        accumulators = self.accumulators.to_frame([session.accumulator for session in sessions], source)
        keys = source.select(list_key_columns(source))[[session.row_index for session in sessions]]
        return [
            keys.hstack([*columns, *accumulators.get_columns()]).select(
                *source.columns, "update_index", "sequence_number"
            )
        ]

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        return [*super().snapshot_state(barrier), *self._open_sessions.snapshot_state()]

    def restore_state(self, restored_state: RestoredState) -> None:
        super().restore_state(restored_state)
        self._open_sessions.restore_state(restored_state)
