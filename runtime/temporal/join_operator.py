"""What the interval join and the as-of join have in common: their condition, their output columns and null keys."""

import numpy as np
import polars as pl

from tidegate.runtime.batch import Mask
from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.tables.frames import attach_columns, drop_internal_columns, find_null_keys
from tidegate.runtime.tables.join_layout import JoinLayout
from tidegate.runtime.temporal.operator import EventTimeOperator
from tidegate.runtime.temporal.timed_rows import ORDER_COLUMNS, select_keys
from tidegate.runtime.udf_calls import evaluate_query
from tidegate.runtime.windows.spec import WindowSpec

BUFFER_NAMES = ("left", "right")
_CONDITION_COLUMN = f"{INTERNAL_PREFIX}condition"


class TimeJoinOperator(EventTimeOperator):
    def __init__(
        self,
        context: OperatorContext,
        key_count: int,
        layout: JoinLayout,
        condition: pl.Expr | None,
        *,
        state_ttl_ms: int | None = None,
        window: WindowSpec | None = None,
    ) -> None:
        super().__init__(context, key_count, state_ttl_ms=state_ttl_ms, window=window)
        self.layout, self.condition = layout, condition
        for name in BUFFER_NAMES:
            self.create_buffer(name)

    def find_matchable_keys(self, keys: pl.DataFrame) -> Mask:
        """A key with a null part matches nothing."""
        return ~find_null_keys(keys) if self.key_count else np.ones(len(keys), np.bool_)

    def evaluate_condition(self, pairs: pl.DataFrame) -> Mask:
        if self.condition is None or not len(pairs):
            return np.ones(len(pairs), np.bool_)
        condition = self.condition.alias(_CONDITION_COLUMN)
        results, kept_indices = evaluate_query(
            lambda frame: frame.with_columns(condition),
            self.layout.add_expected_columns(pairs),
            self.context,
            [condition],
        )
        is_true = np.zeros(len(pairs), np.bool_)
        values = results[_CONDITION_COLUMN].cast(pl.Boolean).fill_null(False).to_numpy()
        is_true[slice(None) if kept_indices is None else kept_indices] = values
        return is_true

    def pad_rows(self, rows: pl.DataFrame, input_index: int, other_schema: pl.Schema) -> pl.DataFrame:
        """Return the output for the unmatched timed `rows` of an input."""
        records = drop_internal_columns(rows)
        if self.layout.has_pairs:
            schema = {name: dtype for name, dtype in other_schema.items() if not name.startswith(INTERNAL_PREFIX)}
            records = self.layout.pad_rows(records, input_index, schema)
        return self.build_results(records, rows)

    def build_results(self, records: pl.DataFrame, timed_rows: pl.DataFrame) -> pl.DataFrame:
        """Return `records` with the keys and times of `timed_rows`."""
        order_columns = [timed_rows[name] for name in ORDER_COLUMNS if name in timed_rows]
        return attach_columns(self.layout.add_expected_columns(records), [*select_keys(timed_rows), *order_columns])
