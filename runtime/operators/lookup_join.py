"""Joins a stream with a table that each worker loads into memory."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.column_names import resolve_column_names
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError, PlanError
from tidegate.runtime.operator import Operator
from tidegate.runtime.operators.source import create_read_context
from tidegate.runtime.optional_fields import add_absent_fields, record_seen_fields
from tidegate.runtime.projection import Projection
from tidegate.runtime.rows import to_frame
from tidegate.runtime.source import Source
from tidegate.runtime.udf_calls import iter_frame_batches
from tidegate.runtime.values.casts import cast_or_null, concat_frames
from tidegate.runtime.values.dtypes import are_comparable


def infer_lookup_schema(stream: pl.Schema | None, table: pl.Schema | None, on: list[str]) -> pl.Schema | None:
    """Return the stream's columns followed by the table's. A table column with a duplicate name gets "_right"."""
    if not on:
        raise PlanError('lookup requires at least one key column, such as on="id".')
    if table is not None:
        table = pl.Schema(zip(resolve_column_names(table.names(), on), table.dtypes()))
    for input_name, schema in ("stream", stream), ("table", table):
        if schema is not None and (unknown := [name for name in on if name not in schema]):
            raise PlanError(
                f"lookup: the {input_name} has no column {unknown[0]!r}. Its columns are: {', '.join(schema)}."
            )
    if stream is None or table is None:
        return None
    for name in on:
        if not are_comparable(stream[name], table[name]):
            raise PlanError(
                f"lookup: {name!r} is {stream[name]} in the stream and {table[name]} in the table, so nothing would "
                f'match. Use the same type, for example with types={{"{name}": str}} on the numeric source.'
            )
    columns = dict(stream)
    for name, dtype in table.items():
        if name not in on:
            while name in columns:
                name += "_right"
            columns[name] = dtype
    return pl.Schema(columns)


@dataclass(frozen=True)
class LookupQuery:
    """Makes a lookup relational: the table is computed from the source, and a key can match several rows."""

    table_steps: tuple[Projection | pl.Expr, ...]  # An expression is a filter.
    condition: pl.Expr | None  # Over the joined columns. A pair for which it is not true does not match.

    def compute_table(self, rows: pl.DataFrame) -> pl.DataFrame:
        for step in self.table_steps:
            rows = step(rows) if isinstance(step, Projection) else rows.filter(step)
        return rows


class LookupJoinOperator(Operator):
    """Adds the table's columns to each record. With `how="inner"`, records that match no row are dropped.

    A Polars join would process the whole table for every batch, so the key hashes are sorted once and binary-searched.
    """

    def __init__(
        self, context: OperatorContext, source: Source[Any], on: list[str], how: Literal["left", "inner"]
    ) -> None:
        super().__init__(context)
        self._source, self._on, self._how = source, on, how

    def open(self) -> None:
        schema = self._source.schema()
        table = concat_frames([pl.DataFrame(schema=schema), *self._read_table()])
        if not table.width:
            table = pl.DataFrame(schema=dict.fromkeys(self._on, pl.Null))
        table.columns = resolve_column_names(table.columns, self._on)
        self._infer_output_schema(None, table)
        table = table.drop_nulls(self._on)
        self._index_table(table)

    def _index_table(self, table: pl.DataFrame) -> None:
        keys = table[self._on]
        if len(duplicates := keys.filter(keys.is_duplicated())):
            raise DataError(
                f"Step {self.context.step!r}: {self._source.describe()} has more than one row for "
                f"{duplicates.row(0, named=True)}. Remove the duplicates, or add a key column to on=."
            )
        self._seed = next(seed for seed in count() if keys.hash_rows(seed).n_unique() == len(keys))
        order = (hashes := keys.hash_rows(self._seed)).arg_sort()
        self._hashes, self._table = hashes[order].to_numpy(), table[order].rechunk()

    def _read_table(self) -> Iterator[pl.DataFrame]:
        read_context = create_read_context(self.context)
        read_context.lookup_columns = self._on
        for split in self._source.splits():
            reader = self._source.open(split, None, read_context)
            try:
                while (chunk := reader.read(1 << 20)) is not None:
                    for location, reason, text in chunk.rejected:  # Skipping a row would corrupt every matching record.
                        raise DataError(f"{location}: {reason}\n  {text[:500]}")
                    if len(chunk.records) or (isinstance(chunk.records, pl.DataFrame) and chunk.records.width):
                        yield to_frame(chunk.records)
                    else:
                        time.sleep(0.001)
            finally:
                reader.close()

    def process_batch(self, batch: Batch) -> Iterable[Batch]:
        for frame_batch, frame in iter_frame_batches(batch, self.context):
            yield self._join_frame(frame_batch, frame) if len(frame_batch) else frame_batch

    def _join_frame(self, batch: Batch, frame: pl.DataFrame) -> Batch:
        record_seen_fields(frame, self.context)
        if any(name not in frame for name in self._on):
            frame = add_absent_fields(frame, map(pl.col, self._on), self.context)
        names = list(self._infer_output_schema(frame, self._table) or ())[frame.width :]
        rows = self._find_row_indices(frame[self._on])
        if self._how == "inner" and rows.has_nulls():
            matched_indices = np.flatnonzero(rows.is_not_null().to_numpy())
            batch, rows = batch.take_rows(matched_indices, frame := frame[matched_indices]), rows.drop_nulls()
        added = (column for column in self._table if column.name not in self._on)
        return batch.with_records(frame.hstack([column.gather(rows).alias(n) for n, column in zip(names, added)]))

    def _find_row_indices(self, keys: pl.DataFrame) -> pl.Series:
        """Return the table row index for each key, or null if there is no match."""
        if not len(self._hashes):
            return pl.Series(dtype=pl.Int64).clear(len(keys))
        cast_keys = pl.DataFrame([cast_or_null(key, self._table[key.name].dtype) for key in keys])
        indices = np.searchsorted(self._hashes, cast_keys.hash_rows(self._seed).to_numpy())
        rows = pl.Series(np.minimum(indices, len(self._hashes) - 1))
        for key in cast_keys:
            rows = rows.set((self._table[key.name].gather(rows) != key).fill_null(True), None)
        return rows

    def _infer_output_schema(self, stream: pl.DataFrame | None, table: pl.DataFrame) -> pl.Schema | None:
        try:
            return infer_lookup_schema(None if stream is None else stream.schema, table.schema, self._on)
        except PlanError as error:
            raise DataError(f"Step {self.context.step!r}: {error}") from None


class LookupQueryOperator(LookupJoinOperator):
    """The indexed table has one row for each key, with the range of that key's rows in `_rows`."""

    def __init__(self, context: OperatorContext, query: LookupQuery, **options: Any) -> None:
        super().__init__(context, **options)
        self._query = query

    def open(self) -> None:
        rows = concat_frames([pl.DataFrame(schema=self._source.schema()), *self._read_table()])
        self._rows = self._query.compute_table(rows).drop_nulls(self._on).sort(self._on).rechunk()
        ranges = self._rows[self._on].with_row_index("first").group_by(self._on).agg(pl.min("first"), count=pl.len())
        self._index_table(ranges.cast({"first": pl.Int64, "count": pl.Int64}))
        self._rows = self._rows.drop(self._on)

    def _join_frame(self, batch: Batch, frame: pl.DataFrame) -> Batch:
        groups = self._find_row_indices(frame[self._on])
        firsts, counts = (self._table[name].gather(groups).fill_null(0).to_numpy() for name in ("first", "count"))
        indices = np.repeat(np.arange(len(frame)), counts)
        rows = pl.Series(np.arange(len(indices)) + np.repeat(firsts - counts.cumsum() + counts, counts))
        if self._query.condition is not None:
            pairs = self._combine_rows(frame, indices, rows).with_columns(self._query.condition.alias("\0"))
            is_match = pairs["\0"].fill_null(False)
            indices, rows = indices[is_match.to_numpy()], rows.filter(is_match)
        if self._how == "left":
            unmatched = np.flatnonzero(np.bincount(indices, minlength=len(frame)) == 0)
            order = np.argsort(indices := np.concatenate((indices, unmatched)), kind="stable")
            indices, rows = indices[order], rows.extend_constant(None, len(unmatched)).gather(order)
        return batch.take_rows(indices, self._combine_rows(frame, indices, rows))

    def _combine_rows(self, frame: pl.DataFrame, indices: IntArray, rows: pl.Series) -> pl.DataFrame:
        return frame[indices].hstack([column.gather(rows) for column in self._rows])
