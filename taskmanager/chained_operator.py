"""Wraps one operator of a chain: records its metrics, and forwards its output downstream."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.durations import MAX_TIME, MIN_TIME, format_timestamp
from tidegate.runtime.errors import Outage, TidegateError, UserCodeError
from tidegate.runtime.job_graph import MAIN_OUTPUT
from tidegate.runtime.metrics import OperatorMetrics
from tidegate.runtime.operator import Operator
from tidegate.runtime.pacing import Pacer
from tidegate.runtime.wire.status import StepMetrics
from tidegate.taskmanager.in_flight import PendingOutput
from tidegate.taskmanager.record_writer import RecordWriter, copy_mutable_records

type Work = Iterator[Work | None]  # Yields nested work to run first, or None where the subtask may be suspended.


def flatten_work(work: Work) -> Iterator[None]:
    """Run `work` and its nested work on an explicit stack, so that the length of a chain does not limit recursion."""
    stack = [work]
    while stack:
        for nested in stack[-1]:
            if nested is not None:
                stack.append(nested)
                break
            yield None
        else:
            stack.pop()


class ChainedOperator:
    def __init__(self, operator: Operator, *, traces_watermark: bool = False) -> None:
        self.operator = operator
        self.name = operator.context.step
        self.metrics = StepMetrics()
        self.targets: defaultdict[str, list[ChainedOperator | RecordWriter]] = defaultdict(list)  # By output tag.
        self.pending_output = PendingOutput(operator.context.subtask_context.memory_manager)
        self.emitted_watermark = MIN_TIME
        self._output_pacer = Pacer()
        self._traces_watermark = traces_watermark
        self._clock = operator.context.subtask_context.clock
        self._user_metrics = OperatorMetrics(operator.context.counters, operator.context.gauges)

    def call_operator[T](self, action: Callable[[], T]) -> T:
        """Call `action`, and attribute its duration, user metrics and exceptions to this operator."""
        started = self._clock()
        self._user_metrics.make_current()
        try:
            return action()
        except TidegateError, Outage:
            raise
        except OSError as error:
            raise Outage(f"Step {self.name!r}: {error}") from None
        except MemoryError as error:
            notes = getattr(error, "__notes__", ())
            raise MemoryError(" ".join([f"Step {self.name!r} ran out of memory", *notes])) from None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            raise UserCodeError(f"Step {self.name!r} failed\n{traceback.format_exc().rstrip()}") from None
        finally:
            self.metrics.busy += self._clock() - started

    def process_element(self, element: Batch | WatermarkStatus) -> Work:
        if isinstance(element, WatermarkStatus):
            if element.is_idle:
                yield from self.run_and_emit(self.operator.flush_buffers)
            yield from self.emit_element(element)
            return
        if element.is_packed and not self.operator.accepts_packed_records:
            element = self.call_operator(element.unpack_records)
        self.metrics.records_in += len(element)
        self.operator.context.counters["received"] += len(element)
        if len(element.watermark_updates.values):
            self.metrics.watermark = int(element.watermark_updates.values[-1])
        if self._traces_watermark:
            yield from self._process_with_trace(element)
        else:
            yield from self.run_and_emit(lambda: self.operator.process_batch(element))

    def pop_unprocessed_input(self) -> list[Batch]:
        """Return the input that the interrupted operator skipped. It is counted when it is processed again."""
        batches = self.operator.pop_unprocessed_input()
        record_count = sum(map(len, batches))
        self.metrics.records_in -= record_count
        self.operator.context.counters["received"] -= record_count
        return batches

    def _process_with_trace(self, batch: Batch) -> Work:
        """Split `batch` at each watermark update, so that the trace shows the output that each watermark causes."""
        start = 0
        for position, value in zip(*(part.tolist() for part in batch.watermark_updates)):
            if position > start:
                yield from self._process_and_flush(batch.slice_rows(start, position).drop_watermark_updates())
            self.operator.context.print_trace(
                f"watermark {format_timestamp(value)}" if value < MAX_TIME else "end of input"
            )
            yield from self._process_and_flush(Batch.from_watermark(value))
            start = position
        yield from self._process_and_flush(batch.slice_rows(start, len(batch)).drop_watermark_updates())

    def _process_and_flush(self, batch: Batch) -> Work:
        yield from self.run_and_emit(lambda: self.operator.process_batch(batch))
        yield from self.run_and_emit(self.operator.flush_buffers)

    def run_and_emit(self, action: Callable[[], Iterable[Batch | WatermarkStatus]]) -> Work:
        outputs = self.call_operator(lambda: iter(action()))
        while (element := self.call_operator(lambda: next(outputs, None))) is not None:
            if self.operator.has_keyed_output and isinstance(element, Batch) and element.output_tag == MAIN_OUTPUT:
                self.pending_output.append_batch(element)
                yield from self.emit_pending_output()
            else:
                yield from self.emit_element(element)
                yield None

    def emit_pending_output(self) -> Work:
        """Emit in increments of bounded duration, until a barrier interrupts the operator."""
        while self.pending_output and not self.operator.context.is_interrupted:
            started, batch = self._clock(), self.pending_output.pop_rows(self._output_pacer.row_limit)
            yield from self.emit_element(replace(batch, keys=None))
            yield None
            if len(batch) == self._output_pacer.row_limit:
                self._output_pacer.record_increment(self._clock() - started)

    def emit_element(self, element: Batch | WatermarkStatus) -> Work:
        if isinstance(element, WatermarkStatus):
            for targets in self.targets.values():
                yield from self._deliver_element(targets, element)
            return
        self.metrics.records_out += len(element)
        self.operator.context.counters["emitted"] += len(element)
        if element.output_tag != MAIN_OUTPUT:
            yield from self._deliver_element(
                self.targets.get(element.output_tag, []), replace(element, output_tag=MAIN_OUTPUT)
            )
            return
        if len(element.watermark_updates.values):
            self.metrics.watermark = self.emitted_watermark = int(element.watermark_updates.values[-1])
        for output_tag, targets in self.targets.items():
            if output_tag == MAIN_OUTPUT or len(element.watermark_updates.values):
                yield from self._deliver_element(
                    targets, element if output_tag == MAIN_OUTPUT else element.drop_records()
                )

    def _deliver_element(self, targets: list[ChainedOperator | RecordWriter], element: Batch | WatermarkStatus) -> Work:
        for target in targets:
            target_element = (
                element
                if target is targets[-1] or isinstance(element, WatermarkStatus)
                else copy_mutable_records(element)
            )
            if isinstance(target, ChainedOperator):
                yield target.process_element(target_element)
            else:
                self.call_operator(lambda: target.send_element(target_element))  # noqa: B023


def find_running_step(frame: FrameType | None) -> str | None:
    """Return the name of the step in whose call the stack `frame` runs, if any."""
    while frame and frame.f_code is not ChainedOperator.call_operator.__code__:
        frame = frame.f_back
    return frame.f_locals["self"].name if frame else None
