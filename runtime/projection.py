"""The column expressions of `select` and `with_columns`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from tidegate.runtime.fields import Field


@dataclass(frozen=True)
class Projection:
    """Maps a frame to a frame with the same row count. The planner infers a schema from it, and a worker runs it."""

    method: Literal["select", "with_columns"]
    aliased_fields: tuple[tuple[str | None, Field], ...]  # With the alias None, a field keeps its own output name.

    @property
    def fields(self) -> list[Field]:
        return [field for _, field in self.aliased_fields]

    def build_expressions(self, input_columns: Sequence[str] | pl.Schema) -> list[pl.Expr]:
        return [
            field.to_expression(input_columns).alias(alias) if alias else field.to_expression(input_columns)
            for alias, field in self.aliased_fields
        ]

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        expressions = self.build_expressions(frame.schema)
        result = frame.select(expressions) if self.method == "select" else frame.with_columns(expressions)
        return result if len(result) == len(frame) else result[[0] * len(frame)]  # Literals alone produce one row.
