"""Runs the `AggregateFunction`s of a group aggregate. Each accumulator is stored pickled, in a binary column."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, Mask
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process.aggregate_function import AggregateFunction
from tidegate.runtime.tables.frames import get_weights
from tidegate.runtime.values.from_python import to_series
from tidegate.state import pickling

_STATE_COLUMN = "accumulators"


def apply_user_aggregates(
    functions: Mapping[str, AggregateFunction[Any, Any, Any]],
    batch: Batch,
    groups: IntArray,
    old: pl.DataFrame,
    context: OperatorContext,
) -> tuple[pl.Series, Mask]:
    """Return the new accumulators of the groups in `old`, and which records did not fail."""
    records, weights = batch.to_rows(), get_weights(batch).tolist()
    is_accepted = np.ones(len(batch), np.bool_)

    def fold_records(state: bytes | None, indices: IntArray) -> tuple[bytes, int]:
        """Return the state after the records that precede the first failing one, and their number."""
        accumulators = (
            pickling.deserialize_value(state) if state else [each.create_accumulator() for each in functions.values()]
        )
        for position, index in enumerate(indices):
            try:
                accumulators = [
                    (function.add if weights[index] > 0 else function.retract)(clone_record(records[index]), value)
                    for function, value in zip(functions.values(), accumulators)
                ]
            except Exception as error:
                context.handle_record_error(error, records[index])
                return fold_records(state, indices[:position])  # The call may have mutated an accumulator.
        return pickling.serialize_value(accumulators), len(indices)

    states = []
    indices_by_group = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    for state, indices in zip(old[_STATE_COLUMN] if _STATE_COLUMN in old else [None] * len(old), indices_by_group):
        state, folded_count = fold_records(state, indices)
        while folded_count < len(indices):
            is_accepted[indices[folded_count]] = False
            indices = indices[folded_count + 1 :]
            state, folded_count = fold_records(state, indices)
        states.append(state)
    return pl.Series(_STATE_COLUMN, states, pl.Binary), is_accepted


def compute_user_results(
    functions: Mapping[str, AggregateFunction[Any, Any, Any]], accumulators: pl.DataFrame
) -> dict[str, pl.Series]:
    states = [pickling.deserialize_value(state) for state in accumulators[_STATE_COLUMN]] if functions else []
    return {
        name: to_series(name, [function.get_result(state[index]) for state in states])
        for index, (name, function) in enumerate(functions.items())
    }
