"""The ZeroMQ transport. Sends never block. A disconnect or a heartbeat timeout produces `ConnectionLost`."""

import functools
import logging
import operator
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from socket import socketpair
from typing import Self

import msgspec
import zmq

from tidegate.runtime.errors import DataError, TidegateError
from tidegate.runtime.wire.messages import JOB_MANAGER, ChannelData, ClientResponse, ConnectionLost, Message
from tidegate.runtime.wire.security import CurveAuthenticator, Socket

MAX_FRAME_BYTES = 1 << 30
# libzmq's I/O thread responds to pings, so only a suspended or unreachable process times out.
HEARTBEAT_TIMEOUT_SECONDS = 7

# A ping cannot interrupt a frame, so each frame must arrive within the heartbeat timeout, also on a slow link.
_FRAGMENT_BYTES = 1 << 20
_CONNECT_TIMEOUT_SECONDS = 20
# A worker's ZAP handler runs in Python, so a user function can block it for a long time.
_HANDSHAKE_TIMEOUT_SECONDS = 3600
_OPEN_FILE_LIMIT = 10_240  # Enough for the maximum parallelism.
_MAX_MESSAGES_PER_POLL = 256  # Maximum messages read from a socket per poll.
_DECODER = msgspec.msgpack.Decoder(functools.reduce(operator.or_, set(Message.__subclasses__()) - {ConnectionLost}))
_log = logging.getLogger(__name__)

type Buffer = bytes | memoryview
type Event = tuple[str, Message]


class StopSignal:
    """Set from another thread or a signal handler, it interrupts `poll` in every `Network` created with it."""

    def __init__(self) -> None:
        self.is_set = False
        self.reader, self._writer = socketpair()

    def set(self, *_: object) -> None:
        self.is_set = True
        self._writer.close()

    def close(self) -> None:
        self.reader.close()


class Network:
    """One thread's sockets."""

    def __init__(self, secret: bytes, stop: StopSignal | None = None) -> None:
        self.has_connected = False  # Whether any outgoing connection has ever been accepted.
        self._context = zmq.Context[Socket]()
        self._context.set(zmq.MAX_SOCKETS, 16384)
        self._authenticator = CurveAuthenticator(self._context, secret)
        self._poller = zmq.Poller()
        self._sockets: list[Socket] = []
        self._readers: dict[Socket | int, Callable[[], Iterator[Event]]] = {}
        self._outgoing_sockets: dict[str, Socket] = {}
        self._connect_deadlines: dict[str, float] = {}
        self._router: Socket | None = None
        self._connected_peers: set[str] = set()
        self._probe_until = 0.0
        self._disconnect_events: list[Event] = []
        if stop:
            self.register_reader(stop.reader.fileno(), lambda: iter(()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for socket in self._sockets:
            socket.close(0)
        self._context.term()

    def serve_requests(self, host: str, port: int = 0) -> int:
        """Accept bidirectional connections, each as a new peer. Return the bound port."""
        router = self._router = self._create_socket(zmq.ROUTER)
        router.router_mandatory = True
        self._authenticator.configure_server(router)
        self._monitor_socket(router, zmq.EVENT_DISCONNECTED, lambda _: self._start_probing())

        def read_requests() -> Iterator[Event]:
            for identity, *frames in _receive_pending(router):
                self._connected_peers.add(peer := identity.hex())
                if not (events := list(_decode_events(peer, frames))):
                    self.send_message(
                        peer, ClientResponse(error="The job manager cannot decode this request. Use the same release.")
                    )
                yield from events

        self.register_reader(router, read_requests)
        return _bind_socket(router, host, range(port, port + 1))

    def listen_on_tcp(self, host: str, ports: range) -> int:
        """Accept one-way connections. Return the port."""
        self._authenticator.configure_server(socket := self._create_receiver())
        return _bind_socket(socket, host, ports)

    def listen_on_ipc(self, path: str) -> str | None:
        """Accept unencrypted one-way connections at `path`, which must be in a directory private to this user."""
        if len(path.encode()) > zmq.IPC_PATH_MAX_LEN:
            return None
        self._create_receiver().bind(address := f"ipc://{path}")
        return address

    def connect_to_job_manager(self, address: str, timeout_seconds: float = _CONNECT_TIMEOUT_SECONDS) -> None:
        """Connect to the job manager."""
        socket = self._connect_to_peer(JOB_MANAGER, address, zmq.DEALER, timeout_seconds)
        self.register_reader(
            socket,
            lambda: (event for frames in _receive_pending(socket) for event in _decode_events(JOB_MANAGER, frames)),
        )

    def register_reader(self, source: Socket | int, read: Callable[[], Iterator[Event]]) -> None:
        """Call `read` whenever a socket or file descriptor has input."""
        self._readers[source] = read
        self._poller.register(source, zmq.POLLIN)

    def unregister_reader(self, source: int) -> None:
        del self._readers[source]
        self._poller.unregister(source)

    def send_message(self, peer: str, message: Message) -> None:
        """Send `message` to `peer`: a connected client's id, `JOB_MANAGER`, or an address."""
        payload_frames: list[bytes] = []
        if isinstance(message, ChannelData):  # Large buffers are sent as separate frames, which avoids copying them.
            payload_frames, message = message.frames, msgspec.structs.replace(message, frames=[])
        frames: Sequence[Buffer] = [msgspec.msgpack.encode(message), *payload_frames]
        if (size := max(map(len, frames))) > MAX_FRAME_BYTES:
            raise DataError(f"A message of {size:,} bytes is over the limit of 1 GiB. Read large data from files.")
        frames = _split_frames(frames) if size >= _FRAGMENT_BYTES else frames
        if self._router:
            self._send_to_connected_peer(peer, frames)
        else:
            with suppress(zmq.Again):  # The connection has ended, which its monitor reports.
                socket = self._outgoing_sockets.get(peer) or self._connect_to_peer(
                    peer, peer, zmq.PUSH, _CONNECT_TIMEOUT_SECONDS
                )
                socket.send_multipart(frames, zmq.DONTWAIT, copy=False)

    def poll(self, timeout_seconds: float) -> list[Event]:
        """Return the received events, blocking for at most `timeout_seconds`."""
        now = time.monotonic()
        if probing := now < self._probe_until:
            for peer in list(self._connected_peers):
                self._send_to_connected_peer(peer, [b""])
        timeout_seconds = 0 if self._disconnect_events else min(timeout_seconds, 0.02 if probing else 0.25)
        ready = self._poller.poll(max(0, timeout_seconds * 1000 + 0.999) if timeout_seconds > 0 else 0)  # type: ignore[arg-type]
        events = [event for source, _ in ready if source in self._readers for event in self._readers[source]()]
        # Check timeouts after reading events: a connection may have succeeded while this thread was in a slow function.
        for peer in [peer for peer, deadline in self._connect_deadlines.items() if now > deadline]:
            self._report_disconnect(peer)
        disconnect_events, self._disconnect_events = self._disconnect_events, []
        return events + disconnect_events

    def _create_socket(self, socket_type: int) -> Socket:
        self._sockets.append(socket := self._context.socket(socket_type))
        socket.sndhwm = socket.rcvhwm = socket.linger = 0  # Credits bound the queues. A full one would drop pings.
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, HEARTBEAT_TIMEOUT_SECONDS * 1000
        if socket_type in (zmq.PUSH, zmq.PULL):
            socket.handshake_ivl = _HANDSHAKE_TIMEOUT_SECONDS * 1000
        return socket

    def _create_receiver(self) -> Socket:
        socket = self._create_socket(zmq.PULL)
        self.register_reader(
            socket, lambda: (event for frames in _receive_pending(socket) for event in _decode_events("", frames))
        )
        return socket

    def _connect_to_peer(self, peer: str, address: str, socket_type: int, timeout_seconds: float) -> Socket:
        socket = self._outgoing_sockets[peer] = self._create_socket(socket_type)
        if not address.startswith("ipc:"):
            self._authenticator.configure_client(socket)
        self._connect_deadlines[peer] = time.monotonic() + timeout_seconds
        accepted = zmq.EVENT_CONNECTED if socket_type == zmq.PUSH else zmq.EVENT_HANDSHAKE_SUCCEEDED

        def handle_socket_event(event: int) -> None:
            if event == accepted:
                self._connect_deadlines.pop(peer, None)
                self.has_connected = True
            else:  # libzmq would reconnect silently, and lose the in-flight messages.
                self._report_disconnect(peer)

        self._monitor_socket(socket, accepted | zmq.EVENT_DISCONNECTED, handle_socket_event)
        try:
            socket.connect(address)
        except zmq.ZMQError:
            raise TidegateError(f"{address} is not a valid address. Write it as HOST:PORT.") from None
        return socket

    def _report_disconnect(self, peer: str) -> None:
        self._connect_deadlines.pop(peer, None)
        self._disconnect_events.append((peer, ConnectionLost()))

    def _monitor_socket(self, socket: Socket, events: int, handle_event: Callable[[int], None]) -> None:
        self._sockets.append(monitor := socket.get_monitor_socket(events))

        def read_events() -> Iterator[Event]:
            for frames in _receive_pending(monitor):
                handle_event(int.from_bytes(frames[0][:2], "little"))
            yield from ()

        self.register_reader(monitor, read_events)

    def _start_probing(self) -> None:
        """The monitor does not identify the disconnected peer, so probe all peers: the send to that one fails."""
        self._probe_until = time.monotonic() + 0.5

    def _send_to_connected_peer(self, peer: str, frames: Sequence[Buffer]) -> None:
        assert self._router
        try:
            self._router.send_multipart([bytes.fromhex(peer), *frames], zmq.DONTWAIT, copy=False)
        except zmq.ZMQError:
            if peer in self._connected_peers:
                self._connected_peers.remove(peer)
                self._report_disconnect(peer)


def _bind_socket(socket: Socket, host: str, ports: range) -> int:
    _raise_open_file_limit()
    for port in ports:
        try:
            socket.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or port == ports[-1]:
                raise TidegateError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
        else:
            break
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def _raise_open_file_limit() -> None:
    """Each peer uses several file descriptors, and the default soft limit is usually only 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILE_LIMIT:  # RLIM_INFINITY may be -1.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILE_LIMIT else _OPEN_FILE_LIMIT, hard))


def _receive_pending(socket: Socket) -> Iterator[list[bytes]]:
    with suppress(zmq.Again):
        for _ in range(_MAX_MESSAGES_PER_POLL):
            yield _join_fragments(socket.recv_multipart(zmq.DONTWAIT))


def _split_frames(frames: Sequence[Buffer]) -> list[Buffer]:
    """Split each frame into fragments. Its last fragment is shorter than `_FRAGMENT_BYTES`, and may be empty."""
    return [
        memoryview(frame)[start : start + _FRAGMENT_BYTES]
        for frame in frames
        for start in range(0, len(frame) + 1, _FRAGMENT_BYTES)
    ]


def _join_fragments(fragments: list[bytes]) -> list[bytes]:
    frames, start = [], 0
    for end, fragment in enumerate(fragments, 1):
        if len(fragment) != _FRAGMENT_BYTES or end == len(fragments):
            frames.append(b"".join(fragments[start:end]))
            start = end
    return frames


def _decode_events(peer: str, frames: list[bytes]) -> Iterator[Event]:
    if not frames[0]:
        return  # A probe.
    try:
        message = _DECODER.decode(frames[0])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        _log.warning("Ignored a message that this release of Tidegate cannot decode: %s", error)
        return
    if isinstance(message, ChannelData):
        message.frames = frames[1:]
    yield peer, message
