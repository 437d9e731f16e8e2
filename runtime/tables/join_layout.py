"""The output columns of a join: those of the left input, and then those of the right input."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from tidegate.runtime.errors import ConversionError, PlanError
from tidegate.runtime.values.casts import create_null_series
from tidegate.runtime.values.dtypes import unify_dtypes

type JoinType = Literal["inner", "left", "right", "full", "semi", "anti"]


@dataclass(frozen=True)
class JoinLayout:
    how: JoinType
    merged_columns: tuple[str, ...] = ()  # Key columns of both inputs, which the output has once.
    suffix: str = "_right"  # For a right column that has the name of a left one.
    # The columns that the planner knows of each input. The type Null means unknown.
    left_schema: Mapping[str, pl.DataType] = field(default_factory=dict)
    right_schema: Mapping[str, pl.DataType] = field(default_factory=dict)
    expected_columns: tuple[str, ...] = ()  # Later steps read these, so they are null until an input has them.

    @property
    def has_pairs(self) -> bool:
        return self.how not in ("semi", "anti")

    def pads_input(self, input_index: int) -> bool:
        """Return whether the output has the unmatched rows of that input, padded with nulls."""
        return self.how in ("full", ("left", "right")[input_index])

    def get_output_name(self, right_column: str, left_columns: Collection[str]) -> str:
        is_taken = right_column in left_columns or right_column in self.left_schema
        return right_column + self.suffix * is_taken

    def derive_schema(self, left: Mapping[str, pl.DataType], right: Mapping[str, pl.DataType]) -> pl.Schema:
        if not self.has_pairs:
            return pl.Schema(left)
        try:
            schema = self.combine_rows(pl.DataFrame(schema=left), pl.DataFrame(schema=right)).schema
        except ConversionError as error:
            raise PlanError(str(error)) from None
        if self.pads_input(1):
            for name in filter(lambda name: name in left and name in right, self.merged_columns):
                schema[name] = unify_dtypes(left[name], right[name]) or schema[name]
        return schema

    def combine_rows(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        """Return the output for the pairs of rows at equal positions."""
        columns = left.to_dict()
        for column in right:
            if column.name in self.merged_columns:
                continue
            if (name := self.get_output_name(column.name, left.columns)) in columns:
                raise ConversionError(f"The join would have two columns named {name!r}. Pass another suffix=.")
            columns[name] = column
        return pl.DataFrame(columns or None, height=len(left))

    def pad_rows(self, rows: pl.DataFrame, input_index: int, other_schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
        """Return the output for unmatched `rows`. `other_schema` has the columns seen so far in the other input."""
        other_schema = other_schema or (self.right_schema, self.left_schema)[input_index]
        nulls = {name: create_null_series(name, dtype, len(rows)) for name, dtype in other_schema.items()}
        if input_index == 0:
            return self.combine_rows(rows, pl.DataFrame(nulls or None, height=len(rows)))
        keys = {name: rows[name] for name in self.merged_columns if name in rows}
        return self.combine_rows(pl.DataFrame(nulls | keys or None, height=len(rows)), rows)

    def add_expected_columns(self, output: pl.DataFrame) -> pl.DataFrame:
        missing_names = [name for name in self.expected_columns if name not in output]
        return output.hstack([create_null_series(name, pl.Null, len(output)) for name in missing_names])
