"""Merges the `WatermarkStatus` of a subtask's input channels, and implements `advance_when_idle`."""

from collections.abc import Sequence

from tidegate.runtime.batch import WatermarkStatus
from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.job_graph import Edge
from tidegate.runtime.time.valve import WatermarkCombiner


class StatusMerger:
    """Idleness ends at different times on different channels, and the rules here keep results from being late then.

    The first keyed step advances the watermark while its inputs are caught up, because only it sees every subtask of
    the source. It remains active, so later steps wait for the results of all its subtasks.
    """

    def __init__(self, combiner: WatermarkCombiner, edges: Sequence[Edge]) -> None:
        """`edges` has the edge of each channel of `combiner`."""
        self._combiner, self._edges = combiner, edges
        self._statuses = [WatermarkStatus(is_idle=False)] * len(edges)
        self._is_keyed = any(edge.routing == "hash" for edge in edges)
        self._is_shared = all(edge.routing != "forward" for edge in edges)
        self._caught_up_ms: int | None = None  # None unless every channel is idle.

    def apply_status(self, channel: int, status: WatermarkStatus, watermark: int) -> int:
        """Return the subtask's watermark after `status`. `watermark` is its value before."""
        self._statuses[channel] = status
        # The first subtask to resume must not advance the watermark past the results of the others.
        group = [i for i, edge in enumerate(self._edges) if edge == self._edges[channel]]
        group = group if status.is_shared else [channel]
        is_group_idle = all(self._statuses[index].is_idle for index in group)
        for index in group:
            watermark = self._combiner.set_idle(index, is_group_idle).get_final_watermark(watermark)
        self._is_shared = all(e.routing != "forward" or s.is_shared for e, s in zip(self._edges, self._statuses))

        previous_ms = self._caught_up_ms
        durations = (status.caught_up_ms for status in self._statuses if status.caught_up_ms is not None)
        self._caught_up_ms = min(durations, default=None) if self._combiner.is_idle else None
        if previous_ms is None or self._caught_up_ms is None or not self._can_advance(watermark):
            return watermark
        return max(watermark, min(watermark + self._caught_up_ms - previous_ms, MAX_TIME - 1))

    def get_output_status(self, watermark: int) -> WatermarkStatus:
        if not self._combiner.is_idle or (self._caught_up_ms is not None and self._can_advance(watermark)):
            return WatermarkStatus(is_idle=False, is_shared=self._is_shared)
        return WatermarkStatus(is_idle=True, is_shared=self._is_shared, caught_up_ms=self._caught_up_ms)

    def _can_advance(self, watermark: int) -> bool:
        return self._is_keyed and watermark > MIN_TIME
