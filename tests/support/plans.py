"""A small table, and helpers that build and print plans over it."""

import textwrap

import polars as pl

from tidegate.planner.printing import format_logical_plan

BIDS = pl.DataFrame({"ts": [1, 2, 3], "auction": [7, 7, 8], "price": [50, 200, 300], "bidder": ["a", "b", "c"]})


def read_bids(job, **time_options):
    """Read BIDS as the step "bids", with event time if there are `time_options`."""
    stream = job.read(BIDS, time="ts", time_unit="ms", **time_options) if time_options else job.read(BIDS)
    return stream.name("bids")


def build_plan(job):
    """Return the logical plan of `job` before any rule."""
    return job._plan_builder.build_plan(dead_letter_errors=job._config.dead_letter_errors)


def assert_plan(plan, expected):
    assert list(format_logical_plan(plan)) == textwrap.dedent(expected).strip().splitlines()


def assert_rule_does_not_apply(rule, job):
    plan = build_plan(job)
    assert list(format_logical_plan(rule(plan))) == list(format_logical_plan(plan))
