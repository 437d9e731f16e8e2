"""Snapshot files: write-once LMDB files of a few large blobs."""

import shutil
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path

import lmdb

from tidegate.state.manifest import FileChecksum, build_corruption_error
from tidegate.state.storage import Storage

_MAP_HEADROOM_BYTES = 1 << 24  # For B-tree pages. The map counts against `ulimit -v`, so it grows with the file.
_open_lock = threading.Lock()  # LMDB forbids opening a file twice concurrently in one process.


def write_snapshot_file(storage: Storage, name: str, blobs: Iterable[bytes]) -> FileChecksum:
    """Store `blobs` under the keys 0, 1, 2, ..., and return the file's size and checksum."""
    path = storage.get_staging_path(name)
    try:
        options = {"subdir": False, "lock": False, "sync": False, "mode": 0o600, "lib_version": 0}
        with lmdb.open(str(path), map_size=_MAP_HEADROOM_BYTES, **options) as environment:  # type: ignore[arg-type]
            for key, blob in enumerate(blobs):
                if (map_size := path.stat().st_size + len(blob) + _MAP_HEADROOM_BYTES) > environment.info()["map_size"]:
                    environment.set_mapsize(2 * map_size)
                with environment.begin(write=True) as transaction:  # One transaction per blob bounds memory use.
                    transaction.put(key.to_bytes(4), blob)
        file = compute_checksum(path)
        storage.commit_file(name)
    except (lmdb.Error, OSError) as error:
        path.unlink(missing_ok=True)  # If the disk is full, a partial file would keep it full.
        raise OSError(f"Cannot write {storage}/{name}: {error}") from None
    return file


def compute_checksum(path: Path) -> FileChecksum:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return FileChecksum(size, checksum)


def fetch_verified_file(storage: Storage, name: str, expected: FileChecksum) -> Path:
    """Return the local path of `name`, verified against `expected`.

    LMDB has no checksums: it would return corrupt bytes, or crash on a truncated file.
    """
    try:
        actual = compute_checksum(path := storage.get_local_path(name))
        if actual != expected and storage.evict_cached_file(name):  # Only the cached copy may be corrupt.
            actual = compute_checksum(path := storage.get_local_path(name))
    except FileNotFoundError:
        raise build_corruption_error(f"The snapshot {storage}/{name}", "is missing") from None
    if actual != expected:
        reason = (
            "does not match its checksum"
            if actual.size == expected.size
            else f"has {actual.size} of {expected.size} bytes"
        )
        raise build_corruption_error(f"The snapshot {storage}/{name}", reason)
    return path


def copy_file(source: Storage, name: str, expected: FileChecksum, target: Storage, new_name: str) -> None:
    shutil.copy(fetch_verified_file(source, name, expected), target.get_staging_path(new_name))
    target.commit_file(new_name)
    source.evict_cached_file(name)
    target.evict_cached_file(new_name)


def read_blob(path: Path, key: int) -> bytes:
    with _open_lock, lmdb.open(str(path), subdir=False, lock=False, readonly=True) as file, file.begin() as transaction:
        blob = transaction.get(key.to_bytes(4))
    assert blob is not None
    return bytes(blob)
