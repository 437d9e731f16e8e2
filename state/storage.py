"""Checkpoint storage: write-once files with slash-separated names, in a directory or on an object store."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def create_private_directory(path: Path) -> Path:
    """Create the directory `path` and any missing parents with mode 0700, and return `path`."""
    if not path.is_dir():
        create_private_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
        fsync_path(path.parent)
    return path


def fsync_descriptor(descriptor: int) -> None:
    """On macOS, `fsync` leaves data in the drive's cache, where writes may be reordered."""
    if full_fsync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # Some file systems do not support it.
            fcntl.fcntl(descriptor, full_fsync)
            return
    os.fsync(descriptor)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fsync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, content: bytes) -> bool:
    """Create a file atomically and durably. Return False if `path` exists."""
    if is_created := create_file(path, content, sync_content=True):
        fsync_path(path.parent)
    return is_created


def create_file(path: Path, content: bytes, *, sync_content: bool) -> bool:
    """Create a file atomically. Return False if `path` exists. Without `sync_content`, power loss can empty it."""
    temporary_path = create_private_directory(path.parent) / f".{path.name}.{secrets.token_hex(4)}"
    try:
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        if sync_content:
            fsync_path(temporary_path)
        path.hardlink_to(temporary_path)
    except FileExistsError:
        return False
    finally:
        temporary_path.unlink(missing_ok=True)
    return True


class Storage:
    """A local or shared directory. Failures raise `OSError`."""

    is_remote = False  # If True, `root` is only a local cache.

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def get_subdirectory(self, name: str) -> Storage:
        return Storage(self.root / name)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        """Store a small file. If `name` exists, leave it unchanged and return False."""
        return write_durably(self.root / name, content)

    def get_or_create(self, name: str, default: bytes) -> bytes:
        """Return the content of `name`, creating it from `default` if it is absent. The first writer wins."""
        with suppress(FileNotFoundError):
            return self.read_bytes(name)
        return default if self.put_if_absent(name, default) else self.read_bytes(name)

    def read_bytes(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def list_names(self, directory: str = "") -> list[str]:
        """Return the sorted names of the non-hidden direct children of `directory`."""
        with suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.root / directory) if not name.startswith("."))
        return []

    def delete_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def delete_files(self, names: Sequence[str]) -> None:
        for name in names:
            self.delete_file(name)

    def delete_recursively(self) -> None:
        """Delete the directory and its contents, ignoring errors."""
        shutil.rmtree(self.root, ignore_errors=True)

    def get_staging_path(self, name: str) -> Path:
        """Return the local path at which to write a large file. The file is durable only after `commit_file`."""
        return create_private_directory((self.root / name).parent) / (self.root / name).name

    def commit_file(self, name: str) -> None:
        fsync_path(self.root / name)
        fsync_path((self.root / name).parent)

    def get_local_path(self, name: str) -> Path:
        """Return a local path from which to read a large file."""
        return self.root / name

    def evict_cached_file(self, name: str) -> bool:
        """Delete the cached copy of a large file. Return False if this storage has no cache."""
        return False


def is_url(location: str) -> bool:
    return "://" in location
