"""Static analysis of fields and Polars expressions."""

from collections.abc import Iterable
from typing import Any

import msgspec
import polars as pl

from tidegate.planner.logical import ColumnSet
from tidegate.planner.properties import StreamProperties
from tidegate.runtime.fields import Field, get_function_name

# The operations that have a result for all numbers, strings and booleans, by their names in Polars' serialized form.
_COMPARISONS = {"Eq", "EqValidity", "NotEq", "NotEqValidity", "Lt", "LtEq", "Gt", "GtEq"}
_TOTAL_OPERATORS = _COMPARISONS | {"And", "Or", "Xor", "Plus", "Minus", "Multiply", "TrueDivide"}
_TOTAL_PREDICATES = {"Not", "IsNull", "IsNotNull"}


def collect_columns(fields: Iterable[Field], other_columns: ColumnSet = frozenset()) -> ColumnSet:
    """Return the columns that `fields` may read, together with `other_columns`.

    >>> sorted(collect_columns([Field(pl.col("a") + pl.col("b"))], frozenset("c"))), collect_columns([Field(len)])
    (['a', 'b', 'c'], None)
    """
    for field in fields:
        if other_columns is None or (field_columns := field.get_required_columns()) is None:
            return None
        other_columns |= field_columns
    return other_columns


def format_field(field: Field) -> str:
    """Return `field` for display. Its `repr` is part of step names, and omits the body of an expression."""
    return str(field.spec) if field.columnar else get_function_name(field.spec)


def serialize_field(field: Field) -> str:
    """Return text that is equal for two columnar fields only if they compute the same values."""
    return field.spec.meta.serialize(format="json") if isinstance(field.spec, pl.Expr) else repr(field.spec)


def is_pure_and_total(field: Field, input_properties: StreamProperties) -> bool:
    """Return whether `field` is known to be deterministic, and to raise for no record.

    Only then can a rule change how often it is evaluated, or on which records, without changing errors or dead letters.

    >>> table = StreamProperties(pl.Schema({"n": pl.Int64, "text": pl.String}), is_tabular=True)
    >>> [is_pure_and_total(Field(spec), table) for spec in (pl.col("n") * 2 > 5, pl.col("text").cast(int), len)]
    [True, False, False]
    """
    if not input_properties.is_tabular or (schema := input_properties.schema) is None:
        return False
    if isinstance(field.spec, str):
        return _is_primitive_column(field.spec, schema)
    if not isinstance(field.spec, pl.Expr):
        return False
    try:
        tree = msgspec.json.decode(serialize_field(field))
    except pl.exceptions.PolarsError, msgspec.DecodeError:
        return False
    return _is_total_tree(tree, schema)


def _is_primitive_column(column: str, schema: pl.Schema) -> bool:
    if (data_type := schema.get(column)) is None:
        return False
    return data_type.is_integer() or data_type.is_float() or data_type in (pl.String, pl.Boolean)


def _is_total_tree(tree: Any, schema: pl.Schema) -> bool:
    """The serialized form can change between Polars versions. An unknown form only disables an optimization."""
    match tree:
        case {"Column": str(column)}:
            return _is_primitive_column(column, schema)
        case {"Literal": {"Dyn": _} | {"Scalar": {"String": _} | {"Boolean": _}}}:
            return True
        case {"Alias": [operand, _]}:
            return _is_total_tree(operand, schema)
        case {"BinaryExpr": {"left": left, "op": str(operator), "right": right}}:
            return operator in _TOTAL_OPERATORS and _is_total_tree(left, schema) and _is_total_tree(right, schema)
        case {"Function": {"input": [operand], "function": {"Boolean": str(predicate)}}}:
            return predicate in _TOTAL_PREDICATES and _is_total_tree(operand, schema)
    return False
