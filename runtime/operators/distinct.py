"""Deduplicates records by key."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.process import sorted_list
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator, KeyState
from tidegate.runtime.process.timers import EVENT, PROCESSING, TimerEntry


class DistinctOperator(KeyedTimerOperator):
    """A key's state holds the timestamps of its emitted records, and a timer that expires the oldest.

    A record is late once the watermark is `within` past it. Until then, every timestamp within `within` of it is
    retained, so the result does not depend on when a timer fires.
    """

    has_timer_output = False

    def __init__(self, context: OperatorContext, within: int, has_event_time: bool) -> None:
        super().__init__(context, has_event_time)
        self._max_distance = within - 1  # Records at most this many milliseconds apart are duplicates.
        self._retention = 2 * within - 1 if has_event_time else self._max_distance
        self._time_domain = EVENT if has_event_time else PROCESSING
        self._keep_mask: list[bool] = []

    def list_timers(self, key_state: KeyState) -> list[tuple[int, int, None]]:
        return [(self._time_domain, key_state["due"], None)]

    def process_elements(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        state_by_key, max_distance, append_to_mask = self.state.state_by_key, self._max_distance, self._keep_mask.append
        timestamps = self.collector.timestamps if self.has_event_time else [self.now] * len(batch_slice)
        watermarks = (
            self.collector.effective_watermarks.tolist() if self.has_event_time else [MIN_TIME] * len(batch_slice)
        )
        for key, time, watermark in zip(keys, timestamps, watermarks):
            if time + max_distance < watermark:
                self.collector.late_indices.append(len(self._keep_mask))
                append_to_mask(False)
                continue
            if (key_state := state_by_key.get(key)) is None:
                self.add_first_record(key, time)
                append_to_mask(True)
                continue
            nearest = key_state["kept"][-1][-1]
            if nearest[0] > time + max_distance:
                nearest = sorted_list.find_floor(key_state["kept"], time + max_distance)
            append_to_mask(is_distinct := nearest is None or nearest[0] + max_distance < time)
            if is_distinct:
                sorted_list.insert_item(key_state["kept"], (time,))
        return self.advance_watermark(0, len(batch_slice) - 1)

    def add_first_record(self, key: Any, time: int) -> None:
        key_state = self.state.state_by_key[key] = {"kept": [[(time,)]]}
        self._set_timer(key, key_state)

    def drain_final_batches(self) -> list[Batch]:
        keep_mask, self._keep_mask = np.array(self._keep_mask, np.bool_), []
        self.collector.drain_batches()  # Writes the late records to dead letters.
        return [replace(self.collector.batch_slice, keys=None).filter_rows(keep_mask)]

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        for key, _ in entries:
            key_state = self.state.state_by_key[key]
            sorted_list.remove_through(key_state["kept"], MAX_TIME if self.input_ended else time - self._retention)
            if key_state["kept"]:
                self._set_timer(key, key_state)
            else:
                key_state.clear()
        return iter(())

    def _set_timer(self, key: Any, key_state: KeyState) -> None:
        key_state["due"] = min(key_state["kept"][0][0][0] + self._retention, MAX_TIME)
        self.timers[self._time_domain].add_timer(key_state["due"], (key, None))
