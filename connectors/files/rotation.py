"""Assigns file names to rotation groups. A group is named after the live log, such as `logs/app.log`."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from tidegate.connectors.files.compression import COMPRESSION_SUFFIX
from tidegate.connectors.files.shared_metadata import SharedMetadata, build_key

_DATE = r"[-._](?:19|20)\d\d-?\d\d-?\d\d[-\d_.T]*"
_EXTENSION = r"\.[A-Za-z]\w*"
_ROTATION_SUFFIX = re.compile(rf"(.+?)(?:\.old|{_DATE})|(.+{_EXTENSION})\.\d+")
# Unrelated files have such names too, so these are rotations only if their live log exists.
_POSSIBLE_ROTATION = re.compile(rf"(.+)\.\d+|(.+?)(?:{_DATE}|\.\d+)({_EXTENSION})")
_POSSIBLE_COMPRESSED_ROTATION = re.compile(rf"(.+)[-_]\d+({_EXTENSION})")


def parse_rotated_name(name: str) -> tuple[str, bool]:
    """Return the name of the log that `name` may be a rotation of, and whether `name` alone is sufficient evidence.

    >>> [parse_rotated_name(name) for name in ("app.log.2.xz", "app-2026-03-04-1.log", "10.0.0.1", "bids-7.csv")]
    [('app.log', True), ('app.log', False), ('10.0.0', False), ('bids-7.csv', True)]
    """
    uncompressed = COMPRESSION_SUFFIX.sub("", name)
    patterns = [_ROTATION_SUFFIX, _POSSIBLE_ROTATION] + [_POSSIBLE_COMPRESSED_ROTATION] * (uncompressed != name)
    for pattern in patterns:
        if match := pattern.fullmatch(uncompressed):
            return "".join(match.groups("")), pattern is _ROTATION_SUFFIX
    return uncompressed, True


class RotationGroups:
    """A rotation may be beside its log, in a subdirectory, or in an archive directory that a reader has found."""

    def __init__(self, metadata: SharedMetadata) -> None:
        self._metadata = metadata
        self._known_logs = set(metadata.inodes_by_group)  # A log is absent for a moment during its rotation.
        self._groups_by_name: dict[str, str] = {}
        pairs = (value.split("\0") for key, value in metadata.entries.items() if key.startswith("archive-"))
        self.log_directories = dict[str, str](pairs)  # By archive directory.

    def assign_groups(self, watched_names: Collection[str], other_names: Collection[str]) -> dict[str, str]:
        """Return the group of each listed file."""
        self._known_logs.update(watched_names)
        self._groups_by_name = {name: self.get_group(name) for name in dict.fromkeys((*watched_names, *other_names))}
        return self._groups_by_name

    def get_group(self, name: str) -> str:
        if self._groups_by_name.get(name, name) != name:
            return self._groups_by_name[name]
        directory, file_name = os.path.split(name)
        log_name, is_certain = parse_rotated_name(file_name)
        own_group = name.removesuffix(file_name) + (log_name if is_certain else COMPRESSION_SUFFIX.sub("", file_name))
        if log_name == COMPRESSION_SUFFIX.sub("", file_name):
            return own_group
        directories = directory, self.log_directories.get(directory, os.path.dirname(directory))
        logs = (log for parent in directories if (log := os.path.join(parent, log_name)) in self._known_logs)
        group = next(logs, own_group)
        return own_group if group == own_group or self._has_been_read(own_group) else group

    def mark_as_read(self, group: str) -> None:
        """Record that a reader has claimed a file for `group`, so that its files never join another group."""
        if parse_rotated_name(os.path.basename(group) + ".gz")[0] != os.path.basename(group):
            self._metadata.get_or_create(build_key("group", group), group)

    def _has_been_read(self, group: str) -> bool:
        claimed_inodes = self._metadata.inodes_by_group.get(group)
        return bool(claimed_inodes or self._metadata.get_or_create(build_key("group", group), None))

    def add_archive_directory(self, directory: str, group: str) -> None:
        self.log_directories[directory] = os.path.dirname(group)
        self._metadata.get_or_create(build_key("archive", directory), f"{directory}\0{os.path.dirname(group)}")


def find_archived_files(log_path: str, inodes: set[int]) -> Iterator[str]:
    """Yield the files that have one of `inodes` or a rotated name, in the child and sibling directories of a log.

    The paths are relative to the directory of `log_path`.
    """
    log_directory, log_name = os.path.split(log_path)
    for parent in ".", "..":
        for directory in filter(os.DirEntry.is_dir, _scan_directory(os.path.join(log_directory, parent))):
            files = _scan_directory(directory.path)
            has_own_log = any(file.name == log_name for file in files)
            for file in files:
                is_rotation = not has_own_log and parse_rotated_name(file.name)[0] == log_name
                if is_rotation or file.inode() in inodes:
                    yield os.path.relpath(file.path, log_directory)


def _scan_directory(path: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(path) as entries:
        return list(entries)
    return []
