"""Converts the tables of other libraries to Polars frames, without importing those libraries."""

from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.values.casts import strip_extensions
from tidegate.runtime.values.from_python import to_series


def is_table(value: Any) -> bool:
    """Return whether `value` is a Polars or pandas frame, or a table with the Arrow stream interface."""
    is_arrow_table = hasattr(type(value), "__arrow_c_stream__") and any(
        hasattr(type(value), name) for name in ("columns", "schema")
    )
    return is_arrow_table or isinstance(value, pl.LazyFrame)


def convert_table(table: Any) -> pl.DataFrame:
    """Return `table` as a frame that has no Object or extension types."""
    if isinstance(table, pl.LazyFrame):
        frame = table.collect()
    elif hasattr(table, "reset_index"):
        frame = _convert_pandas_frame(table)
    else:
        frame = table if isinstance(table, pl.DataFrame) else pl.DataFrame(table)
    return frame.with_columns(
        to_series(column.name, column.to_list()) if column.dtype == pl.Object else strip_extensions(column)
        for column in frame
    )


def _convert_pandas_frame(table: Any) -> pl.DataFrame:
    """The index becomes columns unless it is unnamed row numbers. NaN, which marks a missing value, becomes null."""
    if any(table.index.names) or table.index.dtype.kind != "i":
        table = table.reset_index(drop=set(table.index.names) <= set(table.columns))
    columns: list[Any] = []
    for name, column in table.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
            columns.append(pl.from_pandas(column.rename(str(name))))
        else:
            values = [None if is_missing else value for value, is_missing in zip(column.tolist(), column.isna())]
            columns.append(to_series(str(name), values))
    return pl.DataFrame(columns, height=len(table))
