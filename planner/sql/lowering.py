"""Builds the logical nodes of a relation, with only the columns that the query reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from tidegate.connectors.memory import ListSource
from tidegate.planner.logical import LogicalEdge, LogicalNode
from tidegate.planner.nodes import stateless, tables, temporal
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.timestamp_columns import ExposeTime, ReassignTime
from tidegate.planner.sql.errors import SqlError, locate_errors
from tidegate.planner.sql.functions.registry import call_function
from tidegate.planner.sql.nested_keys import encode_key
from tidegate.planner.sql.relations import (
    Constants,
    Relation,
    Select,
    Table,
    UnionAll,
    Unnest,
    Where,
)
from tidegate.planner.sql.shared_values import find_shared_values, read_shared_columns
from tidegate.planner.sql.stream_tables import read_table_column
from tidegate.planner.sql.types import is_unknown
from tidegate.planner.sql.values import Value
from tidegate.runtime.fields import Field
from tidegate.runtime.projection import Projection
from tidegate.runtime.windows.aggregates import Count

type Edges = tuple[LogicalEdge, ...]

MAX_RELATIONS = 2000


class NodeBuilder:
    """Each relation's edges have at least the columns that its consumers read.

    `lowerings` has a function for each type of relation that needs time or state.
    """

    def __init__(
        self,
        add_node: Callable[[LogicalNode], None],
        lowerings: Mapping[type, Callable[[NodeBuilder, Any], Edges]],
        state_ttl_ms: int | None,
    ) -> None:
        self._add_node, self._lowerings = add_node, lowerings
        self._state_ttl_ms = state_ttl_ms
        self._required = defaultdict[str, set[str]](set)  # By digest.
        self._edges: dict[str, Edges] = {}
        self._shared_columns: dict[str, list[str]] = {}  # The subexpressions that a filter's edges still have.

    def build_relations(self, roots: Sequence[Relation]) -> list[Edges]:
        """Return the edges of each of `roots`, with exactly its columns. Equal relations share their nodes."""
        ordered = _list_relations(roots)
        for root in roots:
            self._required[root.digest] |= root.schema.keys()
        for relation in reversed(ordered):
            columns = relation.list_read_columns(self._required[relation.digest])
            for source in relation.inputs:
                self._required[source.digest] |= columns & source.schema.keys()
        return [self.build_columns(root, root.schema) for root in roots]

    def build_relation(self, relation: Relation) -> Edges:
        if relation.digest not in self._edges:
            with locate_errors(relation.offset):
                self._edges[relation.digest] = self._lower_relation(relation, self.get_required_columns(relation))
        return self._edges[relation.digest]

    def get_required_columns(self, relation: Relation) -> list[str]:
        return [name for name in relation.schema if name in self._required[relation.digest]]

    def list_input_columns(self, relation: Relation, source: Relation) -> list[str]:
        """Return the columns that `relation` reads from its input `source`, in an order that no edit changes."""
        return sorted(relation.list_read_columns(self._required[relation.digest]) & source.schema.keys())

    def build_columns(self, relation: Relation, names: Iterable[str]) -> Edges:
        return self.select_columns(self.build_relation(relation), list(names))

    def add_node(self, node: LogicalNode) -> Edges:
        if _has_unbounded_state(node):
            node = replace(node, state_ttl_ms=self._state_ttl_ms)  # type: ignore[call-arg]
        self._add_node(node)
        return (LogicalEdge(node),)

    def select_columns(self, edges: Edges, names: Sequence[str]) -> Edges:
        if all(edge.properties.is_tabular and list(edge.properties.schema or [None]) == names for edge in edges):
            return edges
        return self.add_projection(edges, {name: pl.col(name) for name in names})

    def add_projection(self, edges: Edges, expressions: Mapping[str, pl.Expr], method: Any = "select") -> Edges:
        return self.add_node(stateless.Project(inputs=edges, projection=build_projection(expressions, method)))

    def add_shuffle(self, edges: Edges, keys: tuple[Field, ...], input_index: int = 0) -> Edges:
        (edge,) = self.add_node(stateless.KeyBy(inputs=edges, keys=keys))
        return (replace(edge, routing="hash", input_index=input_index),)

    def align_timestamps(self, edges: Edges, relation: Relation, column: str) -> Edges:
        """Return `edges` with the timestamps of the time attribute `column`, or with none for processing time."""
        role = relation.time_roles.get(column)
        if role and role.kind == "event":
            if not role.lag_ms:
                return edges
            if not isinstance(relation.schema[column], pl.Datetime):
                raise SqlError(f"After an interval join, the time attribute {column} must be a TIMESTAMP.")
            return self.add_node(ReassignTime(inputs=edges, column=column, delay_ms=role.lag_ms))
        if any(edge.properties.has_event_time for edge in edges):
            return self.add_node(ReassignTime(inputs=edges, column=None))
        return edges

    def _lower_relation(self, relation: Relation, required: list[str]) -> Edges:
        match relation:
            case Table():
                return self._lower_table(relation, required)
            case Constants():
                source = ListSource[Any](relation.rows)
                return self.add_node(Scan(source=source, splits=tuple(source.splits())))
            case Select():
                return self._lower_select(relation, {name: relation.outputs[name] for name in required})
            case Where():
                return self._lower_where(relation)
            case UnionAll():
                edges = tuple(edge for source in relation.inputs for edge in self.build_columns(source, required))
                if len(edges) > MAX_RELATIONS:
                    raise SqlError(f"A union has more than the limit of {MAX_RELATIONS} inputs.")
                return edges
            case Unnest():
                edges = self.build_columns(relation.input, self.list_input_columns(relation, relation.input))
                return self.add_node(stateless.Explode(inputs=edges, columns=relation.columns))
        return self._lowerings[type(relation)](self, relation)

    def _lower_table(self, table: Table, required: list[str]) -> Edges:
        edges = table.edges
        conversions = {
            name: read_table_column(name, table.schema[name], edges)
            for name in required
            if name != table.timestamp_column
        }
        if not all(edge.properties.is_tabular for edge in edges) or any(
            not expression.meta.is_column() for expression in conversions.values()
        ):
            edges = self.add_projection(edges, conversions)
        if table.timestamp_column in required:
            edges = self.add_node(ExposeTime(inputs=edges, column=str(table.timestamp_column)))
        return edges

    def _lower_select(self, select: Select, outputs: Mapping[str, Value]) -> Edges:
        check_deterministic(outputs.values(), select.input)
        edges = self.build_relation(select.input)
        if all(value.column == name for name, value in outputs.items()):
            return edges
        available_names = self._shared_columns.get(select.input.digest, [])
        values = [read_shared_columns(value, available_names) for value in outputs.values()]
        edges, values, _ = self._add_shared_columns(edges, values)
        return self.add_projection(edges, {name: value.expression for name, value in zip(outputs, values)})

    def _lower_where(self, where: Where) -> Edges:
        check_deterministic(where.conditions, where.input)
        edges, (condition,), self._shared_columns[where.digest] = self._add_shared_columns(
            self.build_relation(where.input), [call_function("AND", *where.conditions)]
        )
        return self.add_node(stateless.Filter(inputs=edges, predicate=Field(condition.expression)))

    def _add_shared_columns(self, edges: Edges, values: list[Value]) -> tuple[Edges, list[Value], list[str]]:
        """Compute the expensive operands of `values` as columns. Also return `values` over those, and their names."""
        names: list[str] = []
        while shared := find_shared_values(values):
            expressions = {name: value.expression for name, value in shared.items()}
            edges = self.add_projection(edges, expressions, "with_columns")
            values = [read_shared_columns(value, shared) for value in values]
            names += shared
        return edges, values, names


def _has_unbounded_state(node: LogicalNode) -> bool:
    match node:
        case temporal.TopN():
            return not node.is_per_timestamp
        case temporal.OverAggregate():
            return node.frame.unit == "rows" or node.frame.size is None
    return isinstance(node, tables.TableNode | temporal.Deduplicate)


def build_projection(expressions: Mapping[str, pl.Expr], method: Any = "select") -> Projection:
    """A frame without columns has no rows, so an empty `select` gets a constant column."""
    if not expressions and method == "select":
        expressions = {"row": pl.repeat(True, pl.len())}
    return Projection(method, tuple((name, Field(expression)) for name, expression in expressions.items()))


def check_deterministic(values: Iterable[Value], source: Relation) -> None:
    """A deletion must compute the same values as the insertion that it reverts."""
    for value in values:
        if value.is_volatile and not source.is_append:
            raise SqlError(
                f"{value.text} differs on each call, so it cannot apply to a table whose rows change. "
                "Compute it before the GROUP BY or join, or in an aggregate, as in MAX(NOW())."
            )


def count_rows(name: str = "Count()") -> dict[str, Any]:
    return {name: Count()}


def build_key_fields(relation: Relation, names: Iterable[str]) -> tuple[Field, ...]:
    keys = map(relation.get_column, names)
    return tuple(Field(encode_key(key) if key.dtype.is_nested() else str(key.column)) for key in keys)


def cast_results(relation: Relation, names: Iterable[str]) -> dict[str, pl.Expr]:
    return {name: cast_column(name, relation.schema[name]) for name in names}


def cast_column(name: str, dtype: pl.DataType) -> pl.Expr:
    """Operators choose a result's type by its values, and the query needs the one that it was bound with."""
    return pl.col(name) if is_unknown(dtype) else pl.col(name).cast(dtype)


def _list_relations(roots: Sequence[Relation]) -> list[Relation]:
    """Return one relation for each digest, after its inputs."""
    ordered: dict[str, Relation] = {}

    def visit_relation(relation: Relation) -> None:
        if relation.digest not in ordered:
            for source in relation.inputs:
                visit_relation(source)
            ordered[relation.digest] = relation
            if len(ordered) > MAX_RELATIONS:
                raise SqlError(
                    f"The query has more than the limit of {MAX_RELATIONS} steps. Split it into several jobs."
                )

    for root in roots:
        visit_relation(root)
    return list(ordered.values())
