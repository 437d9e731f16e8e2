"""All inter-process messages. Decoding one unpickles nothing: code and records are opaque bytes.

A connection is ordered and reliable, or else both ends receive `ConnectionLost`. A worker process serves one attempt of
one job and has a unique name, so its messages cannot be mistaken for those of another attempt.
"""

import secrets
from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct, field

from tidegate.runtime.job_graph import Barrier, Chain, Step
from tidegate.runtime.wire.status import ClusterStatus, JobStatus, LogLine, LongCall, RecordSample, WorkerMetrics
from tidegate.state.class_layouts import ClassLayout
from tidegate.state.manifest import Counters, FileChecksum, Manifest, StateDescription, SubtaskManifest

JOB_MANAGER = "job manager"  # The peer at the other end of a worker's, task manager's or client's connection.
CLOSED_EXIT_STATUS = 113  # The exit status of a worker that has closed its tasks. User code may exit with 0.
DISCONNECTED_EXIT_STATUS = 75  # The exit status of a worker that has lost its connection to the job manager.


class Message(Struct, tag=True):
    pass


class ConnectionLost(Message):
    """The connection to a peer has ended. Generated locally by the network layer, never sent by a peer."""


type Send = Callable[[str, Message], None]


class MessageHandler(Protocol):
    """A state machine. Sockets drive it in production, and an in-memory network does for inline runs and tests."""

    def handle_message(self, peer: str, message: Message) -> None: ...

    def run_due_work(self) -> float:
        """Do a bounded amount of due work, and return the clock time at which more is due."""


# The job, as submitted by a client.


class JobConfig(Struct, frozen=True):
    """Durations are in seconds."""

    parallelism: int = 1
    checkpoint_every: float | None = 1
    checkpoint_timeout: float = 300
    give_up_after: float = 600
    stuck_after: float = 300
    dead_letter_errors: bool = False
    trace: bool = False
    batch_size: int | None = None
    state_memory: int = 512 << 20  # Bytes of state that a worker keeps in memory. The rest spills to disk.


class CodeBundle(Struct, frozen=True):
    versions: dict[str, str]
    encrypted: bytes = b""  # Empty in a plan from Tidegate 0.1, which is decoded only to be rejected.


# The version of each input that is written to each sink. Both names are hashed.
type InputsByDestination = dict[str, dict[str, str]]


class JobSpec(Struct, frozen=True):
    name: str
    settings: JobConfig
    steps: list[Step]  # In topological order.
    code: CodeBundle
    fingerprint: str  # A hash of the code, arguments and input.
    embedded: bool = False  # The job ends when the submitting process exits.
    fresh: bool = False  # Delete the output of earlier runs.
    chains: list[Chain] = []  # Empty in a plan from Tidegate 0.1, which is decoded only to be rejected.
    source_groups: list[set[str]] = []  # The sets of sources that feed a common step.
    stateful_steps: dict[str, StateDescription] = {}
    script: str = ""  # The path of the script that defines the job. Empty in a notebook.
    inputs: InputsByDestination = {}
    class_layouts: dict[str, ClassLayout | None] = {}  # Of the classes in the saved state. None if one is missing.
    connector_digests: dict[str, str] = {}  # Of the settings of each source and sink, by step.


class RestoreOptions(Struct, frozen=True):
    """Selects the state that a submitted job restores. By default it resumes only if it is unfinished and unchanged."""

    resume: bool = False
    savepoint: str | None = None
    drop_state: tuple[str, ...] = ()
    rewind: bool = False  # Allow restoring to before committed output. With `resume`, use the previous checkpoint.
    dry_run: bool = False


# Client and job manager.


class SubmitJob(Message):
    job: JobSpec
    restore_options: RestoreOptions = RestoreOptions()
    token: str = field(default_factory=lambda: secrets.token_hex(8))  # Makes retries idempotent.
    replaces_running: bool = False


class DescribeSavedJob(Message):
    job: str
    fingerprint: str
    savepoint: str | None


class SavedJob(Struct, frozen=True):
    class_names: list[str]  # The user's classes in the saved state.
    written_inputs: list[InputsByDestination]  # Of earlier runs. Empty unless the job would start a new run.
    unrecorded_steps: list[str] = []  # The steps of a finished run that wrote output, but did not record its inputs.


class GetJobStatus(Message):
    """Requests a job's status, and its log from `offset`. With `wait`, it is a long poll for changes."""

    job: str
    offset: int | None = None
    wait: bool = False


class GetClusterStatus(Message):
    pass


class DeleteJob(Message):
    job: str


class CancelJob(Message):
    job: str


class TriggerSavepoint(Message):
    """Requests a savepoint."""

    job: str
    directory: str | None = None
    mode: Literal["continue", "stop", "drain"] = "continue"


class ClientResponse(Message):
    error: str | None = None
    retryable: bool = False  # The error is transient.
    text: str = ""
    job: JobStatus | None = None
    cluster: ClusterStatus | None = None
    saved_job: SavedJob | None = None
    log: list[LogLine] = []
    offset: int = 0


# Task manager and job manager.


class RegisterTaskManager(Message):
    name: str
    host: str
    pid: int
    slots: int


class RegistrationAccepted(Message):
    pass


class WorkerRegistered(Message):
    """A worker has started and registered with the job manager."""

    worker: str


class StartExtraWorker(Message):
    """Exceed the slots by one, until the next worker exits."""


class KillWorker(Message):
    worker: str


class WorkerExited(Message):
    worker: str
    status: int  # Negative for a signal.
    crash_output: str = ""
    running_call: str = ""  # The step, function and arguments of the call in which it died, if calls were tracked.


class WorkerOutput(Message):
    worker: str
    stream: Literal["stdout", "stderr"]
    text: str


# Worker and job manager.


class RegisterWorker(Message):
    name: str
    manager: str
    host: str
    pid: int
    address: str
    local_address: str | None = None  # For workers of the same task manager.


class DeployTasks(Message):
    job: JobSpec
    chains: list[Chain]
    run: str
    attempt: int
    subtask: int
    peers: list[str]  # The address of each subtask's worker.
    storage: str  # The location of the job's checkpoints.
    directory: str  # The location of its other files, such as dead letters. Like `storage`, it may be an S3 URL.
    restore: Manifest | None
    plan: str  # The name of the stored plan in `storage`.
    call_tracking_seconds: float = 0  # How long to track calls, to identify a record that terminates the worker.
    # If set, only load the code and open these sources and sinks. The value is true for one that will be restored.
    checked_connectors: dict[str, bool] | None = None


class TasksReady(Message):
    pass


class StartProcessing(Message):
    """No worker reads a record until all have loaded the job and its state."""


class MetricsReport(Message):
    metrics: WorkerMetrics
    exhausted: bool  # Its sources have ended.
    backlog_watermarks: dict[str, int]  # The watermark of each source that has unread input.
    progress_count: int = 0  # Increases while the worker completes work that precedes a pending barrier.
    samples: list[RecordSample] = []  # Those since the previous report.


class LongCallReport(Message):
    """Sent on a separate connection, because the worker's main connection belongs to the blocked thread."""

    worker: str
    call: LongCall


class AlignWatermarks(Message):
    min_watermarks: dict[str, int]  # By source: the lowest backlog watermark of the sources that feed the same steps.


class TriggerCheckpoint(Message):
    barrier: Barrier


class AcknowledgeCheckpoint(Message):
    checkpoint: int
    subtask_manifests: list[SubtaskManifest]
    files: dict[str, FileChecksum]
    counters: Counters
    blocked_seconds: float  # Seconds for which the snapshot blocked record processing.
    has_in_flight_data: bool = False  # The barrier overtook data, so the checkpoint cannot be the final one.


class DeclineCheckpoint(Message):
    checkpoint: int
    reason: str


class NotifyCheckpointAborted(Message):
    checkpoint: int


class NotifyCheckpointComplete(Message):
    checkpoint: int


class TransactionsCommitted(Message):
    checkpoint: int


class DrainSources(Message):
    pass


class CloseTasks(Message):
    finished: bool


class TaskFailed(Message):
    kind: Literal["fatal", "user", "crash", "killed", "outage", "link"]
    message: str
    running_call: str = ""  # See `WorkerExited`.


# Worker and worker.


class ChannelId(Struct, frozen=True, array_like=True):
    """One input of a chain, from one subtask to another."""

    attempt: str
    chain: int
    edge: int
    sender: int
    receiver: int


class ChannelData(Message):
    """A barrier, a change of idleness, or else a batch."""

    channel: ChannelId
    sequence: int
    barrier: Barrier | None = None
    status: tuple[bool, bool, int | None] | None = None  # The fields of a `WatermarkStatus`.
    frames: list[bytes] = []


class AddCredit(Message):
    """The receiver has processed one batch, and requests at most `max_rows` records in each later one."""

    channel: ChannelId
    max_rows: int
    aligned_idle_count: int = (
        0  # The channel has caught up with the downstream watermarks after this many idle statuses.
    )
