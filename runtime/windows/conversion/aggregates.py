"""Maps accumulators of the saved aggregates to accumulators of the current ones."""

from copy import copy
from typing import Any

import polars as pl

from tidegate.runtime.rows import Records, to_frame
from tidegate.runtime.windows import aggregates
from tidegate.runtime.windows.accumulators import Accumulator, CompositeAccumulator
from tidegate.state.signatures import StateSignature, match_aggregates


class AggregateMapping:
    """An added aggregate starts empty, and its flag marks each saved accumulator as incomplete."""

    def __init__(self, saved: StateSignature, saved_incomplete: list[str], target: CompositeAccumulator) -> None:
        """`saved` is the `aggregates` entry of the saved signature. This gives `target` the flags that it needs."""
        self._target, current = target, target.signature
        self._sources = match_aggregates(saved, current)
        self.is_identity = list(saved) == list(current) == list(self._sources.values())
        saved_indices, field_count = {}, 0
        for name, description in saved.items():
            width = description.get("width") or len(getattr(aggregates, description["function"]).accumulator_fields)
            saved_indices[name], field_count = range(field_count, field_count + width), field_count + width
        self._saved_columns = [f"a{index}" for index in range(field_count + len(saved_incomplete))]
        self._saved_flag_columns = self._saved_columns[field_count:]
        target.mark_incomplete([name for name, old in self._sources.items() if old is None or old in saved_incomplete])

        # For each field of `target`: the index of the saved field, or None to take the default.
        self._indices: list[int | None] = []
        for name, aggregate in target.aggregates.items():
            source = self._sources[name]
            self._indices += [None] * len(aggregate.accumulator_fields) if source is None else saved_indices[source]
        self._defaults = [*target.create_empty()[: len(self._indices)], *[1] * len(target.incomplete_names)]
        for source in map(self._sources.get, target.incomplete_names):
            self._indices.append(None if source is None else field_count + saved_incomplete.index(source))

    def convert_accumulator(self, saved: Accumulator) -> Accumulator:
        """Collections are copied, because two aggregates can have the same source."""
        return tuple(
            copy(default if index is None else saved[index]) for index, default in zip(self._indices, self._defaults)
        )

    def convert_frame(self, saved: pl.DataFrame) -> pl.DataFrame:
        """Replace the accumulator columns, and keep the others in their order."""
        # A pre-aggregated batch has no flags.
        saved = saved.with_columns(pl.lit(0, pl.Int64).alias(c) for c in self._saved_flag_columns if c not in saved)
        nulls, timestamps = pl.Series([None] * len(saved)), pl.zeros(len(saved), pl.Int64, eager=True)
        defaults = self._target.build_accumulator_frame([nulls] * len(self._target.fields), timestamps)
        defaults = defaults.with_columns(pl.col(self._target.flag_columns) + 1)
        columns = [
            default if index is None else saved[self._saved_columns[index]].alias(default.name)
            for index, default in zip(self._indices, defaults)
        ]
        others, position = saved.drop(self._saved_columns).get_columns(), saved.get_column_index("a0")
        return pl.DataFrame([*others[:position], *columns, *others[position:]])

    def convert_results(self, saved: Records, result_columns: list[str]) -> pl.DataFrame:
        """Give result rows that were computed, but not yet emitted, the current `result_columns`."""

        def select_column(name: str) -> Any:
            source = self._sources.get(name, name)
            # Quantiles of one field share their accumulator, but not their result.
            is_other_quantile = source != name and isinstance(self._target.aggregates[name], aggregates.Quantile)
            return (
                pl.lit(None) if source is None or is_other_quantile else pl.nth(frame.get_column_index(source))
            ).alias(name)

        frame = to_frame(saved)
        return frame.select(map(select_column, result_columns))
