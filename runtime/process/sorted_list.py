"""A list of items sorted by their first value, a timestamp. It uses only built-in lists, for storage in checkpoints.

The layout is a list of short, non-empty sorted runs. With one flat list, insertion for a hot key would be quadratic.

>>> runs = []
>>> for time in 5, 1, 9, 3:
...     insert_item(runs, (time,))
>>> remove_through(runs, 1)
>>> find_in_range(runs, 0, 5), find_floor(runs, 8), find_floor(runs, 2)
([(3,), (5,)], (5,), None)
"""

from bisect import bisect_left, bisect_right, insort
from operator import itemgetter
from typing import Any

type SortedList = list[list[Any]]

_RUN_LENGTH = 512
_get_timestamp = itemgetter(0)


def _get_first_timestamp(run: list[Any]) -> Any:
    return run[0][0]


def _get_last_timestamp(run: list[Any]) -> Any:
    return run[-1][0]


def insert_item(runs: SortedList, item: Any) -> None:
    """Insert `item` after all items with the same timestamp."""
    if not runs:
        runs.append([item])
        return
    run_index, run = len(runs) - 1, runs[-1]
    if item[0] >= run[-1][0]:
        run.append(item)
    else:
        run_index = bisect_right(runs, item[0], key=_get_last_timestamp)
        insort(run := runs[run_index], item, key=_get_timestamp)
    if len(run) > 2 * _RUN_LENGTH:
        runs[run_index : run_index + 1] = run[:_RUN_LENGTH], run[_RUN_LENGTH:]


def remove_item(runs: SortedList, time: int) -> None:
    """Remove the first item with the timestamp `time`, which must exist."""
    run_index = bisect_left(runs, time, key=_get_last_timestamp)
    del runs[run_index][bisect_left(runs[run_index], time, key=_get_timestamp)]
    if not runs[run_index]:
        del runs[run_index]


def remove_through(runs: SortedList, time: int) -> None:
    del runs[: bisect_right(runs, time, key=_get_last_timestamp)]
    if runs:
        del runs[0][: bisect_right(runs[0], time, key=_get_timestamp)]


def find_in_range(runs: SortedList, first: int, last: int) -> list[Any]:
    matches: list[Any] = []
    for run_index in range(bisect_left(runs, first, key=_get_last_timestamp) if len(runs) > 1 else 0, len(runs)):
        run = runs[run_index]
        matches += run[bisect_left(run, first, key=_get_timestamp) : bisect_right(run, last, key=_get_timestamp)]
        if run[-1][0] > last:
            break
    return matches


def find_floor(runs: SortedList, time: int) -> Any:
    """Return the last item at or before `time`, or None."""
    if not (next_run_index := bisect_right(runs, time, key=_get_first_timestamp)):
        return None
    run = runs[next_run_index - 1]
    return run[bisect_right(run, time, key=_get_timestamp) - 1]
