"""The sink interface. The built-in sinks use only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import polars as pl

from tidegate.runtime.errors import ConversionError, DataError, truncate_repr
from tidegate.runtime.rows import Records, slice_records, to_rows
from tidegate.state.storage import Storage


def _raise_rejection(record: Any, reason: str) -> None:
    raise DataError(f"The record {truncate_repr(record)} cannot be written. {reason}")


@dataclass(frozen=True)
class WriteContext:
    """Identifies a writer. The combination of `run`, `step`, `attempt` and `subtask` is unique."""

    job: str
    step: str
    run: str  # Constant across restarts and savepoints, and different for each new run.
    attempt: int  # Increases with each restart.
    subtask: int
    parallelism: int
    restored: bool  # This sink has state in the checkpoint that the attempt starts from.
    fresh: bool  # The user asked for the output of earlier runs to be deleted.
    clock: Callable[[], float]  # Seconds since the epoch.
    shared: Storage | None = None  # On a cluster: storage for the job's write-once files, visible to every host.
    # Takes a record that cannot be written and the reason. Sends it to dead letters if enabled, or raises `DataError`.
    reject: Callable[[Any, str], None] = _raise_rejection

    def encode_or_reject[T](self, encode: Callable[[Records], T], records: Records) -> Iterator[T]:
        """Yield `encode(records)`. On `ConversionError`, bisect `records` and reject those that fail individually.

        The results are in record order, and each is yielded before the next call. A failed call must have no effect.
        """
        try:
            encoded = encode(records)
        except ConversionError as error:
            reason = str(error)
        else:
            yield encoded
            return
        if len(records) == 1:
            self.reject(to_rows(records)[0], reason)
        else:
            middle = len(records) // 2
            yield from self.encode_or_reject(encode, slice_records(records, 0, middle))
            yield from self.encode_or_reject(encode, slice_records(records, middle, len(records)))


class Writer(ABC):
    """One subtask's writer. A sink without transactions needs only `write`, and is then at least once.

    For exactly once, `write` stages records, `prepare` makes them durable, and `commit` makes them visible.
    """

    @abstractmethod
    def write(self, records: Records) -> None:
        """Write a non-empty list or Polars frame. `tg.to_rows` and `tg.to_frame` convert between the two."""

    def delete(self, rows: pl.DataFrame) -> None:
        """Delete the row with the key of each of `rows`. Required only if the sink has a `changelog_key`.

        Between two checkpoints, a changelog writes or deletes each key at most once.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a delete method to write a changelog.")

    def prepare(self, checkpoint: int, close: bool) -> Any:
        """At a checkpoint, return a picklable transaction for `commit`, or None if there is nothing to commit yet.

        If `close` is true, the transaction must include everything written so far.
        """
        return None

    def in_progress(self) -> Any:
        """Called after `prepare`. Return a durable transaction for the records that it excluded, or None.

        It is committed only if the job is restored from this checkpoint. This lets a file span checkpoints.
        """
        return None

    def commit(self, transaction: Any) -> None:  # noqa: B027
        """Make `transaction` visible. Called after its checkpoint completes.

        It must be idempotent: after a restart it may be called again for the same transaction, on any subtask.
        """

    def recovered(self, transactions: list[Any]) -> None:  # noqa: B027
        """Called on subtask 0 only, before the first `write`, with the restored `transactions` of all subtasks.

        They have all just been committed. Any other data staged by earlier attempts can be discarded.
        """

    def close(self, finished: bool) -> None:  # noqa: B027
        """Release the writer's resources. `finished` is true if the job has succeeded and all output is committed."""


class Sink[T](ABC):
    """A destination for records. It is pickled, and each worker gets its own copy.

    Raise `Outage` or `OSError` for a transient failure, and `DataError` for a permanent one.
    """

    is_order_sensitive = False  # If true, a later record replaces an earlier one, so the plan keeps their order.
    changelog_key: Sequence[Any] | None = None  # The fields by which it replaces and deletes rows, if it can.
    accepts_weights = False  # If true, it receives a changelog as frames with `changelog.WEIGHT_COLUMN`.

    _writes_frames = False  # Its output is the same for a list of records as for the frame of that list.

    @abstractmethod
    def open(self, context: WriteContext) -> Writer:
        """Create one subtask's writer."""

    def identify_destination(self) -> str | None:
        """Return text that is equal for sinks that write to the same destination, or None if that is unknown.

        Only its hash is stored. A job is refused input that its earlier runs wrote to this destination.
        """
        attributes = [str(value) for value in vars(self).values() if isinstance(value, str | PathLike)]
        return repr((self.describe(), attributes)) if attributes or type(self).describe is not Sink.describe else None

    def describe(self) -> str:
        """Describe the destination, without secrets. It is part of the step name, which keys pending transactions."""
        return type(self).__name__
