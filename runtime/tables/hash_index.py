"""A hash index from a 32-bit hash to row ids, in two integer arrays that native functions access.

`slots` is an open-addressing table with one word per distinct hash: `hash << 32 | newest row id + 1`. `links` chains
each row to the next older row with the same hash. A search unlinks the deleted rows that it passes, so each of them is
visited once. Different keys can have the same hash, so the caller must compare the keys of the rows that it finds.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.backend.primitives import load_byte, load_word, prefetch, store_word
from tidegate.runtime.batch import IntArray
from tidegate.runtime.tables.spillable_array import SpillableArray

MAX_ROW_COUNT = (1 << 32) - 2
_LOW_BITS = 0xFFFFFFFF
_MAX_LOAD_FACTOR = 0.7
_MIN_PART_ROWS = 4096
_PREFETCH_DISTANCE = 16


def _find_slot(slots: int, slot_bits: int, hash_word: int) -> int:
    position = hash_word >> (64 - slot_bits)
    while load_word(slots, position) and (load_word(slots, position) ^ hash_word) >> 32:
        position = (position + 1) & ((1 << slot_bits) - 1)
    return position


def _prefetch_slot(slots: int, slot_bits: int, hashes: int, hash_count: int, index: int) -> None:
    """Load the slot of a later hash into the cache. Otherwise each row waits for memory in turn."""
    if index + _PREFETCH_DISTANCE < hash_count:
        prefetch(slots + 8 * (load_word(hashes, index + _PREFETCH_DISTANCE) >> (64 - slot_bits)))


def _insert_rows(slots: int, slot_bits: int, links: int, hashes: int, row_count: int, first_id: int) -> int:
    """Return the number of slots that were empty."""
    new_slot_count = 0
    index = 0
    while index < row_count:
        _prefetch_slot(slots, slot_bits, hashes, row_count, index)
        position = _find_slot(slots, slot_bits, load_word(hashes, index))
        new_slot_count += load_word(slots, position) == 0
        store_word(links, first_id + index, load_word(slots, position) & _LOW_BITS)
        store_word(slots, position, load_word(hashes, index) >> 32 << 32 | first_id + index + 1)
        index += 1
    return new_slot_count


def _copy_slots(slots: int, slot_bits: int, old_slots: int, old_slot_count: int) -> None:
    index = 0
    while index < old_slot_count:
        word = load_word(old_slots, index)
        if word:
            store_word(slots, _find_slot(slots, slot_bits, word), word)
        index += 1


def _search_rows(
    slots: int, slot_bits: int, links: int, is_live: int, hashes: int, hash_count: int, cursor: int, output: int
) -> int:
    """Write probe indices and row ids to the two halves of `output`, and return their number.

    `cursor` has the probe index and the link to resume at, and then the capacity of each half.
    """
    index = load_word(cursor, 0)
    link = load_word(cursor, 1)
    capacity = load_word(cursor, 2)
    match_count = 0
    while index < hash_count and match_count < capacity:
        if not link:
            _prefetch_slot(slots, slot_bits, hashes, hash_count, index)
            link = load_word(slots, _find_slot(slots, slot_bits, load_word(hashes, index))) & _LOW_BITS
        while link and match_count < capacity:
            if load_byte(is_live, link - 1):
                store_word(output, match_count, index)
                store_word(output, capacity + match_count, link - 1)
                match_count += 1
            next_link = load_word(links, link - 1)
            while next_link and not load_byte(is_live, next_link - 1):
                next_link = load_word(links, next_link - 1)
                store_word(links, link - 1, next_link)
            link = next_link
        index += link == 0
    store_word(cursor, 0, index)
    store_word(cursor, 1, link)
    return match_count


def _group_hashes(slots: int, slot_bits: int, hashes: int, hash_count: int, first_indices: int, groups: int) -> int:
    """Here a slot has a group index + 1, and all 64 bits of the hashes are compared. Return the number of groups."""
    group_count = 0
    index = 0
    while index < hash_count:
        _prefetch_slot(slots, slot_bits, hashes, hash_count, index)
        hash_word = load_word(hashes, index)
        position = hash_word >> (64 - slot_bits)
        slot = load_word(slots, position)
        while slot and load_word(hashes, load_word(first_indices, slot - 1)) != hash_word:
            position = (position + 1) & ((1 << slot_bits) - 1)
            slot = load_word(slots, position)
        if not slot:
            store_word(first_indices, group_count, index)
            group_count += 1
            slot = group_count
            store_word(slots, position, slot)
        store_word(groups, index, slot - 1)
        index += 1
    return group_count


def group_hashes(hashes: NDArray[np.uint64]) -> tuple[IntArray, IntArray]:
    """Return the index of each distinct hash's first occurrence, and for each hash the index into those."""
    slot_bits = (len(hashes) * 3 // 2 + 1).bit_length()
    slots = np.zeros(1 << slot_bits, np.int64)
    first_indices, groups = np.empty(len(hashes), np.int64), np.empty(len(hashes), np.int64)
    group_count = _call_native(_group_hashes, slots, slot_bits, hashes, len(hashes), first_indices, groups)
    return first_indices[:group_count], groups


def _call_native(function: Any, *arguments: int | NDArray[Any]) -> int:
    functions = (_insert_rows, _copy_slots, _search_rows, _group_hashes)
    native_function = compile_native_functions(*functions)[functions.index(function)]
    return native_function(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))


class HashIndex:
    """Row ids are consecutive from 0, in insertion order."""

    def __init__(self) -> None:
        self._slot_bits = 4
        self._slots, self._links = SpillableArray(np.int64, 1 << self._slot_bits), SpillableArray(np.int64)
        self._used_slot_count = self._row_count = 0

    @property
    def arrays(self) -> tuple[SpillableArray, ...]:
        return self._slots, self._links

    def append_hashes(self, hashes: NDArray[np.uint64]) -> None:
        self._links.reserve_items(self._row_count + len(hashes))
        while len(hashes):
            # Insert in parts that are sure to fit, because only distinct hashes should make the table grow.
            free_slot_count = int(_MAX_LOAD_FACTOR * (1 << self._slot_bits)) - self._used_slot_count
            if free_slot_count < min(len(hashes), _MIN_PART_ROWS):
                self._grow_slots()
                continue
            part, hashes = hashes[:free_slot_count], hashes[free_slot_count:]
            self._used_slot_count += _call_native(
                _insert_rows, self._slots.values, self._slot_bits, self._links.values, part, len(part), self._row_count
            )
            self._row_count += len(part)

    def _grow_slots(self) -> None:
        old_slots, self._slot_bits = self._slots, self._slot_bits + 1
        self._slots = SpillableArray(np.int64, 1 << self._slot_bits, is_spilled=old_slots.is_spilled)
        _call_native(_copy_slots, self._slots.values, self._slot_bits, old_slots.values, len(old_slots.values))

    def iter_candidates(
        self, hashes: NDArray[np.uint64], is_live: SpillableArray, limit: int
    ) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield indices into `hashes` and the ids of live rows with those hashes, at most `limit` pairs at a time."""
        cursor = np.array([0, 0, limit], np.int64)
        while cursor[0] < len(hashes):
            output = np.empty((2, limit), np.int64)
            table = (self._slots.values, self._slot_bits, self._links.values, is_live.values)
            if match_count := _call_native(_search_rows, *table, hashes, len(hashes), cursor, output):
                yield output[0, :match_count], output[1, :match_count]
