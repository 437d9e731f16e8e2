"""TIDEGATE_HOME: the directory that holds the secret, addresses, checkpoints, logs and dead letters."""

import fcntl
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self
from urllib.parse import quote, unquote

from tidegate.runtime.errors import TidegateError
from tidegate.state.local_directories import get_home_path
from tidegate.state.storage import Storage, create_private_directory, write_durably


@dataclass(frozen=True)
class HomeDirectory:
    path: Path

    @classmethod
    def from_environment(cls) -> Self:
        return cls(get_home_path())

    def create_subdirectory(self, name: str) -> Path:
        """Create and return the subdirectory `name` with mode 0700, regardless of the home directory's mode."""
        return create_private_directory(self.path / name)

    def load_secret(self) -> bytes:
        """Return the cluster secret from TIDEGATE_SECRET, TIDEGATE_SECRET_FILE, systemd, or a generated file."""
        if secret := os.environ.get("TIDEGATE_SECRET"):
            return secret.strip().encode()
        if secret_path := os.environ.get("TIDEGATE_SECRET_FILE"):
            try:
                return Path(secret_path).read_bytes().strip()
            except OSError as error:
                raise TidegateError(
                    f"Cannot read {secret_path}, which TIDEGATE_SECRET_FILE names: {error.strerror}."
                ) from None
        if (directory := os.environ.get("CREDENTIALS_DIRECTORY")) and Path(directory, "tidegate-secret").exists():
            return Path(directory, "tidegate-secret").read_bytes().strip()
        if not (file := self.path / "secret").exists():
            write_durably(file, secrets.token_hex(32).encode())
        if file.stat().st_mode & 0o077:
            raise TidegateError(f"Other users can open {file}, which lets them run code as you. Run `chmod 600` on it.")
        return file.read_bytes().strip()

    @property
    def address_file(self) -> Path:
        """The file with the address of this home directory's job manager."""
        return self.path / "cluster" / "address"

    def get_job_directory(self, name: str) -> JobDirectory:
        return JobDirectory(self.path / "jobs" / encode_directory_name(name))

    def list_job_names(self) -> list[str]:
        return sorted(unquote(status.parent.name) for status in self.path.glob("jobs/*/status.json"))


def encode_directory_name(job: str) -> str:
    return quote(job, safe="").replace(".", "%2E")


@dataclass(frozen=True)
class JobDirectory:
    path: Path

    @property
    def lock_file(self) -> Path:
        """The file that is locked while the job runs, and contains the address of its job manager."""
        return self.path / "lock"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def log_file(self) -> Path:
        return self.path / "log.jsonl"


def get_job_storage(storage: Storage, job: str) -> Storage:
    """Return the storage for the non-checkpoint files of `job`. In the home directory, this is its `JobDirectory`."""
    return storage.get_subdirectory(f"jobs/{encode_directory_name(job)}")


def get_dead_letter_location(files: Storage, run: str) -> str:
    return f"{files}/dead-letters/{run}"


def _try_lock(path: Path, *, shared: bool = False) -> IO[str] | None:
    """Return `path` opened and locked, or None if it is already locked. Closing the file or exiting unlocks it."""
    file = (create_private_directory(path.parent) / path.name).open("a+")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def replace_file(path: Path, content: bytes) -> None:
    """Replace the content of `path` atomically."""
    temporary_path = create_private_directory(path.parent) / f".{path.name}.{os.getpid()}"
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def publish_address(path: Path, address: str) -> IO[str] | None:
    """Write `address` to `path` and keep the file locked, so that readers can detect a stale address."""
    for _ in range(5):  # Retry, because a reader holds the lock briefly.
        if file := _try_lock(path):
            file.truncate(0)
            file.write(address)
            file.flush()
            return file
        time.sleep(0.01)
    return None


def read_published_address(path: Path) -> str | None:
    if not path.exists():
        return None
    if file := _try_lock(path, shared=True):
        file.close()
        return None
    return path.read_text() or None
