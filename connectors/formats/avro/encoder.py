"""Encodes records as Avro datums: each column is converted exactly to the words of a node, which native code writes."""

from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl

from tidegate.compiler.backend.jit import compile_native_functions
from tidegate.compiler.memory import get_address
from tidegate.connectors.formats.avro import native
from tidegate.connectors.formats.avro.decoder import build_default, has_columns
from tidegate.connectors.formats.avro.nodes import Node, build_table, get_data_address, join_path
from tidegate.connectors.formats.avro.schema import NO_DEFAULT, TEMPORAL_TYPES, AvroField, AvroType
from tidegate.connectors.formats.coercion import coerce_series, to_schema_frame
from tidegate.connectors.formats.payloads import Payloads
from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.rows import Records
from tidegate.runtime.values.casts import cast_series, create_null_series
from tidegate.runtime.values.nested import build_structs, flatten_lists, get_struct_fields
from tidegate.runtime.values.to_python import series_to_list

_MAX_BYTES_PER_WORD = 11  # A varint, and the terminator of an array.


def encode_datums(records: Records, schema: AvroType, prefix: bytes = b"") -> Payloads:
    """Return a datum for each record, each preceded by `prefix`."""
    is_row = has_columns(schema) or schema.kind == "record"
    frame = to_schema_frame(records, schema.dtype, is_row)
    series = build_structs("", frame.get_columns(), pl.Series(np.ones(len(frame), bool))) if is_row else frame[:, 0]
    builder = _NodeBuilder()
    nodes = builder.build_node(series, schema, "" if is_row else "value").list_subtree()
    table, ends = build_table(nodes), np.empty(len(frame), np.int64)
    capacity = 8 + len(prefix) * len(frame) + sum(map(len, builder.buffers))
    for row, node in zip(table, nodes):
        if node.words is not None:
            node.words = np.ascontiguousarray(node.words, np.int64)
            row[native.COLUMN] = get_address(node.words)
            capacity += node.words.size * _MAX_BYTES_PER_WORD + len(node.words) * max(node.size, 0)
    output = np.empty(capacity, np.uint8)
    compile_native_functions(native.write_messages)[0](
        get_address(table), get_address(output), get_data_address(prefix), len(prefix), len(ends), get_address(ends)
    )
    offsets = np.concatenate([[0], ends - get_address(output)])
    return Payloads(output[: offsets[-1]].tobytes(), offsets[:-1], offsets[1:])


class _NodeBuilder:
    def __init__(self) -> None:
        self.buffers: list[bytes] = []  # The words of strings point into these.

    def build_node(self, series: pl.Series, avro_type: AvroType, path: str) -> Node:
        node, series = Node.from_type(avro_type, path), series.alias(path)
        if avro_type.kind == "union":
            self._add_branches(node, series)
        elif avro_type.kind == "null":
            cast_series(series, pl.Null)
        elif series.has_nulls():
            raise ConversionError(
                f"The field {path!r} is missing or null, and its Avro type is {avro_type}. "
                'Set the field, or add "null" to its type in the schema.'
            )
        elif series.is_empty():
            pass
        elif avro_type.kind == "record":
            self._add_fields(node, series if series.dtype == pl.Struct else cast_series(series, avro_type.dtype))
        elif avro_type.kind in ("array", "map"):
            self._add_items(node, series)
        elif node.operation == native.BYTES:
            self._add_bytes(node, series)
        else:
            node.words = _to_words(node, series)
        return node

    def _add_fields(self, node: Node, structs: pl.Series) -> None:
        columns = {column.name: column for column in get_struct_fields(structs)}
        for field in node.writer.fields:
            column = columns.pop(field.name, None)
            column = create_null_series(field.name, pl.Null, len(structs)) if column is None else column
            node.children += [
                self.build_node(_fill_default(column, field), field.type, join_path(node.path, field.name))
            ]
        for name, column in columns.items():
            if column.count():
                raise ConversionError(
                    f"The field {join_path(node.path, name)!r} is not in the Avro record {node.writer.name}, which "
                    f"has: {', '.join(f.name for f in node.writer.fields)}. Add it there, or drop it with select."
                )

    def _add_items(self, node: Node, series: pl.Series) -> None:
        expected_dtypes = (pl.Map,) if node.writer.kind == "map" else (pl.List, pl.Array)
        series = series if series.dtype in expected_dtypes else coerce_series(series, node.writer.dtype)
        items, lengths = flatten_lists(series)
        node.words = lengths.to_numpy()
        if node.writer.kind == "map":
            keys, items = get_struct_fields(items)
            node.children.append(self.build_node(keys, AvroType("string"), node.path))
        node.children.append(self.build_node(items, node.writer.children[0], node.path))

    def _add_branches(self, node: Node, series: pl.Series) -> None:
        union, indices = node.writer, np.full(len(series), -1)
        names = {branch: name for name, branch in union.value_branches.items()}
        columns = self._split_branches(series, union)
        for index, branch in enumerate(union.children):
            column = columns.get(names.get(branch, ""), series.clear(len(series)))
            is_selected = (series.is_null() if branch.kind == "null" else column.is_not_null()).to_numpy()
            indices[is_selected] = np.where(indices[is_selected] == -1, index, -2)
            node.children.append(self.build_node(column.filter(is_selected), branch, node.path))
        node.words = indices
        _check_values(node, series, pl.Series(indices >= 0))

    def _split_branches(self, series: pl.Series, union: AvroType) -> dict[str, pl.Series]:
        """Return the values of each branch. They are the fields of a struct, or else all of the best branch."""
        branches = union.value_branches
        if len(branches) <= 1:
            return dict.fromkeys(branches, series)
        if series.dtype == pl.Struct and set(series.struct.fields) <= set(branches):
            return {column.name: column for column in get_struct_fields(series)}

        def rank_branch(name: str) -> tuple[bool, ...]:
            dtype = branches[name].dtype
            return dtype != series.dtype, dtype.is_integer() != series.dtype.is_integer(), dtype == pl.String

        for name in sorted(branches, key=rank_branch):
            with suppress(ConversionError):
                _NodeBuilder().build_node(series.drop_nulls(), branches[name], series.name)
                return {name: series}
        return {}

    def _add_bytes(self, node: Node, series: pl.Series) -> None:
        avro_type = node.writer
        if isinstance(avro_type.dtype, pl.Decimal):
            unscaled = coerce_series(series, avro_type.dtype).to_physical()
            if node.size >= 0:
                limit = min(2 ** (8 * node.size) // 2, 10**avro_type.precision)
                _check_values(node, series, unscaled.abs() < pl.Series([limit], dtype=pl.Int128))
            modulus = pl.Series([2**64], dtype=pl.Int128)
            low, high = (unscaled % modulus).cast(pl.UInt64), (unscaled // modulus).cast(pl.Int64)
            node.operation, node.words = native.DECIMAL, np.stack([low.to_numpy().view(np.int64), high.to_numpy()], 1)
            return
        if avro_type.kind == "string":
            series = cast_series(series, pl.String)
            data, lengths = series.str.join("").cast(pl.Binary).item(), series.str.len_bytes()
        else:
            encoded = _encode_logical_values(series, avro_type) if avro_type.logical_type else series
            encoded = cast_series(encoded, pl.Binary)
            data, lengths = b"".join(encoded.drop_nulls().to_list()), encoded.bin.size()
            _check_values(node, series, lengths.eq_missing(node.size) if node.size >= 0 else lengths.is_not_null())
        self.buffers.append(data)
        ends = np.cumsum(lengths.to_numpy(), dtype=np.int64) + get_data_address(data)
        node.words = np.stack([ends - lengths.to_numpy(), ends], 1)


def _fill_default(column: pl.Series, field: AvroField) -> pl.Series:
    """A column cannot distinguish a missing field from a null one, so both take the default if null is not allowed."""
    is_nullable = "null" in (field.type.kind, *(branch.kind for branch in field.type.children))
    if (is_nullable and field.type.kind in ("null", "union")) or field.default is NO_DEFAULT or not column.has_nulls():
        return column
    default = build_default(field.name, field.type, field.default, 1)
    values = coerce_series(column, default.dtype).alias(field.name)
    return pl.concat([values, default]).gather(np.where(column.is_null(), len(column), np.arange(len(column))))


def _to_words(node: Node, series: pl.Series) -> Any:
    avro_type = node.writer
    if avro_type.kind == "enum":
        node.operation, symbols = native.VARINT, cast_series(series, pl.String)
        indices = symbols.cast(pl.Enum(avro_type.symbols), strict=False).to_physical()
        _check_values(node, series, indices.is_not_null())
        return indices.to_numpy()
    if temporal_type := TEMPORAL_TYPES.get(avro_type.logical_type or ""):
        node.restrict_range(str(avro_type))
        if series.dtype.is_integer():  # Already in the type's unit.
            ticks = cast_series(series, pl.Int64)
        else:
            ticks = coerce_series(series, avro_type.dtype).to_physical()
            if avro_type.dtype == pl.Time:
                _check_values(node, series, ticks % temporal_type.tick_nanos == 0)
                ticks //= temporal_type.tick_nanos
        _check_values(node, series, pl.Series((node.minimum <= ticks.to_numpy()) & (ticks.to_numpy() <= node.maximum)))
        return ticks.to_numpy()
    values = coerce_series(series, avro_type.dtype).to_numpy()
    return values.view(f"i{values.itemsize}")


def _encode_logical_values(series: pl.Series, avro_type: AvroType) -> pl.Series:
    """Return the bytes of each UUID, duration or decimal of more than 38 digits, or null if it has none."""

    def encode_value(value: Any) -> bytes | None:
        with suppress(ValueError, ArithmeticError):
            if avro_type.logical_type == "uuid":
                return UUID(value).bytes
            if avro_type.logical_type == "duration":
                return b"".join((part or 0).to_bytes(4, "little") for part in value.values())
            if abs((number := Decimal(value)).adjusted()) <= avro_type.precision:
                unscaled = Fraction(number) * 10**avro_type.scale
                if unscaled.is_integer() and abs(unscaled) < 10**avro_type.precision:
                    return int(unscaled).to_bytes(avro_type.size or int(unscaled).bit_length() // 8 + 1, signed=True)
        return None

    values = map(encode_value, cast_series(series, avro_type.dtype).to_list())
    return pl.Series(series.name, list(values), pl.Binary)


def _check_values(node: Node, series: pl.Series, is_valid: pl.Series) -> None:
    if not is_valid.all():
        invalid = series.filter(~is_valid).head(1)
        [value] = series_to_list(invalid.to_physical() if series.dtype in (pl.Date, pl.Datetime) else invalid)
        raise ConversionError(
            f"The field {node.path!r} has the value {truncate_repr(value)}, which the Avro type {node.writer} cannot "
            "represent. Convert the value in an earlier step, or change the schema."
        )
