"""A job's log of events and worker output. I/O errors are suppressed, so they never fail the job."""

from contextlib import suppress
from pathlib import Path

import msgspec

from tidegate.runtime.wire.status import LogLine

_MAX_FILE_BYTES = 32 << 20  # The file is rotated above this size. One rotated file is retained.
_READ_BYTES = 1 << 20
_DECODER = msgspec.json.Decoder(LogLine)


class JobLog:
    """A JSON Lines log whose byte offsets keep increasing across file rotations."""

    def __init__(self, path: Path) -> None:
        self._path, self._rotated_path = path, path.with_suffix(".1.jsonl")
        self._rotated_start_offset, self._start_offset = 0, _get_file_size(self._rotated_path)
        self.end_offset = self._start_offset + _get_file_size(path)

    def append_line(self, line: LogLine) -> None:
        with suppress(OSError):
            if self.end_offset - self._start_offset > _MAX_FILE_BYTES:
                self._path.replace(self._rotated_path)
                self._rotated_start_offset, self._start_offset = self._start_offset, self.end_offset
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(line) + b"\n")
        self.end_offset = self._start_offset + _get_file_size(self._path)

    def read_lines(self, offset: int) -> tuple[list[LogLine], int]:
        """Return about `_READ_BYTES` of lines starting at `offset`, and the offset of the next line."""
        offset = max(offset, self._rotated_start_offset)
        path, start = (
            (self._rotated_path, self._rotated_start_offset)
            if offset < self._start_offset
            else (self._path, self._start_offset)
        )
        lines = []
        with suppress(OSError), path.open("rb") as file:
            file.seek(offset - start)
            for text in file.readlines(_READ_BYTES):
                offset += len(text)
                with suppress(msgspec.DecodeError):
                    lines.append(_DECODER.decode(text))
        return lines, offset


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
