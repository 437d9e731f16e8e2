"""Runs a pipeline in the calling thread, one record, watermark or clock advance at a time."""

import secrets
from collections import deque
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import msgspec

from tidegate.api.event_time import TimeField
from tidegate.api.job import Job
from tidegate.api.stream import Stream
from tidegate.api.testing.driver import CallbackSink, HarnessDriver, ManualSourceOperator
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.physical import PhysicalOperator, build_job_spec
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError, TidegateError
from tidegate.runtime.metrics import sum_user_counters
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.rows import to_frame
from tidegate.runtime.source import Chunk, ReadContext, Source
from tidegate.runtime.time.watermarks import Ingestion, SourceWatermarks


class Harness:
    """A job whose input and clock a test controls. When a call returns, all of its effects are complete.

    `now` is the processing time at the start, in milliseconds. `on_error` is as for `Job`.
    """

    def __init__(self, *, now: int | datetime = 0, on_error: Literal["fail", "dead_letters"] = "fail") -> None:
        self.dead_letters: list[dict[str, Any]] = []  # Each has `step`, `reason`, `detail` and `record`.
        self._job = Job("test", on_error=on_error)
        self._start_ms, self._has_ended = _to_epoch_ms(now), False
        self._inputs: list[Input] = []
        self._driver: HarnessDriver | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver and not self._has_ended:
            self._has_ended = True
            self._driver.close(finished=False)

    def input(self, time: TimeField | None = None, *, table: bool = False, **time_options: Any) -> Input:
        """Return a stream to send records into. With `table`, dicts become rows, as from a file source.

        `time` and the other options are those of `Job.read`. With no `max_delay`, watermarks are sent manually.
        """
        self._check_not_started()
        is_manual = not (
            time is None or isinstance(time, Ingestion) or {"max_delay", "watermarks"} & time_options.keys()
        )
        options = time_options | ({"watermarks": SourceWatermarks()} if is_manual else {})
        source = _ManualSource(table)
        self._inputs.append(new_input := Input(self, self._job.read(source, time, **options), source, is_manual))
        return new_input

    def output[T](self, stream: Stream[T]) -> Output[T]:
        """Collect the records of a stream."""
        self._check_not_started()
        if not isinstance(stream, Stream) or stream._job is not self._job:
            raise PlanError(f"output takes a stream that comes from this harness's inputs, not {stream!r}.")
        records: list[T] = []
        stream.write(CallbackSink(lambda new_records: records.extend(new_records)))
        return Output(records)

    def advance(self, duration: Duration) -> None:
        """Advance processing time, and fire the timers and windows that become due."""
        driver = self._ensure_driver()
        driver.advance_clock(driver.now + parse_duration_ms(duration))

    def restart(self) -> None:
        """Take a checkpoint, and restore it with new copies of the functions, as after a crash."""
        self._ensure_driver().restart_subtasks()

    def end(self) -> None:
        """End every input, which fires every event-time window and timer."""
        for input_stream in self._inputs:
            input_stream._send_chunk(None)
        driver, self._has_ended = self._ensure_driver(), True
        driver.take_checkpoint(is_last=True)
        driver.close(finished=True)

    @property
    def counters(self) -> dict[str, int]:
        """The values of the job's `tg.Counter`s."""
        return sum_user_counters(self._driver.counters) if self._driver else {}

    def _check_not_started(self) -> None:
        if self._driver:
            raise PlanError("The harness is running. Create all inputs and outputs before the first record is sent.")

    def _ensure_driver(self) -> HarnessDriver:
        if self._has_ended:
            raise TidegateError("The harness has ended. Create a new one.")
        self._driver = self._driver or self._create_driver()
        return self._driver

    def _create_driver(self) -> HarnessDriver:
        if not any(node.is_sink for node in self._job._plan_builder.step_names):
            raise PlanError("The harness has no output. Call harness.output(stream) before sending records.")
        plan = self._job._build_physical_plan()
        manual_operators = {
            node.name: input_stream._build_operator()
            for node in plan.logical_plan.nodes
            for input_stream in self._inputs
            if isinstance(node, Scan) and node.source is input_stream._source
        }
        plan = replace(plan, operators=plan.operators | manual_operators)
        spec, executable = build_job_spec(self._job.name, plan, self._job._config, secrets.token_bytes())
        dead_letters = self.dead_letters
        dead_letter_sink = CallbackSink(
            lambda rows: dead_letters.extend({**row, "record": msgspec.json.decode(row.record)} for row in rows)
        )
        return HarnessDriver(spec, executable, dead_letter_sink, self._start_ms, Path())


class Input(Stream[Any]):
    """A stream whose records a test sends."""

    def __init__(self, harness: Harness, stream: Stream[Any], source: Source[Any], has_manual_watermarks: bool) -> None:
        super().__init__(stream._job, stream._edges)
        self._harness, self._source, self._has_manual_watermarks = harness, source, has_manual_watermarks
        self._chunks = deque[Chunk | None]()

    def _build_operator(self) -> PhysicalOperator:
        chunks = self._chunks  # Captured by a function, so that a deep copy of the plan shares the queue.
        return PhysicalOperator(partial(ManualSourceOperator, get_queue=lambda: chunks))

    def send(self, *records: Any) -> None:
        """Send records, as one batch."""
        if records:
            copies = list(map(clone_record, records))
            self._send_chunk(Chunk(to_frame(copies) if self._source.tabular else copies))

    def watermark(self, time: int | datetime) -> None:
        """Declare that no later record has a timestamp at or before `time`, which is in milliseconds."""
        if not self._has_manual_watermarks:
            raise PlanError("Only an input with `time=` and no max_delay or watermarks accepts manual watermarks.")
        self._send_chunk(Chunk([], watermark=_to_epoch_ms(time)))

    def _send_chunk(self, chunk: Chunk | None) -> None:
        driver = self._harness._ensure_driver()
        self._chunks.append(chunk)
        driver.run_until_idle()


class Output[T]:
    """The records that a stream has emitted."""

    def __init__(self, records: list[T]) -> None:
        self._records = records

    def take(self) -> list[T]:
        """Return the records that were emitted since the last call."""
        new_records, self._records[:] = self._records.copy(), []
        return new_records


class _ManualSource(Source[Any]):
    """The source of an `Input` in the logical plan. A `ManualSourceOperator` replaces its operator."""

    bounded = False

    def __init__(self, is_tabular: bool) -> None:
        self.tabular = is_tabular

    def open(self, split: str, position: Any, context: ReadContext) -> NoReturn:
        raise PlanError("A harness's input has records only in that harness. Use harness.output(stream).")

    def describe(self) -> str:
        return "input"


def _to_epoch_ms(time: int | datetime) -> int:
    if isinstance(time, datetime):
        since_epoch = time.replace(tzinfo=time.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
        return since_epoch // timedelta(milliseconds=1)
    if not isinstance(time, int):
        raise PlanError(f"A time is a datetime or an integer number of epoch milliseconds, not {time!r}.")
    return time
