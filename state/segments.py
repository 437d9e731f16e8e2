"""A snapshot is a list of immutable segments. A segment stored by an earlier checkpoint is not written again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidegate.state.class_layouts import SavedClasses
from tidegate.state.manifest import BlobHandle
from tidegate.state.signatures import StateSignature
from tidegate.state.stored_values import deserialize_state, serialize_state


@dataclass(eq=False)
class Segment:
    """A large blob of one step's state."""

    label: str  # Distinguishes the step's state types.
    read: Callable[[], bytes]  # Called from a background thread, so it must access only immutable data.
    blob_handle: BlobHandle | None = None  # Its location in a completed checkpoint.
    classes: SavedClasses = field(default_factory=dict)
    input_fields: list[str] | None = None  # Of the unprocessed input records in it, if they are rows or dicts.

    @staticmethod
    def from_value(label: str, value: Any) -> Segment:
        """Pickle `value` immediately, so that later mutations do not affect the segment."""
        content, classes = serialize_state(value)
        return Segment(label, lambda: content, classes=classes)

    def load_value(self) -> Any:
        return deserialize_state(self.read(), self.classes)


class SubtaskState(NamedTuple):
    """The snapshot of one step in one subtask."""

    watermark: int
    segments: list[Segment]


@dataclass
class RestoredState:
    """The state that one subtask restores for one step.

    A keyed step receives the states of the old subtasks whose key groups overlap its own. Other steps receive all.
    """

    subtask_states: list[SubtaskState]
    subtask: int
    parallelism: int
    rescaled: bool  # If False, a keyed step receives exactly its own state, and may reuse the segments unchanged.
    signature: StateSignature = field(default_factory=dict)  # Of the step that saved the state.

    def iter_segments(self, label: str) -> Iterator[Segment]:
        return (
            segment
            for subtask_state in self.subtask_states
            for segment in subtask_state.segments
            if segment.label == label
        )

    def get_ownership_mask(self, keys: Any) -> Any:
        """Return a mask of the `keys` (a list or a frame) that belong to this subtask."""
        # It imports Polars, which the job manager and the command line do not need.
        from tidegate.state.key_groups import assign_key_groups, compute_key_groups

        return assign_key_groups(compute_key_groups(keys), self.parallelism) == self.subtask
