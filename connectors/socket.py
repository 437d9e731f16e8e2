"""Lines of text from a TCP server."""

import socket
import time
from functools import partial
from io import FileIO

from tidegate.connectors.journal import BLOCK_BYTES, RECEIVE_TIMEOUT_SECONDS, Journal, LineFramer, LineReader, write_all
from tidegate.connectors.s3_journal import S3Journal
from tidegate.runtime.errors import Outage, PlanError
from tidegate.runtime.source import ReadContext, Reader, Source
from tidegate.state.storage import Storage

_CONNECT_TIMEOUT_SECONDS = 5.0
_RETRY_INTERVAL_SECONDS = 0.5
_RECONNECT_TIMEOUT_SECONDS = (
    30.0  # Applies if the server has sent lines before, so that checkpoints can cover them in the meantime.
)


class SocketSource(Source[str]):
    """Connects to a server and reads UTF-8 lines until it closes the connection, or indefinitely with `reconnect`.

    Received lines are replayed after a restart. Data in transit when a connection fails is lost.
    """

    bounded = False

    def __init__(self, host: str, port: int, *, reconnect: bool = False) -> None:
        if not (isinstance(host, str) and isinstance(port, int) and 0 < port < 65536):
            raise PlanError(
                f'SocketSource takes a host and a port number, such as ("localhost", 9999), not ({host!r}, {port!r}).'
            )
        self.host, self.port, self.reconnect = host, port, reconnect

    def open(self, split: str, position: tuple[int, int] | None, context: ReadContext) -> Reader:
        return _SocketReader(self, context.storage, position)

    def describe(self) -> str:
        return f"SocketSource({self.host}:{self.port})"


class _SocketReader(LineReader):
    def __init__(self, source: SocketSource, storage: Storage, position: tuple[int, int] | None) -> None:
        self._source = source
        self._address = f"{source.host}:{source.port}"
        self._socket: socket.socket | None = None
        self._framer = LineFramer()
        self._next_connect_time = 0.0
        has_received_data = (
            storage.list_names()
            if storage.is_remote
            else any(path.stat().st_size for path in storage.root.glob("*.log"))
        )
        self._reconnect_deadline = time.monotonic() + _RECONNECT_TIMEOUT_SECONDS * bool(has_received_data)
        super().__init__(self._address, position, partial(self._open_journal, storage))

    def _open_journal(self, storage: Storage, offset: int) -> Journal:
        if storage.is_remote:
            return S3Journal(storage, offset, self._receive_block)
        return Journal(storage.root, offset, self._receive_block, continuous=False)

    def _receive_block(self, file: FileIO) -> bool:
        if self._socket is None:
            self._try_connect()
            return True
        try:
            block = self._socket.recv(BLOCK_BYTES)
        except OSError as error:
            if error.errno is not None:  # errno is None for a receive timeout.
                self._close_socket()
            return True
        write_all(file, self._framer.feed_block(block) if block else self._framer.flush_tail())
        if not block:
            self._close_socket()
        return bool(block) or self._source.reconnect

    def _try_connect(self) -> None:
        if time.monotonic() < self._next_connect_time:
            time.sleep(RECEIVE_TIMEOUT_SECONDS)
            return
        try:
            self._socket = socket.create_connection((self._source.host, self._source.port), _CONNECT_TIMEOUT_SECONDS)
        except OSError as error:
            self._next_connect_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
            if time.monotonic() < self._reconnect_deadline:
                return
            raise Outage(
                f"Cannot connect to {self._address}: {error.strerror or error}. "
                f"SocketSource is a client, so start the server first, for example with `nc -lk {self._source.port}`."
            ) from None
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.settimeout(RECEIVE_TIMEOUT_SECONDS)

    def _close_socket(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._framer = None, LineFramer()
        self._next_connect_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
        self._reconnect_deadline = time.monotonic() + _RECONNECT_TIMEOUT_SECONDS

    def close(self) -> None:
        super().close()
        self._close_socket()
