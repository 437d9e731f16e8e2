"""Parses CSV blocks into typed frames."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from tidegate.connectors.formats.base import ParseError, Parser, ParseResult, format_raw_line
from tidegate.connectors.formats.csv_reader import CsvFields, CsvReader
from tidegate.connectors.formats.csv_sniffer import CsvLayout, CsvOptions, sniff_layout
from tidegate.connectors.formats.formulas import unescape_formulas
from tidegate.connectors.formats.text_conversion import (
    convert_declared_values,
    convert_inferred_values,
    describe_mismatches,
    select_values,
    set_null,
)
from tidegate.connectors.formats.type_inference import (
    DTYPE_BY_NAME,
    NAME_BY_DTYPE,
    count_value_kinds,
    find_decimal_separator,
    infer_type_name,
)
from tidegate.runtime.column_names import check_columns_compatible, resolve_column_names
from tidegate.runtime.source import ReadContext

_MAX_SLOW_PATH_ROWS = 50_000  # The maximum parsed row by row before Polars is tried again.
_SAMPLED_VALUE_COUNT = 1000


class CsvParser(Parser):
    """`known_columns` is the source's schema. Types of other columns are inferred while parsing, and checkpointed.

    `resolve_type` takes such a column and its type name in this input, and returns the type name for all inputs.
    `known_layouts` caches layouts by header line, because sniffing a small input costs more than parsing it.
    """

    def __init__(
        self,
        origin: str,
        options: CsvOptions,
        known_columns: Mapping[str, pl.DataType],
        saved: Any,
        context: ReadContext,
        resolve_type: Callable[[str, str], str] = lambda column, type_name: type_name,
        known_layouts: dict[bytes, CsvLayout] | None = None,
    ) -> None:
        self._origin, self._options, self._known_columns, self._context = origin, options, known_columns, context
        self._resolve_type, self._known_layouts = resolve_type, {} if known_layouts is None else known_layouts
        self._layout: CsvLayout | None = None
        self._type_names: dict[int, str] = dict(saved["kinds"]) if saved else {}  # By field index.
        self.sampled_kinds: dict[str, Counter[str]] = {}  # For the columns that are not in `known_columns`.
        self.sampled_bytes = 0
        if saved:
            self._set_layout(CsvLayout(*saved["layout"]))

    def read_header(self, head: bytes, is_complete: bool) -> int | None:
        header_line, first_line = [*head.split(b"\n", 2), b""][:2]
        layout = self._known_layouts.get(header_line)
        if layout and first_line.count(layout.separator.encode()) == len(layout.header) - 1 and b'\\"' not in head:
            self._set_layout(layout)
            return len(header_line) + 1
        if (sample := sniff_layout(self._origin, head, is_complete, self._options)) is None:
            return None
        layout, self.sampled_bytes = sample.layout, len(head)
        self._set_layout(layout)
        for name, field in self._field_indices.items():
            if name not in self._known_columns:
                self.sampled_kinds[name] = self._count_kinds(sample.columns[field], field)
                self._type_names[field] = self._infer_type_name(name, self.sampled_kinds[name])
        depends_on_rows = (
            layout.separator != "," or "," in layout.decimal_separators or layout.escape or "" in layout.header
        )
        if sample.data_offset == len(header_line) + 1 and not self._type_names and not depends_on_rows:
            self._known_layouts[header_line] = layout
        return sample.data_offset

    def _set_layout(self, layout: CsvLayout) -> None:
        self._layout, self._reader = layout, CsvReader(layout, self._options)
        self._decimals = [self._options.decimal or decimal for decimal in layout.decimal_separators]
        names = resolve_column_names(layout.header, self._known_columns or self._context.columns or ())
        self._field_indices = {name: field for field, name in enumerate(names) if name}
        self._declared_types = {name: dtype for name in names if (dtype := self._options.types.get_dtype(name))}
        self._column_names = list(dict.fromkeys([*self._known_columns, *self._field_indices]))
        check_columns_compatible(self._origin, list(self._field_indices), list(self._known_columns))

    def _count_kinds(self, values: Iterable[str], field: int) -> Counter[str]:
        return count_value_kinds(values, self._options.nulls, self._decimals[field])

    def _infer_type_name(self, name: str, kinds: Counter[str]) -> str:
        return self._resolve_type(name, infer_type_name(kinds, allows_comma_groups=bool(self._options.decimal)))

    def snapshot_state(self) -> Any:
        layout = self._layout and tuple(self._layout._replace(decimal_separators=tuple(self._decimals)))
        return layout and {"layout": layout, "kinds": dict(self._type_names)}

    def parse_block(self, block: bytes, is_final: bool) -> ParseResult:
        all_names, required_names = self._column_names, self._context.columns
        names = [name for name in all_names if required_names is None or name in required_names] or all_names[:1]
        fields = self._read_fields(block, is_final, names, _MAX_SLOW_PATH_ROWS)
        frame, mismatches = self._convert_columns(fields.frame, names, is_lenient=False)
        rows = np.delete(np.arange(len(frame)), list(mismatches)) if mismatches else None
        records, errors = frame if rows is None else frame[rows], list(fields.errors)
        for row, reason in zip(map(fields.get_row, mismatches), mismatches.values()):
            errors.append(ParseError(row.line_index, reason, format_raw_line(row.data)))

        def get_line_index(index: int) -> int:
            return fields.get_row(index if rows is None else int(rows[index])).line_index

        def read_all_columns() -> pl.DataFrame:
            all_fields = self._read_fields(block[: fields.consumed_bytes], is_final, all_names, None)
            unpruned, _ = self._convert_columns(all_fields.frame, all_names, is_lenient=True)
            return (unpruned if rows is None else unpruned[rows]).with_columns(records)

        return ParseResult(
            fields.consumed_bytes, records, get_line_index, errors, None if names == all_names else read_all_columns
        )

    def _read_fields(self, block: bytes, is_final: bool, names: Sequence[str], max_slow_rows: int | None) -> CsvFields:
        """Let the reader convert the columns that it converts exactly as `_convert_column` would."""
        dtypes = {self._field_indices[name]: self._get_dtype(name) for name in names if name in self._field_indices}
        for field, dtype in dtypes.items():
            is_exact = dtype in (pl.Int64, pl.Boolean, pl.Datetime) or (
                dtype == pl.Float64 and self._decimals[field] == "."
            )
            dtypes[field] = dtype if is_exact and not self._options.nulls else pl.String()
        return self._reader.read_fields(block, is_final, dtypes, max_slow_rows)

    def _get_dtype(self, name: str) -> pl.DataType:
        inferred = DTYPE_BY_NAME.get(self._type_names.get(self._field_indices[name], ""))
        return self._declared_types.get(name) or inferred or self._known_columns.get(name, pl.Null())

    def _convert_columns(
        self, fields: pl.DataFrame, names: Sequence[str], is_lenient: bool
    ) -> tuple[pl.DataFrame, dict[int, str]]:
        """Return the typed columns and mismatch messages by row. If `is_lenient`, a mismatched column stays String."""
        columns: list[pl.Series] = []
        mismatches: dict[int, str] = {}
        for name in names:
            if name not in self._field_indices:
                columns.append(pl.Series(name, dtype=self._known_columns[name]).clear(len(fields)))
                continue
            column = fields.get_column(str(self._field_indices[name])).alias(name)
            if column.dtype == pl.String:
                converted, reasons = self._convert_column(column, updates_state=not is_lenient)
                column, mismatches = column if reasons and is_lenient else converted, reasons | mismatches
            elif column.dtype.is_float() and self._options.nulls is None:
                column = set_null(column, column.is_nan())
            columns.append(column)
        return pl.DataFrame(columns), mismatches

    def _convert_column(self, texts: pl.Series, updates_state: bool) -> tuple[pl.Series, dict[int, str]]:
        name, nulls, dtype = texts.name, self._options.nulls, self._get_dtype(texts.name)
        field, is_declared = self._field_indices[name], name in self._declared_types
        if self._options.has_escaped_formulas:
            texts = unescape_formulas(texts)
        if dtype == pl.String:
            return set_null(texts, texts.is_in(nulls)) if nulls else texts, {}
        values = select_values(texts, dtype, nulls)
        if not values.count():
            return pl.Series(name, dtype=dtype).clear(len(texts)), {}
        if self._decimals[field] is None:
            fractions = values.filter(values.str.contains("[.,]"))
            self._decimals[field] = find_decimal_separator(fractions.head(_SAMPLED_VALUE_COUNT))
        if dtype == pl.Null:
            kinds = self._count_kinds(values.drop_nulls().head(_SAMPLED_VALUE_COUNT), field)
            self._type_names[field] = self._infer_type_name(name, kinds)
            dtype = self._get_dtype(name)
            if dtype == pl.String:
                return texts, {}
        decimal = self._decimals[field]
        if is_declared:
            converted = convert_declared_values(values, dtype, decimal)
        else:
            converted = convert_inferred_values(values, dtype, decimal, bool(self._options.decimal))
            if updates_state and converted.dtype != dtype:
                self._type_names[field] = NAME_BY_DTYPE[converted.dtype]
        return converted, describe_mismatches(values, converted, decimal, is_declared)
