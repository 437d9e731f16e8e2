"""The steps between a changelog and a sink."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.fields import Field
from tidegate.runtime.operator import Operator
from tidegate.runtime.tables.frames import (
    attach_columns,
    build_key_columns,
    consolidate_rows,
    drop_internal_columns,
    get_weights,
    list_key_columns,
)
from tidegate.runtime.tables.multiset import find_count_changes
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.udf_calls import iter_frame_batches
from tidegate.runtime.values.casts import concat_frames

_MIN_CONSOLIDATION_ROWS = 200_000
_OPERATIONS = pl.Series(["delete", "insert"])


class ToChangelogOperator(Operator):
    def __init__(self, context: OperatorContext, column: str, is_printed: bool) -> None:
        super().__init__(context)
        self._column, self._is_printed = column, is_printed

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for part, frame in iter_frame_batches(batch, self.context):
            while self._is_printed and self._column in frame:
                self._column += "_"
            if self._column in frame:
                raise DataError(f"to_changelog adds the column {self._column!r}, which exists. Rename it with select.")
            if not len(part):
                yield part.drop_records()
                continue
            operations = pl.lit("insert") if part.weights is None else _OPERATIONS.gather((part.weights + 1) >> 1)
            yield replace(part.with_records(frame.with_columns(operations.alias(self._column))), weights=None)


class NetChangesOperator(TableOperator):
    """Sums the weights of each row up to a barrier, and then emits the net changes as one batch, with their keys.

    The two halves of an update can arrive on different channels and in either order. Both precede the same barrier.
    """

    def __init__(self, context: OperatorContext, *, keys: Sequence[Field], has_unique_keys: bool) -> None:
        super().__init__(context)
        self._keys = keys
        self._live_keys = None if has_unique_keys else self.create_table("live keys")
        self._pending: list[tuple[pl.DataFrame, IntArray]] = []
        self._pending_row_count, self._row_limit = 0, _MIN_CONSOLIDATION_ROWS

    def process_batch(self, batch: Batch) -> Sequence[Batch]:
        for part, frame in self.iter_frames(batch):
            keys = build_key_columns(part, len(self._keys))
            self._pending.append((attach_columns(frame, keys.get_columns()), get_weights(part)))
            self._pending_row_count += len(part)
        if self._pending_row_count > self._row_limit:
            self._pending = [self._pop_net_changes()]
            self._pending_row_count = len(self._pending[0][1])
            self._row_limit = 2 * self._pending_row_count + _MIN_CONSOLIDATION_ROWS
        return ()

    def _pop_net_changes(self) -> tuple[pl.DataFrame, IntArray]:
        frames, weights = zip(*self._pending)
        self._pending, self._pending_row_count, self._row_limit = [], 0, _MIN_CONSOLIDATION_ROWS
        return consolidate_rows(concat_frames(frames), np.concatenate(weights))

    def flush_buffers(self) -> Iterator[Batch]:
        """A changelog has no event time and is never idle, so this is called only before a barrier."""
        if not self._pending:
            return
        rows, weights = self._pop_net_changes()
        keys = rows[list_key_columns(rows)]
        self._validate_unique_keys(keys, weights)
        if len(rows):
            yield Batch(drop_internal_columns(rows), keys=keys, weights=np.sign(weights))

    def _validate_unique_keys(self, keys: pl.DataFrame, weights: IntArray) -> None:
        if self._live_keys is None:
            return
        changes = find_count_changes(self._live_keys, keys, weights)
        if len(duplicates := changes.rows.filter(changes.new_counts > 1)):
            key = ", ".join(f"{field}={truncate_repr(value)}" for field, value in zip(self._keys, duplicates.row(0)))
            raise DataError(
                f"The table has more than one row with the sink's key {key}. "
                "Give the sink a key that identifies one row, or aggregate by this key first."
            )
        self._live_keys.update_rows(deleted_ids=changes.old_row_ids, new_rows=changes.to_stored_rows())
