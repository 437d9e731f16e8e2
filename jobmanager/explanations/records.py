"""Explains why records are missing from the results."""

from collections import Counter
from collections.abc import Iterator

from tidegate.runtime.durations import format_duration
from tidegate.runtime.formatting import format_count
from tidegate.runtime.job_graph import Step
from tidegate.runtime.wire.status import Explanation, JobStatus


def explain_flow(job: JobStatus) -> Iterator[Explanation]:
    """Report the sources that have emitted no record, and the steps that have dropped every record."""
    if job.state not in ("running", "finished"):
        return
    # A step before a hash exchange may be a pre-aggregation, which buffers its output.
    buffering_steps = {edge.source for step in job.list_steps() for edge in step.inputs if edge.routing == "hash"}
    for step in job.list_steps():
        totals = Counter(job.step_totals.get(step.name))
        if step.name not in job.steps or totals["emitted"] or totals["read"]:
            continue
        if step.kind == "source":
            advice = " Check its input location and start position." * (job.state == "running")
            text = f"Step {step.name!r} has read no records.{advice}"
            yield Explanation("input", "no_input", text, step.name, warning=not job.records_read)
        elif totals["received"] and step.kind == "transform" and not step.keyed and step.name not in buffering_steps:
            text = f"Step {step.name!r} has received {format_count(totals['received'], 'record')} and emitted none."
            yield Explanation("input", "all_dropped", text, step.name, warning=not job.records_written)


def compute_sufficient_max_delays(job: JobStatus, step: Step) -> dict[str, int]:
    """Return, by timestamp step, the `max_delay` under which no record would have been late for `step`."""
    if not (missed_by := job.step_totals.get(step.name, {}).get("max_missed_by")):
        return {}
    # The first step with event time on each path assigns it.
    delays = {
        each.name: each.max_delay + missed_by
        for each in job.list_event_time_inputs(step)
        if each.max_delay is not None and not any(edge.timed for edge in each.inputs)
    }
    # If no record was behind its own split's watermark, idleness made them late, which any source can cause.
    names = [name for name in delays if job.step_totals.get(name, {}).get("batches_behind_watermark")]
    return {name: delays[name] for name in names or delays}


def _explain_late_records(job: JobStatus) -> Iterator[Explanation]:
    """Report each step separately, because one record can be late for several."""
    outcomes = {"late": "came too late for any window", "partly_late": "missed some sliding windows"}
    steps = [step for step in job.list_steps() if any(map(job.step_totals.get(step.name, {}).get, outcomes))]
    for step in steps:
        counts = {text: count for name, text in outcomes.items() if (count := job.step_totals[step.name].get(name))}
        late_text = ", and ".join(f"{format_count(count, 'record')} {text}" for text, count in counts.items())
        has_several_sources = sum(each.kind == "source" for each in job.list_steps()) > 1
        options = [
            f'max_delay="{format_duration(delay)}"{f" on {name!r}" * has_several_sources}'
            for name, delay in compute_sufficient_max_delays(job, step).items()
        ]
        pronoun = "it" if sum(counts.values()) == 1 else "them all"
        advice = f" {' and '.join(options)} would have kept {pronoun}." if options else ""
        prefix = f"In step {step.name!r}, " * (len(steps) > 1)
        yield Explanation("records", "late", f"{prefix}{late_text}.{advice}", step.name, warning=True)


def explain_losses(job: JobStatus) -> Iterator[Explanation]:
    yield from _explain_late_records(job)
    if job.rejected_records:
        text = f"{format_count(job.rejected_records, 'record')} could not be read or processed."
        yield Explanation("records", "rejected", text, warning=True)
    if job.wild_timestamps:
        text = f"{format_count(job.wild_timestamps, 'timestamp')} far in the future did not advance the watermark."
        yield Explanation("records", "wild_timestamps", text, warning=True)
    if job.dead_letters:
        text = f"{format_count(job.dead_letters, 'dead letter')} in {job.dead_letter_folder}"
        yield Explanation("records", "dead_letters", text, warning=True)
