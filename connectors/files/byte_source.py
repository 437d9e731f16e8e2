"""Reads bytes by offset from a file. No descriptor stays open between reads."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tidegate.runtime.errors import DataError

_PROBE_BYTES = 4096


class FileChangedError(DataError):
    """A file no longer contains the bytes that were read from it."""

    @classmethod
    def for_file(cls, name: str) -> FileChangedError:
        return cls(
            f"{name} has changed in a range that the job has already read. "
            "Restore the original file, or start a new run with --fresh or job.run(fresh=True)."
        )


class ByteSource(Protocol):
    def read(self, offset: int, size: int) -> tuple[bytes, bool]:
        """Return up to `size` bytes at `offset`, and whether they reach the end of the input."""


class FileByteSource:
    """A file, by path or inherited descriptor. `read` raises if the inode or the last bytes read have changed."""

    def __init__(self, name: str, file: str | int) -> None:
        self._name, self._file = name, file
        self._inode: int | None = None
        self._last_read_tail = 0, b""
        self.completion_time = math.inf  # As of the last read.

    def get_file_version(self) -> tuple[int, int, int]:
        """Return the inode, size and ctime. Any modification of the file changes the result."""
        with self._open_descriptor() as descriptor:
            status = os.fstat(descriptor)
        return status.st_ino, status.st_size, status.st_ctime_ns

    def read(self, offset: int, size: int) -> tuple[bytes, bool]:
        with self._open_descriptor() as descriptor:
            if size > 32 * _PROBE_BYTES:  # End at a newline, so that the caller need not copy the block.
                probe = os.pread(descriptor, _PROBE_BYTES, offset + size - _PROBE_BYTES)
                size -= _PROBE_BYTES - (probe.rfind(b"\n") + 1 or _PROBE_BYTES)
            data = os.pread(descriptor, size, offset)
            status, (tail_offset, expected_tail) = os.fstat(descriptor), self._last_read_tail
            if (
                self._inode not in (None, status.st_ino)
                or os.pread(descriptor, len(expected_tail), tail_offset) != expected_tail
            ):
                raise FileChangedError.for_file(self._name)
        self._inode, self.completion_time = status.st_ino, get_completion_time(status.st_mtime, status.st_size)
        if tail := data[-256:]:
            self._last_read_tail = offset + len(data) - len(tail), tail
        return data, offset + len(data) >= status.st_size

    @contextmanager
    def _open_descriptor(self) -> Iterator[int]:
        with translate_file_errors(self._name):
            descriptor = os.dup(self._file) if isinstance(self._file, int) else os.open(self._file, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def get_completion_time(modified: float, size: int) -> float:
    """Return the time at which an unmodified file counts as complete, even if its last line has no newline.

    A buffered writer flushes mid-line at multiples of 4 KiB, so such a `size` gets a much longer timeout.
    """
    return modified + (60 if size % 4096 else 86_400)


@contextmanager
def translate_file_errors(name: str) -> Iterator[None]:
    """Convert permanent file errors to `DataError`, which fails the job without a restart."""
    try:
        yield
    except FileNotFoundError:
        raise FileChangedError(
            f"{name} is missing on {platform.node()}. Make it available on every host of the job, "
            "or start a new run with --fresh or job.run(fresh=True)."
        ) from None
    except PermissionError:
        raise DataError(f"{name} cannot be read: permission denied.") from None
