"""Reads standard input, through a journal if it is not a regular file, so that it can be replayed."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate.connectors.files.byte_source import ByteSource, FileByteSource
from tidegate.connectors.journal import Journal, create_descriptor_receiver
from tidegate.runtime.errors import DataError
from tidegate.runtime.source import Chunk, Reader

DISPLAY_NAME = "standard input"


def open_stdin(position: Any, directory: Path, open_reader: Callable[[ByteSource, Any], Reader]) -> Reader:
    status = os.fstat(0)
    if stat.S_ISCHR(status.st_mode) and not os.isatty(0):
        raise DataError("Nothing is connected to standard input. Pipe the data to `python job.py`, or read a file.")
    stream_id = None if stat.S_ISREG(status.st_mode) else f"{status.st_dev}-{status.st_ino}"
    if position is not None and position.get("stream") != stream_id:
        raise DataError(
            "The checkpoint was taken while reading another standard input, so its offset is invalid for this one. "
            "Start a new run with --fresh or job.run(fresh=True)."
        )
    if stream_id is None:
        return open_reader(FileByteSource(DISPLAY_NAME, 0), position)
    journal = Journal(
        directory / stream_id, _get_replay_offset(position), create_descriptor_receiver(0), continuous=True
    )
    return _JournalReader(stream_id, journal, open_reader(journal, position))


class _JournalReader(Reader):
    def __init__(self, stream_id: str, journal: Journal, reader: Reader) -> None:
        self._stream_id, self._journal, self._reader = stream_id, journal, reader

    def read(self, limit: int) -> Chunk | None:
        return self._reader.read(limit)

    def position(self) -> Any:
        return self._reader.position() | {"stream": self._stream_id}

    def commit(self, position: Any) -> None:
        self._journal.trim_segments(_get_replay_offset(position))

    def close(self) -> None:
        self._journal.close()


def _get_replay_offset(position: Any) -> int:
    """Return the first journal offset that a restore needs. Compressed or transcoded input is replayed from 0."""
    return int(position["offset"]) if position and position["form"] == "plain" else 0
