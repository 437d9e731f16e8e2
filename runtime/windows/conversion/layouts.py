"""Reads and writes the two layouts of a window's state: panes by key, and frames of partial aggregates."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, NamedTuple

import polars as pl

from tidegate.runtime.batch import to_int_array
from tidegate.runtime.process import sorted_list
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.keys import build_key_frame, key_frame_to_list
from tidegate.runtime.windows.accumulators import Accumulator, CompositeAccumulator
from tidegate.runtime.windows.assigners import Sliding
from tidegate.runtime.windows.columnar.sorted_runs import list_key_columns
from tidegate.runtime.windows.panes import CONTENTS, EMPTY, END, FIRING_COUNT, PANES_BY_START, START, TIMER_TIME, Pane
from tidegate.runtime.windows.session_merge import find_mergeable_sessions
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.keyed import KeyedState

_WINDOWS_PER_FRAME = 50_000


class OpenWindow(NamedTuple):
    """One key's state in one window, or a part of it, in neither layout."""

    key: Any
    start: int
    end: int
    accumulator: Accumulator
    firings: int = 0
    fired: bool = False  # Whether it has fired with its current `end`.


def iter_pane_windows(key: Any, key_state: dict[Any, Any]) -> Iterator[OpenWindow]:
    for tag, pane in key_state.items():
        if not isinstance(tag, str) and pane[CONTENTS] is not EMPTY:
            yield OpenWindow(key, pane[START], pane[END], pane[CONTENTS], pane[FIRING_COUNT], _has_fired(pane))


def add_to_panes(
    state: KeyedState[dict[Any, Any]], window: OpenWindow, spec: WindowSpec, accumulators: CompositeAccumulator
) -> None:
    key, start, end, accumulator, firings, fired = window
    with state.pin_keys([key]):
        key_state = state.state_by_key.setdefault(key, {})
        if spec.assigner.merging:
            panes, start, end = find_mergeable_sessions(key_state.setdefault(PANES_BY_START, []), start, end)
            for pane in panes:
                sorted_list.remove_item(key_state[PANES_BY_START], pane[START])
                del key_state[pane[START]]
        else:
            panes = [key_state[start, end]] if (start, end) in key_state else []
        for pane in panes or [[start, end, accumulators.create_empty(), 0, end - 1 + fired, None]]:
            accumulator = accumulators.merge_accumulators(pane[CONTENTS], accumulator)
            firings, fired = max(firings, pane[FIRING_COUNT]), fired and _has_fired(pane)
        merged = [start, end, accumulator, firings, end - 1 + spec.lateness * fired, None]
        key_state[start if spec.assigner.merging else (start, end)] = merged
        if spec.assigner.merging:
            sorted_list.insert_item(key_state[PANES_BY_START], merged)


def _has_fired(pane: Pane) -> bool:
    """After its first firing, a pane's timer waits for the allowed lateness to pass."""
    return bool(pane[TIMER_TIME] >= pane[END])


def iter_frame_windows(
    frame: pl.DataFrame, spec: WindowSpec, accumulators: CompositeAccumulator
) -> Iterator[OpenWindow]:
    for rows in frame.iter_slices(_WINDOWS_PER_FRAME):
        keys, tuples = key_frame_to_list(rows.select(list_key_columns(rows))), accumulators.to_tuples(rows)
        if isinstance(assigner := spec.assigner, Sliding):
            last_numbers = rows.get_column("last", default=rows["first"])
            for key, first, last, accumulator in zip(keys, rows["first"], last_numbers, tuples):
                for number in range(first, last + 1):
                    yield OpenWindow(key, *assigner.get_window(number), accumulator)
        else:
            firing_columns = [rows[name] for name in ("firings", "fired") if name in rows]
            yield from map(OpenWindow, keys, rows["start"], rows["end"], tuples, *firing_columns)


def iter_window_frames(
    windows: Iterable[OpenWindow], spec: WindowSpec, accumulators: CompositeAccumulator, *, has_firings: bool = False
) -> Iterator[pl.DataFrame]:
    """Yield the partial aggregates of `windows`, each frame sorted by its window."""
    for chunk in batched(windows, _WINDOWS_PER_FRAME, strict=False):
        keys, starts, ends, tuples, firings, fired = zip(*sorted(chunk, key=lambda window: window.start))
        bounds = {"start": to_int_array(starts), "end": to_int_array(ends)}
        if isinstance(assigner := spec.assigner, Sliding):
            numbers = assigner.get_first_open_numbers(bounds["end"] - 2)
            bounds = dict.fromkeys(["first"] if assigner.size == assigner.every else ["first", "last"], numbers)
        columns = [*to_key_frame(list(keys), spec), *pl.DataFrame(bounds), *accumulators.to_frame(tuples)]
        yield pl.DataFrame(columns + [pl.Series("firings", firings), pl.Series("fired", fired)] * has_firings)


def to_key_frame(keys: list[Any], spec: WindowSpec) -> pl.DataFrame:
    columns = zip(*keys) if len(spec.key_names) > 1 else [keys]
    return build_key_frame([to_series(name, list(column)) for name, column in zip(spec.key_names, columns)], len(keys))
