"""Divides long work into increments of bounded duration, between which a barrier can pass."""

TARGET_SECONDS = 0.25
_MAX_GROWTH_FACTOR = 16
_MAX_ROW_LIMIT = 1 << 24
_MIN_SIZE_RATIO = 1.5  # Two increments that differ this much in row count give an estimate of the fixed cost.
_PROBE_INTERVAL = 8  # After this many increments of similar size, one larger increment updates the estimate.


class Pacer:
    """Adapts `row_limit` to the duration of an increment, which includes the downstream steps and back-pressure.

    A duration is a fixed cost plus a cost per row. Fewer rows do not reduce the fixed cost, so an increment may take
    `target_seconds` or twice the fixed cost, whichever is longer.

    >>> def get_final_limit(fixed_seconds, row_seconds):
    ...     pacer = Pacer()
    ...     for _ in range(30):
    ...         pacer.record_increment(fixed_seconds + pacer.row_limit * row_seconds)
    ...     return pacer.row_limit
    >>> get_final_limit(0, 1 / 64) in (16, 32), get_final_limit(1, 1 / 1024) > 1000
    (True, True)
    """

    def __init__(self, target_seconds: float = TARGET_SECONDS, max_row_limit: int | None = None) -> None:
        self.row_limit = 1
        self._target_seconds, self._max_row_limit = target_seconds, max_row_limit or _MAX_ROW_LIMIT
        self._fixed_seconds = 0.0
        self._previous_increment: tuple[int, float] | None = None  # (row count, seconds).
        self._similar_increment_count = 0

    def record_increment(self, seconds: float, row_count: int | None = None) -> None:
        """Record the duration of an increment of `row_count` rows, which defaults to `row_limit`."""
        row_count = row_count or self.row_limit
        self._estimate_fixed_cost(row_count, seconds)
        factor = max(self._target_seconds, 2 * self._fixed_seconds) / max(seconds, 1e-9)
        if self._similar_increment_count >= _PROBE_INTERVAL:
            self._similar_increment_count, factor = 0, max(factor, 2)
        row_limit = round(row_count * min(factor, _MAX_GROWTH_FACTOR))
        # A short increment of fewer than `row_limit` rows is no evidence against the limit.
        self.row_limit = min(max(row_limit, self.row_limit if factor >= 1 else 1), self._max_row_limit)

    def _estimate_fixed_cost(self, row_count: int, seconds: float) -> None:
        increment = row_count, seconds
        (small_count, small_seconds), (large_count, large_seconds) = sorted(
            (increment, self._previous_increment or increment)
        )
        self._previous_increment = increment
        if large_count >= _MIN_SIZE_RATIO * small_count:
            row_seconds = max(0, large_seconds - small_seconds) / (large_count - small_count)
            # The estimate decays gradually, because CPU contention distorts single measurements.
            self._fixed_seconds = max(small_seconds - small_count * row_seconds, self._fixed_seconds * 0.75)
            self._similar_increment_count = 0
        else:
            self._similar_increment_count += 1
        self._fixed_seconds = seconds if large_count == 1 else min(self._fixed_seconds, seconds)
