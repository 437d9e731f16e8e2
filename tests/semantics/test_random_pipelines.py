"""Random pipelines of unions, joins and chained windows have one result at every batch size and parallelism.

TIDEGATE_PIPELINE_SEEDS sets the number of pipelines, for a long run.
"""

import os
import random
from collections import Counter

import polars as pl
import pytest
from semantics.drivers import PartitionedSource, collect_inline

import tidegate as tg

SEED_COUNT = int(os.environ.get("TIDEGATE_PIPELINE_SEEDS", "10"))
SCHEMA = {"key": pl.Int64, "time": pl.Int64, "value": pl.Int64}


def generate_split(rng):
    """Return records that are dense in time, so that they often tie with watermarks and window bounds."""
    times = [n + rng.choice([0, 0, 0, 1, 3, -1, -2, -4, -9]) for n in range(0, 40, rng.choice([1, 2, 3]))]
    return pl.DataFrame([(rng.randrange(3), time, rng.randint(1, 99)) for time in times], SCHEMA, orient="row")


def make_record(key, value):
    return {"key": key, "value": value % 1009}


def update_digest(record, ctx, digest=tg.ValueState()):
    digest.update(((digest.value() or 0) * 31 + record["value"]) % 1009)
    yield make_record(ctx.key, digest.value())


class PipelineBuilder:
    """Builds the same pipeline for the same seed. Every stream has records with `key` and `value`."""

    def __init__(self, job, seed, chunk_seed):
        self.job, self.rng, self.chunk_seed = job, random.Random(seed), chunk_seed
        self.observed_streams = []

    def build_outputs(self):
        """Return one stream with the results and late records of all steps, each with its step and timestamp."""
        self.add_window(self.build_stream(depth=2))
        first, *others = (
            stream.process(lambda record, ctx, index=index: [(index, ctx.timestamp, repr(record))])
            for index, stream in enumerate(self.observed_streams)
        )
        return first.union(*others)

    def build_stream(self, depth):
        if depth == 0:
            return self.add_source()
        stream = self.build_stream(depth - 1)
        steps = [self.add_window] * 3 + [self.add_union, self.add_branches, self.add_interval_join, self.add_co_group]
        step = self.rng.choice([*steps, self.add_rebalance, self.add_ordered_process])
        return step(stream)

    def add_source(self):
        splits = [generate_split(self.rng) for _ in range(self.rng.choice([1, 1, 2, 3]))]
        max_delay = self.rng.choice(["0ms", "0ms", "2ms"])
        source = PartitionedSource(splits, self.chunk_seed)
        return self.job.read(source, time="time", time_unit="ms", max_delay=max_delay).select("key", "value")

    def add_union(self, stream):
        return stream.union(self.build_stream(self.rng.choice([0, 0, 1])))

    def add_branches(self, stream):
        return stream.filter(tg.col("value") % 2 == 0).union(stream.filter(tg.col("value") % 2 == 1))

    def add_rebalance(self, stream):
        return stream.rebalance()

    def add_ordered_process(self, stream):
        """The function depends on order, so its input is a source. Derived records with equal timestamps have none."""
        keyed = self.add_source().union(self.add_source()).key_by("key")
        return stream.union(self.observe_stream(keyed.process(update_digest, in_order=True)))

    def add_interval_join(self, stream):
        other = self.rng.choice([stream, self.add_source()])
        lower, upper = (f"{bound}ms" for bound in sorted(self.rng.choices(range(-2, 3), k=2)))
        joined = stream.key_by("key").interval_join(other.key_by("key")).between(lower, upper)
        pairs = joined.process(lambda left, right, ctx: [make_record(left["key"], left["value"] * right["value"])])
        return self.observe_stream(pairs)

    def add_co_group(self, stream):
        def subtract_sums(lefts, rights):
            total = sum(left["value"] for left in lefts) - sum(right["value"] for right in rights)
            return [make_record((lefts or rights)[0]["key"], total)]

        grouped = stream.co_group(self.add_source()).where("key").equal_to("key")
        return self.observe_stream(grouped.window(self.choose_assigner()).apply(subtract_sums))

    def add_window(self, stream):
        late = tg.SideOutput("late")
        key = self.rng.choice([tg.col("key"), tg.col("key") % 2, lambda record: record["key"] % 2])
        windows = stream.key_by(key).window(self.choose_assigner()).side_output_late_data(late)
        windows = windows.allowed_lateness(self.rng.choice(["0ms", "0ms", "4ms"]))
        results = self.observe_stream(windows.aggregate(value=tg.Sum("value")))
        self.observe_stream(results.get_side_output(late))
        return results.select("key", "value")

    def choose_assigner(self):
        size, other = (f"{self.rng.choice([1, 2, 2, 4, 4, 6])}ms" for _ in range(2))
        return self.rng.choice([tg.Tumbling(size), tg.Sliding(size, every=other), tg.Session(size), tg.Session(other)])

    def observe_stream(self, stream):
        self.observed_streams.append(stream)
        return stream


def run_pipeline(seed, parallelism, batch_size, chunk_seed=None):
    job = tg.Job(parallelism=parallelism, batch_size=batch_size)
    return Counter(collect_inline(PipelineBuilder(job, seed, chunk_seed).build_outputs()))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.sampled(3)
def test_results_are_independent_of_batch_size_and_parallelism(seed):
    rng = random.Random(seed)
    expected = run_pipeline(seed, parallelism=1, batch_size=1000)
    configurations = [(1, 1), (2, None), (rng.randint(1, 3), rng.randint(2, 20)), (3, None, seed + 1)]

    for configuration in configurations:
        actual = run_pipeline(seed, *configuration)
        assert (sorted(actual - expected), sorted(expected - actual)) == ([], []), configuration
