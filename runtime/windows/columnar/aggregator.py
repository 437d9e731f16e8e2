"""The base of the columnar window operators: input buffering, and interleaving results with watermark updates."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, IntArray, WatermarkUpdates, concat_batches, to_int_array
from tidegate.runtime.batch_sizing import BufferSize
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME, format_timestamp
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.operator import Operator
from tidegate.runtime.time_representation import TimeRepresentation, unify_representations
from tidegate.runtime.windows.accumulators import CompositeAccumulator
from tidegate.runtime.windows.columnar.partials import PartialAggregator, batch_to_partials
from tidegate.runtime.windows.columnar.sorted_runs import SortedRuns, list_key_columns
from tidegate.runtime.windows.conversion.converter import convert_window_state
from tidegate.runtime.windows.group_by import get_sort_indices
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.state.segments import RestoredState, Segment

_MICRO_BATCH_ROWS = 200_000
_ROWS_PER_MS = 1000  # About a quarter of micro-batch throughput, which bounds the fraction of time spent on overhead.


class ColumnarWindowOperator(Operator):
    """Buffers input into micro-batches, to amortize a cost that is proportional to the number of affected windows.

    Lateness is decided by each record's effective watermark, so results do not depend on micro-batch boundaries.
    """

    widens_input_types = has_keyed_output = True

    def __init__(
        self, context: OperatorContext, window_spec: WindowSpec, accumulators: CompositeAccumulator, sort_column: str
    ) -> None:
        super().__init__(context)
        self.window_spec, self.accumulators = window_spec, accumulators
        empty_fields = zip(accumulators.columns, accumulators.create_empty())
        self.collection_columns = [column for column, empty in empty_fields if isinstance(empty, set | list)]
        self.partial_aggregator = PartialAggregator(window_spec, accumulators)
        self.pending_partials = SortedRuns(
            context.subtask_context.memory_manager, sort_column, self.partial_aggregator.merge_partials
        )
        self.carryover_row_count = 0  # Rows of the last micro-batch that the next one must process again.
        self.unprocessed_input: list[Batch] = []
        self._time_representation: TimeRepresentation | None = None
        self._buffered_partials: list[pl.DataFrame] = []
        self._buffered_batches: list[Batch] = []
        self._buffer_size = BufferSize(context.subtask_context.memory_manager)

    def process_micro_batch(self, partial_frames: list[pl.DataFrame], batch: Batch) -> Iterator[Batch]:
        """Add `partial_frames`, then the records of `batch`, and fire the windows up to its last watermark update."""
        raise NotImplementedError

    def process_batch(self, batch: Batch) -> Iterable[Batch]:
        if len(batch):
            self._time_representation = unify_representations(batch.time_representation, self._time_representation)
        if batch.is_preaggregated:
            self._buffered_partials.append(self.accumulators.add_flags(batch_to_partials(batch)))
        else:
            self._buffered_batches.append(batch)
        self._buffer_size.add_records(batch.records)
        # Pre-aggregated rows precede their watermark updates, which belong in the same micro-batch.
        max_row_count = math.inf if batch.is_preaggregated else max(_MICRO_BATCH_ROWS, self.carryover_row_count)
        if (
            self._buffer_size.is_full(max_row_count)
            or self.context.subtask_context.batch_size
            or batch.watermark_updates.get_final_watermark(0) == MAX_TIME
        ):
            return self.flush_buffers()
        self.deadline_ms = min(
            self.deadline_ms, self.context.get_processing_time() + 1 + self.carryover_row_count // _ROWS_PER_MS
        )
        return ()

    def on_deadline(self) -> Iterable[Batch]:
        return self.flush_buffers()

    def flush_buffers(self) -> Iterator[Batch]:
        partial_frames, batches = self._buffered_partials, self._buffered_batches
        self._buffered_partials = []
        self._buffered_batches = []
        self._buffer_size.reset_counts()
        self.deadline_ms = math.inf
        if partial_frames or batches:
            yield from self.process_micro_batch(
                partial_frames, concat_batches(batches, widen=True) if batches else Batch([])
            )

    def pop_unprocessed_input(self) -> list[Batch]:
        batches, self.unprocessed_input = self.unprocessed_input, []
        return batches

    def build_output_batch(self, fired: pl.DataFrame | None, watermark_updates: WatermarkUpdates) -> Batch:
        """Return the results interleaved with `watermark_updates`, and advance the watermark to the last update.

        `fired` has the key columns, `start`, `end`, `firings` (the number of earlier firings) and the accumulator.
        If a record caused the firing, `update_index` is the number of watermark updates before that record, and
        `sequence_number` is that record's. Otherwise both are null or absent.
        """
        values = watermark_updates.values
        previous_watermark, self.watermark = self.watermark, watermark_updates.get_final_watermark(self.watermark)
        if fired is None or not len(fired):
            return Batch([], watermark_updates=WatermarkUpdates(np.zeros_like(values), values))
        timestamps = fired.get_column("end").to_numpy() - 1
        update_indices = np.searchsorted(values, timestamps)
        is_late_firing = np.zeros(len(fired), np.bool_)
        if "update_index" in fired:
            is_late_firing = fired.get_column("update_index").is_not_null().to_numpy()
            update_indices = np.where(
                is_late_firing, fired.get_column("update_index").fill_null(0).to_numpy(), update_indices
            )
            order = np.lexsort((np.where(is_late_firing, -MAX_TIME, timestamps), update_indices))
            fired = fired[order]
            timestamps = timestamps[order]
            update_indices = update_indices[order]
            is_late_firing = is_late_firing[order]
        elif (timestamps[1:] < timestamps[:-1]).any():
            order = get_sort_indices(fired, ["end"])
            fired, timestamps, update_indices = fired[order], timestamps[order], update_indices[order]
        watermarks = np.concatenate((to_int_array([previous_watermark]), values))[update_indices]
        if self.context.subtask_context.trace:
            for key, start, end in zip(fired.select(list_key_columns(fired)).rows(), fired["start"], fired["end"]):
                self.context.print_trace(
                    f"window [{format_timestamp(start)}, {format_timestamp(end)}) fires for {', '.join(map(repr, key))}"
                )
        return Batch(
            self._build_result_frame(fired),
            timestamps,
            np.where(is_late_firing, watermarks, np.minimum(watermarks, timestamps - 1)),
            WatermarkUpdates(np.searchsorted(update_indices, np.arange(len(values)), "right"), values),
            keys=fired.select(list_key_columns(fired)),
            time_representation=self._time_representation,
            sequence_numbers=fired["sequence_number"].fill_null(0).to_numpy() if "sequence_number" in fired else None,
        )

    def _build_result_frame(self, fired: pl.DataFrame) -> pl.DataFrame:
        window_spec, results = self.window_spec, self.accumulators.build_result_frame(fired)
        columns = window_spec.arrange_result_columns(
            fired.select(list_key_columns(fired)[: len(window_spec.key_names)]).get_columns(),
            fired.select(window_spec.convert_bound(pl.col("start", "end"), self._time_representation)).get_columns(),
            results.get_columns(),
            fired.get_column("firings"),
        )
        return pl.DataFrame(dict(zip(window_spec.list_result_columns(results.columns), columns, strict=True)))

    def snapshot_state(self, barrier: Barrier) -> list[Segment]:
        time_segment = Segment.from_value("time form", self._time_representation)
        return [*self.pending_partials.snapshot_state(), time_segment, *self.accumulators.snapshot_state()]

    def restore_state(self, restored_state: RestoredState) -> None:
        memory = self.context.subtask_context.memory_manager
        convert_window_state(restored_state, self.window_spec, self.accumulators, memory, is_columnar=True)
        self.pending_partials.restore_state(restored_state)
        self._time_representation = next(
            filter(None, map(Segment.load_value, restored_state.iter_segments("time form"))), None
        )


def get_update_indices(batch: Batch, indices: IntArray) -> IntArray:
    """Return the number of watermark updates in `batch` that precede each record at `indices`."""
    return np.searchsorted(batch.watermark_updates.positions, indices, "right")


def list_sequence_numbers(batch: Batch, indices: IntArray) -> list[int]:
    return [0] * len(indices) if batch.sequence_numbers is None else batch.sequence_numbers[indices].tolist()
