"""Makes a stream that can be read only once, such as a socket or a pipe, replayable.

A background thread copies the stream into segment files, each named by the offset of its first byte, and readers read
those. Each `Journal` instance starts a new segment, and a segment ends where the next begins, so bytes that a suspended
process appends after it resumes are never read.
"""

import os
import select
import stat
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from tidegate.runtime.errors import DataError
from tidegate.runtime.source import Chunk, Reader, Rejected
from tidegate.state.storage import fsync_descriptor

MAX_LINE_BYTES = 1 << 20
BLOCK_BYTES = 1 << 18
RECEIVE_TIMEOUT_SECONDS = 0.1  # The maximum time that a `ReceiveFunction` blocks.
SEGMENT_BYTES = 4 << 20
MAX_BACKLOG_BYTES = 8 << 20  # Receiving stops at this many unread bytes, which applies back pressure to the sender.

# Appends the bytes that arrive within `RECEIVE_TIMEOUT_SECONDS` to a file. Returns False at the end of the stream.
type ReceiveFunction = Callable[[FileIO], bool]


class Journal:
    """A stream's bytes starting at `offset`: those that earlier attempts received, then new ones.

    A `continuous` stream, such as a pipe, resumes where the last attempt stopped. For any other stream, an incomplete
    last line is dropped, because its remainder will never arrive.
    """

    def __init__(self, directory: Path, offset: int, receive: ReceiveFunction, *, continuous: bool) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory = directory
        self._segment_starts = sorted(int(path.stem) for path in directory.glob("*.log"))
        if self._segment_starts and offset < self._segment_starts[0]:
            raise DataError(
                "This checkpoint is older than the journal of a stream that cannot be read again. "
                "Restore from the job's latest checkpoint or savepoint, or start a new run."
            )
        self._size = max(offset, self._get_recorded_size(continuous))
        self._read_offset = offset
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._condition = threading.Condition()
        self._ended = (directory / "ended").exists()
        self._thread = threading.Thread(target=self._record_stream, args=(receive,), name="journal", daemon=True)
        self._thread.start()

    def read(self, offset: int, size: int) -> tuple[bytes, bool]:
        """Return up to `size` bytes at `offset`, and whether they reach the end of the stream.

        If receiving failed, the error is raised after all earlier bytes have been returned.
        """
        with self._condition:
            if self._error and self._read_offset >= self._size:
                raise self._error
            stop = min(offset + size, self._size)
            ended = self._ended and stop == self._size
            self._read_offset = max(self._read_offset, stop)
            self._condition.notify()
            starts = self._segment_starts[max(bisect_right(self._segment_starts, offset) - 1, 0) :]
        parts = []
        for start, end in zip(starts, [*starts[1:], stop]):
            if (byte_count := min(end, stop) - offset) > 0:
                with self._get_segment_path(start).open("rb") as file:
                    parts.append(os.pread(file.fileno(), byte_count, offset - start))
                offset += byte_count
        return b"".join(parts), ended

    def trim_segments(self, offset: int) -> None:
        """Delete segments that end at or before a committed offset."""
        with self._condition:
            while len(self._segment_starts) > 1 and self._segment_starts[1] <= offset:
                self._get_segment_path(self._segment_starts.pop(0)).unlink(missing_ok=True)

    def close(self) -> None:
        with self._condition:
            self._closing.set()
            self._condition.notify()
        self._thread.join()

    def _get_segment_path(self, start: int) -> Path:
        return self._directory / f"{start:020}.log"

    def _get_recorded_size(self, continuous: bool) -> int:
        if not self._segment_starts:
            return 0
        last = self._get_segment_path(self._segment_starts[-1])
        return self._segment_starts[-1] + (last.stat().st_size if continuous else last.read_bytes().rfind(b"\n") + 1)

    def _record_stream(self, receive: ReceiveFunction) -> None:
        try:
            while not (self._ended or self._closing.is_set()):
                self._record_segment(receive)
        except Exception as error:
            self._error = error

    def _record_segment(self, receive: ReceiveFunction) -> None:
        start, is_open = self._size, True
        if start in self._segment_starts:  # The segment has no usable data, but a suspended process may have it open.
            self._get_segment_path(start).unlink()
        with FileIO(self._get_segment_path(start), "x") as file:
            with self._condition:
                self._segment_starts = sorted({*self._segment_starts, start})
            synced, sync_at = start, time.monotonic() + 1
            while is_open and self._size - start < SEGMENT_BYTES and not self._closing.is_set():
                is_open = receive(file)
                if self._size > synced and time.monotonic() > sync_at:
                    fsync_descriptor(file.fileno())
                    synced, sync_at = self._size, time.monotonic() + 1
                with self._condition:
                    self._size = start + file.tell()
                    self._condition.wait_for(
                        lambda: self._size - self._read_offset < MAX_BACKLOG_BYTES or self._closing.is_set()
                    )
            fsync_descriptor(file.fileno())
        if not is_open:
            (self._directory / "ended").touch()
            self._ended = True


def write_all(file: FileIO, data: bytes) -> None:
    """Write all of `data`. An unbuffered write can be partial, for example when the disk is nearly full."""
    while data:
        data = data[file.write(data) :]


def create_descriptor_receiver(descriptor: int) -> ReceiveFunction:
    """Return a function that receives from `descriptor`, such as that of standard input."""
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)

    def receive_block(file: FileIO) -> bool:
        if not select.select([descriptor], [], [], RECEIVE_TIMEOUT_SECONDS)[0]:
            return True
        if sys.platform == "linux" and is_pipe:  # One system call, so a kill between read and write loses no data.
            return os.splice(descriptor, file.fileno(), BLOCK_BYTES) > 0
        write_all(file, data := os.read(descriptor, BLOCK_BYTES))
        return bool(data)

    return receive_block


class LineReader(Reader):
    """Reads the UTF-8 lines of a stream that restarts in each attempt and was framed by `LineFramer`."""

    def __init__(self, name: str, position: tuple[int, int] | None, open_journal: Callable[[int], Journal]) -> None:
        self._name = name
        self._offset, self._line_count = position or (0, 0)
        self._journal = open_journal(self._offset)
        self._buffered_lines: list[bytes] = []  # The lines that follow the offset.

    def read(self, limit: int) -> Chunk | None:
        if not self._buffered_lines:
            data, ended = self._journal.read(self._offset, MAX_LINE_BYTES + 2)
            if ended and not data:
                return None
            self._buffered_lines = data.split(b"\n")[:-1]
        lines = self._buffered_lines[:limit]
        del self._buffered_lines[:limit]
        if not lines:
            return Chunk([])
        first_line_number = self._line_count + 1
        block = b"\n".join(lines) + b"\n"
        self._offset += len(block)
        self._line_count += len(lines)
        if len(block) <= MAX_LINE_BYTES:
            try:
                text = block.decode("utf-8-sig" if first_line_number == 1 else "utf-8")
                return Chunk(
                    text.replace("\r\n", "\n").split("\n")[:-1],
                    locate=lambda i: self._format_location(first_line_number + i),
                )
            except UnicodeDecodeError:
                pass
        return self._decode_each_line(lines, first_line_number)

    def _decode_each_line(self, lines: list[bytes], first_line_number: int) -> Chunk:
        records, line_numbers, rejected = [], [], []
        for line_number, line in enumerate(lines, first_line_number):
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"The line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
                records.append(line.removesuffix(b"\r").decode("utf-8-sig" if line_number == 1 else "utf-8"))
                line_numbers.append(line_number)
            except ValueError as error:
                reason = "The line is not UTF-8. Send UTF-8 text." if isinstance(error, UnicodeError) else error
                rejected.append(
                    Rejected(self._format_location(line_number), str(reason), line.decode(errors="backslashreplace"))
                )
        return Chunk(records, rejected, locate=lambda index: self._format_location(line_numbers[index]))

    def _format_location(self, line_number: int) -> str:
        return f"{self._name}, line {line_number}"

    def position(self) -> tuple[int, int]:
        return self._offset, self._line_count

    def commit(self, position: tuple[int, int]) -> None:
        self._journal.trim_segments(position[0])

    def close(self) -> None:
        self._journal.close()


class LineFramer:
    """Splits blocks into complete lines. An oversized line is truncated to `MAX_LINE_BYTES + 1`, to be rejected later.

    >>> framer = LineFramer()
    >>> framer.feed_block(b"a\\nb"), framer.feed_block(b"c"), framer.flush_tail()
    (b'a\\n', b'', b'bc\\n')
    """

    def __init__(self) -> None:
        self._tail = bytearray()
        self._skipping = False

    def feed_block(self, block: bytes) -> bytes:
        """Add a `block` of at most `BLOCK_BYTES` bytes, and return the lines that it completes."""
        head, newline, remainder = block.partition(b"\n")
        complete_lines = b""
        if not self._skipping:
            self._tail += head
            if newline or len(self._tail) > MAX_LINE_BYTES:
                complete_lines, self._skipping = bytes(self._tail[: MAX_LINE_BYTES + 1]) + b"\n", True
                self._tail.clear()
        if newline:
            split_offset = remainder.rfind(b"\n") + 1
            complete_lines, self._tail, self._skipping = (
                complete_lines + remainder[:split_offset],
                bytearray(remainder[split_offset:]),
                False,
            )
        return complete_lines

    def flush_tail(self) -> bytes:
        """Return the buffered incomplete line, if any, with a newline appended."""
        return self.feed_block(b"\n") if self._tail else b""
