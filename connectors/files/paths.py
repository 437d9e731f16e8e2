"""Expands a source's paths, globs and directories to files, on disk or on an object store."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from tidegate.connectors.files.writer_identity import HIDDEN_PREFIXES, SUCCESS_MARKER
from tidegate.runtime.errors import PlanError
from tidegate.state import s3_client
from tidegate.state.s3_client import ObjectStat
from tidegate.state.storage import is_url

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Iterable[PathLike]

STDIN = "-"


class PathPatterns:
    """File names keep the user's form. Relative paths resolve against the working directory at construction."""

    def __init__(self, paths: Paths) -> None:
        listed = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
        if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
            raise PlanError(f"A file source takes a path, a glob, a directory or a list of those, not {paths!r}.")
        self.patterns = [os.fspath(path) for path in listed]
        self._base_directory = os.getcwd()
        self.objects: dict[str, ObjectStat] = {}  # From the last call of `list_files`.
        self.check_urls()
        if STDIN in self.patterns and len(self.patterns) > 1:
            raise PlanError('Standard input ("-") requires a separate source. Combine the sources with union().')

    def __str__(self) -> str:
        return ", ".join(self.patterns[:3]) + (", ..." if len(self.patterns) > 3 else "")

    def check_urls(self) -> None:
        for url in filter(is_url, self.patterns):
            s3_client.validate_url(url)

    def resolve_path(self, name: str) -> str:
        return name if is_url(name) else os.path.join(self._base_directory, os.path.expanduser(name))

    def get_root(self, name: str) -> str:
        """Return the part before any wildcard of the first pattern that can match the file `name`."""
        roots = (re.sub(r"/?[^/]*[*?[].*", "", pattern) for pattern in self.patterns)
        return next((root for root in roots if name.startswith(root)), name)

    def get_file_size(self, name: str) -> int | None:
        """Return the file's size in bytes, or None if it does not exist."""
        if is_url(name):
            return object_stat.size if (object_stat := self.objects.get(name)) else None
        with suppress(OSError):
            return os.path.getsize(self.resolve_path(name))
        return None

    def list_files(self, *, required: bool) -> list[str]:
        """Return the distinct matching files, each pattern's in natural order: "part-2" before "part-10"."""
        names_by_path: dict[str, str] = {}
        self.objects = {}
        for pattern in self.patterns:
            names = (
                self._expand_url(pattern, required) if is_url(pattern) else list(self._expand_local_pattern(pattern))
            )
            if required and not (
                names or is_url(pattern) or os.path.exists(f"{self.resolve_path(pattern)}/{SUCCESS_MARKER}")
            ):
                raise PlanError(self._describe_no_match(pattern))
            for name in sorted(names, key=_get_natural_sort_key):
                names_by_path.setdefault(os.path.normpath(self.resolve_path(name)), name)
        return list(names_by_path.values())

    def _expand_url(self, pattern: str, required: bool) -> list[str]:
        pattern = pattern.rstrip("/")
        try:
            matches, has_success_marker = _list_matching_objects(pattern)
        except OSError as error:
            raise (PlanError(error) if required else error) from None
        if required and not (matches or has_success_marker):
            raise PlanError(f"No object matches {pattern!r}. To wait for objects, pass watch=True.")
        self.objects.update((match.url, match) for match in matches)
        return [match.url for match in matches]

    def _expand_local_pattern(self, pattern: str) -> Iterator[str]:
        matches = [pattern] if pattern else []
        if glob.has_magic(pattern) and not os.path.exists(self.resolve_path(pattern)):
            matches = glob.glob(os.path.expanduser(pattern), root_dir=self._base_directory, recursive=True)
            pattern_parts = os.path.expanduser(pattern).split("/")
            matches = [name for name in matches if not _has_hidden_part(name.split("/"), pattern_parts)]
        for name in matches:
            path = self.resolve_path(name)
            if os.path.isfile(path):
                yield name
                continue
            for parent, directories, files in os.walk(path, onerror=_raise_permission_error):
                directories[:] = [directory for directory in directories if not _is_hidden(directory)]
                for file in files:
                    if not file.startswith(HIDDEN_PREFIXES) and os.path.isfile(os.path.join(parent, file)):
                        yield os.path.join(name, parent[len(path) :].lstrip("/"), file)

    def _describe_no_match(self, pattern: str) -> str:
        path = self.resolve_path(pattern)
        if os.path.isdir(path):
            return f"The directory {pattern!r} contains no files. To wait for files, pass watch=True."
        if os.path.exists(path):
            return f'{pattern!r} is not a regular file. Pipe it to the job, and read "-".'
        prefix = "No file matches" if glob.has_magic(pattern) else "There is no file or directory"
        return f"{prefix} {pattern!r}" + ("." if os.path.isabs(pattern) else f" in {self._base_directory}.")


def _list_matching_objects(pattern: str) -> tuple[list[ObjectStat], bool]:
    """Return the objects that match `pattern`, by the rules for files, and whether it has a `_SUCCESS` marker."""
    parts = pattern.split("/")
    with suppress(FileNotFoundError):
        if len(parts) > 3:
            return [s3_client.stat_object(pattern)], False
    literal_part_count = next(
        (index for index, part in enumerate(parts) if index > 2 and glob.has_magic(part)), len(parts)
    )
    directory, glob_parts = "/".join(parts[:literal_part_count]), parts[literal_part_count:]
    matches = re.compile(glob.translate("/".join(glob_parts), recursive=True, seps="/")).match

    def is_selected(path: list[str]) -> bool:
        """Return whether the glob matches the object, or a parent directory in which it is not hidden."""
        is_matched = any(matches("/".join(path[:depth])) for depth in range(len(path) + 1))
        return is_matched and not _has_hidden_part(path, glob_parts)

    # Skip empty objects, which include directory markers.
    candidates = [
        object_stat
        for object_stat in s3_client.list_objects(directory)
        if object_stat.size or object_stat.url.endswith(SUCCESS_MARKER)
    ]
    selected = [
        object_stat for object_stat in candidates if is_selected(object_stat.url.split("/")[literal_part_count:])
    ]
    return selected, any(object_stat.url == f"{pattern}/{SUCCESS_MARKER}" for object_stat in candidates)


def _is_hidden(name: str) -> bool:
    """A partition directory such as `_country=NO` is not hidden."""
    return name.startswith(HIDDEN_PREFIXES) and not (name.startswith("_") and "=" in name)


def _has_hidden_part(parts: list[str], pattern_parts: list[str]) -> bool:
    """Return whether any of `parts` is hidden, such as Spark's `_temporary`, and is not named by the pattern."""
    explicit = [part for part in pattern_parts if part.startswith(HIDDEN_PREFIXES)]
    return any(_is_hidden(part) and not any(part == e or fnmatchcase(part, e) for e in explicit) for part in parts)


def _raise_permission_error(error: OSError) -> None:
    if isinstance(error, PermissionError):
        raise error


def _get_natural_sort_key(name: str) -> list[str]:
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
