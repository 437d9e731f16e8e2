"""A fold defines the accumulator of a window or rolling aggregate, and how each input updates it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, Literal

import msgspec

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.fields import Field, column_to_list, read_fields
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.rows import Row
from tidegate.runtime.values.numbers import add_exactly, normalize_addends, replace_nans
from tidegate.runtime.values.records import record_to_dict
from tidegate.runtime.windows.accumulators import CompositeAccumulator

type FieldSetter = Callable[[Any, Any], Any]
type BindFunction = Callable[[Any], Any]


class Fold:
    """The base fold, whose accumulator is the list of records. `repr` identifies the accumulator layout."""

    inputs_are_records = True
    is_pure = False  # If True, no user code can mutate an input, so windows may share one input object.
    is_incremental = False

    def __repr__(self) -> str:
        return "records"

    def open(self, bind: BindFunction) -> None:
        """Bind the user functions with `bind`. Called on the operator's own copy of the fold."""

    def extract_inputs(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Any]]:
        """Return `batch` without the records whose extraction failed, and one input per remaining record."""
        return batch, batch.to_rows()

    def create_from_input(self, fold_input: Any) -> Any:
        return [fold_input]

    def add_input(self, accumulator: Any, fold_input: Any) -> Any:
        accumulator.append(fold_input)
        return accumulator

    def merge_accumulators(self, accumulator: Any, other: Any) -> Any:
        if len(accumulator) < len(other):  # Order is undefined. Extending the longer list avoids quadratic merge cost.
            accumulator, other = other, accumulator
        accumulator += other
        return accumulator

    def get_result(self, accumulator: Any) -> Any:
        return accumulator

    def create_empty(self) -> Any:
        """Return the accumulator for zero records, or `...` if the fold has no result for zero records."""
        return []


class TwoInputFold(Fold):
    """Accumulates the records of two inputs as (input index, record) pairs."""

    inputs_are_records = False

    def __init__(self, is_tagged: bool) -> None:
        self._is_tagged = (
            is_tagged  # The records are already (input index, record) pairs, as a batch may mix both inputs.
        )

    def __repr__(self) -> str:
        return "records of two inputs"

    def extract_inputs(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Any]]:
        if self._is_tagged:
            return replace(batch, records=[record for _, record in batch.to_rows()]), batch.to_rows()
        return batch, [(batch.input_index, record) for record in batch.to_rows()]

    def get_result(self, accumulator: Any) -> tuple[list[Any], list[Any]]:
        return [record for input_index, record in accumulator if not input_index], [
            record for input_index, record in accumulator if input_index
        ]


class _IncrementalFold(Fold):
    is_incremental = True

    def create_empty(self) -> Any:
        return ...


class ReduceFold(_IncrementalFold):
    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function

    def __repr__(self) -> str:
        return "reduce"

    def open(self, bind: BindFunction) -> None:
        vars(self)["add_input"] = vars(self)["merge_accumulators"] = bind(self._function)  # Avoids one call per record.

    def create_from_input(self, fold_input: Any) -> Any:
        return fold_input


class InitialValueFold(_IncrementalFold):
    def __init__(self, initial: Any, function: Callable[[Any, Any], Any]) -> None:
        self._initial, self._function = initial, function

    def __repr__(self) -> str:
        return "fold"

    def open(self, bind: BindFunction) -> None:
        vars(self)["add_input"] = bind(self._function)
        self._is_initial_immutable = clone_record(self._initial) is self._initial

    def create_from_input(self, fold_input: Any) -> Any:
        return self.add_input(self._initial if self._is_initial_immutable else clone_record(self._initial), fold_input)

    def create_empty(self) -> Any:
        return clone_record(self._initial)


class UserAggregateFold(_IncrementalFold):
    def __init__(self, function: AggregateFunction[Any, Any, Any]) -> None:
        self._function = function

    def __repr__(self) -> str:
        return "aggregate function"

    def open(self, bind: BindFunction) -> None:
        self._function = function = bind(self._function)
        vars(self).update(
            merge_accumulators=function.merge, get_result=function.get_result, create_empty=function.create_accumulator
        )

    def create_from_input(self, fold_input: Any) -> Any:
        return self._function.add(fold_input, self.create_empty())

    def add_input(self, accumulator: Any, fold_input: Any) -> Any:
        return self._function.add(fold_input, accumulator)


class BuiltInAggregateFold(_IncrementalFold):
    inputs_are_records = False
    is_pure = True

    def __init__(self, accumulators: CompositeAccumulator) -> None:
        self.accumulators = accumulators

    def __repr__(self) -> str:
        return repr(self.accumulators)

    def open(self, bind: BindFunction) -> None:
        composite = self.accumulators
        vars(self).update(
            extract_inputs=composite.build_record_accumulators,
            add_input=composite.merge_accumulators,
            merge_accumulators=composite.merge_accumulators,
            get_result=composite.get_results,
            create_empty=composite.create_empty,
        )

    def create_from_input(self, fold_input: Any) -> Any:
        return self.add_input(self.create_empty(), fold_input)


class _FieldFold(_IncrementalFold):
    """Inputs are (field value, record) pairs. NaN is treated as null."""

    inputs_are_records = False
    is_pure = True

    def __init__(self, field: Field | None) -> None:
        self._field = field

    def extract_inputs(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Any]]:
        if self._field is None:
            values = batch.to_rows()
        else:
            batch, [column] = read_fields([self._field], batch, context)
            values = column_to_list(column)
        return batch, list(zip(self._normalize_values(replace_nans(values), context), batch.to_rows()))

    def _normalize_values(self, values: list[Any], context: OperatorContext) -> list[Any]:
        return values

    def create_from_input(self, fold_input: Any) -> Any:
        return fold_input

    def merge_accumulators(self, accumulator: Any, other: Any) -> Any:
        return self.add_input(accumulator, other)


type Extremum = Literal["min", "max"]


class FieldAggregateFold(_FieldFold):
    """Flink's `sum`, `min` and `max`: the first record, with one field replaced. Null values are skipped."""

    def __init__(self, operation: Literal["sum"] | Extremum, field: Field | None) -> None:
        super().__init__(field)
        self._operation = operation

    def __repr__(self) -> str:
        return f"{self._operation}({self._field or ''})"

    def open(self, bind: BindFunction) -> None:
        vars(self)["add_input"] = {"sum": _merge_sum, "min": _merge_min, "max": _merge_max}[self._operation]
        self._setters: dict[type, FieldSetter] = {}  # By record type.

    def _normalize_values(self, values: list[Any], context: OperatorContext) -> list[Any]:
        if self._operation != "sum":
            return values
        if invalid_types := set(map(type, values)) & {str, bytes, list, tuple}:
            raise DataError(f"Step {context.step!r}: {self!r} needs numbers, not {invalid_types.pop().__name__}.")
        return normalize_addends(values)

    def get_result(self, accumulator: Any) -> Any:
        if self._field is None:
            return accumulator[0]
        value, record = accumulator
        if (setter := self._setters.get(type(record))) is None:
            setter = self._setters[type(record)] = _build_field_setter(type(record), self._field.spec)
        return setter(record, value)


def _merge_sum(accumulator: Any, new: Any) -> Any:
    total, addend = accumulator[0], new[0]
    if type(total) is type(addend) is int:  # Avoids a call for the usual type.
        return total + addend, accumulator[1]
    return accumulator if addend is None else (addend if total is None else add_exactly(total, addend), accumulator[1])


def _merge_min(accumulator: Any, new: Any) -> Any:
    return (
        (new[0], accumulator[1])
        if new[0] is not None and (accumulator[0] is None or new[0] < accumulator[0])
        else accumulator
    )


def _merge_max(accumulator: Any, new: Any) -> Any:
    return (
        (new[0], accumulator[1])
        if new[0] is not None and (accumulator[0] is None or new[0] > accumulator[0])
        else accumulator
    )


class MinMaxByFold(_FieldFold):
    """Flink's `min_by` and `max_by`: the record with the minimum or maximum field value."""

    def __init__(self, operation: Extremum, field: Field, prefers_first: bool) -> None:
        super().__init__(field)
        self._operation, self._prefers_first = operation, prefers_first

    def __repr__(self) -> str:
        return f"{self._operation}_by({self._field}{'' if self._prefers_first else ', last'})"

    def add_input(self, accumulator: Any, fold_input: Any) -> Any:
        old, new = accumulator[0], fold_input[0]
        if old == new:
            return accumulator if self._prefers_first else fold_input
        if old is None or new is None:
            return accumulator if new is None else fold_input
        return fold_input if (new < old if self._operation == "min" else new > old) else accumulator

    def get_result(self, accumulator: Any) -> Any:
        record = accumulator[1]
        return record.__copy__() if isinstance(record, Row) else record


class TopNFold(_FieldFold):
    """The accumulator is [minimum qualifying value, candidates]. Candidates are sorted only when they exceed 2n + 8."""

    def __init__(self, n: int, field: Field) -> None:
        super().__init__(field)
        self._n = n

    def __repr__(self) -> str:
        return f"top({self._n}, {self._field})"

    def create_from_input(self, fold_input: Any) -> Any:
        return self.add_input([None, []], fold_input)

    def add_input(self, accumulator: Any, fold_input: Any) -> Any:
        if fold_input[0] is not None and (accumulator[0] is None or fold_input[0] >= accumulator[0]):
            accumulator[1].append(fold_input)
            if len(accumulator[1]) > 2 * self._n + 8:
                accumulator[1] = self._select_top(accumulator[1])
                accumulator[0] = accumulator[1][-1][0]
        return accumulator

    def merge_accumulators(self, accumulator: Any, other: Any) -> Any:
        return [None, self._select_top(accumulator[1] + other[1])]

    def get_result(self, accumulator: Any) -> list[Any]:
        return [clone_record(record) for _, record in self._select_top(accumulator[1])]

    def _select_top(self, candidates: list[Any]) -> list[Any]:
        """Return the top `n` inputs. Ties are ordered by the record's fields, independent of arrival order."""
        if len(set(map(itemgetter(0), candidates))) < len(candidates):
            candidates = sorted(candidates, key=lambda fold_input: _build_sort_key(fold_input[1]))
        return sorted(candidates, key=itemgetter(0), reverse=True)[: self._n]


def _build_sort_key(value: Any) -> tuple[Any, ...]:
    """Return a sort key that defines a total order over values of any type."""
    if isinstance(value, int | float):
        return (0, value) if value == value else (4,)
    if isinstance(value, str):
        return 1, value
    fields = record_to_dict(value)
    return (3, str(value)) if fields.get("value", fields) is value else (2, *map(_build_sort_key, fields.values()))


def _build_field_setter(record_type: type, field: Any) -> FieldSetter:
    """Return `replace_field` specialized for `field` and `record_type`. It is twice as fast for tuples and rows."""

    def replace_in_tuple(record: Any, value: Any) -> Any:
        values = [*record]
        values[field] = value
        return tuple(values)

    def replace_in_row(record: Any, value: Any) -> Any:
        setattr(record_copy := record.__copy__(), attribute, value)
        return record_copy

    if issubclass(record_type, Row):
        attribute: str = record_type._attributes.get(record_type._columns[field] if type(field) is int else field, "")
        if attribute:
            return replace_in_row
    return replace_in_tuple if record_type is tuple else lambda record, value: replace_field(record, field, value)


def replace_field(record: Any, field: Any, value: Any) -> Any:
    """Return a shallow copy of `record` with `value` at `field`, which is an index, a name or a dotted path.

    >>> replace_field(("a", 1), 1, 5), replace_field({"a": {"b": 1}}, "a.b", 5)
    (('a', 5), {'a': {'b': 5}})
    """
    if type(record) is tuple or type(record) is list:
        values = list(record)
        values[field] = value
        return type(record)(values)
    if isinstance(record, Row):
        if attribute := record._attributes.get(record._columns[field] if type(field) is int else field):
            record_copy = record.__copy__()
            setattr(record_copy, attribute, value)
            return record_copy
    elif isinstance(record, Mapping):
        if field in record:
            return {**record, field: value}
    elif isinstance(record, tuple) and "." not in str(field):
        named_tuple: Any = record
        return named_tuple._replace(**{named_tuple._fields[field] if type(field) is int else field: value})
    elif hasattr(record, field):
        if isinstance(record, msgspec.Struct):
            return msgspec.structs.replace(record, **{field: value})
        record_copy = copy.copy(record)
        object.__setattr__(record_copy, field, value)  # The class may be a frozen dataclass.
        return record_copy
    parent_name, dot, child_path = field.partition(".")
    if not dot:
        raise DataError(f"The field {field!r} of {truncate_repr(record)} cannot be replaced.")
    return replace_field(record, parent_name, replace_field(Field(parent_name).get_value(record), child_path, value))
