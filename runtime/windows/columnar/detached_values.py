"""Keeps the collected values of large open sessions out of the frame that every micro-batch merges again."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from tidegate.runtime.batch import Batch
from tidegate.runtime.values.casts import concat_frames
from tidegate.runtime.windows.columnar.sorted_runs import count_values
from tidegate.runtime.windows.columnar.spilled_runs import estimate_frame_size, list_key_columns

_MIN_DETACHED_VALUES = 1024
_COMPACTION_FACTOR = 4


class DetachedValues:
    """For each key, partial aggregates that hold only values, all of one session that has not fired.

    A key has at most one such session: the one that contains the watermark.
    """

    def __init__(self, collection_columns: Sequence[str]) -> None:
        self._columns = collection_columns
        self._partials_by_key: dict[Any, list[pl.DataFrame]] = {}
        self._value_budgets: dict[Any, int] = {}  # The values that a key may detach before they are compacted.
        self._bytes_by_key: dict[Any, int] = {}

    @property
    def spillable_bytes(self) -> int:
        """Excludes the largest key, which would otherwise be spilled and loaded again for as long as it is active."""
        return sum(self._bytes_by_key.values()) - max(self._bytes_by_key.values(), default=0)

    def detach_values(self, sessions: pl.DataFrame, watermark: int) -> pl.DataFrame:
        """Return `sessions` with empty collections in the large unfired rows that contain `watermark`."""
        if not self._columns:
            return sessions
        value_counts = count_values(sessions, self._columns)
        is_current = ~sessions.get_column("fired") & (sessions.get_column("start") <= watermark + 1)
        if not (is_large := (value_counts >= _MIN_DETACHED_VALUES) & is_current).any():
            return sessions
        large, keys = sessions.filter(is_large), list_key_columns(sessions)
        other_fields = pl.exclude(*keys, *self._columns, "start", "end", "firings", "fired")
        partials = large.with_columns(pl.when(False).then(other_fields))
        for index, (key, value_count) in enumerate(zip(_list_keys(large), value_counts.filter(is_large))):
            self._partials_by_key.setdefault(key, []).append(partials[index])
            self._bytes_by_key[key] = self._bytes_by_key.get(key, 0) + estimate_frame_size(partials[index])
            self._value_budgets[key] = self._value_budgets.get(key, _COMPACTION_FACTOR * value_count) - value_count
        return concat_frames([sessions.filter(~is_large), large.with_columns(pl.col(self._columns).list.head(0))])

    def pop_due_partials(self, sessions: pl.DataFrame, watermark: int) -> list[pl.DataFrame]:
        """Remove and return the partial aggregates of the `sessions` that fire by `watermark` or need compaction."""
        if not self._partials_by_key:
            return []
        due = sessions.filter(~pl.col("fired") & (pl.col("end") <= watermark + 1))
        keys = {*_list_keys(due), *(key for key, budget in self._value_budgets.items() if budget < 0)}
        return self._pop_partials([key for key in self._partials_by_key if key in keys])

    def pop_all_partials(self) -> list[pl.DataFrame]:
        return self._pop_partials(list(self._partials_by_key))

    def _pop_partials(self, keys: list[Any]) -> list[pl.DataFrame]:
        for key in keys:
            del self._value_budgets[key], self._bytes_by_key[key]
        return [partial for key in keys for partial in self._partials_by_key.pop(key)]


def _list_keys(frame: pl.DataFrame) -> list[Any]:
    return Batch([], keys=frame.select(list_key_columns(frame))).list_keys()
