"""An operator's runtime context: job settings, counters, and the handling of failed and rejected records."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from tidegate.runtime.durations import MIN_TIME
from tidegate.runtime.env import mask_secrets
from tidegate.runtime.errors import (
    DataError,
    Outage,
    PartialOutputError,
    TidegateError,
    UserCodeError,
    format_user_traceback,
    truncate_repr,
)
from tidegate.runtime.json_values import encode_json, encode_json_lines
from tidegate.runtime.rows import Records, to_rows
from tidegate.runtime.samples import SAMPLES_PER_REASON, create_sample, keep_latest_samples
from tidegate.runtime.source import Rejected
from tidegate.runtime.splits import Splits
from tidegate.runtime.wire.status import RecordSample
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.pickling import serialize_value
from tidegate.state.storage import Storage

_DEAD_LETTER_SCHEMA = pl.Schema(dict.fromkeys(("step", "reason", "detail", "record"), pl.String))
_PARTIAL_OUTPUT_HINT = (
    "The record cannot go to dead letters, because some of its results have already left the step. "
    "Validate it before the first yield."
)
_DEAD_LETTER_HINT = 'To send such records to dead letters and continue, use Job(on_error="dead_letters").'


@dataclass(frozen=True)
class SubtaskContext:
    """Settings and resources shared by a worker's operators during one attempt of a job."""

    job: str
    run: str
    attempt: int
    subtask: int
    parallelism: int
    directory: Path  # For job files other than checkpoints. May be local to this host.
    clock: Callable[[], float]  # Seconds since the epoch. Virtual in tests, so use no other time source.
    dead_letter_errors: bool = False
    fresh: bool = False
    trace: bool = False
    batch_size: int | None = None  # A fixed source batch size. By default, it adapts to the processing time.
    restored_watermark: int = MIN_TIME  # The maximum watermark of the keyed steps in the restored checkpoint.
    memory_manager: MemoryManager = field(default_factory=MemoryManager)
    shared_storage: Storage | None = None  # Visible to every host. None if the job runs only on this host.
    # The error for each (step, field) that an expression has read as null, because no record has had the field yet.
    missing_field_errors: dict[tuple[str, str], str] = field(default_factory=dict)

    def check_missing_fields(self) -> None:
        """Called before a snapshot, so that the nulls of a misspelled field are never committed."""
        for message in self.missing_field_errors.values():
            raise DataError(message)


@dataclass
class OperatorContext:
    """The context of one step in one subtask.

    `counters` are summed over subtasks and attempts, exactly once. Those named `max_...` keep the maximum instead.
    """

    step: str
    subtask_context: SubtaskContext
    write_dead_letters: Callable[[pl.DataFrame], None]
    output_tags: frozenset[str] = frozenset()  # The outputs that have a consumer.
    splits: Splits = field(default_factory=Splits)  # The splits of the chain's source, if it has one.
    counters: Counter[str] = field(default_factory=Counter)
    gauges: dict[str, float] = field(default_factory=dict)
    samples: list[RecordSample] = field(default_factory=list)  # Emptied by each metrics report.
    seen_fields: set[str] = field(default_factory=set)  # The columns of the frames that expressions have read.
    is_interrupted: bool = False  # A barrier is waiting. See `Operator.pop_unprocessed_input`.
    # False while a downstream watermark may be ahead of this subtask's, so that any record may be late there.
    is_output_aligned: Callable[[], bool] = field(default=lambda: True)

    def get_processing_time(self) -> int:
        """Return the processing time in milliseconds."""
        return int(self.subtask_context.clock() * 1000)

    def print_trace(self, event: str) -> None:
        """Print a trace event. The caller must check `subtask_context.trace` first."""
        print(f"[{self.step}] {event}")

    def update_max_counter(self, counter: str, value: int) -> None:
        self.counters[counter] = max(self.counters[counter], value)

    def sample_records(self, reason: str, detail: str, records: Records) -> None:
        self._add_samples(reason, mask_secrets(detail), _encode_records_as_json(records[-SAMPLES_PER_REASON:]))

    def _add_samples(self, reason: str, masked_detail: str, texts: list[str]) -> None:
        now = self.subtask_context.clock()
        new_samples = (create_sample(now, self.step, reason, masked_detail, text) for text in texts)
        self.samples = keep_latest_samples([*self.samples, *new_samples])

    def send_to_dead_letters(self, reason: str, detail: str, records: Records) -> None:
        detail, texts = mask_secrets(detail), _encode_records_as_json(records)
        self._add_samples(reason, detail, texts[-SAMPLES_PER_REASON:])
        columns = [self.step, reason, detail]
        constants = (pl.lit(value, pl.String).alias(name) for name, value in zip(_DEAD_LETTER_SCHEMA, columns))
        self.counters["dead_letters"] += len(records)
        pickles = pl.Series("pickled", map(_pickle_record, to_rows(records)), pl.Binary).bin.encode("base64")
        self.write_dead_letters(pl.Series("record", texts, pl.String).to_frame().select(*constants, "record", pickles))

    def handle_record_error(self, error: Exception, record: Any) -> None:
        """Handle an `error` raised by user code on `record`: send the record to dead letters if enabled, or raise."""
        has_partial_output = isinstance(error, PartialOutputError)
        error = error.args[0] if has_partial_output else error
        if isinstance(error, MemoryError):
            error.add_note(f"on the record {truncate_repr(record)}")
        if isinstance(error, Outage | MemoryError):
            raise error
        cause = str(error) if isinstance(error, TidegateError) else format_user_traceback(error)
        if has_partial_output or not self.subtask_context.dead_letter_errors:
            hint = _PARTIAL_OUTPUT_HINT if has_partial_output else _DEAD_LETTER_HINT
            error_type = DataError if isinstance(error, TidegateError) else UserCodeError
            possible_causes = "".join(f"\n{text}" for text in self.subtask_context.missing_field_errors.values())
            raise error_type(
                f"Step {self.step!r} failed on the record {truncate_repr(record)}\n{cause}\n{hint}{possible_causes}"
            ) from None
        self.counters["rejected"] += 1
        self.send_to_dead_letters("error", cause, [record])

    def reject_input(self, rejected: Rejected, records: Records | None = None) -> None:
        """Send malformed input, or the `records` parsed from it, to dead letters if enabled, or raise `DataError`."""
        message = f"{rejected.where}: {rejected.reason}"
        if not self.subtask_context.dead_letter_errors:
            raise DataError(f"{message}\n  {rejected.text[:500]}\n{_DEAD_LETTER_HINT}")
        self.counters["rejected"] += 1
        self.send_to_dead_letters("rejected", message, [rejected.text] if records is None else records)


def _pickle_record(record: Any) -> bytes | None:
    """Return the record for `DeadLetterSource`, or None if only its JSON form is needed or possible."""
    try:
        return None if type(record) is str else serialize_value(record)
    except Exception:
        return None


def _encode_records_as_json(records: Records) -> list[str]:
    if isinstance(records, pl.DataFrame) and pl.Object not in records.dtypes:
        return encode_json_lines(records).decode().split("\n")[:-1]
    return [encode_json(record, strict=False).decode() for record in to_rows(records)]
