"""Aggregates without a window. The result is a table with one current row for each key."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import read_fields
from tidegate.runtime.tables.frames import (
    KEY_PREFIX,
    attach_columns,
    build_key_columns,
    group_rows,
    list_key_columns,
    match_rows,
)
from tidegate.runtime.tables.operator import TableOperator
from tidegate.runtime.tables.partials import ROW_COUNT_COLUMN, Groups, Partials, build_partials, plan_inputs
from tidegate.runtime.tables.results import compute_result
from tidegate.runtime.tables.state_table import Matches
from tidegate.runtime.tables.user_aggregates import apply_user_aggregates, compute_user_results
from tidegate.runtime.tables.value_sets import ValueSets
from tidegate.runtime.udf_calls import call_hook
from tidegate.runtime.values.casts import concat_frames, create_null_series
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.function_aggregate import UserAggregate
from tidegate.state.key_groups import assign_key_groups, compute_key_groups

# The emitted results are stored with the accumulators, because a deletion must equal the row that was inserted.
_RESULT_PREFIX = f"{INTERNAL_PREFIX}result_"


class LocalAggregateOperator(TableOperator):
    """Merges the records of each key into a partial aggregate. It keeps no state across a barrier."""

    def __init__(
        self,
        context: OperatorContext,
        *,
        key_count: int,
        aggregates: Mapping[str, Aggregate],
        has_deletions: bool,
        state_ttl_ms: int | None = None,
    ) -> None:
        super().__init__(context, state_ttl_ms)
        self._key_count, self._aggregates = key_count, aggregates
        self._inputs_by_name = plan_inputs(aggregates, has_deletions=has_deletions)
        self._inputs = list({each.index: each for each in self._inputs_by_name.values()}.values())

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        if partials := self._merge_records(batch):
            yield Batch(partials.to_frame(), keys=partials.keys, is_preaggregated=True)

    def _group_keys(self, batch: Batch) -> tuple[pl.DataFrame, Groups]:
        keys = build_key_columns(batch, self._key_count)
        first_indices, group_indices = group_rows(keys)
        return keys[first_indices], Groups(group_indices, len(first_indices))

    def _merge_records(self, batch: Batch) -> Partials | None:
        """Return the partial aggregates of `batch`, or None if all its records fail."""
        if batch.is_preaggregated:
            (keys, groups), [(_, rows)] = self._group_keys(batch), self.iter_frames(batch)
            return Partials.merge_rows(keys, rows, groups)
        batch, columns = read_fields([each.field for each in self._inputs], batch, self.context)
        if not len(batch):
            return None
        keys, groups = self._group_keys(batch)
        return build_partials(keys, zip(self._inputs, columns), batch, groups)


class GroupAggregateOperator(LocalAggregateOperator):
    """Without keys, the table always has one row, as in SQL."""

    def __init__(
        self,
        context: OperatorContext,
        *,
        key_names: Sequence[str],
        aggregates: Mapping[str, Aggregate],
        result_schema: pl.Schema,
        has_deletions: bool,
        state_ttl_ms: int | None,
    ) -> None:
        options = {"aggregates": aggregates, "has_deletions": has_deletions, "state_ttl_ms": state_ttl_ms}
        super().__init__(context, key_count=len(key_names), **options)  # type: ignore[arg-type]
        self._key_names, self._result_schema = key_names, result_schema
        self._is_append = not (aggregates or has_deletions)
        self._functions = {name: each.function for name, each in aggregates.items() if isinstance(each, UserAggregate)}
        self._table = self.create_table("groups")
        self._value_sets = {
            each.index: ValueSets(self.create_table(f"values {each.index}"), each, has_deletions=has_deletions)
            for each in self._inputs
            if "values" in each.kinds
        }

    def open(self) -> None:
        for function in self._functions.values():
            call_hook(function, "open", self.context)

    def close(self, finished: bool) -> None:
        for function in self._functions.values():
            call_hook(function, "close", self.context)

    def remove_expired_state(self, now_ms: int) -> None:
        key_columns = [name for name in self._table.schema if name.startswith(KEY_PREFIX)]
        for keys in self._table.pop_expired_rows(now_ms, key_columns):
            for value_sets in self._value_sets.values():
                value_sets.delete_groups(keys)

    def flush_buffers(self) -> Iterator[Batch]:
        yield from super().flush_buffers()
        if self._key_names or len(self._table):
            return
        keys, subtask = pl.DataFrame({f"{KEY_PREFIX}0": [None]}), self.context.subtask_context
        if assign_key_groups(compute_key_groups(keys), subtask.parallelism)[0] == subtask.subtask:
            states = apply_user_aggregates(self._functions, Batch([]), np.zeros(0, np.int64), keys, self.context)[0]
            partials = Partials(keys, pl.DataFrame({ROW_COUNT_COLUMN: [0]}), {})
            yield self._apply_partials(partials, states if self._functions else None)

    def apply_changes(self, batch: Batch) -> Iterator[Batch]:
        states = None
        if self._functions:
            batch, states = self._apply_functions(batch)
        if len(batch) and (partials := self._merge_records(batch)):
            yield self._apply_partials(partials, states)

    def _apply_functions(self, batch: Batch) -> tuple[Batch, pl.Series]:
        """Return the records that no field or function fails on, and the new accumulators of their keys."""
        batch, _ = read_fields([each.field for each in self._inputs], batch, self.context)
        keys, groups = self._group_keys(batch)
        old = _align_matches(self._table.find_matches(keys), len(keys))
        states, is_accepted = apply_user_aggregates(self._functions, batch, groups.indices, old, self.context)
        remaining_groups = pl.Series(groups.indices[is_accepted]).unique(maintain_order=True)
        return batch.filter_rows(is_accepted), states.gather(remaining_groups)

    def _apply_partials(self, partials: Partials, states: pl.Series | None) -> Batch:
        keys = partials.keys
        matches = self._table.find_matches(keys)
        old = _align_matches(matches, len(keys)) if self._value_sets else pl.DataFrame()
        accumulators = self._merge_accumulators(partials.columns, matches)
        for value_sets in self._value_sets.values():
            accumulators.hstack(list(value_sets.apply_partials(partials, old)), in_place=True)
        accumulators = attach_columns(keys, [*accumulators, *([] if states is None else [states])])
        live_groups = np.flatnonzero((accumulators[ROW_COUNT_COLUMN].to_numpy() > 0) | (not self._key_names))
        accumulators = accumulators if len(live_groups) == len(keys) else accumulators[live_groups]
        new_rows = accumulators.hstack(self._compute_results(accumulators))
        self._table.update_rows(deleted_ids=matches.row_ids, new_rows=self.set_expiry(new_rows))
        return self._build_changes(matches, new_rows, live_groups, len(keys))

    def _merge_accumulators(self, partials: pl.DataFrame, old: Matches) -> pl.DataFrame:
        def select_mergeable(frame: pl.DataFrame) -> pl.DataFrame:
            kinds = ("count ", "sum ", "floats ", "squares ", "min ", "max ")
            return pl.DataFrame([column for column in frame if column.name.startswith(kinds)])

        groups = Groups(np.concatenate((np.arange(len(partials)), old.key_indices)), len(partials))
        rows = concat_frames([select_mergeable(partials), select_mergeable(old.rows)])
        return pl.DataFrame(list(map(groups.merge_column, rows))) if len(old.rows) else rows

    def _compute_results(self, accumulators: pl.DataFrame) -> list[pl.Series]:
        keys = accumulators[list_key_columns(accumulators)]
        sorted_values = {
            each.index: self._value_sets[each.index].read_weighted_values(keys)
            for each in self._inputs
            if "weights" in each.kinds
        }
        results = compute_user_results(self._functions, accumulators)
        is_empty = not accumulators[ROW_COUNT_COLUMN].sum()  # Then no value has shown the type of a result.
        for name, aggregate_input in self._inputs_by_name.items():
            results[name] = compute_result(self._aggregates[name], aggregate_input.index, accumulators, sorted_values)
            if not self._table.schema and (dtype := self._result_schema[name]) != pl.Null and is_empty:
                results[name] = results[name].cast(dtype)
        row_counts = accumulators[ROW_COUNT_COLUMN]
        return [results.get(name, row_counts).alias(_RESULT_PREFIX + name) for name in self._aggregates]

    def _build_changes(self, old: Matches, new_rows: pl.DataFrame, live_groups: IntArray, group_count: int) -> Batch:
        names = {f"{KEY_PREFIX}{index}": name for index, name in enumerate(self._key_names)}
        names |= {_RESULT_PREFIX + name: name for name in self._aggregates}
        old_count = len(old.rows)
        frames = [old.rows, new_rows] if old_count else [new_rows]
        if len(key_columns := list_key_columns(new_rows)) > max(len(self._key_names), 1):  # The key is a tuple.
            parts = [pl.col(column).alias(f"column_{index}") for index, column in enumerate(key_columns)]
            frames = [frame.with_columns(pl.struct(parts).alias(key_columns[0])) for frame in frames]
        rows = concat_frames(
            [pl.DataFrame({name: frame[column] for column, name in names.items()}) for frame in frames]
        )
        new_indices = np.full(group_count, -1)
        new_indices[live_groups] = old_count + np.arange(len(new_rows))
        old_indices = np.flatnonzero(new_indices[old.key_indices] >= 0)
        new_indices = new_indices[old.key_indices[old_indices]]
        results = pl.DataFrame([rows[name] for name in self._aggregates] or rows.get_columns())
        is_unchanged = match_rows(results[old_indices], results[new_indices])
        weights = np.repeat([-1, 1], [old_count, len(new_rows)])
        weights[old_indices[is_unchanged]] = weights[new_indices[is_unchanged]] = 0
        return Batch(rows.filter(weights != 0), weights=None if self._is_append else weights[weights != 0])


def _align_matches(matches: Matches, key_count: int) -> pl.DataFrame:
    """Return one row for each searched key, which is null if the key has no match."""
    if not len(matches.rows):
        return pl.DataFrame(height=key_count)
    indices = create_null_series("", pl.Int64, key_count).scatter(matches.key_indices, np.arange(len(matches.rows)))
    return matches.rows.select(pl.all().gather(indices))
