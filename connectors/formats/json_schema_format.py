"""JSON messages that are described by a JSON Schema in a registry."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote, urljoin

import msgspec
import polars as pl

from tidegate.connectors.formats.json_messages import JsonDeserializer, JsonFormat
from tidegate.connectors.formats.messages import (
    DecodeResult,
    Deserializer,
    FormatContext,
    Serializer,
    compose_errors,
    drop_indices,
)
from tidegate.connectors.formats.payloads import Payloads
from tidegate.connectors.formats.registry.base import SchemaDeserializer, SchemaFormat, SchemaLike, load_schema_text
from tidegate.connectors.formats.registry.client import RegistryLike, Schema
from tidegate.connectors.formats.registry.wire_format import encode_prefix
from tidegate.runtime.errors import ConversionError, DataError, PlanError
from tidegate.runtime.rows import Records
from tidegate.runtime.source import ReadContext
from tidegate.state.optional_dependencies import require_module

_DTYPE_BY_TYPE = {"integer": pl.Int64(), "number": pl.Float64(), "string": pl.String(), "boolean": pl.Boolean()}
_DTYPE_BY_FORMAT = {"date-time": pl.Datetime("us", "UTC"), "date": pl.Date()}
_MAX_DECLARED_DEPTH = 4  # Deeper fields take their types from the data. This also ends a recursive schema.


class JsonSchema(SchemaFormat):
    """JSON messages in Confluent's wire format. Each message is validated against its schema.

    `schema` is JSON text, a dict or a path. Without it, the latest version of `subject` is used.
    """

    schema_type = "JSON"

    def __init__(
        self, schema: SchemaLike | None = None, registry: RegistryLike | None = None, *, subject: str | None = None
    ) -> None:
        require_module("jsonschema_rs", "jsonschema")
        super().__init__(None if schema is None else Schema("JSON", load_schema_text(schema)), registry, subject)
        try:
            if self.schema:
                _compile_validator(self.schema)
        except DataError as error:
            raise PlanError(str(error)) from None

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        return _JsonSchemaDeserializer(self, context)

    def create_serializer(self, context: FormatContext) -> Serializer:
        return _JsonSchemaSerializer(self, context)


def _find_reference(schema: Schema, uri: str) -> Any:
    """A reference resolves only to a schema of the registry, and is never downloaded."""
    for name, text in schema.references:
        if urljoin(uri, name) == uri or uri.endswith(f"/{name}"):
            return json.loads(text)
    raise LookupError(f"it has no reference named {uri!r}")


@lru_cache(256)
def _compile_validator(schema: Schema) -> Any:
    require_module("jsonschema_rs", "jsonschema")
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(
            json.loads(schema.text), retriever=lambda uri: _find_reference(schema, uri), validate_formats=False
        )
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        raise DataError(f"The JSON Schema is not valid: {str(error).partition('\n')[0]}") from None


def _find_violations(schema: Schema, values: list[bytes]) -> dict[int, str]:
    validator, errors = _compile_validator(schema), {}
    for index, value in enumerate(values):
        try:
            if not validator.is_valid(document := msgspec.json.decode(value)):
                violation = next(validator.iter_errors(document))
                path = ".".join(map(str, violation.instance_path)) or "the top level"
                errors[index] = f"The message violates its JSON Schema at {path}: {violation.message[:300]}."
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            errors[index] = f"The message is not valid JSON ({error})."
    return errors


def _resolve_node(schema: Schema, node: Any, root: Any) -> tuple[dict[str, Any], Any]:
    """Follow references and optional alternatives. Return the resulting subschema and the root of its document."""
    for _ in range(16):
        node = node if isinstance(node, dict) else {}
        alternatives = node.get("anyOf") or node.get("oneOf") or ()
        alternatives = [item for item in alternatives if not (isinstance(item, dict) and item.get("type") == "null")]
        if "$ref" in node:
            uri, _, pointer = node["$ref"].partition("#")
            try:
                node = root = _find_reference(schema, uri) if uri else root
                for part in unquote(pointer).split("/")[1:]:
                    node = node[part.replace("~1", "/").replace("~0", "~")]
            except LookupError, TypeError:
                break
        elif len(alternatives) == 1 and "type" not in node:
            [node] = alternatives
        else:
            return node, root
    return {}, root


def _get_type_name(node: dict[str, Any]) -> str | None:
    declared = node.get("type", "object" if "properties" in node else [])
    names = {declared} if isinstance(declared, str) else set(declared) - {"null"}
    return names.pop() if len(names) == 1 else None


def _iter_declared_types(schema: Schema, node: Any, root: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the entries of `types=` that `node` implies, so that an optional field is a column from the start."""
    node, root = _resolve_node(schema, node, root)
    type_name = _get_type_name(node)
    if type_name == "object" and len(path) < _MAX_DECLARED_DEPTH:
        for name, child in node.get("properties", {}).items():
            yield from () if "." in name else _iter_declared_types(schema, child, root, (*path, name))
    elif type_name == "array" and len(path) == 1:
        if item_dtype := _DTYPE_BY_TYPE.get(_get_type_name(_resolve_node(schema, node.get("items"), root)[0]) or ""):
            yield path[0], pl.List(item_dtype)
    elif type_name in _DTYPE_BY_TYPE and path:
        temporal_dtype = _DTYPE_BY_FORMAT.get(node.get("format", "")) if len(path) == 1 else None
        yield ".".join(path), (type_name == "string" and temporal_dtype) or _DTYPE_BY_TYPE[type_name]


def _is_scalar(schema: Schema) -> bool:
    root = json.loads(schema.text)
    return _get_type_name(_resolve_node(schema, root, root)[0]) not in ("object", None)


class _JsonSchemaDeserializer(SchemaDeserializer):
    def __init__(self, format: SchemaFormat, context: FormatContext) -> None:
        super().__init__(format, context)
        self._json_deserializer: JsonDeserializer | None = None
        self._pending_setups: list[tuple[ReadContext, Any]] = []  # Applied once the reader's schema is known.

    def setup(self, context: ReadContext, saved: Any) -> None:
        super().setup(context, saved)
        self._pending_setups.append((context, (saved or {}).get("json")))
        if self.reader_schema:
            self._prepare_json_deserializer(self.reader_schema)

    def snapshot_state(self) -> Any:
        json_state = self._json_deserializer and self._json_deserializer.snapshot_state()
        return (super().snapshot_state() or {}) | {"json": json_state}

    def _prepare_json_deserializer(self, reader: Schema) -> JsonDeserializer:
        if self._json_deserializer is None:
            self.is_scalar, root = _is_scalar(reader), json.loads(reader.text)
            types = dict(_iter_declared_types(reader, root, root, ("value",) if self.is_scalar else ()))
            types = {path: dtype for path, dtype in types.items() if path.partition(".")[0] not in self._context.types}
            self._json_deserializer = JsonDeserializer(types | dict(self._context.types))
        while self._pending_setups:
            self._json_deserializer.setup(*self._pending_setups.pop())
        return self._json_deserializer

    def decode_payloads(
        self, writer: Schema, reader: Schema, payloads: Payloads, columns: Sequence[str] | None
    ) -> DecodeResult:
        deserializer, errors = self._prepare_json_deserializer(reader), _find_violations(writer, payloads.to_list())
        values = drop_indices(payloads.to_list(), errors)
        result = deserializer.decode_values([b'{"value":%b}' % value for value in values] if self.is_scalar else values)
        return result._replace(errors=compose_errors(errors, result.errors, len(payloads)))


class _JsonSchemaSerializer(Serializer):
    def __init__(self, format: SchemaFormat, context: FormatContext) -> None:
        self._format, self._subject = format, format.list_subjects(context)[0]

    @cached_property
    def _prefix_and_schema(self) -> tuple[bytes, Schema]:
        if (schema := self._format.schema) and not self._format.uses_registry:
            return b"", schema
        client = self._format.create_client()
        if schema:
            return encode_prefix(client.register_schema(self._subject, schema.text, [])["id"]), schema
        if latest := self._format.fetch_latest(client, self._subject):
            return encode_prefix(latest[0]), latest[1]
        raise DataError(f"The registry has no subject {self._subject!r}. Pass tg.JsonSchema a schema= to register.")

    def encode_records(self, records: Records) -> list[bytes]:
        prefix, schema = self._prefix_and_schema
        values = JsonFormat().encode_records(records)
        if _is_scalar(schema):
            values = [_unwrap_single_field(value) for value in values]
        for index in _find_violations(schema, values):  # A column has null where a message lacked an optional field.
            values[index] = msgspec.json.encode(_drop_nulls(json.loads(values[index], parse_float=msgspec.Raw)))
            for reason in _find_violations(schema, [values[index]]).values():
                raise ConversionError(f"{reason} Fix the record in an earlier step, or change the schema.")
        return [prefix + value for value in values]


def _unwrap_single_field(value: bytes) -> bytes:
    fields = msgspec.json.decode(value, type=dict[str, msgspec.Raw]) if value.startswith(b"{") else {}
    return bytes(*fields.values()) if len(fields) == 1 else value


def _drop_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _drop_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_drop_nulls, value)) if isinstance(value, list) else value
