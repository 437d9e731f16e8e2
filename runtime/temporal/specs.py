"""The parameters that the logical nodes pass to the operators of this package."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import polars as pl

from tidegate.runtime.durations import format_duration
from tidegate.runtime.errors import ConversionError, PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.values.casts import cast_series, concat_frames
from tidegate.runtime.values.dtypes import are_comparable
from tidegate.runtime.values.from_python import to_series

type Ranking = Literal["row_number", "rank", "dense_rank"]

WINDOW_COLUMNS = ("window_start", "window_end")


class SortKey(NamedTuple):
    field: Field  # A column or an expression.
    descending: bool = False
    nulls_last: bool = True  # In either direction.


@dataclass(frozen=True)
class Frame:
    """The records of its key that a record's rolling aggregates cover. With `size=None`, they have no lower bound.

    A "range" frame covers the timestamps `(t - size, t]`. A "rows" frame covers the last `size` records.
    """

    unit: Literal["range", "rows"]
    size: int | None

    @property
    def is_time_bounded(self) -> bool:
        return self.unit == "range" and self.size is not None

    def __str__(self) -> str:
        if self.size is None:
            return f"unbounded {self.unit}"
        return format_duration(self.size) if self.unit == "range" else f"{self.size} rows"


class Lag:
    """In `rolling`, the field's value `offset` records earlier in the key, or `default` if there is no such record.

    It ignores the size of the frame, and does not skip nulls.
    """

    def __init__(self, field: FieldLike, offset: int = 1, *, default: Any = None) -> None:
        if type(offset) is not int or offset < 0:
            raise PlanError(f"Lag's offset must be a non-negative integer, not {offset!r}.")
        self.field, self.offset, self.default = Field(field), offset, default

    def __repr__(self) -> str:
        return f"Lag({self.field}, {self.offset})"

    def list_options(self) -> list[Any]:
        return [self.offset]

    def append_default(self, values: pl.Series) -> pl.Series:
        """Return `values` and then `default`, in the type of `values` if that represents it."""
        default = to_series(values.name, [self.default])
        if are_comparable(default.dtype, values.dtype):
            with suppress(ConversionError):
                default = cast_series(default, values.dtype)
        return concat_frames([values.to_frame(), default.to_frame()]).to_series()
