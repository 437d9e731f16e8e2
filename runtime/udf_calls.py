"""Applies user functions and expressions to a batch, and identifies the record on which one fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import (
    ConversionError,
    DataError,
    Outage,
    TidegateError,
    UserCodeError,
    build_missing_module_error,
    format_user_traceback,
)
from tidegate.runtime.optional_fields import add_absent_fields, record_seen_fields
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.rows import Records, iter_rows, to_frame, to_rows
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.values.null_columns import assign_null_column_types, erase_null_column_types
from tidegate.runtime.values.scalars import SCALAR_TYPES

# Indices of the records that were not sent to dead letters, or None for all records.
type KeptIndices = IntArray | None


def call_per_record(
    function: Callable[[Any], Any], rows: Records, context: OperatorContext, *, copy_results: bool = False
) -> tuple[list[Any], KeptIndices]:
    """Return the result of `function` for each row on which it succeeds, and the indices of those rows."""
    results: list[Any] = []
    failed_indices: list[int] = []
    remaining, append_result = iter_rows(rows), results.append
    while len(results) + len(failed_indices) < len(rows):
        try:
            if copy_results:
                for row in remaining:
                    append_result(result if type(result := function(row)) in SCALAR_TYPES else clone_record(result))
            else:
                for row in remaining:
                    append_result(function(row))
        except Exception as error:
            failed_indices.append(len(results) + len(failed_indices))
            context.handle_record_error(error, to_rows(rows[failed_indices[-1] : failed_indices[-1] + 1])[0])
    return results, np.delete(np.arange(len(rows)), failed_indices) if failed_indices else None


def evaluate_query(
    query: Callable[[pl.DataFrame], pl.DataFrame],
    frame: pl.DataFrame,
    context: OperatorContext,
    expressions: Sequence[pl.Expr] = (),
) -> tuple[pl.DataFrame, KeptIndices]:
    """Run a row-wise `query`, which evaluates `expressions`. If it raises, bisect `frame` to find the failing rows."""
    record_seen_fields(frame, context)
    try:
        return query(frame), None
    except Exception:
        typed_frame = assign_null_column_types(add_absent_fields(frame, expressions, context), expressions)
        if typed_frame.schema != frame.schema:
            result, kept_indices = _evaluate_or_bisect(query, typed_frame, context)
            return erase_null_column_types(result), kept_indices
    return _evaluate_or_bisect(query, frame, context)


def _evaluate_or_bisect(
    query: Callable[[pl.DataFrame], pl.DataFrame], frame: pl.DataFrame, context: OperatorContext
) -> tuple[pl.DataFrame, KeptIndices]:
    try:
        return query(frame), None
    except Exception:
        try:
            results = [query(frame.clear())]
        except pl.exceptions.PolarsError as error:
            raise DataError(f"Step {context.step!r}: {extract_polars_message(error)}") from None
    failed_indices: list[int] = []

    def bisect_failures(start: int, stop: int) -> Iterator[pl.DataFrame]:
        try:
            yield query(frame[start:stop])
        except Exception as error:
            if stop - start > 1:
                yield from bisect_failures(start, (start + stop) // 2)
                yield from bisect_failures((start + stop) // 2, stop)
            else:
                failed_indices.append(start)
                has_query_plan = isinstance(error, pl.exceptions.PolarsError) or type(error) is DataError
                cause = DataError(extract_polars_message(error)) if has_query_plan else error
                context.handle_record_error(cause, to_rows(frame[start:stop])[0])

    results += bisect_failures(0, len(frame))
    return concat_frames(results), np.delete(np.arange(len(frame)), failed_indices)


def iter_frame_batches(
    batch: Batch, context: OperatorContext, convert: Callable[[Any], pl.DataFrame] = to_frame
) -> Iterator[tuple[Batch, pl.DataFrame]]:
    """Yield consecutive parts of `batch`, each with its records as a frame. Usually there is one part.

    Records that have no common schema are split, so that the result does not depend on where a batch ends. A record
    that cannot be converted by itself is handled as a failure, and its part is empty.
    """
    try:
        frame = convert(batch.records)
    except ConversionError as error:
        if len(batch) == 1:
            context.handle_record_error(error, batch.records[0])
    else:
        yield batch, frame
        return
    if len(batch) == 1:
        yield batch.drop_records(), pl.DataFrame()
    else:
        yield from iter_frame_batches(batch.slice_rows(0, len(batch) // 2), context, convert)
        yield from iter_frame_batches(batch.slice_rows(len(batch) // 2, len(batch)), context, convert)


def extract_polars_message(error: Exception) -> str:
    """Return the cause in a Polars error, without the query plan and hints after it."""
    return str(error).split("\n\n")[0]


def call_hook(function: object, name: str, context: OperatorContext) -> None:
    """Call the `open` or `close` method of a user's function, if it has one."""
    owner = getattr(function, "__self__", function)
    if not isinstance(owner, type | ModuleType) and callable(hook := getattr(owner, name, None)):
        try:
            hook()
        except Exception as error:
            raise UserCodeError(f"Step {context.step!r} failed in {name}()\n{format_user_traceback(error)}") from None


@contextmanager
def translate_connector_errors(context: OperatorContext) -> Iterator[None]:
    """Add the step name to a connector's exceptions, and classify them as transient (`Outage`) or permanent."""
    try:
        yield
    except TidegateError:
        raise
    except ModuleNotFoundError as error:
        raise build_missing_module_error(error.name) from None
    except (Outage, OSError) as error:
        raise Outage(f"Step {context.step!r}: {error}") from None
    except Exception as error:
        raise UserCodeError(f"Step {context.step!r} failed\n{format_user_traceback(error)}") from None
