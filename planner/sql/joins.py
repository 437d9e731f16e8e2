"""The join relation, and the analysis of its conditions into keys, time bounds and a residual predicate."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Literal, NamedTuple

from tidegate.planner.logical import define_node
from tidegate.planner.sql.relations import Relation, Schema, TimeRole, collect_value_columns, get_reassigned_roles
from tidegate.planner.sql.values import Value

type JoinType = Literal["inner", "left", "right", "full", "semi", "anti"]

_MILLISECOND = timedelta(milliseconds=1)


class JoinKey(NamedTuple):
    left: Value
    right: Value
    is_null_safe: bool
    condition: Value


class TimeBounds(NamedTuple):
    """The rows of a pair have `lower_ms <= right time - left time <= upper_ms`."""

    lower_ms: int
    upper_ms: int
    time_columns: tuple[str, str] | None = None  # None for a window join, which compares the rows' timestamps.


@define_node
class Joined(Relation):
    """Its two inputs have no column name in common."""

    how: JoinType
    conditions: tuple[Value, ...] = ()
    as_of: str | None = None  # The left input's time attribute in FOR SYSTEM_TIME AS OF.

    @property
    def right(self) -> Relation:
        return self.inputs[1]

    @cached_property
    def keys(self) -> list[JoinKey]:
        return [
            JoinKey(left, right, condition.operator != "=", condition)
            for condition in self.conditions
            if condition.operator in ("=", "IS NOT DISTINCT FROM") and not condition.is_volatile
            for left, right in (condition.operands, condition.operands[::-1])
            if reads_only(left, self.input) and reads_only(right, self.right) and not left.dtype.is_nested()
        ]

    @cached_property
    def time_bounds(self) -> TimeBounds | None:
        if self.as_of or not (self.input.is_append and self.right.is_append):
            return None
        kinds = [
            (self.input.get_role_kind(key.left.column), self.right.get_role_kind(key.right.column)) for key in self.keys
        ]
        if ("window_start", "window_start") in kinds and ("window_end", "window_end") in kinds:
            return TimeBounds(0, 0)
        lowers, uppers = dict[tuple[str, str], int](), dict[tuple[str, str], int]()
        for (smaller, smaller_shift), (larger, larger_shift) in self._iter_time_inequalities():
            kinds = [
                (self.input.get_role_kind(a), self.right.get_role_kind(b))
                for a, b in ((smaller, larger), (larger, smaller))
            ]
            difference = smaller_shift - larger_shift
            if kinds[0] == ("event", "event"):
                lowers[smaller, larger] = max(difference, lowers.get((smaller, larger), difference))
            elif kinds[1] == ("event", "event"):
                uppers[larger, smaller] = min(-difference, uppers.get((larger, smaller), -difference))
        pairs = (pair for pair in lowers if pair in uppers)
        return next((TimeBounds(lowers[pair], max(lowers[pair], uppers[pair]), pair) for pair in pairs), None)

    def _iter_time_inequalities(self) -> Iterator[tuple[tuple[str, int], tuple[str, int]]]:
        """Yield each implied `column + shift <= column + shift`. The conditions are still tested on each pair."""
        for condition in self.conditions:
            if condition.operator in ("<", "<=", "=", ">=", ">"):
                first, second = map(_split_time_shift, condition.operands)
                if first and second and ">" not in condition.operator:
                    yield first, second
                if first and second and "<" not in condition.operator:
                    yield second, first

    @cached_property
    def schema(self) -> Schema:
        return self.input.schema if self.how in ("semi", "anti") else {**self.input.schema, **self.right.schema}

    @cached_property
    def time_roles(self) -> Mapping[str, TimeRole]:
        if self.as_of:
            is_lookup = self.input.get_role_kind(self.as_of) == "processing"
            return self.input.time_roles if is_lookup else get_reassigned_roles(self.input, self.as_of)
        if (bounds := self.time_bounds) is None:
            return {}
        roles = {}
        has_no_null_rows = self.how not in ("right", "full"), self.how in ("inner", "right")
        for index, lag_ms in enumerate((max(bounds.upper_ms, 0), max(-bounds.lower_ms, 0))):
            side, columns = self.inputs[index], bounds.time_columns
            for name, role in (get_reassigned_roles(side, columns[index]) if columns else side.time_roles).items():
                if has_no_null_rows[index] and (role.kind == "event" or not lag_ms):
                    roles[name] = role._replace(lag_ms=role.lag_ms + lag_ms)
        return roles

    @cached_property
    def is_append(self) -> bool:
        if self.as_of:
            return self.input.is_append
        has_no_retraction = self.how in ("inner", "semi") and self.input.is_append and self.right.is_append
        return has_no_retraction or self.time_bounds is not None

    def list_read_columns(self, required: set[str]) -> set[str]:
        is_event_time = self.input.get_role_kind(self.as_of) == "event"
        return (
            required
            | collect_value_columns(self.conditions)
            | ({self.as_of} if self.as_of and is_event_time else set())
        )


def reads_only(value: Value, relation: Relation) -> bool:
    return bool(value.columns) and value.columns.keys() <= relation.schema.keys()


def _split_time_shift(value: Value) -> tuple[str, int] | None:
    """Return the column and the milliseconds of `column + interval`, or None if `value` has another form."""
    if not value.dtype.is_temporal():
        return None
    if value.column is not None:
        return value.column, 0
    if (value.operator or "").startswith("CAST AS TIMESTAMP"):
        has_same_zone = getattr(value.operands[0].dtype, "time_zone", None) in (None, "UTC")
        return _split_time_shift(value.operands[0]) if has_same_zone else None
    if value.operator == "TIMESTAMPADD" and value.operands[1].is_constant:
        unit, count, time = value.operands
        sizes = {"SECOND": 1000, "MINUTE": 60_000, "HOUR": 3_600_000, "DAY": 86_400_000}
        if unit.constant in sizes and count.constant is not None and (inner := _split_time_shift(time)):
            return inner[0], inner[1] + count.constant * sizes[unit.constant]
    if value.operator in ("+", "-"):
        time, interval = sorted(value.operands, key=lambda operand: operand.is_constant)
        if isinstance(interval.constant, timedelta) and (inner := _split_time_shift(time)):
            return inner[0], inner[1] + interval.constant // _MILLISECOND * (1 if value.operator == "+" else -1)
    return None
