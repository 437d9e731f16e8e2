"""The regular join. A change of one input is joined with the stored rows of the other: Δ(A ⋈ B) = ΔA ⋈ B + A' ⋈ ΔB.

An outer, semi or anti join also stores each row's number of matches, and changes its output when that passes zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask, to_int_array
from tidegate.runtime.changelog import INTERNAL_PREFIX, WEIGHT_COLUMN
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.frames import (
    attach_columns,
    build_change_batch,
    build_key_columns,
    drop_internal_columns,
    find_null_keys,
    get_weights,
    list_key_columns,
    sum_weights,
)
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.tables.multiset import find_count_changes
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.tables.state_table import StateTable
from tidegate.runtime.values.casts import concat_frames

_MATCH_COUNT_COLUMN = f"{INTERNAL_PREFIX}match_count"
_OUTPUT_BATCH_ROWS = 1 << 17

type _Changes = tuple[pl.DataFrame, IntArray]  # Rows and their weights.


@dataclass(frozen=True)
class _Side:
    index: int
    table: StateTable
    has_deletions: bool
    has_unique_keys: bool
    counts_matches: bool
    is_set: bool  # Only the existence of its rows matters, as for the right input of a semi join.

    def get_data_schema(self) -> dict[str, pl.DataType]:
        return {name: dtype for name, dtype in self.table.schema.items() if not name.startswith(INTERNAL_PREFIX)}

    def get_multiplicities(self, stored_rows: pl.DataFrame) -> IntArray | int:
        return stored_rows[WEIGHT_COLUMN].to_numpy() if self.has_deletions and not self.is_set else 1


class JoinOperator(TableOperator):
    def __init__(
        self,
        context: OperatorContext,
        *,
        layout: JoinLayout,
        key_count: int,
        condition: pl.Expr | None,
        has_deletions: tuple[bool, bool],
        has_unique_keys: tuple[bool, bool],
        state_ttl_ms: int | None,
    ) -> None:
        super().__init__(context, state_ttl_ms)
        self._layout, self._key_count = layout, key_count
        self._condition = None if condition is None else Field(condition)
        self._is_append = not any(has_deletions) and layout.how in ("inner", "semi")
        is_filter = not layout.has_pairs
        self._sides = [
            _Side(
                index,
                self.create_table(name),
                has_deletions[index],
                has_unique_keys[index],
                counts_matches=layout.pads_input(index) or (is_filter and index == 0),
                is_set=is_filter and index == 1,
            )
            for index, name in enumerate(("left", "right"))
        ]

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        side, other = self._sides[batch.input_index], self._sides[1 - batch.input_index]
        pending, row_count = list[_Changes](), 0
        for part, frame in self.iter_frames(batch):
            for changes in self._join_rows(side, other, part, frame):
                pending += [changes] if len(changes[1]) else []
                if (row_count := row_count + len(changes[1])) >= _OUTPUT_BATCH_ROWS:
                    yield self._build_output_batch(pending)
                    pending, row_count = [], 0
        if pending:
            yield self._build_output_batch(pending)

    def _build_output_batch(self, changes: list[_Changes]) -> Batch:
        frames, weights = zip(*changes)
        batch = build_change_batch(self._layout.add_expected_columns(concat_frames(frames)), np.concatenate(weights))
        return Batch(batch.records) if self._is_append else batch

    def _join_rows(self, side: _Side, other: _Side, batch: Batch, frame: pl.DataFrame) -> Iterator[_Changes]:
        keys, weights = build_key_columns(batch, self._key_count), get_weights(batch)
        rows = attach_columns(self._select_stored_columns(side, frame), keys.get_columns())
        self._widen_schema(side, rows.schema)
        if self._key_count and (has_null_key := find_null_keys(keys)).any():  # Such a row needs no state.
            null_key_rows, null_key_weights = rows.filter(has_null_key), weights[has_null_key]
            if side.has_deletions:
                indices, null_key_weights = sum_weights(null_key_rows, null_key_weights)
                null_key_rows = null_key_rows[indices]
            yield self._derive_unpaired_changes(side, null_key_rows, null_key_weights, 0 * null_key_weights)
            rows, weights = rows.filter(~has_null_key), weights[~has_null_key]
        changes = None
        if side.has_deletions or side.is_set:
            changes = find_count_changes(side.table, rows, weights, has_unique_keys=side.has_unique_keys)
            rows, old_counts, new_counts = changes.rows, changes.old_counts, changes.new_counts
            weights = np.sign(new_counts) - np.sign(old_counts) if side.is_set else new_counts - old_counts

        match_counts = np.zeros(len(rows), np.int64)
        yield from self._probe_table(side, other, rows, weights, match_counts)
        yield self._derive_unpaired_changes(side, rows, weights, match_counts)

        extra_columns = [pl.Series(_MATCH_COUNT_COLUMN, match_counts)] if side.counts_matches else []
        new_rows = changes.to_stored_rows(*extra_columns) if changes else rows.hstack(extra_columns)
        side.table.update_rows(deleted_ids=changes.old_row_ids if changes else None, new_rows=self.set_expiry(new_rows))

    def _select_stored_columns(self, side: _Side, frame: pl.DataFrame) -> pl.DataFrame:
        if not side.is_set:
            return frame
        names = self._condition.get_required_columns() if self._condition else set()
        return frame.select(n for n in frame.columns if names is None or {n, n + self._layout.suffix} & names)

    def _widen_schema(self, side: _Side, schema: pl.Schema) -> None:
        """Refuse a column that would change the name of another, because deletions must equal earlier output."""
        layout, left_table = self._layout, self._sides[0].table
        may_have_output = layout.pads_input(1) or (side.index == 0 and bool(left_table.schema))
        new_names = schema.keys() - side.table.schema.keys() - {*layout.merged_columns, *layout.left_schema}
        shared_names = new_names & self._sides[1 - side.index].get_data_schema().keys()
        if shared_names and may_have_output and layout.has_pairs:
            raise ConversionError(
                f"Both inputs have the column {min(shared_names)!r}, which was not known before the job ran. "
                "List the columns of the left input with select(...) before the join."
            )
        side.table.widen_schema(schema)

    def _probe_table(
        self, side: _Side, other: _Side, rows: pl.DataFrame, weights: IntArray, match_counts: IntArray
    ) -> Iterator[_Changes]:
        """Yield the changes that pairs with `rows` cause, and add each row's number of matches to `match_counts`."""
        probe_indices = np.flatnonzero(weights)
        keys, data = rows[list_key_columns(rows)], drop_internal_columns(rows)
        matched_ids, count_deltas = [to_int_array()], [to_int_array()]
        for indices, row_ids, stored_rows in other.table.iter_matches(keys.filter(weights != 0)):
            indices, pairs = probe_indices[indices], None
            if self._layout.has_pairs or self._condition:
                both = data[indices], drop_internal_columns(stored_rows)
                pairs = self._layout.combine_rows(both[side.index], both[other.index])
            multiplicities = np.broadcast_to(other.get_multiplicities(stored_rows), len(indices))
            if pairs is not None and self._condition:
                is_match = self._evaluate_condition(self._condition, pairs)
                indices, row_ids, multiplicities = indices[is_match], row_ids[is_match], multiplicities[is_match]
                pairs = pairs.filter(is_match)
            if side.counts_matches:
                np.add.at(match_counts, indices, multiplicities)
            if other.counts_matches:
                distinct_indices, totals = sum_weights(pl.DataFrame({"id": row_ids}), weights[indices])
                matched_ids.append(row_ids[distinct_indices])
                count_deltas.append(totals)
            if pairs is not None and self._layout.has_pairs:
                yield pairs, weights[indices] * multiplicities
        if len(row_ids := np.concatenate(matched_ids)):
            distinct_indices, totals = sum_weights(pl.DataFrame({"id": row_ids}), np.concatenate(count_deltas))
            if len(totals):
                yield self._update_match_counts(other, row_ids[distinct_indices], totals, is_exact=side.has_deletions)

    def _evaluate_condition(self, condition: Field, pairs: pl.DataFrame) -> Mask:
        values, kept_indices = condition.read_column(Batch(pairs), self.context)
        is_match = np.zeros(len(pairs), np.bool_)
        kept = slice(None) if kept_indices is None else kept_indices
        is_match[kept] = pl.Series(values).cast(pl.Boolean).fill_null(False).to_numpy()
        return is_match

    def _update_match_counts(self, side: _Side, row_ids: IntArray, deltas: IntArray, *, is_exact: bool) -> _Changes:
        """If matches are never deleted, `is_exact` is false, and a row is rewritten only for its first match."""
        rows = side.table.take_rows(row_ids)
        old_counts = rows[_MATCH_COUNT_COLUMN].to_numpy()
        new_counts = np.maximum(old_counts + deltas, 0)
        transitions = np.sign(new_counts) - np.sign(old_counts)
        is_rewritten = np.full(len(rows), is_exact) | (transitions != 0)
        new_rows = rows.with_columns(pl.Series(_MATCH_COUNT_COLUMN, new_counts)).filter(is_rewritten)
        side.table.update_rows(deleted_ids=row_ids[is_rewritten], new_rows=self.set_expiry(new_rows))
        weights = transitions * side.get_multiplicities(rows) * (1 if self._layout.how == "semi" else -1)
        return self._build_unpaired_rows(side, rows.filter(weights != 0)), weights[weights != 0]

    def _derive_unpaired_changes(
        self, side: _Side, rows: pl.DataFrame, weights: IntArray, match_counts: IntArray
    ) -> _Changes:
        if not side.counts_matches:
            return rows.clear(), to_int_array()
        is_output = (match_counts > 0) == (self._layout.how == "semi")
        return self._build_unpaired_rows(side, rows.filter(is_output)), weights[is_output]

    def _build_unpaired_rows(self, side: _Side, rows: pl.DataFrame) -> pl.DataFrame:
        data = drop_internal_columns(rows)
        if not self._layout.has_pairs:
            return data
        return self._layout.pad_rows(data, side.index, self._sides[1 - side.index].get_data_schema())
