"""Converts JSON messages to frames with `JsonParser`, so the type rules are the same as for files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from tidegate.connectors.formats.base import NOT_UTF8_MESSAGE, count_byte
from tidegate.connectors.formats.json_parser import JsonParser
from tidegate.connectors.formats.json_schema import JsonSchema, get_declared_type_name
from tidegate.connectors.formats.messages import DecodeResult, Deserializer, FormatContext, MessageFormat, Serializer
from tidegate.runtime.json_values import encode_json_objects
from tidegate.runtime.rows import Records
from tidegate.runtime.source import ReadContext

_ERROR_TEXT_REPLACEMENTS = {
    NOT_UTF8_MESSAGE: "The message is not JSON in UTF-8. For other messages, set format=.",
    "The line": "The message",
    "the lines": "the messages",
    "TextSource": 'format="text"',
}


class JsonFormat(MessageFormat, Serializer):
    def create_deserializer(self, context: FormatContext) -> Deserializer:
        return JsonDeserializer(context.types, context.adds_absent_column)

    def create_serializer(self, context: FormatContext) -> Serializer:
        return self

    def encode_records(self, records: Records) -> list[bytes]:
        return encode_json_objects(records)


class _MessageParser(JsonParser):
    required_columns: Sequence[str] | None = None

    def _get_required_fields(self) -> set[str] | None:
        """A pruned read discovers no fields, so prune only once every required one is known and has no subfields."""
        names = set(self.required_columns or ())
        if names and all(isinstance(self.json_schema.get(name), str) for name in names):
            return names
        return None


class JsonDeserializer(Deserializer):
    """The schema inferred from one split also applies to the others."""

    def __init__(self, types: Mapping[str, pl.DataType], adds_absent_column: bool = False) -> None:
        self._parser = _MessageParser({}, (), types, (), ReadContext(Path()), adds_absent_column)
        for path, dtype in types.items():  # A declared field exists before any message contains its parent.
            schema: JsonSchema = get_declared_type_name(dtype)
            for name in reversed(path.split(".")):
                schema = {name: schema}
            self._parser.json_schema = _merge_schemas(self._parser.json_schema, schema)

    def snapshot_state(self) -> Any:
        return self._parser.snapshot_state()

    def setup(self, context: ReadContext, saved: Any) -> None:
        if saved and saved["stated"] == self.snapshot_state()["stated"]:  # Changing `types` resets the schema.
            self._parser.json_schema = _merge_schemas(self._parser.json_schema, saved["shape"])

    def decode_values(self, values: list[bytes], columns: Sequence[str] | None = None) -> DecodeResult:
        block = b"\n".join([*values, b""])
        if count_byte(block, b"\n") > len(values) or not all(map(bytes.strip, values)):
            # In JSON, tab and newline are equivalent. The parser skips blank lines, so make an empty value invalid.
            block = b"".join((value.replace(b"\n", b"\t").strip() or b"?") + b"\n" for value in values)
        self._parser.required_columns = columns
        parsed = self._parser.parse_block(block, is_final=False)
        errors = {error.line_index: _adapt_error_message(error.reason) for error in parsed.errors}
        return DecodeResult(parsed.records, errors, parsed.read_all_columns)


def _adapt_error_message(reason: str) -> str:
    for file_text, message_text in _ERROR_TEXT_REPLACEMENTS.items():
        reason = reason.replace(file_text, message_text)
    return reason


def _merge_schemas(left: JsonSchema, right: JsonSchema) -> Any:
    """Return a schema with the fields of both `left` and `right`.

    >>> _merge_schemas({"a": "int", "b": [{"c": None}]}, {"a": "float", "b": [{"c": "str", "d": "bool"}]})
    {'a': 'float', 'b': [{'c': 'str', 'd': 'bool'}]}
    """
    if isinstance(left, dict) and isinstance(right, dict):
        return {name: _merge_schemas(left.get(name), right.get(name)) for name in left | right}
    if isinstance(left, list) and isinstance(right, list):
        return [_merge_schemas(left[0], right[0])]
    return right if right is not None and left in (None, "int") else left
