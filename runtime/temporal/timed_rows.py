"""Timed rows: frames with the records' columns, their keys, and their event time and tie-breakers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, to_int_array
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import Field, read_fields
from tidegate.runtime.tables.frames import (
    attach_columns,
    build_key_columns,
    drop_internal_columns,
    group_rows,
    list_key_columns,
)
from tidegate.runtime.temporal.ordering import argsort_columns
from tidegate.runtime.udf_calls import iter_frame_batches
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.from_python import to_series

TIME_COLUMN = f"{INTERNAL_PREFIX}time"
NANOS_COLUMN = f"{INTERNAL_PREFIX}nanos"  # This and the next are optional. Null is equivalent to 0.
SEQUENCE_COLUMN = f"{INTERNAL_PREFIX}sequence"
ORDER_COLUMNS = (TIME_COLUMN, NANOS_COLUMN, SEQUENCE_COLUMN)


def iter_timed_rows(
    batch: Batch, fields: Mapping[str, Field], key_count: int, context: OperatorContext
) -> Iterator[tuple[Batch, pl.DataFrame]]:
    """Yield the parts of `batch` without the records that fail, each with its timed rows and the named `fields`."""
    for part, frame in iter_frame_batches(batch, context) if len(batch) else [(batch, pl.DataFrame())]:
        if not len(part):
            yield part, frame
            continue
        records = frame if all(field.columnar for field in fields.values()) else part.records
        # The timestamps track each record's index, because a field may fail on some.
        indexed, values = read_fields(list(fields.values()), Batch(records, np.arange(len(part))), context)
        if len(indexed) < len(part) and indexed.timestamps is not None:
            part, frame = part.take_rows(indexed.timestamps), frame[indexed.timestamps]
        columns = [
            column.alias(name) if isinstance(column, pl.Series) else to_series(name, column)
            for name, column in zip(fields, values)
        ]
        arrays = zip(ORDER_COLUMNS, (part.timestamps, part.timestamp_nanos, part.sequence_numbers))
        columns += [pl.Series(name, array) for name, array in arrays if array is not None]
        keys = build_key_columns(part, key_count).get_columns() if len(part) else []
        yield part, attach_columns(frame, [*keys, *columns])


def get_integers(rows: pl.DataFrame, name: str) -> IntArray:
    """Return the column `name`, with 0 where it is null or absent."""
    if name not in rows:
        return np.zeros(len(rows), np.int64)
    column = rows.get_column(name)
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy()


def get_precise_times(rows: pl.DataFrame) -> list[IntArray]:
    return [get_integers(rows, TIME_COLUMN), get_integers(rows, NANOS_COLUMN)]


def select_keys(rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([rows.get_column(name) for name in list_key_columns(rows)])


def group_keys(*frames: pl.DataFrame) -> tuple[pl.DataFrame, list[IntArray]]:
    """Return the distinct keys of `frames`, and for each frame its rows' indices into those. One must have rows."""
    keys = concat_frames([select_keys(frame) for frame in frames if len(frame)])
    first_indices, groups = group_rows(keys)
    return keys[first_indices], np.split(groups, np.cumsum(to_int_array(list(map(len, frames[:-1])))))


def concat_rows(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Empty frames do not affect the schema. The result is contiguous, which makes it faster to gather from."""
    return concat_frames([frame for frame in frames if len(frame)] or [*frames[:1]] or [pl.DataFrame()]).rechunk()


def argsort_by_event_time(rows: pl.DataFrame) -> IntArray:
    """Ties are in the order of their source or, for records that no source numbered, in the order of their values."""
    columns = [get_integers(rows, name) for name in ORDER_COLUMNS]
    return argsort_columns(columns) if columns[-1].all() else argsort_by_values(rows, list(map(pl.Series, columns)))


def sort_by_event_time(rows: pl.DataFrame) -> pl.DataFrame:
    order = argsort_by_event_time(rows)
    return rows[order] if (order[1:] < order[:-1]).any() else rows


def argsort_by_values(
    rows: pl.DataFrame,
    leading_columns: Sequence[pl.Series],
    descending: Sequence[bool] = (),
    nulls_last: Sequence[bool] = (),
) -> IntArray:
    """Sort stably by `leading_columns`, which the flags describe, and then by the records' columns."""
    columns = [*leading_columns, *drop_internal_columns(rows)]
    frame = pl.DataFrame([column.alias(str(index)) for index, column in enumerate(columns)])
    order = pl.arg_sort_by(
        frame.columns,
        descending=[*descending, *[False] * (len(columns) - len(descending))],
        nulls_last=[*nulls_last, *[True] * (len(columns) - len(nulls_last))],
        maintain_order=True,
    )
    return frame.select(order).to_series().to_numpy().astype(np.int64)
