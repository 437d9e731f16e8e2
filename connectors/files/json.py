"""JSON files."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from tidegate.connectors.files.paths import Paths
from tidegate.connectors.files.sink import FileSink
from tidegate.connectors.files.source import LinesSource
from tidegate.connectors.formats.base import Parser, ParseResult
from tidegate.connectors.formats.encoders import Encoder, JsonEncoder
from tidegate.connectors.formats.json_parser import JsonParser
from tidegate.connectors.formats.json_schema import JsonSchema, get_field_schema, to_polars_dtype
from tidegate.connectors.formats.type_inference import normalize_null_values
from tidegate.runtime.absent_fields import SparseSource
from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Row
from tidegate.runtime.source import ReadContext
from tidegate.runtime.values.declared import DeclaredTypes

_MAX_SAMPLED_FILES = 8
_MAX_SAMPLED_LINES = 1000
_NULL_FIELD_SCAN_BYTES = 16 << 20  # Scan budget for the first value of a field that is null in the samples.
_MISSING_FIELD_SCAN_BYTES = 1 << 30  # Scan budget for a field that the job references and the samples lack.


class JsonSource(LinesSource[Row], SparseSource):
    """Reads JSON Lines, or arrays of objects. `path` is a file, a glob, a directory, a list of those, or "-".

    Each field is a column. A nested field is named by its path, such as "user.id", in `types` too.
    """

    tabular = True
    _splits_json = True
    _adds_absent_column = False

    def __init__(
        self,
        path: Paths,
        *,
        watch: bool = False,
        types: Mapping[str, Any] | None = None,
        nulls: str | Iterable[str] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(path, watch=watch, encoding=encoding)
        if not isinstance(types, Mapping | None):
            raise PlanError(f'types must be a dict such as {{"user.id": str}}, not {types!r}.')
        self._types = DeclaredTypes(types)
        self._declared_types, self._nulls = self._types.by_name, normalize_null_values(nulls) or []
        for name, dtype in self._declared_types.items():
            if "." in name and dtype not in (pl.Int64, pl.Float64, pl.Boolean, pl.String):
                raise PlanError(f"The type of the nested field {name!r} must be int, float, str or bool.")
        self._json_schema: dict[str, JsonSchema] = {}

    def copy_with_absent_column(self) -> JsonSource:
        source = copy.copy(self)
        source._adds_absent_column = True
        return source

    def create_parser(self, name: str, saved: Any, context: ReadContext) -> Parser:
        parser = JsonParser(
            self._json_schema,
            list(self._columns or ()),
            self._declared_types,
            self._nulls,
            context,
            self._adds_absent_column,
        )
        if saved:
            parser.adopt_field_names(saved["shape"])
            if saved["stated"] == repr(self._declared_types):  # Changing `types` resets the schema, to fix a bad line.
                parser.json_schema = parser.json_schema | saved["shape"]
        return parser

    def resolve_column(self, name: str) -> bool:
        """Also scan beyond the samples, because the field may first appear later in the files."""
        if super().resolve_column(name):
            return True
        if self._columns is None or get_field_schema(self._json_schema, name) is not None:
            return False
        self._scan_field_schemas([name], _MISSING_FIELD_SCAN_BYTES)
        if get_field_schema(self._json_schema, name) is None:
            return False
        column = name if name in self._json_schema else name.partition(".")[0]
        self._columns[column] = to_polars_dtype(self._json_schema[column])
        return True

    def _infer_columns(self) -> dict[str, pl.DataType] | None:
        has_records = False
        for file in self._files[:_MAX_SAMPLED_FILES]:
            parser = self._create_sampling_parser()
            chunk = self._open_sample_reader(file, parser).read(_MAX_SAMPLED_LINES)
            if chunk and len(chunk.rejected) > len(chunk.records):  # A field's first value had an atypical type.
                parser = self._create_sampling_parser()
                parser.parse_block("".join(f"{text}\n" for _, _, text in chunk.rejected).encode(), is_final=True)
                chunk = self._open_sample_reader(file, parser).read(_MAX_SAMPLED_LINES)
            parser.adopt_field_names(self._json_schema)
            self._json_schema, has_records = parser.json_schema, has_records or bool(chunk and len(chunk.records))
        self._scan_field_schemas(
            [name for name, json_schema in self._json_schema.items() if json_schema is None], _NULL_FIELD_SCAN_BYTES
        )
        return (
            {name: self._declared_types.get(name) or to_polars_dtype(s) for name, s in self._json_schema.items()}
            if has_records
            else None
        )

    def _scan_field_schemas(self, names: list[str], remaining_bytes: int) -> None:
        """Infer the schemas of the fields `names` from the first lines in which they are not null."""
        for file in self._files:
            if remaining_bytes <= 0 or all(get_field_schema(self._json_schema, name) is not None for name in names):
                break
            scanner = _FieldScanner(self._create_sampling_parser(), names)
            reader = self._open_sample_reader(file, scanner)
            while (
                scanner.list_missing_fields() and reader.position()["offset"] < remaining_bytes and reader.read(1 << 16)
            ):
                pass
            remaining_bytes -= reader.position()["offset"]
            columns = {*names, *(name.partition(".")[0] for name in names)}
            self._json_schema = self._json_schema | {
                name: s for name, s in scanner.parser.json_schema.items() if name in columns
            }

    def _create_sampling_parser(self) -> JsonParser:
        return JsonParser(self._json_schema, (), self._declared_types, self._nulls, ReadContext(Path()))


class _FieldScanner(Parser):
    """Parses only the first line of a block in which a missing field appears to be non-null."""

    def __init__(self, parser: JsonParser, names: list[str]) -> None:
        self.parser, self._names = parser, names

    def list_missing_fields(self) -> list[str]:
        return [name for name in self._names if get_field_schema(self.parser.json_schema, name) is None]

    def parse_block(self, block: bytes, is_final: bool) -> ParseResult:
        for name in self.list_missing_fields():
            keys = name, name.rpartition(".")[2]
            for encoded_key in {
                json.dumps(key, ensure_ascii=ascii_only).encode() for key in keys for ascii_only in (True, False)
            }:
                if match := re.search(re.escape(encoded_key) + rb"\s*+:\s*+(?!null)", block):
                    start = block.rfind(b"\n", 0, match.start()) + 1
                    self.parser.parse_block(block[start : block.index(b"\n", match.start()) + 1], is_final)
        return ParseResult(len(block), [], int)


class JsonSink(FileSink):
    """Writes a directory of JSON Lines files."""

    suffix = ".jsonl"

    def create_encoder(self) -> Encoder:
        return JsonEncoder()
