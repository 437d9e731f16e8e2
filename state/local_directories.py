"""Host-local directories: the home directory, and temporary storage that is reclaimed after a process is killed."""

import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from tidegate.state.storage import create_private_directory

_temporary_directories: dict[Path, Path] = {}  # This process's temporary directory, by parent directory.


def get_home_path() -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return Path(os.environ.get("TIDEGATE_HOME") or state_directory / "tidegate").expanduser().absolute()


def allocate_temporary_path() -> Path:
    """Return an unused path that is valid until this process exits. A later process deletes it."""
    if (parent := get_home_path() / "scratch") not in _temporary_directories:
        parent_lock = _lock_directory(create_private_directory(parent), fcntl.LOCK_EX)
        try:
            for directory in parent.iterdir():
                with suppress(OSError):
                    os.close(_lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    shutil.rmtree(directory)
            _lock_directory(process_directory := create_private_directory(parent / secrets.token_hex(6)), fcntl.LOCK_EX)
            _temporary_directories[parent] = process_directory
        finally:
            os.close(parent_lock)
    return _temporary_directories[parent] / secrets.token_hex(8)


def _lock_directory(directory: Path, lock_operation: int) -> int:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, lock_operation)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
