"""Reads the state tables and time buffers of a snapshot, for `tidegate state`."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from tidegate.runtime.changelog import INTERNAL_PREFIX
from tidegate.runtime.rows import to_rows
from tidegate.runtime.tables.frames import list_key_columns
from tidegate.runtime.tables.state_table import StateTable
from tidegate.runtime.temporal.time_buffer import TimeBuffer
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState


def iter_stored_rows(state: RestoredState, memory: MemoryManager) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each row's key, and its columns under the name of its table or buffer."""
    for name, frame in _iter_stored_frames(state, memory):
        key_columns = list_key_columns(frame)
        for row in map(dict, to_rows(frame)):
            key = [row.pop(column) for column in key_columns]
            values = {column.removeprefix(INTERNAL_PREFIX): value for column, value in row.items()}
            yield key if len(key) > 1 else key[0], {name: values}


def _iter_stored_frames(state: RestoredState, memory: MemoryManager) -> Iterator[tuple[str, pl.DataFrame]]:
    labels = dict.fromkeys(segment.label for each in state.subtask_states for segment in each.segments)
    for name, _, kind in (label.rpartition(" ") for label in labels):
        if name and kind == "rows":
            (table := StateTable(memory, name)).restore_state(state)
            yield from ((name, rows) for _, rows in table.iter_rows())
        elif name and kind == "run":
            (buffer := TimeBuffer(memory, name)).runs.restore_state(state)
            while buffer.runs.get_min_sort_key() is not None:
                [rows] = buffer.pop_partitions(buffer.get_increment_limit(), 1)
                yield f"buffered {name}", rows
