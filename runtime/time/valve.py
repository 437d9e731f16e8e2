"""Merges the watermarks of several inputs into one, without I/O or clock reads."""

import heapq
from typing import Literal

import numpy as np

from tidegate.runtime.batch import NO_WATERMARK_UPDATES, WatermarkUpdates
from tidegate.runtime.durations import MAX_TIME, MIN_TIME

type ValveOutput = int | Literal["idle", "active"]


class WatermarkValve:
    """Emits the minimum watermark of the active channels when it increases, like Flink's StatusWatermarkValve.

    >>> valve = WatermarkValve(2)
    >>> valve.update_watermark(0, 7), valve.update_watermark(1, 5)
    ([], [5])
    >>> valve.set_idle(1, True), valve.set_idle(0, True)
    ([7], ['idle'])
    """

    def __init__(self, channels: int) -> None:
        self.output_watermark = MIN_TIME
        self.watermarks: list[int] = []
        self.active_channels: set[int] = set()
        # (watermark, channel) of every aligned channel. Entries are updated or removed when they reach the top.
        self._heap: list[tuple[int, int]] = []
        self._channels_in_heap: set[int] = set()
        for _ in range(channels):
            self.add_channel(MIN_TIME, is_active=True)

    def add_channel(self, watermark: int, *, is_active: bool) -> int:
        channel = len(self.watermarks)
        self.watermarks.append(watermark)
        if is_active:
            self.active_channels.add(channel)
            self._add_to_heap(channel)
        return channel

    def update_watermark(self, channel: int, value: int) -> list[ValveOutput]:
        return list(self.apply_updates(channel, WatermarkUpdates.from_single_update(0, value)).values.tolist())

    def apply_updates(self, channel: int, updates: WatermarkUpdates) -> WatermarkUpdates:
        """Apply the `updates` of `channel`, and return the resulting updates of the output watermark."""
        if channel not in self.active_channels or not len(updates.values):
            return NO_WATERMARK_UPDATES
        self.watermarks[channel] = updates.get_final_watermark(self.watermarks[channel])
        self._add_to_heap(channel)
        upper_bound = self._find_min_aligned_watermark()
        merged = WatermarkUpdates(updates.positions, np.minimum(updates.values, upper_bound)).filter_increasing(
            self.output_watermark
        )
        self.output_watermark = merged.get_final_watermark(self.output_watermark)
        return merged

    def set_idle(self, channel: int, idle: bool) -> list[ValveOutput]:
        if idle == (channel not in self.active_channels):
            return []
        status: list[ValveOutput] = ["active"] if not self.active_channels else []
        self.active_channels ^= {channel}
        self._add_to_heap(channel)
        value = self._find_min_aligned_watermark() if self.active_channels else max(self.watermarks)
        new_watermarks: list[ValveOutput] = [value] if value > self.output_watermark else []
        self.output_watermark = max(self.output_watermark, value)
        return [*status, *new_watermarks] if self.active_channels else [*new_watermarks, "idle"]

    def _add_to_heap(self, channel: int) -> None:
        if channel not in self._channels_in_heap:
            self._channels_in_heap.add(channel)
            heapq.heappush(self._heap, (self.watermarks[channel], channel))

    def _find_min_aligned_watermark(self) -> int:
        """A channel that resumes behind the output watermark is excluded until it has caught up."""
        while self._heap:
            value, channel = self._heap[0]
            if channel not in self.active_channels or self.watermarks[channel] < self.output_watermark:
                self._channels_in_heap.remove(heapq.heappop(self._heap)[1])
            elif value != self.watermarks[channel]:
                heapq.heapreplace(self._heap, (self.watermarks[channel], channel))
            else:
                return value
        return MIN_TIME


class WatermarkCombiner:
    """A valve whose inputs can be added and can end. Its output reaches MAX_TIME only when every input has ended.

    An input that has ended, or has no event time, is treated as idle. If it were treated as MAX_TIME, the output would
    jump to MAX_TIME when the remaining unbounded inputs became idle.
    """

    def __init__(self) -> None:
        self.valve = WatermarkValve(0)
        self.ended = False
        self._open_channels: set[int] = set()
        self._channels_without_event_time: set[int] = set()

    @property
    def is_idle(self) -> bool:
        return not self.valve.active_channels and not self.ended

    def is_aligned(self, channel: int, watermark: int) -> bool:
        """Return whether the output, now at `watermark`, cannot pass the watermark of `channel` until that is idle."""
        is_active = channel in self.valve.active_channels
        return channel in self._channels_without_event_time or (
            is_active and self.valve.watermarks[channel] >= watermark
        )

    def add_input(self, *, has_event_time: bool = True, watermark: int = MIN_TIME) -> int:
        """Add an input and return its channel index."""
        channel = self.valve.add_channel(watermark, is_active=has_event_time)
        self._open_channels.add(channel)
        if not has_event_time:
            self._channels_without_event_time.add(channel)
        return channel

    def apply_updates(self, channel: int, updates: WatermarkUpdates) -> WatermarkUpdates:
        if not len(updates.values) or updates.values[-1] < MAX_TIME:
            return self.valve.apply_updates(channel, updates)
        merged = self.valve.apply_updates(channel, WatermarkUpdates(updates.positions[:-1], updates.values[:-1]))
        self._open_channels.discard(channel)
        self.ended = not self._open_channels
        new_watermarks = [MAX_TIME] if self.ended else self._extract_watermarks(self.valve.set_idle(channel, True))
        return WatermarkUpdates(
            np.append(merged.positions, updates.positions[-1:][: len(new_watermarks)]),
            np.append(merged.values, np.array(new_watermarks, np.int64)),
        )

    def set_idle(self, channel: int, idle: bool) -> WatermarkUpdates:
        affects_watermark = channel in self._open_channels and channel not in self._channels_without_event_time
        new_watermarks = self._extract_watermarks(self.valve.set_idle(channel, idle)) if affects_watermark else []
        return WatermarkUpdates.from_single_update(0, new_watermarks[0]) if new_watermarks else NO_WATERMARK_UPDATES

    @staticmethod
    def _extract_watermarks(emitted: list[ValveOutput]) -> list[int]:
        return [value for value in emitted if isinstance(value, int)]
