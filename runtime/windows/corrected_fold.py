"""The fold of a window whose input is another window's corrections, which delete earlier records."""

from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.windows.accumulators import Accumulator
from tidegate.runtime.windows.folds import BindFunction, BuiltInAggregateFold

# By its `repr`, each distinct record's accumulator and multiplicity. A plain accumulator is from an earlier release.
type _Records = dict[str, tuple[Accumulator, int]]


class CorrectedAggregateFold(BuiltInAggregateFold):
    """Keeps the live records apart and merges them when the window fires, because a merge cannot be undone."""

    def open(self, bind: BindFunction) -> None:
        pass

    def extract_inputs(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Any]]:
        batch, accumulators = self.accumulators.build_record_accumulators(batch, context)
        weights = [1] * len(batch) if batch.weights is None else batch.weights.tolist()
        return batch, [{repr(each): (each, weight)} for each, weight in zip(accumulators, weights)]

    def create_empty(self) -> _Records:
        return {}

    def add_input(self, accumulator: _Records | Accumulator, fold_input: _Records | Accumulator) -> _Records:
        records = _to_records(accumulator)
        for text, (record, weight) in _to_records(fold_input).items():
            if count := records.pop(text, (record, 0))[1] + weight:
                records[text] = record, count
        return records

    def merge_accumulators(self, accumulator: Any, other: Any) -> Any:
        return self.add_input(accumulator, other)

    def get_result(self, accumulator: _Records | Accumulator) -> list[Any] | None:
        """Return None if every record has been deleted."""
        records = [record for record, count in _to_records(accumulator).values() for _ in range(count)]
        total = self.accumulators.create_empty()
        for record in records:
            total = self.accumulators.merge_accumulators(total, record)
        return self.accumulators.get_results(total) if records else None


def _to_records(accumulator: _Records | Accumulator) -> _Records:
    return accumulator if isinstance(accumulator, dict) else {f"merged {accumulator!r}": (accumulator, 1)}
