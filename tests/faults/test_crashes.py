"""Immediately detected faults, on real processes. Each test compares the final output with a batch query."""

import os
import shutil
import signal
import subprocess

import pytest

from faults.cluster_fixture import Proxy
from support.cluster import TIDEGATE, is_alive, wait_until
from tidegate.cluster.client import resolve_cluster_address


def test_job_and_client_recover_from_kill_of_each_manager_and_of_all_processes(live_cluster):
    live_cluster.run_tidegate("cluster", "start", "--workers", 2)
    client, job = live_cluster.submit_job(), live_cluster.wait_for_checkpoint()

    os.kill(live_cluster.get_cluster_status().task_managers[0].pid, signal.SIGKILL)
    wait_until(lambda: not any(is_alive(worker.pid) for worker in job.workers), "the old workers to exit")
    job = live_cluster.wait_for_checkpoint(after=job)

    os.kill(live_cluster.get_cluster_status().pid, signal.SIGKILL)
    job = live_cluster.wait_for_checkpoint(after=job)

    os.killpg(os.getpgid(live_cluster.get_cluster_status().pid), signal.SIGKILL)
    assert "Resuming job 'live'" in wait_until(
        lambda: live_cluster.run_tidegate("cluster", "start", "--workers", 2, check=False).stdout
    )
    live_cluster.wait_for_checkpoint(after=job)

    live_cluster.finish_and_verify(client)


def test_killed_script_resumes_on_rerun(live_cluster):
    script, job = live_cluster.run_script(), live_cluster.wait_for_checkpoint()

    script.kill()
    wait_until(lambda: not any(is_alive(worker.pid) for worker in job.workers), "the old workers to exit")
    second_script = live_cluster.run_script()

    assert live_cluster.finish_and_verify(second_script).run == job.run
    assert "Resuming from checkpoint" in live_cluster.read_output()


def test_recovery_from_checkpoint_timeout_channel_reset_and_stuck_function(live_cluster):
    script, job = live_cluster.run_script(stuck_after="4s", checkpoint_timeout="1s"), live_cluster.wait_for_checkpoint()

    live_cluster.request_fault("delay")
    slow = live_cluster.wait_for_status(
        lambda job: any("timed out" in (entry.failure or "") for entry in job.checkpoints)
    )
    live_cluster.wait_for_status(lambda job: job.last_checkpoint > slow.checkpoints[-1].checkpoint)

    live_cluster.request_fault("reset")
    job = live_cluster.wait_for_checkpoint(after=job)
    assert any("between worker" in entry.message or "Sequence gap" in entry.message for entry in job.failures)

    live_cluster.request_fault("hang")
    job = live_cluster.wait_for_checkpoint(after=job)
    assert "was stuck in one call" in job.failures[-1].message
    assert "live_job.py" in job.failures[-1].message

    live_cluster.finish_and_verify(script)


def test_recovery_from_lost_submit_response_and_job_manager_connection_reset(live_cluster):
    live_cluster.start_job_manager()
    proxy = live_cluster.enter_context(Proxy(resolve_cluster_address(live_cluster.home)))
    proxy.drop_response_threshold = 2000
    client = live_cluster.start_process(
        [*TIDEGATE, "submit", live_cluster.script, live_cluster.directory], TIDEGATE_JOBMANAGER=proxy.address
    )

    live_cluster.wait_for_status(lambda job: job.state == "waiting")
    assert proxy.blocked_sockets
    proxy.blocked_sockets = set()
    proxy.reset_connections()
    live_cluster.start_task_manager(proxy=proxy)
    job = live_cluster.wait_for_checkpoint()

    proxy.reset_connections()
    live_cluster.wait_for_checkpoint(after=job)
    live_cluster.finish_and_verify(client)


def test_checkpoints_fail_on_full_disk_until_space_is_freed(live_cluster):
    """The checkpoints are on a small file system that only the cluster's processes have mounted."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        assert not os.environ.get("TIDEGATE_REQUIRE_SERVICES"), "Mount namespaces are not available."
        pytest.skip("Mount namespaces are not available.")
    (disk := live_cluster.home.path / "checkpoints").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', disk]
    script = live_cluster.start_process([*mounted, *TIDEGATE, "run", live_cluster.script, live_cluster.directory])
    job = live_cluster.wait_for_checkpoint()

    filler_path = f"/proc/{script.pid}/root{disk}/filler"
    with open(filler_path, "wb", buffering=0) as file:

        def fill_disk(job):
            with pytest.raises(OSError, match="No space"):
                while True:
                    file.write(bytes(4096))
            return sum("No space left" in (entry.failure or "") for entry in job.checkpoints) >= 2

        live_cluster.wait_for_status(fill_disk)
        os.kill(job.workers[0].pid, signal.SIGKILL)  # A second fault. Recovery fails while the disk is full.
        live_cluster.wait_for_status(
            lambda job: fill_disk(job) and any("job's log" in entry.message for entry in job.failures)
        )
    os.unlink(filler_path)

    live_cluster.wait_for_checkpoint(after=job)
    live_cluster.finish_and_verify(script)
