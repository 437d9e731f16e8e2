"""Functions of arrays, maps and rows. Array indices count from 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from tidegate.planner.sql.casts import cast_value, unify_values
from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.functions.registry import (
    ANY,
    ARRAY,
    BOOLEAN,
    COMMON,
    INTEGER,
    MAP,
    TEXT,
    define_expression,
    define_function,
)
from tidegate.planner.sql.types import find_common_type, format_type, is_unknown
from tidegate.planner.sql.values import Value
from tidegate.runtime.scalar_calls import call_python, raise_where

define_expression("ARRAY", pl.list, COMMON, is_variadic=True)
define_expression("ARRAY_DISTINCT", lambda array: array.list.unique(maintain_order=True), ARRAY)
define_expression("ARRAY_REVERSE", lambda array: array.list.reverse(), ARRAY)
define_expression("ARRAY_MIN", lambda array: array.list.min(), ARRAY)
define_expression("ARRAY_MAX", lambda array: array.list.max(), ARRAY)
define_expression("MAP_KEYS", lambda mapping: mapping.map.keys(), MAP)
define_expression("MAP_VALUES", lambda mapping: mapping.map.values(), MAP)
define_expression("MAP_ENTRIES", lambda mapping: mapping.map.entries(), MAP)


@define_function("ROW", ANY, is_variadic=True)
def _build_row(*fields: Value) -> pl.Expr:
    return pl.struct(field.expression.alias(f"EXPR${index}") for index, field in enumerate(fields))


@define_function("MAP", ANY, ANY, is_variadic=True)
def _build_map(*operands: Value) -> pl.Expr:
    if len(operands) % 2:
        raise SqlError("MAP takes a value after each key, as in MAP['a', 1, 'b', 2].")
    pairs = zip(unify_values(operands[::2]), unify_values(operands[1::2]))
    return pl.list(*(pl.struct(key=key.expression, value=value.expression) for key, value in pairs)).list.to_map()


@define_function("FIELD", ANY, TEXT)
def _get_field(row: Value, field: Value) -> pl.Expr:
    name = field.get_constant("The field name")
    if isinstance(row.dtype, pl.Struct):
        if name not in (schema := row.dtype.to_schema()):
            raise SqlError(f"{row.text} has no field {name!r}.{suggest_name(name, schema, 'fields')}")
    elif not is_unknown(row.dtype):
        raise SqlError(f"{row.text} is {format_type(row.dtype)}, which has no field {name!r}.")
    return row.expression.struct.field(name)


@define_function("ITEM", ANY, ANY)
def _get_item(container: Value, key: Value) -> pl.Expr:
    if isinstance(container.dtype, pl.Map):
        find_common_type([container.dtype.key, key.dtype])  # type: ignore[list-item]
        return container.expression.map.get(cast_value(key, container.dtype.key).expression)  # type: ignore[arg-type]
    if key.dtype == pl.String:  # A dict with text keys is stored as a row.
        return _get_field(container, key)
    if not is_unknown(container.dtype):
        ARRAY.coerce_value(container, "The value before [")
    if key.is_constant and isinstance(key.constant, int) and key.constant < 1:
        raise SqlError(f"Array indices start at 1, so {key.constant} is not valid.")
    index = INTEGER.coerce_value(key, "An array index").expression
    return pl.when(index > 0).then(container.expression.list.get(index - 1, null_on_oob=True))


@define_function("CARDINALITY", ANY, result_type=pl.Int32())
def _count_elements(container: Value) -> pl.Expr:
    if isinstance(container.dtype, pl.Map):
        return container.expression.map.len().cast(pl.Int32)
    if not is_unknown(container.dtype):
        ARRAY.coerce_value(container, "The argument of CARDINALITY")
    return container.expression.list.len().cast(pl.Int32)


def _unify_with_elements(array: Value, element: Value) -> tuple[pl.Expr, pl.Expr]:
    dtype = find_common_type([array.dtype.inner, element.dtype])  # type: ignore[attr-defined]
    return cast_value(array, pl.List(dtype)).expression, cast_value(element, dtype).expression


@define_function("ARRAY_CONTAINS", ARRAY, ANY, result_type=pl.Boolean())
def _test_membership(array: Value, element: Value) -> pl.Expr:
    elements, needle = _unify_with_elements(array, element)
    return elements.list.contains(needle)


def _add_element(is_append: bool, first: Value, second: Value) -> pl.Expr:
    elements, element = _unify_with_elements(*((first, second) if is_append else (second, first)))
    return pl.concat_list([elements, pl.list(element)] if is_append else [pl.list(element), elements])


define_function("ARRAY_APPEND", ARRAY, ANY)(partial(_add_element, True))
define_function("ARRAY_PREPEND", ARRAY, ANY)(lambda array, element: _add_element(False, element, array))


@define_function("ARRAY_CONCAT", ARRAY, is_variadic=True)
def _concatenate_arrays(*arrays: Value) -> pl.Expr:
    return pl.concat_list(array.expression for array in unify_values(arrays))


def _call_with_element(function: Callable[..., Any], array: Value, element: Value, dtype: Any = None) -> pl.Expr:
    """Call `function` for each array that is not NULL. Its default result type is that of the array."""
    dtype = dtype or pl.List(find_common_type([array.dtype.inner, element.dtype]))  # type: ignore[attr-defined]
    return call_python(function, _unify_with_elements(array, element), dtype, array.expression.is_not_null())


@define_function("ARRAY_POSITION", ARRAY, ANY)
def _find_element(array: Value, element: Value) -> pl.Expr:
    def find_position(items: list[Any], item: Any) -> int | None:
        return None if item is None else items.index(item) + 1 if item in items else 0

    return _call_with_element(find_position, array, element, pl.Int32())


@define_function("ARRAY_REMOVE", ARRAY, ANY)
def _remove_element(array: Value, element: Value) -> pl.Expr:
    return _call_with_element(lambda items, item: [each for each in items if each != item], array, element)


@define_function("ARRAY_SLICE", ARRAY, INTEGER, INTEGER, optional=1)
def _slice_array(array: Value, first: Value, last: Value | None = None) -> pl.Expr:
    """Both indices are inclusive. A negative one counts from the end."""
    size = array.expression.list.len().cast(pl.Int64)
    start, stop = (
        pl.when(index < 0).then(index + size + 1).otherwise(index).clip(1)
        for index in (first.expression, last.expression if last else size)
    )
    return array.expression.list.slice(start - 1, (stop - start + 1).clip(0))


def _combine_arrays(combine: Callable[[pl.Expr, pl.Expr], pl.Expr], *arrays: Value) -> pl.Expr:
    return combine(*(array.expression for array in unify_values(arrays)))


for _name, _combine in {
    "ARRAY_UNION": lambda left, right: pl.concat_list(left, right).list.unique(maintain_order=True),
    "ARRAY_INTERSECT": lambda left, right: left.list.set_intersection(right),
}.items():
    define_function(_name, ARRAY, ARRAY)(partial(_combine_arrays, _combine))


@define_function("ARRAY_EXCEPT", ARRAY, ARRAY)
def _subtract_array(*arrays: Value) -> pl.Expr:
    def remove_items(items: list[Any], others: list[Any]) -> list[Any]:
        """Each of `others` removes one occurrence."""
        return [item for item in items if item not in others or others.remove(item)]  # type: ignore[func-returns-value]

    left, right = unify_values(arrays)
    return call_python(remove_items, [left.expression, right.expression], left.dtype)


@define_function("ELEMENT", ARRAY, can_raise=True)
def _get_only_element(array: Value) -> pl.Expr:
    size, message = array.expression.list.len(), "ELEMENT takes an array of at most one element, not of {}."
    return raise_where(size > 1, size, message, array.expression.list.first())


@define_function("MAP_FROM_ARRAYS", ARRAY, ARRAY, can_raise=True)
def _zip_arrays(keys: Value, values: Value) -> pl.Expr:
    def list_entries(keys: list[Any], values: list[Any]) -> list[dict[str, Any]]:
        return [{"key": key, "value": value} for key, value in zip(keys, values, strict=True)]

    entry_type = pl.Struct({"key": keys.dtype.inner, "value": values.dtype.inner})  # type: ignore[attr-defined]
    return call_python(list_entries, [keys.expression, values.expression], pl.List(entry_type)).list.to_map()


@define_function("MAP_UNION", MAP, is_variadic=True)
def _merge_maps(*maps: Value) -> pl.Expr:
    return pl.concat_list(each.expression.map.entries() for each in unify_values(maps)).list.to_map()


@define_function("ARRAY_SORT", ARRAY, BOOLEAN, optional=1)
def _sort_array(array: Value, is_ascending: Value | None = None) -> pl.Expr:
    is_descending = is_ascending is not None and not is_ascending.get_constant("The sort order")
    return array.expression.list.sort(descending=is_descending, nulls_last=is_descending)


@define_function("ARRAY_JOIN", ARRAY, TEXT, TEXT, optional=1)
def _join_elements(array: Value, separator: Value, null_text: Value | None = None) -> pl.Expr:
    texts = cast_value(array, pl.List(pl.String)).expression
    if null_text is not None:
        texts = texts.list.eval(pl.element().fill_null(pl.lit(null_text.get_constant("The text for NULL"))))
    return texts.list.join(separator.expression)
