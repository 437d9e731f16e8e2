"""Finds the subexpressions to compute once, as columns.

Polars evaluates each occurrence of a subexpression, and many functions repeat their operands.
"""

from collections.abc import Collection, Iterable, Iterator

import polars as pl

from tidegate.planner.sql.values import Value, build_column

# These evaluate only their first operand on every row.
_CONDITIONAL_OPERATORS = "AND", "OR", "CASE", "COALESCE"


def find_shared_values(values: Iterable[Value]) -> dict[str, Value]:
    """Return by column name the innermost expensive calls that are an operand of another call in `values`."""
    operands = {_get_column_name(operand): operand for value in values for operand in _iter_expensive_operands(value)}
    return {name: operand for name, operand in operands.items() if not any(_iter_expensive_operands(operand))}


def read_shared_columns(value: Value, names: Collection[str]) -> Value:
    """Return `value` with a column in place of each call that is computed in one of the columns `names`."""
    if value.function is None or not names:
        return value
    operands = tuple(read_shared_columns(operand, names) for operand in value.operands)
    value = value if operands == value.operands else value.function(*operands)
    return build_column(name, value.dtype) if (name := _get_column_name(value)) in names else value


def _get_column_name(value: Value) -> str:
    return f"value of {value.text}"


def _iter_expensive_operands(value: Value, *, may_be_skipped: bool = False) -> Iterator[Value]:
    """Omit an operand that can raise on a row for which SQL skips it."""
    for index, operand in enumerate(value.operands):
        is_conditional = may_be_skipped or (index > 0 and value.operator in _CONDITIONAL_OPERATORS)
        if _is_expensive(operand) and not (operand.can_raise and is_conditional):
            yield operand
        yield from _iter_expensive_operands(operand, may_be_skipped=is_conditional)


def _is_expensive(value: Value) -> bool:
    """Return whether `value` calls a user's function, or builds text, a DECIMAL or an array."""
    if value.function is None or not value.columns or value.is_volatile or value.operator == "FIELD":
        return False
    return not value.function.is_foldable or value.dtype in (pl.String, pl.Decimal, pl.List)
