"""Lets an `AggregateFunction` stand beside built-in aggregates."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.windows.aggregates import AccumulatorField, Aggregate


class _Input(NamedTuple):
    record: Any


@dataclass
class _State:
    accumulator: Any


def _get_record(record: Any) -> list[Any]:
    """The list keeps a record that is None or NaN from being skipped."""
    return [record]


def _reject_columns(*_: Any) -> NoReturn:
    raise NotImplementedError("An AggregateFunction has no columnar form.")


class UserAggregate(Aggregate):
    """In a window, its accumulator field is a list with at most one `_State`."""

    def __init__(self, function: AggregateFunction[Any, Any, Any]) -> None:
        super().__init__(_get_record)
        self.function = function
        self.accumulator_fields = (
            AccumulatorField(_reject_columns, _reject_columns, list, _build_inputs, self._merge_states),
        )

    def __repr__(self) -> str:
        return f"{type(self.function).__name__}()"

    def list_options(self) -> list[Any]:
        return [type(self.function).__name__]

    def _merge_states(self, current: list[_State], new: list[_State] | _Input) -> list[_State]:
        function = self.function
        if isinstance(new, _Input):
            accumulator = current[0].accumulator if current else function.create_accumulator()
            return [_State(function.add(clone_record(new.record), accumulator))]
        if current and new:
            return [_State(function.merge(current[0].accumulator, copy.deepcopy(new[0].accumulator)))]
        return current or copy.deepcopy(new)

    def get_result(self, *field_values: Any) -> Any:
        [states] = field_values
        accumulator = states[0].accumulator if states else self.function.create_accumulator()
        return clone_record(self.function.get_result(accumulator))


def _build_inputs(values: list[Any], _: list[int]) -> list[Any]:
    return [_Input(record) for [record] in values]
