"""Kernel code: what compiled functions call in place of the runtime's states, contexts and helpers.

A state variable is `...` while its key has no value.
"""

from collections.abc import Mapping
from typing import Any

from tidegate.compiler.frontend.intrinsics import (
    call_at_compile_time,
    copy_value,
    force_attribute,
    has_type,
    is_generator,
    reject_code,
    require_type,
)
from tidegate.compiler.frontend.kernel_tracer import (
    call_for_iteration,
    emit_value,
    read_input,
    read_state,
    write_state,
)
from tidegate.compiler.frontend.values import LibraryObject
from tidegate.runtime.column_names import find_column
from tidegate.runtime.fields import Field
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process import states
from tidegate.runtime.process.functions import SideOutput
from tidegate.runtime.rows import Row
from tidegate.runtime.values.numbers import add_exactly
from tidegate.runtime.windows import folds
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.filtered_field import FilteredField


def iter_results(function: Any, *arguments: Any, allows_tuple: bool = False) -> Any:
    """Call a function that yields its results, or returns a list of them or None."""
    results = call_for_iteration(function, *arguments)
    is_tuple = has_type(results, tuple) and type(results) is tuple and (allows_tuple or not results)
    if not (is_generator(results) or is_tuple or has_type(results, list | LibraryObject)):
        reject_code("the function must yield its results, or return a list of them")
    return results


class KernelContext(LibraryObject):
    """The part of the interface that the contexts of process functions and window functions share."""

    _output_tags: frozenset[str]

    def emit_result(self, output_tag: str, record: Any) -> None:
        emit_value(output_tag, record)

    def output(self, side: SideOutput[Any], record: Any) -> None:
        if side.output_tag in self._output_tags:
            self.emit_result(side.output_tag, record)
        elif side.late_output_tag in self._output_tags:
            self.emit_result(side.late_output_tag, record)

    @property
    def current_watermark(self) -> Any:
        return read_input("watermark")

    @property
    def current_processing_time(self) -> Any:
        return reject_code("processing time is not supported")


def _read_value(state: states.ValueState[Any]) -> Any:
    value = read_state(state._name)
    return copy_value(state._default) if value is ... else value


def _update_value(state: states.ValueState[Any], value: Any) -> None:
    write_state(state._name, ... if value is None else value)


def _get_list(state: states.ListState[Any]) -> Any:
    return () if (items := read_state(state._name)) is ... else items


def _add_to_list(state: states.ListState[Any], item: Any) -> None:
    if (items := read_state(state._name)) is ...:
        write_state(state._name, [item])
    else:
        items.append(item)


def _get_reduction(state: states.ReducingState[Any]) -> Any:
    return None if (value := read_state(state._name)) is ... else value


def _add_to_reduction(state: states.ReducingState[Any], value: Any) -> None:
    old = read_state(state._name)
    write_state(state._name, copy_value(value) if old is ... else state._function(old, value))


def _get_aggregate(state: states.AggregatingState[Any, Any]) -> Any:
    return None if (accumulator := read_state(state._name)) is ... else state._function.get_result(accumulator)


def _add_to_aggregate(state: states.AggregatingState[Any, Any], value: Any) -> None:
    old, function = read_state(state._name), state._function
    write_state(state._name, function.add(value, function.create_accumulator() if old is ... else old))


def _get_column(row: Row, column: str, default: Any = None) -> Any:
    """`Row.get` would catch the AttributeError for an absent column, and a kernel cannot."""
    if find_column(column, row._attributes) is None and not call_at_compile_time(hasattr, type(row), column):
        return default
    return default if (value := getattr(row, row._attributes.get(column, column))) is None else value


def read_field(field: Field, record: Any) -> Any:
    if isinstance(field, FilteredField):
        if not read_field(field._condition, record):
            return None
        return True if field._field is None else read_field(field._field, record)
    if has_type(field.spec, str):
        return _read_path(record, field.spec)
    return record[field.spec] if has_type(field.spec, int) else field.spec(record)  # type: ignore[operator]


def _is_nested_path(record: Any, path: Any) -> bool:
    """Return whether `path` has several parts. A field's own name can also contain a dot."""
    return "." in path and not (path in record if has_type(record, Mapping | Row) else hasattr(record, path))


def _read_path(record: Any, path: Any) -> Any:
    if not _is_nested_path(record, path):
        return record[path] if has_type(record, Mapping | Row) else getattr(record, path)
    first, rest = call_at_compile_time(_split_path, path)
    parent = _read_path(record, first)
    return None if parent is None else _read_path(parent, rest)


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(path.split(".", 1))


def add_to_accumulator(fold: folds.Fold, accumulator: Any, record: Any) -> Any:
    """Return the accumulator of `fold` after `record`. It is `...` before the first record."""
    return add_fold_input(fold, accumulator, extract_fold_input(fold, record))


def add_fold_input(fold: folds.Fold, accumulator: Any, fold_input: Any) -> Any:
    return fold.create_from_input(fold_input) if accumulator is ... else fold.add_input(accumulator, fold_input)


def extract_fold_input(fold: folds.Fold, record: Any) -> Any:
    """`Fold.extract_inputs` for one record."""
    if isinstance(fold, folds.BuiltInAggregateFold):
        return _build_record_accumulator(fold.accumulators, record)
    if not isinstance(fold, folds.FieldAggregateFold | folds.MinMaxByFold):
        return record
    value = record if fold._field is None else read_field(fold._field, record)
    if isinstance(fold, folds.FieldAggregateFold) and fold._operation == "sum":
        value = require_type("sum", value, int, float, type(None))
    return _replace_nan(value), record


def _build_record_accumulator(composite: CompositeAccumulator, record: Any) -> Any:
    if composite.incomplete_names:
        reject_code("an aggregate was added after the checkpoint")
    values: list[Any] = []
    for aggregate in composite.aggregates.values():
        value = _replace_nan(read_field(aggregate.field, record)) if aggregate.field else True
        if aggregate.requires_numeric_input:
            value = require_type("a numeric aggregate", value, int, float, bool, type(None))
            value = int(value) if type(value) is bool else value
        values += [field.build_values([value], [])[0] for field in aggregate.accumulator_fields]
    return tuple(values)


def _merge_aggregates(composite: CompositeAccumulator, accumulator: Any, new: Any) -> Any:
    return tuple([merge(accumulator[index], new[index]) for index, merge in enumerate(composite._merge_functions)])


def _replace_nan(value: Any) -> Any:
    return None if type(value) is float and value != value else value


def _get_field_aggregate(fold: folds.FieldAggregateFold, accumulator: Any) -> Any:
    value, record = accumulator
    if fold._field is None:
        return value
    field: Any = fold._field.spec
    if has_type(field, str) and _is_nested_path(record, field):
        reject_code("sum, min and max of a nested field are not supported")
    if isinstance(record, tuple):
        if type(record) is not tuple:
            return record._replace(**{record._fields[field] if type(field) is int else field: value})  # type: ignore[attr-defined]
        return tuple(_get_field_aggregate(fold, (value, list(record))))
    result = copy_value(record)
    if isinstance(result, Row):
        result[result._columns[field] if type(field) is int else field] = value
    elif isinstance(result, list | dict):
        result[field] = value
    else:
        force_attribute(result, field, value)
    return result


OVERRIDES: dict[Any, Any] = {
    clone_record: copy_value,
    Row.get: _get_column,
    add_exactly: lambda left, right: left + right,
    find_column: lambda name, columns: call_at_compile_time(find_column, name, columns),
    states.State.clear: lambda state: write_state(state._name, ...),
    states.ValueState.value: _read_value,
    states.ValueState.update: _update_value,
    states.ReducingState.get: _get_reduction,
    states.ReducingState.add: _add_to_reduction,
    states.AggregatingState.get: _get_aggregate,
    states.AggregatingState.add: _add_to_aggregate,
    states.ListState.add: _add_to_list,
    states.ListState.__iter__: lambda state: iter(_get_list(state)),
    states.ListState.__len__: lambda state: len(_get_list(state)),
    CompositeAccumulator.merge_accumulators: _merge_aggregates,
    folds.FieldAggregateFold.get_result: _get_field_aggregate,
    folds.MinMaxByFold.get_result: lambda fold, accumulator: accumulator[1],
}
