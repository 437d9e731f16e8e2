"""Adds to each record the aggregates of its frame, and the values of earlier records of its key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.fields import Field
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN, StateTable
from tidegate.runtime.temporal.operator import EventTimeOperator
from tidegate.runtime.temporal.ordering import argsort_columns, search_columns
from tidegate.runtime.temporal.range_aggregates import aggregate_ranges
from tidegate.runtime.temporal.specs import Frame, Lag
from tidegate.runtime.temporal.timed_rows import (
    NANOS_COLUMN,
    TIME_COLUMN,
    concat_rows,
    get_integers,
    get_precise_times,
    group_keys,
    select_keys,
    sort_by_event_time,
)
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.aggregates import Aggregate


class _History(NamedTuple):
    """The stored rows of some keys and then their new rows. A *position* is an index into `order`."""

    rows: pl.DataFrame
    old_ids: IntArray
    order: IntArray  # Sorts `rows` by key, and each key's rows from oldest to newest.
    groups: IntArray  # By position.
    offsets: IntArray  # The first position of each group, and then the number of rows.
    new_positions: IntArray

    @staticmethod
    def read(table: StateTable, keys: pl.DataFrame, new_rows: pl.DataFrame, new_groups: IntArray) -> _History:
        old_groups, old_ids, old_rows = table.find_matches(keys)
        groups = np.concatenate((old_groups, new_groups))
        order = argsort_columns([groups, np.append(old_ids, np.full(len(new_rows), old_ids.max(initial=0) + 1))])
        offsets = np.append(0, np.cumsum(np.bincount(groups)))
        new_positions = np.flatnonzero(order >= len(old_ids))
        return _History(concat_rows([old_rows, new_rows]), old_ids, order, groups[order], offsets, new_positions)

    def get_group_starts(self) -> IntArray:
        """Return the first position of each new row's key."""
        return self.offsets[self.groups[self.new_positions]]

    def restore_order(self, columns: Sequence[pl.Series]) -> pl.DataFrame:
        """Return `columns`, which have a value for each of `new_positions`, in the order of the new rows."""
        indices = np.empty(len(self.new_positions), np.int64)
        indices[self.order[self.new_positions] - len(self.old_ids)] = np.arange(len(indices))
        return pl.DataFrame(columns)[indices]

    def keep_last_rows(self, table: StateTable, row_count: int) -> None:
        is_kept = np.empty(len(self.order), np.bool_)
        is_kept[self.order] = np.arange(len(is_kept)) >= self.offsets[self.groups + 1] - row_count
        old_count = len(self.old_ids)
        new_rows = self.rows[old_count:].filter(is_kept[old_count:])
        table.update_rows(deleted_ids=self.old_ids[~is_kept[:old_count]], new_rows=new_rows)


class RollingOperator(EventTimeOperator):
    """Stores an accumulator for each record in a key's frame or, if the frame is unbounded, one for each key."""

    def __init__(
        self,
        context: OperatorContext,
        key_count: int,
        frame: Frame,
        aggregates: Mapping[str, Aggregate | Lag],
        uses_event_time: bool,
        state_ttl_ms: int | None,
    ) -> None:
        super().__init__(context, key_count, state_ttl_ms=state_ttl_ms, uses_event_time=uses_event_time)
        self._frame, self._names = frame, list(aggregates)
        self._lags = {name: lag for name, lag in aggregates.items() if isinstance(lag, Lag)}
        self._accumulators = {
            name: CompositeAccumulator({name: aggregate})
            for name, aggregate in aggregates.items()
            if not isinstance(aggregate, Lag)
        }
        self._frame_table, self._lag_table = self.create_table("frames"), self.create_table("lags")
        self.create_buffer("input")

    def get_input_fields(self, input_index: int) -> dict[str, Field]:
        fields = {_get_input_name(name, 0): lag.field for name, lag in self._lags.items()}
        for name, accumulator in self._accumulators.items():
            fields |= {_get_input_name(name, index): field for index, field in enumerate(accumulator.fields)}
        return fields

    def process_rows(self, inputs: Sequence[pl.DataFrame], max_time: int) -> Iterator[pl.DataFrame]:
        rows = sort_by_event_time(inputs[0])
        keys, [groups] = group_keys(rows)
        results = pl.DataFrame(
            [
                *(self._compute_aggregates(rows, keys, groups, max_time) if self._accumulators else ()),
                *(self._compute_lags(rows, keys, groups) if self._lags else ()),
            ]
        )
        yield rows.with_columns(results[self._names])

    def _compute_lags(self, rows: pl.DataFrame, keys: pl.DataFrame, groups: IntArray) -> pl.DataFrame:
        values = select_keys(rows).hstack([rows[_get_input_name(name, 0)] for name in self._lags])
        history = _History.read(self._lag_table, keys, self.set_expiry(values), groups)
        history.keep_last_rows(self._lag_table, max(lag.offset for lag in self._lags.values()))
        columns = []
        for name, lag in self._lags.items():
            positions = history.new_positions - lag.offset
            indices = np.where(positions >= history.get_group_starts(), history.order[positions.clip(0)], -1)
            columns.append(lag.append_default(history.rows[_get_input_name(name, 0)].alias(name)).gather(indices))
        return history.restore_order(columns)

    def _compute_aggregates(
        self, rows: pl.DataFrame, keys: pl.DataFrame, groups: IntArray, max_time: int
    ) -> pl.DataFrame:
        unit, size = self._frame.unit, self._frame.size
        new_rows = self._build_accumulators(rows)
        history = _History.read(self._frame_table, keys, new_rows, groups)
        starts, stops = self._find_frames(history)
        results = [
            aggregate_ranges(
                accumulator, self._select_accumulator(history.rows, name)[history.order], starts, stops
            ).alias(name)
            for name, accumulator in self._accumulators.items()
        ]
        if size is None:
            self._frame_table.update_rows(deleted_ids=history.old_ids, new_rows=self._merge_history(history))
        elif unit == "rows":
            history.keep_last_rows(self._frame_table, size - 1)
        else:
            self._frame_table.update_rows(new_rows=new_rows.filter(new_rows[EXPIRY_COLUMN] > max_time))
        self.history_row_count = len(history.old_ids)
        return history.restore_order(results)

    def _build_accumulators(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows for the state table, with the columns "NAME a0", "NAME a1", ... for each aggregate."""
        nanos = get_integers(rows, NANOS_COLUMN) if NANOS_COLUMN in rows else None
        times = rows[TIME_COLUMN]
        if any(a.aggregates[name].requires_event_time for name, a in self._accumulators.items()):
            times = Batch([], times.to_numpy(), timestamp_nanos=nanos).get_precise_timestamps()
        columns = select_keys(rows).get_columns()
        for name, accumulator in self._accumulators.items():
            values = [rows[_get_input_name(name, index)] for index in range(len(accumulator.fields))]
            try:
                frame = accumulator.build_accumulator_frame(values, times)
            except DataError as error:
                raise DataError(f"Step {self.context.step!r}: {error}") from None
            columns += [column.alias(f"{name} {column.name}") for column in frame]
        if self._frame.unit == "range":
            columns += [rows[name] for name in (TIME_COLUMN, NANOS_COLUMN) if name in rows]
        if not self._frame.is_time_bounded:
            return self.set_expiry(pl.DataFrame(columns))
        return pl.DataFrame([*columns, (rows[TIME_COLUMN] + self._frame.size).alias(EXPIRY_COLUMN)])

    def _select_accumulator(self, rows: pl.DataFrame, name: str) -> pl.DataFrame:
        return pl.DataFrame({column: rows[f"{name} {column}"] for column in self._accumulators[name].columns})

    def _find_frames(self, history: _History) -> tuple[IntArray, IntArray]:
        """Return the range of positions for each new row."""
        positions, size = history.new_positions, self._frame.size
        starts, stops = history.get_group_starts(), positions + 1
        if self._frame.unit == "rows":
            return starts if size is None else np.maximum(starts, stops - size), stops
        columns = [history.groups, *(times[history.order] for times in get_precise_times(history.rows))]
        groups, times, nanos = (column[positions] for column in columns)
        if size is not None:
            starts = search_columns(columns, [groups, times - size, nanos], "right")
        return starts, search_columns(columns, [groups, times, nanos], "right")

    def _merge_history(self, history: _History) -> pl.DataFrame:
        """Return each key's newest row, with the accumulators of all of its rows."""
        merged = history.rows[history.order[history.offsets[1:] - 1]]
        for name, accumulator in self._accumulators.items():
            rows = self._select_accumulator(history.rows, name)[history.order].hstack([pl.Series("n", history.groups)])
            combined = accumulator.combine_groups(rows, ["n"]).sort("n")
            merged = merged.with_columns(combined[column].alias(f"{name} {column}") for column in accumulator.columns)
        return merged

    def expire_rows(self, max_time: int) -> None:
        if self._frame.is_time_bounded:
            self._frame_table.remove_expired_rows(max_time)

    def remove_expired_state(self, now_ms: int) -> None:
        for table in [self._lag_table] if self._frame.is_time_bounded else [self._lag_table, self._frame_table]:
            table.remove_expired_rows(now_ms)


def _get_input_name(aggregate_name: str, index: int) -> str:
    return f"{INTERNAL_PREFIX}{aggregate_name} {index}"
