"""The operator: one step in one subtask. The task that calls it handles barriers, credits and sockets."""

import math
from collections.abc import Iterable

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.state.segments import RestoredState, Segment


class Operator:
    """Call order: `restore_state` (after a restart), `open`, any of the other methods, and `close`.

    The output of `process_batch`, `on_deadline` and `flush_buffers` is consumed before the next call. The task may
    suspend the operator between two batches, so yielding often keeps memory bounded. Every input watermark update must
    be forwarded on the main output, after the results that it triggered. The task copies it to the side outputs, so
    yield their records first.
    """

    deadline_ms = math.inf  # The processing time at which to call `on_deadline`.
    widens_input_types = False  # Whether input frames with different schemas may be concatenated into one frame.
    # Whether its main output has `keys`. The task then divides it, and checkpoints the part that a barrier overtakes.
    has_keyed_output = False
    accepts_packed_records = False  # Otherwise the task converts them to a list. See `packed_records`.

    def __init__(self, context: OperatorContext) -> None:
        self.context = context
        # Maintained by operators that use event time. The task checkpoints it, and restores it for keyed steps.
        self.watermark = MIN_TIME

    def describe_compilation(self) -> str | None:
        """Return "compiled", or why the step's functions run in CPython. Return None if neither is known."""
        return None

    def get_next_event_time(self) -> int | None:
        """Return a lower bound on the watermark at which the next window or timer fires, or None if none is pending."""
        return None

    def restore_state(self, restored_state: RestoredState) -> None:
        """Restore state from a checkpoint."""

    def open(self) -> None:
        """Initialize the operator before the first batch."""

    def process_batch(self, batch: Batch) -> Iterable[Batch | WatermarkStatus]:
        """Process records and watermark updates as if one at a time. An empty batch may lack timestamps and keys."""
        raise NotImplementedError

    def on_deadline(self) -> Iterable[Batch | WatermarkStatus]:
        """Called when the processing time reaches `deadline_ms`."""
        return ()

    def flush_buffers(self) -> Iterable[Batch]:
        """Process all buffered input. Called before every snapshot, and before the input becomes idle."""
        return ()

    def pop_unprocessed_input(self) -> list[Batch]:
        """Return the records and watermark updates that the operator skipped because `context.is_interrupted` was set.

        The task sets that flag at a `yield` of a keyed step, so that a barrier can overtake long work. The operator may
        then return early, with consistent state and with `watermark` at the last update that it applied completely.
        The task checkpoints the returned batches, and passes them to `process_batch` again.
        """
        return []

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        """Return the complete state. Segments that an earlier checkpoint stored are not written again."""
        return []

    def notify_checkpoint_complete(self, checkpoint_id: int) -> None:
        """Called when `checkpoint_id` completes.

        Unlike the other methods, it can run while `process_batch` is suspended at a `yield`.
        """

    def close(self, finished: bool) -> None:
        """Release the operator's resources. Not called if the worker is killed."""
