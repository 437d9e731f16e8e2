"""Stateless operators."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice, pairwise
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import (
    MAX_OUTPUT_ROWS,
    ROWS_PER_SLICE,
    Batch,
    IntArray,
    Mask,
    WatermarkUpdates,
    to_int_array,
)
from tidegate.runtime.batch_sizing import BatchSizer
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import (
    DataError,
    Outage,
    PartialOutputError,
    UserCodeError,
    format_user_traceback,
    truncate_repr,
)
from tidegate.runtime.fields import Field, column_to_list, read_fields
from tidegate.runtime.operator import Operator
from tidegate.runtime.ownership.copies import clone_record, copy_if_aliased, iter_copies
from tidegate.runtime.ownership.isolation import is_isolated
from tidegate.runtime.projection import Projection
from tidegate.runtime.rows import slice_records
from tidegate.runtime.udf_calls import (
    call_hook,
    call_per_record,
    evaluate_query,
    iter_frame_batches,
)
from tidegate.runtime.values.keys import build_key_frame, build_key_list
from tidegate.runtime.values.records import has_named_fields

_ROWS_PER_SIZE_ESTIMATE = 4096


class FunctionOperator(Operator):
    """Runs a user's function, which may be an object with `open` and `close` methods."""

    def __init__(self, context: OperatorContext, function: Any) -> None:
        super().__init__(context)
        self.function = function

    def open(self) -> None:
        call_hook(self.function, "open", self.context)

    def close(self, finished: bool) -> None:
        call_hook(self.function, "close", self.context)

    def may_retain_results(self, batch: Batch) -> bool:
        """Return whether a result must be copied before the next call, which could modify it or return it again."""
        is_list = isinstance(batch.records, list)
        return bool(len(batch)) and not is_isolated(self.function, type(batch.records[0]) if is_list else tuple)


class MapOperator(FunctionOperator):
    """A function may return much larger records than it receives, so output batches are bounded by estimated size."""

    def __init__(self, context: OperatorContext, function: Any) -> None:
        super().__init__(context, function)
        self._sizer = BatchSizer(context.subtask_context.memory_manager, _ROWS_PER_SIZE_ESTIMATE)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        results: list[Any] = []
        copy_results = self.may_retain_results(batch)
        kept_indices, first_index, size = list[IntArray](), 0, 0
        stop = 0
        if not len(batch):
            yield batch.with_records(results)
        while stop < len(batch):
            start, stop = stop, min(stop + self._sizer.row_limit, len(batch))
            chunk_results, chunk_indices = call_per_record(
                self.function, slice_records(batch.records, start, stop), self.context, copy_results=copy_results
            )
            results += chunk_results
            kept_indices.append(
                (np.arange(stop - start) if chunk_indices is None else chunk_indices) + (start - first_index)
            )
            size += self._sizer.measure_records(chunk_results)
            if stop == len(batch) or stop - first_index >= ROWS_PER_SLICE or 2 * size > self._sizer.max_bytes:
                batch_slice = batch.slice_rows(first_index, stop) if stop - first_index < len(batch) else batch
                has_no_failures = len(results) == len(batch_slice)
                yield (
                    batch_slice.with_records(results)
                    if has_no_failures
                    else batch_slice.take_rows(np.concatenate(kept_indices), results)
                )
                results, kept_indices, first_index, size = [], [], stop, 0


class FlatMapOperator(FunctionOperator):
    def __init__(self, context: OperatorContext, function: Any) -> None:
        super().__init__(context, function)
        self._sizer = BatchSizer(context.subtask_context.memory_manager, MAX_OUTPUT_ROWS)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for batch_slice in batch.iter_slices():
            yield from self._expand_slice(batch_slice)

    def _expand_slice(self, batch: Batch) -> Iterator[Batch]:
        function, copy_results = self.function, self.may_retain_results(batch)
        results: list[Any] = []
        result_offsets: list[int] = []  # The cumulative result count after each record, starting at `first_index`.
        first_index = emitted_update_count = 0
        has_drained, sizer = False, self._sizer

        def drain_results(end_index: int) -> Batch:
            """Return the buffered results, with the watermark updates that precede the record at `end_index`."""
            nonlocal results, first_index, emitted_update_count
            counts = np.diff(to_int_array(result_offsets), prepend=0, append=len(results))
            output = batch.take_rows(np.repeat(np.arange(first_index, end_index + 1), counts), copy_if_aliased(results))
            update_range = slice(
                emitted_update_count, int(np.searchsorted(batch.watermark_updates.positions, end_index, "right"))
            )
            results, first_index, emitted_update_count = [], end_index, update_range.stop
            result_offsets.clear()
            return replace(
                output,
                watermark_updates=WatermarkUpdates(
                    output.watermark_updates.positions[update_range], output.watermark_updates.values[update_range]
                ),
            )

        for index, row in enumerate(batch.to_rows()):
            try:
                produced = function(row)
                if type(produced) is list:
                    results += map(clone_record, produced) if copy_results else produced
                elif has_named_fields(type(produced)) and not isinstance(produced, tuple):
                    raise DataError(
                        f"The function returned {truncate_repr(produced)}. Return a list of records, or use map."
                    )
                else:
                    produced = iter_copies(() if produced is None else produced)
                    results += islice(produced, sizer.row_limit)
                while len(results) >= sizer.row_limit:  # One record may produce more results than fit in memory.
                    if sizer.is_buffer_full(results):
                        yield drain_results(index)
                        has_drained = True
                    results += () if type(produced) is list else islice(produced, sizer.row_limit)
            except Exception as error:
                if first_index == index and has_drained:
                    error = PartialOutputError(error)
                del results[result_offsets[-1] if result_offsets else 0 :]
                self.context.handle_record_error(error, row)
            result_offsets.append(len(results))
        yield drain_results(len(batch))


class FilterOperator(FunctionOperator):
    def __init__(self, context: OperatorContext, condition: Field) -> None:
        super().__init__(context, condition.spec)
        self._condition = condition

    def open(self) -> None:
        if not self._condition.columnar:
            super().open()

    def close(self, finished: bool) -> None:
        if not self._condition.columnar:
            super().close(finished)

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        if not len(batch):
            yield batch
            return
        for batch_slice in [batch] if self._condition.columnar else batch.iter_slices():
            batch_slice, [predicate_values] = read_fields([self._condition], batch_slice, self.context)
            if isinstance(predicate_values, pl.Series) and predicate_values.dtype == pl.Boolean:
                yield batch_slice.filter_rows(predicate_values.fill_null(False).to_numpy())
            else:
                yield batch_slice.filter_rows(self._build_mask(column_to_list(predicate_values)))

    def _build_mask(self, predicate_values: list[Any]) -> Mask:
        try:
            return np.fromiter(map(bool, predicate_values), np.bool_, len(predicate_values))
        except (TypeError, ValueError) as error:
            raise DataError(f"Step {self.context.step!r} must return true or false for each record: {error}") from None


class ProjectOperator(Operator):
    """`select` and `with_columns`."""

    def __init__(self, context: OperatorContext, projection: Projection) -> None:
        super().__init__(context)
        self._projection = projection

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for frame_batch, frame in iter_frame_batches(batch, self.context):
            if not len(frame_batch):
                yield frame_batch.drop_records()
                continue
            result, kept_indices = evaluate_query(
                self._projection, frame, self.context, self._projection.build_expressions(frame.columns)
            )
            yield (
                frame_batch.with_records(result)
                if kept_indices is None
                else frame_batch.take_rows(kept_indices, result)
            )


class ExplodeOperator(Operator):
    """An empty or null list produces no row. Output batches have about `ROWS_PER_SLICE` rows at most."""

    def __init__(self, context: OperatorContext, columns: Sequence[str]) -> None:
        super().__init__(context)
        self._columns = columns

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for frame_batch, frame in iter_frame_batches(batch, self.context):
            if not len(frame_batch):
                yield frame_batch.drop_records()
                continue
            counts = frame[self._columns[0]].list.len().fill_null(0).cast(pl.Int64).to_numpy()
            boundaries = np.flatnonzero(np.diff(counts.cumsum() // ROWS_PER_SLICE)) + 1
            for start, stop in pairwise([0, *boundaries.tolist(), len(frame)]):
                rows = frame[start:stop].explode(self._columns, empty_as_null=False, keep_nulls=False)
                indices = np.repeat(np.arange(stop - start), counts[start:stop])
                yield frame_batch.slice_rows(start, stop).take_rows(indices, rows)


class MapBatchesOperator(FunctionOperator):
    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for frame_batch, frame in iter_frame_batches(batch, self.context):
            yield from self._map_frame(frame_batch, frame)

    def _map_frame(self, batch: Batch, frame: pl.DataFrame) -> Iterator[Batch]:
        """If the function raises and dead letters are enabled, bisect `batch` to find the records that cause it."""
        if not len(batch):
            yield batch.drop_records()
            return
        try:
            result = self.function(frame.clone())
        except Exception as error:
            if not self.context.subtask_context.dead_letter_errors:
                message = f"Step {self.context.step!r} failed on a batch\n{format_user_traceback(error)}"
                raise UserCodeError(message) from None
            if len(batch) == 1 or isinstance(error, Outage | MemoryError):
                self.context.handle_record_error(error, batch.to_rows()[0])
        else:
            yield self._attach_result(batch, frame, result)
            return
        if len(batch) == 1:
            yield batch.drop_records()
            return
        for start, stop in pairwise((0, len(batch) // 2, len(batch))):
            yield from self._map_frame(batch.slice_rows(start, stop), frame.slice(start, stop - start))

    def _attach_result(self, batch: Batch, frame: pl.DataFrame, result: object) -> Batch:
        step = self.context.step
        if not isinstance(result, pl.DataFrame):
            raise DataError(f"Step {step!r} must return a Polars DataFrame, not {type(result).__name__}.")
        if batch.timestamps is None and len(result) != len(batch):
            return batch.take_rows(np.zeros(len(result), np.int64), result)
        if len(result) != len(batch):
            raise DataError(
                f"Step {step!r} returned {len(result)} rows for {len(batch)}. With event time it must "
                "return one row for each, in order. Drop rows with filter, or call assign_time after this step."
            )
        if batch.timestamps is not None and self._reorders_rows(frame, result):
            raise DataError(
                f"Step {step!r} returned its rows in another order, so they would get each other's event time. "
                "Preserve the order (maintain_order= in a join), or call assign_time after this step."
            )
        return batch.with_records(result)

    def _reorders_rows(self, frame: pl.DataFrame, result: pl.DataFrame) -> bool:
        """Return whether a column of `result` has the values of the same input column in another order.

        A row-wise function can permute a column by coincidence, as when it negates flags. It is told apart by a second
        call: its output follows the order of its input.
        """
        permuted_names = [
            column.name
            for column in result
            if frame.schema.get(column.name) == column.dtype != pl.Object
            and not column.equals(original := frame[column.name])
            and column.hash().sum() == original.hash().sum()
        ]
        if not permuted_names:
            return False
        rotation = np.roll(np.arange(len(frame)), 1)
        return not self.function(frame[rotation])[permuted_names].equals(result[permuted_names][rotation])


class KeyByOperator(Operator):
    """Extracts each record's key. With no fields, all records have the key None."""

    accepts_packed_records = True

    def __init__(self, context: OperatorContext, fields: Sequence[Field]) -> None:
        super().__init__(context)
        self._fields = fields

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        if not len(batch):
            yield batch
            return
        columnar = not isinstance(batch.records, list) and all(field.columnar for field in self._fields)
        for batch_slice in [batch] if columnar else batch.iter_slices():
            batch_slice, key_columns = read_fields(self._fields, batch_slice, self.context)
            keys = (
                build_key_frame(key_columns, len(batch_slice))
                if columnar and not any(isinstance(column, list) for column in key_columns)
                else build_key_list(list(map(column_to_list, key_columns)), len(batch_slice))
            )
            batch_slice = replace(batch_slice, keys=keys)
            yield (
                batch_slice
                if isinstance(keys, pl.DataFrame) or _is_hashable(tuple(keys))
                else self._reject_unhashable(batch_slice)
            )

    def _reject_unhashable(self, batch_slice: Batch) -> Batch:
        is_hashable = np.array(list(map(_is_hashable, keys := batch_slice.list_keys())))
        for key, record in compress(zip(keys, batch_slice.to_rows()), ~is_hashable):
            message = (
                f"Its key is {truncate_repr(key)}. A key must be hashable, so use a tuple instead of a list or dict."
            )
            self.context.handle_record_error(DataError(message), record)
        return batch_slice.filter_rows(is_hashable)


class InputTagOperator(Operator):
    """Wraps each record in an `(input_index, record)` pair."""

    def __init__(self, context: OperatorContext, input_index: int) -> None:
        super().__init__(context)
        self._input_index = input_index

    def process_batch(self, batch: Batch) -> Iterator[Batch]:
        for batch_slice in batch.iter_slices():
            yield replace(batch_slice, records=[(self._input_index, record) for record in batch_slice.to_rows()])


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
