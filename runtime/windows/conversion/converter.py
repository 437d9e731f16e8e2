"""Rewrites the restored segments of a window step, before its operator reads them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import polars as pl

from tidegate.runtime.batch import Batch
from tidegate.runtime.rows import to_frame
from tidegate.runtime.windows.accumulators import INCOMPLETE_LABEL, CompositeAccumulator
from tidegate.runtime.windows.assigners import Sliding
from tidegate.runtime.windows.columnar.partials import batch_to_partials
from tidegate.runtime.windows.conversion import layouts
from tidegate.runtime.windows.conversion.aggregates import AggregateMapping
from tidegate.runtime.windows.conversion.layouts import OpenWindow
from tidegate.runtime.windows.panes import CONTENTS, EMPTY
from tidegate.runtime.windows.spec import WindowSpec
from tidegate.runtime.wire.batch_codec import decode_batch, decode_frame, encode_batch, encode_frame
from tidegate.state.keyed import KeyedState
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment, SubtaskState

_WINDOW_LABELS = "cells", "run", "taken", "begun", "retained", INCOMPLETE_LABEL
_BATCH_LABELS = "held", "in-flight input", "in-flight output"


def convert_window_state(
    restored_state: RestoredState,
    spec: WindowSpec,
    accumulators: CompositeAccumulator,
    memory: MemoryManager,
    *,
    is_columnar: bool,
    has_evictor: bool = False,
) -> None:
    """Convert `restored_state` in place, to the layout of the current operator and to the current aggregates."""
    if "aggregates" not in restored_state.signature:
        return
    saved_incomplete: list[str] = next(map(Segment.load_value, restored_state.iter_segments(INCOMPLETE_LABEL)), [])
    mapping = AggregateMapping(
        restored_state.signature["aggregates"],
        saved_incomplete,
        accumulators,
    )
    if not mapping.is_identity or any(restored_state.iter_segments("taken")) != is_columnar:
        converter = _SubtaskConverter(spec, accumulators, mapping, memory, is_columnar, has_evictor)
        restored_state.subtask_states = list(map(converter.convert_state, restored_state.subtask_states))


class _SubtaskConverter:
    def __init__(
        self,
        spec: WindowSpec,
        accumulators: CompositeAccumulator,
        mapping: AggregateMapping,
        memory: MemoryManager,
        is_columnar: bool,
        has_evictor: bool,
    ) -> None:
        self._spec, self._accumulators, self._mapping, self._memory = spec, accumulators, mapping, memory
        self._is_columnar, self._has_evictor = is_columnar, has_evictor

    def convert_state(self, subtask_state: SubtaskState) -> SubtaskState:
        saved = RestoredState([subtask_state], 0, 1, rescaled=False)
        segments, partial_frames = list[Segment](), list[pl.DataFrame]()
        for segment in subtask_state.segments:
            if segment.label in _BATCH_LABELS:
                segments.append(self._convert_batch_segment(segment, partial_frames))
            elif segment.label not in _WINDOW_LABELS:
                segments.append(segment)
        if not any(saved.iter_segments("taken")):
            cells = [self._map_entries(segment, self._convert_panes) for segment in saved.iter_segments("cells")]
            segments += self._convert_panes_to_columns(cells) if self._is_columnar else cells
            return SubtaskState(subtask_state.watermark, segments)

        consumed_row_counts = next(saved.iter_segments("taken")).load_value()
        runs = (decode_frame(run.read())[count:] for run, count in zip(saved.iter_segments("run"), consumed_row_counts))
        pending = map(self._mapping.convert_frame, filter(len, chain(runs, partial_frames)))
        begun = (self._mapping.convert_frame(decode_frame(segment.read())) for segment in saved.iter_segments("begun"))
        retained = [self._map_entries(segment, self._convert_retained) for segment in saved.iter_segments("retained")]
        if self._is_columnar:
            segments += [*self._store_runs(pending), *self._store_frames("begun", begun), *retained]
        else:
            segments += self._convert_columns_to_panes(chain(begun, pending), retained)
        return SubtaskState(subtask_state.watermark, segments)

    # Changed aggregates.

    def _map_entries(self, segment: Segment, convert: Callable[[Any], Any]) -> Segment:
        keys, key_states = segment.load_value()
        converted = [key_state and convert(key_state) for key_state in key_states]
        return self._memory.create_value_segment(segment.label, (keys, converted))

    def _convert_panes(self, key_state: dict[Any, Any]) -> dict[Any, Any]:
        convert = self._mapping.convert_accumulator
        for tag, pane in key_state.items():
            if not isinstance(tag, str) and (contents := pane[CONTENTS]) is not EMPTY:
                pane[CONTENTS] = (
                    [(*element[:-1], convert(element[-1])) for element in contents]
                    if self._has_evictor
                    else convert(contents)
                )
        return key_state

    def _convert_retained(self, windows: dict[int, Any]) -> dict[int, Any]:
        convert = self._mapping.convert_accumulator
        return {number: (convert(accumulator), firings) for number, (accumulator, firings) in windows.items()}

    # A changed layout.

    def _convert_panes_to_columns(self, cells: list[Segment]) -> list[Segment]:
        panes = self._load_entries(cells, "cells")

        def select_windows(*, has_firings: bool) -> Iterator[OpenWindow]:
            for key, key_state in panes.iter_entries():
                yield from (w for w in layouts.iter_pane_windows(key, key_state) if bool(w.firings) == has_firings)

        spec, accumulators = self._spec, self._accumulators
        segments = self._store_runs(layouts.iter_window_frames(select_windows(has_firings=False), spec, accumulators))
        fired = select_windows(has_firings=True)
        if isinstance(assigner := spec.assigner, Sliding):
            retained = KeyedState[dict[int, Any]](self._memory, "retained")
            for window in fired:
                with retained.pin_keys([window.key]):
                    number = assigner.get_first_open_number(window.end - 2)
                    retained.state_by_key.setdefault(window.key, {})[number] = window.accumulator, window.firings
            segments += _drain_entries(retained)
        else:
            segments += self._store_frames(
                "begun", layouts.iter_window_frames(fired, spec, accumulators, has_firings=True)
            )
        _drain_entries(panes)
        return segments

    def _convert_columns_to_panes(self, frames: Iterator[pl.DataFrame], retained: list[Segment]) -> list[Segment]:
        spec, accumulators, panes = self._spec, self._accumulators, KeyedState[dict[Any, Any]](self._memory)
        for frame in frames:
            for window in layouts.iter_frame_windows(frame, spec, accumulators):
                layouts.add_to_panes(panes, window, spec, accumulators)
        if isinstance(assigner := spec.assigner, Sliding):
            for key, windows in (fired := self._load_entries(retained, "retained")).iter_entries():
                for number, (accumulator, firings) in windows.items():
                    window = OpenWindow(key, *assigner.get_window(number), accumulator, firings, fired=True)
                    layouts.add_to_panes(panes, window, spec, accumulators)
            _drain_entries(fired)
        return _drain_entries(panes)

    def _load_entries(self, segments: list[Segment], label: str) -> KeyedState[Any]:
        state = KeyedState[Any](self._memory, label)
        state.restore_state(RestoredState([SubtaskState(0, segments)], 0, 1, rescaled=False))
        return state

    def _store_runs(self, frames: Iterator[pl.DataFrame]) -> list[Segment]:
        sort_column = "start" if self._spec.assigner.merging else "first"
        runs = self._store_frames("run", (frame.sort(sort_column) for frame in frames))
        return [*runs, Segment.from_value("taken", [0] * len(runs))]

    def _store_frames(self, label: str, frames: Iterator[pl.DataFrame]) -> list[Segment]:
        return [self._memory.create_segment(label, encode_frame(frame)) for frame in frames]

    # Batches that the step had received but not processed, or computed but not emitted.

    def _convert_batch_segment(self, segment: Segment, partial_frames: list[pl.DataFrame]) -> Segment:
        """Pre-aggregated rows are on time, so they are moved to `partial_frames` and become window state."""
        input_index, parts = (None, segment.load_value()) if segment.label == "held" else segment.load_value()
        batch: Batch = decode_batch(parts)
        if not len(batch):
            return segment
        if segment.label == "in-flight output":
            result_columns = self._spec.list_result_columns(list(self._accumulators.aggregates))
            batch = replace(batch, records=self._mapping.convert_results(batch.records, result_columns))
        elif batch.is_preaggregated:
            partial_frames.append(batch_to_partials(batch))
            batch = batch.drop_records()
        elif self._is_columnar:
            keys = layouts.to_key_frame(batch.list_keys(), self._spec)
            batch = replace(batch, records=to_frame(batch.records), keys=keys)
        parts = encode_batch(batch)
        return self._memory.create_value_segment(segment.label, parts if input_index is None else (input_index, parts))


def _drain_entries(state: KeyedState[Any]) -> list[Segment]:
    """Return the segments of a temporary `state`, and free its memory."""
    segments = state.snapshot_state()
    state.state_by_key.clear()
    return segments
