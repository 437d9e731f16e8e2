"""A field selects a value from a record by name, path, tuple position, expression or function."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import polars as pl

from tidegate.runtime.batch import Batch, to_int_array
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import DataError, PlanError
from tidegate.runtime.packed_records import read_packed_field
from tidegate.runtime.rows import Records, Row, to_rows
from tidegate.runtime.udf_calls import (
    KeptIndices,
    call_per_record,
    evaluate_query,
    extract_polars_message,
    iter_frame_batches,
)
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.records import record_to_dict
from tidegate.runtime.values.to_python import series_to_list

type FieldLike = str | int | pl.Expr | Callable[[Any], Any]
type Column = pl.Series | list[Any]


class Field:
    def __init__(self, spec: FieldLike) -> None:
        if not (isinstance(spec, str | int | pl.Expr) or callable(spec)):
            raise PlanError(f"A field is a name, a tuple position, an expression or a function, not {spec!r}.")
        self.spec = spec

    def __repr__(self) -> str:
        if isinstance(self.spec, pl.Expr):  # An expression's own text differs between Polars versions.
            return f"expression({', '.join(self.spec.meta.root_names())})"
        return str(self.spec) if self.columnar else get_function_name(self.spec)

    @property
    def columnar(self) -> bool:
        """Whether the field can be read from a frame without converting it to rows."""
        return isinstance(self.spec, str | int | pl.Expr)

    @property
    def name(self) -> str | None:
        """The field's output column name, if it has one."""
        if isinstance(self.spec, pl.Expr):
            return self.spec.meta.output_name(raise_if_undetermined=False)
        return self.spec if isinstance(self.spec, str) else None

    def get_required_columns(self) -> set[str] | None:
        """Return the columns that the field may read, or None if it may read any."""
        if isinstance(self.spec, str):
            return {self.spec, self.spec.partition(".")[0]}
        if isinstance(self.spec, pl.Expr) and not self.spec.meta.has_multiple_outputs():
            return set(self.spec.meta.root_names())
        return None

    def to_expression(self, columns: Sequence[str] | pl.Schema) -> pl.Expr:
        """Return a columnar field as an expression over a frame with `columns`. A path into a map needs the schema."""
        if isinstance(self.spec, int):
            return pl.nth(self.spec)
        if isinstance(self.spec, pl.Expr):
            return self.spec
        assert isinstance(self.spec, str)
        first, *path = self.spec.split(".")
        if self.spec in columns or first not in columns:
            return pl.selectors.by_name(self.spec).as_expr() if self.spec == "*" else pl.col(self.spec)
        expression = pl.col(first)
        dtype: object = columns[first] if isinstance(columns, pl.Schema) else None
        for index, part in enumerate(path):
            if isinstance(dtype, pl.Map):
                if not dtype.value.is_nested():  # The remaining dots are part of the key, as in a Kafka header's name.
                    return expression.map.get(".".join(path[index:])).alias(path[-1])
                expression, dtype = expression.map.get(part).alias(part), dtype.value
            else:
                expression = expression.struct.field(part)
                dtype = dtype.to_schema().get(part) if isinstance(dtype, pl.Struct) else None
        return expression

    def get_value(self, record: Any) -> Any:
        """Return the field's value in `record`. This is slow for an expression: prefer `read_column`."""
        if isinstance(self.spec, str):
            return _resolve_path(record, self.spec)
        if isinstance(self.spec, pl.Expr):
            return column_to_list(self.get_values([record]))[0]
        return record[self.spec] if isinstance(self.spec, int) else self.spec(record)

    def get_values(self, records: Records) -> Column:
        """Return the field's value for each record, or raise on the first failure. Operators use `read_column`."""
        if isinstance(self.spec, pl.Expr) and isinstance(records, list):
            records = self._build_input_frame(records)
        if isinstance(records, list) or not self.columnar:
            return list(map(self.get_value, to_rows(records)))
        try:
            return records.with_columns(self.to_expression(records.schema).alias("\0"))["\0"].alias(self.name or "")
        except pl.exceptions.ColumnNotFoundError:
            raise DataError(f"There is no field {str(self)!r}. The fields are: {', '.join(records.columns)}.") from None
        except pl.exceptions.PolarsError as error:
            raise DataError(extract_polars_message(error)) from None

    def read_column(self, batch: Batch, context: OperatorContext) -> tuple[Column, KeptIndices]:
        """Return the field's values (a Series if evaluated on a frame, else a list) and the successful row indices."""
        if batch.is_packed and (series := read_packed_field(batch.records, self.spec)) is not None:
            return series, None
        records = (batch := batch.unpack_records()).records
        if isinstance(self.spec, pl.Expr) and isinstance(records, list):
            return self._evaluate_on_objects(records, context)
        if isinstance(records, pl.DataFrame) and self.columnar:
            if isinstance(self.spec, str) and self.spec in records:
                return records.get_column(self.spec), None
            return self._evaluate_on_frame(records, context)
        rows = batch.to_rows()
        if isinstance(self.spec, str | int):
            by_item = isinstance(self.spec, int) or (rows and isinstance(rows[0], Mapping))
            with suppress(LookupError, AttributeError, TypeError):  # The slow path below reports the failing record.
                return list(map(itemgetter(self.spec) if by_item else attrgetter(str(self.spec)), rows)), None
        return call_per_record(self.get_value if self.columnar else self.spec, rows, context)  # type: ignore[arg-type]

    def _evaluate_on_frame(self, frame: pl.DataFrame, context: OperatorContext) -> tuple[pl.Series, KeptIndices]:
        value = self.to_expression(frame.schema).alias("\0")
        result, kept_indices = evaluate_query(lambda part: part.with_columns(value), frame, context, [value])
        return result.get_column("\0"), kept_indices

    def _evaluate_on_objects(self, records: list[Any], context: OperatorContext) -> tuple[Column, KeptIndices]:
        values: list[Any] = []
        kept_indices = [to_int_array()]
        indexed = Batch(records, np.arange(len(records)))  # The timestamps track each record's index.
        for part, frame in iter_frame_batches(indexed, context, self._build_input_frame):
            if part is indexed:
                return self._evaluate_on_frame(frame, context)
            if part.timestamps is not None:
                column, indices = self._evaluate_on_frame(frame, context)
                values += series_to_list(column)
                kept_indices.append(part.timestamps if indices is None else part.timestamps[indices])
        return values, np.concatenate(kept_indices)

    def _build_input_frame(self, records: list[Any]) -> pl.DataFrame:
        """Build a frame of only the columns that the expression reads. Other fields may have no Polars type."""
        dicts = records if all(type(record) is dict for record in records) else list(map(record_to_dict, records))
        present = set[str]().union(*dicts)
        names = present & required_columns if (required_columns := self.get_required_columns()) else present
        columns = [to_series(name, [record.get(name) for record in dicts]) for name in sorted(names or present)]
        return pl.DataFrame(columns or None, height=len(records))


def read_fields(fields: Sequence[Field], batch: Batch, context: OperatorContext) -> tuple[Batch, list[Column]]:
    """Return `batch` without the records on which any field failed, and each field's values."""
    columns: list[Column] = []
    for field in fields:
        values, kept_indices = field.read_column(batch, context)
        if kept_indices is not None:
            batch = batch.take_rows(kept_indices)
            columns = [
                c.gather(kept_indices) if isinstance(c, pl.Series) else [c[i] for i in kept_indices] for c in columns
            ]
        columns.append(values)
    return batch, columns


def column_to_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else series_to_list(column)


def get_function_name(function: object) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")


def _resolve_path(record: Any, path: str) -> Any:
    if isinstance(record, Mapping | Row):
        if path in record:
            return record[path]
    elif hasattr(record, path):
        return getattr(record, path)
    first, dot, rest = path.partition(".")
    if not dot:
        raise DataError(f"There is no field {path!r}. The fields are: {', '.join(map(str, record_to_dict(record)))}.")
    parent = _resolve_path(record, first)
    return None if parent is None else _resolve_path(parent, rest)
