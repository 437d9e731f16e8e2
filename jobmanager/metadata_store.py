"""A job's durable metadata: the latest entry of its metadata log. A successful append proves ownership of the job."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tidegate.runtime.errors import Outage, RestoreError
from tidegate.runtime.job_graph import PENDING_LABEL
from tidegate.state.manifest import Manifest
from tidegate.state.metadata_log import JobMetadata, MetadataLog
from tidegate.state.savepoints import replace_subtask_manifests
from tidegate.state.storage import Storage


class JobMetadataStore:
    def __init__(self, storage: Storage, log: MetadataLog, entry: JobMetadata) -> None:
        self.storage, self.entry = storage, entry
        self.retains_obsolete_files = False  # Set while an earlier checkpoint is being copied.
        self._log = log

    def update_entry(self, **changes: Any) -> None:
        """Apply `changes` in memory. The next `write_entry` persists them."""
        self.entry = replace(self.entry, **changes)

    def write_entry(self, **changes: Any) -> None:
        """Persist `changes`, then apply them in memory.

        Raise `Outage` if the write may have failed, and `FencedError` if another job manager owns the job.
        """
        entry = replace(self.entry, **changes)
        try:
            self._log.append_entry(entry)
        except (OSError, RestoreError) as error:
            raise Outage(f"Cannot write the job's log in {self.storage}: {error}") from None
        self.entry = entry
        if not self.retains_obsolete_files:
            with suppress(OSError):
                self._log.delete_obsolete_files(entry)


def drop_transactions(manifest: Manifest) -> Manifest:
    """Return `manifest` without its pending transactions, for use after every sink has committed them."""
    parts = [
        replace(part, blobs=[blob for blob in part.blobs if blob.label != PENDING_LABEL]) for part in manifest.parts
    ]
    return replace_subtask_manifests(manifest, parts)
