"""Reads the splits of a source that are assigned to one subtask."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from zlib import crc32

from tidegate.compiler.warm_up import WarmUp
from tidegate.runtime.batch import Batch
from tidegate.runtime.batch_sizing import BatchSizer
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.pacing import TARGET_SECONDS, Pacer
from tidegate.runtime.source import ReadContext, Reader, Source
from tidegate.runtime.split_scheduler import SplitScheduler
from tidegate.runtime.splits import SplitState
from tidegate.runtime.time.alignment import WatermarkAligner
from tidegate.runtime.udf_calls import translate_connector_errors
from tidegate.state.segments import RestoredState, Segment

_SAMPLE_RECORD_COUNT = 200  # After this many records, the progress gives an estimate of their total number.
_LARGE_RECORD_COUNT = 300_000
_MAX_BATCH_SIZE = 1 << 17
_DISCOVERY_PAUSE_FACTOR = 4  # Of the duration of a discovery, so that listing many files cannot starve the reads.
_MAX_DISCOVERY_PAUSE_MS = 10_000
_THROTTLE_POLL_SECONDS = 0.01
# A rate-limited source emits at this interval. Smaller batches would saturate a core.
_RATE_LIMIT_QUANTUM_SECONDS = 0.05
_MAX_SPLITS_FOR_FULL_READS = 8
_EXPLORATORY_READ_SIZE = 256
_SMALL_READ_SIZE = 2000


@dataclass
class SourceScan:
    """A source and its scan options."""

    source: Source[Any]
    splits: Sequence[str] = ()  # The splits of a bounded source, listed once so that all subtasks agree.
    rate: float | None = None  # Records per second, over all subtasks.
    columns: Sequence[str] | None = None  # The required columns, or None for all.


class SourceOperator(Operator):
    def __init__(self, context: OperatorContext, scan: SourceScan) -> None:
        super().__init__(context)
        self.deadline_ms = 0
        self.exhausted = False
        # The lowest `backlog_watermark` of the subtasks that feed the same steps.
        self.alignment_watermark: int | None = None
        self._scan, self._source, self._splits = scan, scan.source, context.splits
        self._known_splits: set[str] = set()  # The splits of all subtasks.
        self._scheduler = SplitScheduler(is_bounded=scan.source.bounded)
        self._next_discovery_ms = 0.0
        self._pacer = Pacer(max_row_limit=_MAX_BATCH_SIZE)
        self._sizer = BatchSizer(context.subtask_context.memory_manager, _MAX_BATCH_SIZE)
        self._token_bucket = (0.0, context.subtask_context.clock())  # (available records, last refill time).
        self._aligner = WatermarkAligner(scan.source.bounded)
        self._uncommitted_positions: dict[int, dict[str, Any]] = {}
        self._draining = False
        self._poll_budget_seconds = 0.0  # Polling gets as much time as the splits that have records.
        self._read_context = create_read_context(context)
        self._read_context.columns = scan.columns

    def restore_state(self, restored_state: RestoredState) -> None:
        self._read_context.saved = [segment.load_value() for segment in restored_state.iter_segments("source")]
        entries = sorted(
            (entry for segment in restored_state.iter_segments("splits") for entry in segment.load_value()),
            key=lambda e: e[0],
        )
        entries.sort(key=lambda entry: entry[2])  # Unfinished splits first, so that they are distributed evenly.
        self._known_splits.update(name for name, *_ in entries)
        for name, position, ended, watermarks, generator_states in entries[
            restored_state.subtask :: restored_state.parallelism
        ]:
            self._splits[name] = SplitState(
                name, position, ended, watermarks=watermarks, generator_states=generator_states
            )

    def check_connector(self) -> None:
        with translate_connector_errors(self.context):
            self._source.setup(self._read_context)
            self._source.splits()

    def open(self) -> None:
        with translate_connector_errors(self.context):
            self._source.setup(self._read_context)
            for split in self._splits.values():
                if split.ended:
                    self._source.check_ended(split.name, split.position)
        if self._source.bounded:
            new_splits = [name for name in self._scan.splits if name not in self._known_splits]
            self._known_splits.update(new_splits)
            for name in new_splits[self.context.subtask_context.subtask :: self.context.subtask_context.parallelism]:
                self._splits[name] = SplitState(name)
        for split in self._splits.values():
            if not split.ended:
                self._scheduler.add_readable_split(split)

    def drain_input(self) -> None:
        """End the input at the current position, which fires every open window."""
        self._draining, self.deadline_ms = True, 0

    @property
    def backlog_watermark(self) -> int | None:
        """The lowest watermark among this subtask's splits that have unread input."""
        backlogged_splits = () if self.exhausted else filter(self._aligner.has_backlog, self._splits.values())
        return min((split.watermark for split in backlogged_splits), default=None)

    def get_progress(self) -> tuple[int, int] | None:
        split_progress = [self._source.progress(name, split.position) for name, split in self._splits.items()]
        if not self._source.bounded or None in split_progress:
            return None
        return sum(progress[0] for progress in split_progress if progress), sum(
            progress[1] for progress in split_progress if progress
        )

    def on_deadline(self) -> Iterator[Batch]:
        now = self.context.get_processing_time()
        if not self._source.bounded and now >= self._next_discovery_ms and self._discover_splits(now):
            yield Batch([])
        if self._draining or (not self._scheduler and (self._source.bounded or not self._source.gains_splits)):
            self.exhausted, self.deadline_ms = True, math.inf
            yield Batch.from_watermark(MAX_TIME)
            return
        self.deadline_ms = 0
        yield from self._poll_splits(now)
        if (starved := self._scheduler.find_starved_split(now / 1000)) and (limit := self._get_read_limit(starved)):
            yield from self._read_split(starved, min(limit, _EXPLORATORY_READ_SIZE))
        if (split := self._scheduler.find_lowest_watermark_split()) and (limit := self._get_read_limit(split)):
            yield from self._read_split(split, limit)
            self._poll_budget_seconds = self.context.subtask_context.clock() - split.last_read_at
        elif not self._draining and (self._scheduler or (not self._source.bounded and self._source.gains_splits)):
            self._poll_budget_seconds = _THROTTLE_POLL_SECONDS
            self.deadline_ms = min(
                self._scheduler.next_poll_time_ms,
                now + _THROTTLE_POLL_SECONDS * 1000 if split else math.inf,
                math.inf if self._source.bounded else self._next_discovery_ms,
            )

    def _poll_splits(self, now: int) -> Iterator[Batch]:
        """Read the splits that were caught up and are due."""
        clock = self.context.subtask_context.clock
        deadline = clock() + min(self._poll_budget_seconds, TARGET_SECONDS)
        while self._scheduler.next_poll_time_ms <= now:
            if limit := self._get_read_limit(split := self._scheduler.pop_split_to_poll()):
                yield from self._read_split(split, limit)
            else:
                self._scheduler.add_readable_split(split)
            if clock() > deadline:
                return

    @property
    def _batch_size(self) -> int:
        return self.context.subtask_context.batch_size or min(self._pacer.row_limit, self._sizer.row_limit)

    def _get_read_limit(self, split: SplitState) -> int:
        """Return the number of records to request from `split`, or 0 if the rate or the alignment pauses it."""
        if self._aligner.must_pause(split, self.alignment_watermark):
            return 0
        limit = self._apply_rate_limit(self._batch_size)
        if len(self._splits) <= _MAX_SPLITS_FOR_FULL_READS:
            return limit
        # A split's watermark is initially unknown, so its first reads are small.
        return min(limit, _EXPLORATORY_READ_SIZE << 4 * min(split.read_count, 8))

    def _skip_warm_ups_if_large(self) -> None:
        amount_read, total_amount = self.get_progress() or (0, 0)
        if amount_read and self.context.counters["read"] * total_amount / amount_read >= _LARGE_RECORD_COUNT:
            WarmUp.is_skipped = True

    def _discover_splits(self, now: int) -> bool:
        is_first_discovery = not self._next_discovery_ms
        with translate_connector_errors(self.context):
            new_splits = [name for name in self._source.splits() if name not in self._known_splits]
        end = self.context.get_processing_time()
        pause_ms = min(_DISCOVERY_PAUSE_FACTOR * (end - now), _MAX_DISCOVERY_PAUSE_MS)
        self._next_discovery_ms = max(now + self._source.discovery_interval_ms, end + pause_ms)
        self._known_splits.update(new_splits)
        subtask_context = self.context.subtask_context
        # Subtasks discover a split at different times, so its owner must depend only on its name.
        assigned_splits = [
            name
            for name in new_splits
            if _hash_split_name(name) % subtask_context.parallelism == subtask_context.subtask
        ]
        for name in assigned_splits:
            self._splits[name] = SplitState(name)
            self._scheduler.add_readable_split(self._splits[name])
        return is_first_discovery or bool(assigned_splits)

    def _apply_rate_limit(self, limit: int) -> int:
        if self._scan.rate is None:
            return limit
        rate = self._scan.rate * len(self._splits) / max(1, len(self._known_splits))
        (tokens, last_refill), now = self._token_bucket, self.context.subtask_context.clock()
        self._token_bucket = (min(tokens + (now - last_refill) * rate, max(1, rate * TARGET_SECONDS)), now)
        return (
            min(limit, int(self._token_bucket[0]))
            if self._token_bucket[0] >= max(1, rate * _RATE_LIMIT_QUANTUM_SECONDS)
            else 0
        )

    def _read_split(self, split: SplitState, limit: int) -> Iterator[Batch]:
        started = self.context.subtask_context.clock()
        with translate_connector_errors(self.context):
            split.reader = split.reader or self._source.open(split.name, split.position, self._read_context)
            chunk = split.reader.read(limit)
            split.position = split.reader.position()
        split.last_read_at = started
        if chunk is None:
            split.ended, split.chunk = True, None
            self._splits.ended_names.append(split.name)
            self._scheduler.reschedule_split(split, has_records=False)
            self._close_reader(split)
            yield Batch([], split_id=split.name)
            return
        for rejected in chunk.rejected:
            self.context.reject_input(rejected)
        record_count = len(chunk.records) + len(chunk.rejected)
        caught_up = not record_count and not chunk.waiting
        split.caught_up_since = (
            (started if split.caught_up_since is None else split.caught_up_since) if caught_up else None
        )
        split.caught_up_until = max(split.caught_up_until, started - chunk.unconfirmed_seconds)
        split.chunk, split.read_count = chunk, split.read_count + bool(record_count)
        self.context.counters["read"] += record_count
        self._token_bucket = (self._token_bucket[0] - record_count, self._token_bucket[1])
        self._aligner.record_read(split, record_count)
        split.max_read_size = max(split.max_read_size, record_count)
        # A reader may cap its reads, so a small read implies an empty backlog only if an earlier read was larger.
        if limit < self._batch_size or 2 * record_count <= min(limit, split.max_read_size, _SMALL_READ_SIZE):
            split.last_drained_at = started
        split.has_possibly_late_records = False
        if self.context.counters["read"] - record_count < _SAMPLE_RECORD_COUNT <= self.context.counters["read"]:
            self._skip_warm_ups_if_large()
        if len(chunk.records):
            self._sizer.measure_records(chunk.records)
        if len(chunk.records) or chunk.watermark is not None:
            yield Batch(chunk.records, split_id=split.name)
        self._scheduler.reschedule_split(split, has_records=bool(record_count))
        if record_count:
            split.chunk = None
            # Late records are output with all columns, and tend to cluster, so disable pruning for the next read.
            self._read_context.columns = None if split.has_possibly_late_records else self._scan.columns
            self._pacer.record_increment(self.context.subtask_context.clock() - started, record_count)

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        splits = self._splits.values()
        self._uncommitted_positions[barrier.checkpoint] = {
            split.name: split.position for split in splits if split.reader
        }
        segments = [
            Segment.from_value(
                "splits", [(s.name, s.position, s.ended, s.watermarks, s.generator_states) for s in splits]
            )
        ]
        with translate_connector_errors(self.context):
            source_state = self._source.save()
        return segments if source_state is None else [*segments, Segment.from_value("source", source_state)]

    def notify_checkpoint_complete(self, checkpoint_id: int) -> None:
        with translate_connector_errors(self.context):
            for name, position in self._uncommitted_positions.get(checkpoint_id, {}).items():
                if reader := self._splits[name].reader:
                    reader.commit(position)
        self._uncommitted_positions = {
            pending_id: positions
            for pending_id, positions in self._uncommitted_positions.items()
            if pending_id > checkpoint_id
        }

    def close(self, finished: bool) -> None:
        for split in self._splits.values():
            self._close_reader(split, force=True)

    def _close_reader(self, split: SplitState, force: bool = False) -> None:
        # A reader that overrides `commit` stays open, to be notified of the checkpoint with its final position.
        if split.reader and (force or type(split.reader).commit is Reader.commit):
            with translate_connector_errors(self.context):
                split.reader.close()
            split.reader = None


def create_read_context(context: OperatorContext) -> ReadContext:
    """Return a context whose storage is private to the step and the run."""
    subtask_context = context.subtask_context
    directory = f"sources/{subtask_context.run}/{sha256(context.step.encode()).hexdigest()[:12]}"
    shared = subtask_context.shared_storage and subtask_context.shared_storage.get_subdirectory(directory)
    return ReadContext(subtask_context.directory / directory, shared=shared, attempt=subtask_context.attempt)


def _hash_split_name(name: str) -> int:
    """Hash a split name so that numbered splits, such as partitions, are assigned round-robin."""
    stem = name.rstrip("0123456789")
    return crc32(stem.encode(errors="replace")) + int(name[len(stem) :][-9:] or 0)
