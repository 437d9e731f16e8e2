"""Worker metrics and job status. `--json` prints these, so the field names are public."""

from typing import Literal

from msgspec import Struct, field

from tidegate.runtime.job_graph import Chain, Step
from tidegate.state.manifest import Counters

type JobState = Literal[
    "waiting",
    "starting",
    "running",
    "restarting",
    "finishing",
    "finished",
    "failed",
    "cancelled",
    "stopped",
    "interrupted",
]
TERMINAL_STATES = frozenset({"finished", "failed", "cancelled", "stopped", "interrupted"})


class SplitStatus(Struct):
    name: str
    watermark: int | None
    has_records: bool
    quiet_for: float  # Seconds for which the split has been caught up with no new records.


class TimeStatus(Struct):
    """The status of a timestamp step's splits in one subtask."""

    source: str
    splits: int  # The number of splits that have not ended.
    quiet: int  # The number of those that are caught up.
    slowest: SplitStatus | None  # The split that determines the watermark. None if all are idle.
    highest: int | None  # The maximum split watermark.
    idle_after: int | None
    follows: Literal["records", "clock", "end"]  # What advances the watermark.
    advances_when_idle: bool = False


class ChannelStatus(Struct):
    step: str  # The sending step.
    worker: int
    watermark: int | None


class StepMetrics(Struct):
    """One step in one subtask. Totals cover the current attempt. Rates and ratios cover the last few seconds."""

    records_in: int = 0
    records_out: int = 0
    busy: float = 0  # Seconds in the step itself.
    watermark: int | None = None
    rate_in: float = 0
    rate_out: float = 0
    load: float = 0  # The fraction of the worker's time spent in the step.
    back_pressure: float = 0  # The fraction of time for which its chain is blocked by a downstream chain.
    gauges: dict[str, float] = field(default_factory=dict)  # User-defined gauges.
    barrier: int = 0  # The last checkpoint for which it took a snapshot.
    next_event_time: int | None = None  # The watermark at which its next window or timer fires.
    next_processing_time: int | None = None
    compilation: str | None = None  # "compiled", or why its functions run in CPython. None until that is known.
    keeps_up: bool | None = None  # For a source with unfinished splits: whether each was recently caught up.
    time: TimeStatus | None = None
    slowest_input: ChannelStatus | None = None


class LongCall(Struct):
    """A long-running call that blocks a worker's metrics reports."""

    seconds: float
    step: str | None
    where: str | None  # The line of the user's code.


class WorkerMetrics(Struct):
    steps: dict[str, StepMetrics] = field(default_factory=dict)
    blocked: dict[str, float] = field(default_factory=dict)  # By the head of each chain: seconds waiting for credit.
    counters: Counters = field(default_factory=dict)
    progress: tuple[int, int] | None = None  # (input read, total input), if known.


class WorkerStatus(Struct):
    name: str
    pid: int
    host: str
    job: str | None = None
    metrics: WorkerMetrics | None = None
    silent_for: float = 0  # Seconds since its last metrics report.
    long_call: LongCall | None = None


class CheckpointStatus(Struct):
    checkpoint: int
    started: float
    seconds: float
    size: int = 0  # Bytes in all its files.
    new_size: int = 0  # Bytes in the files that it wrote.
    failure: str | None = None


class PendingCheckpoint(Struct):
    checkpoint: int
    started: float
    waiting_for: list[int]  # The workers that have not acknowledged it.


class FailureStatus(Struct):
    time: float
    message: str


class RecordSample(Struct):
    """A late or rejected record. The fields are those of a dead letter, truncated."""

    time: float
    step: str
    reason: str
    detail: str
    record: str


class Explanation(Struct):
    topic: Literal["workers", "input", "window", "bottleneck", "checkpoint", "restart", "records"]
    cause: str  # A machine-readable code, such as "empty_split". docs/observability.md lists them.
    text: str
    step: str | None = None
    warning: bool = False  # User action is probably required.


class JobStatus(Struct, kw_only=True):
    name: str
    state: JobState
    run: str
    parallelism: int
    started: float
    updated: float
    restarts: int = 0
    last_checkpoint: int | None = None
    restored_from: int | None = None  # The checkpoint that the current attempt restored.
    records_read: int = 0
    records_written: int = 0
    late_records: int = 0
    partly_late_records: int = 0  # Records that were late for only some of their sliding windows.
    rejected_records: int = 0
    wild_timestamps: int = 0
    dead_letters: int = 0
    dead_letter_folder: str = ""
    sufficient_max_delay: int | None = None  # The `max_delay`, in milliseconds, under which none would have been late.
    progress: float | None = None
    watermark: int | None = None
    error: str | None = None
    savepoint: str | None = None  # Location of the latest savepoint.
    checkpoint_every: float | None = None
    pending_checkpoint: PendingCheckpoint | None = None
    storage: str = ""  # Location of its checkpoints.
    counters: dict[str, int] = {}  # User-defined counters.
    explanations: list[Explanation] = []
    steps: dict[str, StepMetrics] = {}  # Over all subtasks: the sums, the maximum ratios and the minimum watermark.
    workers: list[WorkerStatus] = []
    chains: list[Chain] = []
    checkpoints: list[CheckpointStatus] = []
    failures: list[FailureStatus] = []
    taken_over_at: float | None = None  # When this job manager took the job over from another.
    samples: list[RecordSample] = []
    step_totals: Counters = {}  # By step, for the whole run: "received", "emitted", "late" and so on.

    def list_steps(self) -> list[Step]:
        """Return the steps in topological order."""
        return [step for chain in self.chains for step in chain.steps]

    def list_event_time_inputs(self, step: Step) -> list[Step]:
        """Return `step` and the upstream steps that its watermark depends on."""
        names, steps = {step.name}, []
        for each in reversed(self.list_steps()):
            if each.name in names:
                steps.append(each)
                names.update(edge.source for edge in each.inputs if edge.timed)
        return steps[::-1]


class ManagerStatus(Struct):
    name: str
    pid: int
    host: str
    slots: int


class ClusterStatus(Struct):
    address: str
    pid: int
    task_managers: list[ManagerStatus]
    workers: list[WorkerStatus]
    jobs: list[JobStatus]
    dashboard: str | None = None  # The dashboard URL, including the token.
    storage: str = ""


class LogLine(Struct, array_like=True):
    time: float
    stream: Literal["event", "stdout", "stderr"]
    text: str
