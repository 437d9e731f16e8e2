"""A partial aggregate is a row that summarizes records of one key: their windows and their accumulator.

For sliding windows it has the window numbers `first` and `last`, so one row covers all windows in that range. For
sessions it has `start` and `end`.
"""

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.fields import read_fields
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.aggregates import MAX, MIN
from tidegate.runtime.windows.assigners import Session, Sliding
from tidegate.runtime.windows.columnar.sorted_runs import list_key_columns
from tidegate.runtime.windows.group_by import get_sort_indices
from tidegate.runtime.windows.session_merge import find_session_starts
from tidegate.runtime.windows.spec import WindowSpec


class PartialAggregator:
    def __init__(self, window_spec: WindowSpec, accumulators: CompositeAccumulator) -> None:
        self._assigner = window_spec.assigner
        self._accumulators = accumulators

    def build_partials(self, batch: Batch, context: OperatorContext) -> tuple[Batch, pl.DataFrame]:
        """Return `batch` without unreadable records, and one partial aggregate per record. Lateness is ignored."""
        batch, values = read_fields(self._accumulators.fields, batch, context)
        assert batch.timestamps is not None and isinstance(batch.keys, pl.DataFrame)
        try:
            columns = [value if isinstance(value, pl.Series) else to_series("", value) for value in values]
            accumulators = self._accumulators.build_accumulator_frame(columns, batch.get_precise_timestamps())
        except DataError as error:
            raise DataError(f"Step {context.step!r}: {error}") from None
        bounds = [pl.Series(name, column) for name, column in self._build_window_columns(batch.timestamps).items()]
        return batch, pl.DataFrame([*batch.keys.get_columns(), *bounds, *accumulators.get_columns()])

    def _build_window_columns(self, timestamps: IntArray) -> dict[str, IntArray]:
        if isinstance(self._assigner, Session):
            assert isinstance(self._assigner.gap, int)
            return {"start": timestamps, "end": timestamps + self._assigner.gap}
        assert isinstance(self._assigner, Sliding)
        first, last = self._assigner.get_number_ranges(timestamps)
        return {"first": first} if first is last else {"first": first, "last": last}

    def merge_partials(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Merge a key's partial aggregates that have the same window range, or overlapping or adjacent sessions."""
        keys = list_key_columns(frame)
        if self._assigner.merging:
            return self._merge_sessions(frame.rechunk()[get_sort_indices(frame, [*keys, "start"])], keys)
        if "last" not in frame:
            return self._accumulators.combine_groups(frame, ["first", *keys])[frame.columns]
        # Group by the width, whose value range is much smaller than that of `last`.
        widths = frame.with_columns(last=frame["last"] - frame["first"])
        merged = self._accumulators.combine_groups(widths, ["first", "last", *keys])
        return merged.with_columns(last=merged["last"] + merged["first"])[frame.columns]

    def _merge_sessions(self, frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        if len(frame) < 2:
            return frame
        starts_session, max_ends = find_session_starts(frame, keys)
        if starts_session.all():
            return frame
        first_indices = np.flatnonzero(starts_session)
        flags = {"firings": MAX, "fired": MIN} if "fired" in frame else {}
        merged = self._accumulators.combine_groups(
            frame.with_columns(n=pl.Series(np.cumsum(starts_session) - 1)), ["n"], **flags
        )
        numbers = merged.get_column("n").to_numpy()
        end = pl.Series("end", max_ends[np.append(first_indices[1:], len(frame))[numbers] - 1])
        session_starts: pl.DataFrame = frame[[*keys, "start"]][first_indices[numbers]]
        return session_starts.hstack([end, *merged])[frame.columns]


def partials_to_batch(partials: pl.DataFrame, template: Batch) -> Batch:
    keys = list_key_columns(partials)
    return Batch(
        partials.drop(keys),
        keys=partials[keys],
        time_representation=template.time_representation,
        is_preaggregated=True,
    )


def batch_to_partials(batch: Batch) -> pl.DataFrame:
    assert isinstance(batch.keys, pl.DataFrame) and isinstance(batch.records, pl.DataFrame)
    return batch.keys.hstack(batch.records)
