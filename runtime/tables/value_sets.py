"""The distinct values of each group, for the aggregates that cannot be computed from a fixed-size accumulator."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray
from tidegate.runtime.changelog import WEIGHT_COLUMN
from tidegate.runtime.tables.multiset import find_count_changes
from tidegate.runtime.tables.partials import AggregateInput, GroupValues, Partials
from tidegate.runtime.tables.state_table import StateTable
from tidegate.runtime.values.casts import concat_frames, create_null_series
from tidegate.runtime.values.nested import build_lists, flatten_lists

_MIN_CANDIDATE_COUNT = 8


class ValueSets:
    """For `Min` and `Max`, a group's accumulator caches its first √n values in order, the candidates.

    A deleted extremum is replaced by the next candidate, and all n values are read only when no candidate is left.
    """

    def __init__(self, table: StateTable, aggregate_input: AggregateInput, *, has_deletions: bool) -> None:
        self._table, self._index, self._kinds = table, aggregate_input.index, aggregate_input.kinds
        self._needs_counts = has_deletions or "weights" in self._kinds

    def apply_partials(self, partials: Partials, old: pl.DataFrame) -> Iterator[pl.Series]:
        """Store the values of `partials`, and yield the new accumulator columns. `old` has a row for each key."""
        keys, changes = partials.keys, self._update_counts(partials)
        name = f"distinct {self._index}"
        old_sizes = old[name].fill_null(0).to_numpy() if name in old else np.zeros(len(keys), np.int64)
        sizes = old_sizes.copy()
        np.add.at(sizes, changes["group"].to_numpy(), changes["delta"].to_numpy())
        yield pl.Series(name, sizes)
        for kind in sorted(self._kinds & {"min_candidates", "max_candidates"}):
            name = f"{kind} {self._index}"
            lists = old[name] if name in old else create_null_series(name, pl.List(pl.Null), len(keys))
            candidates = _update_candidates(lists, old_sizes, changes, is_max=kind == "max_candidates")
            is_exhausted = (np.bincount(candidates["group"].to_numpy(), minlength=len(keys)) == 0) & (sizes > 0)
            if is_exhausted.any():
                values = self._read_values(keys, np.flatnonzero(is_exhausted))
                candidates = concat_frames([candidates, values.drop(WEIGHT_COLUMN)])
            limits = np.maximum(np.sqrt(sizes).astype(np.int64), _MIN_CANDIDATE_COUNT)
            yield _build_sorted_lists(candidates, limits, descending=kind == "max_candidates").alias(name)

    def _update_counts(self, partials: Partials) -> pl.DataFrame:
        """Return the values that enter or leave a group, with a `delta` of 1 or -1."""
        if (name := f"values {self._index}") not in partials.values_by_name:
            return pl.DataFrame(schema={"group": pl.Int64, "value": pl.Null, "delta": pl.Int64})
        groups, values, weights = partials.values_by_name[name]
        changes = find_count_changes(self._table, partials.keys[groups].hstack([values.alias("value")]), weights)
        if self._needs_counts:
            self._table.update_rows(deleted_ids=changes.old_row_ids, new_rows=changes.to_stored_rows())
        else:
            self._table.update_rows(new_rows=changes.rows.filter(changes.old_counts == 0))
        deltas = np.sign(changes.new_counts) - np.sign(changes.old_counts)
        columns = {"group": groups[changes.indices], "value": changes.rows["value"], "delta": deltas}
        return pl.DataFrame(columns).filter(deltas != 0)

    def _read_values(self, keys: pl.DataFrame, groups: IntArray) -> pl.DataFrame:
        matches = self._table.find_matches(keys[groups])
        if not len(matches.rows):
            return pl.DataFrame(
                schema={"group": pl.Int64, "value": self._table.schema.get("value", pl.Null), WEIGHT_COLUMN: pl.Int64}
            )
        return matches.rows.select(pl.Series("group", groups[matches.key_indices]), "value", WEIGHT_COLUMN)

    def read_weighted_values(self, keys: pl.DataFrame) -> GroupValues:
        """Return the distinct values of each key in ascending order, with their multiplicities."""
        rows = self._read_values(keys, np.arange(len(keys))).sort("group", "value")
        return GroupValues(rows["group"].to_numpy(), rows["value"], rows[WEIGHT_COLUMN].to_numpy())

    def delete_groups(self, keys: pl.DataFrame) -> None:
        self._table.update_rows(deleted_ids=self._table.find_matches(keys).row_ids)


def _update_candidates(lists: pl.Series, old_sizes: IntArray, changes: pl.DataFrame, *, is_max: bool) -> pl.DataFrame:
    """A new value after a group's last candidate is not one, unless all values of the group were candidates."""
    items, length_series = flatten_lists(lists)
    lengths = length_series.fill_null(0).to_numpy().astype(np.int64)
    old = pl.DataFrame({"group": np.repeat(np.arange(len(lists)), lengths), "value": items})
    # In sorted order, a deletion directly follows the candidate that it deletes.
    entries = concat_frames([old.with_columns(delta=pl.lit(0, pl.Int64)), changes])
    entries = entries.sort("group", "value", "delta", descending=[False, is_max, True])
    groups, deltas = entries["group"].to_numpy(), entries["delta"].to_numpy()
    is_before_last = np.cumsum(deltas == 0) < np.cumsum(lengths)[groups]
    is_added = (deltas > 0) & (is_before_last | (lengths == old_sizes)[groups])
    is_deleted = entries.select(
        (pl.col("delta").shift(-1) < 0)
        & pl.all_horizontal(pl.col("group", "value").shift(-1) == pl.col("group", "value"))
    )
    is_kept = (deltas == 0) & ~is_deleted.to_series().fill_null(False).to_numpy()
    return entries.filter(is_added | is_kept).drop("delta")


def _build_sorted_lists(candidates: pl.DataFrame, limits: IntArray, *, descending: bool) -> pl.Series:
    candidates = candidates.sort("group", "value", descending=[False, descending])
    groups = candidates["group"].to_numpy()
    lengths = np.bincount(groups, minlength=len(limits))
    ranks = np.arange(len(groups)) - (np.cumsum(lengths) - lengths)[groups]
    return build_lists(candidates["value"].filter(ranks < limits[groups]), pl.Series(np.minimum(lengths, limits)))
