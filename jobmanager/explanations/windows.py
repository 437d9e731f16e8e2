"""Explains why the next window or timer has not fired."""

from collections.abc import Iterator

from tidegate.runtime.durations import FAR_FUTURE_TIME, MIN_TIME, format_duration, format_timestamp
from tidegate.runtime.formatting import format_approximate_duration, format_count
from tidegate.runtime.job_graph import Step
from tidegate.runtime.wire.status import Explanation, JobStatus, SplitStatus, StepMetrics, TimeStatus

_INACTIVE_SECONDS = 1
_LARGE_DELAY_MS = 60_000  # A shorter wait for `max_delay` is attributed to the lack of input.
_WARNING_CAUSES = {"empty_split", "quiet_split", "quiet_input", "max_delay"}


def explain_windows(job: JobStatus) -> Iterator[Explanation]:
    for step in job.list_steps():
        if step.keyed and (metrics := job.steps.get(step.name)) and (diagnosis := _diagnose_step(job, step, metrics)):
            yield Explanation("window", *diagnosis, step.name, warning=diagnosis[0] in _WARNING_CAUSES)


def _diagnose_step(job: JobStatus, step: Step, metrics: StepMetrics) -> tuple[str, str] | None:
    if step.kind == "window" and step.definition.startswith("Global") and metrics.records_in > metrics.records_out == 0:
        record_count_text = format_count(metrics.records_in, "record")
        return (
            "trigger",
            f"Step {step.name!r} has received {record_count_text}, and no key's trigger has fired.",
        )
    if job.state != "running":
        return None
    subject = f"The next {'window' if step.kind == 'window' else 'timer'} of {step.name!r}"
    if (due := metrics.next_event_time) is None or due > FAR_FUTURE_TIME:
        is_flush_deadline = step.columnar and "clock=processing" not in step.definition
        if metrics.next_processing_time is None or is_flush_deadline:
            return None
        seconds = max(1, metrics.next_processing_time / 1000 - job.updated)
        return "clock", f"{subject} fires in processing time, within {format_approximate_duration(seconds)}."
    watermark = metrics.watermark
    if watermark is not None and watermark >= due:  # `next_event_time` is sampled less often than the watermark.
        return (
            "firing",
            f"Step {step.name!r} is firing as the watermark advances, now at {format_timestamp(watermark)}.",
        )
    position = (
        "and there is none yet"
        if watermark is None
        else f"which is {format_approximate_duration((due - watermark) / 1000)} short"
    )
    cause, reason = _diagnose_watermark(job, step, due)
    return cause, f"{subject} needs the watermark at {format_timestamp(due)}, {position}. {reason}"


def _diagnose_watermark(job: JobStatus, step: Step, due: int) -> tuple[str, str]:
    """Return the cause that keeps the watermark of `step` below `due`, and a message with the fix."""
    upstream = {each.name: each for each in job.list_event_time_inputs(step)}
    subtasks = [worker.metrics.steps for worker in job.workers if worker.metrics]
    times = [time for steps in subtasks for name in upstream if (time := steps[name].time) and time.splits]
    if without_watermarks := next((time for time in times if time.follows == "end"), None):
        return "no_max_delay", (
            f"Step {without_watermarks.source!r} has no max_delay, so everything fires when its input ends. "
            "For earlier results, set max_delay."
        )
    slowest_splits = [(time, time.slowest) for time in times if time.slowest]
    time, split = min(
        slowest_splits, key=lambda candidate: _get_watermark_or_min(candidate[1].watermark), default=(None, None)
    )
    highest = max((_get_watermark_or_min(time.highest) for time in times), default=MIN_TIME)
    if (_get_watermark_or_min(split.watermark) if split else highest) >= due or not times:
        return _diagnose_channel(subtasks, step)
    if time and time.follows == "clock":
        return "clock", "It follows processing time."
    all_inactive = all(time.quiet == time.splits for time in times)
    if time and split and split.quiet_for > _INACTIVE_SECONDS and (highest >= due or not all_inactive):
        return _diagnose_inactive_split(time, split)
    if all_inactive and (delay_text := _describe_withholding_delay(subtasks, upstream, due)):
        return "max_delay", delay_text
    if all_inactive and any(time.advances_when_idle for time in times):
        return "quiet_input", "The input is idle, so after advance_when_idle the watermark follows processing time."
    if all_inactive or not (time and split):
        return "quiet_input", (
            "The input is idle, and only a later record advances event time. To advance it with processing time, "
            'set advance_when_idle on the source, such as advance_when_idle="30s". '
            "To fire everything now and finish, use `tidegate stop --drain`."
        )
    delay = f", less a max_delay of {format_duration(step.max_delay)}" if step.max_delay else ""
    origin_text = (
        f"{_describe_split(time, split)}, which has the lowest watermark"
        if sum(t.splits for t in times) > 1
        else repr(time.source)
    )
    return "event_time", f"It follows the latest time read from {origin_text}{delay}."


def _diagnose_inactive_split(time: TimeStatus, split: SplitStatus) -> tuple[str, str]:
    empty = not split.has_records and split.watermark is None
    state = "has had no records" + ("" if empty else f" for {format_approximate_duration(split.quiet_for)}")
    advice = (
        "To stop waiting for such a split, set idle_after on the source."
        if time.idle_after is None
        else f'It is marked idle after idle_after="{format_duration(time.idle_after)}". Lower that to wait less.'
    )
    return (
        "empty_split" if empty else "quiet_split",
        f"It is blocked by {_describe_split(time, split)}, which {state}. {advice}",
    )


def _diagnose_channel(subtasks: list[dict[str, StepMetrics]], step: Step) -> tuple[str, str]:
    channels = [channel for steps in subtasks if (channel := steps[step.name].slowest_input)]
    if not (channel := min(channels, key=lambda channel: _get_watermark_or_min(channel.watermark), default=None)):
        return "channel", "The sources have reached that time, and the watermark is propagating."
    return "channel", (
        f"The sources have reached that time, but the watermark is queued behind records on the channel from "
        f"{channel.step!r} on worker {channel.worker}. If this persists, speed up the bottleneck."
    )


def _describe_withholding_delay(
    subtasks: list[dict[str, StepMetrics]], upstream: dict[str, Step], due: int
) -> str | None:
    """Describe a `max_delay` that keeps the watermark below `due`, although its source has read far past `due`."""
    for steps in subtasks:
        for name, step in upstream.items():
            time, delay = steps[name].time, step.max_delay or 0
            if time and time.highest is not None and time.highest < due <= time.highest + delay - _LARGE_DELAY_MS:
                excess = format_approximate_duration((time.highest + delay - due) / 1000)
                return (
                    f"Step {time.source!r} has read records {excess} past that time, but the watermark lags them by "
                    f'max_delay="{format_duration(delay)}". For earlier results, lower max_delay.'
                )
    return None


def _describe_split(time: TimeStatus, split: SplitStatus) -> str:
    return f"split {split.name!r} of {time.source!r}"


def _get_watermark_or_min(watermark: int | None) -> int:
    return MIN_TIME if watermark is None else watermark
