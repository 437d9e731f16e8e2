"""Decompresses the formats of the standard library, which are recognized by content."""

import io
import re
import zlib
from importlib import import_module
from typing import Any

from tidegate.connectors.files.byte_source import ByteSource, FileByteSource
from tidegate.runtime.errors import DataError

COMPRESSION_SUFFIX = re.compile(r"\.(?:gz|bz2|xz|zst|zip|deflate)$")
_MAGIC_PATTERNS = {
    "gzip": rb"\x1f\x8b",
    "zlib": rb"x(?:[\x01\x9c]|\xda[^\x80-\xbf])",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_MAGIC_PREFIXES = b"\x1f\x8b", b"x\xda.", b"BZh91AY&SY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
_CODEC_NAMES = {  # The module, its decompressor and its exception. Imported on first use.
    "bzip2": ("bz2", "BZ2Decompressor", None),
    "xz": ("lzma", "LZMADecompressor", "LZMAError"),
    "zstd": ("compression.zstd", "ZstdDecompressor", "ZstdError"),
}


def detect_compression(head: bytes) -> str | None:
    return next((name for name, pattern in _MAGIC_PATTERNS.items() if re.match(pattern, head)), None)


def is_partial_magic_number(head: bytes) -> bool:
    """Return whether `head` is too short to tell whether the file is compressed."""
    return any(magic.startswith(head) and magic != head for magic in _MAGIC_PREFIXES)


class Decompressor:
    """Reads the concatenated compressed streams of `source`. Unlike `gzip.open`, it can wait for more input."""

    def __init__(self, name: str, source: ByteSource, compression: str | None, is_growing: bool) -> None:
        self._name, self._source, self._compression, self._is_growing = name, source, compression, is_growing
        self._stream: Any = None
        self._errors: tuple[type[Exception], ...] = zlib.error, OSError
        self.offset = 0  # In `source`.

    def read_block(self, size: int) -> tuple[bytes, bool]:
        """Return up to `size` further bytes, and whether the end of the input was reached."""
        if self._compression is None:
            data, ended = self._source.read(self.offset, size)
            self.offset += len(data)
            return data, ended
        needs_input = getattr(self._stream, "needs_input", None)  # None for zlib, which has `unconsumed_tail` instead.
        compressed, ended = (b"", False) if needs_input is False else self._source.read(self.offset, size // 2)
        self.offset += len(compressed)
        data = b""
        if compressed.strip(b"\0") or (self._stream and (compressed or not needs_input)):  # Archives may be padded.
            data = self._decompress_bytes(compressed, size)
        is_exhausted = ended and not compressed and not data
        if is_exhausted and not self.is_complete() and not self._is_growing:
            raise DataError(
                f"{self._name} is truncated: its {self._compression} stream is incomplete. Copy or download it again."
            )
        return data, is_exhausted

    def is_complete(self) -> bool:
        """Return whether the bytes read so far are a complete compressed file."""
        return self._stream is None

    def _decompress_bytes(self, compressed: bytes, size: int) -> bytes:
        stream = self._stream or self._create_stream()
        try:
            data: bytes = stream.decompress(compressed, size)
        except self._errors as error:
            raise DataError(f"{self._name} is corrupt: {error}. Copy or download it again.") from None
        self.offset -= len(stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b""))
        self._stream = None if stream.eof else stream
        return data

    def _create_stream(self) -> Any:
        if self._compression not in _CODEC_NAMES:
            return zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # Accepts gzip and zlib headers.
        module_name, class_name, error_name = _CODEC_NAMES[self._compression]
        module = import_module(module_name)
        self._errors = (getattr(module, error_name) if error_name else OSError,)
        return getattr(module, class_name)()


class ZipDecompressor(Decompressor):
    """Reads the only file in a zip archive."""

    def read_block(self, size: int) -> tuple[bytes, bool]:
        import zipfile

        if not isinstance(self._source, FileByteSource):
            raise DataError(f"{self._name} is a zip archive, which cannot be read from a pipe. Pipe it through funzip.")
        try:
            if self._stream is None:
                self._archive_file = _SeekableFile(self._source)
                archive = zipfile.ZipFile(self._archive_file)
                self._stream = archive.open(self._find_member(archive.namelist()))
            data = self._stream.read(size)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            if self._is_growing and self._stream is None and isinstance(error, zipfile.BadZipFile):
                return b"", True  # The archive's directory is written last.
            raise DataError(f"{self._name} cannot be read as a zip archive: {error}.") from None
        self.offset = self._archive_file.tell()
        return data, len(data) < size

    def is_complete(self) -> bool:
        return self._stream is not None

    def _find_member(self, names: list[str]) -> str:
        if "[Content_Types].xml" in names:
            raise DataError(f"{self._name} is an Excel workbook or another Office document. Save it as CSV.")
        files = [name for name in names if not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")]
        if len(files) != 1:
            raise DataError(f"{self._name} is a zip archive of {len(files)} files. Extract it, and read the files.")
        return files[0]


class _SeekableFile(io.RawIOBase):
    def __init__(self, source: FileByteSource) -> None:
        self._source, self._offset, self._size = source, 0, source.get_file_version()[1]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self._size)[whence])
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data, stop = b"", self._size if size < 0 else min(self._size, self._offset + size)
        while self._offset < stop and (part := self._source.read(self._offset, stop - self._offset)[0]):
            data, self._offset = data + part, self._offset + len(part)
        return data
