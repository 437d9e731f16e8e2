"""Reads watched files as they are created, appended to and rotated.

A split is a rotation group: `app.log` with `app.log.1`, `app-2.log.gz` and so on. Within a group, a file is identified
by content, not by name or inode, so reading resumes in whichever file starts with the bytes read so far. This handles
rotation by rename, by copy and truncate, and by compression, as well as replacement by a longer version.
"""

import fcntl
import math
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tidegate.connectors.files.block_reader import FileReader
from tidegate.connectors.files.byte_source import FileByteSource, FileChangedError, get_completion_time
from tidegate.connectors.files.compression import COMPRESSION_SUFFIX
from tidegate.connectors.files.cursor import Cursor
from tidegate.connectors.files.decoding import Decoding
from tidegate.connectors.files.listing import FileEntry, FileListing
from tidegate.connectors.files.s3_byte_source import open_byte_source
from tidegate.runtime.source import Chunk, Reader

_FS_IOC_GETVERSION = 0x80087601
_MAX_MISSING_FILES = 8  # Missing files stay tracked, because they may reappear under another name.


@dataclass
class _TrackedFile:
    entry: FileEntry
    position: Any
    generation: int | None
    reader: FileReader | None = None  # None while no listed file matches `position`.
    next_read_time: float = 0  # Reset when the file changes.
    was_searched: bool = False  # Whether other directories were searched since the file went missing.


class RotationGroupReader(Reader):
    def __init__(
        self, rotation_group: str, listing: FileListing, open_file: Callable[[str, Any], FileReader], saved: Any
    ) -> None:
        assert listing.shared_metadata
        self._rotation_group, self._listing, self._shared_metadata, self._open_file = (
            rotation_group,
            listing,
            listing.shared_metadata,
            open_file,
        )
        listing.include_rotation_group(rotation_group)
        self._tracked_files = (
            [_TrackedFile(FileEntry(*entry), *rest) for entry, *rest in saved["files"]] if saved else []
        )
        self._copy_inodes: set[int] = set(saved["copies"]) if saved else set()  # Copies made by rotations in progress.
        self._scanned_entries: list[FileEntry] | None = None

    def position(self) -> Any:
        files = [(tuple(file.entry), file.position, file.generation) for file in self._tracked_files]
        return {"files": files, "copies": list(self._copy_inodes)}

    def read(self, limit: int) -> Chunk:
        self._scan_files()
        now = time.time()
        for file in self._tracked_files:
            if file.reader is None or now < file.next_read_time:
                continue
            try:
                chunk = file.reader.read(limit)
            except FileChangedError:
                file.reader = self._scanned_entries = None
                self._listing.refresh_entries(force=True)
                break
            file.position = file.reader.position()
            if chunk is not None:
                chunk.waiting = True
                return chunk
            completion_time = get_completion_time(file.entry.modified_ns / 1e9, file.entry.size) + 1
            file.next_read_time = completion_time if now < completion_time else math.inf
        return Chunk([], waiting=self._scanned_entries is None)

    def _scan_files(self) -> None:
        """Refresh the listing and, if the group's files have changed, match them to the tracked files."""
        self._listing.refresh_entries()
        renamed = filter(
            None, map(self._listing.by_inode.get, self._shared_metadata.inodes_by_group[self._rotation_group])
        )
        named = self._listing.by_rotation_group.get(self._rotation_group, ())
        entries = sorted({entry.inode: entry for entry in (*renamed, *named) if entry.size}.values())
        if entries == self._scanned_entries:
            return
        self._scanned_entries = None
        try:
            self._match_entries(entries)
            self._scanned_entries = entries
        except FileChangedError:  # A file changed during matching.
            self._listing.refresh_entries(force=True)

    def _match_entries(self, entries: list[FileEntry]) -> None:
        unmatched = {(entry.name, entry.inode): entry for entry in entries}
        for file in self._tracked_files:
            entry = unmatched.get((file.entry.name, file.entry.inode))
            if file.reader and entry and (entry == file.entry or file.reader.is_unmodified()):
                file.next_read_time = file.next_read_time if entry == file.entry else 0
                file.entry = unmatched.pop((entry.name, entry.inode))
            else:
                file.reader = None
        candidates = [entry for entry in unmatched.values() if self._belongs_to_group(entry)]
        # Match equal inodes first: if only a header has been read, every file of the group matches by content.
        for same_inode in (True, False):
            for file in reversed(self._tracked_files):
                for entry in list(candidates):
                    if (
                        not file.reader
                        and (entry.inode == file.entry.inode) == same_inode
                        and self._try_resume_file(file, entry)
                    ):
                        candidates.remove(entry)
        self._resume_archived_files()
        previous_copy_inodes, self._copy_inodes = self._copy_inodes, set()
        # Process originals first, so that their copies can be detected.
        for entry in sorted(candidates, key=lambda entry: (entry.name != self._rotation_group, _is_compressed(entry))):
            if self._is_copy(entry):
                self._copy_inodes.add(entry.inode)
            elif (
                self._should_read(entry, newest=entries[-1])
                and self._resolve_rotation_group(entry, self._rotation_group) == self._rotation_group
            ):
                self._track_file(entry, was_copy=entry.inode in previous_copy_inodes)
        if entries:
            self._get_history_cutoff(entries[-1])
        self._tracked_files.sort(
            key=lambda file: (file.reader is not None, file.entry.name == self._rotation_group, file.entry)
        )
        del self._tracked_files[: max(0, sum(file.reader is None for file in self._tracked_files) - _MAX_MISSING_FILES)]

    def _resume_archived_files(self) -> None:
        """Search other directories for missing files, if the log has been replaced and not merely deleted."""
        missing = [file for file in self._tracked_files if not file.reader and not file.was_searched]
        if not missing or not os.path.isfile(self._listing.patterns.resolve_path(self._rotation_group)):
            return
        entries = self._listing.find_archived_entries(self._rotation_group, {file.entry.inode for file in missing})
        for file in missing:
            for entry in sorted(entries, key=lambda entry: entry.inode != file.entry.inode):
                is_unclaimed = self._resolve_rotation_group(entry, None) in (None, self._rotation_group)
                if is_unclaimed and self._try_resume_file(file, entry):
                    directory = os.path.dirname(entry.name)
                    self._listing.rotation_groups.add_archive_directory(directory, self._rotation_group)
                    self._listing.refresh_entries(force=True)
                    entries.remove(entry)
                    break
            file.was_searched = file.reader is None

    def _try_resume_file(self, file: _TrackedFile, entry: FileEntry) -> bool:
        """Resume `file` in `entry` if that starts with the bytes already read. Return whether it was resumed."""
        previous_entry, generation = file.entry, self._read_inode_generation(entry)
        # A rename preserves the generation and the mtime, so a change in either indicates a different file.
        is_reused_inode = None not in (generation, file.generation) and generation != file.generation
        rewritten = entry.size == previous_entry.size and entry.modified_ns != previous_entry.modified_ns
        is_distinct_copy = self._listing.rotation_groups.get_group(
            entry.name
        ) != self._listing.rotation_groups.get_group(previous_entry.name) and (
            rewritten or (is_reused_inode and entry.inode == previous_entry.inode)
        )
        if file.position["done"] and not is_distinct_copy:
            with suppress(FileChangedError):
                file.reader = self._open_file(entry.name, file.position)
                file.entry, file.generation, file.next_read_time = entry, generation, 0
                self._resolve_rotation_group(entry, self._rotation_group)
        return file.reader is not None

    def _track_file(self, entry: FileEntry, was_copy: bool) -> None:
        self._listing.rotation_groups.mark_as_read(self._rotation_group)
        reader = self._open_file(entry.name, None)
        if was_copy and any(not file.reader and file.position["done"] > entry.size for file in self._tracked_files):
            # The original was appended to and read between the copy and the truncation, so skip the entire copy.
            while reader.read(1 << 20):
                pass
        self._tracked_files.append(_TrackedFile(entry, reader.position(), self._read_inode_generation(entry), reader))

    def _belongs_to_group(self, entry: FileEntry) -> bool:
        """A file belongs to the rotation group that first read it, so that a rename does not duplicate its records."""
        return (
            self._resolve_rotation_group(entry, None) or self._listing.rotation_groups.get_group(entry.name)
        ) == self._rotation_group

    def _resolve_rotation_group(self, entry: FileEntry, proposed_group: str | None) -> str | None:
        return self._shared_metadata.resolve_rotation_group(
            entry.inode, self._open_byte_source(entry).read(0, 256)[0], proposed_group
        )

    def _should_read(self, entry: FileEntry, newest: FileEntry) -> bool:
        """A file that does not match the pattern is read only if it was rotated after the job started."""
        if entry.matches_pattern or self._listing.rotation_groups.get_group(entry.name) != self._rotation_group:
            return entry.matches_pattern
        return (
            entry.modified_ns > self._get_history_cutoff(newest)
            or self._resolve_rotation_group(entry, None) == self._rotation_group
        )

    def _get_history_cutoff(self, newest: FileEntry) -> int:
        key = f"since-{zlib.crc32(self._rotation_group.encode(errors='replace')):08x}"
        return int(self._shared_metadata.get_or_create(key, str(newest.modified_ns)) or 0)

    def _is_copy(self, entry: FileEntry) -> bool:
        """Return whether `entry` duplicates a tracked file, as during a copy, compression or decompression."""
        uncompressed_name = COMPRESSION_SUFFIX.sub("", entry.name)
        originals = (file.entry for file in self._tracked_files if file.reader and file.entry.name != entry.name)
        return any(
            self._starts_with(original, entry)
            for original in originals
            if original.name == self._rotation_group or COMPRESSION_SUFFIX.sub("", original.name) == uncompressed_name
        )

    def _starts_with(self, original: FileEntry, copy: FileEntry) -> bool:
        original_cursor, copy_cursor = (
            Cursor(e.name, self._open_byte_source(e), Decoding(), None, is_growing=True) for e in (original, copy)
        )
        size = 4096
        while data := copy_cursor.peek_bytes(size)[0]:
            original_data = original_cursor.peek_bytes(len(data))[0]
            if not original_data or not data.startswith(original_data):
                return False
            copy_cursor.consume_bytes(original_data)
            original_cursor.consume_bytes(original_data)
            size = 1 << 20
        return True

    def _read_inode_generation(self, entry: FileEntry) -> int | None:
        """Return the inode generation number, which changes when an inode is reused, or None if it is unsupported."""
        with suppress(OSError), open(self._listing.patterns.resolve_path(entry.name), "rb") as file:
            return int.from_bytes(fcntl.ioctl(file, _FS_IOC_GETVERSION, bytes(8)))
        return None

    def _open_byte_source(self, entry: FileEntry) -> FileByteSource:
        return open_byte_source(entry.name, self._listing.patterns.resolve_path(entry.name))


def _is_compressed(entry: FileEntry) -> bool:
    return bool(COMPRESSION_SUFFIX.search(entry.name))
