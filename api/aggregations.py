"""The aggregations that keyed streams and windows have in common."""

from collections.abc import Callable
from typing import Any, Literal

from tidegate.api.stream import Stream
from tidegate.planner.validation import validate_fields
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.windows.folds import FieldAggregateFold, Fold, MinMaxByFold

type Reducer[T] = Callable[[T, T], T]


class Reducible[T]:
    """A window emits one result when it fires. A keyed stream emits the running result for each record."""

    _shuffled: Stream[T]

    def _add_fold(self, fold: Fold) -> Stream[Any]:
        raise NotImplementedError

    def _build_field(self, spec: FieldLike) -> Field:
        field = Field(spec)
        validate_fields([field], self._shuffled._edges)
        return field

    def _aggregate_field(self, method: Literal["sum", "min", "max"], spec: str | int | None) -> Stream[T]:
        if spec is not None and not isinstance(spec, str | int):
            raise PlanError(f"{method} replaces a field, so it takes a name or a position. Compute the field first.")
        return self._add_fold(FieldAggregateFold(method, None if spec is None else self._build_field(spec)))

    def sum(self, field: str | int | None = None) -> Stream[T]:
        """Emit the first record, with the field replaced by its sum. With no field, sum the records themselves."""
        return self._aggregate_field("sum", field)

    def min(self, field: str | int | None = None) -> Stream[T]:
        """Emit the first record, with the field replaced by its smallest value."""
        return self._aggregate_field("min", field)

    def max(self, field: str | int | None = None) -> Stream[T]:
        """Emit the first record, with the field replaced by its largest value."""
        return self._aggregate_field("max", field)

    def min_by(self, field: FieldLike, *, first: bool = True) -> Stream[T]:
        """Emit the record with the smallest value. On a tie, the first to arrive if `first`, else the last."""
        return self._add_fold(MinMaxByFold("min", self._build_field(field), first))

    def max_by(self, field: FieldLike, *, first: bool = True) -> Stream[T]:
        """Emit the record with the largest value. On a tie, the first to arrive if `first`, else the last."""
        return self._add_fold(MinMaxByFold("max", self._build_field(field), first))
