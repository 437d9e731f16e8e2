"""Calls to the Python scalar functions that `job.sql(functions=...)` provides."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, get_args, get_type_hints

import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.types import MAX_PRECISION, is_untyped, normalize_type
from tidegate.planner.sql.values import Function, Value
from tidegate.runtime.compiled.scalar_function import ScalarFunction
from tidegate.runtime.errors import PlanError
from tidegate.runtime.scalar_calls import EVERY_ROW, call_on_columns
from tidegate.runtime.values.declared import resolve_dtype
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.to_python import series_to_list

_DECIMAL = pl.Decimal(MAX_PRECISION, 18)


def call_user_function(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Value],
    cast_type: pl.DataType | None,
    *,
    allows_compilation: bool,
) -> Value:
    """`cast_type` is the type of a CAST around the call. It is the result type if no other can be found."""
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise SqlError(f"The arguments do not fit the function {name.lower()}: {error}.") from None
    if not (dtype := _get_annotated_type(name, function) or _probe_result_type(function, arguments) or cast_type):
        raise SqlError(f"The result type of {name.lower()} is unknown. Annotate it, as in `-> str`, or CAST the call.")

    def build_expression(*operands: Value) -> pl.Expr:
        call = ScalarFunction(function, dtype, allows_compilation)
        return call_on_columns(call, [operand.expression for operand in operands], dtype, EVERY_ROW)

    return Function(name, build_expression, result_type=dtype, can_raise=True, is_foldable=False)(*arguments)


def _get_annotated_type(name: str, function: Callable[..., Any]) -> pl.DataType | None:
    try:
        annotation = get_type_hints(function if inspect.isroutine(function) else type(function).__call__)["return"]
        return _DECIMAL if Decimal in (annotation, *get_args(annotation)) else resolve_dtype(name, annotation)
    except KeyError, NameError, TypeError, PlanError:
        return None


def _probe_result_type(function: Callable[..., Any], arguments: Sequence[Value]) -> pl.DataType | None:
    """Call an unannotated function once, on sample values of its arguments' types."""
    try:
        samples = [value.constant if value.is_constant else _build_sample(value.dtype) for value in arguments]
        dtype = normalize_type(to_series("result", [function(*samples)]).dtype)
    except Exception:
        return None
    return None if is_untyped(dtype) else _DECIMAL if dtype.is_decimal() else dtype


def _build_sample(dtype: Any) -> Any:
    match dtype:
        case pl.List():
            return [_build_sample(dtype.inner)]
        case pl.Struct():
            return {field.name: _build_sample(field.dtype) for field in dtype.fields}
    samples: dict[Any, Any] = {
        pl.Datetime: datetime(2000, 1, 1),
        pl.Date: date(2000, 1, 1),
        pl.Duration: timedelta(1),
        pl.String: "1",
    }
    return series_to_list(pl.Series([samples.get(type(dtype), 1)]).cast(dtype))[0]
