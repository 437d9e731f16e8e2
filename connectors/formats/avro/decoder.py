"""Decodes Avro datums to columns. Each pass skips the datums that an earlier pass found invalid."""

from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl

from tidegate.compiler import arrow_strings
from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.memory import get_address
from tidegate.connectors.formats.avro import native
from tidegate.connectors.formats.avro.defaults import ENCODING_ERRORS, encode_default
from tidegate.connectors.formats.avro.nodes import Node, build_table, get_data_address
from tidegate.connectors.formats.avro.resolution import get_tick_factor, match_fields, resolve_type
from tidegate.connectors.formats.avro.schema import DURATION_DTYPE, TEMPORAL_TYPES, AvroSchemaError, AvroType
from tidegate.connectors.formats.messages import DecodeResult
from tidegate.connectors.formats.payloads import Offsets, Payloads
from tidegate.runtime.values.casts import create_null_series
from tidegate.runtime.values.decimals import scale_integers
from tidegate.runtime.values.nested import build_lists, build_maps, build_structs

_MISMATCH_HINT = "It is corrupt, or was written with another schema."
_REASONS = {
    native.TRUNCATED: f"The Avro data ends inside {{}}. {_MISMATCH_HINT}",
    native.MALFORMED: f"The Avro data is not valid at {{}}. {_MISMATCH_HINT}",
    native.TRAILING_BYTES: f"The Avro data has extra bytes after {{}}. {_MISMATCH_HINT}",
    native.TOO_MANY_ITEMS: f"In {{}}, the Avro data exceeds the limit of {native.MAX_EMPTY_ITEMS} items of zero bytes.",
    native.NOT_UTF8: "The text in {} is not UTF-8. Pass a schema= in which it has the type bytes.",
    native.OUT_OF_RANGE: "The number in {} is outside the range of the type {}. Pass a schema= with a wider type.",
}


class AvroDecoder:
    """Reads datums of the schema `writer` as `reader`. Raises `AvroSchemaError` if these do not match."""

    def __init__(self, writer: AvroType, reader: AvroType) -> None:
        self._root, self._reader = resolve_type(writer, reader), reader
        self._nodes = self._root.list_subtree()
        self._table = build_table(self._nodes)

    def decode_payloads(self, payloads: Payloads, columns: Sequence[str] | None = None) -> DecodeResult:
        """A record becomes a row, and any other value the column "value". No error depends on `columns`."""
        error_codes = self._read_columns(payloads)
        errors = {i: self._describe_error(int(error_codes[i])) for i in np.flatnonzero(error_codes).tolist()}
        builder = _ColumnBuilder(payloads.data)
        if self._is_flat_record():
            frame = pl.DataFrame(builder.build_fields(self._root, columns), height=self._root.value_count)
        elif has_columns(self._reader):
            frame = builder.build_series(self._root).struct.unnest()
        else:
            frame = builder.build_series(self._root).to_frame("value")
        for node in self._nodes:
            node.words = None
        is_pruned = self._is_flat_record() and frame.width < len(self._reader.fields)
        return DecodeResult(frame, errors, partial(self._decode_all_columns, payloads) if is_pruned else None)

    def _is_flat_record(self) -> bool:
        return self._root.writer.kind == self._reader.kind == "record"

    def _decode_all_columns(self, payloads: Payloads) -> Any:
        return self.decode_payloads(payloads).records

    def _read_columns(self, payloads: Payloads) -> Offsets:
        table, address = self._table, get_data_address(payloads.data)
        starts, ends, errors = payloads.starts + address, payloads.ends + address, np.zeros(len(payloads), np.int64)
        arguments = get_address(table), get_address(starts), get_address(ends), len(payloads), get_address(errors)

        def run_pass() -> None:
            table[:, native.VALUE_COUNT] = 0
            compile_native_functions(native.read_messages)[0](*arguments)

        table[:, [native.COLUMN, native.VALUE_COUNT]] = 0, len(payloads)
        if has_arrays := (table[:, native.OPERATION] == native.ARRAY).any():  # Only these give a node several values.
            run_pass()
        for row, node in zip(table, self._nodes):
            if node.reader and node.operation != native.RECORD:
                node.words = np.empty(row[native.VALUE_COUNT] * (1 + (node.operation >= native.BYTES)), np.int64)
                row[native.COLUMN] = get_address(node.words)
        run_pass()
        if not has_arrays and errors.any():  # Invalid datums have appended some of their values.
            run_pass()
        for node, value_count in zip(self._nodes, table[:, native.VALUE_COUNT].tolist()):
            node.value_count = value_count
        return errors

    def _describe_error(self, error: int) -> str:
        node = self._nodes[(error >> 8) // native.NODE_BYTES]
        location = f"the field {node.path!r}" if node.path else "the value"
        return node.reason or _REASONS[error & 255].format(location, node.reader or node.writer)


def has_columns(avro_type: AvroType) -> bool:
    """Return whether a datum is a row, rather than a single value."""
    return isinstance(avro_type.dtype, pl.Struct) and bool(avro_type.dtype.fields)


class DatumSplitter:
    """Finds the boundaries of the consecutive datums in a block of a container file."""

    def __init__(self, writer: AvroType) -> None:
        self._table = build_table(resolve_type(writer, None).list_subtree())

    def find_ends(self, block: bytes, datum_count: int) -> Offsets | None:
        """Return None unless `block` consists of exactly `datum_count` datums."""
        if not 0 <= datum_count <= len(block) + native.MAX_EMPTY_ITEMS:
            return None
        start, ends = get_data_address(block), np.empty(datum_count, np.int64)
        find_datum_ends = compile_native_functions(native.find_datum_ends)[0]
        is_valid = find_datum_ends(get_address(self._table), start, start + len(block), datum_count, get_address(ends))
        return ends - start if is_valid else None


def build_default(name: str, avro_type: AvroType, default: Any, length: int) -> pl.Series:
    """Return the column `name` with `length` copies of the JSON value `default`."""
    try:
        value = _decode_datum(avro_type, encode_default(default, avro_type))
    except ENCODING_ERRORS:
        raise AvroSchemaError(f"The default of the field {name!r}, {default!r}, is not a {avro_type}.") from None
    return value.gather(np.zeros(length, np.uint32)).alias(name)


@lru_cache(1024)
def _decode_datum(avro_type: AvroType, datum: bytes) -> pl.Series:
    array_type = AvroType("array", children=(avro_type,))  # Keeps a record in one column.
    frame: Any = AvroDecoder(array_type, array_type).decode_payloads(Payloads.from_values([b"\2" + datum + b"\0"]))[0]
    if frame.is_empty():
        raise ValueError
    return frame["value"].explode(empty_as_null=False)  # type: ignore[no-any-return]


class _ColumnBuilder:
    """Converts the words of nodes to series of the reader's types."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def build_series(self, node: Node) -> pl.Series:
        assert node.reader
        union = node.reader_union
        if node.reader.kind == "null" or not node.value_count:
            return create_null_series("", (union or node.reader).dtype, node.value_count)
        series = self._build_values(node, node.reader)
        if union is None or len(union.value_branches) == 1:
            return series
        fields = [
            series.alias(name) if branch is node.reader else create_null_series(name, branch.dtype, len(series))
            for name, branch in union.value_branches.items()
        ]
        return pl.DataFrame(fields).to_struct()

    def build_fields(self, node: Node, columns: Sequence[str] | None = None) -> list[pl.Series]:
        assert node.reader
        fields = list(zip(node.reader.fields, match_fields(node.writer, node.reader, node.path)))
        required_fields = [(f, index) for f, index in fields if columns is None or f.name in columns] or fields[:1]
        return [
            build_default(field.name, field.type, field.default, node.value_count)
            if index is None
            else self.build_series(node.children[index]).alias(field.name)
            for field, index in required_fields
        ]

    def _build_values(self, node: Node, reader: AvroType) -> pl.Series:
        if node.operation == native.RECORD:
            return build_structs("", self.build_fields(node), pl.Series(np.ones(node.value_count, bool)))
        if node.operation >= native.BYTES:
            return self._build_from_pairs(node, reader, node.words[: 2 * node.value_count].reshape(-1, 2))
        words = node.words[: node.value_count]
        match node.writer.kind:
            case "union":
                return self._merge_branches(node, words)
            case "enum":
                symbols = [s if s in reader.symbols else reader.attributes.get("default") for s in node.writer.symbols]
                return pl.Series(symbols, dtype=pl.String).gather(words)
            case "array":
                return build_lists(self.build_series(node.children[0]), pl.Series(words))
            case "map":
                entries = pl.DataFrame(dict(zip(("key", "value"), map(self.build_series, node.children))))
                return build_maps(entries.to_struct(), pl.Series(words))
            case "float":
                words = words.astype(np.uint32).view(np.float32)
            case "double":
                words = words.view(np.float64)
            case _ if temporal_type := TEMPORAL_TYPES.get(reader.logical_type or ""):
                words = words * get_tick_factor(node.writer, reader)
                words *= temporal_type.tick_nanos if reader.dtype == pl.Time else 1
        return pl.Series(words).cast(reader.dtype)

    def _merge_branches(self, node: Node, branch_indices: Offsets) -> pl.Series:
        children = {index: child for index, child in enumerate(node.children) if child.value_count}
        if len(children) == 1:
            return self.build_series(*children.values())
        parts, row_indices, offset = [], np.zeros(len(branch_indices), np.uint32), 0
        is_valid = np.zeros(len(branch_indices), bool)
        for index, child in children.items():
            if child.writer.kind != "null":
                rows = np.flatnonzero(branch_indices == index)
                row_indices[rows], is_valid[rows] = np.arange(offset, offset + len(rows)), True
                parts.append(self.build_series(child).alias(""))
                offset += len(rows)
        values = parts[0] if len(parts) == 1 else pl.concat(parts, rechunk=True)
        return values.gather(pl.Series(row_indices).scatter(np.flatnonzero(~is_valid), None))

    def _build_from_pairs(self, node: Node, reader: AvroType, pairs: Offsets) -> pl.Series:
        if node.operation == native.DECIMAL:
            low, high = (pl.Series(words).cast(pl.Int128) for words in (pairs[:, 0].astype(np.uint64), pairs[:, 1]))
            return scale_integers(high * pl.Series([2**64], dtype=pl.Int128) + low, reader.precision, reader.scale)
        address = get_data_address(self._data)
        values = Payloads(self._data, pairs[:, 0] - address, pairs[:, 1] - address)
        match reader.logical_type:
            case "uuid":
                return pl.Series([str(UUID(bytes=value)) for value in values.to_list()])
            case "decimal":
                numbers = (Decimal(int.from_bytes(value, signed=True)).as_tuple() for value in values.to_list())
                return pl.Series([format(Decimal((sign, digits, -reader.scale)), "f") for sign, digits, _ in numbers])
            case "duration":
                parts = np.frombuffer(b"".join(values.to_list()), "<u4").reshape(-1, 3)
                return pl.DataFrame(parts, DURATION_DTYPE.to_schema(), orient="row").to_struct()
        return arrow_strings.build_series(pairs[:, 0], pairs[:, 1] - pairs[:, 0], reader.dtype)
