"""Runs seeded random plans without rules, with a random subset of the rules, and with all of them."""

import random
from collections import Counter

import polars as pl
import pytest

import tidegate as tg
from support.plans import build_plan
from tidegate.connectors.memory import ListSource
from tidegate.planner import optimizer
from tidegate.planner.printing import format_logical_plan

SEEDS = range(20)
ALL_RULES = optimizer.RULES
ROW_COUNT = 120
LABELS = ListSource(pl.DataFrame({"key": [0, 1], "label": ["zero", "one"]}))

# Each keeps the columns ts, key and value.
TRANSFORMS = [
    lambda stream: stream.filter(tg.col("value") > 20),
    lambda stream: stream.filter((tg.col("key") != 2) | tg.col("value").is_null()),
    lambda stream: stream.filter(lambda row: row.ts % 7),
    lambda stream: stream.with_columns(doubled=tg.col("value") * 2),
    lambda stream: stream.with_columns(value=tg.col("value") - 15),
    lambda stream: stream.with_columns(doubled=tg.col("ts") * 2).filter(tg.col("value") < 90),
    lambda stream: stream.select("ts", "key", "value"),
    lambda stream: stream.lookup(LABELS, on="key").filter(tg.col("value") != 50),
    lambda stream: stream.lookup(LABELS, on="key", how="inner"),
]
ASSIGNERS = [tg.Tumbling("20ms"), tg.Sliding("30ms", every="10ms"), tg.Session("4ms")]


def write_input(seed, directory):
    """Write out-of-order events as Parquet, because that reader omits pruned columns."""
    rng = random.Random(seed)
    columns = {
        "ts": [2 * index - rng.choice([0, 0, 0, 3, 12, 60]) for index in range(ROW_COUNT)],
        "key": [rng.randrange(4) for _ in range(ROW_COUNT)],
        "value": [rng.choice([None, *range(0, 100, 10)]) for _ in range(ROW_COUNT)],
        "unused": [f"row {index}" for index in range(ROW_COUNT)],
    }
    pl.DataFrame(columns).write_parquet(path := directory / f"events-{seed}.parquet")
    return path


def build_random_job(seed, input_path):
    """Return a job, and a stream of (output name, record) pairs with all its results and late records."""
    rng = random.Random(seed)
    job = tg.Job(parallelism=rng.choice([1, 2]), batch_size=rng.choice([None, 25]))
    events = job.read(tg.ParquetSource(input_path))
    if rng.random() < 0.2:
        events = rng.choice(TRANSFORMS)(events)
    events = events.assign_time("ts", time_unit="ms", max_delay="5ms")
    common_transforms = rng.choices(TRANSFORMS, k=rng.randint(0, 1))
    outputs = {}
    for branch in range(rng.randint(1, 3)):
        stream = events
        for transform in common_transforms + rng.choices(TRANSFORMS, k=rng.randint(0, 2)):
            stream = transform(stream)
        if rng.random() < 0.15:
            outputs[f"rows {branch}"] = stream.select("key", "value")
            continue
        if rng.random() < 0.2:
            stream = stream.select("ts", "key", "value").union(events.select("ts", "key", "value"))
        windows = stream.key_by("key").window(rng.choice(ASSIGNERS)).side_output_late_data(tg.SideOutput("late"))
        windows.allowed_lateness(rng.choice(["0ms", "0ms", "15ms"]))
        results = windows.aggregate(count=tg.Count(), total=tg.Sum("value"))
        outputs[f"results {branch}"] = results
        outputs[f"late {branch}"] = results.get_side_output(tg.SideOutput("late"))
    first, *others = (stream.map(lambda row, name=name: (name, repr(row))) for name, stream in outputs.items())
    return job, first.union(*others)


def run_with_rules(rules, seed, input_path, monkeypatch):
    """Return the job's records, and the name and definition of each step that has state."""
    monkeypatch.setattr(optimizer, "RULES", rules)
    job, output = build_random_job(seed, input_path)
    records = Counter(output.collect(inline=True))
    output.print()
    steps = job._build_physical_plan().steps
    return records, [(step.name, step.definition) for step in steps if step.keyed or step.kind != "transform"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(3)
def test_any_subset_of_the_rules_gives_equal_results_and_late_records(seed, tmp_path, monkeypatch):
    rng, input_path = random.Random(f"rules {seed}"), write_input(seed, tmp_path)
    subset = [rule for rule in ALL_RULES if rng.random() < 0.5]

    expected = run_with_rules([], seed, input_path, monkeypatch)

    assert run_with_rules(subset, seed, input_path, monkeypatch) == expected
    assert run_with_rules(ALL_RULES, seed, input_path, monkeypatch) == expected


@pytest.mark.parametrize("rule", ALL_RULES)
def test_each_rule_changes_several_of_the_random_plans(rule, tmp_path):
    input_path, changed_count = write_input(0, tmp_path), 0
    for seed in SEEDS:
        job, output = build_random_job(seed, input_path)
        output.print()
        plan = build_plan(job)
        before, after = ((list(format_logical_plan(each)), each.compiled_steps) for each in (plan, rule(plan)))
        changed_count += before != after

    assert changed_count >= 5


def test_random_jobs_have_late_records_with_all_columns(tmp_path):
    outputs = (build_random_job(seed, write_input(seed, tmp_path))[1].collect(inline=True) for seed in SEEDS)

    assert any(name.startswith("late") and "unused" in row for output in outputs for name, row in output)
