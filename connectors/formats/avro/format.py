"""Avro as the format of messages."""

from collections.abc import Sequence
from functools import lru_cache

import polars as pl

from tidegate.connectors.formats.avro.decoder import AvroDecoder, has_columns
from tidegate.connectors.formats.avro.encoder import encode_datums
from tidegate.connectors.formats.avro.inference import infer_scalar_schema, infer_schema, is_inferred, widen_decimals
from tidegate.connectors.formats.avro.schema import AvroSchemaError, AvroType, parse_schema
from tidegate.connectors.formats.messages import DecodeResult, Deserializer, FormatContext, Serializer
from tidegate.connectors.formats.payloads import Payloads
from tidegate.connectors.formats.registry.base import SchemaDeserializer, SchemaFormat, SchemaLike, load_schema_text
from tidegate.connectors.formats.registry.client import IncompatibleSchemaError, RegistryLike, Schema
from tidegate.connectors.formats.registry.wire_format import encode_prefix
from tidegate.connectors.formats.varints import decode_varint
from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Records, to_frame


class Avro(SchemaFormat):
    """Avro messages, in Confluent's wire format if there is a `registry`, and otherwise plain datums of `schema`.

    `schema` is JSON text, a dict, or the path of an .avsc file. Without it, a source reads as the latest version of
    `subject`, and a sink writes that version or, if there is none, derives a schema from the records.
    """

    schema_type = "AVRO"

    def __init__(
        self, schema: SchemaLike | None = None, registry: RegistryLike | None = None, *, subject: str | None = None
    ) -> None:
        super().__init__(None if schema is None else Schema("AVRO", load_avro_schema(schema)), registry, subject)

    def create_deserializer(self, context: FormatContext) -> Deserializer:
        if context.types:
            raise PlanError("types= does not apply to tg.Avro, whose schema has the types. Pass it a schema=.")
        return AvroDeserializer(self, context)

    def create_serializer(self, context: FormatContext) -> Serializer:
        return _AvroSerializer(self, context)


def load_avro_schema(schema: SchemaLike) -> str:
    """Return the text of a user's schema, or raise `PlanError` if it is invalid."""
    try:
        parse_schema(text := load_schema_text(schema))
    except AvroSchemaError as error:
        raise PlanError(str(error)) from None
    return text


@lru_cache(256)
def parse_registered_schema(schema: Schema) -> AvroType:
    return parse_schema(schema.text, [text for _, text in schema.references])


class AvroDeserializer(SchemaDeserializer):
    def __init__(self, format: SchemaFormat, context: FormatContext) -> None:
        super().__init__(format, context)
        self._decoders: dict[Schema, AvroDecoder] = {}

    def decode_payloads(
        self, writer: Schema, reader: Schema, payloads: Payloads, columns: Sequence[str] | None
    ) -> DecodeResult:
        reader_type = parse_registered_schema(reader)
        self.is_scalar = not has_columns(reader_type)
        if writer not in self._decoders:
            try:
                self._decoders[writer] = AvroDecoder(parse_registered_schema(writer), reader_type)
            except AvroSchemaError as error:
                empty = self.decode_payloads(reader, reader, payloads.take_rows(slice(0)), columns)
                return empty._replace(errors=dict.fromkeys(range(len(payloads)), str(error)))
        if self._format.uses_registry and parse_registered_schema(writer).kind == "bytes":
            payloads = _add_lengths(payloads)
        return self._decoders[writer].decode_payloads(payloads, columns)


def _add_lengths(payloads: Payloads) -> Payloads:
    """Confluent's wire format omits the length if the whole schema is bytes."""
    return encode_datums(payloads.to_series().to_frame(), AvroType("bytes"))


class _AvroSerializer(Serializer):
    def __init__(self, format: Avro, context: FormatContext) -> None:
        self._format, self._is_key = format, context.is_key
        self._subject = format.list_subjects(context)[0]
        self._schema = parse_registered_schema(format.schema) if format.schema else None
        self._prefix = b""
        self._client = format.create_client() if format.uses_registry else None
        self._registered_text = ""

    def encode_records(self, records: Records) -> list[bytes]:
        if self._client and not self._prefix:
            self._load_schema()
        if not self._format.schema and (self._schema is None or is_inferred(self._schema)):
            self._evolve_schema(widen_decimals(to_frame(records)) if isinstance(records, list) else records)
        assert self._schema
        if self._prefix and self._schema.kind == "bytes":
            plain = encode_datums(records, self._schema).to_list()
            return [self._prefix + datum[decode_varint(datum, 0)[1] :] for datum in plain]
        return encode_datums(records, self._schema, self._prefix).to_list()

    def _load_schema(self) -> None:
        assert self._client
        if self._format.schema:
            self._register_schema(self._format.schema.text)
        elif latest := self._format.fetch_latest(self._client, self._subject):
            self._prefix, self._schema = encode_prefix(latest[0]), parse_registered_schema(latest[1])

    def _register_schema(self, text: str) -> None:
        assert self._client
        self._prefix = encode_prefix(self._client.register_schema(self._subject, text, [])["id"])
        self._schema, self._registered_text = parse_schema(text), text

    def _evolve_schema(self, frame: pl.DataFrame, can_retry: bool = True) -> None:
        """Register a wider version of the inferred schema if `frame` needs one."""
        if self._schema is None and self._is_key and frame.columns == ["value"]:
            self._register_schema(infer_scalar_schema(frame["value"]))
        elif infer_schema(frame, self._schema, is_registered=True) != self._registered_text:
            self._load_schema()  # Other writers widen the schema too, possibly at the same time.
            try:
                if self._schema is None or is_inferred(self._schema):
                    self._register_schema(infer_schema(frame, self._schema, is_registered=True))
            except IncompatibleSchemaError:
                if not can_retry:
                    raise
                self._evolve_schema(frame, can_retry=False)
