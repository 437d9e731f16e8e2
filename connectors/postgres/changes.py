"""The changes of a pending transaction. They are stored in checkpoints, so they are plain tuples.

A change is a `Block`, or a tuple that starts with the name of its kind.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

import polars as pl

from tidegate.connectors.postgres.encoding import Values, encode_csv
from tidegate.runtime.absent_fields import ABSENT_COLUMN
from tidegate.runtime.rows import Records, Row, to_rows
from tidegate.runtime.values.records import record_to_dict, to_columns

type Columns = tuple[str, ...]
type Block = tuple[Columns, bytes]  # Rows that have the same columns, as CSV.
type Run = tuple[int, int]  # A block's index, and the number of consecutive rows to take from it.
type Change = Block | tuple[Literal["interleaved"], list[Block], list[Run]] | tuple[Literal["delete"], Block]


class EncodedRows(NamedTuple):
    """Rows grouped by their columns, so that a field that a record lacks is not written as null."""

    csv_by_columns: dict[Columns, bytes]
    runs: list[tuple[Columns, int]]  # The original order: the columns and the length of each run of rows.


def drop_absent_fields(records: Records) -> Records:
    """Apply `ABSENT_COLUMN`, if the rows have it. An absent field that a later step has filled is kept."""
    if isinstance(records, list):
        if not any(isinstance(record, dict | Row) and ABSENT_COLUMN in record for record in records):
            return records
    elif ABSENT_COLUMN not in records:
        return records
    elif not records[ABSENT_COLUMN].list.len().sum():
        return records.drop(ABSENT_COLUMN)
    rows = list(map(record_to_dict, to_rows(records)))
    for row in rows:
        for name in row.pop(ABSENT_COLUMN, None) or ():
            if row.get(name) is None:
                row.pop(name, None)
    return rows


def drop_null_fields(records: Records) -> Records:
    if isinstance(records, pl.DataFrame) and not any(column.has_nulls() for column in records):
        return records
    rows = map(record_to_dict, to_rows(records))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def encode_rows(
    records: Records, resolve_columns: Callable[[Columns], Columns], types: Mapping[str, str]
) -> EncodedRows:
    """Encode `records`. `resolve_columns` maps field names to the columns in `types`."""
    if not isinstance(records, pl.DataFrame):
        record_types = set(map(type, records))
        if len(record_types) > 1 or not isinstance(records[0], Row):
            records = records if record_types == {dict} else list(map(record_to_dict, records))
            if len(set(map(tuple, records))) > 1:
                return _encode_mixed_rows(records, resolve_columns, types)
    fields: Mapping[str, Values] = records.to_dict() if isinstance(records, pl.DataFrame) else to_columns(records)
    values = dict(zip(resolve_columns(tuple(fields)), fields.values()))
    columns = tuple(sorted(values))
    return EncodedRows({columns: encode_csv({c: values[c] for c in columns}, types)}, [(columns, len(records))])


def _encode_mixed_rows(
    records: list[dict[Any, Any]], resolve_columns: Callable[[Columns], Columns], types: Mapping[str, str]
) -> EncodedRows:
    resolve_fields = cache(lambda fields: resolve_columns(tuple(map(str, fields))))
    rows = (dict(zip(resolve_fields(tuple(record)), record.values())) for record in records)
    rows_by_columns: dict[Columns, list[dict[str, Any]]] = {}
    runs = []
    for columns, group in groupby(rows, lambda row: tuple(sorted(row))):
        rows_by_columns.setdefault(columns, []).extend(run_rows := list(group))
        runs.append((columns, len(run_rows)))
    csv_by_columns = {
        columns: encode_csv({column: [row[column] for row in group_rows] for column in columns}, types)
        for columns, group_rows in rows_by_columns.items()
    }
    return EncodedRows(csv_by_columns, runs)


def concat_rows(parts: Iterable[EncodedRows]) -> EncodedRows:
    chunks: dict[Columns, list[bytes]] = {}
    runs = []
    for part in parts:
        runs += part.runs
        for columns, csv in part.csv_by_columns.items():
            chunks.setdefault(columns, []).append(csv)
    merged_runs = [(columns, sum(run[1] for run in group)) for columns, group in groupby(runs, lambda run: run[0])]
    return EncodedRows({columns: b"".join(csv_chunks) for columns, csv_chunks in chunks.items()}, merged_runs)


def to_changes(rows: EncodedRows) -> list[Change]:
    blocks = list(rows.csv_by_columns.items())
    if len(blocks) == len(rows.runs):
        return list(blocks)
    indexes = {columns: index for index, columns in enumerate(rows.csv_by_columns)}
    return [("interleaved", blocks, [(indexes[columns], row_count) for columns, row_count in rows.runs])]
