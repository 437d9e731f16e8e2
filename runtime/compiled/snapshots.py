"""Converts the columns of compiled state to the entries of a `KeyedState`.

A snapshot stores the columns, and unpickling it does the conversion. So every reader sees the interpreted operator's
layout, and taking a snapshot creates no object for each key. Checkpoints refer to `expand_entries` by name, and the
form of its arguments is a stored format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.compiler.columns import PackedValues
from tidegate.compiler.serialization import decode_values, encode_values
from tidegate.runtime.process import sorted_list
from tidegate.runtime.process.functions import TIMERS_KEY
from tidegate.runtime.process.timers import EVENT
from tidegate.runtime.windows.panes import PANES_BY_START, START

type Entries = tuple[list[Any], list[Any]]  # The keys, and the state of each. None means that it has no state.


@dataclass(frozen=True)
class ColumnarEntries:
    layout: str  # A key of `_BUILDERS`.
    columns: Mapping[str, PackedValues]  # Arguments of the builder, which receives them as lists.
    constants: Mapping[str, Any]  # Its other arguments.

    def build_entries(self) -> Entries:
        lists = {name: values.to_list() for name, values in self.columns.items()}
        return _BUILDERS[self.layout](**lists, **self.constants)

    def __reduce__(self) -> tuple[Any, ...]:
        encoded = {name: encode_values(values) for name, values in self.columns.items()}
        return expand_entries, (self.layout, encoded, self.constants)


def expand_entries(layout: str, encoded: Mapping[str, Any], constants: Mapping[str, Any]) -> Entries:
    return _BUILDERS[layout](**{name: decode_values(item) for name, item in encoded.items()}, **constants)


def _build_rolling_states(keys: list[Any], accumulators: list[Any]) -> Entries:
    return keys, [None if accumulator is ... else [accumulator] for accumulator in accumulators]


def _build_process_states(
    keys: list[Any], values: list[Any], names: list[str], timers: list[tuple[int, int]] | None = None
) -> Entries:
    """`values` has a tuple for each key. A timer is the index of its key, and its time."""
    key_states = [{name: value for name, value in zip(names, row) if value is not ...} for row in values]
    for index, time in timers or ():
        key_states[index].setdefault(TIMERS_KEY, set()).add((EVENT, time))
    return keys, [key_state or None for key_state in key_states]


def _build_count_states(keys: list[Any], accumulators: list[Any], counts: list[Any], tag: Any, name: str) -> Entries:
    panes = ([*tag, accumulator, 0, None, {name: count}] for accumulator, count in zip(accumulators, counts))
    return keys, [None if count is ... else {tag: pane} for pane, count in zip(panes, counts)]


def _build_sliding_count_states(keys: list[Any], windows: list[Any], tag: Any, name: str) -> Entries:
    """A window is its padded elements, their number without the padding, the trigger's count and the firing count."""

    def build_pane(elements: tuple[Any, ...], length: int, count: int, firing_count: int) -> list[Any]:
        return [*tag, list(elements[-length:]), firing_count, None, {name: count} if count else {}]

    return keys, [None if window is ... else {tag: build_pane(*window)} for window in windows]


def _build_pane_states(keys: list[Any], starts: list[int], ends: list[int], accumulators: list[Any]) -> Entries:
    """The arguments have an item for each pane, and include all panes of their keys."""
    state_by_key: dict[Any, Any] = {}
    for key, start, end, accumulator in zip(keys, starts, ends, accumulators):
        if accumulator is not ...:
            state_by_key.setdefault(key, {})[start, end] = [start, end, accumulator, 0, end - 1, None]
    return list(state_by_key), list(state_by_key.values())


def _build_session_states(keys: list[Any], starts: list[int], ends: list[int], accumulators: list[Any]) -> Entries:
    keys, pane_states = _build_pane_states(keys, starts, ends, accumulators)
    key_states = [{pane[START]: pane for pane in pane_state.values()} for pane_state in pane_states]
    for key_state in key_states:
        runs: sorted_list.SortedList = []
        for pane in key_state.values():
            sorted_list.insert_item(runs, pane)
        key_state[PANES_BY_START] = runs
    return keys, key_states


_BUILDERS: dict[str, Callable[..., Entries]] = {
    "rolling": _build_rolling_states,
    "process": _build_process_states,
    "count window": _build_count_states,
    "sliding count window": _build_sliding_count_states,
    "panes": _build_pane_states,
    "sessions": _build_session_states,
}
