"""Timestamp sources and watermark generators for a split."""

from collections.abc import Callable
from typing import Any

from tidegate.runtime.durations import Duration


class Ingestion:
    """For `time=`: a record's timestamp is the processing time at which it is read."""


class SourceTime:
    """For `time=`: a record's timestamp is provided by its source, such as a Kafka message timestamp."""


class WatermarkGenerator:
    """Base class for custom watermark generators. Each split has a copy, whose attributes are checkpointed.

    A watermark is in milliseconds, and asserts that no later record has a timestamp less than or equal to it.
    """

    every: Duration = "200ms"  # How often `on_periodic` is called.

    def on_event(self, record: Any, timestamp: int) -> int | None:
        """Return the watermark after `record`, or None."""
        return None

    def on_periodic(self, now: int) -> int | None:
        """Return the watermark at the processing time `now`, or None."""
        return None


class Punctuated(WatermarkGenerator):
    """Derives watermarks from individual records: `function(record, timestamp)` returns a watermark or None."""

    def __init__(self, function: Callable[[Any, int], int | None]) -> None:
        self._function = function

    def on_event(self, record: Any, timestamp: int) -> int | None:
        return self._function(record, timestamp)


class SourceWatermarks(WatermarkGenerator):
    """Uses the watermarks that the source sets in `Chunk.watermark`."""
