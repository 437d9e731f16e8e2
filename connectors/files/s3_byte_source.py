"""Reads S3 objects by offset, with prefetching. A read fails if the object has been replaced."""

import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

from tidegate.connectors.files.byte_source import FileByteSource, FileChangedError, translate_file_errors
from tidegate.state import s3_client
from tidegate.state.local_directories import allocate_temporary_path
from tidegate.state.s3_client import ObjectReplacedError, ObjectStat
from tidegate.state.storage import is_url

_BLOCK_BYTES = 1 << 20
_MAX_CACHED_BLOCKS = 96  # Per worker, across all objects.


def open_byte_source(name: str, location: str) -> FileByteSource:
    return S3ByteSource(name, location) if is_url(location) else FileByteSource(name, location)


class S3ByteSource(FileByteSource):
    def __init__(self, name: str, url: str) -> None:
        super().__init__(name, url)
        self._url = url
        self.completion_time = 0  # Objects are created atomically, so they are always complete.

    @cached_property
    def _stat(self) -> ObjectStat:
        with self._translate_errors():
            return s3_client.stat_object(self._url)

    def get_file_version(self) -> tuple[int, int, int]:
        return 0, self._stat.size, zlib.crc32(self._stat.etag.encode())

    def read(self, offset: int, size: int) -> tuple[bytes, bool]:
        end = min(offset + size, self._stat.size)
        first_block, end_block = offset // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)
        with self._translate_errors():
            if not size and s3_client.stat_object(self._url).etag != self._stat.etag:
                raise ObjectReplacedError
            # After the first block, prefetch the following blocks while the caller parses these.
            prefetch_end_block = min(
                end_block + min(first_block, end_block - first_block + 1), -(-self._stat.size // _BLOCK_BYTES)
            )
            blocks = [_fetch_block(self._stat, block_index) for block_index in range(first_block, prefetch_end_block)][
                : max(0, end_block - first_block)
            ]
            parts = (
                memoryview(block.result())[
                    max(0, offset - block_index * _BLOCK_BYTES) : end - block_index * _BLOCK_BYTES
                ]
                for block_index, block in enumerate(blocks, first_block)
            )
            return b"".join(parts), end == self._stat.size

    def download_copy(self) -> Path:
        with self._translate_errors():
            s3_client.download_object(self._stat, path := allocate_temporary_path())
        return path

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _fetch_block.cache_clear()  # Otherwise the failed future would stay cached.
            if isinstance(error, ObjectReplacedError):
                raise FileChangedError.for_file(self._name) from None
            with translate_file_errors(self._name):
                raise


@lru_cache(_MAX_CACHED_BLOCKS)
def _fetch_block(object_stat: ObjectStat, block_index: int) -> Future[bytes]:
    return s3_client.transfer_executor.submit(
        s3_client.read_range, object_stat, block_index * _BLOCK_BYTES, _BLOCK_BYTES
    )
