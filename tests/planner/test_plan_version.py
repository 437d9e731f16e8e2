"""A stored plan runs only under the Tidegate version that built it. Its checkpoint restores under a later one."""

import tomllib

import pytest
from msgspec.structs import replace

import tidegate as tg
from faults.test_restore_rules import SimulatedClusterFixture, build_sum_job
from support.cluster import ROOT
from tidegate.cluster.simulation.simulated_cluster import KILLED_STATUS
from tidegate.runtime.version import VERSION
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.code_bundle import load_code_bundle
from tidegate.state.envelope import decode_document, encode_document


@pytest.fixture
def simulation(tmp_path):
    simulation = SimulatedClusterFixture(tmp_path)
    yield simulation
    simulation.cluster.release_locks()


def downgrade_stored_plan(path):
    """Remove the fields that Tidegate 0.1.0 did not store."""
    stored = decode_document(path.read_bytes(), dict, str(path))
    del stored["chains"], stored["source_groups"], stored["code"]["versions"]["Tidegate"]
    path.write_bytes(encode_document(stored))


def test_older_stored_plan_fails_the_job_and_its_checkpoint_resumes(simulation):
    simulation.run_for_checkpoints(build_sum_job())
    [plan_path] = simulation.checkpoint_directory.glob("plans/*")
    downgrade_stored_plan(plan_path)
    simulation.cluster.leader.exit_process(KILLED_STATUS)

    status = simulation.wait_for_status()

    assert status.state == "failed"
    assert "built by Tidegate 0.1.0" in status.error and "tidegate submit --resume" in status.error
    assert simulation.submit_job(build_sum_job(), resume=True).job.last_checkpoint == status.last_checkpoint
    simulation.assert_exact_output()


def test_plan_from_another_version_is_neither_accepted_nor_unpickled(simulation):
    spec, _ = build_sum_job()._build_job_spec()
    code_bundle = replace(spec.code, versions=spec.code.versions | {"Tidegate": "9.0.0"})

    with pytest.raises(tg.TidegateError, match=r"built by Tidegate 9\.0\.0"):
        simulation.send_request(m.SubmitJob(replace(spec, code=code_bundle)))
    with pytest.raises(tg.TidegateError, match=r"built by Tidegate 9\.0\.0"):
        load_code_bundle(code_bundle, b"secret")


def test_version_equals_that_of_the_package():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == VERSION
