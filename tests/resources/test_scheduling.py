import random
from collections import Counter
from pathlib import Path

import pytest

import tidegate as tg
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.operators.source import SourceOperator, SourceScan
from tidegate.runtime.pacing import Pacer


class ScriptedSource(tg.Source):
    """Split `name` has `backlogs[name]` unread records. Each read takes 0.1 ms of virtual time."""

    bounded = False

    def __init__(self, backlogs):
        self.backlogs, self.now = backlogs, 1000.0

    def splits(self):
        return list(self.backlogs)

    def open(self, split, position, context):
        source = self

        class Reader(tg.Reader):
            def read(self, limit):
                source.now += 0.0001
                count = min(limit, source.backlogs[split], 10)
                source.backlogs[split] -= count
                return tg.Chunk([split] * count)

            def position(self):
                return None

        return Reader()


def start_source(backlogs):
    """Return a function that runs the source for some seconds. A split's watermark is its name, as an integer."""
    source = ScriptedSource(backlogs)
    context = OperatorContext("read", SubtaskContext("job", "run", 0, 0, 1, Path(), lambda: source.now), print)
    operator = SourceOperator(context, SourceScan(source))
    operator.open()

    def run_source(seconds):
        counts, deadline = Counter(), source.now + seconds
        while source.now < deadline:
            source.now = max(source.now + 0.0001, operator.deadline_ms / 1000)
            for batch in operator.on_deadline():
                if len(batch):
                    counts[batch.split_id] += len(batch)
                    context.splits[batch.split_id].watermarks["time"] = int(batch.split_id)
        return counts

    return run_source


def test_caught_up_splits_do_not_starve_a_split_with_a_higher_watermark():
    backlogs = {str(number): 1 for number in range(10_000)}
    run_source = start_source(backlogs)
    while any(backlogs.values()):
        run_source(1)
    run_source(4)  # Until a read of each split has returned nothing.

    backlogs.update({"9999": 15, "10000": 15})

    assert run_source(3) == {"9999": 15, "10000": 15}


def test_endless_backlog_has_priority_but_does_not_starve_other_splits():
    counts = start_source({"1": 10**12, "2": 10**12})(5)

    assert counts["1"] > 100 * counts["2"] and counts["2"] >= 40


@pytest.mark.parametrize("fixed_seconds", [0.15, 0.25, 2])
@pytest.mark.parametrize("contention", [1, 3])
def test_fixed_cost_does_not_collapse_the_batch_size(fixed_seconds, contention):
    for seed in range(20):
        pacer, rng, limits = Pacer(), random.Random(seed), []
        for _ in range(200):
            pacer.record_increment((fixed_seconds + pacer.row_limit * 1e-5) * rng.uniform(1, contention))
            limits.append(pacer.row_limit)

        assert sum(limits[100:]) / 100 > 1000, seed


@pytest.mark.parametrize("row_seconds", [0.001, 0.1])
def test_per_record_cost_bounds_the_batch_duration(row_seconds):
    pacer, rng, durations = Pacer(), random.Random(0), []
    for _ in range(20):
        pacer.record_increment(pacer.row_limit * 1e-6)
    for _ in range(500):
        durations.append(pacer.row_limit * row_seconds * rng.uniform(1, 2))
        pacer.record_increment(durations[-1])

    assert sum(durations[1:]) / len(durations) < 0.5 and max(durations[1:]) < 3
