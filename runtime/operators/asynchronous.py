"""Map with an `async def` function. Calls run concurrently, also across batches, and results keep the input order."""

import asyncio
import inspect
import math
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from tidegate.runtime.batch import Batch, to_int_array
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, format_duration
from tidegate.runtime.errors import UserCodeError, format_user_traceback
from tidegate.runtime.operator import Operator
from tidegate.runtime.ownership.copies import clone_record

_POLL_INTERVAL_MS = 2  # Milliseconds.

type _Outcome = tuple[Any, Exception | None]


class AsyncMapOperator(Operator):
    """The calls run on an event loop in another thread. None is in flight at a checkpoint, so there is no state."""

    def __init__(
        self, context: OperatorContext, function: Any, concurrency: int, timeout: int, across_batches: bool
    ) -> None:
        super().__init__(context)
        self._across_batches = across_batches
        self._function, self._concurrency, self._timeout = function, concurrency, timeout
        self._in_flight: deque[tuple[Batch, Future[list[_Outcome]]]] = deque()
        self._in_flight_count = 0  # The number of records in `_in_flight`.
        self._semaphore = asyncio.Semaphore(concurrency)
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        options = {"loop_factory": lambda: self._loop}
        self._thread = threading.Thread(target=asyncio.run, args=[self._stopping.wait()], kwargs=options, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._call_hook("open"), self._loop).result()

    def close(self, finished: bool) -> None:
        if self._thread is None:
            return
        for _, future in self._in_flight:
            future.cancel()
        try:
            asyncio.run_coroutine_threadsafe(self._call_hook("close"), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(self._timeout / 1000)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for batch_slice in batch.iter_slices(self._concurrency):
            batch_slice = batch_slice.with_records(rows := batch_slice.to_rows())
            self._in_flight.append((batch_slice, asyncio.run_coroutine_threadsafe(self._call_all(rows), self._loop)))
            self._in_flight_count += len(batch_slice)
            # Queue extra calls, so that one slow call blocks few.
            yield from self._emit_completed(2 * self._concurrency)
        if not self._across_batches or batch.watermark_updates.get_final_watermark(0) == MAX_TIME:
            yield from self.flush_buffers()

    def on_deadline(self) -> Iterator[Batch]:
        return self._emit_completed(math.inf)

    def flush_buffers(self) -> Iterator[Batch]:
        return self._emit_completed(-1)

    def _emit_completed(self, max_in_flight: float) -> Iterator[Batch]:
        """Yield the completed slices in order, blocking until at most `max_in_flight` records are in flight."""
        while self._in_flight and (self._in_flight_count > max_in_flight or self._in_flight[0][1].done()):
            batch_slice, future = self._in_flight.popleft()
            self._in_flight_count -= len(batch_slice)
            outcomes = future.result()
            for record, (_, error) in zip(batch_slice.records, outcomes):
                if error is not None:
                    self.context.handle_record_error(error, record)
            kept_indices = [index for index, (_, error) in enumerate(outcomes) if error is None]
            yield batch_slice.take_rows(to_int_array(kept_indices), [outcomes[index][0] for index in kept_indices])
        self.deadline_ms = self.context.get_processing_time() + _POLL_INTERVAL_MS if self._in_flight else math.inf

    async def _call_all(self, records: list[Any]) -> list[_Outcome]:
        return await asyncio.gather(*map(self._call_function, records))

    async def _call_function(self, record: Any) -> _Outcome:
        async with self._semaphore:
            try:
                async with asyncio.timeout(self._timeout / 1000) as timeout:
                    return clone_record(await self._function(record)), None
            except asyncio.CancelledError as error:
                if (task := asyncio.current_task()) and task.cancelling():  # The operator is closing.
                    raise
                # The function awaited a task that something else cancelled.
                return None, RuntimeError("An awaited task was cancelled.").with_traceback(error.__traceback__)
            except Exception as error:
                timeout_error = TimeoutError(
                    f"The call took more than {format_duration(self._timeout)}. To allow it, increase timeout=."
                )
                return None, timeout_error if timeout.expired() else error

    async def _call_hook(self, name: str) -> None:
        """Call `open` or `close` on the event loop, where an asynchronous client must be created."""
        hook = getattr(getattr(self._function, "__self__", self._function), name, None)
        try:
            if hook and inspect.isawaitable(pending := hook()):
                await pending
        except Exception as error:
            raise UserCodeError(
                f"Step {self.context.step!r} failed in {name}()\n{format_user_traceback(error)}"
            ) from None
