"""A barrier passes between the keys of a firing, and a job that makes progress is not failed by a timeout."""

import os
import random
import signal
import time
from collections import Counter

import polars as pl
import pytest

import tidegate as tg
from faults import simulate
from tidegate.jobmanager.execution import Execution
from tidegate.runtime.process import keyed_operator
from tidegate.taskmanager import worker
from tidegate.taskmanager.in_flight import RestoredInFlightData

SEED_COUNT = int(os.environ.get("TIDEGATE_TEST_SEEDS", "2"))


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture
def restores(monkeypatch):
    """Counts the restores with in-flight data, by its label and by whether they merge several subtasks."""
    counts, initialize = Counter(), RestoredInFlightData.__init__

    def count_restore(self, restored_state):
        labels = {segment.label for state in restored_state.subtask_states for segment in state.segments}
        counts.update((label, len(restored_state.subtask_states) > 1) for label in labels)
        initialize(self, restored_state)

    monkeypatch.setattr(RestoredInFlightData, "__init__", count_restore)
    return counts


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("process", "in-flight input"),
        ("sliding rows", "in-flight input"),
        ("session rows", "in-flight input"),
        ("sliding columns", "in-flight output"),
        ("session columns", "in-flight output"),
    ],
)
def test_checkpoint_inside_firing_restores_at_another_parallelism(temp_directory, restores, monkeypatch, name, label):
    expected, rng = simulate.run_baseline(temp_directory, name, 1)[1], random.Random(0)
    complete_checkpoint = Execution._complete_checkpoint

    def complete_and_cancel(execution, attempt, manifest):
        """The simulator resumes a cancelled job at a random parallelism."""
        has_in_flight_data = any(ack.has_in_flight_data for ack in attempt.coordinator.pending.acks.values())
        complete_checkpoint(execution, attempt, manifest)
        if has_in_flight_data and rng.random() < 0.7:
            execution.end_job("cancelled")

    monkeypatch.setattr(Execution, "_complete_checkpoint", complete_and_cancel)
    for seed in range(SEED_COUNT + 20):  # The extra seeds run only until one has merged in-flight data.
        if seed >= SEED_COUNT and restores[label, True]:
            break
        with simulate.make_barriers_overdue(alignment_timeout=0, row_limit=1):
            assert simulate.run_simulation(temp_directory, name, 3, seed=seed)[1] == expected

    assert restores[label, True]


class TimerPerKey(tg.ProcessFunction):
    def process_element(self, record, ctx):
        ctx.register_event_time_timer(3_600_000)

    def on_timer(self, timestamp, ctx):
        yield (ctx.key,)


class RecordingSink(tg.Sink):
    """Records the keys of each transaction, in the test's process."""

    transactions = []  # noqa: RUF012

    def open(self, context):
        return RecordingWriter()


class RecordingWriter(tg.Writer):
    def __init__(self):
        self.keys = []

    def write(self, records):
        self.keys += [record[0] for record in tg.to_rows(records)]

    def prepare(self, checkpoint, close):
        keys, self.keys = self.keys, []
        return keys or None

    def commit(self, transaction):
        RecordingSink.transactions.append(transaction)


def call_slowly(record):
    time.sleep(0.004)
    return record


KEYED_STEPS = {
    "columnar window": lambda keyed: keyed.window(tg.Tumbling("1h")).aggregate(n=tg.Count()),
    "general window": lambda keyed: keyed.window(tg.Tumbling("1h")).process(lambda key, ctx, records: [(key,)]),
    "timers": lambda keyed: keyed.process(TimerPerKey()),
}


def run_slow_map_after(step, **options):
    RecordingSink.transactions.clear()
    job = tg.Job(checkpoint_every="50ms", **options)
    frame = pl.select(key=pl.int_range(400), time=pl.int_range(400))
    keyed = job.read(frame, time="time", time_unit="ms", max_delay="0s").key_by("key")
    KEYED_STEPS[step](keyed).map(call_slowly).write(RecordingSink())
    job.run(inline=True)
    assert sorted(key for keys in RecordingSink.transactions for key in keys) == list(range(400))


@pytest.mark.parametrize("step", KEYED_STEPS)
def test_results_of_one_firing_are_committed_in_several_checkpoints(monkeypatch, step):
    monkeypatch.setattr(worker, "_MIN_ALIGNMENT_TIMEOUT_SECONDS", 0)

    run_slow_map_after(step)

    assert len(RecordingSink.transactions) > 2


def test_slow_timers_after_fast_ones_do_not_block_checkpoints(monkeypatch):
    """A session's timer first fires only to be rescheduled, which says nothing about the window function's duration."""
    monkeypatch.setattr(worker, "_MIN_ALIGNMENT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(keyed_operator, "_MAX_INCREMENT_SECONDS", 0.05)
    RecordingSink.transactions.clear()
    job, frame = tg.Job(checkpoint_every="50ms"), pl.select(key=pl.int_range(1200) % 400, time=pl.int_range(1200))
    sessions = job.read(frame, time="time", time_unit="ms").key_by("key").window(tg.Session("1h"))
    sessions.apply(lambda key, window, records: [call_slowly((key,))]).write(RecordingSink())

    job.run(inline=True)

    assert sorted(key for keys in RecordingSink.transactions for key in keys) == list(range(400))
    assert len(RecordingSink.transactions) > 2


def test_worker_killed_inside_firing_resumes_with_the_remaining_keys(tmp_path):
    output_directory, marker, key_count = tmp_path / "out", tmp_path / "killed", 5000

    def kill_after_first_commit(row):
        if not marker.exists():
            if any(output_directory.glob("*.txt")):
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
        return str(row.key)

    job = tg.Job(parallelism=2, checkpoint_every="100ms", checkpoint_timeout="4s")
    frame = pl.select(key=pl.int_range(key_count), time=0)
    windows = job.read(frame, time="time", time_unit="ms").key_by("key").window(tg.Tumbling("1h"))
    windows.aggregate(n=tg.Count()).map(kill_after_first_commit).write(tg.TextSink(output_directory, roll_every="1ms"))
    job.run()

    assert marker.exists()
    lines = [line for path in output_directory.glob("*.txt") for line in path.read_text().splitlines()]
    assert sorted(map(int, lines)) == list(range(key_count))


def test_aligned_checkpoint_does_not_time_out_while_a_firing_progresses(temp_directory):
    """The alignment timeout is never reached, and the firings take far longer than the checkpoint timeout."""
    latencies = simulate.SimulatedLatencies(message=0.0005, iteration=0.03, write=0.002)
    expected = simulate.run_baseline(temp_directory, "join", 1)[1]

    with simulate.make_barriers_overdue(alignment_timeout=1e9, row_limit=1):
        outcome, actual = simulate.run_simulation(temp_directory, "join", 1, latencies=latencies)

    assert actual == expected
    assert max(checkpoint.seconds for checkpoint in outcome.status.checkpoints) > 0.5
    assert not any(checkpoint.failure for checkpoint in outcome.status.checkpoints)


def test_chain_is_longer_than_the_recursion_limit():
    stream = tg.Job().read([0])
    for _ in range(400):
        stream = stream.map(lambda value: value + 1)

    assert stream.collect(inline=True) == [400]
