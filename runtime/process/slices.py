"""Divides a batch into slices whose keyed state fits in memory."""

from collections.abc import Iterator
from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.state.keyed import KeyedState


def iter_pinnable_slices(batch: Batch, state: KeyedState[Any], max_rows: int) -> Iterator[Batch]:
    """Yield slices of at most `max_rows` records, with at most `state.max_pinned_keys` keys that are not in memory.

    The limit is on distinct keys, not on records, so that a hot key with large state does not shrink the slices.
    """
    for rows in batch.iter_slices(max_rows):
        if rows.keys is None or len(rows) <= state.max_pinned_keys:
            yield rows
            continue
        keys, start = rows.list_keys(), 0
        while start < len(keys):
            size = key_limit = state.max_pinned_keys
            while start + size < len(keys):
                if len(set(keys[start : start + 2 * size]).difference(state.state_by_key)) > key_limit:
                    break
                size *= 2
            yield rows.slice_rows(start, start + size)
            start += size
