"""A loopback TCP proxy that a test can disconnect."""

import socket
import threading
from contextlib import suppress


class TcpProxy:
    """Forwards `port` to `target_port`. While `is_connected` is false, it closes every connection."""

    def __init__(self, target_port):
        self._target_port, self._server = target_port, socket.create_server(("127.0.0.1", 0))
        self.port, self.is_connected = self._server.getsockname()[1], True
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self.is_connected = False
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_client, args=[self._server.accept()[0]], daemon=True).start()

    def _serve_client(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as target:
            threading.Thread(target=self._copy_bytes, args=[target, client], daemon=True).start()
            self._copy_bytes(client, target)

    def _copy_bytes(self, source, destination):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.is_connected:
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
