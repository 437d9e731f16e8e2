"""The job. This module does not import the engine, so that the first `Job` can spawn its workers before it does."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from tidegate.api.tracebacks import install_exception_hook
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.imports import pause_garbage_collection
from tidegate.taskmanager.spawning import prestart_workers

if TYPE_CHECKING:
    import polars as pl

    from tidegate.api.event_time import TimeField
    from tidegate.api.stream import Stream
    from tidegate.planner.physical import PhysicalPlan
    from tidegate.runtime.rows import Row
    from tidegate.runtime.source import Source
    from tidegate.runtime.wire.code_bundle import ExecutablePlan
    from tidegate.runtime.wire.messages import JobSpec
    from tidegate.runtime.wire.status import JobStatus


class Job:
    """A dataflow from sources to sinks.

    `name` (by default the script's) identifies the job to commands and later runs. `parallelism` is the number of
    worker processes. `checkpoint_every` is the checkpoint interval, or None for a checkpoint only at the end. A
    checkpoint is aborted after `checkpoint_timeout`. A failing job is restarted until `give_up_after` passes without
    a checkpoint. A worker that spends `stuck_after` in one call of a function is replaced. With
    `on_error="dead_letters"`, a record that cannot be read or makes a function raise goes there, and the job continues.
    A worker keeps about `state_memory_mb` of state in memory, and spills the rest to disk.
    With `compile=False`, Python functions always run in CPython.
    `trace` prints each watermark and timer. `batch_size` fixes the size of batches, for tests.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        parallelism: int = 1,
        checkpoint_every: Duration | None = "1s",
        checkpoint_timeout: Duration = "5m",
        give_up_after: Duration = "10m",
        stuck_after: Duration = "5m",
        on_error: Literal["fail", "dead_letters"] = "fail",
        trace: bool = False,
        batch_size: int | None = None,
        state_memory_mb: int = 512,
        compile: bool = True,
    ) -> None:
        install_exception_hook()
        if "tidegate.cluster.launch" not in sys.modules and isinstance(parallelism, int):
            prestart_workers(parallelism)
            with pause_garbage_collection():
                import_module("tidegate.api.reading")
        from tidegate.api.execution import validate_parallelism
        from tidegate.planner.builder import PlanBuilder
        from tidegate.runtime.home import encode_directory_name
        from tidegate.runtime.wire.messages import JobConfig

        self.name = Path(getattr(sys.modules["__main__"], "__file__", None) or "job").stem if name is None else name
        if (
            not isinstance(self.name, str)
            or not self.name.isprintable()
            or not 0 < len(encode_directory_name(self.name)) <= 200
        ):
            raise PlanError(f"A job's name is a short line of text, not {self.name!r}.")
        if on_error not in ("fail", "dead_letters"):
            raise PlanError(f'on_error is "fail" or "dead_letters", not {on_error!r}.')
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise PlanError(f"batch_size is a number of records, at least 1, not {batch_size!r}.")
        if not isinstance(state_memory_mb, int) or state_memory_mb < 0:
            raise PlanError(f"state_memory_mb is an integer number of megabytes, not {state_memory_mb!r}.")
        self._config = JobConfig(
            validate_parallelism(parallelism),
            None
            if checkpoint_every is None
            else parse_duration_ms(checkpoint_every, "checkpoint_every", minimum=1) / 1000,
            parse_duration_ms(checkpoint_timeout, "checkpoint_timeout", minimum=1) / 1000,
            parse_duration_ms(give_up_after, "give_up_after") / 1000,
            parse_duration_ms(stuck_after, "stuck_after", minimum=1000) / 1000,
            *(on_error == "dead_letters", trace, batch_size),
            state_memory=state_memory_mb << 20,
        )
        self._plan_builder, self._allows_compilation = PlanBuilder(), compile

    @overload
    def read(self, source: pl.DataFrame, time: TimeField | None = None, **options: Any) -> Stream[Row]: ...
    @overload
    def read[T](self, source: Source[T] | Iterable[T], time: TimeField | None = None, **options: Any) -> Stream[T]: ...

    def read(
        self,
        source: Source[Any] | Iterable[Any] | pl.DataFrame,
        time: TimeField | None = None,
        *,
        rate: float | None = None,
        **time_options: Any,
    ) -> Stream[Any]:
        """Start a stream from a source, a list, or a Polars, pandas or Arrow table.

        `time` and the other options, such as `max_delay`, are those of `Stream.assign_time`. `rate` limits the
        records per second, to replay a file in real time.
        """
        from tidegate.api.reading import add_source

        return add_source(self, source, time, rate, time_options)

    def sql(
        self,
        query: str,
        /,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        parameters: Mapping[str, Any] | Sequence[Any] | None = None,
        **tables: Stream[Any],
    ) -> Stream[Row]:
        """Return the result of a Flink SQL query, in which each keyword argument names a stream as a table.

        `functions` are Python scalar functions by name. `parameters` are the values of `:name` or `?` placeholders.
        """
        from tidegate.api.sql.query import add_query

        return add_query(self, query, functions, parameters, tables)

    def run(self, *, inline: bool = False, resume: bool = False, fresh: bool = False) -> JobStatus:
        """Run the job to its end, and return its status. It raises `JobFailed` if the job does not finish.

        An unfinished, unchanged job resumes from its last checkpoint. `resume` does so for a changed one too, and
        `fresh` deletes the output of earlier runs and starts over. `inline` runs in this process, for a debugger.
        """
        from tidegate.api.execution import run_job

        return run_job(self, inline=inline, resume=resume, fresh=fresh)

    def _build_physical_plan(self) -> PhysicalPlan:
        from tidegate.api.execution import plan_job

        return plan_job(self)

    def _build_job_spec(self) -> tuple[JobSpec, ExecutablePlan]:
        """Return the job as the simulator takes it, unaffected by command-line flags."""
        from tidegate.api.execution import build_simulated_spec

        return build_simulated_spec(self)
