"""Seeded simulator runs, and injected bugs that the simulator must detect. `simulate.py` runs more seeds."""

import os
import sys

import pytest

from faults import simulate as seeds
from faults.simulated_jobs import JOBS
from support.cluster import run_command
from tidegate.cluster.simulation import Fault
from tidegate.jobmanager import execution
from tidegate.runtime.operators.sink import SinkOperator
from tidegate.runtime.process.operator import ProcessOperator
from tidegate.state.metadata_log import MetadataLog
from tidegate.state.segments import SubtaskState
from tidegate.state.snapshots import SnapshotStore
from tidegate.taskmanager.input_gate import InputGate


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(2)
def test_nothing_is_lost_or_duplicated(temp_directory, name):
    runs = [seeds.check_seed(temp_directory, seed) for seed in range(list(JOBS).index(name), 204, len(JOBS))]

    assert any(outcome.status.restarts for outcome in runs)
    assert all(outcome.status.records_written for outcome in runs)


def test_replaced_job_manager_does_not_report_job_as_failed(temp_directory):
    """The schedule is explicit, because the faults that a seed draws depend on the names of the injection points."""
    faults = [
        Fault("savepoint", "receive GetJobStatus", 2, seconds=0.3),
        Fault("error after write", "receive NotifyCheckpointComplete", 9, seconds=1.5),
        Fault("takeover", "send ClientResponse", 7, "worker", seconds=1.5),
        Fault("suspend", "send TasksReady", 5, seconds=0.05),
        Fault("error after write", "work", 1062, seconds=0.05),
        Fault("slow disk", "work", 2246, seconds=0.05),
    ]

    outcome, actual = seeds.run_simulation(temp_directory, "broadcast", 2, seed=4172, faults=faults)

    assert any("takeover" in fault for fault in outcome.injected_faults)
    assert actual == seeds.run_baseline(temp_directory, "broadcast", 1)[1]


def test_a_seed_replays_in_another_process(temp_directory):
    injected_faults = seeds.check_seed(temp_directory, 13).injected_faults

    replayed = run_command([sys.executable, seeds.__file__, 13], env=os.environ | {"PYTHONHASHSEED": "1"})

    assert len(injected_faults) > 2
    assert replayed.stdout.splitlines()[: len(injected_faults)] == injected_faults


@pytest.mark.parametrize("role", ["worker", "task manager", "job manager"])
@pytest.mark.parametrize("point", ["send CloseTasks", "receive CloseTasks", "receive WorkerExited"])
def test_a_crash_while_the_job_finishes(temp_directory, point, role):
    outcome, actual = seeds.run_simulation(temp_directory, "process", 2, faults=[Fault("crash", point, 2, role)])

    assert outcome.injected_faults
    assert actual == seeds.run_baseline(temp_directory, "process", 1)[1]


@pytest.mark.parametrize("point", ["send DeployTasks", "send TasksReady", "send StartProcessing"])
@pytest.mark.parametrize("second", ["crash", "suspend", "cluster crash"])
def test_a_second_fault_during_recovery(temp_directory, point, second):
    faults = [Fault("crash", "receive NotifyCheckpointComplete", 3), Fault(second, point, 3)]

    outcome, actual = seeds.run_simulation(temp_directory, "process", 2, faults=faults)

    assert len(outcome.injected_faults) == 2
    assert actual == seeds.run_baseline(temp_directory, "process", 1)[1]


def test_worker_frozen_before_registration_is_replaced(temp_directory):
    faults = [Fault("suspend", "send RegisterWorker", nth, seconds=250) for nth in (1, 2, 3)]

    outcome, _ = seeds.run_simulation(temp_directory, "rolling", 2, faults=faults)

    assert len(outcome.injected_faults) == 3
    assert outcome.status.updated - outcome.status.started < 250


def patch_after_call(patch, owner, name, action):
    """Patch method `name` of `owner` to call `action(self, result, *arguments)` after it returns."""
    original = getattr(owner, name)

    def call_with_action(self, *arguments):
        action(self, result := original(self, *arguments), *arguments)
        return result

    patch.setattr(owner, name, call_with_action)


def disable_barrier_alignment(patch):
    original_poll = InputGate.poll_elements

    def poll_any_channel(self):
        waiting = [channel for channel in self.inputs.values() if channel.is_blocked and channel.queue]
        early = [channel for channel in waiting if not hasattr(channel.queue[0], "checkpoint")]
        return self._process_element(early[0], early[0].queue.popleft()) if early else original_poll(self)

    patch.setattr(InputGate, "poll_elements", poll_any_channel)
    return "rolling", ["delay", "crash"]


def commit_before_manifest(patch):
    patch_after_call(
        patch,
        SinkOperator,
        "snapshot_state",
        lambda self, _, barrier: self.notify_checkpoint_complete(barrier.checkpoint),
    )
    return "rolling", ["crash"]


def skip_timer_restore(patch):
    patch.setattr(ProcessOperator, "list_timers", lambda self, key_state: iter(()))
    return "process", ["crash"]


def disable_fencing(patch):
    append = MetadataLog.append_entry

    def append_at_the_end(self, entry):
        self._entry_number = self._find_highest_number()
        append(self, entry)

    patch.setattr(MetadataLog, "append_entry", append_at_the_end)
    return "rolling", ["takeover"]


def write_delta_against_aborted_checkpoint(patch):
    write = SnapshotStore.write_snapshot

    def write_new_segments(self, name, states):
        unconfirmed = {segment for segment in getattr(self, "previous_segments", ()) if not segment.blob_handle}
        self.previous_segments = [
            segment for _, state in states for segment in state.segments if segment.label == "cells"
        ]
        new = [
            (step, SubtaskState(state[0], [s for s in state.segments if s not in unconfirmed]))
            for step, state in states
        ]
        return write(self, name, new)

    patch.setattr(SnapshotStore, "write_snapshot", write_new_segments)
    return "large state", ["full disk", "error after write", "crash"]


def disable_sequence_check(patch):
    patch.setattr(
        InputGate, "enqueue_element", lambda self, channel, _, element: self.inputs[channel].queue.append(element)
    )
    return "rolling", ["message loss"]


def skip_pending_transaction_restore(patch):
    patch_after_call(patch, SinkOperator, "restore_state", lambda self, *_: self._restored_transactions.clear())
    return "rolling", ["crash"]


def retain_transactions_after_sinks_close(patch):
    patch.setattr(execution, "drop_transactions", lambda manifest: manifest)
    return "broadcast", ["crash"]


BUGS = [
    disable_barrier_alignment,
    commit_before_manifest,
    skip_timer_restore,
    disable_fencing,
    write_delta_against_aborted_checkpoint,
    disable_sequence_check,
    skip_pending_transaction_restore,
    retain_transactions_after_sinks_close,
]


@pytest.mark.parametrize("inject_bug", BUGS)
@pytest.mark.slow
def test_injected_bug_is_detected(temp_directory, inject_bug):
    with pytest.MonkeyPatch.context() as patch:
        name, kinds = inject_bug(patch)
    for parallelism in 1, 2, 3:
        seeds.run_baseline(temp_directory, name, parallelism)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError):
        inject_bug(patch)
        for seed in range(500):
            seeds.check_seed(temp_directory, seed, [name], kinds)

    seeds.check_seed(temp_directory, seed, [name], kinds)  # The same seed passes without the bug.
