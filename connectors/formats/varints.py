"""Zigzag variable-length integers, as in Avro and in the message indexes of Confluent's wire format."""


def encode_varint(value: int) -> bytes:
    """
    >>> encode_varint(-1), encode_varint(64)
    (b'\\x01', b'\\x80\\x01')
    """
    remaining, result = 2 * value if value >= 0 else -2 * value - 1, bytearray()
    while remaining > 127:
        result.append(remaining & 127 | 128)
        remaining >>= 7
    return bytes([*result, remaining])


def decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it. Raise `IndexError` if `data` ends first, or else `ValueError`."""
    value = 0
    for index in range(10):
        value |= (data[offset + index] & 127) << 7 * index
        if data[offset + index] < 128:
            return (value >> 1) ^ -(value & 1), offset + index + 1
    raise ValueError("an integer has more than 10 bytes")
