"""Aggregates. Each built-in aggregate has two implementations: one on columns and one on Python values.

All of them skip nulls, and treat NaN as null. An accumulator is a sequence of fields, with the same layout in both
implementations.
"""

import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.values.nested import build_lists
from tidegate.runtime.values.numbers import add_exactly
from tidegate.runtime.windows.filtered_field import FilteredField


class AccumulatorField(NamedTuple):
    """One field of an accumulator, with its columnar and Python operations."""

    build_column: Callable[[pl.Series, pl.Series], pl.Series]  # Maps values and timestamps to per-record field values.
    combine_group: Callable[[pl.Expr], pl.Expr]  # Aggregates the field within a group.
    create_empty: Callable[[], Any]
    build_values: Callable[[list[Any], list[int]], list[Any]]  # `build_column`, for Python lists.
    merge_values: Callable[[Any, Any], Any]  # `combine_group`, for two Python values. It may mutate the first.
    ufunc: np.ufunc | None = None  # `combine_group`, for primitive numeric arrays.


def _build_extremum_merger(is_preferred: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    return lambda current, new: (
        current if new is None or (current is not None and not is_preferred(new, current)) else new
    )


def _merge_sums(current: Any, new: Any) -> Any:
    if not (current and new):  # 0 + timedelta raises TypeError.
        return current or new
    return current + new if type(current) is type(new) is not Decimal else add_exactly(current, new)


def _extend_collection(current: Any, new: Any) -> Any:
    (current.update if isinstance(current, set) else current.extend)(new)
    return current


def _build_singleton_lists(values: pl.Series, _: pl.Series) -> pl.Series:
    if isinstance(values.dtype, pl.List | pl.Array):  # `concat_list` would flatten them.
        return build_lists(values.drop_nulls(), values.is_not_null().cast(pl.Int64))
    return pl.select(pl.concat_list(values).list.drop_nulls()).to_series()


def _build_collection_field(collection_type: type, combine: Callable[[pl.Expr], pl.Expr]) -> AccumulatorField:
    return AccumulatorField(
        _build_singleton_lists,
        lambda column: combine(column.explode().drop_nulls()),
        collection_type,
        lambda values, _: [() if value is None else (value,) for value in values],
        _extend_collection,
    )


def _build_timestamp_ordered_field(is_preferred: Callable[[Any, Any], bool]) -> AccumulatorField:
    def should_replace(new: dict[str, Any], current: dict[str, Any]) -> bool:
        try:
            return is_preferred((new["time"], new["value"]), (current["time"], current["value"]))
        except TypeError:  # Equal timestamps with incomparable values: arrival order breaks the tie.
            return is_preferred(1, 0)

    def build_column(value: pl.Series, time: pl.Series) -> pl.Series:
        return pl.select(pl.when(value.is_not_null()).then(pl.struct(time=time, value=value))).to_series()

    return AccumulatorField(
        build_column,
        lambda column: column.drop_nulls().sort(descending=is_preferred(1, 0)).first(),
        lambda: None,
        lambda values, timestamps: [None if v is None else {"time": t, "value": v} for v, t in zip(values, timestamps)],
        _build_extremum_merger(should_replace),
    )


COUNT = AccumulatorField(
    lambda value, _: value.is_not_null().cast(pl.Int64) if value.has_nulls() else pl.Series(np.ones(len(value), "i8")),
    pl.Expr.sum,
    int,
    lambda values, _: [0 if value is None else 1 for value in values],
    operator.add,
    np.add,
)
SUM = AccumulatorField(
    lambda value, _: value,
    pl.Expr.sum,
    int,
    lambda values, _: [0 if value is None else value for value in values],
    _merge_sums,
    np.add,
)
MIN = AccumulatorField(
    lambda value, _: value,
    pl.Expr.min,
    lambda: None,
    lambda all_, _: all_,
    _build_extremum_merger(operator.lt),
    np.minimum,
)
MAX = AccumulatorField(
    lambda value, _: value,
    pl.Expr.max,
    lambda: None,
    lambda all_, _: all_,
    _build_extremum_merger(operator.gt),
    np.maximum,
)
DISTINCT_VALUES = _build_collection_field(set, pl.Expr.unique)
ALL_VALUES = _build_collection_field(list, lambda values: values)


class Aggregate:
    """A built-in aggregate of a field. With `where`, it takes only the records for which that is true."""

    accumulator_fields: tuple[AccumulatorField, ...]
    requires_numeric_input = False
    requires_event_time = False

    def __init__(self, field: FieldLike, *, where: FieldLike | None = None) -> None:
        self.field: Field | None = Field(field) if where is None else FilteredField(Field(field), Field(where))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.field or ''})"

    def list_options(self) -> list[Any]:
        """Return what determines the meaning of an accumulator, apart from the class and the field."""
        return []

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return field_values[0]

    def get_result(self, *field_values: Any) -> Any:
        return field_values[0]


class Count(Aggregate):
    """The number of records or, if `field` is given, of its non-null values."""

    accumulator_fields = (COUNT,)

    def __init__(self, field: FieldLike | None = None, *, where: FieldLike | None = None) -> None:
        if field is None:
            self.field = None if where is None else FilteredField(None, Field(where))
        else:
            super().__init__(field, where=where)


class Sum(Aggregate):
    """The sum, which is 0 if there are no values. Integer sums do not overflow."""

    accumulator_fields = (SUM,)
    requires_numeric_input = True


class Min(Aggregate):
    """The smallest value."""

    accumulator_fields = (MIN,)


class Max(Aggregate):
    """The largest value."""

    accumulator_fields = (MAX,)


class Mean(Aggregate):
    """The arithmetic mean, as a float."""

    accumulator_fields = (SUM, COUNT)
    requires_numeric_input = True

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return pl.when(field_values[1] > 0).then(field_values[0].cast(pl.Float64) / field_values[1])

    def get_result(self, *field_values: Any) -> Any:
        return float(field_values[0]) / field_values[1] if field_values[1] else None


class CountDistinct(Aggregate):
    """The exact number of distinct values. The window stores each of them."""

    accumulator_fields = (DISTINCT_VALUES,)

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return field_values[0].list.len().cast(pl.Int64)

    def get_result(self, *field_values: Any) -> Any:
        return len(field_values[0])


class List(Aggregate):
    """All values in ascending order, which unlike their order of arrival is the same in every run."""

    accumulator_fields = (ALL_VALUES,)

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return field_values[0].list.sort()

    def get_result(self, *field_values: Any) -> Any:
        try:
            return sorted(field_values[0])
        except TypeError:  # Dicts, for example, have no order.
            return sorted(field_values[0], key=repr)


class Quantile(Aggregate):
    """The exact quantile `q`, from 0 to 1, interpolated linearly. The window stores every value."""

    accumulator_fields = (ALL_VALUES,)
    requires_numeric_input = True

    def __init__(self, field: FieldLike, q: float, *, where: FieldLike | None = None) -> None:
        super().__init__(field, where=where)
        if not 0 <= q <= 1:
            raise PlanError(f"Quantile's q must be between 0 and 1, such as 0.99, not {q!r}.")
        self.q = float(q)

    def __repr__(self) -> str:
        return f"Quantile({self.field}, {self.q})"

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        values = field_values[0].cast(pl.List(pl.Float64)).list.sort()
        rank = (field_values[0].list.len().cast(pl.Int64) - 1) * self.q
        low, high = (values.list.get(index.cast(pl.Int64), null_on_oob=True) for index in (rank.floor(), rank.ceil()))
        return pl.when(low == high).then(low).otherwise(low + (high - low) * (rank - rank.floor()))

    def get_result(self, *field_values: Any) -> Any:
        if not (values := sorted(map(float, field_values[0]))):
            return None
        index, fraction = divmod((len(values) - 1) * self.q, 1)
        low, high = values[int(index)], values[int(index) + (fraction > 0)]
        return low if low == high else low + (high - low) * fraction


class _TimestampOrderedAggregate(Aggregate):
    requires_event_time = True

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return field_values[0].struct.field("value")

    def get_result(self, *field_values: Any) -> Any:
        return field_values[0] and field_values[0]["value"]


class First(_TimestampOrderedAggregate):
    """The value with the earliest event time. On a tie, the smallest value."""

    accumulator_fields = (_build_timestamp_ordered_field(operator.lt),)


class Last(_TimestampOrderedAggregate):
    """The value with the latest event time. On a tie, the largest value."""

    accumulator_fields = (_build_timestamp_ordered_field(operator.gt),)
