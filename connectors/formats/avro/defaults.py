"""Encodes a field's JSON default as a datum, so that the decoder gives it the same type as any other value."""

import struct
from contextlib import suppress
from typing import Any

from tidegate.connectors.formats.avro.schema import AvroType
from tidegate.connectors.formats.varints import encode_varint

ENCODING_ERRORS = (TypeError, ValueError, OverflowError, struct.error)


def encode_default(value: Any, avro_type: AvroType) -> bytes:
    """Raise one of `ENCODING_ERRORS` if `value` is not of `avro_type`."""
    match avro_type.kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int():
            return encode_varint(value)
        case "float" | "double", int() | float() | str():  # NaN and the infinities are strings.
            return struct.pack("<f" if avro_type.kind == "float" else "<d", float(value))
        case "fixed", str():
            return value.encode("latin-1")
        case "bytes" | "string", str():
            data = value.encode("latin-1" if avro_type.kind == "bytes" else "utf-8")
            return encode_varint(len(data)) + data
        case "enum", str():
            return encode_varint(avro_type.symbols.index(value))
        case "array", list():
            return _encode_block([encode_default(item, avro_type.children[0]) for item in value])
        case "map", dict():
            string_type, item_type = AvroType("string"), avro_type.children[0]
            return _encode_block(
                [encode_default(key, string_type) + encode_default(item, item_type) for key, item in value.items()]
            )
        case "record", dict():
            return b"".join(encode_default(value.get(f.name, f.default), f.type) for f in avro_type.fields)
        case "union", _:
            for index, branch in enumerate(avro_type.children):
                with suppress(*ENCODING_ERRORS):
                    return encode_varint(index) + encode_default(value, branch)
    raise TypeError


def _encode_block(items: list[bytes]) -> bytes:
    return b"".join([encode_varint(len(items)), *items, b"\0" if items else b""])
