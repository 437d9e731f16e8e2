"""A job's numbered, create-if-absent log of attempts and checkpoints.

The job manager that creates the next entry owns the job. It commits or deletes only after creating its entry and
verifying that no higher entry exists. This fences a suspended process that resumes.
"""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from tidegate.state.envelope import decode_document, encode_document
from tidegate.state.manifest import Manifest, sum_counter
from tidegate.state.storage import Storage


class FencedError(Exception):
    """Another job manager has taken ownership of the job."""


class JobMetadata(Struct, frozen=True):
    """A log entry. Each is self-contained, so only the latest is read."""

    state: str  # "running", or the terminal state.
    run: str
    attempt: int
    restarts: int
    plan: str  # The name of the stored plan.
    fingerprint: str
    checkpoint: Manifest | None
    # The previous checkpoint. Workers may read its files until notified of the new one. Also a fallback on corruption.
    previous: Manifest | None = None
    earlier_runs: dict[str, int] = {}  # Committed record count by run, oldest first.
    submission: str = ""  # Idempotency token of the submit request.
    started: float = 0
    ended: float | None = None
    error: str | None = None
    savepoint: str | None = None  # Location of the latest savepoint.
    owner: str = ""
    script: str = ""  # The path of the script that submitted the job.
    has_recorded_inputs: bool = True

    @property
    def written_by_run(self) -> dict[str, int]:
        """Committed record count by run, with the current run last."""
        return self.earlier_runs | {
            self.run: sum_counter(self.checkpoint.counters, "written") if self.checkpoint else 0
        }


class MetadataLog:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._owner = secrets.token_hex(8)
        self._entry_number = self._find_highest_number()

    def read_latest(self) -> JobMetadata | None:
        return self._read_entry(self._entry_number) if self._entry_number else None

    def append_entry(self, entry: JobMetadata) -> None:
        content = encode_document(replace(entry, owner=self._owner))
        while not self._storage.put_if_absent(_format_entry_name(self._entry_number + 1), content):
            # An earlier append by this owner may have raised after it took effect.
            if (
                self._find_highest_number() > self._entry_number + 1
                or self._read_entry(self._entry_number + 1).owner != self._owner
            ):
                raise FencedError
            self._entry_number += 1
        self._entry_number += 1
        # The number was unused only because a later owner had deleted its entry.
        if self._find_highest_number() > self._entry_number:
            raise FencedError

    def delete_obsolete_files(self, entry: JobMetadata) -> None:
        """Delete files that `entry`, the last one appended, does not reference. Files of later attempts are kept."""
        referenced_files = {
            entry.plan,
            *(name for manifest in (entry.checkpoint, entry.previous) if manifest for name in manifest.files),
        }
        obsolete_files = [
            f"{directory}/{name}"
            for directory in ("state", "plans")
            for name in self._storage.list_names(directory)
            if f"{directory}/{name}" not in referenced_files and _parse_leading_number(name) in range(entry.attempt + 1)
        ]
        earlier_entries = [
            f"log/{name}"
            for name in self._storage.list_names("log")
            if 0 <= _parse_leading_number(name) < self._entry_number
        ]
        self._storage.delete_files(obsolete_files + earlier_entries)

    def _find_highest_number(self) -> int:
        return max([0, *map(_parse_leading_number, self._storage.list_names("log"))])

    def _read_entry(self, number: int) -> JobMetadata:
        return decode_document(
            self._storage.read_bytes(_format_entry_name(number)),
            JobMetadata,
            f"{self._storage}/{_format_entry_name(number)}",
        )


def _parse_leading_number(name: str) -> int:
    """Return the numeric prefix of `name`, or -1 for a file that Tidegate did not create."""
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() else -1


def _format_entry_name(number: int) -> str:
    return f"log/{number:012}"
