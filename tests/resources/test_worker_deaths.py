import os
import signal

import pytest

import tidegate as tg
from tidegate.jobmanager.restart_strategy import RestartStrategy
from tidegate.runtime.wire import messages as m


@pytest.mark.parametrize(
    ("terminate", "cause"),
    [
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: bytearray(1 << 60), "ran out of memory"),
    ],
    ids=["exit", "kill", "memory"],
)
@pytest.mark.sampled(3)
def test_job_fails_with_the_record_that_terminates_three_workers(tmp_path, terminate, cause):
    attempt_log = tmp_path / "attempts"

    def check_order(order):
        if order["id"] == 417:
            with attempt_log.open("a") as file:
                file.write("x")
            terminate()
        return order

    with pytest.raises(tg.JobFailed, match=cause) as failure:
        tg.Job().read([{"id": index} for index in range(1000)]).map(check_order).name("check").collect()

    assert "{'id': 417}" in str(failure.value) and "Step 'check'" in str(failure.value)
    assert attempt_log.read_text() == "xxx"


def test_signals_outside_one_recurring_call_never_fail_the_job():
    strategy = RestartStrategy(m.JobSpec("job", m.JobConfig(), [], m.CodeBundle({}), ""))

    for now, call in enumerate(["", "", "", "f(1)", "f(2)", "", "f(2)"]):
        assert not isinstance(strategy.decide_restart(m.TaskFailed("killed", "was killed", call), now), str)
    assert strategy.call_tracking_seconds
    strategy.record_checkpoint(10, has_new_records=True)
    assert not strategy.call_tracking_seconds
