"""The session merge rule: a key's windows merge if they overlap or are adjacent. For one window, and for columns."""

from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask
from tidegate.runtime.process import sorted_list
from tidegate.runtime.windows.panes import END, START


def find_mergeable_sessions(sessions: sorted_list.SortedList, start: int, end: int) -> tuple[list[Any], int, int]:
    """Return the `sessions` that merge with the window [`start`, `end`), and the start and end of the merged window.

    >>> find_mergeable_sessions([[(0, 5), (7, 9), (12, 15)]], 5, 7)
    ([(0, 5), (7, 9)], 0, 9)
    """
    if not sessions:
        return [], start, end
    matches = sorted_list.find_in_range(sessions, start + 1, end)
    if (preceding := sorted_list.find_floor(sessions, start)) and preceding[END] >= start:
        matches.insert(0, preceding)
    return (matches, min(start, matches[0][START]), max(end, matches[-1][END])) if matches else ([], start, end)


def find_session_starts(frame: pl.DataFrame, keys: list[str]) -> tuple[Mask, IntArray]:
    """Return which rows start a merged session, and the end of each row's session up to that row.

    `frame` has the columns `start` and `end`, and is sorted by `keys` and `start`.
    """
    key_changes = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in keys)
    starts_session = frame.select(key_changes).to_series().to_numpy(writable=True)
    starts_session[0] = True
    starts, ends = frame.get_column("start").to_numpy(), frame.get_column("end").to_numpy()
    max_ends = _compute_running_max(ends, np.cumsum(starts_session))
    starts_session[1:] |= starts[1:] > max_ends[:-1]
    return starts_session, max_ends


def _compute_running_max(values: IntArray, groups: IntArray) -> IntArray:
    """Return the cumulative maximum of `values` within each group. `groups` must be non-decreasing."""
    low, span = int(values.min()), int(values.max()) - int(values.min()) + 1
    if span * (int(groups[-1]) + 1) >= 2**62:
        return pl.DataFrame({"v": values, "g": groups}).select(pl.col("v").cum_max().over("g")).to_series().to_numpy()
    offsets = groups * span - low  # Shifts each group's values above those of the previous group.
    return np.maximum.accumulate(values + offsets) - offsets
