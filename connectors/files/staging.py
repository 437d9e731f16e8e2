"""Two-phase commit for a file sink on disk: files are written to a hidden directory, and published by renaming.

Each writer has its own staging directory. Before publishing a transaction, it creates a commit marker there with the
transaction's sequence number. The marker distinguishes a published (and possibly since moved) file from a lost one.
"""

import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tidegate.connectors.files.writer_identity import SUCCESS_MARKER, WriterIdentity
from tidegate.runtime.errors import DataError
from tidegate.runtime.sink import WriteContext
from tidegate.state.storage import Storage, fsync_path

type StagedFile = tuple[int, str, int, bool]  # File number, relative final path, length, and whether it is closed.
type Transaction = tuple[str, int, list[StagedFile]]  # Writer id, sequence number, and files.
type FileConverter = Callable[[Path, int, Path], None]  # Converts the first N bytes of a staged file to a final file.


class LocalStaging:
    """Stages and commits one writer's files for a local output directory."""

    def __init__(self, output_directory: Path, context: WriteContext, convert: FileConverter | None) -> None:
        if not os.access(nearest := find_nearest_existing_path(output_directory), os.W_OK):
            raise DataError(f"No write permission for {nearest} on {platform.node()}.")
        self.output_directory, self._convert = output_directory.resolve(), convert
        self._identity = WriterIdentity(self.output_directory, context)
        self.writer_id = self._identity.writer_id
        self._staging_root = _choose_staging_root(self.output_directory)
        self._identity.check_shared_filesystem(self._staging_root)

    def create_file(self, file_number: int) -> Path:
        """Create an empty staged file."""
        path = self._staging_root / self.writer_id / f"{file_number}.staged"
        create_directories(path.parent)
        path.touch(exist_ok=False)
        return path

    def persist_files(self, paths: list[Path]) -> None:
        for path in paths:
            fsync_path(path)
        if paths:
            fsync_path(self._staging_root / self.writer_id)

    def commit_transaction(self, transaction: Transaction) -> None:
        writer_id, sequence_number, files = transaction
        staging_directory = self._staging_root / writer_id
        commit_markers = {int(marker.suffix[1:]): marker for marker in staging_directory.glob("committed.*")}
        recorded = max(commit_markers, default=-1) >= sequence_number
        renames = []
        for file_number, name, length, closed in files:
            if ready_path := self._finalize_file(staging_directory / f"{file_number}.staged", length, closed):
                renames.append((ready_path, self.output_directory / name))
            elif not recorded and not (self.output_directory / name).exists():
                raise self._identity.create_missing_output_error(name, staging_directory)
        if renames and not recorded:
            (staging_directory / f"committed.{sequence_number}").touch()
            fsync_path(staging_directory)
            for marker in commit_markers.values():
                marker.unlink(missing_ok=True)
        for ready_path, final_path in renames:
            create_directories(final_path.parent)
            ready_path.rename(final_path)
        for directory in {final_path.parent for _, final_path in renames}:
            fsync_path(directory)

    def _finalize_file(self, staged: Path, length: int, closed: bool) -> Path | None:
        """Return the path to publish, or None if the file is no longer in the staging directory."""
        ready_path = staged.with_suffix(".ready")
        if not staged.exists():
            return ready_path if ready_path.exists() else None
        if staged.stat().st_size < length:
            raise DataError(f"The staged output {staged} is truncated. Start a new run with --fresh.")
        if closed and self._convert is None:
            return staged
        # Publish a copy, because a suspended worker may resume and append to a file that it never closed.
        temporary_path = staged.with_suffix(f".{uuid.uuid4().hex}")
        (self._convert or _copy_prefix)(staged, length, temporary_path)
        fsync_path(temporary_path)
        temporary_path.rename(ready_path)
        staged.unlink()
        fsync_path(staged.parent)
        return ready_path

    def discard_earlier_attempts(self, restored: list[Transaction]) -> None:
        """Delete earlier attempts' staged files. Keep the markers of `restored`, which may be restored again."""
        restored_writer_ids = {writer_id for writer_id, _, _ in restored}
        for staging_directory in self._staging_root.glob("*"):
            if not self._identity.is_earlier_attempt(staging_directory.name):
                continue
            if staging_directory.name not in restored_writer_ids:
                shutil.rmtree(staging_directory, ignore_errors=True)
                continue
            for path in staging_directory.iterdir():
                if path.stem != "committed":
                    path.unlink(missing_ok=True)

    def prepare_output_directory(self, suffix: str) -> None:
        """Ensure that the output directory has no output of other runs. Other subtasks may already be staging files."""
        earlier_paths = list(
            map(Path, self._identity.find_earlier_output(_iter_output_files(self.output_directory), suffix))
        )
        self.delete_success_marker()
        for path in earlier_paths:
            path.unlink(missing_ok=True)
        for directory in {
            directory for path in earlier_paths for directory in path.relative_to(self.output_directory).parents[:-1]
        }:
            _remove_empty_directories(self.output_directory / directory, self.output_directory)
        for staging_directory in self._staging_root.glob("*"):
            if not staging_directory.name.startswith(self._identity.run_id):
                shutil.rmtree(staging_directory, ignore_errors=True)

    def open_metadata_storage(self) -> Storage:
        """Return storage that this step's writers share in all attempts, until the job finishes."""
        return Storage(self._staging_root / self._identity.metadata_id)

    def get_published_path(self, name: str) -> str:
        return str(self.output_directory / name)

    def list_published_files(self) -> list[str]:
        """Return this step's files that are still in the output directory."""
        return sorted(filter(self._identity.is_step_output, _iter_output_files(self.output_directory)))

    def replace_file(self, path: str, content: bytes) -> None:
        """Replace `path` atomically. The temporary file is outside the staging root, which subtasks may be deleting."""
        with TemporaryDirectory(prefix=self._staging_root.name, dir=self._staging_root.parent) as temporary_directory:
            (temporary_path := Path(temporary_directory, "draft")).write_bytes(content)
            fsync_path(temporary_path)
            if os.path.exists(path):
                temporary_path.replace(path)

    def delete_success_marker(self) -> None:
        (self.output_directory / SUCCESS_MARKER).unlink(missing_ok=True)

    def write_success_marker(self) -> None:
        create_directories(self.output_directory)
        (self.output_directory / SUCCESS_MARKER).touch()
        fsync_path(self.output_directory)

    def close(self, finished: bool) -> None:
        """Delete this run's staging directories if `finished`, which means that the whole job has committed."""
        self._identity.release_filesystem_token()
        if finished:
            for staging_directory in self._staging_root.glob(f"{self._identity.run_id}-*"):
                shutil.rmtree(staging_directory, ignore_errors=True)
            _remove_empty_directories(self._staging_root, self._staging_root.parent)


def find_nearest_existing_path(path: Path) -> Path:
    """Return the path, or the nearest of its parents that exists."""
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))


def _choose_staging_root(directory: Path) -> Path:
    """Prefer a sibling of `directory`, as Polars reads hidden files too. Use a child if a sibling is not usable."""
    child = directory / ".tidegate"
    if child.exists() or directory.is_mount() or (directory.exists() and not os.access(directory.parent, os.W_OK)):
        return child
    return directory.with_name(f".{directory.name}.tidegate")


def _iter_output_files(directory: Path) -> Iterator[str]:
    """Yield the files in `directory` and its partitions. Other subdirectories may belong to other sinks."""
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = [name for name in subdirectories if "=" in name]
        yield from (f"{parent}/{name}" for name in names)


def create_directories(directory: Path) -> None:
    if not directory.is_dir():
        create_directories(directory.parent)
        directory.mkdir(exist_ok=True)
        fsync_path(directory.parent)


def _remove_empty_directories(directory: Path, stop: Path) -> None:
    with suppress(OSError):
        while directory != stop:
            directory.rmdir()
            directory = directory.parent


def _copy_prefix(source: Path, length: int, target: Path) -> None:
    shutil.copyfile(source, target)
    os.truncate(target, length)
