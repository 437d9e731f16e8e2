"""Validates the functions that users pass to stream methods."""

import inspect

import polars as pl

from tidegate.runtime.errors import PlanError


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def reject_async(method: str, function: object) -> None:
    if is_async(function) or inspect.isasyncgenfunction(function):
        raise PlanError(f"{method} cannot take an `async def` function. Await the result in a map before it.")


def validate_function(method: str, function: object) -> None:
    if not callable(function):
        hint = " For an expression, use select or with_columns." if isinstance(function, pl.Expr) else ""
        raise PlanError(f"{method} takes a function, not {function!r}.{hint}")
    reject_async(method, function)
