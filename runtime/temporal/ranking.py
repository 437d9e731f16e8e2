"""Sorts the rows of each group, and ranks them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.frames import drop_internal_columns
from tidegate.runtime.temporal.ordering import (
    argsort_columns,
    encode_order,
    find_run_starts,
    get_start_indices,
    is_run_end,
)
from tidegate.runtime.temporal.specs import Ranking, SortKey
from tidegate.runtime.temporal.timed_rows import argsort_by_values


class SortedGroups(NamedTuple):
    """Rows by group and then by rank. Peers are rows of one group with equal sort keys."""

    indices: IntArray
    groups: IntArray
    peer_ids: IntArray

    def filter_rows(self, mask: Mask) -> SortedGroups:
        return SortedGroups(self.indices[mask], self.groups[mask], self.peer_ids[mask])

    def compute_ranks(self, ranking: Ranking) -> IntArray:
        group_starts = get_start_indices(find_run_starts([self.groups]))
        if ranking == "row_number":
            return np.arange(1, len(group_starts) + 1) - group_starts
        is_new_peer = find_run_starts([self.peer_ids])
        numbers = get_start_indices(is_new_peer) if ranking == "rank" else np.cumsum(is_new_peer)
        ranks: IntArray = numbers - numbers[group_starts] + 1
        return ranks


@dataclass(frozen=True)
class Ranker:
    """Rows with equal sort keys are ordered by their values, so that no result depends on the order of arrival."""

    n: int
    order_by: tuple[SortKey, ...]
    ranking: Ranking = "row_number"
    rank_column: str | None = None

    @property
    def fields(self) -> dict[str, Field]:
        """The sort keys, by the names of the columns that rows must have for them."""
        return {f"{INTERNAL_PREFIX}sort_{index}": key.field for index, key in enumerate(self.order_by)}

    def sort_groups(self, rows: pl.DataFrame, groups: IntArray, *, partial_from: int | None = None) -> SortedGroups:
        """From the index `partial_from`, a row whose rank exceeds `n` is ordered only by the first sort key."""
        columns = [
            column.fill_nan(None) if column.dtype.is_float() else column for column in map(rows.get_column, self.fields)
        ]
        codes = [groups]
        for column, key in zip(columns[:1], self.order_by):
            codes += encode_order(column, descending=key.descending, nulls_last=key.nulls_last)
        order = argsort_columns(codes)
        sorted_codes = [code[order] for code in codes]
        is_start = find_run_starts(sorted_codes)
        is_tied = ~(is_start & is_run_end(is_start))
        run_ids = np.cumsum(is_start)
        if partial_from is not None:
            ranks = SortedGroups(order, sorted_codes[0], run_ids).compute_ranks(
                "dense_rank" if self.ranking == "dense_rank" else "rank"
            )
            is_tied &= (ranks <= self.n) | (order < partial_from)
        if not len(positions := np.flatnonzero(is_tied)):
            return SortedGroups(order, sorted_codes[0], run_ids)
        tied = order[positions]
        order[positions] = tied = tied[
            argsort_by_values(
                drop_internal_columns(rows)[tied],
                [pl.Series(run_ids[positions]), *(column.gather(tied) for column in columns[1:])],
                [False, *(key.descending for key in self.order_by[1:])],
                [True, *(key.nulls_last for key in self.order_by[1:])],
            )
        ]
        for column in columns[1:] if self.ranking != "row_number" else ():
            values = column.gather(tied)
            is_start[positions[1:]] |= values[1:].ne_missing(values[:-1]).to_numpy()
        return SortedGroups(order, sorted_codes[0], np.cumsum(is_start))

    def select_top(self, rows: pl.DataFrame, sorted_groups: SortedGroups) -> pl.DataFrame:
        """Return the rows whose rank is at most `n`, in order, with the rank column."""
        ranks = sorted_groups.compute_ranks(self.ranking)
        return self.add_ranks(rows[sorted_groups.indices[ranks <= self.n]], ranks[ranks <= self.n])

    def add_ranks(self, rows: pl.DataFrame, ranks: IntArray) -> pl.DataFrame:
        return rows.with_columns(pl.Series(self.rank_column, ranks)) if self.rank_column else rows
