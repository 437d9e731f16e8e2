"""The operator that decides, for each run of records, between a compiled executor and the interpreted operator."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.warm_up import WarmUp
from tidegate.runtime.batch import Batch, WatermarkStatus, WatermarkUpdates
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.state.segments import RestoredState, Segment

if TYPE_CHECKING:
    from tidegate.runtime.compiled.executor import Executor

COMPILED = "compiled"
WARM_UP_RECORD_COUNT = 40_000  # CPython processes this many in about the time that compilation takes.

_MIN_RETRY_RECORD_COUNT = 100_000
_MIN_PROFITABLE_RUN = 4096  # A shorter run of a kernel does not repay the switch to CPython and back.
_MAX_BACKOFF = 1 << 20
_RECORDS_PER_MOVED_KEY = 16  # CPython processes this many records for each key whose state has moved.


class CompilationPolicy:
    """Decides how many records CPython processes before the next attempt to use a kernel."""

    def __init__(self) -> None:
        self.pending_count = WARM_UP_RECORD_COUNT
        self._backoff, self._retry_count, self._run_length = 1, _MIN_RETRY_RECORD_COUNT, 0
        self._is_warm = False
        self.description: str | None = None

    def observe_batch(self, batch: Batch, context: OperatorContext) -> None:
        """Loading LLVM is most of the cost of a first kernel, so the warm-up is shorter if other code has loaded it."""
        warm_up_count = WARM_UP_RECORD_COUNT // (
            64 if WarmUp.is_skipped else 16 if "llvmlite.binding" in sys.modules else 1
        )
        if not self._is_warm and WARM_UP_RECORD_COUNT - self.pending_count + len(batch) >= warm_up_count:
            self._is_warm, self.pending_count = True, 0
        # A debugger or trace must see every call.
        if context.subtask_context.trace or sys.gettrace() or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
            self.pending_count = max(self.pending_count, len(batch) + 1)

    def record_success(self, record_count: int, context: OperatorContext, partial_failure: str = "") -> None:
        self._run_length += record_count
        context.counters["compiled"] += record_count
        if record_count:
            self.description = partial_failure or COMPILED

    def record_abandonment(self, moved_key_count: int = 0) -> None:
        is_profitable = self._run_length >= _MIN_PROFITABLE_RUN
        self._backoff = max(1, self._backoff // 4) if is_profitable else min(8 * self._backoff, _MAX_BACKOFF)
        self.pending_count, self._run_length = max(self._backoff, _RECORDS_PER_MOVED_KEY * moved_key_count), 0
        if self._backoff >= _MIN_RETRY_RECORD_COUNT:
            self.description = "many records raise an exception, or need a NaN, an int beyond 64 bits or a long list"

    def record_failure(self, error: UnsupportedCodeError, moved_key_count: int = 0) -> None:
        """The types of the records or the state can change, so compilation is retried, ever more rarely."""
        self.description = str(error)
        self.pending_count = max(self._retry_count, _RECORDS_PER_MOVED_KEY * moved_key_count)
        self._retry_count *= 4


class CompiledOperator(Operator):
    """Wraps an interpreted operator, which owns the user's functions and the checkpointed form of the state."""

    accepts_packed_records = True

    def __init__(
        self,
        context: OperatorContext,
        create_inner: Callable[[OperatorContext], Operator],
        splits_tuple_keys: bool = False,
    ) -> None:
        """`splits_tuple_keys` allows a key selector's tuples to become the columns of a composite key."""
        self.context, self.inner = context, create_inner(context)
        self._splits_tuple_keys = splits_tuple_keys
        self._policy = CompilationPolicy()
        self._executor: Executor | None = None
        self._unprocessed_input: list[Batch] = []

    @property
    def deadline_ms(self) -> float:  # type: ignore[override]
        return self.inner.deadline_ms

    @property
    def watermark(self) -> int:
        return self.inner.watermark

    @watermark.setter
    def watermark(self, value: int) -> None:
        self.inner.watermark = value

    def describe_compilation(self) -> str | None:
        return self._policy.description

    def get_next_event_time(self) -> int | None:
        if self._executor and self._executor.has_state:
            return self._executor.get_next_event_time()
        return self.inner.get_next_event_time()

    def restore_state(self, restored_state: RestoredState) -> None:
        self.inner.restore_state(restored_state)

    def open(self) -> None:
        self.inner.open()

    def process_batch(self, batch: Batch) -> Iterator[Batch | WatermarkStatus]:
        policy = self._policy
        policy.observe_batch(batch, self.context)
        while True:
            has_state = self._executor is not None and self._executor.has_state
            if policy.pending_count or not (len(batch) or has_state):
                head = batch.slice_rows(0, policy.pending_count) if 0 < policy.pending_count < len(batch) else batch
                policy.pending_count = max(0, policy.pending_count - len(head))
                self._release_state()
                yield from self.inner.process_batch(head.unpack_records())
                record_count, update_count = len(head), len(head.watermark_updates.values)
            else:
                record_count, update_count = yield from self._run_executor(batch)
            if (record_count, update_count) == (len(batch), len(batch.watermark_updates.values)):
                return
            batch = _drop_processed_input(batch, record_count, update_count)
            if self.context.is_interrupted:
                self._unprocessed_input.append(batch)
                return

    def create_executor(self, *, opens_functions: bool = True) -> Executor:
        from tidegate.runtime.compiled.executors import create_executor  # Imports the compiler.

        return create_executor(self.inner, opens_functions, self._splits_tuple_keys)

    def _run_executor(self, batch: Batch) -> Generator[Batch, None, tuple[int, int]]:
        """Process a prefix of `batch`, and return its numbers of records and watermark updates."""
        try:
            self._executor = executor = self._executor or self.create_executor()
            head = batch.slice_rows(0, executor.max_rows) if len(batch) > executor.max_rows else batch
            if not executor.is_profitable(head):
                self._policy.pending_count = max(1, len(head), _RECORDS_PER_MOVED_KEY * self._release_state())
                return 0, 0
            execution = executor.prepare_batch(head)
        except UnsupportedCodeError as error:
            self._policy.record_failure(error, self._release_state())
            return 0, 0
        progress = yield from execution
        self._policy.record_success(progress.record_count, self.context, executor.partial_failure)
        if progress.is_abandoned:
            self._policy.record_abandonment(self._release_state())
        return progress.record_count, progress.update_count

    def _release_state(self) -> int:
        return self._executor.release_state() if self._executor else 0

    def on_deadline(self) -> Iterable[Batch | WatermarkStatus]:
        return self.inner.on_deadline()

    def flush_buffers(self) -> Iterable[Batch]:
        return self.inner.flush_buffers()

    def pop_unprocessed_input(self) -> list[Batch]:
        batches, self._unprocessed_input = self._unprocessed_input, []
        return [*self.inner.pop_unprocessed_input(), *batches]

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        segments = self._executor.snapshot_state() if self._executor and self._executor.has_state else []
        return [*segments, *self.inner.snapshot_state(barrier)]

    def close(self, finished: bool) -> None:
        self.inner.close(finished)


def _drop_processed_input(batch: Batch, record_count: int, update_count: int) -> Batch:
    positions, values = batch.watermark_updates
    updates = WatermarkUpdates(np.maximum(positions[update_count:] - record_count, 0), values[update_count:])
    return replace(batch.slice_rows(record_count, len(batch)), watermark_updates=updates)
