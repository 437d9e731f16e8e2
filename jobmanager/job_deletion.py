"""Deletes what an ended job has stored, except its output and savepoints."""

from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, encode_directory_name, get_job_storage, publish_address
from tidegate.state.storage import Storage


def delete_job_files(job: str, home: HomeDirectory, storage: Storage) -> None:
    """Delete the checkpoints, logs and dead letters of `job` from `storage`, and those of a script from `home`."""
    if not (lock := publish_address(home.get_job_directory(job).lock_file, "")):
        raise TidegateError(f"Job {job!r} is running. End it with `tidegate stop` or `tidegate cancel` first.")
    with lock:
        for root in (storage, Storage(home.path)):
            root.get_subdirectory(f"checkpoints/{encode_directory_name(job)}").delete_recursively()
            get_job_storage(root, job).delete_recursively()
