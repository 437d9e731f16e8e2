"""Parses JSON Lines blocks into frames. A block that fails the typed decoder is parsed line by line."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from typing import Any

import msgspec
import polars as pl

from tidegate.connectors.formats.base import (
    NOT_UTF8_MESSAGE,
    ParseError,
    Parser,
    ParseResult,
    count_byte,
    format_raw_line,
)
from tidegate.connectors.formats.json_schema import (
    MAX_DEPTH,
    JsonSchema,
    SchemaMismatchError,
    build_struct_type,
    coerce_value,
    get_declared_type_name,
    records_to_series,
    structs_to_frame,
    supports_direct_conversion,
    to_polars_dtype,
)
from tidegate.connectors.formats.text_conversion import convert_declared_values, describe_mismatches, select_values
from tidegate.runtime.absent_fields import ABSENT_COLUMN
from tidegate.runtime.column_names import normalize_column_name, resolve_column_names
from tidegate.runtime.source import ReadContext
from tidegate.runtime.values.nested import get_struct_fields

_MAX_SAMPLED_LINES = 1000
_DECODE_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


class JsonParser(Parser):
    """`json_schema` uses the field names of the files, and `known_columns` the name variants of the job."""

    def __init__(
        self,
        json_schema: dict[str, JsonSchema],
        known_columns: Sequence[str],
        declared_types: Mapping[str, pl.DataType],
        nulls: Sequence[str],
        context: ReadContext,
        adds_absent_column: bool = False,
    ) -> None:
        self._adds_absent_column = adds_absent_column
        self._known_columns, self._nulls, self._context = known_columns, nulls, context
        self._declared_types, self._declared_types_key = declared_types, repr(declared_types)
        self.json_schema = json_schema | {
            name: get_declared_type_name(dtype) for name, dtype in declared_types.items() if "." not in name
        }
        self._decoder_cache_key: tuple[Any, ...] = ()
        self._decoder: msgspec.json.Decoder[Any]

    def read_header(self, head: bytes, is_complete: bool) -> int | None:
        if not (is_complete or head.strip()):
            return None
        if self.json_schema and not all(f'"{name}"'.encode() in head for name in self.json_schema):
            names: dict[str, Any] = {}
            for line in head.split(b"\n")[:_MAX_SAMPLED_LINES]:
                with suppress(*_DECODE_ERRORS):
                    names |= msgspec.json.decode(line, type=dict[str, msgspec.Raw])
            self.adopt_field_names(names)
        return 0

    def adopt_field_names(self, names: Collection[str]) -> None:
        """Rename each field of the schema to the one of `names` that is a variant of it, such as "Price" to "price"."""
        renames = dict(zip(self.json_schema, resolve_column_names(list(self.json_schema), names)))
        self.json_schema = {renames[name]: schema for name, schema in self.json_schema.items()}
        paths = ((*path.partition("."), dtype) for path, dtype in self._declared_types.items())
        self._declared_types = {renames.get(name, name) + dot + rest: dtype for name, dot, rest, dtype in paths}

    def is_complete_line(self, line: bytes) -> bool:
        try:
            return isinstance(msgspec.json.decode(line), dict)
        except _DECODE_ERRORS:
            return False

    def snapshot_state(self) -> Any:
        return {"shape": self.json_schema, "stated": self._declared_types_key}

    def parse_block(self, block: bytes, is_final: bool) -> ParseResult:
        required_fields = self._get_required_fields()
        frame, lines, errors = self._read_rows(block, required_fields)
        if self._adds_absent_column and any(column.has_nulls() for column in frame):
            frame = frame.with_columns(_list_absent_fields(frame, block, lines))
        read_all_columns = None if required_fields is None else partial(self._read_all_columns, block, lines, frame)
        return ParseResult(len(block), frame, lines.__getitem__, errors, read_all_columns)

    def _read_all_columns(self, block: bytes, lines: Sequence[int], frame: pl.DataFrame) -> pl.DataFrame:
        """Parse the same lines without column pruning. A field with a type mismatch becomes a string column."""
        parser_copy, texts = copy.copy(self), block.split(b"\n")
        valid_block = b"".join(texts[line] + b"\n" for line in lines)
        unpruned, _, errors = parser_copy._read_rows(valid_block, None)
        if errors:
            mismatched_fields = {name for error in errors for name in parser_copy._find_mismatched_fields(error.text)}
            parser_copy._declared_types = {**self._declared_types, **dict.fromkeys(mismatched_fields, pl.String())}
            parser_copy.json_schema = parser_copy.json_schema | dict.fromkeys(mismatched_fields, "text")
            unpruned, _, errors = parser_copy._read_rows(valid_block, None)
        return frame if errors else unpruned.with_columns(frame)

    def _find_mismatched_fields(self, line: str) -> Iterator[str]:
        with suppress(ValueError, RecursionError):
            for name, value in json.loads(line).items():
                try:
                    coerce_value({name: value}, self.json_schema, "", self._declared_types)
                    if name in self._declared_types:
                        yield name
                except SchemaMismatchError:
                    yield name

    def _get_required_fields(self) -> set[str] | None:
        """Return the fields to parse, or None for all. Without `known_columns`, any line may add a required field."""
        if self._context.columns is None or not self._known_columns:
            return None
        keys = set(map(normalize_column_name, self._context.columns))
        return {name for name in self.json_schema if normalize_column_name(name) in keys} or None

    def _select_fields(self, required_fields: set[str] | None) -> dict[str, JsonSchema]:
        return (
            self.json_schema
            if required_fields is None
            else {name: s for name, s in self.json_schema.items() if name in required_fields}
        )

    def _read_rows(
        self, block: bytes, required_fields: set[str] | None
    ) -> tuple[pl.DataFrame, Sequence[int], list[ParseError]]:
        frame = self._read_vectorized(block, required_fields)
        lines: Sequence[int] = range(0 if frame is None else len(frame))
        errors: list[ParseError] = []
        if frame is None:
            records, errors = self._coerce_lines(block, required_fields)
            fields, lines = self._select_fields(required_fields), list(records)
            columns = get_struct_fields(records_to_series("", list(records.values()), fields))
            frame = pl.DataFrame(columns or None, height=len(lines))
        frame, mismatches = self._convert_declared_columns(frame)
        if mismatches:
            texts = block.split(b"\n")
            errors += [
                ParseError(lines[row], reason, format_raw_line(texts[lines[row]])) for row, reason in mismatches.items()
            ]
            valid_indices = [row for row in range(len(frame)) if row not in mismatches]
            frame, lines = frame[valid_indices], [lines[row] for row in valid_indices]
        frame.columns = resolve_column_names(frame.columns, self._known_columns or self._context.columns or ())
        return frame, lines, errors

    def _get_decoder(self, required_fields: set[str] | None) -> msgspec.json.Decoder[Any]:
        if self._decoder_cache_key != (self.json_schema, required_fields):
            self._decoder = msgspec.json.Decoder(
                build_struct_type(self._select_fields(required_fields), forbid_unknown=required_fields is None)
            )
            self._decoder_cache_key = self.json_schema, required_fields
        return self._decoder

    def _read_vectorized(self, block: bytes, required_fields: set[str] | None) -> pl.DataFrame | None:
        if any(json.dumps(null_value, ensure_ascii=False).encode() in block for null_value in self._nulls):
            return None
        try:
            records = self._get_decoder(required_fields).decode_lines(block)
        except _DECODE_ERRORS:
            return None
        fields = self._select_fields(required_fields)
        if not records or len(records) != count_byte(block, b"\n"):
            return None
        if supports_direct_conversion(fields):
            return structs_to_frame(records, fields)
        if not fields:
            return pl.DataFrame(height=len(records))
        schema = {name: to_polars_dtype(json_schema) for name, json_schema in fields.items()}
        return pl.read_ndjson(msgspec.json.Encoder().encode_lines(records), schema=schema)

    def _coerce_lines(self, block: bytes, required_fields: set[str] | None) -> tuple[dict[int, Any], list[ParseError]]:
        """Return each record, coerced to the schema, by line index, and the parse errors."""
        coerced_lines, errors = {}, []
        decode_line, slow_path_count = self._get_decoder(required_fields).decode, 0
        for line_index, line in enumerate(block.split(b"\n")):
            if not line.strip():
                continue
            try:
                if not self._nulls:
                    coerced_lines[line_index] = msgspec.to_builtins(decode_line(line))
                    continue
            except _DECODE_ERRORS:
                pass
            try:
                coerced_lines[line_index] = self._coerce_line(line, required_fields)
            except SchemaMismatchError as error:
                errors.append(ParseError(line_index, str(error), format_raw_line(line)))
            slow_path_count += 1
            if (
                slow_path_count.bit_count() == 1
            ):  # Rebuilding the decoder is expensive, and a stale one is only stricter.
                decode_line = self._get_decoder(required_fields).decode
        return coerced_lines, errors

    def _coerce_line(self, line: bytes, required_fields: set[str] | None) -> Any:
        try:
            parse_float = Decimal if self._declared_types else None  # A declared type may need every digit.
            record = json.loads(line.decode("utf-8-sig"), parse_constant=self._parse_constant, parse_float=parse_float)
            if not isinstance(record, dict):
                raise SchemaMismatchError("The line is not a JSON object. To parse it yourself, use TextSource.")
            record = {
                n: None if v in self._nulls else v
                for n, v in record.items()
                if required_fields is None or n in required_fields
            }
            record, json_schema = coerce_value(record, self.json_schema, "", self._declared_types)
            msgspec.json.encode(record)  # Rejects lone surrogates.
        except UnicodeDecodeError:
            raise SchemaMismatchError(NOT_UTF8_MESSAGE) from None
        except RecursionError:
            raise SchemaMismatchError(f"The record is nested deeper than the limit of {MAX_DEPTH} levels.") from None
        except json.JSONDecodeError as error:
            raise SchemaMismatchError(
                f"The line is not JSON ({error.msg}, at character {error.pos + 1}). Fix it."
            ) from None
        except ValueError as error:
            raise SchemaMismatchError(f"The line is not valid JSON ({error}). Fix it.") from None
        assert isinstance(json_schema, dict)
        self.json_schema = json_schema
        return record

    def _parse_constant(self, literal: str) -> float | None:
        """Parse NaN and Infinity, which Python's `json` writes although they are not valid JSON."""
        return None if literal.lstrip("-") in ("NaN", *self._nulls) else float(literal)

    def _convert_declared_columns(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, dict[int, str]]:
        """Convert string fields to declared types that JSON lacks, such as dates. Also return mismatches by row."""
        mismatches: dict[int, str] = {}
        for name, dtype in self._declared_types.items():
            if name in frame and frame[name].dtype == pl.String != dtype:
                field_values = select_values(frame[name], dtype, () if dtype.is_float() else None)
                values = convert_declared_values(field_values, dtype, ".", "base64")
                mismatches |= describe_mismatches(field_values, values, ".", is_declared=True)
                frame = frame.with_columns(values)
        return frame, mismatches


def _list_absent_fields(frame: pl.DataFrame, block: bytes, lines: Sequence[int]) -> pl.Series:
    """Return the columns that each row's line lacks. `lines` has each row's line index in `block`."""

    @cache
    def find_absent_columns(names: tuple[str, ...]) -> list[str]:
        present_columns = set(resolve_column_names(names, frame.columns))
        return [column for column in frame.columns if column not in present_columns]

    texts, absent_columns = block.split(b"\n"), [list[str]()] * len(frame)
    for row in frame.select(pl.any_horizontal(pl.all().is_null())).to_series().arg_true():
        record = json.loads(texts[lines[row]].decode("utf-8-sig", "replace"))
        absent_columns[row] = find_absent_columns(tuple(record))
    return pl.Series(ABSENT_COLUMN, absent_columns, pl.List(pl.String))
