"""What the Avro, Protobuf and JSON Schema formats share: subjects, the reader's schema, and decoding by schema id."""

import json
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tidegate.connectors.formats.messages import DecodeResult, Deserializer, FormatContext, MessageFormat
from tidegate.connectors.formats.payloads import Offsets, Payloads
from tidegate.connectors.formats.registry.client import RegistryClient, RegistryLike, Schema, SchemaRegistry
from tidegate.connectors.formats.registry.wire_format import group_by_schema
from tidegate.runtime.errors import DataError, PlanError
from tidegate.runtime.source import ReadContext
from tidegate.runtime.values.casts import concat_frames
from tidegate.state.storage import Storage

type SchemaLike = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]

_CLASS_NAMES = {"AVRO": "tg.Avro", "PROTOBUF": "tg.Protobuf", "JSON": "tg.JsonSchema"}


def load_schema_text(schema: SchemaLike) -> str:
    """Return the JSON text of a schema that is given as text, as a dict or list, or as the path of a file."""
    if isinstance(schema, str) and schema.isidentifier():
        return json.dumps(schema)
    if isinstance(schema, str) and schema.lstrip().startswith(("{", "[", '"')):
        return schema
    try:
        is_path = isinstance(schema, str | os.PathLike)
        return Path(schema).expanduser().read_text("utf-8-sig") if is_path else json.dumps(schema)  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError) as error:
        raise PlanError(f"schema must be JSON text, a dict, or the path of a UTF-8 file: {error}.") from None


class SchemaFormat(MessageFormat):
    schema_type: str

    def __init__(self, schema: Schema | None, registry: RegistryLike | None, subject: str | None) -> None:
        if registry is None and (schema is None or subject):
            raise PlanError(f"{_CLASS_NAMES[self.schema_type]} needs registry=, or a schema and no subject=.")
        self.schema, self._subject, self.uses_registry = schema, subject, registry is not None
        self.registry = (
            registry if registry is None or isinstance(registry, SchemaRegistry) else SchemaRegistry(registry)
        )

    def create_client(self) -> RegistryClient:
        assert self.registry
        return RegistryClient(self.registry, self.schema_type)

    def list_subjects(self, context: FormatContext) -> list[str]:
        return [self._subject] if self._subject else [f"{topic}-{context.part_name}" for topic in context.topics]

    def describe_mismatch(self, schema: Schema, origin: str) -> str | None:
        """Return an error message if `schema`, which is that of `origin`, belongs to another format."""
        if schema.type == self.schema_type:
            return None
        return f"The schema of {origin} has the type {schema.type}. Use {_CLASS_NAMES.get(schema.type)} as the format."

    def fetch_latest(self, client: RegistryClient, subject: str) -> tuple[int, Schema] | None:
        latest = client.fetch_latest(subject)
        if mismatch := latest and self.describe_mismatch(latest[1], f"the subject {subject!r}"):
            raise DataError(mismatch)
        return latest


class SchemaDeserializer(Deserializer):
    """Every message is converted to one reader's schema, which stays the same on all workers and after restarts."""

    def __init__(self, format: SchemaFormat, context: FormatContext) -> None:
        self._format, self._context, self.reader_schema = format, context, format.schema
        self._storage: Storage | None = None

    @abstractmethod
    def decode_payloads(
        self, writer: Schema, reader: Schema, payloads: Payloads, columns: Sequence[str] | None
    ) -> DecodeResult:
        """Decode payloads that have no schema id, and were all written with `writer`."""

    @cached_property
    def _client(self) -> RegistryClient:
        return self._format.create_client()

    def setup(self, context: ReadContext, saved: Any) -> None:
        self._storage = context.storage
        schema = (saved or {}).get("reader_schema")
        if self.reader_schema is None and schema and schema[0] == self._format.schema_type:
            self.reader_schema = self._pin_reader_schema(msgspec.convert(schema, Schema))

    def snapshot_state(self) -> Any:
        """A schema that the job specifies is not saved, so that an edit of it takes effect."""
        return {"reader_schema": tuple(self.reader_schema)} if self.reader_schema and not self._format.schema else None

    def decode_values(self, values: list[bytes], columns: Sequence[str] | None = None) -> DecodeResult:
        messages = Payloads.from_values(values)
        if self._format.schema and not self._format.uses_registry:
            return self.decode_payloads(self._format.schema, self._format.schema, messages, columns)
        groups, errors = group_by_schema(messages)
        results: list[tuple[Offsets, DecodeResult]] = []
        for schema_id, indices, payloads in groups:
            if (writer := self._client.get_schema(schema_id)) is None:
                reason = f"The schema registry at {self._client.url} has no schema with the id {schema_id}."
                errors |= dict.fromkeys(indices.tolist(), f"{reason} Check that the producer uses the same registry.")
            elif mismatch := self._format.describe_mismatch(writer, f"the message (id {schema_id})"):
                errors |= dict.fromkeys(indices.tolist(), mismatch)
            else:
                result = self.decode_payloads(writer, self._resolve_reader_schema(writer) or writer, payloads, columns)
                errors |= {int(indices[index]): reason for index, reason in result.errors.items()}
                results.append((np.delete(indices, list(result.errors)) if result.errors else indices, result))
        if not results:
            reader = self._resolve_reader_schema(None)
            empty = (
                self.decode_payloads(reader, reader, Payloads.from_values([]), None)[0] if reader else pl.DataFrame()
            )
            return DecodeResult(empty, errors)
        return _merge_results(results, errors)

    def _resolve_reader_schema(self, first_writer: Schema | None) -> Schema | None:
        """Use the subject's latest schema or, if the subject does not exist, that of the first message."""
        if self.reader_schema is None:
            versions = (self._format.fetch_latest(self._client, s) for s in self._format.list_subjects(self._context))
            if proposal := next((version[1] for version in versions if version), first_writer):
                self.reader_schema = self._pin_reader_schema(proposal)
        return self.reader_schema

    def _pin_reader_schema(self, proposal: Schema) -> Schema:
        """Return the first proposal of any worker in this run. The latest version may change between their starts."""
        if self._storage is None:
            return proposal
        name = f"{self._context.part_name}-schema-{proposal.type.lower()}.json"
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._storage.read_bytes(name), type=Schema)
        self._storage.put_if_absent(name, msgspec.json.encode(proposal))
        return self._pin_reader_schema(proposal)


def _merge_results(results: list[tuple[Offsets, DecodeResult]], errors: dict[int, str]) -> DecodeResult:
    """Restore the order of the messages. Each result is paired with the message index of each of its rows."""
    if len(results) == 1:
        return results[0][1]._replace(errors=errors)
    order = np.argsort(np.concatenate([indices for indices, _ in results]), kind="stable")
    parts: list[Any] = [result for _, result in results]

    def read_all_columns() -> pl.DataFrame:
        return concat_frames([part.read_all_columns() if part.read_all_columns else part.records for part in parts])[
            order
        ]

    is_pruned = any(part.read_all_columns for part in parts)
    frame = concat_frames([part.records for part in parts])[order]
    return DecodeResult(frame, errors, read_all_columns if is_pruned else None)
