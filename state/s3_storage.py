"""Checkpoint storage on S3. Each host caches the large files that it uploaded or downloaded, to speed up restores."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote, unquote

from tidegate.state import s3_client
from tidegate.state.local_directories import allocate_temporary_path, get_home_path
from tidegate.state.storage import Storage, create_private_directory

# Idle time after which a job's cache is deleted. An evicted file is downloaded again on demand.
_CACHE_TTL_SECONDS = 3600


class S3Storage(Storage):
    """A key prefix in an S3 bucket. `root` is the local cache directory."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = s3_client.validate_url(url)
        self._staging_paths: dict[str, Path] = {}
        super().__init__(get_home_path() / "copies" / sha256(self._url.encode()).hexdigest()[:16])

    def __str__(self) -> str:
        return self._url

    def get_subdirectory(self, name: str) -> Storage:
        return S3Storage(self._build_url(name))

    def put_if_absent(self, name: str, content: bytes) -> bool:
        return s3_client.put_if_absent(self._build_url(name), content)

    def read_bytes(self, name: str) -> bytes:
        return s3_client.read_object(self._build_url(name))

    def list_names(self, directory: str = "") -> list[str]:
        files, directories = s3_client.list_directory(self._build_url(directory))
        names = {
            url.removeprefix(self._build_url(directory))[1:] for url in (*(file.url for file in files), *directories)
        }
        return sorted(name for name in names if name and not name.startswith("."))

    def delete_file(self, name: str) -> None:
        self.delete_files([name])

    def delete_files(self, names: Sequence[str]) -> None:
        s3_client.delete_objects([self._build_url(name) for name in names])

    def delete_recursively(self) -> None:
        with suppress(OSError):
            s3_client.delete_objects([object_stat.url for object_stat in s3_client.list_objects(self._url)])
        super().delete_recursively()

    def get_staging_path(self, name: str) -> Path:
        return self._staging_paths.setdefault(name, allocate_temporary_path())

    def commit_file(self, name: str) -> None:
        s3_client.write_object(self._build_url(name), staging_path := self._staging_paths.pop(name))
        with suppress(OSError):
            self._evict_stale_files(name.rpartition("/")[0])
        self._add_to_cache(staging_path, name)

    def get_local_path(self, name: str) -> Path:
        if not self._get_cache_path(name).exists():
            staging_path = allocate_temporary_path()
            try:
                s3_client.download_object(s3_client.stat_object(self._build_url(name)), staging_path)
                self._add_to_cache(staging_path, name)
            finally:
                staging_path.unlink(missing_ok=True)
        return self._get_cache_path(name)

    def evict_cached_file(self, name: str) -> bool:
        self._get_cache_path(name).unlink(missing_ok=True)
        return True

    def _build_url(self, name: str) -> str:
        return f"{self._url}/{name}" if name else self._url

    def _get_cache_path(self, name: str) -> Path:
        return self.root / quote(name, safe="")

    def _add_to_cache(self, staging_path: Path, name: str) -> None:
        create_private_directory(self.root)
        staging_path.replace(self._get_cache_path(name))

    def _evict_stale_files(self, directory: str) -> None:
        # A file is cached only after its upload, so one that was cached before the listing and is not listed is stale.
        cached_files = [unquote(path.name).rpartition("/") for path in self.root.glob("*")]
        stored_names = set(self.list_names(directory)) if cached_files else set()
        for parent, slash, name in cached_files:
            if parent == directory and name not in stored_names:
                self.evict_cached_file(parent + slash + name)
        for cache_directory in self.root.parent.glob("*"):
            if cache_directory != self.root and time.time() - cache_directory.stat().st_mtime > _CACHE_TTL_SECONDS:
                shutil.rmtree(cache_directory, ignore_errors=True)
