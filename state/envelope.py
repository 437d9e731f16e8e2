"""The envelope of every stored JSON document: a format number and a checksum. See docs/formats.md."""

import zlib

import msgspec
from msgspec import Struct

from tidegate.state.errors import RestoreError
from tidegate.state.manifest import build_corruption_error
from tidegate.state.migrations import migrate_document

FORMAT_VERSION = 2


class _Envelope(Struct):
    format: int
    crc32: int
    content: msgspec.Raw


def encode_document(document: object) -> bytes:
    content = msgspec.json.encode(document)
    return msgspec.json.encode(_Envelope(FORMAT_VERSION, zlib.crc32(content), msgspec.Raw(content)))


def decode_document[T](encoded: bytes, document_type: type[T], location: str) -> T:
    """Return the stored document, migrated to the current format."""
    format_version, content = decode_envelope(encoded, location)
    try:
        if format_version < FORMAT_VERSION:
            content = msgspec.json.encode(migrate_document(msgspec.json.decode(content), format_version))
        return msgspec.json.decode(content, type=document_type)
    except msgspec.DecodeError as error:
        raise build_corruption_error(location, f"is not valid in format {format_version} ({error})") from None


def decode_envelope(encoded: bytes, location: str) -> tuple[int, bytes]:
    """Return the format number and the verified JSON content."""
    try:
        envelope = msgspec.json.decode(encoded, type=_Envelope)
    except ValueError, msgspec.DecodeError:
        raise build_corruption_error(location, "does not match its checksum") from None
    if envelope.format > FORMAT_VERSION:
        raise RestoreError(
            f"{location} has format {envelope.format}, from a later release. Upgrade Tidegate to open it."
        )
    if zlib.crc32(content := bytes(envelope.content)) != envelope.crc32:
        raise build_corruption_error(location, "does not match its checksum")
    return envelope.format, content
