from collections import Counter

import pytest

from faults import simulate
from tidegate.cluster.simulation import Fault, disk
from tidegate.jobmanager.execution import Execution
from tidegate.jobmanager.submission import persist_submission
from tidegate.state.savepoints import write_savepoint


@pytest.mark.parametrize("action", ["savepoint", "rescale"])
def test_job_manager_keeps_running_during_a_slow_copy(tmp_path, monkeypatch, action):
    expected = simulate.run_baseline(tmp_path, "process", 1)[1]
    submit, complete_checkpoint, counts = disk.BackgroundWriter.submit, Execution._complete_checkpoint, Counter()

    def submit_with_delay(executor, function, *arguments):
        if (target := getattr(function, "func", function)) in (write_savepoint, persist_submission):
            counts[target] += 1
            executor._busy_until = executor._process.scheduler.now + 5
        return submit(executor, function, *arguments)

    def count_checkpoint(execution, *arguments):
        counts["checkpoints during a copy"] += bool(execution._savepoint_copy)
        complete_checkpoint(execution, *arguments)

    monkeypatch.setattr(disk.BackgroundWriter, "submit", submit_with_delay)
    monkeypatch.setattr(Execution, "_complete_checkpoint", count_checkpoint)
    faults = [Fault(action, "send DeployTasks", 1)]

    outcome, actual = simulate.run_simulation(tmp_path, "process", 2, faults=faults)

    assert actual == expected and not outcome.status.restarts
    if action == "savepoint":
        assert outcome.status.savepoint and counts["checkpoints during a copy"] > 2
    else:
        assert counts[write_savepoint] == counts[persist_submission] == 1
