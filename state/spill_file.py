"""Files for state that does not fit in memory. Recovery never reads them, so they are not synced."""

import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Buffer, Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import lmdb

from tidegate.state.local_directories import get_home_path
from tidegate.state.storage import create_private_directory

_INITIAL_MAP_SIZE = 1 << 26
_OPTIONS: dict[str, Any] = {"subdir": False, "lock": False, "sync": False, "meminit": False, "lib_version": 0}


class SpillFile:
    """An unlinked LMDB file: no other process can open it, and the OS frees it however this process exits."""

    def __init__(self, *, readahead: bool) -> None:
        self._lock = threading.Lock()
        try:
            with tempfile.NamedTemporaryFile(dir=create_private_directory(_get_spill_directory())) as file:
                self._file = lmdb.open(file.name, _INITIAL_MAP_SIZE, readahead=readahead, **_OPTIONS)
        except (lmdb.Error, OSError) as error:
            raise _build_spill_error(error) from None

    def run_transaction[T](self, action: Callable[[lmdb.Transaction], T]) -> T:
        """Run `action` in a write transaction, possibly more than once. Keep it small: writes are buffered in RAM."""
        with self._lock:
            while True:
                try:
                    with self._file.begin(write=True) as transaction:
                        return action(transaction)
                except lmdb.MapFullError:
                    self._file.set_mapsize(4 * self._file.info()["map_size"])
                except lmdb.Error as error:
                    raise _build_spill_error(error) from None

    def close(self) -> None:
        with self._lock:
            self._file.close()


def map_spill_file(size: int, contents: Iterable[Buffer] = ()) -> mmap.mmap:
    """Map a new unlinked file that has `contents`, and then zeros up to `size` bytes. It is freed with the mapping."""
    try:
        with tempfile.TemporaryFile(dir=create_private_directory(_get_spill_directory())) as file:
            file.writelines(contents)
            # Writing to a hole in a mapped file would kill the process if the disk is full.
            while (missing_bytes := size - file.tell()) > 0:
                file.write(bytes(min(missing_bytes, 1 << 20)))
            file.flush()
            return mmap.mmap(file.fileno(), 0, trackfd=False)
    except OSError as error:
        raise _build_spill_error(error) from None


def _get_spill_directory() -> Path:
    return Path(os.environ.get("TIDEGATE_SPILL_DIR") or get_home_path() / "spill").expanduser()


def _build_spill_error(error: Exception) -> OSError:
    return OSError(
        f"Cannot spill state to {_get_spill_directory()}: {error}. "
        "Free disk space, set TIDEGATE_SPILL_DIR to a larger disk, or increase the job's state_memory_mb."
    )


class SpilledBlobStore:
    """Spilled blobs. Each is deleted after its reader function is garbage-collected."""

    def __init__(self, spill_file: SpillFile) -> None:
        self._spill_file = spill_file
        self._sequence_numbers = count()
        self._pending_deletions = deque[bytes]()  # A finalizer may run inside a transaction, so deletion is deferred.

    def put_blob(self, content: bytes) -> Callable[[], bytes]:
        """Store `content`, and return a thread-safe function that reads it."""
        key = next(self._sequence_numbers).to_bytes(8)
        obsolete_keys = [self._pending_deletions.popleft() for _ in range(len(self._pending_deletions))]
        self._spill_file.run_transaction(
            lambda transaction: [*map(transaction.delete, obsolete_keys), transaction.put(key, content)]
        )

        def read_blob() -> bytes:
            return self._spill_file.run_transaction(lambda transaction: bytes(transaction.get(key, b"")))

        weakref.finalize(read_blob, self._pending_deletions.append, key)
        return read_blob
