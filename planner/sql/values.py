"""A value is a scalar SQL expression whose names and types are resolved, together with its Polars expression."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tidegate.planner.sql.errors import SqlError
from tidegate.planner.sql.types import UNKNOWN, format_type, is_unknown
from tidegate.runtime.errors import DataError
from tidegate.runtime.udf_calls import extract_polars_message
from tidegate.runtime.values.to_python import series_to_list

# Some functions repeat their operands, so nesting them grows the Polars expression exponentially.
MAX_COLUMN_REFERENCES = 20_000
_NOT_CONSTANT: Any = object()


@dataclass(frozen=True, eq=False)
class Value:
    expression: pl.Expr
    dtype: pl.DataType
    text: str  # Canonical: independent of the query's formatting and table aliases, and equal only for equal values.
    columns: Mapping[str, pl.DataType] = field(default_factory=dict)  # The input columns that it reads.
    function: Function | None = None
    operands: tuple[Value, ...] = ()
    constant: Any = _NOT_CONSTANT
    can_raise: bool = False
    is_volatile: bool = False  # It can differ between two evaluations on one row.

    def __repr__(self) -> str:
        return self.text

    @property
    def is_constant(self) -> bool:
        return self.constant is not _NOT_CONSTANT

    @property
    def column(self) -> str | None:
        """The column's name, if the value is a plain reference to one."""
        return None if self.function else next(iter(self.columns), None)

    @property
    def operator(self) -> str | None:
        return self.function.name if self.function else None

    def get_constant(self, description: str) -> Any:
        if not self.is_constant or self.constant is None:
            raise SqlError(f"{description} must be a literal or a parameter that is not NULL, but is {self.text}.")
        return self.constant


@dataclass(frozen=True)
class Function:
    """A scalar function or operator. Its result type is the one that Polars infers, unless `result_type` is set."""

    name: str
    build_expression: Callable[..., pl.Expr]
    coerce_operands: Callable[[Sequence[Value]], Sequence[Value]] = tuple  # Raises `SqlError` on a type mismatch.
    result_type: pl.DataType | None = None
    can_raise: Callable[..., bool] | bool = False  # For some row, given the operands.
    is_volatile: bool = False
    is_foldable: bool = True  # A call on constants is evaluated before the job runs, unless it is volatile.

    def __call__(self, *arguments: Value) -> Value:
        operands = tuple(self.coerce_operands(arguments))
        columns = {name: dtype for operand in operands for name, dtype in operand.columns.items()}
        try:
            expression = self.build_expression(*operands)
            if len(expression.meta.root_names()) > MAX_COLUMN_REFERENCES:
                raise SqlError("This expression is too complex. Compute a part of it in a subquery.")
            if self.is_foldable and not self.is_volatile and all(operand.is_constant for operand in operands):
                return _fold_constant(expression)
            has_unknown_operand = any(is_unknown(operand.dtype) for operand in operands)
            dtype = self.result_type or (UNKNOWN if has_unknown_operand else _infer_type(expression, operands))
        except (pl.exceptions.PolarsError, DataError) as error:
            raise SqlError(f"{self.name} failed: {extract_polars_message(error)}") from None
        can_raise = self.can_raise(*operands) if callable(self.can_raise) else self.can_raise
        return Value(
            expression,
            dtype,
            f"{self.name}({', '.join(operand.text for operand in operands)})",
            columns,
            self,
            operands,
            can_raise=can_raise or any(operand.can_raise for operand in operands),
            is_volatile=self.is_volatile or any(operand.is_volatile for operand in operands),
        )


def _infer_type(expression: pl.Expr, operands: Sequence[Value]) -> pl.DataType:
    schema = {
        name: pl.Null() if is_unknown(dtype) else dtype
        for operand in operands
        for name, dtype in operand.columns.items()
    }
    return pl.LazyFrame(schema=schema).select(expression).collect_schema().dtypes()[0]


def _fold_constant(expression: pl.Expr) -> Value:
    return from_series(pl.select(expression).to_series())


def from_series(series: pl.Series) -> Value:
    """Return the constant that is the only element of `series`."""
    (constant,) = series_to_list(series)
    is_plain = series.dtype in (pl.String, pl.Int32, pl.Boolean) and constant is not None
    text = repr(constant) if is_plain else f"{format_type(series.dtype)} {constant}"
    has_literal_form = not series.dtype.is_nested() and getattr(series.dtype, "time_unit", None) != "ns"
    expression = pl.lit(constant, series.dtype) if has_literal_form else pl.lit(series.alias("")).first()
    return Value(expression, series.dtype, text, constant=constant)


def build_constant(constant: Any, dtype: Any = None) -> Value:
    return from_series(pl.Series([constant], dtype=dtype))


def build_column(name: str, dtype: pl.DataType) -> Value:
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))  # `pl.col` would expand it.
    if is_pattern:
        raise SqlError(f"A column cannot be named {name!r}. Rename it.")
    return Value(pl.col(name), dtype, name if name.isidentifier() else f"`{name}`", {name: dtype})


def substitute_columns(value: Value, replacements: Mapping[str, Value]) -> Value:
    if value.function and value.columns:
        return value.function(*(substitute_columns(operand, replacements) for operand in value.operands))
    return replacements.get(value.column, value) if value.column is not None else value


def iter_conjuncts(condition: Value) -> Iterator[Value]:
    if condition.operator == "AND":
        for operand in condition.operands:
            yield from iter_conjuncts(operand)
    elif condition.constant is not True:
        yield condition
