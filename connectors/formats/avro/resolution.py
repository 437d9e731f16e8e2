"""Avro's schema resolution: matches each type of the writer's schema with one of the reader's."""

import polars as pl

from tidegate.connectors.formats.avro import native
from tidegate.connectors.formats.avro.nodes import Node, join_path
from tidegate.connectors.formats.avro.schema import NO_DEFAULT, TEMPORAL_TYPES, AvroSchemaError, AvroType

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_STRING, _NULL = AvroType("string"), AvroType("null")


def resolve_type(writer: AvroType, reader: AvroType | None, path: str = "") -> Node:
    """Return the node that reads `writer` as `reader`, or skips it if that is None. Raise if no value can match."""
    node = Node.from_type(writer, path)
    if reader and writer.kind != "union":
        if reader.kind == "union":
            node.reader_union = reader
        reader = _select_branch(writer, reader, path)
    node.reader = reader
    match writer.kind:
        case "union":
            node.children = [_resolve_branch(branch, reader, path) for branch in writer.children]
        case "enum":
            node.children = [_resolve_symbol(symbol, reader, path) for symbol in writer.symbols]
        case "array" | "map":
            keys = [resolve_type(_STRING, reader and _STRING, path)] if writer.kind == "map" else []
            node.children = [*keys, resolve_type(writer.children[0], reader and reader.children[0], path)]
        case "record":
            indices = match_fields(writer, reader, path) if reader else []
            types = {index: field.type for index, field in zip(indices, reader.fields if reader else ())}
            node.children = [
                resolve_type(field.type, types.get(index), join_path(path, field.name))
                for index, field in enumerate(writer.fields)
            ]
        case _ if reader:
            _add_value_checks(node, reader)
    return node


def match_fields(writer: AvroType, reader: AvroType, path: str) -> list[int | None]:
    """Return the index in `writer` of each field of `reader`, or None if the field takes its default."""
    unused_indices = {field.name: index for index, field in enumerate(writer.fields)}
    indices = [unused_indices.pop(field.name, None) for field in reader.fields]
    for position, field in enumerate(reader.fields):
        if indices[position] is None:
            indices[position] = next((unused_indices.pop(a) for a in field.aliases if a in unused_indices), None)
        if indices[position] is None and field.default is NO_DEFAULT:
            raise AvroSchemaError(
                f"The writer's schema has no field {join_path(path, field.name)!r}, and the reader's schema has no "
                "default for it. Pass a schema= in which it has one."
            )
    return indices


def get_tick_factor(writer: AvroType, reader: AvroType) -> int:
    """Return the number of the reader's time units in one of the writer's, or 0 if values would be rounded."""
    source, target = (TEMPORAL_TYPES.get(side.logical_type or "") for side in (writer, reader))
    if not (source and target):
        return 1
    is_same_family = str(writer).rpartition("-")[0] == str(reader).rpartition("-")[0]
    return source.tick_nanos // target.tick_nanos * is_same_family


def _is_match(writer: AvroType, reader: AvroType) -> bool:
    if writer.logical_type == "decimal":  # Without its scale, a decimal is a different number.
        return reader.logical_type == "decimal" and reader.scale == writer.scale
    if reader.kind in _PROMOTIONS.get(writer.kind, ()) or (writer.kind, writer.size) == (reader.kind, reader.size):
        return writer.name in (reader.name, *reader.aliases) and get_tick_factor(writer, reader) > 0
    return False


def _select_branch(writer: AvroType, reader: AvroType, path: str) -> AvroType:
    """As in Avro's Java library, a branch of the same kind is preferred to a promotion."""
    candidates = reader.children if reader.kind == "union" else (reader,)
    if matches := [candidate for candidate in candidates if _is_match(writer, candidate)]:
        return min(matches, key=lambda match: (match.attributes != writer.attributes, match.kind != writer.kind))
    raise AvroSchemaError(
        f"{f'The field {path!r}' if path else 'The value'} has the type {writer} in the writer's schema, which cannot "
        f"be read as {reader}. Pass a schema= that matches it."
    )


def _resolve_branch(branch: AvroType, reader: AvroType | None, path: str) -> Node:
    try:
        return resolve_type(branch, reader, path)
    except AvroSchemaError as error:
        return Node(branch, path, native.REJECT, reason=str(error))


def _resolve_symbol(symbol: str, reader: AvroType | None, path: str) -> Node:
    if reader is None or symbol in reader.symbols or "default" in reader.attributes:
        return Node.from_type(_NULL, path)
    reason = f"The field {path!r} has the symbol {symbol!r}, which the reader's enum lacks. Pass a schema= that has it."
    return Node(_NULL, path, native.REJECT, reason=reason)


def _add_value_checks(node: Node, reader: AvroType) -> None:
    if reader.kind == "string":
        node.operation = native.STRING
    elif isinstance(reader.dtype, pl.Decimal):
        node.operation, (node.maximum, low_word) = native.DECIMAL, divmod(10**reader.precision, 2**64)
        node.minimum = (low_word + 2**63) % 2**64 - 2**63
    elif reader.logical_type in TEMPORAL_TYPES:
        node.restrict_range(reader.logical_type, get_tick_factor(node.writer, reader))
