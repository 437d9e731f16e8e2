"""Job statuses that outlive their execution and their job manager."""

from contextlib import suppress

import msgspec

from tidegate.runtime.home import get_job_storage
from tidegate.runtime.wire.status import JobStatus
from tidegate.state.metadata_log import JobMetadata
from tidegate.state.storage import Storage

MAX_ENDED_JOBS = 100  # In memory and in the job list. The status of an older job is loaded on request.


class JobHistory:
    """Diagnostics only: no restore depends on a stored status, so storage errors are suppressed."""

    def __init__(self, storage: Storage) -> None:
        self.ended_jobs: dict[str, JobStatus] = {}
        self._storage = storage

    def add_ended_job(self, status: JobStatus) -> None:
        self.ended_jobs[status.name] = status
        if len(self.ended_jobs) > MAX_ENDED_JOBS:
            del self.ended_jobs[min(self.ended_jobs.values(), key=lambda job: job.updated).name]

    def write_status(self, status: JobStatus) -> None:
        directory = self._get_directory(status.name)
        with suppress(OSError):
            names = [name for name in directory.list_names() if name.isdecimal()]
            directory.put_if_absent(f"{int(names[-1]) + 1 if names else 1:012}", msgspec.json.encode(status))
            directory.delete_files(names)

    def read_status(self, job_name: str, entry: JobMetadata) -> JobStatus | None:
        """Return the latest stored status of the submission that `entry` describes, if there is one."""
        directory = self._get_directory(job_name)
        with suppress(OSError, msgspec.DecodeError):
            for name in directory.list_names()[-1:]:
                status = msgspec.json.decode(directory.read_bytes(name), type=JobStatus)
                if (status.run, status.started) == (entry.run, entry.started):
                    return status
        return None

    def _get_directory(self, job_name: str) -> Storage:
        return get_job_storage(self._storage, job_name).get_subdirectory("history")
