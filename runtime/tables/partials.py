"""Partial aggregates without a window: one row for each key, with columns that can be merged in any grouping.

A column is named `kind input [exponent]`, such as `sum 0`, where `input` numbers the distinct aggregated fields. Its
kind decides how it is merged, and a missing column is empty. These names are a stored format.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.errors import ConversionError
from tidegate.runtime.fields import Column, Field
from tidegate.runtime.tables.exact_sums import split_floats, split_squares
from tidegate.runtime.tables.frames import get_weights, sum_weights
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.nested import build_lists, flatten_lists
from tidegate.runtime.values.numbers import has_sum_overflowed, may_sum_overflow
from tidegate.runtime.windows import aggregates as built_in
from tidegate.runtime.windows.accumulators import normalize_input_column
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.sketches import compute_sketch_codes
from tidegate.runtime.windows.statistics import ApproxCountDistinct, StdDev, Variance

ROW_COUNT_COLUMN = "count rows"

_KINDS_BY_AGGREGATE: dict[type, tuple[str, ...]] = {
    built_in.Count: ("count",),
    built_in.Sum: ("sum",),
    built_in.Mean: ("sum", "count"),
    Variance: ("floats", "squares", "count"),
    StdDev: ("floats", "squares", "count"),
    built_in.Min: ("min",),
    built_in.First: ("min",),
    built_in.Max: ("max",),
    built_in.Last: ("max",),
    built_in.CountDistinct: ("values",),
    ApproxCountDistinct: ("values",),
    built_in.Quantile: ("values", "weights"),
    built_in.List: ("values", "weights"),
}
_ADDITIVE_KINDS = ("count", "sum", "floats", "squares", "distinct")


@dataclass
class AggregateInput:
    """A field, converted as `aggregate` requires, and the kinds of state that all aggregates of it need."""

    index: int
    field: Field
    aggregate: Aggregate
    kinds: set[str]

    def is_shared_with(self, other: Aggregate) -> bool:
        def describe_conversion(aggregate: Aggregate) -> tuple[bool, ...]:
            is_sketch = isinstance(aggregate, ApproxCountDistinct)
            return aggregate.requires_numeric_input, aggregate.requires_event_time, is_sketch

        has_equal_field = other.field is not None and _are_fields_equal(self.field, other.field)
        return has_equal_field and describe_conversion(self.aggregate) == describe_conversion(other)

    def convert_values(self, column: Column, batch: Batch) -> pl.Series:
        if isinstance(column, list) and self.kinds == {"count"}:  # The values need no common type.
            return pl.Series([None if value is None or value != value else True for value in column], dtype=pl.Boolean)
        values = column if isinstance(column, pl.Series) else to_series(str(self.field), column)
        values = normalize_input_column(values, self.aggregate)
        if self.aggregate.requires_event_time:
            return self.aggregate.accumulator_fields[0].build_column(values, batch.get_precise_timestamps())
        return compute_sketch_codes(values) if isinstance(self.aggregate, ApproxCountDistinct) else values


def _are_fields_equal(first: Field, second: Field) -> bool:
    """The numbering of inputs is stored, so this depends only on what the state signature describes."""
    return isinstance(first.spec, str) and isinstance(second.spec, str) and first.spec == second.spec


def plan_inputs(aggregates: Mapping[str, Aggregate], *, has_deletions: bool) -> dict[str, AggregateInput]:
    """Return the input of each built-in aggregate that has a field. Aggregates of one field share it."""
    inputs: dict[str, AggregateInput] = {}
    for name, aggregate in aggregates.items():
        if aggregate.field and (kinds := _KINDS_BY_AGGREGATE.get(type(aggregate))):
            shared_input = next((each for each in inputs.values() if each.is_shared_with(aggregate)), None)
            inputs[name] = shared_input or AggregateInput(len(inputs), aggregate.field, aggregate, set())
            needs_values = has_deletions and kinds in (("min",), ("max",))
            inputs[name].kinds.update(("values", f"{kinds[0]}_candidates") if needs_values else kinds)
    return inputs


@dataclass(frozen=True)
class Groups:
    """The group of each row. Groups are numbered in order of first occurrence."""

    indices: IntArray
    group_count: int

    def sum_integers(self, values: IntArray) -> IntArray:
        if self.group_count == 1:
            return values.sum(keepdims=True, dtype=np.int64)
        totals = np.zeros(self.group_count, np.int64)
        np.add.at(totals, self.indices, values.astype(np.int64, copy=False))
        return totals

    def reduce_column(self, column: pl.Series, expression: pl.Expr) -> pl.Series:
        frame = pl.DataFrame({"group": self.indices, "value": column})
        return frame.group_by("group", maintain_order=True).agg(expression)["value"].alias(column.name)

    def merge_column(self, column: pl.Series) -> pl.Series:
        if (kind := column.name.partition(" ")[0]) in _ADDITIVE_KINDS:
            return self._sum_column(column)
        if column.dtype == pl.Int64 and not column.has_nulls():
            extrema, values = np.empty(self.group_count, np.int64), column.to_numpy()
            extrema[self.indices] = values
            (np.minimum if kind == "min" else np.maximum).at(extrema, self.indices, values)
            return pl.Series(column.name, extrema)
        value = pl.col("value")
        if column.dtype.is_nested() or column.dtype == pl.Null:
            return self.reduce_column(column, value.sort(descending=kind == "max", nulls_last=True).first())
        return self.reduce_column(column, value.min() if kind == "min" else value.max())

    def _sum_column(self, column: pl.Series) -> pl.Series:
        may_overflow, total = may_sum_overflow(column), pl.col("value").sum()
        if column.dtype == pl.Int64:
            if may_overflow:
                return self.reduce_column(column.cast(pl.Int128), total)
            addends = column.fill_null(0) if column.has_nulls() else column
            return pl.Series(column.name, self.sum_integers(addends.to_numpy()))
        sums = self.reduce_column(column, total)
        if may_overflow and has_sum_overflowed(sums, self.reduce_column(column.to_physical().cast(pl.Float64), total)):
            raise ConversionError(f"A sum exceeds the range of {sums.dtype}. Convert the field to floats.")
        return sums


class GroupValues(NamedTuple):
    """The non-null values of one input, in any order and possibly repeated, each with its group and weight."""

    groups: IntArray
    values: pl.Series
    weights: IntArray

    @staticmethod
    def from_lists(lists: pl.Series, groups: Groups) -> GroupValues:
        items, lengths = flatten_lists(lists)
        values, weights = items.struct.unnest()
        return GroupValues(np.repeat(groups.indices, lengths.fill_null(0).to_numpy()), values, weights.to_numpy())

    def to_lists(self, group_count: int) -> pl.Series:
        """Return for each group the list of its distinct values, each with its net weight."""
        indices, totals = sum_weights(pl.DataFrame({"group": self.groups, "value": self.values}), self.weights)
        groups = self.groups[indices]
        order = np.argsort(groups.astype(np.min_scalar_type(group_count)), kind="stable")
        items = pl.DataFrame({"value": self.values.gather(indices[order]), "weight": totals[order]}).to_struct()
        return build_lists(items, pl.Series(np.bincount(groups, minlength=group_count)))


class Partials(NamedTuple):
    """`columns` has a row for each of the distinct `keys`. The columns of the kind `values` are in `values_by_name`."""

    keys: pl.DataFrame
    columns: pl.DataFrame
    values_by_name: dict[str, GroupValues]

    @staticmethod
    def merge_rows(keys: pl.DataFrame, rows: pl.DataFrame, groups: Groups) -> Partials:
        """Merge the `rows` that `to_frame` returned."""
        values_by_name = {c.name: GroupValues.from_lists(c, groups) for c in rows if c.name.startswith("values ")}
        columns = [column for column in rows if column.name not in values_by_name]
        merged = columns if len(keys) == len(rows) else list(map(groups.merge_column, columns))
        return Partials(keys, pl.DataFrame(merged), values_by_name)

    def to_frame(self) -> pl.DataFrame:
        lists = [values.to_lists(len(self.keys)).alias(name) for name, values in self.values_by_name.items()]
        return self.columns.hstack(lists)


def build_partials(
    keys: pl.DataFrame, inputs: Iterable[tuple[AggregateInput, Column]], batch: Batch, groups: Groups
) -> Partials:
    """Return the partial aggregates of `batch`. `inputs` has the values of each input."""
    weights = get_weights(batch)

    def sum_weighted(name: str, integers: Any) -> pl.Series:
        return pl.Series(name, groups.sum_integers(integers if batch.weights is None else integers * weights))

    columns, values_by_name = [pl.Series(ROW_COUNT_COLUMN, groups.sum_integers(weights))], {}
    for aggregate_input, column in inputs:
        values = aggregate_input.convert_values(column, batch)
        for kind in sorted(aggregate_input.kinds):
            name = f"{kind} {aggregate_input.index}"
            if kind == "count":
                columns.append(sum_weighted(name, values.is_not_null().to_numpy()))
            elif values.dtype == pl.Null:
                continue
            elif kind in ("floats", "squares") or (kind == "sum" and values.dtype.is_float()):
                floats = values.cast(pl.Float64).fill_null(0.0).to_numpy()
                digits = split_squares(floats) if kind == "squares" else split_floats(floats)
                columns += [sum_weighted(f"{name} {exponent}", digit) for exponent, digit in digits.items()]
            elif kind == "sum":
                columns.append(groups.merge_column(_apply_signs(values, batch.weights).alias(name)))
            elif kind in ("min", "max"):
                columns.append(groups.merge_column(values.alias(name)))
            elif kind == "values":
                present = np.flatnonzero(values.is_not_null().to_numpy()) if values.has_nulls() else slice(None)
                values_by_name[name] = GroupValues(groups.indices[present], values[present], weights[present])
    return Partials(keys, pl.DataFrame(columns), values_by_name)


def _apply_signs(values: pl.Series, weights: IntArray | None) -> pl.Series:
    if weights is None:
        return values
    if values.dtype == pl.Int64 and may_sum_overflow(values):  # The lowest Int64 has no negation.
        values = values.cast(pl.Int128)
    if values.dtype == pl.Int128:  # Polars cannot negate this type.
        return values * pl.Series(weights)
    return values.zip_with(pl.Series(weights > 0), -values)
