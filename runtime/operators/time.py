"""Assigns timestamps to records and generates a watermark per split. Both depend only on the data."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from zlib import crc32

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, WatermarkStatus, WatermarkUpdates, to_int_array
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, MIN_TIME, parse_duration_ms
from tidegate.runtime.errors import DataError, UserCodeError, format_user_traceback, truncate_repr
from tidegate.runtime.fields import Field, read_fields
from tidegate.runtime.operator import Operator
from tidegate.runtime.source import Rejected
from tidegate.runtime.splits import SplitState
from tidegate.runtime.time.outliers import MaxTimestampTracker
from tidegate.runtime.time.timestamps import extract_nanos, to_millis
from tidegate.runtime.time.valve import WatermarkCombiner
from tidegate.runtime.time.watermarks import Ingestion, SourceTime, SourceWatermarks, WatermarkGenerator
from tidegate.runtime.time_representation import TimeRepresentation, TimeUnit
from tidegate.runtime.udf_calls import call_per_record

_DEFAULT_PERIOD_MS = 50
_SPLITS_PER_PERIOD_MS = 10  # Each period visits every split, so many splits extend it.
_PAST_JUMP_WAIT_SECONDS = 2  # How long a caught-up split waits for the record that would refute a jump.
_SPLIT_HASH_BITS = 20
_TIME_LIMIT = 2**60  # Durations can be added to timestamps below this without overflow.


@dataclass(frozen=True)
class WatermarkStrategy:
    time: Field | Ingestion | SourceTime
    max_delay: int | None
    generator: WatermarkGenerator | None
    unit: TimeUnit | None
    format: str | None
    tz: str | None
    idle_after: int | None
    advance_when_idle: int | None
    max_jump: int
    is_unbounded: bool
    follows_source: bool  # The step's input is the source itself, so its records are those of the source's chunk.
    assigns_nanos: bool = False
    assigns_sequence_numbers: bool = False


class TimestampOperator(Operator):
    accepts_packed_records = True

    def __init__(self, context: OperatorContext, strategy: WatermarkStrategy) -> None:
        super().__init__(context)
        self._strategy = strategy
        self._combiner = WatermarkCombiner()
        self._channels: dict[str, int] = {}  # Channel index by split name, for the splits that have not ended.
        self._known_split_count = self._ended_split_count = 0
        self._generators: dict[str, WatermarkGenerator] = {}
        self._status = WatermarkStatus(is_idle=False)
        self._period = (
            parse_duration_ms(strategy.generator.every, minimum=1) if strategy.generator else _DEFAULT_PERIOD_MS
        )
        if strategy.generator or strategy.is_unbounded or isinstance(strategy.time, Ingestion):
            self.deadline_ms = context.get_processing_time() + self._period

    @property
    def strategy(self) -> WatermarkStrategy:
        return self._strategy

    def open(self) -> None:
        self._add_splits()

    def _add_splits(self) -> None:
        if self._known_split_count < len(self.context.splits):
            first_index, self._known_split_count = self._known_split_count, len(self.context.splits)
            for name, split in islice(self.context.splits.items(), first_index, None):
                if not split.ended:
                    watermark = split.watermarks.setdefault(self.context.step, MIN_TIME)
                    self._channels[name] = self._combiner.add_input(watermark=watermark)

    def process_batch(self, batch: Batch) -> Iterator[Batch | WatermarkStatus]:
        self._add_splits()
        yield from self._drop_ended_splits()
        split = self.context.splits.get(batch.split_id)
        if len(batch) or (split and split.chunk):
            assert split and split.chunk, "Records must keep their split_id until timestamps are assigned."
            if len(batch) or split.chunk.watermark is not None:
                yield from self._set_idle(split, False)
            yield self._advance_watermark(self._assign_event_time(batch, split))
        if batch.watermark_updates.get_final_watermark(MIN_TIME) == MAX_TIME:
            self.deadline_ms = float("inf")
            yield from self._emit_status(False)
            yield self._advance_watermark(Batch.from_watermark(MAX_TIME))
        elif self._strategy.is_unbounded:
            yield from self._emit_status(not self._combiner.valve.active_channels or self._combiner.ended)

    def _drop_ended_splits(self) -> Iterator[Batch]:
        """Check `Splits.ended_names`, because an upstream step may drop the empty batch that signals a split's end."""
        ended_names = self.context.splits.ended_names[self._ended_split_count :]
        self._ended_split_count += len(ended_names)
        for name in filter(self._channels.__contains__, ended_names):
            updates = self._combiner.apply_updates(
                self._channels.pop(name), WatermarkUpdates.from_single_update(0, MAX_TIME)
            )
            if not self._combiner.ended:  # MAX_TIME is emitted only when the source itself sends it.
                yield self._advance_watermark(Batch([], watermark_updates=updates))

    def on_deadline(self) -> Iterator[Batch | WatermarkStatus]:
        now = self.context.get_processing_time()
        self.deadline_ms = now + max(self._period, len(self._channels) // _SPLITS_PER_PERIOD_MS)
        caught_up_ms = self._measure_caught_up_ms()
        for name, channel in self._channels.items():
            split = self.context.splits[name]
            if split.ended:
                continue
            watermark = self._get_periodic_watermark(split, now, is_advancing=bool(caught_up_ms))
            if watermark is not None and watermark > split.watermarks[self.context.step]:
                split.watermarks[self.context.step] = watermark
                if caught_up_ms and not self._strategy.generator:  # An idle split's watermark would be ignored.
                    yield from self._set_idle(split, False)
                yield self._advance_watermark(
                    Batch(
                        [],
                        watermark_updates=self._combiner.apply_updates(
                            channel, WatermarkUpdates.from_single_update(0, watermark)
                        ),
                    )
                )
            idle_after = self._strategy.idle_after
            is_idle = bool(caught_up_ms) or (idle_after is not None and split.caught_up_seconds * 1000 >= idle_after)
            # With `advance_when_idle`, an outage makes a split active again, which stops the watermark.
            if is_idle or caught_up_ms is not None:
                yield from self._set_idle(split, is_idle)
        if self._status.is_idle and caught_up_ms:
            yield self._status._replace(caught_up_ms=caught_up_ms)

    def _measure_caught_up_ms(self) -> int | None:
        """Return the value for `WatermarkStatus.caught_up_ms`."""
        if (threshold := self._strategy.advance_when_idle) is None or not self._channels:
            return None
        elapsed_ms = int(min(self.context.splits[name].caught_up_seconds for name in self._channels) * 1000)
        return elapsed_ms if elapsed_ms >= threshold else 0

    def _get_periodic_watermark(self, split: SplitState, now: int, *, is_advancing: bool) -> int | None:
        if isinstance(self._strategy.time, Ingestion):
            return now - 1
        if not self._strategy.generator:
            return self._confirm_jump(split, now, is_advancing=is_advancing)
        try:
            watermark = self._get_generator(split).on_periodic(now)
        except Exception as error:
            raise UserCodeError(f"Step {self.context.step!r} failed\n{format_user_traceback(error)}") from None
        self._save_generator(split)
        return None if watermark is None else min(int(watermark), MAX_TIME - 1)

    def _confirm_jump(self, split: SplitState, now: int, *, is_advancing: bool) -> int | None:
        """Return the watermark of a split. If it has no next record, the wall clock can confirm a pending jump."""
        if self._strategy.max_delay is None or split.caught_up_since is None:
            return None
        with self._open_tracker(split) as tracker:
            has_waited = split.caught_up_seconds >= _PAST_JUMP_WAIT_SECONDS
            if is_advancing if tracker.max_timestamp == MIN_TIME else has_waited:
                now = min([now, *tracker.pending_jumps])  # A time in the past does not contradict the wall clock.
            tracker.confirm_jump_near(now)
        return tracker.max_timestamp - self._strategy.max_delay - 1

    def _set_idle(self, split: SplitState, idle: bool) -> Iterator[Batch | WatermarkStatus]:
        updates = self._combiner.set_idle(self._channels[split.name], idle)
        if not idle:
            yield from self._emit_status(False)
        if len(updates.values):
            yield self._advance_watermark(Batch([], watermark_updates=updates))
        yield from self._emit_status(self._combiner.is_idle)

    def _emit_status(self, idle: bool) -> Iterator[WatermarkStatus]:
        can_advance = idle and self._strategy.advance_when_idle is not None and bool(self._channels)
        if (status := WatermarkStatus(idle, caught_up_ms=0 if can_advance else None)) != self._status:
            self._status = status
            yield status

    def _advance_watermark(self, batch: Batch) -> Batch:
        updates = batch.watermark_updates.filter_increasing(self.watermark)
        self.watermark = updates.get_final_watermark(self.watermark)
        return replace(batch, watermark_updates=updates)

    def _assign_event_time(self, batch: Batch, split: SplitState) -> Batch:
        assert split.chunk
        record_count = len(batch)
        batch = self._extract_timestamps(batch, split) if record_count else replace(batch, timestamps=to_int_array())
        if self._strategy.assigns_sequence_numbers:
            batch = replace(batch, sequence_numbers=self._generate_sequence_numbers(split, len(batch)))
        batch, watermarks = self._generate_watermarks(batch, split)
        if watermarks is None:
            return batch
        assert batch.timestamps is not None
        has_possibly_late_records = self._has_possibly_late_records(batch.timestamps, watermarks)
        self.context.counters["batches_behind_watermark"] += has_possibly_late_records
        split.has_possibly_late_records = self._strategy.follows_source and (
            has_possibly_late_records or self._may_be_late_after_idleness(batch.timestamps)
        )
        if split.has_possibly_late_records and split.chunk.whole and len(batch) == record_count:
            batch = replace(batch, records=split.chunk.whole())
        update_positions = np.flatnonzero(watermarks[1:] != watermarks[:-1]) + 1
        # The first watermark may also be new, such as after a restore.
        update_positions = np.concatenate((to_int_array([0]), update_positions))
        split.watermarks[self.context.step] = int(watermarks[-1])
        updates = self._combiner.apply_updates(
            self._channels[split.name], WatermarkUpdates(update_positions, watermarks[update_positions])
        )
        return replace(batch, record_watermarks=watermarks[:-1], watermark_updates=updates)

    def _generate_sequence_numbers(self, split: SplitState, count: int) -> IntArray:
        """Return numbers that order records by their index in the split, and then by a hash that identifies it."""
        state = split.generator_states.setdefault(self.context.step, {})
        start = state.get("record_count", 0)
        state["record_count"] = start + count
        step = 1 << _SPLIT_HASH_BITS
        split_hash = crc32(f"{self.context.step}/{split.name}".encode(errors="replace")) % step
        return np.arange(start * step + split_hash, (start + count) * step, step)

    def _has_possibly_late_records(self, timestamps: IntArray, watermarks: IntArray) -> bool:
        if not len(timestamps) or (earliest := timestamps.min()) > max(
            watermarks[-1], self.context.subtask_context.restored_watermark
        ):
            return False
        return bool(
            earliest <= self.context.subtask_context.restored_watermark or (timestamps <= watermarks[:-1]).any()
        )

    def _may_be_late_after_idleness(self, timestamps: IntArray) -> bool:
        """The watermarks of this and later steps do not wait for a new or idle split, so they can be ahead of it."""
        if not (self._strategy.is_unbounded and len(timestamps)):
            return False
        return not self.context.is_output_aligned() or bool(timestamps.min() <= self.watermark)

    def _extract_timestamps(self, batch: Batch, split: SplitState) -> Batch:
        assert split.chunk
        strategy = self._strategy
        if isinstance(strategy.time, Ingestion):
            now = max(self.context.get_processing_time(), split.watermarks[self.context.step] + 1)
            return replace(batch, timestamps=np.full(len(batch), now), time_representation="utc")
        if isinstance(strategy.time, SourceTime):
            if split.chunk.times is None:
                raise DataError(f"Step {self.context.step!r}: the source has no timestamps. Pass a field as `time=`.")
            return replace(batch, timestamps=np.fromiter(split.chunk.times, np.int64), time_representation="utc")
        record_count = len(batch)
        batch, [values] = read_fields([strategy.time], batch, self.context)
        representation: TimeRepresentation | None
        generator_state = split.generator_states.setdefault(self.context.step, {})
        try:
            timestamps, representation = to_millis(
                values, unit=strategy.unit or generator_state.get("unit"), tz=strategy.tz, format=strategy.format
            )
        except DataError as error:
            raise DataError(f"The time field {strategy.time} in {split.name or 'the input'}: {error}") from None
        if representation == "ms":
            # From now on, a value that appears to be in another unit is an outlier, not an error.
            generator_state["unit"] = representation
        numbers = timestamps.fill_null(MIN_TIME).to_numpy()
        batch = replace(batch, timestamps=numbers, time_representation=representation)
        if strategy.assigns_nanos:
            nanos = extract_nanos(values, unit=strategy.unit or "ms", format=strategy.format)
            batch = replace(batch, timestamp_nanos=nanos.to_numpy() if nanos.max() else None)
        if not len(numbers) or (numbers.min() > -_TIME_LIMIT and numbers.max() < _TIME_LIMIT):
            return batch
        is_valid = (numbers > -_TIME_LIMIT) & (numbers < _TIME_LIMIT)
        aligned = strategy.follows_source and len(batch) == record_count
        if aligned and split.chunk.whole:
            batch, split.chunk.whole = replace(batch, records=split.chunk.whole()), None
        invalid_indices = np.flatnonzero(~is_valid)
        for index, record in zip(invalid_indices.tolist(), batch.take_rows(invalid_indices).to_rows()):
            if aligned and split.chunk.is_tombstone and split.chunk.is_tombstone(index):
                continue
            location = split.chunk.locate(index) if aligned and split.chunk.locate else f"Step {self.context.step!r}"
            value = values[index].to_list() if isinstance(values[index], pl.Series) else values[index]
            reason = (
                "is empty"
                if value is None
                else f"holds {truncate_repr(value)}, which is not a time (see `time_format=`)"
            )
            self.context.reject_input(
                Rejected(location, f"the time field {strategy.time} {reason}.", repr(record)), [record]
            )
        return batch.filter_rows(is_valid)

    def _generate_watermarks(self, batch: Batch, split: SplitState) -> tuple[Batch, IntArray | None]:
        """Return the split's watermark before each record and after the last, or None if it has none."""
        assert batch.timestamps is not None and split.chunk
        strategy, previous_watermark = self._strategy, split.watermarks[self.context.step]
        if isinstance(strategy.time, Ingestion):
            return batch, np.append(
                batch.timestamps - 1, batch.timestamps[-1] - 1 if len(batch) else previous_watermark
            )
        if isinstance(strategy.generator, SourceWatermarks):
            next_watermark = (
                previous_watermark
                if split.chunk.watermark is None
                else max(previous_watermark, min(split.chunk.watermark, MAX_TIME - 1))
            )
            return batch, np.append(np.full(len(batch), previous_watermark), next_watermark)
        if strategy.generator:
            generator, timestamps = self._get_generator(split), iter(batch.timestamps.tolist())
            generated, kept_indices = call_per_record(
                lambda row: _normalize_watermark(generator.on_event(row, next(timestamps))),
                batch.to_rows(),
                self.context,
            )
            self._save_generator(split)
            return batch if kept_indices is None else batch.take_rows(kept_indices), np.maximum.accumulate(
                to_int_array([previous_watermark, *generated])
            )
        if strategy.max_delay is None:
            return batch, None
        horizon = self.context.get_processing_time() + strategy.max_jump if strategy.is_unbounded else MAX_TIME
        with self._open_tracker(split) as tracker:
            watermarks = tracker.observe_timestamps(batch.timestamps, horizon)
        lag = strategy.max_delay + 1
        if watermarks[0] < previous_watermark + lag:  # At the start, and after a restore with a longer delay.
            np.maximum(watermarks, previous_watermark + lag, out=watermarks)
        watermarks -= lag
        return batch, watermarks

    @contextmanager
    def _open_tracker(self, split: SplitState) -> Iterator[MaxTimestampTracker]:
        """Load the split's tracker from its checkpointed state, and store it again on exit."""
        state = split.generator_states.setdefault(self.context.step, {})
        tracker = MaxTimestampTracker(self._strategy.max_delay or 0, self._strategy.max_jump)
        tracker.max_timestamp, tracker.pending_jumps = state.get("latest", MIN_TIME), state.get("suspects", [])
        yield tracker
        state.update(latest=tracker.max_timestamp, suspects=tracker.pending_jumps)
        self.context.counters["wild"] += tracker.outlier_count

    def _get_generator(self, split: SplitState) -> WatermarkGenerator:
        if split.name not in self._generators:
            assert self._strategy.generator
            generator = self._generators[split.name] = copy.deepcopy(self._strategy.generator)
            vars(generator).update(split.generator_states.get(self.context.step, {}).get("generator", {}))
        return self._generators[split.name]

    def _save_generator(self, split: SplitState) -> None:
        attributes = vars(self._generators[split.name]).items()
        saved = {name: value for name, value in attributes if not callable(value)}
        split.generator_states.setdefault(self.context.step, {})["generator"] = saved


def _normalize_watermark(watermark: int | None) -> int:
    return MIN_TIME if watermark is None else min(int(watermark), MAX_TIME - 1)
