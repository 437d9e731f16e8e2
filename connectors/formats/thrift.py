"""Thrift's compact protocol, in which a Parquet footer is encoded. Encoding a decoded struct loses nothing."""

from io import BytesIO
from typing import Any

type Struct = dict[int, tuple[int, Any]]  # The wire type and the value of each field id.

_TRUE, _FALSE, _BYTE, _I16, _I32, I64, _DOUBLE, BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}


def get_field(struct: Struct, field_id: int, default: Any = None) -> Any:
    return struct[field_id][1] if field_id in struct else default


def get_list(struct: Struct, field_id: int) -> list[Any]:
    return list(get_field(struct, field_id, (0, ()))[1])


def decode_struct(data: BytesIO) -> Struct:
    """Decode a struct. A list is a pair of its element type and its elements. Malformed data raises an exception.

    >>> decode_struct(BytesIO(encode_struct({3: (I64, -70), 40: (BINARY, b"x")})))
    {3: (6, -70), 40: (8, b'x')}
    """
    fields: Struct = {}
    field_id = 0
    while header := data.read(1)[0]:
        field_id = field_id + (header >> 4) if header >> 4 else _decode_value(data, _I16)
        wire_type = header & 15
        fields[field_id] = wire_type, None if wire_type <= _FALSE else _decode_value(data, wire_type)
    return fields


def _decode_value(data: BytesIO, wire_type: int) -> Any:
    if _I16 <= wire_type <= I64:
        return (zigzag := _decode_varint(data)) >> 1 ^ -(zigzag & 1)
    if wire_type == BINARY:
        return data.read(_decode_varint(data))
    if wire_type == _STRUCT:
        return decode_struct(data)
    if wire_type in (_LIST, _SET):
        length, element_type = divmod(data.read(1)[0], 16)
        if (length := _decode_varint(data) if length == 15 else length) > len(data.getbuffer()):
            raise ValueError(f"A list of {length} elements exceeds the data.")
        return element_type, [_decode_value(data, element_type) for _ in range(length)]
    return data.read(_FIXED_SIZES[wire_type])


def _decode_varint(data: BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := data.read(1)[0]) & 127) << shift
        if byte < 128:
            return value
    raise ValueError("An integer exceeds 64 bits.")


def encode_struct(struct: Struct) -> bytes:
    parts = []
    for field_id, (wire_type, value) in struct.items():
        parts += [bytes([wire_type]), _encode_value(_I16, field_id)]
        parts += [] if value is None else [_encode_value(wire_type, value)]
    return b"".join(parts) + b"\0"


def _encode_value(wire_type: int, value: Any) -> bytes:
    if _I16 <= wire_type <= I64:
        return _encode_varint(value << 1 ^ value >> 63)
    if wire_type == _STRUCT:
        return encode_struct(value)
    if wire_type in (_LIST, _SET):
        element_type, elements = value
        header = bytes([0xF0 | element_type]) + _encode_varint(len(elements))
        return header + b"".join(_encode_value(element_type, element) for element in elements)
    return (_encode_varint(len(value)) if wire_type == BINARY else b"") + bytes(value)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
