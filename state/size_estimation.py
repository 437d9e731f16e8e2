"""Estimates the memory size of state and records by sampling, to avoid a per-record cost."""

import gc
import pickle
import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, chain, islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import polars as pl

_SAMPLE_KEY_COUNT = 64  # Keys per sample.
_SAMPLE_ITEM_COUNT = 8  # Items sampled from a large container.
_MAX_DEPTH = 12
_DICT_ENTRY_BYTES = 64  # Bytes of overhead per dictionary entry.
_MAX_SAMPLE_INTERVAL = 1 << 16  # Key accesses between two samples.
_CHUNK_COUNT = 256  # Chunks in a scan of all keys.


class SizeEstimator:
    """Maintains `bytes_per_key`. The sampling interval shrinks as the per-key growth rate rises."""

    def __init__(self) -> None:
        self.bytes_per_key = _DICT_ENTRY_BYTES
        self._sampled_bytes_per_key = _DICT_ENTRY_BYTES
        self._skew_bytes_per_key = 0  # The share per key of rare, large entries, which a sample is likely to miss.
        self._random = random.Random(0)
        self._access_count = self._sample_interval = 0

    def is_sample_due(self, access_count: int) -> bool:
        self._access_count += access_count
        return self._access_count > self._sample_interval

    def sample_state(self, state_by_key: dict[Any, Any], headroom_bytes: int) -> None:
        """Estimate the bytes per key from a sample of `state_by_key`.

        Schedule the next sample before the state can grow by `headroom_bytes`.
        """
        previous_size, stride = self._sampled_bytes_per_key, len(state_by_key) // _SAMPLE_KEY_COUNT + 1
        if entries := list(islice(state_by_key.items(), self._random.randrange(stride), None, stride)):
            sample_bytes = estimate_size(*chain.from_iterable(entries))
            self._sampled_bytes_per_key = _DICT_ENTRY_BYTES + sample_bytes // len(entries)
            self.bytes_per_key = self._sampled_bytes_per_key + self._skew_bytes_per_key
        growth = max(1, (self._sampled_bytes_per_key - previous_size) * len(state_by_key))
        max_interval = max(_MAX_SAMPLE_INTERVAL, len(state_by_key))  # Sampling iterates over every key.
        self._access_count, self._sample_interval = (
            0,
            min(self._access_count * headroom_bytes // growth, 2 * self._access_count, max_interval),
        )

    @property
    def is_skewed(self) -> bool:
        return self._skew_bytes_per_key > self._sampled_bytes_per_key

    def measure_skew(self, state_by_key: dict[Any, Any]) -> None:
        """Correct `bytes_per_key` by the pickled size of every entry, in excess of the median.

        The largest chunk is excluded, because spilling the other keys cannot compensate for one oversized key.
        """
        if len(state_by_key) <= _SAMPLE_KEY_COUNT:
            return
        chunks = batched(state_by_key.values(), len(state_by_key) // _CHUNK_COUNT + 1, strict=False)
        sizes = sorted(map(_measure_pickled_size, chunks))[:-1]
        excess_bytes = sum(sizes) - len(sizes) * sizes[len(sizes) // 2]
        # The correction decays gradually, because spilled entries may be loaded again.
        self._skew_bytes_per_key = max(excess_bytes // len(state_by_key), self._skew_bytes_per_key * 3 // 4)
        self.bytes_per_key = self._sampled_bytes_per_key + self._skew_bytes_per_key


class _ByteCounter:
    byte_count = 0

    def write(self, content: bytes) -> None:
        self.byte_count += memoryview(content).nbytes


def _measure_pickled_size(value: Any) -> int:
    counter = _ByteCounter()
    with suppress(Exception):  # The snapshot reports state that cannot be pickled.
        pickle.dump(value, counter, pickle.HIGHEST_PROTOCOL)
    return counter.byte_count


def estimate_size(*values: Any) -> int:
    seen: set[int] = set()
    return sum(_estimate_object_size(value, seen, _MAX_DEPTH) for value in values)


def _estimate_object_size(value: Any, seen: set[int], depth: int) -> int:
    if id(value) in seen or isinstance(value, type | FunctionType | ModuleType):
        return 0
    seen.add(id(value))
    if isinstance(value, pl.DataFrame | pl.Series):
        return int(value.estimated_size())
    size = max(sys.getsizeof(value), value.nbytes if isinstance(value, np.ndarray) else 0)
    referents: Sequence[Any] = () if not depth else value if type(value) is list else gc.get_referents(value)
    if type(value) is dict and len(referents) == len(value):  # `gc.get_referents` omits keys if all are strings.
        referents = [*referents, *value]
    # The stride is odd, so that both keys and values of a dict are sampled.
    sample = (
        referents
        if len(referents) <= 2 * _SAMPLE_ITEM_COUNT
        else referents[:: len(referents) // _SAMPLE_ITEM_COUNT | 1]
    )
    return (
        size
        + 8
        + sum(_estimate_object_size(referent, seen, depth - 1) for referent in sample)
        * len(referents)
        // max(1, len(sample))
    )
