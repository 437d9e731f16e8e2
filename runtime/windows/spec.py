"""The window specification that all window operators share: which windows accept a record, and the result columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import format_duration
from tidegate.runtime.lateness import count_missed_timestamps, get_closed_through, route_late_records
from tidegate.runtime.time_representation import TimeRepresentation, convert_to_representation
from tidegate.runtime.windows.assigners import Sliding, WindowAssigner


class SlidingLateness(NamedTuple):
    """For each record: whether it is late, and the numbers of its first unclosed and its first unfired window."""

    is_late: Mask
    first_unclosed: IntArray
    first_unfired: IntArray


@dataclass(frozen=True)
class WindowSpec:
    assigner: WindowAssigner
    key_names: tuple[str, ...]  # The key column names in a result. Empty for `window_all`.
    lateness: int = 0
    on_late: Literal["keep", "drop"] = "keep"

    def __str__(self) -> str:
        return f"{self.assigner!r}{f' with lateness {format_duration(self.lateness)}' if self.lateness else ''}"

    def arrange_result_columns[T](
        self, keys: Sequence[T], bounds: Sequence[T], aggregates: Sequence[T], revision: T
    ) -> list[T]:
        """Return the columns of a result row. `revision` is 0 in a window's first result, and counts late firings."""
        return [*keys, *(bounds if self.assigner.clock else ()), *aggregates, *([revision] if self.lateness else ())]

    def list_result_columns(self, aggregate_names: Sequence[str]) -> list[str]:
        return self.arrange_result_columns(self.key_names, ("window_start", "window_end"), aggregate_names, "revision")

    def convert_bound(self, time: pl.Expr, time_representation: TimeRepresentation | None) -> pl.Expr:
        """Convert a window start or end from epoch milliseconds to the stream's time representation."""
        time_representation = (
            "utc" if time_representation is None or self.assigner.clock == "processing" else time_representation
        )
        return convert_to_representation(
            time, time_representation, self.assigner.tz, whole_seconds=self.assigner.whole_seconds
        )

    def classify_sliding_records(
        self, timestamps: IntArray, first: IntArray, last: IntArray, watermarks: IntArray, context: OperatorContext
    ) -> SlidingLateness:
        """Apply the lateness rule to records whose window numbers are `first` to `last`."""
        assigner = self.assigner
        assert isinstance(assigner, Sliding)
        closed_through = get_closed_through(watermarks, self.lateness)
        first_unfired = first_unclosed = np.maximum(first, assigner.get_first_open_numbers(watermarks))
        if self.lateness:
            first_unclosed = np.maximum(first, assigner.get_first_open_numbers(closed_through))
        is_late = (first_unclosed > last) & (timestamps <= closed_through)
        is_in_gap = first[is_late] > last[is_late]
        missed_timestamps = np.where(is_in_gap, timestamps[is_late], assigner.get_bounds(first[is_late])[1] - 1)
        self.record_missed_windows(missed_timestamps, watermarks[is_late], context)
        return SlidingLateness(is_late, first_unclosed, first_unfired)

    def route_late_records(self, late_batch: Batch, context: OperatorContext) -> list[Batch]:
        detail = f"It came after its window of {self} had closed." if self.on_late == "keep" else None
        return route_late_records(late_batch, context, detail)

    def record_missed_windows(
        self, last_timestamps: IntArray, watermarks: IntArray, context: OperatorContext, partly_late_count: int = 0
    ) -> None:
        """Count records that missed the windows with `last_timestamps`. Other windows accepted `partly_late_count`."""
        if len(last_timestamps):
            context.counters["partly_late"] += partly_late_count
            count_missed_timestamps(last_timestamps, watermarks, self.lateness, context)
