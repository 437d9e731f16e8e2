"""The interface of message formats, which convert a list of byte strings to records and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Records
from tidegate.runtime.source import ReadContext


@dataclass(frozen=True)
class FormatContext:
    """Identifies the part of a message that a format handles."""

    topics: Sequence[str]
    is_key: bool = False
    types: Mapping[str, pl.DataType] = field(default_factory=dict)  # The source's `types=`.
    adds_absent_column: bool = False  # See `runtime.absent_fields`. A format without absent fields ignores it.

    @property
    def part_name(self) -> str:
        return "key" if self.is_key else "value"


class DecodeResult(NamedTuple):
    records: Records  # One for each value that has no error, in order.
    errors: dict[int, str]  # The reason for each rejected index.
    read_all_columns: Callable[[], pl.DataFrame] | None = None  # Set if columns were pruned.


class Deserializer(ABC):
    """One per source and worker, shared by its splits."""

    is_scalar = False  # Whether each message is a single value, in the column "value" of the frame.

    def setup(self, context: ReadContext, saved: Any) -> None:  # noqa: B027
        """Called when a split is opened. `saved` is the result of `snapshot_state` in its position, or None."""

    def snapshot_state(self) -> Any:
        """Return primitive values that later decoding does not mutate."""
        return None

    @abstractmethod
    def decode_values(self, values: list[bytes], columns: Sequence[str] | None = None) -> DecodeResult:
        """Decode `values`. Columns that are not in `columns` may be omitted. Raise `Outage` for a transient failure."""


class ChangeResult(NamedTuple):
    rows: pl.DataFrame  # With the columns of `runtime/changelog.py`.
    errors: dict[int, str]
    message_indices: list[int]  # Of each row. A message may yield any number of rows.


class ChangeDeserializer(Deserializer):
    """The deserializer of a format with an `upsert_key`."""

    @abstractmethod
    def decode_changes(self, keys: list[bytes | None], values: list[bytes | None]) -> ChangeResult:
        """Decode messages into upserts and deletions. A value that is None is a tombstone."""

    def decode_values(self, values: list[bytes], columns: Sequence[str] | None = None) -> DecodeResult:
        raise PlanError("A format of change events cannot decode keys. Use it as a source's format=.")


class Serializer(ABC):
    @abstractmethod
    def encode_records(self, records: Records) -> Sequence[bytes | None]:
        """Return a message for each record, or raise `ConversionError` if any record has no exact encoding."""


class MessageFormat(ABC):
    """The value of `format=`. It is pickled with the plan, so it holds no connection."""

    is_tabular = True  # Whether it decodes to frames.
    is_text = True  # Whether keys without a format, and headers, are decoded as text.
    uses_registry = False  # Whether a message starts with a schema id, which Kafka may carry in a header instead.
    upsert_key: tuple[str, ...] | None = None  # If set, the messages are changes to a table with this primary key.

    @abstractmethod
    def create_deserializer(self, context: FormatContext) -> Deserializer: ...

    @abstractmethod
    def create_serializer(self, context: FormatContext) -> Serializer: ...


def compose_errors(first: dict[int, str], second: dict[int, str], count: int) -> dict[int, str]:
    """Merge the errors of two stages. `first` received `count` values, and `second` those that `first` accepted.

    >>> compose_errors({0: "a"}, {1: "b"}, 3)
    {0: 'a', 2: 'b'}
    """
    accepted_indices = drop_indices(range(count), first) if second else []
    return first | {accepted_indices[index]: reason for index, reason in second.items()}


def drop_indices[T](values: Sequence[T], indices: Mapping[int, str]) -> list[T]:
    return [value for index, value in enumerate(values) if index not in indices]
