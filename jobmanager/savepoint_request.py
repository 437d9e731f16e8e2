"""A client's pending request for a savepoint."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from tidegate.jobmanager.coordinator import CheckpointPurpose
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.wire import messages as m
from tidegate.state.manifest import Manifest
from tidegate.state.storage import Storage

COPY_POLL_SECONDS = 0.01
_PROBE_FILE_NAME = "probe"


class SavepointCopy(NamedTuple):
    """A checkpoint that a background thread copies to the directory of a savepoint."""

    future: Future[None]
    manifest: Manifest
    purpose: CheckpointPurpose


@dataclass
class SavepointRequest:
    peer: str
    directory: Storage
    purpose: CheckpointPurpose

    def validate_directory(self) -> None:
        """Raise if `directory` is not empty or not writable, so that the job does not halt for a failing savepoint."""
        if self.directory.list_names():
            raise TidegateError(f"{self.directory} is not empty. Specify a new directory for the savepoint.")
        try:
            self.directory.put_if_absent(_PROBE_FILE_NAME, b"")
            self.directory.delete_file(_PROBE_FILE_NAME)
        except OSError as error:
            raise TidegateError(f"Cannot write a savepoint in {self.directory}: {error}") from None

    def send_response(self, send: m.Send, error: str | None) -> None:
        send(self.peer, m.ClientResponse(error=error, text=str(self.directory)))
