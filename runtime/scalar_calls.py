"""Polars expressions that call Python for each batch, for the scalar functions that Polars lacks."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from tidegate.runtime.errors import DataError
from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.to_python import series_to_list

# True on each row. Polars would treat `repeat` as a scalar, and call a function of it once for a whole batch.
EVERY_ROW = pl.int_range(pl.len()) >= 0
_SAMPLE_SIZE = 512
_MAX_DISTINCT_SAMPLES = 400

type Step = tuple[pl.Expr, pl.Expr | None]  # An expression, and the condition on the rows to evaluate it for.


def call_python(
    function: Callable[..., Any], arguments: Sequence[pl.Expr], dtype: pl.DataType, condition: pl.Expr | None = None
) -> pl.Expr:
    """Return `function(*arguments)` for each row where `condition` is true, and null for the others.

    The default `condition` is that no argument is null.

    >>> pl.DataFrame({"a": [2, None]}).select(call_python(pow, [pl.col("a"), pl.lit(3)], pl.Int64())).rows()
    [(8,), (None,)]
    """
    if condition is None:
        condition = pl.all_horizontal(argument.is_not_null() for argument in arguments)
    return call_on_columns(partial(map_rows, function, dtype), arguments, dtype, condition)


def map_rows(function: Callable[..., Any], dtype: pl.DataType, rows: pl.DataFrame) -> pl.Series:
    columns = list(map(series_to_list, rows))
    values = list(map(function, *columns)) if columns else [function() for _ in range(len(rows))]
    return to_series(getattr(function, "__name__", "result"), values, dtype)


def call_on_columns(
    function: Callable[[pl.DataFrame], pl.Series], arguments: Sequence[pl.Expr], dtype: pl.DataType, condition: pl.Expr
) -> pl.Expr:
    """As `call_python`, but `function` receives the arguments of all selected rows as a frame."""
    inputs = pl.struct(expression.alias(f"argument{index}") for index, expression in enumerate([condition, *arguments]))
    return inputs.map_batches(partial(_call_on_selected_rows, function, dtype), dtype, is_elementwise=True)


def _call_on_selected_rows(function: Callable[[pl.DataFrame], pl.Series], dtype: Any, inputs: pl.Series) -> pl.Series:
    condition, *arguments = inputs.struct.unnest()
    condition = condition.fill_null(False)
    rows = pl.DataFrame(arguments).filter(condition) if arguments else pl.DataFrame(height=int(condition.sum()))
    return _scatter_results(cast_series(function(rows), dtype), condition)


def _scatter_results(results: pl.Series, condition: pl.Series) -> pl.Series:
    """Return `results` in the rows where `condition` is true, and null in the others."""
    if len(results) == len(condition):
        return results
    return results.gather(pl.select(pl.when(condition).then(condition.cum_sum().cast(pl.Int64) - 1)).to_series())


def evaluate_in_order(
    steps: Mapping[str, Step], result: pl.Expr, columns: Iterable[str], dtype: pl.DataType | pl.DataTypeExpr
) -> pl.Expr:
    """Return `result`, which reads the `steps` by name. Each step reads the input `columns` and earlier steps.

    Polars evaluates every branch of `when` on all rows, so a branch that can raise needs a step with a condition.
    """
    inputs = pl.struct(EVERY_ROW.alias("\0"), *map(pl.col, columns))
    return inputs.map_batches(partial(_evaluate_steps, steps, result), dtype, is_elementwise=True)


def _evaluate_steps(steps: Mapping[str, Step], result: pl.Expr, inputs: pl.Series) -> pl.Series:
    frame = inputs.struct.unnest()
    for name, (expression, condition) in steps.items():
        if condition is None or (mask := frame.select(condition).to_series().fill_null(False)).all():
            frame = frame.with_columns(expression.alias(name))
        else:
            rows = frame[list({"\0", *expression.meta.root_names()})].filter(mask)
            frame = frame.with_columns(_scatter_results(rows.with_columns(expression.alias(name))[name], mask))
    return frame.select(result).to_series()


def map_distinct_texts(texts: pl.Expr, function: Callable[[pl.Series], pl.Series], dtype: pl.DataType) -> pl.Expr:
    """Apply an expensive, elementwise `function`. If a sample of a batch has repeats, it gets each value only once."""
    return texts.map_batches(partial(_map_distinct_texts, function), dtype, is_elementwise=True)


def _map_distinct_texts(function: Callable[[pl.Series], pl.Series], texts: pl.Series) -> pl.Series:
    if len(texts) < _SAMPLE_SIZE or texts.head(_SAMPLE_SIZE).n_unique() > _MAX_DISTINCT_SAMPLES:
        return function(texts)
    categories = pl.Categories.random()
    codes = texts.cast(pl.Categorical(categories))
    return function(categories.to_series()).gather(codes.to_physical())


def raise_where(condition: pl.Expr, subject: pl.Expr, message: str, result: pl.Expr) -> pl.Expr:
    """Return `result`, but raise `DataError(message.format(subject))` on a row where `condition` is true."""
    check = partial(_raise_on_first_value, message)
    return pl.when(pl.when(condition).then(subject).map_batches(check, pl.Boolean, is_elementwise=True)).then(result)


def _raise_on_first_value(message: str, subjects: pl.Series) -> pl.Series:
    if subjects.null_count() < len(subjects):
        raise DataError(message.format(subjects.drop_nulls()[0]))
    return subjects.is_null()


def read_arrival_times(rows: pl.Series) -> pl.Series:
    """Return the current time plus 1 ns for each earlier row. No row takes less, so the result only increases."""
    return (pl.int_range(len(rows), eager=True) + time.time_ns()).cast(pl.Datetime("ns"))


def format_timestamps(pattern: str, resolution_ms: int, timestamps: pl.Series) -> pl.Series:
    """Apply a `strftime` pattern whose result is constant within each `resolution_ms` since the epoch.

    Formatting is slow and a batch usually spans few such periods, so each period is formatted once.
    """
    periods = timestamps.dt.epoch("ms") // resolution_ms
    first: Any = periods.min()
    last: Any = periods.max()
    if first is None or last - first > len(periods) // 2:
        return timestamps.dt.to_string(pattern)
    starts = (pl.int_range(first, last + 1, eager=True) * resolution_ms).cast(pl.Datetime("ms"))
    return starts.dt.to_string(pattern).gather(periods - first)
