"""The input of an aggregate with `where=`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.fields import Column, Field, column_to_list, read_fields
from tidegate.runtime.udf_calls import KeptIndices


class FilteredField(Field):
    """The value of `field` where `condition` is true, and otherwise null, which every aggregate skips."""

    def __init__(self, field: Field | None, condition: Field) -> None:
        self._field, self._condition = field, condition
        self._parts = [condition, *([field] if field else [])]
        self._is_expression = all(isinstance(part.spec, str | pl.Expr) for part in self._parts)
        super().__init__(self.to_expression(()) if self._is_expression else self._get_filtered_value)

    def __repr__(self) -> str:
        return f"{f'{self._field}, ' if self._field else ''}where={self._condition}"

    def to_expression(self, columns: Sequence[str] | pl.Schema) -> pl.Expr:
        value = self._field.to_expression(columns) if self._field else pl.lit(True)
        return pl.when(self._condition.to_expression(columns).cast(pl.Boolean)).then(value)

    def get_required_columns(self) -> set[str] | None:
        columns = [part.get_required_columns() for part in self._parts]
        return None if None in columns else set().union(*filter(None, columns))

    def _get_filtered_value(self, record: Any) -> Any:
        if not self._condition.get_value(record):
            return None
        return self._field.get_value(record) if self._field else True

    def read_column(self, batch: Batch, context: OperatorContext) -> tuple[Column, KeptIndices]:
        if self._is_expression and isinstance(batch.records, pl.DataFrame):
            return super().read_column(batch, context)
        # The timestamps track each record's index. The field is read only where the condition is true.
        tested, [flags] = read_fields([self._condition], Batch(batch.records, np.arange(len(batch))), context)
        is_selected = np.fromiter(map(bool, column_to_list(flags)), np.bool_, len(tested))
        selected, columns = read_fields(self._parts[1:], tested.filter_rows(is_selected), context)
        assert tested.timestamps is not None and selected.timestamps is not None
        selected_values = column_to_list(columns[0]) if columns else [True] * len(selected)
        values_by_index = dict(zip(selected.timestamps.tolist(), selected_values))
        kept_indices = np.union1d(tested.timestamps[~is_selected], selected.timestamps)
        values = list(map(values_by_index.get, kept_indices.tolist()))
        return values, None if len(values) == len(batch) else kept_indices
