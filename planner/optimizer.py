"""The table of optimizer rules.

A rule is a pure function from plan to plan. Any subset of the rules gives the same results, late records and dead
letters. No rule adds, removes or renames a step with state, or changes the order of chains, so a checkpoint that was
written under one set of rules restores under any other.
"""

from collections.abc import Callable

from tidegate.planner.logical import LogicalPlan
from tidegate.planner.rules.column_pruning import prune_columns
from tidegate.planner.rules.filter_pushdown import push_down_filters
from tidegate.planner.rules.function_compilation import select_compiled_steps
from tidegate.planner.rules.pre_aggregation import insert_pre_aggregation
from tidegate.planner.rules.subplan_sharing import share_equal_subplans

type Rule = Callable[[LogicalPlan], LogicalPlan]

RULES: tuple[Rule, ...] = (
    push_down_filters,  # Before sharing, because a filter cannot pass a node that has another consumer.
    share_equal_subplans,
    insert_pre_aggregation,
    select_compiled_steps,
    prune_columns,  # Last, so that it accounts for every node that another rule adds.
)


def optimize_plan(plan: LogicalPlan) -> LogicalPlan:
    for rule in RULES:
        plan = rule(plan)
    return plan
