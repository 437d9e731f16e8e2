"""`submit --replace` on a simulated cluster whose slots are all in use."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import tidegate as tg
from faults.simulated_jobs import StrictSink
from faults.test_restore_rules import SimulatedClusterFixture, build_sum_job
from tidegate.runtime.wire import messages as m
from tidegate.taskmanager.worker import Worker


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    """Each worker loads the plan of its own job, because the old and the new one are both deployed."""
    simulation = SimulatedClusterFixture(tmp_path)
    simulation.plans = {}
    deploy_tasks = Worker._deploy_tasks

    def deploy_own_plan(worker, deploy):
        simulation.cluster.executable_plan = simulation.plans[deploy.job.fingerprint]
        deploy_tasks(worker, deploy)

    monkeypatch.setattr(Worker, "_deploy_tasks", deploy_own_plan)
    submit_job(simulation, build_sum_job(batch_size=1))
    simulation.wait_for_status(lambda job: (job.last_checkpoint or 0) > 2)
    yield simulation
    simulation.cluster.release_locks()


def submit_job(simulation, job, **request):
    spec, plan = job._build_job_spec()
    spec = replace(spec, fingerprint=str(len(simulation.plans)))
    simulation.plans[spec.fingerprint] = plan
    return simulation.send_request(m.SubmitJob(spec, **request))


def replace_job(simulation, job):
    return submit_job(simulation, job, restore_options=m.RestoreOptions(resume=True), replaces_running=True)


class UnreachableSink(StrictSink):
    def open(self, context):
        raise tg.Outage("The database is unreachable.")


class AuthenticatedSink(StrictSink):
    def __init__(self, password):
        self.settings = {"password": password}

    def open(self, context):
        opened_attempts.append(context.attempt)
        if self.settings["password"] != "valid":
            raise tg.DataError("The password is invalid.")
        return super().open(context)


opened_attempts = []


def raise_outage(record):
    raise tg.Outage("The service is unreachable.")


@pytest.mark.parametrize("checkpoint_every", ["20ms", None])
def test_replacement_continues_from_the_state_of_the_old_job(simulation, checkpoint_every):
    response = replace_job(simulation, build_sum_job(parallelism=1, checkpoint_every=checkpoint_every))

    assert "To roll back, use --from" in response.text
    simulation.assert_exact_output()
    simulation.scheduler.run_events(3)
    assert len(simulation.send_request(m.GetClusterStatus()).cluster.workers) == 2


def build_job_with_unreachable_sink():
    job = build_sum_job()
    job.read([1]).write(UnreachableSink())
    return job


@pytest.mark.parametrize(
    ("build_job", "message"),
    [
        (lambda: build_sum_job(size="60ms"), "Its window has changed"),
        (lambda: build_sum_job(parallelism=3), "needs 3 workers"),
        (build_job_with_unreachable_sink, "The database is unreachable"),
    ],
)
def test_failed_check_does_not_stop_the_old_job(simulation, build_job, message):
    with pytest.raises(tg.TidegateError, match=f"(?s){message}.*was not replaced"):
        replace_job(simulation, build_job())

    assert simulation.wait_for_status().savepoint is None
    simulation.assert_exact_output()


def test_sink_is_checked_only_if_its_settings_have_changed(simulation, monkeypatch):
    monkeypatch.setattr("tidegate.api.execution.secrets", SimpleNamespace(token_bytes=lambda: b"one secret"))

    def build_job(password):
        job = build_sum_job(batch_size=1)
        job.read([1]).write(AuthenticatedSink(password))
        return job

    replace_job(simulation, build_job("valid"))
    with pytest.raises(tg.TidegateError, match=r"(?s)The password is invalid.*was not replaced"):
        replace_job(simulation, build_job("expired"))
    opened_attempts.clear()
    replace_job(simulation, build_job("valid"))

    assert min(opened_attempts) > 0  # A check has the attempt number 0.


@pytest.mark.parametrize("function", [lambda record: 1 // 0, raise_outage])
def test_job_that_fails_before_its_first_checkpoint_is_rolled_back(simulation, function):
    with pytest.raises(tg.TidegateError, match=r"(?s)before its first checkpoint.*old job has been restarted"):
        replace_job(simulation, build_sum_job(function=function, checkpoint_every="1s"))

    simulation.assert_exact_output()
