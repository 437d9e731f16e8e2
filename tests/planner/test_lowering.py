"""Derived properties, operator choice, and the output of `tidegate explain`."""

import json
import re

import pytest

import tidegate as tg
from support.cluster import ROOT, run_tidegate
from support.plans import BIDS, read_bids
from tidegate.planner.lowering import choose_operator
from tidegate.runtime.windows.columnar.sessions import ColumnarSessionOperator
from tidegate.runtime.windows.columnar.sliding import ColumnarSlidingOperator
from tidegate.runtime.windows.general.operator import WindowOperator
from tidegate.runtime.windows.general.specialized import (
    CountWindowOperator,
    SessionWindowOperator,
    SlidingWindowOperator,
)

TUMBLING, SLIDING, SESSION = tg.Tumbling("1s"), tg.Sliding("2s", every="1s"), tg.Session("1s")
WINDOW_KEY = ("auction", "window_start", "window_end")


def build_windows(assigner, trigger=None):
    windows = read_bids(tg.Job(), max_delay="0s").key_by("auction").window(assigner)
    return windows.trigger(trigger) if trigger else windows


@pytest.mark.parametrize(
    ("assigner", "trigger", "class_for_aggregates", "class_for_functions"),
    [
        (SLIDING, None, ColumnarSlidingOperator, SlidingWindowOperator),
        (TUMBLING, tg.EventTimeTrigger(), ColumnarSlidingOperator, SlidingWindowOperator),
        (SESSION, None, ColumnarSessionOperator, SessionWindowOperator),
        (tg.Global(), tg.PurgingTrigger(tg.CountTrigger(2)), CountWindowOperator, CountWindowOperator),
        (TUMBLING, tg.CountTrigger(2), WindowOperator, WindowOperator),
        (SLIDING, tg.CountTrigger(2), WindowOperator, WindowOperator),
    ],
)
def test_window_operator_class(assigner, trigger, class_for_aggregates, class_for_functions):
    windows = build_windows(assigner, trigger)

    assert choose_operator(windows.aggregate(count=tg.Count())._edges[0].node).factory.func is class_for_aggregates
    assert choose_operator(windows.reduce(max)._edges[0].node).factory.func is class_for_functions


@pytest.mark.parametrize(
    ("assigner", "trigger", "lateness", "expected"),
    [
        (TUMBLING, None, "0s", ("append", WINDOW_KEY)),
        (TUMBLING, None, "1s", ("upsert", WINDOW_KEY)),
        (TUMBLING, tg.CountTrigger(2), "0s", ("upsert", WINDOW_KEY)),
        (TUMBLING, tg.PurgingTrigger(tg.CountTrigger(2)), "0s", ("append", None)),
        (SESSION, None, "1s", ("retract", None)),
    ],
)
def test_changelog_mode_and_unique_key_of_a_window(assigner, trigger, lateness, expected):
    properties = build_windows(assigner, trigger).allowed_lateness(lateness).aggregate(count=tg.Count())._properties

    assert (properties.changelog_mode, properties.unique_key) == expected


def test_unique_key_and_time_column_last_while_their_columns_are_unchanged():
    bids = read_bids(tg.Job(), max_delay="0s")
    counts = build_windows(TUMBLING).allowed_lateness("1s").aggregate(count=tg.Count())

    assert bids.select("ts")._properties.time_attribute.column == "ts"
    assert bids.with_columns(ts=0)._properties.time_attribute.column is None
    assert counts.with_columns(count=0)._properties.unique_key == WINDOW_KEY
    assert counts.select("count")._properties.changelog_mode == "retract"
    assert counts.map(dict)._properties.changelog_mode == "append"


def test_job_spec_carries_chains_and_source_groups():
    job = tg.Job()
    left, right, other = (job.read(BIDS).name(name) for name in ("left", "right", "other"))
    left.union(right).print()
    other.print()

    spec, _ = job._build_job_spec()

    chains = [[step.name for step in chain.steps] for chain in spec.chains]
    assert chains == [["left"], ["right"], ["other", "print #2"], ["print"]]
    assert sorted(map(sorted, spec.source_groups)) == [["left", "right"], ["other"]]


def test_plan_can_be_deeper_than_the_recursion_limit():
    stream = read_bids(job := tg.Job())
    for _ in range(1500):
        stream = stream.map(abs)
    stream.print()

    assert job._build_physical_plan().steps[-2].name == "map abs #1500"


def test_explain_prints_the_plans_of_the_job_in_the_architecture_page(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()
    (script := tmp_path / "job.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    expected_nodes = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].splitlines()

    text = run_tidegate("explain", script).stdout
    plan = json.loads(run_tidegate("explain", "--json", script).stdout)

    logical_section, physical_section = text.split("Physical plan")
    assert re.findall(r"^  (\S.*)", logical_section, re.MULTILINE) == expected_nodes
    assert f"operator: {ColumnarSlidingOperator.__name__}" in physical_section
    assert (plan["name"], plan["parallelism"], len(plan["chains"])) == ("bids", 2, 2)
    assert plan["operators"]["revenue"] == [ColumnarSlidingOperator.__name__]
    assert plan["logical_plan"][-2]["unique_key"] == list(WINDOW_KEY)
