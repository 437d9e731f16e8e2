"""Tracks a split's maximum timestamp, so that one timestamp in the future does not make all later records late."""

import numpy as np

from tidegate.runtime.batch import IntArray, to_int_array
from tidegate.runtime.durations import HOUR_MS, MAX_TIME, MIN_TIME

_MAX_JUMP_CONFIRMATION_COUNT = 16
_MAX_SEQUENTIAL_COUNT = 128  # A longer array with an outlier is bisected, so that most of it stays vectorized.
_SAMPLING_STRIDE = 64


class MaxTimestampTracker:
    """A timestamp more than `max(1h, max_delay)` above the maximum is a jump, and is pending until it is confirmed.

    The next timestamp confirms a jump if it also is one, and is not that far below it. The jump then applies before
    the confirming record, so a sparse stream has the watermarks that it would have without this check. A split's first
    timestamp is a jump. A jump above `max_jump` needs 16 in a row, which raise the maximum to their minimum.

    >>> tracker = MaxTimestampTracker(max_delay=0, max_jump=100)
    >>> tracker.observe_timestamps(np.array([10, 12, 9000, 11, 15]))[1:].tolist(), tracker.outlier_count
    ([10, 12, 12, 12, 15], 1)
    """

    def __init__(self, max_delay: int, max_jump: int) -> None:
        self.max_jump = max_jump
        self.jump_threshold = min(max(HOUR_MS, max_delay), max_jump)
        self.max_timestamp = MIN_TIME
        self.pending_jumps: list[int] = []  # The trailing jumps: one, or several that are above `max_jump`.
        self.outlier_count = 0  # Jumps that were not confirmed.

    def observe_timestamps(self, timestamps: IntArray, horizon: int = MAX_TIME) -> IntArray:
        """Return the maximum before each of `timestamps` and after the last. Timestamps above `horizon` are ignored."""
        if (maxima := self._observe_without_outliers(timestamps, horizon)) is not None:
            return maxima
        if len(timestamps) > _MAX_SEQUENTIAL_COUNT:
            head, tail = (self.observe_timestamps(half, horizon) for half in np.array_split(timestamps, 2))
            return np.concatenate((head[:-1], tail))
        preceding = [self._observe_timestamp(timestamp, horizon) for timestamp in timestamps.tolist()]
        return to_int_array([*preceding, self.max_timestamp])

    def confirm_jump_near(self, time: int) -> None:
        """Confirm the pending jump if it is within `jump_threshold` of `time`, and does not exceed `max_jump`."""
        if self._has_confirmable_jump() and abs(self.pending_jumps[0] - time) <= self.jump_threshold:
            self.max_timestamp = self.pending_jumps.pop()

    def _has_confirmable_jump(self) -> bool:
        return len(self.pending_jumps) == 1 and not self._exceeds_max_jump(self.pending_jumps[0])

    def _exceeds_max_jump(self, timestamp: int) -> bool:
        return self.max_timestamp > MIN_TIME and timestamp - self.max_timestamp > self.max_jump

    def _observe_timestamp(self, timestamp: int, horizon: int) -> int:
        """Return the maximum before `timestamp`."""
        if timestamp > horizon:
            self.outlier_count += 1
            return self.max_timestamp
        if timestamp - self.max_timestamp > self.jump_threshold and self._has_confirmable_jump():
            self.confirm_jump_near(min(timestamp, self.pending_jumps[0]))
        preceding = self.max_timestamp
        if not self._exceeds_max_jump(timestamp) or self._has_confirmable_jump():
            self.outlier_count += len(self.pending_jumps)
            self.pending_jumps = []
        if timestamp - preceding <= self.jump_threshold:
            self.max_timestamp = max(preceding, timestamp)
        else:
            self.pending_jumps.append(timestamp)
            if len(self.pending_jumps) == _MAX_JUMP_CONFIRMATION_COUNT:
                self.max_timestamp, self.pending_jumps = min(self.pending_jumps), []
        return preceding

    def _observe_without_outliers(self, timestamps: IntArray, horizon: int) -> IntArray | None:
        """Vectorized `observe_timestamps`. Return None, and change nothing, if a jump is not confirmed."""
        if self.max_timestamp == MIN_TIME:
            return None
        pending_count = len(self.pending_jumps)
        if pending_count:
            timestamps = np.concatenate((self.pending_jumps, timestamps))
        maxima = np.empty(len(timestamps) + 1, np.int64)
        maxima[0], maxima[1:] = self.max_timestamp, timestamps
        np.maximum.accumulate(maxima, out=maxima)
        if maxima[-1] > horizon:
            return None
        # The maxima are monotonic, so a jump also shows in their range and in a sample of them.
        if (
            maxima[-1] - maxima[0] > self.jump_threshold
            and np.diff(maxima[::_SAMPLING_STRIDE], append=maxima[-1]).max() > self.jump_threshold
        ):
            increases = np.diff(maxima)
            jumps = np.flatnonzero(increases[:-1] > self.jump_threshold)
            following = timestamps[jumps + 1]
            if (
                increases.max() > self.max_jump
                or (following - maxima[jumps] <= self.jump_threshold).any()
                or (timestamps[jumps] - following > self.jump_threshold).any()
            ):
                return None
            self.pending_jumps = [int(timestamps[-1])] if increases[-1] > self.jump_threshold else []
            maxima[-1] = maxima[-1 - len(self.pending_jumps)]
        else:
            self.pending_jumps = []
        self.max_timestamp = int(maxima[-1])
        return maxima[pending_count:]
