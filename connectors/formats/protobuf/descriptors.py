"""Converts between Protobuf descriptors and the registry's schemas, and locates a message type in its file."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from tidegate.connectors.formats.protobuf.proto_text import compile_text, list_imports
from tidegate.connectors.formats.registry.client import RegistryClient, Schema, is_base64
from tidegate.connectors.formats.varints import decode_varint, encode_varint
from tidegate.runtime.errors import DataError

# A registry knows these files, so schemas import them without a reference. Each maps to its Python package's parent.
_BUILT_IN_DIRECTORIES = {"google/protobuf/": "", "google/type/": "", "confluent/": "confluent_kafka.schema_registry."}


def describe_file(file: Any) -> Schema:
    """Return a `FileDescriptor` and its imports as plain data, which is valid without the generated modules."""
    references: dict[str, str] = {}
    for dependency in file.dependencies:
        schema = describe_file(dependency)
        references |= dict(schema.references) | {dependency.name: schema.text}
    return Schema("PROTOBUF", base64.b64encode(file.serialized_pb).decode(), tuple(references.items()))


def register_file(client: RegistryClient, subject: str, file: Any) -> dict[str, Any]:
    """As Confluent's serializers do, register each import under its file name."""
    names = {item.name: item for item in file.dependencies if not item.name.startswith(tuple(_BUILT_IN_DIRECTORIES))}
    references = [
        {"name": name, "subject": name, "version": register_file(client, name, dependency)["version"]}
        for name, dependency in names.items()
    ]
    return client.register_schema(subject, describe_file(file).text, references)


@lru_cache(256)
def load_file(schema: Schema) -> Any:
    """Return the `FileDescriptor` of `schema`, in a pool of its own, because versions define the same names."""
    pool, protos = DescriptorPool(), dict[str, Any]()
    try:
        _parse_file("", schema.text, dict(schema.references), protos)
        return [pool.AddSerializedFile(proto.SerializeToString()) for proto in protos.values()][-1]
    except (ValueError, TypeError, DecodeError, RecursionError) as error:
        raise DataError(f"The registry's Protobuf schema is not valid: {error}") from None


def _parse_file(name: str, text: str, references: dict[str, str], protos: dict[str, Any]) -> None:
    """Add the `FileDescriptorProto` of `text` to `protos`, after those of its imports."""
    proto = FileDescriptorProto.FromString(base64.b64decode(text)) if is_base64(text) else None
    for dependency in list_imports(text) if proto is None else proto.dependency:
        if dependency not in protos:
            _parse_file(dependency, references.get(dependency) or _find_built_in_file(dependency), references, protos)
    protos[name] = proto = compile_text(text, protos.values()) if proto is None else proto
    proto.name = name or proto.name or "schema.proto"


def _find_built_in_file(name: str) -> str:
    for directory, parent in _BUILT_IN_DIRECTORIES.items():
        with suppress(ImportError):
            if name.startswith(directory):
                module = name.removesuffix(".proto").replace("/", ".")
                return describe_file(import_module(f"{parent}{module}_pb2").DESCRIPTOR).text
    raise DataError(
        f"The Protobuf schema imports {name}, but has no reference to it. Pass message= the generated class."
    )


def _iter_message_types(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yield the index path and the name of each of the `DescriptorProto`s `types`, and of those nested in them."""
    for index, message_type in enumerate(types):
        yield (*path, index), message_type.name
        for nested_path, name in _iter_message_types(message_type.nested_type, (*path, index)):
            yield nested_path, f"{message_type.name}.{name}"


@lru_cache(256)
def list_message_types(schema: Schema) -> dict[tuple[int, ...], Any]:
    """Return the `Descriptor` of each message type in the file of `schema`, by index path."""
    file = load_file(schema)
    types = _iter_message_types(FileDescriptorProto.FromString(file.serialized_pb).message_type)
    return {path: file.pool.FindMessageTypeByName(f"{file.package}.{name}".lstrip(".")) for path, name in types}


def find_message_type(schema: Schema, name: str | None) -> tuple[tuple[int, ...], Any]:
    """Return the index path and `Descriptor` of the type `name`, which by default is the first one."""
    types = list_message_types(schema)
    for path, descriptor in types.items():
        if name in (None, descriptor.full_name, descriptor.name):
            return path, descriptor
    names = ", ".join(descriptor.full_name for descriptor in types.values())
    raise DataError(f"The Protobuf schema has no message type {name!r}. Its types are: {names}.")


def encode_indexes(path: tuple[int, ...]) -> bytes:
    return b"\0" if path == (0,) else b"".join(map(encode_varint, (len(path), *path)))


def decode_indexes(payload: bytes) -> tuple[tuple[int, ...], int]:
    """Return the index path at the start of `payload` and its size. An invalid one is returned as empty."""
    try:
        count, offset = decode_varint(payload, 0)
        path = []
        for _ in range(count):
            index, offset = decode_varint(payload, offset)
            path.append(index)
    except IndexError, ValueError:
        return (), 0
    return (tuple(path) if count else (0,)), offset
