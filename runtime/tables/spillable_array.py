"""A growable NumPy array that can move to a memory-mapped file."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tidegate.state.spill_file import map_spill_file


class SpillableArray:
    """New items are zero. `values` is replaced when the array grows or spills, so do not keep a reference to it."""

    def __init__(self, dtype: DTypeLike, length: int = 0, *, is_spilled: bool = False) -> None:
        self.values: NDArray[Any] = np.zeros(0, dtype)
        self._mapping: mmap.mmap | None = None
        self._reallocate_values(length, is_spilled=is_spilled)

    @property
    def is_spilled(self) -> bool:
        return self._mapping is not None

    @property
    def resident_bytes(self) -> int:
        return 0 if self.is_spilled else self.values.nbytes

    def reserve_items(self, length: int) -> None:
        if length > len(self.values):
            self._reallocate_values(max(length, len(self.values) * 3 // 2), is_spilled=self.is_spilled)

    def spill_to_disk(self) -> None:
        self._reallocate_values(len(self.values), is_spilled=True)

    def release_pages(self) -> None:
        """Return the pages of a spilled array to the file system's cache."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _reallocate_values(self, length: int, *, is_spilled: bool) -> None:
        old_values = self.values
        if is_spilled:
            self._mapping = map_spill_file(max(length, 1) * old_values.itemsize, [old_values.data])
            self.values = np.frombuffer(self._mapping, old_values.dtype)
        else:
            self.values = np.zeros(length, old_values.dtype)
            self.values[: len(old_values)] = old_values
