"""Many byte strings in one buffer, so that NumPy and native code can process them with no Python work for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

type Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class Payloads:
    data: bytes
    starts: Offsets
    ends: Offsets

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> Payloads:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        ends = np.cumsum(lengths)
        return cls(b"".join(values), ends - lengths, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def take_rows(self, indices: Offsets | slice, skipped_bytes: int = 0) -> Payloads:
        return Payloads(self.data, self.starts[indices] + skipped_bytes, self.ends[indices])

    def to_series(self) -> pl.Series:
        if not len(self):
            return pl.Series(dtype=pl.Binary)
        slices = pl.lit(self.data).bin.slice(pl.Series(self.starts), pl.Series(self.ends - self.starts))
        return pl.select(slices).to_series()

    def to_list(self) -> list[bytes]:
        return self.to_series().to_list()
