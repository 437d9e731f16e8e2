"""Comparisons, three-valued logic and conditional functions."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import polars as pl

from tidegate.planner.sql.casts import unify_values
from tidegate.planner.sql.functions.registry import (
    ANY,
    BOOLEAN,
    COMMON,
    FUNCTIONS,
    call_function,
    define_expression,
    define_function,
    define_macro,
)
from tidegate.planner.sql.types import is_unknown
from tidegate.planner.sql.values import Function, Value
from tidegate.runtime.scalar_calls import Step, evaluate_in_order

_define_predicate = partial(define_expression, result_type=pl.Boolean())

for _name, _compare in {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "IS NOT DISTINCT FROM": pl.Expr.eq_missing,
}.items():
    _define_predicate(_name, _compare, COMMON, COMMON)
_define_predicate("NOT", pl.Expr.not_, BOOLEAN)
_define_predicate("IS NULL", pl.Expr.is_null, ANY)


def _is_true(condition: pl.Expr) -> pl.Expr:
    return condition.fill_null(False)


def _is_false(condition: pl.Expr) -> pl.Expr:
    return ~condition.fill_null(True)


_define_predicate("IS TRUE", _is_true, BOOLEAN)
_define_predicate("IS FALSE", _is_false, BOOLEAN)


def _evaluate_lazily(
    operands: Sequence[Value],
    combine: Callable[[list[pl.Expr]], pl.Expr],
    is_decisive: Callable[[pl.Expr], pl.Expr],
    *,
    has_branches: bool = False,
) -> pl.Expr:
    """Return `combine(operands)`, in which no operand raises on a row where an earlier one is decisive.

    With `has_branches`, every second operand is the result of the one before it, and applies where that is true.
    """
    eager_result = combine([operand.expression for operand in operands])
    if not any(operand.can_raise for operand in operands[1:]):
        return eager_result
    steps, is_undecided = dict[str, Step](), pl.lit(True)
    results = [pl.col(f"operand {index}") for index in range(len(operands))]
    for index, operand in enumerate(operands):
        is_branch = has_branches and index % 2 == 1
        condition = is_undecided & results[index - 1] if is_branch else is_undecided
        steps[f"operand {index}"] = operand.expression, condition if index and operand.can_raise else None
        if is_branch or not has_branches:
            steps[f"is undecided {index}"] = is_undecided & ~is_decisive(results[index - is_branch]), None
            is_undecided = pl.col(f"is undecided {index}")
    columns = {name: None for operand in operands for name in operand.columns}
    dtype = operands[-1].dtype
    is_typed = not any(is_unknown(operand.dtype) for operand in operands)
    return evaluate_in_order(steps, combine(results), columns, dtype if is_typed else pl.dtype_of(eager_result))


def _combine_pairwise(combine: Callable[[pl.Expr, pl.Expr], pl.Expr], expressions: list[pl.Expr]) -> pl.Expr:
    while len(expressions) > 1:  # A balanced tree stays shallow.
        pairs = batched(expressions, 2, strict=False)
        expressions = [combine(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return expressions[0]


@define_function("AND", BOOLEAN, is_variadic=True, result_type=pl.Boolean())
def _build_and(*operands: Value) -> pl.Expr:
    return _evaluate_lazily(operands, partial(_combine_pairwise, operator.and_), _is_false)


@define_function("OR", BOOLEAN, is_variadic=True, result_type=pl.Boolean())
def _build_or(*operands: Value) -> pl.Expr:
    return _evaluate_lazily(operands, partial(_combine_pairwise, operator.or_), _is_true)


@define_function("COALESCE, IFNULL", COMMON, is_variadic=True)
def _build_coalesce(*operands: Value) -> pl.Expr:
    return _evaluate_lazily(operands, pl.coalesce, pl.Expr.is_not_null)


@define_function("IN", COMMON, COMMON, is_variadic=True, result_type=pl.Boolean())
def _build_in(value: Value, *members: Value) -> pl.Expr:
    if is_unknown(value.dtype) or not all(member.is_constant for member in members):
        return _combine_pairwise(operator.or_, [value.expression == member.expression for member in members])
    constants = pl.Series([member.constant for member in members], dtype=value.dtype)
    is_member = value.expression.is_in(constants.drop_nulls().implode())
    return pl.when(is_member).then(True) if constants.has_nulls() else is_member


def _coerce_case_operands(operands: Sequence[Value]) -> list[Value]:
    """The operands are a condition and a result for each WHEN, and then the result of ELSE."""
    *results, default = unify_values([*operands[1::2], operands[-1]])
    conditions = [BOOLEAN.coerce_value(condition, "A condition") for condition in operands[:-1:2]]
    return [*(operand for pair in zip(conditions, results) for operand in pair), default]


def _choose_branch(expressions: list[pl.Expr]) -> pl.Expr:
    chain: Any = pl
    for condition, result in batched(expressions[:-1], 2, strict=True):
        chain = chain.when(condition).then(result)
    return chain.otherwise(expressions[-1])  # type: ignore[no-any-return]


def _build_case(*operands: Value) -> pl.Expr:
    return _evaluate_lazily(operands, _choose_branch, _is_true, has_branches=True)


FUNCTIONS["CASE"] = Function("CASE", _build_case, _coerce_case_operands)
define_macro("IF", BOOLEAN, COMMON, COMMON)(FUNCTIONS["CASE"])


@define_function("NULLIF", ANY, ANY)
def _build_nullif(value: Value, other: Value) -> pl.Expr:
    return pl.when(~call_function("=", value, other).expression.fill_null(False)).then(value.expression)


def propagate_nulls(operands: Sequence[pl.Expr], result: pl.Expr) -> pl.Expr:
    return pl.when(pl.all_horizontal(operand.is_not_null() for operand in operands)).then(result)


define_expression("GREATEST", lambda *all_: propagate_nulls(all_, pl.max_horizontal(all_)), COMMON, is_variadic=True)
define_expression("LEAST", lambda *all_: propagate_nulls(all_, pl.min_horizontal(all_)), COMMON, is_variadic=True)


def negate_condition(condition: Value) -> Value:
    return call_function("NOT", condition)
