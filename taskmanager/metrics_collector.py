"""Collects the metrics of a worker's subtasks. It reads totals that are updated per batch, with no per-record cost."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.operators.time import TimestampOperator
from tidegate.runtime.splits import SplitState
from tidegate.runtime.time.watermarks import Ingestion
from tidegate.runtime.wire.status import (
    ChannelStatus,
    RecordSample,
    SplitStatus,
    StepMetrics,
    TimeStatus,
    WorkerMetrics,
)
from tidegate.taskmanager.chained_operator import ChainedOperator
from tidegate.taskmanager.subtask import Subtask

_SAMPLE_INTERVAL_SECONDS = 0.5
_SAMPLE_COUNT = 6  # Rates and ratios are averaged over this many sample intervals.


class _Sample(NamedTuple):
    time: float
    steps: dict[str, StepMetrics]
    blocked: dict[str, float]


class MetricsCollector:
    def __init__(self) -> None:
        self._samples = deque[_Sample](maxlen=_SAMPLE_COUNT + 1)

    def collect_metrics(self, subtasks: list[Subtask], now: float) -> WorkerMetrics:
        operators = [chained for subtask in subtasks for chained in _list_step_operators(subtask)]
        for chained in operators:
            chained.metrics.compilation = chained.operator.describe_compilation()
        blocked = {subtask.head.name: subtask.blocked_seconds for subtask in subtasks}
        if not self._samples or now - self._samples[-1].time >= _SAMPLE_INTERVAL_SECONDS:
            for subtask in subtasks:
                self._update_sampled_metrics(subtask, now)
            self._samples.append(
                _Sample(now, {chained.name: replace(chained.metrics) for chained in operators}, blocked)
            )
        source_progress = [
            subtask.head.call_operator(subtask.source.get_progress) for subtask in subtasks if subtask.source
        ]
        known_progress = [progress for progress in source_progress if progress]
        return WorkerMetrics(
            steps={
                chained.name: replace(chained.metrics, gauges=dict(chained.operator.context.gauges))
                for chained in operators
            },
            blocked=blocked,
            counters={chained.name: dict(chained.operator.context.counters) for chained in operators},
            progress=(sum(read for read, _ in known_progress), sum(size for _, size in known_progress))
            if known_progress == source_progress
            else None,
        )

    def _update_sampled_metrics(self, subtask: Subtask, now: float) -> None:
        """Update the metrics that are too expensive to compute for every report."""
        head = subtask.head
        head.metrics.slowest_input = _find_slowest_input(subtask)
        if subtask.source:
            ages = [now - split.last_drained_at for split in subtask.source.context.splits.values() if not split.ended]
            head.metrics.keeps_up = max(ages) < _SAMPLE_INTERVAL_SECONDS * _SAMPLE_COUNT if ages else None
        for chained in _list_step_operators(subtask):
            operator, metrics = chained.operator, chained.metrics
            metrics.next_event_time = operator.get_next_event_time()
            if isinstance(operator, TimestampOperator):
                metrics.time = _build_time_status(head.name, operator)
            elif chained is head and subtask.gate:
                metrics.next_processing_time = int(operator.deadline_ms) if operator.deadline_ms < MAX_TIME else None
            if self._samples:
                sample_time, steps, blocked = self._samples[0]
                previous, seconds = steps[chained.name], now - sample_time
                metrics.rate_in = (metrics.records_in - previous.records_in) / seconds
                metrics.rate_out = (metrics.records_out - previous.records_out) / seconds
                metrics.load = min(1, (metrics.busy - previous.busy) / seconds)
                metrics.back_pressure = min(1, (subtask.blocked_seconds - blocked[head.name]) / seconds)


def pop_samples(subtasks: list[Subtask]) -> list[RecordSample]:
    samples = []
    for subtask in subtasks:
        for chained in _list_step_operators(subtask):
            samples += chained.operator.context.samples
            chained.operator.context.samples.clear()
    return samples


def _list_step_operators(subtask: Subtask) -> list[ChainedOperator]:
    return subtask.operators[:-1]  # The last operator is the dead-letter sink.


def _find_slowest_input(subtask: Subtask) -> ChannelStatus | None:
    if not subtask.gate:
        return None
    valve = subtask.gate.watermark_combiner.valve
    channel_watermarks = [
        (valve.watermarks[each.combiner_index], each.channel)
        for each in subtask.gate.inputs.values()
        if each.combiner_index in valve.active_channels
    ]
    if not (aligned_channels := [entry for entry in channel_watermarks if entry[0] >= valve.output_watermark]):
        return None
    watermark, channel = min(aligned_channels, key=lambda entry: entry[0])
    return ChannelStatus(subtask.inputs[channel.edge].source, channel.sender, _get_watermark_or_none(watermark))


def _build_time_status(source: str, assigner: TimestampOperator) -> TimeStatus:
    strategy, step = assigner.strategy, assigner.context.step
    splits = [split for split in assigner.context.splits.values() if not split.ended]

    def get_watermark(split: SplitState) -> int:
        return split.watermarks.get(step, MIN_TIME)

    def is_active(split: SplitState) -> bool:
        idle = strategy.idle_after is not None and split.caught_up_seconds * 1000 >= strategy.idle_after
        return not idle and get_watermark(split) >= assigner.watermark

    has_no_watermarks = strategy.max_delay is None and strategy.generator is None
    slowest = min(filter(is_active, splits), key=get_watermark, default=None)
    return TimeStatus(
        source,
        len(splits),
        sum(split.caught_up_seconds > 1 for split in splits),
        SplitStatus(
            slowest.name,
            _get_watermark_or_none(get_watermark(slowest)),
            slowest.read_count > 0,
            slowest.caught_up_seconds,
        )
        if slowest
        else None,
        _get_watermark_or_none(max(map(get_watermark, splits), default=MIN_TIME)),
        strategy.idle_after,
        "clock" if isinstance(strategy.time, Ingestion) else "end" if has_no_watermarks else "records",
        strategy.advance_when_idle is not None,
    )


def _get_watermark_or_none(watermark: int) -> int | None:
    return None if watermark == MIN_TIME else watermark
