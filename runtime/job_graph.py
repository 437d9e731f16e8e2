"""The job graph as serializable data, read by the job manager. The steps' code is serialized separately."""

from typing import Literal

from msgspec import Struct

MAIN_OUTPUT = ""  # The tag of a step's main output. Any other tag is a side output.
DEAD_LETTERS = "dead letters"  # The sink that every chain has for late and rejected records.
PENDING_LABEL = "pending"  # The segment label of a sink's state: transactions that may not be committed yet.

type Routing = Literal["forward", "hash", "rebalance", "broadcast"]
type StepKind = Literal["source", "transform", "window", "sink"]


class Edge(Struct, frozen=True):
    """One input of a step."""

    source: str
    routing: Routing = "forward"
    port: str = MAIN_OUTPUT
    side: int = 0  # The input index, for a join or connected streams.
    timed: bool = False  # Whether the input has event time. If not, it is excluded from the combined watermark.


class Step(Struct, frozen=True):
    name: str  # Unique in the job. Identifies the step's state.
    kind: StepKind
    inputs: tuple[Edge, ...] = ()
    definition: str = ""  # Describes the state's semantics. State saved under another definition is rejected.
    columnar: bool = False  # The step runs on frames, with no Python call per record.
    max_delay: int | None = None  # The largest `max_delay` of the upstream timestamp steps.
    is_aligned: bool = False  # No barrier may overtake its input.

    @property
    def keyed(self) -> bool:
        return any(edge.routing == "hash" for edge in self.inputs)

    @property
    def stores_in_flight_data(self) -> bool:
        """Whether a barrier may overtake the step's input. Only keyed records can be redistributed on rescaling."""
        return self.keyed and not self.is_aligned and all(edge.routing == "hash" for edge in self.inputs)


class Chain(Struct, frozen=True):
    """Steps that call each other directly. Every worker runs one subtask of every chain."""

    steps: tuple[Step, ...]  # In topological order.

    @property
    def head(self) -> Step:
        return self.steps[0]


class Barrier(Struct, frozen=True):
    """Separates the records that a checkpoint includes from all later records."""

    checkpoint: int
    completed: int = 0  # The last completed checkpoint. Any between it and `checkpoint` was aborted.
    purpose: Literal["checkpoint", "savepoint", "stop", "end"] = "checkpoint"

    @property
    def closes_output(self) -> bool:
        """Whether sinks must close all in-progress output."""
        return self.purpose != "checkpoint"
