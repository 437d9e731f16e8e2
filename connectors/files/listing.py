"""Lists the files of a watched source, by rotation group."""

import glob
import os
import platform
import time
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from tidegate.connectors.files.paths import PathPatterns
from tidegate.connectors.files.rotation import RotationGroups, find_archived_files
from tidegate.connectors.files.shared_metadata import SharedMetadata
from tidegate.runtime.errors import DataError
from tidegate.runtime.source import ReadContext
from tidegate.state.s3_client import ObjectStat
from tidegate.state.storage import is_url

_LIST_INTERVAL_SECONDS = 0.1  # A minimum: the interval grows to keep listing under a tenth of the elapsed time.
_S3_LIST_INTERVAL_SECONDS = 2  # Each listing is a billed request.


class FileEntry(NamedTuple):
    modified_ns: int
    name: str
    inode: int
    size: int
    matches_pattern: bool  # False for a file that is in a watched directory but does not match the user's pattern.


class FileListing:
    """A cached file listing, shared by all readers of a worker."""

    def __init__(self, patterns: PathPatterns) -> None:
        self.patterns = patterns
        self.by_rotation_group: dict[str, list[FileEntry]] = {}
        self.by_inode: dict[int, FileEntry] = {}
        self.shared_metadata: SharedMetadata | None = None
        self._directories: set[str] = set()
        self._listed_at, self._ttl_seconds = 0.0, 0.0
        self._has_objects = any(map(is_url, patterns.patterns))

    @cached_property
    def rotation_groups(self) -> RotationGroups:
        assert self.shared_metadata
        return RotationGroups(self.shared_metadata)

    def check_shared_filesystem(self, context: ReadContext) -> None:
        """Reject a path that is a different directory on each host, because some of its files would never be read."""
        for pattern_index, pattern in enumerate(self.patterns.patterns):
            if context.shared and not is_url(pattern):
                directory = self.patterns.resolve_path(pattern)
                while glob.has_magic(directory) or os.path.isfile(directory):
                    directory = os.path.dirname(directory)
                local_identity = f"{os.stat(directory).st_ino if os.path.exists(directory) else 0} {platform.node()}"
                inode, host = (
                    context.shared.get_or_create(f"disk-{context.attempt}-{pattern_index}", local_identity.encode())
                    .decode()
                    .split(" ", 1)
                )
                if host != platform.node() and inode != local_identity.split()[0]:
                    raise DataError(
                        f"The watched directory {directory} is not the same on {host} and on {platform.node()}. "
                        "Watch s3://BUCKET/PREFIX, or a directory that every host mounts."
                    )

    def list_rotation_groups(self) -> list[str]:
        self.refresh_entries(force=not self._has_objects)
        matched_groups = [
            rotation_group
            for rotation_group, entries in self.by_rotation_group.items()
            if any(entry.matches_pattern for entry in entries)
        ]
        assigned_inodes = self.shared_metadata.inodes_by_group.items() if self.shared_metadata else ()
        return list(
            dict.fromkeys(
                [
                    *matched_groups,
                    *(rotation_group for rotation_group, inodes in assigned_inodes if self.by_inode.keys() & inodes),
                ]
            )
        )

    def include_rotation_group(self, rotation_group: str) -> None:
        """List the directory of `rotation_group` even if the pattern currently matches no file in it."""
        if not is_url(rotation_group) and (directory := os.path.dirname(rotation_group)) not in self._directories:
            self._directories.add(directory)
            self._ttl_seconds = 0

    def refresh_entries(self, *, force: bool = False) -> None:
        start = time.monotonic()
        if not force and 0 <= start - self._listed_at < self._ttl_seconds:
            return
        watched = dict.fromkeys(self.patterns.list_files(required=False), True)
        self._directories.update(os.path.dirname(name) for name in watched if not is_url(name))
        sibling_files: list[str] = []
        for directory in self._directories | self.rotation_groups.log_directories.keys():
            with (
                suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self.patterns.resolve_path(directory)) as directory_entries,
            ):
                sibling_files += (os.path.join(directory, file.name) for file in directory_entries if file.is_file())
        self.by_rotation_group, self.by_inode = defaultdict(list), {}
        for name, group in self.rotation_groups.assign_groups(watched, sibling_files).items():
            with suppress(FileNotFoundError):
                if object_stat := self.patterns.objects.get(name):
                    entry = _create_object_entry(object_stat)
                else:
                    entry = self._create_file_entry(name, name in watched)
                self.by_rotation_group[group].append(entry)
                self.by_inode.setdefault(entry.inode, entry)
        self._listed_at = time.monotonic()
        self._ttl_seconds = max(
            _S3_LIST_INTERVAL_SECONDS if self._has_objects else _LIST_INTERVAL_SECONDS, 10 * (self._listed_at - start)
        )

    def find_archived_entries(self, rotation_group: str, inodes: set[int]) -> list[FileEntry]:
        """Return the unlisted files near `rotation_group` that may be its rotations, as with logrotate's `olddir`."""
        entries = []
        for path in find_archived_files(self.patterns.resolve_path(rotation_group), inodes):
            with suppress(OSError):
                name = os.path.normpath(os.path.join(os.path.dirname(rotation_group), path))
                entries.append(self._create_file_entry(name, matches_pattern=False))
        return [entry for entry in entries if entry.inode not in self.by_inode]

    def _create_file_entry(self, name: str, matches_pattern: bool) -> FileEntry:
        status = os.stat(self.patterns.resolve_path(name))
        return FileEntry(status.st_mtime_ns, name, status.st_ino, status.st_size, matches_pattern)


def _create_object_entry(object_stat: ObjectStat) -> FileEntry:
    """Use a hash of the URL as the inode. Timestamps have 1 s resolution, so the ETag supplies the sub-second part."""
    modified = int(object_stat.modified) * 10**9 + zlib.crc32(object_stat.etag.encode()) % 10**9
    return FileEntry(
        modified, object_stat.url, int.from_bytes(sha256(object_stat.url.encode()).digest()[:7]), object_stat.size, True
    )
