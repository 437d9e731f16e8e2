"""Turns records into a table: the latest row of each key."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.fields import Field, read_fields
from tidegate.runtime.rows import to_rows
from tidegate.runtime.tables.frames import (
    attach_columns,
    build_key_columns,
    drop_internal_columns,
    find_last_indices,
    find_null_keys,
    group_rows,
    match_rows,
)
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.tables.state_table import Matches
from tidegate.runtime.values.casts import cast_frame, concat_frames


class UpsertOperator(TableOperator):
    """A repeated record and the deletion of an unknown key change nothing."""

    def __init__(
        self, context: OperatorContext, *, keys: Sequence[Field], deleted: Field | None, state_ttl_ms: int | None
    ) -> None:
        super().__init__(context, state_ttl_ms)
        self._keys, self._deleted = keys, deleted
        self._table = self.create_table("latest")

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        for part, frame in self.iter_frames(batch):
            if (has_null_key := find_null_keys(build_key_columns(part, len(self._keys)))).any():
                self._reject_null_keys(part.filter_rows(has_null_key))
            # The sequence numbers track each record's index, because `deleted` may fail on some.
            indexed = Batch(part.records, keys=part.keys, sequence_numbers=np.arange(len(part)))
            indexed, is_deleted = self._read_deleted_flags(indexed.filter_rows(~has_null_key), frame)
            if len(indexed) and indexed.sequence_numbers is not None:
                rows = frame if len(indexed) == len(frame) else frame[indexed.sequence_numbers]
                yield self._upsert_rows(rows, build_key_columns(indexed, len(self._keys)), is_deleted)

    def _reject_null_keys(self, batch: Batch) -> None:
        error = DataError(f"Its primary key ({', '.join(map(str, self._keys))}) is null, so it identifies no row.")
        for record in to_rows(batch.records):
            self.context.handle_record_error(error, record)

    def _read_deleted_flags(self, batch: Batch, frame: pl.DataFrame) -> tuple[Batch, Mask]:
        field = self._deleted or (Field(DELETED_COLUMN) if DELETED_COLUMN in frame else None)
        if field is None or not len(batch):
            return batch, np.zeros(len(batch), np.bool_)
        batch, [flags] = read_fields([field], batch, self.context)
        if isinstance(flags, pl.Series) and flags.dtype == pl.Boolean:
            return batch, flags.fill_null(False).to_numpy()
        if isinstance(field.spec, str | int | pl.Expr) and (text := next((f for f in flags if type(f) is str), None)):
            raise DataError(
                f"Step {self.context.step!r}: deleted={field} must be true or false, but it is the text {text!r}. "
                'Compare it, as in deleted=tg.col("op") == "delete".'
            )
        return batch, np.fromiter(map(bool, flags), np.bool_, len(batch))

    def _upsert_rows(self, frame: pl.DataFrame, keys: pl.DataFrame, is_deleted: Mask) -> Batch:
        first_indices, groups = group_rows(keys)
        last_indices = find_last_indices(groups, len(first_indices))
        rows = attach_columns(drop_internal_columns(frame), keys.get_columns())
        self._table.widen_schema(rows.schema)
        rows = cast_frame(rows, self._table.schema)
        latest, old = rows[last_indices], self._table.find_matches(keys[first_indices])
        if UNCHANGED_COLUMN in frame:
            latest = _fill_unchanged_values(latest, rows, frame[UNCHANGED_COLUMN], groups, old)

        is_live = ~is_deleted[last_indices]
        is_repeat = np.zeros(len(latest), np.bool_)
        is_repeat[old.key_indices] = match_rows(drop_internal_columns(old.rows), latest[old.key_indices])
        is_repeat &= is_live
        is_replaced = ~is_repeat[old.key_indices]
        self._table.update_rows(deleted_ids=old.row_ids, new_rows=self.set_expiry(latest.filter(is_live)))
        deleted, inserted = old.rows.filter(is_replaced), latest.filter(is_live & ~is_repeat)
        weights = np.repeat([-1, 1], [len(deleted), len(inserted)])
        return Batch(drop_internal_columns(concat_frames([deleted, inserted])), weights=weights)


def _fill_unchanged_values(
    latest: pl.DataFrame, rows: pl.DataFrame, unchanged_names: pl.Series, groups: IntArray, old: Matches
) -> pl.DataFrame:
    """Take each unchanged value from the key's last row that has it, or else from its stored row."""
    for name in unchanged_names.explode().drop_nulls().unique():
        candidates = pl.concat([rows[name], old.rows[name], rows[name].clear(1)])
        sources = np.full(len(latest), len(candidates) - 1)
        sources[old.key_indices] = len(rows) + np.arange(len(old.rows))
        has_value = np.flatnonzero(~unchanged_names.list.contains(name).fill_null(False).to_numpy())
        last_indices = find_last_indices(groups[has_value], len(latest))
        sources[last_indices >= 0] = has_value[last_indices[last_indices >= 0]]
        latest = latest.with_columns(candidates.gather(sources))
    return latest
