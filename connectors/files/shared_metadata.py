"""Write-once metadata shared by all readers of a file source."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256

from tidegate.runtime.column_names import normalize_column_name
from tidegate.state.s3_client import transfer_executor
from tidegate.state.storage import Storage, create_file


def build_key(kind: str, name: str) -> str:
    return f"{kind}-{sha256(name.encode(errors='replace')).hexdigest()[:16]}"


def build_type_key(column: str) -> str:
    return build_key("type", normalize_column_name(column))


class SharedMetadata:
    """A key-value store in which the first write of a key is permanent, across workers and restarts.

    Checkpoints also contain `entries`, because a savepoint may be restored without access to `storage`.
    """

    def __init__(self, storage: Storage, saved: Iterable[Mapping[str, str]]) -> None:
        self._storage = storage
        self.entries = {key: value for entries in saved for key, value in entries.items()}
        new_keys = [key for key in storage.list_names() if key not in self.entries]
        values = (transfer_executor.map if storage.is_remote else map)(storage.read_bytes, new_keys)
        for key, value in zip(new_keys, values):
            if value:
                self.entries[key] = os.fsdecode(value)
            else:  # Emptied by power loss.
                storage.delete_file(key)
        self.inodes_by_group = defaultdict[str, set[int]](set)  # Only those known to this worker.
        for key, rotation_group in self.entries.items():
            if key.startswith("file-"):
                self.inodes_by_group[rotation_group].add(int(key.split("-")[1]))

    def resolve_rotation_group(self, inode: int, head: bytes, proposed_group: str | None) -> str | None:
        """Return a file's rotation group. Inodes are reused, so the key includes a checksum of the first line."""
        rotation_group = self.get_or_create(f"file-{inode}-{zlib.crc32(head.partition(b'\n')[0]):08x}", proposed_group)
        if rotation_group is not None:
            self.inodes_by_group[rotation_group].add(inode)
        return rotation_group

    def get_or_create(self, key: str, proposed_value: str | None) -> str | None:
        if key not in self.entries:
            if proposed_value and self._put_if_absent(key, os.fsencode(proposed_value)):
                self.entries[key] = proposed_value
            else:
                with suppress(*[FileNotFoundError] * (not proposed_value)):
                    self.entries[key] = os.fsdecode(self._storage.read_bytes(key))
        return self.entries.get(key)

    def _put_if_absent(self, key: str, value: bytes) -> bool:
        if self._storage.is_remote:
            return self._storage.put_if_absent(key, value)
        # There are several keys for each file, and those that a restore depends on are in its checkpoint.
        return create_file(self._storage.get_staging_path(key), value, sync_content=False)
