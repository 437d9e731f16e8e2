"""A journal that survives the loss of its host: each segment is uploaded to the object store before it is readable."""

import time
from io import FileIO

from tidegate.connectors.journal import MAX_BACKLOG_BYTES, SEGMENT_BYTES, Journal, ReceiveFunction
from tidegate.runtime.errors import Outage
from tidegate.state.local_directories import allocate_temporary_path
from tidegate.state.s3_client import transfer_executor
from tidegate.state.storage import Storage

_SEGMENT_INTERVAL_SECONDS = 0.2  # Input is batched for this long, because each segment upload is a billed request.


class S3Journal(Journal):
    """Journal for a stream of complete lines that restarts in each attempt."""

    def __init__(self, storage: Storage, offset: int, receive: ReceiveFunction) -> None:
        self._storage = storage
        (directory := allocate_temporary_path()).mkdir()
        names = storage.list_names()
        for name, content in zip(names, transfer_executor.map(storage.read_bytes, names, buffersize=8)):
            (directory / name).write_bytes(content)
        super().__init__(directory, offset, receive, continuous=False)

    def trim_segments(self, offset: int) -> None:
        previous_starts = list(self._segment_starts)
        super().trim_segments(offset)
        self._storage.delete_files(
            [self._get_segment_path(start).name for start in previous_starts if start < self._segment_starts[0]]
        )

    def _record_segment(self, receive: ReceiveFunction) -> None:
        path, is_open, deadline = self._get_segment_path(self._size), True, time.monotonic() + _SEGMENT_INTERVAL_SECONDS
        with FileIO(path, "w") as file:
            while is_open and file.tell() < SEGMENT_BYTES and time.monotonic() < deadline:
                is_open = receive(file)
        if content := path.read_bytes():
            if not self._storage.put_if_absent(path.name, content):
                raise Outage(f"Journal segment {path.name} was already written by a worker of an earlier attempt.")
            with self._condition:
                self._segment_starts.append(self._size)
                self._size += len(content)
                self._condition.wait_for(
                    lambda: self._size - self._read_offset < MAX_BACKLOG_BYTES or self._closing.is_set()
                )
        if not is_open:
            self._storage.put_if_absent("ended", b"")
            self._ended = True
