"""On-disk structures for spilled state: a key-value store and a priority queue."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import batched, chain, count, islice
from typing import Any

import lmdb

from tidegate.state import pickling
from tidegate.state.spill_file import SpillFile

type Entries = list[tuple[Any, Any]]  # (key, key state) pairs.

_ROWS_PER_TRANSACTION = 2048
_ITEMS_PER_ROW = 2048
_HEAD_ROW_COUNT = 64
_SORT_KEY_OFFSET = 2**71  # LMDB compares keys as bytes, so sort keys are offset to be non-negative.


def _hash_key(key: Any) -> bytes:
    """Equal keys can have different pickles but have equal hashes. `hash` is safe: the file is process-local."""
    return (hash(key) % 2**64).to_bytes(8)


class SpilledKeyStore:
    """Spilled keyed state. Each LMDB row holds all entries with the same key hash, usually one."""

    def __init__(self, spill_file: SpillFile) -> None:
        self._spill_file = spill_file
        self._entry_count = 0

    def __len__(self) -> int:
        return self._entry_count

    def put_entries(self, entries: Entries) -> None:
        """Add `entries`, whose keys must not be in the store."""
        rows = defaultdict[bytes, Entries](list)
        for entry in entries:
            rows[_hash_key(entry[0])].append(entry)

        def write_rows(transaction: lmdb.Transaction) -> None:
            for key_hash in key_hashes:
                if not transaction.put(key_hash, pickling.serialize_value(rows[key_hash]), overwrite=False):
                    transaction.put(
                        key_hash,
                        pickling.serialize_value(
                            pickling.deserialize_value(transaction.get(key_hash, b"")) + rows[key_hash]
                        ),
                    )

        for key_hashes in batched(sorted(rows), _ROWS_PER_TRANSACTION, strict=False):  # noqa: B007
            self._spill_file.run_transaction(write_rows)
        self._entry_count += len(entries)

    def pop_entries(self, keys: Iterable[Any]) -> Entries:
        """Remove and return the entries for `keys`, including entries with colliding hashes."""
        entries: Entries = []
        for key_hashes in batched(sorted(map(_hash_key, keys)), _ROWS_PER_TRANSACTION, strict=False):
            rows = self._spill_file.run_transaction(lambda transaction: list(map(transaction.pop, key_hashes)))  # noqa: B023
            for row in filter(None, rows):
                entries += pickling.deserialize_value(row)
        self._entry_count -= len(entries)
        return entries

    def scan_entries(self, row_count: int) -> Iterator[Entries]:
        """Yield the current entries, `row_count` rows at a time. Every entry present throughout the scan is yielded."""
        start = b"\0"

        def read_rows(transaction: lmdb.Transaction) -> list[tuple[Any, Any]]:
            cursor = transaction.cursor()
            return list(islice(cursor, row_count)) if cursor.set_range(start) else []

        while rows := self._spill_file.run_transaction(read_rows):
            start = rows[-1][0] + b"\0"
            yield [entry for _, row in rows for entry in pickling.deserialize_value(row)]


class SpilledPriorityQueue:
    """Spilled items, ordered by integer sort key and then by insertion order."""

    def __init__(self, spill_file: SpillFile) -> None:
        self._spill_file = spill_file
        self._sequence_numbers = count()
        self._head = deque[tuple[bytes, bytes]]()  # The lowest rows, already deleted from the file.

    def __bool__(self) -> bool:
        return bool(self._head)

    @property
    def min_sort_key(self) -> int:
        return int.from_bytes(self._head[0][0][:9]) - _SORT_KEY_OFFSET

    def put_items(self, items_by_sort_key: Iterable[tuple[int, Iterable[Any]]]) -> None:
        rows = (
            (
                (sort_key + _SORT_KEY_OFFSET).to_bytes(9) + next(self._sequence_numbers).to_bytes(8),
                pickling.serialize_value(chunk),
            )
            for sort_key, items in items_by_sort_key
            for chunk in batched(items, _ITEMS_PER_ROW, strict=False)
        )
        for transaction_rows in batched(chain(self._head, rows), _ROWS_PER_TRANSACTION, strict=False):
            self._spill_file.run_transaction(lambda transaction: transaction.cursor().putmulti(transaction_rows))  # noqa: B023
        self._head = self._spill_file.run_transaction(_pop_head_rows)

    def pop_items(self) -> tuple[int, list[Any]]:
        """Remove and return the lowest sort key, and some or all of its items."""
        sort_key, (_, row) = self.min_sort_key, self._head.popleft()
        self._head = self._head or self._spill_file.run_transaction(_pop_head_rows)
        return sort_key, list(pickling.deserialize_value(row))


def _pop_head_rows(transaction: lmdb.Transaction) -> deque[tuple[Any, Any]]:
    rows = deque(islice(transaction.cursor(), _HEAD_ROW_COUNT))
    for key, _ in rows:
        transaction.delete(key)
    return rows
