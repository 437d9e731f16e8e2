"""Runs a user's job in the simulator, with and without crashes, and compares what it commits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from tidegate.api.job import Job
from tidegate.cluster.simulation import Fault, SimulationResult, draw_faults, simulate_job
from tidegate.connectors.memory import CollectSink
from tidegate.planner.nodes.connectors import Scan
from tidegate.runtime.errors import JobFailed, PlanError, truncate_repr
from tidegate.runtime.formatting import format_count
from tidegate.runtime.json_values import to_json_value
from tidegate.runtime.operators.sink import SinkOperator
from tidegate.runtime.rows import to_rows
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.runtime.wire.messages import JobSpec

type _RecordCounts = Counter[tuple[str, str]]  # Counts by sink name and record.

_BATCH_COUNT = 60  # Per worker, so that a job of any size has many fault injection points.
_CHECKPOINT_COUNT = 10
_MIN_CHECKPOINT_INTERVAL = 0.03  # In simulated seconds.
_MAX_EXAMPLES = 3


@dataclass
class CrashReport:
    """The result of `crash_test`. It is true if the output never changed. Otherwise its repr shows a difference."""

    runs: int
    restarts: int
    changes: dict[int, str] = field(default_factory=dict)  # By seed.

    def __bool__(self) -> bool:
        return not self.changes

    def __repr__(self) -> str:
        runs = f"{format_count(self.runs, 'run')} with {format_count(self.restarts, 'restart')}"
        if not self.changes:
            return f"The output was the same in {runs}."
        seed, change = next(iter(self.changes.items()))
        return f"The output changed in {len(self.changes)} of {runs}. With seed {seed}:\n{change}"


def crash_test(job: Job, *, seeds: Iterable[int] = range(10), crashes: int = 3) -> CrashReport:
    """Run a job once for each seed, with up to `crashes` processes killed, and compare with a fault-free run.

    It runs in this process, under a simulated clock. Its sources must be bounded. Its sinks are not opened.
    """
    if not isinstance(job, Job):
        raise PlanError(f"crash_test takes a tg.Job that has not been run, not {truncate_repr(job)}.")
    for node, step_name in job._plan_builder.step_names.items():
        if isinstance(node, Scan) and not node.source.bounded:
            raise PlanError(
                f"crash_test needs bounded input, but {step_name.text!r} is unbounded. Read a list or a file."
            )
    spec, executable = job._build_job_spec()
    initial_run, expected = _simulate_job(spec, executable, 0)
    if initial_run.status.state == "failed":
        raise JobFailed(f"Job {job.name!r} failed without any crash. {initial_run.status.error}")
    batch_size = initial_run.status.records_read // spec.settings.parallelism // _BATCH_COUNT + 1
    checkpoint_interval = max(_MIN_CHECKPOINT_INTERVAL, initial_run.seconds / _CHECKPOINT_COUNT)
    spec = replace(spec, settings=replace(spec.settings, batch_size=batch_size, checkpoint_every=checkpoint_interval))
    baseline, actual = _simulate_job(spec, executable, 0)
    if actual != expected:
        cause = (
            "It changed even without a crash: it depends on randomness, the clock, a global or the order of arrival."
        )
        return CrashReport(1, 0, {0: "\n".join([cause, *_format_differences(expected, actual)])})
    report = CrashReport(0, 0)
    for seed in seeds:
        outcome, actual = _simulate_job(
            spec, executable, seed, draw_faults(seed, baseline.injection_point_counts, crashes, kinds=("crash",))
        )
        report.runs, report.restarts = report.runs + 1, report.restarts + outcome.status.restarts
        if outcome.status.state == "failed":
            report.changes[seed] = f"The job failed. {outcome.status.error}"
        elif actual != expected:
            advice = "Store a function's data in state, such as a tg.ValueState, not in attributes or globals."
            report.changes[seed] = "\n".join([*_format_differences(expected, actual), advice])
    return report


def _simulate_job(
    spec: JobSpec, executable: ExecutablePlan, seed: int, faults: Iterable[Fault] = ()
) -> tuple[SimulationResult, _RecordCounts]:
    with TemporaryDirectory(prefix="tidegate-") as directory:
        names = [step.name for step in spec.steps if step.kind == "sink"]
        sinks = {name: CollectSink(f"{directory}/{index}") for index, name in enumerate(names)}
        factories = executable.factories | {name: partial(SinkOperator, sink=sink) for name, sink in sinks.items()}
        executable = replace_field(executable, factories=factories)
        outcome = simulate_job(
            spec, executable, Path(directory, "home"), seed=seed, faults=faults, timeout=float("inf")
        )
        records = (
            (name, record) for name, sink in sinks.items() for batch in sink.read_batches() for record in to_rows(batch)
        )
        return outcome, Counter((name, repr(_round_floats(to_json_value(record)))) for name, record in records)


def _round_floats(value: Any) -> Any:
    """The last bits of a float sum depend on batch boundaries."""
    if isinstance(value, dict):
        return {name: _round_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_round_floats, value))
    return float(f"{value:.10g}") if isinstance(value, float) else value


def _format_differences(expected: _RecordCounts, actual: _RecordCounts) -> Iterable[str]:
    for label, records in (("missing", expected - actual), ("extra", actual - expected)):
        if records:
            yield f"{format_count(records.total(), f'{label} record')}, such as:"
            yield from (f"  {record[:300]} in {sink!r}" for sink, record in sorted(records)[:_MAX_EXAMPLES])
