"""The table of built-in functions, and the parameter kinds with which they declare their signatures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.sql.casts import cast_value, unify_values
from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.types import TIMESTAMP, format_type, is_unknown, is_untyped
from tidegate.planner.sql.values import Function, Value

FUNCTIONS: dict[str, Callable[..., Value]] = {}


@dataclass(frozen=True)
class Parameter:
    description: str
    accepts: Callable[[pl.DataType], bool]
    default_type: pl.DataType | None = None  # For NULL and for a column of unknown type.
    converts_always: bool = False  # Every argument is cast to `default_type`.

    def coerce_value(self, value: Value, subject: str) -> Value:
        is_time_text = value.dtype == pl.String and self.default_type == TIMESTAMP  # As a CSV file's times are.
        if not (self.accepts(value.dtype) or (is_untyped(value.dtype) and self.default_type) or is_time_text):
            actual = "of a type that is unknown before the job runs" if is_unknown(value.dtype) else None
            raise SqlError(
                f"{subject} must be {self.description}, but {value.text} is {actual or format_type(value.dtype)}. "
                "CAST converts it."
            )
        needs_cast = self.converts_always or not self.accepts(value.dtype)
        return cast_value(value, self.default_type) if needs_cast and self.default_type else value


ANY = Parameter("any value", lambda _: True)
COMMON = Parameter("any value", lambda _: True)  # All such arguments of a call are cast to their common type.
BOOLEAN = Parameter("BOOLEAN", lambda dtype: dtype == pl.Boolean, pl.Boolean())
TEXT = Parameter("STRING", lambda dtype: dtype == pl.String, pl.String())
BYTES = Parameter("BYTES", lambda dtype: dtype == pl.Binary, pl.Binary())
INTEGER = Parameter("an integer", lambda dtype: dtype.is_integer(), pl.Int64(), converts_always=True)
NUMBER = Parameter("a number", lambda dtype: dtype.is_numeric() or is_unknown(dtype), pl.Int32())
DOUBLE = Parameter("a number", lambda dtype: dtype.is_numeric(), pl.Float64(), converts_always=True)
DATETIME = Parameter("a DATE or TIMESTAMP", lambda dtype: dtype in (pl.Date, pl.Datetime), TIMESTAMP)
TEMPORAL = Parameter("a DATE, TIME or TIMESTAMP", lambda dtype: dtype in (pl.Date, pl.Datetime, pl.Time), TIMESTAMP)
ARRAY = Parameter("an ARRAY", lambda dtype: isinstance(dtype, pl.List))
MAP = Parameter("a MAP", lambda dtype: isinstance(dtype, pl.Map))


def define_function[F: Callable[..., pl.Expr]](
    names: str, *parameters: Parameter, optional: int = 0, is_variadic: bool = False, **options: Any
) -> Callable[[F], F]:
    """Register a function of `Value`s under each of the comma-separated `names`.

    The last `optional` parameters may be omitted, and the last one may repeat if `is_variadic`.
    """

    def register_function(build_expression: F) -> F:
        name, *_ = aliases = names.split(", ")
        coerce_operands = partial(coerce_arguments, name, parameters, len(parameters) - optional, is_variadic)
        FUNCTIONS.update(dict.fromkeys(aliases, Function(name, build_expression, coerce_operands, **options)))
        return build_expression

    return register_function


def define_macro[F: Callable[..., Value]](
    name: str, *parameters: Parameter, optional: int = 0, is_variadic: bool = False
) -> Callable[[F], F]:
    """Register a function that expands to calls of other functions, which several calls can then share."""

    def register_macro(expand_call: F) -> F:
        coerce_operands = partial(coerce_arguments, name, parameters, len(parameters) - optional, is_variadic)
        FUNCTIONS[name] = lambda *arguments: expand_call(*coerce_operands(arguments))
        return expand_call

    return register_macro


def define_expression(names: str, build: Callable[..., pl.Expr], *parameters: Parameter, **options: Any) -> None:
    """Register a function that needs only the Polars expressions of its arguments."""
    define_function(names, *parameters, **options)(lambda *values: build(*(value.expression for value in values)))


def coerce_arguments(
    name: str, parameters: Sequence[Parameter], min_count: int, is_variadic: bool, arguments: Sequence[Value]
) -> list[Value]:
    if len(arguments) < min_count or (len(arguments) > len(parameters) and not is_variadic):
        expected = f"{min_count} to {len(parameters)}" if min_count < len(parameters) else str(min_count)
        expected = f"at least {min_count}" if is_variadic else expected
        raise SqlError(f"The number of arguments of {name} must be {expected}, not {len(arguments)}.")
    pairs = [(parameters[min(index, len(parameters) - 1)], value) for index, value in enumerate(arguments)]
    unified = iter(unify_values([value for parameter, value in pairs if parameter is COMMON]))
    return [
        next(unified) if parameter is COMMON else parameter.coerce_value(value, f"Argument {number} of {name}")
        for number, (parameter, value) in enumerate(pairs, 1)
    ]


def call_function(name: str, *arguments: Value) -> Value:
    return FUNCTIONS[name](*arguments)
