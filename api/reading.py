"""Starts a stream from a source."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tidegate.api.event_time import TimeField
from tidegate.api.stream import Stream
from tidegate.connectors.memory import ListSource
from tidegate.planner.logical import LogicalEdge
from tidegate.planner.nodes.connectors import Scan
from tidegate.runtime.errors import Outage, PlanError
from tidegate.runtime.source import Source
from tidegate.runtime.values.tables import is_table

if TYPE_CHECKING:
    from tidegate.api.job import Job


def add_source(
    job: Job, source: Any, time: TimeField | None, rate: float | None, time_options: Mapping[str, Any]
) -> Stream[Any]:
    is_readable = isinstance(source, Source | Iterable) or is_table(source)
    if isinstance(source, str | bytes | os.PathLike | Mapping) or not is_readable:
        raise PlanError(f'read takes a list or a source, such as tg.CsvSource("bids.csv"), not {source!r}.')
    if time is None and time_options:
        raise PlanError(f"read got {min(time_options)}= but no `time=`. Name the field that holds the event time.")
    if rate is not None and not (isinstance(rate, int | float) and rate > 0):
        raise PlanError(f"rate is a number of records a second, above 0, not {rate!r}.")
    source = source if isinstance(source, Source) else ListSource(source)
    try:
        splits = tuple(source.splits()) if source.bounded else ()
        job._plan_builder.add_node(node := Scan(source=source, splits=splits, rate=rate))
    except Outage as error:
        raise PlanError(str(error)) from None
    stream = Stream[Any](job, (LogicalEdge(node),))
    stream = stream if time is None else stream.assign_time(time, **time_options)
    return stream if source.upsert_key is None else stream.upsert(source.upsert_key)
