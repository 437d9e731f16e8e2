"""The state of the splits that one source subtask reads. It is shared with the timestamp operators in its chain."""

import math
from dataclasses import dataclass, field
from typing import Any

from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.source import Chunk, Reader


@dataclass
class SplitState:
    name: str
    position: Any = None
    ended: bool = False
    reader: Reader | None = None
    chunk: Chunk | None = None  # The chunk that the chain is currently processing.
    has_possibly_late_records: bool = False  # Whether `chunk` has records behind the watermark.
    read_count: int = 0
    last_read_at: float = 0
    max_read_size: int = 0  # The largest record count of any read.
    # When a read last consumed all input that was available, or that the rate allowed.
    last_drained_at: float = -math.inf
    caught_up_since: float | None = None  # The start of the current sequence of caught-up reads.
    caught_up_until: float = 0  # The latest time at which a read confirmed that there was no input.
    # By timestamp step: its watermark for this split, and its generator state, which is checkpointed with the split.
    watermarks: dict[str, int] = field(default_factory=dict)
    generator_states: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def watermark(self) -> int:
        return min(self.watermarks.values(), default=MIN_TIME)

    @property
    def caught_up_seconds(self) -> float:
        """Measured up to the last confirmation, so that a split that is unread due to back-pressure is not idle."""
        return 0 if self.caught_up_since is None else max(self.caught_up_until - self.caught_up_since, 0)


class Splits(dict[str, SplitState]):
    """The splits by name."""

    def __init__(self) -> None:
        self.ended_names: list[str] = []  # The splits that ended in this attempt, in that order.
