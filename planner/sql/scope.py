"""Name resolution: the columns of a FROM clause, and what a query can refer to apart from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.relations import Relation, Select
from tidegate.planner.sql.values import Value, substitute_columns


@dataclass(frozen=True)
class Environment:
    tables: Mapping[str, Callable[[], Relation]]  # A table is created when a query first uses it.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # By upper-case name.
    parameters: Mapping[str, Value] = field(default_factory=dict)  # A `?` is named by its index.
    open_file: Callable[[str], Relation] | None = None  # For `FROM 'path'`.
    allows_compilation: bool = True


class ScopeColumn(NamedTuple):
    table: str | None
    name: str
    value: Value
    is_hidden: bool = False  # `*` omits it.
    is_tentative: bool = False  # Its table's schema is unknown, so it may not exist.
    needs_qualifier: bool = False  # A USING clause has merged it with the other side's column.


@dataclass(frozen=True)
class Scope:
    """A relation, and the names by which expressions refer to its columns."""

    relation: Relation
    columns: tuple[ScopeColumn, ...]

    def find_column(self, path: Sequence[str]) -> tuple[Value, Sequence[str]] | None:
        """Return the column that starts `path`, with or without a table name, and the field names after it."""
        matches = [column for column in self.columns if [column.table, column.name] == list(path[:2])]
        field_names = path[2:] if matches else path[1:]
        matches = matches or [c for c in self.columns if c.name == path[0] and not c.needs_qualifier]
        matches = [column for column in matches if not column.is_tentative] or matches
        if len(matches) > 1:
            options = " or ".join(f"{column.table or '<alias>'}.{column.name}" for column in matches)
            raise SqlError(f"The column {matches[0].name!r} is ambiguous. Write {options}.")
        return (matches[0].value, field_names) if matches else None

    def describe_unknown_column(self, path: Sequence[str]) -> str:
        tables = {column.table for column in self.columns if column.table}
        if len(path) > 1 and path[0] not in tables:
            return f"There is no table or column {path[0]!r}.{suggest_name(path[0], sorted(tables), 'tables')}"
        names = [column.name for column in self.columns if len(path) == 1 or column.table == path[0]]
        return f"There is no column {'.'.join(path[:2])!r}.{suggest_name(path[:2][-1], names, 'columns')}"

    def expand_star(self, table: str | None) -> list[ScopeColumn]:
        columns = [
            c for c in self.columns if (c.table == table if table else not c.needs_qualifier) and not c.is_hidden
        ]
        if any(column.is_tentative for column in columns):
            raise SqlError(
                "* needs a stream whose columns are known before the job runs. Name the columns, give the source "
                "`types=`, or annotate the function that makes the records with a dataclass as its return type."
            )
        if not columns:
            tables = {column.table for column in self.columns if column.table}
            raise SqlError(f"There is no table {table or ''!r}.{suggest_name(table or '', sorted(tables), 'tables')}")
        return columns

    def avoid_names(self, other: Relation) -> Scope:
        """Return this scope with no relation column named like one of `other`, so that the two can be joined."""
        outputs, replacements = dict[str, Value](), dict[str, str]()
        for name, value in self.relation.get_columns().items():
            new_name = name
            while (
                new_name in other.schema
                or new_name in outputs
                or (new_name != name and new_name in self.relation.schema)
            ):
                new_name += "_right"
            outputs[new_name], replacements[name] = value, new_name
        if outputs.keys() == self.relation.schema.keys():
            return self
        relation = Select(inputs=(self.relation,), outputs=outputs)
        values = {name: relation.get_column(new_name) for name, new_name in replacements.items()}
        return Scope(relation, tuple(c._replace(value=substitute_columns(c.value, values)) for c in self.columns))

    def with_relation(self, relation: Relation) -> Scope:
        return replace(self, relation=relation)


def build_scope(relation: Relation, table: str | None = None) -> Scope:
    return Scope(relation, tuple(ScopeColumn(table, name, value) for name, value in relation.get_columns().items()))
