"""Adds the steps of a query to a job."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from sqlglot import exp

from tidegate.api.stream import Stream
from tidegate.planner.sql.errors import ErrorReporter
from tidegate.planner.sql.group_lowering import lower_grouping, lower_window_table
from tidegate.planner.sql.join_lowering import lower_join
from tidegate.planner.sql.joins import Joined
from tidegate.planner.sql.lowering import Edges, NodeBuilder
from tidegate.planner.sql.over_lowering import lower_over, lower_ranking
from tidegate.planner.sql.parsing import bind_parameters, parse_query
from tidegate.planner.sql.queries import plan_query
from tidegate.planner.sql.relations import Grouped, Over, Ranked, Relation, Windowed
from tidegate.planner.sql.scope import Environment
from tidegate.planner.sql.stream_tables import build_table
from tidegate.runtime.errors import PlanError
from tidegate.runtime.rows import Row

if TYPE_CHECKING:
    from tidegate.api.job import Job

_LOWERINGS: dict[type, Callable[[NodeBuilder, Any], Edges]] = {
    Windowed: lower_window_table,
    Grouped: lower_grouping,
    Over: lower_over,
    Ranked: lower_ranking,
    Joined: lower_join,
}


def add_query(
    job: Job,
    text: str,
    functions: Mapping[str, Callable[..., Any]] | None,
    parameters: Mapping[str, Any] | Sequence[Any] | None,
    tables: Mapping[str, Stream[Any]],
) -> Stream[Row]:
    if not isinstance(text, str):
        raise PlanError(f"sql takes the text of a query, not {type(text).__name__}.")
    for name, stream in tables.items():
        if not isinstance(stream, Stream) or stream._job is not job:
            raise PlanError(f"The table {name!r} must be a stream of this job, such as the result of job.read(...).")
    if not isinstance(functions := functions or {}, Mapping) or not all(map(callable, functions.values())):
        raise PlanError('functions takes a dict of Python functions by name, such as {"slug": make_slug}.')
    with ErrorReporter(text):
        query = parse_query(text)
        names = sorted({identifier.name for identifier in query.find_all(exp.Identifier)})
        environment = Environment(
            {name: cache(partial(build_table, name, stream._edges, names)) for name, stream in tables.items()},
            {name.upper(): function for name, function in functions.items()},
            bind_parameters(query, parameters),
            allows_compilation=job._allows_compilation,
        )
        return build_streams(job, [plan_query(query, environment)])[0]


def build_streams(job: Job, relations: Sequence[Relation], state_ttl_ms: int | None = None) -> list[Stream[Row]]:
    builder = NodeBuilder(job._plan_builder.add_node, _LOWERINGS, state_ttl_ms)
    return [Stream(job, edges) for edges in builder.build_relations(relations)]
