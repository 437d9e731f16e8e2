"""Presents a file as UTF-8 lines that end in LF, whatever its compression, encoding and line endings."""

import codecs
import re
from typing import NamedTuple

from tidegate.connectors.files.byte_source import ByteSource
from tidegate.connectors.files.compression import Decompressor, ZipDecompressor, detect_compression
from tidegate.connectors.formats.json_documents import JsonDocumentSplitter, is_json_document
from tidegate.runtime.errors import DataError

HEAD_BYTES = 8192
_ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04|\x1f\x8b": "compressed twice. Decompress it once",
    rb"(?s).{257}ustar[ \0]": "a tar archive. Extract it, and read the files",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Extract it, and read the files",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x1f\x9d": "compressed with LZ4, Snappy or compress. Decompress it",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook or another Office document. Save it as CSV",
    rb"PAR1\x15": "a Parquet file. Read it with ParquetSource",
    rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]": 'not UTF-8, and appears to be UTF-16. Pass encoding="utf-16-le" or "utf-16-be"',
}


class Decoding(NamedTuple):
    encoding: str | None = None  # None for UTF-8, or for the encoding that a byte-order mark names.
    splits_json: bool = False

    def detect_form(self, head: bytes) -> str:
        """Return the name of the file's compression, "text" if it needs other decoding, and otherwise "plain"."""
        is_document = self.splits_json and (is_json_document(head.removeprefix(codecs.BOM_UTF8)) or _is_too_short(head))
        may_have_bom = head.startswith((b"\xff", b"\xfe", codecs.BOM_UTF32_BE))
        needs_decoding = self.encoding or may_have_bom or _has_cr_line_endings(head) or is_document
        return detect_compression(head) or ("text" if needs_decoding else "plain")


class DecodingByteSource:
    """Read offsets are in the decoded bytes, and must not decrease."""

    def __init__(self, name: str, raw_source: ByteSource, form: str, decoding: Decoding, is_growing: bool) -> None:
        self._name, self._decoding, self._is_growing = name, decoding, is_growing
        decompressor_class = ZipDecompressor if form == "zip" else Decompressor
        self.decompressor = decompressor_class(name, raw_source, None if form == "text" else form, is_growing)
        self._head: bytes | None = b""  # The first bytes, until they suffice to configure the following fields.
        self._decoder: codecs.IncrementalDecoder | None = None
        self._has_cr_line_endings = False
        self.json_splitter: JsonDocumentSplitter | None = None
        self._buffer, self._buffer_offset = bytearray(), 0

    def read(self, offset: int, size: int) -> tuple[bytes, bool]:
        ended, made_progress = False, True
        while True:
            discard_count = min(offset - self._buffer_offset, len(self._buffer))
            del self._buffer[:discard_count]
            self._buffer_offset += discard_count
            missing_bytes = offset + size - self._buffer_offset - len(self._buffer)
            if missing_bytes <= 0 or not made_progress:
                return bytes(self._buffer[:size]), ended and not made_progress
            previous_offset = self.decompressor.offset
            data, ended = self.decompressor.read_block(min(max(missing_bytes, HEAD_BYTES), 1 << 20))
            made_progress = bool(data) or self.decompressor.offset != previous_offset
            self._buffer += self._decode_block(data, is_final=ended and not data and not self._is_growing)

    def _decode_block(self, data: bytes, is_final: bool) -> bytes:
        if self._head is not None:
            data = self._head = self._head + data
            if _is_too_short(data) and not is_final:
                return b""
            if encoding := self._decoding.encoding or _get_bom_encoding(data):
                self._decoder = codecs.getincrementaldecoder(encoding)()
        if self._decoder:
            try:
                data = self._decoder.decode(data, is_final).encode()
            except UnicodeError as error:
                raise DataError(f"{self._name} cannot be decoded: {error}. Pass its encoding=.") from None
        if self._head is not None:
            self._head, self._has_cr_line_endings = None, _has_cr_line_endings(data)
            if self._decoding.splits_json and is_json_document(data.removeprefix(codecs.BOM_UTF8)):
                self.json_splitter = JsonDocumentSplitter(self._name)
        if self.json_splitter:
            return self.json_splitter.split_records(data, is_final)
        return data.replace(b"\r", b"\n") if self._has_cr_line_endings else data


def _is_too_short(head: bytes) -> bool:
    return len(head) < 4 and b"\n" not in head


def _get_bom_encoding(head: bytes) -> str | None:
    return next((encoding for bom, encoding in _ENCODING_BY_BOM.items() if head.startswith(bom)), None)


def _has_cr_line_endings(head: bytes) -> bool:
    """Return whether `head` has CR, and has LF at most inside quoted CSV fields."""
    unquoted = re.sub(rb'(?<![^,;\t|\r"])"[^"]*"?', b"_", head) if b"\r" in head else b""
    return b"\n" not in unquoted and b"\r" in unquoted.rstrip(b"\r")


def reject_unsupported_formats(name: str, head: bytes) -> None:
    for magic, advice in _UNSUPPORTED_FORMATS.items():
        if re.match(magic, head):
            raise DataError(f"{name} is {advice}.")
