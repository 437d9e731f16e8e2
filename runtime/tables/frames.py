"""Operations on the frames that relational operators receive, store and emit."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.changelog import INTERNAL_PREFIX, WEIGHT_COLUMN
from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.tables.hash_index import group_hashes
from tidegate.runtime.values.casts import cast_or_null
from tidegate.runtime.values.dtypes import are_comparable, iter_leaf_dtypes, unify_schemas
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.wire.batch_codec import decode_frame, encode_frame

KEY_PREFIX = f"{INTERNAL_PREFIX}key_"


def build_key_columns(batch: Batch, key_count: int) -> pl.DataFrame:
    """Return the keys of a shuffled `batch` as columns. With a `key_count` of 0, there is one constant column."""
    if isinstance(batch.keys, pl.DataFrame):
        columns = batch.keys.get_columns()
    else:
        keys = batch.list_keys()
        is_composite = key_count > 1 or all(isinstance(key, tuple) for key in keys)
        columns = list(map(_convert_keys, zip(*keys) if keys and is_composite else [keys]))
    return pl.DataFrame([column.alias(f"{KEY_PREFIX}{index}") for index, column in enumerate(columns)])


def _convert_keys(keys: Sequence[Any]) -> pl.Series:
    """A stored key must have the hash of the original, or rescaling would move its row to another subtask."""
    column = to_series("key", list(keys))
    has_enums = any(issubclass(each, Enum) and not issubclass(each, str | int) for each in set(map(type, keys)))
    if has_enums or column.dtype.is_nested():
        raise ConversionError(
            f"A table's key must be a string, number or time, or a tuple of them, not {truncate_repr(keys[0])}."
        )
    return column


def list_key_columns(frame: pl.DataFrame) -> list[str]:
    return [name for name in frame.columns if name.startswith(KEY_PREFIX)]


def drop_internal_columns(frame: pl.DataFrame) -> pl.DataFrame:
    columns = [column for column in frame if not column.name.startswith(INTERNAL_PREFIX)]
    return pl.DataFrame(columns or None, height=len(frame))


def get_weights(batch: Batch) -> IntArray:
    return np.ones(len(batch), np.int64) if batch.weights is None else batch.weights


def consolidate_rows(rows: pl.DataFrame, weights: IntArray) -> tuple[pl.DataFrame, IntArray]:
    """Return the distinct `rows` whose `weights` do not cancel, in order of first occurrence, and their total weights.

    >>> rows, weights = consolidate_rows(pl.DataFrame({"n": [1, 2, 1, 2]}), np.array([1, 1, -1, 1]))
    >>> rows.rows(), weights.tolist()
    ([(2,)], [2])
    """
    indices, totals = sum_weights(rows, weights)
    return rows if len(indices) == len(rows) else rows[indices], totals


def sum_weights(rows: pl.DataFrame, weights: IntArray) -> tuple[IntArray, IntArray]:
    """Like `consolidate_rows`, but return the index of each row."""
    first_indices, group_indices = group_rows(rows)
    totals = np.zeros(len(first_indices), np.int64)
    np.add.at(totals, group_indices, weights)
    return first_indices[totals != 0], totals[totals != 0]


def group_rows(rows: pl.DataFrame) -> tuple[IntArray, IntArray]:
    """Return the index of each distinct row's first occurrence, and for each row the index into those."""
    seed = 0
    rows = rows if rows.width else pl.DataFrame([pl.zeros(len(rows), eager=True)])
    while True:
        first_indices, group_indices = group_hashes(rows.hash_rows(seed).to_numpy())
        if len(first_indices) == len(rows) or match_rows(rows, rows[first_indices[group_indices]]).all():
            return first_indices, group_indices
        seed += 1  # Two different rows have the same 64-bit hash.


def find_last_indices(groups: IntArray, group_count: int) -> IntArray:
    """Return the last index at which each group occurs, or -1."""
    last_indices = np.full(group_count, -1)
    np.maximum.at(last_indices, groups, np.arange(len(groups)))
    return last_indices


def find_null_keys(keys: pl.DataFrame) -> Mask:
    has_null = np.zeros(len(keys), np.bool_)
    for column in filter(pl.Series.has_nulls, keys):
        has_null |= column.is_null().to_numpy()
    return has_null


def find_final_changes(keys: pl.DataFrame, weights: IntArray) -> IntArray:
    """Return the index of one net change for each key: its last insertion, or else a deletion."""
    order = np.argsort(weights > 0, kind="stable")
    first_indices, groups = group_rows(keys)
    return order[find_last_indices(groups[order], len(first_indices))]


def compute_final_table(changes: pl.DataFrame, unique_key: Sequence[str] | None) -> pl.DataFrame:
    """Return the rows that `changes` leave. If expired state left several rows with one key, the last is current."""
    rows, weights = consolidate_rows(drop_internal_columns(changes), changes[WEIGHT_COLUMN].to_numpy())
    rows = rows[np.repeat(np.arange(len(rows)), np.maximum(weights, 0))]
    is_keyed = unique_key and set(unique_key) <= set(rows.columns)
    return rows.unique(unique_key, keep="last", maintain_order=True) if is_keyed else rows


def build_change_batch(rows: pl.DataFrame, weights: IntArray) -> Batch:
    """Return a changelog batch with the deletions first. A weight of n or -n becomes n rows."""
    indices = np.concatenate((np.flatnonzero(weights < 0), np.flatnonzero(weights > 0)))
    if len(weights) and np.abs(weights).max() > 1:
        indices = np.repeat(indices, np.abs(weights[indices]))
    is_unchanged = len(indices) == len(rows) and (indices[1:] > indices[:-1]).all()
    return Batch(rows if is_unchanged else rows[indices], weights=np.sign(weights[indices]))


def match_rows(left: pl.DataFrame, right: pl.DataFrame) -> Mask:
    """Return whether each row of `left` equals that of `right`, in the columns of `left`. Null equals null."""
    is_equal = np.ones(len(left), np.bool_)
    for column in left:
        other = right.get_column(column.name)
        is_simple = column.dtype == other.dtype and not (
            column.has_nulls() or other.has_nulls() or column.dtype.is_nested()
        )
        is_equal &= (column == other if is_simple else column.eq_missing(other)).to_numpy()  # `==` runs no query.
    return is_equal


def widen_schema(schema: pl.Schema, other: Mapping[str, pl.DataType]) -> pl.Schema:
    try:
        return unify_schemas([schema, other])
    except ConversionError as error:
        raise ConversionError(str(error).replace(KEY_PREFIX, "key ").replace(INTERNAL_PREFIX, "")) from None


def align_keys(keys: pl.DataFrame, schema: pl.Schema) -> tuple[pl.DataFrame, IntArray | None]:
    """Cast `keys` to `schema`, without those that it cannot represent. If it casts, also return the kept indices."""
    if all(column.dtype == schema[column.name] for column in keys):
        return keys, None
    columns, is_kept = [], np.ones(len(keys), np.bool_)
    for column in keys:
        if column.count() and not are_comparable(column.dtype, schema[column.name]):
            raise ConversionError(
                f"The keys have values of the types {schema[column.name]} and {column.dtype}, which are never equal. "
                "Give both one type, with the source's `types=` or with tg.col(...).cast(...)."
            )
        columns.append(_cast_or_null(column, schema[column.name]))
        is_kept &= (columns[-1].is_null() == column.is_null()).to_numpy()
    return pl.DataFrame(columns).filter(is_kept), np.flatnonzero(is_kept)


def _cast_or_null(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Null or not column.count():
        return pl.Series(column.name, dtype=dtype).clear(len(column))
    return cast_or_null(column, dtype)


def detach_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Copy the strings of `frame`, because a few selected strings keep their whole original buffer in memory."""
    return pl.DataFrame(list(map(_detach_column, frame))).rechunk()


def _detach_column(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return column + ""
    has_strings = any(leaf in (pl.String, pl.Binary) for leaf in iter_leaf_dtypes(column.dtype))
    return decode_frame(encode_frame(column.to_frame())).to_series() if has_strings else column


def attach_columns(frame: pl.DataFrame, columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Like `hstack`, but `frame` may have no columns."""
    return pl.DataFrame([*frame.get_columns(), *columns])
