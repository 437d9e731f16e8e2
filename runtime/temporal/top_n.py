"""The best rows of each key: of an append-only stream, of a changelog, or of each window."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.changelog import INTERNAL_PREFIX, WEIGHT_COLUMN
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.frames import (
    build_change_batch,
    consolidate_rows,
    drop_internal_columns,
    get_weights,
    group_rows,
)
from tidegate.runtime.tables.multiset import find_count_changes
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN
from tidegate.runtime.temporal.operator import EventTimeOperator
from tidegate.runtime.temporal.ordering import argsort_columns, find_run_starts, get_start_indices
from tidegate.runtime.temporal.ranking import Ranker
from tidegate.runtime.temporal.timed_rows import (
    ORDER_COLUMNS,
    TIME_COLUMN,
    concat_rows,
    get_integers,
    group_keys,
    iter_timed_rows,
    select_keys,
)
from tidegate.runtime.windows.spec import WindowSpec

_BOUNDARY_COLUMN = f"{INTERNAL_PREFIX}boundary"
_MIN_SPARE_ROWS = 8


class _TopNOperator(TableOperator):
    def __init__(self, context: OperatorContext, key_count: int, ranker: Ranker, state_ttl_ms: int | None) -> None:
        super().__init__(context, state_ttl_ms)
        self._key_count, self._ranker = key_count, ranker

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        for part, rows in iter_timed_rows(batch, self._ranker.fields, self._key_count, self.context):
            if len(part):
                yield self.apply_rows(rows.drop(ORDER_COLUMNS, strict=False), get_weights(part))

    def apply_rows(self, rows: pl.DataFrame, weights: IntArray) -> Batch:
        raise NotImplementedError


class AppendTopNOperator(_TopNOperator):
    """Stores only the rows in the result, because a row that leaves it cannot return."""

    def __init__(self, context: OperatorContext, key_count: int, ranker: Ranker, state_ttl_ms: int | None) -> None:
        super().__init__(context, key_count, ranker, state_ttl_ms)
        self._top = self.create_table("top")

    def apply_rows(self, rows: pl.DataFrame, weights: IntArray) -> Batch:
        ranker = self._ranker
        keys, [groups] = group_keys(rows)
        old_groups, old_ids, old_rows = self._top.find_matches(keys)
        rows = concat_rows([old_rows, rows])
        new = ranker.sort_groups(rows, np.concatenate((old_groups, groups)), partial_from=len(old_ids))
        old = new.filter_rows(new.indices < len(old_ids))
        old_ranks, new_ranks = np.zeros((2, len(rows)), np.int64)  # 0 for a row that is not in the result.
        old_ranks[old.indices] = old.compute_ranks(ranker.ranking)
        new_ranks[new.indices] = new.compute_ranks(ranker.ranking)
        new_ranks[new_ranks > ranker.n] = 0
        is_changed = old_ranks != new_ranks if ranker.rank_column else (old_ranks > 0) != (new_ranks > 0)
        deleted = np.flatnonzero(is_changed & (old_ranks > 0))
        inserted = new.indices[(is_changed & (new_ranks > 0))[new.indices]]
        if self.state_ttl_ms is None:
            deleted_ids, new_rows = old_ids[new_ranks[: len(old_ids)] == 0], rows[inserted[inserted >= len(old_ids)]]
        else:  # A key's rows expire together, because the rank of each follows from the others.
            deleted_ids, new_rows = old_ids, self.set_expiry(rows.filter(new_ranks > 0))
        self._top.update_rows(deleted_ids=deleted_ids, new_rows=new_rows)
        changes = drop_internal_columns(rows)[np.concatenate((deleted, inserted))]
        changes = ranker.add_ranks(changes, np.concatenate((old_ranks[deleted], new_ranks[inserted])))
        return Batch(changes, weights=np.repeat([-1, 1], [len(deleted), len(inserted)]))


class ChangelogTopNOperator(_TopNOperator):
    """Stores every row, and a copy of each key's *head*: its result and some spare rows, which replace deleted ones.

    If a key has more rows, its head ends with a *boundary*, the first of those. A change reads only the head. All rows
    of the key are read only if the boundary would enter the result.
    """

    def __init__(self, context: OperatorContext, key_count: int, ranker: Ranker, state_ttl_ms: int | None) -> None:
        super().__init__(context, key_count, ranker, state_ttl_ms)
        self._rows, self._heads = self.create_table("all"), self.create_table("heads")

    def apply_rows(self, rows: pl.DataFrame, weights: IntArray) -> Batch:
        changes = find_count_changes(self._rows, rows, weights)
        self._rows.update_rows(deleted_ids=changes.old_row_ids, new_rows=self.set_expiry(changes.to_stored_rows()))
        if not len(changes.rows):
            return Batch([])
        old_groups, old_ids, old_heads = self._heads.find_matches(group_keys(changes.rows)[0])
        old_heads = old_heads.drop(EXPIRY_COLUMN, strict=False)
        heads, counts = consolidate_rows(
            concat_rows([old_heads, _clear_boundary_flags(changes.rows)]),
            np.concatenate((np.ones(len(old_ids), np.int64), changes.new_counts - changes.old_counts)),
        )
        heads = heads[np.repeat(np.arange(len(heads)), np.maximum(counts, 0))]
        # A head may keep the size that `_read_heads` gave it.
        heads, top = self._trim_heads(heads, int(np.bincount(old_groups).max(initial=1)) - 1)
        if len(exhausted_keys := select_keys(top).filter(top[_BOUNDARY_COLUMN])):
            _, [groups, exhausted_groups] = group_keys(heads, exhausted_keys)
            heads = concat_rows([heads.filter(~np.isin(groups, exhausted_groups)), self._read_heads(exhausted_keys)])
            heads, top = self._trim_heads(heads, len(heads))
        self._heads.update_rows(deleted_ids=old_ids, new_rows=self.set_expiry(heads))
        old_top = (
            self._ranker.select_top(old_heads, self._ranker.sort_groups(old_heads, old_groups))
            if len(old_ids)
            else top.clear()
        )
        results = drop_internal_columns(concat_rows([old_top, top]))
        return build_change_batch(*consolidate_rows(results, np.repeat([-1, 1], [len(old_top), len(top)])))

    def _read_heads(self, keys: pl.DataFrame) -> pl.DataFrame:
        """A head has about the square root of its key's rows, which balances the costs of reading it and them."""
        heads, row_count = pl.DataFrame(), 0
        for _, _, rows in self._rows.iter_matches(keys):
            indices = np.repeat(np.arange(len(rows)), get_integers(rows, WEIGHT_COLUMN))
            rows = _clear_boundary_flags(rows.drop(WEIGHT_COLUMN, EXPIRY_COLUMN, strict=False)[indices])
            row_count += len(rows)
            heads, _ = self._trim_heads(
                concat_rows([heads, rows]), self._ranker.n + int(4 * (row_count / len(keys)) ** 0.5)
            )
        return heads

    def _trim_heads(self, rows: pl.DataFrame, capacity: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the heads of `rows`, and the results. Those are valid for the keys that have no boundary in them."""
        if not len(rows):
            return rows, self._ranker.add_ranks(rows, np.zeros(0, np.int64))
        ranker = self._ranker
        ordered = ranker.sort_groups(rows, group_keys(rows)[1][0])
        is_boundary = rows[_BOUNDARY_COLUMN].to_numpy()[ordered.indices] | (
            (ordered.compute_ranks("row_number") > max(capacity, ranker.n + _MIN_SPARE_ROWS))
            & (ordered.compute_ranks(ranker.ranking) > ranker.n)
        )
        earlier_boundaries = np.cumsum(is_boundary) - is_boundary
        is_kept = earlier_boundaries == earlier_boundaries[get_start_indices(find_run_starts([ordered.groups]))]
        ordered = ordered.filter_rows(is_kept)
        heads = rows[ordered.indices].with_columns(pl.Series(_BOUNDARY_COLUMN, is_boundary[is_kept]))
        return heads, ranker.select_top(heads, ordered._replace(indices=np.arange(len(heads))))


def _clear_boundary_flags(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.hstack([pl.Series(_BOUNDARY_COLUMN, np.zeros(len(rows), np.bool_))])


class WindowTopNOperator(EventTimeOperator):
    """Ranks the rows of each key and timestamp, and emits the best when the watermark passes that timestamp."""

    def __init__(self, context: OperatorContext, key_count: int, ranker: Ranker, window: WindowSpec | None) -> None:
        super().__init__(context, key_count, window=window)
        self._ranker = ranker
        self._unranked = Ranker(ranker.n, ranker.order_by, ranker.ranking)
        self.create_buffer("input", lambda rows: self._select_top(rows, self._unranked))

    def get_input_fields(self, input_index: int) -> dict[str, Field]:
        return self._ranker.fields

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        top = self._select_top(inputs[0], self._ranker)
        yield top[argsort_columns([get_integers(top, TIME_COLUMN)])]

    def _select_top(self, rows: pl.DataFrame, ranker: Ranker) -> pl.DataFrame:
        _, groups = group_rows(select_keys(rows).hstack([rows[TIME_COLUMN]]))
        return ranker.select_top(rows, ranker.sort_groups(rows, groups, partial_from=0))
