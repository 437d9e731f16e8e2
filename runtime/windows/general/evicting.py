"""A window with an evictor stores its records, and folds the retained ones at each firing."""

from functools import reduce
from operator import itemgetter
from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.windows.assigners import Window
from tidegate.runtime.windows.evictors import CountEvictor, DeltaEvictor, Evictor, TimeEvictor
from tidegate.runtime.windows.folds import Fold
from tidegate.runtime.windows.panes import EMPTY

_get_inner_input = itemgetter(-1)
_RECORD_INDEPENDENT_EVICTORS = CountEvictor, TimeEvictor  # They do not read the records.


class EvictingFold(Fold):
    """Inputs are (timestamp, inner input), or (timestamp, record, inner input) if the evictor requires the record."""

    inputs_are_records = False
    is_pure = True  # The inner fold receives copies.

    def __init__(self, inner: Fold, evictor: Evictor[Any], uses_processing_time: bool) -> None:
        self._inner, self._evictor, self._uses_processing_time = inner, evictor, uses_processing_time
        self._is_built_in = type(evictor) in (*_RECORD_INDEPENDENT_EVICTORS, DeltaEvictor)

    def extract_inputs(self, batch: Batch, context: OperatorContext) -> tuple[Batch, list[Any]]:
        batch, fold_inputs = self._inner.extract_inputs(batch, context)
        timestamps = (
            [context.get_processing_time()] * len(batch)
            if batch.timestamps is None or self._uses_processing_time
            else batch.timestamps.tolist()
        )
        as_pairs = self._inner.inputs_are_records or type(self._evictor) in _RECORD_INDEPENDENT_EVICTORS
        return batch, list(zip(timestamps, fold_inputs) if as_pairs else zip(timestamps, batch.to_rows(), fold_inputs))

    def evict_and_fold(self, elements: list[Any], window: Window) -> tuple[Any, Any]:
        """Return the inner fold's result and the retained elements. Either may be EMPTY."""
        inner = self._inner
        if retained := self._call_evictor(self._evictor.evict_before, elements, window):
            elements[:] = retained  # The eviction also holds if the fold raises.
        elements = retained
        fold_inputs = list(map(_get_inner_input, elements))
        if not inner.is_pure:
            fold_inputs = list(map(clone_record, fold_inputs))
        accumulator = (
            reduce(inner.add_input, fold_inputs[1:], inner.create_from_input(fold_inputs[0]))
            if fold_inputs
            else inner.create_empty()
        )
        elements = elements and self._call_evictor(self._evictor.evict_after, elements, window)
        result = EMPTY if accumulator is EMPTY else inner.get_result(accumulator)
        return clone_record(result) if inner.is_pure else result, elements or EMPTY

    def _call_evictor(self, method: Any, elements: list[Any], window: Window) -> list[Any]:
        if self._is_built_in:  # Built-in evictors return a list, and ignore an element's third value.
            return method(elements, window)  # type: ignore[no-any-return]
        if self._inner.inputs_are_records:
            return list(method(elements, window))
        pairs = [element[:2] for element in elements]
        elements_by_pair_id = dict(zip(map(id, pairs), elements))
        try:
            return [elements_by_pair_id[id(pair)] for pair in list(method(pairs.copy(), window))]
        except KeyError:
            raise DataError(f"{self._evictor!r} must return a subset of its input elements, not copies.") from None
