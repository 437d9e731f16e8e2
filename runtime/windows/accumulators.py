"""One accumulator for several named built-in aggregates: a Python tuple, or the columns a0, a1, ... of a frame."""

import operator
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.fields import column_to_list, read_fields
from tidegate.runtime.values.casts import concat_frames, create_null_series
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.numbers import (
    has_sum_overflowed,
    may_sum_overflow,
    normalize_addends,
    replace_nans,
    widen_addends,
)
from tidegate.runtime.values.to_python import series_to_list
from tidegate.runtime.windows.aggregates import SUM, AccumulatorField, Aggregate
from tidegate.runtime.windows.group_by import reduce_groups
from tidegate.state.segments import Segment
from tidegate.state.signatures import StateSignature

type Accumulator = tuple[Any, ...]


INCOMPLETE_LABEL = "incomplete"

# 1 in an accumulator that was saved before an aggregate was added, and in all that it is merged into. Otherwise 0.
_INCOMPLETE_FLAG = AccumulatorField(
    lambda value, _: pl.zeros(len(value), pl.Int64, eager=True),
    pl.Expr.max,
    int,
    lambda values, _: [0] * len(values),
    max,
    np.maximum,
)


class CompositeAccumulator:
    def __init__(self, aggregates: dict[str, Aggregate], signature: StateSignature | None = None) -> None:
        """`signature` describes `aggregates`, so that a restore can match them to the saved ones."""
        self.aggregates, self.signature = aggregates, signature or {}
        self.fields = [aggregate.field for aggregate in aggregates.values() if aggregate.field]
        self.mark_incomplete([])

    def mark_incomplete(self, names: list[str]) -> None:
        """End the accumulator with a flag for each of the aggregates `names`. Where it is set, the result is null."""
        self.incomplete_names = names
        self._accumulator_fields = [
            field for aggregate in self.aggregates.values() for field in aggregate.accumulator_fields
        ] + [_INCOMPLETE_FLAG] * len(names)
        self._merge_functions = [field.merge_values for field in self._accumulator_fields]
        self._is_mutable = any(isinstance(field, set | list) for field in self.create_empty())
        self.columns = [f"a{n}" for n in range(len(self._accumulator_fields))]
        self._sum_columns = [column for column, field in zip(self.columns, self._accumulator_fields) if field is SUM]
        self.flag_columns = self.columns[len(self.columns) - len(names) :]

    def snapshot_state(self) -> list[Segment]:
        return [Segment.from_value(INCOMPLETE_LABEL, self.incomplete_names)] if self.incomplete_names else []

    def __repr__(self) -> str:
        return ", ".join(f"{name}={aggregate!r}" for name, aggregate in self.aggregates.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return CompositeAccumulator, (self.aggregates, self.signature)

    def _split_by_aggregate[T](self, field_values: Sequence[T]) -> Iterator[tuple[Aggregate, tuple[T, ...]]]:
        remaining = iter(field_values)
        return (
            (aggregate, tuple(islice(remaining, len(aggregate.accumulator_fields))))
            for aggregate in self.aggregates.values()
        )

    # Operations on Python values.

    def create_empty(self) -> Accumulator:
        return tuple([field.create_empty() for field in self._accumulator_fields])

    def build_record_accumulators(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Accumulator]]:
        """Return `batch` without the records whose fields cannot be read, and one accumulator per remaining record."""
        batch, columns = read_fields(self.fields, batch, context)
        input_columns = (replace_nans(column_to_list(column)) for column in columns)
        timestamps = [] if batch.timestamps is None else batch.get_precise_timestamps().to_list()
        field_values = []
        for aggregate in self.aggregates.values():
            values = next(input_columns) if aggregate.field else [True] * len(batch)
            if aggregate.requires_numeric_input:
                value_types = set(map(type, values := normalize_addends(values)))
                if str in value_types or (timedelta in value_types and aggregate.accumulator_fields != (SUM,)):
                    message = _format_non_numeric_error(aggregate, "text" if str in value_types else "durations")
                    raise DataError(f"Step {context.step!r}: {message}")
            field_values += [field.build_values(values, timestamps) for field in aggregate.accumulator_fields]
        return batch, list(zip(*field_values, *([0] * len(batch) for _ in self.incomplete_names)))

    def merge_accumulators(self, accumulator: Accumulator, new: Accumulator) -> Accumulator:
        """Merge `new` into `accumulator`, which must originate from `create_empty` and may be mutated."""
        return tuple(map(operator.call, self._merge_functions, accumulator, new))

    def copy_accumulator(self, accumulator: Accumulator) -> Accumulator:
        """Return a copy that later merges into `accumulator` do not affect."""
        return self.merge_accumulators(self.create_empty(), accumulator) if self._is_mutable else accumulator

    def get_results(self, accumulator: Accumulator) -> list[Any]:
        results = [
            aggregate.get_result(*field_values) for aggregate, field_values in self._split_by_aggregate(accumulator)
        ]
        if self.incomplete_names:
            flags = dict(zip(self.incomplete_names, accumulator[-len(self.incomplete_names) :]))
            return [None if flags.get(name) else result for name, result in zip(self.aggregates, results)]
        return results

    # Operations on columns.

    def build_accumulator_frame(self, values: Sequence[pl.Series], timestamps: pl.Series) -> pl.DataFrame:
        """Return one accumulator row per record. `values` has one series per entry of `fields`."""
        input_columns = iter(values)
        field_values = []
        for aggregate in self.aggregates.values():
            # An aggregate without a field uses the timestamps, which are never null.
            value = normalize_input_column(next(input_columns), aggregate) if aggregate.field else timestamps
            field_values += [field.build_column(value, timestamps) for field in aggregate.accumulator_fields]
        return self.add_flags(pl.DataFrame([field.alias(column) for field, column in zip(field_values, self.columns)]))

    def add_flags(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Append the unset flags to accumulators of new records."""
        if not self.flag_columns:
            return frame
        return frame.hstack([pl.zeros(len(frame), pl.Int64, eager=True).alias(name) for name in self.flag_columns])

    def combine_groups(self, frame: pl.DataFrame, by: Sequence[str], **extra_fields: AccumulatorField) -> pl.DataFrame:
        """Return one row per group, in undefined order. `extra_fields` are additional columns to combine."""
        fields = extra_fields | dict(zip(self.columns, self._accumulator_fields))
        float_sum_columns = {}  # By the name of each sum that may overflow and has no wider type.
        for name in self._sum_columns:
            if not may_sum_overflow(column := frame.get_column(name)):
                continue
            if column.dtype == pl.Int64:
                frame = frame.with_columns(column.cast(pl.Int128))
            else:
                float_sum_columns[name] = f"{name} as float"
                frame = frame.with_columns(column.to_physical().cast(pl.Float64).alias(float_sum_columns[name]))
        combined = reduce_groups(frame, by, fields | dict.fromkeys(float_sum_columns.values(), SUM))
        for name, float_name in float_sum_columns.items():
            if has_sum_overflowed(combined[name], combined.drop_in_place(float_name)):
                raise DataError(
                    f"A sum in {self!r} exceeds the range of {combined[name].dtype}. "
                    "Convert the field to floats or to a larger unit."
                )
        return combined

    def build_result_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return one result column per aggregate."""
        for name in self._sum_columns:
            if (
                column := frame.get_column(name)
            ).has_nulls() or column.dtype == pl.Null:  # Per-record accumulators that were never combined.
                frame = frame.with_columns(column := _fill_with_zero(column))
            if column.dtype == pl.Int128 and not (narrow := column.cast(pl.Int64, strict=False)).has_nulls():
                frame = frame.with_columns(narrow)
        results = (
            aggregate.build_result_expression(*field_values)
            for aggregate, field_values in self._split_by_aggregate(list(map(pl.col, self.columns)))
        )
        flags = dict(zip(self.incomplete_names, self.flag_columns))
        return frame.select(
            (pl.when(pl.col(flags[name]) == 0).then(result) if name in flags else result).alias(name)
            for result, name in zip(results, self.aggregates)
        )

    # Conversions between tuples and columns.

    def to_tuples(self, frame: pl.DataFrame) -> list[Accumulator]:
        columns = (_fill_with_zero(frame[name]) if name in self._sum_columns else frame[name] for name in self.columns)
        field_values = list(zip(*map(series_to_list, columns)))
        return list(map(self.copy_accumulator, field_values)) if self._is_mutable else field_values

    def to_frame(self, accumulators: Sequence[Accumulator], template: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return `accumulators` as columns, with the data types of `template` or wider ones."""
        columns = []
        for name, values in zip(self.columns, zip(*accumulators)):
            # An empty sum is the integer 0, which cannot share a column with durations.
            if name in self._sum_columns and (template is None or template[name].dtype == pl.Duration):
                values = tuple(None if type(value) is int and not value else value for value in values)
            columns.append(to_series(name, values))
        frame = pl.DataFrame(columns)
        return frame if template is None else concat_frames([template.select(self.columns).clear(), frame])


def _fill_with_zero(sums: pl.Series) -> pl.Series:
    return (sums.cast(pl.Int64) if sums.dtype == pl.Null else sums).fill_null(strategy="zero")


def normalize_input_column(values: pl.Series, aggregate: Aggregate) -> pl.Series:
    dtype = values.dtype
    if dtype.is_float():
        return values.cast(pl.Float64).fill_nan(None)
    if not aggregate.requires_numeric_input:
        return values
    if dtype.is_integer() or dtype.is_decimal() or dtype == pl.Boolean:
        return widen_addends(values)
    if dtype == pl.Duration and aggregate.accumulator_fields == (SUM,):
        return values
    if dtype == pl.Null or values.null_count() == len(values) > 0:
        return create_null_series(values.name, pl.Null, len(values))  # A later batch determines the type.
    raise DataError(_format_non_numeric_error(aggregate, "text" if dtype == pl.String else str(dtype)))


def _format_non_numeric_error(aggregate: Aggregate, actual_type: str) -> str:
    return (
        f"{aggregate!r} needs numbers, but the field holds {actual_type}. "
        "Convert it first, or give the source `types=`."
    )
