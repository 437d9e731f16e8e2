"""Aligns the splits of a backfill in event time, because records read ahead only accumulate in open windows."""

from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.splits import SplitState

# Records that a subtask may read ahead. Must cover the latency of other subtasks' reports.
_MAX_READ_AHEAD_RECORDS = 2_000_000
_BACKLOG_READ_SIZE = 1000  # An unbounded split that returns this many records in one read has a backlog.
_CAUGHT_UP_TIMEOUT_SECONDS = 1  # A bounded split that has returned no records for this long is excluded from alignment.


class WatermarkAligner:
    """Limits read-ahead by record count, so it needs no configuration for different event rates.

    Only a split with a backlog can pause others, and the one with the lowest watermark is never paused. So some split
    is always readable, and unbounded splits that are caught up are not delayed by each other's watermarks.
    """

    def __init__(self, bounded: bool) -> None:
        self._bounded = bounded
        self._caught_up: set[str] = set()
        self._read_ahead: list[tuple[int, int]] = []  # (watermark at the time of reading, record count) pairs.
        self._pending_record_count = 0

    def has_backlog(self, split: SplitState) -> bool:
        """Return whether `split` has event time and unread input."""
        return bool(split.watermarks) and not split.ended and split.name not in self._caught_up

    def record_read(self, split: SplitState, record_count: int) -> None:
        """Record a read of `record_count` records. Call it before they advance the split's watermark."""
        if split.caught_up_since is not None:
            if not self._bounded or split.caught_up_seconds >= _CAUGHT_UP_TIMEOUT_SECONDS:
                self._caught_up.add(split.name)
        elif self._bounded or not 0 < record_count < _BACKLOG_READ_SIZE:
            self._caught_up.discard(split.name)
        if split.watermark > MIN_TIME:  # Before its first watermark, a split's event-time position is unknown.
            self._pending_record_count += record_count
            if self._pending_record_count > _MAX_READ_AHEAD_RECORDS // 256:
                self._read_ahead.append((split.watermark, self._pending_record_count))
                self._pending_record_count = 0

    def must_pause(self, split: SplitState, min_watermark: int | None) -> bool:
        """`min_watermark` is the lowest watermark of the splits with a backlog, over all subtasks."""
        self._read_ahead = (
            [] if min_watermark is None else [entry for entry in self._read_ahead if entry[0] > min_watermark]
        )
        watermark = split.watermark
        return (
            sum(record_count for read_watermark, record_count in self._read_ahead if read_watermark <= watermark)
            > _MAX_READ_AHEAD_RECORDS
        )
