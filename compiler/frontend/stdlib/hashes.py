"""Checksums and digests of encoded text."""

import hashlib
import zlib
from functools import partial
from typing import Any

from tidegate.compiler.frontend.intrinsics import call_native, call_python, mark_pure, require_type
from tidegate.compiler.frontend.values import LibraryObject
from tidegate.compiler.shapes import INT, STR


class EncodedText(LibraryObject):
    """The bytes that `str.encode` returns for UTF-8."""

    def __init__(self, text: str, /, encoding: str = "utf-8") -> None:
        assert encoding in ("utf-8", "utf8", "UTF-8")
        self._text = text

    def __len__(self) -> int:
        return call_native("get_byte_count", INT, self._text)  # type: ignore[no-any-return]


class Digest(LibraryObject):
    def __init__(self, create_hash: Any, content: Any, /) -> None:
        self._create_hash, self._text = mark_pure(create_hash), require_type("hashing", content, EncodedText)._text

    def hexdigest(self) -> Any:
        return call_python(_compute_hex_digest, STR, self._create_hash, self._text)


def _compute_hex_digest(create_hash: Any, text: str) -> Any:
    return create_hash(text.encode()).hexdigest()


def _compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode())


IMPLEMENTATIONS: dict[Any, Any] = {
    str.encode: EncodedText,
    zlib.crc32: lambda content, /: call_python(
        _compute_checksum, INT, require_type("crc32", content, EncodedText)._text
    ),
    **{
        function: partial(Digest, function) for function in (hashlib.md5, hashlib.sha1, hashlib.sha256, hashlib.blake2b)
    },
}
