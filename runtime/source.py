"""The source interface. The built-in sources use only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tidegate.runtime.rows import Records
from tidegate.state.storage import Storage


class Rejected(NamedTuple):
    """Malformed input. It fails the job, or goes to dead letters with `on_error="dead_letters"`."""

    where: str  # Such as "bids.csv, line 7".
    reason: str  # The cause and the fix.
    text: str


@dataclass
class Chunk:
    """The next records of a split, as a list or a Polars frame."""

    records: Records
    rejected: Sequence[Rejected] = ()
    times: Sequence[int] | None = None  # The source's own timestamps in milliseconds, for `time=tg.SourceTime()`.
    watermark: int | None = None  # The watermark after these records, for `watermarks=tg.SourceWatermarks()`.
    waiting: bool = False  # More input exists but has not arrived, so an empty chunk does not make the split idle.
    locate: Callable[[int], str] | None = None  # Maps a record index to its input location, for error messages.
    whole: Callable[[], pl.DataFrame] | None = None  # If columns were pruned: returns the same rows unpruned.
    # Whether the record at an index marks a deletion. If its time field is null, it is skipped and not rejected.
    is_tombstone: Callable[[int], bool] | None = None
    # For an empty chunk: the seconds since the split was last confirmed to have no input. They do not count as idle.
    unconfirmed_seconds: float = 0


@dataclass
class ReadContext:
    """The job information available to a source and its readers."""

    folder: Path  # Private to this source and run, and survives restarts on this host. May not exist yet.
    columns: Sequence[str] | None = None  # The required columns, or None for all. May change between reads.
    shared: Storage | None = None  # Set if the job is on a cluster.
    attempt: int = 0  # Increases with each restart.
    saved: Sequence[Any] = ()  # What `Source.save` returned on each worker, at the checkpoint that was restored.
    lookup_columns: Sequence[str] = ()  # The key columns, if the source is read as the table of a `lookup`.

    @property
    def storage(self) -> Storage:
        """Like `folder`, for write-once files that must be visible to every host."""
        return self.shared or Storage(self.folder)


class Reader(ABC):
    """Reads one split. Every method is called on the worker's main thread, so none may block on input."""

    @abstractmethod
    def read(self, limit: int) -> Chunk | None:
        """Return about `limit` records or fewer, an empty chunk if none is available, or None at the split's end."""

    @abstractmethod
    def position(self) -> Any:
        """Return a picklable value from which `Source.open` continues right after the last chunk."""

    def commit(self, position: Any) -> None:  # noqa: B027
        """Called when a checkpoint that contains `position` completes."""

    def close(self) -> None:  # noqa: B027
        """Release the reader's resources."""


class Source[T](ABC):
    """Input made of splits, such as files or partitions. It is pickled, and each worker gets its own copy.

    Raise `Outage` or `OSError` for a transient failure, and `DataError` for a permanent one.
    """

    bounded = True  # False for an unbounded source, whose splits may grow in size and number.
    discovery_interval_ms = 1000  # How often `splits` is called, if the source is unbounded.
    tabular = False  # True if chunks are always frames, which allows columnar operators.
    upsert_key: tuple[str, ...] | None = None  # If set, its records upsert a table. See `runtime/changelog.py`.

    @property
    def gains_splits(self) -> bool:
        """Whether an unbounded source can discover new splits. If not, as for a socket, it ends with its splits."""
        return type(self).splits is not Source.splits

    def setup(self, context: ReadContext) -> None:  # noqa: B027
        """Initialize the source on a worker. Called before any other method on that worker."""

    def save(self) -> Any:
        """Return picklable state to checkpoint that belongs to no single split, or None."""
        return None

    def splits(self) -> Sequence[str]:
        """Return the split names. Called once if `bounded`, and otherwise every second on every worker."""
        return ["0"]

    @abstractmethod
    def open(self, split: str, position: Any, context: ReadContext) -> Reader:
        """Start reading a split at a checkpointed position, or at its beginning if that is None."""

    def check_ended(self, split: str, position: Any) -> None:  # noqa: B027
        """Called on restore for each split that had ended. Raise `DataError` if it has changed since `position`."""

    def schema(self) -> pl.Schema | None:
        """Return the schema if it is known before the job runs, so that an unknown column is rejected early."""
        return None

    def resolve_column(self, name: str) -> bool:
        """Called when the job uses a column `name` that the schema lacks. Return True if the schema now has it."""
        return False

    def progress(self, split: str, position: Any) -> tuple[int, int] | None:
        """Return the amount read and the total size of a bounded split, both in the same unit."""
        return None

    def list_inputs(self) -> dict[str, str]:
        """Return a version, by name, of each input that a new run would read again, such as a file.

        The script calls it before it submits the job, to refuse a run that would repeat the output of an earlier one.
        """
        return {}

    def contains_input(self, name: str, version: str) -> bool:
        """Return whether the input `name` still has records that it had when `list_inputs` returned `version`."""
        return self.list_inputs().get(name) == version

    def describe(self) -> str:
        """Describe the input, without secrets. It is part of the step name, which keys the saved positions."""
        return type(self).__name__
