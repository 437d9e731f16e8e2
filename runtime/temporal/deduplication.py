"""The first or the last row of each key."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.tables.frames import drop_internal_columns, find_last_indices, group_rows
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.temporal.operator import EventTimeOperator
from tidegate.runtime.temporal.timed_rows import (
    ORDER_COLUMNS,
    argsort_by_event_time,
    concat_rows,
    group_keys,
    iter_timed_rows,
    select_keys,
)


class FirstRowOperator(EventTimeOperator):
    """Appends each key's first row. Its state has only the keys."""

    def __init__(
        self, context: OperatorContext, key_count: int, uses_event_time: bool, state_ttl_ms: int | None
    ) -> None:
        super().__init__(context, key_count, state_ttl_ms=state_ttl_ms, uses_event_time=uses_event_time)
        self._seen_keys = self.create_table("keys")
        # With a TTL, a later row can be the first one after its key has expired.
        self.create_buffer("input", None if state_ttl_ms else lambda rows: rows[_find_first_indices(rows)])

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        [rows] = inputs
        indices = _find_first_indices(rows)
        rows = rows[np.delete(indices, self._seen_keys.find_matches(select_keys(rows)[indices]).key_indices)]
        self._seen_keys.update_rows(new_rows=self.set_expiry(select_keys(rows)))
        yield rows


def _find_first_indices(rows: pl.DataFrame) -> IntArray:
    order = argsort_by_event_time(rows)
    return order[group_rows(select_keys(rows)[order])[0]]


class LastRowOperator(TableOperator):
    """Emits a changelog of each key's last row. A row that arrives after a later one is ignored, so none is late."""

    def __init__(
        self, context: OperatorContext, key_count: int, uses_event_time: bool, state_ttl_ms: int | None
    ) -> None:
        super().__init__(context, state_ttl_ms)
        self._key_count, self._uses_event_time = key_count, uses_event_time
        self._last_rows = self.create_table("last")

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        for part, rows in iter_timed_rows(batch, {}, self._key_count, self.context):
            if len(part):
                yield self._apply_rows(rows if self._uses_event_time else rows.drop(ORDER_COLUMNS, strict=False))

    def _apply_rows(self, rows: pl.DataFrame) -> Batch:
        keys, [groups] = group_keys(rows)
        old_groups, old_ids, old_rows = self._last_rows.find_matches(keys)
        rows, groups = concat_rows([old_rows, self.set_expiry(rows)]), np.concatenate((old_groups, groups))
        order = argsort_by_event_time(rows) if self._uses_event_time else np.arange(len(rows))
        last_indices = order[find_last_indices(groups[order], len(keys))]
        is_replaced = last_indices >= len(old_ids)
        deleted, new_rows = np.flatnonzero(is_replaced[old_groups]), rows[last_indices[is_replaced]]
        self._last_rows.update_rows(deleted_ids=old_ids[deleted], new_rows=new_rows)
        changes = drop_internal_columns(rows)[deleted].vstack(drop_internal_columns(new_rows))
        return Batch(changes, weights=np.repeat([-1, 1], [len(deleted), len(new_rows)]))
