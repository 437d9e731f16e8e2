"""Encodes records as CSV, JSON Lines and text."""

from abc import ABC, abstractmethod
from io import BytesIO
from typing import Any

import polars as pl

from tidegate.connectors.formats.csv_sniffer import SEPARATORS
from tidegate.connectors.formats.formulas import escape_formulas
from tidegate.runtime.errors import ConversionError, truncate_repr
from tidegate.runtime.json_values import encode_json, encode_json_lines
from tidegate.runtime.rows import Records, to_frame, to_rows
from tidegate.runtime.values.casts import create_null_series, strip_extensions
from tidegate.runtime.values.dtypes import is_string_dtype
from tidegate.runtime.values.to_python import series_to_list

_ISO_DATETIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"


class Encoder(ABC):
    """Encodes one writer's records as bytes."""

    schema_version = 0  # Incremented when the records become incompatible with the schema of the open files.

    def conform_records(self, records: Records) -> Records:
        """Return `records` in the representation that `encode_records` accepts."""
        return records

    def encode_header(self) -> bytes:
        return b""

    @abstractmethod
    def encode_records(self, records: Any) -> bytes:
        """Return bytes to append to a staged file."""


class CsvEncoder(Encoder):
    def __init__(self, separator: str, escape_formulas: bool) -> None:
        self._separator, self._escape_formulas = separator, escape_formulas
        self._columns: list[str] = []

    def conform_records(self, records: Records) -> pl.DataFrame:
        frame = to_frame(records)
        if not (frame.width or self._columns):
            raise ConversionError("The record has no fields, and no earlier record has defined the CSV columns.")
        if frame.columns == self._columns:
            return frame
        if new_columns := [name for name in frame.columns if name not in self._columns]:
            self._columns += new_columns
            self.schema_version += 1
        return pl.DataFrame(
            [frame.get_column(name, default=create_null_series(name, pl.Null, frame.height)) for name in self._columns]
        )

    def encode_header(self) -> bytes:
        names = self._format_column(pl.Series(self._columns, dtype=pl.String))
        return (self._separator.join(self._quote_values(names, SEPARATORS)) + "\n").encode()

    def encode_records(self, records: pl.DataFrame) -> bytes:
        columns = list(map(self._format_column, records))
        # Polars would not quote padding, which readers may strip, nor the commas of a file that shows no separator.
        hides_separator = len(columns) == 1 and self._separator != ","
        needs_quoting = hides_separator or any(column.dtype == pl.String and _has_padding(column) for column in columns)
        if needs_quoting:
            columns = [self._quote_values(c, "," * hides_separator) if c.dtype == pl.String else c for c in columns]
        # Many readers skip an empty line. In a column of text, "" would be the empty string.
        null = '""' if len(columns) == 1 and columns[0].dtype not in (pl.String, pl.Null) else ""
        pl.DataFrame(columns).write_csv(
            text := BytesIO(),
            include_header=False,
            separator=self._separator,
            null_value=null,
            quote_style="never" if needs_quoting else "necessary",
        )
        return text.getvalue()

    def _quote_values(self, values: pl.Series, other_separators: str) -> pl.Series:
        needs_quotes = values.str.contains_any([*other_separators, self._separator, *'"\r\n'])
        quoted = '"' + values.str.replace_all('"', '""', literal=True) + '"'
        return quoted.zip_with(needs_quotes | values.str.contains(r"^\s|\s$|^$"), values).alias(values.name)

    def _format_column(self, column: pl.Series) -> pl.Series:
        column = strip_extensions(column)
        dtype = column.dtype
        if isinstance(dtype, pl.Datetime):
            return column.dt.to_string(_ISO_DATETIME_FORMAT + ("%:z" if dtype.time_zone else ""))
        if dtype == pl.Time:
            return column.dt.to_string("%H:%M:%S%.f")
        if dtype == pl.Duration:
            return column.dt.to_string()
        if dtype.is_nested():
            texts = [None if value is None else encode_json(value).decode() for value in series_to_list(column)]
            return pl.Series(column.name, texts, pl.String)
        if dtype == pl.Binary:
            return column.bin.encode("hex")
        if is_string_dtype(dtype):
            return escape_formulas(column.cast(pl.String)) if self._escape_formulas else column.cast(pl.String)
        return column


class JsonEncoder(Encoder):
    def encode_records(self, records: Records) -> bytes:
        return encode_json_lines(records)


class TextEncoder(Encoder):
    def encode_records(self, records: Records) -> bytes:
        if isinstance(records, pl.DataFrame):
            records = series_to_list(records.to_series()) if records.width == 1 else to_rows(records)
        try:
            return ("\n".join(map(str, records)) + "\n").encode()
        except UnicodeEncodeError as error:
            surrogate = truncate_repr(error.object[error.start : error.end])
            raise ConversionError(
                f"The text contains {surrogate}, which UTF-8 cannot encode. Replace it in a map."
            ) from None


def _has_padding(values: pl.Series) -> bool:
    return values.str.starts_with(" ").any() or values.str.ends_with(" ").any()
