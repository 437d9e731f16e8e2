"""User-defined aggregates, for windows and for `AggregatingState`."""

from abc import ABC, abstractmethod


class AggregateFunction[In, Accumulator, Out](ABC):
    """The base class for user-defined aggregates. A window stores one accumulator instead of its records."""

    @abstractmethod
    def create_accumulator(self) -> Accumulator: ...

    @abstractmethod
    def add(self, record: In, accumulator: Accumulator) -> Accumulator:
        """Return `accumulator` with `record` added. It may be mutated in place."""

    @abstractmethod
    def get_result(self, accumulator: Accumulator) -> Out: ...

    def merge(self, first: Accumulator, second: Accumulator) -> Accumulator:
        """Merge two accumulators. Required only for merging windows, such as sessions."""
        raise NotImplementedError(f"{type(self).__name__} needs a merge method to be used in windows that merge.")

    def retract(self, record: In, accumulator: Accumulator) -> Accumulator:
        """Return `accumulator` without the added `record`. Required only for an input that updates or deletes rows."""
        raise NotImplementedError(f"{type(self).__name__} needs a retract method to be used on a changelog.")
