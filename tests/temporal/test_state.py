"""Savepoints of the temporal operators restore at another parallelism, in another operator, and when spilled."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tidegate as tg
from tidegate.planner.lowering import choose_operator
from tidegate.runtime.batch import Batch, WatermarkUpdates
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.job_graph import MAIN_OUTPUT, Barrier
from tidegate.state.key_groups import assign_key_groups, compute_key_groups
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, SubtaskState

SCHEMA = {"key": pl.Int64, "ts": pl.Int64, "id": pl.Int64, "text": pl.String}
WINDOW = tg.Sliding("40ms", every="20ms")


def join_by_interval(left, right):
    joined = left.key_by("key").interval_join(right.key_by("key")).between("-9ms", "30ms")
    return joined.process(lambda left, right, ctx: [(left.id, right.id, ctx.timestamp)])


def join_by_window(left, right):
    return left.join(right).where("key").equal_to("key").window(WINDOW).apply(lambda left, right: (left.id, right.id))


QUERIES = {
    "range": lambda left, _: left.key_by("key").rolling("30ms").aggregate(n=tg.Sum("id"), before=tg.Lag("text", 2)),
    "rows": lambda left, _: left.key_by("key").rolling(rows=3).aggregate(n=tg.Sum("id"), last=tg.Max("text")),
    "top": lambda left, _: left.key_by("key").top(2, by="text", rank="position"),
    "window top": lambda left, _: left.key_by("key").top(1, by="text", window=WINDOW),
    "first": lambda left, _: left.key_by("key").deduplicate(),
    "last": lambda left, _: left.key_by("key").deduplicate("last"),
    "as-of": lambda left, right: left.join_asof(right, "key", how="left"),
    "interval": lambda left, right: left.join(right, "key", how="full", between=("-9ms", "30ms")),
    "window": lambda left, right: left.join(right, "key", how="full", window=WINDOW),
    "function interval": join_by_interval,
    "function window": join_by_window,
}


class Step:
    """All subtasks of the last step of a query, which is driven by hand."""

    def __init__(self, query, parallelism, states=(), *, has_objects=False, budget=1 << 40):
        job = tg.Job("query")
        inputs = [job.read(pl.DataFrame(schema=SCHEMA), time="ts", time_unit="ms") for _ in range(2)]
        node = query(*(stream.map(lambda row: row) if has_objects else stream for stream in inputs))._edges[0].node
        self.input_count, self.operators = len(node.inputs), []
        for subtask in range(parallelism):
            memory = MemoryManager(budget)
            memory.read_budget_bytes = min(memory.read_budget_bytes, budget)
            context = SubtaskContext("job", "run", 0, subtask, parallelism, Path(), lambda: 0, memory_manager=memory)
            operator = choose_operator(node).build_factory()(OperatorContext("step", context, pytest.fail))
            if states:
                operator.watermark = states[0].watermark
                operator.restore_state(RestoredState(list(states), subtask, parallelism, rescaled=True))
            operator.open()
            self.operators.append(operator)

    def process_batches(self, batches, results):
        for batch in batches:
            subtasks = assign_key_groups(compute_key_groups(batch.keys), len(self.operators))
            for subtask, operator in enumerate(self.operators):
                part = replace(batch.filter_rows(subtasks == subtask), input_index=batch.input_index % self.input_count)
                for output in (*operator.process_batch(part), *operator.flush_buffers()):
                    assert output.output_tag == MAIN_OUTPUT
                    weights = [1] * len(output) if output.weights is None else output.weights.tolist()
                    for row, weight in zip(output.to_rows(), weights):
                        results[repr(row)] += weight

    def take_snapshot(self):
        return [SubtaskState(each.watermark, each.snapshot_state(Barrier(1))) for each in self.operators]


def generate_batches(row_count, key_count, text_length=1):
    """Return six batches that alternate between the inputs. The last ends the input."""
    rng, batches = random.Random(1), []
    for index in range(6):
        rows = [
            (rng.randrange(key_count), 10 * index + rng.randrange(25), n, f"{rng.randrange(9):0{text_length}}")
            for n in range(index * row_count, (index + 1) * row_count)
        ]
        frame = pl.DataFrame(rows, SCHEMA, orient="row")
        updates = WatermarkUpdates.from_single_update(row_count, MAX_TIME if index == 5 else 10 * index)
        batch = Batch(frame, np.array(frame["ts"]), None, updates, frame.select(k0="key"), "ms", input_index=index % 2)
        batches.append(replace(batch, sequence_numbers=np.array(frame["id"]) + 1))
    return batches


def compute_expected(name, batches, **options):
    Step(QUERIES[name], 1, **options).process_batches(batches, results := Counter())
    assert +results
    return results


@pytest.mark.parametrize("name", QUERIES)
def test_rescaled_state_gives_the_same_results(name):
    batches, results, states = generate_batches(20, key_count=12), Counter(), ()
    for index, parallelism in enumerate([2, 3, 1]):
        step = Step(QUERIES[name], parallelism, states)
        step.process_batches(batches[2 * index : 2 * index + 2], results)
        states = step.take_snapshot()
    assert results == compute_expected(name, batches)


@pytest.mark.parametrize("name", ["function interval", "function window"])
def test_function_join_keeps_its_state_between_objects_and_tables(name):
    batches, results, states, classes = generate_batches(20, key_count=12), Counter(), (), set()
    for index, has_objects in enumerate([True, False, True]):
        step = Step(QUERIES[name], 1, states, has_objects=has_objects)
        step.process_batches(batches[2 * index : 2 * index + 2], results)
        states = step.take_snapshot()
        classes.add(type(step.operators[0]))
    assert len(classes) == 2
    assert results == compute_expected(name, batches, has_objects=True)


def test_distinct_keeps_its_keys_between_objects_and_tables():
    batches, results, states, classes = generate_batches(20, key_count=60), Counter(), (), set()
    for index, (has_objects, parallelism) in enumerate([(False, 2), (False, 3), (True, 2), (False, 1), (True, 1)]):
        step = Step(lambda left, _: left.key_by("key").distinct(), parallelism, states, has_objects=has_objects)
        step.process_batches(batches[index : index + 1], results)
        states = step.take_snapshot()
        classes.add(type(step.operators[0]))
    first_rows = {row.key: row for batch in reversed(batches[:5]) for row in reversed(batch.to_rows())}
    assert len(classes) == 2
    assert results == Counter(map(repr, first_rows.values()))


@pytest.mark.parametrize("name", ["range", "window top", "interval", "window"])
def test_spilled_state_gives_the_same_results(name):
    batches, results = generate_batches(400, key_count=1500, text_length=800), Counter()
    step = Step(QUERIES[name], 1, budget=300_000)
    step.process_batches(batches[:4], results)
    assert step.operators[0].context.subtask_context.memory_manager.has_spilled
    Step(QUERIES[name], 1, step.take_snapshot(), budget=300_000).process_batches(batches[4:], results)
    assert results == compute_expected(name, batches)


def test_changelog_top_n_replaces_deleted_rows_from_beyond_its_spare_rows():
    rng, job = random.Random(2), tg.Job("query", batch_size=25)
    rows = [{"id": n, "score": n // 3, "deleted": False} for n in rng.sample(range(200), 200)]
    rows += [{"id": n, "score": 0, "deleted": True} for n in range(199, 49, -1)]
    top = job.read(pl.DataFrame(rows)).upsert("id", deleted="deleted").top(3, by="score", rank="position")
    assert sorted((row.position, row.id) for row in top.collect(inline=True)) == [(1, 48), (2, 49), (3, 45)]


@pytest.mark.parametrize(("elapsed_seconds", "expected_count"), [(9, 0), (11, 3)])
def test_ttl_that_is_added_to_a_step_starts_at_the_restore(elapsed_seconds, expected_count):
    def process_keys(step, keys, time):
        frame = pl.DataFrame([(key, time, 0, "") for key in keys], SCHEMA, orient="row")
        updates = WatermarkUpdates.from_single_update(len(keys), time)
        batch = Batch(frame, np.array(frame["ts"]), None, updates, frame.select(k0="key"), "ms")
        step.process_batches([batch], results := Counter())
        return results.total()

    process_keys(step := Step(QUERIES["first"], 1), [1, 2, 3], time=1)
    step = Step(lambda left, _: left.key_by("key").deduplicate(state_ttl="10s"), 1, step.take_snapshot())
    process_keys(step, [4], time=2)
    step.operators[0].context.get_processing_time = lambda: 1000 * elapsed_seconds

    assert process_keys(step, [1, 2, 3], time=3) == expected_count
