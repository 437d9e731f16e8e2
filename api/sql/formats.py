"""What Flink's formats add to Tidegate's: change events in files, and its notation of values."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from tidegate.api.stream import Stream
from tidegate.planner.nodes.stateless import Explode
from tidegate.runtime.scalar_calls import raise_where

DELETION_COLUMN = "is deletion"
_ENVELOPE_COLUMN = "payload"


def build_event_types(columns: Mapping[str, pl.DataType], *, has_envelope: bool) -> dict[str, pl.DataType]:
    """Return the column types of a file of Debezium events, whose rows have `columns`."""
    types = {"before": pl.Struct(columns), "after": pl.Struct(columns), "op": pl.String()}
    return {_ENVELOPE_COLUMN: pl.Struct(types)} if has_envelope else types


def unpack_events(events: Stream[Any], names: Sequence[str], key: Sequence[str], *, has_envelope: bool) -> Stream[Any]:
    """Return each event's new row. It follows the old row, as a deletion, unless it has the same `key`."""
    before, after, operation = (
        pl.col(_ENVELOPE_COLUMN).struct.field(name) if has_envelope else pl.col(name)
        for name in ("before", "after", "op")
    )
    is_valid = (operation.is_in(["c", "r", "u"]) & after.is_not_null()) | ((operation == "d") & before.is_not_null())
    message = "This is not a Debezium event with a row: its op is {}. Check 'debezium-json.schema-include'."
    has_new_key = pl.any_horizontal(before.struct.field(name) != after.struct.field(name) for name in key)
    is_deletion = (operation == "d") | ((operation == "u") & has_new_key)
    changes = pl.list(
        pl.when(is_deletion).then(pl.struct(row=before, is_deletion=True)),
        pl.when(operation != "d").then(pl.struct(row=after, is_deletion=False)),
    )
    checked = raise_where(
        ~is_valid.fill_null(False), operation.fill_null("missing"), message, changes.list.drop_nulls()
    )
    change = pl.col("change").struct
    columns = {name: change.field("row").struct.field(name) for name in names}
    rows = events._add_node(Explode(inputs=events.select(change=checked)._edges, columns=("change",)))
    return rows.select(**columns, **{DELETION_COLUMN: change.field("is_deletion")})


def convert_for_text_format(
    values: pl.Expr, dtype: Any, *, has_sql_timestamps: bool, has_numbers: bool
) -> pl.Expr | None:
    """Return `values` as Flink writes them in CSV or JSON, or None if they need no conversion.

    With `has_numbers`, a DECIMAL becomes a float if that is exact. JSON would otherwise have it as text.
    """
    convert = partial(convert_for_text_format, has_sql_timestamps=has_sql_timestamps, has_numbers=has_numbers)
    match dtype:
        case pl.Datetime() if has_sql_timestamps:
            return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "Z" * bool(dtype.time_zone))
        case pl.Decimal(precision=int(precision)) if has_numbers and precision <= sys.float_info.dig:
            return values.cast(pl.String).cast(pl.Float64)
        case pl.List() if (elements := convert(pl.element(), dtype.inner)) is not None:
            return values.list.eval(elements)
        case pl.Map() if (entry := convert(pl.element(), pl.Struct({"value": dtype.value}))) is not None:
            return values.map.entries().list.eval(entry).list.to_map()
        case pl.Struct():
            fields = {field.name: convert(values.struct.field(field.name), field.dtype) for field in dtype.fields}
            if changed := [field.alias(name) for name, field in fields.items() if field is not None]:
                return pl.when(values.is_not_null()).then(values.struct.with_fields(changed))
    return None
