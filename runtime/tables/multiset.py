"""Distinct rows with their multiplicities, so that finding or deleting a row does not depend on its duplicates."""

from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray
from tidegate.runtime.changelog import INTERNAL_PREFIX, WEIGHT_COLUMN
from tidegate.runtime.tables.frames import list_key_columns, match_rows, sum_weights
from tidegate.runtime.tables.state_table import Matches, StateTable
from tidegate.runtime.values.casts import cast_frame


class CountChanges(NamedTuple):
    """Distinct rows whose multiplicity changes."""

    rows: pl.DataFrame
    indices: IntArray  # Of each row's first occurrence in the input.
    old_counts: IntArray
    new_counts: IntArray
    old_row_ids: IntArray  # Of the rows whose old count is not 0.

    def to_stored_rows(self, *extra_columns: pl.Series) -> pl.DataFrame:
        """Return the rows that replace `old_row_ids` in the table."""
        return self.rows.hstack([pl.Series(WEIGHT_COLUMN, self.new_counts), *extra_columns]).filter(self.new_counts > 0)


def find_count_changes(
    table: StateTable, rows: pl.DataFrame, weights: IntArray, *, has_unique_keys: bool = False
) -> CountChanges:
    """Return the effect of adding `weights` to `rows` in a `table` that has each count in `WEIGHT_COLUMN`.

    The deletion of a row that is not in the table is ignored. Internal columns that `rows` lacks are not compared.
    With `has_unique_keys`, rows are found by their keys, so that a table that is searched by key needs no second index.
    """
    table.widen_schema(rows.schema)
    identifying_schema = {
        name: dtype for name, dtype in table.schema.items() if name in rows or not name.startswith(INTERNAL_PREFIX)
    }
    indices, weights = sum_weights(rows := cast_frame(rows, identifying_schema), weights)
    rows = rows if len(indices) == len(rows) else rows[indices]
    matches = _find_rows_by_key(table, rows) if has_unique_keys else table.find_matches(rows)
    old_counts = np.zeros(len(rows), np.int64)
    if len(matches.rows):
        old_counts[matches.key_indices] = matches.rows[WEIGHT_COLUMN].to_numpy() if WEIGHT_COLUMN in matches.rows else 1
    new_counts = np.maximum(old_counts + weights, 0)
    if not (is_changed := old_counts != new_counts).all():
        rows, old_counts, new_counts = rows.filter(is_changed), old_counts[is_changed], new_counts[is_changed]
        indices = indices[is_changed]
    return CountChanges(rows, indices, old_counts, new_counts, matches.row_ids)


def _find_rows_by_key(table: StateTable, rows: pl.DataFrame) -> Matches:
    key_indices, row_ids, stored_rows = matches = table.find_matches(rows[list_key_columns(rows)])
    if not len(row_ids):
        return matches
    is_equal = match_rows(rows[key_indices], stored_rows)
    return Matches(key_indices[is_equal], row_ids[is_equal], stored_rows.filter(is_equal))
