"""Calls message formats directly, with no broker."""

from io import BytesIO

import fastavro

import tidegate as tg
from tidegate.connectors.formats.messages import FormatContext


def define_record(name="Order", /, **fields):
    """Return an Avro record schema. A field is a type, or a tuple of a type and further attributes."""
    specs = {field: spec if isinstance(spec, tuple) else (spec, {}) for field, spec in fields.items()}
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t, **a} for n, (t, a) in specs.items()]}


def write_datum(schema, value):
    fastavro.schemaless_writer(buffer := BytesIO(), schema, value)
    return buffer.getvalue()


def create_deserializer(message_format, topic="orders", **options):
    return message_format.create_deserializer(FormatContext([topic], **options))


def decode_rows(deserializer, values):
    """Return the rows as dicts, and the errors by index."""
    records, errors, _ = deserializer.decode_values(values)
    return [dict(row) for row in tg.to_rows(records)], errors


def encode_records(message_format, records, topic="orders", **options):
    return message_format.create_serializer(FormatContext([topic], **options)).encode_records(records)
