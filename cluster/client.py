"""Clients that send requests to a job manager."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Protocol, Self

from tidegate.cluster.leader_discovery import read_leader_address
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, read_published_address
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.sockets import Network
from tidegate.runtime.wire.status import TERMINAL_STATES
from tidegate.state.storage_factory import open_storage

_RECONNECT_SECONDS = 60


class UnreachableError(TidegateError):
    """No job manager responded."""


class ResponseLostError(UnreachableError):
    """The connection was lost after a request was sent, so the request may have been executed."""


class Client(Protocol):
    def send_request(self, request: m.Message) -> m.ClientResponse:
        """Return the response to `request`, or raise the error that it contains."""


class RemoteClient:
    """Connects on the first request, and again after a failure. `resolve_address` is called for each connection."""

    def __init__(self, secret: bytes, resolve_address: Callable[[], str]) -> None:
        self._secret, self._resolve_address = secret, resolve_address
        self._exit_stack = ExitStack()
        self._network: Network | None = None
        self._address = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._network = None
        self._exit_stack.close()

    def send_request(self, request: m.Message) -> m.ClientResponse:
        try:
            return self._send_once(request)
        except ResponseLostError:
            if not isinstance(request, m.SubmitJob):
                raise
        return _retry_request(self._send_once, request)

    def _send_once(self, request: m.Message) -> m.ClientResponse:
        try:
            return check_response(self._send_and_receive(request))
        except UnreachableError, KeyboardInterrupt:
            self.__exit__()  # Disconnect, so that an in-flight response is not matched to the next request.
            raise

    def _send_and_receive(self, request: m.Message) -> m.ClientResponse:
        if not self._network:
            self._address = self._resolve_address()
            self._network = self._exit_stack.enter_context(Network(self._secret))
            self._network.connect_to_job_manager(self._address, timeout_seconds=10)
        self._network.send_message(m.JOB_MANAGER, request)
        while True:
            for _, message in self._network.poll(1):
                if isinstance(message, m.ClientResponse):
                    return message
                if self._network.has_connected:
                    raise ResponseLostError(
                        f"The job manager at {self._address} disconnected before it responded. "
                        "After it restarts, `tidegate jobs` shows whether it executed the request."
                    )
                raise UnreachableError(
                    f"The job manager at {self._address} does not respond, or has another secret. "
                    "Check `tidegate cluster status`, and that TIDEGATE_HOME or TIDEGATE_SECRET is the cluster's."
                )


def check_response(response: m.ClientResponse) -> m.ClientResponse:
    if response.error:
        raise (UnreachableError if response.retryable else TidegateError)(response.error)
    return response


def resolve_cluster_address(home: HomeDirectory) -> str:
    """Resolve the job manager's address from TIDEGATE_JOBMANAGER (an address or a storage), or else from `home`."""
    if (configured := os.environ.get("TIDEGATE_JOBMANAGER", "")).startswith(("s3://", "/")):
        try:
            return read_leader_address(open_storage(configured))
        except OSError as error:
            raise UnreachableError(str(error)) from None
    if configured:
        return f"tcp://{configured.removeprefix('tcp://')}"
    if address := read_published_address(home.address_file):
        return address
    raise UnreachableError("No cluster is running. Start one with `tidegate cluster start`, or use `tidegate run`.")


def create_cluster_client(home: HomeDirectory) -> RemoteClient:
    return RemoteClient(home.load_secret(), lambda: resolve_cluster_address(home))


def _retry_request(send_request: Callable[[m.Message], m.ClientResponse], request: m.Message) -> m.ClientResponse:
    """Retry an idempotent `request` for `_RECONNECT_SECONDS`, which allows for a job manager failover."""
    deadline = math.inf
    while True:
        try:
            return send_request(request)
        except UnreachableError:
            if time.monotonic() > (deadline := min(deadline, time.monotonic() + _RECONNECT_SECONDS)):
                raise
            time.sleep(0.2)


def poll_job_status(client: Client, job: str, offset: int) -> Iterator[m.ClientResponse]:
    """Yield a job's status and log lines until the job ends. Polling continues across job manager restarts."""
    while True:
        response = _retry_request(client.send_request, m.GetJobStatus(job, offset, wait=True))
        assert response.job
        offset = response.offset
        yield response
        if response.job.state in TERMINAL_STATES and not response.log:
            return
