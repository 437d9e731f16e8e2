"""The lateness rule, and the routing and counting of late records, for every operator that uses event time."""

from dataclasses import replace
from typing import overload

import numpy as np

from tidegate.runtime.batch import NO_WATERMARK_UPDATES, Batch, IntArray, Mask
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MIN_TIME

LATE_TAG_PREFIX = "late"  # The prefix of the late side output's tag.


@overload
def get_closed_through(watermark: int, lateness: int) -> int: ...
@overload
def get_closed_through(watermark: IntArray, lateness: int) -> IntArray: ...
def get_closed_through(watermark: int | IntArray, lateness: int) -> int | IntArray:
    """Return the latest timestamp that is late at the effective `watermark`, with `lateness` milliseconds allowed.

    A window is closed if its last timestamp is late.

    >>> get_closed_through(100, lateness=5), get_closed_through(np.array([MIN_TIME]), 5).tolist() == [MIN_TIME]
    (95, True)
    """
    if isinstance(watermark, int):
        return watermark - lateness
    return np.maximum(watermark, MIN_TIME + lateness) - lateness if lateness else watermark


def get_possibly_late_mask(timestamps: IntArray, watermarks: IntArray | int, *, is_merging: bool) -> Mask:
    """Return which records can affect a window that has fired. A session also merges with an adjacent record."""
    return (timestamps - 1 if is_merging else timestamps) <= watermarks


def count_missed_timestamps(
    last_timestamps: IntArray, watermarks: IntArray, lateness: int, context: OperatorContext
) -> None:
    """Update `max_missed_by`: the extra watermark delay at which none of `last_timestamps` would have been late."""
    if len(last_timestamps):
        closed_through = get_closed_through(watermarks, lateness)
        context.update_max_counter("max_missed_by", int(np.max(closed_through - last_timestamps)) + 1)


def route_late_records(late_batch: Batch, context: OperatorContext, dead_letter_detail: str | None) -> list[Batch]:
    """Count the records, and return them for the late side output if the step has one.

    Otherwise write them to dead letters, or drop them if `dead_letter_detail` is None.
    """
    if late_batch.weights is not None:  # Of a late correction, only the new row is a record.
        late_batch = replace(late_batch.filter_rows(late_batch.weights > 0), weights=None)
    if not len(late_batch):
        return []
    context.counters["late"] += len(late_batch)
    if output_tag := next((tag for tag in context.output_tags if tag.startswith(LATE_TAG_PREFIX)), None):
        context.sample_records("late", "It was sent to the side output for late records.", late_batch.records)
        return [
            replace(late_batch, output_tag=output_tag, watermark_updates=NO_WATERMARK_UPDATES, keys=None, input_index=0)
        ]
    if dead_letter_detail is None:
        context.sample_records("late", "It was dropped, as the step specifies.", late_batch.records)
    else:
        context.send_to_dead_letters("late", dead_letter_detail, late_batch.records)
    return []
