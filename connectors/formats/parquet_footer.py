"""The facts in a Parquet footer that Polars does not expose, and repairs for the valid footers that it cannot read."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from io import BytesIO
from typing import Literal

import polars as pl

from tidegate.connectors.formats.thrift import BINARY, I64, Struct, decode_struct, encode_struct, get_field, get_list
from tidegate.runtime.values.dtypes import MAX_DECIMAL_PRECISION

type Fingerprint = tuple[int, int]  # A file's size, and a checksum of its last bytes.
type LeafKind = Literal["uuid", "json", "int96"] | None

ORIGIN_KEY = "tidegate.origin"  # In a rewritten file: the fingerprint of its first version, which has the same rows.
PARTITION_SCHEMA_KEY = "tidegate.partition_schema"  # The types of the fields that are only in directory names.

_MAGIC = b"PAR1"
_ARROW_SCHEMA_KEY = b"ARROW:schema"
_TAIL_BYTES = 1 << 16
# Field ids and enum values from parquet.thrift.
_SCHEMA, _ROW_COUNT, _ROW_GROUPS, _KEY_VALUES = 2, 3, 4, 5  # FileMetaData
_PHYSICAL_TYPE, _NAME, _CHILD_COUNT, _CONVERTED_TYPE, _PRECISION, _LOGICAL_TYPE = 1, 4, 5, 6, 8, 10  # SchemaElement
_BYTE_COUNT, _KEY, _VALUE = 2, 1, 2  # RowGroup, KeyValue
_INT96, _CONVERTED_JSON, _CONVERTED_INTERVAL = 3, 19, 21
_LOGICAL_JSON, _LOGICAL_UUID, _LOGICAL_VARIANT, _LOGICAL_GEOMETRY, _LOGICAL_GEOGRAPHY = 12, 14, 16, 17, 18
_FRACTIONAL_UTC_OFFSET = re.compile(rb"\x06\0\0\0[+-]\d\d:(?!00)\d\d\0")  # A FlatBuffers string.


def compute_fingerprint(size: int, read_bytes: Callable[[int, int], bytes]) -> Fingerprint | None:
    """Return None if the file does not end in a footer. `read_bytes` takes an offset and a length."""
    tail = read_bytes(max(0, size - _TAIL_BYTES), _TAIL_BYTES)
    return (size, zlib.crc32(tail)) if size > len(_MAGIC) and tail.endswith(_MAGIC) else None


def read_footer(size: int, read_bytes: Callable[[int, int], bytes]) -> bytes:
    """Return a Parquet file that has only the footer of the given one, or raise `ValueError`."""
    trailer = read_bytes(max(0, size - 8), 8)
    if not trailer.endswith(_MAGIC) or (length := int.from_bytes(trailer[:4], "little") + 8) > size - len(_MAGIC):
        raise ValueError("it has no footer, so it is truncated, encrypted or in another format")
    return _MAGIC + read_bytes(size - length, length)


def encode_schema(schema: Mapping[str, pl.DataType]) -> str:
    return b64encode(pl.DataFrame(schema=schema).write_ipc_stream(None).getvalue()).decode()


def decode_schema(text: str | bytes) -> pl.Schema:
    return pl.read_ipc_stream(b64decode(text)).schema


class ParquetFooter:
    def __init__(self, footer_file: bytes) -> None:
        """Parse the result of `read_footer`, or raise `ValueError`."""
        self.unsupported_types: dict[str, str] = {}  # By column.
        self.leaf_kinds: dict[str, list[LeafKind]] = {}  # By column, in depth-first order.
        self._needs_repair = False
        try:
            struct = decode_struct(BytesIO(footer_file[len(_MAGIC) :]))
            self._inspect_struct(struct)
        except LookupError, TypeError, AttributeError, OverflowError, RecursionError, StopIteration:
            raise ValueError("its footer is corrupt") from None
        # Appended to a copy of the file, this supersedes the original footer.
        self.repaired_footer = None
        if self._needs_repair:
            self.repaired_footer = (data := encode_struct(struct)) + len(data).to_bytes(4, "little") + _MAGIC

    @property
    def has_arrow_schema(self) -> bool:
        return _ARROW_SCHEMA_KEY in self._metadata

    @property
    def origin(self) -> Fingerprint | None:
        match = re.fullmatch(rb"(\d+) (\d+)", self._metadata.get(ORIGIN_KEY.encode(), b""))
        return (int(match[1]), int(match[2])) if match else None

    @property
    def partition_schema(self) -> pl.Schema:
        encoded = self._metadata.get(PARTITION_SCHEMA_KEY.encode())
        return decode_schema(encoded) if encoded else pl.Schema()

    def _inspect_struct(self, struct: Struct) -> None:
        # The row count and the uncompressed size of each row group.
        self.row_groups = [(int(g[_ROW_COUNT][1]), int(g[_BYTE_COUNT][1])) for g in get_list(struct, _ROW_GROUPS)]
        self.row_count = sum(row_count for row_count, _ in self.row_groups)
        if self.row_count != get_field(struct, _ROW_COUNT):
            struct[_ROW_COUNT], self._needs_repair = (I64, self.row_count), True
        elements = iter(get_list(struct, _SCHEMA))
        for _ in range(get_field(next(elements), _CHILD_COUNT, 0)):
            name = get_field(element := next(elements), _NAME).decode()
            self.leaf_kinds[name] = self._inspect_element(name, element, elements)
        self._metadata: dict[bytes, bytes] = {}
        for entry in get_list(struct, _KEY_VALUES):
            key, value = get_field(entry, _KEY), get_field(entry, _VALUE, b"")
            self._metadata[key] = value
            if key == _ARROW_SCHEMA_KEY:  # Polars has no time zone such as +05:30. The values are in UTC.
                schema, count = _FRACTIONAL_UTC_OFFSET.subn(b"\x03\0\0\0UTC\0\0\0\0", b64decode(value))
                if count:
                    entry[_VALUE], self._needs_repair = (BINARY, b64encode(schema)), True

    def _inspect_element(self, column: str, element: Struct, following: Iterator[Struct]) -> list[LeafKind]:
        converted_type = get_field(element, _CONVERTED_TYPE)
        logical_type = next(iter(get_field(element, _LOGICAL_TYPE, ())), None)
        is_interval = converted_type == _CONVERTED_INTERVAL
        if is_interval or logical_type == _LOGICAL_VARIANT:
            self.unsupported_types[column] = "INTERVAL" if is_interval else "VARIANT"
        if (precision := get_field(element, _PRECISION, 0)) > MAX_DECIMAL_PRECISION:
            self.unsupported_types[column] = f"DECIMAL({precision})"
        if is_interval or logical_type in (_LOGICAL_VARIANT, _LOGICAL_GEOMETRY, _LOGICAL_GEOGRAPHY):
            element.pop(_CONVERTED_TYPE if is_interval else _LOGICAL_TYPE)
            self._needs_repair = True
        if child_count := get_field(element, _CHILD_COUNT):
            children = [self._inspect_element(column, next(following), following) for _ in range(child_count)]
            return [kind for kinds in children for kind in kinds]
        if logical_type == _LOGICAL_JSON or converted_type == _CONVERTED_JSON:
            return ["json"]
        if logical_type == _LOGICAL_UUID:
            return ["uuid"]
        return ["int96" if get_field(element, _PHYSICAL_TYPE) == _INT96 else None]
