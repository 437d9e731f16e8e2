"""A chunk: consecutive immutable rows of a state table, in memory or in a file from which single rows can be read."""

import mmap
from collections.abc import Container, Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray
from tidegate.runtime.windows.columnar.spilled_runs import estimate_frame_size
from tidegate.runtime.wire.batch_codec import encode_frame
from tidegate.state.segments import Segment
from tidegate.state.spill_file import map_spill_file

type _Layout = tuple[list[str], list[pl.DataType]]

_BLOCK_BYTES = 256 << 10


class _SpilledRows:
    """The file has the offset of each row, and then the rows in Polars' row encoding. No checkpoint stores it."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.layout: _Layout = frame.columns, frame.dtypes
        encoded_rows = frame._row_encode(unordered=True, output="binary")
        offsets = np.cumsum(np.concatenate(([8 * (len(frame) + 1)], encoded_rows.bin.size().to_numpy())))
        step = len(frame) * _BLOCK_BYTES // int(offsets[-1]) + 1
        blocks = (b"".join(encoded_rows[start : start + step].to_list()) for start in range(0, len(frame), step))
        self._mapping = map_spill_file(0, chain([offsets.data], blocks))
        self._offsets = np.frombuffer(self._mapping, np.int64, len(offsets))

    def read_encoded_rows(self, indices: IntArray) -> list[bytes]:
        ranges = map(slice, self._offsets[indices].tolist(), self._offsets[indices + 1].tolist())
        encoded_rows = list(map(self._mapping.__getitem__, ranges))
        self._mapping.madvise(mmap.MADV_DONTNEED)
        return encoded_rows


def _decode_rows(encoded_rows: list[bytes], layout: _Layout) -> pl.DataFrame:
    column = pl.Series(encoded_rows, dtype=pl.Binary)
    return column._row_decode(*layout, unordered=True, output="binary").struct.unnest()


class Chunk:
    def __init__(self, frame: pl.DataFrame, segment: Segment | None = None) -> None:
        self.row_count, self.resident_bytes = len(frame), estimate_frame_size(frame)
        self._rows: pl.DataFrame | _SpilledRows = frame
        self._segment = segment

    def read_rows(self) -> pl.DataFrame:
        """May be called from the thread that writes a snapshot, so it returns a frame that is not shared."""
        rows = self._rows
        if isinstance(rows, pl.DataFrame):
            return rows.clone()
        return _decode_rows(rows.read_encoded_rows(np.arange(self.row_count)), rows.layout)

    def spill_to_disk(self) -> None:
        self._rows, self.resident_bytes = _SpilledRows(self.read_rows()), 0

    def get_segment(self, label: str) -> Segment:
        self._segment = self._segment or Segment(label, lambda: encode_frame(self.read_rows()))
        return self._segment


def gather_rows(selections: Iterable[tuple[Chunk, IntArray]], columns: Container[str]) -> Iterator[pl.DataFrame]:
    """Yield the selected rows in order, with those of `columns` that their chunk has."""

    def select_columns(frame: pl.DataFrame) -> pl.DataFrame:
        names = [name for name in frame.columns if name in columns]
        if len(names) == frame.width:
            return frame
        return frame[names] if names else pl.DataFrame(height=len(frame))

    parts: Iterable[tuple[Any, IntArray]] = ((chunk._rows, indices) for chunk, indices in selections)
    for layout, run in groupby(parts, lambda part: part[0].layout if isinstance(part[0], _SpilledRows) else None):
        if layout is None:
            yield from (select_columns(frame)[indices] for frame, indices in run)
        else:  # Consecutive spilled chunks are decoded together, which costs one query.
            encoded_rows = [row for rows, indices in run for row in rows.read_encoded_rows(indices)]
            yield select_columns(_decode_rows(encoded_rows, layout))
