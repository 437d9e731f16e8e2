"""Places each condition as close to the tables as its meaning allows."""

import math
from dataclasses import replace
from decimal import Decimal

from tidegate.planner.sql.joins import Joined, JoinType, reads_only
from tidegate.planner.sql.relations import Ranked, Relation, Select, Unnest, Where
from tidegate.planner.sql.values import Value, iter_conjuncts, substitute_columns

_MIRRORED_OPERATORS = {"=": "=", ">": "<", ">=": "<=", "<": ">", "<=": ">="}


def add_filter(relation: Relation, condition: Value) -> Relation:
    for conjunct in iter_conjuncts(condition):
        relation = _push_condition(relation, conjunct) or _append_condition(relation, conjunct)
    return relation


def _append_condition(relation: Relation, condition: Value) -> Relation:
    if isinstance(relation, Where):
        return replace(relation, conditions=(*relation.conditions, condition))
    return Where(inputs=(relation,), conditions=(condition,))


def _is_movable(condition: Value) -> bool:
    """A condition that can raise must not see the rows that an earlier condition or a join removes."""
    return not (condition.can_raise or condition.is_volatile)


def _push_condition(relation: Relation, condition: Value) -> Relation | None:
    """Return `relation` with `condition` applied inside it, or None if it can only be applied to its output."""
    match relation:
        case Joined(how="inner") if not (reads_only(condition, relation.input) and relation.as_of):
            return add_join_condition(relation, condition)
        case _ if not _is_movable(condition):
            return None
        case Joined():
            for index, types in enumerate((("inner", "left", "semi", "anti"), ("right",))):
                if relation.how in types and reads_only(condition, relation.inputs[index]):
                    return _filter_input(relation, index, condition)
        case Where() if pushed := _push_condition(relation.input, condition):
            return replace(relation, inputs=(pushed,))
        case Select() if all(relation.outputs[name].column is not None for name in condition.columns):
            return _filter_input(relation, 0, substitute_columns(condition, relation.outputs))
        case Unnest() if condition.columns.keys().isdisjoint(relation.columns):
            return _filter_input(relation, 0, condition)
        case Ranked() if (limit := _find_rank_limit(condition, relation.column)) is not None:
            limited = replace(relation, limit=max(min(limit, relation.limit or limit), 1))
            is_implied = limit >= 1 and (condition.operator not in ("=", "IN") or limit == 1)
            return limited if is_implied else _append_condition(limited, condition)
    return None


def _filter_input(relation: Relation, index: int, condition: Value) -> Relation:
    inputs = list(relation.inputs)
    inputs[index] = add_filter(inputs[index], condition)
    return replace(relation, inputs=tuple(inputs))


def add_join_condition(join: Joined, condition: Value) -> Relation:
    """Return `join` with `condition` in its ON clause, or as a filter on an input whose unmatched rows are dropped."""
    droppable_types: list[tuple[JoinType, ...]] = [("inner", "right", "semi"), ("inner", "left", "semi", "anti")]
    for index, types in enumerate(droppable_types):
        is_versioned = index == 1 and join.as_of  # A filter on the versions would expose an older one.
        if (
            join.how in types
            and reads_only(condition, join.inputs[index])
            and _is_movable(condition)
            and not is_versioned
        ):
            return _filter_input(join, index, condition)
    return replace(join, conditions=(*join.conditions, condition))


def _find_rank_limit(condition: Value, column: str) -> int | None:
    """Return the largest rank that `condition` allows, if it compares `column` with constants."""
    operator, operands = condition.operator or "", condition.operands
    if operator in _MIRRORED_OPERATORS and operands[0].is_constant:
        operator, operands = _MIRRORED_OPERATORS[operator], operands[::-1]
    if operator not in ("=", "IN", "<", "<=") or operands[0].column != column:
        return None
    if not all(isinstance(bound.constant, int | Decimal | float) for bound in operands[1:]):
        return None
    largest = max(bound.constant for bound in operands[1:])
    return int(math.ceil(largest) - 1 if operator == "<" else math.floor(largest))
