"""Turns the firings of a window into a changelog, in which each firing replaces the window's earlier row."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.tables.frames import (
    attach_columns,
    build_key_columns,
    drop_internal_columns,
    group_rows,
    list_key_columns,
)
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN
from tidegate.runtime.udf_calls import iter_frame_batches
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.spec import WindowSpec

_TIMESTAMP_COLUMN = f"{INTERNAL_PREFIX}timestamp"
_NOT_REPLACED = -1


class ReplaceFiringsOperator(TableOperator):
    """Keeps event time and the positions of watermarks, so that another window can follow. It buffers nothing."""

    def __init__(self, context: OperatorContext, window_spec: WindowSpec) -> None:
        super().__init__(context)
        self._spec, self._table = window_spec, self.create_table("firings")

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for part, frame in iter_frame_batches(batch, self.context):
            yield self._add_deletions(part, frame) if len(part) else part.drop_records()
        self.watermark = batch.watermark_updates.get_final_watermark(self.watermark)
        self.remove_expired_state(self.watermark)

    def _add_deletions(self, batch: Batch, frame: pl.DataFrame) -> Batch:
        assigner = self._spec.assigner
        timestamps = np.full(len(batch), MAX_TIME) if batch.timestamps is None else batch.timestamps
        expiry = np.minimum(timestamps, MAX_TIME - self._spec.lateness - 1) + self._spec.lateness + 1
        keys = build_key_columns(batch, len(self._spec.key_names))
        new_rows = attach_columns(
            frame, [*keys, pl.Series(_TIMESTAMP_COLUMN, timestamps), pl.Series(EXPIRY_COLUMN, expiry)]
        )
        bound_columns = ["window_start", "window_end"] if assigner.clock else []
        search_keys = new_rows[keys.columns + ([] if assigner.merging else bound_columns)]
        old = self._table.find_matches(search_keys[group_rows(search_keys)[0]])
        rows, old_count = concat_frames([new_rows.clear(), old.rows, new_rows]), len(old.rows)

        successors = _find_next_equal_rows(rows[keys.columns + bound_columns[: 1 if assigner.merging else 2]])
        if assigner.merging:
            _find_covering_sessions(rows, successors, old_count)
        is_replaced = successors != _NOT_REPLACED
        self._table.update_rows(
            deleted_ids=old.row_ids[is_replaced[:old_count]], new_rows=new_rows.filter(~is_replaced[old_count:])
        )
        row_indices = np.concatenate((np.flatnonzero(is_replaced), np.arange(old_count, len(rows))))
        positions = np.concatenate((successors[is_replaced] - old_count, np.arange(len(batch))))
        order = np.argsort(positions, kind="stable")
        changes = rows[row_indices[order]]
        return replace(
            batch.take_rows(positions[order], drop_internal_columns(changes)),
            timestamps=None if batch.timestamps is None else changes[_TIMESTAMP_COLUMN].to_numpy(),
            weights=np.where(order < is_replaced.sum(), -1, 1),
        )


def _find_next_equal_rows(rows: pl.DataFrame) -> IntArray:
    _, groups = group_rows(rows)
    order, successors = np.argsort(groups, kind="stable"), np.full(len(rows), _NOT_REPLACED)
    has_successor = groups[order[:-1]] == groups[order[1:]]
    successors[order[:-1][has_successor]] = order[1:][has_successor]
    return successors


def _find_covering_sessions(rows: pl.DataFrame, successors: IntArray, old_count: int) -> None:
    """Set the successor of each remaining session that has merged into one with an earlier start."""
    key_columns = list_key_columns(rows)
    sessions = rows.select(*key_columns, start="window_start", end="window_end").with_row_index()
    covering = (
        sessions.filter(successors == _NOT_REPLACED)
        .join(sessions[old_count:], on=key_columns, nulls_equal=True)
        .filter(
            pl.col("index") < pl.col("index_right"),
            pl.col("start_right") < pl.col("start"),
            pl.col("end") <= pl.col("end_right"),
        )
        .group_by("index")
        .agg(pl.col("index_right").min())
    )
    successors[covering["index"].to_numpy()] = covering["index_right"].to_numpy()
