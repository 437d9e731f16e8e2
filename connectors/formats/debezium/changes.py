"""Assembles the rows that an envelope reader extracted into one frame of upserts and deletions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.connectors.formats.debezium.encodings import Encoding, convert_column, find_placeholders
from tidegate.connectors.formats.messages import ChangeResult
from tidegate.runtime.changelog import DELETED_COLUMN, UNCHANGED_COLUMN
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.values.casts import concat_frames

UPSERT_OPERATIONS = ("c", "r", "u")


class RowGroup(NamedTuple):
    """Rows with one schema, as they are encoded. A deletion has only the key's columns."""

    message_indices: Sequence[int]
    operations: Sequence[str]
    rows: pl.DataFrame
    encodings: Mapping[str, Encoding]


def describe_invalid_event(operation: Any, key: Sequence[str]) -> str | None:
    """Return why an event that yields no row is an error, or None if it has no effect on the table."""
    if operation == "m":
        return None
    if operation == "t":
        return "The table was truncated, and the event does not list the deleted rows. Delete rows with DELETE instead."
    if operation == "d":
        return (
            f"The delete event has no value for the key ({', '.join(key)}), in `before` or in the message's key. "
            "Check key=, or set the table's REPLICA IDENTITY to include it."
        )
    if operation in UPSERT_OPERATIONS:
        return f"The event has the operation {operation!r}, but no row in `after`."
    return (
        f"The message is not a Debezium change event: its `op` is {truncate_repr(operation)}. If the connector "
        'flattens its events, read them with format="json" and upsert().'
    )


def assemble_changes(groups: list[RowGroup], errors: dict[int, str], key: Sequence[str]) -> ChangeResult:
    """Order the rows by message, with a deletion before the upsert of the same message."""
    groups = sorted((group for group in groups if len(group.rows)), key=lambda group: -group.rows.width)
    if not groups:
        return ChangeResult(pl.DataFrame(), errors, [])
    frame = concat_frames([_convert_group(group, errors, key) for group in groups])
    indices = np.concatenate([group.message_indices for group in groups])
    order = np.lexsort((~frame[DELETED_COLUMN].to_numpy(), indices))
    order = order[~np.isin(indices[order], list(errors))]
    return ChangeResult(frame[order], errors, indices[order].tolist())


def _convert_group(group: RowGroup, errors: dict[int, str], key: Sequence[str]) -> pl.DataFrame:
    if missing_names := [name for name in key if name not in group.rows]:
        raise DataError(f"key= names {missing_names[0]!r}, but the rows have: {', '.join(group.rows.columns)}.")
    columns, unchanged_names = [], [list[str]() for _ in range(len(group.rows))]
    for column in group.rows:
        if (is_unchanged := find_placeholders(column)) is not None:
            column = column.gather(pl.int_range(len(column), eager=True).set(is_unchanged, None))
            for row in is_unchanged.arg_true():
                unchanged_names[row].append(column.name)
                if group.operations[row] != "u":
                    errors[group.message_indices[row]] = (
                        f"The row is new under its key, but the event omits the large value of {column.name!r}. This "
                        "follows a change of the primary key. Set the table's REPLICA IDENTITY to FULL."
                    )
        if encoding := group.encodings.get(column.name):
            column, reasons = convert_column(column, encoding)
            errors |= {group.message_indices[row]: reason for row, reason in reasons.items()}
        columns.append(column)
    columns.append(pl.Series(DELETED_COLUMN, group.operations, pl.String) == "d")
    if any(unchanged_names):
        columns.append(pl.Series(UNCHANGED_COLUMN, unchanged_names, pl.List(pl.String)))
    return pl.DataFrame(columns)
