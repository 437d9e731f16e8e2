"""Random edits to random jobs at random checkpoints. Each is refused or gives the right answer, as its dry run said.

Set TIDEGATE_EDIT_SEEDS to a number of seeds for a long run.
"""

import os
import random
from ast import literal_eval
from contextlib import nullcontext
from dataclasses import dataclass, replace

import polars as pl
import pytest

import tidegate as tg
from faults.simulate import make_barriers_overdue
from faults.simulated_jobs import PartitionedSource, StrictSink
from faults.test_restore_rules import SimulatedClusterFixture
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import TERMINAL_STATES

SEED_COUNT = int(os.environ.get("TIDEGATE_EDIT_SEEDS", "8"))
SPLIT_LENGTH = 60
WINDOWS = {
    "tumbling": lambda size: tg.Tumbling(f"{size}ms"),
    "sliding": lambda size: tg.Sliding(f"{size}ms", every="15ms"),
    "session": lambda size: tg.Session(f"{size // 5}ms"),
}
AGGREGATES = {
    "count": lambda field: tg.Count(field),
    "total": tg.Sum,
    "mean": tg.Mean,
    "smallest": tg.Min,
    "distinct": tg.CountDistinct,
    "median": lambda field: tg.Quantile(field, 0.5),
    "last": tg.Last,
    "deviation": tg.StdDev,
    "approximate": tg.ApproxCountDistinct,
}
ALL_AGGREGATES = AGGREGATES | {"doubled": lambda _: tg.Sum("double")}  # Its column exists only if it is used.


@dataclass(frozen=True)
class JobShape:
    operation: str  # A member of WINDOWS, "evicting", "rolling" or "process".
    aggregates: tuple[str, ...]
    lateness: int
    keys: tuple[str, ...]
    has_map: bool
    parallelism: int
    state_memory_mb: int
    has_filter: bool = False
    size: int = 40
    field: str = "value"
    step_name: str = "stateful"

    @property
    def has_aggregates(self):
        return self.operation not in ("rolling", "process")


def add_value(row, value=tg.ValueState(0)):
    value.update(value.value() + row.value)
    return {"id": row.id, "total": value.value()}


def add_other(row, other=tg.ValueState(0)):
    other.update(other.value() + row.other)
    return {"id": row.id, "total": other.value()}


def build_job(shape, splits):
    job = tg.Job(
        "job",
        parallelism=shape.parallelism,
        checkpoint_every="10ms",
        batch_size=6,
        state_memory_mb=shape.state_memory_mb,
    )
    stream = job.read(PartitionedSource(splits, empty_read_count=2), time="time", time_unit="ms", max_delay="5ms")
    stream = stream.filter(tg.col("value") >= 0) if shape.has_filter else stream
    if shape.has_aggregates and "doubled" in shape.aggregates:
        stream = stream.with_columns(double=2 * tg.col("value"))
    keyed = (stream.map(lambda row: row) if shape.has_map else stream).key_by(*shape.keys)
    aggregates = {name: ALL_AGGREGATES[name](shape.field) for name in shape.aggregates}
    if shape.operation == "rolling":
        results = keyed.sum(shape.field)
    elif shape.operation == "process":
        results = keyed.map(add_value if shape.field == "value" else add_other)
    elif shape.operation == "evicting":
        window = keyed.window(tg.Tumbling(f"{shape.size}ms")).evictor(tg.CountEvictor(1000))
        results = window.aggregate(**aggregates)
    else:
        window = keyed.window(WINDOWS[shape.operation](shape.size)).allowed_lateness(f"{shape.lateness}ms")
        results = window.aggregate(**aggregates)
    results.name(shape.step_name).map(dict).write(StrictSink())
    return job


def choose_shape(rng):
    return JobShape(
        operation=rng.choice([*WINDOWS, *WINDOWS, "evicting", "rolling", "process"]),
        aggregates=tuple(rng.sample(list(AGGREGATES), 3)),
        lateness=rng.choice([0, 30]),
        keys=rng.choice([("user",), ("user", "shop")]),
        has_map=rng.random() < 0.5,
        parallelism=rng.randint(1, 2),
        state_memory_mb=rng.choice([512, 512, 0]),
    )


def create_splits(rng, split_count):
    """Some records are behind the watermark. No key is in two splits, so that its records have one order."""
    return [
        pl.DataFrame(
            {
                "id": split * SPLIT_LENGTH + index,
                "user": f"user {split} {rng.randrange(2)}",
                "shop": rng.randrange(2),
                "time": 100 + 3 * index - rng.choice([0, 0, 0, 4, 20, 45]),
                "value": rng.randrange(9),
                "other": 1,
            }
            for index in range(SPLIT_LENGTH)
        )
        for split in range(split_count)
    ]


def choose_edit(rng, shape):
    """Return the edited shape, and the action that the manual promises for its stateful step."""
    if rng.random() < 0.25:
        changes = [{"keys": ("shop",)}, {"field": "other"}, {"step_name": "renamed"}]
        return replace(shape, **rng.choice(changes + [{"size": 60}] * shape.has_aggregates)), "refused"
    aggregates = shape.aggregates
    if rng.random() < 0.6:
        aggregates = (*rng.sample(aggregates, rng.randint(1, len(aggregates))), *rng.sample(list(AGGREGATES), 1))
    if shape.has_aggregates and rng.random() < 0.4:
        aggregates = (*aggregates, "doubled")
    edited = replace(
        shape,
        aggregates=tuple(dict.fromkeys(aggregates)),
        has_map=shape.has_map ^ (rng.random() < 0.7),
        has_filter=rng.random() < 0.5,
        parallelism=rng.randint(1, 2),
    )
    return edited, "migrated" if shape.has_aggregates and set(edited.aggregates) != set(shape.aggregates) else "kept"


def request_dry_run(simulation, job):
    try:
        return simulation.submit_job(job, resume=True, dry_run=True).text
    except tg.TidegateError as error:
        return str(error)


@pytest.fixture(params=range(SEED_COUNT))
def seed(request):
    """With an odd seed, barriers overtake records, so checkpoints have in-flight input."""
    with make_barriers_overdue(alignment_timeout=0, row_limit=1) if request.param % 2 else nullcontext():
        yield request.param


def read_rows(simulation):
    """Return the committed rows by what identifies them."""
    status = simulation.wait_for_status()
    assert status.state == "finished", status.error
    rows = list(map(literal_eval, simulation.database.visible.elements()))
    rows_by_id = {
        repr(row if "value" in row else [value for name, value in row.items() if name not in ALL_AGGREGATES]): row
        for row in rows
    }
    assert len(rows_by_id) == len(set(map(repr, rows)))
    return rows_by_id, len(rows), status.late_records


@pytest.mark.sampled(3)
def test_edit_is_refused_or_gives_the_right_answer_as_its_dry_run_said(tmp_path, seed):
    rng = random.Random(seed)
    shape, splits = choose_shape(rng), create_splits(rng, rng.randint(1, 2))
    reference = SimulatedClusterFixture(tmp_path / "reference")
    reference.submit_job(build_job(replace(shape, aggregates=tuple(ALL_AGGREGATES)), splits))
    expected_rows, *expected_counts = read_rows(reference)
    reference.cluster.release_locks()

    simulation = SimulatedClusterFixture(tmp_path / "edited")
    simulation.submit_job(build_job(shape, splits))
    restored_checkpoint = 0
    latest_open_start = {}  # By added aggregate: no window that starts later had a record when it was added.
    for record_count in sorted(rng.sample(range(10, SPLIT_LENGTH * len(splits) - 15), 2)):
        status = simulation.wait_for_status(
            lambda job, count=record_count, restored=restored_checkpoint: (
                job.state in TERMINAL_STATES or (job.records_read >= count and (job.last_checkpoint or 0) > restored)
            )
        )
        if status.state in TERMINAL_STATES:
            break
        read_count = simulation.send_request(m.CancelJob("job")).job.records_read
        edited, expected_action = choose_edit(rng, shape)
        report = request_dry_run(simulation, build_job(edited, splits))
        if "doubled" in set(edited.aggregates) - set(shape.aggregates) and "now reads the field 'double'" in report:
            expected_action = "refused"
        assert f"{expected_action:10}stateful" in report
        if expected_action == "refused":
            with pytest.raises(tg.TidegateError, match="--drop-state 'stateful'") as error:
                simulation.submit_job(build_job(edited, splits), resume=True)
            assert report.endswith(str(error.value))
        else:
            latest_open_start |= dict.fromkeys(
                set(edited.aggregates) - set(shape.aggregates), 100 + 3 * (read_count + 6)
            )
            shape = edited
        restored_checkpoint = simulation.submit_job(build_job(shape, splits), resume=True).job.last_checkpoint
    rows, *counts = read_rows(simulation)
    simulation.cluster.release_locks()

    assert (rows.keys(), counts) == (expected_rows.keys(), expected_counts)
    for row_id, row in rows.items():
        for name, value in row.items():
            may_be_null = shape.has_aggregates and row["window_start"] <= latest_open_start.get(name, -1)
            assert value == pytest.approx(expected_rows[row_id][name]) or (value is None and may_be_null), (name, row)
