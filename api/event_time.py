"""Validates the arguments of `assign_time`, and builds its node."""

from tidegate.planner.logical import LogicalEdge, list_upstream_nodes
from tidegate.planner.nodes.connectors import Scan
from tidegate.planner.nodes.event_time import AssignTime
from tidegate.planner.validation import validate_fields
from tidegate.runtime.durations import Duration, parse_duration_ms
from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import Field, FieldLike
from tidegate.runtime.operators.time import WatermarkStrategy
from tidegate.runtime.time.timestamps import is_timestamp_compatible
from tidegate.runtime.time.watermarks import Ingestion, SourceTime, SourceWatermarks, WatermarkGenerator
from tidegate.runtime.time_representation import TimeUnit
from tidegate.runtime.windows.assigners import load_time_zone

type TimeField = FieldLike | Ingestion | SourceTime

_DEFAULT_IDLE_TIMEOUT = "10s"


def build_time_node(
    inputs: tuple[LogicalEdge, ...],
    time: TimeField,
    max_delay: Duration | None,
    watermarks: WatermarkGenerator | None,
    time_unit: TimeUnit | None,
    time_format: str | None,
    tz: str | None,
    idle_after: Duration | None,
    advance_when_idle: Duration | None,
    max_jump: Duration,
) -> AssignTime:
    scan = _find_only_scan(inputs)
    is_bounded, follows_scan, is_ingestion = scan.source.bounded, inputs[0].node is scan, isinstance(time, Ingestion)
    if inputs[0].properties.has_event_time:
        raise PlanError("This stream already has event time. Assign it once: in job.read or with assign_time.")
    if not follows_scan and (isinstance(time, SourceTime) or isinstance(watermarks, SourceWatermarks)):
        raise PlanError("tg.SourceTime() and tg.SourceWatermarks() must be given in job.read.")
    if watermarks is not None and not isinstance(watermarks, WatermarkGenerator):
        raise PlanError(f"`watermarks=` takes a tg.WatermarkGenerator, such as tg.Punctuated(...), not {watermarks!r}.")
    if (max_delay is not None) + (watermarks is not None) + is_ingestion > 1:
        raise PlanError("Give only one of max_delay, watermarks and time=tg.Ingestion().")
    if not is_bounded and max_delay is None and watermarks is None and not is_ingestion:
        raise PlanError(
            'An unbounded source needs `max_delay`: how far out of order its records may be, such as "5s". '
            'Windows wait that long. If timestamps never decrease, give max_delay="0s".'
        )
    if time_unit not in (None, "s", "ms", "us", "ns"):
        raise PlanError(f'time_unit is "s", "ms", "us" or "ns", not {time_unit!r}.')
    if tz:
        load_time_zone(tz)  # Raises for an unknown time zone.
    if is_ingestion and advance_when_idle is not None:
        raise PlanError("With time=tg.Ingestion(), the watermark already follows the clock. Remove advance_when_idle.")
    if idle_after is None and not is_bounded and not is_ingestion:
        idle_after = _DEFAULT_IDLE_TIMEOUT
    strategy = WatermarkStrategy(
        time=time if isinstance(time, Ingestion | SourceTime) else _build_time_field(time, inputs),
        max_delay=None if max_delay is None else parse_duration_ms(max_delay, "max_delay"),
        generator=watermarks,
        unit=time_unit,
        format=time_format,
        tz=tz,
        idle_after=None if idle_after is None else parse_duration_ms(idle_after, "idle_after", minimum=1),
        advance_when_idle=None
        if advance_when_idle is None
        else parse_duration_ms(advance_when_idle, "advance_when_idle", minimum=1),
        max_jump=parse_duration_ms(max_jump, "max_jump", minimum=1),
        is_unbounded=not is_bounded or idle_after is not None or advance_when_idle is not None,
        follows_source=follows_scan,
    )
    return AssignTime(inputs=inputs, strategy=strategy)


def _find_only_scan(inputs: tuple[LogicalEdge, ...]) -> Scan:
    """Return the source of `inputs`, which must reach it by a single path of forward edges."""
    scan, *transforms = list_upstream_nodes(edge.node for edge in inputs)
    for edges in (inputs, *(node.inputs for node in transforms)):
        if [edge.routing for edge in edges] != ["forward"]:
            raise PlanError(
                "Time cannot be assigned after a shuffle or union, where the order of records depends on timing. "
                "Give `time=` to job.read, or call assign_time before that step."
            )
    assert isinstance(scan, Scan)
    return scan


def _build_time_field(spec: FieldLike, inputs: tuple[LogicalEdge, ...]) -> Field:
    validate_fields([field := Field(spec)], inputs)
    schema = inputs[0].properties.schema
    if schema and isinstance(spec, str) and spec in schema and not is_timestamp_compatible(schema[spec]):
        raise PlanError(f"The time field {spec!r} holds {schema[spec]}. It needs datetimes, date text or numbers.")
    return field
