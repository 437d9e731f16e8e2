"""Runs a query whose tables are files, and returns its final table."""

from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from sqlglot import exp

import tidegate as tg
from tidegate.api.sql.query import build_streams
from tidegate.planner.sql.errors import ErrorReporter, SqlError, locate_errors, suggest_name
from tidegate.planner.sql.grouping import is_aggregate
from tidegate.planner.sql.parsing import bind_parameters, parse_query
from tidegate.planner.sql.queries import plan_query
from tidegate.planner.sql.relations import Relation
from tidegate.planner.sql.scope import Environment
from tidegate.planner.sql.stream_tables import build_table
from tidegate.planner.sql.syntax import check_clauses

_SOURCE_NAMES = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CsvSource"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JsonSource"),
    ".parquet": "ParquetSource",
    ".avro": "AvroSource",
}
_SORT_PREFIX = "sort key "


def run_file_query(job: tg.Job, text: str, time_column: str | None, encoding: str, *, inline: bool) -> pl.DataFrame:
    """`time_column` is the time attribute of each file that has it. The outermost ORDER BY sorts the result."""
    file_columns: list[str] = []

    @cache
    def open_file(path: str) -> Relation:
        source = _create_source(path, encoding)
        file_columns.extend(columns := list(source.schema() or ()))
        return build_table(path, job.read(source, time=time_column if time_column in columns else None)._edges)

    with ErrorReporter(text):
        query = parse_query(text)
        bind_parameters(query, None)
        orderings = _extract_orderings(query)
        row_limit = None if orderings else _extract_row_limit(query)
        for table_node in query.find_all(exp.Table):
            if isinstance(path_node := table_node.this, exp.Literal):
                with locate_errors(table_node):
                    open_file(path_node.name)
        if time_column is not None and time_column not in file_columns:
            raise SqlError(f"No file has the --time column {time_column!r}.{suggest_name(time_column, file_columns)}")
        relation = plan_query(query, Environment({}, open_file=open_file))
        names = [name for name in relation.schema if not name.startswith(_SORT_PREFIX)]
        keys = [_resolve_sort_key(ordered.this, list(relation.schema), len(names)) for ordered in orderings]
        (stream,) = build_streams(job, [relation])
    table = stream.collect_frame(inline=inline, limit=row_limit if relation.is_append else None)[:row_limit]
    if not len(table):
        return pl.DataFrame(schema=names)
    if keys:
        descending = [bool(ordered.args.get("desc")) for ordered in orderings]
        table = table.sort(keys, descending=descending, nulls_last=[not o.args.get("nulls_first") for o in orderings])
    return table[names]


def _create_source(path: str, encoding: str) -> tg.Source[Any]:
    """The format is that of the suffix of `path`, or for a directory, of the first file in it that has one."""
    paths = chain([Path(path)], Path(path).rglob("[!._]*") if Path(path).is_dir() else ())
    suffixes = (suffix.lower() for each in paths for suffix in reversed(each.suffixes))
    if (suffix := next(filter(_SOURCE_NAMES.__contains__, suffixes), None)) is None:
        raise SqlError(f"The path must end in one of {', '.join(_SOURCE_NAMES)}, as in 'trips/*.csv'.")
    options = {} if suffix in (".parquet", ".avro") else {"encoding": encoding}
    return getattr(tg, _SOURCE_NAMES[suffix])(path, **options)  # type: ignore[no-any-return]


def _extract_row_limit(query: exp.Expr) -> int | None:
    """Remove a plain LIMIT, so that the result is the first rows, and reading can stop after them."""
    limit = query.args.get("limit")
    if not isinstance(limit, exp.Limit) or query.args.get("offset") or not isinstance(limit.expression, exp.Literal):
        return None
    check_clauses(limit, "expression")
    return int(limit.pop().expression.name) if limit.expression.is_int and int(limit.expression.name) else None


def _extract_orderings(query: exp.Expr) -> list[exp.Expr]:
    """Return the sort keys as references to result columns, which are added to `query` if necessary."""
    if (order := query.args.get("order")) is None:
        return []
    orderings = [ordered.copy() for ordered in order.expressions]
    if not query.args.get("limit"):
        order.pop()
    if not isinstance(query, exp.Select):
        return orderings
    aliased_items = {item.alias: item.this for item in query.expressions if item.alias}
    items = [item.unalias() for item in query.expressions]

    def expand_alias(node: exp.Expr) -> exp.Expr:
        is_alias = isinstance(node, exp.Column) and node.name in aliased_items and not _is_in_aggregate(node)
        return aliased_items[node.name].copy() if is_alias else node

    for index, ordered in enumerate(orderings):
        key = ordered.this.transform(expand_alias)
        if not key.is_int and (key in items or not query.args.get("distinct")):
            name = exp.Identifier(this=f"{_SORT_PREFIX}{index}")
            query.append("expressions", exp.Alias(this=key, alias=name))
            ordered.set("this", exp.Column(this=name.copy()))
    return orderings


def _is_in_aggregate(node: exp.Expr) -> bool:
    return node.parent is not None and (is_aggregate(node.parent) or _is_in_aggregate(node.parent))


def _resolve_sort_key(node: exp.Expr, columns: list[str], visible_count: int) -> str:
    if node.is_int and 1 <= int(node.name) <= visible_count:
        return columns[int(node.name) - 1]
    if isinstance(node, exp.Column) and node.name in columns:
        return node.name
    raise SqlError("This sort key must be the name or the position of a result column.", node)
