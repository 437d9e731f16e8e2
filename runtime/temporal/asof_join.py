"""Joins each left row with the latest right row of its key at or before its event time."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.frames import drop_internal_columns
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.temporal.join_operator import TimeJoinOperator
from tidegate.runtime.temporal.ordering import (
    argsort_columns,
    find_run_starts,
    get_start_indices,
    is_run_end,
    search_columns,
)
from tidegate.runtime.temporal.timed_rows import concat_rows, get_precise_times, group_keys, sort_by_event_time


class AsOfJoinOperator(TimeJoinOperator):
    """Stores the latest version of each key. A right row for which `deleted` is true ends its key's version."""

    def __init__(
        self,
        context: OperatorContext,
        key_count: int,
        layout: JoinLayout,
        condition: pl.Expr | None,
        deleted: Field | None,
        state_ttl_ms: int | None,
    ) -> None:
        super().__init__(context, key_count, layout, condition, state_ttl_ms=state_ttl_ms)
        self._deleted = deleted
        self._versions = self.create_table("versions")

    def get_input_fields(self, input_index: int) -> dict[str, Field]:
        return {DELETED_COLUMN: self._deleted} if self._deleted and input_index else {}

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        left, right = map(sort_by_event_time, inputs)
        keys, [left_groups, right_groups] = group_keys(left, right)
        old_groups, old_ids, old_rows = self._versions.find_matches(keys)
        self._versions.widen_schema(right.schema)
        versions = concat_rows([old_rows, self.set_expiry(right) if len(right) else right])
        groups = np.concatenate((old_groups, right_groups))
        order = argsort_columns([groups])
        is_live = self.find_matchable_keys(keys)[groups]
        if DELETED_COLUMN in versions:
            is_live &= ~versions[DELETED_COLUMN].cast(pl.Boolean).fill_null(False).to_numpy()

        is_first = find_run_starts([groups[order]])
        if UNCHANGED_COLUMN in right:
            versions = _fill_unchanged_values(versions, order, is_first)
        latest = order[is_run_end(is_first)]
        self._versions.update_rows(
            deleted_ids=old_ids[np.isin(old_groups, right_groups)],
            new_rows=versions[latest[(latest >= len(old_ids)) & is_live[latest]]],
        )
        if not len(left):
            return
        indices = np.full(len(left), -1)
        if len(versions):
            sorted_versions = [column[order] for column in (groups, *get_precise_times(versions))]
            positions = search_columns(sorted_versions, [left_groups, *get_precise_times(left)], "right") - 1
            found = order[positions]
            indices = np.where((positions >= 0) & (groups[found] == left_groups) & is_live[found], found, -1)
        yield self._join_versions(left, drop_internal_columns(versions), indices)

    def _join_versions(self, left: pl.DataFrame, versions: pl.DataFrame, indices: IntArray) -> pl.DataFrame:
        """`indices` has the version of each left row, or -1."""
        records, has_version = drop_internal_columns(left), indices >= 0
        if self.condition is not None and has_version.any():
            pairs = self.layout.combine_rows(records.filter(has_version), versions[indices[has_version]])
            has_version[has_version] = self.evaluate_condition(pairs)
        if self.layout.how == "inner":
            left, indices = left.filter(has_version), indices[has_version]
            return self.build_results(self.layout.combine_rows(drop_internal_columns(left), versions[indices]), left)
        if not has_version.any():
            return self.pad_rows(left, 0, self._versions.schema)
        padded_versions = versions.vstack(versions.clear(1)).rechunk()[np.where(has_version, indices, len(versions))]
        return self.build_results(self.layout.combine_rows(records, padded_versions), left)


def _fill_unchanged_values(versions: pl.DataFrame, order: IntArray, is_first: Mask) -> pl.DataFrame:
    """Take each value that a change source omitted from the key's previous version. `order` sorts them by key."""
    unchanged_names, sources = versions[UNCHANGED_COLUMN], np.empty_like(order)
    for name in unchanged_names.explode().drop_nulls().unique():
        is_unchanged = unchanged_names.list.contains(name).fill_null(False).to_numpy()
        sources[order] = order[get_start_indices(is_first | ~is_unchanged[order])]
        versions = versions.with_columns(versions[name].gather(sources))
    return versions.drop(UNCHANGED_COLUMN)
