"""The state of the relational operators: a multiset of rows in columns, with hash indexes.

The table is a log. A row is appended once and identified by its position, and a deletion only clears its flag. So a
snapshot writes only the new rows and the newly deleted ids, and any rows can be spilled. The log is compacted when most
of it is deleted. Indexes are derived data: each is built by its first search, and none is stored.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray, Mask, to_int_array
from tidegate.runtime.errors import DataError
from tidegate.runtime.tables.chunk import Chunk, gather_rows
from tidegate.runtime.tables.frames import align_keys, detach_frame, list_key_columns, match_rows, widen_schema
from tidegate.runtime.tables.hash_index import MAX_ROW_COUNT, HashIndex
from tidegate.runtime.tables.spillable_array import SpillableArray
from tidegate.runtime.values.casts import cast_frame, concat_frames
from tidegate.runtime.wire.batch_codec import decode_frame, encode_frame
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, Segment

EXPIRY_COLUMN = "__tg_expiry"  # Optional, for `pop_expired_rows`. It should not decrease from one row to the next.

_MAX_MATCH_ROWS = 1 << 17
_MAX_FULL_CHUNK_BYTES = 16 << 20
_MIN_SPILL_BYTES = 256 << 10
_MIN_COMPACTION_ROWS = 50_000
_EXPIRY_SCAN_ROWS = 1 << 16


class Matches(NamedTuple):
    """Pairs of a searched key and a stored row, ordered by `key_indices`."""

    key_indices: IntArray
    row_ids: IntArray  # Valid up to and including the next `update_rows`.
    rows: pl.DataFrame


class StateTable:
    """Every row has the columns of `frames.build_key_columns`, which decide its subtask after rescaling.

    The schema widens to fit new rows, and a column that a row lacks is null. `name` is unique within the step.
    """

    def __init__(self, memory: MemoryManager, name: str) -> None:
        self.schema = pl.Schema()
        self.default_expiry_ms = 0  # For the rows whose `EXPIRY_COLUMN` is null.
        self._memory, self._name = memory, name
        self._clear_rows()
        memory.register_spillable(self)

    def _clear_rows(self) -> None:
        self._chunks: list[Chunk] = []
        self._chunk_offsets = [0]  # The first row id of each chunk, and then the next unused id.
        self._chunk_bytes = self._appended_bytes = self._live_row_count = self._expiry_cursor = 0
        self._is_live = SpillableArray(np.bool_)
        self._indexes: dict[tuple[str, ...], HashIndex] = {}
        self._new_deletions: list[IntArray] = []
        self._saved_deletions: list[tuple[IntArray, Segment]] = []

    def __len__(self) -> int:
        return self._live_row_count

    # Reading.

    def iter_matches(self, keys: pl.DataFrame) -> Iterator[Matches]:
        """Yield, in parts of bounded size, the rows that equal a row of `keys` in its columns. Null equals null."""
        if not (len(self) and len(keys)):
            return
        self.widen_schema({name: pl.Null() for name in keys.columns})
        keys, key_indices = align_keys(keys, self.schema)
        fitting_count = self._memory.read_budget_bytes * self._chunk_offsets[-1] // (self._appended_bytes + 1) + 1
        index, limit = self._get_index(tuple(keys.columns)), min(_MAX_MATCH_ROWS, 2 * len(keys) + 16_384, fitting_count)
        for indices, row_ids in index.iter_candidates(keys.hash_rows().to_numpy(), self._is_live, limit):
            rows = self.take_rows(row_ids)
            if not (is_equal := match_rows(keys[indices], rows)).all():
                indices, row_ids, rows = indices[is_equal], row_ids[is_equal], rows.filter(is_equal)
            yield Matches(indices if key_indices is None else key_indices[indices], row_ids, rows)

    def find_matches(self, keys: pl.DataFrame) -> Matches:
        """Return all that `iter_matches` yields. Without matches, `rows` has only the columns stored so far."""
        if not (parts := list(self.iter_matches(keys))):
            return Matches(to_int_array(), to_int_array(), pl.DataFrame(schema=self.schema))
        key_indices, row_ids, frames = zip(*parts)
        return Matches(np.concatenate(key_indices), np.concatenate(row_ids), concat_frames(frames))

    def take_rows(self, row_ids: IntArray, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the `columns`, by default all, of the rows with the non-empty `row_ids`, in that order."""
        chunk_indices = (
            np.searchsorted(self._chunk_offsets, row_ids, "right").astype(np.min_scalar_type(len(self._chunks))) - 1
        )
        order = None if (chunk_indices[1:] >= chunk_indices[:-1]).all() else np.argsort(chunk_indices, kind="stable")
        if order is not None:
            row_ids, chunk_indices = row_ids[order], chunk_indices[order]
        selections = []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(chunk_indices)) + 1).tolist(), len(row_ids)]):
            index = int(chunk_indices[start])
            selections.append((self._chunks[index], row_ids[start:stop] - self._chunk_offsets[index]))
        schema = self.schema if columns is None else {name: self.schema[name] for name in columns}
        rows = cast_frame(concat_frames(list(gather_rows(selections, schema))), schema).rechunk()
        if order is None:
            return rows
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return rows[inverse_order]

    def iter_rows(self) -> Iterator[tuple[IntArray, pl.DataFrame]]:
        """Yield all rows with their ids, oldest first, one chunk at a time."""
        for chunk, (start, stop) in zip(self._chunks, pairwise(self._chunk_offsets)):
            if (is_live := self._is_live.values[start:stop]).any():
                yield np.flatnonzero(is_live) + start, self._cast_rows(chunk.read_rows().filter(is_live))

    def _cast_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows if rows.schema == self.schema else cast_frame(rows, self.schema)

    def _get_index(self, columns: tuple[str, ...]) -> HashIndex:
        if (index := self._indexes.get(columns)) is None:
            index = self._indexes[columns] = HashIndex()
            for chunk in self._chunks:
                index.append_hashes(self._cast_rows(chunk.read_rows())[list(columns)].hash_rows().to_numpy())
                self._memory.spill_if_over_budget()
        return index

    # Writing.

    def widen_schema(self, schema: dict[str, pl.DataType]) -> None:
        if all(name in self.schema and dtype in (self.schema[name], pl.Null) for name, dtype in schema.items()):
            return
        self.schema, old_schema = widen_schema(self.schema, schema), self.schema
        self._indexes = {
            columns: index
            for columns, index in self._indexes.items()
            if all(self.schema[name] == old_schema[name] for name in columns)  # A hash depends on the type.
        }

    def update_rows(self, *, deleted_ids: IntArray | None = None, new_rows: pl.DataFrame | None = None) -> None:
        """Delete the live rows with the distinct `deleted_ids`, and append `new_rows`. All row ids become invalid."""
        if deleted_ids is not None and len(deleted_ids):
            self._delete_rows(deleted_ids)
            self._new_deletions.append(deleted_ids.astype(np.int64))
        if new_rows is not None and len(new_rows):
            self._append_rows(new_rows)
        if self._chunk_offsets[-1] > 2 * len(self) + _MIN_COMPACTION_ROWS:
            self._compact_log()

    def remove_expired_rows(self, now_ms: int) -> None:
        for _ in self.pop_expired_rows(now_ms, []):
            pass

    def pop_expired_rows(self, now_ms: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Delete the oldest rows, up to the first that expires after `now_ms`, and yield their `columns`."""
        scan_rows = 16
        while (start := self._expiry_cursor) < self._chunk_offsets[-1] and EXPIRY_COLUMN in self.schema:
            stop = min(start + scan_rows, self._chunk_offsets[-1])
            self._expiry_cursor, scan_rows = stop, min(16 * scan_rows, _EXPIRY_SCAN_ROWS)
            if not len(row_ids := np.flatnonzero(self._is_live.values[start:stop]) + start):
                continue
            rows = self.take_rows(row_ids, [*columns, EXPIRY_COLUMN])
            is_unexpired = rows[EXPIRY_COLUMN].fill_null(self.default_expiry_ms).to_numpy() > now_ms
            if (count := int(is_unexpired.argmax()) if is_unexpired.any() else len(rows)) < len(rows):
                self._expiry_cursor = int(row_ids[count])
            if count:
                self.update_rows(deleted_ids=row_ids[:count])
                yield rows[:count][list(columns)]
            if count < len(rows):
                return

    def _delete_rows(self, row_ids: IntArray) -> None:
        self._is_live.values[row_ids] = False
        self._live_row_count -= len(row_ids)

    def _append_rows(self, rows: pl.DataFrame) -> None:
        self.widen_schema(rows.schema)
        rows = detach_frame(self._cast_rows(rows))
        for columns, index in self._indexes.items():
            index.append_hashes(rows[list(columns)].hash_rows().to_numpy())
        self._append_chunk(Chunk(rows))
        # A full chunk is not merged, so it is written to only one checkpoint. Writing it takes several copies.
        chunks, full_bytes = self._chunks, min(self._memory.batch_budget_bytes, _MAX_FULL_CHUNK_BYTES)
        # Sizes decrease geometrically, so there are few small chunks and each row is copied a few times.
        while len(chunks) > 1 and 0 < chunks[-2].resident_bytes < min(2 * chunks[-1].resident_bytes, full_bytes):
            merged = Chunk(concat_frames([chunk.read_rows() for chunk in chunks[-2:]]).rechunk())
            self._chunk_bytes += merged.resident_bytes - sum(chunk.resident_bytes for chunk in chunks[-2:])
            chunks[-2:] = [merged]
            del self._chunk_offsets[-2]
        self._memory.spill_if_over_budget()

    def _append_chunk(self, chunk: Chunk) -> None:
        start = self._chunk_offsets[-1]
        if (stop := start + chunk.row_count) > MAX_ROW_COUNT:
            raise DataError(f"A step's state exceeds {MAX_ROW_COUNT} rows in one worker. Increase the parallelism.")
        self._chunks.append(chunk)
        self._chunk_offsets.append(stop)
        self._is_live.reserve_items(stop)
        self._is_live.values[start:stop] = True
        self._chunk_bytes += chunk.resident_bytes
        self._appended_bytes += chunk.resident_bytes
        self._live_row_count += chunk.row_count

    def _compact_log(self) -> None:
        pending = [
            (chunk, self._is_live.values[start:stop])
            for chunk, (start, stop) in zip(self._chunks, pairwise(self._chunk_offsets))
        ][::-1]
        indexed_columns = list(self._indexes)
        self._clear_rows()
        self._indexes = {columns: HashIndex() for columns in indexed_columns}
        while pending:
            self._append_live_rows(*pending.pop())

    def _append_live_rows(self, chunk: Chunk, is_live: Mask) -> None:
        if is_live.any():
            self._append_rows(chunk.read_rows().filter(is_live))

    # Spilling.

    def _list_arrays(self) -> list[SpillableArray]:
        return [*(array for index in self._indexes.values() for array in index.arrays), self._is_live]

    @property
    def spillable_bytes(self) -> int:
        return self._chunk_bytes + sum(array.resident_bytes for array in self._list_arrays())

    def spill_to_disk(self, byte_count: int) -> None:
        """Spill the oldest rows first, and the indexes, which every search reads, last."""
        target_bytes = self.spillable_bytes - byte_count
        for chunk in self._chunks:
            if chunk.resident_bytes >= _MIN_SPILL_BYTES and self.spillable_bytes > target_bytes:
                self._chunk_bytes -= chunk.resident_bytes
                chunk.spill_to_disk()
        for array in self._list_arrays():
            if array.resident_bytes >= _MIN_SPILL_BYTES and self.spillable_bytes > target_bytes:
                array.spill_to_disk()
            array.release_pages()

    # Snapshots.

    def snapshot_state(self) -> list[Segment]:
        if self._new_deletions:
            row_ids, self._new_deletions = np.concatenate(self._new_deletions), []
            while self._saved_deletions and len(self._saved_deletions[-1][0]) < 2 * len(row_ids):
                row_ids = np.concatenate((self._saved_deletions.pop()[0], row_ids))
            segment = Segment(f"{self._name} deletions", row_ids.astype("<i8", copy=False).tobytes)
            self._saved_deletions.append((row_ids, segment))
        for array in self._list_arrays():
            array.release_pages()
        schema = encode_frame(pl.DataFrame(schema=self.schema))
        return [
            Segment(f"{self._name} schema", lambda: schema),
            *(segment for _, segment in self._saved_deletions),
            *(chunk.get_segment(f"{self._name} rows") for chunk in self._chunks),
        ]

    def restore_state(self, restored_state: RestoredState) -> None:
        for segment in restored_state.iter_segments(f"{self._name} schema"):
            self.widen_schema(decode_frame(segment.read()).schema)
        for state in restored_state.subtask_states:
            deletions = [
                (np.frombuffer(segment.read(), "<i8"), segment)
                for segment in state.segments
                if segment.label == f"{self._name} deletions"
            ]
            deleted_ids = np.sort(np.concatenate([to_int_array(), *(row_ids for row_ids, _ in deletions)]))
            segments = [segment for segment in state.segments if segment.label == f"{self._name} rows"]
            if restored_state.rescaled:
                self._restore_owned_rows(segments, deleted_ids, restored_state)
                continue
            for segment in segments:
                self._append_chunk(Chunk(decode_frame(segment.read()).rechunk(), segment))
                self._memory.spill_if_over_budget()
            self._delete_rows(deleted_ids)
            self._saved_deletions = deletions

    def _restore_owned_rows(self, segments: Sequence[Segment], deleted_ids: IntArray, state: RestoredState) -> None:
        start = 0
        for segment in segments:
            rows = decode_frame(segment.read())
            is_kept = state.get_ownership_mask(rows[list_key_columns(rows)])
            first, last = np.searchsorted(deleted_ids, [start, start + len(rows)])
            is_kept[deleted_ids[first:last] - start] = False
            self.update_rows(new_rows=rows.filter(is_kept))
            start += len(rows)
