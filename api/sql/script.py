"""Builds one job from a Flink SQL script."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from sqlglot import exp

from tidegate.api.job import Job
from tidegate.api.sql.options import Options
from tidegate.api.sql.query import build_streams
from tidegate.api.sql.tables import DeclaredTable, describe_columns
from tidegate.planner.sql.errors import ErrorReporter, SqlError, get_offset, locate_errors, suggest_name
from tidegate.planner.sql.queries import plan_query, select_named_columns
from tidegate.planner.sql.relations import Relation, UnionAll
from tidegate.planner.sql.scope import Environment
from tidegate.planner.sql.statements import CreateTable, CreateView, Drop, Insert, Option, Statement, parse_script

# These accept only the value that describes what the engine always does.
_FIXED_SETTINGS = {
    "execution.runtime-mode": "streaming",
    "execution.checkpointing.mode": "exactly_once",
    "table.local-time-zone": "utc",
    "table.exec.mini-batch.enabled": "true",
    "sql-client.execution.result-mode": "tableau",
}
_JOB_DURATIONS = {
    "execution.checkpointing.interval": "checkpoint_every",
    "execution.checkpointing.timeout": "checkpoint_timeout",
}
_OTHER_SETTINGS = "pipeline.name", "parallelism.default", "table.exec.state.ttl", "table.exec.source.idle-timeout"


def build_script_job(text: str, name: str, origin: str = "the script") -> Job:
    """Return the job of all INSERT statements in `text`. It is named `name`, unless the script sets a name."""
    with ErrorReporter(text, origin):
        statements = parse_script(text)
        settings = Options(each for each in statements if isinstance(each, Option))
        options = [option for each in statements if isinstance(each, CreateTable) for option in each.options]
        ignores_errors = any(key.endswith("ignore-parse-errors") and text.lower() == "true" for key, text, _ in options)
        job = _create_job(name, settings, ignores_errors)
        script = _ScriptPlanner(job, settings.get_duration("table.exec.source.idle-timeout"))
        for statement in statements:
            script.add_statement(statement)
        script.write_results(settings.get_duration_ms("table.exec.state.ttl") or None)
        return job


def _create_job(name: str, settings: Options, ignores_parse_errors: bool) -> Job:
    settings.check_keys([*_OTHER_SETTINGS, *_JOB_DURATIONS, *_FIXED_SETTINGS], "SET")
    for key, value in _FIXED_SETTINGS.items():
        settings.get_choice(key, [value], value)
    options: dict[str, Any] = {
        argument: settings.get_duration(key) for key, argument in _JOB_DURATIONS.items() if settings.get(key)
    }
    if settings.get("parallelism.default"):
        options["parallelism"] = settings.get_integer("parallelism.default")
    on_error: Any = "dead_letters" if ignores_parse_errors else "fail"
    return Job(settings.get("pipeline.name") or name, on_error=on_error, **options)


class _ScriptPlanner:
    def __init__(self, job: Job, idle_timeout: str | None) -> None:
        self._job, self._idle_timeout = job, idle_timeout
        self._relations: dict[str, Callable[[], Relation]] = {}
        self._tables: dict[str, DeclaredTable] = {}
        self._inserts = defaultdict[DeclaredTable, list[Relation]](list)
        self._offsets: dict[DeclaredTable, int | None] = {}  # Of each table's first INSERT.
        self._printed: list[Relation] = []

    def add_statement(self, statement: Statement) -> None:
        environment = Environment(dict(self._relations))
        match statement:
            case CreateTable(name=name) | CreateView(name=name) if name.name in self._relations:
                if not statement.may_exist:
                    raise SqlError(f"A table or view named {name.name!r} already exists.", name)
            case CreateTable(name=name, query=query) if query is not None:
                rows = plan_query(query, environment)
                self._declare_table(replace(statement, columns=describe_columns(rows)))
                self._insert_rows(Insert(name, [], query), rows)
            case CreateTable(like=like):
                self._declare_table(statement.inherit_from(self._get_table(like).definition) if like else statement)
            case CreateView(name=name):
                view = select_named_columns(plan_query(statement.query, environment), statement.columns)
                self._relations[name.name] = lambda: view
            case Drop(name=name):
                self._tables.pop(name.name, None)
                if self._relations.pop(name.name, None) is None and not statement.may_be_absent:
                    raise SqlError(f"There is no table or view {name.name!r}. Add IF EXISTS.", name)
            case Insert(table=None):
                self._printed.append(plan_query(statement.query, environment))
            case Insert():
                self._insert_rows(statement, plan_query(statement.query, environment))

    def _declare_table(self, definition: CreateTable) -> None:
        table = self._tables[definition.name.name] = DeclaredTable(definition)
        self._relations[table.name] = cache(partial(table.read_relation, self._job, self._idle_timeout))

    def _get_table(self, name: exp.Expr) -> DeclaredTable:
        if name.name not in self._tables:
            raise SqlError(f"There is no table {name.name!r}.{suggest_name(name.name, self._tables, 'tables')}", name)
        return self._tables[name.name]

    def _insert_rows(self, insert: Insert, rows: Relation) -> None:
        assert insert.table is not None
        table = self._get_table(insert.table)
        with locate_errors(insert.table):
            self._inserts[table].append(table.conform_rows(rows, insert))
        self._offsets.setdefault(table, get_offset(insert.table))

    def write_results(self, state_ttl_ms: int | None) -> None:
        if not self._inserts and not self._printed:
            raise SqlError("The script has no INSERT INTO or SELECT, so there is nothing to run.")
        unions = [UnionAll(inputs=tuple(relations)) for relations in self._inserts.values()]
        streams = build_streams(self._job, [*unions, *self._printed], state_ttl_ms)
        for table, stream in zip(self._inserts, streams):
            with locate_errors(self._offsets[table]):
                table.write_stream(stream)
        for stream in streams[len(unions) :]:
            stream.print()
