"""Authenticates peers with the cluster secret and encrypts traffic, because unpickling a message can execute code."""

import hashlib
import threading
from hmac import compare_digest

import zmq
from zmq.utils import z85

from tidegate.runtime.errors import TidegateError

_DOMAIN = b"tidegate"
_ZAP_ENFORCE_DOMAIN = 93
_MIN_SECRET_LENGTH = 16

type Socket = zmq.Socket[bytes]


class CurveAuthenticator:
    """Derives the client and server CURVE keys from the secret, and handles a ZeroMQ context's ZAP requests."""

    def __init__(self, context: zmq.Context[Socket], secret: bytes) -> None:
        self._context = context
        self._server_key, self._client_key = (
            z85.encode(hashlib.sha256(role + secret).digest()) for role in (b"server", b"client")
        )
        self._handler_started = False
        self._is_secret_too_short = len(secret) < _MIN_SECRET_LENGTH

    def configure_server(self, socket: Socket) -> None:
        if self._is_secret_too_short:
            raise TidegateError(
                f"The cluster's secret has fewer than {_MIN_SECRET_LENGTH} characters, and anyone who guesses it can "
                "run code on this host. Use a random secret, such as the output of `openssl rand -hex 32`."
            )
        if not self._handler_started:
            requests = self._context.socket(zmq.REP)
            requests.bind("inproc://zeromq.zap.01")
            threading.Thread(
                target=self._handle_zap_requests, args=(requests,), name="tidegate-guard", daemon=True
            ).start()
            self._handler_started = True
        socket.curve_server, socket.curve_secretkey = True, self._server_key
        socket.zap_domain = _DOMAIN
        socket.set(_ZAP_ENFORCE_DOMAIN, 1)  # Without this, all peers are accepted if no ZAP handler is running.

    def configure_client(self, socket: Socket) -> None:
        socket.curve_serverkey = zmq.curve_public(self._server_key)
        socket.curve_secretkey, socket.curve_publickey = self._client_key, zmq.curve_public(self._client_key)

    def _handle_zap_requests(self, requests: Socket) -> None:
        authorized_key = z85.decode(zmq.curve_public(self._client_key))
        try:
            while True:
                version, request, _, _, _, mechanism, *credentials = requests.recv_multipart()
                is_authorized = mechanism == b"CURVE" and compare_digest(b"".join(credentials), authorized_key)
                requests.send_multipart([version, request, b"200" if is_authorized else b"400", b"", b"", b""])
        except zmq.ContextTerminated:
            requests.close(0)
