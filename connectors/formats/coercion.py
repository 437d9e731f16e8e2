"""Converts records to the types of a schema that the user did not write in Polars' terms."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tidegate.runtime.errors import ConversionError
from tidegate.runtime.rows import Records, to_typed_frame
from tidegate.runtime.values.casts import cast_series
from tidegate.runtime.values.from_python import to_series
from tidegate.runtime.values.scalars import is_scalar
from tidegate.runtime.values.to_python import series_to_list


def to_schema_frame(records: Records, dtype: Any, is_row: bool) -> pl.DataFrame:
    """Return a column for each field of the struct `dtype` that `records` have or, unless `is_row`, one column.

    The columns are not cast, except that Python dicts must become maps before they are mistaken for structs.
    """
    if is_row:
        dtypes: Mapping[str, Any] = dtype.to_schema() if isinstance(records, list) else {}
        frame = to_typed_frame(records, lambda name: dtypes[name] if _has_map(dtypes.get(name)) else None)
        is_single_value = frame.columns == ["value"] and len(dtypes) == 1 and is_scalar(records[0])
        return frame.rename({"value": dtype.fields[0].name}) if is_single_value else frame  # Such as a key's id.
    if isinstance(records, list):
        return to_series("value", records, dtype if _has_map(dtype) else None).to_frame()
    if records.width != 1:
        raise ConversionError(f"The schema is a single value, but the records have the fields {records.columns}.")
    return records


def _has_map(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_has_map(field.dtype) for field in dtype.fields)
    return _has_map(dtype.inner) if isinstance(dtype, pl.List) else isinstance(dtype, pl.Map)


def coerce_series(series: pl.Series, dtype: Any) -> pl.Series:
    """Like `cast_series`, but a naive time is UTC, a struct can be a map, and a float stands for its shortest text.

    >>> coerce_series(pl.Series([0.1]), pl.Decimal(5, 2)).item(), coerce_series(pl.Series([0.1]), pl.Float32).dtype
    (Decimal('0.10'), Float32)
    """
    match series.dtype, dtype:
        case pl.Datetime(), pl.Datetime(time_zone=str(zone)):
            series = series.dt.replace_time_zone("UTC") if series.dtype.time_zone is None else series
            series = series.dt.convert_time_zone(zone)
        case pl.Struct(), pl.Map():
            rows = [row and {k: v for k, v in row.items() if v is not None} for row in series_to_list(series)]
            return to_series(series.name, rows, dtype)
        case pl.Float64(), _ if dtype == pl.Float32:
            narrowed = series.cast(pl.Float32)
            if (narrowed.cast(pl.String).cast(pl.Float64).eq_missing(series) | narrowed.eq_missing(series)).all():
                return narrowed
    return cast_series(series, dtype)
